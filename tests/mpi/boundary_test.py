"""The boundary with C++, and what the core offers a new operation."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import launcher
import numpy as np
from absl.testing import absltest, parameterized
from harness import RankTest, jaxmpi, random, rank


def apply(op, *operands):
  """Binds `op` as a public function would."""
  core = jaxmpi._core

  def body(chain, *operands):
    return chain.bind(op, *operands)

  site = core.site.call_site("test", None)
  return core.dispatch.run(site, None, body, *operands)


def subclasses(cls):
  for subclass in cls.__subclasses__():
    yield subclass
    yield from subclasses(subclass)


class BoundaryTest(RankTest):
  def test_field_that_the_handler_does_not_know_changes_nothing(self):
    @dataclasses.dataclass(frozen=True)
    class Base(jaxmpi._core.primitive.Operation):
      added: int

    @dataclasses.dataclass(frozen=True)
    class Allreduce(Base):
      reducer: int

      def row_counts(self, comm):
        return 1, 1

    op = Allreduce(added=0, reducer=jaxmpi._runtime.wire.Reducer.MAX)
    self.assertEqual(apply(op, np.full((1, 1), rank + 1))[0], 2)

  def test_each_parameter_of_each_handler_is_a_field_of_its_class(self):
    fields = {
      cls.__name__: {field.name for field in dataclasses.fields(cls)}
      | {*vars(cls)}
      for cls in subclasses(jaxmpi._core.primitive.Operation)
      if cls.__module__.startswith("jaxmpi.")
    }
    parameters = jaxmpi._runtime.library.parameters
    self.assertEqual(parameters["Reduce"], ["reducer", "root"])
    signed = {"second_signature", "second_digest"}
    for handler, names in parameters.items():
      self.assertContainsSubset(names, fields[handler] | signed, handler)

  def test_operation_with_several_arrays(self):
    class Copy(jaxmpi._core.primitive.Operation):
      data_operands = data_results = 3

      def row_counts(self, comm):
        return 1, 1

      def results(self, comm, *operands):
        return list(operands)

      def transpose(self, chain, cts, *operands):
        return chain.bind(self, *cts)

    def f(copy, x):
      a, b, c = copy(x[None, :1], x[None, 1:] ** 2, jnp.ones((1, 0)))
      return jnp.concatenate([a * b.sum(), b, c], 1)[0]

    ours = jax.vmap(functools.partial(f, functools.partial(apply, Copy())))
    plain = jax.vmap(functools.partial(f, lambda *xs: xs))
    self.assertMatchesTwin(ours, jax.vmap(plain), random(2, 4, 3))


class StagedBoundaryTest(BoundaryTest):
  env = launcher.STAGED


class MismatchTest(parameterized.TestCase):
  @parameterized.product(
    (
      {
        "change": 'library.parameters["Bcast"] = []',
        "cause": "does not fit its handler.*Wrong number of attributes",
      },
      {
        "change": "Site.root = lambda *_: True",
        "cause": "(?s)does not fit its handler.*Wrong scalar data type",
      },
    ),
    stage=("0", "1"),
  )
  def test_ends_the_job_with_the_cause(self, change, cause, stage):
    job = launcher.run_script(
      1,
      f"""
      from jaxmpi._core.site import Site
      from jaxmpi._runtime import library
      {change}
      jaxmpi.bcast(1.0, 0)
      """,
      {"JAXMPI_STAGE": stage},
    )
    self.assertNotEqual(job.returncode, 0)
    self.assertRegex(job.stderr, cause)


if __name__ == "__main__":
  absltest.main()
