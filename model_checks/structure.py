"""How much of a model's module tree comes back once every name is gone.

A module stands for the set of kernels and matrices under it. The original's are read
from the node names of its TorchScript export, without the help of onnx2fx.
"""

import argparse
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from statistics import mean

import onnx

from model_checks.environment import ensure_built
from model_checks.errors import UnavailableError
from model_checks.families import CHECKS
from model_checks.toolkit.edits import number_values
from onnx2fx.ir.program import Program
from onnx2fx.options import Options
from onnx2fx.passes.runner import run
from onnx2fx.pipeline import to_program
from onnx2fx.reader import DataFiles, load_file, parse_model
from onnx2fx.recover import recovery_passes

GOAL = 0.85
MODELS = (
    *("minilm", "resnet50", "clip_vision", "yolov8n", "yolo11n_dynamic"),
    *("depth_anything_v2_small", "sdxl_vae_decoder", "retinaface_resnet50"),
    *("arcface_iresnet50", "facenet", "rtmpose_m", "tv_swin_t", "tv_densenet121"),
)

_WEIGHT_SLOTS = {"Conv": 1, "ConvTranspose": 1, "MatMul": 1, "Gemm": 1, "Gather": 0}

Kernels = frozenset[str]


@dataclass(frozen=True)
class Score:
    recall: float  # of the original's list items
    precision: float  # of the instances of the printed classes
    missed: list[str]
    invented: list[str]

    @property
    def f1(self) -> float:
        total = self.recall + self.precision
        return 2 * self.recall * self.precision / total if total else 0.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "models", nargs="*", metavar="MODEL", help="a check's name, or an .onnx file"
    )
    parser.add_argument("--details", action="store_true", help="list the mistakes")


def main(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    for name in arguments.models:
        if name not in CHECKS and not Path(name).is_file():
            parser.error(f"{name!r} is neither a check nor a file")
    scores = []
    for name in arguments.models or MODELS:
        try:
            folder = ensure_built(CHECKS[name]) if name in CHECKS else None
            score = measure(folder / "model.onnx" if folder else Path(name))
        except UnavailableError as error:
            print(f"{name:26}skipped: {error}", flush=True)
            continue
        scores.append(score.f1)
        shares = f"recall {score.recall:.2f}, precision {score.precision:.2f}"
        print(f"{name:25} F1 {score.f1:.2f}, {shares}", flush=True)
        if arguments.details:
            print("    missed:", *score.missed, "\n    invented:", *score.invented)
    average = mean(scores or [0])
    print(f"{f'{len(scores)} models':26}F1 {average:.3f}")
    return int(average < GOAL)


def measure(path: Path) -> Score:
    proto, embedded = load_file(path)
    original = original_modules(proto.graph)
    numbers = number_values(proto.graph)
    original = {
        name: frozenset(numbers[kernel] for kernel in kernels)
        for name, kernels in original.items()
    }
    model = parse_model(proto, DataFiles(path.absolute(), embedded))
    program = to_program(model, Options())
    run(program, recovery_passes(Options()))
    return compare(original, program)


def original_modules(graph: onnx.GraphProto) -> dict[str, Kernels]:
    """By their dotted paths. The whole model has the empty one."""
    weights = {each.name: each.name for each in graph.initializer if len(each.dims) > 1}
    modules: defaultdict[str, set[str]] = defaultdict(set)
    for node in graph.node:
        if node.op_type == "Transpose" and node.input[0] in weights:
            weights[node.output[0]] = weights[node.input[0]]
        slot = _WEIGHT_SLOTS.get(node.op_type)
        if slot is not None and node.input[slot] in weights:
            path = _module_path(node.name)
            for end in range(len(path) + 1):
                modules[".".join(path[:end])].add(weights[node.input[slot]])
    return {name: frozenset(kernels) for name, kernels in modules.items()}


def _module_path(node_name: str) -> list[str]:
    """`layer1`, `0` and `conv` for `/layer1/layer1.0/conv/Conv`."""
    path: list[str] = []
    before = ""
    for part in node_name.split("/")[1:-1]:
        item = re.fullmatch(re.escape(before) + r"\.([\d.]+)", part)
        path += (item[1] if item else part).split(".")
        before = part
    return path


def compare(original: dict[str, Kernels], program: Program) -> Score:
    # A table that was folded into the code is under no module of ours.
    whole = original.get("", frozenset()) & {d.name for d in program.tensors.values()}

    def counts(kernels: Kernels) -> bool:
        return len(kernels) >= 2 and kernels != whole

    true = {name: kernels & whole for name, kernels in original.items()}
    items = _items({name: kernels for name, kernels in true.items() if counts(kernels)})
    if not items:
        raise UnavailableError("its node names show no list of modules")
    found, instances = set(), {}
    for path, module in program.root.modules():
        kernels = whole & {data.name for _, data in module.tensors()}
        found.add(kernels)
        if module.cls and counts(kernels):
            instances[".".join(path)] = kernels
    modules = set(true.values())
    missed = [name for kernels, name in items.items() if kernels not in found]
    invented = [name for name, kernels in instances.items() if kernels not in modules]
    precision = 1 - len(invented) / len(instances) if instances else 0.0
    return Score(1 - len(missed) / len(items), precision, missed, invented)


def _items(modules: dict[str, Kernels]) -> dict[Kernels, str]:
    """Those under an index; with none, those with numbered names, as `denselayer3`."""
    numbered = {name: k for name, k in modules.items() if name[-1].isdigit()}
    indexed = [name for name in numbered if name.rpartition(".")[2].isdigit()]
    return {numbered[name]: name for name in indexed or numbered}
