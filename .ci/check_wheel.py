"""Installs onnx2fx as a user would, converts a model, and runs it without onnx2fx.

    python dev.py wheel [SOURCE]

SOURCE is anything that pip installs, such as an sdist or a git URL. The default is a
wheel built from this checkout.
"""

import json
import os
import subprocess
import sys
import tempfile
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

# torch has no equal of this Resize, so a helper's source must come out of the package.
MAKE_MODEL = """
import json, pathlib, numpy, onnx, onnx.reference

model = onnx.parser.parse_model('''
    <ir_version: 10, opset_import: ["" : 19]>
    tiny (float[batch, 3, 8, 8] image) => (float[batch, 4, 9, 9] features)
    <float[4] scales = {1, 1, 1.5, 1.5}> {
        x = Conv (image, weight)
        features = Resize
            <mode = "linear", coordinate_transformation_mode = "asymmetric">
            (x, , scales)
    }''')
random = numpy.random.default_rng(0)
weight = random.standard_normal((4, 3, 3, 3), numpy.float32)
model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "weight"))
onnx.save(model, "tiny.onnx")
image = random.standard_normal((2, 3, 8, 8), numpy.float32)
[features] = onnx.reference.ReferenceEvaluator(model).run(None, {"image": image})
pathlib.Path("sample.json").write_text(json.dumps([image.tolist(), features.tolist()]))
"""

IMPORT_ALL = """
import importlib, pkgutil, onnx2fx

for module in pkgutil.walk_packages(onnx2fx.__path__, "onnx2fx."):
    if module.name != "onnx2fx.__main__":
        importlib.import_module(module.name)
"""

RUN_MODEL = """
import importlib.util, json, pathlib, torch
from out import tiny

assert not any(map(importlib.util.find_spec, ["onnx2fx", "onnx", "numpy"]))
image, features = map(torch.tensor, json.loads(pathlib.Path("sample.json").read_text()))
torch.testing.assert_close(tiny.load()(image), features, rtol=1e-4, atol=1e-4)
print(f"The generated file gives the right result with only torch {torch.__version__}")
"""


class Environment:
    """A new virtual environment that can't see the checkout."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        venv.create(folder / "env", with_pip=True, symlinks=os.name != "nt")
        self.programs = folder / "env" / ("Scripts" if os.name == "nt" else "bin")

    def run(self, program: str, *arguments: str | Path) -> str:
        variables = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}
        done = subprocess.run(
            [self.programs / program, *arguments],
            cwd=self.folder,
            env=variables,
            capture_output=True,
            text=True,
        )
        if done.returncode:
            sys.exit(f"{done.stdout}{done.stderr}{program} failed.")
        return done.stdout

    def pip(self, *arguments: str | Path) -> str:
        return self.run("python", "-m", "pip", *arguments)

    def packages(self) -> set[str]:
        return {
            entry["name"] for entry in json.loads(self.pip("list", "--format=json"))
        }


def tested_torch() -> str:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    pins = project["optional-dependencies"]["dev"]
    return next(pin for pin in pins if pin.startswith("torch=="))


def check(env: Environment, source: str | Path | None) -> None:
    # One environment serves both ends, because installing torch is most of the work.
    env.pip("install", "--no-compile", tested_torch(), "safetensors")
    bare = env.packages()
    if source is None:
        env.pip("wheel", "--no-deps", "--wheel-dir", "dist", ROOT)
        [source] = (env.folder / "dist").glob("*.whl")
    env.pip("install", "--no-compile", source)
    print(f"Installed {source}", flush=True)

    env.run("python", "-c", IMPORT_ALL + MAKE_MODEL)
    print(env.run("onnx2fx", "convert", "tiny.onnx", "-o", "out"), end="", flush=True)

    env.pip("uninstall", "--yes", *sorted(env.packages() - bare))
    print(env.run("python", "-c", RUN_MODEL), end="")


def main(source: str | Path | None = None) -> None:
    if source and Path(source).exists():
        source = Path(source).resolve()
    with tempfile.TemporaryDirectory() as folder:
        check(Environment(Path(folder)), source)


if __name__ == "__main__":
    main(*sys.argv[1:])
