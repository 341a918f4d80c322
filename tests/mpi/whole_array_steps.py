"""Functions of an array of any shape, which between them use every rule.

Each takes the array, an axis of it, and a number from 0 to 11.
"""

import jax
import jax.flatten_util
import jax.numpy as jnp
import numpy as np
from jax import lax


def along(x, axis, index):
  return (*[slice(None)] * axis, index)


def traced(k):
  return lax.optimization_barrier(jnp.asarray(k))


def some_indices(x, axis, k):
  """They repeat, and one is out of bounds."""
  return np.array([k, 0, k, 2 * k + 1]) % x.shape[axis] + [
    0,
    0,
    0,
    99 * (k % 2),
  ]


def indices_from(x):
  return (jnp.abs(lax.stop_gradient(x)) * 1000).astype(int) % 5


def reshaped(x, axis, k):
  factors = [n for n in range(1, x.size + 1) if x.size % n == 0]
  return x.reshape(factors[k % len(factors)], -1)


def padded(x, axis, k):
  config = [(0, 0, 0)] * x.ndim
  config[axis] = k % 3 - (x.shape[axis] > 1), k // 3, k % 2
  return lax.pad(x, x.mean(), config)


def window(x, axis, k):
  return max(1, x.shape[axis] - k % 4)


def updated(x, axis, k, start):
  update = lax.slice_in_dim(x, 0, window(x, axis, k), axis=axis) ** 2
  return lax.dynamic_update_slice_in_dim(x, update, start, axis)


def scattered(method):
  def step(x, axis, k):
    # For these two, JAX has no derivative if an index repeats.
    unique = method in ("set", "multiply")
    indices = some_indices(x, axis, k)
    indices = np.unique(indices) if unique else indices
    new = jnp.cos(x.sum(axis, keepdims=True))
    place = x.at[along(x, axis, indices)]
    return getattr(place, method)(new, unique_indices=unique)

  return step


def raveled(x, axis, k):
  flat, unravel = jax.flatten_util.ravel_pytree([x, x.sum(), x.T])
  a, b, c = unravel(flat * jnp.arange(flat.size) / flat.size)
  return a * b + c.T


def matrices(x, axis, k):
  batch = x[..., None, None] * np.array([[1, 0.1], [0.1, 2]])
  batch = batch**2 + np.eye(2) * [1, 5]
  solved = jnp.linalg.solve(batch, jnp.linalg.cholesky(batch))
  rest = jnp.linalg.eigvalsh(batch) + jnp.linalg.svdvals(batch)
  return solved.sum((-1, -2)) + rest.sum(-1)


def convolved(x, axis, k):
  x = jnp.moveaxis(x, axis, 0).reshape(x.shape[axis], 1, -1)
  y = lax.conv(x, x.mean() * np.array([[[1, 2.0]], [[3, -1]]]), [1], "SAME")
  return lax.reduce_window(y, 0.0, lax.add, (1, 2, 1), (1, 1, 1), "VALID")


def noisy(x, axis, k):
  def step(x, key):
    return x * jnp.cos(jax.random.normal(key, x.shape)), None

  keys = jax.random.split(jax.random.key(k), 2)
  each = jax.vmap(jax.random.fold_in, (None, 0))(
    keys[0], indices_from(x).ravel()
  )
  draws = jax.vmap(lambda key: jax.random.uniform(jax.random.split(key)[1]))
  return lax.scan(step, x, keys)[0] * draws(each).reshape(x.shape)


def in_a_loop(x, axis, k):
  def step(state):
    y, total = state
    return jnp.sin(jnp.roll(y, 1, axis)) + x, total + 1 + jnp.abs(y).mean()

  return lax.while_loop(lambda s: s[1] < 2.5, step, (jnp.zeros_like(x), 0.0))[0]


def loops_of_rows(x, axis, k):
  grow = lambda v: lax.while_loop(
    lambda v: jnp.sum(v**2) < 9, lambda v: 1.5 * jnp.abs(v) + 0.5, v
  )
  return jax.vmap(grow, axis, axis)(x)


def scanned(x, axis, k):
  step = lambda c, row: (jnp.sin(c + row), c * row)
  rows = jnp.moveaxis(x, axis, 0)
  return lax.scan(step, jnp.ones(rows.shape[1:]), rows, reverse=bool(k % 2))[1]


def called_back(x, axis, k):
  like = jax.ShapeDtypeStruct(x.shape, x.dtype)
  ramp = lambda k: np.arange(x.size, dtype=float).reshape(x.shape) * k
  first = jax.pure_callback(ramp, like, k / 99)
  return x * jax.pure_callback(np.cos, like, first)


def parts(z):
  return z.real + 2 * z.imag


# No cut of the operand makes these gather.
ON_BLOCKS = {
  "elementwise": lambda x, a, k: jnp.where(
    x > 0.5, jnp.tanh(x), x.clip(0.3) ** 2
  ),
  "broadcast": lambda x, a, k: (
    x[..., None] * np.array([0.5, 1], ndmin=x.ndim + 1) * x.mean()
  ),
  "iota": lambda x, a, k: (
    x * lax.broadcasted_iota(float, x.shape, a)
    + jnp.isnan(jnp.empty(x.shape)) * 0
  ),
  "sum": lambda x, a, k: x.sum(a),
  "extrema": lambda x, a, k: x.max(a) - x.min() + lax.stop_gradient(x).prod(a),
  "booleans": lambda x, a, k: x * jnp.any(x > 0.9) + jnp.all(x > 0.3, a).sum(),
  "bits": lambda x, a, k: (
    x
    * jnp.bitwise_xor.reduce(
      lax.bitcast_convert_type(indices_from(x), "int32").sum(-1), a
    ).sum()
  ),
  "argmax": lambda x, a, k: x.sum(a) * jnp.argmax(x, a) + jnp.argmin(x),
  "dot": lambda x, a, k: (
    jnp.tensordot(x, jnp.cos(np.arange(x.shape[a])), (a, 0)) + jnp.vdot(x, x)
  ),
  "transpose": lambda x, a, k: jnp.moveaxis(x, a, 0),
  "stack": lambda x, a, k: sum(jnp.unstack(jnp.stack([x, x**2], a), axis=a)),
  "tile": lambda x, a, k: jnp.tile(x, 2),
  "reshape": reshaped,
  "ravel": raveled,
  "flip": lambda x, a, k: x * jnp.flip(x, a),
  "slice": lambda x, a, k: x[
    along(x, a, slice(k % x.shape[a], None, 1 + k % 3))
  ],
  "slice_of_flat": lambda x, a, k: x.ravel()[k % x.size :: 1 + k % 3],
  "slice_of_iota": lambda x, a, k: (
    x.ravel() * jnp.arange(2.0 * x.size)[::-1][1::2]
  ),
  "row": lambda x, a, k: x[along(x, a, k % x.shape[a])],
  "roll": lambda x, a, k: x - jnp.roll(x, k, a),
  "concatenate": lambda x, a, k: jnp.concatenate(
    [x, jnp.ones_like(x), x.sum(a, keepdims=True)], a
  ),
  "pad": padded,
  "traced_row": lambda x, a, k: lax.dynamic_index_in_dim(x, traced(k), a),
  "static_update": lambda x, a, k: updated(x, a, k, k % 3),
  "set_slice": lambda x, a, k: x.at[along(x, a, slice(1, None))].multiply(2.0),
  "set_row": lambda x, a, k: x.at[along(x, a, traced(k))].set(x.sum()),
  "table": lambda x, a, k: (x.sum() * jnp.arange(5.0) ** 2)[indices_from(x)],
  "random": noisy,
  "matrices": matrices,
  "cond": lambda x, a, k: lax.switch(
    k % 2 + (x.mean() > 0.6), [jnp.zeros_like, jnp.sin, jnp.flip], x
  ),
  "while": in_a_loop,
  "loops_of_rows": loops_of_rows,
  "checkpoint": lambda x, a, k: jax.checkpoint(jax.nn.softmax)(
    jax.device_put(x)
  ),
}
# These may gather, at least for some cuts.
OTHERS = {
  "gram": lambda x, a, k: jnp.tensordot(x, x, (a, a)).ravel()[:9],
  "cumulative": lambda x, a, k: jnp.cumsum(x, a) + lax.cummax(x, a),
  "sort": lambda x, a, k: jnp.sort(x, a) + lax.top_k(x, 1)[0],
  "take": lambda x, a, k: jnp.take(x, some_indices(x, a, k), a, fill_value=0.5),
  "take_along": lambda x, a, k: jnp.take_along_axis(
    x, indices_from(x) % x.shape[a], a
  ),
  "traced_slice": lambda x, a, k: lax.dynamic_slice_in_dim(
    x, traced(k), window(x, a, k), a
  ),
  "traced_update": lambda x, a, k: updated(x, a, k, traced(k)),
  **{m: scattered(m) for m in "set add subtract multiply max min".split()},
  "deposit": lambda x, a, k: jnp.ones(5).at[indices_from(x)].add(x),
  "fft": lambda x, a, k: (
    parts(jnp.fft.ifft(jnp.fft.fftn(x) ** 2, axis=a)) / x.size**2
  ),
  "real_fft": lambda x, a, k: (
    jnp.fft.irfftn(jnp.fft.rfftn(x) ** 2, x.shape, range(x.ndim)) / x.size
  ),
  "long_fft": lambda x, a, k: jnp.fft.irfft(
    1j * jnp.fft.rfft(x.ravel()), x.size
  ),
  "convolution": convolved,
  "scan": scanned,
  "callback": called_back,
  "no_rule": lambda x, a, k: (
    x * jax.pure_callback(np.cos, jax.typeof(x), lax.stop_gradient(x))
  ),
}
STEPS = ON_BLOCKS | OTHERS
