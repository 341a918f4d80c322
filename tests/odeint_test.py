"""odeint is differentiable beside arguments and closures that are not."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax._src import test_util as jtu
from jax.experimental.ode import odeint

jax.config.parse_flags_with_absl()


def at_time_one(field, *args):
  return odeint(field, 1.0, jnp.array([0.0, 1.0]), *args, mxstep=1000)[1]


class OdeintTest(jtu.JaxTestCase):
  def assertDecaySlope(self, actual, n):
    """Compares with d/dk exp(-k n) at k = 1/4."""
    np.testing.assert_allclose(actual, -n * np.exp(-n / 4), rtol=1e-3)

  def test_integer_argument(self):
    field = lambda y, t, p: -p["k"] * p["n"].astype(y.dtype) * y
    f = lambda k: at_time_one(field, {"k": k, "n": jnp.int32(3)})
    self.assertDecaySlope(jax.grad(f)(0.25), 3)

  def test_key_argument(self):
    key = jax.random.key(0)
    field = lambda y, t, k, key: -k * jax.random.uniform(key) * y
    slope = jax.grad(lambda k: at_time_one(field, k, key))(0.25)
    self.assertDecaySlope(slope, float(jax.random.uniform(key)))

  def test_closes_over_a_traced_integer(self):
    f = lambda k, n: at_time_one(lambda y, t: -k * n.astype(y.dtype) * y)
    self.assertDecaySlope(jax.grad(jax.jit(f))(0.25, 3), 3)

  def test_closes_over_batched_data(self):
    f = lambda k, n: at_time_one(lambda y, t: -k * n * y)
    total = lambda k: jax.vmap(f, (None, 0))(k, jnp.full(2, 3.0)).mean()
    self.assertDecaySlope(jax.grad(total)(0.25), 3)

  def test_batched_data_does_not_change_the_steps(self):
    def f(k, data):
      field = lambda y, t: -k * y * jnp.sin(data * t).mean()
      times = jnp.array([0.0, 3.0])
      return odeint(field, 1.0, times, rtol=1e-3, atol=1e-3)[1]

    data = jnp.arange(200.0).reshape(2, 100) / 20
    np.testing.assert_allclose(
      jax.vmap(jax.grad(f), (None, 0))(1.0, data),
      [jax.grad(f)(1.0, row) for row in data],
      rtol=1e-3,
    )

  def test_second_derivative_with_batched_data(self):
    f = lambda k, n: at_time_one(lambda y, t: -k * n * y)
    curvatures = jax.vmap(jax.grad(jax.grad(f)), (None, 0))
    n = np.array([1.0, 3.0], np.float32)
    self.assertAllClose(curvatures(0.25, n), n**2 * np.exp(-n / 4), rtol=1e-3)

  @parameterized.parameters(False, True)
  def test_closes_over_batched_data_with_an_infinite_slope(self, staged):
    f = lambda k, n: at_time_one(lambda y, t: -k * jnp.sqrt(n) * y)
    slopes = jax.vmap(jax.grad(f), (None, 0))
    slopes = jax.jit(slopes) if staged else slopes
    self.assertDecaySlope(slopes(0.25, jnp.array([0.0, 9])), np.array([0, 3]))

  def test_infinite_slope_in_a_constant(self):
    field = lambda y, t, k, n: -k * (3 + jnp.sqrt(n)) * y
    slope = jax.grad(lambda k: at_time_one(field, k, 0.0))(0.25)
    self.assertDecaySlope(slope, 3)

  def test_infinite_slope_in_a_perturbed_argument_is_not_hidden(self):
    field = lambda y, t, n: -jnp.sqrt(n) * y
    self.assertFalse(
      np.isfinite(jax.grad(lambda n: at_time_one(field, n))(0.0))
    )

  def test_gradient_is_the_same_whatever_else_is_differentiated(self):
    f = lambda k, n: at_time_one(lambda y, t, k, n: -k * n * y, k, n)
    alone = jax.grad(f)(0.25, 3.0)
    self.assertDecaySlope(alone, 3)
    self.assertAllClose(alone, jax.grad(f, (0, 1))(0.25, 3.0)[0])

  def test_closure_convert_still_hoists_only_what_may_be_perturbed(self):
    @jax.jit
    def f(w, n):
      converted, hoisted = jax.closure_convert(lambda x: (w * x)[n], w)
      self.assertEqual([x.dtype for x in hoisted], [w.dtype])
      return converted(2 * w, *hoisted)

    self.assertEqual(f(jnp.array([1.0, 3.0]), 1), 18)


if __name__ == "__main__":
  absltest.main(testLoader=jtu.JaxTestLoader())
