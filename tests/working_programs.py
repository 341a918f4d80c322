"""Programs that work on stock JAX, and that run through a patch of the fork.

parity_test.py runs this file on both. It prints, for each program, what a user
can observe: its results, its callbacks and how often a warm call compiles.

A program is a function that sets up, and returns the function to call. Its name
starts with the mechanism that it runs through.
"""

import collections
import contextlib
import dataclasses
import functools
import hashlib
import json
import logging
import queue
import sys
import traceback

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax._src import tree_util
from jax.custom_batching import custom_vmap, sequential_vmap
from jax.custom_derivatives import linear_call
from jax.experimental import checkify, io_callback
from jax.experimental import pallas as pl
from jax.experimental.ode import odeint
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

X = np.float32([0.5, -1.5, 2.0, 3.0])
XS = np.float32(np.arange(16).reshape(4, 4) / 8 - 0.7)
ONE = np.float32(1)
SCALAR = jax.ShapeDtypeStruct((), np.float32)

PROGRAMS = {}
log = []


def program(f):
  PROGRAMS[f.__name__] = f
  return f


def note(label, *values):
  log.append([label, *(np.asarray(x).tolist() for x in values)])


def show(label, *values, ordered=True):
  jax.debug.callback(functools.partial(note, label), *values, ordered=ordered)


def write(label, *values):
  io_callback(functools.partial(note, label), None, *values, ordered=True)


def mesh(kind=AxisType.Auto):
  return jax.make_mesh((4,), ("i",), (kind,))


def sharded(f, in_specs=None, out_specs=None):
  return jax.shard_map(
    f, mesh=mesh(), in_specs=in_specs or P("i"), out_specs=out_specs or P("i")
  )


def spread(x):
  return jax.device_put(x, NamedSharding(mesh(), P("i")))


def in_kernel(f, x):
  def kernel(x_ref, out_ref):
    out_ref[...] = f(x_ref[...])

  return pl.pallas_call(kernel, jax.typeof(x), interpret=True)(x)


def exported(f, x):
  blob = jax.export.export(jax.jit(f))(x).serialize(vjp_order=1)
  return jax.export.deserialize(blob).call


def gradient(f):
  return jax.grad(lambda x: jnp.sum(f(x) ** 2))


def everywhere(f):
  """Differentiates an elementwise `f` in each place that interprets a jaxpr."""
  calls = [
    gradient(f),
    jax.jit(gradient(jax.vmap(f))),
    jax.jit(gradient(sharded(f))),
    jax.jit(gradient(jax.checkpoint(f))),
    gradient(exported(f, X)),
    jax.jit(lambda x: in_kernel(gradient(f), x)),
  ]
  return lambda: [call(X) for call in calls] + [calls[1](spread(X))]


def stablehlo(f, *args):
  return hashlib.sha256(jax.jit(f).lower(*args).as_text().encode()).hexdigest()


def steps(f, x, length=3):
  return lax.scan(lambda x, _: (f(x), None), x, length=length)[0]


def trips(f, x):
  return lax.while_loop(
    lambda c: c[0] < 2, lambda c: (c[0] + 1, f(c[1])), (0, x)
  )[1]


def sine_with_vjp(in_fwd=lambda x: None, in_bwd=lambda ct: None, **options):
  f = jax.custom_vjp(lambda x: jnp.sin(x))
  f.defvjp(
    lambda x: (in_fwd(x), (jnp.sin(x), x))[1],
    lambda x, ct: (in_bwd(ct), (jnp.cos(x) * ct,))[1],
    **options,
  )
  return f


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Pair:
  a: jax.Array
  b: jax.Array


# Zeros and float0


@program
def float0_beside_a_float_result():
  f = jax.custom_vjp(lambda x: (2 * x, (x > 0).astype(np.int32)))
  f.defvjp(lambda x: (f(x), None), lambda _, cts: (2 * cts[0],))
  return everywhere(lambda x: jnp.multiply(*f(x)))


@program
def float0_in_jacobians():
  f = lambda p: Pair(p.a * p.b, jnp.exp(1j * p.a).real)
  return lambda: (jax.jacfwd(f)(Pair(X, X)), jax.jacrev(f)(Pair(X, X)))


@program
def defjvps_with_a_constant():
  f = jax.custom_jvp(lambda x, y: x * y)
  f.defjvps(lambda t, _, x, y: t * y, lambda t, _, x, y: x * t)
  return everywhere(lambda x: f(x, 3.0) + f(2.0, x) + f(x, x))


@program
def defjvps_of_relu():
  return everywhere(jax.nn.relu)


@program
def skipped_transpose_with_a_none_cotangent():
  cut = jax.custom_vjp(lambda x, y: x + y)
  cut.defvjp(lambda x, y: (x + y, None), lambda _, ct: (ct, None))
  return everywhere(lambda x: cut(x, 3 * jnp.sin(x)))


@program
def scan_zeros_with_unused_carries():
  def f(x):
    body = lambda c, w: ((jnp.sin(c[1]) * w, c[2] + w, c[2] * x), c[0])
    return lax.scan(body, (x, 2 * x, x * x), jnp.arange(4.0))[0][0]

  return everywhere(f)


@program
def scan_zeros_with_explicit_sharding():
  body = lambda c, w: ((jnp.tanh(c[0] * w), c[1] + c[0]), None)
  f = jax.jit(gradient(lambda x: lax.scan(body, (x, x), jnp.arange(3.0))[0][0]))

  def run():
    with jax.set_mesh(mesh(AxisType.Explicit)):
      return f(jax.device_put(X, P("i")))

  return run


@program
def device_put_of_a_tree():
  sharding = NamedSharding(mesh(), P("i"))
  f = lambda x: jnp.multiply(*jax.device_put((x, X), sharding))
  return lambda: (gradient(f)(X), jax.jvp(f, (X,), (X,)))


@program
def reductions_of_two_operands():
  def f(x):
    both = lambda p, q: (p[0] + q[0], jnp.maximum(p[1], q[1]))
    return sum(lax.reduce((x, x * x), (0.0, -jnp.inf), both, (0,)))

  pool = lambda x: lax.reduce_window(x, -jnp.inf, lax.max, (2,), (2,), "VALID")
  return lambda: (jax.grad(f)(X), gradient(pool)(X))


@program
def optimize_remat_at_second_order():
  f = sine_with_vjp(optimize_remat=True)
  second = jax.jit(gradient(gradient(jax.checkpoint(f))))
  return lambda: second(X)


@program
def stop_gradient_of_every_leaf():
  ref = jax.new_ref(X)

  def f(x):
    tree = lax.stop_gradient([x, jax.random.key(0), 3, ref, np.int8(1)])
    return x * tree[0]

  slope = jax.jit(gradient(f))
  return lambda: (gradient(f)(X), slope(X))


@program
def odeint_with_arguments():
  def f(x):
    rate = lambda y, t, p, k: -p.a * y * k + p.b * x
    return odeint(rate, x, jnp.arange(2.0), Pair(x * x, X), 0.5)[1]

  slope = jax.jit(gradient(f))
  return lambda: slope(X)


@program
def closure_convert_of_a_traced_integer():
  def f(w, i):
    g, hoisted = jax.closure_convert(lambda x: (x * w)[i], X)
    note("hoisted", len(hoisted))
    return g(X, *hoisted)

  slope = jax.jit(jax.grad(f))
  return lambda: slope(ONE, 2)


# Effects


@program
def debug_nans_names_the_operation():
  def f(x):
    show("x", x)
    return jnp.log(x) + 1

  def run():
    try:
      with jax.debug_nans(True):
        jax.jit(f)(-ONE)
    except FloatingPointError as error:
      return str(error).splitlines()[0]

  return run


@program
def kept_effects_in_a_differentiated_scan():
  def step(x):
    write("step", x)
    return x

  f = lambda x: steps(lambda y: y * step(lax.stop_gradient(y)), x)
  slope = jax.jit(gradient(f))
  return lambda: slope(X)


@program
def kept_effects_of_a_tangent_logger():
  f = jax.custom_jvp(lambda x: 2 * x)
  f.defjvp(lambda p, t: (show("t", t[0]), (2 * p[0], 2 * t[0]))[1])
  return lambda: (gradient(f)(X), jax.jvp(f, (X,), (X,)))


@program
def kept_effects_under_checkpoint():
  f = jax.checkpoint(lambda x: (show("x", x), jnp.sin(jnp.sin(x)))[1])
  return lambda: gradient(f)(X)


@program
def while_that_prints():
  f = lambda x: trips(lambda y: (show("y", y), jnp.sin(y))[1], x)
  return lambda: (jax.jvp(f, (X,), (X,)), jax.linearize(f, X)[1](X))


@program
def while_that_writes_beside_a_gradient():
  step = lambda y: (write("y", y), y + 1)[1]
  slope = jax.jit(gradient(lambda x: x * trips(step, lax.stop_gradient(x))))
  return lambda: slope(X)


@program
def while_with_a_ref():
  def f(x):
    total = jax.new_ref(0.0)

    def step(y):
      total[...] += 1
      return jnp.sin(y)

    return trips(step, x) * total[...]

  push = jax.jit(lambda x: jax.jvp(f, (x,), (x,)))
  return lambda: push(X)


@program
def while_with_a_scratch_ref():
  def step(carry):
    count, y = carry
    scratch = jax.new_ref(jnp.int32(0))
    scratch[...] = count + 1
    return scratch[...], jnp.sin(y)

  f = lambda x: lax.while_loop(lambda c: c[0] < 3, step, (np.int32(0), x))[1]
  push = jax.jit(lambda x: jax.linearize(f, x)[1](x))
  return lambda: push(X)


@program
def batched_cond_that_checks():
  def positive(x):
    checkify.check(x > -9, "too small")
    return x

  f = checkify.checkify(jax.vmap(lambda x: lax.cond(x > 0, positive, abs, x)))
  f = jax.jit(f)
  return lambda: f(X)[1]


@program
def fast_path_with_a_stateful_callback():
  numbers = iter(range(99))
  draw = lambda: np.float32(next(numbers))
  f = jax.jit(lambda x: x + io_callback(draw, SCALAR, ordered=True))
  return lambda: [f(X), f(X)]


@program
def fast_path_beside_several_devices():
  f = jax.jit(lambda x: (write("sum", x.sum()), 2 * x)[1], donate_argnums=0)
  return lambda: [f(spread(X)), f(jnp.array(X))]


# Tokens


@program
def tokens_through_jit_and_loops():
  f = jax.jit(lambda x, t: (2 * x, lax.after_all(t, lax.create_token())))
  loop = jax.jit(lambda x: steps(lambda c: f(*c), (x, lax.create_token()))[0])
  return lambda: (f(X, lax.create_token())[0], loop(X))


@program
def tokens_leave_a_program_with_one_effect_alone():
  effectful = lambda x: (write("x", x), x)[1]
  return lambda: jax.jit(effectful).lower(X).as_text().count("after_all")


# Pytrees


@program
def pytrees_name_their_leaves():
  lowered = jax.jit(lambda p: {"y": Pair(p.b, p.a)}).lower(Pair(X, ONE))
  return lambda: (
    hashlib.sha256(lowered.as_text().encode()).hexdigest(),
    repr(lowered.args_info),
    repr(lowered.compile().out_info),
  )


@program
def pytrees_in_export_and_shard_map():
  f = lambda p: Pair(p.a * p.b, p.b)
  call = jax.export.export(jax.jit(f))(Pair(X, X)).call
  split = jax.jit(sharded(f, (Pair(P("i"), P("i")),)))
  return lambda: (call(Pair(X, X)), split(Pair(X, X)))


@program
def pytrees_in_custom_root():
  def f(x):
    residual = lambda p: Pair(p.a - x, p.b - x * x)
    solve = lambda _, p: Pair(x, x * x)
    return lax.custom_root(residual, Pair(x, x), solve, lambda _, y: y).b

  slope = jax.jit(jax.vmap(gradient(f)))
  return lambda: slope(XS)


# Custom rules


@program
def linear_call_with_a_callback():
  double = lambda _, x: (show("x", x, ordered=False), 2 * x)[1]
  slope = jax.jit(gradient(lambda x: linear_call(double, double, (), x)))
  return lambda: slope(X)


@program
def checkify_of_custom_rules():
  f = lambda x: jax.nn.relu(x) + sine_with_vjp()(x)
  checked = jax.jit(checkify.checkify(gradient(f), checkify.float_checks))
  return lambda: checked(X)[1]


@program
def rule_batching_of_a_straight_through_estimator():
  f = jax.custom_jvp(lambda soft, hard: hard)
  f.defjvp(lambda p, t: (p[1], t[0]))
  shared = jax.jit(jax.vmap(f, (0, None), None))
  each = jax.jit(jax.vmap(lambda x: x * f(x, 2.0)))
  return lambda: (shared(X, ONE), each(X))


@program
def rule_batching_along_a_mesh_axis():
  f = jax.vmap(sine_with_vjp(), 1, 1, spmd_axis_name="i")
  slope = jax.jit(gradient(jax.jit(f)))

  def run():
    with jax.set_mesh(mesh()):
      return slope(XS)

  return run


@program
def custom_vmap_in_forward_mode():
  f = custom_vmap(lambda x, w: x * w)
  f.def_vmap(lambda _, batched, x, w: (note("rule", batched), (x * w, True))[1])
  push = jax.jit(jax.vmap(lambda x: jax.jvp(f, (x, ONE), (x, ONE))))
  rows = jax.jit(jax.vmap(sequential_vmap(lambda x: (show("x", x), x)[1])))
  return lambda: (push(X), rows(X))


@program
def rule_that_captures_a_live_tracer():
  def f(x, s):
    scale = jax.custom_vjp(lambda x: s * x)
    scale.defvjp(lambda x: (s * x, None), lambda _, ct: (s * ct,))
    shift = jax.custom_jvp(lambda x: x + 1)
    shift.defjvp(lambda p, t: (p[0] + 1, s * t[0]))
    return steps(lambda x: shift(scale(x)), x).sum()

  calls = jax.jit(f), jax.grad(f)
  return lambda: [call(X, 2.0) for call in calls]


@program
def refs_that_checkpoint_and_loops_already_allowed():
  def f(x):
    state = jax.new_ref(x)
    state[...] *= x
    return state[...]

  forward = lambda x: jax.jvp(lambda x: steps(f, x), (x,), (x,))
  return lambda: (gradient(jax.checkpoint(f))(X), forward(X))


# Always-active operations


@program
def fwd_rule_in_every_place():
  return everywhere(sine_with_vjp())


@program
def fwd_rule_that_prints_an_unused_result():
  f = sine_with_vjp(lambda x: show("fwd", x), lambda ct: show("bwd", ct))
  return lambda: jax.grad(lambda x: (f(2 * x).sum(), f(x)), has_aux=True)(X)


@program
def fwd_rule_that_writes():
  f = sine_with_vjp(lambda x: write("fwd", x), lambda ct: write("bwd", ct))
  slope = jax.jit(gradient(lambda x: steps(f, x)))
  return lambda: (gradient(f)(X), slope(X))


@program
def fwd_rule_that_is_not_traceable():
  f = sine_with_vjp(lambda x: note("fwd", float(x[0])))
  return lambda: gradient(f)(X)


@program
def custom_function_of_constants_runs_once():
  @jax.custom_jvp
  def f(x):
    note("body", float(x[0]))
    write("x", x)
    return x

  f.defjvp(lambda p, t: note("rule"))
  return lambda: gradient(lambda x: x * f(X))(X)


@program
def flax_nnx_with_state():
  from flax import nnx

  model = nnx.Sequential(
    nnx.Linear(4, 4, rngs=nnx.Rngs(0)),
    nnx.BatchNorm(4, rngs=nnx.Rngs(1)),
    nnx.Dropout(0.5, rngs=nnx.Rngs(2)),
  )
  loss = nnx.remat(lambda model: sine_with_vjp()(model(XS)).sum())
  step = nnx.jit(nnx.value_and_grad(loss))
  return lambda: jax.tree.leaves((step(model), nnx.grad(loss)(model)))


@program
def pure_programs_lower_alike():
  def f(x):
    y = steps(jax.checkpoint(lambda y: jax.nn.gelu(y @ XS)), x)
    return lax.cond(x[0] > 0, jax.nn.softmax, jax.nn.relu, y)

  hashes = [stablehlo(g, X) for g in (gradient(f), jax.hessian(f))]
  return lambda: hashes


# Captures


@program
def captures_a_logger_and_a_queue():
  logger, rows = logging.getLogger("steps"), queue.Queue()

  def body(x, _):
    logger.debug("tracing")
    jax.debug.callback(lambda x: rows.put(x), x)
    return jax.nn.relu(x + 1), None

  return lambda: (lax.scan(body, X, length=2), rows.get(), rows.get())


@program
def captures_a_history_of_results():
  class Trainer:
    def __init__(self):
      self.rate, self.epoch, self.history = 0.1, 0, collections.deque()

    def step(self, x, _):
      return x - self.rate * gradient(sine_with_vjp())(x), None

    def run(self):
      self.epoch += 1
      self.history.append(lax.scan(step, X, length=2)[0])
      return self.history[-1]

  trainer = Trainer()
  step = trainer.step
  return trainer.run


@program
def captures_under_a_gradient():
  state = {"rate": 2.0, "calls": 0}
  body = lambda x, _: (jax.nn.relu(x * state["rate"]), None)
  slope = gradient(lambda x: lax.scan(body, x, length=2)[0])

  def run():
    state["calls"] += 1
    return slope(X)

  return run


@program
def captures_a_large_array_and_a_counter():
  state = {"table": np.arange(5000, dtype=np.float32), "calls": 0}
  lookup = lambda i, x: x + jnp.asarray(state["table"])[i]

  def run():
    state["calls"] += 1
    return lax.fori_loop(0, 3, lookup, X)

  return run


@program
def captures_beside_shard_map_and_a_kernel():
  state = {"rate": 2.0, "calls": 0}
  scale = lambda x: x * state["rate"]
  branch = lambda x: sharded(scale)(x) + in_kernel(scale, x)

  def run():
    state["calls"] += 1
    return lax.cond(True, branch, jnp.sin, X)

  return run


@program
def captures_in_checkpoint_and_odeint():
  state = {"rate": 2.0, "calls": 0}
  rate = lambda y, t: -state["rate"] * jax.nn.softplus(y)
  slope = gradient(jax.checkpoint(lambda x: steps(lambda y: rate(y, 0), x)))
  times = jnp.arange(2.0)

  def run():
    state["calls"] += 1
    return slope(X), odeint(rate, X, times)

  return run


@program
def captures_beside_a_primitive_with_opaque_parameters():
  import lineax

  state = {"matrix": XS + 3 * np.eye(4, dtype=np.float32), "calls": 0}

  def body(x, _):
    show("x", x)
    operator = lineax.MatrixLinearOperator(jnp.asarray(state["matrix"]))
    return jax.jit(lambda x: lineax.linear_solve(operator, x).value)(x), None

  def run():
    state["calls"] += 1
    return lax.scan(body, X, length=2)

  return run


@program
def captures_with_new_callbacks_that_look_alike():
  @dataclasses.dataclass(eq=False)
  class Rows:
    values: list

    def __call__(self, x):
      self.values.append(float(x))

  def run_once():
    rows, last = Rows([]), 1.0

    def remember(x):
      nonlocal last
      last = float(x)

    def body(x, _):
      jax.debug.callback(rows, x)
      jax.debug.callback(remember, x)
      return jax.nn.relu(x), None

    def run(x):
      lax.scan(body, np.float32(x), length=1)
      jax.effects_barrier()
      return rows.values.pop(), last

    return run

  return lambda: (run_once()(1.0), run_once()(2.0))


@program
def captures_nothing_that_it_may_touch():
  class Lazy:
    def __getattribute__(self, name):
      note("touched", name)
      return super().__getattribute__(name)

    def __eq__(self, other):
      note("compared")

    __hash__ = None

  lazy = Lazy()
  f = lambda x: x if x.ndim else lazy.value
  return lambda: lax.cond(True, f, f, X)


def observe(set_up, compilations):
  """Calls a program three times. The last call should find all compiled."""
  log.clear()
  run, results = set_up(), []
  for _ in range(3):
    compilations.clear()
    leaves, tree = jax.tree.flatten(run())
    results.append([str(tree), *map(describe, leaves)])
    jax.effects_barrier()
  return {"results": results, "log": log, "compilations": len(compilations)}


def describe(x):
  if isinstance(x, jax.Array):
    return [str(jax.typeof(x)), len(x.devices()), x.tolist()]
  return str(x)


class NodeTypes:
  def __contains__(self, cls):
    return jax.tree_util.default_registry.is_node(cls)


def main():
  # Flax needs this private name, which stock JAX has removed.
  vars(tree_util).setdefault("_registry", NodeTypes())
  compilations = []

  def listen(event, *_, **__):
    if event.endswith("backend_compile_duration"):
      compilations.append(event)

  jax.monitoring.register_event_duration_secs_listener(listen)
  for name, set_up in PROGRAMS.items():
    try:
      with contextlib.redirect_stdout(sys.stderr):
        seen = observe(set_up, compilations)
    except Exception:
      seen = {"error": traceback.format_exc()}
    print(json.dumps([name, seen]), flush=True)


if __name__ == "__main__":
  main()
