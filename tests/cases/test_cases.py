"""Small models that importers get wrong, each with its feeds and the right answers."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnx2fx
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


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("aten_fallback", "ATen .* 'y'.* export with a newer one"),
        ("fp16_unpatched_cast", r"node 'a' \(Mul.* float16 and float32"),
        ("name_assigned_twice", "'h' is defined twice"),
    ],
)
def test_a_file_that_breaks_the_rules_is_refused(name, reason):
    path = Path(__file__).parent / "right_or_refused" / f"{name}.onnxtxt"
    with pytest.raises(onnx2fx.Error, match=reason):
        onnx2fx.load(onnx.parser.parse_model(path.read_text(encoding="utf-8")))
