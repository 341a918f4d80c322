"""What is saved comes back on any ranks, and survives a save that fails."""

import json
import pathlib
import resource
import shutil
import tempfile

import jax
import jax.numpy as jnp
import launcher
import numpy as np
from absl.testing import absltest, parameterized
from harness import MPI, RankTest, jaxmpi, random, rank, size

WHOLE = random(2, 9, 7)


def files(folder):
  index = json.loads((folder / "jaxmpi.json").read_text())
  return [folder / index["folder"] / leaf["file"] for leaf in index["leaves"]]


class SavingTest(RankTest):
  def folder(self, name="state"):
    world = MPI.COMM_WORLD
    parent = world.bcast(None if rank else tempfile.mkdtemp())
    if rank == 0:
      self.addCleanup(shutil.rmtree, parent)
    self.addCleanup(world.Barrier)
    return pathlib.Path(parent, name)

  def saved(self):
    folder, grid = self.folder(), jaxmpi.Grid((9, 7))
    tree = {"u": WHOLE[:, *grid.slices]}
    jaxmpi.save(folder, tree, grid)
    return folder, tree, grid

  def on_first_rank(self, f):
    MPI.COMM_WORLD.Barrier()
    if rank == 0:
      f()
    MPI.COMM_WORLD.Barrier()

  def test_restores_on_other_ranks_and_cuts(self):
    folder, _, _ = self.saved()
    np.testing.assert_array_equal(np.load(files(folder)[0]), WHOLE)
    alone = jaxmpi.Grid((9, 7), comm=MPI.COMM_SELF)
    like = {"u": jax.ShapeDtypeStruct(WHOLE.shape, WHOLE.dtype)}
    self.assertIdentical(jaxmpi.restore(folder, like, alone), {"u": WHOLE})
    last = jaxmpi.Blocks([0] * (size - 1) + [7], axis=-1)
    want = {"u": WHOLE[..., *last.slices]}
    like = jax.tree.map(jnp.zeros_like, want)
    self.assertIdentical(jaxmpi.restore(folder, like, last), want)

  def test_every_kind_of_leaf_in_an_odd_path(self):
    folder = self.folder("run 12:30 $HOME é/a;b")
    rows = jaxmpi.Blocks([0] + [2] * (size - 1))
    n = 2 * (rank > 0)
    dtypes = bool, jnp.int4, jnp.bfloat16, np.complex64
    blocks = [(jnp.arange(n) + rank).astype(dtype) for dtype in dtypes]
    keys = jax.random.split(jax.random.key(rank), n)
    shared = [3, 0.5, True, "a name", jnp.sin, None, np.float32(2), np.ones(0)]
    tree = [blocks, keys, shared, jnp.ones((), jnp.bfloat16)]
    like = [
      jax.tree.map(jnp.zeros_like, blocks),
      jax.eval_shape(lambda: keys),
      [jnp.int32(0), 0.0, False, "", jnp.sin, None, np.float32(0), np.ones(0)],
      jnp.zeros((), jnp.bfloat16),
    ]
    specs = [rows, rows, None, None]
    jaxmpi.save(str(folder), tree, specs)
    got = jaxmpi.restore(folder, like, specs)
    self.assertIdentical([got[0], got[3]], [blocks, tree[3]])
    self.assertIdentical(*map(jax.random.key_data, (got[1], keys)))
    self.assertEqual(got[2][:-1], shared[:-1])
    self.assertEqual([*map(type, got[2][1:])], [*map(type, shared[1:])])

  def test_second_save_replaces_only_the_first(self):
    folder, tree, grid = self.saved()
    self.on_first_rank((folder / "notes.txt").touch)
    newer = {"u": 2 * tree["u"]}
    jaxmpi.save(folder, newer, grid)
    self.assertIdentical(jaxmpi.restore(folder, tree, grid), newer)
    self.assertLen(list(folder.rglob("*.npy")), 1)
    self.assertTrue((folder / "notes.txt").exists())

  def test_format_version_1(self):
    folder = self.folder()

    def write():
      (folder / "jaxmpi-arrays-4").mkdir(parents=True)
      np.save(folder / "jaxmpi-arrays-4/0-step.npy", np.int64(3))
      np.save(folder / "jaxmpi-arrays-4/1-u.npy", WHOLE)
      (folder / "jaxmpi.json").write_text("""\ufeff{\r
        "version": 1, "folder": "jaxmpi-arrays-4", "leaves": [\r
        {"path": "['step']", "dtype": "Python int", "file": "0-step.npy"},
        {"path": "['u']", "dtype": "float64", "file": "1-u.npy"}]}""")

    self.on_first_rank(write)
    grid = jaxmpi.Grid((9, 7))
    like = {"step": 0, "u": np.zeros((2, *grid.block_shape))}
    got = jaxmpi.restore(folder, like, {"step": None, "u": grid})
    self.assertClose(got, {"step": 3, "u": WHOLE[:, *grid.slices]})

  def test_no_room(self):
    folder, tree, grid = self.saved()
    larger = np.ones((9999, *grid.block_shape))
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    if rank == 0:
      resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, before[1]))
    try:
      with self.assertRaisesRegex(OSError, "too large"):
        jaxmpi.save(folder, larger, grid)
    finally:
      resource.setrlimit(resource.RLIMIT_FSIZE, before)
    self.assertIdentical(jaxmpi.restore(folder, tree, grid), tree)
    self.assertLen(list(folder.rglob("*.npy")), 1)

  @parameterized.named_parameters(
    ("missing", lambda f, npy: shutil.rmtree(f), "No such file"),
    ("array_missing", lambda f, npy: npy.unlink(), "No such file.*0-u.npy"),
    ("short", lambda f, npy: npy.write_bytes(npy.read_bytes()[:-1]), "short"),
    ("empty", lambda f, npy: npy.write_bytes(b""), "header is damaged"),
    ("pickle", lambda f, npy: np.save(npy, [None]), "holds objects"),
    ("index", lambda f, npy: (f / "jaxmpi.json").write_text("{"), "damaged"),
    (
      "newer",
      lambda f, npy: (f / "jaxmpi.json").write_text('{"version": 2}'),
      "format version 2",
    ),
  )
  def test_damaged(self, damage, message):
    folder, tree, grid = self.saved()
    self.on_first_rank(lambda: damage(folder, files(folder)[0]))
    with self.assertRaisesRegex((OSError, ValueError), message):
      jaxmpi.restore(folder, tree, grid)

  @parameterized.named_parameters(
    ("shape", lambda u: {"u": u[:1]}, r"\[1, 9, 7].*found float64\[2, 9, 7]"),
    ("dtype", lambda u: {"u": u.astype("f")}, "float32.*found float64"),
    ("tree", lambda u: {"v": u}, r"leaves of like.*'v'.*found.*'u'"),
    ("block", lambda u: {"u": u[:, rank:]}, "this rank's block"),
  )
  def test_like_that_does_not_fit(self, like, message):
    folder, tree, grid = self.saved()
    with self.assertRaisesRegex(ValueError, message):
      jaxmpi.restore(folder, like(tree["u"]), grid)

  @parameterized.parameters(
    ("folder, np.ones(2) * rank, None", "to be shared, as its spec is None"),
    ("folder / str(rank), 1, None", "as on rank 0"),
    ("folder, [1] * (1 + rank), None", "no more leaves"),
    ("folder, [1, 2], [None]", "specs to be a prefix"),
    ("folder, 1, 0", "a Blocks, a Grid or None"),
    ("folder, object(), None", "found object"),
  )
  def test_bad_save(self, arguments, message):
    folder = self.folder()
    with self.assertRaisesRegex((TypeError, ValueError), message):
      eval(f"jaxmpi.save({arguments})")
    self.assertFalse(folder.exists())


class KilledTest(absltest.TestCase):
  def test_last_save_survives_and_restores_on_three_ranks(self):
    folder = self.enter_context(tempfile.TemporaryDirectory())
    start = f"""
      import os, pathlib, numpy as np
      folder, grid = pathlib.Path({folder!r}), jaxmpi.Grid((5, 4))
      tree = [np.arange(20.0).reshape(5, 4)[grid.slices]] * 2
    """
    job = launcher.run_script(
      2,
      f"""{start}
      jaxmpi.save(folder, tree, grid)
      npy = jaxmpi._domains.npy
      move = npy.move_block
      def fatal(comm, path, *args, **options):
        if rank and path.name.startswith("1"):
          os.kill(os.getpid(), 9)
        move(comm, path, *args, **options)
      npy.move_block = fatal
      jaxmpi.save(folder, [-x for x in tree], grid)
      """,
    )
    self.assertNotEqual(job.returncode, 0)
    self.assertLen(list(pathlib.Path(folder).rglob("*.npy")), 4, job.stderr)
    job = launcher.run_script(
      3,
      f"""{start}
      np.testing.assert_array_equal(jaxmpi.restore(folder, tree, grid), tree)
      jaxmpi.save(folder, tree, grid)
      """,
    )
    self.assertEqual(job.returncode, 0, job.stderr)
    self.assertLen(list(pathlib.Path(folder).rglob("*.npy")), 2)


if __name__ == "__main__":
  absltest.main()
