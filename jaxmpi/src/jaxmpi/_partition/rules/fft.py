"""Fourier transforms. Each axis is transformed while another one is cut."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jaxmpi._partition.labels import Arrays, axes, labelled
from jaxmpi._partition.partitioner import Partitioner, Values, bind, rule

_KIND = lax.FftType


@rule("fft")
def _fft(p: Partitioner, eqn: JaxprEqn, args: Values) -> Values:
  (x,), kind, lengths = args, eqn.params["fft_type"], eqn.params["fft_lengths"]
  aval: Any = eqn.outvars[0].aval
  first = len(x.shape) - len(lengths)
  cuts = [c for c in x.cut.cuts if c.axis >= first and x.shape[c.axis] > 1]
  parts = max((cut.ranks.parts for cut in cuts), default=0)
  if cuts and max(x.shape[:first], default=0) < parts:  # No batch can be cut.
    if len(lengths) > 1:
      return p.inline(lambda x: _axis_by_axis(x, kind, lengths), args)
    rows = _largest_factor(lengths[0])
    if rows >= parts:
      return p.inline(lambda x: _as_a_matrix(x, kind, lengths[0], rows), args)

  def apply(xs: Arrays, shape: Any) -> Arrays:
    return bind(eqn, xs) if xs[0].size else [jnp.zeros(shape, aval.dtype)]

  labels = axes(x, range(first, len(x.shape)))
  return labelled(p, eqn, args, [labels], labels, apply=apply)


def _axis_by_axis(
  x: Array, kind: lax.FftType, lengths: tuple[int, ...]
) -> Array:
  inverse = kind in (_KIND.IFFT, _KIND.IRFFT)
  if not inverse:
    x = lax.fft(x, kind, lengths[-1:])
  others = range(-len(lengths), -1)
  for axis in others if inverse else reversed(others):
    x = (jnp.fft.ifft if inverse else jnp.fft.fft)(x, axis=axis)
  return lax.fft(x, kind, lengths[-1:]) if inverse else x


def _largest_factor(n: int) -> int:
  """Of those up to its square root."""
  return max(k for k in range(1, math.isqrt(n) + 1) if n % k == 0)


def _as_a_matrix(x: Array, kind: lax.FftType, n: int, rows: int) -> Array:
  """One long transform, by those of the columns and then of the rows."""
  if kind == _KIND.IRFFT:
    mirrored = jnp.flip(x[..., 1 : (n + 1) // 2], -1).conj()
    x = jnp.concatenate([x, mirrored], -1)
  inverse = kind in (_KIND.IFFT, _KIND.IRFFT)
  transform = jnp.fft.ifft if inverse else jnp.fft.fft
  y = transform(x.reshape(*x.shape[:-1], rows, n // rows), axis=-2)
  real = np.finfo(y.dtype).dtype
  i, j = (lax.broadcasted_iota(real, y.shape, y.ndim - d) for d in (2, 1))
  angle = (2 if inverse else -2) * math.pi / n * i * j
  y = transform(y * lax.complex(jnp.cos(angle), jnp.sin(angle)), axis=-1)
  y = jnp.swapaxes(y, -1, -2).reshape(x.shape)
  if kind == _KIND.RFFT:
    return y[..., : n // 2 + 1]
  return y.real if kind == _KIND.IRFFT else y
