"""Linear code that a rule may apply to tangents can be transposed."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax._src import test_util as jtu
from jax.custom_derivatives import linear_call

jax.config.parse_flags_with_absl()

MATRIX = np.array([[4, 1], [2, 3]], np.float32)


def on_tangents(linear):
  """Returns `linear`, with itself as its JVP rule."""
  f = jax.custom_jvp(linear)
  f.defjvp(lambda p, t: (linear(*p), linear(*t)))
  return f


def multiply(matrix, x):
  return linear_call(lambda m, x: m @ x, lambda m, ct: ct @ m, matrix, x)


class TranspositionTest(jtu.JaxTestCase):
  def assertJacobian(self, f, expected):
    for jacobian in jax.jacfwd, jax.jacrev:
      np.testing.assert_allclose(jacobian(f)(jnp.ones(2)), expected, atol=1e-5)

  def test_custom_vjp_function_on_tangents(self):
    # The host function has no transpose: the backward rule has to be used.
    on_host = lambda m, x: jax.pure_callback(
      np.dot, x, m, x, vmap_method="sequential"
    )
    apply = jax.custom_vjp(on_host)
    apply.defvjp(
      lambda m, x: (apply(m, x), m), lambda m, ct: (None, on_host(m.T, ct))
    )
    self.assertJacobian(on_tangents(lambda x: apply(MATRIX, x)), MATRIX)

  @parameterized.parameters(False, True)
  def test_custom_vjp_with_a_constant_and_a_forwarded_residual(self, staged):
    matrix = jnp.asarray(MATRIX)
    apply = jax.custom_vjp(lambda k, x: k * (matrix @ x))
    apply.defvjp(
      lambda k, x: (apply(k, x), k), lambda k, ct: (None, k * (ct @ matrix))
    )
    f = lambda x: apply(jnp.float32(5), x)
    self.assertJacobian(on_tangents(jax.jit(f) if staged else f), 5 * MATRIX)

  def test_vmap_of_linear_call(self):
    self.assertJacobian(lambda x: multiply(MATRIX, x), MATRIX)

  def test_vmap_of_linear_call_over_its_residual(self):
    stack = np.stack([MATRIX, 2 * MATRIX.T], axis=1)
    f = lambda x: jax.vmap(multiply, (1, None))(stack, x).sum(0)
    self.assertJacobian(f, MATRIX + 2 * MATRIX.T)

  def test_vmap_of_linear_call_keeps_its_transpose(self):
    f = lambda x: linear_call(lambda _, x: 2 * x, lambda _, ct: 5 * ct, (), x)
    (ct,) = jax.linear_transpose(jax.vmap(f), jnp.ones(2))(jnp.ones(2))
    self.assertAllClose(ct, jnp.full(2, 5.0))


if __name__ == "__main__":
  absltest.main(testLoader=jtu.JaxTestLoader())
