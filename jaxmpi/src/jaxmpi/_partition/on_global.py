"""Calls a function of whole arrays on the blocks that the ranks hold."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxmpi._core.dispatch import run
from jaxmpi._core.packing import PyTree
from jaxmpi._core.primitive import Chain, mpi_effect
from jaxmpi._core.site import Site, call_site
from jaxmpi._domains import specs
from jaxmpi._domains.specs import Spec
from jaxmpi._ops import shared
from jaxmpi._ops.collective import collective
from jaxmpi._partition import digests, programs, scope
from jaxmpi._partition.layouts import LOCAL, SHARED, Layout
from jaxmpi._partition.partitioner import Declared
from jaxmpi._partition.programs import Leaves, Program, pick
from jaxmpi._partition.whole import Call, whole_p


def on_global(
  f: Callable[..., Any], in_specs: PyTree, out_specs: PyTree
) -> Callable[..., Any]:
  """Turns a function of whole arrays into one of this rank's blocks.

  All ranks call the result. `f` is written as for one process, and may be any
  library's. Nothing in it needs `from_shared`, and it sends messages of its own
  only through `on_blocks`. A step that must gather an array warns once.

  Args:
    f: the function of whole arrays. What it captures is shared.
    in_specs: a prefix of its arguments, of `Blocks`, `Grid` and `None`. `None`
      means shared: each rank has a copy of one value.
    out_specs: the same for its result.
  """

  @functools.wraps(f)
  def call(*args: Any) -> Any:
    site = call_site("on_global", None)
    given = [
      *specs.given(site, in_specs, "in_specs"),
      *specs.given(site, out_specs, "out_specs"),
    ]
    operands = Leaves.of_arguments(site, args, in_specs)
    avals, ins = operands.across(are_blocks=True)
    inside = scope.Scope(outside=scope.traces())
    found: list[Any] = []
    inside.specs += filter(None, given)

    def flat(anchor: Any, *xs: Any) -> list[Any]:
      inside.anchor = anchor
      with scope.entered(inside):
        result = f(*operands.rebuild(xs))
      inside.anchor = None
      results = Leaves(site, result, out_specs, "the result", "out_specs")
      found.extend([results, results.across(are_blocks=False)[1]])
      return results.arrays

    anchor = np.zeros(0, np.float32)
    jaxpr = jax.make_jaxpr(flat)(anchor, *avals)
    results, outs = found
    site = call_site("on_global", specs.common_comm(site, inside.specs), True)
    if mpi_effect in jaxpr.effects:
      expected = "its function to send messages only through on_blocks"
      advice = (
        "On whole arrays, use jnp.sum and the like. None needs from_shared."
      )
      raise ValueError(
        site.fault(expected, "a call of jaxmpi's outside one", advice)
      )
    jaxpr, captured = programs.closed(site, jaxpr)
    kinds = [LOCAL if id(x) in inside.captured else SHARED for x in captured]
    program = Program(jaxpr, (LOCAL, *ins, *kinds), tuple(outs))

    copies = pick(operands.arrays, [spec is None for spec in operands.specs])
    copies += pick(captured, [kind == SHARED for kind in kinds])
    context = f"with the program and specs {digests.digest(program)}"
    run(site._replace(context=context), None, _compare, copies)
    _, *ys = whole_p.bind(
      lax.create_token(),
      anchor,
      *operands.arrays,
      *captured,
      program=program,
      site=site,
      call=Call(_declared(inside.specs)),
    )
    return results.rebuild(
      map(functools.partial(_checked, site), ys, results.specs)
    )

  return call


def _declared(every: Sequence[Spec]) -> Declared:
  return tuple(
    (spec.shape, Layout.from_spec(spec, tuple(range(len(spec.shape)))))
    for spec in dict.fromkeys(every)
  )


def _compare(chain: Chain, copies: list[Any]) -> None:
  """Has the checks compare the site, and the shared operands."""
  collective(chain, None, shared.Compare((), 0))
  shared.require_equal(chain, copies)


def _checked(site: Site, y: Any, spec: Spec | None) -> Any:
  if spec is None and programs.is_float(jax.typeof(y)):
    return run(site, None, collective, y, op=shared.StillShared())
  return y
