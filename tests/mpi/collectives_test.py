"""Each collective against a single-process twin, and its adjoint."""

import ctypes

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from harness import MPI, RankTest, calls, jaxmpi, random, rank, size

ROOT = 1
FOLDS = {"SUM": jnp.sum, "PROD": jnp.prod, "MAX": jnp.max, "MIN": jnp.min}


def on_root(y, xs):
  return [y if r == ROOT else xs[r] for r in range(size)]


# Each maps to a program and its twin. A rank's operand has a row for each rank.
MOVES = {
  "bcast": (lambda x: jaxmpi.bcast(x, ROOT), lambda xs: [xs[ROOT]] * size),
  "gather": (lambda x: jaxmpi.gather(x, ROOT), lambda xs: on_root(xs, xs)),
  "scatter": (
    lambda x: jaxmpi.scatter(
      x if rank == ROOT else jax.tree.map(lambda a: a[0], x), ROOT
    ),
    lambda xs: xs[ROOT],
  ),
  "allgather": (lambda x: jaxmpi.allgather(x), lambda xs: [xs] * size),
  "alltoall": (lambda x: jaxmpi.alltoall(x), lambda xs: xs.swapaxes(0, 1)),
}
REDUCTIONS = {
  "allreduce": (
    lambda x, op: jaxmpi.allreduce(x, op),
    lambda xs, fold: [fold(xs, 0)] * size,
  ),
  "reduce": (
    lambda x, op: jaxmpi.reduce(x, op, ROOT),
    lambda xs, fold: on_root(fold(xs, 0), xs),
  ),
  "reduce_scatter": (
    lambda x, op: jaxmpi.reduce_scatter(x, op),
    lambda xs, fold: fold(xs, 0),
  ),
  "scan": (
    lambda x, op: jaxmpi.scan(x, op),
    lambda xs, fold: [fold(xs[: r + 1], 0) for r in range(size)],
  ),
}


def reduction(name, op):
  f, twin = REDUCTIONS[name]
  return lambda x: f(x, getattr(MPI, op)), lambda xs: twin(xs, FOLDS[op])


LINEAR = MOVES | {name: reduction(name, "SUM") for name in REDUCTIONS}
NONLINEAR = [(name, op) for name in REDUCTIONS for op in ("PROD", "MAX", "MIN")]

INTEGERS = [
  f"{u}int{bits}" for u in ("", "u") for bits in (2, 4, 8, 16, 32, 64)
]
FLOATS = ["float4_e2m1fn", "float8_e4m3fn", "float8_e5m2", "float16"]
FLOATS += ["bfloat16", "float32", "float64"]
COMPLEX = ["complex64", "complex128"]
# Each operation's NumPy twin, and the dtypes that it fits.
UFUNCS = {
  "SUM": (np.add, INTEGERS + FLOATS + COMPLEX),
  "PROD": (np.multiply, INTEGERS + FLOATS + COMPLEX),
  "MAX": (np.maximum, ["bool", *INTEGERS, *FLOATS]),
  "MIN": (np.minimum, ["bool", *INTEGERS, *FLOATS]),
  "BAND": (np.bitwise_and, ["bool", *INTEGERS]),
  "BOR": (np.bitwise_or, ["bool", *INTEGERS]),
  "BXOR": (np.bitwise_xor, ["bool", *INTEGERS]),
  "LAND": (np.logical_and, ["bool", *INTEGERS]),
  "LOR": (np.logical_or, ["bool", *INTEGERS]),
  "LXOR": (np.logical_xor, ["bool", *INTEGERS]),
}


def samples(dtype):
  """All ranks' operands. Integers overflow, and floats combine exactly."""
  rng, shape = np.random.default_rng(0), (size, size, 7)
  if dtype in INTEGERS:
    values = rng.choice([0, 1, -1, 2, 100, -120, 30000], shape)
  elif dtype == "bool":
    values = rng.integers(0, 2, shape)
  else:
    values = rng.choice([0.0, 0.5, 1.0, -1.0, 1.5], shape)
    values = values + 1j * values[::-1] if dtype in COMPLEX else values
  return values.astype(jnp.dtype(dtype))


def exact_fold(ufunc):
  def fold(xs, axis):
    kind = "i" if xs.dtype.name in INTEGERS else xs.dtype.kind
    wide = {"i": np.int64, "b": bool, "c": complex}.get(kind, float)
    wide = np.uint64 if xs.dtype == np.uint64 else wide
    return ufunc.reduce(xs.astype(wide), axis).astype(xs.dtype)

  return fold


def mine(twin, xs):
  return jax.tree.map(lambda xs: twin(xs)[rank], xs)


def own(xs):
  return jax.tree.map(lambda xs: xs[rank], xs)


def world_sum(x):
  jax.effects_barrier()
  return MPI.COMM_WORLD.allreduce(complex(x))


class CollectivesTest(RankTest):
  @parameterized.parameters(*LINEAR)
  def test_matches_twin(self, name):
    self.assertMatchesTwin(*LINEAR[name], random(size, size, 3))

  @parameterized.parameters(*LINEAR)
  def test_adjoint_by_dot_product(self, name):
    f, _ = LINEAR[name]
    x = random(size, 3, seed=rank) + 1j * random(size, 3, seed=10 + rank)
    y = f(x)
    ct = random(*y.shape, seed=20 + rank) * (1 + 2j)
    (back,) = jax.linear_transpose(f, x)(ct)
    self.assertClose(world_sum((y * ct).sum()), world_sum((x * back).sum()))

  @parameterized.parameters(*LINEAR)
  def test_gradient_sends_one_message_for_each(self, name):
    f, _ = LINEAR[name]
    found = calls(jax.grad(lambda x: f(x).sum()), random(size, 3))
    rounds = (size - 1).bit_length() if name == "scan" else 1
    self.assertEqual(
      [role for _, role in found], ["PRIMAL"] + ["BACKWARD"] * rounds
    )

  @parameterized.parameters(*NONLINEAR)
  def test_ties_and_zero_factors(self, name, op):
    xs = np.random.default_rng(0).choice([0.0, 0.5, 2.0], (size, size, 16))
    self.assertMatchesTwin(*reduction(name, op), xs, 2 if op == "PROD" else 1)

  @parameterized.parameters(*LINEAR)
  def test_vmap_on_any_axis_or_none(self, name):
    f, twin = LINEAR[name]
    xs = random(4, size, size, 3)
    xs[:, 0] = xs[0, 0]  # Rank 0 is not batched, and the others differ in axis.
    axis = [None, 2, 1][rank]
    x = xs[0, 0] if axis is None else np.moveaxis(xs[:, rank], 0, axis)
    batched = jax.vmap(f, axis, axis_size=4)
    self.assertLen(calls(batched, x), 1)
    self.assertClose(batched(x), np.stack([twin(b)[rank] for b in xs]))

  @parameterized.parameters(*LINEAR)
  def test_empty_arrays(self, name):
    f, twin = LINEAR[name]
    xs = np.zeros((size, size, 0))
    y, back = jax.vjp(f, xs[rank])
    self.assertClose((y, back(y)), (twin(xs)[rank], (xs[rank],)))

  @parameterized.parameters(*LINEAR)
  def test_more_elements_than_one_count_holds(self, name):
    limit = ctypes.c_int64.in_dll(
      jaxmpi._runtime.library.native, "jaxmpi_max_count"
    )
    self.addCleanup(setattr, limit, "value", limit.value)
    limit.value = 2
    f, twin = LINEAR[name]
    xs = random(size, size, 3) * (1 + 1j)
    self.assertClose(f(xs[rank]), twin(xs)[rank])

  def test_adjoint_of_scan_keeps_small_terms(self):
    weight = 1e30 if rank == 0 else 1.0
    gradient = jax.grad(lambda x: weight * jaxmpi.scan(x))(1.0)
    self.assertClose(gradient, 1e30 if rank == 0 else float(size - rank))

  def test_shared_loss_counts_once(self):
    data = random(size, 3)

    def loss(w, x):
      return jaxmpi.sum_to_shared(jnp.sin(jaxmpi.from_shared(w) * x).sum()) ** 2

    twin = lambda w, xs: jnp.sin(w * xs).sum() ** 2
    value, (dw, dx) = jax.value_and_grad(loss, (0, 1))(0.7, data[rank])
    want, (want_dw, want_dx) = jax.value_and_grad(twin, (0, 1))(0.7, data)
    self.assertClose((value, dw, dx), (want, want_dw, want_dx[rank]))
    self.assertClose(
      jax.hessian(loss)(0.7, data[rank]), jax.hessian(twin)(0.7, data)
    )

  def test_sum_to_shared_and_from_shared_are_adjoint(self):
    x, shared = random(3, seed=rank), random(3, seed=99)
    (back,) = jax.linear_transpose(jaxmpi.sum_to_shared, x)(shared)
    self.assertClose(jaxmpi.sum_to_shared(x) @ shared, world_sum(x @ back))
    (back,) = jax.linear_transpose(jaxmpi.from_shared, shared)(x)
    self.assertClose(world_sum(jaxmpi.from_shared(shared) @ x), shared @ back)

  def test_barrier_orders_and_has_no_derivative(self):
    def f(x):
      self.assertIsNone(jaxmpi.barrier())
      return x * x

    self.assertEqual(calls(jax.grad(f), 3.0), [("Barrier", "PRIMAL")])
    self.assertEqual(jax.jit(jax.grad(f))(3.0), 6.0)
    jax.effects_barrier()
    # No rank sends until rank 0, having looked, joins the barrier.
    if rank == 0:
      self.assertFalse(MPI.COMM_WORLD.Iprobe())
    jaxmpi.barrier()
    if rank == 0:
      got = [jaxmpi.recv(0, r, comm=MPI.COMM_WORLD) for r in range(1, size)]
      self.assertEqual(got, list(range(1, size)))
    else:
      jaxmpi.send(rank, 0, comm=MPI.COMM_WORLD)


class CollectivesOnThreeRanksTest(CollectivesTest):
  ranks = 3


class DtypesTest(RankTest):
  @parameterized.parameters(*MOVES)
  def test_moves_every_dtype(self, name):
    f, twin = MOVES[name]
    xs = {d: samples(d) for d in ["bool", *INTEGERS, *FLOATS, *COMPLEX]}
    self.assertIdentical(f(own(xs)), mine(twin, xs))

  @parameterized.parameters(*MOVES)
  def test_moves_keys(self, name):
    f, twin = MOVES[name]
    keys = jax.random.split(jax.random.key(0, impl="rbg"), (size, size))
    got, want = f(keys[rank]), twin(keys)[rank]
    self.assertEqual(got.dtype, keys.dtype)
    self.assertIdentical(jax.random.key_data(got), jax.random.key_data(want))

  @parameterized.product(name=list(REDUCTIONS), op=list(UFUNCS))
  def test_reduces_every_dtype(self, name, op):
    (f, twin), (ufunc, dtypes) = REDUCTIONS[name], UFUNCS[op]
    xs = {d: samples(d) for d in dtypes}
    want = mine(lambda xs: twin(xs, exact_fold(ufunc)), xs)
    self.assertIdentical(f(own(xs), getattr(MPI, op)), want)

  @parameterized.parameters(*LINEAR)
  def test_differentiates_narrow_floats(self, name):
    f, twin = LINEAR[name]
    xs = {d: samples(d) for d in ["float8_e4m3fn", "float16", "bfloat16"]}
    loss = lambda r, y: (r + 1) * y.astype(float).sum()
    total = lambda xs: sum(loss(r, y) for r, y in enumerate(twin(xs)))
    want = jax.grad(total)(xs["float16"].astype(float))[rank]
    local = lambda x: sum(loss(rank, y) for y in f(x).values())
    got = jax.jit(jax.grad(local))(own(xs))
    self.assertIdentical(got, {d: want.astype(d) for d in xs})

  @parameterized.parameters("MAX", "MIN")
  def test_nan_on_any_rank_wins(self, op):
    x = np.where(np.arange(size) == rank, np.nan, 1.0)
    got = jaxmpi.allreduce([x, x.astype(np.float32)], getattr(MPI, op))
    self.assertTrue(np.isnan(got).all())

  def test_scalars_and_any_layout(self):
    a = random(4, 6)
    x = [
      1,
      2.5,
      True + 1j,
      np.float32(2),
      a.T,
      a[::2, ::-3],
      np.asfortranarray(a),
    ]
    want = [size * np.asarray(leaf) for leaf in x]
    self.assertClose(jaxmpi.allreduce(x), want)
    with jax.disable_jit():
      self.assertClose(jaxmpi.allreduce(x), want)

  def test_operand_is_not_overwritten(self):
    x = jnp.ones(1000)
    self.assertClose(jaxmpi.allreduce(x), np.full(1000, size))
    got = jax.jit(lambda x: jaxmpi.allreduce(x * 2) + x * 2)(x)
    self.assertClose((x, got), (np.ones(1000), np.full(1000, 2 * size + 2)))

  def test_extremes_have_the_same_bits_on_all_ranks(self):
    pairs = np.float32([[-0.0, 0.0], [0.0, -0.0], [1e-45, 3e-45], [1e-44, 0]])
    x = pairs[:, rank % 2]
    bits = lambda x: np.asarray(x, np.float32).view(np.int32).tolist()
    least, most = (jaxmpi.allreduce(x, op) for op in (MPI.MIN, MPI.MAX))
    self.assertEqual(bits(least), bits([-0.0, -0.0, 1e-45, 0]))
    self.assertEqual(bits(most), bits([0.0, 0.0, 3e-45, 1e-44]))

  @parameterized.parameters(np.uint32, np.uint64)
  def test_extremes_of_large_unsigned_integers(self, dtype):
    x = dtype(np.iinfo(dtype).max - 1 if rank else 1)
    self.assertEqual(jaxmpi.allreduce(x, MPI.MIN), 1)
    self.assertEqual(int(jaxmpi.allreduce(x, MPI.MAX)), np.iinfo(dtype).max - 1)

  def test_long_reduction_to_the_last_rank(self):
    f = lambda x: jaxmpi.bcast(x, size - 1).sum()
    want = np.full(1024, size * (rank == size - 1))
    self.assertClose(jax.jit(jax.grad(f))(np.ones(1024)), want)

  def test_pytree_is_one_message_for_each_dtype(self):
    tree = {"w": [np.ones((2, 3)), np.ones(4), 1.0], "n": (1, 2), "no": None}
    self.assertLen(calls(jaxmpi.allreduce, tree), 2)
    self.assertEqual(calls(jaxmpi.allreduce, {}), [("Nothing", "PRIMAL")])

  def test_ranks_differ_in_which_leaves_are_constant(self):
    def f(x):
      leaves = [x if r == rank else np.ones(3) for r in range(size)]
      sums, count = jaxmpi.allreduce((leaves, 1))
      return jnp.stack(sums) ** 2 / count

    twin = lambda xs: [(xs + size - 1) ** 2 / size] * size
    self.assertMatchesTwin(f, twin, random(size, 3))

  def test_integers_send_no_derivative(self):
    f = lambda x: x * jaxmpi.allreduce((x > 0).astype(int))
    self.assertEqual(calls(jax.grad(f), 1.0), [("Allreduce", "PRIMAL")])

  def test_gradient_of_an_integer_passes_through(self):
    f = lambda tree: tree["x"] * tree["n"]
    got = jaxmpi.allreduce(jax.grad(f, allow_int=True)({"x": 1.0, "n": 3}))
    self.assertEqual((got["x"], got["n"].dtype), (3 * size, jax.dtypes.float0))


if __name__ == "__main__":
  absltest.main()
