"""Forward mode through custom_vjp is the transpose of the backward rule."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax
from jax.experimental.ode import odeint
from numpy.testing import assert_allclose


def twin(x, y, n):
  return {"a": jnp.cumsum(x) * y**n, "n": n + 1}


def with_rule(backward):
  f = jax.custom_vjp(lambda x: x**3)
  f.defvjp(lambda x: (f(x), x), lambda x, ct: (backward(x, ct),))
  return f


cube = with_rule(lambda x, ct: 3 * x * x * ct)
NOT_LINEAR = {
  "clip": lambda x, ct: jnp.clip(ct, -1, 1),
  "gate": lambda x, ct: jnp.where(ct > 0, ct, 0),
  "normalize": lambda x, ct: ct / jnp.abs(ct),
  "square": lambda x, ct: ct * ct,
  "offset": lambda x, ct: ct + x,
  "offset_in_a_branch": lambda x, ct: jnp.where(x > 0, ct, 1.0),
  "constant": lambda x, ct: 3 * x * x,
}


class ForwardVjpTest(parameterized.TestCase):
  def test_jvp(self):
    assert_allclose(jax.jvp(cube, (2.0,), (1.0,)), [8, 12])

  def test_rule_is_used(self):
    f = with_rule(lambda x, ct: jnp.where(x > 0, 5 * ct, 0.0))
    assert_allclose(
      jax.jit(jax.jacfwd(f))(jnp.array([1.0, -1.0])), np.diag([5, 0])
    )
    assert_allclose(
      jax.jacfwd(with_rule(lambda x, _: jnp.zeros_like(x)))(1.0), 0
    )

  @parameterized.parameters(False, True)
  def test_captured_value_under_vmap(self, batched):
    @jax.jit
    def slopes(k, x):
      f = with_rule(lambda _, ct: k * ct)
      f = jax.vmap(f) if batched else f
      return jax.jvp(f, (x,), (x,))[1], jax.linearize(f, x)[1](x)

    assert_allclose(slopes(5.0, jnp.ones(2)), np.full((2, 2), 5))

  def test_each_order_in_a_scan(self):
    f = lambda x: lax.fori_loop(0, 2, lambda _, x: cube(x), x)
    for outer in (jax.jacfwd, jax.jacrev):
      for inner in (jax.jacfwd, jax.jacrev):
        assert_allclose(outer(inner(f))(1.1), 72 * 1.1**7, 1e-5)

  def test_pytrees_integers_and_complex_numbers(self):
    f = jax.custom_vjp(twin)
    f.defvjp(lambda *args: jax.vjp(twin, *args), lambda back, ct: back(ct))
    x, dx = jnp.array([1 + 2j, 3j]), jnp.array([2 - 1j, 1])
    got, want = (
      jax.jvp(lambda x, y, g=g: g(x, y, 2)["a"], (x, 2.0), (dx, 3.0))
      for g in (f, twin)
    )
    assert_allclose(got, want, 1e-6)

  @parameterized.parameters(*NOT_LINEAR)
  def test_rule_that_is_not_linear_raises(self, name):
    with self.assertRaisesRegex(TypeError, "transpose of its backward rule"):
      jax.jvp(with_rule(NOT_LINEAR[name]), (2.0,), (1.0,))

  def test_hessian_of_odeint(self):
    def f(k):
      decay, times = lambda y, t, k: -k * y, jnp.array([0.0, 2.0])
      return odeint(decay, 1.0, times, k, rtol=1e-6, atol=1e-6)[1]

    assert_allclose(jax.hessian(f)(0.5), 4 * np.exp(-1), 1e-3)

  def test_rule_that_captures_a_traced_value(self):
    @jax.jit
    def slopes(x, scale):
      f = jax.custom_vjp(lambda x: scale * x)
      f.defvjp(lambda x: (scale * x, None), lambda _, ct: (scale * ct,))
      twice = lambda x: jax.lax.fori_loop(0, 2, lambda _, x: f(x), x)
      pushed = [jax.jvp(g, (x,), (1.0,))[1] for g in (f, twice)]
      return *pushed, jax.linearize(f, x)[1](1.0)

    assert_allclose(slopes(2.0, 3.0), [3, 9, 3])


if __name__ == "__main__":
  absltest.main()
