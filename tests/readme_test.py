"""Runs the README's example of the fork, on stock JAX and on the fork."""

import re

import both_sides


def test_example_prints_what_the_readme_says():
  readme = (both_sides.ROOT / "README.md").read_text()
  section = readme.split("## The fork, on one program")[1].split("\n## ")[0]
  (program,) = re.findall(r"```python\n(.*?)```", section, re.S)
  stock, fork = (text.strip() for text in both_sides.outputs("-c", program))
  assert [stock, fork] == re.findall(r"prints\s+`(.*?)`", section)
  assert fork == f"{3.0**2} {2 * 3.0}" != stock
