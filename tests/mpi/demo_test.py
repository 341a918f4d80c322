import pathlib

import launcher
from absl.testing import absltest

DEMO = pathlib.Path(__file__).resolve().parents[2] / "examples" / "demo.py"


class DemoTest(absltest.TestCase):
  def test_agrees_with_its_twin_and_prints_once(self):
    job = launcher.run(2, DEMO)
    self.assertEqual(job.returncode, 0, job.stderr)
    self.assertEqual(job.stdout.count("matches"), 1, job.stdout)


if __name__ == "__main__":
  absltest.main()
