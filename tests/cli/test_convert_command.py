"""`onnx2fx convert`, run as a user runs it: real processes and real signals."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from dataclasses import fields
from pathlib import Path

import pytest

import onnx2fx
from onnx2fx.cli import main
from onnx2fx.cli.jobs import plan
from onnx2fx.options import Options
from tests.files import (
    check_written,
    linear,
    linux_only,
    point,
    posix_only,
    save,
    snapshot,
)
from tests.support import parse

# Loaded in the workers, where it makes models misbehave according to their names.
SABOTAGE = """
import os, signal, time
from pathlib import Path
from onnx2fx.output import generated_files

def write_weights(tensors, file, progress, original=generated_files.write_weights):
    digest = original(tensors, file, progress)
    print("noise from a plugin")
    if "killed" in file.name:
        signal.raise_signal(signal.SIGKILL)
    if "crashed" in file.name:
        os._exit(3)
    if "slow" in file.name:
        Path("pid.tmp").write_text(str(os.getpid()))
        Path("pid.tmp").rename("pid")
        time.sleep(600)
    return digest

generated_files.write_weights = write_weights
"""


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    root = str(Path(onnx2fx.__file__).parents[1])
    monkeypatch.setenv("PYTHONPATH", root, prepend=os.pathsep)
    Path("sabotage.py").write_text(SABOTAGE)


def start(*arguments, env=(), **keywords):
    keywords = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **keywords}
    return subprocess.Popen(
        [sys.executable, "-m", "onnx2fx", "convert", *arguments],
        env={**os.environ, **dict(env)},
        encoding="utf-8",
        **keywords,
    )


def run(*arguments, **keywords):
    with start(*arguments, **keywords) as process:
        out, err = process.communicate(timeout=300)
    assert "Traceback" not in err
    return process.returncode, out, err


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@posix_only
def test_batch_survives_bad_models_and_dead_workers():
    good = {"in/vae decoder/model.onnx": "out/vae_decoder/model.py"}
    good |= {"in/z/deep/NET.ONNX": "out/z/deep/NET.py", "lone.onnx": "out/lone.py"}
    for seed, name in enumerate([*good, "in/crashed.onnx", "in/killed.onnx"]):
        save(linear(seed), Path(name))
    Path("in/empty.onnx").touch()
    Path("in/config.json").write_text("{}")
    arguments = "in", "lone.onnx", "gone.onnx", "-o", "out"

    status, out, err = run(*arguments, "--jobs=2", "--json", "--plugin=sabotage.py")
    report = json.loads(out)
    assert (status, report["ok"], report["converted"], report["failed"]) == (
        1,
        False,
        3,
        4,
    )
    models = {entry["source"]: entry for entry in report["models"]}
    for seed, (name, module) in enumerate(good.items()):
        assert models[name]["module_path"] == module
        check_written(Path(module), linear(seed))
    for name, cause in {
        "in/crashed.onnx": "crashed (exit status 3)",
        "in/killed.onnx": "was killed",
        "in/empty.onnx": "is empty",
        "gone.onnx": "no such file",
    }.items():
        assert cause in models[name]["error"]
        assert err.count(f"error: {models[name]['error']}\n") == 1
    assert "[7/7]" in err and "\x1b" not in err
    before = snapshot(Path("out"))
    assert len(before) == 6

    Path("in/empty.onnx").unlink()
    status, out, _ = run("in", "lone.onnx", "-o", "out", "--jobs=1")
    assert status == 0 and out.endswith("\n2 converted, 3 up to date\n")
    assert re.search(r"^lone.onnx +up to date +out/lone.py ", out, re.MULTILINE)
    assert before.items() < snapshot(Path("out")).items()


@linux_only
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_stopped_while_writing(name):
    sources = [save(linear(), Path(f"in/{stem}.onnx")) for stem in ("fast", "slow")]
    with start(
        *("in", "-o", "out", "--jobs=1", "--json", "--plugin=sabotage.py"),
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            wait_until(lambda: Path("pid").exists() or process.poll() is not None)
            # A terminal sends Ctrl-C to the whole group.
            (os.killpg if name == "SIGINT" else os.kill)(
                process.pid, signal.Signals[name]
            )
            # The pipes close only once the worker has gone too.
            out, err = process.communicate(timeout=300)
        except BaseException:
            os.killpg(process.pid, signal.SIGKILL)
            raise
    assert "Traceback" not in err
    assert process.returncode == {"SIGINT": 130, "SIGTERM": 143, "SIGKILL": -9}[name]
    left = sorted(os.listdir("out"))
    if name == "SIGKILL":
        left = [each for each in left if not each.startswith(".")]
    else:
        statuses = [entry["status"] for entry in json.loads(out)["models"]]
        assert statuses == ["converted", "interrupted"]
    assert left == ["fast.py", "fast.safetensors"]
    for source in sources:
        check_written(onnx2fx.convert(source, "out").module_path, linear())
    assert len(os.listdir("out")) == 4


@posix_only
def test_terminal_shows_bars_and_no_text_acts_on_it():
    import pty

    evil = "\x1b]0;title\x07[bold]x[/oops]"
    model = parse("g (float x) => (y) { y = Abs(x) }")
    model.graph.node[0].op_type = model.graph.node[0].name = evil
    save(model, Path("in/\x1b]0;title\x07[bold].onnx"))
    save(linear(), Path("in/fine.onnx"))
    ours, theirs = pty.openpty()
    env = {"TERM": "xterm", "COLUMNS": "100"}
    with start("in", "-o", "out", "--jobs=1", stderr=theirs, env=env) as process:
        os.close(theirs)
        with os.fdopen(ours, "rb", buffering=0) as terminal:
            pieces = []
            try:
                pieces.extend(iter(lambda: terminal.read(4096), b""))
            except OSError:
                assert pieces  # Linux reports the end of a terminal as an error
        out = process.stdout.read()
    screen = b"".join(pieces).decode()
    assert process.returncode == 1
    assert "all models" in screen and "━" in screen and "[1/2]" not in screen
    assert "\x07" not in screen + out and "\x1b]" not in screen + out
    assert ascii(evil)[1:-1] in screen and "[bold].onnx" in out


@linux_only
def test_ascii_locale_gives_the_same_files():
    model = linear()
    model.graph.node[0].name = "/层/MatMul"
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "批"
    data = point(model.graph.initializer[0], "权重.bin")
    source = save(model, Path("modèles/模型.onnx"))
    Path("modèles/权重.bin").write_bytes(data)
    Path("modèles/cassé.onnx").touch()
    env = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    status, out, err = run("modèles", "-o", "出", "--jobs=1", "--quiet", env=env)
    assert (status, out, err.count("\n")) == (1, "", 1) and "is empty" in err
    expected = onnx2fx.convert(source, "utf8").module_path
    assert Path("出/模型.py").read_bytes() == expected.read_bytes()


def test_options_force_and_verify(capfd):
    Path("wrong.py").write_text(
        "import onnx2fx\n@onnx2fx.register_op('Abs')\ndef wrong(x): return x + 1\n"
    )
    save(linear(), Path("in/a.onnx"))
    save(parse("g (float[3] x) => (float[3] y) { y = Abs(x) }"), Path("in/b.onnx"))
    Path("a.py").write_text("mine")
    flags = "--flat", "--force", "--verify", "--json", "--plugin=wrong.py"
    assert main(["convert", "in", "-o", ".", *flags]) == 1
    right, wrong = json.loads(capfd.readouterr().out)["models"]
    assert (right["status"], right["verify"]["status"]) == ("converted", "passed")
    assert (wrong["status"], wrong["verify"]["status"]) == ("failed", "failed")
    assert "# options: flat\n" in Path("a.py").read_text()


def test_broken_plugin_is_wrong_usage(capfd):
    save(linear(), Path("a.onnx"))
    assert main(["convert", "a.onnx", "-o", "out", "--plugin=gone.py"]) == 2
    assert "can't load plugin 'gone.py'" in capfd.readouterr().err


@pytest.mark.parametrize(
    "names",
    [("a/m.onnx", "b/m.onnx"), ("a-b.onnx", "a b.onnx"), ("m.onnx", "M.onnxtxt")],
)
def test_clashing_outputs_are_refused_before_any_work(names, capsys):
    for name in ("first.onnx", *names):
        save(linear(), Path(name))
    assert main(["convert", "first.onnx", *names, "-o", "out"]) == 2
    assert (
        f"{Path(names[0])} and {Path(names[1])} would both" in capsys.readouterr().err
    )
    assert not Path("out").exists()


@posix_only
def test_folder_search():
    for name in ("in/a.onnx", "in/._a.onnx", "in/.git/b.onnx", "far/c.onnxtxt"):
        save(linear(), Path(name))
    Path("in/linked").symlink_to("../far")
    Path("far/back").symlink_to("../in")
    jobs = plan([Path("in"), Path("in/a.onnx"), Path("in").absolute()], Path("out"))
    assert [str(job.module) for job in jobs] == ["out/a.py", "out/linked/c.py"]


def test_folder_without_models_fails(capsys):
    Path("in").mkdir()
    assert main(["convert", "in", "-o", "out"]) == 1
    assert "error: in: there are no .onnx files" in capsys.readouterr().err


@pytest.mark.parametrize("arguments", [[], ["a.onnx"], ["a", "-o", "b", "--jobs=0"]])
def test_wrong_usage(arguments):
    with pytest.raises(SystemExit) as caught:
        main(["convert", *arguments])
    assert caught.value.code == 2


def test_output_must_be_a_folder(capsys):
    assert main(["convert", "a.onnx", "-o", "sabotage.py"]) == 2
    assert "takes a folder" in capsys.readouterr().err


@pytest.mark.parametrize(
    "words", ["-h", "convert -h", "verify -h", "inspect -h", "--version"]
)
def test_help_has_examples_and_imports_no_torch(words):
    command = [sys.executable, "-X", "importtime", "-m", "onnx2fx", *words.split()]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "onnx2fx.cli" in done.stderr
    assert not re.search(r"\| +(torch|onnx|numpy)$", done.stderr, re.MULTILINE)
    assert (onnx2fx.__version__ if "version" in words else "example") in done.stdout
    if words == "convert -h":
        assert all(
            f"--{f.name.replace('_', '-')}" in done.stdout for f in fields(Options)
        )


def test_quiet_prints_the_errors_and_nothing_else():
    body = "g (float[1, 3] x) => (y) { y = Add(x, x) }"
    save(parse(body), Path("models/new.onnx"))
    save(parse(body, opset=6), Path("models/old.onnx"))  # too old for onnxruntime
    process = start("models", "-o", "out", "--quiet", "--free-batch", "--verify")
    out, err = process.communicate(timeout=300)
    assert (process.returncode, out) == (1, "")
    first, cause, last = err.splitlines()
    assert "old.onnx: onnxruntime has no kernel for Add" in first
    assert cause.startswith("  onnxruntime can't load the model")
    assert last == "  it is converted, but unverified"
