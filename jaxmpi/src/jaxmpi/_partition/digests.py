"""A name for a program of whole arrays, by which ranks compare theirs.

It leaves out the functions of blocks and all that they capture from outside,
which may differ by rank.
"""

import hashlib
import numbers
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jaxmpi._core.packing import is_key
from jaxmpi._partition.layouts import LOCAL
from jaxmpi._partition.programs import Program
from jaxmpi._transforms import dataflow
from jaxmpi._transforms.dataflow import NONE, Labels

_LOCAL: Labels = frozenset({-1})  # Any other label is the number of an operand.


def digest(program: Program) -> str:
  jaxpr, notes, doubtful = program.jaxpr, {}, set()

  def note(path: Any, eqn: core.JaxprEqn, operands: Sequence[Labels]) -> Any:
    inputs = [
      _bytes(v.val) if isinstance(v, core.Literal) else _numbers(labels)
      for v, labels in zip(eqn.invars, operands, strict=True)
      if labels != _LOCAL
    ]
    if operands and not inputs:
      return None
    labels = NONE.union(*(its for its in operands if its != _LOCAL))
    if labels >= _LOCAL:  # It may be local, and its like may be more on a peer.
      doubtful.add(
        repr((eqn.primitive.name, _params(eqn), sorted(set(inputs))))
      )
    else:
      notes[path] = repr((eqn.primitive.name, _params(eqn), inputs))
    return [labels] * len(eqn.outvars)

  common = [i for i, layout in enumerate(program.ins) if layout != LOCAL]
  inputs = [
    frozenset({common.index(i)}) if layout != LOCAL else _LOCAL
    for i, layout in enumerate(program.ins)
  ]
  results = dataflow.follow(jaxpr, inputs, note)
  avals: Any = jaxpr.in_avals
  parts = (
    [(avals[i].shape, program.ins[i]) for i in common],
    [*map(_bytes, jaxpr.consts)],
    sorted([*notes.values(), *doubtful]),
    program.outs,
    [*map(_numbers, results)],
  )
  return hashlib.blake2b(repr(parts).encode(), digest_size=6).hexdigest()


def _numbers(labels: Labels) -> str:
  return " ".join(sorted(map(str, labels - _LOCAL)))


def _bytes(x: Any) -> str:
  with jax.ensure_compile_time_eval():
    x = jax.random.key_data(x) if isinstance(x, jax.Array) and is_key(x) else x
  return hashlib.sha256(np.asarray(x).tobytes()).hexdigest()


def _params(eqn: core.JaxprEqn) -> Any:
  def is_plain(value: Any) -> bool:
    if isinstance(value, tuple):
      return all(map(is_plain, value))
    return isinstance(value, numbers.Number | np.dtype)

  if program := eqn.params.get("program"):
    return [layout for layout in program.ins if layout != LOCAL], program.outs
  return sorted(
    (name, repr(v)) for name, v in eqn.params.items() if is_plain(v)
  )
