"""Collectives whose blocks differ in length."""

import ctypes

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from harness import MPI, RankTest, jaxmpi, random, rank, size

COUNTS = (2, 0, 3)
SENT = np.array([[1, 0, 2], [0, 0, 0], [3, 1, 1]])  # From row to column.


def joined(xs):
  return jnp.concatenate([x[:n] for x, n in zip(xs, COUNTS)])


def blocks(x, counts):
  return jnp.split(x[: sum(counts)], np.cumsum(counts)[:-1])


def exchanged(xs):
  cut = [blocks(x, counts) for x, counts in zip(xs, SENT)]
  return [jnp.concatenate(column) for column in zip(*cut)]


def rows(x, n):
  return jax.tree.map(lambda leaf: leaf[:n], x)


# Each is a call on five rows, and what all ranks get from all ranks' rows.
CALLS = {
  "allgatherv": (
    lambda x: jaxmpi.allgatherv(rows(x, COUNTS[rank]), COUNTS),
    lambda xs: [joined(xs)] * 3,
  ),
  "gatherv_to_a_root_with_no_rows": (
    lambda x: jaxmpi.gatherv(rows(x, COUNTS[rank]), COUNTS, 1),
    lambda xs: [xs[0][:2], joined(xs), xs[2][:3]],
  ),
  "scatterv": (
    lambda x: jaxmpi.scatterv(
      x if rank == 2 else rows(x, COUNTS[rank]), COUNTS, 2
    ),
    lambda xs: blocks(xs[2], COUNTS),
  ),
  "alltoallv": (
    lambda x: jaxmpi.alltoallv(
      rows(x, SENT[rank].sum()), SENT[rank], SENT[:, rank]
    ),
    exchanged,
  ),
}
each_call = parameterized.named_parameters(
  (name, *pair) for name, pair in CALLS.items()
)


class UnevenTest(RankTest):
  ranks = 3

  @each_call
  def test_matches_twin(self, f, twin):
    xs = random(size, 5, 2)
    self.assertMatchesTwin(lambda x: f(x * x), lambda xs: twin(xs * xs), xs)

  @each_call
  def test_batch_of_pytrees(self, f, twin):
    xs = random(size, 5, 4)
    ns = (100 * xs[:, :, 0]).astype(np.int8)
    got = jax.jit(jax.vmap(lambda x: f([x, ns[rank]]), 1, 1))(xs[rank])
    want = jax.jit(
      lambda: [twin(xs)[rank], twin(ns[..., None] + [0] * 4)[rank]]
    )
    self.assertClose(got, want())

  @each_call
  def test_more_elements_than_one_count_holds(self, f, twin):
    limit = ctypes.c_int64.in_dll(
      jaxmpi._runtime.library.native, "jaxmpi_max_count"
    )
    self.addCleanup(setattr, limit, "value", limit.value)
    limit.value = 7
    self.assertMatchesTwin(f, twin, random(size, 5, 3), order=1)

  def test_no_rows_at_all(self):
    def f(x):
      x = jaxmpi.allgatherv(x, [0] * size)
      x = jaxmpi.scatterv(jaxmpi.gatherv(x, [0] * size, 0), [0] * size, 0)
      return jaxmpi.alltoallv(x, [0] * size, [0] * size).sum()

    self.assertEqual(jax.jit(jax.grad(f))(np.ones((0, 2))).shape, (0, 2))

  @parameterized.parameters("allgatherv", "gatherv", "scatterv", "alltoallv")
  def test_counts_that_do_not_fit_raise_while_tracing(self, name):
    def call(counts):
      rest = {"allgatherv": (), "alltoallv": (counts,)}.get(name, (rank,))
      jax.eval_shape(lambda: getattr(jaxmpi, name)(np.ones(1), counts, *rest))

    for counts, words in (
      ([1] * (size + 1), "one for each rank"),
      ([-1] * size, "0 or more"),
      ([2] * size, "as the counts say"),
    ):
      with self.assertRaisesRegex(ValueError, f"{name}.*{words}"):
        call(counts)

  def test_narrow_floats_and_counts_in_an_array(self):
    counts = jnp.array(MPI.COMM_WORLD.allgather(rank))
    f = lambda x: jaxmpi.allgatherv(x, counts).sum()
    x = np.ones(rank, jnp.bfloat16)
    self.assertIdentical(jax.jit(jax.grad(f))(x), np.full_like(x, size))


if __name__ == "__main__":
  absltest.main()
