import re

import onnx
import pytest

from onnx2fx import debug
from tests.passes.support import build, randn

SILU = "m = MatMul(x, fc_weight) s = Sigmoid(m) y = Mul(m, s)"


@pytest.fixture
def run(tmp_path, capsys):
    def output(*flags, body=SILU, outputs="y"):
        model = build("float[N, 3] x", body, outputs, fc_weight=randn(3, 5))
        onnx.save(model, tmp_path / "model.onnx")
        debug.main([str(tmp_path / "model.onnx"), *flags])
        return capsys.readouterr().out

    return output


def test_dumps_show_the_graph_at_that_point(run):
    early, late = run("--dump-after=lower", "--dump-after=fuse").split("# after fuse")
    assert all(word in early for word in ("sigmoid", "fc.weight", "5"))
    assert "silu" in late
    assert "sigmoid" not in late


def test_rules_are_counted(run):
    assert run("--rules").split() == ["1", "linear.linear", "1", "activations.silu"]


def test_a_rule_or_a_pass_is_skipped(run):
    assert "silu" in run()
    assert "silu" not in run("--skip=activations.silu")
    assert not run("--skip=fuse", "--skip=fuse_later", "--rules")


def test_rewriting_stops(run):
    text = run("--stop-after=1")
    assert "rewrite 1 was linear.linear, at 'm'" in text
    assert "silu" not in text


def test_a_rule_says_why_it_declined(run):
    assert "used elsewhere" in run("--why=silu", outputs="y, s")
    text = run("--why=linear.linear", body="t = Transpose(x) y = MatMul(x, t)")
    assert re.search(r"first y: returned None at line \d+", text)


def test_an_unknown_name_lists_the_passes(run, capsys):
    with pytest.raises(SystemExit):
        run("--skip=fuze")
    assert "fuse_later" in capsys.readouterr().err
