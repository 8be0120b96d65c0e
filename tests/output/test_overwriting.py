"""What a rerun skips, what it replaces, and what it must leave alone."""

import os
import py_compile
from dataclasses import replace
from itertools import starmap

import black
import pytest
import safetensors.torch
import torch

import onnx2fx
from onnx2fx import pipeline
from onnx2fx.output import stamp
from onnx2fx.reader.stored import Stored
from tests.files import (
    check_file,
    check_written,
    linear,
    load_written,
    point,
    posix_only,
    refusal,
    save,
    snapshot,
)
from tests.support import parse


@pytest.fixture
def source(tmp_path):
    return save(linear(), tmp_path / "net.onnx")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def contents(folder):
    return {name: data for name, (data, _) in snapshot(folder).items()}


def test_same_input_gives_same_bytes_anywhere(tmp_path, source, out):
    result = onnx2fx.convert(source, out, flat=True)
    onnx2fx.convert(save(linear(), tmp_path / "b/net.onnx"), tmp_path / "c", flat=True)
    assert contents(out) == contents(tmp_path / "c")
    assert sorted(contents(out)) == ["net.py", "net.safetensors"]
    code = result.module_path.read_text()
    assert black.format_str(code, mode=black.Mode()) == code
    assert "\n# options: flat\n" in code and tmp_path.name not in code


@pytest.mark.parametrize("as_proto", [False, True])
def test_up_to_date_files_are_not_even_translated(monkeypatch, source, out, as_proto):
    source = linear() if as_proto else source
    first, before = onnx2fx.convert(source, out), snapshot(out)
    monkeypatch.delattr(pipeline, "translate")
    assert onnx2fx.convert(source, out) == first
    assert snapshot(out) == before


def test_warnings_are_repeated_for_up_to_date_files(out):
    model = parse("g (float x) => (y) { y = Abs(x) }", opset=999)
    first, before = onnx2fx.convert(model, out), snapshot(out)
    assert first.warnings and onnx2fx.convert(model, out) == first
    assert snapshot(out) == before


def test_stale_files_are_replaced(monkeypatch, source, out):
    result = onnx2fx.convert(source, out)
    check_file(save(linear(seed=1), source), linear(seed=1), out)
    onnx2fx.convert(source, out, explicit_broadcast=True)
    assert "# options: explicit_broadcast\n" in result.module_path.read_text()
    monkeypatch.setattr(onnx2fx, "__version__", "99")
    onnx2fx.convert(source, out, explicit_broadcast=True)
    assert "# version: 99\n" in result.module_path.read_text()


@pytest.mark.parametrize(
    "change",
    [
        lambda name, data: (f"old_{name}", data),
        lambda name, data: (name, Stored.of(data.read()[None])),
        lambda name, data: (name, Stored.of(data.read().flip(0))),
    ],
    ids=["keys", "shapes", "values"],
)
def test_another_release_s_pair_is_kept_for_its_checkpoints(
    monkeypatch, source, out, change
):
    def translate(*arguments, original=pipeline.translate):
        new = original(*arguments)
        return replace(new, tensors=dict(starmap(change, new.tensors.items())))

    with monkeypatch.context() as older:
        older.setattr(onnx2fx, "__version__", "0.0.1")
        older.setattr(pipeline, "translate", translate)
        onnx2fx.convert(source, out)
    before = snapshot(out)
    (warning,) = onnx2fx.convert(source, out).warnings
    assert "onnx2fx 0.0.1" in warning and "newer form" in warning
    assert snapshot(out) == before
    assert onnx2fx.convert(source, out, force=True).warnings == []
    check_written(out / "net.py", linear())


def test_changed_proto_is_noticed(out):
    for seed in (0, 1):
        check_file(linear(seed), linear(seed), out)


def test_changed_external_data_is_noticed(tmp_path, out):
    for seed in (0, 1):
        model = linear()
        point(model.graph.initializer[0], "data")
        (tmp_path / "data").write_bytes(linear(seed).graph.initializer[0].raw_data)
        expected = linear()
        expected.graph.initializer[0].CopyFrom(linear(seed).graph.initializer[0])
        check_file(save(model, tmp_path / "net.onnx"), expected, out)


def test_changed_plugin_is_noticed(tmp_path, out):
    plugin = tmp_path / "plugin.py"
    model = parse("g (float x) => (y) { y = com.microsoft.Rescaled(x) }")
    for factor in (2, 3):
        plugin.write_text(
            "import onnx2fx\n"
            f"def factor(): return {factor}\n"
            "@onnx2fx.register_op('Rescaled', domain='com.microsoft')\n"
            "def rescaled(x): return x * factor()\n"
        )
        result = onnx2fx.convert(model, out, plugin=plugin)
        assert load_written(result.module_path)(torch.tensor(1.0)) == factor
    before = snapshot(out)
    onnx2fx.convert(model, out, plugin=plugin)
    assert snapshot(out) == before
    assert "# options: plugin\n" in result.module_path.read_text()
    unrelated = onnx2fx.convert(linear(), tmp_path, plugin=plugin)
    assert "# options: none\n" in unrelated.module_path.read_text()


@pytest.mark.parametrize("name", ["net.py", "net.safetensors"])
def test_a_missing_half_is_restored(source, out, name):
    onnx2fx.convert(source, out)
    before = contents(out)
    (out / name).unlink()
    onnx2fx.convert(source, out)
    assert contents(out) == before


def test_weights_of_another_conversion_are_not_current(tmp_path, source, out):
    result = onnx2fx.convert(source, out)
    onnx2fx.convert(linear(seed=1), tmp_path).weights_path.replace(result.weights_path)
    check_file(source, linear(), out)


def rewrite(path, old, new):
    assert old in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(old, new))


def fine_tune(result, keep_metadata=False):
    with safetensors.safe_open(result.weights_path, "pt") as file:
        metadata = file.metadata() if keep_metadata else None
    state = {k: v + 1 for k, v in load_written(result.module_path).state_dict().items()}
    safetensors.torch.save_file(state, result.weights_path, metadata)
    torch.testing.assert_close(load_written(result.module_path).state_dict(), state)


def append(path, data):
    path.write_bytes(path.read_bytes() + data)


def flip_last_byte(path):
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


EDITS = {
    "code": (lambda r: rewrite(r.module_path, b".eval()", b".train()"), "edited"),
    "appended": (lambda r: append(r.module_path, b"mine = 1\n"), "edited"),
    "stamp": (lambda r: rewrite(r.module_path, b": none", b": flat"), "edited"),
    "newer": (lambda r: rewrite(r.module_path, b"stamp 1", b"stamp 2"), "newer"),
    "foreign": (lambda r: r.module_path.write_text("mine = 1"), "not written by"),
    "empty": (lambda r: r.module_path.write_text(""), "not written by"),
    "tuned": (fine_tune, "fine-tuned"),
    "tuned with metadata": (lambda r: fine_tune(r, True), "net.safetensors"),
    "tuned alone": (lambda r: (fine_tune(r), r.module_path.unlink()), "fine-tuned"),
    "one bit": (lambda r: flip_last_byte(r.weights_path), "changed"),
}


@pytest.mark.parametrize("edit", EDITS)
def test_other_peoples_work_needs_force(source, out, edit):
    change, cause = EDITS[edit]
    change(onnx2fx.convert(source, out))
    for seed in (0, 1):
        message = refusal(save(linear(seed), source), out)
        assert cause in message and "--force" in message
    check_written(onnx2fx.convert(source, out, force=True).module_path, linear(1))


def test_edit_made_while_converting_survives(source, out):
    from onnx2fx.conversion import convert_to
    from onnx2fx.options import Options

    path = onnx2fx.convert(source, out).module_path
    with pytest.raises(onnx2fx.Error, match="edited"):
        convert_to(
            source, path, Options(flat=True), progress=lambda *_: append(path, b"#\n")
        )
    assert path.read_bytes().endswith(b"#\n") and len(snapshot(out)) == 2


def test_windows_line_endings_are_no_edit(source, out):
    rewrite(onnx2fx.convert(source, out).module_path, b"\n", b"\r\n")
    before = snapshot(out)
    onnx2fx.convert(source, out)
    assert snapshot(out) == before


def test_not_even_force_replaces_the_source_or_a_folder(tmp_path, out):
    model = linear()
    data = point(model.graph.initializer[0], "net.safetensors")
    source = save(model, out / "net.onnx")
    (out / "net.safetensors").write_bytes(data)
    assert "part of the model itself" in refusal(source, out, force=True)
    (out / "other.py").mkdir()
    assert "is a folder" in refusal(source, out, name="other", force=True)


@posix_only
def test_links_are_replaced_not_followed(tmp_path, source, out):
    out.mkdir()
    (out / "net.py").symlink_to(tmp_path / "elsewhere")
    assert "--force" in refusal(source, out)
    onnx2fx.convert(source, out, force=True)
    assert not (tmp_path / "elsewhere").exists()


@posix_only
def test_files_get_ordinary_permissions(source, out):
    result = onnx2fx.convert(source, out)
    modes = {path.stat().st_mode for path in (result.module_path, result.weights_path)}
    assert modes == {source.stat().st_mode}


def test_old_bytecode_is_dropped(source, out):
    compiled = py_compile.compile(onnx2fx.convert(source, out).module_path)
    onnx2fx.convert(save(linear(seed=1), source), out)
    assert not os.path.exists(compiled)


def test_stamp_format_1_stays_readable(tmp_path):
    """These bytes are what users have on disk. Never update them."""
    (tmp_path / "old.py").write_bytes(
        b"x = 1\n\n\n# onnx2fx stamp 1\n# version: 0.1.0\n# options: flat\n"
        b"# code: 768c238722c793912f73966dc784e6df\n"
    )
    assert stamp.module_entries(tmp_path / "old.py")["options"] == "flat"
    (tmp_path / "old.safetensors").write_bytes(
        b'X\0\0\0\0\0\0\0{"__metadata__":{"onnx2fx":"1:'
        b'baf50561feda451b6074eb6c2c0c73d7","format":"pt"}}         '
    )
    assert stamp.weights_hash(tmp_path / "old.safetensors").startswith("baf50561")


def test_source_proto_is_not_modified(out):
    model = linear()
    onnx2fx.convert(model, out)
    assert model == linear()
