"""The function that `on_global` or `on_blocks` holds, and how it is traced."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters import ad

from jaxmpi._core.packing import PyTree
from jaxmpi._core.site import Site
from jaxmpi._domains import specs
from jaxmpi._domains.specs import Spec
from jaxmpi._partition.layouts import SHARED, Layout
from jaxmpi._runtime import jax_internals

type Mask = Sequence[bool]


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
  """A jaxpr, with the layouts of its operands and results.

  JAX does not look inside it, so the primitive says which effects it has.
  """

  jaxpr: core.Jaxpr
  ins: tuple[Layout, ...]
  outs: tuple[Layout, ...]
  derived: dict[Any, Any] = dataclasses.field(default_factory=dict, repr=False)

  def __repr__(self) -> str:
    return repr(self.jaxpr)

  def __call__(self, *xs: Any) -> list[Any]:
    results: list[Any] = core.jaxpr_as_fun(self.jaxpr)(*xs)
    return results

  @property
  def effects(self) -> set[core.Effect]:
    return set(self.jaxpr.effects) - {jax_internals.ref_effect}

  def cached[T](self, key: Any, make: Callable[[], T]) -> T:
    if key not in self.derived:
      self.derived[key] = make()
    result: T = self.derived[key]
    return result

  def batched(
    self, axis: Any, dims: Sequence[int | None]
  ) -> tuple["Program", Sequence[int | None]]:
    jaxpr, out_dims = jax_internals.batch_jaxpr2(self.jaxpr, axis, tuple(dims))
    ins = tuple(map(Layout.with_axis, self.ins, dims))
    return Program(
      jaxpr, ins, tuple(map(Layout.with_axis, self.outs, out_dims))
    ), out_dims

  def transposed(self, linear: Mask, given: Mask) -> "Program":
    """Takes the other operands, then the cotangents of the `given` results."""
    known, avals = (
      pick(self.jaxpr.in_avals, opposite(linear)),
      self.jaxpr.in_avals,
    )

    def pull_back(*xs: Any) -> Any:
      f = lambda *ys: pick(self(*merge(linear, ys, xs[: len(known)])), given)
      return jax.linear_transpose(f, *pick(avals, linear))(
        list(xs[len(known) :])
      )

    return self.with_transpose(pull_back, linear, given)

  def with_transpose(
    self, pull_back: Any, linear: Mask, given: Mask
  ) -> "Program":
    rest = opposite(linear)
    avals = pick(self.jaxpr.in_avals, rest) + pick(self.jaxpr.out_avals, given)
    ins = *pick(self.ins, rest), *pick(self.outs, given)
    jaxpr = jax.make_jaxpr(pull_back)(*avals)
    return Program(jaxpr, ins, tuple(pick(self.ins, linear)))


def pick[T](items: Iterable[T], mask: Mask) -> list[T]:
  return [item for item, chosen in zip(items, mask, strict=True) if chosen]


def opposite(mask: Mask) -> list[bool]:
  return [not chosen for chosen in mask]


def merge(mask: Mask, picked: Iterable[Any], rest: Iterable[Any]) -> list[Any]:
  sources = iter(rest), iter(picked)
  return [next(sources[bool(chosen)]) for chosen in mask]


def is_float(aval: Any) -> bool:
  return hasattr(aval, "dtype") and jnp.issubdtype(aval.dtype, jnp.inexact)


def is_nonzero(tangent: Any) -> bool:
  return type(tangent) is not ad.Zero and is_float(jax.typeof(tangent))


def tangents(mask: Mask, picked: Iterable[Any], ys: Sequence[Any]) -> list[Any]:
  zeros = [ad.Zero(jax.typeof(y).to_tangent_aval()) for y in ys]
  return merge(mask, picked, pick(zeros, opposite(mask)))


class Leaves:
  """The arrays of a pytree, with their specs. Other leaves are passed on."""

  def __init__(
    self, site: Site, tree: PyTree, prefix: PyTree, name: str, specs_name: str
  ) -> None:
    self._leaves, self._tree = jax.tree.flatten(tree)
    every = specs.for_leaves(site, prefix, tree, specs_name)
    places = specs.places(tree, name)
    for leaf, place in zip(self._leaves, places, strict=True):
      if isinstance(leaf, jax.Ref):
        raise TypeError(site.fault("arrays", f"a Ref at {place}"))
    self._mask = [
      isinstance(leaf, jax.Array | np.ndarray | np.generic)
      or (spec is not None and isinstance(leaf, int | float | complex))
      for leaf, spec in zip(self._leaves, every, strict=True)
    ]
    self.arrays = pick(self._leaves, self._mask)
    self.specs: list[Spec | None] = pick(every, self._mask)
    self._site, self._places = site, pick(places, self._mask)

  @classmethod
  def of_arguments(
    cls, site: Site, args: tuple[Any, ...], prefix: PyTree
  ) -> "Leaves":
    if len(args) == 1 and not (type(prefix) is tuple and len(prefix) == 1):
      prefix = (prefix,)
    elif isinstance(prefix, list):
      prefix = tuple(prefix)
    return cls(site, args, prefix, "args", "in_specs")

  def rebuild(self, arrays: Iterable[Any]) -> PyTree:
    others = pick(self._leaves, opposite(self._mask))
    return jax.tree.unflatten(self._tree, merge(self._mask, arrays, others))

  def across(self, are_blocks: bool) -> tuple[list[Any], list[Layout]]:
    """Checks the arrays. Gives their types on the other side, and layouts."""
    avals, layouts = [], []
    for x, spec, place in zip(
      self.arrays, self.specs, self._places, strict=True
    ):
      aval: Any = jax.typeof(x)
      layout = SHARED
      if spec is not None:
        here, there = spec.block_shape, spec.shape
        here, there = (here, there) if are_blocks else (there, here)
        what = "this rank's block" if are_blocks else "the whole"
        axes = specs.require_lengths(
          self._site, spec, aval.shape, here, what, place
        )
        shape = specs.with_lengths(aval.shape, axes, there)
        aval, layout = (
          aval.update(shape=shape, weak_type=False),
          Layout.from_spec(spec, axes),
        )
      avals.append(aval)
      layouts.append(layout)
    return avals, layouts


def closed(site: Site, jaxpr: core.Jaxpr) -> tuple[core.Jaxpr, list[Any]]:
  """Makes the tracers that a function has captured its last operands."""
  for const in jaxpr.consts:
    if isinstance(jax.typeof(const), jax.ref.AbstractRef):
      advice = "Pass its value, and write the result back."
      raise TypeError(
        site.fault("a function of arrays", "one that captures a Ref", advice)
      )
  traced = [isinstance(const, jax.core.Tracer) for const in jaxpr.consts]
  if not any(traced):
    return jaxpr, []
  fixed = opposite(traced)
  return jaxpr.replace(
    constvars=pick(jaxpr.constvars, fixed),
    consts=pick(jaxpr.consts, fixed),
    invars=[*jaxpr.invars, *pick(jaxpr.constvars, traced)],
    debug_info=jaxpr.debug_info.with_unknown_names(),
  ), pick(jaxpr.consts, traced)
