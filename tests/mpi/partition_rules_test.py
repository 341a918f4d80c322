"""Each rule of on_global agrees with the whole array, in value and gradient.

So do random programs of them. RANDOM_CASES=20 tries that many shapes and
layouts for each rule and number of ranks, and ten times as many programs.
"""

import os
import warnings
from typing import NamedTuple
from unittest import mock

import hypothesis
import jax
import jax.numpy as jnp
import launcher
import numpy as np
from absl.testing import absltest, parameterized
from harness import RankTest, jaxmpi, random, size
from hypothesis import strategies as st
from whole_array_steps import ON_BLOCKS, STEPS

COUNT = int(os.environ.get("RANDOM_CASES", 1))


class Case(NamedTuple):
  shape: tuple
  steps: list  # A name, an axis and a number for each.
  cuts: tuple  # What chooses the spec of the operand, and that of the result.
  lazy: bool  # Whether even small arrays are made only in blocks.


def cases(names, length):
  numbers = st.integers(0, 11)
  cut = st.lists(numbers, min_size=size + 2, max_size=size + 2)
  step = st.tuples(st.sampled_from(names), numbers, numbers)
  return st.builds(
    Case,
    st.lists(st.integers(1, 9), min_size=1, max_size=3).map(tuple),
    st.lists(step, min_size=length, max_size=length),
    st.tuples(cut, cut),
    st.booleans(),
  )


def drawn(strategy, count, seed):
  """The same on every rank. Hypothesis begins with its simplest case."""
  found = []

  @hypothesis.seed(seed)
  @hypothesis.settings(
    max_examples=count + 1,
    database=None,
    phases=[hypothesis.Phase.generate],
    suppress_health_check=list(hypothesis.HealthCheck),
  )
  @hypothesis.given(strategy)
  def draw(case):
    found.append(case)

  draw()
  return found[1:]


def spec_for(shape, cut):
  """A spec, and the index of this rank's block. Some blocks are empty."""
  kind, axis, *ends = cut
  if not shape or kind == 11:
    return None, ...
  axis %= len(shape)
  if kind % 2 and len(shape) > 1 and size == 4:
    axes = axis, (axis + 1) % len(shape)
    if min(lengths := [shape[a] for a in axes]) > 1:
      spec = jaxmpi.Grid(lengths, dims=(2, 2), axes=axes)
      parts = dict(zip(axes, spec.slices))
      return spec, tuple(parts.get(a, slice(None)) for a in range(len(shape)))
  ends = sorted(end % (shape[axis] + 1) for end in ends[1:])
  spec = jaxmpi.Blocks(np.diff([0, *ends, shape[axis]]), axis)
  return spec, (*[slice(None)] * axis, *spec.slices)


def program(case, x):
  for name, axis, k in case.steps:
    if x.ndim not in (1, 2, 3) or x.size > 999:
      x = x.ravel()[:99]
    x = jnp.sin(STEPS[name](x, axis % x.ndim, k))
    # Equal entries would leave a maximum or an order to rounding.
    x += random(*x.shape, seed=k) / 99
  return x


def value_and_pullback(f, x, ct):
  y, pull = jax.vjp(f, x)
  return y, *pull(ct)


class PartitionTest(RankTest):
  ranks = 4
  time_limit = launcher.TIME_LIMIT + 60 * COUNT

  def check(self, case):
    f, whole = lambda x: program(case, x), random(*case.shape)
    ct = random(*jax.eval_shape(f, whole).shape, seed=1)
    in_spec, given = spec_for(whole.shape, case.cuts[0])
    out_spec, returned = spec_for(ct.shape, case.cuts[1])
    run = jax.jit(value_and_pullback, static_argnums=0)
    partition = jaxmpi._partition
    with (
      mock.patch.object(
        partition.partitioner, "LARGE", 2 if case.lazy else 999
      ),
      mock.patch.object(partition.gathers, "_reported", set()),
      warnings.catch_warnings(),
    ):
      allowed = any(name not in ON_BLOCKS for name, *_ in case.steps)
      action = "ignore" if allowed or len(case.steps) > 1 else "error"
      warnings.simplefilter(action, jaxmpi.GatherWarning)
      try:
        ours = jaxmpi.on_global(f, in_spec, out_spec)
        got = jax.device_get(run(ours, whole[given], ct[returned]))
        y, gradient = run(f, whole, ct)
        self.assertClose(got, (y[returned], gradient[given]), 1e-7)
      except Exception as error:
        error.add_note(f"{case}: from {in_spec} to {out_spec}")
        raise

  @parameterized.named_parameters((name, name) for name in STEPS)
  def test_rule(self, name):
    for case in drawn(cases([name], 1), COUNT, seed=f"{name} {size}"):
      self.check(case)

  def test_random_programs(self):
    for case in drawn(cases(list(STEPS), 3), 10 * COUNT - 7, seed=size):
      self.check(case)


if COUNT > 1:

  class PartitionOnThreeRanksTest(PartitionTest):
    ranks = 3


if __name__ == "__main__":
  absltest.main()
