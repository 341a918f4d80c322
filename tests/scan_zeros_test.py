"""A zero cotangent crosses a scan as it crosses the same Python loop."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax
from jax._src import test_util as jtu

jax.config.parse_flags_with_absl()


@jax.custom_vjp
def scale(x, gain):
  """x * gain, with no derivative for the gain."""
  return x * gain


scale.defvjp(lambda x, gain: (x * gain, gain), lambda k, ct: (k * ct, None))


def steep_one(x):
  """1 at x = 2, where its slope is infinite: a real zero makes that NaN."""
  return 1 + jnp.sqrt(x - 2)


def repeat(step, carry, length=2):
  return lax.scan(lambda c, _: (step(*c), None), carry, length=length)[0]


class ScanZerosTest(jtu.JaxTestCase):
  def assertSlope(self, f, expected):
    for g in f, jax.jit(f):
      np.testing.assert_allclose(jax.grad(g)(2.0), expected, rtol=1e-5)

  def test_none_cotangent_leaves_scan(self):
    def f(x):
      gains = steep_one(x) * jnp.array([2.0, 3.0])
      return lax.scan(lambda c, k: (scale(c, k), None), x, gains)[0]

    self.assertSlope(f, 6)

  def test_none_cotangent_of_a_constant(self):
    def f(x):
      gain = 3 * steep_one(x)
      return lax.fori_loop(0, 2, lambda _, c: scale(c, gain), x)

    self.assertSlope(f, 9)

  def test_none_cotangent_of_a_result(self):
    step = lambda a, b: (3 * a, steep_one(b))
    self.assertSlope(lambda x: scale(*repeat(step, (x, x), 1)), 3)

  def test_carry_that_every_step_cuts(self):
    step = lambda c: (scale(1.0, c),)
    self.assertSlope(lambda x: x + repeat(step, (steep_one(x),))[0], 1)

  @parameterized.product(
    wrap=[lambda f: f, jax.jit, jax.checkpoint],
    update=[
      lambda k: 2 * k - k,
      lambda k: k[::-1] / k,
      lambda k: k @ jnp.eye(2),
      lambda k: jnp.where(k > 0, k, 0),
      lambda k: jnp.roll(k, 1),
      lambda k: k.at[0].set(k[1]),
    ],
  )
  def test_carry_that_gets_only_none(self, wrap, update):
    step = wrap(lambda x, k: (scale(x, 3 * k[0]), update(k)))
    f = lambda x: repeat(step, (x, jnp.full(2, steep_one(x))))[0]
    self.assertSlope(f, 9)

  @parameterized.parameters(lambda f: f, jax.jit, jax.checkpoint)
  def test_zero_carry_does_not_spoil_another(self, wrap):
    step = wrap(lambda x, k: (scale(x, k), steep_one(x)))
    self.assertSlope(lambda x: repeat(step, (x, 1.0))[0], 1)

  def test_cotangent_reaches_carries_one_step_at_a_time(self):
    shift = jax.jit(lambda a, b, c: (2 * b, 3 * c, 5 * a))
    self.assertSlope(lambda x: repeat(shift, (x, x, x), 5)[0], 180)

  def test_no_step_passes_the_cotangent_on(self):
    step = lambda c: (scale(1.0, c),)
    self.assertSlope(lambda x: repeat(step, (3 * x,), 0)[0], 3)

  def test_rule_that_returns_statistics_as_a_cotangent(self):
    count = jax.custom_vjp(lambda x, tally: x)
    count.defvjp(lambda x, _: (x, None), lambda _, ct: (ct, jnp.ones_like(ct)))
    step = lambda x, tally: (count(x, tally), 2 * tally)
    self.assertSlope(lambda t: repeat(step, (1.0, t), 3)[0], 1 + 2 + 4)

  def test_rule_that_applies_a_function_to_a_zero_cotangent(self):
    count = jax.custom_vjp(lambda x, tally: (x, tally))
    count.defvjp(
      lambda x, tally: ((x, tally), None),
      lambda _, cts: (cts[0], cts[1].at[0].apply(lambda n: n + 1)),
    )
    self.assertSlope(lambda t: repeat(count, (1.0, jnp.full(2, t)), 3)[0], 3)

  def test_backward_rule_is_traced_once(self):
    traces = []
    step = jax.custom_vjp(lambda a, b: (a + 2 * b, a))
    step.defvjp(
      lambda a, b: (step(a, b), None),
      lambda _, cts: traces.append(cts) or (sum(cts), 2 * cts[0]),
    )
    self.assertEqual(jax.grad(lambda x: repeat(step, (x, x))[0])(2.0), 5)
    self.assertLen(traces, 1)

  @parameterized.parameters(lambda f: f, jax.jit, jax.checkpoint)
  def test_rule_that_asks_gets_symbolic_zeros(self, wrap):
    def backward(_, cts):
      a, b, c = (ct if isinstance(ct, jax.Array) else None for ct in cts)
      return b, 2 * a, None if c is None else c * jnp.inf

    step = jax.custom_vjp(lambda a, b, c: (2 * b, a, c))
    forward = lambda *xs: (step(*(x.value for x in xs)), None)
    step.defvjp(forward, backward, symbolic_zeros=True)
    self.assertSlope(lambda x: repeat(wrap(step), (x, x, x), 3)[0], 4)

  def test_rule_that_asks_for_symbolic_zeros_and_cannot_take_them(self):
    step = jax.custom_vjp(lambda a, b: (2 * a, 3 * b))
    step.defvjp(
      lambda a, b: (step(a.value, b.value), None),
      lambda _, cts: (2 * cts[0], 3 * cts[1]),
      symbolic_zeros=True,
    )
    self.assertSlope(lambda x: repeat(step, (x, x))[0], 4)

  def test_effects_of_a_backward_rule_run_without_a_cotangent(self):
    calls = []

    def backward(_, ct):
      jax.debug.callback(lambda: calls.append(1))
      return (ct,)

    logged = jax.custom_vjp(lambda x: x)
    logged.defvjp(lambda x: (x, None), backward)
    f = lambda x: scale(x, repeat(lambda c: (logged(c),), (x,), 3)[0])
    self.assertEqual(jax.grad(f)(2.0), 2)
    jax.effects_barrier()
    self.assertLen(calls, 3)

  def test_eager_gradient_compiles_once(self):
    body = lambda c, _: ((scale(*c), 2 * c[0]), None)
    slope = jax.grad(lambda x: lax.scan(body, (x, x), length=2)[0][0])
    self.assertEqual(slope(2.0), 8)
    with jtu.count_jit_and_pmap_lowerings() as count:
      slope(3.0)
    self.assertEqual(count(), 0)


if __name__ == "__main__":
  absltest.main(testLoader=jtu.JaxTestLoader())
