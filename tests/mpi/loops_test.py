"""Reverse mode through a while_loop that communicates, against one process."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from harness import MPI, RankTest, jaxmpi, random, rank, ring, size
from jax import lax
from jax._src import config
from jax.experimental import io_callback


def shift(x):
  return jaxmpi.sendrecv(x, x, *ring())


def repeat(step, x, n=5):
  """A loop whose length is traced."""
  return lax.fori_loop(0, lax.optimization_barrier(n), lambda _, x: step(x), x)


def unrolled(step, x, n=5):
  return lax.fori_loop(0, n, lambda _, x: step(x), x)


def mix(x):
  return jnp.sin(x) + 0.5 * shift(x)


def mix_twin(xs):
  return jnp.sin(xs) + 0.5 * jnp.roll(xs, 1, 0)


def adaptive(loop, largest, shifted, u):
  def step(state):
    t, u = state
    dt = jnp.minimum(0.1 / largest(u), 0.7 - t)
    return t + dt, u - dt * (u**2 - shifted(u) ** 2)

  return loop(lambda state: state[0] < 0.7, step, (0.0, u))[1]


class LoopsTest(RankTest):
  def assertGradient(self, f, twin, xs=None):
    xs = random(size, 3) if xs is None else xs
    got = jax.jit(jax.grad(lambda x: jnp.sum(f(x) ** 2)))(xs[rank])
    self.assertClose(got, jax.grad(lambda x: jnp.sum(twin(x) ** 2))(xs)[rank])

  def test_second_order(self):
    self.assertMatchesTwin(
      jaxmpi.checkpoint(lambda x: repeat(mix, x)),
      lambda xs: unrolled(mix_twin, xs),
      random(size, 3),
    )

  @parameterized.parameters(1, 3, 32)
  def test_steps_under_a_global_condition(self, states):
    largest = lambda u: jaxmpi.allreduce(u.max(), MPI.MAX)
    roll = lambda us: jnp.roll(us, 1, 0)

    def in_python(cond, body, state):
      while cond(state):
        state = body(state)
      return state

    with config.while_loop_states(states):
      self.assertGradient(
        jaxmpi.checkpoint(
          lambda u: adaptive(lax.while_loop, largest, shift, u)
        ),
        lambda us: adaptive(in_python, jnp.max, roll, us),
      )

  def test_predicate_that_communicates_under_vmap(self):
    def grow(total, shifted, x):
      step = lambda x: x + 0.3 * shifted(x)
      return lax.while_loop(lambda x: total(x.sum()) < 6 * size, step, x)

    ours = jaxmpi.checkpoint(lambda x: grow(jaxmpi.allreduce, shift, x))
    twin = lambda xs: grow(lambda s: s, lambda x: jnp.roll(x, 1, 0), xs)
    xs = random(size, 2, 3) * np.array([[1], [2.5]])
    self.assertGradient(jax.vmap(ours), jax.vmap(twin, 1, 1), xs)
    self.assertClose(
      jax.vmap(jax.grad(lambda x: ours(x).sum()))(xs[rank]),
      jax.vmap(jax.grad(lambda x: twin(x).sum()), 1, 1)(xs)[rank],
    )

  def test_nested_loops_and_checkpoints(self):
    inner = lambda x: repeat(jaxmpi.checkpoint(mix), x, 2)
    outer = lambda x: mix(repeat(lambda x: inner(mix(x)), x, 2))
    f = jaxmpi.checkpoint(lambda x: unrolled(outer, x, 2))
    self.assertGradient(
      jax.checkpoint(f) if rank else f, lambda xs: unrolled(mix_twin, xs, 14)
    )

  def test_tokens_requests_integers_and_stopped_calls(self):
    def step(state):
      x, token = state
      request = jaxmpi.isend(x, ring()[1])
      y, token = jaxmpi.recv(x, ring()[0], token=token)
      jaxmpi.wait(request)
      top = jaxmpi.stop_gradient(jaxmpi.allreduce)(x, MPI.MAX)
      return jnp.sin(x) * top + y / jaxmpi.allreduce(1), token

    def twin(xs):
      top = lax.stop_gradient(xs.max(0))
      return jnp.sin(xs) * top + jnp.roll(xs, 1, 0) / size

    self.assertGradient(
      jaxmpi.checkpoint(lambda x: repeat(step, (x, lax.create_token()))[0]),
      lambda xs: unrolled(twin, xs),
    )

  def test_rank_whose_loop_is_constant(self):
    f = lambda x: x * repeat(mix, jnp.ones(3) if rank else x)
    twin = lambda xs: xs * unrolled(mix_twin, xs.at[1:].set(1))
    self.assertGradient(jaxmpi.checkpoint(f), twin)

  def test_linearize(self):
    xs, f = random(size, 3), jaxmpi.checkpoint(lambda x: repeat(mix, x))
    want = jax.jvp(lambda xs: unrolled(mix_twin, xs), (xs,), (xs,))[1]
    self.assertClose(jax.linearize(f, xs[rank])[1](xs[rank]), want[rank])

  def test_other_effects_run_once(self):
    log = []

    def step(x):
      io_callback(lambda: log.append("io"), None, ordered=True)
      jax.jit(lambda: jax.debug.callback(lambda: log.append("print")))()
      return mix(x)

    f = jaxmpi.checkpoint(lambda x: repeat(step, x))
    self.assertGradient(f, lambda xs: unrolled(mix_twin, xs))
    jax.effects_barrier()
    self.assertCountEqual(log, ["io", "print"] * 5)

  def test_result_of_an_effect_is_refused(self):
    step = lambda x: mix(x) * io_callback(lambda: 1, jnp.int64(0))
    with self.assertRaisesRegex(NotImplementedError, "effect of io_callback"):
      jax.grad(jaxmpi.checkpoint(lambda x: repeat(step, x)))(1.0)

  @parameterized.parameters(False, True)
  def test_outside_checkpoint_is_refused(self, inside_jaxs):
    f = lambda x: repeat(mix, x)
    with self.assertRaisesRegex(
      NotImplementedError, "inside jaxmpi.checkpoint"
    ):
      jax.grad(jax.checkpoint(f) if inside_jaxs else jax.jit(f))(1.0)


if __name__ == "__main__":
  absltest.main()
