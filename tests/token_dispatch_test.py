"""Tokens as arguments and results of compiled programs."""

import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
from absl.testing import absltest, parameterized
from jax import lax
from jax._src import core
from jax._src import test_util as jtu
from jax.experimental import io_callback
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

jax.config.parse_flags_with_absl()
jtu.request_cpu_devices(2)


def join_twice(t, u):
  return lax.after_all(t, u), lax.after_all(t, u)


def from_while(t, u):
  body = lambda c: (c[0] + 1, *join_twice(*c[1:]))
  return lax.while_loop(lambda c: c[0] < 3, body, (0, t, u))[1:]


def from_scan(t, u):
  return lax.scan(lambda c, _: ((c[0], c[0]), None), (t, u), length=3)[0]


class TokenTestCase(jtu.JaxTestCase):
  def assertTokens(self, values, count):
    self.assertEqual([type(v) for v in values], [core.Token] * count)
    jax.block_until_ready(values)


class LoneTokenTest(TokenTestCase):
  """Inner jits whose only operand is a token. Their constants get folded."""

  def test_ordered_effect_and_no_arguments(self):
    log = []

    @jax.jit
    def half():
      io_callback(lambda: log.append(len(log)), None, ordered=True)
      return jnp.ones(2) / 2

    y = jax.jit(lambda: half() * jnp.array([2.0, 4.0]))()
    jax.effects_barrier()
    self.assertEqual((y.tolist(), log), ([1, 2], [0]))

  def test_token_argument_and_equal_constants(self):
    half = jax.jit(lambda t: (jnp.ones(2) / 2, lax.after_all(t, t)))

    def f(x, t):
      y, t = half(t)
      z, t = half(t)
      return x * y + z + jnp.ones(2) / 2, t

    y, token = jax.jit(f)(jnp.ones(2), lax.create_token())
    self.assertEqual(y.tolist(), [1.5, 1.5])
    self.assertTokens([token], 1)

  def test_other_calls_are_not_inlined(self):
    inner = jax.jit(lambda x, t: (x + 1, lax.after_all(t, t)))
    lowered = jax.jit(lambda *args: inner(*args)).lower(1, lax.create_token())
    self.assertIn("call @", lowered.as_text())


class TokenResultTest(TokenTestCase):
  def test_token_returned_twice(self):
    # In a process of its own, because the failure is an abort.
    program = (
      "import jax; tokens = jax.jit(lambda t: (t, t))(jax.lax.create_token())\n"
      "print(*map(jax.typeof, jax.block_until_ready(tokens)))"
    )
    result = subprocess.run(
      [sys.executable, "-c", program], capture_output=True, timeout=120
    )
    self.assertEqual(result.returncode, 0, result.stderr)
    self.assertEqual(
      result.stdout.split(), [str(jax.typeof(lax.create_token())).encode()] * 2
    )

  @parameterized.named_parameters(
    ("same", lambda t, u: (t, t)),
    ("swapped", lambda t, u: (u, t)),
    ("fresh", lambda t, u: (lax.create_token(), lax.create_token())),
    ("equal_joins", join_twice),
    ("trivial_join", lambda t, u: (lax.after_all(t), t)),
    ("nested_jit", lambda t, u: jax.jit(lambda t: (t, t))(t)),
    ("while", from_while),
    ("scan", from_scan),
  )
  def test_duplicates(self, f):
    tokens = (lax.create_token(),) * 2
    for _ in range(3):
      tokens = jax.jit(f)(*tokens)
      self.assertTokens(tokens, 2)

  def test_closed_over_token(self):
    token = lax.create_token()
    self.assertTokens(jax.jit(lambda: (token, token))(), 2)

  def test_duplicates_beside_an_ordered_effect(self):
    log = []

    @jax.jit
    def f(x, t):
      io_callback(lambda x: log.append(int(x)), None, x, ordered=True)
      return t, t

    for i in range(3):
      self.assertTokens(f(i, lax.create_token()), 2)
    jax.effects_barrier()
    self.assertEqual(log, [0, 1, 2])

  def test_duplicates_on_two_devices(self):
    sharding = NamedSharding(jtu.create_mesh((2,), ("i",)), P("i"))
    x = jax.device_put(jnp.zeros(2), sharding)
    y, *tokens = jax.jit(lambda x, t: (x + 1, t, t))(x, lax.create_token())
    self.assertArraysEqual(y, jnp.ones(2))
    self.assertTokens(tokens, 2)

  def test_single_token_result_is_not_joined(self):
    lowered = jax.jit(lambda t: t).lower(lax.create_token())
    self.assertNotIn("after_all", lowered.as_text())


class TokenArgumentTest(TokenTestCase):
  def test_compiled_function(self):
    x, token = jnp.float32(0), lax.create_token()
    f = jax.jit(lambda x, t: (x + 1, t)).lower(x, token).compile()
    for _ in range(3):
      x, token = f(x, token)
    self.assertEqual(x, 3)
    self.assertTokens([token], 1)

  def test_compiled_function_tells_tokens_from_arrays(self):
    x, token = jnp.float32(0), lax.create_token()
    f = jax.jit(lambda x, t: (x + 1, t)).lower(x, token).compile()
    with self.assertRaisesRegex(TypeError, "'t' compiled with Tok"):
      f(x, x)
    with self.assertRaisesRegex(TypeError, "'x' .* called with Tok"):
      f(token, token)

  def test_stages_describe_a_token_result(self):
    f = jax.jit(lambda t: t)
    token = jax.eval_shape(lax.create_token)
    self.assertIs(f.eval_shape(token), token)
    self.assertIs(f.lower(token).out_info, token)
    self.assertIs(f.lower(token).compile().out_info, token)

  def test_donation_passes_a_token_by(self):
    f = jax.jit(lambda x, t, u: (x + 1, u, t), donate_argnums=(0, 1, 2))
    x, token = jnp.zeros(2), lax.create_token()
    y, *tokens = f(x, token, token)
    self.assertTrue(x.is_deleted())
    self.assertArraysEqual(y, jnp.ones(2))
    self.assertTokens([token, *tokens], 3)

  def test_shardings_pass_a_token_by(self):
    s = NamedSharding(jtu.create_mesh((2,), ("i",)), P("i"))
    f = jax.jit(lambda x, t: (x + 1, t), in_shardings=s, out_shardings=s)
    for g in (f, jax.jit(f)):
      y, token = g(jnp.zeros(2), lax.create_token())
      self.assertEqual(y.sharding, s)
      self.assertTokens([token], 1)

  def test_token_beside_an_output_in_host_memory(self):
    f = jax.jit(lambda x, t: (jax.device_put(x, jax.memory.Space.Host), t))
    y, token = f(jnp.float32(2), lax.create_token())
    self.assertEqual(float(y), 2)
    self.assertTokens([token], 1)

  def test_device_put(self):
    token = jax.device_put(lax.create_token(), jax.devices()[-1])
    self.assertTokens([jax.jit(lax.after_all)(token)], 1)

  def test_export_refuses_tokens(self):
    with self.assertRaisesRegex(NotImplementedError, "export .* a token"):
      jax.export.export(jax.jit(lambda t: 1))(lax.create_token())
    exported = jax.export.export(jax.jit(lax.create_token))()
    with self.assertRaisesRegex(NotImplementedError, "export .* a token"):
      exported.call()


def square(x, token):
  return lax.optimization_barrier((x * x, token))


@jax.custom_vjp
def sine_that_saves_a_token(x):
  return jnp.sin(x)


sine_that_saves_a_token.defvjp(
  lambda x: (jnp.sin(x), (x, lax.create_token())),
  lambda res, ct: (ct * jnp.cos(lax.optimization_barrier(res)[0]),),
)


class ShardMapTest(TokenTestCase):
  def shard(self, f, specs=None, **options):
    mesh = jtu.create_mesh((2,), ("i",))
    specs = specs or P("i")
    return jax.shard_map(
      f, mesh=mesh, in_specs=specs, out_specs=specs, **options
    )

  def test_token_argument_and_result(self):
    f = jax.jit(self.shard(square, (P("i"), P())))
    y, token = f(jnp.arange(4.0), lax.create_token())
    self.assertEqual(y.tolist(), [0, 1, 4, 9])
    self.assertTokens([token], 1)

  def test_closed_over_token(self):
    f = jax.jit(lambda x, t: self.shard(lambda x: square(x, t)[0])(x))
    y = f(jnp.arange(4.0), lax.create_token())
    self.assertEqual(y.tolist(), [0, 1, 4, 9])

  @parameterized.product(
    check_vma=[True, False],
    wrap=[
      lambda f: f,
      jax.checkpoint,
      partial(
        jax.checkpoint, policy=jax.checkpoint_policies.everything_saveable
      ),
    ],
  )
  def test_token_residual(self, check_vma, wrap):
    f = wrap(self.shard(sine_that_saves_a_token, check_vma=check_vma))
    x = jnp.arange(4.0)
    self.assertAllClose(jax.jit(jax.grad(lambda x: f(x).sum()))(x), jnp.cos(x))

  def test_eager_token_is_refused(self):
    self.check_eager_token_is_refused(check_vma=True)

  def test_eager_token_is_refused_with_no_check_of_types(self):
    self.check_eager_token_is_refused(check_vma=False)

  def check_eager_token_is_refused(self, check_vma):
    x, token = jnp.arange(4.0), lax.create_token()
    shard = partial(self.shard, check_vma=check_vma)
    for call in (
      lambda: shard(square, (P("i"), P()))(x, token),
      lambda: shard(lambda x: square(x, token)[0])(x),
      lambda: shard(lambda x: square(x, lax.create_token())[0])(x),
    ):
      with self.assertRaisesRegex(NotImplementedError, "tokens.*jax.jit"):
        call()

  def test_eager_call_of_a_jit_with_an_inner_token(self):
    f = self.shard(jax.jit(lambda x: square(x, lax.create_token())[0]))
    self.assertEqual(f(jnp.arange(4.0)).tolist(), [0, 1, 4, 9])


if __name__ == "__main__":
  absltest.main(testLoader=jtu.JaxTestLoader())
