"""Ghosts and route, against the same work on one whole array."""

import jax
import jax.numpy as jnp
import launcher
import numpy as np
from absl.testing import absltest, parameterized
from harness import MPI, RankTest, jaxmpi, random, rank, size
from jax import lax

N = 23


def mesh():
  """Ids are sparse, and in no order. Rank 0 needs nothing."""
  rng = np.random.default_rng(0)
  ids, owners = rng.permutation(N) * 2**40 - 7, rng.integers(size, size=N)
  needed = [rng.integers(N, size=9 * r) for r in range(size)]
  owned = np.flatnonzero(owners == rank)
  return owned, needed, jaxmpi.Ghosts(ids[owned], ids[needed[rank]])


def routes(seed=0):
  """Rank r has 3r rows, of which some are dropped."""
  first = np.cumsum([0, *range(0, 3 * size, 3)])
  dest = np.random.default_rng(seed).integers(-1, size, first[-1])
  dest[dest < 0] = MPI.PROC_NULL
  return dest, slice(first[rank], first[rank + 1])


def arriving(x, dest, capacity):
  rows = x[np.flatnonzero(dest == rank)]
  return jnp.zeros((capacity, *x.shape[1:]), x.dtype).at[: len(rows)].set(rows)


class MeshesTest(RankTest):
  def test_gather(self):
    owned, needed, plan = mesh()
    twin = lambda x: x[needed[rank]]
    self.assertPartOfWhole(plan.gather, twin, random(N, 2), owned)

  def test_scatter_add(self):
    owned, needed, plan = mesh()
    every = np.concatenate(needed)
    self.assertPartOfWhole(
      lambda x: plan.scatter_add(plan.gather(x) ** 2),
      lambda x: jnp.zeros(N).at[every].add(x[every] ** 2)[owned],
      random(N),
      owned,
    )

  def test_scatter_add_is_the_adjoint(self):
    owned, needed, plan = mesh()
    y = random(len(needed[rank]), 2, seed=rank)
    (back,) = jax.linear_transpose(plan.gather, random(N, 2)[owned])(y)
    self.assertClose(back, plan.scatter_add(y))

  def test_plan_of_several_batches(self):
    ids = np.random.default_rng(0).permutation(300_000 * size)
    needed = ids[: 1000 * rank]
    plan = jaxmpi.Ghosts(ids[rank::size], needed)
    self.assertIdentical(plan.gather(ids[rank::size]), needed)

  def test_pytree_from_one_owner(self):
    plan = jaxmpi.Ghosts([] if rank else range(3), [2, 0])
    whole = {"n": np.arange(3), "x": random(3, 2), "ok": np.ones(3, bool)}
    mine = jax.tree.map(lambda x: x[: 3 * (rank == 0)], whole)
    want = jax.tree.map(lambda x: x[[2, 0]], whole)
    self.assertIdentical(plan.gather(mine), want)

  def test_route(self):
    (dest, mine), capacity = routes(), 9 + rank
    send = jax.jit(lambda x, dest: jaxmpi.route(x, dest, capacity=capacity))
    self.assertPartOfWhole(
      lambda x: send(x, dest[mine])[0],
      lambda x: arriving(x, dest, capacity),
      random(len(dest), 3),
      mine,
    )
    ids = np.arange(len(dest))
    rows, count = send({"id": ids[mine], "x": ids[mine] / 2}, dest[mine])
    want = arriving(ids, dest, capacity)
    self.assertIdentical(rows, {"id": want, "x": want / 2})
    self.assertEqual(count, np.sum(dest == rank))

  def test_routes_of_its_own_for_each_of_a_batch(self):
    dests, mine = np.stack([routes(i)[0] for i in range(3)]), routes()[1]
    send = lambda x, dest: jaxmpi.route([x, x**2], dest, capacity=9)[0][1]
    self.assertPartOfWhole(
      lambda x: jax.vmap(send, (None, 0))(x, dests[:, mine]),
      lambda x: jnp.stack([arriving(x**2, dest, 9) for dest in dests]),
      random(dests.shape[1], 2),
      mine,
    )

  def test_unused_rows_hide_an_infinite_slope(self):
    owned, _, plan = mesh()

    def loss(x):
      dest = np.arange(len(x)) % size
      (root, rows), _ = jaxmpi.route([jnp.sqrt(x), x], dest, capacity=N)
      unused = root.sum() + plan.gather(jnp.sqrt(x)).sum()
      return rows.sum() + lax.stop_gradient(unused)

    self.assertClose(jax.grad(loss)(np.zeros(len(owned))), np.ones(len(owned)))

  @parameterized.parameters(
    ("[0], []", "ranks 0 and 1 both own id 0"),
    ("[rank, 1], []", "own.* id 1"),
    ("[rank], [9] * rank", "no rank owns id 9"),
    ("[rank], [0.5] * rank", "integers as needed"),
    ("[[rank]], []", "owned to have one axis"),
  )
  def test_bad_plan_is_refused_on_all_ranks(self, arguments, message):
    with self.assertRaisesRegex((TypeError, ValueError), message):
      eval(f"jaxmpi.Ghosts({arguments})")

  @parameterized.parameters(
    ("mesh()[2].gather(np.ones(N))", "a row for each owned id"),
    ("mesh()[2].scatter_add(np.ones(N))", "a row for each needed id"),
    ("jaxmpi.route(np.ones(3), [0], capacity=3)", "a row for each dest"),
    ("jaxmpi.route(np.ones(1), [0.0], capacity=3)", "integers as dest"),
    ("jaxmpi.route(np.ones(1), [0], capacity=-1)", "a capacity from 0"),
  )
  def test_bad_rows_are_refused(self, call, message):
    with self.assertRaisesRegex((TypeError, ValueError), message):
      eval(call)


class MeshesOnThreeRanksTest(MeshesTest):
  ranks = 3


class StagedMeshesTest(RankTest):
  env = launcher.STAGED
  test_scatter_add = MeshesTest.test_scatter_add
  test_route = MeshesTest.test_route


if __name__ == "__main__":
  absltest.main()
