"""A Flax and Optax training step, for `make test-downstream`. It needs Flax."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl.testing import absltest
from flax import linen, nnx

X = np.random.default_rng(0).normal(size=(32, 4)).astype(np.float32)
Y = np.sin(X[:, :1])
STEPS = 30


class Block(linen.Module):
  @linen.compact
  def __call__(self, x, _):
    y = linen.BatchNorm(use_running_average=False)(linen.Dense(4)(x))
    return x + linen.Dropout(0.1, deterministic=False)(jnp.tanh(y)), None


class Network(linen.Module):
  @linen.compact
  def __call__(self, x):
    blocks = linen.scan(
      linen.remat(Block),
      variable_axes={"params": 0, "batch_stats": 0},
      split_rngs={"params": True, "dropout": True},
      length=3,
    )
    return linen.Dense(1)(blocks()(x, None)[0])


class TrainingTest(absltest.TestCase):
  def test_linen(self):
    network, optimizer = Network(), optax.MultiSteps(optax.adamw(0.05), 2)
    traces = []

    def loss(params, rest, key):
      y, rest = network.apply(
        {"params": params, **rest}, X, rngs=key, mutable="batch_stats"
      )
      return optax.l2_loss(y, Y).mean(), rest

    @jax.jit
    def step(state, key):
      traces.append(None)
      params, rest, moments = state
      (value, rest), grads = jax.value_and_grad(loss, has_aux=True)(
        params, rest, key
      )
      updates, moments = optimizer.update(grads, moments, params)
      return (optax.apply_updates(params, updates), rest, moments), value

    rest = network.init(jax.random.key(0), X)
    params = rest.pop("params")
    state, losses = (params, rest, optimizer.init(params)), []
    for key in jax.random.split(jax.random.key(1), STEPS):
      state, value = step(state, key)
      losses.append(value)
    self.assertLess(losses[-1], losses[0] / 2)
    self.assertLen(traces, 1)

  def test_nnx(self):
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
      nnx.Linear(4, 8, rngs=rngs),
      nnx.BatchNorm(8, rngs=rngs),
      nnx.tanh,
      nnx.Linear(8, 1, rngs=rngs),
    )
    optimizer = nnx.Optimizer(model, optax.adam(0.05), wrt=nnx.Param)
    traces = []

    @nnx.jit
    def step(model, optimizer):
      traces.append(None)
      loss = nnx.value_and_grad(lambda m: optax.l2_loss(m(X), Y).mean())
      value, grads = loss(model)
      optimizer.update(model, grads)
      return value

    losses = [step(model, optimizer) for _ in range(STEPS)]
    self.assertLess(losses[-1], losses[0] / 2)
    self.assertLen(traces, 1)


if __name__ == "__main__":
  absltest.main()
