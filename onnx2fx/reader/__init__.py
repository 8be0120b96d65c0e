"""Stage 1: an ONNX file becomes a sorted graph whose weights are still on disk."""

import os
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from onnx2fx.errors import InvalidModelError
from onnx2fx.reader.external import DataFiles
from onnx2fx.reader.model import Model
from onnx2fx.reader.parse import parse_model
from onnx2fx.reader.wire import load_without_weights

Source = str | os.PathLike[str] | onnx.ModelProto


def read(source: Source) -> Model:
    if isinstance(source, onnx.ModelProto):
        return parse_model(source, DataFiles(None))
    path = Path(source)
    try:
        proto, embedded = load_without_weights(path)
    except OSError as error:
        raise InvalidModelError(f"can't read the file: {error.strerror}") from error
    except (DecodeError, ValueError) as error:
        raise InvalidModelError("not an ONNX file, or cut short") from error
    return parse_model(proto, DataFiles(path, embedded))
