"""Flax NNX works on the fork, though it does not import on stock JAX."""

import jax
import jax.numpy as jnp
from absl.testing import absltest
from jax._src import test_util as jtu


class FlaxTest(jtu.JaxTestCase):
  @jax.numpy_rank_promotion("allow")
  def test_nnx_trains(self):
    from flax import nnx

    model = nnx.Linear(2, 1, rngs=nnx.Rngs(0))
    x = jnp.array([[1.0, 2.0], [3.0, 4.0]])
    grads = nnx.jit(nnx.grad(lambda model: model(x).sum()))(model)
    self.assertAllClose(grads.kernel[...], x.sum(0)[:, None])

  def test_fwd_rule_may_draw_from_outer_rngs(self):
    from flax import nnx

    rngs = nnx.Rngs(0)
    f = jax.custom_vjp(lambda x: x)
    f.defvjp(lambda x: (x, jax.random.uniform(rngs())), lambda r, ct: (r * ct,))
    self.assertEqual(jax.grad(f)(1.0), jax.random.uniform(nnx.Rngs(0)()))


if __name__ == "__main__":
  absltest.main(testLoader=jtu.JaxTestLoader())
