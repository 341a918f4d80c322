"""An effect is neither dropped, repeated nor reordered by a transformation."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax
from jax._src import config
from jax._src import test_util as jtu
from jax.custom_derivatives import linear_call
from jax.experimental import io_callback
from toy_ops import MATRIX, active, ordered, take_log, with_custom_vjp

X = np.float32([0.3, -0.7, 0.5])
M = np.float32(MATRIX)
a, b = ordered("a"), ordered("b")


def grad_of_sum(f):
  return jax.grad(lambda x: f(x).sum())


def repeat(times, step, x):
  """A while loop that lax cannot turn into a scan."""
  return lax.while_loop(
    lambda c: c[0] < times, lambda c: (c[0] + 1, step(c[1])), (0, x)
  )[1]


class EffectsAdTest(jtu.JaxTestCase):
  def setUp(self):
    super().setUp()
    take_log()

  def test_unused_result_is_transposed(self):
    def f(x):
      a(x)
      return b(x)

    ct = grad_of_sum(jax.checkpoint(f))(X)
    self.assertEqual(take_log(ct), "a b bT aT")
    self.assertAllClose(ct, M.sum(0))

  @parameterized.named_parameters(
    ("cond", lambda x: lax.cond(x[0] > 0, a, jnp.sin, x)),
    ("remat", jax.checkpoint(a)),
    ("remat_cond", jax.checkpoint(lambda x: lax.cond(x[0] > 0, a, a, x))),
    ("remat_remat", jax.checkpoint(jax.checkpoint(a))),
  )
  def test_unused_call_is_transposed(self, call):
    def f(x):
      call(x)
      return x

    self.assertEqual(take_log(grad_of_sum(jax.checkpoint(f))(X)), "a aT")

  def test_invariant_effect_stays_in_scan(self):
    counter = itertools.count(2)
    tick = lambda: io_callback(lambda: np.float32(next(counter)), X[0])
    f = lambda x: lax.scan(lambda x, _: (x * tick(), None), x, length=3)[0]
    self.assertAllClose(jax.value_and_grad(f)(1.0), (24.0, 24.0))

  @parameterized.product(
    outer=[lambda f: f, jax.checkpoint], inner=[lambda f: f, jax.jit]
  )
  def test_invariant_ordered_effect_stays_in_scan(self, outer, inner):
    step = inner(lambda x, w: x * a(w))
    f = outer(
      lambda x, w: lax.scan(lambda x, _: (step(x, w), None), x, length=2)[0]
    )
    ct = grad_of_sum(lambda x: f(x, X))(X)
    self.assertEqual(take_log(ct), "a a")
    self.assertAllClose(ct, (M @ X) ** 2)

  def test_while_in_remat_runs_once(self):
    f = jax.checkpoint(lambda x: x * repeat(2, a, X))
    ct = grad_of_sum(f)(X)
    self.assertEqual(take_log(ct), "a a")
    self.assertAllClose(ct, M @ M @ X)

  @parameterized.parameters(lambda f: f, jax.checkpoint)
  def test_linearized_while_does_not_repeat_primal_calls(self, wrap):
    def step(x):
      a(X)
      return jnp.sin(x)

    _, push = jax.linearize(wrap(lambda x: repeat(2, step, x)), X)
    self.assertEqual(take_log(), "a a")
    self.assertAllClose(push(X), jnp.cos(jnp.sin(X)) * jnp.cos(X) * X)
    self.assertEqual(take_log(), "")

  @parameterized.parameters(lambda f: f, jax.checkpoint)
  def test_linearized_while_that_needs_an_effect_raises(self, wrap):
    f = wrap(lambda x: repeat(2, lambda x: x * a(X), x))
    with self.assertRaisesRegex(
      NotImplementedError, "linearize.*while_loop.*Use jax.jvp"
    ):
      jax.linearize(f, X)

  def test_batched_predicate_with_effect(self):
    def unfinished(n):
      jax.debug.callback(lambda: None, ordered=True)
      return n < 3

    f = jax.vmap(lambda n: lax.while_loop(unfinished, lambda n: n + 1, n))
    self.assertArraysEqual(f(jnp.array([0, 7])), jnp.array([3, 7]))

  def test_batched_cond_runs_the_rows_that_take_it(self):
    f = jax.vmap(lambda x: lax.cond(x[0] > 0, a, jnp.sin, x))
    y = f(np.stack([X, -X, X]))
    self.assertEqual(take_log(y), "a a")
    self.assertAllClose(y, np.stack([M @ X, np.sin(-X), M @ X]))

  def test_batched_cond_refuses_a_message(self):
    send = lambda x: active("a")(x, lax.create_token())[0]
    f = jax.vmap(lambda x: lax.cond(x[0] > 0, send, jnp.sin, x))
    with self.assertRaisesRegex(NotImplementedError, "vmap of lax.cond"):
      f(np.stack([X, -X]))

  def test_remat3_runs_effect_once(self):
    with config.remat3(True):
      ct = grad_of_sum(jax.checkpoint(lambda x: jnp.sin(a(x))))(X)
    self.assertEqual(take_log(ct), "a aT")
    self.assertAllClose(ct, np.cos(M @ X) @ M)

  def test_remat3_refuses_an_effect_that_only_a_rule_has(self):
    f = jax.custom_vjp(jnp.sin)
    f.defvjp(lambda x: (jnp.sin(x), a(x)), lambda r, ct: (r * ct,))
    with (
      config.remat3(True),
      self.assertRaisesRegex(NotImplementedError, "jax_remat3.*repeat"),
    ):
      grad_of_sum(jax.checkpoint(f))(X)

  def test_linear_call(self):
    def f(x):
      linear_call(lambda _, x: a(x), lambda _, ct: b(ct), (), x)
      return x

    self.assertEqual(take_log(jax.jit(grad_of_sum(f))(X)), "a b")

  def test_unused_linear_call_adds_nothing_to_the_gradient(self):
    def f(x):
      linear_call(lambda _, x: a(x), lambda _, ct: b(ct) * np.inf, (), x)
      return x

    self.assertAllClose(grad_of_sum(f)(X), np.ones_like(X))

  def test_unused_linear_call_that_is_always_active_keeps_its_result(self):
    def f(x):
      # What the transpose adds stands for a peer's cotangent.
      linear_call(
        lambda _, x: active("a")(x), lambda _, ct: active("b")(ct) + 1, (), x
      )
      return x

    ct = grad_of_sum(f)(X)
    self.assertEqual(take_log(ct), "a b")
    self.assertAllClose(ct, np.full_like(X, 2))


class UnusedCustomVjpTest(jtu.JaxTestCase):
  def setUp(self):
    super().setUp()
    take_log()

  def gradient(self, unused, wrap=lambda f: f):
    def f(x):
      unused(x)
      return x

    return grad_of_sum(wrap(f))(X)

  def test_ordered_effect_of_bwd_runs(self):
    self.assertEqual(take_log(self.gradient(with_custom_vjp(a))), "a aT")

  def test_under_jit(self):
    ct = self.gradient(with_custom_vjp(a), jax.jit)
    self.assertEqual(take_log(ct), "a aT")

  def test_result_of_bwd_is_discarded(self):
    f = jax.custom_vjp(lambda x: a(x))
    f.defvjp(lambda x: (a(x), None), lambda _, ct: (b(ct) * np.inf,))
    ct = self.gradient(f)
    self.assertEqual(take_log(ct), "a b")
    self.assertAllClose(ct, np.ones_like(X))

  def test_bwd_that_refuses_to_run_is_harmless(self):
    def bwd(*_):
      raise NotImplementedError

    f = jax.custom_vjp(lambda x: a(x))
    f.defvjp(lambda x: (a(x), None), bwd)
    self.assertAllClose(self.gradient(f), np.ones_like(X))


if __name__ == "__main__":
  absltest.main(testLoader=jtu.JaxTestLoader())
