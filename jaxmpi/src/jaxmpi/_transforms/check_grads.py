"""Checks distributed derivatives against finite differences."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from mpi4py import MPI

from jaxmpi._core.dispatch import check_arrays
from jaxmpi._core.packing import PyTree
from jaxmpi._core.primitive import has_derivative
from jaxmpi._core.site import call_site
from jaxmpi._ops.all_to_all import allgather

type Vector = list[Array]
type Function = Callable[[Vector], Vector]


def check_grads(
  f: Callable[..., PyTree],
  args: Sequence[PyTree],
  order: int,
  modes: Sequence[str] = ("fwd", "rev"),
  atol: float | None = None,
  rtol: float | None = None,
  eps: float | None = None,
  *,
  comm: MPI.Intracomm | None = None,
) -> None:
  """Checks `f`'s derivatives by finite differences. All ranks must call it.

  Each rank moves its own arguments in a random direction. Forward mode is
  checked on each rank, and reverse mode by a dot product summed over ranks.

  Arguments and results count as local. Pass a shared result through
  `from_shared`, and make a shared argument with `sum_to_shared`.

  Args:
    f: a function of pytrees. Integers, booleans and keys are held fixed.
    args: this rank's arguments.
    order: the highest order of derivative to check.
    modes: "fwd", "rev", or both.
    atol: the absolute error allowed. The default is the differences' rounding.
    rtol: the relative error allowed. The default suits the precision.
    eps: the step. The default suits the precision.
    comm: holds all the ranks with which `f` communicates.

  Raises:
    AssertionError: on every rank, if a derivative is wrong on any.
  """
  site = call_site("check_grads", comm)
  if not isinstance(args, tuple | list):
    raise TypeError(site.fault("a tuple as args", type(args).__name__))
  check_arrays(site, args)
  if site.integer("order", order) < 1:
    raise ValueError(site.fault("an order of at least 1", order))
  if not modes or not set(modes) <= {"fwd", "rev"}:
    raise ValueError(site.fault("modes among ('fwd', 'rev')", repr(modes)))
  leaves, tree = jax.tree.flatten(args)
  moving = [i for i, x in enumerate(leaves) if has_derivative(jax.typeof(x))]

  def flat(xs: Vector) -> Vector:
    given = dict(zip(moving, xs, strict=True))
    moved = [given.get(i, x) for i, x in enumerate(leaves)]
    result = f(*jax.tree.unflatten(tree, moved))
    ys = jax.tree.leaves(result)
    return [jnp.asarray(y) for y in ys if has_derivative(jax.typeof(y))]

  rng = np.random.default_rng(site.comm.rank)
  xs = [jnp.asarray(leaves[i]) for i in moving]
  _Checker(modes, atol, rtol, eps, comm, rng).check(flat, xs, order, "")


@dataclasses.dataclass
class _Checker:
  modes: Sequence[str]
  atol: float | None
  rtol: float | None
  eps: float | None
  comm: MPI.Intracomm | None
  rng: np.random.Generator

  def check(self, f: Function, xs: Vector, order: int, of: str) -> None:
    ys, v = f(xs), self._random(xs)
    ct = self._random(ys)
    precisions = [jnp.finfo(x.dtype).eps for x in xs + ys]
    precision = self._from_all(max(precisions, default=0)).max() or 1e-16
    step = self.eps or float(precision ** (1 / 3))
    ahead, behind = (
      _joined(f([x + h * d for x, d in zip(xs, v, strict=True)]))
      for h in (step, -step)
    )
    slope = (ahead - behind) / (2 * step)
    rtol = max(precision ** (1 / 3), 1e-5) if self.rtol is None else self.rtol
    noise = 4 * precision / step * _norm(self._from_all(_norm(_joined(ys))))
    atol = noise if self.atol is None else self.atol

    def forward(xs: Vector) -> Vector:
      return jax.jvp(f, (xs,), (v,))[1]

    def reverse(xs: Vector) -> Vector:
      return jax.vjp(f, xs)[1](ct)[0]

    if "fwd" in self.modes:
      error = _norm(_joined(forward(xs)) - slope)
      errors, sizes = self._from_all(error, _norm(slope)).T
      if wrong := np.flatnonzero(~(errors <= atol + rtol * sizes)).tolist():
        raise AssertionError(
          f"jaxmpi.check_grads: the JVP{of} is wrong on ranks {wrong}. On rank "
          f"{wrong[0]} it is {errors[wrong[0]]:.3g} away from the finite "
          f"differences, whose norm is {sizes[wrong[0]]:.3g}."
        )
    if "rev" in self.modes:
      terms = _joined(ct) * slope
      parts = self._from_all(
        terms.sum().real, (_joined(reverse(xs)) @ _joined(v)).real, _norm(terms)
      )
      want, got = parts[:, :2].sum(0)
      if not abs(got - want) <= atol + rtol * _norm(parts[:, 2]):
        raise AssertionError(
          f"jaxmpi.check_grads: the VJP{of} is wrong on some rank. Summed over "
          f"ranks, its projection is {got:.6g}, and finite differences give "
          f"{want:.6g}. If f takes or returns a shared value, see "
          "help(jaxmpi.check_grads)."
        )
    if order > 1:
      if "fwd" in self.modes:
        self.check(forward, xs, order - 1, f" of the JVP{of}")
      if "rev" in self.modes:
        self.check(reverse, xs, order - 1, f" of the VJP{of}")

  def _random(self, like: Vector) -> Vector:
    def draw(x: Array) -> Array:
      real, imag = self.rng.normal(size=(2, *x.shape))
      return jnp.asarray(
        real + 1j * imag if jnp.iscomplexobj(x) else real, x.dtype
      )

    return [draw(x) for x in like]

  def _from_all(self, *values: Any) -> np.ndarray:
    """A row from each rank, so that all of them reach one verdict."""
    # As pairs of integers, which keep double precision without x64.
    bits = np.array(values, np.float64).view(np.int32)
    return np.asarray(allgather(bits, comm=self.comm)).view(np.float64)


def _joined(xs: Vector) -> np.ndarray:
  wide = (np.asarray(x, complex if jnp.iscomplexobj(x) else float) for x in xs)
  return np.concatenate([np.zeros(0), *(x.ravel() for x in wide)])


def _norm(x: np.ndarray) -> float:
  return float(np.linalg.norm(x))
