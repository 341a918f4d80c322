"""A mistake on one rank ends the whole job, and names its cause."""

import os
import select
import signal
import subprocess
import sys
import tempfile

import launcher
from absl.testing import absltest, parameterized

CHECK, TIMEOUT = {"JAXMPI_CHECK": "1"}, {"JAXMPI_TIMEOUT": "1.5"}
FIRST_LINE = launcher.PRELUDE.count("\n") + 1


def at(line):
  return rf"at \S*script.py:{FIRST_LINE + line}\b"


# Each is an environment, a program, and patterns that its output must have.
MISTAKES = {
  "exception": (
    {},
    "1 / 0 if rank else jaxmpi.barrier()",
    "(?s)Traceback.*1 / 0.*ZeroDivisionError",
    "jaxmpi on rank 1: uncaught ZeroDivisionError",
  ),
  "exception_in_a_thread": (
    {},
    """
    import threading
    threading.Thread(target=lambda: rank and 1 / 0).start()
    jaxmpi.recv(1.0)
    """,
    "(?s)Traceback.*jaxmpi on rank 1: uncaught ZeroDivisionError",
  ),
  "waiting_twice_across_jit": (
    {},
    """
    request = jaxmpi.irecv(1.0, MPI.PROC_NULL)
    for _ in range(2): jax.jit(jaxmpi.wait)(request)
    """,
    "jaxmpi.wait on rank .: .*already waited for",
  ),
  "waiting_under_another_transformation": (
    {},
    """
    request = jaxmpi.irecv(1.0, 1 - rank)
    jax.grad(lambda x: x * jaxmpi.wait(request))(1.0)
    """,
    "jaxmpi.wait on rank .: .*only one of the two is under differentiation",
  ),
  "longer_message_to_irecv": (
    {},
    "jaxmpi.send(jnp.ones(3), 0) if rank else jaxmpi.wait(jaxmpi.irecv(1., 1))",
    r"jaxmpi.wait on rank 0: .*\n  expected: float32\[]\n  sent: float32\[3]",
  ),
  "transposed_receives_that_cannot_be_told_apart": (
    {},
    """
    def f(x):
      sent = [jaxmpi.isend(y, 1 - rank) for y in (x, 2 * x)]
      return jaxmpi.wait([jaxmpi.irecv(x, 1 - rank) for _ in sent] + sent)[0]
    jax.linear_transpose(f, 1.0)(1.0)
    """,
    r"jaxmpi.wait \(backward pass\) .*a tag of its own",
  ),
  "check_shows_each_call_and_line": (
    CHECK,
    """\
    if rank == 0: jaxmpi.reduce(jnp.ones((2, 3)), MPI.MAX, 1)
    if rank == 1: jaxmpi.allgatherv(jnp.ones((1, 2), int), [0, 1])
    """,
    rf"rank 0: reduce\(float32\[2,3\], op=MAX, root=1\), {at(0)}",
    rf"rank 1: allgatherv\(int32\[2\], counts=\(0, 1\)\), {at(1)}",
  ),
  "check_of_shapes_with_one_size": (
    CHECK,
    "jaxmpi.allreduce(jnp.ones((2, 3) if rank else (3, 2)))",
    r"rank 0: allreduce\(float32\[3,2\].*\n  rank 1: allreduce\(float32\[2,3\]",
  ),
  "check_of_counts": (
    CHECK,
    "jaxmpi.alltoallv(jnp.ones(2), [1, 1], [1, 1 + (rank == 0)])",
    r"alltoallv on rank 0 .*recvcounts\[1\] is 2, .* on rank 1 is 1",
  ),
  "check_of_a_gradient_on_one_rank": (
    CHECK,
    "(jax.grad(jaxmpi.allreduce) if rank else jaxmpi.allreduce)(1.0)",
    r"rank 0: allreduce\S+ op=SUM\), at.*\n  rank 1: .*under differentiation",
  ),
  "timeout_reports_each_stuck_rank": (
    TIMEOUT,
    """\
    f = lambda x: jaxmpi.sendrecv(x, x, 1 - rank, 1 - rank, sendtag=4)
    back = jax.jit(jax.vjp(f, 1.0)[1]).lower(1.0).compile()
    request = jaxmpi.irecv(1.0, 0, tag=7) if rank else None
    wait = jax.jit(lambda r: jaxmpi.wait(r)).lower(request).compile()
    jax.effects_barrier(); MPI.COMM_WORLD.Barrier()
    wait(request) if rank else back(1.0)
    """,
    rf"sendrecv \(backward pass\) on rank 0 {at(0)}: JAXMPI_TI.*peer 1, tag 4",
    rf"jaxmpi.wait on rank 1 {at(3)}: JAXMPI_TIMEOUT.*peer 0, tag 7",
  ),
  "timeout_names_a_rank_that_left": (
    TIMEOUT,
    "rank or jaxmpi.allgatherv(jnp.ones(1), [1, 1])",
    "jaxmpi.allgatherv on rank 0 .*JAXMPI_TIMEOUT ran out",
    "jaxmpi on rank 1: had finished",
  ),
  "unreadable_timeout": (
    {"JAXMPI_TIMEOUT": "5min"},
    "",
    "ValueError: .*JAXMPI_TIMEOUT to be a number of seconds.*'5min'",
  ),
  "unreadable_check": (
    {"JAXMPI_CHECK": "maybe"},
    "",
    "ValueError: .*JAXMPI_CHECK to be 1 or 0.*'maybe'",
  ),
}


class MistakeTest(parameterized.TestCase):
  @parameterized.named_parameters(
    (name, *case) for name, case in MISTAKES.items()
  )
  def test_ends_the_job(self, env, source, *patterns):
    job = launcher.run_script(2, source, env)
    self.assertNotEqual(job.returncode, 0)
    for pattern in patterns:
      self.assertRegex(job.stderr, pattern)

  def test_ctrl_c_ends_a_deadlock(self):
    source = launcher.PRELUDE + (
      "import os, threading\n"
      "stuck = jax.jit(lambda: jaxmpi.recv(1.0)).lower().compile()\n"
      "MPI.COMM_WORLD.Barrier()\n"
      "threading.Timer(1, os.write, [1, b'%d\\n' % os.getpid()]).start()\n"
      "print(stuck())"
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with launcher.start(2, "-P", "-c", source, **pipes) as job:
      try:
        spoke, _, _ = select.select([job.stdout], [], [], launcher.TIME_LIMIT)
        pid = job.stdout.readline().strip() if spoke else ""
        # To a rank, since Open MPI's mpiexec would kill them all by itself.
        if pid.isdecimal():
          os.kill(int(pid), signal.SIGINT)
        _, stderr = job.communicate(timeout=launcher.TIME_LIMIT)
      finally:
        launcher.stop(job)
    self.assertTrue(pid.isdecimal(), stderr)
    self.assertNotEqual(job.returncode, 0)
    self.assertRegex(
      stderr, "jaxmpi.recv on rank .: interrupted, after waiting"
    )


# A callback for MPI_Finalize. It is in C, as Python has gone by then at exit.
SAY_THREADS = """
#include <stdlib.h>
int say_threads(void) {
  return system("cat /proc/$PPID/task/*/comm | grep -cx jaxmpi; true");
}
"""


class ExitTest(parameterized.TestCase):
  @parameterized.parameters("pass", "MPI.Finalize()")
  def test_with_calls_and_requests_in_flight(self, ending):
    job = launcher.run_script(
      2,
      f"""
      big = jnp.ones((512, 512))
      step = lambda _, x: jaxmpi.allreduce(x @ x / 1024)
      jaxmpi.isend(big, 1 - rank, tag=3)
      jaxmpi.irecv(big, 1 - rank, tag=4)
      jax.jit(lambda x: jax.lax.fori_loop(0, 20, step, x))(big)
      {ending}
      """,
    )
    self.assertNotEqual(job.returncode, 0)
    self.assertRegex(job.stderr, r"isend on rank 0: .*tag 3\) was never waited")
    self.assertRegex(job.stderr, r"irecv on rank 1: .*tag 4\) was never waited")

  def test_queued_calls_end_before_mpi_starts_to(self):
    job = launcher.run_script(
      2,
      """
      step = lambda _, x: jaxmpi.allreduce(x @ x / 1024)
      y = jax.jit(lambda x: jax.lax.fori_loop(0, 200, step, x))(
          jnp.ones((512, 512)))
      ready = []  # The latest attribute is the first that MPI_Finalize deletes.
      key = MPI.Comm.Create_keyval(
          delete_fn=lambda *_: ready.append(y.is_ready()))
      MPI.COMM_SELF.Set_attr(key, None)
      MPI.Finalize()
      assert ready == [True] and y[0, 0] == 1, ready
      """,
    )
    self.assertEqual(job.returncode, 0, job.stderr)

  @parameterized.parameters("pass", "MPI.Finalize()")
  def test_threads_end_before_mpi_starts_to(self, ending):
    hook = self.enter_context(tempfile.TemporaryDirectory()) + "/hook.so"
    launcher.compile_c(SAY_THREADS, hook)
    job = launcher.run_script(
      1,
      f"""
      import ctypes
      echo = lambda x: jaxmpi.wait((jaxmpi.irecv(x, 0), jaxmpi.isend(x, 0)))[0]
      jax.grad(echo)(1.0).block_until_ready()
      say = ctypes.CDLL({hook!r}).say_threads
      say()
      mpi, key = ctypes.CDLL(MPI.__file__), ctypes.c_int()
      mpi.MPI_Comm_create_keyval(say, say, ctypes.byref(key), None)
      mpi.MPI_Comm_set_attr(ctypes.c_void_p(MPI.COMM_SELF.handle), key, None)
      {ending}
      """,
    )
    self.assertEqual(job.returncode, 0, job.stderr)
    self.assertEqual(job.stdout.split(), ["2", "0"])


def python(*args, **options):
  return subprocess.run(
    [sys.executable, "-P", *args],
    capture_output=True,
    text=True,
    timeout=launcher.TIME_LIMIT,
    **options,
  )


class StartTest(absltest.TestCase):
  def test_interactive_interpreter_survives(self):
    typed = "import jaxmpi\n1 / 0\nprint(jaxmpi.allreduce(42))\n"
    job = python("-i", input=typed)
    self.assertIn("ZeroDivisionError", job.stderr)
    self.assertEqual((job.returncode, job.stdout), (0, "42\n"))

  def test_lower_thread_level_is_refused(self):
    env = os.environ | {"MPI4PY_RC_THREAD_LEVEL": "funneled"}
    job = python("-c", "import jaxmpi", env=env)
    self.assertIn("ImportError: jaxmpi needs MPI_THREAD_MULTIPLE", job.stderr)

  def test_self_test(self):
    job = launcher.run(2, "-P", "-m", "jaxmpi", env={"JAXMPI_CHECK": " On\r"})
    self.assertEqual(job.returncode, 0, job.stderr)
    self.assertRegex(job.stdout, "(?s)MPI  .*check +on.*passed on 2 ranks")
    self.assertNotIn("warning", job.stderr)

  def test_self_test_warns_of_a_foreign_launcher(self):
    job = python("-m", "jaxmpi", env=os.environ | {"SLURM_STEP_NUM_TASKS": "4"})
    self.assertRegex(
      job.stderr, "4 processes .* each believes that it is alone"
    )


if __name__ == "__main__":
  absltest.main()
