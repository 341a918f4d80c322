"""Runs the code of docs/primitives.md."""

import pathlib
import re

import jax
import numpy as np
from absl.testing import absltest
from jax._src import test_util as jtu

PAGE = pathlib.Path(__file__).parents[1] / "docs" / "primitives.md"


class PrimitivesPageTest(jtu.JaxTestCase):
  def test_code_runs_and_leaves_no_message(self):
    names = {}
    for block in re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.S):
      exec(block, names)
    x = np.asarray(names["x"])
    self.assertAllClose(jax.grad(names["f"])(x), np.sin(x) + x * np.cos(x))
    jax.effects_barrier()
    self.assertFalse(any(names["queues"].values()))


if __name__ == "__main__":
  absltest.main(testLoader=jtu.JaxTestLoader())
