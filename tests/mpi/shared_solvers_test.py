"""Libraries also work on shared values, or with a global norm."""

import diffrax
import jax
import jax.numpy as jnp
import lineax
import numpy as np
import optimistix
from absl.testing import absltest
from harness import RankTest, jaxmpi, random, rank, ring, size
from jax.scipy.sparse import linalg


def global_rms(x):
  rms = lambda x: jaxmpi.norm(x) / jnp.sqrt(jaxmpi.allreduce(x.size))
  return jaxmpi.stop_gradient(rms)(x)


def to_shared(x):
  return jaxmpi.sum_to_shared(jnp.zeros((size, *x.shape)).at[rank].set(x))


def to_local(whole):
  return jaxmpi.from_shared(whole)[rank]


def on_shared(f):
  return lambda whole: to_shared(f(to_local(whole)))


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


class SharedSolversTest(RankTest):
  def assertRight(self, f, twin=lambda x: jnp.linalg.solve(matrix(x), x)):
    def both(f, x):
      y, pull_back = jax.vjp(f, x)
      return y, *pull_back(x)

    x, mine = random(2 * size), slice(2 * rank, 2 * rank + 2)
    run = jax.jit(both, static_argnums=0)
    got = jax.device_get(run(f, x[mine]))
    self.assertClose(got, tuple(y[mine] for y in run(twin, x)), 1e-6)

  def test_krylov(self):
    solve = lambda x: linalg.gmres(
      on_shared(operator(x)), to_shared(x), tol=1e-10
    )
    self.assertRight(lambda x: to_local(solve(x)[0]))

  def test_lineax_lu(self):
    def f(x):
      b = to_shared(x)
      A = lineax.FunctionLinearOperator(on_shared(operator(x)), b)
      return to_local(lineax.linear_solve(A, b, lineax.LU()).value)

    self.assertRight(f)

  def test_bfgs(self):
    def f(x):
      energy = lambda y: jaxmpi.sum_to_shared(y @ (operator(x)(y) / 2 - x))
      solver, total = (
        optimistix.BFGS(1e-10, 1e-10),
        lambda y, _: energy(to_local(y)),
      )
      return to_local(optimistix.minimise(total, solver, to_shared(x)).value)

    self.assertRight(f)

  def test_diffrax_with_a_global_norm(self):
    def f(x):
      term = diffrax.ODETerm(lambda t, y, _: -operator(x)(y))
      controller = diffrax.PIDController(1e-8, 1e-8, norm=global_rms)
      return diffrax.diffeqsolve(
        term, diffrax.Tsit5(), 0, 0.5, None, x, stepsize_controller=controller
      ).ys[-1]

    def exact(x):
      values, vectors = jnp.linalg.eigh(matrix(x))
      return vectors @ (jnp.exp(-values / 2) * (vectors.T @ x))

    self.assertRight(f, exact)


if __name__ == "__main__":
  absltest.main()
