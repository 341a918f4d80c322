"""Runs MPI jobs across two hosts: network namespaces of this machine."""

import contextlib
import json
import os
import pathlib
import shlex
import time
from collections.abc import Iterator, Sequence

import delay_line
from project import Arg, BuildError, output, run, say, scratch

_LINK = "link0"  # Its name on both hosts.
_ADDRESSES = "10.77.0.1", "10.77.0.2"
_HALOS_AND_CHECKS = (
  *("tests/mpi/grid_test.py::GridTest", "tests/mpi/hosts_test.py"),
  *("tests/mpi/mistakes_test.py", "tests/mpi/right_jobs_test.py"),
  "tests/mpi/wildcards_test.py",
)
_LEAST_BYTES = 100_000  # By shared memory, the self-test sends 17,000.


def read_delay(text: str) -> float:
  """In seconds."""
  with contextlib.suppress(ValueError):
    if 0 <= (milliseconds := float(text.strip() or 0)) <= 100:
      return milliseconds / 1000
  raise BuildError(f'DELAY="{text}" is not from 0 to 100 milliseconds.')


def require_rights() -> None:
  output(
    *("unshare", "--net", "--uts", "--mount", "ip", "link", "show"),
    failure="make test-hosts needs iproute2, and the right to make network "
    "namespaces. Run it as root, or in a container with --privileged.",
  )


@contextlib.contextmanager
def _two_hosts(delay: float) -> Iterator[list[str]]:
  names = [f"jaxmpi-{os.getpid()}-{host}" for host in "ab"]
  with contextlib.ExitStack() as stack:
    for name in names:
      output("ip", "netns", "add", name)
      stack.callback(output, "ip", "netns", "delete", name)
    if delay:
      stack.enter_context(delay_line.between(names, _LINK, delay))
    else:
      ends = _LINK, "type", "veth", "peer", "name", _LINK, "netns", names[1]
      output("ip", "-n", names[0], "link", "add", *ends)
    for name, address in zip(names, _ADDRESSES, strict=True):
      output("ip", "-n", name, "address", "add", f"{address}/24", "dev", _LINK)
      for link in ("lo", _LINK):
        output("ip", "-n", name, "link", "set", link, "up")
    _wait_for_link(names)
    yield names


def _wait_for_link(hosts: Sequence[str]) -> None:
  """Linux marks it as running up to a second late, and until then MPI fails."""
  for _ in range(100):
    shown = [output("ip", "-n", host, "link", "show", _LINK) for host in hosts]
    if not any("NO-CARRIER" in text or "DOWN" in text for text in shown):
      return
    time.sleep(0.1)
  raise BuildError("The link between the two namespaces did not come up.")


def _settings(folder: pathlib.Path, second: str) -> dict[str, str]:
  """Makes MPICH's mpiexec put ranks on the two hosts in turn."""
  # It stands for ssh, and so gets options, a host and a command line.
  launcher = folder / "launcher"
  launcher.write_text(
    '#!/bin/sh\nwhile [ "${1#-}" != "$1" ]; do shift; done\nshift\n'
    f"exec ip netns exec {shlex.quote(second)} unshare --uts "
    'sh -c "hostname second; exec $*"\n'
  )
  launcher.chmod(0o755)
  (folder / "hosts").write_text("".join(f"{a}:1\n" for a in _ADDRESSES))
  return {
    "HYDRA_LAUNCHER": "ssh",
    "HYDRA_LAUNCHER_EXEC": str(launcher),
    "HYDRA_HOST_FILE": str(folder / "hosts"),
    "HYDRA_IFACE": _LINK,
    "MPIEXEC_TIMEOUT": "600",
    # Otherwise the data would still go by shared memory.
    "UCX_TLS": "tcp,self",
    "UCX_NET_DEVICES": _LINK,
    "JAXMPI_TEST_LINK": _LINK,
  }


def _bytes_crossed(host: str) -> list[int]:
  (link,) = json.loads(
    output("ip", "-n", host, "-j", "-s", "link", "show", _LINK)
  )
  return [link["stats64"][way]["bytes"] for way in ("tx", "rx")]


def check(python: pathlib.Path, delay: float, tests: Sequence[str]) -> None:
  mpiexec = python.with_name("mpiexec"), "-n", "2", python
  pytest = python, "-P", "-m", "pytest"
  jobs: dict[str, tuple[Arg, ...]] = {
    "The self-test": (*mpiexec, "-P", "-m", "jaxmpi"),
    "The tests": (*pytest, *(tests or _HALOS_AND_CHECKS)),
  }
  if delay:
    jobs["Overlap"] = *mpiexec, "benchmarks/overlap.py"
  with _two_hosts(delay) as (first, second), scratch() as folder:
    os.environ |= _settings(folder, second)
    for name, command in jobs.items():
      before = _bytes_crossed(first)
      run("ip", "netns", "exec", first, *command)
      sent, received = (b - a for a, b in zip(before, _bytes_crossed(first)))
      say(f"{name}: {sent:,} bytes crossed one way, and {received:,} the other")
      if min(sent, received) < _LEAST_BYTES:
        raise BuildError("That is too few. The ranks did not use the link.")
