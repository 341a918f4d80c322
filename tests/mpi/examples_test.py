"""Runs the examples and the memory benchmark at a small size."""

import contextlib
import io
import pathlib
import re
import runpy
import sys
import tempfile
from unittest import mock

import jax
import launcher
from absl.testing import absltest, parameterized
from harness import RankTest, jaxmpi, rank

ROOT = pathlib.Path(__file__).resolve().parents[2]
SMALL = {
  "heat_inversion": ["--size=9", "--iterations=8"],
  "distributed_fft": ["--size=8", "--iterations=3"],
  "conjugate_gradients": ["--size=5"],
  "adaptive_steps": ["--size=21"],
  "waveform_inversion": ["--size=12", "--iterations=2"],
  "particles": ["--size=6"],
  "data_parallel": ["--size=9", "--iterations=3"],
  "pipeline": ["--size=3", "--iterations=3"],
}


def run(path, *args):
  """Runs a script in this job. Returns its status, output and error output."""
  out, err = io.StringIO(), io.StringIO()
  with (
    mock.patch.object(sys, "argv", [path, *args]),
    contextlib.redirect_stdout(out),
    contextlib.redirect_stderr(err),
  ):
    try:
      runpy.run_path(str(ROOT / path), run_name="__main__")
    except SystemExit as stop:
      return stop.code, out.getvalue(), err.getvalue()
  raise AssertionError(f"{path} gave no exit status.")


class ExamplesTest(RankTest):
  def output(self, name, *args):
    """What rank 0 prints in a run that succeeds."""
    status, out, err = run(f"examples/{name}.py", *SMALL[name], *args)
    self.assertEqual((status, err), (0, ""), out)
    if rank == 0:
      self.assertIn("The gradient matches", out)
    else:
      self.assertEmpty(out)
    return out

  def assertImproves(self, out, sign=1):
    if rank == 0:
      first, last = map(float, re.findall(r"/\d+: \D*([-+.e\d]+)", out))
      self.assertLess(sign * last, sign * first)

  def test_heat_inversion(self):
    with tempfile.TemporaryDirectory() as folder:
      figure = pathlib.Path(folder, "a plate.png")
      self.assertImproves(self.output("heat_inversion", f"--figure={figure}"))
      self.assertEqual(figure.exists(), rank == 0)

  def test_distributed_fft(self):
    self.assertImproves(self.output("distributed_fft"), -1)

  def test_conjugate_gradients(self):
    self.output("conjugate_gradients")

  def test_adaptive_steps(self):
    self.output("adaptive_steps")

  def test_particles(self):
    self.output("particles")

  def test_data_parallel(self):
    self.assertImproves(self.output("data_parallel"))

  def test_pipeline(self):
    self.assertImproves(self.output("pipeline"))

  @parameterized.parameters(sorted(set(SMALL) - {"conjugate_gradients"}))
  def test_gradient_that_is_wrong_on_one_rank_fails_on_all(self, name):
    real = jaxmpi.sum_to_shared

    def skew(x):
      return x + 0.01 * rank * (x - jax.lax.stop_gradient(x))

    def skewed(x, **options):
      return real(jax.tree.map(skew, x), **options)

    with mock.patch.object(jaxmpi, "sum_to_shared", skewed):
      status, out, _ = run(f"examples/{name}.py", *SMALL[name])
    self.assertEqual(status, 1)
    self.assertEqual("DIFFERS FROM" in out, rank == 0)

  @parameterized.parameters(
    *[(name, "--size=1", "--size must be") for name in SMALL],
    ("distributed_fft", "--size=9", "a multiple of 2 ranks"),
    ("conjugate_gradients", "--size=1000", "the dense check"),
    ("heat_inversion", "--figure=absent/plate.png", "no folder absent"),
    ("heat_inversion", "--figure=plate.txt", "must end in .png"),
    ("pipeline", "--iterations=0", "at least 1"),
  )
  def test_bad_argument(self, name, argument, message):
    status, out, err = run(f"examples/{name}.py", argument)
    self.assertEqual((status, out), (2, ""))
    if rank == 0:
      self.assertIn(message, err)
    else:
      self.assertEmpty(err)

  def test_replay_needs_the_memory_of_no_communication(self):
    status, out, _ = run("benchmarks/checkpoint_memory.py")
    self.assertEqual(status, 0, out)
    if rank == 0:
      *_, saving = re.findall(r"([.\d]+) of the first", out)
      self.assertGreater(float(saving), 10)


class CommandLineTest(absltest.TestCase):
  def test_pipeline_with_a_middle_stage(self):
    job = launcher.run(3, ROOT / "examples/pipeline.py", *SMALL["pipeline"])
    self.assertEqual(job.returncode, 0, job.stderr)
    self.assertEqual(job.stdout.count("matches"), 1, job.stdout)

  def test_waveform_inversion_restarts_on_other_ranks(self):
    folder = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))
    losses = []
    for ranks, iterations in (4, 2), (1, 4):
      job = launcher.run(
        ranks,
        ROOT / "examples/waveform_inversion.py",
        *("--size=12", f"--iterations={iterations}"),
        *(f"--state={folder / 'a state'}", f"--figure={folder / 'a.png'}"),
      )
      self.assertEqual(job.returncode, 0, job.stdout + job.stderr)
      self.assertNotIn("Warning", job.stderr)
      losses += re.findall(r"iteration (\d)/\d: loss (\S+)", job.stdout)
    self.assertEqual([i for i, _ in losses], ["1", "2", "3", "4"])
    values = [float(loss) for _, loss in losses]
    self.assertEqual(values, sorted(values, reverse=True))
    self.assertTrue((folder / "a.png").exists())


if __name__ == "__main__":
  absltest.main()
