"""Runs the Python on the manual's pages, each page as one program."""

import contextlib
import functools
import pathlib
import re
import shutil
import tempfile
import types
import warnings

import jax
import numpy as np
from absl.testing import absltest, parameterized
from harness import MPI, RankTest, jaxmpi, random, rank

ROOT = pathlib.Path(__file__).resolve().parents[2]
IMPORTS = """
import dataclasses, jax, jax.numpy as jnp, jaxmpi, numpy as np
from jax import lax
from mpi4py import MPI
rank, size = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
"""
# For each page: what its code takes for granted, and what must hold after it.
PAGES = {
  "README.md": (
    "",
    "abs(jax.grad(loss)(1.0 + rank) - [-4 / 9, 2 / 9][rank]) < 1e-9",
  ),
  "docs/tutorial.md": ("", "after < before / 1000"),
  "docs/domains.md": ("", "state['step'] == 7 and np.allclose(sums, 2 * x)"),
  "docs/libraries.md": ("", "np.allclose(screened_laplacian(u), 1)"),
  "docs/operations.md": (
    "grid, u, update = jnp.ones((10, 5)), jnp.arange(3.0) + rank, jnp.sin\n"
    "left = right = 1 - rank",
    "whole.shape == (10, 5) and halo == 3 - rank and step(u).shape == (3,)",
  ),
  "docs/gradients.md": (
    "x, c, u = 1.0 + rank, 1 + 2 * rank, jnp.ones(2)\n"
    "weights, batch = 2.0, 1.0 + rank\n"
    "model_loss, advance = lambda w, x: w * x, lambda u, dt: u / (1 + dt)\n"
    "step = spin_up = f = lambda u: jaxmpi.allreduce(u) / 2\n"
    "cfl, dx, end = 0.5, 0.1, 0.2",
    "gradient == 1.5 and checked(2.0) == 3 "
    "and jax.grad(lambda u: solve(u)[0])(u)[0] > 0",
  ),
  "docs/solvers.md": (
    "dx = 1.0",
    "time_step(jnp.ones(2) + rank) == 0.25 and jax.grad(total_sine)(0.0) == 2",
  ),
  "docs/loops-and-rules.md": ("", "jax.grad(grow)(2.0) == 32"),
  "docs/pytrees-and-closures.md": ("", "jax.grad(f)(3.0) == 6"),
  "docs/tokens.md": ("", "anchor(jnp.ones(1), aval=jax.typeof(1.0)) == 0"),
}
TESTED_ELSEWHERE = {"docs/architecture.md", "docs/primitives.md"}


def blocks(page):
  return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S)


@functools.cache
def names_of(page):
  world, names = MPI.COMM_WORLD, {"__name__": __name__}
  folder = world.bcast(None if rank else tempfile.mkdtemp())
  given = PAGES[page][0]
  with contextlib.chdir(folder), warnings.catch_warnings():
    warnings.simplefilter("error", jaxmpi.GatherWarning)
    is_program = page in ("README.md", "docs/tutorial.md", "docs/domains.md")
    for code in [IMPORTS * (not is_program), given, *blocks(page)]:
      exec(code, names)
  world.Barrier()
  if rank == 0:
    shutil.rmtree(folder)
  return names


class CoverageTest(absltest.TestCase):
  def test_every_page_with_code_is_run(self):
    pages = {f"docs/{path.name}" for path in ROOT.glob("docs/*.md")}
    self.assertContainsSubset(
      filter(blocks, pages), {*PAGES, *TESTED_ELSEWHERE}
    )


class PagesTest(RankTest):
  @parameterized.named_parameters((pathlib.Path(p).stem, p) for p in PAGES)
  def test_page(self, page):
    self.assertTrue(eval(PAGES[page][1], names_of(page)))

  def test_reference_has_every_public_name(self):
    text = (ROOT / "docs/api.md").read_text()
    self.assertCountEqual(re.findall(r":: jaxmpi\.(\w+)", text), jaxmpi.__all__)

  @parameterized.parameters(
    "cg", "lbfgs", "diffrax", "lineax", "newton", "nuts"
  )
  def test_library_agrees_with_one_process(self, name):
    names, b = names_of("docs/libraries.md"), random(12, 10)
    f, grid = names[f"with_{name}"], names["grid"]
    # The same text, with a grid that is one block and needs no on_blocks.
    alone = dict(
      names, grid=types.SimpleNamespace(pad=lambda u: jax.numpy.pad(u, 1))
    )
    for key, value in names.items():
      if isinstance(value, types.FunctionType) and value.__globals__ is names:
        alone[key] = types.FunctionType(value.__code__, alone)
    alone["A"] = alone["screened_laplacian"]

    def run(f, b):
      if name in ("lbfgs", "nuts"):  # Their reverse mode takes long to compile.
        return [f(b)]
      y, pull_back = jax.vjp(f, b)
      return [y, *pull_back(b)]

    run = jax.jit(run, static_argnums=0)
    with warnings.catch_warnings():
      warnings.simplefilter("error", jaxmpi.GatherWarning)
      got = jax.device_get(run(jaxmpi.on_global(f, grid, grid), b[grid.slices]))
    want = run(alone[f"with_{name}"], b)
    self.assertClose(got, [y[grid.slices] for y in want], 1e-7)

  def test_nnx_agrees_with_one_process(self):
    page = types.SimpleNamespace(**names_of("docs/libraries.md"))
    x = np.concatenate(MPI.COMM_WORLD.allgather(page.x))
    want = jax.grad(page.batch_loss, has_aux=True)(
      page.weights, page.statistics, x
    )
    self.assertClose((page.gradient, page.new_statistics), want, 1e-5)


if __name__ == "__main__":
  absltest.main()
