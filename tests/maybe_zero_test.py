"""A transpose rule can say at run time that a cotangent is a symbolic zero."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax
from jax.experimental import io_callback
from jax.extend import core
from jax.interpreters import ad, batching, mlir

# It stands for a message: x goes to a peer, which uses it or not.
give_p = core.Primitive("give")
give_p.def_impl(lambda x, used: x * used)
give_p.def_abstract_eval(lambda x, used: x)
mlir.register_lowering(give_p, mlir.lower_fun(give_p.impl, False))
batching.primitive_batchers[give_p] = lambda args, dims: (
  give_p.bind(*args),
  dims[0],
)
ad.defjvp(give_p, lambda dx, x, used: give_p.bind(dx, used), None)


def _transpose(ct, x, used):
  ct = give_p.bind(ct, used)
  return [ad.MaybeZero(ct, used) if hasattr(ad, "MaybeZero") else ct, None]


ad.primitive_transposes[give_p] = _transpose


def both(x):
  return x**3, jnp.sqrt(x)


def in_scan(f):
  def g(x):
    ys = lax.map(f, jnp.stack([x, x]))
    return [y.mean(0) for y in ys]

  return g


def in_carry(f):
  return lambda x: lax.fori_loop(0, 2, lambda _, s: (x, *f(s[0])), (x,) * 3)[1:]


WRAPPERS = {
  "plain": lambda f: f,
  "jit": jax.jit,
  "checkpoint": jax.checkpoint,
  "cond": lambda f: lambda x: lax.cond(x.sum() > 0, f, f, x),
  "scan": in_scan,
  "carry": in_carry,
}


def loss(x, used, wrap=WRAPPERS["plain"]):
  cube, root = wrap(both)(x)
  return (cube + give_p.bind(root, jnp.asarray(used))).sum()


class MaybeZeroTest(parameterized.TestCase):
  def test_infinite_slope_before_an_unused_result(self):
    gradient = jax.grad(loss)(jnp.array([0.0, 4.0]), False)
    np.testing.assert_allclose(gradient, [0, 48])

  @parameterized.parameters(*WRAPPERS)
  def test_flag_enters(self, name):
    gradient = jax.jit(jax.grad(lambda x, used: loss(x, used, WRAPPERS[name])))
    np.testing.assert_allclose(gradient(jnp.array([0.0, 4.0]), False), [0, 48])
    np.testing.assert_allclose(
      gradient(jnp.array([1.0, 4.0]), True), [3.5, 48.25]
    )

  @parameterized.parameters("jit", "checkpoint", "cond")
  def test_flag_leaves(self, name):
    def f(x, used):
      give = WRAPPERS[name](lambda y: give_p.bind(y, used))
      return (x + give(jnp.sqrt(x))).sum()

    gradient = jax.jit(jax.grad(f))
    np.testing.assert_allclose(gradient(jnp.array([0.0, 4.0]), False), [1, 1])
    np.testing.assert_allclose(gradient(jnp.array([4.0]), True), [1.25])

  def test_nan_of_a_live_cotangent_stays(self):
    gradient = jax.grad(lambda x: 0 * loss(x, True))(jnp.zeros(1))
    self.assertTrue(np.isnan(gradient).all())

  @parameterized.parameters(jax.jacfwd, jax.jacrev)
  def test_second_order(self, outer):
    hessian = outer(jax.grad(loss))
    np.testing.assert_allclose(
      hessian(jnp.array([0.0, 4.0]), False), np.diag([0, 24])
    )
    np.testing.assert_allclose(hessian(jnp.array([4.0]), True), [[24 - 1 / 32]])

  @parameterized.product(effect=[False, True], wrap=[lambda f: f, jax.jit])
  def test_flag_passes_a_custom_rule_unless_it_has_an_effect(
    self, effect, wrap
  ):
    def backward(x, ct):
      if effect:  # It may have received more.
        io_callback(lambda: None, None, ordered=True)
      return (ct / x,)

    log = jax.custom_vjp(jnp.log)
    log.defvjp(lambda x: (log(x), x), backward)
    gradient = wrap(jax.grad(lambda x: give_p.bind(log(x), np.False_)))
    np.testing.assert_equal(float(gradient(0.0)), np.nan if effect else 0)


if __name__ == "__main__":
  absltest.main()
