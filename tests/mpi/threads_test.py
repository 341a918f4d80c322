"""Two threads use one communicator at once, each with a tag of its own."""

import concurrent.futures

import jax
import jax.numpy as jnp
from absl.testing import absltest, parameterized
from harness import MPI, RankTest, jaxmpi, rank, ring


def shift(x, tag, comm):
  """Sends `x` twice around the ring, by each kind of call."""
  left, right = ring()
  tags = {"sendtag": tag, "recvtag": tag, "comm": comm}
  x, _ = jaxmpi.sendrecv((x, 1), (x, 1), left, right, **tags)
  coming = jaxmpi.irecv(x, left, tag=tag, comm=comm)
  sent = jaxmpi.isend(x, right, tag=tag, comm=comm)
  return jaxmpi.wait((coming, sent))[0]


class ThreadsTest(RankTest):
  env = {"PJRT_NPROC": "4"}

  @parameterized.product(length=[2, 20_000], default=[True, False])
  def test_values_and_gradients(self, length, default):
    comm = None if default else MPI.COMM_WORLD

    @jax.jit
    def both(x, tag):
      gradient = jax.grad(lambda x: (x * shift(x, tag, comm)).sum())(x)
      return shift(x, tag, comm), gradient

    def work(tag):
      for step in range(50):
        x = jnp.full(length, 100.0 * tag + step + rank)
        self.assertClose(both(x, tag), (x, 2 * x))

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
      list(pool.map(work, [1, 2]))


if __name__ == "__main__":
  absltest.main()
