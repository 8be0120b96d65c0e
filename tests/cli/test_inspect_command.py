"""`onnx2fx inspect`."""

import json

import numpy as np
import onnx
import pytest

from onnx2fx.cli import main
from onnx2fx.reader.extent import Extent
from tests.support import parse, randn


@pytest.fixture
def inspect(tmp_path, capsys):
    def inspect(model, *flags, **saving):
        if model:
            onnx.save(model, tmp_path / "model.onnx", **saving)
        status = main(["inspect", str(tmp_path / "model.onnx"), *flags])
        text = capsys.readouterr().out
        return status, json.loads(text) if "--json" in flags else text

    return inspect


def linear():
    model = parse(
        """g (float[batch, 40] x, float[40, 50] w) => (float[?] y) {
            a = MatMul(x, w)  b = Relu(a)  c = Relu(b)  y = Reshape(c, shape)
        }""",
        w=randn(40, 50),
        shape=np.array([-1]),
    )
    model.producer_name, model.producer_version = "acme", "1.0"
    return model


EXTERNAL = {"save_as_external_data": True, "location": "weights.bin"}


def test_the_facts_come_without_reading_weights(inspect, monkeypatch):
    monkeypatch.delattr(Extent, "read")
    assert inspect(linear(), **EXTERNAL) == (
        0,
        "producer     acme 1.0\n"
        "opsets       ai.onnx 18, com.microsoft 1\n"
        "inputs       x: float32 [batch, 40]\n"
        "outputs      y: float32 [?]\n"
        "parameters   2,000\n"
        "data files   weights.bin (8,000 bytes)\n"
        "nodes        4\n"
        "operators    Relu 2, MatMul 1, Reshape 1\n"
        "unsupported  none\n",
    )
    _, facts = inspect(linear(), "--json")
    assert (facts["parameters"], facts["external_files"]) == (2000, [])


def test_a_missing_data_file_does_not_hide_the_rest(inspect, tmp_path):
    inspect(linear(), **EXTERNAL)
    (tmp_path / "weights.bin").unlink()
    status, facts = inspect(None, "--json")
    assert (status, facts["parameters"]) == (1, 2000)
    assert facts["external_files"] == [{"location": "weights.bin", "bytes": None}]
    assert "missing" in facts["problems"][0]


def test_all_that_is_unsupported_is_listed(inspect):
    model = parse("""g (string[1] text, seq(float[2]) xs, bool c) => (y) {
        a = acme.Frob(xs)
        y = If(c) <then_branch = t () => (p) { p = acme.Frob(a) },
                   else_branch = e () => (q) { q = acme.Zap(a) }>
    }""")
    model.opset_import.add(domain="acme", version=3)
    status, facts = inspect(model, "--json")
    assert status == 1
    found = [(u["op"], u["opset"], u["count"]) for u in facts["unsupported"]]
    assert found == [("Frob", 3, 2), ("Zap", 3, 1)]
    assert "string" in facts["problems"][0]
    assert facts["inputs"][1]["type"] == "sequence(float32)"


def test_names_cannot_steer_the_terminal(inspect):
    model = linear()
    model.producer_name = "\x1b[2Jacme"
    assert "\x1b" not in inspect(model)[1]


def test_another_kind_of_file_is_an_error(inspect, tmp_path):
    (tmp_path / "model.onnx").write_text("hello, world")
    status, facts = inspect(None, "--json")
    assert status == 1
    assert "model.onnx" in facts["error"]


@pytest.mark.parametrize("text", [b"Relu", b"batch", b"acme", b"com.m", b"weights.bin"])
def test_text_that_is_not_utf8(inspect, tmp_path, text):
    inspect(linear(), **EXTERNAL)
    path, damaged = tmp_path / "model.onnx", b"\xff" + text[1:]
    path.write_bytes(path.read_bytes().replace(text, damaged))
    shown = damaged.decode(errors="backslashreplace")
    assert shown in inspect(None)[1]
    assert json.dumps(shown)[1:-1] in json.dumps(inspect(None, "--json")[1])


def test_an_absurd_shape_is_a_problem_and_no_count(inspect):
    model = linear()
    model.graph.initializer[0].dims[:] = [2**60] * 1000
    status, text = inspect(model)
    assert status == 1 and "over 64 axes" in text
