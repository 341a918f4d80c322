"""A custom rule sees what it captured when its function was called."""

import copy

import jax
import jax.numpy as jnp
from absl.testing import absltest, parameterized
from jax import lax
from numpy.testing import assert_allclose

# ruff: noqa: B023 - the rules capture loop variables on purpose.


def by_jvp(x):
  for s in (2.0, 3.0):
    scale = jax.custom_jvp(lambda x: s * x * x)
    scale.defjvp(lambda p, t: (scale(*p), 2 * s * p[0] * t[0]))
    x = scale(x)
  return x


def by_vjp(x):
  for s in (2.0, 3.0):
    scale = jax.custom_vjp(lambda x: s * x * x)
    scale.defvjp(lambda x: (scale(x), x), lambda x, ct: (2 * s * x * ct,))
    x = scale(x)
  return x


class LateRuleTest(parameterized.TestCase):
  def test_loop_variable_under_jit(self):
    assert_allclose(jax.value_and_grad(jax.jit(by_jvp))(1.0), [12, 48])

  @parameterized.product(f=[by_jvp, by_vjp], wrap=[lambda f: f, jax.checkpoint])
  def test_second_order(self, f, wrap):
    assert_allclose(jax.grad(jax.grad(wrap(f)))(1.0), 144)

  def test_global(self):
    scope = {"jax": jax, "s": 2.0}
    exec(
      "f = jax.custom_vjp(lambda x: s * x)\n"
      "f.defvjp(lambda x: (s * x, None), lambda _, ct: (s * ct,))",
      scope,
    )
    _, back = jax.vjp(scope["f"], 1.0)
    scope["s"] = 3.0
    assert_allclose([*back(1.0), scope["s"]], [2, 3])

  @parameterized.parameters(
    "list", "dict", "default", "keyword", "jit", "defjvps"
  )
  def test_helper_that_captures_the_loop_variable(self, reached_by):
    def define(helper):
      f = jax.custom_jvp(lambda x: x)
      if reached_by == "defjvps":
        f.defjvps(helper)
        return f
      listed, named, jitted = [helper], {"": helper}, jax.jit(helper)
      rules = {
        "list": lambda p, t: (*p, listed[0](*t)),
        "dict": lambda p, t: (*p, named[""](*t)),
        "default": lambda p, t, helper=helper: (*p, helper(*t)),
        "keyword": lambda p, t, *, helper=helper: (*p, helper(*t)),
        "jit": lambda p, t: (*p, jitted(*t)),
      }
      f.defjvp(rules[reached_by])
      return f

    def loop(x):
      for s in (2.0, 3.0):
        x = define(lambda t, *_: s * t)(x)
      return x

    assert_allclose(jax.grad(jax.jit(loop))(1.0), 6)

  def test_global_that_a_helper_reads(self):
    scope = {"jax": jax, "s": 2.0}
    exec(
      "scale = lambda x: s * x\n"
      "f = jax.custom_vjp(lambda x: scale(x))\n"
      "f.defvjp(lambda x: (scale(x), None), lambda _, ct: (scale(ct),))",
      scope,
    )
    _, back = jax.vjp(scope["f"], 1.0)
    scope["s"] = 3.0
    assert_allclose([*back(1.0), scope["s"]], [2, 3])

  def test_own_rule_for_a_function_of_jaxs(self):
    def loop(x):
      for s in (2.0, 3.0):
        f = jax.custom_jvp(jax.nn.relu)
        f.defjvp(lambda p, t: (p[0], s * t[0]))
        x = f(x)
      return x

    assert_allclose(jax.grad(jax.jit(loop))(1.0), 6)

  def test_copy_of_a_jitted_function(self):
    f = jax.custom_jvp(copy.deepcopy(jax.jit(lambda x: 2 * x)))
    f.defjvp(lambda p, t: (f(*p), 3 * t[0]))
    assert_allclose(jax.value_and_grad(f)(1.0), [2, 3])

  def test_variable_that_a_rule_assigns_stays_shared(self):
    saved = 0.0

    def forward(x):
      nonlocal saved
      saved = x
      return x * x, None

    f = jax.custom_vjp(lambda x: x * x)
    f.defvjp(forward, lambda _, ct: (2 * saved * ct,))
    assert_allclose(jax.grad(f)(3.0), 6)


def scaled_by_jvp(x, s):
  f = jax.custom_jvp(lambda x: s * x * x)
  f.defjvp(lambda p, t: (f(*p), 2 * s * p[0] * t[0]))
  return f(x)


def scaled_by_vjp(x, s):
  f = jax.custom_vjp(lambda x: s * x * x)
  f.defvjp(lambda x: (f(x), x), lambda x, ct: (2 * s * x * ct,))
  return f(x)


def nondiff_jvp(x, s):
  f = jax.custom_jvp(lambda s, x: s * x * x, nondiff_argnums=(0,))
  f.defjvp(lambda s, p, t: (f(s, *p), 2 * s * p[0] * t[0]))
  return f(s, x)


def nondiff_vjp(x, s):
  f = jax.custom_vjp(lambda s, x: s * x * x, nondiff_argnums=(0,))
  f.defvjp(lambda s, x: (f(s, x), x), lambda s, x, ct: (2 * s * x * ct,))
  return f(s, x)


class CapturedTracerTest(parameterized.TestCase):
  def test_closure_of_custom_vjp(self):
    assert_allclose(jax.grad(jax.jit(scaled_by_vjp))(2.0, 3.0), 12)

  @parameterized.parameters(
    scaled_by_jvp, scaled_by_vjp, nondiff_jvp, nondiff_vjp
  )
  def test_in_a_scan_and_under_vmap(self, f):
    scales = jnp.array([2.0, 3.0])
    loop = lambda x: lax.scan(lambda x, s: (f(x, s), None), x, scales)[0]
    assert_allclose(jax.value_and_grad(loop)(1.0), [12, 48])
    assert_allclose(jax.grad(jax.grad(loop))(1.0), 144)
    batch = lambda x: jax.vmap(jax.jit(f), (None, 0))(x, scales).sum()
    assert_allclose(jax.grad(batch)(1.0), 10)

  def test_value_that_only_the_backward_rule_uses(self):
    def clipped(x, limit):
      bounds = -limit, limit
      f = jax.custom_vjp(lambda x: x)
      f.defvjp(lambda x: (x, None), lambda _, ct: (jnp.clip(ct, *bounds),))
      return 10 * f(x) + limit

    assert_allclose(jax.grad(jax.jit(clipped), (0, 1))(1.0, 3.0), [3, 1])

  @parameterized.parameters("jvp", "vjp")
  def test_slope_depends_on_what_only_the_rule_uses(self, kind):
    def steep(x, slope):
      if kind == "jvp":
        f = jax.custom_jvp(lambda x: x)
        f.defjvp(lambda p, t: (p[0], slope**2 * t[0]))
      else:
        f = jax.custom_vjp(lambda x: x)
        f.defvjp(lambda x: (x, None), lambda _, ct: (slope**2 * ct,))
      return f(x)

    for g in (jax.jit(steep), jax.jit(jax.checkpoint(steep))):
      assert_allclose(jax.grad(jax.grad(g), 1)(1.0, 3.0), 6)
      assert_allclose(jax.grad(g, (0, 1))(1.0, 3.0), [9, 0])

  @parameterized.product(
    f=[scaled_by_jvp, scaled_by_vjp], wrap=[lambda f: f, jax.vmap]
  )
  def test_captured_value_that_is_differentiated_raises(self, f, wrap):
    loss = lambda *args: wrap(jax.jit(f))(*args).sum()
    with self.assertRaisesRegex(Exception, "close[sd].over"):
      jax.grad(loss, (0, 1))(jnp.ones(2), jnp.ones(2))


if __name__ == "__main__":
  absltest.main()
