"""Times jaxmpi beside mpi4jax on stock JAX, mpi4py, and a loop in C.

Run it as `make bench`, on a quiet machine: MPI polls while it waits. The two
libraries need different JAXes, so their jobs take turns, on 2 bound ranks. Each
checks its results. A time is the median of all turns'. A ratio is the median of
each turn's ratio, since the speed of a shared machine drifts.
"""

import argparse
import collections
import importlib.util
import json
import os
import pathlib
import statistics
import subprocess
import sys
import tempfile

from matplotlib.figure import Figure

# Each contender's seconds for a call in each turn, for each operation and size.
type Table = dict[tuple[str, int], dict[str, list[float]]]

HERE = pathlib.Path(__file__).parent
BIN = pathlib.Path(sys.executable).parent
OPERATIONS = ("allreduce", "sendrecv", "alltoall", "bcast")
WAYS = ("loop", "call", "eager")
TIME_LIMIT = 600  # Seconds for each job.


def on_two_ranks(env: dict[str, str], script: str, *args: object) -> str:
  launcher = BIN / "mpiexec", "-n", 2, "-bind-to", "core", sys.executable
  return subprocess.check_output(
    [str(word) for word in (*launcher, HERE / script, *args)],
    env=os.environ | env | {"MPIEXEC_TIMEOUT": str(TIME_LIMIT)},
    text=True,
  )


def measure(libraries: dict[str, dict[str, str]], rounds: int) -> Table:
  """`libraries` gives each one's changes to the environment."""
  times: Table = collections.defaultdict(lambda: collections.defaultdict(list))
  with tempfile.TemporaryDirectory() as folder:
    loop = pathlib.Path(folder, "loop.so")
    flags = "-O2", "-shared", "-fPIC", "-o"
    subprocess.run([BIN / "mpicc", *flags, loop, HERE / "loop.c"], check=True)
    for op in OPERATIONS:
      for name, env in [*libraries.items()] * rounds:
        print(f"Timing {op} with {name}", flush=True)
        output = on_two_ranks(env, "_speed_worker.py", name, op, loop, "5")
        for size, turns in map(json.loads, output.splitlines()):
          for contender, seconds in turns.items():
            times[op, size][contender] += seconds
  return times


def microseconds(turns: list[float]) -> float:
  return 1e6 * statistics.median(turns)


def ratio(ours: list[float], theirs: list[float]) -> float:
  return statistics.median(a / b for a, b in zip(ours, theirs, strict=True))


def markdown(table: Table) -> str:
  names = list({name: None for cells in table.values() for name in cells})
  lines = [["operation", "bytes", *names], ["---"] * (2 + len(names))]
  for (op, size), cells in table.items():
    figures = [
      f"{microseconds(cells[name]):.2f}" if name in cells else ""
      for name in names
    ]
    lines.append([op, str(size), *figures])
  text = ["Microseconds for each call.\n"]
  text += [f"| {' | '.join(line)} |" for line in lines]
  text.append("\nRatios: the geometric mean of the rows, and their range.\n")
  pairs = [(f"jaxmpi {way}", f"mpi4jax {way}") for way in WAYS]
  pairs += [("jaxmpi loop", "C"), ("jaxmpi loop", "mpi4py")]
  pairs += [("C", "mpi4jax loop")]
  for small_only in False, True:
    for ours, theirs in pairs:
      ratios = [
        ratio(cells[ours], cells[theirs])
        for cells in table.values()
        if theirs in cells and ("pure call" in cells or not small_only)
      ]
      if ratios:
        text.append(
          f"- {ours} / {theirs}{', 8 bytes' * small_only}: "
          f"{statistics.geometric_mean(ratios):.3g} "
          f"({min(ratios):.3g} to {max(ratios):.3g})"
        )
    pairs = [*pairs[1:3], ("jaxmpi call", "pure call")]
  return "\n".join(text) + "\n"


def plot(table: Table, path: pathlib.Path) -> None:
  figure = Figure(figsize=(13, 3.6), layout="constrained")
  styles = {"loop": "o-", "call": "s--", "eager": "^:"}
  colors = {"C": "black", "mpi4py": "gray", "jaxmpi": "C0", "mpi4jax": "C1"}
  panels = figure.subplots(1, len(OPERATIONS), sharey=True)
  for axes, op in zip(panels, OPERATIONS, strict=True):
    rows = {size: cells for (name, size), cells in table.items() if name == op}
    for name in rows[max(rows)]:
      who, _, way = name.partition(" ")
      times = [microseconds(cells[name]) for cells in rows.values()]
      style = styles.get(way, "-")
      axes.loglog(list(rows), times, style, color=colors[who], label=name, ms=3)
    axes.set(title=op, xlabel="bytes")
  panels[0].set_ylabel("microseconds for each call")
  figure.legend(handles=panels[0].lines, loc="outside right upper")
  figure.savefig(path, dpi=80)


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument("stock", help="a folder that holds stock JAX")
  parser.add_argument("--rounds", type=int, default=4)
  parser.add_argument("--out", type=pathlib.Path, default=HERE / "results")
  args = parser.parse_args()
  libraries: dict[str, dict[str, str]] = {"jaxmpi": {}}
  if importlib.util.find_spec("mpi4jax"):
    libraries["mpi4jax"] = {"PYTHONPATH": args.stock}
  else:
    print("Skipping mpi4jax: it is not installed. See docs/speed.md.")
  table = measure(libraries, args.rounds)
  args.out.mkdir(parents=True, exist_ok=True)
  plot(table, args.out / "speed.png")
  print(markdown(table), flush=True)
  stencils = libraries | {"shard_map": {"PYTHONPATH": args.stock}}
  parts = [
    on_two_ranks(env, "stencil.py", name) for name, env in stencils.items()
  ]
  parts += [
    on_two_ranks({}, f"{name}.py") for name in ("ghosts", "on_global", "costs")
  ]
  costs = "\n".join(parts)
  (args.out / "speed.md").write_text(f"{markdown(table)}\n```\n{costs}```\n")
  print(f"{costs}\nWrote speed.md and speed.png in {args.out}")


if __name__ == "__main__":
  main()
