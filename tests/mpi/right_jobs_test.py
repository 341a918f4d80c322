"""Jobs that look like mistakes, and must end well.

They run with so little patience that each pause outlasts it several times.
"""

import ctypes
import pathlib
import tempfile

import launcher
from absl.testing import absltest, parameterized

JOBS = {
  "peer_that_sleeps_or_computes": """
    if rank: time.sleep(3)
    assert jaxmpi.allreduce(1.0) == 2
    busy = jax.jit(lambda x: jnp.tanh(x @ x))
    x, end = jnp.ones((300, 300)), time.monotonic() + 3 * rank
    while time.monotonic() < end: x = busy(x).block_until_ready()
    assert jaxmpi.allreduce(1.0) == 2
    """,
  "thread_that_sends_later": """
    send = lambda: jaxmpi.send(5.0, 1)
    if rank == 0: threading.Timer(3, send).start()
    else: jaxmpi.send(jaxmpi.recv(0.0, 0), 0)
    assert rank or jaxmpi.recv(0.0, 1) == 5
    """,
  "main_thread_that_sends_later_by_mpi4py": """
    slow = lambda x: jax.lax.fori_loop(0, 9, lambda _, x: x @ x, x)
    receive = jax.jit(lambda x: jaxmpi.recv(x, peer, comm=world) + slow(x))
    x = jnp.zeros((300, 300))
    got = receive(x)
    time.sleep(3)
    world.Send(jax.device_get(x), peer)
    assert not got.any()
    """,
  "root_that_waits_for_a_third_rank": """
    # Rank 1 has left the reduction, and waits for its result.
    if rank == 2: time.sleep(3)
    total = jaxmpi.reduce(1, MPI.SUM, 0)
    if rank == 0: jaxmpi.send(total, 1)
    assert rank != 1 or jaxmpi.recv(0, 0) == 3
    """,
  "fourth_rank_that_is_late_after_others_have_freed": """
    comm = world.Dup()
    if rank == 3: time.sleep(4)
    jaxmpi.gatherv(jnp.ones(1), [1] * 4, 0, comm=comm)
    comm.Free()
    """,
  "ranks_that_take_turns_with_mpi4py": """
    import numpy as np
    comm = world.Split()
    for turn in range(4):
      x = np.ones(1 + turn, np.float32)
      if turn % 2 == rank: x = jaxmpi.allreduce(x, comm=comm)
      else: comm.Allreduce(MPI.IN_PLACE, x)
      assert (x == 2).all()
    if rank: jaxmpi.alltoallv(np.ones(2, "f"), [1, 1], [1, 1], comm=comm)
    else: comm.Alltoallv([x[:2], [1, 1]], [x[2:], [1, 1]])
    """,
  "threads_on_equal_communicators": """
    def work(comm, n):
      for _ in range(50): jaxmpi.bcast(jnp.ones(n), 0, comm=comm)
      jax.effects_barrier()
    # Those of the last two are unknown, like those of a library in C.
    unknown = lambda: MPI.Comm.Split.__wrapped__(world)
    comms = [world.Split(), world.Split(), unknown(), unknown()]
    for comm in comms: jaxmpi.barrier(comm=comm)
    for pair in (comms[:2], comms[2:]):
      jobs = zip(pair, (1, 2))
      threads = [threading.Thread(target=work, args=job) for job in jobs]
      for thread in threads[:: 1 - 2 * rank]: thread.start()
      for thread in threads: thread.join()
    """,
  "threads_whose_first_calls_are_alike": """
    def work(tag):
      time.sleep(0.5 * (tag != rank))
      assert jaxmpi.sendrecv(1, 1, peer, peer, sendtag=tag, recvtag=tag) == 1
    threads = [threading.Thread(target=work, args=[tag]) for tag in (0, 1)]
    for thread in threads: thread.start()
    for thread in threads: thread.join()
    """,
  "free_while_a_thread_waits_for_what_follows": """
    comm, x = world.Dup(), jnp.zeros((300, 300))
    @jax.jit
    def work(x):
      jaxmpi.send(jaxmpi.recv(x, 1) @ x + 1, 1, comm=comm)
    if rank == 0:
      thread = threading.Thread(target=work, args=[x])
      thread.start(); thread.join(); comm.Free()
      assert comm == MPI.COMM_NULL
    world.Barrier()
    if rank:
      jaxmpi.send(x, 0)
      assert jaxmpi.recv(x, 0, comm=comm).all()
    """,
  "wait_after_free": """
    def f(x):
      comm = world.Dup()
      both = jaxmpi.irecv(x, peer, comm=comm), jaxmpi.isend(x, peer, comm=comm)
      comm.Free()
      return (1 + rank) * jaxmpi.wait(both)[0]
    assert jax.grad(f)(1.0) == 1 + peer
    """,
  "request_of_mpi4py_that_outlives_its_communicator": """
    comm = world.Split()
    requests = [comm.irecv(source=peer), comm.isend(rank, peer)]
    comm.Free()
    assert MPI.Request.waitall(requests)[0] == peer
    """,
  "error_in_a_forked_worker": """
    import multiprocessing
    def load():
      thread = threading.Thread(target=lambda: 1 / 0)
      thread.start(); thread.join()
    child = multiprocessing.get_context("fork").Process(target=load)
    child.start(); child.join()
    assert jaxmpi.allreduce(1) == 2
    """,
  "second_import": """
    import importlib, sys
    alone = jax.jit(lambda x: jaxmpi.allreduce(x, comm=MPI.COMM_SELF))
    alone(1)
    for name in [n for n in sys.modules if n.startswith("jaxmpi")]:
      del sys.modules[name]
    again = importlib.reload(importlib.import_module("jaxmpi"))
    assert (again.allreduce(1, comm=world.Dup()), alone(1)) == (2, 1)
    """,
  "serialized_gradient_with_a_receive_posted": """
    from jax.experimental import serialize_executable as se
    def f(x):
      if rank == 0: return jaxmpi.send(x, 1), jaxmpi.allreduce(1.0)
      request = jaxmpi.irecv(x, 0)
      return jaxmpi.allreduce(1.0), jaxmpi.wait(request)
    x = jnp.ones(1 << 18)
    g = jax.jit(lambda x: jax.jvp(f, (x,), (x,))).lower(x).compile()
    got = se.deserialize_and_load(*se.serialize(g))(x)
    assert not rank or got[1][1].all()
    """,
  "exported_function_with_a_constant_input": """
    checks = [jax.export.DisabledSafetyCheck.custom_call("jaxmpi_Allreduce")]
    f = jax.jit(lambda x: jaxmpi.allreduce(x))
    call = jax.export.export(f, disabled_checks=checks)(1.0).call
    assert jax.grad(lambda x: x * call(3.0 if rank else x))(1.0) == 4 + 2 * peer
    """,
}
# A program with a host callback holds its caller, and cannot be serialized.
CPU_ONLY = {
  "main_thread_that_sends_later_by_mpi4py",
  "free_while_a_thread_waits_for_what_follows",
  "serialized_gradient_with_a_receive_posted",
  "exported_function_with_a_constant_input",
}


class RightJobsTest(parameterized.TestCase):
  def assertEndsWell(self, job):
    self.assertEqual(job.returncode, 0, job.stderr)
    self.assertNotIn("jaxmpi on rank", job.stderr)

  @parameterized.named_parameters((name, name) for name in JOBS)
  def test_ends_well(self, name):
    if name in CPU_ONLY:
      launcher.skip_on_gpu()
    ranks = 2 + ("third_rank" in name) + 2 * ("fourth_rank" in name)
    self.assertEndsWell(launcher.run_impatient(ranks, JOBS[name]))

  def test_long_wait_says_so_once(self):
    job = launcher.run_impatient(
      2,
      """
      jaxmpi.sendrecv(0, 0, peer, peer).block_until_ready()
      ctypes.c_double.in_dll(native, "jaxmpi_notice_seconds").value = 1
      time.sleep(3 * rank)
      jaxmpi.sendrecv(0, 0, peer, peer, sendtag=3, recvtag=3)
      """,
    )
    self.assertEndsWell(job)
    self.assertEqual(job.stderr.count("goes on waiting"), 1)
    self.assertRegex(job.stderr, "sendrecv on rank 0: goes on .*peer 1, tag 3")

  def test_workers_of_mpi4py_futures(self):
    source = launcher.PRELUDE + (
      "from mpi4py import futures\n"
      "def task(x):\n"
      "  return float(jax.grad(lambda x: jaxmpi.allreduce(x) ** 2)(x))\n"
      "if __name__ == '__main__':\n"
      "  with futures.MPIPoolExecutor() as pool:\n"
      "    print(task(1.0), pool.submit(task, 3.0).result())\n"
    )
    with tempfile.TemporaryDirectory() as folder:
      script = pathlib.Path(folder, "script.py")
      script.write_text(source)
      job = launcher.run(2, "-P", "-m", "mpi4py.futures", script)
    self.assertEndsWell(job)
    self.assertEqual(job.stdout, "2.0 6.0\n")

  def test_library_with_another_mpi_is_not_called(self):
    with tempfile.TemporaryDirectory() as folder:
      stub = pathlib.Path(folder, "stub.so")
      launcher.compile_c("int MPI_Allreduce(void) { return 0; }", stub)
      source = (
        "from mpi4py import MPI; import ctypes, sys\n"
        f"ctypes.CDLL(sys.argv[1], {ctypes.RTLD_GLOBAL})\n"
        "import jaxmpi; assert jaxmpi.allreduce(1.0) == 2"
      )
      self.assertEndsWell(launcher.run(2, "-P", "-c", source, stub))


if __name__ == "__main__":
  absltest.main()
