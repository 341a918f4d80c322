"""Finding Python, fetching the sdist, and building the fork's wheel."""

import os
import shutil
import sys
import tarfile
import zipfile

from absl.testing import absltest
from build_fixture import CORE, ProjectTestCase


class FetchTest(ProjectTestCase):
  def test_fetches_from_the_index_of_pip(self):
    shutil.rmtree(self.cache)
    self.job("import")
    self.assertEqual(self.core(), CORE)
    self.assertTrue((self.top / "sdist-ran").exists())

  def test_wrong_checksum_runs_none_of_the_sdist(self):
    served = self.release("1.2.3", core="changed")
    shutil.rmtree(self.cache)
    said = self.job("import", fails=True)
    for part in ("Wrong checksum", self.sha256, served):
      self.assertIn(part, said)
    self.assertFalse((self.top / "sdist-ran").exists())
    self.assertEmpty(list(self.cache.iterdir()))

  def test_damaged_download(self):
    (self.cache / "jax-1.2.3.tar.gz").write_text("damaged")
    self.assertIn("Wrong checksum", self.job("import", fails=True))

  def test_pin_is_checked_even_if_the_tree_exists(self):
    self.job("import")
    self.edit(self.pin, self.sha256, "0" * 64)
    self.assertIn("Wrong checksum", self.job("import", fails=True))


class WheelTest(ProjectTestCase):
  def wheel(self):
    said = self.call("fork_wheel.wheel()")
    (path,) = (self.root / "dist").iterdir()
    return path, "Building" in said

  def test_says_that_it_is_modified(self):
    self.make_series(5)
    path, _ = self.wheel()
    self.assertRegex(path.name, r"jax-1\.2\.3\+fork\.h[0-9a-f]{8}-")
    with zipfile.ZipFile(path) as wheel:
      self.assertIn(b"- Negate v5", wheel.read("NOTICE"))
      core = wheel.read("jax/core.py").decode().splitlines()
      version = {}
      exec(wheel.read("jax/version.py"), version)
    self.assertIn("Modified", core[1])
    self.assertEqual(core[2:], self.core().splitlines()[2:])
    self.assertEqual(version["__version_info__"], (1, 2, 3))
    self.assertIn(version["__version__"], path.name)

  def test_is_rebuilt_only_when_the_patches_change(self):
    self.make_series(5)
    first, _ = self.wheel()
    self.assertEqual(self.wheel(), (first, False))
    self.make_series(20)
    second, built = self.wheel()
    self.assertTrue(built)
    self.assertNotEqual(first, second)

  def test_back_end_does_not_pass_its_search_path_on(self):
    self.env["_PYPROJECT_HOOKS_BACKEND_PATH_JSON"] = '["build"]'
    said = self.call("print(backend.build_wheel('.'), *backend.os.environ)")
    self.assertLen(list(self.root.glob("jax-1.2.3+fork.*.whl")), 1)
    self.assertNotIn("BACKEND_PATH", said)

  def test_sdist_has_the_patches_and_no_source_of_jax(self):
    self.make_series(5)
    name = self.call("print(backend.build_sdist('.'))").strip()
    with tarfile.open(self.root / name) as archive:
      names = {name.partition("/")[2] for name in archive.getnames()}
    self.assertContainsSubset(
      {"patches/negate-v5.patch", "jax_fork/pin.toml", "build/backend.py"},
      names,
    )
    self.assertNotIn("core.py", str(names))


class PythonTest(ProjectTestCase):
  def fake(self, name, script):
    path = self.top / "bin" / name
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return path

  def test_skips_a_shim_that_fails(self):
    shim = self.fake("python3.12", "exit 127")
    # Leaving pip out of the environment saves most of this test's time.
    self.fake(
      "python3.13",
      f'[ "$2" = venv ] && set -- "$@" --without-pip\n"{sys.executable}" "$@"',
    )
    self.env["PATH"] = f"{shim.parent}{os.pathsep}{self.env['PATH']}"
    self.assertIn("with python3.13", self.run_command("make", "import"))
    self.assertNotIn("Making", self.run_command("make", "import"))

    text = "$(shell touch x) `touch x` it's"
    said = self.run_command("make", "bump", f"JAX={text}", fails=True)
    self.assertIn(f'JAX="{text}" is not a release', said)
    self.assertFalse((self.root / "x").exists())

  def test_python_that_is_too_old(self):
    python = self.fake("old python", "exit 1")
    said = self.run_command("make", "demo", f"PYTHON={python}", fails=True)
    self.assertIn("needs Python 3.12", said)
    self.assertIn(str(python), said)

  def test_help_lists_every_job(self):
    lines = self.run_command("make", "help").splitlines()
    jobs = self.call("import cli; print(*cli._JOBS)").split()
    self.assertCountEqual([line.split()[0] for line in lines], ["help", *jobs])


if __name__ == "__main__":
  absltest.main()
