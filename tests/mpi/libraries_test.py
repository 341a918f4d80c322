"""Runs the recipes of docs/libraries.md, and shows the faults that it lists.

A fault that hangs is shown by its cause, on a problem that sends no message or
takes a fixed number of steps.
"""

import functools
import pathlib
import re
import types

import diffrax
import jax
import jax.numpy as jnp
import lineax
import numpy as np
import optax
import optimistix
from absl.testing import absltest, parameterized
from harness import RankTest, jaxmpi, random, rank, ring, size
from jax.scipy.sparse import linalg

PAGE = pathlib.Path(__file__).resolve().parents[2] / "docs" / "libraries.md"
CELLS = 2

# Nearly all the time goes into compiling.
jit = functools.partial(
  jax.jit, compiler_options={"xla_backend_optimization_level": 0}
)


@functools.cache
def page():
  names = {}
  for block in re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.S):
    exec(block, names)
  return types.SimpleNamespace(**names)


def operator(x):
  """This rank's rows of `matrix`."""

  def matvec(v):
    left, right = ring()
    before = jaxmpi.sendrecv(v[-1:], v[:1], left, right)
    after = jaxmpi.sendrecv(v[:1], v[:1], right, left)
    wide = jnp.concatenate([before, v, after])
    return (3 + x) * v - wide[:-2] - wide[2:]

  return matvec


def matrix(x):
  shift = np.roll(np.eye(len(x)), 1, 0)
  return jnp.diag(3 + x) - shift - shift.T


def solution(x):
  return jnp.linalg.solve(matrix(x), jnp.sin(x))


def residual(x):
  return lambda y: operator(x)(y) - jnp.sin(x)


def energy(x):
  """Its sum over ranks is least at `solution`."""
  return lambda y: y @ (operator(x)(y) / 2 - jnp.sin(x))


def whole_energy(x):
  return lambda y: y @ (matrix(x) @ y / 2 - jnp.sin(x))


def decay(x):
  return lambda y: -operator(x)(y)


def data():
  """A whole vector, and the slice of it that this rank holds."""
  return random(size * CELLS), slice(rank * CELLS, (rank + 1) * CELLS)


def descend(optimizer, loss, y, steps=3):
  def step(_, carry):
    y, state = carry
    change, state = optimizer.update(jax.grad(loss)(y), state, y)
    return y + change, state

  return jax.lax.fori_loop(0, steps, step, (y, optimizer.init(y)))[0]


def relative_error(got, want):
  return float(jaxmpi.norm(got - want) / jaxmpi.norm(want))


class LibraryTest(RankTest):
  def errors(self, f, twin, mode="rev"):
    """How far the value and a derivative are from one process's."""
    x, mine = data()
    v = random(len(x), seed=1)

    def both(f, x, v):
      if mode == "fwd":
        return jax.jvp(f, (x,), (v,))
      if mode == "rev":
        y, pull_back = jax.vjp(f, x)
        return y, pull_back(v)[0]
      return (f(x),)

    got = jit(functools.partial(both, f))(x[mine], v[mine])
    want = jit(functools.partial(both, twin))(x, v)
    return [relative_error(a, b[mine]) for a, b in zip(got, want)]

  def assertRight(self, f, twin, mode="rev", tolerance=1e-7):
    for error in self.errors(f, twin, mode):
      self.assertLess(error, tolerance)

  def assertWrongValue(self, f, twin):
    self.assertGreater(self.errors(f, twin, None)[0], 1e-3)

  def assertJacobianRefused(self, f):
    with self.assertRaisesRegex(ValueError, "input of jacfwd"):
      self.errors(f, f)

  def assertRanksDiffer(self, steps):
    self.assertLen(set(jaxmpi.allgather(steps).tolist()), size)


class OptaxTest(LibraryTest):
  def pair(self, optimizer, on_one_process=None):
    return (
      lambda x: descend(optimizer, energy(x), x),
      lambda x: descend(on_one_process or optimizer, whole_energy(x), x),
    )

  def clipped(self, clip):
    return optax.chain(clip(0.1), optax.sgd(1.0))

  def test_adam(self):
    self.assertRight(*self.pair(optax.adam(0.1)))

  def test_own_clipping_is_wrong(self):
    self.assertWrongValue(*self.pair(self.clipped(optax.clip_by_global_norm)))

  def test_clipping_recipe(self):
    clips = page().clip_by_global_norm, optax.clip_by_global_norm
    self.assertRight(*self.pair(*map(self.clipped, clips)))

  def test_local_lbfgs_is_wrong(self):
    self.assertWrongValue(*self.pair(optax.lbfgs(0.5, linesearch=None)))

  def test_lbfgs_recipe(self):
    f = lambda x: page().lbfgs(energy(x), x, 15)
    self.assertRight(f, solution, None)


class DiffraxTest(LibraryTest):
  def exact(self, x):
    values, vectors = jnp.linalg.eigh(matrix(x))
    return vectors @ (jnp.exp(-values / 2) * (vectors.T @ x))

  def two_implicit_steps(self, x):
    step = jnp.linalg.inv(jnp.eye(len(x)) + matrix(x) / 4)
    return step @ step @ x

  def solve(self, f, solver, y0, dt=0.25, **options):
    term = diffrax.ODETerm(lambda t, y, args: f(y))
    return diffrax.diffeqsolve(term, solver, 0, 0.5, dt, y0, **options)

  def test_constant_steps(self):
    f = lambda x: self.solve(decay(x), diffrax.Euler(), x).ys[-1]
    step = lambda x, y: y - matrix(x) @ y / 4
    self.assertRight(f, lambda x: step(x, step(x, x)))

  def test_default_norm_lets_ranks_choose_different_steps(self):
    controller = diffrax.PIDController(rtol=1e-4, atol=1e-4)
    solve = lambda rate: self.solve(
      lambda y: -rate * y, diffrax.Heun(), 1.0, stepsize_controller=controller
    ).stats["num_steps"]
    self.assertRanksDiffer(jit(solve)(1.0 + 5 * rank))

  @parameterized.parameters("rev", "fwd")
  def test_explicit_recipe(self, mode):
    options = {"adjoint": diffrax.ForwardMode()} if mode == "fwd" else {}
    f = lambda x: page().explicit(decay(x), x, 0.5, **options)
    self.assertRight(f, self.exact, mode, 1e-6)

  def test_local_implicit_euler_is_refused(self):
    newton = optimistix.Newton(1e-10, 1e-10, norm=page().global_rms)
    solver = diffrax.ImplicitEuler(newton, root_find_max_steps=100)
    f = lambda x: self.solve(decay(x), solver, x).ys[-1]
    self.assertJacobianRefused(f)

  def test_implicit_recipe(self):
    f = lambda x: page().implicit(decay(x), x, 0.5, 0.25)
    self.assertRight(f, self.two_implicit_steps)


class LineaxTest(LibraryTest):
  def solve(self, solver, matvec, b):
    tag = lineax.positive_semidefinite_tag
    operator = lineax.FunctionLinearOperator(matvec, b, tag)
    return lineax.linear_solve(operator, b, solver).value

  def test_local_lu_is_wrong(self):
    f = lambda x: self.solve(lineax.LU(), operator(x), jnp.sin(x))
    self.assertWrongValue(f, solution)

  def test_cg_raises(self):
    def f(x):
      matvec, b = page().on_shared(operator(x)), page().to_shared(x)
      return self.solve(lineax.CG(1e-10, 1e-10), matvec, b)

    with self.assertRaisesRegex(KeyError, "MPI"):
      jit(f)(random(CELLS))

  @parameterized.parameters("lineax_lu", "lineax_cg")
  def test_recipe(self, name):
    f = lambda x: getattr(page(), name)(operator(x), jnp.sin(x))
    self.assertRight(f, solution)


class OptimistixTest(LibraryTest):
  def relax(self, x):
    return lambda y: y - residual(x)(y) / 4

  def test_default_norm_lets_ranks_stop_at_different_steps(self):
    solver = optimistix.FixedPointIteration(1e-6, 1e-6)
    solve = lambda rate: optimistix.fixed_point(
      lambda y, _: rate * y, solver, 1.0
    ).stats["num_steps"]
    self.assertRanksDiffer(jit(solve)(0.5 / (1 + rank)))

  def test_default_adjoint_is_refused(self):
    solver = optimistix.FixedPointIteration(1e-10, 1e-10, page().global_rms)
    f = lambda x: (
      optimistix.fixed_point(lambda y, _: self.relax(x)(y), solver, x).value
    )
    self.assertJacobianRefused(f)

  def test_fixed_point_recipe(self):
    self.assertRight(lambda x: page().fixed_point(self.relax(x), x), solution)

  def test_local_newton_misses_the_root_of_a_linear_function(self):
    solver = optimistix.Newton(1e-10, 1e-10, page().global_rms)
    f = lambda x: optimistix.root_find(
      lambda y, _: residual(x)(y), solver, x, max_steps=2, throw=False
    )
    self.assertWrongValue(lambda x: f(x).value, solution)

  def test_local_bfgs_lets_ranks_take_different_steps(self):
    solver = optimistix.BFGS(1e-6, 1e-6)
    solve = lambda scale: optimistix.minimise(
      lambda y, _: scale * y**2, solver, 1.0
    ).stats["num_steps"]
    self.assertRanksDiffer(jit(solve)(0.5 + 20 * rank))

  def test_newton_recipe(self):
    self.assertRight(lambda x: page().newton(residual(x), x), solution)

  def test_bfgs_recipe(self):
    self.assertRight(lambda x: page().bfgs(energy(x), x), solution)


class SparseLinalgTest(LibraryTest):
  @parameterized.parameters("cg", "bicgstab", "gmres")
  def test_local_iterates_are_wrong(self, name):
    options = {"restart": 1} if name == "gmres" else {}
    solve = lambda a, b: getattr(linalg, name)(a, b, maxiter=1, **options)
    self.assertWrongValue(
      lambda x: solve(operator(x), x)[0], lambda x: solve(matrix(x), x)[0]
    )

  @parameterized.parameters("cg", "bicgstab", "gmres")
  def test_recipe(self, name):
    f = lambda x: page().krylov(getattr(linalg, name), operator(x), jnp.sin(x))
    self.assertRight(f, solution)


if __name__ == "__main__":
  absltest.main()
