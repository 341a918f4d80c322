"""The code and the files that docs/architecture.md shows are jaxmpi's own."""

import pathlib
import re

ROOT = pathlib.Path(__file__).resolve().parents[1]
PAGE = (ROOT / "docs" / "architecture.md").read_text()
FILES = [
  path
  for suffix in ("py", "h", "cc")
  for path in (ROOT / "jaxmpi").rglob(f"*.{suffix}")
]


def test_each_snippet_is_in_the_source():
  source = " ".join(word for path in FILES for word in path.read_text().split())
  snippets = re.findall(r"```\w+\n(.*?)```", PAGE, re.S)
  assert snippets
  assert [s for s in snippets if " ".join(s.split()) not in source] == []


def test_each_file_exists():
  paths = [path.as_posix() for path in (*FILES, *ROOT.glob("tests/**/*.py"))]
  names = re.findall(r"`([\w/]+\.(?:py|h|cc))`", PAGE)
  assert names
  assert [n for n in names if not any(p.endswith(f"/{n}") for p in paths)] == []
