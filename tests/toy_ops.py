"""Linear operations that run on the host and log each call.

`Op(x, token)` computes `MATRIX @ x`. The matrix is not symmetric, so a missed
transposition changes the numbers. The tangent of the call "a" is logged as
"a'", and the transpose of that as "aT".

This module imports on stock JAX too, where nothing is always active.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax._src import effects
from jax.extend import core
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import ad, batching, mlir

MATRIX = np.array([[0.5, 0.25, 0], [0, -0.5, 0.25], [0.75, 0, 0.25]])
_log = []


class Ordered(effects.Effect):
  pass


ORDERED = Ordered()
for _types in (
  effects.ordered_effects,
  effects.lowerable_effects,
  effects.control_flow_allowed_effects,
  effects.remat_allowed_effects,
  effects.custom_derivatives_allowed_effects,
):
  _types.add_type(Ordered)


def take_log(*results):
  """Waits for `results` and all effects, and empties the log."""
  jax.block_until_ready(results)
  jax.effects_barrier()
  labels, _log[:] = " ".join(_log), []
  return labels


def transposed_label(label):
  return label.removesuffix("'") + "T"


@dataclasses.dataclass(frozen=True)
class Op:
  label: str
  ordered: bool = False
  active: bool = False
  # Whether the JVP rule threads the primal token through its tangent call.
  one_chain: bool = False
  transposed: bool = False

  def __call__(self, x, token=None):
    """Returns `(y, token)`, or `y` alone if it is given no token."""
    if token is not None:
      return tuple(op_p.bind(x, token, op=self))
    tokens = [lax.create_token()] if self.active else []
    return op_p.bind(x, *tokens, op=self)[0]

  @property
  def tangent(self):
    return dataclasses.replace(self, label=self.label + "'")

  @property
  def T(self):
    return dataclasses.replace(
      self, label=transposed_label(self.label), transposed=not self.transposed
    )


def ordered(label):
  return Op(label, ordered=True)


def active(label):
  """An operation as an MPI library would declare it."""
  return Op(label, ordered=True, active=True)


op_p = core.Primitive("toy_op")
op_p.multiple_results = True


@functools.cache
def _compiled(op):
  return jax.jit(lambda *args: op_p.bind(*args, op=op))


@op_p.def_impl
def _impl(*args, op):
  with jax.disable_jit(False):
    return jax.block_until_ready(_compiled(op)(*args))


@op_p.def_effectful_abstract_eval
def _abstract_eval(x, *tokens, op):
  declared = {ORDERED} if op.ordered else set()
  if op.active and hasattr(ad, "always_active"):
    declared.add(ad.always_active)
  return [x.update(weak_type=False), *tokens], declared


def _lowering(ctx, x, *tokens, op):
  def run(x):
    _log.append(op.label)
    return [(x @ (MATRIX if op.transposed else MATRIX.T)).astype(x.dtype)]

  waits = [*tokens, *([ctx.tokens_in.get(ORDERED)] if op.ordered else [])]
  arrays = ctx.replace(avals_in=ctx.avals_in[:1], avals_out=ctx.avals_out[:1])
  (y,), token, _ = mlir.emit_python_callback(
    arrays,
    run,
    stablehlo.after_all(waits),
    [x],
    arrays.avals_in,
    arrays.avals_out,
    has_side_effect=True,
  )
  token.owner.attributes["label"] = mlir.ir.StringAttr.get(op.label)
  if op.ordered:
    ctx.set_tokens_out(
      ctx.tokens_in.update_tokens(mlir.TokenSet({ORDERED: token}))
    )
  # Stock JAX aborts if a program returns the effect's token as a result too.
  distinct = lambda: stablehlo.after_all([token, stablehlo.create_token()])
  return [y, *(distinct() for _ in tokens)]


def _jvp(primals, tangents, *, op):
  out = op_p.bind(*primals, op=op)
  if op.one_chain and len(out) == 2:
    dy, token = op.tangent(tangents[0], out[1])
    return (out[0], token), (dy, ad.Zero(jax.typeof(token)))
  return out, op_p.bind(*tangents, op=op.tangent)


def _transpose(cts, x, *tokens, op):
  ct = cts[0] if tokens else ad.instantiate_zeros(cts[0])
  return op_p.bind(ct, *tokens, op=op.T)


def _batch(axis, args, dims, *, op):
  (x, *tokens), dim = args, dims[0]
  if dim is not None:
    x = jnp.moveaxis(x, dim, 0)
  elif op.active:  # A peer's operand may be batched.
    x = jnp.broadcast_to(x, (axis.size, *x.shape))
  out_dim = None if dim is None and not op.active else 0
  return op_p.bind(x, *tokens, op=op), [out_dim, *dims[1:]]


mlir.register_lowering(op_p, _lowering)
ad.primitive_jvps[op_p] = _jvp
ad.primitive_transposes[op_p] = _transpose
batching.fancy_primitive_batchers[op_p] = _batch


def with_custom_jvp(op):
  """`op` behind a custom_jvp rule that logs the same calls."""
  f = jax.custom_jvp(lambda *args: op(*args))
  f.defjvp(lambda primals, tangents: (f(*primals), op.tangent(*tangents)))
  return f


def with_custom_vjp(op):
  """`op` behind a custom_vjp rule that logs the same calls."""
  f = jax.custom_vjp(lambda *args: op(*args))
  f.defvjp(
    lambda *args: (op(*args), None),
    lambda _, ct: op.T(*ct) if isinstance(ct, tuple) else (op.T(ct),),
  )
  return f


def must_follow(f, *args):
  """Maps each call in `jit(f)` to the calls that XLA has to run before it.

  A run can show the right order by luck; the lowered program cannot. This
  follows calls, but not loops or branches.
  """
  module = jax.jit(f).lower(*args).compiler_ir()
  bodies = {
    function.sym_name.value: function.regions[0].blocks[0]
    for function in module.body.operations
  }
  earlier = {}

  def run(body, inputs):
    needs = dict(zip(body.arguments, inputs, strict=True))
    for op in body.operations:
      inputs = [needs[value] for value in op.operands]
      outputs = [set().union(*inputs)] * len(op.results)
      if "callee" in op.attributes:
        outputs = run(bodies[op.attributes["callee"].value], inputs)
      elif "call_target_name" in op.attributes:
        name = "label" if "label" in op.attributes else "call_target_name"
        label = op.attributes[name].value
        earlier[label] = outputs[0]
        outputs = [outputs[0] | {label}] * len(op.results)
      needs.update(zip(op.results, outputs, strict=True))
    return inputs  # those of the return operation

  run(bodies["main"], [set()] * len(bodies["main"].arguments))
  return earlier
