"""Callbacks and FFI calls under differentiation, checkpoint and shard_map."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import P, lax
from jax._src import test_util as jtu
from jax.experimental import io_callback
from numpy.testing import assert_allclose

jtu.request_cpu_devices(2)

SCALAR = jax.ShapeDtypeStruct((), jnp.float32)
ROW = jax.ShapeDtypeStruct((1,), jnp.float32)


def sharded(f, in_specs, out_specs):
  mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("d",))
  return jax.jit(
    jax.shard_map(f, mesh=mesh, in_specs=in_specs, out_specs=out_specs)
  )


class ShardMapTest(absltest.TestCase):
  def test_gradient_of_a_shared_weight(self):
    for callback in (jax.pure_callback, io_callback):

      def loss(w, x, callback=callback):
        return lax.psum((w * callback(lambda v: 2 * v, ROW, x)).sum(), "d")

      f = sharded(loss, (P(), P("d")), P())
      assert_allclose(jax.value_and_grad(f)(1.0, jnp.array([1.0, 2.0])), [6, 6])

  def test_result_of_ffi_call_varies_with_its_operands(self):
    def f(w, x):
      call = jax.ffi.ffi_call("never_run", ROW)
      self.assertEqual(jax.typeof(call(x)).mat.varying, {"d"})
      self.assertEmpty(jax.typeof(call(w)).mat.varying)
      return x

    sharded(f, (P(), P("d")), P("d")).trace(1.0, jnp.ones(2))

  def test_ordered_print(self):
    log = []

    def f(x):
      for k in (0, 10):
        jax.debug.callback(lambda v: log.append(int(v[0])), x + k, ordered=True)
      return x

    sharded(f, P("d"), P("d"))(jnp.array([1, 2]))
    jax.effects_barrier()
    self.assertEqual(sorted(log, key=lambda v: v % 10), [1, 11, 2, 12])


class CallbackTest(parameterized.TestCase):
  def test_io_under_checkpoint_runs_once(self):
    for ordered in (False, True):
      readings = [5.0, 2.0]

      @jax.checkpoint
      def f(x, ordered=ordered, readings=readings):
        read = lambda: np.float32(readings.pop())
        return (x * io_callback(read, SCALAR, ordered=ordered)) ** 2

      assert_allclose(jax.grad(f)(1.0), 8)
      jax.effects_barrier()
      self.assertEqual(readings, [5.0])

  def test_no_float_result(self):
    log = []

    def f(x):
      io_callback(lambda v: log.append(float(v)), None, x, ordered=True)
      whole = jax.ShapeDtypeStruct((), jnp.int32)
      return x * x * jax.pure_callback(np.int32, whole, x)

    assert_allclose(jax.grad(jax.grad(jax.checkpoint(f)))(3.5), 6)
    jax.effects_barrier()
    self.assertEqual(log, [3.5])

  def test_float_result_still_raises(self):
    with self.assertRaisesRegex(ValueError, "do not support JVP"):
      jax.grad(lambda x: jax.pure_callback(np.sin, SCALAR, x))(1.0)


if __name__ == "__main__":
  absltest.main()
