"""Counts what gives a machine away in a generated file.

Each sign is one kind of fault, however often it occurs. Only classes are read: the
functions beside them are copies of those in `onnx2fx.runtime`.
"""

import argparse
import ast
import re
import textwrap
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

from model_checks.environment import ensure_built
from model_checks.errors import UnavailableError
from model_checks.families import CHECKS
from onnx2fx.options import Options
from onnx2fx.pipeline import translate
from onnx2fx.reader import read

OTHER_EXPORTERS = """keras_mobilenetv2 keras_resnet50 keras_unet keras_bilstm_text
    keras_masked_lstm keras_conv_gru keras_transformer keras_transformer_erf flax_resnet
    flax_transformer picodet_layout winml_candy gtcrn yunet_320 yunet_fp16
    skl_mlp_scaler skl_logreg mobilenetv2_qdq mobilenetv2_qop tv_densenet121 tv_swin_t
    tv_fasterrcnn_mobile""".split()

_FEW = 2
_MAX_LINES = 40
_MAX_ARGUMENTS = 8
_MAX_NUMBER = 4  # people write `conv4` and `x2`, and then reach for a list
_VAGUE = re.compile(r"(blocks?|layers?|items?|modules?)_?\d+")
_NUMBERED = re.compile(r"(.*[^\d_])_?(\d+)")
_REORDERS = {"permute", "transpose", "reshape", "view", "contiguous"}

Classes = list[ast.ClassDef]


def numbered_names(classes: Classes) -> Iterator[str]:
    """`self.block34`, `self.blocks3[1]`, `x59`, `indices15`."""
    for cls in classes:
        members = {
            node.attr
            for node in ast.walk(cls)
            if isinstance(node, ast.Attribute) and _text(node.value) == "self"
        }
        yield from (f"self.{name}" for name in _long_series(members))
        yield from (
            f"self.{name}" for name in sorted(members) if _VAGUE.fullmatch(name)
        )
        for method in _methods(cls):
            names = {n.id for n in ast.walk(method) if isinstance(n, ast.Name)}
            yield from _long_series(names)


def _long_series(names: set[str]) -> list[str]:
    """The last of each series that runs high. One name, such as `fc6`, is no series."""
    found = [match for name in sorted(names) if (match := _NUMBERED.fullmatch(name))]
    found.sort(key=lambda match: int(match[2]))
    counts = Counter(match[1] for match in found)
    last = {match[1]: match for match in found}
    return [
        m[0] for stem, m in last.items() if counts[stem] + (stem in names) > _MAX_NUMBER
    ]


def numbered_classes(classes: Classes) -> Iterator[str]:
    """`ConcatBlock2`, `AttnWithWeight1_2`, `Layer` beside `Layer2`."""
    for cls in classes:
        if re.search(r"\d$|\d_\d|[a-z\d]With[A-Z]|^Item", cls.name):
            yield cls.name


def wrappers(classes: Classes) -> Iterator[str]:
    """A class whose `forward` is `return self.MatMul(x)`; `self.conv = nn.Module()`."""
    for cls in classes:
        for method in _methods(cls):
            match method.body:
                case [ast.Return(ast.Call(ast.Attribute(ast.Name("self")), given))]:
                    plain = all(isinstance(each, ast.Name) for each in given)
                    yield from [cls.name] * (plain and cls.name != "Model")
        for node in ast.walk(cls):
            if isinstance(node, ast.Assign) and _text(node.value) == "nn.Module()":
                yield _text(node)


def outside_residuals(classes: Classes) -> Iterator[str]:
    """A residual sum outside its block; `block(x.permute(0, 3, 1, 2), x)`.

    `x + self.attention(x)` is how a layer is written, so a sum counts only in `Model`,
    or where the block is an item of a list.
    """
    own = {cls.name for cls in classes}
    for cls in classes:
        blocks = {
            _text(node.targets[0])
            for node in ast.walk(cls)
            if isinstance(node, ast.Assign)
            and any(
                isinstance(n, ast.Name) and n.id in own for n in ast.walk(node.value)
            )
        }
        for node in ast.walk(cls):
            match node:
                case ast.Call(callee, [_, _, *_] as given) if _root(callee) in blocks:
                    sources = [_text(_before_views(each)) for each in given]
                    if len(set(sources)) < len(set(map(_text, given))):
                        yield _text(node)
                case ast.BinOp(left, ast.Add(), right):
                    for call, other in ((left, right), (right, left)):
                        if isinstance(call, ast.Call) and _root(call.func) in blocks:
                            listed = isinstance(call.func, ast.Subscript)
                            around = _root(_before_views(other)) in map(
                                _text, call.args
                            )
                            if around and (listed or cls.name == "Model"):
                                yield _text(node)


def long_methods(classes: Classes) -> Iterator[str]:
    """A method of over 40 lines, or with over 8 arguments."""
    for cls in classes:
        for method in _methods(cls):
            lines = (method.end_lineno or 0) - method.lineno + 1
            count = len(method.args.args[1:] + method.args.kwonlyargs)
            if lines > _MAX_LINES:
                yield f"{cls.name}.{method.name}: {lines} lines"
            if count > _MAX_ARGUMENTS:
                yield f"{cls.name}.{method.name}: {count} arguments"


def odd_numbers(classes: Classes) -> Iterator[str]:
    """`x + -0.0995`, `* 0.001953125`, `x[:1000000000]`, `clamp(min=-torch.inf)`."""
    for node in (node for cls in classes for node in ast.walk(cls)):
        match node:
            case ast.BinOp(_, ast.Add() | ast.Sub(), ast.UnaryOp(ast.USub())):
                yield _text(node)
            case ast.BinOp(left, ast.Mult(), right):
                if _is_reciprocal(left) or _is_reciprocal(right):
                    yield _text(node)
            case ast.Slice() if re.search(r"\d{9}|iinfo", _text(node)):
                yield _text(node)
            case ast.Call(callee, given, named) if _text(callee).endswith("clamp"):
                bounds = (*given, *(each.value for each in named))
                if any(_text(each).endswith(".inf") for each in bounds):
                    yield _text(node)


def _is_reciprocal(node: ast.expr) -> bool:
    """Whether it is a long fraction that a person would have divided by instead."""
    if not (isinstance(node, ast.Constant) and isinstance(node.value, float)):
        return False
    is_long = len(f"{node.value:.10f}".strip("0.")) > 4
    count = 1 / node.value if 0 < node.value < 1 else 0.5
    return is_long and abs(count - round(count)) < 1e-5 * count


def roundabout_calls(classes: Classes) -> Iterator[str]:
    """`torch.cat([a, torch.cat([b, c])])`, `x.index_put(indices.unbind(-1), y)`."""
    for node in (node for cls in classes for node in ast.walk(cls)):
        match node:
            case ast.Call(ast.Attribute(_, "index_put")):
                yield _text(node)
            case ast.Call(ast.Attribute(_, "cat"), [ast.List(items)], axis):
                inner = (n for n in items if isinstance(n, ast.Call))
                cats = (n for n in inner if _text(n.func) == "torch.cat")
                if any([*map(_text, n.keywords)] == [*map(_text, axis)] for n in cats):
                    yield _text(node)


SIGNS: dict[str, Callable[[Classes], Iterator[str]]] = {
    "numbered names": numbered_names,
    "numbered classes": numbered_classes,
    "wrappers": wrappers,
    "outside residuals": outside_residuals,
    "long methods": long_methods,
    "odd numbers": odd_numbers,
    "roundabout calls": roundabout_calls,
}


def signs_in(code: str) -> dict[str, list[str]]:
    """The signs that a file shows, each with its examples."""
    classes = [node for node in ast.parse(code).body if isinstance(node, ast.ClassDef)]
    found = {name: [*dict.fromkeys(find(classes))] for name, find in SIGNS.items()}
    return {name: examples for name, examples in found.items() if examples}


def _methods(cls: ast.ClassDef) -> list[ast.FunctionDef]:
    return [node for node in cls.body if isinstance(node, ast.FunctionDef)]


def _text(node: ast.AST) -> str:
    return ast.unparse(node)


def _root(node: ast.expr) -> str:
    """`self.blocks` for `self.blocks[3]`."""
    while isinstance(node, ast.Subscript):
        node = node.value
    return _text(node)


def _before_views(node: ast.expr) -> ast.expr:
    match node:
        case ast.Call(ast.Attribute(inner, method)) if method in _REORDERS:
            return _before_views(inner)
    return node


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "names",
        nargs="*",
        metavar="NAME",
        help="a check or a .py file; by default, those from other exporters",
    )


def main(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    counts = []
    for name in arguments.names or OTHER_EXPORTERS:
        if name.endswith(".py"):
            code = Path(name).read_text(encoding="utf-8")
        elif name not in CHECKS:
            parser.error(f"no check is called {name!r}; see the `list` command")
        else:
            try:
                model = read(ensure_built(CHECKS[name]) / "model.onnx")
            except UnavailableError as error:
                print(f"{name:26}skipped: {error}", flush=True)
                continue
            code = translate(model, name, Options()).code
        counts.append(len(found := signs_in(code)))
        print(f"{name:26}{counts[-1]}", flush=True)
        for sign, examples in found.items():
            print("   ", textwrap.shorten(f"{sign}: {'; '.join(examples)}", 100))
    few = sum(count <= _FEW for count in counts)
    print(f"{few} of {len(counts)} show no more than {_FEW} signs")
    return 0
