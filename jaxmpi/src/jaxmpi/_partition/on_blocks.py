"""Calls a function of blocks from a program of whole arrays.

To that program the call is pure, so that any library takes it. It keeps no
residuals, whose shapes would differ by rank: its derivative runs it again.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jaxmpi._core.packing import PyTree
from jaxmpi._core.primitive import mpi_effect
from jaxmpi._core.site import call_site
from jaxmpi._domains import specs
from jaxmpi._partition import programs, scope, sharing
from jaxmpi._partition.layouts import LOCAL, SHARED, Layout
from jaxmpi._partition.partitioner import Partitioner, Values, rule
from jaxmpi._partition.programs import Leaves, Program, merge, opposite, pick
from jaxmpi._partition.values import Value, shape_of
from jaxmpi._runtime import jax_internals
from jaxmpi._transforms import rewriting


def on_blocks(
  g: Callable[..., Any], in_specs: PyTree, out_specs: PyTree
) -> Callable[..., Any]:
  """Inside `on_global`, turns a function of blocks into one of whole arrays.

  `g` sees this rank's blocks, and may send messages. What it captures from
  outside `on_global` is local to the rank.

  Args:
    g: the function of blocks.
    in_specs: a prefix of its arguments, of `Blocks`, `Grid` and `None`. `None`
      means shared. `g` needs no `from_shared` for such an argument.
    out_specs: the same for its result.
  """

  @functools.wraps(g)
  def call(*args: Any) -> Any:
    site = call_site("on_blocks", None)
    if (around := scope.current.get()) is None:
      _outside()
    given = [
      *specs.given(site, in_specs, "in_specs"),
      *specs.given(site, out_specs, "out_specs"),
    ]
    around.specs += filter(None, given)
    comm = specs.common_comm(site, [*around.specs[:1], *given])
    site = call_site("on_blocks", comm, outlives_call=True)
    operands = Leaves.of_arguments(site, args, in_specs)
    avals, ins = operands.across(are_blocks=False)
    anchors = around.anchors()
    found: list[Any] = []

    def flat(*xs: Any) -> list[Any]:
      with scope.entered(None):
        result = g(*operands.rebuild(xs[: len(avals)]))
      results = Leaves(site, result, out_specs, "the result", "out_specs")
      found.extend([results, *results.across(are_blocks=True)])
      return results.arrays

    jaxpr = jax.make_jaxpr(flat)(*avals, *map(jax.typeof, anchors))
    jaxpr, captured = programs.closed(site, jaxpr)
    results, wholes, outs = found
    is_local = [True] * len(anchors) + [*map(around.is_outside, captured)]
    local = pick([*anchors, *captured], is_local)
    around.captured.update({id(x): x for x in local})
    ins += [LOCAL if its else SHARED for its in is_local]
    program = sharing.with_shared_ends(
      site,
      Program(jaxpr, tuple(ins), tuple(outs)),
      [spec is None for spec in operands.specs] + opposite(is_local),
      [spec is None for spec in results.specs],
    )
    xs = *operands.arrays, *anchors, *captured
    return results.rebuild(blocks_p.bind(*xs, program=program))

  return call


def _outside(*args: Any, **params: Any) -> NoReturn:
  site = call_site("on_blocks", None)
  expected = "to be called by the function of an on_global"
  advice = "On blocks, call its function itself."
  raise ValueError(site.fault(expected, "a call outside one", advice))


blocks_p = core.Primitive("on_blocks")
blocks_p.multiple_results = True
blocks_p.def_impl(_outside)
mlir.register_lowering(blocks_p, _outside)


def _whole(aval: Any, layout: Layout) -> Any:
  lengths = {cut.axis: cut.runs.length for cut in layout.cuts}
  if not hasattr(aval, "shape"):
    return aval
  shape = specs.with_lengths(aval.shape, tuple(lengths), lengths.values())
  return aval.update(shape=shape, weak_type=False)


@blocks_p.def_effectful_abstract_eval
def _abstract_eval(*avals: Any, program: Program) -> tuple[list[Any], Any]:
  effects = program.effects - {mpi_effect, jax_internals.always_active}
  return [*map(_whole, program.jaxpr.out_avals, program.outs)], effects


@rule("on_blocks", calls=True)
def _partition(p: Partitioner, eqn: core.JaxprEqn, args: Values) -> Values:
  program = eqn.params["program"]
  ys = program(*map(p.at, args, program.ins))
  return [
    Value(
      v.aval,
      y,
      SHARED if 0 in shape_of(v.aval) and not its.cuts else its,
      exact=False,
    )
    for v, y, its in zip(eqn.outvars, ys, program.outs, strict=True)
  ]


def _jvp(
  xs: Sequence[Any], dxs: Sequence[Any], *, program: Program
) -> tuple[list[Any], list[Any]]:
  moved = tuple(map(programs.is_nonzero, dxs))
  floats = [*map(programs.is_float, program.jaxpr.out_avals)]

  def tangent_program() -> Program:
    avals, count = program.jaxpr.in_avals, len(xs)

    def tangent(*args: Any) -> Any:
      rest = pick(args[:count], opposite(moved))
      f = lambda *some: pick(again(*merge(moved, some, rest)), floats)
      return jax.jvp(f, pick(args[:count], moved), list(args[count:]))[1]

    again = core.jaxpr_as_fun(
      rewriting.within(program.jaxpr, rewriting.silenced)
    )
    with scope.entered(None):
      jaxpr = jax.make_jaxpr(tangent)(*avals, *pick(avals, moved))
    ins = *program.ins, *pick(program.ins, moved)
    return Program(jaxpr, ins, tuple(pick(program.outs, floats)))

  ys = blocks_p.bind(*xs, program=program)
  derived = program.cached(("jvp", moved), tangent_program)
  dys = blocks_p.bind(*xs, *pick(dxs, moved), program=derived)
  return ys, programs.tangents(floats, dys, ys)


def _transpose(cts: Sequence[Any], *xs: Any, program: Program) -> list[Any]:
  linear = tuple(map(ad.is_undefined_primal, xs))
  given = tuple(map(programs.is_nonzero, cts))
  with scope.entered(None):
    derived = program.cached(
      (linear, given), lambda: program.transposed(linear, given)
    )
  dxs = blocks_p.bind(
    *pick(xs, opposite(linear)), *pick(cts, given), program=derived
  )
  return merge(linear, dxs, [None] * len(xs))


def _batch(
  axis: Any, xs: Sequence[Any], dims: Sequence[Any], *, program: Program
) -> tuple[Sequence[Any], Sequence[int | None]]:
  if all(dim is None for dim in dims):
    return blocks_p.bind(*xs, program=program), [None] * len(program.outs)
  # Which results follow from the batch, and on which axis, may differ by rank.
  avals = [
    a if d is None else core.unmapped_aval(axis.size, d, a)
    for a, d in zip(program.jaxpr.in_avals, dims, strict=True)
  ]
  f = jax.vmap(program, tuple(dims), axis_name=axis.name)
  with scope.entered(None):
    jaxpr = jax.make_jaxpr(f)(*avals)
  ins = tuple(map(Layout.with_axis, program.ins, dims))
  derived = Program(jaxpr, ins, tuple(its.with_axis(0) for its in program.outs))
  return blocks_p.bind(*xs, program=derived), [0] * len(program.outs)


ad.primitive_jvps[blocks_p] = _jvp
ad.primitive_transposes[blocks_p] = _transpose
batching.fancy_primitive_batchers[blocks_p] = _batch
