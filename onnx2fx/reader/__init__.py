"""Stage 1: an ONNX file becomes a sorted graph whose weights are still on disk."""

import copy
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import onnx

from onnx2fx.errors import Error, UsageError, about
from onnx2fx.options import Options
from onnx2fx.reader.external import DataFiles
from onnx2fx.reader.formats import load_file
from onnx2fx.reader.model import Model
from onnx2fx.reader.parse import parse_model
from onnx2fx.reader.protos import all_tensors
from onnx2fx.reader.stored import Stored
from onnx2fx.reader.trim import trim

Source = str | os.PathLike[str] | onnx.ModelProto


def read(source: Source, options: Options | None = None) -> Model:
    """Of the `options`, `fix` and `cut` take effect here."""
    options = options or Options()
    with about(source):
        if isinstance(source, onnx.ModelProto):
            trims = options.fix or options.cut
            proto = copy.deepcopy(source) if trims else source
            return parse(proto, DataFiles(None), options)
        if not isinstance(source, str | os.PathLike):
            raise UsageError(
                "the source must be a path or an onnx.ModelProto, "
                f"not {type(source).__name__}"
            )
        proto, embedded = load_file(Path(source))
        return parse(proto, DataFiles(Path(source).absolute(), embedded), options)


def parse(proto: onnx.ModelProto, files: DataFiles, options: Options) -> Model:
    if not (options.fix or options.cut):
        return parse_model(proto, files)
    # A data file that only dropped tensors are in must not be overwritten either.
    for tensor in filter(files.holds, all_tensors(proto)):
        with suppress(Error):
            files.locate(tensor, tensor.name, 0)
    trimmed = trim(proto, files, options)
    model = parse_model(proto, files)
    graph = replace(model.graph, dropped=trimmed.dropped)
    fixed = frozenset(trimmed.fixed).intersection(graph.constants)
    for name in fixed:  # they are not the file's tensors
        given = graph.constants[name]
        graph.constants[name] = replace(Stored.of(given.read()), narrow=given.narrow)
    return replace(model, graph=graph, options=options, fixed=fixed)
