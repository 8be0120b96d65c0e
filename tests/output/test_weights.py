"""The weights file, read back by the safetensors library."""

import shutil

import numpy as np
import pytest
import safetensors.torch
import torch

import onnx2fx
from benchmarks import large_models, large_update
from onnx2fx.output import chunks
from onnx2fx.output.weights import write_weights
from onnx2fx.reader.dtypes import NATIVE
from onnx2fx.reader.extent import Extent
from onnx2fx.reader.recipes import Source
from onnx2fx.reader.stored import Stored
from tests.files import in_child, linux_only, load_written, refusal
from tests.support import parse, randn


def test_every_dtype_and_layout(tmp_path):
    generator, expected = torch.Generator().manual_seed(0), {}
    for dtype in set(NATIVE.values()) - {torch.complex128}:
        top = 2 if dtype == torch.bool else 256
        size = (3, 5 * dtype.itemsize)
        data = torch.randint(top, size, dtype=torch.uint8, generator=generator)
        matrix = data.view(dtype)
        views = (
            matrix,
            matrix.T,
            matrix[1, 1],
            matrix[:0],
            matrix[:1, 2],
            matrix[:, :1].T,
        )
        expected |= {f"{dtype}.{index}": view for index, view in enumerate(views)}
    with (tmp_path / "weights").open("wb") as file:
        write_weights({name: Stored.of(t) for name, t in expected.items()}, file)
    found = safetensors.torch.load_file(tmp_path / "weights")
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (found[name].dtype, found[name].shape) == (tensor.dtype, tensor.shape)
        bits = getattr(torch, f"int{8 * tensor.itemsize}")
        assert torch.equal(found[name].view(bits), tensor.view(bits))


def test_plain_bytes_are_copied_in_chunks_with_progress(tmp_path):
    array = np.arange(1_700_001, dtype=np.int32)
    (tmp_path / "data").write_bytes(b"x" + array.tobytes())
    extent = Extent(tmp_path / "data", 1, array.nbytes)
    source = Source(torch.int32, array.shape, "w", pytest.fail, extent)
    stored, calls = Stored("w", source), []
    with (tmp_path / "weights").open("wb") as file:
        write_weights({"w": stored}, file, lambda *call: calls.append(call))
    found = safetensors.torch.load_file(tmp_path / "weights")["w"]
    np.testing.assert_array_equal(found, array)
    assert (
        len(calls) > 2 and calls == sorted(calls) and calls[-1] == (array.nbytes,) * 2
    )


def test_complex128_is_refused_before_writing(tmp_path):
    model = parse("g () => (y) { y = Identity(w) }", w=np.arange(100) * 1j)
    assert "complex128" in refusal(model, tmp_path / "out")
    np.testing.assert_array_equal(onnx2fx.load(model)(), np.arange(100) * 1j)


@linux_only
def test_model_over_2_gb(tmp_path):
    source, reference = large_models.build(tmp_path, layers=33)
    out = tmp_path / "out"

    def load_and_run():
        before, state = large_models.memory(), torch.get_rng_state()
        model = load_written(out / "big.py")
        assert torch.equal(torch.get_rng_state(), state)
        x = torch.randn(2, large_models.WIDTH)
        with torch.no_grad():
            np.testing.assert_allclose(model(x), reference(x.numpy()), atol=1e-4)
        assert large_models.memory() - before < 100e6

    try:
        # This limit counts all private memory that is mapped, touched or not.
        cap = large_models.memory("VmData") + 600_000_000
        assert in_child(lambda: onnx2fx.convert(source, out), 600, DATA=cap) == 0
        assert (out / "big.safetensors").stat().st_size > 2**31
        assert in_child(load_and_run, 600) == 0
        large_update.mark(out / "big.safetensors")
        paths = source, out / "big.py", out / "new.onnx"
        assert in_child(lambda: onnx2fx.update(*paths), 600, DATA=cap) == 0
        large_update.check(source, out / "new.onnx")
    finally:
        shutil.rmtree(tmp_path)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e5m2])
def test_matrices_are_transposed_in_bands(tmp_path, monkeypatch, dtype):
    monkeypatch.setattr(chunks, "_CHUNK", 256)
    expected, tensors = {}, {}
    for shape in [(7, 301), (64, 64), (1, 999), (999, 1), (300, 5)]:
        name, matrix = str(shape), torch.from_numpy(randn(*shape)).to(dtype)
        (tmp_path / name).write_bytes(matrix.view(torch.uint8).numpy().tobytes())
        extent = Extent(tmp_path / name, 0, matrix.nbytes)
        # Only a row that is longer than a chunk makes it read the matrix whole.
        read = matrix.clone if shape[0] * dtype.itemsize > 256 else pytest.fail
        stored = Stored(name, Source(dtype, shape, name, read, extent))
        expected[name], tensors[name] = matrix.T, stored.transposed
    with (tmp_path / "weights").open("wb") as file:
        write_weights(tensors, file)
    found = safetensors.torch.load_file(tmp_path / "weights")
    for name, matrix in expected.items():
        assert torch.equal(found[name].float(), matrix.float())


def test_odd_sizes_do_not_push_other_tensors_off_their_alignment(tmp_path):
    tensors = {
        "flags": torch.ones(3, dtype=torch.bool),
        "bias": torch.ones(1),
        "count": torch.ones(3, dtype=torch.int64),
        "weight": torch.ones(5, 16),
        "codes": torch.ones(2, 64, dtype=torch.uint8),
    }
    with (tmp_path / "weights").open("wb") as file:
        write_weights({name: Stored.of(t) for name, t in tensors.items()}, file)
    found = safetensors.torch.load_file(tmp_path / "weights")
    assert all(t.data_ptr() % t.itemsize == 0 for t in found.values())
    assert found["weight"].data_ptr() % 64 == found["codes"].data_ptr() % 64 == 0
