"""Stage 1: an ONNX file becomes a sorted graph whose weights are still on disk."""

import os
from pathlib import Path

import onnx

from onnx2fx.errors import UsageError, about
from onnx2fx.reader.external import DataFiles
from onnx2fx.reader.formats import load_file
from onnx2fx.reader.model import Model
from onnx2fx.reader.parse import parse_model

Source = str | os.PathLike[str] | onnx.ModelProto


def read(source: Source) -> Model:
    with about(source):
        if isinstance(source, onnx.ModelProto):
            return parse_model(source, DataFiles(None))
        if not isinstance(source, str | os.PathLike):
            raise UsageError(
                "the source must be a path or an onnx.ModelProto, "
                f"not {type(source).__name__}"
            )
        proto, embedded = load_file(Path(source))
        return parse_model(proto, DataFiles(Path(source).absolute(), embedded))
