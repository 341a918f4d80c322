"""Under vmap, the effects of control flow run for the rows that reach them."""

import functools

import jax
import jax.numpy as jnp
from absl.testing import absltest, parameterized
from jax import lax
from jax.experimental import io_callback
from numpy.testing import assert_allclose

CALLBACKS = {
  "print": jax.debug.callback,
  "ordered_print": functools.partial(jax.debug.callback, ordered=True),
  "io": lambda f, x: io_callback(f, None, x),
  "ordered_io": lambda f, x: io_callback(f, None, x, ordered=True),
}


class LiveRowsTest(parameterized.TestCase):
  def setUp(self):
    self.log = []

  def note(self, x, kind="print"):
    CALLBACKS[kind](lambda v: self.log.append(float(v)), x)
    return x

  def assertLogged(self, want):
    jax.effects_barrier()
    self.assertEqual(sorted(self.log), want)

  def test_cond(self):
    f = lambda x: lax.cond(x < 0, lambda: 2 * self.note(x), lambda: x)
    assert_allclose(jax.vmap(f)(jnp.array([-1.0, 2.0])), [-2, 2])
    self.assertLogged([-1])

  @parameterized.parameters(*CALLBACKS)
  def test_cond_in_a_loop(self, kind):
    def step(i):
      note = jax.jit(lambda i: self.note(i, kind))
      return lax.cond(i % 2 == 1, note, lambda i: i, i) - 1

    count_down = lambda n: lax.while_loop(lambda i: i > 0, step, n)
    assert_allclose(jax.vmap(count_down)(jnp.array([-1, 2, 4])), [-1, 0, 0])
    self.assertLogged([1, 1, 3])

  def test_predicate_of_a_loop(self):
    f = lambda n: lax.while_loop(lambda i: self.note(i) > 0, lambda i: i - 1, n)
    jax.vmap(f)(jnp.array([0, 2]))
    self.assertLogged([0, 0, 1, 2])

  @parameterized.parameters(*CALLBACKS)
  def test_effect_that_nothing_batches_runs_once(self, kind):
    step = lambda s: (self.note(s[0], kind) + 1, 2 * s[1])
    f = lambda x: lax.while_loop(lambda s: s[0] < 2, step, (0, x))[1]
    assert_allclose(jax.vmap(f)(jnp.array([1.0, 2.0])), [4, 8])
    self.assertLogged([0, 1])

  def test_two_axes_and_a_gradient(self):
    f = lambda x: lax.cond(x < 0, lambda: self.note(x) ** 2, lambda: x)
    x = jnp.array([[-1.0, 2.0], [3.0, -4.0]])
    gradient = jax.grad(lambda x: jax.vmap(jax.vmap(f))(x).sum())(x)
    assert_allclose(gradient, [[-2, 1], [1, -8]])
    self.assertLogged([-4, -1])

  def test_result_of_a_callback(self):
    f = lambda x: lax.cond(
      x > 0, lambda: io_callback(lambda v: 10 * v, x, x), lambda: x
    )
    assert_allclose(jax.vmap(f)(jnp.array([-1.0, 2.0])), [-1, 20])


if __name__ == "__main__":
  absltest.main()
