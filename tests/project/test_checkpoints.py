"""What release 0.1.0 wrote into `release_0_1`, which is never regenerated."""

import json
import runpy
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import onnx2fx
from onnx2fx.cli import main
from tests.files import snapshot
from tests.support import check, parse, randn

STORED = Path(__file__).parent / "release_0_1"
INPUTS = {"affine": (2, 2, 4, 4), "named": (2, 2, 1, 5)}


def old_pair(name, folder):
    """Puts the pair into `folder`/out, and returns its source."""
    (folder / "out").mkdir()
    shutil.copy(STORED / f"{name}.py.txt", folder / "out" / f"{name}.py")
    shutil.copy(STORED / f"{name}.safetensors", folder / "out")
    source = folder / f"{name}.onnxtxt"
    source.write_bytes((STORED / source.name).read_text().encode())
    return source


@pytest.mark.parametrize("name", INPUTS)
def test_a_rerun_keeps_the_pair_until_it_is_forced(name, tmp_path):
    source, out = old_pair(name, tmp_path), tmp_path / "out"
    before = snapshot(out)
    (warning,) = onnx2fx.convert(source, out).warnings
    assert "onnx2fx 0.1.0" in warning and "newer form" in warning
    assert snapshot(out) == before
    result = onnx2fx.convert(source, out, force=True)
    old_keys = load_file(STORED / f"{name}.safetensors").keys()
    assert load_file(result.weights_path).keys() > old_keys


def test_other_options_replace_the_pair(tmp_path):
    result = onnx2fx.convert(old_pair("affine", tmp_path), tmp_path / "out", flat=True)
    assert not result.warnings and "options: flat" in result.module_path.read_text()


def test_the_command_line_succeeds_and_says_so(tmp_path, capsys):
    source = old_pair("affine", tmp_path)
    assert main(["convert", str(source), "-o", str(tmp_path / "out"), "--json"]) == 0
    printed = capsys.readouterr()
    assert json.loads(printed.out)["models"][0]["status"] == "skipped"
    assert "newer form" in printed.out and "newer form" in printed.err


@pytest.mark.parametrize("name", INPUTS)
def test_a_loaded_module_takes_a_tuned_checkpoint(name, tmp_path):
    new = onnx2fx.load(old_pair(name, tmp_path))
    old = runpy.run_path(str(tmp_path / "out" / f"{name}.py"))["load"]()
    for parameter in (*old.parameters(), *new.parameters()):
        parameter.data = parameter.data + torch.rand_like(parameter)
    new.load_state_dict(old.state_dict())
    x = torch.randn(INPUTS[name])
    torch.testing.assert_close(new(x), old(x))


def test_part_of_a_checkpoint_changes_nothing_else():
    module = onnx2fx.load(STORED / "named.onnxtxt")
    module.gain.data += 1
    result = module.load_state_dict({"enc.pe": torch.ones(5)}, strict=False)
    assert "gain" in result.missing_keys and module.gain > 1


def test_a_bias_is_accepted_under_the_name_that_the_file_gave():
    text = "g (float[N, 4, 3] x) => (y) { h = Conv (x, w)  y = Add (h, shift) }"
    module = check(parse(text, w=randn(5, 4, 1), shift=randn(5, 1)))
    shift = torch.randn(5, 1)
    module.load_state_dict({"conv.weight": module.conv.weight, "shift": shift})
    assert torch.equal(module.conv.bias, shift[:, 0])
