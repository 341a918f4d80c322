"""The patched tree: a git repository that is kept in step with patches/.

The tag `stock` marks the release, and `exported` the commit that last agreed
with patches/. Anything beyond that commit exists nowhere else, so it is never
overwritten. The repository is never deleted, so branches and stashes survive.
"""

import pathlib
from collections.abc import Sequence

import commits
import sdist
import series
import symptoms
from project import TREE, BuildError, digest, read_text, say, show

BRANCH = "patched"
_GIT_DIR = TREE / ".git"
_SYNCED = _GIT_DIR / "fork-digest"
BUMP = _GIT_DIR / "fork-bump"

_GIT = f"git -C {show(TREE)}"
_SET_ASIDE = (
  f"  {_GIT} stash --include-untracked\n"
  f"  {_GIT} branch my-edits\n"
  f"  {_GIT} reset --hard exported"
)


def git(*args: str) -> str:
  return commits.git(TREE, *args)


def sources_digest() -> str:
  """Identifies the pin and the series."""
  texts = (patch.text() for patch in series.read())
  return digest(sdist.read_pin().text(), *texts)


def is_current() -> bool:
  """Whether the pin and patches/ are as they were at `exported`."""
  return _SYNCED.exists() and _SYNCED.read_text() == sources_digest()


def mark_current() -> None:
  git("tag", "--force", "exported", "HEAD")
  _SYNCED.write_text(sources_digest())


def is_rebasing() -> bool:
  return any(_GIT_DIR.glob("rebase-*/"))


def _require_settled() -> None:
  if BUMP.exists():
    raise BuildError(
      "A bump is under way. Finish it with `make bump-continue`, or undo it "
      "with `make bump-abort`."
    )
  if is_rebasing():
    raise BuildError(
      f"A rebase is under way in {show(TREE)}. Finish it with `{_GIT} rebase "
      f"--continue` and `make export`, or undo it with `{_GIT} rebase --abort`."
    )
  if git("branch", "--show-current") != BRANCH:
    raise BuildError(
      f"{show(TREE)} is not on the branch `{BRANCH}`. Run `{_GIT} switch "
      f"{BRANCH}`, and cherry-pick what you want to keep."
    )
  if changes := git("status", "--short"):
    raise BuildError(
      f"{show(TREE)} has edits that are not committed or exported. They are "
      f"untouched.\n{changes}\nTo keep them, commit them there and run `make "
      f"export`. To set them aside:\n  {_GIT} stash --include-untracked"
    )


def _has_new_commits() -> bool:
  def content(tip: str) -> str:
    return git("log", "--format=%T %B", tip)

  return _SYNCED.exists() and content("HEAD") != content("exported")


def _create() -> None:
  if TREE.exists() and any(TREE.iterdir()):
    raise BuildError(
      f"{show(TREE)} is not a tree that `make import` made. Move it away."
    )
  TREE.mkdir(exist_ok=True)
  git("init", "--template=", f"--initial-branch={BRANCH}")
  # The user's own git commands must see the same files as ours do.
  git("config", "core.autocrlf", "false")
  (_GIT_DIR / "info").mkdir()
  (_GIT_DIR / "info" / "exclude").write_text("__pycache__/\n.*_cache/\n")


def import_series() -> None:
  """Makes the tree the pinned release plus one commit for each patch."""
  pin, patches = sdist.read_pin(), series.read()
  if not _GIT_DIR.exists():
    _create()
  _require_settled()
  if _has_new_commits():
    raise BuildError(
      f"{show(TREE)} has commits that are not exported. They are untouched. "
      f"To keep them, run `make export`. To set them aside:\n{_SET_ASIDE}"
    )
  if is_current():
    return
  base = commits.commit_stock(TREE, pin)
  say(f"Applying {len(patches)} patches to JAX {pin.version} in {show(TREE)}")
  git("checkout", "-B", BRANCH, commits.apply(TREE, base, patches))
  git("tag", "--force", "stock", base)
  mark_current()


def write_series(patches: Sequence[series.Patch]) -> None:
  """Writes patches/, and the table that is made from it."""
  page = symptoms.page(patches)
  series.write(patches)
  if page != read_text(symptoms.PAGE):
    symptoms.PAGE.write_text(page, encoding="utf-8")
  say(f"Exported {len(patches)} patches")
  for patch in patches:
    for key in patch.missing_fields():
      say(f"Warning: {patch.name} has no `{key}:` line, so CI will refuse it")


def export_range(repo: pathlib.Path, base: str, tip: str) -> None:
  write_series(commits.patches(repo, base, tip))


def _catch_up() -> None:
  """Imports what changed in patches/, unless the tree changed as well."""
  if not _has_new_commits():
    import_series()
    return
  _require_settled()
  if not is_current():
    raise BuildError(
      f"Both {show(TREE)} and patches/ (or the pin) have changed since they "
      "last agreed, so an export would overwrite the latter. Nothing was "
      f"exported. Set the commits aside:\n{_SET_ASIDE}\nThen run `make "
      "import`, cherry-pick yours from `my-edits`, and export again."
    )


def export_series() -> None:
  _catch_up()
  export_range(TREE, "stock", "HEAD")
  mark_current()


def check_export() -> None:
  """Fails if an export would change a file."""
  import_series()
  patches = commits.patches(TREE, "stock", "HEAD")
  wanted = {series.PATCHES / patch.name: patch.text() for patch in patches}
  wanted[symptoms.PAGE] = symptoms.page(patches)
  stale = [
    show(path)
    for path, text in wanted.items()
    if not path.exists() or read_text(path) != text
  ]
  if stale:
    raise BuildError(
      "Run `make export` and commit the result. It changes:\n  "
      + "\n  ".join(stale)
    )
  say("An export reproduces patches/ and the table of symptoms")
