"""The table from symptom to patch in docs/patches.md."""

import re
from collections.abc import Sequence

from project import ROOT, BuildError, read_text, show
from series import Patch, by_topic

PAGE = ROOT / "docs" / "patches.md"
_START = "<!-- `make export` writes this table from the patch headers. -->\n"
_END = "<!-- End of the table. -->\n"


def _cell(text: str) -> str:
  """Escapes what Markdown would swallow from an error message."""
  parts = re.split(r"(`[^`]*`)", text)
  parts[::2] = [re.sub(r"([<*\\\[]|__)", r"\\\1", part) for part in parts[::2]]
  return "".join(parts).replace("|", r"\|")


def _section(topic: str, patches: Sequence[Patch]) -> str:
  rows = "".join(
    f"| {_cell(symptom)} | [{_cell(p.subject)}](../patches/{p.name}) "
    f"| {_cell(', '.join(p.fields('Status')).partition(':')[0])} |\n"
    for p in patches
    for symptom in p.fields("Symptom")
  )
  return (
    f"### {topic}\n\n| On stock JAX | Patch | Status |\n|---|---|---|\n{rows}\n"
  )


def page(patches: Sequence[Patch]) -> str:
  """Returns the page as it should read for `patches`."""
  before, _, rest = read_text(PAGE).partition(_START)
  _, end, after = rest.partition(_END)
  if not end:
    raise BuildError(
      f"{show(PAGE)} has lost the lines that enclose its table. Put them "
      f"back:\n{_START}{_END}"
    )
  sections = "".join(_section(*run) for run in by_topic(patches))
  return f"{before}{_START}\n{sections}{_END}{after}"
