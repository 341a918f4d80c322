"""Loops that take two steps at a time give the same results, with no copy."""

import re

import jax
import jax.numpy as jnp
import launcher
import numpy as np
from absl.testing import absltest, parameterized
from harness import RankTest, jaxmpi, random, rank, ring, size
from jax import lax
from jax.experimental import io_callback


def shift(x):
  return jaxmpi.sendrecv(x, x, *ring())


def static_bound(step, x, n):
  return lax.fori_loop(0, n, step, x)


def traced_bound(step, x, n):
  return lax.fori_loop(0, lax.optimization_barrier(n), step, x)


def counting_down(step, x, n):
  def body(state):
    left, x = state
    return left + -3, step(n - left // 3, x)

  return lax.while_loop(lambda state: state[0] > 0, body, (3 * n, x))[1]


def two_counters(step, x, n):
  """Its predicate is true again one step after it was false."""
  body = lambda s: (s[0] + 1, s[1] + np.uint8(2), step(s[0], s[2]))
  test = lambda s: (s[0] != n) & (s[1] < 200)
  return lax.while_loop(test, body, (0, np.uint8(0), x))[2]


def doubling(step, x, n):
  body = lambda s: (s[0] + 1, s[1] + s[1], step(s[0], s[2]))
  return lax.while_loop(lambda s: s[1] < 2**n, body, (0, 1, x))[2]


def counting_in_floats(step, x, n):
  body = lambda s: (s[0] + 1, s[1] + 0.1, step(s[0], s[2]))
  return lax.while_loop(lambda s: s[1] < n / 10 - 0.05, body, (0, 0.0, x))[2]


def until_a_flag(step, x, n):
  body = lambda s: (s[0] + 1, s[0] + 1 < n, step(s[0], s[2]))
  return lax.while_loop(lambda s: s[1], body, (0, n > 0, x))[2]


COUNTED = static_bound, traced_bound, counting_down, two_counters
OTHERS = doubling, counting_in_floats, until_a_flag


class UnrollingTest(RankTest):
  @parameterized.parameters(*COUNTED, *OTHERS)
  def test_takes_each_step_once_and_in_order(self, loop):
    xs, log = random(size, 3), []

    def step(i, x):
      io_callback(lambda i: log.append(int(i)), None, i, ordered=True)
      return shift(x) * 0.5 + i

    for n in (0, 1, 4, 5):
      log.clear()
      got = jax.jit(lambda x, n=n: shift(loop(step, shift(x), n)))(xs[rank])
      jax.effects_barrier()
      want = np.roll(xs, 1, 0)
      for i in range(n):
        want = np.roll(want, 1, 0) * 0.5 + i
      self.assertClose(got, np.roll(want, 1, 0)[rank])
      self.assertEqual(log, list(range(n)))

  @parameterized.parameters(*COUNTED)
  def test_main_loop_copies_nothing(self, loop):
    launcher.skip_on_gpu()
    f = jax.jit(lambda x: loop(lambda _, x: jaxmpi.alltoall(x), x, 100))
    text = f.lower(jnp.ones((size, 4096), np.float32)).compile().as_text()
    (main,) = [
      computation
      for computation in text.split("\n\n")
      if computation.count("jaxmpi_Alltoall") > 1
    ]
    self.assertEqual(main.count("jaxmpi_Alltoall"), 2)
    self.assertIsNone(re.search(r"f32\S* copy\(", main))

  def test_rows_that_stop_at_different_steps(self):
    xs = random(size, 3, 2)
    f = lambda x, n: lax.fori_loop(0, n, lambda _, x: shift(x), x)
    got = jax.jit(jax.vmap(f))(xs[rank], jnp.array([3, 0, 2]))
    want = [xs[(rank - n) % size, row] for row, n in enumerate([3, 0, 2])]
    self.assertClose(got, np.array(want))

  def test_predicate_that_communicates_runs_once_for_each_step(self):
    log = []

    def test(state):
      io_callback(lambda i: log.append(int(i)), None, state[0], ordered=True)
      return jaxmpi.allreduce(state[0]) < 3 * size

    xs, step = random(size, 3), lambda s: (s[0] + 1, shift(s[1]))
    _, got = jax.jit(lambda x: lax.while_loop(test, step, (0, x)))(xs[rank])
    jax.effects_barrier()
    self.assertClose(got, xs[(rank - 3) % size])
    self.assertEqual(log, [0, 1, 2, 3])

  def test_state_with_a_token(self):
    def f(x, n):
      step = lambda _, s: jaxmpi.sendrecv(s[0], s[0], *ring(), token=s[1])
      return lax.fori_loop(0, n, step, (x, lax.create_token()))[0]

    xs = random(size, 3)
    got = jax.jit(lambda x, n: jax.jvp(lambda x: f(x, n), (x,), (2 * x,)))
    want = xs[(rank - 5) % size]
    self.assertClose(got(xs[rank], 5), (want, 2 * want))


if __name__ == "__main__":
  absltest.main()
