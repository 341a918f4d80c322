"""With no setting, a mistake or a deadlock ends the job, and is named."""

import launcher
from absl.testing import absltest, parameterized

# Each is a number of ranks, a program, and patterns that its output must have.
MISTAKES = {
  "dtype": (
    2,
    "jaxmpi.allreduce(sum([1.5] * peer))",
    r"rank 0: allreduce\(float32\[], op=SUM\)\n  rank 1: allreduce\(int32",
  ),
  "tree_on_a_part_of_the_ranks": (
    3,
    """
    comm = world.Split(rank > 0)
    jaxmpi.allgather({"ab"[rank == 2]: 1.0}, comm=comm)
    """,
    r"rank 0 \(1 in COMM_WORLD\): allgather\(\['a']: float32",
    r"rank 1 \(2 in COMM_WORLD\): allgather\(\['b']: float32",
  ),
  "length_that_mpich_takes_for_fatal": (
    2,
    "jaxmpi.scan(jnp.ones(4 + 4 * rank))",
    r"scan\(float32\[4]",
    r"scan\(float32\[8]",
  ),
  "empty_tree": (
    2,
    "jaxmpi.bcast(None if rank else 1.0, 0)",
    r"rank 1: bcast\(None, root=0\)",
  ),
  "one_call_of_many_in_a_job_that_goes_on": (
    2,
    """
    def step(i, x):
      reduce = lambda op: lambda x: jaxmpi.allreduce(x, op)
      odd = (i == 30_000) & (rank == 1)
      return jax.lax.cond(odd, reduce(MPI.MIN), reduce(MPI.MAX), x)
    jax.lax.fori_loop(0, 50_000, step, 1)
    time.sleep(1000)
    """,
    "collective 30001 on the default.*\n.*op=MAX.*\n.*op=MIN",
  ),
  "after_calls_of_mpi4py": (
    2,
    """
    world.Barrier() if rank else jaxmpi.barrier(comm=world)
    jaxmpi.bcast(1.0, rank, comm=world)
    """,
    r"collective 2 on COMM_WORLD.*\n.*root=0\)\n.*root=1\)",
  ),
  "counts": (
    3,
    "jaxmpi.alltoallv(jnp.ones(3), [1] * 3, [1, 1 + 2 * (rank == 2), 1])",
    r"alltoallv.*recvcounts\[1] on rank 2 is 3",
    r"but sendcounts\[2] on rank 1 is 1",
  ),
  "order_of_pullbacks": (
    2,
    """
    f = jaxmpi.checkpoint(jaxmpi.allreduce)
    backs = [jax.vjp(f, x)[1] for x in (1.0, 2.0)]
    for back in backs[:: 1 - 2 * rank]: back(1.0)
    """,
    "same order:\n.*for collective 1\n.*for collective 2",
  ),
  "order_of_differentiation": (
    2,
    """
    f = jax.grad(lambda x: jaxmpi.allreduce(x) ** 3)
    (jax.grad(f) if rank else f)(1.0)
    """,
    "under differentiation\n.*under differentiation of order 2",
  ),
  "small_leaf_of_shared_weights": (
    2,
    """
    small = jnp.full(100_000, 1e-9).at[777].mul(1 + rank)
    jax.grad(lambda w: jaxmpi.from_shared(w)[0])((2e11, small))
    """,
    "a shared value differs between rank 0 and rank 1.*\n  from_shared",
  ),
  "shared_sum_that_meets_local_data": (
    2,
    "jax.grad(lambda x: x * jaxmpi.sum_to_shared(x))(1.0 + rank)",
    "a shared value differs.*\n  sum_to_shared.*backward",
  ),
  "shape_of_a_long_message": (
    2,
    """
    x = jnp.ones((200, 300))
    jaxmpi.recv(x.T, 0) if rank else jaxmpi.send(x, 1)
    """,
    r"recv on rank 1: .*\n  expected: float32\[300,200]\n  sent: float32\[200,",
  ),
  "long_requests_in_the_wrong_order": (
    2,
    """
    xs = [jnp.ones(9999), jnp.ones(9999, int)]
    if rank: jaxmpi.wait([jaxmpi.irecv(x, 0) for x in xs[::-1]][::-1])
    else: jaxmpi.wait([jaxmpi.isend(x, 1) for x in xs])
    """,
    r"wait on rank 1: .*\n  expected: float32\[9999]\n  sent: int32",
  ),
  "long_message_for_a_short_one": (
    2,
    "jaxmpi.recv(1.0, 0) if rank else jaxmpi.send(jnp.ones(9999), 1)",
    r"expected: float32\[]\n  sent: float32\[9999]",
  ),
  "loops_of_different_lengths": (
    2,
    """
    def step(_, x):
      for _ in range(1 + rank):
        x = jaxmpi.sendrecv(x, x, peer, peer)
      return x
    f = lambda x, n: jax.lax.fori_loop(0, n, step, x)
    jax.jit(jax.grad(jaxmpi.checkpoint(f)))(1.0, 4 - 2 * rank)
    """,
    "a shared value differs.*\n.*the number of steps of a while_loop",
  ),
  "message_into_a_loop": (
    2,
    """
    def f(x, n):
      jaxmpi.send(x, peer)
      step = lambda _, x: jaxmpi.sendrecv(x, x, peer, peer)
      return jax.lax.fori_loop(0, n, step, x) + jaxmpi.recv(x, peer)
    jax.jit(jax.grad(jaxmpi.checkpoint(f)))(1.0, 3)
    """,
    r"expected: .*inside a while_loop\n  sent: .*differentiation\n",
  ),
  "wildcard_in_a_loop": (
    2,
    """
    step = lambda _, x: jaxmpi.sendrecv(x, x, MPI.ANY_SOURCE, peer)
    f = lambda x, n: jax.lax.fori_loop(0, n, step, x)
    jax.jit(jax.grad(jaxmpi.checkpoint(f)))(1.0, 3)
    """,
    "cannot replay a receive from ANY_SOURCE",
  ),
  "grids_that_differ": (
    2,
    "jaxmpi.Grid((8,), periodic=rank == 1).pad(jnp.ones(4))",
    r"rank 1: Grid.pad\(float32\[8], width=\(1,\)\), on Grid\(\(8,\), periodic",
  ),
  "plans_that_differ": (
    2,
    """
    plans = [jaxmpi.Ghosts([2 * rank, 2 * rank + 1], [i]) for i in (0, 1)]
    plans[rank].gather(jnp.ones(2))
    """,
    r"rank 1: Ghosts.gather\(float32\[]\), by plan",
  ),
  "rows_beyond_capacity": (
    2,
    "jaxmpi.route(jnp.ones(3), [1, 1, 1], capacity=4)",
    "route on rank 1: its capacity is 4 rows, but a capacity of 6 is needed",
  ),
  "route_to_no_rank": (
    2,
    "jaxmpi.route(jnp.ones(2), [0, 2], capacity=4)",
    "expected dest from 0 to 1, or PROC_NULL, but found 2 in row 1",
  ),
  "gradient_at_one_end_of_an_empty_message": (
    2,
    """
    send = lambda x: jaxmpi.send(x[:0], 1, comm=world) or x.sum()
    x = jnp.ones(1)
    jaxmpi.recv(x[:0], 0, comm=world) if rank else jax.grad(send)(x)
    """,
    "recv on rank 1: (?s:.*)under differentiation",
  ),
  "specs_that_differ": (
    2,
    """
    rows = jaxmpi.Blocks([2, 3] if rank else [3, 2])
    jaxmpi.on_global(jnp.sin, rows, rows)(jnp.ones(3))
    """,
    r"rank 1: on_global.*with the program and specs",
  ),
  "global_programs_that_differ": (
    2,
    """
    rows = jaxmpi.Blocks([2, 2])
    jaxmpi.on_global(lambda x: x * (1.0 + rank), rows, rows)(jnp.ones(2))
    """,
    r"rank 1: on_global.*with the program and specs",
  ),
  "shared_operand_that_differs": (
    2,
    "jaxmpi.on_global(jnp.sin, None, None)(jnp.ones(2) * rank)",
    "a shared value differs.*\n.*on_global",
  ),
  "block_result_that_is_not_shared": (
    2,
    """
    rows = jaxmpi.Blocks([2, 2])
    total = jaxmpi.on_blocks(jnp.sum, rows, None)
    jaxmpi.on_global(total, rows, None)(jnp.ones(2) * rank)
    """,
    "a shared value differs.*\n.*on_blocks",
  ),
  "shared_result_that_meets_local_data": (
    2,
    """
    total = jaxmpi.on_global(jnp.sum, jaxmpi.Blocks([2, 2]), None)
    jax.grad(lambda x: total(x) * (1.0 + rank))(jnp.ones(2))
    """,
    "a shared value differs.*\n.*on_global.*backward",
  ),
  "gradient_at_one_end": (
    2,
    """
    f = lambda x: jaxmpi.sendrecv(x, x, peer, peer, comm=world)
    (jax.grad(f) if rank else f)(1.0)
    """,
    "outside differentiation|sent: .*under differentiation",
  ),
  "collective_left_over": (
    2,
    """
    comm = world.Dup()
    if rank: jaxmpi.bcast(1.0, 1, comm=comm)
    comm.Free()
    """,
    "rank 0 is done with .* never made collective 1:\n  rank 1: bcast",
  ),
  "message_left_over": (
    2,
    "rank or jaxmpi.send(1.0, 1, tag=7)",
    "rank 1: a send from rank 0 with tag 7, on the default .* never received",
  ),
  "message_left_on_a_freed_communicator": (
    2,
    """
    comm = world.Split()
    rank or jaxmpi.send(1.0, 1, comm=comm)
    jax.effects_barrier(); world.Barrier(); comm.Free()
    """,
    "a send from rank 0 .* never received",
  ),
  "derivative_left_over": (
    2,
    """
    f = lambda x: jaxmpi.recv(x, 0) if rank else (jaxmpi.send(x, 1), x)[1]
    back = jax.vjp(f, 1.0)[1]
    rank and back(1.0)
    """,
    "rank 0: a derivative from rank 1 .* never received",
  ),
  "constant_that_the_peer_takes_for_linear": (
    2,
    """
    def f(x):
      return x + jaxmpi.recv(0.0, 0) if rank else (jaxmpi.send(0.0, 1), x)[1]
    jax.linear_transpose(f, 1.0)(1.0)
    """,
    "never received",
  ),
  "tag_beyond_32_bits": (
    1,
    """
    jax.config.update("jax_enable_x64", True)
    jax.jit(lambda tag: jaxmpi.send(1.0, 0, tag=tag))(2**40 + 1)
    """,
    "expected a tag from 0 to .*beyond 32 bits",
  ),
  "program_of_another_rank": (
    2,
    """
    from jax.experimental import serialize_executable as se
    f = jax.jit(lambda: jaxmpi.gather(jnp.ones(99), 1)).lower().compile()
    se.deserialize_and_load(*world.bcast(se.serialize(f)))()
    """,
    "gather on rank 1: it was compiled for rank 0",
  ),
}

DEADLOCKS = {
  "rank_that_exits": (
    2,
    """
    if rank: raise SystemExit
    jaxmpi.allreduce(1.0).block_until_ready()
    """,
    "deadlock: rank 0 waits for rank 1, which has finished",
    r"allreduce on rank 0: .*all ranks: allreduce\(float32",
  ),
  "finished_rank_beside_a_busy_thread": (
    2,
    """
    threading.Thread(target=time.sleep, args=[1000], daemon=True).start()
    rank or print(jaxmpi.recv(1.0, 1))
    """,
    "rank 0 waits for rank 1, which has finished",
  ),
  "both_send_first": (
    2,
    """
    jaxmpi.allreduce(1)
    jaxmpi.send(jnp.ones(1 << 24), peer, tag=5)
    """,
    "rank 0 waits for rank 1; rank 1 waits for rank 0",
    r"send on rank 1: .*peer 0, tag 5.*last calls were:\n  allreduce\(int32",
  ),
  "half_of_a_long_sendrecv": (
    2,
    """
    x = jnp.ones(1 << 18)
    if rank: [jaxmpi.recv(x, 0) for _ in range(2)]
    else: jaxmpi.sendrecv(x, x, 1, 1)
    """,
    "deadlock",
  ),
  "while_a_third_rank_works": (
    3,
    """
    if rank == 2: time.sleep(1000)
    print(jaxmpi.recv(1.0, 0) if rank else jaxmpi.allreduce(1.0))
    """,
    "rank 0 waits for rank 1; rank 1 waits for rank 0",
    "rank 2: not in a call",
  ),
  "any_source_beside_an_idle_thread": (
    2,
    """
    threading.Thread(target=threading.Event().wait, daemon=True).start()
    float(jaxmpi.recv(1.0))
    """,
    "rank 0 waits for any rank",
  ),
  "collective_of_mpi4py": (
    2,
    "world.Barrier() if rank else jaxmpi.barrier()",
    "mpi4py's Barrier on rank 1",
    "jaxmpi.barrier on rank 0",
  ),
  "replay_at_one_end": (
    2,
    """
    f = lambda x: jaxmpi.sendrecv(x, x, peer, peer) ** 2
    jax.grad(jaxmpi.checkpoint(f) if rank else f)(1.0)
    """,
    r"sendrecv \(replay\) on rank 1",
  ),
  "threads_that_fill_the_pool": (
    2,
    """
    import os
    slow = lambda x: jax.lax.fori_loop(0, 9, lambda _, x: x @ x, x)
    receive = jax.jit(lambda x, tag: jaxmpi.recv(x, peer, tag=tag) + slow(x))
    send = jax.jit(lambda x, tag: jaxmpi.send(slow(x), peer, tag=tag))
    x, tags = jnp.zeros((300, 300)), range(2 * os.cpu_count())
    for tag in tags: threading.Thread(target=receive, args=(x, tag)).start()
    time.sleep(2)
    for tag in tags: send(x, tag)
    """,
    "deadlock",
    "PJRT_NPROC",
  ),
}
# A host callback has no such pool, and cannot be serialized.
CPU_ONLY = {"threads_that_fill_the_pool", "program_of_another_rank"}


class MistakesTest(parameterized.TestCase):
  @parameterized.named_parameters(
    (name, name, *case) for name, case in (MISTAKES | DEADLOCKS).items()
  )
  def test_is_named(self, name, ranks, source, *patterns):
    if name in CPU_ONLY:
      launcher.skip_on_gpu()
    job = launcher.run_impatient(ranks, source)
    self.assertNotEqual(job.returncode, 0)
    for pattern in patterns:
      self.assertRegex(job.stderr, pattern)


if __name__ == "__main__":
  absltest.main()
