"""vmap and checkify give a custom rule the outputs of its staged function."""

import jax
import jax.numpy as jnp
from absl.testing import absltest, parameterized
from jax._src import test_util as jtu
from jax.experimental import checkify

jax.config.parse_flags_with_absl()

KINDS = ("jvp", "vjp")


def zeros_like(x):
  return jnp.zeros(x.shape, x.dtype)


def with_slope(kind, fun, rule_fun, slope):
  """`fun`, whose rule computes `rule_fun` and has the derivative `slope`."""
  if kind == "jvp":
    f = jax.custom_jvp(fun)
    f.defjvp(lambda p, t: (rule_fun(*p), slope(*p) * t[0]))
  else:
    f = jax.custom_vjp(fun)
    f.defvjp(lambda x: (rule_fun(x), x), lambda x, ct: (slope(x) * ct,))
  return f


def weighted_gradient(f, x):
  """Weights each output differently, so that a mixed-up axis shows."""
  weights = jnp.arange(x.size, dtype=x.dtype).reshape(x.shape)
  return jax.grad(lambda x: (weights * f(x)).sum())(x), weights


class CustomRuleBatchingTest(jtu.JaxTestCase):
  def test_rule_batches_along_another_axis(self):
    # The product keeps the batch axis in place, and the scan moves it.
    by_rows = lambda x: jax.lax.map(lambda v: 2 * v, x)
    for kind in KINDS:
      f = with_slope(kind, lambda x: 2 * x, by_rows, lambda _: 2)
      g = jax.jit(jax.vmap(f))
      gradient, weights = weighted_gradient(g, jnp.ones((3, 3)))
      self.assertAllClose(gradient, 2 * weights)

  @parameterized.parameters(*KINDS)
  def test_rule_less_batched_than_function(self, kind):
    f = with_slope(kind, lambda x: 0 * x, lambda _: 0.0, lambda _: 0)
    value, pullback = jax.vjp(jax.jit(jax.vmap(f)), jnp.ones(3))
    self.assertAllClose((value, *pullback(jnp.ones(3))), (jnp.zeros(3),) * 2)

  # As on stock JAX, the staged output that nothing reads gets the rule's shape.
  @jax.enable_checks(False)
  def test_rule_more_batched_than_function(self):
    f = with_slope("jvp", zeros_like, lambda x: 0 * x, lambda x: x)
    x = jnp.array([1.0, 2.0, 3.0])
    gradient, weights = weighted_gradient(jax.jit(jax.vmap(f)), x)
    self.assertAllClose(gradient, x * weights)

  def test_function_that_ignores_its_input_may_stay_shared(self):
    traces = []
    f = jax.custom_jvp(lambda soft, hard: hard)
    f.defjvp(lambda p, t: traces.append(None))
    g = jax.jit(jax.vmap(f, (0, None), None))
    self.assertEqual((g(jnp.ones(2), 3.0), traces), (3, []))

  def test_shared_output_stays_shared(self):
    f = jax.custom_jvp(lambda x, y: (2 * x, 3 * y))
    f.defjvp(lambda p, t: (f(*p), (2 * t[0], 3 * t[1])))
    g = jax.jit(jax.vmap(f, (0, None), (0, None)))
    self.assertEqual(jax.grad(lambda y: g(jnp.ones(4), y)[1])(1.0), 3)

  def test_shared_integer_output_needs_no_trace_of_the_rule(self):
    traces = []
    f = jax.custom_jvp(lambda x: (2 * x, jnp.int32(1)))
    f.defjvp(lambda p, t: traces.append(None))
    y, n = jax.jit(jax.vmap(f, out_axes=(0, None)))(jnp.ones(2))
    self.assertEqual((y.tolist(), n, traces), ([2, 2], 1, []))

  def test_rule_that_raises_is_harmless_until_needed(self):
    f = jax.custom_jvp(zeros_like)
    f.defjvp(lambda p, t: 1 / 0)
    g = jax.jit(jax.vmap(f))
    self.assertAllClose(g(jnp.ones(2)), jnp.zeros(2))
    with self.assertRaises(ZeroDivisionError):
      jax.jacfwd(g)(jnp.ones(2))

  def test_checkify_of_custom_vjp_under_jit(self):
    f = with_slope("vjp", jnp.sqrt, jnp.sqrt, lambda x: 5 * x)
    checked = jax.jit(checkify.checkify(f, errors=checkify.nan_checks))
    self.assertEqual(jax.grad(lambda x: checked(x)[1])(4.0), 20)
    self.assertIn("nan", checked(-1.0)[0].get())

  @parameterized.product(kind=KINDS, staged=(False, True))
  def test_checkify_keeps_an_earlier_error(self, kind, staged):
    def f(x):
      checkify.check(x < 0, "not negative")
      return with_slope(kind, jnp.sqrt, jnp.sqrt, lambda x: 5 * x)(x)

    checked = checkify.checkify(f, errors=checkify.all_checks)
    checked = jax.jit(checked) if staged else checked
    slope, error = jax.grad(lambda x: checked(x)[::-1], has_aux=True)(4.0)
    self.assertEqual(slope, 20)
    self.assertIn("not negative", error.get())


if __name__ == "__main__":
  absltest.main(testLoader=jtu.JaxTestLoader())
