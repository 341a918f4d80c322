import sys

import pytest

# Those need packages that CI lacks. See `make test-downstream`.
collect_ignore = ["downstream"]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
  """Gives each file to one worker, and all the MPI tests to the same one.

  Ranks spin while they wait, so two jobs at once would starve each other.
  """
  for item in items:
    group = "mpi" if item.path.parent.name == "mpi" else item.path.stem
    item.add_marker(pytest.mark.xdist_group(group))


@pytest.fixture(scope="session", autouse=True)
def mpi_jobs_end_well():
  """The MPI tests share jobs, whose exit status comes only after them all."""
  yield
  if (harness := sys.modules.get("harness")) and (
    faults := harness.finish_jobs()
  ):
    pytest.fail(faults, pytrace=False)
