"""A derivative that is known to be zero stays symbolic."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax
from jax._src import config
from jax._src import test_util as jtu
from jax.custom_derivatives import SymbolicZero, linear_call, zero_from_primal
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

jax.config.parse_flags_with_absl()

MODES = {
  "jvp": lambda f, x: jax.jvp(f, (x,), (1.0,))[1],
  "linearize": lambda f, x: jax.linearize(f, x)[1](1.0),
  "grad": lambda f, x: jax.grad(f)(x),
  "grad_of_jit": lambda f, x: jax.grad(jax.jit(f))(x),
}


@jax.custom_vjp
def scale(x, gain):
  """x * gain, with no derivative for the gain."""
  return x * gain


scale.defvjp(lambda x, gain: (x * gain, gain), lambda k, ct: (k * ct, None))

# Its transpose rule takes no symbolic zero, like many outside JAX.
double_p = Primitive("double")
double = double_p.bind
double_p.def_impl(lambda x: 2 * x)
double_p.def_abstract_eval(lambda x: x)
mlir.register_lowering(double_p, mlir.lower_fun(lambda x: 2 * x, False))
ad.defjvp(double_p, lambda t, x: double(t))
ad.primitive_transposes[double_p] = lambda ct, x: [2 * ct]


def steep_one(x):
  """1 at x = 2, where its slope is infinite: a real zero makes that NaN."""
  return 1 + jnp.sqrt(x - 2)


def larger_with_index(a, b):
  return jnp.maximum(a[0], b[0]), jnp.where(a[0] > b[0], a[1], b[1])


def product_with_named_residual():
  """a * b, saving only the operand that the perturbed one needs."""
  product = jax.custom_vjp(lambda a, b: a * b)

  def forward(a, b):
    saved = {"b": b.value + 0} if a.perturbed else {"a": a.value + 0}
    return a.value * b.value, saved

  def backward(saved, ct):
    return tuple(ct * saved[k] if k in saved else None for k in "ba")

  product.defvjp(forward, backward, symbolic_zeros=True)
  return product


class SymbolicZerosTest(jtu.JaxTestCase):
  def assertSlope(self, f, x, expected, modes=MODES):
    for mode in modes:
      np.testing.assert_allclose(MODES[mode](f, x), expected, 1e-5, 0, 0, mode)

  def test_rule_returns_zero_without_asking_for_them(self):
    f = jax.custom_jvp(lambda x: (x * x, x - 2))
    f.defjvp(
      lambda p, t: (f(*p), (2 * p[0] * t[0], zero_from_primal(p[0], True)))
    )
    self.assertSlope(lambda x: f(x)[0] + jnp.sqrt(f(x)[1]), 2.0, 4)
    # remat removes the unused output from the rule.
    self.assertSlope(jax.checkpoint(lambda x: f(x)[0]), 2.0, 4)

  def test_primitive_jvp_returns_the_public_zero(self):
    flat_p = Primitive("flat")
    flat_p.def_impl(lambda x: x)
    flat_p.def_abstract_eval(lambda x: x)
    ad.primitive_jvps[flat_p] = lambda p, _: (
      p[0],
      zero_from_primal(p[0], True),
    )
    self.assertSlope(lambda x: x * flat_p.bind(x), 3.0, 3)

  def test_primitive_transpose_returns_the_public_zero(self):
    null_p = Primitive("null")
    null_p.def_abstract_eval(lambda x: x)
    ad.primitive_transposes[null_p] = lambda _, x: [SymbolicZero(x.aval)]
    (ct,) = jax.linear_transpose(lambda x: 2 * x + null_p.bind(x), 1.0)(1.0)
    self.assertEqual(ct, 2)

  def test_defjvps_skips_unperturbed_argument(self):
    f = jax.custom_jvp(lambda x, y: x * x + jnp.sqrt(y))
    f.defjvps(lambda t, _, x, y: 2 * x * t, lambda t, _, x, y: t / jnp.sqrt(y))
    self.assertSlope(lambda x: f(x, 0.0), 3.0, 6)

  def test_defjvps_none_is_a_symbolic_zero(self):
    f = jax.custom_jvp(lambda x, y: x * y)
    f.defjvps(None, lambda t, _, x, y: x * t)
    self.assertSlope(lambda x: x + jnp.sqrt(f(x, 0.0)), 3.0, 1)

  def test_defjvps_gives_arrays_to_a_partly_perturbed_argument(self):
    f = jax.custom_jvp(lambda pair, y: pair[0] * pair[1] + y)
    f.defjvps(lambda t, _, p, y: t[0] * p[1] + p[0] * t[1], None)
    self.assertSlope(lambda x: f((x, 5.0), x), 3.0, 5)

  def test_defjvp_replaces_defjvps(self):
    f = jax.custom_jvp(lambda x: x)
    f.defjvps(None)
    f.defjvp(lambda p, t: (p[0], 7 * t[0]))
    self.assertSlope(f, 3.0, 7)

  def test_defjvps_with_no_rule_at_all(self):
    f = jax.custom_jvp(lambda x: jnp.round(x))
    f.defjvps(None)
    self.assertSlope(lambda x: x * f(x), 3.25, 3)

  @parameterized.named_parameters(
    ("bare", lambda f: f),
    ("jit", jax.jit),
    ("remat", jax.checkpoint),
    ("vmap", lambda f: jax.vmap(f, (None, 0))),
  )
  def test_defjvps_broadcasts_the_rules_that_are_left(self, wrap):
    f = jax.custom_jvp(lambda a, b: a - b)
    f.defjvps(lambda t, *_: t, lambda t, *_: -t)
    self.assertSlope(lambda a: wrap(f)(a, jnp.ones((2, 3))).sum(), 1.0, 6)

  def test_defjvps_still_refuses_a_wrong_shape(self):
    f = jax.custom_jvp(lambda a, b: a * b)
    f.defjvps(lambda t, *_: t.sum(), lambda t, *_: t.sum())
    x = jnp.ones(2)
    with self.assertRaisesRegex(TypeError, "corresponding shapes and dtypes"):
      jax.jvp(f, (x, x), (x, x))

  def test_defjvps_leaves_the_symbolic_zeros_flag_off(self):
    f = jax.custom_jvp(lambda a, b: a - b)
    f.defjvps(lambda t, *_: t, lambda t, *_: -t)
    with config.custom_jvp3(False):
      (eqn,) = jax.make_jaxpr(f)(1.0, 2.0).eqns
    self.assertFalse(eqn.params["symbolic_zeros"])
    self.assertEqual(f.jvp((5.0, 2.0), (1.0, 3.0)), (3, -2))

  def test_rule_without_the_option_still_gets_arrays(self):
    f = jax.custom_jvp(lambda a, b: a * b)
    f.defjvp(lambda p, t: (f(*p), p[0] * t[1] + t[0] * p[1]))
    self.assertSlope(lambda x: f(x, 5.0), 3.0, 5)

  def test_symbolic_custom_vjp_in_eager_shard_map(self):
    f = jax.shard_map(
      product_with_named_residual(),
      mesh=jax.sharding.Mesh(jax.devices()[:1], "d"),
      in_specs=jax.P(),
      out_specs=jax.P(),
    )
    self.assertEqual(f(jnp.float32(2), jnp.float32(3)), 6)

  def test_transpose_rule_never_gets_only_zeros(self):
    self.assertSlope(lambda x: scale(x, double(x)), 2.0, 4, ["grad"])

  def test_effects_of_a_transpose_run_without_a_cotangent(self):
    calls = []

    def transpose(_, ct):
      jax.debug.callback(lambda: calls.append(1))
      return ct

    logged = lambda x: linear_call(lambda _, x: x, transpose, (), x)
    self.assertEqual(jax.grad(lambda x: scale(x, logged(x)))(2.0), 2)
    jax.effects_barrier()
    self.assertLen(calls, 1)

  def test_device_put_moves_each_tangent_with_its_value(self):
    devices = [jax.devices()[0], jax.devices()[-1]]
    f = lambda x: jax.device_put([jnp.float32(2), 3 * x], devices)[1]
    _, tangent = jax.jvp(f, (1.0,), (1.0,))
    self.assertEqual((tangent, tangent.devices()), (3, {devices[1]}))

  def test_device_put_keeps_constants_constant(self):
    def f(x):
      constant, y = jax.device_put((jnp.float32(2), x))
      return y * steep_one(constant)

    self.assertSlope(f, 3.0, 1)

  def test_reduce_with_an_index_operand(self):
    def f(x):
      operands = x * jnp.array([1.0, 4.0, 2.0]), jnp.arange(3)
      top, index = lax.reduce(operands, (-np.inf, 0), larger_with_index, (0,))
      return top + index.astype(top.dtype)

    self.assertSlope(f, 1.0, 4)

  def test_reduce_window_with_an_index_operand(self):
    def f(x):
      operands = x * jnp.array([1.0, 4.0, 3.0, 2.0]), jnp.arange(4)
      return lax.reduce_window(
        operands, (-np.inf, 0), larger_with_index, (2,), (2,), "VALID"
      )[0]

    self.assertSlope(f, 1.0, [4, 3], ["jvp"])

  def test_reduce_window_spreads_a_tangent_to_a_constant_operand(self):
    def f(x):
      # Composes maps v -> a * v + b. Only the gains a are perturbed.
      compose = lambda p, q: (p[0] * q[0], p[1] * q[0] + q[1])
      operands = jnp.full(2, x), jnp.full(2, 5.0)
      return lax.reduce_window(
        operands, (1.0, 0.0), compose, (2,), (1,), "VALID"
      )[1]

    self.assertSlope(f, 3.0, [5], ["jvp"])

  def test_reductions_with_every_operand_perturbed(self):
    combine = lambda a, b: (a[0] * b[0], a[1] + b[1])
    operands = lambda x: (jnp.full(3, x), jnp.full(3, 2 * x))
    whole = lambda x: sum(lax.reduce(operands(x), (1.0, 0.0), combine, (0,)))
    window = lambda x: sum(
      lax.reduce_window(operands(x), (1.0, 0.0), combine, (3,), (1,), "VALID")
    )
    self.assertSlope(whole, 2.0, 3 * 2**2 + 6)
    self.assertSlope(window, 2.0, [3 * 2**2 + 6], ["jvp"])

  def test_optimize_remat_with_every_argument_perturbed(self):
    f = jax.custom_vjp(lambda x, y: x * x * y)
    f.defvjp(
      lambda x, y: (x * x * y, (2 * x * y, x * x)),
      lambda slopes, ct: (slopes[0] * ct, slopes[1] * ct),
      optimize_remat=True,
    )
    self.assertEqual(jax.jit(jax.hessian(lambda x: f(x, x)))(2.0), 12)

  def test_optimize_remat_keeps_constants_constant(self):
    f = jax.custom_vjp(lambda x, y: x * x * steep_one(y))
    f.defvjp(
      lambda x, y: (x * x * steep_one(y), 2 * x * steep_one(y)),
      lambda slope, ct: (slope * ct, None),
      optimize_remat=True,
    )
    self.assertEqual(jax.hessian(f)(3.0, 2.0), 2)
    # With the residual unused, the function replaces the forward rule.
    value = lambda x: jax.value_and_grad(f)(x, 2.0)[0]
    self.assertEqual(jax.jit(jax.jacfwd(value))(3.0), 6)


if __name__ == "__main__":
  absltest.main(testLoader=jtu.JaxTestLoader())
