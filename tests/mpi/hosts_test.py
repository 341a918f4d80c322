"""Tests that need two hosts. `make test-hosts` runs them."""

import os

import launcher
from absl.testing import absltest, parameterized

LINK = os.environ.get("JAXMPI_TEST_LINK")


@absltest.skipUnless(LINK, "It needs two hosts.")
class HostsTest(parameterized.TestCase):
  def test_ranks_are_on_different_hosts(self):
    job = launcher.run(2, "-P", "-m", "jaxmpi")
    self.assertIn("2, on 2 hosts", job.stdout)

  @parameterized.product(
    receive=[
      "jaxmpi.recv(x)",
      "jaxmpi.sendrecv(x, x, MPI.ANY_SOURCE, MPI.PROC_NULL)",
      "jaxmpi.wait(jaxmpi.irecv(x))",
    ]
  )
  def test_wildcard_takes_a_message_that_came_first(self, receive):
    job = launcher.run_impatient(
      2,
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
    self.assertEqual(job.returncode, 0, job.stderr)

  def test_wildcard_requests_keep_their_order_and_lose_nothing(self):
    job = launcher.run_impatient(
      2,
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
    self.assertEqual(job.returncode, 0, job.stderr)

  @parameterized.parameters("pass", "comm.Free()")
  def test_wildcard_request_takes_a_message_during_another_call(self, then):
    job = launcher.run_impatient(
      2,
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
    self.assertEqual(job.returncode, 0, job.stderr)

  def test_rank_behind_a_cut_link_is_named(self):
    job = launcher.run_impatient(
      2,
      f"""
      import subprocess
      ctypes.c_double.in_dll(native, "jaxmpi_notice_seconds").value = 1
      grid = jaxmpi.Grid((8,))
      step = lambda: grid.pad(jnp.ones(4)).block_until_ready()
      link = lambda to: subprocess.run(["ip", "link", "set", "{LINK}", to])
      step()
      world.Barrier()
      if rank == 0:
        link("down")
        threading.Timer(2.5, link, ["up"]).start()
      else:
        time.sleep(0.5)
      step()
      """,
    )
    self.assertRegex(job.stderr, r"Grid.pad on rank 0: goes on .* for peer 1")
    self.assertEqual(job.returncode, 0, job.stderr)


if __name__ == "__main__":
  absltest.main()
