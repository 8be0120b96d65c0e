"""External data in every layout, and the ways in which it goes wrong."""

import os

import numpy as np
import onnx
import pytest

import onnx2fx
from onnx2fx.reader import read
from onnx2fx.reader.protos import all_tensors
from tests.files import (
    check_file,
    in_child,
    linear,
    linux_only,
    point,
    posix_only,
    refusal,
    save,
)
from tests.support import parse, randn


def external(folder, locate, model=None):
    """A copy of the model, whose tensor number `i` is appended to file `locate(i)`."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model or linear())
    for index, tensor in enumerate(all_tensors(copy)):
        path = folder / locate(index).replace("\\", "/")
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file:
            file.write(b"pad")
            file.write(point(tensor, locate(index), offset=file.tell()))
    return save(copy, folder / "model.onnx")


@pytest.mark.parametrize(
    "location",
    [
        "model.onnx_data",
        "part{}.bin",
        "data/deep/{}",
        "data\\deep\\{}.bin",
        ".\\weights.bin",
        "données 权重 {}.bin",
    ],
)
def test_layouts(tmp_path, location):
    check_file(external(tmp_path, location.format), linear(), tmp_path / "out")


@pytest.mark.parametrize("one_file", [True, False])
def test_as_onnx_saves_it(tmp_path, monkeypatch, one_file):
    monkeypatch.chdir(tmp_path)
    onnx.save(
        linear(),
        "model.onnx",
        save_as_external_data=True,
        all_tensors_to_one_file=one_file,
        size_threshold=0,
    )
    check_file("model.onnx", linear(), tmp_path / "out")


def test_tensors_in_subgraphs_functions_and_constants(tmp_path):
    model = parse("""
        g (float[3] x, bool c) => (float[3] y) {
            k = Constant<value = float[3] {1, 2, 3}>()
            a = com.microsoft.Scale(x)
            b = If(c) <
                then_branch = t () => (float[3] r) <float[3] w = {4, 5, 6}>
                    { r = Mul(a, w) },
                else_branch = e () => (float[3] s)
                    { v = Constant<value = float[3] {7, 8, 9}>()  s = Sub(a, v) }>
            y = Add(b, k)
        }
        <domain: "com.microsoft", opset_import: ["" : 18]>
        Scale (p) => (q) { f = Constant<value = float[3] {2, 4, 8}>()  q = Mul(p, f) }
    """)
    source = external(tmp_path, "{}.bin".format, model)
    assert len(read(source).external) == 4
    for flag in (True, False):
        check_file(
            source, model, tmp_path / "out", {"x": randn(3), "c": np.array(flag)}
        )


@posix_only
def test_offset_past_4_gb(tmp_path):
    model, offset = linear(), 2**32 + 12
    with (tmp_path / "data").open("wb") as file:
        file.seek(offset)
        file.write(point(model.graph.initializer[0], "data", offset=offset))
    check_file(save(model, tmp_path / "model.onnx"), linear(), tmp_path / "out")


@linux_only
def test_thousands_of_files_under_256_descriptors(tmp_path):
    weights = {
        f"layers.{i}.weight": randn(4, 4, seed=i) / 40 + np.eye(4, dtype="f")
        for i in range(2000)
    }
    body = " ".join(
        f'x{i + 1} = MatMul(x{i}, "{name}")' for i, name in enumerate(weights)
    )
    model = parse(f"g (float[1, 4] x0) => (x2000) {{ {body} }}", **weights)
    source = external(tmp_path, "tensors/{}".format, model)

    def convert_and_run():
        check_file(source, model, tmp_path / "out", {"x0": randn(1, 4)})

    assert in_child(convert_and_run, NOFILE=256) == 0


@posix_only
def test_hugging_face_cache(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots/abc/onnx"
    external(blobs, lambda _: "model.onnx_data")
    snapshot.mkdir(parents=True)
    for name, blob in (("model.onnx", "1f"), ("model.onnx_data", "2e")):
        (blobs / name).rename(blobs / blob)
        (snapshot / name).symlink_to(f"../../../blobs/{blob}")
    result = check_file(snapshot / "model.onnx", linear(), tmp_path / "out")
    assert result.module_path.name == "model.py"


@posix_only
def test_link_to_a_model_whose_data_stays_behind(tmp_path):
    (tmp_path / "link.onnx").symlink_to(external(tmp_path / "real", lambda _: "data"))
    check_file(tmp_path / "link.onnx", linear(), tmp_path / "out")


@pytest.mark.parametrize(
    "location, entries, cause",
    [
        ("gone.bin", {}, "'gone.bin' is missing"),
        ("folder", {}, "'folder' is missing"),
        ("data", {"offset": 1}, "'data' is too short: it has 16,384 bytes"),
        ("data", {"length": 8}, "doesn't fit its shape [64, 64]"),
        ("data", {"offset": -1}, "invalid data offset"),
        ("data", {"length": "many"}, "invalid data length"),
        ("", {}, "invalid data location"),
        ("a\0b", {}, "invalid data location"),
        ("x" * 300, {}, "can't read data file"),
        ("pointer", {}, "git lfs pull"),
        ("../other", {}, "outside the model's folder"),
        ("..\\other", {}, "outside the model's folder"),
        ("folder/../../other", {}, "outside the model's folder"),
        ("C:\\other", {}, "outside the model's folder"),
        ("{root}/other", {}, "outside the model's folder"),
        pytest.param("link", {}, "outside the model's folder", marks=posix_only),
        pytest.param("loop", {}, "'loop' is missing", marks=posix_only),
    ],
)
def test_bad_data(tmp_path, location, entries, cause):
    model, home = linear(), tmp_path / "home"
    data = point(model.graph.initializer[0], location.format(root=tmp_path), **entries)
    (home / "folder").mkdir(parents=True)
    (home / "data").write_bytes(data)
    (home / "pointer").write_text("version https://git-lfs.github.com/spec/v1\n")
    (tmp_path / "other").write_bytes(data)
    if os.name == "posix":
        (home / "link").symlink_to("../other")
        (home / "loop").symlink_to("loop")
    assert cause in refusal(save(model, home / "model.onnx"), tmp_path / "out")


def test_proto_without_its_data(tmp_path):
    proto = onnx.load(external(tmp_path, lambda _: "data"), load_external_data=False)
    assert "pass the model's path" in refusal(proto, tmp_path / "out")


def test_proto_marked_for_saving_is_not_changed(tmp_path):
    model = linear()
    onnx.external_data_helper.convert_model_to_external_data(model, size_threshold=0)
    before = model.SerializeToString()
    check_file(model, linear(), tmp_path)
    assert model.SerializeToString() == before


def test_data_that_shrinks_after_reading(tmp_path):
    model = read(external(tmp_path, lambda _: "data"))
    (tmp_path / "data").write_bytes(b"")
    with pytest.raises(onnx2fx.Error, match="has become shorter"):
        model.graph.constants["w"].read()


@pytest.mark.parametrize("raw", [True, False])
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64, np.float16])
def test_embedded_weights_stay_in_the_file(tmp_path, dtype, raw):
    array = (randn(64, 64) * 100).astype(dtype)
    model = parse("g () => (y) { y = Identity(w) }")
    kind = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    values = array.tobytes() if raw else array.ravel()
    model.graph.initializer.append(
        onnx.helper.make_tensor("w", kind, array.shape, values, raw=raw)
    )
    stored = read(save(model, tmp_path / "model.onnx")).graph.constants["w"]
    assert bool(stored.extent) == (raw or dtype in (np.float32, np.float64))
    np.testing.assert_array_equal(stored.read(), array)


@posix_only
@pytest.mark.parametrize("shared", [["model.onnx"], ["data"], ["model.onnx", "data"]])
def test_hugging_face_cache_with_a_shared_store(tmp_path, shared):
    store, repo = tmp_path / "blobs", tmp_path / "models--acme--net"
    snapshot = repo / "snapshots/abc"
    external(repo / "blobs", lambda _: "data")
    snapshot.mkdir(parents=True)
    for name in ("model.onnx", "data"):
        (snapshot / name).symlink_to(f"../../blobs/{name}")
    for name in shared:
        (store / name[:2]).mkdir(parents=True)
        (repo / "blobs" / name).rename(store / name[:2] / "hash")
        (repo / "blobs" / name).symlink_to(f"../../blobs/{name[:2]}/hash")
    (store / ".huggingface-shared-blobs").write_text("1\n")
    check_file(snapshot / "model.onnx", linear(), tmp_path / "out")
    if len(shared) == 2:
        assert onnx2fx.verify(snapshot / "model.onnx").ok
    data = (snapshot / "data").resolve()
    data.symlink_to(data.rename(tmp_path / "private"))
    assert "outside" in refusal(snapshot / "model.onnx", tmp_path / "out")
