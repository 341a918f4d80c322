"""Random programs with tokens and effects, and what they should do.

A program is a tree of statements over three float registers, an integer, a Ref
and a token. `on_jax` runs it with JAX's control flow and `toy_ops`, and
`on_numpy` with Python's. Each transformation has a twin that works by finite
differences, and a statement of what it does to the log of calls.
"""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import toy_ops
from hypothesis import strategies as st
from jax import lax
from jax.experimental import io_callback

X = np.array([0.3, -0.7, 0.5])
V = np.array([0.9, 0.4, -0.6])
STEP = 1e-4
DERIVATIVES = ("jvp", "linearize", "vjp")

# How an operation is ordered: the arguments of `toy_ops.Op`, and whether the
# program threads a token through it.
CARRIERS = {
  "token": ({}, True),
  "one_chain_token": ({"one_chain": True}, True),
  "active_token": ({"active": True}, True),
  "active_one_chain_token": ({"active": True, "one_chain": True}, True),
  "ordered": ({"ordered": True}, False),
  "active_ordered": ({"active": True, "ordered": True}, False),
}
PURE = {
  "constant": lambda np, a, b, n: np.ones(3) / 2,
  "copy": lambda np, a, b, n: a,
  "product": lambda np, a, b, n: np.sin(a) * b,
  "sum": lambda np, a, b, n: np.cos(a + b),
  "count": lambda np, a, b, n: a / np.asarray(1 + n % 3, float),
}


def _scratch(a, b, n):
  ref = jax.new_ref(jnp.zeros(3))
  ref[...] = a
  ref[...] *= b
  return ref[...]


def _capturing(kind, a, b, n):
  """Each rule captures a traced value, whose variable then changes."""
  for scale in (jnp.asarray(1 + n % 2, float), 0.5):
    if kind == "jvp":
      f = jax.custom_jvp(lambda x: scale * jnp.sin(x))
      f.defjvp(lambda p, t: (scale * jnp.sin(*p), scale * jnp.cos(*p) * t[0]))
    else:
      f = jax.custom_vjp(lambda x: scale * jnp.sin(x))
      f.defvjp(
        lambda x: (scale * jnp.sin(x), x),
        lambda x, ct: (scale * jnp.cos(x) * ct,),
      )
    a = f(a)
  return a


# Statements that JAX runs in another way.
STAGED = {
  "scratch": _scratch,
  "capturing_jvp": functools.partial(_capturing, "jvp"),
  "capturing_vjp": functools.partial(_capturing, "vjp"),
}
PURE["scratch"] = lambda np, a, b, n: a * b
PURE["capturing_jvp"] = PURE["capturing_vjp"] = lambda np, a, b, n: (
  np.sin((1 + n % 2) * np.sin(a)) / 2
)
IO_LOG = []
RULES = {
  "call": lambda op: op,
  "custom_jvp": toy_ops.with_custom_jvp,
  "custom_vjp": toy_ops.with_custom_vjp,
}


@dataclasses.dataclass
class Case:
  program: list
  carrier: str
  transforms: list  # innermost first


@st.composite
def cases(draw):
  """Cases that the contract supports: it refuses some of the combinations."""
  transforms = draw(
    st.lists(
      st.sampled_from([*DERIVATIVES, "jit", "vmap", "remat"]),
      min_size=1,
      max_size=3,
    ).filter(lambda ts: sum(t in DERIVATIVES for t in ts) < 3)
  )
  derivatives = [t for t in transforms if t in DERIVATIVES]
  calls = ["call", "call", "custom_jvp"]
  blocks = ["jit", "remat", "vmap", "scan", "closure_scan", "cond", "switch"]
  if derivatives[:1] in ([], ["vjp"]):
    calls.append("custom_vjp")
  if set(derivatives) <= {"jvp"}:
    blocks.append("while")
  carrier = draw(st.sampled_from(list(CARRIERS)))
  blocks += ["pure_while", "batched_cond"]
  register, numbers = st.integers(0, 2), itertools.count()

  def statements(depth, *groups):
    return [statement(depth, *groups) for _ in range(draw(st.integers(1, 3)))]

  def statement(depth, calls, others):
    groups = [*[blocks] * depth, calls, calls, list(PURE), others]
    group = draw(st.sampled_from([group for group in groups if group]))
    kind = draw(st.sampled_from(group))
    if group is not blocks:
      return kind, draw(register), draw(register), f"op{next(numbers)}"
    if kind in ("vmap", "batched_cond"):
      others = ["io"]  # Rows cannot share the Ref.
    if kind == "pure_while" or (
      kind == "batched_cond" and carrier != "ordered"
    ):
      calls = []
    two = kind in ("cond", "switch", "batched_cond")
    other = statements(0, calls, others) if two else []
    return kind, statements(depth - 1, calls, others), other, None

  return Case(statements(3, calls, ["swap", "add", "io"]), carrier, transforms)


def _assign(floats, index, value):
  return (*floats[:index], value, *floats[index + 1 :])


def _interpret(program, floats, n, log):
  """The Ref is a fourth register."""
  for kind, a, b, label in program:
    if kind in PURE:
      floats = _assign(floats, a, PURE[kind](np, floats[b], floats[a], n))
      n += 1
    elif kind in RULES:
      floats = _assign(floats, a, toy_ops.MATRIX @ floats[b])
      log.append(label)
    elif kind == "io":
      log.append(f"io {label}")
    elif kind == "swap":
      floats = _assign(_assign(floats, 3, np.sin(floats[b])), a, floats[3])
    elif kind == "add":
      floats = _assign(floats, 3, floats[3] + floats[b])
    elif kind == "closure_scan":
      start = floats[0]
      for _ in range(2):
        floats, n = _interpret(a, (start, *floats[1:]), n, log)
    else:
      bodies = {
        "scan": [a, a],
        "while": [a, a],
        "pure_while": [a] * (1 + n % 2),
        "batched_cond": [a, b],
        "cond": [[b, a][n % 2]],
        "switch": [[a, b, []][n % 3]],
      }.get(kind, [a])
      for body in bodies:
        floats, n = _interpret(body, floats, n, log)
  return floats, n


def _stage(program, state, options, ref):
  """`state` is the floats, the integer and a token or None."""

  def run(body):
    return lambda state: _stage(body, state, options, ref)

  for kind, a, b, label in program:
    floats, n, token = state
    if kind in PURE:
      compute = STAGED.get(kind, functools.partial(PURE[kind], jnp))
      value = compute(floats[b], floats[a], n)
      state = _assign(floats, a, value), n + 1, token
    elif kind in RULES:
      op = RULES[kind](toy_ops.Op(label, **options))
      y, token = (
        op(floats[b], token) if token is not None else (op(floats[b]), None)
      )
      state = _assign(floats, a, y), n, token
    elif kind == "io":
      note = functools.partial(IO_LOG.append, f"io {label}")
      io_callback(note, None, ordered=True)
    elif kind == "swap":
      old = jax.ref.swap(ref, ..., jnp.sin(floats[b]))
      state = _assign(floats, a, old), n, token
    elif kind == "add":
      ref[...] += floats[b]
    else:
      state = _BLOCKS[kind](run(a), run(b), state)
  return state


def _closure_scan(f, _, state):
  """Each step reads the first register as it was before the loop."""

  def step(carry, _):
    floats, *rest = carry
    return f(((state[0][0], *floats[1:]), *rest)), None

  return lax.scan(step, state, length=2)[0]


def _vmap(f, _, state):
  """Two equal rows, so their mean is the result for one."""
  floats, *rest = state
  rows = jax.tree.map(lambda x: jnp.stack([x, x]), floats)
  axes = 0, None, 0
  rows, *rest = jax.vmap(f, (axes,), axes)((rows, *rest))
  return jax.tree.map(lambda x: x.mean(0), rows), *rest


def _pure_while(f, _, state):
  """Its length is traced, and it does not take the token."""
  floats, n, token = state
  steps = lax.optimization_barrier(1 + n % 2)
  floats, n, _ = lax.while_loop(
    lambda c: c[0] < steps,
    lambda c: (c[0] + 1, f(c[1])),
    (0, (floats, n, None)),
  )[1]
  return floats, n, token


def _batched_cond(f, g, state):
  """Twice, two rows take a branch or skip it. The one that takes it counts."""
  *state, token = state
  for row, branch in enumerate([f, g]):
    choose = lambda i: lax.cond(i == row, branch, lambda s: s, (*state, None))
    state = jax.tree.map(lambda x: x[row], jax.vmap(choose)(jnp.arange(2)))[:2]
  return *state, token


_BLOCKS = {
  "pure_while": _pure_while,
  "batched_cond": _batched_cond,
  "vmap": _vmap,
  "jit": lambda f, _, s: jax.jit(f)(s),
  "remat": lambda f, _, s: jax.checkpoint(f)(s),
  "scan": lambda f, _, s: lax.scan(lambda s, _: (f(s), None), s, length=2)[0],
  "closure_scan": _closure_scan,
  "while": lambda f, _, s: lax.while_loop(
    lambda c: c[0] < 2, lambda c: (c[0] + 1, f(c[1])), (0, s)
  )[1],
  "cond": lambda f, g, s: lax.cond(s[1] % 2 == 1, f, g, s),
  "switch": lambda f, g, s: lax.switch(s[1] % 3, [f, g, lambda s: s], s),
}


def _start(np, x):
  """The last register starts as a constant, and never reaches the result."""
  return x, np.cos(x), np.ones(3)


def on_numpy(case):
  """Returns the program as a function of an array, and its calls."""

  def f(x, log=None):
    floats, _ = _interpret(
      case.program, (*_start(np, x), x / 2), 0, [] if log is None else log
    )
    return floats[0] * np.cos(floats[1]) + floats[3]

  calls = []
  f(X, calls)
  return f, calls


def on_jax(case):
  options, threaded = CARRIERS[case.carrier]

  def f(x):
    token = lax.create_token() if threaded else None
    ref, state = jax.new_ref(x / 2), (_start(jnp, x), jnp.int32(0), token)
    floats, _, _ = _stage(case.program, state, options, ref)
    return floats[0] * jnp.cos(floats[1]) + ref[...]

  return f


def _linearize(f, x):
  y, push = jax.linearize(f, x)
  return y + push(V)


def _vjp(f, x):
  y, pull = jax.vjp(f, x)
  return y + pull(V)[0]


def _slope(f, x, v):
  return (f(x + STEP * v) - f(x - STEP * v)) / (2 * STEP)


def _forward_twin(f, x):
  return f(x) + _slope(f, x, V)


def _same(calls):
  return calls


# name: (with JAX, with NumPy, the calls of an always-active program)
TRANSFORMS = {
  "jit": (lambda f, x: jax.jit(f)(x), lambda f, x: f(x), _same),
  "remat": (lambda f, x: jax.checkpoint(f)(x), lambda f, x: f(x), _same),
  "vmap": (
    lambda f, x: jax.vmap(f)(jnp.stack([x, x / 2])).sum(0),
    lambda f, x: f(x) + f(x / 2),
    _same,
  ),
  "jvp": (
    lambda f, x: sum(jax.jvp(f, (x,), (V,))),
    _forward_twin,
    lambda calls: [c + mark for c in calls for mark in ("", "'")],
  ),
  "linearize": (
    _linearize,
    _forward_twin,
    lambda calls: calls + [c + "'" for c in calls],
  ),
  "vjp": (
    _vjp,
    lambda f, x: f(x) + [V @ _slope(f, x, e) for e in np.eye(3)],
    lambda calls: calls + [c + "T" for c in reversed(calls)],
  ),
}
