"""Calls of compiled programs that have effects."""

import contextlib
from concurrent import futures
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax
from jax._src import core, dispatch, effects
from jax._src import test_util as jtu
from jax._src.interpreters import mlir
from jax.experimental import io_callback
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

jax.config.parse_flags_with_absl()
jtu.request_cpu_devices(2)


class StepEffect(effects.Effect):
  """An ordered effect with no host callback, so its programs run async."""


effects.ordered_effects.add_type(StepEffect)
effects.shardable_ordered_effects.add_type(StepEffect)
effects.lowerable_effects.add_type(StepEffect)
STEP, OTHER_STEP = StepEffect(), StepEffect()


def step_lowering(ctx, x, *, effect):
  ctx.set_tokens_out(ctx.tokens_in)
  return [x]


step_p = core.Primitive("step")
step_p.def_effectful_abstract_eval(lambda x, effect: (x, {effect}))
mlir.register_lowering(step_p, step_lowering)


def step(x, effect=STEP):
  return step_p.bind(x, effect=effect) + 1


def bad_call(x):
  # The handler is there, but it expects other operands.
  return jax.ffi.ffi_call("lapack_sgetrf_ffi", jax.typeof(x))(x)


@jax.jit
def slowly(x):
  """Returns x, long after the call itself has returned."""
  square = lambda _, m: jnp.tanh(m @ m)
  return x + 0 * lax.fori_loop(0, 10, square, jnp.full((400, 400), x)).sum()


@jax.jit
def failing(x):
  """Returns an array whose computation fails after the call has returned."""
  return bad_call(slowly(x))


def step_that_fails_at_2(x):
  return step(lax.cond(x == 2, bad_call, lambda x: x, x))


class EffectTestCase(jtu.JaxTestCase):
  def setUp(self):
    super().setUp()
    self.log = []
    self.addCleanup(dispatch.runtime_tokens.clear)

  def record(self, x, ordered=True):
    io_callback(lambda x: self.log.append(x.item()), None, x, ordered=ordered)
    return x

  def assertLog(self, expected):
    jax.effects_barrier()
    self.assertEqual(self.log, list(expected))


class CompiledTest(EffectTestCase):
  def test_ordered_effect_runs_on_every_call(self):
    f = jax.jit(step).lower(0).compile()
    self.assertEqual([f(i) for i in range(3)], [1, 2, 3])


class HostMemoryTest(EffectTestCase):
  def test_output_in_host_memory(self):
    @jax.jit
    def f(x):
      return step(x), jax.device_put(self.record(x), jax.memory.Space.Host)

    for i in range(3):
      on_device, on_host = f(i)
      self.assertEqual((int(on_device), int(on_host)), (i + 1, i))
      self.assertEqual(on_device.sharding.memory_kind, "device")
      self.assertEqual(on_host.sharding.memory_kind, "pinned_host")
    self.assertLog(range(3))


def in_scan(f):
  return lambda x: lax.scan(lambda c, _: (f(c), None), x, length=1)[0]


class DebugNansTest(EffectTestCase):
  def test_effect_runs_once(self):
    f = jax.jit(lambda x: jnp.log(self.record(x)))
    with jax.debug_nans(True):
      with self.assertRaisesRegex(FloatingPointError, "encountered in log"):
        f(-1.0)
    self.assertLog([-1])

  def test_operation_in_an_inner_jit_is_named(self):
    inner = jax.jit(lambda x: jnp.log(self.record(x)))
    with jax.debug_nans(True):
      with self.assertRaisesRegex(FloatingPointError, "encountered in log"):
        jax.jit(lambda x: inner(x - 1) + 1)(0.0)
    self.assertLog([-1])

  def test_operation_that_needs_the_result_of_an_effect(self):
    def read():
      self.log.append("read")
      return np.float32(-1)

    f = jax.jit(lambda: jnp.log(io_callback(read, jnp.float32(0))))
    with jax.debug_nans(True):
      with self.assertRaisesRegex(FloatingPointError, "nan.*disable_jit"):
        f()
    self.assertLog(["read"])

  def test_ref_is_not_written_twice(self):
    @jax.jit
    def f(ref, x):
      self.log.append("traced")
      ref[...] += 1
      return jnp.log(x)

    with jax.debug_nans(True):
      with self.assertRaisesRegex(FloatingPointError, "encountered in log"):
        f(jax.new_ref(jnp.float32(0)), -1.0)
    self.assertLog(["traced"])

  @parameterized.parameters(
    lambda: jax.debug.callback(lambda: None),
    lambda: jax.debug.callback(lambda: None, ordered=True),
    lambda: lax.dce_sink(jnp.ones(2)),
  )
  def test_harmless_effect_lets_the_function_run_again(self, effect):
    @jax.jit
    def f(x):
      self.log.append("run")
      effect()
      return jnp.log(x)

    with jax.debug_nans(True):
      with self.assertRaisesRegex(FloatingPointError, "encountered in log"):
        f(-1.0)
    self.assertLog(["run"] * 2)

  def test_after_calls_on_the_fast_path(self):
    f = jax.jit(lambda x: jnp.log(step(x)))
    for _ in range(3):
      f(1.0)
    with jax.debug_nans(True):
      with self.assertRaisesRegex(FloatingPointError, "side effects"):
        f(-2.0)

  @parameterized.product(
    [
      dict(check=jax.debug_nans, bad=-1.0),
      dict(check=jax.debug_infs, bad=0.0),
    ],
    wrap=[jax.jit, in_scan, lambda f: jax.jit(jax.jit(f))],
    ordered=[True, False],
  )
  def test_later_call(self, check, bad, wrap, ordered):
    f = wrap(lambda x: jnp.log(self.record(x, ordered)))
    with check(True):
      f(1.0)
      f(2.0)
      with self.assertRaises(FloatingPointError):
        f(bad)
    self.assertLog([1, 2, bad])

  def test_donated_argument(self):
    f = jax.jit(lambda x: jnp.log(self.record(x)), donate_argnums=0)
    with jax.debug_infs(True):
      f(jnp.float32(1))
      with self.assertRaisesRegex(FloatingPointError, "inf"):
        f(jnp.float32(0))
    self.assertLog([1, 0])

  def test_backward_pass(self):
    @jax.custom_vjp
    def f(x):
      return x

    f.defvjp(lambda x: (x, None), lambda _, g: (jnp.log(-self.record(g)),))
    with jax.debug_nans(True), self.assertRaises(FloatingPointError):
      jax.grad(jax.jit(f))(2.0)
    self.assertLog([1])

  def test_under_vmap(self):
    f = jax.jit(lambda x: jnp.log(self.record(x, ordered=False)))
    with jax.debug_nans(True), self.assertRaises(FloatingPointError):
      jax.vmap(f)(jnp.array([-1.0]))
    self.assertLog([-1])

  def test_function_with_a_local_ref_names_the_operation(self):
    @jax.jit
    def f(x):
      ref = jax.new_ref(x)
      ref[...] -= 1
      return jnp.log(ref[...])

    with jax.debug_nans(True):
      with self.assertRaisesRegex(FloatingPointError, "encountered in log"):
        f(jnp.float32(0))

  def test_disable_jit_names_the_operation(self):
    f = jax.jit(lambda x: jnp.log(self.record(x)))
    with jax.debug_nans(True), jax.disable_jit():
      with self.assertRaisesRegex(FloatingPointError, "encountered in log"):
        f(jnp.float32(-1))
    self.assertLog([-1])


def warm(f, *args):
  """`jit(f)`, after the two calls that put it on the fast path."""
  f = jax.jit(lambda *args, f=f: f(*args))
  for _ in range(2):
    f(*args)
  return f


class FastPathTest(EffectTestCase):
  @contextlib.contextmanager
  def assertPythonCalls(self, expected):
    with jtu.count_pjit_cpp_cache_miss() as count:
      yield
    self.assertEqual(count(), expected)

  def test_takes_fast_path(self):
    f = warm(step, 0)
    with self.assertPythonCalls(0):
      self.assertEqual([int(f(i)) for i in range(3)], [1, 2, 3])

  def test_direct_effect_still_meets_debug_nans_in_python(self):
    from jax._src import ordered_dispatch

    direct = effects.EffectTypeSet()
    direct.add_type(StepEffect)
    with mock.patch.object(ordered_dispatch, "direct_effects", direct):
      f = warm(lambda x: step(jnp.log(x)), 1.0)
      with mock.patch.object(ordered_dispatch, "call") as around:
        self.assertEqual(f(1.0), 1)
      around.assert_not_called()
      with jax.debug_nans(True):
        f(1.0)
        with jtu.count_pjit_cpp_cache_miss() as count:
          self.assertEqual(f(1.0), 1)
      self.assertGreater(count(), 0)

  def test_compiled_function(self):
    f = jax.jit(step).lower(0).compile()
    with jtu.count_aot_jit_cpp_cache_miss() as count:
      self.assertEqual([int(f(i)) for i in range(3)], [1, 2, 3])
    self.assertEqual(count(), 1)

  def test_staged_call(self):
    jaxpr = jax.make_jaxpr(jax.jit(lambda x: step(x)))(0)
    with self.assertPythonCalls(1):
      ys = [core.eval_jaxpr(jaxpr, (), i)[0] for i in range(3)]
    self.assertEqual([int(y) for y in ys], [1, 2, 3])

  @parameterized.parameters(False, True)
  def test_callback_stays_on_python_path(self, ordered):
    f = jax.jit(lambda x: step(self.record(x, ordered)))
    with self.assertPythonCalls(4):
      for i in range(4):
        f(i)
    self.assertLog(range(4))

  def test_pure_signature_keeps_its_own_path(self):
    def f(x, ordered):
      return step(x) if ordered else lax.cond(x == 2, bad_call, lambda x: x, x)

    def error_class(f):
      f(0.0, False)
      with self.assertRaises(Exception) as caught:
        f(2.0, False).block_until_ready()
      return type(caught.exception)

    mixed = jax.jit(f, static_argnums=1)
    for _ in range(3):
      mixed(0.0, True)
    pure = jax.jit(lambda *args: f(*args), static_argnums=1)
    self.assertIs(error_class(mixed), error_class(pure))

  def test_under_transformations(self):
    f = warm(step, 0)
    self.assertEqual(jax.jit(lambda x: f(x) + f(0))(3), 5)
    self.assertEqual(jax.make_jaxpr(lambda: f(0))().effects, {STEP})

  def test_arguments_and_results(self):
    table = jnp.arange(100)

    def f(unused, x, key):
      return {"key": key, "none": None, "y": table[step(x)]}

    key = jax.random.key(0)
    f = warm(f, 0.5, 0, key)
    with self.assertPythonCalls(0):
      outs = [f(0.5, i, key) for i in range(3)]
    expected = [{"key": key, "none": None, "y": i + 1} for i in range(3)]
    self.assertEqual(outs, expected)

  def test_no_arguments_and_no_results(self):
    def f():
      step(0)

    f = warm(f)
    with self.assertPythonCalls(0):
      self.assertIsNone(f())

  def test_donation(self):
    f = jax.jit(step, donate_argnums=0)
    xs = [f(f(jnp.zeros(3)))]
    with self.assertPythonCalls(0):
      for _ in range(3):
        xs.append(f(xs[-1]))
    self.assertEqual([x.is_deleted() for x in xs], [True] * 3 + [False])
    self.assertArraysEqual(xs[-1], jnp.full(3, 5.0))

  def pending_step(self):
    """Starts STEP on the fast path, and returns its unfinished result."""
    x = jnp.float32(0)
    f = warm(step, slowly(x))
    with self.assertPythonCalls(0):
      return f(slowly(x))

  def test_barrier_waits(self):
    y = self.pending_step()
    jax.effects_barrier()
    self.assertTrue(y.is_ready())

  @parameterized.product(device=[0, 1], fast=[False, True])
  def test_next_call_waits(self, device, fast):
    x = jax.device_put(0.0, jax.devices()[device])
    g = warm(step, x) if fast else jax.jit(lambda x: step(x))
    y = self.pending_step()
    with self.assertPythonCalls(0 if fast else 1):
      g(x).block_until_ready()
    self.assertTrue(y.is_ready())

  def test_after_barrier(self):
    f = warm(step, 0)
    jax.effects_barrier()
    with self.assertPythonCalls(0):
      self.assertEqual(int(f(1)), 2)

  @parameterized.parameters(
    lambda f: jax.clear_caches(), lambda f: f.clear_cache()
  )
  def test_clearing_caches_traces_again(self, clear):
    scale = 1
    f = warm(lambda x: step(x) * scale, 0)
    scale = 2
    clear(f)
    self.assertEqual([int(f(0)) for _ in range(3)], [2] * 3)

  def test_two_effects_keep_their_own_tokens(self):
    both = warm(lambda x: step(step(x), OTHER_STEP), 0)
    one = warm(step, 0)
    tokens = dispatch.runtime_tokens.current_tokens
    with self.assertPythonCalls(0):
      before = dict(tokens)
      both(0)
      after = dict(tokens)
      one(0)
    self.assertIsNot(after[OTHER_STEP], before[OTHER_STEP])
    self.assertIs(tokens[OTHER_STEP], after[OTHER_STEP])
    self.assertIsNot(tokens[STEP], after[STEP])

  def test_devices_take_turns(self):
    devices = jax.devices()[:2]
    both = NamedSharding(jtu.create_mesh((2,), ("i",)), P())
    places = [both, both, *devices, *devices] * 2
    xs = [jax.device_put(np.int32(i), d) for i, d in enumerate(places)]
    f = warm(step, 0)
    with self.assertPythonCalls(3):
      ys = [f(x) for x in xs]
    self.assertEqual([y.devices() for y in ys], [x.devices() for x in xs])
    self.assertEqual([int(y) for y in ys], list(range(1, len(xs) + 1)))

  def test_thread_has_its_own_token(self):
    f = warm(step, 0)
    ours = dispatch.runtime_tokens.current_tokens[STEP]

    def run():
      f(0)
      return dispatch.runtime_tokens.current_tokens[STEP]

    with self.assertPythonCalls(0), futures.ThreadPoolExecutor(1) as pool:
      self.assertIsNot(pool.submit(run).result(), ours)
    self.assertIs(dispatch.runtime_tokens.current_tokens[STEP], ours)


class FailureTest(EffectTestCase):
  """A failure is the same on the fast path as on the Python path."""

  def assertFailsAt2(self, f):
    for i in range(4):
      f(float(i % 2))
    with self.assertRaises(jax.errors.JaxRuntimeError):
      jax.block_until_ready(f(2.0))
    # If the call ran asynchronously, its token has failed too.
    with contextlib.suppress(jax.errors.JaxRuntimeError):
      jax.effects_barrier()
    self.assertEqual(jax.tree.leaves(f(3.0)), [4])
    jax.effects_barrier()

  def test_callback(self):
    def check(x):
      if int(x) == 2:
        raise KeyError("refused")

    f = jax.jit(lambda x: io_callback(check, None, x, ordered=True) or x + 1)
    with self.assertLogs(level="ERROR"):
      self.assertFailsAt2(f)

  @jtu.run_on_devices("cpu")
  def test_foreign_call(self):
    self.assertFailsAt2(jax.jit(step_that_fails_at_2))

  @jtu.run_on_devices("cpu")
  def test_foreign_call_in_a_staged_call(self):
    jaxpr = jax.make_jaxpr(jax.jit(step_that_fails_at_2))(0.0)
    self.assertFailsAt2(lambda x: core.eval_jaxpr(jaxpr, (), x))

  @jtu.run_on_devices("cpu")
  def test_foreign_call_in_a_compiled_function(self):
    self.assertFailsAt2(jax.jit(step_that_fails_at_2).lower(0.0).compile())

  def test_buffer_donated_twice(self):
    f = jax.jit(lambda x, y: (step(x), y + 1), donate_argnums=(0, 1))
    for _ in range(3):
      x, _ = f(jnp.zeros(2), jnp.zeros(2))
    with self.assertRaises(jax.errors.JaxRuntimeError):
      f(x, x)

  def test_error_while_tracing_keeps_its_class(self):
    def f(x):
      if x.ndim:
        raise ValueError("INTERNAL: only scalars")
      return step(x)

    with self.assertRaisesRegex(ValueError, "only scalars"):
      warm(f, 0)(np.zeros(2))

  @parameterized.parameters(False, True)
  @jtu.run_on_devices("cpu")
  def test_next_call_raises_a_late_failure_once(self, fast):
    x = jnp.float32(0)
    f = warm(step, x) if fast else jax.jit(lambda x: step(x))
    f(failing(x))
    with self.assertRaises(jax.errors.JaxRuntimeError):
      f(x)
    self.assertEqual(f(x), 1)
    jax.effects_barrier()

  @jtu.run_on_devices("cpu")
  def test_failure_stays_in_its_thread(self):
    x = jnp.float32(0)
    f = warm(step, x)
    f(failing(x))
    with futures.ThreadPoolExecutor(1) as pool:
      self.assertEqual(pool.submit(f, x).result(), 1)
    with self.assertRaises(jax.errors.JaxRuntimeError):
      jax.effects_barrier()


class ThreadTokensTest(absltest.TestCase):
  def test_call_of_a_thread_that_has_ended(self):
    from jax._src import thread_tokens

    slow = lambda x: lax.fori_loop(0, 100, lambda _, x: jnp.tanh(x @ x), x)
    f = jax.jit(lambda x: step(slow(x), OTHER_STEP))
    with futures.ThreadPoolExecutor() as pool:
      y = pool.submit(f, jnp.ones((500, 500))).result()
    jax.block_until_ready(thread_tokens.pending_on_any_thread(OTHER_STEP))
    self.assertTrue(y.is_ready())
    self.assertEmpty(thread_tokens.pending_on_any_thread(OTHER_STEP))


if __name__ == "__main__":
  absltest.main(testLoader=jtu.JaxTestLoader())
