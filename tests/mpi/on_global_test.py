"""on_global and on_blocks, under transformations and against one process."""

import re
import warnings

import equinox as eqx
import jax
import jax.numpy as jnp
import launcher
import numpy as np
from absl.testing import absltest, parameterized
from harness import MPI, RankTest, jaxmpi, random, rank, size
from jax import lax
from jax.experimental import io_callback
from jax.scipy.sparse import linalg

N = 11


def rows():
  return jaxmpi.Blocks([N - size + 1] + [1] * (size - 1))


def neighbours(u):
  up = rank - 1 if rank else MPI.PROC_NULL
  down = rank + 1 if rank < size - 1 else MPI.PROC_NULL
  left = jaxmpi.sendrecv(u[-1:], jnp.zeros(1), up, down)
  right = jaxmpi.sendrecv(u[:1], jnp.zeros(1), down, up)
  return jnp.concatenate([left, u[:-1]]) + 0.5 * jnp.concatenate([u[1:], right])


def serial_neighbours(u):
  return jnp.pad(u[:-1], (1, 0)) + 0.5 * jnp.pad(u[1:], (0, 1))


def solve(around, b):
  return linalg.bicgstab(lambda u: (3 + b) * u - around(u), b, tol=1e-13)[0]


def distributed_solve(b):
  around = jaxmpi.on_blocks(neighbours, rows(), rows())
  return jaxmpi.on_global(lambda b: solve(around, b), rows(), rows())(b)


def serial_solve(b):
  return solve(serial_neighbours, b)


def lowered_for_cpu(f, *args):
  return jax.jit(f).trace(*args).lower(lowering_platforms=("cpu",)).as_text()


def handlers(f, *args):
  return re.findall(r"@jaxmpi_(\w+)", lowered_for_cpu(f, *args))


class OnGlobalTest(RankTest):
  def setUp(self):
    if jaxmpi:
      self.enter_context(warnings.catch_warnings())
      warnings.simplefilter("error", jaxmpi.GatherWarning)

  def assertGradient(self, f, twin, whole=None):
    whole, mine = random(N) if whole is None else whole, rows().slices
    got = jax.jit(jax.grad(lambda x: jnp.sin(f(x)).sum()))(whole[mine])
    want = jax.jit(jax.grad(lambda x: jnp.sin(twin(x)).sum()))(whole)
    self.assertClose(got, want[mine], 1e-9)

  def test_solver_under_every_transformation(self):
    mine = rows().slices
    twin = lambda b: serial_solve(b)[mine]
    self.assertPartOfWhole(distributed_solve, twin, random(N), mine)

  def test_eager_call_on_a_tree(self):
    def f(tree, scale):
      return {"y": tree["f"](tree["x"]) * scale, "top": tree["x"].max(), "n": 3}

    specs = (
      ({"x": rows(), "f": None}, None),
      {"y": rows(), "top": None, "n": None},
    )
    whole, mine = random(N), rows().slices
    got = jaxmpi.on_global(f, *specs)({"x": whole[mine], "f": jnp.sin}, 2)
    self.assertClose(
      got, {"y": 2 * np.sin(whole[mine]), "top": whole.max(), "n": 3}
    )

  def test_captured_value_that_is_constant_on_one_rank(self):
    def run(on_blocks, on_global, around, c, b):
      A = on_blocks(lambda u: (3 + c) * u - around(u), rows(), rows())
      return on_global(
        lambda b: linalg.bicgstab(A, b, tol=1e-13)[0], rows(), rows()
      )(b)

    first, same = rows().counts[0][0], lambda f, *specs: f
    self.assertGradient(
      lambda c: run(
        jaxmpi.on_blocks,
        jaxmpi.on_global,
        neighbours,
        c if rank else 0.5,
        np.ones(len(c)),
      ),
      lambda c: run(
        same, same, serial_neighbours, c.at[:first].set(0.5), jnp.ones(N)
      ),
    )

  @parameterized.parameters("plain", "from_shared", "in_a_loop", "captured")
  def test_shared_argument_counts_once(self, how):
    def block(s, u):
      share = (
        (lambda s: s) if how in ("plain", "captured") else jaxmpi.from_shared
      )
      step = lambda _, u: share(2 * s) * u + s
      u = lax.fori_loop(0, 1, step, u) if how == "in_a_loop" else step(0, u)
      return u, jaxmpi.sum_to_shared(jnp.sum(u**2)) * s + s**2

    def f(u):
      s, outs = u.mean(), (rows(), None)
      if how == "captured":
        v, total = jaxmpi.on_blocks(lambda u: block(s, u), rows(), outs)(u)
      else:
        v, total = jaxmpi.on_blocks(block, (None, rows()), outs)(s, u)
      return v / total

    def twin(u):
      s = u.mean()
      v = 2 * s * u + s
      return v / (jnp.sum(v**2) * s + s**2)

    self.assertGradient(jaxmpi.on_global(f, rows(), rows()), twin)

  def test_shared_result_by_allreduce_and_weight_from_outside(self):
    def f(x):
      w = jaxmpi.sum_to_shared(x.sum())
      g = lambda u: jaxmpi.allreduce(jnp.sum(jaxmpi.from_shared(w) * u))
      whole = lambda u: w * u / jaxmpi.on_blocks(g, rows(), None)(u**2)
      return jaxmpi.on_global(whole, rows(), rows())(x)

    self.assertGradient(f, lambda x: x / jnp.sum(x**2))

  def test_stop_gradient_and_checkpoints(self):
    def run(solve, stop, outer, b):
      step = jaxmpi.checkpoint(lambda b: solve(b) * stop(solve)(b))
      return outer(lambda b: lax.fori_loop(0, 2, lambda _, b: step(b), b))(b)

    outer = jax.checkpoint if rank else lambda f: f
    stop = lambda f: lambda b: lax.stop_gradient(f(b))
    self.assertGradient(
      lambda b: run(distributed_solve, jaxmpi.stop_gradient, outer, b),
      lambda b: run(serial_solve, stop, outer, b),
    )
    stopped = jax.grad(lambda b: jaxmpi.stop_gradient(distributed_solve)(b) @ b)
    b = random(N)[rows().slices]
    self.assertEqual(handlers(stopped, b), handlers(distributed_solve, b))

  def test_in_a_while_loop(self):
    repeat = lambda f: (
      lambda b: lax.while_loop(
        lambda s: s[0] < 2, lambda s: (s[0] + 1, f(s[1])), (0, b)
      )[1]
    )
    ours = jaxmpi.checkpoint(repeat(distributed_solve))
    self.assertGradient(ours, repeat(serial_solve))

  def test_custom_rule_around_on_blocks(self):
    def f(around, u):
      twice = jax.custom_vjp(lambda u: around(u))
      twice.defvjp(lambda u: (around(u), None), lambda _, ct: (2 * around(ct),))
      return twice(u)

    around = jaxmpi.on_blocks(neighbours, rows(), rows())
    self.assertGradient(
      jaxmpi.on_global(lambda u: f(around, u), rows(), rows()),
      lambda u: f(serial_neighbours, u),
    )

  def test_effect_in_on_blocks_runs_once(self):
    log = []
    g = lambda u: io_callback(lambda: log.append(1), None) or u**2
    f = jaxmpi.on_global(jaxmpi.on_blocks(g, rows(), rows()), rows(), rows())
    self.assertGradient(jaxmpi.checkpoint(f), jnp.square)
    jax.effects_barrier()
    self.assertLen(log, 1)

  def test_ref_inside(self):
    def f(u):
      ref = jax.new_ref(u)
      ref[...] *= u.sum()
      return ref[...]

    self.assertGradient(jaxmpi.on_global(f, rows(), rows()), f)

  def test_jacobian_is_true_inside_and_refused_outside(self):
    whole, mine = random(N), rows().slices
    around = jaxmpi.on_blocks(lambda u: neighbours(u**2), rows(), rows())
    got = jaxmpi.on_global(jax.jacfwd(around), rows(), rows())(whole[mine])
    self.assertClose(
      got, jax.jacfwd(lambda u: serial_neighbours(u**2))(whole)[mine]
    )
    scaled = jaxmpi.on_global(lambda s, u: s * u, (None, rows()), rows())
    self.assertClose(jax.jacfwd(scaled)(2.0, whole[mine]), whole[mine])
    with self.assertRaisesRegex(ValueError, "inside jaxmpi.on_global"):
      jax.jacfwd(scaled, 1)(2.0, whole[mine])

  def test_linear_transpose(self):
    f, whole = lambda u: jnp.roll(u, 2) + u.sum(), random(N)
    mine, ours = whole[rows().slices], jaxmpi.on_global(f, rows(), rows())
    (want,) = jax.linear_transpose(f, whole)(whole)
    self.assertClose(
      jax.linear_transpose(ours, mine)(mine), (want[rows().slices],)
    )

  def test_ranks_whose_bits_differ_take_the_same_steps(self):
    def f(limit, u):
      halve = lambda s: (s[0] + 0.25 * limit, s[1] / s[1].sum())
      t, u = lax.while_loop(lambda s: s[0] < 1, halve, (0.0, u))
      return lax.cond(limit < 1, lambda: u * t, lambda: u * t / u.max())

    limit, whole = np.nextafter(1.0, 1 - rank), random(N)
    got = jaxmpi.on_global(f, (None, rows()), rows())(
      limit, whole[rows().slices]
    )
    self.assertClose(got, f(1.0, whole)[rows().slices])

  def test_cg_makes_two_reductions_in_a_step_and_no_other_call(self):
    f = jaxmpi.on_global(
      lambda b: linalg.cg(lambda u: b * u, b)[0], rows(), rows()
    )
    text = lowered_for_cpu(f, random(N)[rows().slices])
    loop = text.partition("stablehlo.while")[2]
    self.assertEqual(re.findall(r"@jaxmpi_(\w+)", loop), ["Allreduce"] * 2)

  @parameterized.parameters(((12,),), ((6, 5),), ((4, 3, 5),))
  def test_fft_is_by_alltoall(self, shape):
    grid, whole = jaxmpi.Grid(shape), random(*shape)
    f = jaxmpi.on_global(jnp.fft.fftn, grid, grid)
    self.assertClose(f(whole[grid.slices]), np.fft.fftn(whole)[grid.slices])
    found = handlers(f, whole[grid.slices])
    self.assertIn("AlltoallBoxes", found)
    self.assertNotIn("Allgatherv", found)

  def test_deposit_is_by_a_sum(self):
    f = lambda x: jnp.zeros(4).at[(4 * x).astype(int)].add(x)
    ours, whole = jaxmpi.on_global(f, rows(), None), random(N)
    self.assertClose(ours(whole[rows().slices]), f(whole))
    self.assertEqual(
      handlers(ours, whole[rows().slices]), ["Nothing", "Allreduce"]
    )

  def test_gather_warns_once_with_its_line(self):
    f, whole = lambda x: jnp.sort(x), random(N)
    with warnings.catch_warnings(record=True) as caught:
      warnings.simplefilter("always")
      for _ in range(2):
        got = jaxmpi.on_global(f, rows(), rows())(whole[rows().slices])
    self.assertClose(got, np.sort(whole)[rows().slices])
    (warning,) = caught
    line = f"{__file__}:{f.__code__.co_firstlineno}"
    self.assertIn(
      f"gathers float64[{N}] for sort at {line}", str(warning.message)
    )

  @parameterized.parameters("error_if", "random_scan", "linspace")
  def test_no_rank_holds_a_whole_vector(self, what):
    n = 10**7
    spec = jaxmpi.Blocks(
      [
        n - 1000 * (size - 1) if r == (rank + 1) % size else 1000
        for r in range(size)
      ]
    )
    noisy = lambda x, key: (x * jax.random.normal(key, x.shape), None)
    f = {
      "error_if": lambda x: eqx.error_if(x, x.sum() < 0, "negative"),
      "random_scan": lambda x: lax.scan(
        noisy, x, jax.random.split(jax.random.key(0), 3)
      )[0],
      "linspace": lambda x: x * jnp.linspace(0, 1, n).reshape(-1, 1000).ravel(),
    }[what]
    ours = jaxmpi.on_global(f, spec, spec)
    run = jax.jit(jax.value_and_grad(lambda x: jnp.sum(ours(x) ** 2)))
    compiled = run.lower(jax.ShapeDtypeStruct((1000,), float)).compile()
    self.assertLess(compiled.memory_analysis().temp_size_in_bytes, n // 10)

  @parameterized.parameters(
    (
      "on_global(jnp.sin, spec, spec)(np.ones(N))",
      "this rank's block of Blocks",
    ),
    ("on_global(jnp.sum, spec, spec)(x)", "axes .* at the result"),
    ("on_global(jnp.diff, spec, spec)(x)", "for the whole of Blocks"),
    ("on_global(jnp.add, (spec,), spec)(x, x)", "in_specs to be a prefix"),
    ("on_global(jnp.sin, spec, [spec, spec])(x)", "out_specs to be a prefix"),
    ("on_global(jnp.sin, 0, spec)(x)", "a Blocks, a Grid or None"),
    ("on_global(jaxmpi.allreduce, spec, spec)(x)", "only through on_blocks"),
    (
      "on_global(jaxmpi.on_blocks(jnp.diff, spec, spec), spec, spec)(x)",
      "on_blocks.*block",
    ),
    (
      "on_global(jnp.sin, spec, jaxmpi.Blocks([N], 0, MPI.COMM_SELF))(x)",
      "same ranks",
    ),
    ("on_blocks(jnp.sin, spec, spec)(np.ones(N))", "a call outside one"),
    ("Blocks([1])", "counts, one for each rank"),
  )
  def test_is_refused_while_tracing(self, call, message):
    run = eval(f"lambda spec, x: jaxmpi.{call}")
    with self.assertRaisesRegex((TypeError, ValueError), message):
      jax.eval_shape(lambda x: run(rows(), x), random(N)[rows().slices])


class OnGridsTest(RankTest):
  ranks = 4

  @parameterized.parameters(((7, 6), (2, 2)), ((3, 5, 4), (1, 2, 2)))
  def test_solver_gathers_nothing(self, shape, dims):
    grid, whole = jaxmpi.Grid(shape, dims=dims), random(*shape)
    inner = (slice(1, -1),) * len(shape)

    def operator(pad, u):
      wide = pad(u)
      around = (jnp.roll(wide, s, a) for s in (1, -1) for a in range(u.ndim))
      return 7 * u - sum(around)[inner]

    def loss(A, b):
      return jnp.sum(linalg.gmres(A, b, tol=1e-12, restart=5)[0] ** 2)

    A = jaxmpi.on_blocks(lambda u: operator(grid.pad, u), grid, grid)
    ours = jax.grad(jaxmpi.on_global(lambda b: loss(A, b), grid, None))
    twin = jax.grad(
      lambda b: loss(lambda u: operator(lambda u: jnp.pad(u, 1), u), b)
    )
    with warnings.catch_warnings():
      warnings.simplefilter("error", jaxmpi.GatherWarning)
      got = jax.device_get(jax.jit(ours)(whole[grid.slices]))
    self.assertClose(got, jax.jit(twin)(whole)[grid.slices], 1e-9)


class StagedOnGlobalTest(RankTest):
  env = launcher.STAGED
  assertGradient = OnGlobalTest.assertGradient

  def test_gradient(self):
    self.assertGradient(distributed_solve, serial_solve)


if __name__ == "__main__":
  absltest.main()
