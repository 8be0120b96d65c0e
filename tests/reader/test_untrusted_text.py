"""Nothing that a model says becomes code, a path, or a command to the terminal."""

import ast
import re
import tempfile
from pathlib import Path

import black
import onnx
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from onnx import helper

import onnx2fx
from onnx2fx.errors import InternalError
from tests.files import check_file, load_written, point, save
from tests.support import assert_same, code_of, randn, run_onnxruntime

# Were any of these to leave its string or comment, it would call `planted`.
PAYLOADS = [
    f"{before}planted(){after}"
    for before, after in [
        ("", ""),
        ('"""\n', '\n"""'),
        ('\\"""+', '+"""'),
        ('"+', '+"'),
        ("'+", "+'"),
        ("\n", "#"),
        ("\r", "#"),
        ("{", "}"),
        ("x=", ""),
        ("A(", "):#"),
        ("\uff50lanted()\n", ""),
    ]
]
PIECES = [
    *PAYLOADS,
    *"""\\ " ' / . .. ../ : , [ ] 0 1 ² ٣ \\N{ \\x forward self torch nn F Model load
    class None __class__ weight training layers.0 [/red] C:\\""".split(),
    *["\0", "\x0c", "\x1b[2J", "\x9b", "\u2028", "\u202e", " ", "# fmt: off"],
    *["\n# onnx2fx stamp 1\n", "\n# coding: utf-7\n"],
]
texts = (
    st.lists(st.sampled_from(PIECES) | st.text(max_size=3), min_size=1, max_size=4)
    .map("".join)
    .filter(bool)
)
ROLES = "x w b h s f y node scope cls function dim doc file metadata".split()
wordings = st.lists(texts, min_size=len(ROLES), max_size=len(ROLES), unique=True).map(
    lambda values: dict(zip(ROLES, values, strict=True))
)
PLAIN = {role: role for role in ROLES}
STYLES = ["node names", "metadata", "raw metadata", "weight names"]


def build(t, style):
    """Two Linear layers, the second in a function, with `t`'s text everywhere."""
    names = [t["w"], t["b"], t["w"] + "2" + t["b"] + "!"]
    if style == "weight names":
        names = [f"{t['scope']}.{n}.weight" for n in names]
    arrays = randn(8, 8), randn(8), randn(8, 8, seed=1)
    weights = list(map(onnx.numpy_helper.from_array, arrays, names))
    nodes = [
        helper.make_node("MatMul", [t["x"], names[0]], [t["h"]]),
        helper.make_node("Add", [t["h"], names[1]], [t["s"]]),
        helper.make_node("Tanh", [t["s"]], [t["f"]]),
        helper.make_node(t["function"], [t["f"], names[2]], [t["y"]], domain="local"),
    ]
    for node in nodes:
        node.doc_string = t["doc"]
        node.name = f"{t['node']}{node.op_type}"
        if style == "node names":
            node.name = f"/{t['scope']}/{t['node']}/{node.op_type}"
        scopes = ["", t["scope"], node.name]
        classes = [t["doc"], t["cls"], "aten.linear.default"]
        levels = "/".join(f"{s}: {c}" for s, c in zip(scopes, classes, strict=True))
        metadata = {
            "namespace": levels,
            "pkg.torch.onnx.name_scopes": repr(scopes),
            "pkg.torch.onnx.class_hierarchy": repr(classes),
            "pkg.torch.onnx.fx_node": t["metadata"],
            "pkg.torch.onnx.stack_trace": t["doc"],
        }
        if "metadata" in style:
            for key, value in metadata.items():
                value = t["metadata"] if style == "raw metadata" else value
                node.metadata_props.add(key=key, value=value)
    body = [
        helper.make_node("MatMul", [t["x"], t["w"]], [t["h"]], t["node"]),
        helper.make_node("Sin", [t["h"]], [t["y"]], t["scope"]),
    ]
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid("local", 1)]
    function = helper.make_function(
        "local",
        t["function"],
        [t["x"], t["w"]],
        [t["y"]],
        body,
        opsets,
        doc_string=t["doc"],
    )
    x, y = (
        helper.make_tensor_value_info(t[n], 1, [t["dim"], 8], t["doc"]) for n in "xy"
    )
    graph = helper.make_graph(nodes, t["cls"], [x], [y], weights, t["doc"])
    return helper.make_model(
        graph,
        opset_imports=opsets,
        functions=[function],
        ir_version=10,
        doc_string=t["doc"],
        producer_name=t["doc"],
    )


def assert_inert(code):
    assert all(line.isprintable() for line in code.split("\n"))
    assert black.format_str(code, mode=black.Mode()) == code
    tree = ast.parse(code)
    assert ast.get_docstring(tree)
    definitions = ast.Import | ast.ImportFrom | ast.ClassDef | ast.FunctionDef
    assert all(isinstance(top, definitions) for top in tree.body[1:])
    # A class may be named after the payload, but then it is one of our own.
    classes = {top.name for top in tree.body if isinstance(top, ast.ClassDef)}
    calls = {ast.unparse(n.func) for n in ast.walk(tree) if isinstance(n, ast.Call)}
    assert "planted" not in calls - classes


@pytest.mark.parametrize("style", STYLES)
@given(wordings)
def test_names_stay_text(style, wording):
    x = randn(3, 8)
    expected = run_onnxruntime(build(PLAIN, style), {"x": x})
    with tempfile.TemporaryDirectory() as folder:
        stem = re.sub("[/\0]", "", wording["file"])[:50]
        source = save(build(wording, style), Path(folder, "in", f"{stem}_.onnx"))
        result = onnx2fx.convert(source, Path(folder, "out"))
        files = {path for path in Path(folder).rglob("*") if path.is_file()}
        assert files == {source, result.module_path, result.weights_path}
        assert result.module_path.parent == Path(folder, "out")
        assert_inert(result.module_path.read_bytes().decode())
        assert_same(load_written(result.module_path)(torch.from_numpy(x)), expected)
        assert onnx2fx.convert(source, Path(folder, "out")) == result


def string_attributes():
    """One small node for each standard operator's attribute that takes text."""
    for schema in onnx.defs.get_all_schemas():
        for name, attribute in schema.attributes.items():
            if not schema.domain and "STRING" in attribute.type.name:
                yield schema, name, attribute.type.name == "STRINGS"


@given(texts)
def test_string_attributes_stay_text(text):
    for schema, name, is_list in sorted(
        string_attributes(), key=lambda e: (e[0].name, e[1])
    ):
        inputs = ["x"] * max(schema.min_input, 1)
        node = helper.make_node(
            schema.name, inputs, ["y"], **{name: [text] if is_list else text}
        )
        for required in schema.attributes.values():
            if required.required and required.type.name in ("INT", "INTS"):
                value = 1 if required.type.name == "INT" else [1, 1]
                node.attribute.append(helper.make_attribute(required.name, value))
        x = helper.make_tensor_value_info("x", 1, [1, 1, 1, 2])
        graph = helper.make_graph([node], "g", [x], [onnx.ValueInfoProto(name="y")])
        try:
            assert_inert(code_of(helper.make_model(graph)))
        except onnx2fx.Error as error:
            assert str(error).replace("\n  ", "").isprintable()


@given(wordings, st.sampled_from(["op", "domain", "input", "attribute", "location"]))
def test_errors_hold_no_control_characters(wording, fault):
    model, text = build(wording, "node names"), wording["metadata"]
    node = model.graph.node[2]
    if fault == "op":
        node.op_type = f"{text}?"
    elif fault == "domain":
        node.domain = text
    elif fault == "input":
        node.input[0] = text
    elif fault == "attribute":
        node.attribute.append(helper.make_attribute(text, text))
    else:
        point(model.graph.initializer[0], text)
    with pytest.raises(onnx2fx.Error) as caught:
        onnx2fx.load(model)
    assert not isinstance(caught.value, InternalError)
    assert str(caught.value).replace("operators:\n", "").isprintable()


# Names that mean something to Python, to nn.Module and its containers, or to the file.
LOADED = """
    0 1 2 00 -1 ² 99999999999 a a_1 A layers layer weight bias forward training to keys
    append _modules __class__ __x self super x i _ range len torch nn F math Tensor Path
    Model Linear load load_file class None in_features T_destination dump_patches
""".split()
words = st.sampled_from(LOADED)
paths = st.lists(words, min_size=1, max_size=3)


@given(st.lists(st.tuples(paths, words), min_size=2, max_size=4), words, st.data())
def test_scopes_that_clash(blocks, input_name, data):
    style = data.draw(st.sampled_from(["node names", "metadata", "weight names"]))
    graph = helper.make_graph([], "g", [], [])
    graph.input.append(helper.make_tensor_value_info(input_name, 1, [2, 8]))
    value, steps = input_name, ["MatMul", "Tanh", "Mul", "MatMul", "Sin"]
    for path, kind in blocks * data.draw(st.integers(1, 2)):
        for op in steps:
            number, inputs = len(graph.node), [value]
            if op.endswith("Mul"):
                leaf = data.draw(st.sampled_from(["weight", kind, f"{kind}.weight"]))
                name = ".".join([*path, leaf])
                name += str(number) * any(t.name == name for t in graph.initializer)
                array = randn(*[8] * (1 + (op == "MatMul")), seed=number) / 2
                graph.initializer.append(onnx.numpy_helper.from_array(array, name))
                inputs.append(name)
            value = f"v{number}"
            node = graph.node.add(op_type=op, input=inputs, output=[value])
            if style == "node names":
                node.name = "/".join(["", *path, f"{op}_{number}"])
            elif style == "metadata":
                scopes = [".".join(path[:n]) for n in range(len(path) + 1)]
                for key, names in {
                    "name_scopes": [*scopes, value],
                    "class_hierarchy": [*[kind] * len(scopes), "aten.op.default"],
                }.items():
                    node.metadata_props.add(
                        key=f"pkg.torch.onnx.{key}", value=repr(names)
                    )
    graph.output.add(name=value)
    opsets = [helper.make_opsetid("", 18)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    with tempfile.TemporaryDirectory() as folder:
        check_file(model, model, Path(folder), {input_name: randn(2, 8)})
