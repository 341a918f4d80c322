"""Random programs agree with their twin, in value and gradient.

An alarm of the checks would end the job, at the latest as it exits.

RANDOM_PROGRAMS=200 runs that many for each number of ranks, in place of a few.
"""

import os

import hypothesis
import jax
import launcher
import numpy as np
import random_programs
from absl.testing import absltest
from harness import MPI, RankTest, random, rank, size

COUNT = int(os.environ.get("RANDOM_PROGRAMS", 6))


def errors(program):
  """On rank 0, how far each rank's value and gradient are from the twin's."""
  xs, weights = random(size, 4), random(size, 4, seed=1)
  xs *= not program.zeros
  random_programs.communicators()
  f = lambda x: random_programs.run(program, x)

  @jax.jit
  def both(x):
    if program.mode == "linear_transpose":
      return f(x), *jax.linear_transpose(f, x)(weights[rank])
    y, back = jax.vjp(f, x)
    return y, *back(weights[rank])

  got = jax.device_get(both(xs[rank]))
  jax.effects_barrier()
  got = MPI.COMM_WORLD.gather(got)
  if rank == 0:
    twin = lambda xs: random_programs.twin(program, xs)
    nudges = 1e-30j * np.eye(xs.size).reshape(-1, *xs.shape)
    slopes = [1e30 * np.vdot(weights, twin(xs + d)).imag for d in nudges]
    return got - np.stack([twin(xs), np.reshape(slopes, xs.shape)], 1)


class RandomTest(RankTest):
  time_limit = launcher.TIME_LIMIT + 5 * COUNT

  def test_agrees_with_twin(self):
    if rank:
      while program := MPI.COMM_WORLD.bcast(None):
        errors(program)
      return

    tried = []

    @hypothesis.seed(size)
    @hypothesis.settings(
      max_examples=COUNT,
      database=None,
      deadline=None,
      suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(random_programs.programs(size))
    def check(program):
      tried.append(MPI.COMM_WORLD.bcast(program))
      np.testing.assert_allclose(errors(program), 0, atol=1e-9)

    try:
      check()
    finally:
      MPI.COMM_WORLD.bcast(None)
    self.assertGreaterEqual(len(tried), COUNT)


class RandomOnThreeRanksTest(RandomTest):
  ranks = 3


class RandomOnFourRanksTest(RandomTest):
  ranks = 4


if __name__ == "__main__":
  absltest.main()
