"""Tests that need two hosts. `make test-hosts` runs them."""

import os

import launcher
from absl.testing import absltest

LINK = os.environ.get("JAXMPI_TEST_LINK")


@absltest.skipUnless(LINK, "It needs two hosts.")
class HostsTest(absltest.TestCase):
  def test_ranks_are_on_different_hosts(self):
    job = launcher.run(2, "-P", "-m", "jaxmpi")
    self.assertIn("2, on 2 hosts", job.stdout)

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
