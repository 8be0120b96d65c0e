"""Inputs with a default, and the model's metadata."""

import json
import sys

import black
import numpy as np
import onnx
import pytest
import torch

import onnx2fx
from onnx2fx import backend
from onnx2fx.cli import main
from tests.support import assert_same, code_of, parse, randn, run_onnxruntime, to_torch

STRENGTH = """g (float[N, 2] x, float strength) => (y) <float strength = {0.7}> {
    y = Mul(x, strength)
}"""
FORMS = {
    "load": onnx2fx.load,
    "flat": lambda model: onnx2fx.load(model, flat=True),
    "to_fx": onnx2fx.to_fx,
}
DEFAULTS = {
    "number": (parse(STRENGTH), {"strength": np.float32(2)}),
    "before_the_input": (
        parse(
            "g (float[M, 2] rows, float[N, 2] x) => (y) { y = Concat<axis=0>(rows,x) }",
            rows=randn(5, 2),
        ),
        {"rows": randn(1, 2)},
    ),
    "count": (
        parse(
            "g (float[N, 2] x, int64[1] k) => (y) { y, i = TopK(x, k) }",
            k=np.array([1]),
        ),
        {"k": np.array([2])},
    ),
    "branch": (
        parse(
            """g (float[N, 2] x, bool negate) => (y) {
                y = If(negate) <then_branch = a () => (p) { p = Neg(x) },
                                else_branch = b () => (q) { q = Abs(x) }>
            }""",
            negate=np.array(True),
        ),
        {"negate": np.array(False)},
    ),
    "beside_listed_weights": (
        parse(
            """g (float[N, 2] x, float[2, 3] W, float[3] B, float heat) => (y) {
                h = MatMul(x, W)  z = Add(h, B)  y = Div(z, heat)
            }""",
            W=randn(2, 3),
            B=randn(3),
            heat=np.array(0.83, np.float32),
        ),
        {"heat": np.float32(3)},
    ),
}


def keywords_of(model, **options):
    return list(onnx2fx.load(model, **options).forward.__kwdefaults__ or ())


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("case", DEFAULTS)
def test_a_default_can_be_left_or_overridden(case, form):
    (model, given), x = DEFAULTS[case], randn(3, 2)
    given = {name: np.asarray(value) for name, value in given.items()}
    module = FORMS[form](model)
    assert_same(module(to_torch(x)), run_onnxruntime(model, {"x": x}))
    assert_same(
        module(to_torch(x), **{name: to_torch(v) for name, v in given.items()}),
        run_onnxruntime(model, {"x": x, **given}),
    )
    assert keywords_of(model) == list(given)


@pytest.mark.parametrize("case", ["number", "before_the_input", "count", "branch"])
def test_a_call_without_the_keyword_compiles(case):
    module, x = onnx2fx.load(DEFAULTS[case][0]), torch.randn(3, 2)
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend="eager")
    assert_same(compiled(x), [module(x)])
    assert_same(torch.export.export(module, (x,)).module()(x), [module(x)])


def test_defaults_keep_their_place_in_the_state_dict():
    assert list(onnx2fx.load(parse(STRENGTH)).state_dict()) == []
    assert list(onnx2fx.load(DEFAULTS["before_the_input"][0]).state_dict()) == ["rows"]


def test_the_backend_takes_a_default_by_name():
    prepared, x = backend.prepare(parse(STRENGTH)), randn(3, 2)
    np.testing.assert_allclose(prepared.run([x]).y, x * np.float32(0.7))
    given = {"x": x, "strength": np.float32(2)}
    np.testing.assert_allclose(prepared.run(given).y, x * 2)


def test_a_freed_batch_keeps_the_keyword():
    model = parse(STRENGTH.replace("[N, 2]", "[1, 2]"))
    module, x = onnx2fx.load(model, free_batch=True), torch.randn(3, 2)
    assert_same(module(x, strength=torch.tensor(2.0)), [2 * x])


def test_listed_weights_are_no_keywords():
    old = parse(STRENGTH)
    old.ir_version = 3
    assert keywords_of(old) == []
    exported = parse(
        """g (float[N, 2, 2] x, int64[2] rows, float[4, 3] w, float[3] offset,
              float "head.scale") => (y) {
            f = Reshape(x, rows)  h = MatMul(f, w)  r = Relu(h)  s = Sub(r, offset)
            y = Mul(s, "head.scale")
        }""",
        rows=np.array([-1, 4]),
        w=randn(4, 3),
        offset=randn(3),
        **{"head.scale": np.array(0.3, np.float32)},
    )
    assert keywords_of(exported) == []


METADATA = {
    "names": str({number: f"bird {number}" for number in range(60)}),
    "licence": 'Ends a string: """ \' \\\n\r\0\u202e é 鳥 {x}\n' * 9,
    "digest": "0123456789abcdef" * 20,
    'import os"': "",
}


@pytest.fixture
def described():
    model = parse(STRENGTH)
    onnx.helper.set_model_props(model, METADATA)
    return model


def test_metadata_is_kept_as_text_on_short_lines(described):
    module = sys.modules[type(onnx2fx.load(described)).__module__]
    assert module.METADATA == METADATA
    code = code_of(described)
    assert max(map(len, code.split("\n"))) <= 88
    assert black.format_str(code, mode=black.Mode()) == code
    assert "METADATA" not in code_of(parse(STRENGTH))


def test_inspect_shows_metadata_and_defaults(described, tmp_path, capsys):
    onnx.save(described, path := tmp_path / "model.onnx")
    main(["inspect", str(path)])
    text = capsys.readouterr().out
    assert "strength: float32 [], optional" in text
    assert "metadata     names: {0: 'bird 0'," in text
    assert "\u202e" not in text
    main(["inspect", str(path), "--json"])
    assert json.loads(capsys.readouterr().out)["metadata"] == METADATA


@pytest.mark.parametrize(
    ("name", "keyword", "node"),
    [("prompt", "prompt", "Add"), ("past.0", "past_0", "Concat<axis=0>")],
)
@pytest.mark.parametrize("layer", ["MatMul(x, w)", "Relu(x)"])
def test_a_default_in_a_file_that_lists_no_weight(name, keyword, node, layer):
    text = f"""g (float[N, 2] x, float[M, 2] "{name}") => (y) {{
        h = {layer}  y = {node}("{name}", h)
    }}"""
    model = parse(text, w=randn(2, 2), **{name: randn(1, 2)})
    module, x, other = onnx2fx.load(model), randn(3, 2), randn(3, 2, seed=1)
    assert_same(module(to_torch(x)), run_onnxruntime(model, {"x": x}))
    assert_same(
        module(to_torch(x), **{keyword: to_torch(other)}),
        run_onnxruntime(model, {"x": x, name: other}),
    )


def test_a_listed_bias_is_no_keyword_if_its_name_says_so():
    text = """g (float[N, 2] x, float[2] "fc.bias") => (y) {
        h = MatMul(x, w)  y = Add(h, "fc.bias")
    }"""
    assert keywords_of(parse(text, w=randn(2, 2), **{"fc.bias": randn(2)})) == []
