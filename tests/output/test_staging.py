"""Outputs appear whole or not at all, under real kills and real write failures."""

import itertools
import os
import signal
import sys
import threading

import pytest

import onnx2fx
from onnx2fx.conversion import convert_to
from onnx2fx.options import Options
from tests.files import (
    check_written,
    in_child,
    linear,
    linux_only,
    refusal,
    save,
    snapshot,
)
from tests.support import parse, randn

NAMES = ["net.py", "net.safetensors"]


def pair_in(folder):
    return tuple(
        (folder / n).read_bytes() if (folder / n).exists() else None for n in NAMES
    )


@linux_only
@pytest.mark.parametrize("number", [signal.SIGINT, getattr(signal, "SIGKILL", None)])
def test_a_signal_before_each_file_operation(tmp_path, number, capfd):
    old = save(linear(seed=0), tmp_path / "old/net.onnx")
    new = save(linear(seed=1), tmp_path / "new/net.onnx")
    before, after = (
        pair_in(onnx2fx.convert(s, s.parent).module_path.parent) for s in (old, new)
    )
    states = set()
    for step in itertools.count():
        out, seen = tmp_path / f"out{step}", itertools.count()
        onnx2fx.convert(old, out)

        def strike(event, arguments, out=out, seen=seen, step=step):
            changes = event in ("os.rename", "os.remove") or (
                event == "open" and arguments[2] & os.O_CREAT
            )
            if changes and str(out) in str(arguments[0]) and next(seen) == step:
                signal.raise_signal(number)

        def convert(out=out, strike=strike):
            signal.signal(signal.SIGINT, signal.default_int_handler)
            sys.addaudithook(strike)
            onnx2fx.convert(new, out)

        if in_child(convert) == 0:
            break
        states.add(pair_in(out))
        onnx2fx.convert(new, out)
        assert pair_in(out) == after
        assert sorted(os.listdir(out)) == NAMES
    assert states == {before, (None, before[1]), (None, after[1]), after}


@linux_only
@pytest.mark.parametrize("existing", [False, True])
@pytest.mark.parametrize("fails", ["weights", "module"])
def test_a_write_that_fails(tmp_path, fails, existing):
    model = (
        linear()
        if fails == "weights"
        else parse("g (float[2, 64] x) => (y) {y = Abs(x)}")
    )
    source, out = save(model, tmp_path / "net.onnx"), tmp_path / "out"
    out.mkdir()
    if existing:
        onnx2fx.convert(linear(seed=1), out, name="net")

    def convert():
        assert "free some space" in refusal(source, out)

    assert in_child(convert, FSIZE=400) == 0
    check_written(onnx2fx.convert(source, out).module_path, model)


def test_output_folder_that_is_a_file(tmp_path):
    (tmp_path / "out").write_text("mine")
    assert "can't write" in refusal(linear(), tmp_path / "out")


def test_two_writers_take_turns(tmp_path):
    """As when every rank of a training job converts the same model."""
    path, models = tmp_path / "net.py", [linear(0), linear(1)]
    second = threading.Thread(target=convert_to, args=(models[1], path, Options()))

    def let_the_second_try(done, total):
        if done == total:
            second.start()
            second.join(0.5)
            assert not path.exists()

    convert_to(models[0], path, Options(), progress=let_the_second_try)
    second.join()
    check_written(path, models[1], {"x": randn(1, 64)})
    assert sorted(snapshot(tmp_path)) == NAMES
