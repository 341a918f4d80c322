"""A Ref is read and written once, under every transformation."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax
from numpy.testing import assert_allclose

JITS = ("eager", lambda f: f), ("jit", jax.jit)


class CheckpointTest(parameterized.TestCase):
  def test_counter_is_written_once(self):
    @jax.checkpoint
    def f(x, count):
      s = count[...]
      count[...] = s + 1
      return (s * x) ** 2

    count = jax.new_ref(3)
    assert_allclose([jax.grad(f)(1.0, count), count[...]], [18, 4])

  @parameterized.named_parameters(*JITS)
  def test_state_in_a_scan_at_second_order(self, jit):
    def power(x):  # x ** 8
      state = jax.new_ref(x)

      @jax.checkpoint
      def square(carry, _):
        state[...] *= state[...]
        return carry, None

      lax.scan(square, None, length=3)
      return state[...]

    assert_allclose(jit(jax.grad(power))(1.5), 8 * 1.5**7, 1e-6)
    assert_allclose(jit(jax.grad(jax.grad(power)))(1.5), 56 * 1.5**6, 1e-6)

  def test_write_after_the_call_does_not_reach_the_backward_pass(self):
    scale = jax.new_ref(2.0)
    _, back = jax.vjp(jax.checkpoint(lambda x: (scale[...] * x) ** 2), 1.0)
    scale[...] = 5.0
    assert_allclose(back(1.0), [8])

  def test_scratch(self):
    def f(x):
      scratch = jax.new_ref(0.0)
      scratch[...] = x
      scratch[...] += x * x
      return scratch[...] ** 2

    for wrap in (lambda f: f, jax.jit, jax.checkpoint):
      assert_allclose(jax.grad(jax.checkpoint(wrap(f)))(3.0), 2 * 12 * 7)


def factorial_times(x, count):
  def step(carry):
    s = count[...]
    count[...] = s + 1
    return carry[0] + 1, carry[1] * s

  return lax.while_loop(lambda c: c[0] < 3, step, (0, x))[1]


class WhileTest(absltest.TestCase):
  def test_linearize(self):
    count = jax.new_ref(1.0)
    _, push = jax.linearize(lambda x: factorial_times(x, count), 1.0)
    assert_allclose([push(1.0), push(2.0), count[...]], [6, 12, 4])

  def test_gradient_of_a_ref_that_the_loop_writes(self):
    def cube(x):
      state = jax.new_ref(x)

      def step(i):
        state[...] *= x
        return i + 1

      lax.while_loop(lambda i: i < 2, step, 0)
      return state[...]

    assert_allclose(jax.jit(jax.grad(cube))(2.0), 12)

  def test_scratch(self):
    def step(carry):
      scratch = jax.new_ref(0.0)
      scratch[...] = carry[1] ** 2
      return carry[0] + 1, scratch[...]

    f = lambda x: lax.while_loop(lambda c: c[0] < 2, step, (0, x))[1]
    assert_allclose(jax.linearize(f, 2.0)[1](1.0), 32)
    assert_allclose(jax.grad(f)(2.0), 32)
    assert_allclose(jax.grad(jax.checkpoint(f))(2.0), 32)

  def test_sum_whose_value_the_backward_pass_does_not_need(self):
    def f(x):
      total = jax.new_ref(x)

      def step(i):
        total[...] += x * x
        return i + 1

      lax.while_loop(lambda i: i < 2, step, 0)
      return total[...]

    assert_allclose(jax.grad(jax.checkpoint(f))(3.0), 13)


class CondTest(absltest.TestCase):
  def test_batched_predicate(self):
    def f(index, total):
      def add(n):
        total[...] += n
        return total[...]

      return lax.switch(
        index, [lambda: add(1.0), lambda: add(10.0), lambda: 0.0]
      )

    totals = jax.new_ref(jnp.arange(3.0))
    assert_allclose(jax.vmap(f)(jnp.array([1, 2, 0]), totals), [10, 0, 3])
    assert_allclose(totals[...], [10, 1, 3])

  def test_jacobians(self):
    def f(x):
      state = jax.new_ref(x)

      def square():
        state[...] *= x

      lax.cond(x.sum() > 0, square, lambda: None)
      return state[...]

    for jacobian in (jax.jacfwd, jax.jacrev):
      assert_allclose(jacobian(f)(jnp.array([1.0, 2.0])), np.diag([2, 4]))

  def test_in_a_linearized_while_loop(self):
    def f(x):
      state = jax.new_ref(x)

      def square():
        state[...] *= state[...]

      def step(i):
        lax.cond(i != 1, square, lambda: None)
        return i + 1

      lax.while_loop(lambda i: i < 3, step, 0)
      return state[...]

    assert_allclose(jax.linearize(f, 2.0)[1](1.0), 32)


class CustomRuleTest(absltest.TestCase):
  def test_ref_in_custom_jvp(self):
    total = jax.new_ref(1.0)

    @jax.custom_jvp
    def f(x):
      total[...] += x
      return x * x

    f.defjvp(lambda p, t: (f(*p), 2 * p[0] * t[0]))
    assert_allclose([jax.jit(f)(3.0), total[...]], [9, 4])


if __name__ == "__main__":
  absltest.main()
