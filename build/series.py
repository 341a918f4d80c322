"""The files in patches/: their format, and their order."""

import dataclasses
import itertools
import re
from collections.abc import Sequence

from project import PATCHES, BuildError, read_lines, read_text, show

SERIES = PATCHES / "series"
REQUIRED_FIELDS = ("Topic", "Symptom", "Test", "Status")

_FORMAT = re.compile(
  r"^Subject: (?:\[PATCH[^\]]*\] )?(?P<message>.*?)^(?P<diff>diff --git .*)",
  re.DOTALL | re.MULTILINE,
)


@dataclasses.dataclass(frozen=True)
class Patch:
  """One commit: its file's name, its message and its diff."""

  name: str
  message: str
  diff: str

  @property
  def subject(self) -> str:
    return self.message.partition("\n")[0]

  def fields(self, key: str) -> list[str]:
    """Returns the value of each `key: value` line of the header."""
    return re.findall(rf"^{key}: *(\S.*?) *$", self.message, re.MULTILINE)

  def missing_fields(self) -> list[str]:
    return [key for key in REQUIRED_FIELDS if not self.fields(key)]

  def new_files(self) -> list[str]:
    return re.findall(r"^--- /dev/null\n\+\+\+ b/(.+)$", self.diff, re.M)

  def text(self) -> str:
    return f"Subject: [PATCH] {self.message}\n\n{self.diff}"


def from_commit(message: str, diff: str) -> Patch:
  """Makes a patch that reads back as the same commit, or refuses."""
  subject = message.partition("\n")[0]
  slug = "-".join(re.findall(r"\w+", subject.lower().replace("'", "")))
  # Blob ids change whenever an earlier patch touches the same file.
  diff = re.sub(r"^index .*\n", "", diff, flags=re.MULTILINE)
  problem = None
  if re.match(r"(fixup|squash|amend)! ", subject):
    problem = "is not squashed yet"
  elif not 0 < len(slug) <= 100:
    problem = "needs a subject of 1 to 100 characters, to name its file"
  elif not diff:
    problem = "changes nothing"
  elif re.search(r"\r|\ufffd|^Binary files ", diff, re.MULTILINE):
    problem = "adds something other than UTF-8 text with LF line ends"
  elif re.search(r"^diff --git ", message, re.MULTILINE):
    problem = "has a line in its message that starts with `diff --git`"
  if problem:
    raise BuildError(
      f'The commit "{subject}" {problem}. Nothing was exported. Mend it with '
      "`git rebase -i --autosquash stock` in the patched tree."
    )
  return Patch(f"{slug}.patch", message, diff)


def _read_patch(name: str) -> Patch:
  path = PATCHES / name
  if path.parent != PATCHES or not path.is_file():
    raise BuildError(
      f"{show(SERIES)} lists {name}, which is not a file in {show(PATCHES)}/. "
      "Restore the file, or remove that line."
    )
  if not (parts := _FORMAT.search(read_text(path))):
    raise BuildError(
      f"{show(path)} is not a patch: it needs a `Subject:` line, and then a "
      "diff that starts with `diff --git`. See docs/patches.md."
    )
  diff = parts["diff"].removesuffix("\n") + "\n"
  return Patch(name, parts["message"].strip(), diff)


def read() -> list[Patch]:
  names = read_lines(SERIES) if SERIES.exists() else []
  for name in names:
    if names.count(name) > 1:
      raise BuildError(f"{show(SERIES)} lists {name} twice. Remove one line.")
  patches = [_read_patch(name) for name in names]
  for path in sorted(PATCHES.glob("*.patch")):
    if path.name not in names:
      raise BuildError(
        f"{show(path)} is not listed in {show(SERIES)}. Add its name there, or "
        "move the file away."
      )
  return patches


def by_topic(patches: Sequence[Patch]) -> list[tuple[str, list[Patch]]]:
  """Each run of patches that have the same `Topic:`, in order."""
  runs = itertools.groupby(patches, lambda p: ", ".join(p.fields("Topic")))
  return [(topic or "Other", list(run)) for topic, run in runs]


def _listing(patches: Sequence[Patch]) -> str:
  return "\n".join(
    f"# {topic}\n" + "".join(f"{patch.name}\n" for patch in run)
    for topic, run in by_topic(patches)
  )


def write(patches: Sequence[Patch]) -> None:
  """Replaces the series. A file that would read the same is left alone."""
  names = [patch.name for patch in patches]
  for patch in patches:
    if names.count(patch.name) > 1:
      raise BuildError(
        f'Two commits, such as "{patch.subject}", would both be {patch.name}. '
        "Nothing was exported. Reword one of the subjects."
      )
  old = read()
  old_names = [patch.name for patch in old]
  PATCHES.mkdir(exist_ok=True)
  for patch in patches:
    if patch not in old:
      (PATCHES / patch.name).write_text(patch.text(), encoding="utf-8")
  if _listing(patches) != _listing(old) or not SERIES.exists():
    SERIES.write_text(_listing(patches), encoding="utf-8")
  for name in set(old_names) - set(names):
    (PATCHES / name).unlink()
