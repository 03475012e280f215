"""What examples/ray_data.py asks about a cell. This needs no Ray."""

import runpy
import sys
from types import SimpleNamespace

import pytest

from tests.support.tools import EXAMPLES, QUESTIONS


@pytest.mark.parametrize(("cell", "is_asked"), [(None, False), ("", False), (" \n", False), ("a", True), (0, True)])
def test_an_empty_cell_gives_no_state(monkeypatch, cell, is_asked):
    monkeypatch.setitem(sys.modules, "ray", SimpleNamespace())
    decide = runpy.run_path(str(EXAMPLES / "ray_data.py"))["Decide"]
    assert ("state" in decide.request(SimpleNamespace(questions=QUESTIONS), cell)) == is_asked
