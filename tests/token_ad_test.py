"""The derivatives of operations that take tokens, and their order."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax
from jax._src import test_util as jtu
from jax.extend.core import AbstractToken, Primitive
from jax.interpreters import ad
from toy_ops import (
  MATRIX,
  Op,
  must_follow,
  take_log,
  with_custom_jvp,
  with_custom_vjp,
)

X = np.float32([0.3, -0.7, 0.5])
M = np.float32(MATRIX)

STYLES = {
  "one_chain": lambda label: Op(label, one_chain=True),
  "two_chains": Op,
  "custom_jvp": lambda label: with_custom_jvp(Op(label)),
  "custom_vjp": lambda label: with_custom_vjp(Op(label)),
}
FORWARD_STYLES = [name for name in STYLES if name != "custom_vjp"]


def twice(op):
  """Only the token orders these two calls."""

  def f(x):
    x1, token = op("a")(x, lax.create_token())
    x2, token = op("b")(x, token)
    return jnp.sum(x1 + x2)

  return f


def doubling(jvp):
  """A primitive (x, token) -> (2 * x, token) with the given rule."""
  p = Primitive("double")
  p.multiple_results = True
  p.def_impl(lambda x, token: (2 * x, token))
  p.def_abstract_eval(lambda x, token: (x, token))
  ad.primitive_jvps[p] = lambda primals, tangents: jvp(p, *primals, *tangents)
  ad.primitive_transposes[p] = lambda cts, x, token: p.bind(*cts)
  return p


class TokenAdTest(jtu.JaxTestCase):
  def setUp(self):
    super().setUp()
    take_log()

  def test_two_calls_on_one_token(self):
    ct = jax.grad(twice(STYLES["one_chain"]))(X)
    self.assertEqual(take_log(ct), "a b bT aT")
    self.assertAllClose(ct, 2 * M.sum(0))

  def test_rule_with_fresh_tokens(self):
    """The transposed calls return two cotangents for one token."""

    def jvp(p, x, token, dx, _):
      return p.bind(x, token), p.bind(dx, lax.create_token())

    def f(x):
      p = doubling(jvp)
      x1, token = p.bind(x, lax.create_token())
      return x1 + p.bind(x, token)[0] + p.bind(x, token)[0]

    self.assertAllClose(jax.grad(f)(1.0), 6.0)

  @parameterized.parameters(*FORWARD_STYLES)
  def test_forward_mode_is_one_chain(self, style):
    f = lambda x: jax.jvp(twice(STYLES[style]), (x,), (x,))
    self.assertEqual(
      must_follow(f, X),
      {"a": set(), "a'": {"a"}, "b": {"a", "a'"}, "b'": {"a", "a'", "b"}},
    )

  @parameterized.parameters(*FORWARD_STYLES)
  def test_linearize_runs_primal_calls_first(self, style):
    _, push = jax.linearize(twice(STYLES[style]), X)
    self.assertEqual(take_log(), "a b")
    self.assertEqual(take_log(push(X)), "a' b'")
    f = lambda x: jax.linearize(twice(STYLES[style]), x)[1](x)
    self.assertEqual(must_follow(f, X)["a'"], {"a", "b"})

  @parameterized.product(style=list(STYLES), wrap=[lambda f: f, jax.jit])
  def test_reverse_mode_is_one_chain(self, style, wrap):
    f = jax.value_and_grad(wrap(twice(STYLES[style])))
    self.assertEqual(
      must_follow(f, X),
      {"a": set(), "b": {"a"}, "bT": {"a", "b"}, "aT": {"a", "b", "bT"}},
    )

  @parameterized.parameters(lambda f: f, jax.jit)
  def test_backward_pass_waits_for_a_call_with_no_derivative(self, wrap):
    def notify(token):
      call = jax.ffi.ffi_call("notify", jax.typeof(token), has_side_effect=True)
      return call(token)

    def f(x):
      y, token = Op("a")(x, lax.create_token())
      wrap(notify)(token)
      return y.sum()

    self.assertEqual(must_follow(jax.grad(f), X)["aT"], {"a", "notify"})

  def test_ffi_call_with_perturbed_array_still_raises(self):
    def f(x):
      y, token = Op("a")(x, lax.create_token())
      return jax.ffi.ffi_call("scale", jax.typeof(y))(y, token).sum()

    with self.assertRaisesRegex(ValueError, "cannot be differentiated"):
      jax.make_jaxpr(jax.grad(f))(X)

  def test_rules_get_real_arrays(self):
    def jvp(p, x, token, dx, dtoken):
      self.assertIsInstance(dx, jax.Array)
      self.assertIsInstance(jax.typeof(dtoken), AbstractToken)
      return p.bind(x, token), p.bind(dx, dtoken)

    def f(x):
      p = doubling(jvp)
      y, token = p.bind(x, lax.create_token())
      _, token = p.bind(5.0, token)
      return p.bind(y, token)[0]

    self.assertAllClose(jax.grad(f)(1.0), 4.0)

  @parameterized.parameters(lambda f: f, jax.jit)
  def test_rule_that_differentiates_the_body(self, wrap):
    def body(x, token):
      y, token = Op("a", one_chain=True)(x, token)
      return Op("b", one_chain=True)(y * x, token)

    f = jax.custom_jvp(body)
    f.defjvp(wrap(lambda primals, tangents: jax.jvp(body, primals, tangents)))
    ct = jax.grad(lambda x: f(x, lax.create_token())[0].sum())(X)
    self.assertEqual(take_log(ct), "a b bT aT")
    self.assertAllClose(ct, jax.grad(lambda x: (M @ (M @ x * x)).sum())(X))

  def test_while_that_carries_a_perturbed_token(self):
    def f(x):
      y, token = Op("a")(x, lax.create_token())
      _, z, token = lax.while_loop(
        lambda s: s[0] < 2,
        lambda s: (s[0] + 1, *Op("b")(*s[1:])),
        (0, X, token),
      )
      return jnp.sum(y * z)

    with self.assertRaisesRegex(ValueError, "Reverse.*while_loop.*token"):
      jax.grad(f)(X)

  def test_eager_rule_may_branch_on_values(self):
    def jvp(p, x, token, dx, dtoken):
      return p.bind(x, token), p.bind(dx if x > 0 else -dx, dtoken)

    f = lambda x: doubling(jvp).bind(x, lax.create_token())[0]
    self.assertEqual(jax.jvp(f, (-1.0,), (1.0,)), (-2, -2))

  @parameterized.parameters(lambda f: f, jax.checkpoint)
  def test_reverse_mode_through_shard_map(self, wrap):
    mesh = jax.make_mesh((1,), ("i",), (jax.sharding.AxisType.Auto,))
    f = jax.shard_map(
      lambda x: Op("a")(x, lax.create_token())[0],
      mesh=mesh,
      in_specs=jax.P(),
      out_specs=jax.P(),
    )
    ct = jax.jit(jax.grad(lambda x: wrap(f)(x).sum()))(X)
    self.assertAllClose(ct, M.sum(0))


class LinkTest(jtu.JaxTestCase):
  def program(self, x):
    """Two calls, where the second waits for the tangent of the first."""
    from jax._src.interpreters.ad_tokens import link

    f = jax.custom_jvp(lambda x: 4 * x)

    @f.defjvp
    def _(primals, tangents):
      y, token = Op("a")(*primals, lax.create_token())
      dy, dtoken = Op("a'")(*tangents, link(ad.anchor(*tangents), token))
      return Op("b")(y, link(token, dtoken))[0], dy

    return f(x)

  def test_linearize_frees_the_primal_chain(self):
    take_log()
    y, push = jax.linearize(self.program, X)
    self.assertEqual(take_log(y), "a b")
    self.assertAllClose((y, push(X)), (M @ M @ X, M @ X))

  def test_forward_mode_waits_for_both(self):
    order = must_follow(lambda x: jax.jvp(self.program, (x,), (x,)), X)
    self.assertEqual(order["b"], {"a", "a'"})


if __name__ == "__main__":
  absltest.main(testLoader=jtu.JaxTestLoader())
