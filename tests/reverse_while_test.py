"""Reverse mode through while_loop agrees with a loop in Python."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax
from jax._src import config
from numpy.testing import assert_allclose


def in_python(cond, body, state):
  while cond(state):
    state = body(state)
  return state


def swing(loop, x, k, n):
  def step(state):
    i, q, p = state
    p = p - 0.1 * k * jnp.sin(q + i)
    return i + 1, q + 0.1 * p, p

  return loop(lambda state: state[0] < n, step, (0, x, 0.5))[1]


def grow(x):
  return lax.while_loop(lambda v: v < 10, lambda v: v * x, x)


class ReverseWhileTest(parameterized.TestCase):
  def test_until_a_threshold(self):
    assert_allclose(jax.grad(grow)(2.0), 32)

  @parameterized.parameters(1, 2, 3, 32)
  def test_each_length(self, states):
    gradient = lambda loop: jax.grad(lambda *a: swing(loop, *a), (0, 1))
    with config.while_loop_states(states):
      ours = jax.jit(gradient(lax.while_loop))
      for n in (0, 1, 2, 3, 7, 40):
        want = gradient(in_python)(1.0, 2.0, n)
        assert_allclose(ours(1.0, 2.0, n), want, 1e-4)

  def test_second_order(self):
    for outer in (jax.jacfwd, jax.jacrev):
      assert_allclose(outer(jax.grad(grow))(2.0), 48)

  def test_vmap_inside_and_outside(self):
    x = jnp.array([2.0, 3.0, 11.0])
    assert_allclose(jax.vmap(jax.grad(grow))(x), [32, 27, 1])
    assert_allclose(jax.grad(lambda x: jax.vmap(grow)(x).sum())(x), [32, 27, 1])

  def test_finished_row_with_an_infinite_slope(self):
    def f(k, x):
      step = lambda s: (s[0] - 1, s[1] + k * jnp.sqrt(s[0]))
      return lax.while_loop(lambda s: s[0] > 0, step, (x, 0.0))[1]

    total = lambda *a: jax.vmap(f, (None, 0))(*a).sum()
    by_k, by_x = jax.grad(total, (0, 1))(1.0, jnp.array([1.0, 2.0]))
    assert_allclose([by_k, *by_x], [2 + 2**0.5, 0.5, 0.5 + 8**-0.5], 1e-6)

  def test_in_a_scan_under_checkpoint(self):
    step = jax.checkpoint(
      lambda _, x: lax.fori_loop(
        0, jnp.int32(2) + 0 * _, lambda _, v: v * x, 1.0
      )
    )
    assert_allclose(jax.grad(lambda x: lax.fori_loop(0, 2, step, x))(2.0), 32)

  def test_print_is_not_repeated(self):
    log = []

    def step(x, v):
      jax.jit(lambda v: jax.debug.callback(log.append, v))(v)
      return v * x

    f = lambda x: lax.while_loop(lambda v: v < 10, lambda v: step(x, v), x)
    assert_allclose(jax.grad(f)(2.0), 32)
    jax.effects_barrier()
    self.assertEqual(log, [2, 4, 8])

  def test_memory_is_that_of_the_states(self):
    def scratch_bytes(states):
      f = lambda x, n: lax.fori_loop(0, n, lambda _, x: jnp.sin(x), x).sum()
      with config.while_loop_states(states):
        compiled = jax.jit(jax.grad(f)).lower(np.ones(1000, "f"), 5).compile()
      return compiled.memory_analysis().temp_size_in_bytes

    assert_allclose(scratch_bytes(110) - scratch_bytes(10), 400_000, 0.05)


if __name__ == "__main__":
  absltest.main()
