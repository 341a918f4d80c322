"""`from_shared` takes whole models, and lets values differ by rounding."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from flax import nnx
from harness import RankTest, jaxmpi, random, rank, size


def arrays(tree):
  return [np.asarray(x) for x in jax.tree.leaves(tree)]


class Net(nnx.Module):
  def __init__(self):
    rngs = nnx.Rngs(0)
    self.linear = nnx.Linear(2, 8, param_dtype=float, rngs=rngs)
    self.norm = nnx.BatchNorm(8, momentum=0.5, param_dtype=float, rngs=rngs)
    self.dropout = nnx.Dropout(0.5, rngs=rngs)

  def __call__(self, x):
    return jnp.sin(self.dropout(self.norm(self.linear(x)))).sum()


class SharedTest(RankTest):
  @parameterized.parameters(False, True)
  def test_equinox_model(self, jit):
    key = jax.random.key(0)
    layers = [eqx.nn.MLP(2, 3, 4, 1, key=key), eqx.nn.Dropout(0.5)]
    model, xs = eqx.nn.Sequential(layers), random(size, 2)
    local = lambda m, x: m(x, key=key).sum()
    loss = lambda m: jaxmpi.sum_to_shared(
      local(jaxmpi.from_shared(m), xs[rank])
    )
    gradient = eqx.filter_grad(loss)
    got = (eqx.filter_jit(gradient) if jit else gradient)(model)
    want = eqx.filter_grad(lambda m: sum(local(m, x) for x in xs))(model)
    self.assertClose(arrays(got), arrays(want))

  def test_leaves_that_are_not_arrays_are_passed_on(self):
    tree = {"f": jnp.sin, "name": "a", "rate": 0.5, "on": True, "w": np.ones(2)}
    got, _ = jaxmpi.from_shared(tree, token=jax.lax.create_token())
    self.assertIsInstance(got.pop("w"), jax.Array)
    for key, leaf in got.items():
      self.assertIs(leaf, tree[key])

  def test_nnx_model_keeps_its_state(self):
    xs = random(size, 5, 2)
    loss = lambda m: jaxmpi.sum_to_shared(jaxmpi.from_shared(m)(xs[rank]))
    model, twins = Net(), [Net() for _ in xs]
    for _ in range(2):  # The second step needs a new dropout mask.
      got = nnx.jit(nnx.grad(loss))(model)
      each = [nnx.grad(Net.__call__)(m, x) for m, x in zip(twins, xs)]
      want = jax.tree.map(lambda *gs: sum(gs), *each)
      self.assertClose(arrays(got), arrays(want), 1e-5)
      self.assertClose(model.norm.mean[...], twins[rank].norm.mean[...], 1e-5)

  def test_nnx_variable_of_an_unknown_kind_is_refused(self):
    class Count(nnx.Variable):
      pass

    model = Net()
    model.steps = nnx.List([Count(jnp.zeros(()))])
    with self.assertRaisesRegex(TypeError, "from_shared.*Count.*nnx.split"):
      jaxmpi.from_shared(model)

  @parameterized.parameters("bfloat16", "float32", "float64", "complex64")
  def test_rounding_is_no_fault(self, dtype):
    # A fault would end the job, by the time that it exits.
    w = jnp.asarray(random(1000), dtype)
    w += rank * jnp.finfo(dtype).eps * w
    tree = w, 0 * w, w[:0], w.at[0].set(np.nan), w.at[0].set(np.inf)
    loss = lambda tree: jaxmpi.from_shared(tree)[0].real.sum()
    self.assertClose(jax.grad(loss)(tree)[0].real, np.full(1000, size))


if __name__ == "__main__":
  absltest.main()
