"""JAX rebuilds a user's pytree only around arrays and tracers."""

import dataclasses
from collections import OrderedDict
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax
from jax._src import test_util as jtu
from jax.experimental import checkify, io_callback, serialize_executable
from jax.experimental.ode import odeint
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from jax.test_util import check_grads

jax.config.parse_flags_with_absl()

# Every leaf that a constructor refused, even if JAX swallowed the exception.
refused = []


class NotAnArray(Exception):
  pass


def as_array(x):
  if not isinstance(x, (jax.Array, np.ndarray, np.generic, float)):
    refused.append(x)
    raise NotAnArray(repr(x))
  return jnp.asarray(x)


@jax.tree_util.register_pytree_node_class
class Box:
  def __init__(self, v):
    self.v = as_array(v)

  def tree_flatten(self):
    return (self.v,), None

  @classmethod
  def tree_unflatten(cls, _, children):
    return cls(*children)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Field:
  v: Any

  def __post_init__(self):
    self.v = as_array(self.v)


def box(cls=Box):
  return cls(jnp.array([3.0, 4.0]))


def triple(b):
  return type(b)(3 * b.v)


def head(b):
  return type(b)(b.v[0])


def total(f):
  return lambda b: f(b).v.sum()


def with_jvp(f, rule=None):
  rule = rule or f
  g = jax.custom_jvp(f)
  g.defjvp(lambda ps, ts: (rule(*ps), rule(*ts)))
  return g


def with_vjp(f, fwd=None, bwd=None, **options):
  g = jax.custom_vjp(f)
  fwd, bwd = fwd or f, bwd or f
  g.defvjp(lambda b: (fwd(b), b), lambda _, ct: (bwd(ct),), **options)
  return g


def scanned(f):
  return lambda b: lax.scan(lambda c, _: (f(c), None), b, length=1)[0]


def sharded(f, in_specs=None, out_specs=None):
  mesh = jax.make_mesh((1,), ("i",), (AxisType.Auto,))
  return jax.shard_map(
    f, mesh=mesh, in_specs=in_specs or P(), out_specs=out_specs or P()
  )


def root(b, has_aux=False):
  def solve(_, guess):
    return (triple(b), guess) if has_aux else triple(b)

  out = lax.custom_root(
    lambda y: Box(y.v / 3 - b.v),
    b,
    solve,
    lambda g, y: Box(y.v / g(Box(jnp.ones(2))).v),
    has_aux,
  )
  return out[0] if has_aux else out


def with_mesh_axes(b):
  with jax.set_mesh(jax.make_mesh((1,), ("i",), (AxisType.Explicit,))):
    inner = jax.sharding.explicit_axes(triple, in_sharding=P())
    return jax.jit(jax.sharding.auto_axes(inner, out_sharding=P()))(b)


def reloaded(b):
  compiled = jax.jit(triple).lower(b).compile()
  payload = serialize_executable.serialize(compiled)
  return serialize_executable.deserialize_and_load(
    *payload, execution_devices=jax.devices()[:1]
  )(b)


def exported_for_any_size(b):
  spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("2*n"), b.v.dtype)
  specs = object.__new__(Box)
  specs.v = spec
  return jax.export.export(jax.jit(triple))(specs).call(b)


def batchable(b):
  f = jax.custom_batching.custom_vmap(triple)
  f.def_vmap(lambda _, batched, b: (triple(b), batched[0]))
  return f(b)


def stacked(b):
  return Box(jnp.stack([b.v] * 3))


def add(a, b):
  return Box(a.v + b.v)


# Each of these triples a Box.
DIFFERENTIABLE = {
  "jit": jax.jit(triple),
  "keyword": lambda b: jax.checkpoint(jax.jit(triple))(b=b),
  "cond": lambda b: lax.cond(True, triple, triple, b),
  "switch": lambda b: lax.switch(1, [triple, triple], b),
  "scan": scanned(triple),
  "map": lambda b: lax.map(triple, b, batch_size=2),
  "shard_map": lambda b: sharded(triple)(b),
  "custom_jvp": jax.jit(with_jvp(triple)),
  "custom_vjp": scanned(with_vjp(triple)),
  "optimize_remat": jax.jit(with_vjp(triple, optimize_remat=True)),
  "custom_gradient": jax.custom_gradient(
    lambda b: (triple(b), lambda ct: (triple(ct),))
  ),
  "custom_root": root,
  "custom_root_aux": partial(root, has_aux=True),
  "cg": lambda b: jax.scipy.sparse.linalg.cg(lambda y: Box(y.v / 3), b)[0],
  "odeint": lambda b: Box(
    odeint(lambda y, t, b: Box(2 * b.v), b, jnp.arange(2.0), b).v[1]
  ),
  "checkify": lambda b: checkify.checkify(triple)(b)[1],
  "export": lambda b: jax.export.export(jax.jit(triple))(box()).call(b),
}
CALLS = {
  "traced": lambda b: jax.jit(triple).trace(b)(b),
  "reloaded": reloaded,
  "symbolic_shape": exported_for_any_size,
  "pure_callback": lambda b: jax.pure_callback(triple, b, b),
  "io_callback": lambda b: io_callback(triple, b, b),
  "custom_vmap": batchable,
  "mesh_axes": with_mesh_axes,
  "reduce": lambda b: lax.reduce(stacked(b), Box(0.0), add, (0,)),
  "reduce_window": lambda b: head(
    lax.reduce_window(stacked(b), Box(0.0), add, (3, 1), (1, 1), "VALID")
  ),
  "linearize": lambda b: jax.linearize(triple, b)[1](b),
  "linear_transpose": lambda b: jax.linear_transpose(triple, b)(b)[0],
}

# The call, and the words that its error must have.
MISTAKES = {
  "out_axes": (jax.vmap(triple, out_axes=None), r"out_axes\.v, got axis"),
  "in_shardings": (jax.jit(triple, in_shardings=([None],)), "Field'>"),
  "carry_type": (scanned(head), r"c\.v has type float32\[2\]"),
  "carry_tree": (scanned(lambda b: [b]), "c is a <class '.*Field'>"),
  "carry_pair": (
    lambda b: lax.scan(lambda c, _: c, b, length=1),
    r"pair, got Field\(v=ShapedArray\(float32\[2\]\)\)",
  ),
  "branch_type": (
    lambda b: lax.cond(True, triple, head, b),
    r"at path \.v has type float32\[2\]",
  ),
  "branch_tree": (
    lambda b: lax.cond(True, triple, total(triple), b),
    "output is a <class '.*Field'> but",
  ),
  "cotangent": (lambda b: jax.vjp(triple, b)[1](b.v), "Field'>"),
  "in_specs": (
    lambda b: sharded(triple, in_specs=P("i", None))(b),
    r"args\[0\]\.v.* has shape float32\[2\]",
  ),
  "out_specs": (
    lambda b: sharded(triple, out_specs=P("i", None))(b),
    r"\.v has shape float32\[2\]",
  ),
  "compiled": (lambda b: jax.jit(triple).lower(b).compile()([b]), "Field'>"),
  "exported": (
    lambda b: jax.export.export(jax.jit(triple))(b).call([b]),
    "Field'> when exported",
  ),
  "jvp_rule": (
    jax.grad(jax.jit(total(with_jvp(triple, head)))),
    r"Field\(v=float32\[\]\)\n.*\n *Field\(v=float32\[2\]\)",
  ),
  "fwd_rule": (
    jax.grad(jax.jit(total(with_vjp(triple, fwd=lambda b: {"k": b})))),
    r"\{k: Field\(v=float32\[2\]\)\}\n.*\n *Field\(v=float32\[2\]\)",
  ),
  "bwd_type": (
    jax.grad(total(with_vjp(triple, bwd=head))),
    r"output\[0\]\.v the bwd rule produced an output of type float32\[\]",
  ),
  "bwd_tree": (
    jax.grad(total(with_vjp(triple, bwd=lambda ct: [ct]))),
    "same container",
  ),
}


class PytreePlaceholdersTest(jtu.JaxTestCase):
  def setUp(self):
    super().setUp()
    refused.clear()
    self.addCleanup(lambda: self.assertEmpty(refused))

  def assertBox(self, actual, expected):
    self.assertIsInstance(actual, Box)
    self.assertAllClose(actual.v, np.float32(expected), rtol=1e-4)

  @parameterized.parameters(*DIFFERENTIABLE)
  def test_gradient(self, name):
    self.assertBox(jax.grad(total(DIFFERENTIABLE[name]))(box()), [3, 3])

  @parameterized.parameters(*CALLS)
  def test_call(self, name):
    self.assertBox(CALLS[name](box()), [9, 12])

  @parameterized.parameters(*MISTAKES)
  def test_error_shows_paths_and_types(self, name):
    mistake, words = MISTAKES[name]
    with self.assertRaisesRegex((TypeError, ValueError), words):
      mistake(box(Field))

  def test_in_axes_error_names_the_mistake(self):
    with self.assertRaisesRegex(ValueError, r"(?s)in_axes.*tuple.*Box'>"):
      jax.vmap(triple, ((0, 0),))(box())

  def test_error_for_a_class_that_checks_shapes(self):
    class Pair(NamedTuple("Pair", [("v", Any)])):
      def __new__(cls, v):
        assert v.shape == (2,)
        return super().__new__(cls, v)

    with self.assertRaisesRegex(ValueError, r"(?s)in_axes.*Pair'>"):
      jax.vmap(triple, ([0, 0],))(box(Pair))

  def test_custom_vjp_under_jit(self):
    f = jax.jit(with_vjp(triple))
    self.assertBox(jax.vjp(f, box())[1](box())[0], [9, 12])

  def test_none_as_a_cotangent(self):
    f = with_vjp(triple, bwd=lambda _: None)
    self.assertBox(jax.grad(total(f))(box()), [0, 0])

  def test_jacfwd(self):
    self.assertBox(jax.jacfwd(lambda b: b.v**2)(box()), np.diag([6, 8]))

  @parameterized.parameters(jax.jacfwd, jax.jacrev)
  def test_jacobian_of_several_outputs(self, jacobian):
    square, double = jacobian(lambda b: (b.v**2, 2 * b.v[0]))(box())
    self.assertBox(square, np.diag([6, 8]))
    self.assertBox(double, [2, 0])

  @parameterized.parameters(jax.jacfwd, jax.jacrev)
  def test_jacobian_of_a_box(self, jacobian):
    self.assertBox(jacobian(lambda v: Box(v**2))(box().v), np.diag([6, 8]))

  def test_check_grads(self):
    check_grads(triple, (box(),), order=2)
    with self.assertRaises(AssertionError):
      check_grads(with_jvp(triple, lambda b: b), (box(),), order=1)

  def test_lower_and_compile(self):
    compiled = jax.jit(triple, donate_argnums=0).lower(box()).compile()
    self.assertEqual(compiled.donate_argnums, (0,))
    self.assertEqual(compiled.in_tree, jax.tree.structure(((box(),), {})))
    self.assertBox(compiled(box()), [9, 12])

  def test_args_info_is_still_a_tree(self):
    lowered = jax.jit(lambda d: d["k"]).lower({"k": jnp.ones(2)})
    for stage in lowered, lowered.compile():
      self.assertEqual(stage.args_info[0][0]["k"].shape, (2,))

  def test_custom_root(self):
    self.assertBox(jax.jvp(root, (box(),), (box(),))[1], [9, 12])

  def test_custom_root_under_vmap(self):
    slopes = jax.vmap(jax.grad(total(root)))(stacked(box()))
    self.assertBox(slopes, np.full((3, 2), 3))

  def test_result_paths(self):
    traced = jax.jit(lambda b: {"k": triple(b)}).trace(box(Field))
    self.assertEqual(traced.jaxpr.debug_info.result_paths, ("result['k'].v",))

  def test_lower_pmap(self):
    lowered = jax.pmap(triple).lower(Box(jnp.ones((1, 2))))
    self.assertEqual(lowered.in_tree, jax.tree.structure(((box(),), {})))


class Point(NamedTuple):
  v: Any


@partial(jax.tree_util.register_dataclass, data_fields=["v"], meta_fields=["n"])
@dataclasses.dataclass
class Shown:
  v: Any
  n: int = 7

  def __repr__(self):
    return f"<{self.n} of {self.v}>"


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Vector:
  """Checks the shape of an array, and lets any other leaf through."""

  v: Any

  def __post_init__(self):
    if isinstance(self.v, (jax.Array, np.ndarray)):
      assert self.v.ndim == 1


@jax.tree_util.register_pytree_node_class
class Tagged:
  """Its metadata is computed from its leaf."""

  def __init__(self, v):
    self.v = v

  def tree_flatten(self):
    return (self.v,), isinstance(self.v, float)

  @classmethod
  def tree_unflatten(cls, _, children):
    return cls(*children)


class AnyLeafTest(jtu.JaxTestCase):
  """Classes that accept any leaf behave as they do on stock JAX."""

  @parameterized.parameters(
    (Point, "Point(v=float32[2])"),
    (Shown, "<7 of float32[2]>"),
    (lambda v: OrderedDict(v=v), repr(OrderedDict(v="float32[2]"))),
  )
  def test_error_uses_the_repr_of_the_class(self, cls, text):
    f = jax.custom_jvp(lambda v: cls(v))
    f.defjvp(lambda xs, ts: (xs[0], ts[0]))
    with self.assertRaises(TypeError) as caught:
      jax.jvp(jax.jit(f), (jnp.ones(2),), (jnp.ones(2),))
    self.assertIn(text.replace("'", ""), str(caught.exception))

  def test_error_names_the_field_of_a_class_that_checks_shapes(self):
    with self.assertRaisesRegex(ValueError, r"out_axes\.v, got axis"):
      jax.vmap(Vector, out_axes=None)(jnp.ones((3, 2)))

  def test_prefix_spelled_with_the_class(self):
    with self.assertRaisesRegex(ValueError, r"(?s)in_axes\[0\]\.v\n.*list"):
      jax.vmap(triple, (Point([0]),))(box(Point))

  def test_metadata_computed_from_the_leaves(self):
    out = lax.cond(True, lambda: Tagged(1.0), lambda: Tagged(jnp.float32(2)))
    self.assertEqual(out.v, 1)
    out, _ = lax.scan(lambda c, _: (triple(c), None), Tagged(1.0), length=2)
    self.assertEqual(out.v, 9)

  def test_cotangent_with_metadata_computed_from_the_leaves(self):
    f = jax.custom_vjp(lambda x, t: x * t.v)
    f.defvjp(lambda x, t: (x * t.v, t.v), lambda v, ct: (ct * v, Tagged(ct)))
    self.assertEqual(jax.grad(f)(2.0, Tagged(3.0)), 3)

  def test_args_info_of_every_stage(self):
    traced = jax.jit(triple).trace(box(Point))
    lowered = traced.lower()
    for stage in traced, traced.lojax, lowered, lowered.compile():
      self.assertEqual(stage.args_info[0][0].v.shape, (2,))

  def test_stages_can_be_built_from_args_info(self):
    lowered = jax.jit(triple, donate_argnums=0).lower(box(Point))
    copy = jax.stages.Lowered(
      lowered._lowering, lowered.args_info, lowered.out_tree
    )
    copy.args_info = lowered.args_info
    self.assertEqual(copy.donate_argnums, (0,))
    self.assertEqual(copy.compile()(box(Point)).v.tolist(), [9, 12])

  def test_serialized_tree_combines_with_others(self):
    compiled = jax.jit(triple).lower(box(Point)).compile()
    _, in_tree, _ = serialize_executable.serialize(compiled)
    pair = jax.tree_util.treedef_tuple([in_tree, jax.tree.structure(0)])
    self.assertEqual(pair.num_leaves, 2)

  def test_jvp_of_custom_vmap(self):
    f = jax.custom_batching.sequential_vmap(triple)
    _, tangent = jax.vmap(lambda p: jax.jvp(f, (p,), (p,)))(box(Shown))
    self.assertEqual(tangent.v.tolist(), [9, 12])

  def test_custom_root_of_a_namedtuple(self):
    def cube_root(a):
      return lax.custom_root(
        lambda y: Point(y.v**3 - a),
        Point(1.0),
        lambda *_: Point(jnp.cbrt(a)),
        lambda g, y: Point(y.v / g(Point(1.0)).v),
      ).v

    self.assertAllClose(jax.grad(cube_root)(8.0), 1 / 12, rtol=1e-5)


if __name__ == "__main__":
  absltest.main(testLoader=jtu.JaxTestLoader())
