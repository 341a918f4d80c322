"""Receives from ANY_SOURCE between hosts, where MPICH can lose a message."""

import launcher
from absl.testing import absltest, parameterized

# MPICH then takes each rank for a host, and sends all through its network code.
APART = {"MPIR_CVAR_NOLOCAL": "1"}


class WildcardsTest(parameterized.TestCase):
  def check(self, source, env=None):
    job = launcher.run_impatient(2, source, APART | (env or {}))
    self.assertEqual(job.returncode, 0, job.stderr)

  @parameterized.product(
    receive=[
      "jaxmpi.recv(x)",
      "jaxmpi.sendrecv(x, x, MPI.ANY_SOURCE, MPI.PROC_NULL)",
      "jaxmpi.wait(jaxmpi.irecv(x))",
    ]
  )
  def test_takes_a_message_that_came_first(self, receive):
    self.check(
      f"""
      def echo(x):
        sent = jaxmpi.isend(x, 1 - rank)
        jaxmpi.barrier()
        jaxmpi.barrier()
        y = {receive}
        jaxmpi.wait(sent)
        return y

      for size in 1, 100_000:
        x = jnp.full(size, 1.0 + rank)
        assert (echo(x) == 2 - rank).all()
        slope = jax.jit(jax.grad(lambda x: (x * echo(x)).sum()))(x)
        assert (slope == 2 * (2 - rank)).all(), slope
      """,
    )

  def test_requests_keep_their_order_and_lose_nothing(self):
    self.check(
      """
      def step(i, wrong):
        values = [3.0 * i + k for k in range(3)]
        sends = [jaxmpi.isend(value, 1 - rank) for value in values]
        first, second = jaxmpi.irecv(0.0), jaxmpi.irecv(0.0, 1 - rank)
        third = jaxmpi.recv(0.0, 1 - rank)
        second, first, _ = jaxmpi.wait((second, first, sends))
        got = jnp.stack([first, second, third])
        return wrong + (got != jnp.stack(values)).sum()

      assert jax.lax.fori_loop(0, 3000, step, 0) == 0
      """,
    )

  @parameterized.parameters("pass", "comm.Free()")
  def test_request_takes_a_message_during_another_call(self, then):
    self.check(
      f"""
      comm, x = world.Dup(), jnp.full(1 << 20, 1.0 + rank)
      if rank == 0:
        request = jaxmpi.irecv(x, comm=comm)
        {then}
      jaxmpi.barrier()
      if rank == 1:
        jaxmpi.send(x, 0, comm=comm)
        {then}
      jaxmpi.barrier()
      assert rank == 1 or (jaxmpi.wait(request) == 2).all()
      """,
    )

  def test_free_is_put_off_until_a_request_has_its_message(self):
    self.check(
      """
      unfreed = jaxmpi._runtime.mpi4py_calls._unfreed
      holds = jaxmpi._runtime.library.loses_wildcards
      for i in range(3):
        comm = world.Dup()
        if rank == 0:
          request = jaxmpi.irecv(0.0, comm=comm)
          comm.Free()
          assert not comm and len(unfreed) == holds
        world.Barrier()
        if rank == 0:
          assert jaxmpi.wait(request) == i
          world.Dup().Free()
          assert not unfreed
        else:
          jaxmpi.send(1.0 * i, 0, comm=comm)
          world.Dup().Free()
          comm.Free()
      """,
    )

  def test_later_receive_of_mpi4py_takes_the_later_message(self):
    self.check(
      """
      import numpy as np
      got = np.zeros((), np.float32)

      def polled(probe):
        while not (found := probe()):
          pass
        return found

      def after_probe(probe):
        status = MPI.Status()
        polled(lambda: probe(status=status))
        assert status.tag == tag, status.tag
        world.Recv(got, 1, status.tag)

      receives = (
        lambda: world.Recv(got),
        lambda: world.Recv(buf=got, tag=tag, source=1),
        lambda: after_probe(world.Probe),
        lambda: after_probe(world.Iprobe),
        lambda: world.Mprobe(1).Recv(got),
        lambda: polled(world.Improbe).Recv(got),
        lambda: MPI.Message.Probe(world).Recv(got),
        lambda: polled(lambda: MPI.Message.Iprobe(comm=world)).Recv(got),
      )
      for tag in 5, 6:
        for receive in receives:
          if rank == 0:
            request = jaxmpi.irecv(0.0, tag=5, comm=world)
          world.Barrier()
          if rank == 0:
            receive()
            assert (jaxmpi.wait(request), got) == (1, 2), got
          else:
            time.sleep(0.02)
            world.Send(np.float32([1]), 0, 5)
            world.Send(np.float32([2]), 0, tag)
      """,
    )

  def test_receive_of_mpi4py_takes_a_message_that_came_first(self):
    self.check(
      """
      import numpy as np, pytest
      got, status = np.zeros(1), MPI.Status()
      if rank == 0:
        world.Probe(1)
        with pytest.raises(TypeError):
          world.Recv("no buffer")
        with pytest.raises(TypeError):
          world.Recv()
        world.Recv(got, status=status)
        assert (got, status.source, status.tag) == (3, 1, 4), got
        for tag, room in (5, None), (6, bytearray(99)):
          world.Probe(1)
          assert world.recv(room, status=status) == str(tag)
          assert (status.source, status.tag) == (1, tag)
      else:
        world.Send(got + 3, 0, 4)
        world.send("5", 0, 5)
        world.send("6", 0, 6)
      """,
    )

  def test_receive_of_mpi4py_does_not_wait_for_ours(self):
    self.check(
      """
      if rank == 0:
        request = jaxmpi.irecv(0.0, tag=5, comm=world)
        jax.effects_barrier()
        assert world.recv(source=1) == "any tag"
        assert world.irecv(source=1, tag=7).wait() == "its own tag"
        assert world.irecv(source=MPI.PROC_NULL).wait() is None
      else:
        world.send("any tag", 0, 6)
        world.send("its own tag", 0, 7)
      world.Barrier()
      if rank == 0:
        assert jaxmpi.wait(request) == 1
      else:
        jaxmpi.send(1.0, 0, tag=5, comm=world)
      """,
    )

  @parameterized.parameters("", "ofi")
  def test_request_of_mpi4py_keeps_its_place_or_raises(self, network):
    self.check(
      f"""
      import numpy as np, pytest
      got = np.zeros((), np.float32)
      request = jaxmpi.irecv(0.0, comm=world)
      jax.effects_barrier()
      with pytest.raises(MPI.Exception):
        world.Recv(got, source=7)
      if jaxmpi._runtime.library.loses_wildcards and "{network}" != "ofi":
        with pytest.raises(RuntimeError, match="Irecv .* earlier jaxmpi.irecv"):
          world.Irecv(got, peer)
        with pytest.raises(RuntimeError, match="different tags"):
          world.sendrecv(None, peer, source=peer)
        finish = lambda: world.Recv(got, peer)
      else:
        finish = world.Irecv(got, peer).Wait
      world.Barrier()
      world.Send(np.float32([1]), peer)
      world.Send(np.float32([2]), peer)
      finish()
      assert (jaxmpi.wait(request), got) == (1, 2), got
      """,
      {"MPIR_CVAR_CH4_NETMOD": network},
    )


if __name__ == "__main__":
  absltest.main()
