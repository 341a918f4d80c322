"""stop_gradient is an identity that cuts derivatives, on every type."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax
from jax._src import test_util as jtu
from jax.experimental import hijax, primal_tangent_dtype

jax.config.parse_flags_with_absl()


@dataclasses.dataclass
class Boxed:
  value: jax.Array


@dataclasses.dataclass(frozen=True)
class BoxedType(hijax.HiType):
  """A type that is no array, and so has no dtype."""

  def lo_ty(self):
    return [jax.core.ShapedArray((), np.float32)]

  def lower_val(self, box):
    return [box.value]

  def raise_val(self, value):
    return Boxed(value)


hijax.register_hitype(Boxed, lambda _: BoxedType())


def leaky_relu_tangent(x, t):
  return lax.cond(x > 0, lambda t: t, lambda t: t / 8, t)


class StopGradientTest(jtu.JaxTestCase):
  def test_extended_dtype_with_float_tangents(self):
    fixed = primal_tangent_dtype(jnp.int16, jnp.float32)
    cast = lax.convert_element_type
    pack = jax.custom_jvp(lambda x: cast(cast(x, jnp.int16), fixed))
    unpack = jax.custom_jvp(lambda q: cast(cast(q, jnp.int16), jnp.float32))
    pack.defjvps(lambda t, *_: t)
    unpack.defjvps(lambda t, *_: t)
    f = lambda x: x + unpack(lax.stop_gradient(pack(x)))
    self.assertEqual(jax.jit(jax.value_and_grad(f))(5.0), (10, 1))
    self.assertEqual(jax.jit(jax.jacfwd(f))(5.0), 1)

  def test_token_is_returned_as_it_is(self):
    token = lax.create_token()
    self.assertIs(lax.stop_gradient(token), token)
    self.assertEmpty(jax.make_jaxpr(lax.stop_gradient)(token).eqns)

  def test_key_is_returned_as_it_is(self):
    key = jax.random.key(4)
    self.assertIs(lax.stop_gradient(key), key)

  @parameterized.parameters(False, True)
  def test_hijax_value(self, staged):
    f = jax.jit(lax.stop_gradient) if staged else lax.stop_gradient
    self.assertEqual(f(Boxed(jnp.float32(5))).value, 5)

  @parameterized.parameters(False, True)
  def test_tree_that_holds_a_ref(self, staged):
    count = jax.new_ref(jnp.float32(0))
    f = lambda w: w * lax.stop_gradient({"w": w, "count": count})["w"]
    self.assertEqual(jax.grad(jax.jit(f) if staged else f)(3.0), 3)

  def test_stopped_ref_is_the_same_memory(self):
    ref = jax.new_ref(jnp.float32(0))
    lax.stop_gradient(ref)[...] = jnp.float32(4)
    self.assertEqual(ref[...], 4)

  def test_staged_use_of_a_stopped_ref_is_explained(self):
    f = lambda x: lax.stop_gradient({"state": jax.new_ref(x)})["state"][...]
    with self.assertRaisesRegex(TypeError, r"stop_gradient\(ref\[...\]\)"):
      jax.jit(f)(1.0)

  def test_derivative_of_a_linear_function_is_still_stopped(self):
    self.assertEqual(jax.grad(lambda x: x + 3 * lax.stop_gradient(x))(1.0), 1)

  def test_transpose_is_the_identity(self):
    f = lambda x: 3 * lax.stop_gradient(x)
    self.assertEqual(jax.linear_transpose(f, 1.0)(2.0), (6,))

  def test_transpose_of_batched_cond(self):
    xs = jnp.array([3.0, -3.0])
    f = lambda ts: jax.vmap(leaky_relu_tangent)(xs, ts)
    (ct,) = jax.linear_transpose(f, xs)(jnp.array([2.0, 16.0]))
    self.assertAllClose(ct, jnp.array([2.0, 2.0]))

  def test_second_derivative_through_a_batched_cond_on_tangents(self):
    f = jax.custom_jvp(lambda x: jnp.maximum(x, x / 8))
    f.defjvps(lambda t, _, x: leaky_relu_tangent(x, t))
    loss = lambda xs: (jax.vmap(f)(xs) ** 2).sum()
    self.assertAllClose(
      jax.hessian(loss)(jnp.array([3.0, -3.0])),
      jnp.diag(jnp.array([2, 2 / 64])),
    )


if __name__ == "__main__":
  absltest.main(testLoader=jtu.JaxTestLoader())
