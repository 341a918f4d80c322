"""All that jaxmpi takes from JAX's private modules, and from the fork."""

import functools

import jax
from jax.interpreters import ad

if not hasattr(ad, "linear_map_hooks"):
  raise ImportError(
    f"jaxmpi needs the patched JAX, but found stock JAX {jax.__version__} in "
    f"{jax.__path__[0]}. Stock JAX drops the derivative messages that other "
    "ranks wait for. In a checkout of jaxmpi's repository, run `make wheel` "
    "and then `pip install dist/*.whl`, or run `pip install git+URL` with the "
    "repository's URL."
  )

from jax._src import effects, ordered_dispatch
from jax._src.ad_checkpoint import remat_p
from jax._src.config import int_state, while_loop_states
from jax._src.core import Primitive, Trace, positional_effects, trace_ctx
from jax._src.core import array_ref_effect as ref_effect
from jax._src.dispatch import runtime_tokens, simple_impl
from jax._src.dtypes import itemsize_bits
from jax._src.interpreters.ad import (
  ValAccum,
  backward_pass3,
  fancy_transposes,
  zero_jvp,
)
from jax._src.interpreters.ad_active import (
  effects_of,
  token_operand_rules,
  with_token_input,
)
from jax._src.interpreters.ad_maybe_zero import either, live_of, value_of
from jax._src.interpreters.ad_tokens import link_p
from jax._src.interpreters.batching import (
  BatchTracer,
  batch_jaxpr2,
  broadcast_batcher,
  vectorized_batcher,
)
from jax._src.interpreters.mlir import _lowerings as lowerings
from jax._src.interpreters.mlir import (
  _platform_specific_lowerings as platform_lowerings,
)
from jax._src.interpreters.mlir import reshape as lower_reshape
from jax._src.interpreters.partial_eval import (
  DynamicJaxprTrace,
  JaxprTracer,
  dce_jaxpr_consts,
  partial_eval_jaxpr_custom_rules,
)
from jax._src.lax.control_flow.live_rows import is_needed as has_visible_effects
from jax._src.lax.control_flow.loops import (
  _without_residuals as without_residuals,
)
from jax._src.lax.control_flow.while_transpose import LinearLoop
from jax._src.linear_util import transformation2
from jax._src.random.prng import random_bits_impl_base
from jax._src.source_info_util import user_frame, user_frames
from jax._src.state import discharge
from jax._src.state.discharge import discharge_state
from jax._src.thread_tokens import pending_on_any_thread
from jax.interpreters.ad import always_active

__all__ = [
  "BatchTracer",
  "DynamicJaxprTrace",
  "JaxprTracer",
  "LinearLoop",
  "Trace",
  "ValAccum",
  "always_active",
  "backward_pass3",
  "batch_jaxpr2",
  "broadcast_batcher",
  "dce_jaxpr_consts",
  "discharge_state",
  "effects_of",
  "either",
  "has_transpose",
  "has_visible_effects",
  "int_state",
  "is_eager",
  "itemsize_bits",
  "link_p",
  "live_of",
  "lower_reshape",
  "lowerings",
  "partial_eval_jaxpr_custom_rules",
  "pending_on_any_thread",
  "platform_lowerings",
  "positional_effects",
  "random_bits_impl_base",
  "ref_effect",
  "register_call_discharge",
  "register_ordered_effect",
  "remat_p",
  "runtime_tokens",
  "simple_impl",
  "token_operand_rules",
  "transformation2",
  "user_frame",
  "user_frames",
  "value_of",
  "vectorized_batcher",
  "while_loop_states",
  "with_token_input",
  "without_residuals",
  "zero_jvp",
]


def is_eager() -> bool:
  """Whether a call runs now, outside every transformation."""
  return trace_ctx.is_top_level()


def has_transpose(primitive: Primitive) -> bool:
  return primitive in ad.primitive_transposes or primitive in fancy_transposes


def register_call_discharge(primitive: Primitive) -> None:
  """Lets a primitive that evaluates its `call_jaxpr` take Refs."""
  rule = functools.partial(discharge._eval_jaxpr_discharge_rule, primitive)
  discharge.register_discharge_rule(primitive)(rule)


def register_ordered_effect(effect_type: type[effects.Effect]) -> None:
  """Makes an effect ordered, and allows it under every transformation."""
  for registry in (
    effects.ordered_effects,
    effects.lowerable_effects,
    effects.control_flow_allowed_effects,
    effects.custom_derivatives_allowed_effects,
    effects.remat_allowed_effects,
    ordered_dispatch.direct_effects,
  ):
    registry.add_type(effect_type)
