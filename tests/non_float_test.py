"""Integers, booleans and keys have no tangent, whatever produced them."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax._src import test_util as jtu
from jax.experimental.ode import odeint

jax.config.parse_flags_with_absl()


def cube_and(discrete):
  f = jax.custom_vjp(lambda x: (x**3, discrete(x)))
  f.defvjp(lambda x: (f(x), x), lambda x, cts: (3 * x * x * cts[0],))
  return f


def at_time_one(field, *args):
  return odeint(field, 1.0, jnp.array([0.0, 1.0]), *args)[1]


class NonFloatTest(jtu.JaxTestCase):
  def assertDecaySlope(self, actual, n):
    """Compares with d/dk exp(-k n) at k = 1/4."""
    np.testing.assert_allclose(actual, -n * np.exp(-n / 4), rtol=1e-3)

  def test_integer_output_of_custom_vjp_feeds_callback(self):
    def f(x):
      y, n = cube_and(jnp.int32)(x)
      return y * jax.pure_callback(np.negative, n, n).astype(y.dtype)

    self.assertEqual(jax.grad(f)(2.0), -24)
    self.assertEqual(jax.grad(jax.jit(f))(2.0), -24)

  @parameterized.named_parameters(
    ("bool", lambda x: x > 0),
    ("int", lambda x: x.astype(jnp.int8)),
    ("key", lambda x: jax.random.key(x.astype(jnp.int32))),
  )
  def test_discrete_output_of_custom_vjp_is_no_tracer(self, discrete):
    def f(x):
      y, other = cube_and(discrete)(x)
      self.assertNotIsInstance(other, jax.core.Tracer)
      return y

    self.assertEqual(jax.grad(f)(jnp.float32(2)), 12)

  def test_defjvps_does_not_add_float0(self):
    nothing = np.zeros((), jax.float0)
    f = jax.custom_jvp(lambda x, y: (x * y, x > y))
    f.defjvps(
      lambda t, _, x, y: (t * y, nothing), lambda t, _, x, y: (x * t, nothing)
    )
    self.assertEqual(jax.grad(lambda x: f(x, x)[0])(3.0), 6)

  def test_jacrev_with_integer_argument(self):
    jacobian = jax.jacrev(lambda x, n: x ** n[0], (0, 1), allow_int=True)
    with jax.numpy_dtype_promotion("standard"):
      by_x, by_n = jacobian(jnp.array([1.0, 2.0]), jnp.array([3, 0, 0]))
    self.assertAllClose(by_x, jnp.diag(jnp.array([3.0, 12.0])))
    self.assertEqual((by_n.shape, by_n.dtype), ((2, 3), jax.float0))

  def test_jacfwd_with_boolean_output(self):
    of_sum, of_flag = jax.jacfwd(lambda x: (x.sum(), x > 0))(jnp.ones(3))
    self.assertAllClose(of_sum, jnp.ones(3))
    self.assertEqual((of_flag.shape, of_flag.dtype), ((3, 3), jax.float0))

  def test_odeint_with_integer_argument(self):
    field = lambda y, t, p: -p["k"] * p["n"].astype(y.dtype) * y
    f = lambda k: at_time_one(field, {"k": k, "n": jnp.int32(3)})
    self.assertDecaySlope(jax.grad(f)(0.25), 3)

  def test_closure_convert_hoists_traced_integer(self):
    f = lambda k, n: at_time_one(lambda y, t: -k * n.astype(y.dtype) * y)
    self.assertDecaySlope(jax.grad(jax.jit(f))(0.25, 3), 3)

  def test_closure_convert_hoists_batched_constant(self):
    f = lambda k, n: at_time_one(lambda y, t: -k * n * y)
    total = lambda k: jax.vmap(f, (None, 0))(k, jnp.full(2, 3.0)).mean()
    self.assertDecaySlope(jax.grad(total)(0.25), 3)


if __name__ == "__main__":
  absltest.main(testLoader=jtu.JaxTestLoader())
