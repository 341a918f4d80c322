"""One mistake on one rank of a random program ends the job, and is named.

RANDOM_MISTAKES=250 runs that many for each number of ranks, in place of a few.
"""

import os
import pathlib
import pickle
import re
from typing import NamedTuple

import hypothesis
import jax
import jax.numpy as jnp
import launcher
import random_programs
from absl.testing import absltest, parameterized
from harness import jaxmpi, random, rank, size
from hypothesis import strategies as st
from random_programs import REDUCTIONS, UNEVEN, Collective

COUNT = int(os.environ.get("RANDOM_MISTAKES", 3))
LOST = "deadlock: rank|never (received|made|waited)|differ"


def omitted(f):
  def zeros(y):
    shapes = jax.eval_shape(f, y)
    return jax.tree.map(lambda s: jnp.zeros(s.shape, s.dtype), shapes)

  return zeros


# What each does to the function of a step's operand, and how it must be named.
SPOILERS = {
  "dtype": (lambda f: lambda y: f(y.astype("float32")), "float32"),
  "shape": (lambda f: lambda y: f(y[..., None]), r"\d,1]"),
  "tree": (lambda f: lambda y: f({"key": y}), "'key'"),
  "vmap": (lambda f: lambda y: jax.vmap(f)(y[None]), "under vmap of 1"),
  "stop_gradient": (lambda f: jaxmpi.stop_gradient(f), "differentiation"),
  "omitted": (omitted, LOST),
}


def other_counts(step, r):
  """One more row from the next rank, whichever operation this is."""
  counts = [list(row) for row in step.counts]
  peer = (r + 1) % len(counts)
  if step.name == "alltoallv":
    counts[peer][r] += 1
  else:
    counts[0][peer] += 1
  return step._replace(counts=counts)


def other_root(step, r):
  return step._replace(root=(step.root + 1) % len(step.counts))


def other_op(step, r):
  return step._replace(op="SUM" if step.op == "MAX" else "MAX")


# The same for those that change the step itself.
CHANGES = {
  "counts": (other_counts, "counts"),
  "root": (other_root, r"(?s)root=(\d).*root=(?!\1)"),
  "op": (other_op, "op=MAX"),
  "kind": (lambda step, r: step._replace(name="scan"), r"scan\("),
  "comm": (lambda step, r: step._replace(comm=(step.comm + 1) % 5), LOST),
  "tag": (lambda step, r: step._replace(tag=99, any_tag=False), LOST),
}


class Mistake(NamedTuple):
  kind: str
  step: int
  rank: int


def kinds(step, r):
  """The mistakes that rank `r` can make in this step."""
  found = ["dtype", "shape", "tree", "comm"]
  if isinstance(step, Collective):
    if step.name == "sendrecv" and step.root == 0:
      return []  # A rank that sends to itself may do so in any way.
    found += ["vmap", "stop_gradient", "omitted"]
    if step.name == "ghosts":  # Its plan is on one communicator.
      return [kind for kind in found if kind != "comm"]
    found += ["counts"] * (step.name in UNEVEN)
    found += ["op"] * (step.name in REDUCTIONS)
    found += ["kind"] * (step.name not in ("scan", "sendrecv"))
    rooted = re.fullmatch("bcast|reduce|(gather|scatter)v?", step.name)
    return found + ["root"] * bool(rooted)
  if r == step.dest:
    return [*found, "tag"] + ["stop_gradient"] * (step.receive != "irecv")
  return found + ["tag"] * (not step.any_tag) if r == step.source else []


@st.composite
def spoilt_programs(draw, ranks):
  program = draw(random_programs.programs(ranks, ["nonlinear"]))
  random = draw(st.randoms(use_true_random=True))
  choices = [
    Mistake(kind, i, r)
    for i, step in enumerate(program.steps)
    for r in range(ranks)
    for kind in kinds(step, r)
  ]
  hypothesis.assume(choices)
  kind = random.choice(sorted({mistake.kind for mistake in choices}))
  return program, random.choice([m for m in choices if m.kind == kind])


def run_spoilt(pickled):
  """Runs on each rank."""
  program, mistake = pickle.loads(pickled)
  random_programs.communicators()
  mine = mistake.rank == rank
  if mine and mistake.kind in CHANGES:
    change, _ = CHANGES[mistake.kind]
    program.steps[mistake.step] = change(program.steps[mistake.step], rank)

  def spoil(index, f):
    here = mine and index == mistake.step and mistake.kind in SPOILERS
    return SPOILERS[mistake.kind][0](f) if here else f

  loss = lambda x: random_programs.run(program, x, spoil).sum()
  jax.jit(jax.grad(loss))(random(size, 4)[rank]).block_until_ready()


class RandomMistakesTest(parameterized.TestCase):
  @parameterized.parameters(2, 3)
  def test_is_named(self, ranks):
    tried = []
    env = {
      "JAXMPI_TEST_SOCKET": "unused",  # It makes the harness start MPI.
      "PYTHONPATH": os.pathsep.join(
        [os.getenv("PYTHONPATH", ""), str(pathlib.Path(__file__).parent)]
      ).lstrip(os.pathsep),
    }

    @hypothesis.seed(ranks)
    @hypothesis.settings(
      max_examples=COUNT,
      database=None,
      deadline=None,
      phases=[hypothesis.Phase.generate],
      suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(spoilt_programs(ranks))
    def draw(case):
      tried.append(case)

    draw()
    self.assertLen(tried, COUNT)
    faults = []
    for program, mistake in tried:
      pickled = pickle.dumps((program, mistake))
      source = f"import {__name__} as m; m.run_spoilt({pickled!r})"
      job = launcher.run_impatient(ranks, source, env)
      _, pattern = (SPOILERS | CHANGES)[mistake.kind]
      if not (
        job.returncode
        and re.search(r"jaxmpi.* on rank \d", job.stderr)
        and re.search(pattern, job.stderr)
        and "Traceback" not in job.stderr
      ):
        step = program.steps[mistake.step]
        faults.append(f"{mistake} in {step}:\n{job.stdout}{job.stderr}")
    self.assertFalse(faults, "\n".join(faults))


if __name__ == "__main__":
  absltest.main()
