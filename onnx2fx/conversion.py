"""Converts one model to files: what the command line and `convert` share."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from onnx2fx import pipeline, plugins
from onnx2fx.errors import OutputError, about
from onnx2fx.ops.registry import CUSTOM
from onnx2fx.options import Options
from onnx2fx.output.generated_files import GeneratedFiles
from onnx2fx.output.importing import compiled
from onnx2fx.output.origin import origin
from onnx2fx.output.paths import readable
from onnx2fx.output.staging import clean_up
from onnx2fx.output.weights import Progress, holds_tensors
from onnx2fx.reader import Source, read
from onnx2fx.reader.model import Model


@dataclass(frozen=True)
class Conversion:
    written: bool  # False if the files that were there are kept
    warnings: list[str]


def title(source: Source) -> str:
    """What the generated docstring calls the model."""
    if isinstance(source, str | os.PathLike):
        return readable(Path(source).name)
    return "model.onnx"


def convert_to(
    source: Source,
    module_path: Path,
    options: Options,
    force: bool = False,
    progress: Progress | None = None,
) -> Conversion:
    plugins.load_plugins(options.plugin)
    with about(source):
        model, files = read(source, options), GeneratedFiles(module_path, force)
        _protect_source(source, model, files)
        found = files.stamp()
        clean_up(module_path)
        custom_ops = any((n.domain, n.op) in CUSTOM for n in model.graph.all_nodes())
        entries = origin(source, model, title(source), options, custom_ops)
        # Only translating again shows the warnings, or what a plugin now prints.
        settled = found and not custom_ops and "warnings" not in found
        if found and settled and entries.items() <= found.items():
            return Conversion(False, [])
        translation = pipeline.translate(model, title(source), options)
        if translation.warnings:
            entries["warnings"] = str(len(translation.warnings))
        if files.holds(translation.code, entries):
            return Conversion(False, translation.warnings)
        if (
            found
            and _differs_only_in_release(found, entries)
            and not holds_tensors(files.weights, translation.tensors)
        ):
            return Conversion(False, [*translation.warnings, _kept(files, found)])
        compiled(translation.code)  # never write what can't be imported
        files.write(translation, entries, progress)
        return Conversion(True, translation.warnings)


def _differs_only_in_release(old: Mapping[str, str], new: Mapping[str, str]) -> bool:
    same = all(old.get(key) == new[key] for key in ("source", "options"))
    return same and old.get("version") != new["version"]


def _kept(files: GeneratedFiles, stamp: Mapping[str, str]) -> str:
    return (
        f"{files.module} is kept as onnx2fx {stamp.get('version')} wrote it. A newer "
        "form exists, but checkpoints of this one wouldn't fit it; write it elsewhere, "
        "or overwrite this one with --force (force=True in Python)"
    )


def _protect_source(source: Source, model: Model, files: GeneratedFiles) -> None:
    """External data is often called model.safetensors. Not even --force replaces it."""
    inputs = {extent.path for extent in model.external}
    if isinstance(source, str | os.PathLike):
        inputs.add(Path(source))
    for output in filter(os.path.exists, (files.module, files.weights)):
        if any(map(output.samefile, inputs)):
            raise OutputError(f"{output} is part of the model itself; write elsewhere")
