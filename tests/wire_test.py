"""Python and C++ agree on the values that pass between them."""

import enum
import pathlib
import re
import runpy

import pytest

JAXMPI = pathlib.Path(__file__).resolve().parents[1] / "jaxmpi"
# By its path, since importing jaxmpi would start MPI.
PYTHON = runpy.run_path(JAXMPI / "src/jaxmpi/_runtime/wire.py")
HEADER = re.sub("//.*", "", (JAXMPI / "native/core/wire.h").read_text())


def test_enums_have_the_same_members_and_values():
  native = {
    name: [*enumerate(filter(None, map(str.strip, members.split(","))))]
    for name, members in re.findall(
      r"enum class (\w+) : int64_t {(.*?)}", HEADER, re.S
    )
  }
  python = {
    name: [(member.value, f"k{member.name.title()}") for member in cls]
    for name, cls in PYTHON.items()
    if isinstance(cls, enum.EnumType) and len(cls)
  }
  assert native == python
  assert "Reducer" in native


@pytest.mark.parametrize(("name", "bits"), [("Envelope", 32), ("Form", 64)])
def test_struct_has_the_same_fields_in_the_same_order(name, bits):
  (body,) = re.findall(rf"struct {name} {{(.*?)}}", HEADER, re.S)
  fields = [field.strip() for field in body.split(";")[:-1]]
  assert fields == [f"int{bits}_t {field}" for field in PYTHON[name]._fields]
