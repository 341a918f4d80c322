"""A Jacobian is true or refused, and `linear_transpose` agrees with `vjp`."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from harness import RankTest, jaxmpi, random, rank, ring, size
from jax import lax


def in_loop(f):
  return lambda *xs: jax.tree.map(
    lambda y: y[0], lax.map(lambda _: f(*xs), jnp.arange(1))
  )


def in_custom_jvp(f):
  g = jax.custom_jvp(f)
  g.defjvp(lambda xs, dxs: (g(*xs), g(*dxs)))
  return g


WRAPPERS = {
  "plain": lambda f: f,
  "jit": lambda f: jax.jit(lambda *xs: f(*xs)),
  "checkpoint": jax.checkpoint,
  "cond": lambda f: lambda *xs: lax.cond(True, f, f, *xs),
  "scan": in_loop,
}


def shared(w):
  """The sum over ranks r of sin((r + 1) w), times w."""
  return w * jaxmpi.sum_to_shared(jnp.sin((rank + 1) * jaxmpi.from_shared(w)))


def twin(w):
  return w * sum(jnp.sin((r + 1) * w) for r in range(size))


class JacobiansTest(RankTest):
  @parameterized.parameters(*WRAPPERS)
  def test_by_a_shared_value(self, name):
    f, w = WRAPPERS[name](shared), random(3)
    second = lambda f: jax.hessian(lambda w: (f(w) ** 2).sum())
    for take in (jax.jacfwd, jax.jacrev, second):
      self.assertClose(take(f)(w), take(twin)(w))

  def test_nested_in_each_order(self):
    for outer in (jax.jacfwd, jax.jacrev):
      for inner in (jax.jacfwd, jax.jacrev):
        got = jax.jit(outer(inner(shared)))(random(2))
        self.assertClose(got, outer(inner(twin))(random(2)))

  @parameterized.parameters(*WRAPPERS)
  def test_local_value_beside_a_shared_one_is_refused(self, name):
    f = WRAPPERS[name](lambda w, x: jaxmpi.allreduce(jaxmpi.from_shared(w) * x))
    w, x = random(2), random(size, 2)[rank]
    jacobian = lambda argnums: jax.jit(jax.jacfwd(f, argnums))(w, x)
    self.assertClose(jacobian(0), np.diag(random(size, 2).sum(0)))
    with self.assertRaisesRegex(ValueError, "jacfwd.*from_shared.*vmap of jvp"):
      jacobian((0, 1))
    with self.assertRaisesRegex(
      ValueError, "jacrev.*sum_to_shared.*vmap of vj"
    ):
      jax.jit(jax.jacrev(f))(w, x)

  def test_hessian_by_a_local_value_is_refused(self):
    f = lambda x: jaxmpi.sum_to_shared(x.sum()) ** 2
    with self.assertRaisesRegex(ValueError, "hessian"):
      jax.jit(jax.hessian(f))(random(2))

  def test_message_in_a_custom_rule_is_refused(self):
    with self.assertRaisesRegex(ValueError, "jacfwd"):
      jax.jit(jax.jacfwd(in_custom_jvp(lambda x: jaxmpi.allreduce(x))))(1.0)

  def test_local_value_that_reaches_a_message_in_a_later_step_is_refused(self):
    step = lambda _, s: (s[1], s[2], jaxmpi.allreduce(s[0]))
    f = lambda x: lax.fori_loop(0, 3, step, (0.0, 0.0, x))
    with self.assertRaisesRegex(ValueError, "jacfwd"):
      jax.jit(jax.jacfwd(f))(1.0)

  def test_message_that_the_basis_does_not_reach(self):
    x = random(size, 2)[rank]
    for scale in (jaxmpi.allreduce, jaxmpi.stop_gradient(jaxmpi.allreduce)):
      f = lambda x, scale=scale: x * x * scale(1.0)
      self.assertClose(jax.jacfwd(f)(x), np.diag(2 * size * x))

  def test_jacrev_of_a_scalar_is_the_gradient(self):
    f, x = lambda x: (x * jaxmpi.allreduce(x)).sum(), random(size, 2)[rank]
    self.assertClose(jax.jacrev(f)(x), jax.grad(f)(x))

  def test_program_with_no_message_lowers_as_without_jaxmpi(self):
    def f(x):
      return in_loop(jax.nn.relu)(jax.jit(jnp.outer)(x, x)).sum(0)

    def lowered():
      jax.clear_caches()
      g = lambda x: (
        jax.hessian(f)(x),
        jax.linear_transpose(jnp.cumsum, x)(x),
      )
      return jax.jit(g).lower(random(2)).as_text()

    hooks = jax.interpreters.ad.linear_map_hooks
    ours, want = lowered(), list(hooks)
    hooks.clear()
    try:
      self.assertEqual(ours, lowered())
    finally:
      hooks += want


def chain(x, receive):
  """Each rank sends `x` up the ranks, and the first gets nothing."""
  if rank < size - 1:
    jaxmpi.send(x, rank + 1)
  return receive(jnp.zeros(x.shape)) if rank else jnp.zeros(x.shape)


def up(x):
  return chain(x, lambda like: jaxmpi.recv(like, rank - 1))


def up_by_request(x):
  return chain(x, lambda like: jaxmpi.wait(jaxmpi.irecv(like, rank - 1)))


def coefficient():
  return jnp.arange(1.0, 3.0) + rank


def nothing_of(x):
  return x[np.zeros(0, int)]


LINEAR = {
  "receive_into_zeros": lambda x: x + 2 * up(x),
  "request_into_zeros": lambda x: x + 2 * up_by_request(x),
  "result_is_the_message": up,
  "bcast_into_zeros": lambda x: jaxmpi.bcast(jnp.zeros(2) if rank else x, 0),
  "scatter_into_zeros": lambda x: jaxmpi.scatter(
    jnp.zeros(2) if rank else jnp.stack([x] * size), 0
  ),
  "empty_block": lambda x: jaxmpi.allgatherv(
    nothing_of(x) if rank else x, [2] + [0] * (size - 1)
  ),
  "empty_block_to_the_root": lambda x: (
    jaxmpi.gatherv(
      nothing_of(x) if rank else x, [2] + [0] * (size - 1), 0
    ).sum()
    + x
  ),
  "sum_of_nothing": lambda x: jaxmpi.allreduce(
    (nothing_of(x) if rank else x).sum()
  ),
  "zeros_to_a_ring": lambda x: jaxmpi.sendrecv(
    jnp.zeros(2) if rank else x, jnp.zeros(2), *ring()
  ),
  "forwarded": lambda x: jaxmpi.allreduce(3 * up(x)),
  "received_coefficient": lambda x: x * up(coefficient()),
  "received_divisor": lambda x: x / (1 + up_by_request(coefficient())),
  "broadcast_coefficient": lambda x: (
    x * jnp.sin(jaxmpi.bcast(coefficient(), 0))
  ),
  "coefficient_and_halo": lambda x: (x + up(x)) * (1 + up(coefficient())),
  "summed_coefficient": lambda x: jaxmpi.allreduce(
    x * jaxmpi.allreduce(coefficient())
  ),
}


class TransposeTest(RankTest):
  def assertAgrees(self, f):
    x = random(size, 2)[rank]
    y, pull_back = jax.vjp(f, x)
    ct = jnp.asarray(random(size, *y.shape, seed=1)[rank])
    transposed = jax.linear_transpose(f, x)
    for _ in range(2):
      self.assertClose(transposed(ct), pull_back(ct))

  @parameterized.parameters(*LINEAR)
  def test_agrees_with_vjp(self, name):
    self.assertAgrees(LINEAR[name])

  @parameterized.parameters(*WRAPPERS)
  def test_inside(self, name):
    wrapped = WRAPPERS[name](lambda x: up(x))
    self.assertAgrees(lambda x: (x + wrapped(x)) * (1 + wrapped(coefficient())))
    receive = WRAPPERS[name](lambda like: jaxmpi.recv(like, rank - 1))
    self.assertAgrees(lambda x: x + chain(x, receive))

  def test_gradient_of_a_solve_that_is_not_symmetric(self):
    def solve(matvec, b):
      return lax.fori_loop(0, size, lambda _, x: b + x - matvec(x), b)

    def f(b):
      return lax.custom_linear_solve(lambda x: x - up(x), b, solve, solve)

    twin = lambda bs: jnp.cumsum(bs, 0)
    self.assertMatchesTwin(f, twin, random(size, 2))


class TransposeOnThreeRanksTest(TransposeTest):
  ranks = 3


if __name__ == "__main__":
  absltest.main()
