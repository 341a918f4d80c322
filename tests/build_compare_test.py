"""Comparing tests' outcomes on stock JAX and on the fork."""

import re

from absl.testing import absltest, parameterized
from build_fixture import ProjectTestCase

_TESTS = """\
import os, pytest
from jax import core
PATCHED = core.v5 < 0
def test_gained(): assert PATCHED
def test_aborts_on_stock(): PATCHED or os._exit(134)
def test_same(): pass
def test_lost(): assert not PATCHED
def test_skipped_on_stock(): PATCHED or pytest.skip()
"""
# Each test is lost on the fork in the way that it is named after.
_LOSSES = """\
import os, pytest
from jax import core
PATCHED = core.v5 < 0
def test_failed(): assert not PATCHED
def test_crashed(): PATCHED and os._exit(134)
def test_skipped(): PATCHED and pytest.skip()
if not PATCHED:
  def test_absent(): pass
"""
_TRACES = """\
from jax import core
from jax._src.interpreters.partial_eval import DynamicJaxprTrace
class Function: result_paths = object()
def test_more(): core.v5 < 0 and DynamicJaxprTrace(Function)
"""


class CompareTest(ProjectTestCase, parameterized.TestCase):
  def setUp(self):
    super().setUp()
    self.job("import")
    self.tests = self.root / "tests"
    self.tests.mkdir()
    (self.tests / "core_test.py").write_text(_TESTS)
    self.expected = self.tests / "upstream_differences.txt"
    self.expected.touch()

  def check_patches(self, *names, fails):
    for number, name in enumerate(names, 5):
      self.commit(number, test=f"tests/core_test.py::{name}")
    self.job("export")
    return self.call("patch_tests.check(project.TREE)", fails=fails)

  def compare(self, fails):
    files = "upstream_tests.select('.', ['core'])"
    return self.call(f"upstream_tests.compare({files}, project.TREE)", fails)

  def compare_suite(self, fails, cases=None):
    arguments = f"downstream_tests.select('.'), {cases}, project.TREE"
    return self.call(f"downstream_tests.compare({arguments})", fails)

  def test_failure_or_abort_on_stock_earns_a_place(self):
    said = self.check_patches(
      "test_gained", "test_aborts_on_stock", fails=False
    )
    self.assertRegex(said, "stock: failed +fork: passed +negate-v5.patch")
    self.assertRegex(said, "stock: crashed +fork: passed +negate-v6.patch")

  def test_other_outcomes_do_not(self):
    said = self.check_patches(
      "test_same", "test_lost", "test_skipped_on_stock", "test_no", fails=True
    )
    self.assertRegex(said, "v5.patch: .* passes on stock JAX")
    self.assertRegex(said, "v6.patch: .* must pass on the fork")
    self.assertRegex(said, "v7.patch: .* must fail on stock JAX.*skipped")
    self.assertRegex(said, "v8.patch: .*not found")

  def test_header_needs_every_field(self):
    self.commit(5, test="tests/core_test.py::test_gained")
    self.job("export")
    self.edit(self.patches / "negate-v5.patch", "Status:", "State:")
    said = self.call("patch_tests.check(project.TREE)", fails=True)
    self.assertIn("negate-v5.patch: its header has no `Status:` line", said)

  def test_lost_test_fails_unless_it_is_expected(self):
    self.commit(5)
    said = self.compare(fails=True)
    self.assertIn("failed -> passed: core_test.py::test_gained", said)
    self.assertIn("crashed -> passed: core_test.py::test_aborts_on_stock", said)
    self.assertIn("core_test.py::test_lost passes on stock JAX only", said)
    self.assertNotIn("test_same", said)

    (log,) = self.cache.glob("test-upstream/*-stock-*.txt")
    first_run = log.read_text()
    self.expected.write_text("failed *::*lost  Asserts the fault.\r\n")
    self.assertIn("(expected: Asserts the fault.)", self.compare(fails=False))
    self.assertEqual(log.read_text(), first_run)

  @parameterized.parameters("failed", "crashed", "skipped", "absent", "traces")
  def test_entry_excuses_only_its_kind_of_outcome(self, kind):
    self.commit(5)
    (self.tests / "core_test.py").write_text(_LOSSES)
    self.expected.write_text(f"{kind} core_test.py::* A reason.")
    self.assertCountEqual(
      re.findall(r"test_(\w+) passes on stock JAX only", self.compare(True)),
      {"failed", "crashed", "skipped", "absent"} - {kind},
    )

  def test_entry_excuses_only_its_kind_of_count(self):
    self.commit(5)
    (self.tests / "core_test.py").write_text(_TRACES)
    for kinds, left in (
      (["failed"], ["traces", "jaxprs"]),
      (["traces"], ["jaxprs"]),
      (["jaxprs"], ["traces"]),
      (["traces", "jaxprs"], []),
    ):
      self.expected.write_text("".join(f"{k} *_more Why.\n" for k in kinds))
      said = self.compare_suite(fails=bool(left))
      problems = said.partition("not shown to be safe")[2]
      self.assertEqual(re.findall(r"test_more has 1 (\w+)", problems), left)

  def test_only_the_star_is_special_in_an_entry(self):
    self.expected.write_text("failed a.py::test_*[x?] A reason.")
    names = ["a.py::test_b[x?]", "a.py::test_b[xy]", "a.py::test_x"]
    reasons = f"[upstream_tests.reason_for(n, 'failed') for n in {names}]"
    said = self.call(f"print({reasons})")
    self.assertEqual(said, "['A reason.', None, None]\n")

  @parameterized.parameters(
    "core_test.py::test_lost It has no kind.",
    "lost core_test.py::test_lost Its kind is unknown.",
    "failed core_test.py::test_lost",
  )
  def test_bad_entry_is_refused_before_any_run(self, line):
    self.expected.write_text(line)
    for said in (self.compare(fails=True), self.compare_suite(fails=True)):
      self.assertIn(f'has the line "{line}". It needs a kind', said)
      self.assertNotIn("Running", said)

  def test_suite_runs_on_stock_again_only_when_it_changes(self):
    runs = self.top / "runs"
    file = self.tests / "core_test.py"
    file.write_text(
      "from jax import core\n"
      "def test_it():\n"
      f"  with open({str(runs)!r}, 'a') as log: print(core.v5, file=log)\n"
    )
    self.commit(5)
    self.compare_suite(fails=False)
    self.compare_suite(fails=False)
    self.assertCountEqual(runs.read_text().split(), ["5", "-5", "-5"])
    self.edit(file, "test_it", "test_renamed")
    self.compare_suite(fails=False)
    self.assertEqual(runs.read_text().split().count("5"), 2)

  def test_file_that_does_not_load_is_not_a_success(self):
    (self.tests / "core_test.py").write_text("import no_such_module")
    self.assertIn("core_test.py did not load", self.compare(fails=True))

  def test_private_name_of_another_version_fails_only_its_users(self):
    (self.tests / "core_test.py").write_text(
      "from jax._src.util import gone\n"
      "def test_uses_it(): gone()\n"
      "def test_other(): pass\n"
    )
    self.assertIn("stock: 1 failed, 1 passed", self.compare(fails=False))

  def test_module_of_another_version_fails_only_its_users(self):
    (self.tests / "core_test.py").write_text(
      "from jax._src import gone\n"
      "def test_uses_it(): gone.function()\n"
      "def test_other(): pass\n"
    )
    self.assertIn("stock: 1 failed, 1 passed", self.compare(fails=False))

  def test_flag_of_another_version_is_off(self):
    (self.tests / "core_test.py").write_text(
      "from jax._src import config\n"
      "FLAGS = config.old_flag, config.new_flag\n"
      "def test_flags(): assert FLAGS == (True, False)\n"
    )
    self.assertIn("stock: 1 passed", self.compare(fails=False))

  def test_helper_that_releases_omit_comes_from_the_checkout(self):
    helper = self.root / "jax" / "_src" / "extra_test_util.py"
    helper.parent.mkdir(parents=True)
    helper.write_text("ANSWER = 42\n")
    (self.tests / "core_test.py").write_text(
      "from jax._src import extra_test_util\n"
      "def test_helper(): assert extra_test_util.ANSWER == 42\n"
    )
    self.assertIn("stock: 1 passed", self.compare(fails=False))

  def test_library_that_is_older_than_jax_runs(self):
    (self.tests / "pytest.ini").write_text("[pytest]\nfilterwarnings = error")
    (self.tests / "core_test.py").write_text(
      "import warnings\n"
      "from jax._src.tree_util import _registry\n"
      "def test_deprecated(): warnings.warn('Old.', DeprecationWarning)\n"
      "def test_other(): warnings.warn('Bad.')\n"
    )
    self.assertIn("stock: 1 failed, 1 passed", self.compare_suite(fails=False))

  def test_suite_that_loses_a_test_or_traces_more(self):
    self.commit(5)
    (self.tests / "traces_test.py").write_text(
      "import pytest\n"
      "from jax import core\n"
      "from jax._src.interpreters.partial_eval import DynamicJaxprTrace\n"
      "class Function: result_paths = object()\n"
      "class Jaxpr: result_paths = ('result',)\n"
      "def test_more(): core.v5 < 0 and DynamicJaxprTrace(Function)\n"
      "def test_pass(): core.v5 < 0 and DynamicJaxprTrace(Jaxpr)\n"
      "@pytest.mark.parametrize('n', range(9))\n"
      "def test_as_many(n): DynamicJaxprTrace(Function)\n"
    )
    said = self.compare_suite(fails=True, cases=2)
    self.assertIn("core_test.py::test_lost passes on stock JAX only", said)
    problems = said.partition("not shown to be safe")[2]
    self.assertIn("test_more has 1 traces, and 0 on stock", problems)
    self.assertIn("test_pass has 1 jaxprs, and 0 on stock", problems)
    self.assertIn("traces: 2 on stock JAX, 3 on the fork", said)
    self.assertIn("jaxprs: 2 on stock JAX, 4 on the fork", said)
    self.assertNotRegex(said, "test_as_many|test_pass has 1 traces")

  def test_both_sides_draw_the_same_numbers(self):
    self.commit(5)
    (self.tests / "drawn_test.py").write_text(
      "import random\n"
      "from jax._src.interpreters.partial_eval import DynamicJaxprTrace\n"
      "def test_drawn():\n"
      "  for _ in range(random.randrange(10**5)): DynamicJaxprTrace(None)\n"
    )
    said = self.compare_suite(fails=True)
    self.assertRegex(said, r"jaxprs: (\d+) on stock JAX, \1 on the fork")

  def test_bad_suite_or_cases(self):
    said = self.job("test-downstream", "no where", "", fails=True)
    self.assertIn("SUITE=no where is not a folder", said)
    said = self.job("test-downstream", "tests", "few", fails=True)
    self.assertIn("CASES=few must be a whole number", said)

  def test_missing_tests(self):
    said = self.job("test-upstream", "no where", "", fails=True)
    self.assertIn("JAX_TESTS=no where does not exist", said)
    said = self.job("test-upstream", "tests", "core api", fails=True)
    self.assertIn("has no api_test.py", said)

  def test_tag_that_cannot_be_fetched(self):
    said = self.call(
      "upstream_tests._REPOSITORY = 'missing'; upstream_tests.select('', [])",
      fails=True,
    )
    self.assertIn("Cannot fetch the tag jax-v1.2.3", said)
    self.assertIn("JAX_TESTS=", said)


if __name__ == "__main__":
  absltest.main()
