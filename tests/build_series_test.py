"""Importing and exporting the patches."""

import shutil

from absl.testing import absltest, parameterized
from build_fixture import ProjectTestCase


class SeriesTest(ProjectTestCase, parameterized.TestCase):
  def setUp(self):
    super().setUp()
    self.make_series(20, 5)
    self.first = self.patches / "negate-v20.patch"
    self.series = self.patches / "series"

  def test_round_trip_is_exact(self):
    before = self.snapshot()
    self.assertEqual(
      before["series"], b"# Signs\nnegate-v20.patch\nnegate-v5.patch\n"
    )
    self.assertStartsWith(self.first.read_text(), "Subject: [PATCH] Negate v20")
    self.assertNotRegex(self.first.read_text(), r"(?m)^(index|From|Date)")
    shutil.rmtree(self.tree)
    self.job("import")
    self.assertIn("v5 = -5", self.core())
    self.job("export")
    self.assertEqual(self.snapshot(), before)
    self.job("check-export")

  def test_export_ignores_git_settings(self):
    before = self.snapshot()
    settings = self.top / "gitconfig"
    settings.write_text(
      "[diff]\nnoprefix=true\nsuppressBlankEmpty=true\n[core]\nautocrlf=true\n"
      "[commit]\ngpgsign=true\n[color]\nui=always\n"
    )
    self.env |= {"GIT_CONFIG_GLOBAL": str(settings), "GIT_DIR": "elsewhere"}
    shutil.rmtree(self.tree)
    self.job("export")
    self.assertEqual(self.snapshot(), before)

  def test_crlf_blank_lines_and_byte_order_marks(self):
    core = self.core()
    self.edit(self.series, "\n", " \n\n# A comment\n")
    for path in (self.pin, *self.patches.iterdir()):
      path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    before = self.snapshot()
    shutil.rmtree(self.tree)
    self.job("export")
    self.assertEqual(self.core(), core)
    self.assertEqual(self.snapshot(), before)

  def test_dropped_commit_loses_its_file(self):
    self.git("reset", "--hard", "HEAD~")
    self.job("export")
    self.assertCountEqual(
      self.snapshot(), ["pin.toml", "series", self.first.name]
    )

  def test_table_of_symptoms_is_written_and_checked(self):
    page = self.root / "docs" / "patches.md"
    self.assertIn(
      r"| v5 is \<wrong> \| bad | [Negate v5](../patches/negate-v5.patch) "
      "| fork only |",
      page.read_text(),
    )
    self.edit(self.first, "v20 is", "v20 was")
    self.assertIn("docs/patches.md", self.job("check-export", fails=True))

  def test_series_and_table_are_grouped_by_topic(self):
    self.commit(12, topic="Dozens")
    self.job("export")
    self.assertEqual(
      self.series.read_text(),
      "# Signs\nnegate-v20.patch\nnegate-v5.patch\n\n"
      "# Dozens\nnegate-v12.patch\n",
    )
    self.assertRegex(
      (self.root / "docs" / "patches.md").read_text(),
      "(?s)### Signs\n.*v20 is.*v5 is.*### Dozens\n.*v12 is",
    )

  def test_export_warns_of_a_missing_field(self):
    self.edit(self.first, "Topic: Signs\n", "")
    self.assertIn("negate-v20.patch has no `Topic:` line", self.job("export"))

  def test_check_finds_a_patch_that_export_would_change(self):
    self.edit(self.first, "@@ -21,7 +21,7 @@", "@@ -20,7 +20,7 @@")
    self.assertIn(self.first.name, self.job("check-export", fails=True))

  def test_patch_that_does_not_apply(self):
    core = self.core()
    self.edit(self.first, " v19 = 19", " v19 = 0")
    said = self.job("import", fails=True)
    self.assertIn("patches/negate-v20.patch does not apply", said)
    self.assertIn("Hunk 1 of jax/core.py does not match:\n@@ -21,7", said)
    self.assertEqual(self.core(), core)

  @parameterized.parameters(
    ("negate-v20.patch\nnegate-v5.patch\ngone.patch", "lists gone.patch"),
    ("negate-v20.patch\nnegate-v20.patch", "negate-v20.patch twice"),
    ("negate-v20.patch", "negate-v5.patch is not listed"),
  )
  def test_bad_series(self, text, message):
    self.series.write_text(text)
    self.assertIn(message, self.job("import", fails=True))

  @parameterized.parameters("jax/core.py", "jax/new.py")
  def test_uncommitted_edits_are_kept(self, name):
    (self.tree / name).write_text("mine")
    self.edit(self.first, "Why.", "Because.")
    for job in ("import", "export", "wheel"):
      self.assertIn(name, self.job(job, fails=True))
    self.assertEqual((self.tree / name).read_text(), "mine")

  def test_unexported_commits_are_kept(self):
    self.commit(12)
    self.assertIn("make export", self.job("import", fails=True))
    self.assertIn("v12 = -12", self.core())

  def test_commits_on_a_branch_that_was_left_are_kept(self):
    self.commit(12)
    self.git("switch", "--detach", "exported")
    self.edit(self.first, "Why.", "Because.")
    self.assertIn("switch patched", self.job("import", fails=True))
    self.assertIn("Negate v12", self.git("log", "patched"))

  def test_export_keeps_newer_patches(self):
    self.edit(self.first, "= -20", "= -200")
    self.job("export")
    self.assertIn("= -200", self.first.read_text())
    self.assertIn("v20 = -200", self.core())

  def test_export_refuses_when_both_sides_changed(self):
    self.commit(12)
    self.edit(self.first, "Why.", "Because.")
    before = self.snapshot()
    self.assertIn("Both", self.job("export", fails=True))
    self.assertEqual(self.snapshot(), before)

  @parameterized.parameters(
    ("fixup! Negate v5", b"x\n", "not squashed"),
    ("Negate v5!", b"x\n", "would both be negate-v5.patch"),
    ("Add data", b"\0", "UTF-8 text"),
    ("Add lines", b"x\r\n", "LF line ends"),
  )
  def test_export_refuses_what_would_not_read_back(self, subject, data, why):
    before = self.snapshot()
    (self.tree / "new").write_bytes(data)
    self.git("add", "new")
    self.git("commit", "-m", subject)
    self.assertIn(why, self.job("export", fails=True))
    self.assertEqual(self.snapshot(), before)


if __name__ == "__main__":
  absltest.main()
