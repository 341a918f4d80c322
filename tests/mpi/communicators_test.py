"""Communicators other than the default, and the reuse of compiled calls."""

import collections.abc
import concurrent.futures
import functools

import jax
import jax.numpy as jnp
import launcher
import numpy as np
from absl.testing import absltest
from harness import MPI, RankTest, jaxmpi, random, rank, ring, size


class CommunicatorsTest(RankTest):
  ranks = 3

  def made(self, comm):
    self.addCleanup(comm.Free)
    return comm

  def test_cartesian_as_a_static_argument(self):
    cart = self.made(MPI.COMM_WORLD.Create_cart([size], periods=[False]))

    @functools.partial(jax.jit, static_argnames=("comm", "op"))
    def f(x, comm, op):
      y = jaxmpi.sendrecv(x * x, x, *comm.Shift(0, 1), comm=comm)
      return y * jaxmpi.allreduce(x, op, comm=comm)

    twin = lambda xs: jnp.concatenate([xs[:1], xs[:-1] ** 2]) * xs.sum(0)
    self.assertMatchesTwin(lambda x: f(x, cart, MPI.SUM), twin, random(size, 3))

  def test_equal_objects_hash_alike_and_share_a_trace(self):
    cart = self.made(MPI.COMM_WORLD.Create_cart([size]))
    for a, b in [
      (cart, MPI.Cartcomm(cart)),
      (cart, MPI.Intracomm(cart)),
      (MPI.COMM_WORLD, MPI.Comm.fromhandle(MPI.COMM_WORLD.handle)),
      (MPI.COMM_NULL, MPI.Intracomm()),
      (MPI.SUM, MPI.Op(MPI.SUM)),
    ]:
      self.assertEqual({a: "found"}.get(b), "found")
      self.assertIsInstance(a, collections.abc.Hashable)
    traces = []

    @functools.partial(jax.jit, static_argnums=0)
    def f(comm):
      traces.append(comm)
      return jaxmpi.allreduce(1, comm=comm)

    self.assertEqual([f(cart), f(MPI.Cartcomm(cart))], [size, size])
    self.assertLen(traces, 1)

  def test_static_communicator_with_the_handle_of_a_freed_one(self):
    f = jax.jit(lambda comm: comm.size, static_argnums=0)
    g = jax.jit(lambda comm: jaxmpi.allreduce(1, comm=comm), static_argnums=0)
    for color, want in [(0, size), (rank, 1), (0, size)]:
      comm = MPI.COMM_WORLD.Split(color)
      # JAX's cache keeps this object, and `Free` leaves the handle in it.
      got = f(MPI.Intracomm(comm)), g(MPI.Intracomm(comm))
      comm.Free()
      self.assertEqual(got, (want, want))

  def test_freed_static_communicator_raises(self):
    f = jax.jit(lambda comm: jaxmpi.allreduce(1, comm=comm), static_argnums=0)
    comm = MPI.COMM_WORLD.Dup()
    f(comm)
    comm.Free()
    with self.assertRaisesRegex(ValueError, "one that was freed"):
      f(comm)

  def test_classes_of_mpi4py_stay_immutable(self):
    with self.assertRaisesRegex(TypeError, "immutable"):
      MPI.Comm.__hash__ = None

  def test_split_with_its_ranks_reversed(self):
    comm = self.made(MPI.COMM_WORLD.Split(rank % 2, -rank))

    def f(x):
      peer = comm.size - 1 - comm.rank
      y = jaxmpi.sendrecv(x * x, x, peer, peer, comm=comm)
      return y * jaxmpi.scan(x, comm=comm)

    def twin(xs):
      return [xs[2] ** 2 * (xs[2] + xs[0]), xs[1] ** 3, xs[0] ** 2 * xs[2]]

    self.assertMatchesTwin(f, twin, random(size, 3))

  def test_one_rank_alone(self):
    def f(x):
      for op in (MPI.SUM, MPI.PROD, MPI.MAX):
        x = jaxmpi.allreduce(jnp.sin(x), op, comm=MPI.COMM_SELF)
        x = jaxmpi.scan(x, op, comm=MPI.COMM_SELF)
      return x

    twin = lambda xs: jnp.sin(jnp.sin(jnp.sin(xs)))
    self.assertMatchesTwin(f, twin, random(size, 3))

  def test_new_communicator_is_not_taken_for_a_freed_one(self):
    for color, want in [(0, size), (rank, 1), (0, size)]:
      comm = MPI.COMM_WORLD.Split(color)
      got = jaxmpi.allreduce(1, comm=comm)
      comm.Free()
      self.assertEqual(got, want)

  def test_new_communicator_reuses_the_eager_calls_of_a_freed_one(self):
    launcher.skip_on_gpu()

    def use(key):
      comm = MPI.COMM_WORLD.Split(0, key)
      got = jaxmpi.allgather(rank, comm=comm)
      comm.Free()
      return got.tolist()

    self.assertEqual(use(rank), [0, 1, 2])
    use([0, 2, 1][rank])
    with jax.no_tracing():
      self.assertEqual(use([0, 2, 1][rank]), [0, 2, 1])
      self.assertEqual(use(rank), [0, 1, 2])

  def test_eager_message_after_all_arrays_were_deleted(self):
    jaxmpi.sendrecv(rank, 0, *ring())
    for array in jax.live_arrays():
      if (
        array.shape == jaxmpi._ops.envelopes.AVAL.shape
        and array.dtype == np.int32
      ):
        array.delete()
    self.assertEqual(jaxmpi.sendrecv(rank, 0, *ring()), ring()[0])

  def test_loop_in_place_copies_nothing(self):
    launcher.skip_on_gpu()
    for step in jaxmpi.allreduce, functools.partial(jaxmpi.bcast, root=0):
      loop = lambda x: jax.lax.fori_loop(0, 5, lambda _, x: step(x), x)
      x = jnp.ones((2, 4096))
      compiled = jax.jit(loop, donate_argnums=0).lower(x).compile()
      self.assertLess(compiled.memory_analysis().temp_size_in_bytes, x.nbytes)

  def test_default_is_private(self):
    lurker = MPI.COMM_WORLD.Irecv(np.zeros(1))
    self.assertEqual(jaxmpi.sendrecv(rank, 0, *ring()), ring()[0])
    self.assertFalse(lurker.Test())
    lurker.Cancel()
    lurker.Wait()

  def test_threads_with_a_communicator_each(self):
    def work(scale, comm):
      # Equal messages, so that only the communicator tells them apart.
      f = lambda x: scale * jaxmpi.sendrecv(x, x, *ring(), comm=comm)
      return [float(jax.grad(f)(0.0)) for _ in range(10)]

    comms = [self.made(MPI.COMM_WORLD.Dup()) for _ in range(2)]
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
      got = list(pool.map(work, [1.0, 2.0], comms))
    self.assertEqual(got, [[1.0] * 10, [2.0] * 10])

  def test_eager_calls_share_one_trace(self):
    launcher.skip_on_gpu()
    x = jnp.ones(3)

    def step(i):
      peers = (rank - i) % size, (rank + i) % size
      y = jaxmpi.sendrecv(x, x, *peers, sendtag=i, status=MPI.Status())
      return jaxmpi.allreduce(y, MPI.MAX)

    step(0)
    with jax.no_tracing():
      results = [step(i) for i in range(1, 4)]
    self.assertClose(results, [x] * 3)


if __name__ == "__main__":
  absltest.main()
