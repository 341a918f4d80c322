"""Tokens pass through transformations and control flow as arrays do."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax
from jax._src import test_util as jtu
from jax.extend.core import AbstractToken
from jax.interpreters import ad
from toy_ops import MATRIX, Op, must_follow, take_log

X = np.float32([0.3, -0.7, 0.5])
XS = np.stack([X, -2 * X])
M = np.float32(MATRIX)
a, b, c = Op("a"), Op("b"), Op("c")


class TokenValuesTest(jtu.JaxTestCase):
  def setUp(self):
    super().setUp()
    take_log()

  def assertIsToken(self, x):
    self.assertIsInstance(jax.typeof(x), AbstractToken)

  def test_token_used_twice(self):
    def f(x, token):
      return x * x, lax.after_all(token, token)

    _, pull = jax.vjp(f, 3.0, lax.create_token())
    ct, token = pull((1.0, lax.create_token()))
    self.assertAllClose(ct, 6.0)
    self.assertIsToken(token)

  def test_sum_waits_for_both(self):
    def f(x):
      zero = ad.instantiate_zeros(ad.Zero(jax.typeof(lax.create_token())))
      return c(x, ad.add_tangents(a(x, zero)[1], b(x, zero)[1]))[0]

    self.assertEqual(must_follow(f, X)["c"], {"a", "b"})

  def test_linear_transpose_takes_and_returns_tokens(self):
    f = lambda x, token: (M @ x, lax.after_all(token))
    pull = jax.linear_transpose(f, X, lax.create_token())
    ct, token = pull((X, lax.create_token()))
    self.assertAllClose(ct, X @ M)
    self.assertIsToken(token)

  def test_cond_returns_token(self):
    f = lambda x, t: lax.cond(x[0] > 0, a, lambda x, t: (x, t), x, t)
    y, token = f(X, lax.create_token())
    self.assertAllClose(y, M @ X)
    self.assertIsToken(token)

  def test_switch_forwards_token(self):
    token = lax.create_token()
    self.assertIsToken(lax.switch(1, [lambda: token] * 3))

  @parameterized.parameters(True, False)
  def test_cond_returns_one_token_twice(self, taken):
    twice = lambda t: (lax.after_all(t),) * 2
    fresh = lambda t: (lax.create_token(), lax.create_token())
    f = jax.jit(lambda p, t: lax.cond(p, twice, fresh, t))
    for token in f(taken, lax.create_token()):
      self.assertAllClose(a(X, token)[0], M @ X)

  def test_scan_joins_token_outputs(self):
    token = lax.create_token()
    _, (ys, token) = lax.scan(lambda _, x: (None, a(x, token)), None, XS)
    self.assertAllClose(ys, XS @ M.T)
    self.assertIsToken(token)

  @parameterized.product(
    unroll=[1, 2, True], reverse=[False, True], disable_jit=[False, True]
  )
  def test_scan_shares_token_input(self, unroll, reverse, disable_jit):
    xs = np.stack([X, -X, 2 * X])
    with jax.disable_jit(disable_jit):
      _, (ys, token) = lax.scan(
        lambda _, args: (None, a(*args)),
        None,
        (xs, lax.create_token()),
        unroll=unroll,
        reverse=reverse,
      )
    self.assertAllClose(ys, xs @ M.T)
    self.assertEqual(take_log(token), "a a a")

  def test_vmap_returns_token(self):
    ys, token = jax.vmap(a)(XS, lax.create_token())
    self.assertAllClose(ys, XS @ M.T)
    self.assertEqual(take_log(token), "a")

  def test_vmap_of_uneven_loop_with_token(self):
    def f(n, x):
      step = lambda s: (s[0] - 1, *a(*s[1:]))
      return lax.while_loop(
        lambda s: s[0] > 0, step, (n, x, lax.create_token())
      )[1]

    self.assertAllClose(
      jax.vmap(f)(np.array([1, 2]), XS), np.stack([M @ XS[0], M @ M @ XS[1]])
    )

  def test_vmap_of_cond_with_token(self):
    f = lambda x, t: lax.cond(
      x[0] > 0, lambda: (x, lax.after_all(t)), lambda: (-x, t)
    )
    ys, token = jax.vmap(f)(XS, lax.create_token())
    self.assertAllClose(ys, XS * jnp.sign(XS[:, :1]))
    self.assertIsToken(token)

  def test_custom_vjp_takes_a_token(self):
    f = jax.custom_vjp(lambda x, token: x * x)
    f.defvjp(lambda x, token: (x * x, x), lambda x, ct: (2 * x * ct, None))
    _, pull = jax.vjp(f, 3.0, lax.create_token())
    self.assertAllClose(pull(1.0)[0], 6.0)

  def test_scan_of_a_token_over_a_symbolic_length(self):
    def f(xs):
      body = lambda c, x: (c + x[0], lax.after_all(x[1]))
      return lax.scan(body, jnp.float32(0), (xs, lax.create_token()))[0]

    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), X.dtype)
    self.assertAllClose(jax.export.export(jax.jit(f))(spec).call(X), X.sum())

  def test_scan_of_a_token_alone_needs_a_length(self):
    with self.assertRaisesRegex(ValueError, "`length` not provided"):
      lax.scan(lambda c, _: (c, None), 0, lax.create_token())

  def test_vmap_with_a_mesh_axis_inside_shard_map(self):
    mesh = jtu.create_mesh((1,), ("i",))
    spec = jax.sharding.PartitionSpec()

    def body(x):
      step = lambda s: (s[0] + 1, lax.after_all(s[1]))
      return lax.while_loop(lambda s: s[0] < 1, step, (x, lax.create_token()))[
        0
      ]

    f = jax.shard_map(body, mesh=mesh, in_specs=spec, out_specs=spec)
    self.assertAllClose(
      jax.jit(jax.vmap(f, spmd_axis_name="i"))(X), X + np.float32([1, 2, 1])
    )

  def test_token_carry_stays_a_plain_carry(self):
    step = lambda token, x: a(x, token)[::-1]
    token, ys = lax.scan(step, lax.create_token(), XS)
    self.assertAllClose(ys, XS @ M.T)
    self.assertEqual(take_log(token), "a a")

  def test_unmapped_token_stays_unmapped(self):
    f = jax.vmap(a, (0, None), (0, None))
    ys, token = f(XS, lax.create_token())
    self.assertAllClose(ys, XS @ M.T)
    self.assertEqual(take_log(token), "a")

  def test_token_is_no_shared_output_of_a_batched_custom_vjp(self):
    f = jax.custom_vjp(lambda w, x, token: (w * x, token))
    f.defvjp(
      lambda w, x, token: ((w * x, token), (w, x)),
      lambda wx, cts: (wx[1] * cts[0], wx[0] * cts[0], cts[1]),
    )
    row = lambda w, x: f(w, x, lax.create_token())[0]
    loss = lambda w: jax.vmap(row, (None, 0))(w, XS).sum()
    self.assertAllClose(jax.grad(loss)(X), XS.sum(0))


if __name__ == "__main__":
  absltest.main(testLoader=jtu.JaxTestLoader())
