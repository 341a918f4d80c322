"""Checks random programs against plain Python and the contract for effects.

RANDOM_PROGRAMS=n runs n programs from a new seed instead of the fixed sample.
"""

import functools
import os

import hypothesis
import jax
import numpy as np
import token_programs as programs
import toy_ops
from absl.testing import absltest
from jax._src import test_util as jtu

COUNT = os.environ.get("RANDOM_PROGRAMS")


@jtu.with_config(jax_enable_x64=True)
class RandomProgramsTest(jtu.JaxTestCase):
  @hypothesis.settings(
    max_examples=int(COUNT or 15),
    derandomize=COUNT is None,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
  )
  @hypothesis.given(programs.cases())
  def test_values_and_calls(self, case):
    f = plain = programs.on_jax(case)
    twin, events = programs.on_numpy(case)
    calls = primal_calls = [e for e in events if not e.startswith("io")]
    for name in case.transforms:
      with_jax, with_numpy, with_calls = programs.TRANSFORMS[name]
      f = functools.partial(with_jax, f)
      twin = functools.partial(with_numpy, twin)
      calls = with_calls(calls)

    toy_ops.take_log()
    programs.IO_LOG.clear()
    y = f(programs.X)
    log = toy_ops.take_log(y).split()
    np.testing.assert_allclose(y, twin(programs.X), rtol=1e-5, atol=1e-5)

    self.assertEqual(programs.IO_LOG, [e for e in events if e.startswith("io")])

    options, _ = programs.CARRIERS[case.carrier]
    if options.get("active"):
      self.assertEqual(log, calls)
    elif options.get("ordered"):  # Derivative calls depend on what is constant.
      self.assertEqual([c for c in log if c[-1] not in "'T"], primal_calls)

    if [t for t in case.transforms if t in programs.DERIVATIVES] == ["vjp"]:
      self.check_dot_product(plain, str(case.program))
    jax.clear_caches()

  def check_dot_product(self, f, text):
    if "custom_vjp" not in text:  # Its effects have no forward mode.
      u, v = programs.X, programs.V
      pushed, (pulled,) = jax.jit(
        lambda x: (jax.jvp(f, (x,), (u,))[1], jax.vjp(f, x)[1](v))
      )(u)
      np.testing.assert_allclose(pushed @ v, pulled @ u, atol=1e-12)


if __name__ == "__main__":
  absltest.main(testLoader=jtu.JaxTestLoader())
