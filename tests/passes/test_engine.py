"""The engine's own promises, and that no rule is dead."""

import ast
import inspect
import itertools
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import pytest
import torch

from onnx2fx import pipeline
from onnx2fx.ir.ops import op_named
from onnx2fx.ir.values import Tensor
from onnx2fx.lower import lower
from onnx2fx.passes import engine
from onnx2fx.passes.edit import inputs_of
from onnx2fx.passes.engine import RuleError, Rules
from onnx2fx.passes.pattern import AnyCall
from onnx2fx.passes.tracing import Trace
from onnx2fx.reader import read
from tests.passes.support import build, calls, x_of


@pytest.fixture
def rules(monkeypatch):
    monkeypatch.setattr(engine, "RULE_NAMES", set())
    return Rules()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, root: x.to(torch.int64), "float32 .* with torch.int64"),
        (lambda x, root: x[None], r"\(2, 3\) with .* \(1, 2, 3\)"),
        (lambda x, root: x.transpose(0, 1), r"\(2, 3\) with .* \(3, 2\)"),
        (lambda x, root: x.abs(), "matches its own result"),
        (lambda x, root: root, "returns what it matched"),
    ],
)
def test_a_faulty_rule_is_named(rules, change, message):
    @rules.add(lambda x: x.abs())
    def faulty(x: Tensor, root: Tensor):
        return change(x, root)

    graph = lower(read(build("float[2, 3] x", "y = Abs(x)"))).graph
    with pytest.raises(RuleError, match=f"faulty .*{message}"):
        rules.apply(graph)


@pytest.mark.parametrize(
    "use",
    [
        lambda rules: rules.add(lambda x: x * x.sigmod()),
        lambda rules: rules.add(lambda: AnyCall(("tanh", "sigmod"))),
        lambda rules: rules.add(lambda x: x.sigmoid(), anchor="sigmod"),
        lambda rules: inputs_of(None, "attention.sigmod"),
    ],
)
def test_a_misspelt_op_is_an_error(rules, use):
    with pytest.raises(LookupError, match="sigmod"):
        use(rules)


def test_rules_see_and_change_the_operands_of_a_wide_node(monkeypatch):
    monkeypatch.setattr("onnx2fx.passes.relays._WIDE", 4)
    steps = [
        f"k{i} = Constant<value_float={i}.5>() a{i} = Add(x, k{i}) s{i} = Sigmoid(a{i})"
        f" m{i} = Mul(a{i}, s{i}) u{i} = Unsqueeze(m{i}, axis)"
        for i in range(8)
    ]
    join = f" y = Concat<axis=0>({', '.join(f'u{i}' for i in range(8))})"
    model = build("float[N] x", " ".join(steps) + join, axis=[0])
    assert calls(model, x_of(3)) == {"add": 8, "silu": 8, "stack": 1}


def cases_of(test):
    """The keywords of each case that needs no fixture."""
    choices = []
    for mark in getattr(test, "pytestmark", ()):
        if mark.name == "parametrize":
            names, rows = mark.args
            rows = [[row] for row in rows] if isinstance(names, str) else rows
            names = [names] if isinstance(names, str) else names
            choices.append([list(zip(names, row, strict=True)) for row in rows])
    cases = (dict(itertools.chain(*parts)) for parts in itertools.product(*choices))
    return [c for c in cases if c.keys() == inspect.signature(test).parameters.keys()]


def test_every_rule_fires_in_a_test_in_this_folder(monkeypatch):
    """Runs each test only until its first model has been through the passes."""

    class Converted(BaseException):
        pass

    def stop(*args, convert=pipeline.to_program, **kwargs):
        convert(*args, **kwargs)
        raise Converted

    monkeypatch.setattr(pipeline, "to_program", stop)
    folder = Path(__file__).parent
    with Trace().activate() as trace:
        for path in sorted(folder.glob("test_*.py")):
            module = import_module(f"tests.{folder.name}.{path.stem}")
            for test in [f for n, f in vars(module).items() if n.startswith("test_")]:
                for case in cases_of(test):
                    with suppress(Converted):
                        test(**case)
    unused = engine.RULE_NAMES - {rule for rule, _ in trace.fired}
    assert not unused


def test_names_that_are_compared_with_an_ops_name_are_ops():
    names = {
        text.value
        for path in Path(pipeline.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Compare) and isinstance(node.left, ast.Call)
        if getattr(node.left.func, "id", None) == "op_name"
        for text in getattr(node.comparators[0], "elts", node.comparators)
        if isinstance(text, ast.Constant)
    }
    assert "getitem" in {op_named(name).name for name in names}
