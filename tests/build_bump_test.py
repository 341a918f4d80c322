"""Moving the patches to another release."""

from absl.testing import absltest
from build_fixture import CORE, ProjectTestCase


class BumpTest(ProjectTestCase):
  def setUp(self):
    super().setUp()
    self.make_series(5, 20)
    self.before = self.snapshot()

  def conflict(self):
    self.release("1.3.0", CORE.replace("v20 = 20", "v20 = 21"))
    return self.call("bump.start('1.3.0')", fails=True)

  def test_clean_rebase(self):
    sha256 = self.release("1.3.0", CORE.replace("v7 = 7", "v7 = 8\nw = 0"))
    (self.cache / "jax-1.3.0.tar.gz").unlink()
    self.call("bump.start('1.3.0')")
    self.assertEqual(
      self.pin.read_text(), f'version = "1.3.0"\nsha256 = "{sha256}"\n'
    )
    self.assertIn(b"\n w = 0\n", self.snapshot()["negate-v5.patch"])
    pins = self.call("print(*extension.requirements())")
    self.assertRegex(pins, r"^jax==1\.3\.0\+fork\.h\w+ jaxlib==1\.3\.0 ")
    self.tree.rename(self.top / "old")
    self.job("check-export")
    self.assertIn("v20 = -20", self.core())

  def test_names_a_patch_that_the_release_contains(self):
    self.release("1.3.0", CORE.replace("v5 = 5", "v5 = -5"))
    self.assertIn("Dropped negate-v5.patch", self.call("bump.start('1.3.0')"))
    self.assertEqual(self.snapshot()["series"], b"# Signs\nnegate-v20.patch\n")

  def test_conflict_stops_and_can_be_continued(self):
    said = self.conflict()
    self.assertIn("negate-v20.patch conflicts with JAX 1.3.0", said)
    self.assertIn("jax_fork/tree/jax/core.py", said)
    self.assertIn("conflicts", self.call("bump.resume()", fails=True))
    self.assertIn("bump-continue", self.job("export", fails=True))
    self.assertEqual(self.snapshot(), self.before)

    self.git("checkout", "--ours", "jax/core.py")
    self.edit(self.tree / "jax" / "core.py", "v20 = 21", "v20 = -21")
    self.git("add", "jax/core.py")
    self.call("bump.resume()")
    self.assertIn(b"1.3.0", self.snapshot()["pin.toml"])
    self.assertIn(b"\n+v20 = -21\n", self.snapshot()["negate-v20.patch"])
    self.job("check-export")

  def test_conflict_markers_are_not_exported(self):
    self.conflict()
    self.git("add", "jax/core.py")
    self.assertIn("conflict markers", self.call("bump.resume()", fails=True))
    self.assertEqual(self.snapshot(), self.before)

  def test_conflict_shows_the_old_release(self):
    self.conflict()
    self.assertRegex(
      self.core(), r"<<< .*\nv20 = 21\n\|+ .*\nv20 = 20\n=+\nv20 = -20\n>>>"
    )

  def test_marker_of_the_old_release_is_not_exported(self):
    self.conflict()
    lines = self.core().splitlines(keepends=True)
    kept = (line for line in lines if not line.startswith(("<", "=", ">")))
    (self.tree / "jax" / "core.py").write_text("".join(kept))
    self.git("add", "jax/core.py")
    self.assertIn("conflict markers", self.call("bump.resume()", fails=True))

  def test_ends_with_the_files_that_name_the_old_release(self):
    (self.root / "stale.md").write_text("It is based on JAX 1.2.3.")
    (self.root / "others.md").write_text("1.2.34, 11.2.3, 0.1.2.3 and 1x2x3")
    self.run_command("git", "init")
    self.run_command("git", "add", "stale.md", "others.md", self.pin)
    (self.root / "untracked.md").write_text("1.2.3")
    self.release("1.3.0")
    listing = "These files still name JAX 1.2.3:\n  stale.md\n"
    bump = "cli.check_patches = lambda: None; cli.bump_start('1.3.0')"
    self.assertEndsWith(self.call(bump), listing)
    self.assertNotIn("still name", self.call(bump))

  def test_lists_no_files_outside_a_checkout(self):
    self.assertEmpty(self.call("bump.list_mentions('1.0.0')"))

  def test_abort(self):
    core = self.core()
    self.conflict()
    self.job("bump-abort")
    self.assertEqual(self.core(), core)
    self.job("export")
    self.assertEqual(self.snapshot(), self.before)

  def test_unknown_release(self):
    said = self.job("bump", "9.9.9", fails=True)
    self.assertIn("could not fetch the source of JAX 9.9.9", said)
    self.assertEqual(self.snapshot(), self.before)
    self.assertIn("No bump", self.job("bump-continue", fails=True))


if __name__ == "__main__":
  absltest.main()
