"""Grid, against the same work on one whole array."""

import itertools

import jax
import jax.numpy as jnp
import launcher
import numpy as np
from absl.testing import absltest, parameterized
from harness import MPI, RankTest, calls, jaxmpi, random, rank, size
from jax import lax


def window(grid, whole, widths, mode="constant"):
  """This rank's block of the padded whole array, with its halo."""
  index = [slice(None)] * whole.ndim
  for axis, w, wraps, s in zip(grid.axes, widths, grid.periodic, grid.slices):
    pairs = np.zeros((whole.ndim, 2), int)
    pairs[axis] = w
    whole = jnp.pad(whole, pairs, "wrap" if wraps else mode)
    index[axis] = slice(s.start, s.stop + 2 * w)
  return whole[*index]


def block(grid, ndim):
  index = [slice(None)] * ndim
  for axis, s in zip(grid.axes, grid.slices):
    index[axis] = s
  return tuple(index)


class GridTest(RankTest):
  @parameterized.parameters(
    ((13,), False, (1,), "constant", None),
    ((9, 11), (False, True), (2, 1), "edge", None),
    ((8, 8), False, (2, 2), "reflect", None),
    ((7, 9), (True, False), (0, 2), "symmetric", (2, 0)),
    ((5, 6, 4), True, (1, 1, 1), "constant", None),
  )
  def test_pad(self, shape, periodic, widths, mode, axes):
    grid = jaxmpi.Grid(shape, periodic=periodic, axes=axes)
    whole = random(*((shape[1], 3, shape[0]) if axes else (2, *shape)))
    self.assertPartOfWhole(
      lambda x: grid.pad(x, widths, mode=mode),
      lambda x: window(grid, x, widths, mode),
      whole,
      block(grid, whole.ndim),
    )

  def test_ghosts_past_an_open_boundary_keep_their_values(self):
    grid = jaxmpi.Grid((6, 7), periodic=(False, True), dims=(1, size))
    whole = random(6, 7)
    u = -1 - rank - random(*np.add(grid.block_shape, 2))
    u[1:-1, 1:-1] = whole[grid.slices]
    want = u.copy()
    want[1:-1] = window(grid, whole, (0, 1))
    self.assertClose(grid.exchange(u), want)

  def test_adjoint_of_exchange(self):
    for periodic, dims in itertools.product((False, True), ((0, 1), None)):
      grid = jaxmpi.Grid((9, 8), periodic=periodic, dims=dims)
      u, v = random(2, *np.add(grid.block_shape, 4), seed=rank) * (1 + 0.5j)
      f = lambda u: grid.exchange(u, 2)
      (back,) = jax.linear_transpose(f, u)(v)
      sums = np.array([np.sum(f(u) * v), np.sum(u * back)])
      self.assertClose(*MPI.COMM_WORLD.allreduce(sums))

  def test_pytree_is_a_call_for_each_dtype(self):
    grid = jaxmpi.Grid((8, 5), periodic=True)
    dtypes = [bool, np.int8, jnp.int4, jnp.bfloat16, np.float32, np.complex128]
    whole = [jnp.asarray(7 * random(8, 5) - 2).astype(t) for t in dtypes]
    whole += [jnp.asarray(random(*s, 8, 5), "float32") for s in [(3,), (0,)]]
    tree = [x[..., *grid.slices] for x in whole]
    want = [window(grid, x, (1, 1)) for x in whole]
    self.assertIdentical(jax.jit(grid.pad)(tree), want)
    self.assertLen(calls(grid.pad, tree), len(dtypes))

    keys = jax.random.split(jax.random.key(0), (8, 5))
    got = jax.random.key_data(grid.pad(keys[grid.slices]))
    data = jnp.moveaxis(jax.random.key_data(keys), -1, 0)
    self.assertIdentical(jnp.moveaxis(got, -1, 0), window(grid, data, (1, 1)))

  def test_gradient_of_a_pytree(self):
    grid = jaxmpi.Grid((8, 5), periodic=(False, True))

    def f(pad, x):
      a, b, c = pad([x, jnp.stack([x**2, 2 * x]), x.astype(jnp.bfloat16)])
      return a * b + 0 * c

    self.assertPartOfWhole(
      lambda x: f(grid.pad, x),
      lambda x: f(lambda xs: [window(grid, x, (1, 1)) for x in xs], x),
      random(8, 5),
      grid.slices,
    )

  def test_unused_halo_hides_an_infinite_slope(self):
    grid = jaxmpi.Grid((8,), periodic=True)

    def loss(x):
      root, square = grid.pad([jnp.sqrt(x), x**2 + x])
      alone = lax.stop_gradient(grid.pad(jnp.sqrt(x)))
      return (lax.stop_gradient(root) + alone + square).sum()

    want = np.ones(grid.block_shape)
    np.add.at(want, [0, -1], 1)
    self.assertClose(jax.jit(jax.grad(loss))(np.zeros(grid.block_shape)), want)

  def test_halo_that_one_rank_uses(self):
    grid = jaxmpi.Grid((8, 8), periodic=True)
    used = lambda y: 0 * jnp.ones(()) if rank else y[0] * y[1]
    pad = lambda x: window(grid, x, (1, 1))
    self.assertPartOfWhole(
      lambda x: used(grid.pad([jnp.sqrt(x), x])),
      lambda x: used([pad(jnp.sqrt(x)), pad(x)]),
      random(8, 8),
      grid.slices,
    )

  def test_loop_copies_no_block(self):
    launcher.skip_on_gpu()
    grid = jaxmpi.Grid((100 * size, 100), periodic=True, dims=(size, 1))
    f = lambda u: lax.fori_loop(0, 3, lambda _, u: grid.exchange(u), u)
    tree = [jnp.ones((102, 102)), jnp.ones((2, 102, 102))]
    for g in (f, lambda u: jax.vjp(f, tree)[1](u)[0]):
      compiled = jax.jit(g, donate_argnums=0).lower(tree).compile()
      loops = compiled.as_text().partition("ENTRY")[0]
      self.assertIn("jaxmpi_Halo", loops)
      self.assertNotRegex(loops, r"f64\[\S*(102,102|10404)\S* (copy|fusion)")

  @parameterized.parameters(None, ((2, 0),))
  def test_gather_and_scatter(self, axes=None):
    grid, root = jaxmpi.Grid((7, 5), axes=axes), size - 1
    whole = random(*((5, 2, 7) if axes else (2, 7, 5)))
    mine = block(grid, 3)
    self.assertPartOfWhole(grid.allgather, lambda x: x, whole, mine)
    self.assertPartOfWhole(
      lambda x: grid.scatter(grid.gather(x, root) ** 2, root),
      lambda x: x[mine] ** 2,
      whole,
      mine,
    )
    self.assertClose(grid.scatter(whole * (rank == 0), 0), whole[mine])

  def test_no_receive_of_the_users_takes_a_halo(self):
    world = MPI.COMM_WORLD
    grid = jaxmpi.Grid((2 * size,), periodic=True, comm=world)
    request = jaxmpi.irecv(0.0, comm=world)
    got = grid.pad(np.arange(2.0 * size)[grid.slices])
    jaxmpi.send(7.0, rank, comm=world)
    self.assertClose(jaxmpi.wait(request), 7.0)
    self.assertClose(got, np.arange(2 * rank - 1, 2 * rank + 3) % (2 * size))


class GridOnThreeRanksTest(GridTest):
  ranks = 3


class GridOnFourRanksTest(RankTest):
  ranks = 4

  def test_corners(self):
    grid = jaxmpi.Grid((7, 9), periodic=(True, False))
    self.assertEqual((grid.dims, grid.coords), ((2, 2), divmod(rank, 2)))
    self.assertPartOfWhole(
      lambda x: grid.pad(x, 2) * grid.allgather(x)[3, 4],
      lambda x: window(grid, x, (2, 2)) * x[3, 4],
      random(7, 9),
      grid.slices,
    )

  def test_default_dims(self):
    for shape, given, dims in [
      ((100, 10), None, (4, 1)),
      ((10, 100), None, (1, 4)),
      ((8, 8, 8), None, (2, 2, 1)),
      ((100, 10), (0, 2), (2, 2)),
      ((1, 4), None, (1, 4)),
    ]:
      self.assertEqual(jaxmpi.Grid(shape, dims=given).dims, dims)


class StagedGridTest(RankTest):
  env = launcher.STAGED
  test_gradient_of_a_pytree = GridTest.test_gradient_of_a_pytree
  test_adjoint_of_exchange = GridTest.test_adjoint_of_exchange


class BadGridTest(RankTest):
  @parameterized.parameters(
    ("Grid((8, 8), dims=(3, 1))", r"product is the 2 ranks.* found \(3, 1\)"),
    ("Grid((1,))", "a rank for each cell"),
    ("Grid((8, 0))", "positive lengths"),
    ("Grid(8)", "a sequence as shape"),
    ("Grid((8, 8), periodic=[True])", "periodic for each of the grid's 2"),
    ("Grid((5,)).pad(np.ones(3), 3)", "width 3, and a block of 2"),
    ("Grid((8,)).pad(np.ones(4), -1)", "a width of 0 or more"),
    ("Grid((8,)).pad(np.ones(4), mode='wrap')", "as mode"),
    ("Grid((8,)).exchange({'u': np.ones(4)})", r"\(6,\).*\(4,\) at u\['u']"),
    ("Grid((8, 8)).allgather(np.ones(4))", r"the axes \(-2, -1\)"),
    ("Grid((8,)).scatter(np.ones(5), 0)", r"found shape \(5,\) at whole"),
  )
  def test_is_refused(self, call, message):
    with self.assertRaisesRegex((TypeError, ValueError), message):
      eval(f"jaxmpi.{call}")


if __name__ == "__main__":
  absltest.main()
