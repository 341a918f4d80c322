"""The harness reports all that can go wrong on a rank."""

import os
import pathlib
import shutil
import subprocess
import sys
import tempfile

import launcher
from absl.testing import absltest

HERE = pathlib.Path(__file__).parent
_TESTS = """\
import atexit, os
from absl.testing import absltest
from harness import RankTest, rank

class Test(RankTest):
  def test_1_fails_on_one_rank(self): self.assertEqual(rank, 0)
  def test_2_is_skipped(self): self.skipTest("no reason")
  def test_3_spoils_the_exit(self): rank and atexit.register(os._exit, 7)

if __name__ == "__main__":
  absltest.main()
"""


class HarnessTest(absltest.TestCase):
  def python(self, *args):
    with tempfile.TemporaryDirectory() as folder:
      for name in ("harness.py", "launcher.py", "../conftest.py"):
        shutil.copy(HERE / name, folder)
      pathlib.Path(folder, "sample_test.py").write_text(_TESTS)
      return subprocess.run(
        [sys.executable, *args],
        cwd=folder,
        env=os.environ | {"PYTEST_ADDOPTS": ""},
        capture_output=True,
        text=True,
        timeout=2 * launcher.TIME_LIMIT,
      )

  def test_under_pytest(self):
    run = self.python("-m", "pytest", "-rs")
    self.assertRegex(run.stdout, "1 failed, 1 passed, 1 skipped.* 1 error")
    self.assertIn("Rank 1: Traceback", run.stdout)
    self.assertRegex(run.stdout, "SKIPPED.*Rank .: no reason")
    self.assertRegex(run.stdout, "spoils_the_exit, a job's status was [1-9]")

  def test_as_a_script(self):
    run = self.python("sample_test.py", "Test.test_3_spoils_the_exit")
    self.assertEqual(run.returncode, 1, run.stderr)
    self.assertRegex(run.stderr, "spoils_the_exit, a job's status was [1-9]")


if __name__ == "__main__":
  absltest.main()
