"""The primitive of `on_global`, which holds a program of whole arrays.

That program is differentiated and batched as it is, so the rules of libraries
apply. It is partitioned only when it is lowered.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jaxmpi._core.primitive import callers, mpi_effect
from jaxmpi._core.site import Site
from jaxmpi._partition import gathers, partitioner, programs, scope
from jaxmpi._partition import rules as rules
from jaxmpi._partition.layouts import LOCAL, SHARED, Layout
from jaxmpi._partition.partitioner import Declared, Partitioner
from jaxmpi._partition.programs import Program, merge, opposite, pick
from jaxmpi._partition.values import Value
from jaxmpi._runtime import jax_internals
from jaxmpi._transforms import checkpoint, jacobians


@dataclasses.dataclass(frozen=True)
class Call:
  """What the primitive knows beside its program. It takes a token first."""

  declared: Declared
  # If it is a derivative: how many operands come before the linear ones.
  residuals: int = 0
  is_tangent: bool = False
  idle_replay: bool = False  # See _transforms/checkpoint.py.

  def __repr__(self) -> str:
    return f"residuals={self.residuals}"


whole_p = core.Primitive("on_global")
whole_p.multiple_results = True
jax_internals.simple_impl(whole_p)
callers.add(whole_p)


@whole_p.def_effectful_abstract_eval
def _abstract_eval(
  token: Any, *avals: Any, program: Program, site: Site, call: Call
) -> tuple[list[Any], set[core.Effect]]:
  blocks = [
    _block_aval(site, aval, layout)
    for aval, layout in zip(program.jaxpr.out_avals, program.outs, strict=True)
  ]
  effects = program.effects | {mpi_effect, jax_internals.always_active}
  return [token, *blocks], effects


def _block_aval(site: Site, aval: Any, layout: Layout) -> Any:
  if not layout.cuts:
    return aval
  shape = layout.block_shape(aval.shape, site.comm.rank)
  return aval.update(shape=shape, weak_type=False)


def _partitioned(
  site: Site,
  call: Call,
  jaxpr: core.Jaxpr,
  ins: Sequence[Layout],
  outs: Sequence[Layout | None],
) -> tuple[core.Jaxpr, tuple[Layout, ...], list[gathers.Gather]]:
  """This rank's program, and the layouts of its results. None is for any."""
  p = Partitioner(site, call.declared)
  found: list[Any] = []

  def run(*xs: Any) -> list[Any]:
    args = [
      Value(
        aval,
        x,
        SHARED if layout == LOCAL else layout,
        exact=not programs.is_float(aval),
      )
      for aval, x, layout in zip(jaxpr.in_avals, xs, ins, strict=True)
    ]
    results = [*map(p.made, p.evaluate(partitioner.pruned(jaxpr), args), outs)]
    found.extend(value.layout for value in results)
    return [value.block for value in results]

  blocks = map(functools.partial(_block_aval, site), jaxpr.in_avals, ins)
  with scope.entered(scope.Scope()):
    return jax.make_jaxpr(run)(*blocks), tuple(found), p.gathers


def _run(
  token: Any, *xs: Any, program: Program, site: Site, call: Call
) -> list[Any]:
  jaxpr, _, found = program.cached(
    "partitioned",
    lambda: _partitioned(site, call, program.jaxpr, program.ins, program.outs),
  )
  gathers.report(found)
  ys = core.jaxpr_as_fun(jaxpr)(*xs)
  return [lax.after_all(token), *ys]


mlir.register_lowering(whole_p, mlir.lower_fun(_run), cacheable=False)


def _is_forced(program: Program, call: Call) -> list[bool]:
  """Which operands are transformed whatever they are here, as a peer's may be.

  Those are the blocks, and the anchor. Ranks treat a shared value alike.
  """
  return [
    i >= call.residuals
    and (bool(layout.cuts) or (layout == LOCAL and not aval.size))
    for i, (aval, layout) in enumerate(zip(program.jaxpr.in_avals, program.ins))
  ]


def _linearized(
  program: Program, site: Site, call: Call, moved: Sequence[bool]
) -> tuple[Program, Program, list[bool]]:
  """The forward program, the linear one, and which results have a tangent."""
  avals, count = program.jaxpr.in_avals, len(program.outs)
  floats, trees = [*map(programs.is_float, program.jaxpr.out_avals)], []

  def forward(*xs: Any) -> list[Any]:
    def f(*some: Any) -> tuple[list[Any], list[Any]]:
      ys = program(*merge(moved, some, pick(xs, opposite(moved))))
      return pick(ys, floats), ys

    _, linear, ys = jax.linearize(f, *pick(xs, moved), has_aux=True)
    residuals, tree = jax.tree.flatten(linear)
    trees.append(tree)
    return [*ys, *residuals]

  def tangent(*xs: Any) -> Any:
    return jax.tree.unflatten(trees[0], xs[: len(saved)])(*xs[len(saved) :])

  with scope.entered(scope.Scope()):
    first = jax.make_jaxpr(forward)(*avals)
    saved = first.out_avals[count:]
    second = jax.make_jaxpr(tangent)(*saved, *pick(avals, moved))
  live = _depends(second, second.invars[len(saved) :])
  second = second.replace(outvars=pick(second.outvars, live))
  has_tangent = merge(floats, live, [False] * count)

  outs = [*program.outs, *[None] * len(saved)]
  partitioned = _partitioned(site, call, first, program.ins, outs)
  layouts = partitioned[1]
  ins = *layouts[count:], *pick(program.ins, moved)
  return (
    Program(first, program.ins, layouts, {"partitioned": partitioned}),
    Program(second, ins, tuple(pick(program.outs, has_tangent))),
    has_tangent,
  )


def _depends(jaxpr: core.Jaxpr, inputs: Sequence[core.Var]) -> list[bool]:
  reached = set(map(id, inputs))
  for eqn in jaxpr.eqns:
    if not reached.isdisjoint(map(id, eqn.invars)):
      reached.update(map(id, eqn.outvars))
  return [id(v) in reached for v in jaxpr.outvars]


def _jvp(
  primals: Sequence[Any],
  tangents: Sequence[Any],
  *,
  program: Program,
  site: Site,
  call: Call,
) -> tuple[list[Any], list[Any]]:
  (token, *xs), (dtoken, *dxs) = primals, tangents
  moved = tuple(
    programs.is_float(jax.typeof(x)) and (forced or programs.is_nonzero(dx))
    for x, dx, forced in zip(xs, dxs, _is_forced(program, call), strict=True)
  )
  forward, linear, has_tangent = program.cached(
    ("jvp", moved), lambda: _linearized(program, site, call, moved)
  )
  site = site._replace(order=site.order + 1)
  same = Call(call.declared, call.residuals)
  token, *ys = whole_p.bind(token, *xs, program=forward, site=site, call=same)
  ys, residuals = ys[: len(program.outs)], ys[len(program.outs) :]
  dtoken, *dys = whole_p.bind(
    dtoken,
    *residuals,
    *map(ad.instantiate_zeros, pick(dxs, moved)),
    program=linear,
    site=site,
    call=Call(call.declared, len(residuals), is_tangent=True),
  )
  return [token, *ys], [dtoken, *programs.tangents(has_tangent, dys, ys)]


def _backward_pass(
  program: Program, linear: Sequence[bool], given: Sequence[bool]
) -> Program:
  """For a program that linearization gave, which needs no more splitting."""
  jaxpr, count = program.jaxpr, linear.count(False)

  def pull_back(*xs: Any) -> list[Any]:
    zeros = [ad.Zero(aval.to_tangent_aval()) for aval in jaxpr.out_avals]
    cts = merge(given, xs[count:], pick(zeros, opposite(given)))
    sums = [jax_internals.ValAccum(aval) for aval in jaxpr.in_avals[count:]]
    jax_internals.backward_pass3(
      jaxpr, False, jaxpr.consts, [*xs[:count], *sums], cts
    )
    return [ad.instantiate_zeros(total.freeze()) for total in sums]

  return program.with_transpose(pull_back, linear, given)


def _transpose(
  cts: Sequence[Any],
  token: Any,
  *xs: Any,
  program: Program,
  site: Site,
  call: Call,
) -> list[Any]:
  wanted = [*map(ad.is_undefined_primal, xs)]
  linear = tuple(
    (call.is_tangent and i >= call.residuals) or its
    for i, its in enumerate(wanted)
  )
  given = tuple(
    programs.is_float(aval) and (bool(layout.cuts) or programs.is_nonzero(ct))
    for aval, layout, ct in zip(program.jaxpr.out_avals, program.outs, cts[1:])
  )
  make = functools.partial(
    _backward_pass if call.is_tangent else Program.transposed,
    program,
    linear,
    given,
  )
  with scope.entered(scope.Scope()):
    derived = program.cached((linear, given), make)
  token, *dxs = whole_p.bind(
    ad.instantiate_zeros(cts[0]),
    *pick(xs, opposite(linear)),
    *map(ad.instantiate_zeros, pick(cts[1:], given)),
    program=derived,
    site=site,
    call=Call(call.declared, linear.count(False)),
  )
  every = merge(linear, dxs, [None] * len(xs))
  return [token, *(dx if its else None for dx, its in zip(every, wanted))]


def _batch(
  axis: Any,
  args: Sequence[Any],
  dims: Sequence[Any],
  *,
  program: Program,
  site: Site,
  call: Call,
) -> tuple[Sequence[Any], list[int | None]]:
  token, *xs = args
  batched = [
    dim is not None or forced
    for dim, forced in zip(dims[1:], _is_forced(program, call))
  ]
  xs = [
    batching.bdim_at_front(x, dim, axis.size) if its else x
    for x, dim, its in zip(xs, dims[1:], batched, strict=True)
  ]
  with scope.entered(scope.Scope()):
    derived, out_dims = program.batched(
      axis, [0 if its else None for its in batched]
    )
  return whole_p.bind(token, *xs, program=derived, site=site, call=call), [
    None,
    *out_dims,
  ]


def _partial_eval(
  policy: Any,
  unknown: Sequence[bool],
  staged: Sequence[bool],
  eqn: core.JaxprEqn,
) -> Any:
  """Only `jaxmpi.checkpoint` reruns it, and only if it has no other effect."""
  yes, no = [True] * len(eqn.outvars), [False] * len(eqn.outvars)
  saved = [v for v, has in zip(eqn.invars, staged, strict=True) if not has]
  call = eqn.params["call"]

  def replay(idle: bool) -> core.JaxprEqn:
    changed = dataclasses.replace(call, idle_replay=idle)
    return eqn.replace(params=eqn.params | {"call": changed})

  is_inner = type(policy) is checkpoint.Replaying
  if any(unknown) or call.idle_replay:
    return None, replay(call.idle_replay and not is_inner), yes, yes, saved
  if not isinstance(
    policy, checkpoint.Replaying
  ) or jax_internals.has_visible_effects(eqn.params["program"].effects):
    return eqn, None, no, no, []
  if is_inner:
    return eqn, eqn, no, yes, saved
  unused = [core.Var(v.aval) for v in eqn.outvars]
  return eqn, replay(idle=True).replace(outvars=unused), no, no, saved


ad.primitive_jvps[whole_p] = _jvp
ad.primitive_transposes[whole_p] = _transpose
batching.fancy_primitive_batchers[whole_p] = _batch
jax_internals.partial_eval_jaxpr_custom_rules[whole_p] = _partial_eval
jacobians.local_operands[whole_p] = lambda eqn: [
  layout != SHARED for layout in eqn.params["program"].ins
]
