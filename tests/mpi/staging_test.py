"""The operations again, on the path that a GPU's arrays take.

The diagnostics are on too, to show that they find no fault in a right program.
"""

from unittest import mock

import collectives_test
import jax
import launcher
import messages_test
import nonblocking_test
import uneven_test
from absl.testing import absltest
from harness import RankTest, jaxmpi
from jax.interpreters import mlir


class SwitchTest(RankTest):
  env = launcher.STAGED

  def test_lowers_to_a_host_callback(self):
    text = jax.jit(jaxmpi.allreduce).lower(1.0).as_text()
    self.assertIn(f"python_{jax.default_backend()}_callback", text)
    self.assertNotIn("jaxmpi_Allreduce", text)


class GpuLoweringTest(RankTest):
  def test_lowers_to_a_host_callback_with_no_switch(self):
    traced = jax.jit(jax.grad(jaxmpi.allreduce)).trace(1.0)
    # JAX asks for the GPU's client here, and does not use it.
    with mock.patch.object(mlir.ModuleContext, "get_backend"):
      text = traced.lower(lowering_platforms=("cuda",)).as_text()
    self.assertIn("python_gpu_callback", text)
    self.assertNotIn("jaxmpi_Allreduce", text)


def only(*prefixes):
  """Drops the inherited tests that show nothing more about staging."""

  def decorate(case):
    for name in dir(case):
      if name.startswith("test_") and not name[5:].startswith(prefixes):
        setattr(case, name, None)
    return case

  return decorate


@only(
  "matches_twin", "empty", "barrier", "shared_loss", "ties_and_zero_factors2"
)
class StagedCollectivesTest(collectives_test.CollectivesTest):
  env = launcher.STAGED


@only("moves_every", "nan", "scalars", "operand")
class StagedDtypesTest(collectives_test.DtypesTest):
  env = launcher.STAGED


@only("pytree", "every", "wildcards", "status", "empty", "explicit", "ranks")
class StagedMessagesTest(messages_test.MessagesTest):
  env = launcher.STAGED


@only("ring", "derivatives", "request", "operand", "transposes", "checkpoint")
class StagedNonblockingTest(nonblocking_test.NonblockingTest):
  env = launcher.STAGED


@only("matches_twin", "no_rows")
class StagedUnevenTest(uneven_test.UnevenTest):
  env = launcher.STAGED


if __name__ == "__main__":
  absltest.main()
