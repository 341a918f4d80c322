"""isend, irecv and wait."""

import jax
import jax.numpy as jnp
import launcher
import numpy as np
from absl.testing import absltest, parameterized
from harness import MPI, RankTest, calls, jaxmpi, random, rank, ring, size

LARGE = 1 << 15  # Copies of an operand that MPI will not buffer.


def post(x, **options):
  left, right = ring()
  return jaxmpi.irecv(x, left, **options), jaxmpi.isend(x, right, **options)


def shift(x):
  return jaxmpi.wait(post(x))[0]


def rolled(xs):
  return jnp.roll(xs, 1, 0)


class NonblockingTest(RankTest):
  def test_ring_matches_twin(self):
    f = lambda x: x * shift(jnp.tile(x * x, LARGE))[-3:]
    self.assertMatchesTwin(f, lambda xs: xs * rolled(xs * xs), random(size, 3))

  @parameterized.parameters("isend", "irecv")
  def test_collective_between_post_and_wait_with_a_blocking_peer(self, half):
    def f(x):
      y = jnp.tile(x * x, LARGE)
      if (rank, half) == (0, "isend"):
        request = jaxmpi.isend(y, 1)
        total = jaxmpi.allreduce(x)
        jaxmpi.wait(request)
      elif (rank, half) == (1, "irecv"):
        request = jaxmpi.irecv(y, 0)
        total = jaxmpi.allreduce(x)
        y = jaxmpi.wait(request)
      elif rank == 0:
        jaxmpi.send(y, 1)
        total = jaxmpi.allreduce(x)
      else:
        total = jaxmpi.allreduce(x)
        y = jaxmpi.recv(y, 0)
      return total * y[:3]

    twin = lambda xs: [xs.sum(0) * xs[0] ** 2] * 2
    self.assertMatchesTwin(f, twin, random(size, 3), order=1)

  def test_derivatives_follow_the_order_posted(self):
    def f(x):
      left, right = ring()
      # Equal messages, so that only their order tells them apart.
      same = [1 + k * (x - jax.lax.stop_gradient(x)) for k in (1, 2, 3, 4)]
      sent = [jaxmpi.isend(y, right, tag=5) for y in same]
      a = jaxmpi.irecv(x, MPI.ANY_SOURCE)
      b = jaxmpi.irecv(x, left, tag=5)
      c = jaxmpi.irecv(x, left)
      d = jaxmpi.recv(x, left, tag=5) if rank else jaxmpi.irecv(x, left)
      d = d if rank else jaxmpi.wait(d)
      c, _, a, b = jaxmpi.wait([c, sent[::-1], a, b])
      return 1000 * a + 100 * b + 10 * c + d

    self.assertEqual(jax.jit(jax.grad(f))(0.0), 1234)
    self.assertEqual(jax.jvp(f, (0.0,), (1.0,))[1], 1234)

  def test_requests_cross_jit(self):
    f = lambda x: x * jax.jit(jaxmpi.wait)(jax.jit(post)(x * x))[0]
    xs = random(size, 3)
    self.assertClose(f(xs[rank]), (xs * rolled(xs * xs))[rank])
    self.assertMatchesTwin(f, lambda xs: xs * rolled(xs * xs), xs, order=1)
    self.assertClose(jax.vmap(f)(xs[rank]), f(xs[rank]))

  def test_request_in_a_carry_whose_source_becomes_proc_null(self):
    def f(x):
      def step(i, state):
        u, coming = state
        sent = jaxmpi.isend(u * u, ring()[1])
        u = jnp.sin(u + jaxmpi.wait([coming, sent])[0])
        return u, jaxmpi.irecv(u, jnp.where(i < 1, ring()[0], MPI.PROC_NULL))

      u, last = jax.lax.fori_loop(0, 2, step, (x, jaxmpi.irecv(x, ring()[0])))
      return u * jaxmpi.wait(last)

    step = lambda us: jnp.sin(us + rolled(us * us))
    self.assertMatchesTwin(f, lambda xs: step(step(xs)) ** 2, random(size, 3))

  def test_pytree_of_requests_for_pytrees(self):
    make = lambda r: {"n": np.arange(r, r + 2), "x": np.full(3, r + 0.5)}
    got = jaxmpi.wait({"pair": post(make(rank)), "no": jaxmpi.irecv(
      make(7), MPI.PROC_NULL)})  # fmt: skip
    self.assertIdentical(got, {"pair": (make(ring()[0]), None), "no": make(7)})

    def f(x):
      y, n = shift((x, rank + 1))
      return y * n

    self.assertEqual(jax.grad(f)(1.0), rank + 1)

  def test_operand_may_be_reused_at_once(self):
    @jax.jit
    def send(x):
      def step(u, _):
        return u + 1, jaxmpi.isend(u, ring()[1])

      return jax.lax.scan(step, x, length=3)[1]

    sent = send(np.zeros(LARGE))
    jaxmpi.barrier()
    got = [jaxmpi.recv(np.zeros(LARGE), ring()[0]) for _ in range(3)]
    with self.assertRaisesRegex(ValueError, "one request.* a stack"):
      jaxmpi.wait(sent)
    jax.lax.map(jaxmpi.wait, sent)
    self.assertClose(got, [np.full(LARGE, i) for i in range(3)])

  @parameterized.parameters(1, 5000)
  def test_equal_messages_on_equal_communicators_in_any_order(self, length):
    unnamed = lambda: MPI.Comm.Split.__wrapped__(MPI.COMM_WORLD)
    comms = [unnamed(), unnamed(), None, None]

    def f(xs):
      left, right = ring()
      coming = [jaxmpi.irecv(xs[0], left, comm=comm) for comm in comms]
      sent = [jaxmpi.isend(x, right, comm=comm) for x, comm in zip(xs, comms)]
      got = jaxmpi.wait(coming[::-1] + sent)[3::-1]
      return sum(10**i * y.sum() for i, y in enumerate(got))

    gradient = jax.grad(f)(jnp.zeros((4, length)))
    self.assertClose(gradient[:, -1], np.array([1, 10, 100, 1000]))

  def test_gradient_of_more_requests_than_mpi_sends_at_once(self):
    steps = np.arange(3000.0)

    def f(xs):
      got = jax.lax.map(lambda r: jaxmpi.wait(r)[0], jax.lax.map(post, xs))
      return (rank + steps) @ got

    self.assertClose(jax.jit(jax.grad(f))(steps), ring()[1] + steps)

  def test_requests_after_a_burst_and_beside_one_that_stays_open(self):
    launcher.skip_on_gpu()

    @jax.jit
    def shift_all(xs):
      return jax.lax.map(lambda r: jaxmpi.wait(r)[0], jax.lax.map(post, xs))

    left, right = ring()
    burst = np.arange(60_000.0)  # Enough for the table to give its memory back.
    self.assertClose(shift_all(rank + burst), left + burst)
    late = jaxmpi.irecv(0.0, left, tag=7)
    self.assertClose(shift_all(rank + burst[:200]), left + burst[:200])
    jaxmpi.send(10.0 + rank, right, tag=7)
    self.assertClose(jaxmpi.wait(late), 10.0 + left)

  def test_long_messages_of_two_dtypes_in_any_order(self):
    left, right = ring()
    xs = [np.full(5000, rank, dtype) for dtype in (float, int, int, float)]
    coming = [
      jaxmpi.irecv(xs[0], left),
      jaxmpi.irecv(xs[1]),
      jaxmpi.irecv(xs[2], left),
    ]
    sent = [jaxmpi.isend(x, right) for x in xs]
    got = [jaxmpi.recv(xs[3], left), *jaxmpi.wait(coming[::-1] + sent)[:3]]
    self.assertIdentical(got[::-1], [x - rank + left for x in xs])

  def test_transposes_without_running(self):
    def f(x):
      first, second = post(x, tag=1), post(2 * x, tag=2)
      return 3 * jaxmpi.wait(second)[0] + jaxmpi.wait(first)[0]

    back = lambda ct: jax.linear_transpose(f, 1.0)(ct)[0]
    self.assertEqual(jax.jit(back)(rank + 1.0), 7 * (ring()[1] + 1))
    again = jax.jit(jax.linear_transpose(back, 1.0))
    self.assertEqual(again(rank + 1.0)[0], 7 * (ring()[0] + 1))

  @parameterized.parameters("jax", "jaxmpi")
  def test_checkpoint(self, library):
    checkpoint = jax.checkpoint if library == "jax" else jaxmpi.checkpoint
    f = checkpoint(lambda x: jnp.sin(x * shift(x * x)))
    twin = lambda xs: jnp.sin(xs * rolled(xs * xs))
    self.assertMatchesTwin(f, twin, random(size, 3))
    replayed = ("Recv", "REPLAY") in calls(jax.grad(f), 1.0)
    self.assertEqual(replayed, library == "jaxmpi")

  def test_explicit_tokens(self):
    def f(x):
      sent, token = jaxmpi.isend(x * x, ring()[1], token=jax.lax.create_token())
      coming, token = jaxmpi.irecv(x, ring()[0], token=token)
      return jaxmpi.wait(coming, token=jaxmpi.wait(sent, token=token))[0]

    twin = lambda xs: rolled(xs * xs)
    self.assertMatchesTwin(f, twin, random(size, 3), order=1)

  def test_waiting_twice_raises(self):
    def f(x):
      requests = post(x)
      with self.assertRaisesRegex(ValueError, "wait on rank .*already waited"):
        jaxmpi.wait([requests, requests])
      y, _ = jaxmpi.wait(requests)
      with self.assertRaisesRegex(ValueError, "wait on rank .*already waited"):
        jaxmpi.wait(requests[0])
      return y

    self.assertEqual([f(rank), jax.jit(f)(rank)], [ring()[0]] * 2)

  def test_both_branches_may_wait_for_one_request(self):
    requests = post(rank)
    branches = [lambda k=k: k * jaxmpi.wait(requests)[0] for k in (2, 3)]
    self.assertEqual(jax.lax.switch(rank, branches), (2 + rank) * ring()[0])


if __name__ == "__main__":
  absltest.main()
