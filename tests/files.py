"""Model files on disk, and child processes with limits, for the tests of files."""

import multiprocessing
import runpy
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

import onnx2fx
from onnx2fx.errors import InternalError
from tests.support import arguments, assert_same, parse, randn, run_onnxruntime

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="forks, or reads /proc")
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX")

WIDTH = 64  # large enough that the weight is read in place, not through protobuf
FEEDS = {"x": randn(2, WIDTH)}


def linear(seed=0):
    return parse(
        f"g (float[N, {WIDTH}] x) => (float[N, {WIDTH}] y)"
        "{ h = MatMul(x, w)  s = Add(h, b)  y = Relu(s) }",
        w=randn(WIDTH, WIDTH, seed=seed),
        b=randn(WIDTH, seed=seed),
    )


def save(model, path):
    """The bytes as they are: `onnx.save` would move or check external data."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(model.SerializeToString())
    return path


def point(tensor, location, **entries):
    """Make `tensor` refer to a data file, and return the bytes that belong there."""
    data = tensor.raw_data or onnx.numpy_helper.to_array(tensor).tobytes()
    for field in ("raw_data", "float_data", "int64_data", "external_data"):
        tensor.ClearField(field)
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": location, **entries}.items():
        tensor.external_data.add(key=key, value=str(value))
    return data


def load_written(module_path, **keywords):
    return runpy.run_path(str(module_path))["load"](**keywords)


def check_written(module_path, model, feeds=FEEDS):
    """The files on disk against onnxruntime on `model`, which holds its own data."""
    with torch.no_grad():
        got = load_written(module_path)(*arguments(model, feeds))
    assert_same(got, run_onnxruntime(model, feeds))


def check_file(source, model, out, feeds=FEEDS):
    result = onnx2fx.convert(source, out)
    check_written(result.module_path, model, feeds)
    return result


def refusal(source, out, **keywords):
    """The message, which must name the file. Nothing may have been written."""
    before = snapshot(out)
    with pytest.raises(onnx2fx.Error) as caught:
        onnx2fx.convert(source, out, **keywords)
    assert not isinstance(caught.value, InternalError)
    assert snapshot(out) == before
    message = str(caught.value)
    if isinstance(source, Path):
        assert message.startswith(f"{source}: ")
        assert message.count(f"{source}: ") == 1
    return message


def snapshot(folder):
    """Every file's contents and identity, or None if there is no folder."""
    if not folder.exists():
        return None
    return {
        path.relative_to(folder).as_posix(): (
            path.read_bytes(),
            path.stat().st_mtime_ns,
        )
        for path in folder.rglob("*")
        if path.is_file()
    }


def in_child(function, seconds=120, **limits):
    """The exit code of a fork that runs `function`, as in `in_child(f, NOFILE=256)`."""
    import resource

    def run():
        for name, value in limits.items():
            resource.setrlimit(getattr(resource, f"RLIMIT_{name}"), (value, value))
        function()

    onnx2fx.load(linear())(torch.from_numpy(np.array(FEEDS["x"])))  # imports it all
    child = multiprocessing.get_context("fork").Process(target=run)
    child.start()
    child.join(seconds)
    hung = child.is_alive()
    child.kill()
    child.join()
    assert not hung
    return child.exitcode
