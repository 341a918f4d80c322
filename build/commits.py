"""Turns patches into git commits, and commits into patches."""

import os
import pathlib
import re
from collections.abc import Sequence

import sdist
import series
from project import PATCHES, Arg, BuildError, output, scratch, show

# With a fixed author and date, the same series always gives the same commits.
_IDENTITY = {
  f"GIT_{role}_{key}": value
  for role in ("AUTHOR", "COMMITTER")
  for key, value in (
    ("NAME", "JAX fork"),
    ("EMAIL", "fork@example.invalid"),
    ("DATE", "2000-01-01T00:00:00Z"),
  )
}


def git(repo: pathlib.Path, *args: Arg, stdin: str = "", **env: str) -> str:
  """Runs git in `repo`, out of reach of the user's git settings."""
  return output(
    *("git", "-C", repo, *args),
    stdin=stdin,
    env={
      **{k: v for k, v in os.environ.items() if not k.startswith("GIT_")},
      **_IDENTITY,
      "GIT_CEILING_DIRECTORIES": str(repo.parent),
      "GIT_CONFIG_GLOBAL": os.devnull,
      "GIT_CONFIG_NOSYSTEM": "1",
      "GIT_EDITOR": "true",
      "XDG_CONFIG_HOME": os.devnull,
      "LC_ALL": "C",
      **env,
    },
  ).removesuffix("\n")


def commit_stock(repo: pathlib.Path, pin: sdist.Pin) -> str:
  """Returns a commit of the release, whose message ends with its pin."""
  with scratch() as folder:
    index = str(folder / "index")
    sdist.unpack(pin, folder / "jax")
    git(
      repo,
      *("--work-tree", folder / "jax", "add", "--all", "--force"),
      GIT_INDEX_FILE=index,
    )
    tree = git(repo, "write-tree", GIT_INDEX_FILE=index)
  message = f"JAX {pin.version}\n\n{pin.text()}"
  return git(repo, "commit-tree", tree, stdin=message)


def _rejection(patch: series.Patch, complaint: str) -> BuildError:
  """Finds the hunks that git's complaint points at."""
  detail = complaint.partition("\n\n")[2]
  for path, line in re.findall(r"patch failed: (.+):(\d+)", complaint):
    changes = patch.diff.partition(f"+++ b/{path}")[2].split("\ndiff --git ")[0]
    for number, hunk in enumerate(re.split(r"(?m)^(?=@@ )", changes)):
      if re.match(rf"@@ -{line}\b", hunk):
        detail += f"\n\nHunk {number} of {path} does not match:\n{hunk}"
  return BuildError(
    f"{show(PATCHES / patch.name)} does not apply.\n{detail.rstrip()}\n\n"
    "Nothing was changed. Correct that file or its place in the series, or "
    "undo your edit of it. To move to another JAX, restore the pin and use "
    "`make bump`, which rebases the patches."
  )


def apply(
  repo: pathlib.Path, base: str, patches: Sequence[series.Patch]
) -> str:
  """Returns the last of one commit for each patch. No file or ref changes."""
  with scratch() as folder:
    index = str(folder / "index")
    git(repo, "read-tree", base, GIT_INDEX_FILE=index)
    for patch in patches:
      try:
        git(repo, "apply", "--cached", stdin=patch.diff, GIT_INDEX_FILE=index)
      except BuildError as error:
        raise _rejection(patch, str(error)) from None
      tree = git(repo, "write-tree", GIT_INDEX_FILE=index)
      message = f"{patch.message}\n"
      base = git(repo, "commit-tree", "-p", base, tree, stdin=message)
  return base


def patches(repo: pathlib.Path, base: str, tip: str) -> list[series.Patch]:
  """Returns the commits `base..tip` as patches."""
  span = f"{base}..{tip}"
  if git(repo, "rev-list", "--min-parents=2", span) or git(
    repo, "rev-list", f"{tip}..{base}"
  ):
    raise BuildError(
      f"The commits in {show(repo)} are not one line on top of `stock`. "
      "Nothing was exported. Run `git rebase stock` there."
    )
  return [
    series.from_commit(
      git(repo, "log", "-1", "--format=%s%n%n%b", commit).strip(),
      _diff(repo, commit),
    )
    for commit in git(repo, "rev-list", "--reverse", span).split()
  ]


def _diff(repo: pathlib.Path, commit: str) -> str:
  diff = git(repo, "diff-tree", "--patch", "--no-commit-id", commit)
  return diff and f"{diff}\n"
