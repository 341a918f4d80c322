"""checkpoint, stop_gradient, vdot, norm, check_grads and custom rules."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from harness import MPI, RankTest, calls, jaxmpi, random, rank, ring, size


def step(u):
  return jnp.sin(u + jaxmpi.sendrecv(u * u, u, *ring()) * jaxmpi.allreduce(u))


def twin_step(us):
  return jnp.sin(us + jnp.roll(us * us, 1, 0) * us.sum(0))


def repeat(count, f):
  return lambda x: jax.lax.fori_loop(0, count, lambda _, u: f(u), x)


def roles(f, x):
  return {role for _, role in calls(jax.grad(lambda x: f(x).sum()), x)}


class CheckpointTest(RankTest):
  ranks = 3

  def test_nested_loops_match_twin(self):
    f = repeat(2, jaxmpi.checkpoint(repeat(2, jaxmpi.checkpoint(step))))
    self.assertMatchesTwin(f, repeat(4, twin_step), random(size, 3))

  def test_ranks_differ_inside(self):
    def twice(u):
      if rank == 0:
        return repeat(2, step)(u)
      return jax.jit(step)(jax.checkpoint(step)(u) if rank == 1 else step(u))

    f, xs = jaxmpi.checkpoint(twice), random(size, 3)
    self.assertMatchesTwin(f, repeat(2, twin_step), xs)
    _, linear = jax.linearize(f, xs[rank])
    want = jax.jvp(repeat(2, twin_step), (xs,), (xs,))[1]
    self.assertClose(linear(xs[rank]), want[rank])

  def test_only_ours_replays(self):
    x = random(3)
    self.assertIn("REPLAY", roles(jaxmpi.checkpoint(step), x))
    self.assertNotIn("REPLAY", roles(jax.checkpoint(step), x))

  def test_saves_no_message(self):
    def saved(checkpoint):
      back = jax.vjp(checkpoint(repeat(20, step)), random(1000))[1]
      leaves = jax.tree.leaves(back)
      return sum(getattr(leaf, "nbytes", 0) for leaf in leaves) / 8000

    self.assertLess(saved(jaxmpi.checkpoint), 1.5)
    self.assertGreater(saved(jax.checkpoint), 40)

  @parameterized.parameters("allreduce", "scan")
  def test_maximum_of_an_operand_that_is_rounded_two_ways(self, name):
    scales = itertools.cycle(np.array([1.0, 1.0 + 1e-15]))

    def f(x):
      scale = jax.pure_callback(lambda: next(scales), np.float64(0))
      return getattr(jaxmpi, name)(scale * x, MPI.MAX)

    got = jax.grad(jax.checkpoint(f))(10.0 - rank)
    self.assertClose(got, float(size * (rank == 0)))

  @parameterized.parameters("PROD", "MAX")
  def test_nonlinear_reductions(self, op):
    fold = {"PROD": jnp.prod, "MAX": jnp.max}[op]
    f = lambda x: jnp.sin(x * jaxmpi.allreduce(x, getattr(MPI, op)))
    twin = lambda xs: jnp.sin(xs * fold(xs, 0))
    self.assertMatchesTwin(jaxmpi.checkpoint(f), twin, random(size, 3), 1)

  def test_replayed_wildcard_matches_the_same_message(self):
    @jaxmpi.checkpoint
    def f(x):
      if rank:
        jaxmpi.send((x * x, rank), 0, tag=rank)
        return 0.0
      inbox = [jaxmpi.recv((x, 0)) for _ in range(size - 1)]
      return sum(r * jnp.sin(y) for y, r in inbox)

    x = 0.3 + rank
    self.assertClose(jax.grad(f)(x), rank * np.cos(x * x) * 2 * x)

  def test_rank_that_sends_only_integers(self):
    def f(x):
      if rank == 0:
        jaxmpi.checkpoint(lambda: jaxmpi.send(3, 1))()
      stage = lambda x: jnp.sin(x * jaxmpi.recv(0, 0))
      return jaxmpi.checkpoint(stage)(x) if rank == 1 else x

    self.assertClose(jax.grad(f)(0.5), 3 * np.cos(1.5) if rank == 1 else 1.0)

  def test_takes_the_options_of_jax_checkpoint(self):
    policy = jax.checkpoint_policies.dots_saveable
    g = lambda x, n: repeat(n, step)(x) if n > 0 else x
    f = jaxmpi.checkpoint(g, policy=policy, static_argnums=1, prevent_cse=False)
    twin = repeat(2, twin_step)
    self.assertMatchesTwin(lambda x: f(x, 2), twin, random(size, 3), 1)


class StopGradientTest(RankTest):
  def test_spin_up_in_a_while_loop(self):
    def spin_up(u):
      advance = lambda s: (s[0] + 1, step(s[1]))
      return jax.lax.while_loop(lambda s: s[0] < 3, advance, (0, u))[1]

    f = lambda x: step(x * jaxmpi.stop_gradient(spin_up)(x))
    settled = lambda xs: jax.lax.stop_gradient(repeat(3, twin_step)(xs))
    twin = lambda xs: twin_step(xs * settled(xs))
    self.assertMatchesTwin(f, twin, random(size, 3))

  def test_sends_no_derivative_for_closures_or_custom_rules(self):
    def f(x):
      g = jax.custom_jvp(step)
      g.defjvp(lambda *_: self.fail("The rule must not run."))
      return x * jaxmpi.stop_gradient(lambda: g(x) + jax.jit(step)(x))()

    x = random(3)
    self.assertEqual(roles(f, x), {"PRIMAL"})
    self.assertClose(jax.grad(lambda x: f(x).sum())(x), 2 * step(x))

  def test_one_jit_inside_and_outside(self):
    jitted = jax.jit(step)
    f = lambda x: jitted(jitted(x) * jaxmpi.stop_gradient(jitted)(x))
    g = lambda ys: twin_step(ys * jax.lax.stop_gradient(ys))
    self.assertMatchesTwin(f, lambda xs: g(twin_step(xs)), random(size, 3))

  def test_python_control_flow_on_its_values(self):
    @jaxmpi.stop_gradient
    def halvings(x, limit):
      count = 0
      while float(jaxmpi.norm(x / 2**count)) > limit:
        count += 1
      return count

    self.assertEqual(jax.grad(lambda x: x * halvings(x, limit=1))(4.0), 3)

  def test_under_and_around_vmap(self):
    xs = random(4, size, 3)
    want = jax.vmap(twin_step)(xs)[:, rank]
    for g in (
      jax.vmap(jaxmpi.stop_gradient(step)),
      jaxmpi.stop_gradient(jax.vmap(step)),
    ):
      loss = lambda x: (x * g(x)).sum()
      self.assertClose(jax.jit(jax.grad(loss))(xs[:, rank]), want)

  def test_gradient_inside_it_is_still_taken(self):
    inner = jax.grad(lambda x: jaxmpi.allreduce(x * x))
    outer = jax.grad(lambda x: x * jaxmpi.stop_gradient(inner)(x))
    self.assertClose(outer(3.0), 6.0 * size)

  def test_writes_to_a_ref(self):
    def f(x):
      ref = jax.new_ref(0.0)
      add = jax.jit(lambda: ref.set(jaxmpi.allreduce(x)))
      jaxmpi.stop_gradient(add)()
      return x * ref[...]

    self.assertClose(jax.jit(jax.grad(f))(1.0), float(size))

  def test_while_predicate_needs_nothing(self):
    def f(x):
      large = lambda u: jaxmpi.norm(u) > 0.1
      return jax.lax.while_loop(large, lambda u: u / 2, x)

    self.assertClose(jax.jvp(f, (1.0,), (1.0,)), (1 / 16, 1 / 16))


class CustomRulesTest(RankTest):
  @parameterized.parameters("jvp", "vjp")
  def test_rank_with_constant_inputs_takes_part(self, kind):
    body = lambda u: jaxmpi.allreduce(jnp.sin(u))
    if kind == "jvp":
      g = jax.custom_jvp(body)
      g.defjvp(lambda p, t: (g(*p), jaxmpi.allreduce(jnp.cos(p[0]) * t[0])))
    else:
      g = jax.custom_vjp(body)
      g.defvjp(
        lambda u: (g(u), u), lambda u, ct: (jnp.cos(u) * jaxmpi.allreduce(ct),)
      )
    f = lambda x: x * g(x if rank else 1.0)
    twin = lambda xs: xs.sum() * (jnp.sin(1.0) + jnp.sin(xs[1:]).sum())
    xs = random(size)
    for gradient in (jax.grad(f), jax.jit(jax.grad(f)), jax.grad(jax.jit(f))):
      self.assertClose(gradient(xs[rank]), jax.grad(twin)(xs)[rank])

  def test_implicit_solve_with_a_transposed_matvec(self):
    def solve(matvec, b):
      unfinished = lambda u: jaxmpi.norm(b - matvec(u)) > 1e-13
      return jax.lax.while_loop(
        unfinished, lambda u: u + (b - matvec(u)) / 4, b
      )

    def f(x):
      matvec = lambda v: (3 + x) * v - jaxmpi.sendrecv(v, v, *ring())
      return jax.lax.custom_linear_solve(matvec, jnp.sin(x), solve, solve)

    def twin(xs):
      matrix = jnp.diag(3 + xs) - jnp.roll(jnp.eye(size), 1, 0)
      return jnp.linalg.solve(matrix, jnp.sin(xs))

    self.assertMatchesTwin(f, twin, random(size))


class LinalgTest(RankTest):
  ranks = 3

  def test_trees_that_differ_between_ranks(self):
    tree = lambda r, x: [{}, {"a": x[:1], "b": jnp.sin(x)}, x][r]

    def f(x):
      a, b = tree(rank, x), tree(rank, x * x)
      return x * jaxmpi.vdot(a, b) / jaxmpi.norm(a)

    def twin(xs):
      a, b = (
        jnp.concatenate(jax.tree.leaves([tree(r, y[r]) for r in range(size)]))
        for y in (xs, xs * xs)
      )
      return xs * (a @ b) / jnp.linalg.norm(a)

    self.assertMatchesTwin(f, twin, random(size, 3))

  def test_complex_conjugates_the_first(self):
    a, b = random(size, 3) * (1 + 2j), random(size, 3, seed=1) * (3 - 1j)
    self.assertClose(jaxmpi.vdot(a[rank], b[rank]), np.vdot(a, b))
    self.assertClose(jaxmpi.norm(a[rank]), np.linalg.norm(a))
    self.assertEqual(
      jaxmpi.norm(a[rank].astype(np.complex64)).dtype, np.float32
    )

  def test_half_precision_and_integers(self):
    self.assertIdentical(
      jaxmpi.norm(np.full(3, 1000, np.float16)), np.float16(3000)
    )
    self.assertIdentical(jaxmpi.vdot(np.int32(2), np.int32(3)), np.int32(18))
    self.assertClose(jaxmpi.norm(np.full(3, 2)), 6.0)

  def test_norm_has_a_gradient_at_zero(self):
    self.assertClose(jax.grad(jaxmpi.norm)(np.zeros(2)), np.zeros(2))


class CheckGradsTest(RankTest):
  def test_accepts_what_jax_rejects(self):
    from jax import test_util

    x = random(3, seed=rank)
    jaxmpi.check_grads(jax.jit(step), (x,), 2)
    with self.assertRaises(AssertionError):
      test_util.check_grads(jax.jit(step), (x,), 1, modes=["rev"])

  @parameterized.parameters("float32", "complex128")
  def test_accepts_pytrees(self, dtype):
    f = jax.jit(lambda tree, n: {"y": step(tree["x"]) * n, "n": n})
    jaxmpi.check_grads(f, ({"x": random(3, seed=rank).astype(dtype)}, 2), 1)

  def test_accepts_a_rank_with_no_arguments(self):
    def f(*args):
      return jaxmpi.send(*args, 1) if rank == 0 else jaxmpi.recv(0.0, 0) ** 2

    jaxmpi.check_grads(f, () if rank else (0.5,), 2)

  def test_accepts_shared_values_by_the_documented_recipe(self):
    loss = lambda w: jaxmpi.sum_to_shared(jnp.sin(jaxmpi.from_shared(w) + rank))
    f = lambda w: jaxmpi.from_shared(loss(jaxmpi.sum_to_shared(w) / size))
    jaxmpi.check_grads(f, (0.5,), 1)

  @parameterized.parameters(1.0, 1e-8)
  def test_every_rank_hears_of_a_wrong_adjoint_on_one(self, scale):
    g = jax.custom_vjp(lambda x: x)
    g.defvjp(lambda x: (x, None), lambda _, ct: (ct * (1.01 if rank else 1),))
    f = lambda x: scale * step(g(x))
    with self.assertRaisesRegex(AssertionError, "the VJP is wrong"):
      jaxmpi.check_grads(f, (random(3, seed=rank),), 1, modes=["rev"])

  def test_names_the_rank_and_order_of_a_wrong_tangent(self):
    g = jax.custom_jvp(jnp.sin)
    slope = lambda x: jnp.cos(jax.lax.stop_gradient(x) if rank else x)
    g.defjvp(lambda p, t: (g(*p), slope(*p) * t[0]))
    jaxmpi.check_grads(g, (0.5,), 1)
    with self.assertRaisesRegex(
      AssertionError, r"JVP of the JVP .* ranks \[1\]"
    ):
      jaxmpi.check_grads(g, (0.5,), 2)


if __name__ == "__main__":
  absltest.main()
