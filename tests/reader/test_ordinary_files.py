"""Files that are unusual, but that people have, and that must convert."""

import importlib
import inspect
import sys

import numpy as np
import onnx
import pytest
from onnx import helper

import onnx2fx
from tests.files import FEEDS, check_file, linear, load_written, save, snapshot
from tests.support import arguments, assert_same, check, parse, randn, run_onnxruntime


@pytest.mark.parametrize(
    "name, module",
    [
        ("MODEL.ONNX", "MODEL"),
        ("my model (1).onnx", "my_model_1"),
        ("3d-pose.v2.onnx", "model_3d_pose_v2"),
        ("torch.onnx", "torch_model"),
        ("random.onnx", "random_model"),
        ("safetensors.onnx", "safetensors_model"),
        ("numpy.onnx", "numpy_model"),
        ("class.onnx", "class_model"),
        ("__init__.onnx", "init"),
        ("de\u0301tecteur.onnx", "d\u00e9tecteur"),
        ("模型.onnx", "模型"),
        ("+++.onnx", "model"),
        ("n" * 250 + ".onnx", "n" * 200),
    ],
    ids=lambda text: ascii(text[:20]),
)
def test_file_names(tmp_path, monkeypatch, name, module):
    out = tmp_path / "résultats 出力"
    result = check_file(save(linear(), tmp_path / "мои модели" / name), linear(), out)
    assert result.module_path == out / f"{module}.py"
    assert result.weights_path == out / f"{module}.safetensors"
    monkeypatch.syspath_prepend(out)
    assert importlib.import_module(module).__file__ == str(result.module_path)
    del sys.modules[module]


@pytest.mark.parametrize("name", ["../up", "/root", "a/b", "a\\b", "nul"])
def test_a_given_name_is_no_path(tmp_path, name):
    result = onnx2fx.convert(linear(), tmp_path, name=name)
    assert result.module_path.parent == tmp_path
    assert result.module_path.stem.isidentifier() and result.module_path.stem != "nul"


NAMES = [
    ["class", "lambda", "None", "self", "import", "def"],
    ["a.b", "a/b", "a_b", "a b", "a-b", "a:b"],
    ["forward", "training", "_modules", "to", "eval", "state_dict"],
    ["x", "y", "type.weight", "train.weight", "parameters.bias", "_buffers.weight"],
    ["torch", "F", "nn", "Tensor", "load", "Model"],
    ["entrée", "输入", "вес", "βάρος", "重み", "🙂"],
    ["0", "1", "2", "00", "0.0", "0.weight"],
    ["x", "y", "a", "a.weight", "a.weight.weight", "a.weight.bias"],
    ["len", "range", "__class__", "__dict__", "__init__", "__debug__"],
    ["x", "y", "l.0.weight", "l.00.weight", "l.7.weight", "l.keys.weight"],
]


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("names", NAMES + [n[::-1] for n in NAMES], ids=ascii)
def test_tensor_names(tmp_path, names, flat):
    x, z, *stored = names
    weights = {name: randn(8, 8, seed=i) for i, name in enumerate(stored)}
    model = parse("g () => () {}", **weights)
    for ports, name in (("input", x), ("input", z), ("output", "out")):
        getattr(model.graph, ports).append(
            helper.make_tensor_value_info(name, 1, [8, 8])
        )
    steps = zip(["MatMul", "Mul", "MatMul", "Add", "Sub"], [*stored, z], strict=True)
    values = [x, "t1", "t2", "t3", "t4", "out"]
    for index, (op, other) in enumerate(steps):
        inputs, name = [values[index], other], f"/{other}/{op}"
        model.graph.node.append(helper.make_node(op, inputs, [values[index + 1]], name))
    feeds = {x: randn(8, 8, seed=8), z: randn(8, 8, seed=9)}
    module = load_written(onnx2fx.convert(model, tmp_path, flat=flat).module_path)
    assert len(module.state_dict()) == 4
    parameters = inspect.signature(module.forward).parameters
    by_name = dict(zip(parameters, arguments(model, feeds), strict=True))
    assert_same(module.train().eval()(**by_name), run_onnxruntime(model, feeds))


def test_names_that_are_not_utf8(tmp_path):
    model = parse("g (float[QQQQ] xQQQQ) => (yQQQQ) { [nQQQQ] yQQQQ = Abs(xQQQQ) }")
    source = tmp_path / "model.onnx"
    source.write_bytes(model.SerializeToString().replace(b"QQQQ", "输入".encode("gbk")))
    check_file(source, model, tmp_path / "out", {"xQQQQ": randn(3)})


def test_unsorted_nodes():
    model = linear()
    model.graph.node.reverse()
    check(model, FEEDS)


def test_unused_inputs_and_initializers(tmp_path):
    model = parse(
        "g (int64[2] spare, float[3] x) => (y) { y = Abs(x) }",
        unused=randn(64, 64),
        labels=np.array(["cat", "dog"], dtype=object),
    )
    feeds = {"spare": np.array([1, 2]), "x": randn(3)}
    result = check_file(model, model, tmp_path, feeds)
    assert not load_written(result.module_path).state_dict()


def test_initializers_listed_as_inputs():
    model = linear()
    model.graph.input.insert(0, helper.make_tensor_value_info("w", 1, [64, 64]))
    assert list(inspect.signature(check(model, FEEDS).forward).parameters) == ["x"]


def test_outputs_that_are_inputs_or_constants(tmp_path):
    model = parse(
        "g (float[3] x) => (float[3] x, float[9, 9] w, int64 k, float[3] y, float[3] y)"
        "{ k = Constant<value_int = 7>()  y = Neg(x) }",
        w=randn(9, 9),
    )
    check_file(model, model, tmp_path, {"x": randn(3)})


def test_stale_and_missing_shapes():
    body = "{ h = Relu(x)  s = Shape(h)  t = Transpose(h)  y = Reshape(t, s) }"
    stale = parse(f"g (float[N, M] x) => (float[1, 7] y) <float[1, 7, 2] h> {body}")
    x = randn(4, 5)
    expected = [[np.maximum(x, 0).T.reshape(4, 5)]]
    check(stale, {"x": x}, expected=expected)
    check(parse(f"g (float[] x) => (y) {body}"), {"x": x}, expected=expected)


def test_domain_spelled_out():
    model = linear()
    for each in (model.opset_import[0], *model.graph.node):
        each.domain = "ai.onnx"
    check(model, FEEDS, expected=[run_onnxruntime(linear(), FEEDS)])


def test_oldest_files_have_no_opsets_or_attribute_types():
    model = parse("g (float[2, 3] x) => (y) { y = Transpose<perm = [1, 0]>(x) }")
    model.ir_version = 1
    model.ClearField("opset_import")
    model.graph.node[0].attribute[0].ClearField("type")
    check(model, {"x": randn(2, 3)}, expected=[[randn(2, 3).T]])


@pytest.mark.filterwarnings("ignore:The onnxtxt format is experimental")
@pytest.mark.parametrize("suffix", [".onnxtxt", ".textproto", ".json", ".onnxjson"])
def test_text_formats(tmp_path, suffix):
    model = parse(
        "g (float[2] x) => (float[2] y) <float[2] w = {1.5, 2}> {y = Mul(x, w)}"
    )
    source = tmp_path / f"model{suffix}"
    onnx.save(model, source)
    check_file(source, model, tmp_path / "a", {"x": randn(2)})
    renamed = tmp_path / "renamed.onnx"
    renamed.write_bytes(b"\xef\xbb\xbf" + source.read_bytes())
    check_file(renamed, model, tmp_path / "b", {"x": randn(2)})


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_sparse_initializers(indices):
    model = parse("g (float[2, 3] x) => (y) { y = Add(x, w) }")
    values = onnx.numpy_helper.from_array(randn(2), "w")
    where = onnx.numpy_helper.from_array(np.array(indices))
    model.graph.sparse_initializer.append(
        helper.make_sparse_tensor(values, where, [2, 3])
    )
    check(model, {"x": randn(2, 3)})


def test_source_folder_is_only_read(tmp_path):
    folder = tmp_path / "source"
    source = save(linear(), folder / "model.onnx")
    source.chmod(0o444)
    folder.chmod(0o555)
    # root may write there all the same, so look for traces too.
    before = snapshot(folder), folder.stat().st_mtime_ns
    check_file(source, linear(), tmp_path / "out")
    assert (snapshot(folder), folder.stat().st_mtime_ns) == before
    folder.chmod(0o755)


def test_a_producer_name_is_no_magic_number(tmp_path):
    model = linear()
    model.producer_name = "ORTModule"
    assert onnx2fx.verify(save(model, tmp_path / "model.onnx")).ok
