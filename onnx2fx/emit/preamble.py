"""The top of the generated file: its docstring, imports and metadata."""

import sys
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator

import onnx

from onnx2fx.emit.cache_docs import abridged
from onnx2fx.emit.helpers import Import
from onnx2fx.ir.dims import Dim, Sym
from onnx2fx.ir.info import Info
from onnx2fx.ir.nodes import info, placeholders, results
from onnx2fx.ir.program import Program
from onnx2fx.reader.labels import score_labels
from onnx2fx.reader.metadata import read_metadata
from onnx2fx.reader.model import Graph
from onnx2fx.recover.size_names import is_made_up

_TEXT_WIDTH = 78  # what is left of a line, beside its indentation and quotes

# What the printer itself may name.
IMPORTS = (
    Import("itertools"),
    Import("math"),
    Import("warnings"),
    Import("pathlib", "Path"),
    Import("safetensors.torch", "load_file"),
    Import("torch"),
    Import("torch.nn.functional", alias="F"),
    Import("torch", "Tensor"),
    Import("torch", "nn"),
)


class _Sizes:
    """The file's names for sizes, or else their roles. One name means one size."""

    def __init__(self, program: Program) -> None:
        shapes = (info(node).shape or () for node in placeholders(program.graph))
        given = [dim for shape in shapes for dim in shape if isinstance(dim, Sym)]
        self.names = {d: d.name for d in given if d.name and not is_made_up(d.name)}
        owners: dict[str, object] = {name: name for name in self.names.values()}
        for dim in (dim for dim in given if dim not in self.names):
            # Two sizes that are called `unk__7` are equal; two called `None` aren't.
            key = dim if dim.name in (None, "None") else dim.name
            role = program.size_names.get(dim)
            if role and owners.setdefault(role, key) == key:
                self.names[dim] = role

    def text(self, dim: Dim, label: str) -> str:
        if isinstance(dim, int):
            return str(dim)
        label = "" if is_made_up(label) or len(label) > 40 else label
        return _plain(self.names.get(dim) or label or self._sum(dim)) or "?"

    def _sum(self, dim: Sym) -> str:
        """`past + sequence`, if that is all there is to the size."""
        names = [self.names.get(Sym((term,))) for term in dim.terms]
        return " + ".join(filter(None, names)) if all(names) else ""


def docstring(program: Program, title: str, names: list[str], unused: set[str]) -> str:
    ports, graph = program.model.graph, program.graph
    inputs = zip(
        names, [*ports.inputs, *program.optional], placeholders(graph), strict=True
    )
    types = tuple(map(info, results(graph)))
    outputs = zip(ports.outputs, (types and types[0].parts) or types, strict=True)
    sizes = _Sizes(program)
    sections = {
        "Inputs:": [
            (name, _type(info(n), p.type, sizes) + ", unused" * (name in unused))
            for name, p, n in inputs
        ],
        "Outputs:": [(port.name, _type(t, port.type, sizes)) for port, t in outputs],
    }
    if cache := program.cache:
        sections["Inputs:"] = abridged(
            sections["Inputs:"], cache.inputs, cache.optional
        )
        sections["Outputs:"] = abridged(sections["Outputs:"], cache.outputs, False)
    lines = [f'"""{_plain(title)} as a PyTorch module.', ""]
    for heading, entries in sections.items():
        lines += [heading] * bool(entries)
        lines += [f"    {_plain(name)}: {text}" for name, text in entries]
    return "\n".join([*lines, *_label_lines(ports), '"""'])


def _label_lines(graph: Graph) -> list[str]:
    """What ONNX gives as maps from labels to scores, the module gives as a matrix."""
    labels, lines = score_labels(graph), []
    for name in (port.name for port in graph.outputs if port.name in labels):
        items = (f"'{_plain(x)}'" if isinstance(x, str) else x for x in labels[name])
        listed = ", ".join(map(str, items))
        text = f"The columns of {_plain(name)} are for the labels {listed}."
        lines += ["", *textwrap.wrap(text, 88, break_on_hyphens=False)]
    return lines


def metadata(program: Program) -> list[str]:
    """The statement that defines `METADATA`, if the model has any."""
    entries = []
    for key, value in read_metadata(program.model.proto).items():
        entry = f"{key!r}: {value!r}"
        if len(entry) > _TEXT_WIDTH + 6 and len(pieces := list(_pieces(value))) > 1:
            entry = f"{key!r}: ({' '.join(map(repr, pieces))})"
        entries.append(entry)
    return [f"METADATA = {{{', '.join(entries)}}}"] if entries else []


def _pieces(text: str) -> Iterator[str]:
    """`text` cut to fit on lines: after an item if it is a list, else after a word."""
    start = 0
    while start < len(text):
        piece = text[start : start + _TEXT_WIDTH]
        while len(repr(piece)) > _TEXT_WIDTH + 2:
            piece = piece[:-1]
        if start + len(piece) < len(text):
            cuts = (piece.rpartition(mark) for mark in ("\n", ", ", " ", ","))
            whole = (head + mark for head, mark, _ in cuts)
            piece = next((w for w in whole if len(w) > len(piece) // 2), piece)
        start += len(piece)
        yield piece


def import_lines(imports: Iterable[Import]) -> str:
    """In the order that isort would leave them."""
    groups: tuple[list[str], list[str]] = [], []
    names = defaultdict(list)
    for entry in sorted(imports, key=lambda e: (e.module, e.name or "", e.alias or "")):
        alias = f" as {entry.alias}" if entry.alias else ""
        if entry.name:
            names[entry.module].append(entry.name + alias)
        else:
            groups[_is_third_party(entry.module)].append(
                f"import {entry.module}{alias}"
            )
    for module, listed in names.items():
        groups[_is_third_party(module)].append(
            f"from {module} import {', '.join(listed)}"
        )
    return "\n\n".join("\n".join(group) for group in groups if group)


def _is_third_party(module: str) -> bool:
    return module.partition(".")[0] not in sys.stdlib_module_names


def _type(known: Info, declared: onnx.TypeProto, sizes: _Sizes) -> str:
    text = str(known.dtype or "tensor").removeprefix("torch.")
    if known.shape is None:
        text += "[...]"
    else:
        labels = [dim.dim_param for dim in declared.tensor_type.shape.dim]
        labels = labels if len(labels) == len(known.shape) else [""] * len(known.shape)
        text += f"[{', '.join(map(sizes.text, known.shape, labels))}]"
    for container in reversed(known.containers):
        text = f"list of {text}" if container == "sequence" else f"optional {text}"
    return text


def _plain(text: str) -> str:
    """A model's text, with nothing that could end a string or hide in it."""
    kept = (c if c.isprintable() and c not in '"\\' else "?" for c in text[:200])
    return "".join(kept).strip()
