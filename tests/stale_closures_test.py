"""Control flow sees what a function captures now, and keeps its caches."""

import contextvars
import dataclasses
import functools
import gc
import inspect
import sys
import threading
import types
import weakref
from functools import partial
from unittest import mock

import beartype.door
import jax
import jax.numpy as jnp
import jaxtyping
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax
from jax._src import api_util
from jax._src import test_util as jtu
from jax.custom_derivatives import linear_call
from jax.experimental.ode import odeint
from jax.experimental.xla_metadata import xla_metadata_call

jax.config.parse_flags_with_absl()

ONE = np.float32(1)
RATE = None


class Scaler:
  rate = None

  def scale(self, *args):
    return self.rate * args[-1]

  def step(self, carry, _):
    return self.scale(carry), None


class Indirect(Scaler):
  __call__ = Scaler.scale

  def __getitem__(self, _):
    return self.rate

  @property
  def view(self):
    return self.rate

  @classmethod
  def of_class(cls, x):
    return cls.rate * x

  def scale(self, *args):
    return super().scale(*args)


class Slotted:
  __slots__ = ("rate", "unset")


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Params:
  rate: float = 0.0


class Reader:
  def __init__(self):
    self.copy = RATE


# Each capture returns x -> rate * x, and a function that sets the rate.


def by_attribute(make_owner, make_f):
  def capture():
    owner = make_owner()
    return make_f(owner), partial(setattr, owner, "rate")

  return capture


def by_item(make_owner, key, make_f):
  def capture():
    owner = make_owner()
    return make_f(owner), partial(owner.__setitem__, key)

  return capture


def by_cell():
  rate = None

  def assign(value):
    nonlocal rate
    rate = value

  return lambda x: rate * x, assign


def through(wrap):
  def capture():
    f, assign = by_cell()
    g = wrap(f)
    return lambda x: g(x), assign

  return capture


def by_chain():
  outer = types.SimpleNamespace(parts={"k": [Scaler()]})
  return (
    lambda x: outer.parts["k"][0].rate * x,
    partial(setattr, outer.parts["k"][0], "rate"),
  )


def by_global(f):
  return lambda: (f, partial(setattr, sys.modules[__name__], "RATE"))


def by_installed_code():
  source = "def helper(x): return rate * x\ndef f(x): return helper(x)"
  space = {}
  exec(compile(source, "site-packages/model.py", "exec"), space)
  return space["f"], partial(space.__setitem__, "rate")


def with_rule(f):
  g = jax.custom_jvp(f)
  g.defjvp(lambda ps, ts: (f(*ps), f(*ts)))
  return g


def apply(owner, x):
  return owner.rate * x


def subclass():
  return type("Sub", (Indirect,), {})


CAPTURES = {
  "cell": by_cell,
  "chain": by_chain,
  "global": by_global(lambda x: RATE * x),
  "inner_code": by_global(lambda x: sum(RATE * y for y in [x])),
  "constructor": by_global(lambda x: Reader().copy * x),
  "helper": through(lambda f: f),
  "checkpoint": through(jax.checkpoint),
  "grad": through(lambda f: jax.grad(lambda x: f(x) * x / 2)),
  "custom_jvp": through(with_rule),
  "method": by_attribute(Scaler, lambda o: o.scale),
  "super": by_attribute(Indirect, lambda o: o.scale),
  "callable": by_attribute(Indirect, lambda o: o),
  "operator": by_attribute(Indirect, lambda o: lambda x: o[0] * x),
  "property": by_attribute(Indirect, lambda o: lambda x: o.view * x),
  "class": by_attribute(subclass, lambda c: c().scale),
  "classmethod": by_attribute(subclass, lambda c: c.of_class),
  "slot": by_attribute(Slotted, lambda o: lambda x: apply(o, x)),
  "partial": by_attribute(Scaler, lambda o: partial(apply, o)),
  "Partial": by_attribute(Scaler, lambda o: jax.tree_util.Partial(apply, o)),
  "default": by_attribute(Scaler, lambda o: lambda x, o=o: o.rate * x),
  "keyword": by_attribute(Scaler, lambda o: lambda x, *, o=o: o.rate * x),
  "module": by_attribute(
    lambda: types.ModuleType("settings"), lambda m: lambda x: m.rate * x
  ),
  "function": by_attribute(lambda: lambda: 0, lambda f: lambda x: f.rate * x),
  "thread": by_attribute(threading.local, lambda o: lambda x: o.rate * x),
  "getattr": by_attribute(
    Scaler, lambda o: lambda x, k="rate": getattr(o, k) * x
  ),
  "pytree": by_attribute(Params, lambda p: lambda x: jax.tree.leaves(p)[0] * x),
  "static": by_attribute(
    Scaler, lambda o: partial(jax.checkpoint(apply, static_argnums=0), o)
  ),
  "named_vars": by_item(dict, "k", lambda vars: lambda x: vars["k"] * x),
  "installed": by_installed_code,
  "dict": by_item(dict, "k", lambda d: lambda x: d["k"] * x),
  "list": by_item(lambda: [0] * 500, -1, lambda xs: lambda x: xs[-1] * x),
}


def batchable(f):
  g = jax.custom_batching.custom_vmap(f)
  g.def_vmap(lambda _, batched, x: (f(x), batched[0]))
  return g


def first_tangent(f):
  return jax.grad(jax.custom_gradient(lambda x: (x, f)))


# Each wraps f in a function that gives JAX the same objects on each call.
CALLERS = {
  "cond": lambda f: partial(lax.cond, True, f, f),
  "switch": lambda f: partial(lax.switch, 0, [f, f]),
  "scan": lambda f: (
    lambda x, body=lambda c, _: (f(c), None): lax.scan(body, x, length=1)[0]
  ),
  "fori_loop": lambda f: partial(lax.fori_loop, 0, 1, lambda _, x: f(x)),
  "while_loop": lambda f: partial(
    lax.while_loop, lambda x: x == 1, lambda x: f(x)
  ),
  "checkpoint": jax.checkpoint,
  "odeint": lambda f: (
    lambda x, rate=lambda y, t: f(ONE): odeint(rate, 0 * x, jnp.arange(2.0))[1]
  ),
  "custom_root": lambda f: partial(
    lax.custom_root,
    lambda y: y - f(ONE),
    solve=lambda g, y: y - g(y),
    tangent_solve=lambda _, y: y,
  ),
  "piecewise": lambda f: lambda x: jnp.piecewise(x, [True], [f]),
  "linear_call": lambda f: partial(
    linear_call, lambda _, x: f(x), lambda _, x: f(x), ()
  ),
  "custom_vmap": batchable,
  "custom_gradient": first_tangent,
  "xla_metadata_call": partial(xla_metadata_call, tag="a"),
  "reduce": lambda f: (
    lambda x, op=lambda a, b: jnp.maximum(a, f(ONE)) + 0 * b: lax.reduce(
      jnp.full(2, x), ONE, op, (0,)
    )
  ),
  "apply": lambda f: lambda x: jnp.full(1, x).at[0].apply(f)[0],
}


def of_rate(caller, capture):
  f, assign = CAPTURES[capture]()
  call = CALLERS[caller](f)

  def run(rate):
    assign(rate)
    return call(ONE)

  return run


class StaleClosuresTest(jtu.JaxTestCase):
  @parameterized.parameters(*CAPTURES)
  def test_capture_is_followed(self, capture):
    run = of_rate("cond", capture)
    self.assertEqual([run(2.0), run(3.0)], [2, 3])

  @parameterized.parameters(*CALLERS)
  def test_caller_sees_a_new_value(self, caller):
    run = of_rate(caller, "method")
    self.assertAllClose([run(2.0), run(3.0)], [2, 3], check_dtypes=False)

  @parameterized.parameters(
    "cond", "switch", "scan", "fori_loop", "checkpoint", "custom_root"
  )
  def test_each_gradient_sees_its_own_tracer(self, caller):
    run = of_rate(caller, "cell")
    run(2.0)
    slope = jax.grad(lambda rate: run(rate) ** 2)
    self.assertEqual([slope(2.0), slope(3.0)], [4, 6])

  def test_gradient_after_a_plain_call(self):
    run = of_rate("cond", "method")
    self.assertEqual(run(2.0), 2)
    self.assertEqual(jax.grad(run)(2.0), 1)

  def test_two_values_in_one_trace(self):
    run = of_rate("scan", "dict")
    self.assertEqual(jax.jit(lambda a, b: run(a) - run(b))(5.0, 3.0), 2)

  @jax.numpy_dtype_promotion("standard")
  def test_equal_values_of_other_types(self):
    f, assign = by_cell()
    for rate in 1, 1.0, 0.0, -0.0:
      assign(rate)
      out = lax.cond(True, f, f, np.int32(1))
      self.assertEqual(repr(out.item()), repr(rate))

  def test_new_array_at_the_address_of_an_old_one(self):
    owner = Scaler()
    f = lambda x: float(owner.rate[0]) * x
    for rate in range(4):
      owner.rate = None
      owner.rate = np.full(1, rate)
      self.assertEqual(lax.cond(True, f, f, ONE), rate)

  def test_small_array_that_changes_in_place(self):
    rates = np.ones(3, np.float32)
    f = lambda x: rates.sum() * x
    for rate in 2, 3:
      rates[:] = rate
      self.assertEqual(lax.cond(True, f, f, ONE), 3 * rate)

  def test_table_too_large_to_walk(self):
    table = {i: [float(i)] for i in range(20_000)}
    f = lambda x: table[19_999][0] * x
    for table[19_999][0] in 2.0, 3.0:
      self.assertEqual(lax.cond(True, f, f, ONE), table[19_999][0])

  def test_context_variable(self):
    rate = contextvars.ContextVar("rate")
    f = lambda x: rate.get() * x
    for value in 2.0, 3.0:
      rate.set(value)
      self.assertEqual(lax.cond(True, f, f, ONE), value)

  def test_list_of_arrays(self):
    rates = [jnp.float32(1), jnp.float32(1)]
    f = lambda x: rates[1] * x
    for rate in 2, 3:
      rates[1] = jnp.float32(rate)
      self.assertEqual(lax.cond(True, f, f, ONE), rate)

  def test_derivative_rule_is_followed(self):
    owner = Scaler()
    f = jax.custom_vjp(lambda x: x)
    f.defvjp(lambda x: (x, None), lambda _, ct: (owner.scale(ct),))
    for owner.rate in 2.0, 3.0:
      self.assertEqual(jax.grad(jax.checkpoint(f))(ONE), owner.rate)

  def test_ref_that_is_only_written(self):
    def write(x):
      ref[...] = x

    def run(x):
      nonlocal ref
      refs = [jax.new_ref(0.0), jax.new_ref(0.0)]
      for ref in refs:  # noqa: B007
        lax.cond(True, write, write, x)
      return [r[...] for r in refs]

    ref = None
    self.assertEqual(run(1.0), [1, 1])
    self.assertEqual(jax.jit(run)(2.0), [2, 2])

  def test_dead_tracer_that_the_walk_misses(self):
    rate = None
    read = jax.jit(lambda: rate)
    f = lambda x: read() * x

    def run(value):
      nonlocal rate
      rate = value
      return lax.cond(True, f, f, ONE) ** 2

    self.assertEqual([jax.grad(run)(2.0), jax.grad(run)(3.0)], [4, 6])

  def test_jit_drops_a_dead_tracer(self):
    f, assign = by_cell()
    jitted = jax.jit(f)

    def run(rate):
      assign(rate)
      return jitted(ONE) ** 2

    jax.eval_shape(run, 1.0)
    self.assertEqual([jax.grad(run)(2.0), jax.grad(run)(3.0)], [4, 6])
    self.assertEqual(jax.jvp(run, (4.0,), (1.0,)), (16, 8))
    self.assertEqual(run(5.0), 25)

  def test_jit_traces_once_over_a_tracer_of_a_suspended_trace(self):
    traced = []

    def f(x):
      double = jax.custom_vjp(lambda y: 2 * y)

      def forward(y):  # It runs outside the trace that x belongs to.
        jax.eval_shape(lambda: traced.append(1) or x * y)
        return 2 * y, None

      double.defvjp(forward, lambda _, ct: (2 * ct,))
      return double(x)

    self.assertEqual(jax.grad(f)(1.0), 2)
    self.assertLen(traced, 1)

  def test_jit_keeps_its_cache(self):
    f, assign = by_cell()
    for rate in 2.0, 3.0:
      assign(rate)
      self.assertEqual(lax.cond(True, f, f, ONE), rate)
      self.assertEqual(jax.jit(f)(ONE), 2)

  def test_unhashable_body(self):
    @dataclasses.dataclass
    class Body:
      rate: float

      def __call__(self, x, _):
        return self.rate * x, None

    scan = lambda rate: lax.scan(Body(rate), ONE, length=2)[0]
    self.assertEqual(jax.grad(scan)(3.0), 6)

  def test_unhashable_loop_body(self):
    @dataclasses.dataclass(slots=True)
    class Body:
      rate: float

      def __call__(self, _, x):
        return self.rate * x

    loop = lambda rate: lax.fori_loop(0, 2, Body(rate), ONE)
    self.assertEqual(jax.grad(loop)(3.0), 6)

  # Caches and lifetimes stay as they are on stock JAX.

  def count_traces(self, call, between=lambda: None):
    """Returns how many jaxprs a second call traces."""
    call()
    between()
    with jtu.count_events("trace_to_jaxpr")() as count:
      call()
    return count()

  @parameterized.parameters(*CAPTURES)
  def test_unchanged_capture_is_not_traced_again(self, capture):
    run, rate = of_rate("scan", capture), jnp.float32(2)
    self.assertEqual(self.count_traces(lambda: run(rate)), 0)

  @parameterized.parameters("checkpoint", "odeint", "piecewise", "reduce")
  def test_unchanged_caller_does_not_trace_again(self, caller):
    run = of_rate(caller, "method")
    self.assertEqual(self.count_traces(lambda: run(2.0)), 0)

  def count_compilations(self, call, between=lambda: None):
    """Returns how many programs a second and a third call compile."""
    call()
    with jtu.count_jit_and_pmap_lowerings() as count:
      for _ in range(2):
        between()
        call()
        jax.effects_barrier()
    return count()

  def test_attribute_that_is_not_read(self):
    owner = Scaler()
    owner.rate, step = 2.0, owner.step
    call = lambda: lax.scan(step, ONE, length=1)
    change = lambda: vars(owner).update(n=object())
    self.assertEqual(self.count_compilations(call, change), 0)

  @parameterized.parameters(lambda f: f, with_rule)
  def test_counts_and_logs_compile_nothing(self, wrap):
    calls, log, counts, owner = 0, [], {"n": 0}, Scaler()
    owner.calls = owner.total = 0

    def record(x):
      nonlocal calls
      calls += 1
      counts["n"] += 1
      owner.calls += 1
      owner.total += float(x)
      log.append(x)

    def body(x, _):
      jax.debug.callback(lambda x: record(x), x)
      return wrap(lambda x: 2 * x)(x), None

    call = lambda: lax.scan(body, ONE, length=1)
    self.assertEqual((self.count_compilations(call), calls), (0, 3))

  def test_new_callback_object_is_called(self):
    def body(x, _):
      jax.debug.callback(log.append, x)
      return x, None

    logs = [[], []]
    for log in logs:  # noqa: B007
      lax.scan(body, ONE, length=1)
      jax.effects_barrier()
    self.assertEqual(logs, [[1], [1]])

  def test_count_of_its_own_traces_is_no_change(self):
    traces = []
    f = lambda x: traces.append(None) or x
    for _ in range(3):
      lax.cond(True, f, jnp.sin, ONE)
    self.assertLen(traces, 1)

  def test_count_that_two_functions_share_is_no_change(self):
    count = 0

    def cond(x):
      nonlocal count
      count += 1
      return x < 3

    def body(x):
      nonlocal count
      count += 1
      return x + 1

    for _ in range(3):
      lax.while_loop(cond, body, ONE)
    self.assertEqual(count, 2)

  def test_count_that_is_also_read_is_followed(self):
    def f(x):
      nonlocal count
      count += 1
      return count * x

    for count in 1, 5:
      want = count + 1
      self.assertEqual(lax.cond(True, f, jnp.sin, ONE), want)

  def test_import_into_an_outer_variable_is_followed(self):
    module, rate = types.ModuleType("settings_of_a_test"), None
    module.__file__ = __file__
    sys.modules[module.__name__] = module
    self.addCleanup(sys.modules.pop, module.__name__)

    def f(x):
      nonlocal rate
      from settings_of_a_test import rate

      return rate * x

    for module.rate in 2.0, 3.0:
      self.assertEqual(lax.cond(True, f, jnp.sin, ONE), module.rate)

  def test_bookkeeping_of_a_standard_base_class_is_no_change(self):
    class Worker(threading.Thread):
      def step(self, x, _):
        return self.rate * x, None

      def report(self):
        return table

    table = {i: [i] for i in range(20_000)}
    worker = Worker(args=(table,))
    worker.rate, worker.on_exit, step = 2.0, worker.report, worker.step
    call = lambda: lax.scan(step, ONE, length=1)[0]
    self.assertEqual(self.count_traces(call), 0)
    worker.rate = 3.0
    self.assertEqual(call(), 3)

  def test_method_that_an_attribute_holds_is_followed(self):
    class Solver:
      def double(self, x):
        return 2 * x

      def triple(self, x):
        return 3 * x

    solver = Solver()
    f = lambda x: solver.step(x)
    for method, want in (solver.double, 2), (solver.triple, 3):
      solver.step = method
      self.assertEqual(lax.cond(True, f, f, ONE), want)

  def test_lazy_attribute_is_no_change(self):
    class Lazy(Scaler):
      @functools.cached_property
      def rate(self):
        return 2.0

    owner = Lazy()
    step = owner.step
    self.assertEqual(
      self.count_traces(lambda: lax.scan(step, ONE, length=1)), 0
    )
    owner.rate = 3.0
    self.assertEqual(lax.scan(step, ONE, length=1)[0], 3)

  def test_flag_in_an_assertion_is_no_change(self):
    def f(x):
      assert flags["may_trace"]
      return x

    flags = {"may_trace": True}
    call = lambda: lax.cond(True, f, f, ONE)
    self.assertEqual(self.count_traces(call, flags.clear), 0)

  def test_state_of_a_type_checker_is_no_change(self):
    scaler, traces = Scaler(), []

    @jaxtyping.jaxtyped(typechecker=beartype.beartype)
    def branch(x: jax.Array) -> jax.Array:
      traces.append(None)
      return scaler.scale(x)

    def run(rate):
      scaler.rate = rate
      beartype.door.is_bearable(1, type("New", (), {}))  # Fills its caches.
      return lax.cond(True, branch, branch, jnp.float32(1))

    self.assertEqual([run(2.0), run(2.0), len(traces)], [2, 2, 1])
    self.assertEqual(run(3.0), 3)

  def test_cache_does_not_keep_a_capture_alive(self):
    owner = Scaler()
    f = lambda x: owner.part.scale(x)
    owner.part = Scaler()
    owner.part.rate = 2.0
    lax.cond(True, f, f, ONE)
    part = weakref.ref(owner.part)
    del owner.part
    self.assertIsNone(part())

  def test_cache_does_not_keep_the_function_alive(self):
    class Local(Scaler):
      rate = jnp.ones(2)
      f = staticmethod(lambda x: Local.rate * x)  # noqa: F821

    jax.make_jaxpr(partial(lax.cond, True, Local.f, Local.f))(ONE)
    f = weakref.ref(Local.f)
    del Local
    gc.collect()
    self.assertIsNone(f())


class CostTest(jtu.JaxTestCase):
  def calls_of(self, module, name):
    """The names of the functions that a second cond passes to `name`."""
    owner = Scaler()
    owner.rate = 2.0
    call = lambda: lax.cond(True, lambda x: x, owner.scale, ONE)
    call()
    with mock.patch.object(module, name, wraps=getattr(module, name)) as spy:
      jax.make_jaxpr(call)()
    return [args[0].__name__ for args, _ in spy.call_args_list]

  def test_signature_is_inspected_once(self):
    self.assertNotIn("scale", self.calls_of(inspect, "signature"))

  def test_branches_are_described_once(self):
    names = self.calls_of(api_util, "fun_sourceinfo")
    self.assertEqual(names.count("scale"), 1)


if __name__ == "__main__":
  absltest.main(testLoader=jtu.JaxTestLoader())
