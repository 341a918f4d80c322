"""A copy of the build tools around a tiny stand-in for JAX, with no network."""

import hashlib
import io
import os
import pathlib
import shutil
import subprocess
import sys
import tarfile
import tempfile

from absl.testing import absltest

ROOT = pathlib.Path(__file__).resolve().parent.parent

CORE = "# Copyright\n#\n# Licence\n" + "".join(
  f"v{i} = {i}\n" for i in range(30)
)
_VERSION = """\
_version = "{0}"
_release_version: str = '{0}'
__version__ = _release_version
def _version_as_tuple(text):
  return tuple(int(i) for i in text.split(".") if i.isdigit())
__version_info__ = _version_as_tuple(__version__)
"""
_PYPROJECT = """\
[build-system]
requires = []
build-backend = "tiny"
backend-path = ["."]
"""
_BACKEND = """\
import os, pathlib, runpy, zipfile
pathlib.Path(os.environ["SDIST_RAN"]).touch()
def build_wheel(folder, config_settings=None, metadata_directory=None):
  stem = "jax-" + runpy.run_path("jax/version.py")["__version__"]
  name = stem + "-py3-none-any.whl"
  with zipfile.ZipFile(os.path.join(folder, name), "w") as wheel:
    for path in [*pathlib.Path("jax").glob("*.py"), *pathlib.Path().glob("N*")]:
      wheel.writestr(str(path), path.read_text())
    info = stem + ".dist-info/"
    metadata = "Metadata-Version: 2.1\\nName: jax\\nVersion: " + stem[4:]
    wheel.writestr(info + "METADATA", metadata)
    wheel.writestr(info + "WHEEL", "Wheel-Version: 1.0")
  return name
"""


class ProjectTestCase(absltest.TestCase):
  """Gives each test a project pinned to JAX 1.2.3, in a path with spaces."""

  def setUp(self):
    super().setUp()
    self.top = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))
    self.root = self.top.resolve() / "my project"
    self.tree = self.root / "jax_fork" / "tree"
    self.patches = self.root / "patches"
    self.pin = self.root / "jax_fork" / "pin.toml"
    self.cache = self.root / "jax_fork" / "cache"
    self.index = self.top / "index"
    for folder in (self.cache, self.index, self.root / "docs"):
      folder.mkdir(parents=True)
    shutil.copytree(ROOT / "build", self.root / "build")
    for name in ("Makefile", "LICENSE", "NOTICE", "pyproject.toml"):
      shutil.copy(ROOT / name, self.root)
    shutil.copy(ROOT / "docs" / "patches.md", self.root / "docs")
    self.env = {
      **{k: v for k, v in os.environ.items() if not k.startswith("MAKE")},
      "PYTHON": "",
      "PIP_NO_INDEX": "1",
      "PIP_FIND_LINKS": str(self.index),
      "SDIST_RAN": str(self.top / "sdist-ran"),
      "GIT_CONFIG_GLOBAL": os.devnull,
    }
    self.sha256 = self.release("1.2.3")
    self.pin.write_text(f'version = "1.2.3"\nsha256 = "{self.sha256}"\n')

  def release(self, version, core=CORE):
    """Publishes and caches an sdist, and returns its checksum."""
    files = {
      "jax/__init__.py": (
        "import jax._src.util, jax._src.interpreters.partial_eval\n"
        "import jax._src.config, jax._src.tree_util\n"
        "def clear_caches(): pass\n"
      ),
      "jax/_src/interpreters/partial_eval.py": (
        "class DynamicJaxprTrace:\n  def __init__(self, debug_info): pass\n"
      ),
      "jax/core.py": core,
      "jax/_src/config.py": (
        "old_flag = True\ndef bool_state(name, default, help): return default\n"
      ),
      "jax/_src/tree_util.py": "",
      "jax/_src/util.py": "",
      "jax/version.py": _VERSION.format(version),
      "pyproject.toml": _PYPROJECT,
      "tiny.py": _BACKEND,
    }
    path = self.index / f"jax-{version}.tar.gz"
    with tarfile.open(path, "w:gz") as archive:
      for name, text in files.items():
        member = tarfile.TarInfo(f"jax-{version}/{name}")
        member.size = len(text)
        archive.addfile(member, io.BytesIO(text.encode()))
    shutil.copy(path, self.cache)
    return hashlib.sha256(path.read_bytes()).hexdigest()

  def run_command(self, *command, fails=False):
    done = subprocess.run(
      command,
      cwd=self.root,
      env=self.env,
      text=True,
      stdout=subprocess.PIPE,
      stderr=subprocess.STDOUT,
      timeout=300,
    )
    self.assertEqual(done.returncode != 0, fails, done.stdout)
    self.assertNotIn("Traceback", done.stdout)
    return done.stdout

  def job(self, *args, fails=False):
    return self.run_command(sys.executable, "build/cli.py", *args, fails=fails)

  def call(self, statement, fails=False):
    """Runs a step without the set-up that its make target would do first."""
    code = (
      "import sys; sys.path.insert(0, 'build')\n"
      "import backend, bump, cli, downstream_tests, extension, fork_wheel\n"
      "import layers, native, patch_tests, project, upstream_tests\n"
      f"with project.reporting(): {statement}"
    )
    return self.run_command(sys.executable, "-c", code, fails=fails)

  def git(self, *args):
    user = ("-c", "user.name=A", "-c", "user.email=a@example.invalid")
    return self.run_command("git", "-C", self.tree, *user, *args)

  def edit(self, path, old, new):
    self.assertIn(old, path.read_text())
    path.write_text(path.read_text().replace(old, new))

  def commit(self, number, test="tests/core_test.py::test_it", topic="Signs"):
    """Commits `Negate vN`, a patch with a whole header."""
    line = f"\nv{number} = "
    self.edit(self.tree / "jax" / "core.py", line, f"{line}-")
    self.git(
      "commit",
      "-am",
      f"Negate v{number}\n\nWhy.\n\nSymptom: v{number} is <wrong> | bad\n"
      f"Topic: {topic}\nTest: {test}\nStatus: fork only: it is a toy",
    )

  def make_series(self, *numbers):
    self.job("import")
    for number in numbers:
      self.commit(number)
    self.job("export")

  def snapshot(self):
    paths = [self.pin, *self.patches.iterdir()]
    return {path.name: path.read_bytes() for path in paths}

  def core(self):
    return (self.tree / "jax" / "core.py").read_text()
