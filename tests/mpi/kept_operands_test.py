"""Calls that work in place, on a large operand that may be the caller's."""

import re

import jax
import jax.numpy as jnp
import launcher
import numpy as np
from absl.testing import absltest, parameterized
from harness import MPI, RankTest, jaxmpi, random, rank, size

SHAPE = 1024, 512


def wrapped(xs):
  """The ghost cells of a periodic grid whose rows are cut, filled by NumPy."""
  whole = np.pad(np.concatenate(xs[:, 1:-1, 1:-1]), 1, mode="wrap")
  rows = SHAPE[0] - 2
  return np.stack([whole[r * rows : r * rows + SHAPE[0]] for r in range(size)])


def exchange(x):
  shape = size * (SHAPE[0] - 2), SHAPE[1] - 2
  return jaxmpi.Grid(shape, periodic=True, dims=(size, 1)).exchange(x)


def total(xs):
  return np.stack([xs.sum(0)] * size)


CALLS = (
  ("allreduce", lambda x: jaxmpi.allreduce(x), total),
  ("bcast", lambda x: jaxmpi.bcast(x, 0), lambda xs: xs[[0] * size]),
  ("scan", lambda x: jaxmpi.scan(x), lambda xs: xs.cumsum(0)),
  (
    "reduce",
    lambda x: jaxmpi.reduce(x, MPI.SUM, size - 1),
    lambda xs: np.concatenate([xs[:-1], total(xs)[:1]]),
  ),
  ("exchange", exchange, wrapped),
)


class KeptOperandsTest(RankTest):
  @parameterized.named_parameters(*CALLS)
  def test_ranks_that_keep_and_that_donate_meet(self, call, twin):
    xs = np.asarray(random(size, *SHAPE))
    donating = jax.jit(call, donate_argnums=0)
    for f in call, jax.jit(call):
      x = jnp.array(xs[rank])
      self.assertClose(f(x), twin(xs)[rank])
      got = donating(x + 0) if rank % 2 else f(x)
      self.assertClose(got, twin(xs)[rank])
      np.testing.assert_array_equal(x, xs[rank])

  @parameterized.named_parameters(*CALLS)
  def test_pullback_is_the_adjoint(self, call, twin):
    xs, cts = np.asarray(random(2, size, *SHAPE))
    pull = jax.vjp(call, jnp.array(xs[rank]))[1]
    ct = jnp.array(cts[rank])
    for f in pull, jax.jit(pull):
      got = jaxmpi.vdot(f(ct)[0], xs[rank])
      self.assertClose(got, np.vdot(cts, twin(xs)))
    np.testing.assert_array_equal(ct, cts[rank])

  @parameterized.product(
    call=[CALLS[0][1], CALLS[1][1], exchange], donate=[False, True]
  )
  def test_xla_copies_nothing(self, call, donate):
    launcher.skip_on_gpu()
    x = jnp.ones(SHAPE, np.float32)
    f = jax.jit(lambda x: call(call(x)), donate_argnums=[0] * donate)
    text = f.lower(x).compile().as_text()
    if rank == 0:  # Elsewhere bcast has no operand.
      self.assertIsNone(re.search(r"f32\S* copy\(", text))
      self.assertEqual(text.count("output_to_operand_aliasing"), 1 + donate)


if __name__ == "__main__":
  absltest.main()
