"""A program that works on stock JAX works the same on the fork."""

import json

import both_sides
import pytest
import working_programs


@pytest.fixture(scope="module")
def observations():
  outputs = both_sides.outputs(
    working_programs.__file__, JAX_NUM_CPU_DEVICES="4"
  )
  return [dict(map(json.loads, text.splitlines())) for text in outputs]


@pytest.mark.parametrize("name", working_programs.PROGRAMS)
def test_is_left_alone(observations, name):
  stock, fork = (side[name] for side in observations)
  for side in stock, fork:
    assert "error" not in side, side["error"]
  assert fork["results"] == stock["results"]
  assert fork["log"] == stock["log"]
  assert fork["compilations"] <= stock["compilations"]
