"""custom_vmap functions can be differentiated in every mode."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax._src import test_util as jtu
from jax.custom_batching import custom_vmap, sequential_vmap
from jax.experimental import io_callback

jax.config.parse_flags_with_absl()


def plain(w, x):
  return jnp.sin(w * x) * x


@custom_vmap
def broadcasting(w, x):
  return plain(w, x)


@broadcasting.def_vmap
def _(size, in_batched, *args):
  return plain(*(jnp.broadcast_to(a, size) for a in args)), True


def summed(f):
  return lambda *args: f(*args).sum()


def with_vector(f):
  return lambda w, xs: f(w, xs[1])


TRANSFORMS = {
  "linearize": lambda f: with_vector(
    lambda w, x: jax.linearize(lambda w: f(w, x), w)[1](2.0)
  ),
  "jacfwd": lambda f: with_vector(jax.jacfwd(f)),
  "jacrev": lambda f: with_vector(jax.jacrev(f)),
  "hessian": lambda f: with_vector(jax.hessian(f)),
  "grad_of_grad": lambda f: with_vector(jax.grad(jax.grad(f))),
  "grad_of_remat": lambda f: with_vector(
    jax.grad(jax.checkpoint(lambda *args: f(*args) ** 2))
  ),
  "grad_of_vmap": lambda f: jax.grad(summed(jax.vmap(f, (None, 0)))),
  "vmap_of_grad": lambda f: jax.vmap(jax.grad(f, (0, 1)), (None, 0)),
  "vmap_of_jacfwd": lambda f: jax.vmap(jax.jacfwd(f), (None, 0)),
}


class CustomVmapAdTest(jtu.JaxTestCase):
  def test_constant_operand_gets_no_tangent(self):
    f = sequential_vmap(lambda x, y: (3 * x, jnp.sqrt(y)))
    _, slope = jax.jvp(lambda x: sum(f(x, 0.0)), (1.0,), (1.0,))
    self.assertEqual(slope, 3)

  def test_batched_jvp_has_one_batch_axis(self):
    xs = jnp.array([1.0, 2.0, 3.0])

    def slopes(f):
      return jax.vmap(lambda w, x: jax.jvp(lambda w: f(w, x), (w,), (w,)))

    self.assertAllClose(slopes(broadcasting)(xs, xs), slopes(plain)(xs, xs))

  def test_grad(self):
    self.assertEqual(jax.grad(sequential_vmap(lambda x: x**3))(2.0), 12)

  @parameterized.product(name=list(TRANSFORMS), sequential=(False, True))
  def test_agrees_with_the_plain_function(self, name, sequential):
    f = sequential_vmap(plain) if sequential else broadcasting
    args = 0.5, jnp.array([1.0, 2.0, 3.0])
    self.assertAllClose(
      jax.jit(TRANSFORMS[name](f))(*args), TRANSFORMS[name](plain)(*args)
    )

  def test_backward_pass_is_batched_by_the_rule(self):
    f = custom_vmap(lambda x: x**2)
    f.def_vmap(lambda size, in_batched, xs: (xs**3, True))
    xs = jnp.array([1.0, 2.0])
    self.assertAllClose(jax.vmap(jax.grad(f))(xs), 3 * xs**2)

  def test_unused_output_gets_no_cotangent(self):
    f = sequential_vmap(lambda x: (2 * x, jnp.sqrt(x)))
    self.assertEqual(jax.grad(lambda x: f(x)[0])(0.0), 2)

  def test_custom_vjp_inside(self):
    square = jax.custom_vjp(lambda x: x * x)
    square.defvjp(lambda x: (x * x, x), lambda x, ct: (5 * x * ct,))
    jacobian = jax.jacrev(sequential_vmap(square))(jnp.array([1.0, 2.0]))
    np.testing.assert_allclose(jacobian, [[5, 0], [0, 10]])

  def test_side_effect_is_not_repeated(self):
    @sequential_vmap
    def f(x):
      io_callback(lambda: None, None)
      return x * x

    with self.assertRaisesRegex(NotImplementedError, "repeat its side effects"):
      jax.grad(f)(1.0)

  def test_debug_callback_is_no_obstacle(self):
    @sequential_vmap
    def f(x):
      jax.debug.callback(lambda: None)
      return x * x

    self.assertEqual(jax.grad(f)(3.0), 6)


if __name__ == "__main__":
  absltest.main(testLoader=jtu.JaxTestLoader())
