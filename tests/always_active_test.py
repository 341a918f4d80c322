"""An always-active operation takes part in every differentiation."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax
from jax._src import config
from jax._src import test_util as jtu
from jax.interpreters import ad
from toy_ops import (
  MATRIX,
  Op,
  active,
  op_p,
  ordered,
  take_log,
  with_custom_jvp,
  with_custom_vjp,
)

X = np.float32([0.3, -0.7, 0.5])
M = np.float32(MATRIX)
a, b = active("a"), active("b")


def one_step(f, x):
  return lax.scan(lambda x, _: (f(x), None), x, length=1)[0]


def one_trip(f, x):
  return lax.while_loop(lambda s: s[0], lambda s: (False, f(s[1])), (True, x))[
    1
  ]


WRAPPERS = {
  "plain": lambda f: f,
  "jit": jax.jit,
  "remat": jax.checkpoint,
  "scan": lambda f: lambda x: one_step(f, x),
  "cond": lambda f: lambda x: lax.cond(True, f, jnp.sin, x),
  "switch": lambda f: lambda x: lax.switch(2, [jnp.sin, jnp.cos, f], x),
  "remat_scan": lambda f: jax.checkpoint(lambda x: one_step(f, x)),
  "custom_jvp": with_custom_jvp,
  "jit_custom_jvp": lambda f: jax.jit(with_custom_jvp(f)),
}
REVERSE_WRAPPERS = WRAPPERS | {
  "custom_vjp": with_custom_vjp,
  "jit_custom_vjp": lambda f: jax.jit(with_custom_vjp(f)),
  "remat_custom_vjp": lambda f: jax.checkpoint(with_custom_vjp(f)),
}


def bystander(call):
  """Neither the operand nor the result of `call` has to do with the input."""

  def f(x):
    call(X)
    return jnp.sum(x**3)

  return f


def solve(matvec, rhs):
  """Solves `x + matvec(x) / 8 = rhs`, in a loop that reverse mode refuses."""

  def iterate(operator, rhs):
    return lax.while_loop(
      lambda s: s[0] < 8,
      lambda s: (s[0] + 1, s[1] + rhs - operator(s[1])),
      (0, rhs),
    )[1]

  return lax.custom_linear_solve(
    lambda x: x + matvec(x) / 8, rhs, iterate, iterate
  )


class AlwaysActiveTest(jtu.JaxTestCase):
  def setUp(self):
    super().setUp()
    take_log()

  def test_constant_operand_takes_part(self):
    y = jax.jvp(lambda x: x * a(X), (X,), (X,))
    self.assertEqual(take_log(y), "a a'")

  @parameterized.parameters(*WRAPPERS)
  def test_forward_mode(self, wrapper):
    f = bystander(WRAPPERS[wrapper](a))
    self.assertEqual(take_log(jax.jvp(f, (X,), (X,))), "a a'")
    _, push = jax.linearize(f, X)
    self.assertEqual(take_log(), "a")
    self.assertEqual(take_log(push(X)), "a'")

  @parameterized.parameters(*REVERSE_WRAPPERS)
  def test_reverse_mode(self, wrapper):
    f = jax.grad(bystander(REVERSE_WRAPPERS[wrapper](a)))
    self.assertEqual(take_log(f(X)), "a aT")
    self.assertEqual(take_log(jax.jit(f)(X)), "a aT")

  @parameterized.parameters(*REVERSE_WRAPPERS)
  def test_second_order(self, wrapper):
    f = jax.grad(bystander(REVERSE_WRAPPERS[wrapper](a)))
    ct = jax.jit(jax.grad(lambda x: f(x).sum()))(X)
    self.assertEqual(take_log(ct), "a aT aTT aT")
    self.assertAllClose(ct, 6 * X)

  @parameterized.parameters("plain", "jit", "remat", "scan", "cond")
  def test_transpose_of_a_vjp_function(self, wrapper):
    call = WRAPPERS[wrapper](a)
    y, pull = jax.vjp(lambda x: bystander(call)(x) + b(x).sum(), X)
    take_log()
    (dy,) = jax.linear_transpose(pull, y)((X,))
    self.assertEqual(take_log(dy), "aTT bTT")
    self.assertAllClose(dy, np.sum(3 * X**3 + M @ X))

  def test_no_differentiated_input(self):
    _, pull = jax.vjp(lambda: a(X))
    self.assertEqual(take_log(pull(X)), "a aT")

  def test_stop_gradient_removes_no_call(self):
    ct = jax.grad(lambda x: lax.stop_gradient(a(x)).sum())(X)
    self.assertEqual(take_log(ct), "a aT")
    self.assertAllClose(ct, 0 * X)

  def test_anchor_makes_a_call_linear(self):
    def f(x, token_for):
      a(X, token_for(x))
      return x

    pull = jax.linear_transpose(lambda x: f(x, ad.anchor), X)
    self.assertEqual(take_log(pull(X)), "aT")
    pull = jax.linear_transpose(lambda x: f(x, lax.create_token), X)
    self.assertEqual(take_log(pull(X)), "a")

  def test_while_supports_jvp(self):
    f = bystander(lambda x: one_trip(a, x))
    self.assertEqual(take_log(jax.jvp(f, (X,), (X,))), "a a'")

  @parameterized.product(
    mode=[jax.linearize, jax.vjp], wrap=[lambda f: f, jax.checkpoint]
  )
  def test_while_refuses_other_modes(self, mode, wrap):
    with self.assertRaisesRegex(NotImplementedError, "while_loop.*lax.scan"):
      mode(wrap(bystander(lambda x: one_trip(a, x))), X)

  def test_while_predicate_opts_out(self):
    count = lambda x: lax.while_loop(
      lambda n: n * a(x)[1] < 0.1, lambda n: n + 1, 0
    )
    ct = jax.grad(lambda x: count(X) * x.sum())(X)
    self.assertEqual(take_log(ct), "a a")
    self.assertAllClose(ct, np.ones_like(X))

  def test_while_predicate_that_vmap_batches(self):
    def f(x):
      return lax.while_loop(lambda x: jnp.abs(a(x)).sum() > 0.1, b, x)

    xs = np.stack([X, 9 * X])
    self.assertAllClose(jax.vmap(f)(xs), np.stack([f(x) for x in xs]))

  @parameterized.parameters(lambda f: f, jax.checkpoint)
  def test_linear_solve_with_constant_inputs(self, wrap):
    ct = jax.grad(wrap(lambda x: solve(a, x).sum()))(X)
    calls = take_log(ct)
    self.assertAllClose(
      ct, np.linalg.inv(np.eye(3) + M / 8).sum(0), check_dtypes=False, atol=1e-5
    )
    ct = jax.grad(wrap(bystander(lambda x: solve(a, x))))(X)
    self.assertEqual(take_log(ct), calls)

  def test_custom_vjp_with_constant_input(self):
    ct = jax.grad(bystander(with_custom_vjp(a)))(X)
    self.assertEqual(take_log(ct), "a aT")

  @parameterized.product(
    custom=[with_custom_jvp, with_custom_vjp], wrap=[lambda f: f, jax.jit]
  )
  def test_custom_function_that_takes_a_token(self, custom, wrap):
    call = wrap(lambda x: custom(Op("a", ordered=True))(x, lax.create_token()))
    self.assertEqual(take_log(jax.grad(bystander(call))(X)), "a aT")

  @parameterized.parameters(lambda f: f, jax.jit)
  def test_custom_jvp_with_one_constant_input(self, wrap):
    f = jax.custom_jvp(lambda x, y: x * a(y))
    f.defjvp(lambda p, t: (f(*p), t[0] * (M @ p[1]) + p[0] * a.tangent(t[1])))
    ct = jax.grad(lambda x: wrap(f)(x, X).sum())(X)
    self.assertEqual(take_log(ct), "a aT")
    self.assertAllClose(ct, M @ X)

  def test_exported_function_with_constant_input(self):
    def lower_to_nothing(ctx, *args, op):  # A callback cannot be exported.
      ctx.set_tokens_out(ctx.tokens_in)
      return args

    rules = ((op_p, lower_to_nothing),)
    exported = jax.export.export(jax.jit(a), _override_lowering_rules=rules)(X)
    with mock.patch.object(
      type(exported), "vjp", autospec=True, side_effect=InterruptedError
    ):
      with self.assertRaises(InterruptedError):  # It asks for the rule.
        jax.make_jaxpr(jax.grad(bystander(exported.call)))(X)

  def test_custom_vjp_with_unused_result(self):
    def f(x):
      with_custom_vjp(a)(x)
      return x.sum()

    self.assertEqual(take_log(jax.grad(f)(X)), "a aT")

  def test_custom_function_need_not_be_traceable(self):
    f = jax.custom_jvp(lambda x: a(x) if x[0] > 0 else x)
    f.defjvp(lambda p, t: (f(*p), a.tangent(*t)))
    self.assertEqual(take_log(jax.grad(bystander(f))(X)), "a aT")

  def test_custom_function_never_repeats_an_earlier_effect(self):
    f = jax.custom_jvp(lambda x: a(ordered("b")(x)))
    f.defjvp(lambda p, t: (f(*p), a.tangent(M @ t[0])))
    with self.assertRaisesRegex(NotImplementedError, "Wrap.*jax.jit"):
      jax.grad(bystander(f))(X)
    self.assertEqual(take_log(), "b")
    self.assertEqual(take_log(jax.grad(bystander(jax.jit(f)))(X)), "b a aT")

  def test_custom_function_of_integers_raises(self):
    f = jax.custom_jvp(lambda n: a(X))
    f.defjvp(lambda p, t: (f(*p), a.tangent(0 * X)))
    with self.assertRaisesRegex(NotImplementedError, "Pass it a token"):
      jax.grad(bystander(lambda _: f(1)))(X)

  def test_other_primitive_with_constant_inputs_raises(self):
    with (
      config.custom_vjp3(True),
      self.assertRaisesRegex(NotImplementedError, "always-active"),
    ):
      jax.grad(bystander(with_custom_vjp(a)))(X)

  def test_hijax_custom_vjp_with_unused_result(self):
    def f(x):
      with_custom_vjp(a)(x)
      return x.sum()

    with config.custom_vjp3(True):
      self.assertEqual(take_log(jax.grad(f)(X)), "a aT")

  @jax.checking_leaks()
  def test_no_tracer_outlives_its_trace(self):
    f = jax.jit(lambda x: one_step(with_custom_vjp(a), x).sum())
    self.assertAllClose(jax.grad(f)(X), M.sum(0))
    f = jax.jit(jax.jacfwd(jax.checkpoint(with_custom_jvp(a))))
    self.assertAllClose(f(X), M)

  def test_eager_rule_may_set_a_mesh(self):
    mesh = jax.make_mesh((1,), ("x",))

    def fwd(x):
      with jax.set_mesh(mesh):
        self.assertEqual(jax.sharding.get_mesh(), mesh)
      return 2 * x, None

    f = jax.custom_vjp(lambda x: 2 * x)
    f.defvjp(fwd, lambda _, ct: (3 * ct,))
    self.assertEqual(jax.grad(f)(1.0), 3.0)
    with self.assertRaisesRegex(ValueError, "outside of `jax.jit`"):
      jax.jit(jax.grad(f))(1.0)

  def test_custom_vjp_keeps_other_inputs_constant(self):
    def fwd(x, scale):
      self.assertFalse(scale.perturbed)
      return a(x.value) * scale.value, scale.value

    f = jax.custom_vjp(lambda x, scale: a(x) * scale)
    f.defvjp(
      fwd, lambda scale, ct: (a.T(ct * scale), None), symbolic_zeros=True
    )
    ct = jax.grad(lambda x: jax.jit(f)(x, 2.0).sum())(X)
    self.assertAllClose(ct, 2 * M.sum(0))

  @parameterized.parameters("plain", "jit", "scan")
  def test_linear_functions_hold_only_arrays(self, wrapper):
    f = WRAPPERS[wrapper](a)
    push, pull = jax.linearize(f, X)[1], jax.linear_transpose(f, X)
    for leaf in jax.tree.leaves((push, pull, jax.vjp(f, X)[1])):
      self.assertIsInstance(leaf, jax.Array)
    self.assertAllClose((push(X), *pull(X)), (M @ X, X @ M))

  def test_transpose_of_custom_vjp_raises(self):
    with self.assertRaisesRegex(NotImplementedError, "custom_vjp.*jax.vjp"):
      jax.linear_transpose(with_custom_vjp(a), X)(X)

  def test_remat3(self):
    with config.remat3(True):
      ct = jax.grad(bystander(jax.checkpoint(a)))(X)
    self.assertEqual(take_log(ct), "a aT")

  def test_jacfwd_of_always_batched_op(self):
    jacobian, aux = jax.jacfwd(lambda x: (a(x), b(x)), has_aux=True)(X)
    self.assertAllClose((jacobian, aux), (M, M @ X))

  def test_hessian(self):
    hessian = jax.hessian(lambda x: jnp.sum(a(x) ** 2))(X)
    self.assertAllClose(hessian, 2 * M.T @ M)


if __name__ == "__main__":
  absltest.main(testLoader=jtu.JaxTestLoader())
