"""What Windows does differently, imitated."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import save_file

import onnx2fx
from onnx2fx.verification import server
from tests.files import check_written, linear, linux_only, save, snapshot
from tests.updating.test_files import external
from tests.updating.trip import Trip


def hold(monkeypatch, path):
    """A mapped file can be neither replaced, moved nor deleted."""

    def refusing(function):
        def call(*paths, **options):
            if str(path) in map(str, paths):
                raise PermissionError(13, "Access is denied", str(path))
            return function(*paths, **options)

        return call

    for name in ("replace", "rename", "unlink"):
        monkeypatch.setattr(os, name, refusing(getattr(os, name)))


def test_converting_over_loaded_weights_keeps_the_old_pair(tmp_path, monkeypatch):
    old, out = linear(seed=0), tmp_path / "out"
    result = onnx2fx.convert(old, out)
    before = snapshot(out)
    hold(monkeypatch, result.weights_path)
    with pytest.raises(onnx2fx.Error, match=r"model\.safetensors.* in use.* maps it"):
        onnx2fx.convert(linear(seed=1), out)
    assert snapshot(out) == before
    assert not list(out.glob(".*"))
    check_written(result.module_path, old)


def test_updating_over_loaded_data_keeps_the_old_model(tmp_path, monkeypatch):
    trip = Trip(external(linear(), tmp_path), tmp_path)
    [data] = trip.update().data_paths
    hold(monkeypatch, data)
    assert "in use" in trip.train().refusal()


@linux_only
def test_a_checkpoint_is_not_held_after_loading(tmp_path):
    """So that it can be saved over, which the manual advises."""
    result = onnx2fx.convert(save(linear(), tmp_path / "net.onnx"), tmp_path)
    load = runpy.run_path(str(result.module_path))["load"]
    beside, checkpoint = load(), tmp_path / "tuned.safetensors"
    save_file(beside.state_dict(), checkpoint)
    model = load(checkpoint)
    maps = Path("/proc/self/maps").read_text()
    assert str(result.weights_path) in maps and str(checkpoint) not in maps
    assert model.state_dict().keys() == beside.state_dict().keys()


def test_onnxruntime_is_loaded_before_a_thread_waits_and_not_on_stdin():
    script = f"""
import os, runpy, stat, sys, threading
def start(thread):
    is_pipe = stat.S_ISFIFO(os.fstat(0).st_mode)
    os._exit(42 if "onnxruntime" in sys.modules and not is_pipe else 1)
threading.Thread.start = start
runpy.run_path({server.__file__!r}, run_name="__main__")"""
    assert subprocess.run([sys.executable, "-c", script], input=b"").returncode == 42
