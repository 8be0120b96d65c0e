"""Small models that importers get wrong, each with its feeds and the right answers."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.support import check

CASES = sorted(Path(__file__).parent.glob("*.onnxtxt"))


def array(entry):
    return np.array(entry["data"], dtype=entry["dtype"]).reshape(entry["shape"])


@pytest.mark.parametrize(
    "options",
    [{}, {"flat": True, "explicit_broadcast": True}],
    ids=["default", "spelled_out"],
)
@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_case(path, options):
    model = onnx.parser.parse_model(path.read_text(encoding="utf-8"))
    data = json.loads(path.with_suffix(".json").read_text(encoding="utf-8"))
    feeds = [{name: array(x) for name, x in each.items()} for each in data["feeds"]]
    expected = [list(map(array, outputs)) for outputs in data["expected"]]
    check(model, *feeds, expected=expected, **options)
