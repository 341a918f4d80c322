"""Point-to-point messages and their derivatives."""

import ctypes

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from harness import MPI, RankTest, calls, jaxmpi, random, rank, ring, size

LARGE = 1 << 15  # Copies of an operand that MPI will not buffer.


def ring_by_sendrecv(x):
  return jaxmpi.sendrecv(x, x, *ring())


def ring_by_send_and_recv(x):
  left, right = ring()
  if rank == 0:
    jaxmpi.send(x, right)
    return jaxmpi.recv(x, left)
  y = jaxmpi.recv(x, left)
  jaxmpi.send(x, right)
  return y


def ring_of_both_kinds(x):
  """Rank 0 is in one call while its neighbours make two."""
  return ring_by_sendrecv(x) if rank == 0 else ring_by_send_and_recv(x)


def ring_of_both_kinds_sending_first(x):
  if rank != 1:
    return ring_by_sendrecv(x)
  jaxmpi.send(x, ring()[1])
  return jaxmpi.recv(x, ring()[0])


RINGS = [
  (f.__name__, f)
  for f in (
    ring_by_sendrecv,
    ring_by_send_and_recv,
    ring_of_both_kinds,
    ring_of_both_kinds_sending_first,
  )
]


def rolled(xs):
  return jnp.roll(xs, 1, 0)


class MessagesTest(RankTest):
  @parameterized.named_parameters(RINGS)
  def test_blocking_ring_matches_twin(self, shift):
    f = lambda x: x * shift(jnp.tile(x * x, LARGE))[-3:]
    self.assertMatchesTwin(f, lambda xs: xs * rolled(xs * xs), random(size, 3))

  @parameterized.named_parameters(RINGS)
  def test_adjoint_by_dot_product(self, shift):
    x, ct = random(3, seed=rank), random(3, seed=10 + rank)
    y, (back,) = shift(x), jax.linear_transpose(shift, x)(ct)
    self.assertClose(jaxmpi.vdot(y, ct), jaxmpi.vdot(x, back))

  @parameterized.named_parameters(RINGS[::2])
  def test_pytree_of_several_dtypes(self, shift):
    def f(x):
      big = jnp.tile(x, LARGE)
      a, z, n, key = shift((big, big * 1j, rank + 1, jax.random.key(rank)))
      return a[:3] * z[:3].imag * n + jax.random.key_data(key)[1]

    def twin(xs):
      ranks = np.arange(size)[:, None]
      return rolled(xs * xs * (ranks + 1) + ranks)

    self.assertMatchesTwin(f, twin, random(size, 3), order=1)

  def test_every_dtype(self):
    names = [
      "bool",
      "int4",
      "uint8",
      "int64",
      "float16",
      "bfloat16",
      "complex64",
    ]
    make = lambda r: [np.arange(r, r + 5).astype(jnp.dtype(d)) for d in names]
    self.assertIdentical(ring_by_sendrecv(make(rank)), make(ring()[0]))

  def test_sent_and_received_differ_in_shape_and_dtype(self):
    def f(x):
      if rank == 0:
        return x * jaxmpi.sendrecv(x[:2], 0, 1, 1)
      return jaxmpi.sendrecv(7, x[:2], 0, 0) ** 2 if rank == 1 else x

    twin = lambda xs: [7 * xs[0], xs[0, :2] ** 2, *xs[2:]]
    self.assertMatchesTwin(f, twin, random(size, 3), order=1)

  def test_pipeline_with_constant_and_unused_parts(self):
    def f(x):
      y = jnp.sin(jaxmpi.recv(np.zeros(3), rank - 1) if rank else x)
      if rank == size - 1:
        return y
      jaxmpi.send(y, rank + 1)
      return jnp.zeros(3)

    def twin(xs):
      y = xs[0]
      for _ in range(size):
        y = jnp.sin(y)
      return [jnp.zeros(3)] * (size - 1) + [y]

    xs = random(size, 3)
    self.assertMatchesTwin(f, twin, xs)
    eager = jax.grad(lambda x: f(x).sum())(xs[rank])
    self.assertClose(eager, jax.grad(lambda xs: twin(xs)[-1].sum())(xs)[rank])

  @parameterized.parameters(False, True)
  def test_proc_null_returns_the_buffer(self, traced):
    left = rank - 1 if rank else MPI.PROC_NULL
    right = rank + 1 if rank < size - 1 else MPI.PROC_NULL
    shift = lambda x, left, right: jaxmpi.sendrecv(
      x * x, jnp.cos(x), left, right
    )
    shift = jax.jit(shift) if traced else shift
    twin = lambda xs: [jnp.cos(xs[0]), *xs[:-1] ** 2]
    f = lambda x: shift(x, left, right)
    self.assertMatchesTwin(f, twin, random(size, 3))

  def test_proc_null_compiles_to_nothing(self):
    def f(x):
      return jaxmpi.sendrecv(x, x * x, MPI.PROC_NULL, MPI.PROC_NULL)

    self.assertClose(jax.grad(f)(3.0), 6.0)
    text = jax.jit(jax.value_and_grad(f)).lower(3.0).as_text()
    self.assertNotIn("custom_call", text)

  @parameterized.parameters("sendbuf", "recvbuf", "both")
  def test_open_boundary_transposes_whichever_buffer_is_linear(self, linear):
    left = rank - 1 if rank else MPI.PROC_NULL
    right = rank + 1 if rank < size - 1 else MPI.PROC_NULL

    def shift(x):
      sent = np.zeros(3) if (linear, rank) == ("recvbuf", 0) else x
      kept = np.zeros(3) if linear == "sendbuf" else 2 * x
      return jaxmpi.sendrecv(sent, kept, left, right)

    x, ct = random(3, seed=rank), random(3, seed=10 + rank)
    y, (back,) = shift(x), jax.linear_transpose(shift, x)(ct)
    self.assertClose(jaxmpi.vdot(y, ct), jaxmpi.vdot(x, back))

  def test_rule_runs_on_a_rank_whose_only_peer_is_null(self):
    @jax.custom_vjp
    def f(x):
      jaxmpi.send(x, MPI.PROC_NULL)
      return x

    f.defvjp(lambda x: (f(x), None), lambda _, ct: (jaxmpi.allreduce(ct),))
    got = jax.grad(lambda x: x * f(x if rank == 0 else 1.0))(2.0)
    self.assertClose(got, 1.0 if rank else 2.0 + 2.0 * size)

  def test_traced_peers_and_tags_in_a_loop(self):
    def f(x):
      def step(i, u):
        source, dest = (rank - i) % size, ((rank + i) % size).astype(np.uint8)
        return jnp.sin(
          x * jaxmpi.sendrecv(u, u, source, dest, sendtag=i, recvtag=i)
        )

      return jax.lax.fori_loop(np.int64(0), 4, step, x)

    def twin(xs):
      us = xs
      for i in range(4):
        us = jnp.sin(xs * jnp.roll(us, i, 0))
      return us

    self.assertMatchesTwin(f, twin, random(size, 3))

  def test_wildcards_return_derivatives_to_the_sender(self):
    def f(x):
      if rank:
        jaxmpi.send({"x": x * x, "from": rank}, 0, tag=10 * rank)
        return x
      inbox = [jaxmpi.recv({"x": x, "from": 0}) for _ in range(size - 1)]
      return sum(m["from"] * jnp.sin(m["x"]) for m in inbox)

    def twin(xs):
      return [sum(r * jnp.sin(xs[r] ** 2) for r in range(1, size)), *xs[1:]]

    # One derivative at a time, or a wildcard could match the next one's sends.
    xs = random(size, 3)
    want = jax.grad(lambda xs: sum(y.sum() for y in twin(xs)))(xs)
    self.assertClose(jax.grad(lambda x: f(x).sum())(xs[rank]), want[rank])
    jaxmpi.barrier()
    want = jax.jvp(twin, (xs,), (xs,))[1]
    self.assertClose(jax.jvp(f, (xs[rank],), (xs[rank],))[1], want[rank])

  @parameterized.parameters("tags", "duplicates", "splits")
  def test_messages_received_out_of_order(self, how):
    world = MPI.COMM_WORLD
    make = {"duplicates": world.Dup, "splits": world.Split}.get(how)
    ways = [{"comm": make()} if make else {"tag": tag} for tag in (1, 2)]

    def f(x):
      if rank == 0:
        jaxmpi.send(x * x, 1, **ways[0])
        jaxmpi.send(jnp.sin(x), 1, **ways[1])
      if rank != 1:
        return x
      second = jaxmpi.recv(x, 0, **ways[1])
      return jaxmpi.recv(x, 0, **ways[0]) + 3 * second

    twin = lambda xs: [xs[0], xs[0] ** 2 + 3 * jnp.sin(xs[0]), *xs[2:]]
    self.assertMatchesTwin(f, twin, random(size, 3), order=1)

  def test_derivative_never_matches_a_users_receive(self):
    comm = MPI.COMM_WORLD.Dup()
    self.addCleanup(comm.Free)
    f = lambda x: jaxmpi.sendrecv(x, x, *ring(), comm=comm)
    _, back = jax.vjp(f, 1.0)
    jax.effects_barrier()
    comm.Barrier()
    lurker = comm.Irecv(np.zeros(100))
    self.assertEqual(back(float(rank)), (ring()[1],))
    self.assertFalse(lurker.Test())
    lurker.Cancel()
    lurker.Wait()

  def test_pullbacks_run_in_any_order(self):
    _, first = jax.vjp(ring_by_sendrecv, 1.0)
    _, second = jax.vjp(lambda x: 2 * ring_by_sendrecv(x), 1.0)
    got = [back(float(rank))[0] for back in (first, second, first)]
    self.assertEqual(got, [ring()[1] * k for k in (1, 2, 1)])

  def test_vmap_sends_one_message_whichever_operand_is_batched(self):
    xs = random(size, 3, 4)
    f = lambda x: jaxmpi.sendrecv(x, np.zeros(3), *ring())
    g = lambda like: jaxmpi.sendrecv(xs[0, :, 0], like, *ring())
    batched = jax.vmap(f if rank else g, 1, 1)
    self.assertLen(calls(batched, xs[rank]), 1)
    want = np.tile(xs[0, :, :1], 4) if rank == 1 else xs[ring()[0]]
    self.assertClose(batched(xs[rank]), want)

  def test_pullback_returned_from_vmap(self):
    xs = random(size, 4)
    f = lambda x: ring_by_sendrecv(x * x)
    _, back = jax.vmap(lambda x: jax.vjp(f, x))(xs[rank])
    got = jax.vmap(lambda back: back(1.0))(back)
    self.assertClose(got, (2 * xs[rank],))

  def test_vmap_of_a_derivative_moves_all_ranks_at_once(self):
    xs = random(size, 3)
    f = lambda x: ring_by_sendrecv(x * x)
    push = jax.vmap(lambda v: jax.jvp(f, (xs[rank],), (v,))[1])
    self.assertClose(push(np.eye(3)), np.diag(2 * xs[ring()[0]]))
    (pulled,) = jax.vmap(jax.vjp(f, xs[rank])[1])(np.eye(3))
    self.assertClose(pulled, np.diag(2 * xs[rank]))

  def test_status(self):
    left, right = ring()
    status = MPI.Status()
    f = lambda x, tag: jaxmpi.sendrecv(
      x, x, MPI.ANY_SOURCE, right, sendtag=tag, status=status
    ).sum()
    for tag, g in enumerate([f, jax.jit(f), jax.grad(f), jax.jit(jax.grad(f))]):
      jax.block_until_ready(g(np.ones(5), tag + rank))
      jax.effects_barrier()
      found = status.source, status.tag, status.Get_count(MPI.DOUBLE)
      self.assertEqual(found, (left, tag + left, 5))
    jaxmpi.recv(0.0, MPI.PROC_NULL, status=status)
    self.assertEqual(status.source, MPI.PROC_NULL)

  def test_matches_mpi4py_on_the_peer(self):
    comm, x = MPI.COMM_WORLD, random(3)
    if rank == 0:
      self.assertClose(jaxmpi.sendrecv(x, x, 1, 1, comm=comm), 2 * x)
    elif rank == 1:
      got = np.empty(3)
      comm.Recv(got, 0)
      comm.Send(2 * got, 0)

  def test_empty_message(self):
    y, back = jax.vjp(ring_by_send_and_recv, np.zeros((0, 2)))
    self.assertEqual((y.shape, back(y)[0].shape), ((0, 2), (0, 2)))

  @parameterized.named_parameters(RINGS[:2])
  def test_more_elements_than_one_count_holds(self, shift):
    limit = ctypes.c_int64.in_dll(
      jaxmpi._runtime.library.native, "jaxmpi_max_count"
    )
    self.addCleanup(setattr, limit, "value", limit.value)
    limit.value = 5
    xs = random(size, 13)
    self.assertClose(shift(xs[rank]), xs[ring()[0]])
    y, back = jax.vjp(shift, xs[rank])
    self.assertClose(back(y), (xs[rank],))

  def test_explicit_tokens(self):
    def f(x):
      y, token = jaxmpi.allreduce(x, token=jax.lax.create_token())
      token = jaxmpi.barrier(token=token)
      if rank == 0:
        token = jaxmpi.send(x * y, 1, token=token)
      elif rank == 1:
        y, token = jaxmpi.recv(x, 0, token=token)
      return jaxmpi.sendrecv(y, y, *ring(), token=token)[0]

    def twin(xs):
      y = xs.sum(0)
      return rolled(jnp.stack([y, xs[0] * y, y][:size]))

    xs = random(size, 3)
    self.assertClose(f(xs[rank]), twin(xs)[rank])
    self.assertMatchesTwin(f, twin, xs)

  def test_ranks_differ_in_loops_and_checkpoints(self):
    step = lambda u: jnp.sin(u + ring_by_sendrecv(u * u))

    def f(x):
      if rank == 0:
        return jax.lax.fori_loop(0, 2, lambda _, u: step(u), x)
      return jax.checkpoint(step)(jax.lax.cond(x[0] > 0, step, jnp.sin, x))

    whole = lambda us: jnp.sin(us + rolled(us * us))
    self.assertMatchesTwin(f, lambda xs: whole(whole(xs)), random(size, 3))


class MessagesOnThreeRanksTest(MessagesTest):
  ranks = 3


if __name__ == "__main__":
  absltest.main()
