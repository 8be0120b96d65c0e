"""Each bad file gets one message: the file, the cause, and what to do."""

import io
import os

import onnx
import pytest
import safetensors.torch
import torch
from onnx import helper

import onnx2fx
from tests.files import linear, posix_only, refusal, save
from tests.support import parse, randn


def pickled(**keywords):
    buffer = io.BytesIO()
    torch.save({"w": torch.ones(3)}, buffer, **keywords)
    return buffer.getvalue()


def as_ort(folder):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(folder / "model.ort")
    options.log_severity_level = 4
    onnxruntime.InferenceSession(linear().SerializeToString(), options)
    return (folder / "model.ort").read_bytes()


CONTENTS = {
    "the file is empty": lambda _: b"",
    "cut short": lambda _: linear().SerializeToString()[:5000],
    "Git LFS pointer": lambda _: b"version https://git-lfs.github.com/spec/v1\noid 1\n",
    "an HTML": lambda _: b"\n\n<!DOCTYPE html>\n<html><body>Sign in</body></html>",
    "a PyTorch file": lambda _: pickled(),
    "a PyTorch or other pickle": lambda _: pickled(
        _use_new_zipfile_serialization=False
    ),
    "a safetensors file": lambda _: safetensors.torch.save({"w": torch.ones(3)}),
    ".ort format": as_ort,
    "is not an ONNX model": lambda _: bytes(10_000),
    "there is no graph": lambda _: onnx.ModelProto(ir_version=8).SerializeToString(),
    "in the ONNX text format": lambda _: b"<ir_version: 8> g (float x) => (y) { y = ",
    "in the JSON format": lambda _: b'{"irVersion": "8", "graph": 3}',
    "in the protobuf text format": lambda _: b"ir_version: 8\ngraph { nod",
}


@pytest.mark.parametrize("cause", CONTENTS)
def test_what_is_not_a_model(tmp_path, cause):
    (tmp_path / "model.onnx").write_bytes(CONTENTS[cause](tmp_path))
    message = refusal(tmp_path / "model.onnx", tmp_path / "out")
    assert cause in message
    assert "; " in message and "\n" not in message


def test_every_cut_is_refused(tmp_path):
    """Also the cut between the graph and the opsets, which protobuf accepts."""
    model = parse("g (float[2, 3] x) => (y) { y = Softmax(x) }")
    del model.opset_import[1]
    data = model.SerializeToString()
    for size in range(1, len(data)):
        (tmp_path / "model.onnx").write_bytes(data[:size])
        assert "cut short" in refusal(tmp_path / "model.onnx", tmp_path / "out")


def test_the_text_parser_s_complaint_is_plain_text(tmp_path):
    (tmp_path / "model.onnxtxt").write_text("<ir_version: 8> g (float x) => (y) { y = ")
    message = refusal(tmp_path / "model.onnxtxt", tmp_path / "out")
    assert "([ParseError at position" in message and "\\n" not in message


@posix_only
def test_what_is_not_a_file(tmp_path):
    os.mkfifo(tmp_path / "pipe.onnx")
    (tmp_path / "link.onnx").symlink_to("gone.onnx")
    (tmp_path / "folder").mkdir()
    for name, cause in {
        "gone.onnx": "no such file",
        "link.onnx": "target is missing",
        "pipe.onnx": "not a regular file",
        "folder": "a folder",
    }.items():
        assert cause in refusal(tmp_path / name, tmp_path / "out")


@pytest.mark.parametrize(
    "body, cause",
    [
        ("y = Abs(a)  a = Add(x, b)  b = Neg(a)", "cycle through node 'a'"),
        ("y = Add(x, y)", "cycle through node 'y'"),
        ("y = Add(x, ghost)", "'ghost' is never defined, but node 'y'"),
        ("z = Abs(x)", "'y' is never defined, but it is an output"),
        ("y = Abs(x)  y = Neg(x)", "'y' is defined twice"),
        ("x = Constant<value_int = 1>()  y = Abs(x)", "'x' is defined twice"),
        ('y = Softmax<axis = "one">(x)', "'axis' must be of type int, not string"),
        ("y = Constant<value_int = 1, value_float = 1.0>()", "must have one value"),
        ('y = Constant<value_string = "a">()', "string tensors"),
        ("p = Shape(x)  y = Pad<x = 1>(x, p)", "can't also be an attribute"),
    ],
)
def test_broken_graphs(tmp_path, body, cause):
    source = save(parse(f"g (float[3] x) => (y) {{ {body} }}"), tmp_path / "model.onnx")
    assert cause in refusal(source, tmp_path / "out")


@pytest.mark.parametrize(
    "fields",
    [
        {"dims": [3], "raw_data": bytes(8)},
        {"dims": [3], "raw_data": bytes(16)},
        {"dims": [3], "float_data": [1, 2]},
        {"dims": [3], "int64_data": [1, 2, 3]},
        {"dims": [64, 65], "raw_data": bytes(4 * 64 * 64)},
        {"dims": [2**40], "raw_data": bytes(4)},
        {"dims": [-1], "raw_data": bytes(4)},
        {"dims": [0, 2**62, 2**62]},
    ],
)
def test_bytes_that_do_not_fit_the_shape(tmp_path, fields):
    model = parse("g (float[N] x) => (y) { y = MatMul(x, w) }")
    model.graph.initializer.add(name="w", data_type=onnx.TensorProto.FLOAT, **fields)
    message = refusal(save(model, tmp_path / "model.onnx"), tmp_path / "out")
    assert "tensor 'w'" in message and f"shape {fields['dims']}" in message


@pytest.mark.parametrize("indices", [[0, 6], [-1, 0], [0], [[0, 0], [0, 3]]])
def test_sparse_indices_out_of_range(tmp_path, indices):
    model = parse("g () => (y) { y = Abs(w) }")
    values = onnx.numpy_helper.from_array(randn(2), "w")
    where = onnx.numpy_helper.from_array(torch.tensor(indices).numpy())
    model.graph.sparse_initializer.append(
        helper.make_sparse_tensor(values, where, [2, 3])
    )
    assert "indices of sparse tensor 'w'" in refusal(model, tmp_path / "out")


@pytest.mark.parametrize("function", [onnx2fx.load, onnx2fx.to_fx])
def test_later_stages_name_the_file_too(tmp_path, function):
    source = save(parse("g (float x) => (y) { y = Frob(x) }"), tmp_path / "odd.onnx")
    with pytest.raises(onnx2fx.Error, match=r"odd\.onnx: .*unsupported"):
        function(source)


def test_wrong_arguments(tmp_path):
    assert "unknown option 'falt'" in refusal(linear(), tmp_path, falt=True)
    assert "not bytes" in refusal(linear().SerializeToString(), tmp_path)
