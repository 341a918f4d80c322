"""Moves the fork to another JAX release, by a git rebase in the patched tree.

The pin and patches/ change only once the whole series has been rebased.
"""

import json
import re

import commits
import sdist
import series
import tree
from project import ROOT, TREE, BuildError, say, show

_WAY_ON = (
  "then run `make bump-continue`. `make bump-abort` undoes the bump. The pin "
  "and patches/ are unchanged so far."
)


def _state() -> tuple[sdist.Pin, str]:
  """Returns the pin that the bump is heading for, and its stock commit."""
  if not tree.BUMP.exists():
    raise BuildError("No bump is under way. Start one: make bump JAX=x.y.z")
  version, sha256, base = json.loads(tree.BUMP.read_text())
  return sdist.Pin(version, sha256), base


def _rebase(*args: str) -> None:
  try:
    tree.git("rebase", *args)
  except BuildError as error:
    files = tree.git("diff", "--name-only", "--diff-filter=U").splitlines()
    if not files:
      raise BuildError(f"{error}\n\nDeal with that, and {_WAY_ON}") from None
    subject = tree.git("log", "-1", "--format=%s", "REBASE_HEAD")
    names = {patch.subject: patch.name for patch in series.read()}
    raise BuildError(
      f"{names.get(subject, subject)} conflicts with JAX {_state()[0].version} "
      "in:\n"
      + "".join(f"  {show(TREE / file)}\n" for file in files)
      + f"Resolve the conflicts and `git add` the files, or drop the patch "
      f"with `git -C {show(TREE)} rebase --skip`; {_WAY_ON}"
    ) from None


def _finish() -> None:
  pin, base = _state()
  if tree.git("rev-list", f"HEAD..{base}"):
    raise BuildError("The rebase was given up. Run `make bump-abort`.")
  if changes := tree.git("status", "--short"):
    raise BuildError(f"Commit these in {show(TREE)}:\n{changes}\nand {_WAY_ON}")
  if not tree.is_current():
    raise BuildError(
      "patches/ or the pin changed during the bump, and finishing would "
      f"overwrite that. Set those changes aside, and {_WAY_ON}"
    )
  patches = commits.patches(TREE, base, "HEAD")
  for patch in patches:
    if re.search(r"^\+(<{7}|\|{7}|>{7}) ", patch.diff, re.MULTILINE):
      raise BuildError(
        f"{patch.name} still has conflict markers. Amend its commit in "
        f"{show(TREE)}, and {_WAY_ON}"
      )
  gone = {p.name for p in series.read()} - {p.name for p in patches}
  tree.write_series(patches)
  sdist.PIN.write_text(pin.text())
  tree.git("tag", "--force", "stock", base)
  tree.mark_current()
  tree.BUMP.unlink()
  for name in sorted(gone):
    say(f"Dropped {name}: it was skipped, or the release has its changes")
  say(f"The pin and patches/ are now on JAX {pin.version}")


def start(version: str) -> None:
  if not sdist.VERSION.fullmatch(version):
    raise BuildError(
      f'JAX="{version}" is not a release number. Run: make bump JAX=x.y.z'
    )
  if tree.BUMP.exists() and _state()[0].version == version:
    resume()
    return
  tree.import_series()
  pin = sdist.pin_release(version)
  base = commits.commit_stock(TREE, pin)
  tree.BUMP.write_text(json.dumps([pin.version, pin.sha256, base]))
  # A conflict then shows the old release too, and so what each side changed.
  # It is a setting so that the user's own `git rebase --skip` follows it.
  tree.git("config", "merge.conflictStyle", "diff3")
  say(f"Rebasing the patches onto JAX {version}")
  _rebase("--onto", base, "stock")
  _finish()


def resume() -> None:
  _state()
  if tree.is_rebasing():
    _rebase("--continue")
  _finish()


def list_mentions(old: str) -> None:
  """Names the tracked files that mention the release that the pin has left."""
  if old == sdist.read_pin().version:
    return
  # 0.4.1 is not a part of 0.4.12 or of 10.4.1.
  pattern = rf"(^|[^0-9.]){re.escape(old)}([^0-9]|$)"
  try:
    files = commits.git(ROOT, "grep", "-I", "-l", "-E", pattern).splitlines()
  except BuildError:
    return  # There are none, or the project is not a git checkout.
  say("\n  ".join([f"These files still name JAX {old}:", *files]))


def abort() -> None:
  _state()
  # Conflicts that were resolved so far stay within reach.
  tree.git("tag", "--force", "aborted-bump", "HEAD")
  if tree.is_rebasing():
    tree.git("rebase", "--abort")
  tree.git("reset", "--keep", "exported")
  tree.BUMP.unlink()
  say("The bump is undone. The tag `aborted-bump` keeps the commits it made")
