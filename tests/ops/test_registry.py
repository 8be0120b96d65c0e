import inspect

import numpy as np
import onnx
import pytest

import onnx2fx
from onnx2fx.errors import InvalidModelError, UnsupportedError
from onnx2fx.lower.support import REFUSALS
from onnx2fx.ops import registry
from tests.support import check, code_of, parse, randn, single

SCHEMAS = [
    schema
    for schema in onnx.defs.get_all_schemas_with_history()
    if not schema.domain
    and schema.name != "Constant"
    and ("", schema.name) not in REFUSALS
]


def test_every_version_of_every_operator_takes_all_its_attributes():
    missing = []
    for schema in SCHEMAS:
        versions = registry.LOWERINGS.get(("", schema.name), [])
        lowering = next((v for v in versions if v.since <= schema.since_version), None)
        label = f"{schema.name}-{schema.since_version}"
        if lowering is None:
            if not (schema.has_function or schema.has_context_dependent_function):
                missing.append(label)
        elif inspect.getfullargspec(lowering.function).varkw is None:
            names = schema.attributes.keys() - lowering.parameters.keys()
            missing += [f"{label}.{name}" for name in names - {"consumed_inputs"}]
    assert missing == []


def test_one_error_lists_all_unsupported_operators():
    model = parse(
        """g (float[2] x, bool c) => (y) {
            [first] a = com.microsoft.Frob(x)
            [second] b = com.microsoft.Frob(a)
            y = If(c) <
                then_branch = t () => (p) { [nested] p = Twiddle(b) },
                else_branch = e () => (q) { q = Relu(b) }
            >
        }"""
    )
    with pytest.raises(UnsupportedError) as raised:
        code_of(model)
    text = str(raised.value)
    assert "Twiddle (domain 'ai.onnx', opset 18): 1 node, 'nested'" in text
    assert "Frob (domain 'com.microsoft', opset 1): 2 nodes, such as 'first'" in text


def test_a_failure_names_its_node():
    model = parse("g (float[2] x) => (y) { [culprit] y = Softmax <axis = 3> (x) }")
    with pytest.raises(
        InvalidModelError, match=r"'culprit' \(Softmax, opset 18\): axis 3"
    ):
        code_of(model)


def test_a_crash_in_a_lowering_names_its_node(monkeypatch):
    def broken(x):
        raise KeyError("oops")

    monkeypatch.setitem(registry.LOWERINGS, ("", "Abs"), [registry.Lowering(broken, 1)])
    with pytest.raises(onnx2fx.Error, match=r"'culprit' \(Abs.*oops"):
        code_of(parse("g (float[2] x) => (y) { [culprit] y = Abs(x) }"))


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("Abs <fancy = 1> (x)", "'fancy'"),
        ("Abs(x, x)", "too many"),
        ("Add(x)", "missing"),
        ("Cast(x)", "'to' is missing"),
    ],
)
def test_a_node_must_fit_its_schema(node, message):
    with pytest.raises(onnx2fx.Error, match=message):
        code_of(parse(f"g (float[2] x) => (y) {{ y = {node} }}"))


def test_the_newest_lowering_at_or_below_the_opset_is_used():
    x = randn(2, 3, 4)
    results = {}
    for opset in (12, 13):
        model, feeds = single("Softmax", x, opset=opset, axis=1)
        results[opset] = onnx2fx.backend.run_model(model, feeds)[0]
    np.testing.assert_allclose(results[12].sum((1, 2)), 1, rtol=1e-5)
    np.testing.assert_allclose(results[13].sum(1), 1, rtol=1e-5)


def test_an_opset_that_is_too_new_warns(tmp_path):
    model, _ = single("Abs", randn(2), opset=999)
    [warning] = onnx2fx.convert(model, tmp_path).warnings
    assert "opset 999 is newer" in warning


def test_only_operators_that_changed_since_warn(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "NEWEST_OPSET", 21)
    model = parse("g (float[2] x) => (y) { a = Abs(x) y = Sin(a) }", opset=22)
    [warning] = onnx2fx.convert(model, tmp_path).warnings
    assert warning.startswith("Sin changed after opset 21")


@pytest.mark.parametrize(
    "lowerings", [[], [registry.Lowering(lambda x, **_: NotImplemented, 1)]]
)
@pytest.mark.parametrize(("op", "attributes"), [("Elu", {"alpha": 0.5}), ("Gelu", {})])
def test_the_function_body_stands_in(op, attributes, lowerings, monkeypatch):
    monkeypatch.setitem(registry.LOWERINGS, ("", op), lowerings)
    check(*single(op, randn(2, 3), opset=20, **attributes))
