"""Calls of compiled programs that have effects."""

import contextlib
import threading
from concurrent import futures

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
STEP = StepEffect()


def step_lowering(ctx, x):
  ctx.set_tokens_out(ctx.tokens_in)
  return [x]


step_p = core.Primitive("step")
step_p.def_effectful_abstract_eval(lambda x: (x, {STEP}))
mlir.register_lowering(step_p, step_lowering)


def step(x):
  return step_p.bind(x) + 1


@jax.jit
def slowly(x):
  """Returns x, long after the call itself has returned."""
  square = lambda _, m: jnp.tanh(m @ m)
  return x + 0 * lax.fori_loop(0, 10, square, jnp.full((400, 400), x)).sum()


@jax.jit
def failing(x):
  """Returns an array whose computation fails after the call has returned."""
  # The handler is there, but it expects other operands.
  return jax.ffi.ffi_call("lapack_sgetrf_ffi", jax.typeof(x))(slowly(x))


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


def compiled(f):
  return jax.jit(f).lower(1.0).compile()


def in_scan(f):
  return lambda x: lax.scan(lambda c, _: (f(c), None), x, length=1)[0]


class DebugNansTest(EffectTestCase):
  def test_effect_runs_once(self):
    f = jax.jit(lambda x: jnp.log(self.record(x)))
    with jax.debug_nans(True):
      with self.assertRaisesRegex(FloatingPointError, "nan.*disable_jit"):
        f(-1.0)
    self.assertLog([-1])

  @parameterized.product(
    [
      dict(check=jax.debug_nans, bad=-1.0),
      dict(check=jax.debug_infs, bad=0.0),
    ],
    wrap=[jax.jit, compiled, in_scan, lambda f: jax.jit(jax.jit(f))],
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
    with jax.debug_nans(True):
      f(jnp.float32(1))
      with self.assertRaisesRegex(FloatingPointError, "side effects"):
        f(jnp.float32(-1))
    self.assertLog([1, -1])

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

  def test_function_of_a_token(self):
    @jax.jit
    def f(x, token):
      self.log.append("traced")
      return jnp.log(x), token

    with jax.debug_nans(True), self.assertRaises(FloatingPointError):
      f(-1.0, lax.create_token())
    self.assertLog(["traced"])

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


class FastPathTest(EffectTestCase):
  @contextlib.contextmanager
  def assertPythonCalls(self, expected):
    with jtu.count_pjit_cpp_cache_miss() as count:
      yield
    self.assertEqual(count(), expected)

  def test_takes_fast_path(self):
    f = jax.jit(self.record)
    with self.assertPythonCalls(1):
      self.assertEqual([int(f(i)) for i in range(5)], list(range(5)))
    self.assertLog(range(5))

  def test_compiled_function(self):
    f = jax.jit(step).lower(0).compile()
    with jtu.count_aot_jit_cpp_cache_miss() as count:
      self.assertEqual([int(f(i)) for i in range(3)], [1, 2, 3])
    self.assertEqual(count(), 1)

  def test_unordered_effect_stays_on_python_path(self):
    f = jax.jit(lambda x: step(self.record(x, ordered=False)))
    with self.assertPythonCalls(3):
      for i in range(3):
        f(i)
    self.assertLog(range(3))

  def test_arguments_and_results(self):
    table = jnp.arange(100)

    @jax.jit
    def f(unused, x, key):
      return {"key": key, "none": None, "y": table[self.record(x)]}

    key = jax.random.key(0)
    with self.assertPythonCalls(1):
      outs = [f(0.5, i, key) for i in range(3)]
    expected = [{"key": key, "none": None, "y": i} for i in range(3)]
    self.assertEqual(outs, expected)

  def test_no_arguments_and_no_results(self):
    note = lambda: self.log.append(0)
    f = jax.jit(lambda: io_callback(note, None, ordered=True))
    with self.assertPythonCalls(1):
      self.assertEqual([f(), f(), f()], [None] * 3)
    self.assertLog([0] * 3)

  def test_donation(self):
    f = jax.jit(step, donate_argnums=0)
    xs = [f(jnp.zeros(3))]
    with self.assertPythonCalls(0):
      for _ in range(3):
        xs.append(f(xs[-1]))
    self.assertEqual([x.is_deleted() for x in xs], [True] * 3 + [False])
    self.assertArraysEqual(xs[-1], jnp.full(3, 4.0))

  def pending_step(self):
    """Starts STEP on the fast path, and returns its unfinished result."""
    f = jax.jit(step)
    x = jnp.float32(0)
    f(slowly(x))
    with self.assertPythonCalls(0):
      return f(slowly(x))

  def test_barrier_waits(self):
    y = self.pending_step()
    jax.effects_barrier()
    self.assertTrue(y.is_ready())

  @parameterized.product(device=[0, 1], warm=[False, True])
  def test_next_call_waits(self, device, warm):
    g = jax.jit(lambda x: step(x))
    x = jax.device_put(0.0, jax.devices()[device])
    if warm:
      g(x)
    y = self.pending_step()
    with self.assertPythonCalls(0 if warm else 1):
      g(x).block_until_ready()
    self.assertTrue(y.is_ready())

  def test_mixed_with_python_path(self):
    fast = jax.jit(self.record)
    slow = jax.jit(lambda x, token: (self.record(x), token))
    token = lax.create_token()
    with self.assertPythonCalls(1 + 4):
      for i in range(0, 12, 3):
        fast(i)
        fast(i + 1)
        slow(i + 2, token)
    self.assertLog(range(12))

  def test_after_barrier(self):
    f = jax.jit(self.record)
    with self.assertPythonCalls(1):
      for i in range(3):
        f(i)
        self.assertLog(range(i + 1))

  def test_after_clear_caches(self):
    f = jax.jit(self.record)
    with self.assertPythonCalls(2):
      for i in range(6):
        if i == 3:
          jax.clear_caches()
        f(i)
    self.assertLog(range(6))

  def test_two_effects_keep_their_own_tokens(self):
    both, one = jax.jit(lambda x: step(self.record(x))), jax.jit(self.record)
    tokens = dispatch.runtime_tokens.current_tokens
    with self.assertPythonCalls(2):
      for i in range(0, 6, 2):
        before = tokens.get(STEP)
        self.assertEqual(int(both(i)), i + 1)
        after = tokens[STEP]
        one(i + 1)
        self.assertIsNot(after, before)
        self.assertIs(tokens[STEP], after)
    self.assertLog(range(6))

  def test_devices_take_turns(self):
    devices = jax.devices()[:2]
    both = NamedSharding(jtu.create_mesh((2,), ("i",)), P())
    places = [both, both, *devices, *devices] * 2
    xs = [jax.device_put(np.int32(i), d) for i, d in enumerate(places)]
    f = jax.jit(self.record)
    with self.assertPythonCalls(3):
      ys = [f(x) for x in xs]
    self.assertEqual([y.devices() for y in ys], [x.devices() for x in xs])
    self.assertLog(range(len(xs)))

  def test_two_threads_keep_their_own_order(self):
    f = jax.jit(self.record)
    f(0)
    self.assertLog([0])
    in_step = threading.Barrier(2, timeout=60)

    def run(values):
      for value in values:
        in_step.wait()
        f(value)
      self.assertLen(dispatch.runtime_tokens.current_tokens, 1)
      jax.effects_barrier()

    up, down = list(range(1, 50)), list(range(-1, -50, -1))
    with self.assertPythonCalls(0), futures.ThreadPoolExecutor(2) as pool:
      list(pool.map(run, [up, down]))
    self.assertEmpty(dispatch.runtime_tokens.current_tokens)
    self.assertEqual([x for x in self.log if x > 0], up)
    self.assertEqual([x for x in self.log if x < 0], down)

  def test_after_an_exception_in_a_callback(self):
    def check(x):
      if int(x) == 2:
        raise KeyError("refused")
      self.log.append(int(x))

    f = jax.jit(lambda x: io_callback(check, None, x, ordered=True))
    with self.assertPythonCalls(1):
      f(0)
      f(1)
      with self.assertLogs(level="ERROR"):
        with self.assertRaisesRegex(Exception, "refused"):
          f(2)
          jax.effects_barrier()
      f(3)
    self.assertLog([0, 1, 3])

  @parameterized.parameters(False, True)
  @jtu.run_on_devices("cpu")
  def test_next_call_raises_a_late_failure_once(self, warm):
    f, x = jax.jit(lambda x: step(x)), jnp.float32(0)
    if warm:
      f(x)
    f(failing(x))
    with self.assertRaises(jax.errors.JaxRuntimeError):
      f(x)
    self.assertEqual(f(x), 1)
    jax.effects_barrier()

  @jtu.run_on_devices("cpu")
  def test_failure_stays_in_its_thread(self):
    f, x = jax.jit(step), jnp.float32(0)
    f(x)
    f(failing(x))
    with futures.ThreadPoolExecutor(1) as pool:
      self.assertEqual(pool.submit(f, x).result(), 1)
    with self.assertRaises(jax.errors.JaxRuntimeError):
      jax.effects_barrier()


if __name__ == "__main__":
  absltest.main(testLoader=jtu.JaxTestLoader())
