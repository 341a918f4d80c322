"""Where one process skips an infinite slope, so do several."""

import jax
import jax.numpy as jnp
import launcher
import numpy as np
from absl.testing import absltest, parameterized
from harness import MPI, RankTest, jaxmpi, rank, ring, size
from jax import lax

stop = lax.stop_gradient


def data():
  """A rank's first cell is at rest, where `sqrt` has an infinite slope."""
  return np.array([0.0, 4.0 + rank])


def nonblocking(x):
  left, right = ring()
  return jaxmpi.wait([jaxmpi.irecv(x, left), jaxmpi.isend(x, right)])[0]


def open_shift(x, trace=lambda peer: peer):
  left = rank - 1 if rank else MPI.PROC_NULL
  right = rank + 1 if rank < size - 1 else MPI.PROC_NULL
  return jaxmpi.sendrecv(x, x, trace(left), trace(right))


def rows(x):
  return jnp.stack([x] * size)


MESSAGES = {
  "allreduce": lambda x: jaxmpi.allreduce(x),
  "maximum": lambda x: jaxmpi.allreduce(x, MPI.MAX),
  "product": lambda x: jaxmpi.allreduce(x, MPI.PROD),
  "reduce": lambda x: jaxmpi.reduce(x, MPI.SUM, 1),
  "bcast": lambda x: jaxmpi.bcast(x, 1),
  "gather": lambda x: jaxmpi.gather(x, 0),
  "scatter": lambda x: jaxmpi.scatter(x if rank else rows(x), 0),
  "allgather": lambda x: jaxmpi.allgather(x),
  "alltoall": lambda x: jaxmpi.alltoall(rows(x)),
  "reduce_scatter": lambda x: jaxmpi.reduce_scatter(rows(x)),
  "scan": lambda x: jaxmpi.scan(x),
  "running_maximum": lambda x: jaxmpi.scan(x, MPI.MAX),
  "allgatherv": lambda x: jaxmpi.allgatherv(x, [2] * size),
  "sum_to_shared": lambda x: jaxmpi.from_shared(jaxmpi.sum_to_shared(x)),
  "sendrecv": lambda x: jaxmpi.sendrecv(x, x, *ring()),
  "nonblocking": nonblocking,
  "open_boundary": open_shift,
  "traced_boundary": lambda x: open_shift(x, lambda peer: jnp.array(peer) + 0),
  "after_a_solve": lambda x: jaxmpi.allreduce(
    jax.scipy.sparse.linalg.cg(lambda v: 2 * v, x)[0]
  ),
  "two_in_a_row": lambda x: jaxmpi.allreduce(nonblocking(x)),
  "complex": lambda x: jaxmpi.allreduce(x * (1 + 2j)).imag,
  "half": lambda x: jaxmpi.bcast(x.astype(jnp.bfloat16), 0).astype(float),
  "batched": lambda x: jax.vmap(jaxmpi.allreduce)(x),
}


def both(x):
  return x * x, jnp.sqrt(x)


def total(x):
  return jaxmpi.allreduce(x).sum()


def slope_in(wrap):
  def f(x):
    square, root = wrap(both)(x)
    return square, total(root)

  return f


def message_in(wrap):
  return lambda x: wrap(lambda x, root: (x * x, total(root)))(x, jnp.sqrt(x))


def branch(f):
  return lambda *xs: lax.cond(xs[0].sum() > 0, f, f, *xs)


def mapped(f):
  def g(*xs):
    ys = lax.map(lambda xs: f(*xs), [jnp.stack([x, x]) for x in xs])
    return [y.mean(0) for y in ys]

  return g


def carried(x):
  def step(_, state):
    u, root, _ = state
    return u, jnp.sqrt(u), total(root)

  u, _, last = lax.fori_loop(0, 3, step, (x, jnp.sqrt(x), 0.0))
  return u * u, last


def closed_over(x):
  root = jnp.sqrt(x)
  return lax.fori_loop(0, 1, lambda _, s: (s[0] ** 2, total(root)), (x, 0.0))


def leaves(x):
  square, root = jaxmpi.allreduce(both(x))
  return square / size, root.sum()


def leaves_of_a_message(x):
  square, root = jaxmpi.sendrecv(both(x), both(x), *ring())
  return square, root.sum()


WRAPPERS = {
  "jit": jax.jit,
  "checkpoint": jax.checkpoint,
  "replay": lambda f: jaxmpi.checkpoint(f),
  "cond": branch,
  "scan": mapped,
}
# Each gives squares, and a number whose derivative is not wanted.
PROGRAMS = {
  "carried": carried,
  "closed_over": closed_over,
  "leaves": leaves,
  "leaves_of_a_message": leaves_of_a_message,
  **{
    f"{where.__name__}_{name}": lambda x, where=where, wrap=wrap: where(wrap)(x)
    for where in (slope_in, message_in)
    for name, wrap in WRAPPERS.items()
  },
}


class ZeroCotangentsTest(RankTest):
  @parameterized.parameters(*MESSAGES)
  def test_stopped_result(self, name):
    loss = lambda x: (x * x).sum() + stop(MESSAGES[name](jnp.sqrt(x))).sum()
    self.assertClose(jax.jit(jax.grad(loss))(data()), 2 * data())

  @parameterized.parameters(*PROGRAMS)
  def test_auxiliary_result(self, name):
    def loss(x):
      squares, aux = PROGRAMS[name](x)
      return squares.sum(), aux

    gradient = jax.grad(loss, has_aux=True)
    for run in (gradient, jax.jit(gradient)):
      self.assertClose(run(data())[0], 2 * data())

  def test_second_order(self):
    loss = lambda x: (x**3).sum() + stop(total(jnp.sqrt(x)))
    x, v = data(), np.array([1.0, 2.0])
    forward = jax.jvp(jax.grad(loss), (x,), (v,))[1]
    (reverse,) = jax.vjp(jax.grad(loss), x)[1](v)
    self.assertClose([forward, reverse], [6 * x * v] * 2)

  def test_cotangent_that_is_zero_by_chance_keeps_its_derivative(self):
    # At x = 1 each rank's cotangent is a zero, of either sign.
    for sign in (1, -1):
      f = lambda x, sign=sign: sign * (nonblocking(jnp.sqrt(x)) - 1) ** 2
      self.assertClose(jax.grad(jax.grad(f))(1.0), sign / 2)

  def test_nan_of_one_process_is_kept(self):
    for message in (jaxmpi.allreduce, nonblocking):
      for zero in (0.0, -0.0):
        f = lambda x, message=message, zero=zero: zero * message(jnp.sqrt(x))
        self.assertTrue(np.isnan(jax.grad(f)(0.0)))

  def test_one_rank_alone_uses_the_result(self):
    f = lambda x: (stop if rank else jnp.sin)(jaxmpi.allreduce(jnp.sqrt(x)))
    self.assertClose(jax.grad(f)(4.0), np.cos(2 * size) / 4)

  def test_buffer_of_a_receive_has_no_slope(self):
    f = lambda x: jaxmpi.sendrecv(x, jnp.sqrt(x), *ring()).sum()
    self.assertClose(jax.grad(f)(data()), np.ones(2))


class ZeroCotangentsOnThreeRanksTest(ZeroCotangentsTest):
  ranks = 3
  env = launcher.STAGED


if __name__ == "__main__":
  absltest.main()
