"""Reverse mode through a `while_loop` that communicates, inside `checkpoint`.

Such a loop cannot save anything for each step, not even the ids of its
messages. So the backward pass runs steps again, from a few states that it
holds, and they send new messages. All ranks follow one schedule, which depends
only on the number of steps and of states.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core
from jax.extend.core.primitives import while_p
from jax.interpreters import ad, batching, mlir
from jax.interpreters import partial_eval as pe

from jaxmpi._core.primitive import Chain, callers, mpi_effect, mpi_p
from jaxmpi._core.site import Contents, Site
from jaxmpi._ops.shared import Compare
from jaxmpi._runtime import jax_internals
from jaxmpi._runtime.communicators import Communicator
from jaxmpi._runtime.wire import Role
from jaxmpi._transforms import rewriting
from jaxmpi._transforms.checkpoint import Replaying, checkpoint

_OURS = {mpi_effect, jax_internals.always_active}


def register() -> None:
  rules = jax_internals.partial_eval_jaxpr_custom_rules
  rules[while_p] = functools.partial(_partial_eval, rules[while_p])
  pe.custom_partial_eval_rules[while_p] = functools.partial(
    _outside_checkpoint, pe.custom_partial_eval_rules[while_p]
  )


def _communicates(body: core.Jaxpr) -> bool:
  return _OURS <= set(body.effects)


def _refusal() -> Exception:
  return NotImplementedError(
    "A lax.while_loop that communicates supports neither linearize nor reverse "
    "mode outside jaxmpi.checkpoint, as the backward pass must send its "
    "messages again. If all ranks take the same steps, put the loop inside "
    "jaxmpi.checkpoint. Or use lax.scan, custom_linear_solve, a custom_vjp or "
    "jaxmpi.stop_gradient."
  )


def _outside_checkpoint(
  jaxs_rule: Callable[..., Any], trace: Any, *tracers: Any, **params: Any
) -> Any:
  if _communicates(params["body_jaxpr"]):
    if not all(tracer.is_known() for tracer in tracers):
      raise _refusal()
  return jaxs_rule(trace, *tracers, **params)


def _partial_eval(
  jaxs_rule: Callable[..., Any],
  policy: Callable[..., Any],
  unknown: Sequence[bool],
  staged: Sequence[bool],
  eqn: core.JaxprEqn,
) -> Any:
  """Splits the JVP of a loop into the loop itself, and one to transpose."""
  if not (any(unknown) and _communicates(eqn.params["body_jaxpr"])):
    return jaxs_rule(policy, unknown, staged, eqn)
  if not isinstance(policy, Replaying):
    raise _refusal()
  if any(isinstance(v.aval, jax.ref.AbstractRef) for v in eqn.invars):
    raise NotImplementedError(
      "jaxmpi.checkpoint cannot replay a lax.while_loop that communicates and "
      "uses a Ref from outside its body. Carry the Ref's value instead."
    )
  eqn = rewriting.inside(eqn, _looped)
  loop = jax_internals.LinearLoop(
    [
      ad.UndefinedPrimal(v.aval) if linear else v
      for v, linear in zip(eqn.invars, unknown, strict=True)
    ],
    **eqn.params,
  )
  results = list(zip(eqn.outvars, loop.linear, strict=True))
  forward = eqn.replace(
    invars=[*loop.cond_consts, *loop.consts, *loop.first],
    outvars=[v for v, linear in results if not linear],
    params={
      "cond_jaxpr": loop.test,
      "cond_nconsts": len(loop.cond_consts),
      "body_jaxpr": jax_internals.without_residuals(
        loop.forward, len(loop.forward.outvars) - len(loop.first)
      ),
      "body_nconsts": len(loop.consts),
    },
  )
  backward = rewriting.inside(eqn, _replayed).replace(
    primitive=_linear_while_p,
    outvars=[v if linear else core.Var(v.aval) for v, linear in results],
  )
  saved = [v for v, has in zip(eqn.invars, staged, strict=True) if not has]
  return _checkpointed(forward), backward, loop.linear, loop.linear, saved


def _checkpointed(loop: core.JaxprEqn) -> core.JaxprEqn:
  """The same loop, ready to be differentiated again."""
  run = functools.partial(while_p.bind, **loop.params)
  avals = [v.aval for v in loop.invars]
  (eqn,) = jax.make_jaxpr(checkpoint(run, prevent_cse=False))(*avals).eqns
  return loop.replace(
    primitive=eqn.primitive, params=eqn.params, effects=eqn.effects
  )


def _with_site(eqn: core.JaxprEqn, **changes: Any) -> core.JaxprEqn:
  site = eqn.params["site"]._replace(**changes)
  return eqn.replace(params=eqn.params | {"site": site})


def _looped(eqn: core.JaxprEqn, is_used: bool) -> core.JaxprEqn:
  if eqn.primitive is while_p and _communicates(eqn.params["body_jaxpr"]):
    return _checkpointed(eqn)
  return _with_site(eqn, looped=True) if eqn.primitive is mpi_p else eqn


def _replayed(eqn: core.JaxprEqn, is_used: bool) -> core.JaxprEqn | None:
  if eqn.primitive is mpi_p:
    return _with_site(eqn, role=eqn.params["site"].role or Role.REPLAY)
  return rewriting.silenced(eqn, is_used)


def _transpose(cts: Sequence[Any], *args: Any, **params: Any) -> list[Any]:
  loop = jax_internals.LinearLoop(args, **params)
  count = loop.count()
  for comm in dict.fromkeys(_communicators(params["body_jaxpr"])):
    _compare_schedules(comm, count)
  return loop.pull_back(cts, count)


def _communicators(jaxpr: core.Jaxpr) -> Iterator[Communicator]:
  for eqn in jaxpr.eqns:
    if eqn.primitive in callers:
      yield eqn.params["site"].comm
    for inner in core.jaxprs_in_params(eqn.params):
      yield from _communicators(inner)


def _compare_schedules(comm: Communicator, count: Array) -> None:
  """On different schedules, a replay would get another step's message."""
  numbers = jnp.stack([count, np.int32(jax_internals.while_loop_states.value)])
  digits = jnp.ravel(
    numbers[:, None] >> np.arange(0, 32, 8, dtype=np.int32) & 255
  )
  sizes = (1,) * len(digits)
  text = "the number of steps of a while_loop, and jax_while_loop_states"
  contents = Contents(text, np.dtype(np.float32), sizes)
  site = Site("checkpoint", comm, role=Role.BACKWARD, contents=contents)
  chain = Chain(site, jax.lax.create_token())
  chain(Compare(sizes, bits=12), digits[None].astype(np.float32))


# A `while_p` that partial evaluation leaves whole, for `_transpose`.
_linear_while_p = core.Primitive("mpi_linear_while")
_linear_while_p.multiple_results = True
_linear_while_p.def_impl(while_p.bind)
_linear_while_p.def_effectful_abstract_eval(while_p.abstract_eval)
ad.primitive_transposes[_linear_while_p] = _transpose
_rules: Any
for _rules in (
  ad.primitive_jvps,
  batching.fancy_primitive_batchers,
  jax_internals.token_operand_rules,
):
  _rules[_linear_while_p] = _rules[while_p]
mlir.register_lowering(
  _linear_while_p, mlir.lower_fun(while_p.bind), cacheable=False
)
