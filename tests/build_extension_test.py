"""jaxmpi's version, requirements and wheel, and the layers of its C++."""

import importlib.metadata
import shutil

from absl.testing import absltest, parameterized
from build_fixture import ROOT, ProjectTestCase


class ExtensionTestCase(ProjectTestCase):
  def setUp(self):
    super().setUp()
    self.jaxmpi = shutil.copytree(ROOT / "jaxmpi", self.root / "jaxmpi")

  def append(self, name, text):
    with open(self.jaxmpi / name, "a") as file:
      file.write(text)


class VersionTest(ExtensionTestCase):
  def state(self):
    """The version, the library's digest and the requirement of JAX."""
    said = "extension.version(), native.sources_digest()"
    return self.call(f"print({said}, extension.requirements()[0])").split()

  def changes(self, edit):
    before = self.state()
    edit()
    return [a != b for a, b in zip(before, self.state())]

  def test_edit_to_python_keeps_the_library(self):
    edit = lambda: self.append("src/jaxmpi/__init__.py", "# Edited.\n")
    self.assertEqual(self.changes(edit), [True, False, False])

  def test_edit_to_a_header_does_not(self):
    edit = lambda: self.append("native/core/call.h", "// Edited.\n")
    self.assertEqual(self.changes(edit), [True, True, False])

  def test_new_patch_changes_the_requirement(self):
    self.make_series(5)
    edit = lambda: self.make_series(20)
    self.assertEqual(self.changes(edit), [True, False, True])

  def test_library_that_was_compiled_needs_no_compiler(self):
    self.assertIn("ziglang", self.call("print(native.requirements())"))
    said = self.call(
      "path = native._path('portable'); path.parent.mkdir(parents=True); "
      "path.touch(); print(native.requirements(), native.portable() == path)"
    )
    self.assertEqual(said, "[] True\n")

  def test_constraints_admit_the_fork_alone(self):
    self.make_series(5)
    self.call("fork_wheel.wheel(); fork_wheel.write_constraints()")
    install = (
      "print(project.output(sys.executable, '-m', 'pip', 'install', "
      "'--dry-run', '--no-deps', '-c', 'dist/constraints.txt', '-f', 'dist', "
      "{!r}))"
    )
    self.release("1.3.0")
    self.assertIn("install jax-1.2.3+fork", self.call(install.format("jax")))
    refusal = self.call(install.format("jax>=1.3"), fails=True)
    self.assertIn("jax==1.2.3+fork", refusal)


class InstalledWheelTest(absltest.TestCase):
  def test_requires_the_installed_fork(self):
    fork = importlib.metadata.version("jax")
    self.assertIn("+fork", fork)
    self.assertIn(f"jax=={fork}", importlib.metadata.requires("jaxmpi"))

  def test_is_manylinux_and_has_a_readme(self):
    wheel = importlib.metadata.distribution("jaxmpi")
    self.assertIn("Tag: py3-none-manylinux_2_17", wheel.read_text("WHEEL"))
    self.assertIn("glibc 2.17", wheel.metadata["Description"])


class LayersTest(ExtensionTestCase, parameterized.TestCase):
  @parameterized.parameters(
    ("core/call.cc", "checks/watchdog", "may include only from mpi, core"),
    ("ops/uneven.cc", "xla/ffi/api/ffi", "may include only from"),
    ("core/call.cc", "core/../ops/requests", "may include only from"),
    ("shadow/outbox.cc", "shadow/progress", "include each other: shadow/"),
    ("loose.cc", "core/call", "must be in one of"),
  )
  def test_refuses(self, file, header, message):
    self.call("layers.check()")
    self.append(f"native/{file}", f'#include "{header}.h"\n')
    self.assertIn(message, self.call("layers.check()", fails=True))


if __name__ == "__main__":
  absltest.main()
