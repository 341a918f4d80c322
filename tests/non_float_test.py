"""Integers, booleans and keys have no tangent, whatever produced them."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax._src import test_util as jtu

jax.config.parse_flags_with_absl()


def cube_and(discrete):
  f = jax.custom_vjp(lambda x: (x**3, discrete(x)))
  f.defvjp(lambda x: (f(x), x), lambda x, cts: (3 * x * x * cts[0],))
  return f


class NonFloatTest(jtu.JaxTestCase):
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

  def test_integer_output_of_custom_vjp_as_a_scan_carry(self):
    def f(x):
      def step(carry, _):
        y, n = cube_and(jnp.int32)(carry[0])
        return (y, carry[1] + n), None

      y, n = jax.lax.scan(step, (x, jnp.int32(0)), length=2)[0]
      return y * n.astype(y.dtype)

    self.assertEqual(jax.grad(f)(jnp.float32(2)), 9 * 2**8 * (2 + 8))

  def test_jacobian_of_floats_keeps_the_dtype_of_its_leaf(self):
    f = lambda x: x.astype(jnp.float32) ** 2
    jacobian = jax.jacrev(f)(jnp.float16(3))
    self.assertEqual((jacobian, jacobian.dtype), (6, jnp.float16))


if __name__ == "__main__":
  absltest.main(testLoader=jtu.JaxTestLoader())
