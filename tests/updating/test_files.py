"""External data, streaming, and what is and isn't overwritten."""

import json
import os

import onnx
import pytest
import torch
from safetensors.torch import save_file

import onnx2fx
from onnx2fx.cli import main
from onnx2fx.updating import files, streaming, tiles
from tests.files import FEEDS, in_child, linear, linux_only, snapshot
from tests.support import parse, randn
from tests.updating.test_places import copies
from tests.updating.trip import Trip


def external(model, folder, location="model.onnx_data", one_file=True):
    path = folder / "model.onnx"
    onnx.save(
        model,
        path,
        save_as_external_data=True,
        all_tensors_to_one_file=one_file,
        location=location,
        size_threshold=0,
    )
    return path


@pytest.mark.parametrize(
    ("location", "one_file", "name"),
    [
        ("model.onnx_data", True, "new.onnx_data"),
        ("model.data", True, "new.data"),
        ("weights.bin", True, "new.onnx.data"),
        (None, False, "new.onnx.data"),
    ],
)
def test_external_data_goes_beside_the_new_file(location, one_file, name, tmp_path):
    trip = Trip(external(linear(), tmp_path, location, one_file), tmp_path).train()
    before = snapshot(tmp_path)
    assert trip.update().data_paths == [tmp_path / name]
    trip.compare(FEEDS)
    after = snapshot(tmp_path)
    assert after.keys() - before.keys() == {"new.onnx", name}
    assert before.items() <= after.items()


def test_unchanged_weights_give_the_same_files(tmp_path):
    trip = Trip(external(linear(), tmp_path), tmp_path)
    onnx2fx.update(trip.source, trip.path, tmp_path / "new" / "model.onnx")
    for name in ("model.onnx", "model.onnx_data"):
        assert (tmp_path / "new" / name).read_bytes() == (tmp_path / name).read_bytes()


def sliced():
    body = """a, b = Split<axis = 1, num_outputs = 2>(u)
        w = Unsqueeze(a, axes) r = Unsqueeze(b, axes)
        y = RNN<hidden_size = 48>(x, w, r)"""
    model = parse(
        f"g (float[2, 1, 48] x) => (y) <int64[1] axes = {{0}}> {{ {body} }}",
        u=randn(48, 96) / 9,
    )
    return model, {"x": randn(2, 1, 48)}


def halved():
    body = "c = Cast<to = 1>(w) k = Transpose<perm = [3, 2, 0, 1]>(c) y = Conv(x, k)"
    weight = (randn(3, 3, 17, 19) / 9).astype("float16")
    model = parse(f"g (float[1, 17, 4, 4] x) => (y) {{ {body} }}", w=weight)
    return model, {"x": randn(1, 17, 4, 4) / 9}


STREAMED = {
    "transposed": lambda: (linear(), FEEDS),
    "copies": lambda: (copies(64), FEEDS),
    "sliced": sliced,
    "halved": halved,
}


@pytest.mark.parametrize("is_external", [False, True])
@pytest.mark.parametrize("name", STREAMED)
def test_tiles_give_what_whole_tensors_give(name, is_external, tmp_path, monkeypatch):
    model, feeds = STREAMED[name]()
    trip = Trip(external(model, tmp_path) if is_external else model, tmp_path)
    trip.train(0.02).update()
    whole, calls, write = trip.new(), [], streaming.write
    monkeypatch.setattr(tiles, "TILE_ITEMS", 150)
    monkeypatch.setattr(streaming, "write", lambda *a: calls.append(a) or write(*a))
    save_file(trip.module.state_dict(), tmp_path / "tuned.safetensors")
    trip.update(tmp_path / "tuned.safetensors")
    assert calls
    by_name = [
        {t.name: t.raw_data for t in m.graph.initializer} for m in (whole, trip.new())
    ]
    assert by_name[0] == by_name[1]
    trip.compare(feeds, atol=1e-3)


def test_nothing_is_overwritten_without_force(tmp_path):
    trip = Trip(external(linear(), tmp_path), tmp_path)
    for name in ("new.onnx", "new.onnx_data"):
        (tmp_path / name).write_text("mine")
        with pytest.raises(onnx2fx.Error, match=f"{name} exists.*--force"):
            onnx2fx.update(trip.source, trip.path, trip.out)
        assert (tmp_path / name).read_text() == "mine"
        (tmp_path / name).unlink()


@pytest.mark.parametrize(
    "name", ["model.onnx", "model.py", "model.safetensors", "model.onnx_data"]
)
def test_not_even_force_overwrites_an_input(name, tmp_path):
    trip = Trip(external(linear(), tmp_path), tmp_path)
    trip.out = tmp_path / name
    assert "one of the inputs" in trip.refusal()


def test_a_folder_is_no_output(tmp_path, monkeypatch):
    trip = Trip(linear(), tmp_path)
    monkeypatch.chdir(tmp_path)
    trip.out = "."
    assert "is a folder" in trip.refusal()


def test_the_new_data_never_replaces_the_source_s(tmp_path):
    trip = Trip(external(linear(), tmp_path, "new.onnx.data"), tmp_path)
    assert "new.onnx.data is one of the inputs" in trip.refusal()


@linux_only
def test_a_full_disk_leaves_the_old_output(tmp_path):
    trip = Trip(external(linear(), tmp_path), tmp_path)
    trip.update()

    def attempt():
        assert "can't write" in trip.train().refusal()

    assert in_child(attempt, FSIZE=4096) == 0


@linux_only
def test_a_killed_run_leaves_no_output_and_the_next_cleans_up(tmp_path):
    trip = Trip(linear(), tmp_path)

    def killed():
        files.Files._commit = lambda self: os._exit(9)
        trip.update()

    assert in_child(killed) == 9
    assert not trip.out.exists() and list(tmp_path.glob(".*"))
    trip.update()
    assert trip.out.exists() and not list(tmp_path.glob(".*"))


def test_the_command_line(tmp_path, capsys):
    trip = Trip(linear(), tmp_path).train()
    save_file(trip.module.state_dict(), tuned := tmp_path / "tuned.safetensors")
    command = ["update", trip.source, "--module", trip.path, "-o", trip.out]
    command = [*map(str, command), "--weights", str(tuned)]
    assert main(command) == 0
    assert "2 changed tensors" in capsys.readouterr().out
    trip.compare(FEEDS)
    assert main([*command, "--json"]) == 1
    assert "--force" in json.loads(capsys.readouterr().out)["error"]
    assert main([*command, "--json", "--force"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["ok"] and report["check"]["status"] == "passed"
    assert report["changed"] == list(trip.module.state_dict())


def test_the_command_warns_if_the_weights_were_forgotten(tmp_path, capsys):
    trip = Trip(linear(), tmp_path)
    command = ["update", trip.source, "--module", trip.path, "-o", trip.out]
    assert main(list(map(str, command))) == 0
    assert "pass the trained ones with --weights" in capsys.readouterr().err


def test_weights_in_another_format(tmp_path):
    trip = Trip(linear(), tmp_path)
    torch.save(trip.module.state_dict(), tmp_path / "tuned.pt")
    assert "save_file" in trip.refusal(tmp_path / "tuned.pt")
    assert "no file" in trip.refusal(tmp_path / "absent.safetensors")
    assert "state_dict()" in trip.refusal(trip.module)
    assert "'step'" in trip.refusal({"step": 3})


@pytest.mark.parametrize(("factor", "once"), [(2, False), (16, True)])
def test_a_model_that_makes_large_images_is_checked_once(factor, once, tmp_path):
    text = """g (float[N, 1, 64, 96] x) => (y) {
        c = Conv (x, w)  y = Resize (c, "", by) }"""
    model = parse(
        text, w=randn(1, 1, 1, 1), by=torch.tensor([1.0, 1, factor, factor]).numpy()
    )
    report = Trip(model, tmp_path).train().update().check
    assert report.ok
    assert any("sets of inputs" in note for note in report.notes) is not once
