"""Builds the manual as a site. A broken link or docstring fails the build."""

import pathlib

from project import ROOT, run, say, scratch, show

SITE = ROOT / "site"


def build(python: pathlib.Path) -> None:
  options = "--fail-on-warning", "--fresh-env", "--quiet", "--conf-dir", "docs"
  with scratch() as folder:
    run(
      python,
      "-P",
      "-m",
      "sphinx",
      *options,
      "--doctree-dir",
      folder,
      ROOT,
      SITE,
    )
  say(f"Open {show(SITE / 'docs' / 'index.html')}")
