"""What a conversion was made from, as the stamp records it."""

import itertools
import os
import re
from collections.abc import Iterable, MutableSequence
from pathlib import Path
from typing import Any

import onnx
import xxhash
from google.protobuf.message import Message

import onnx2fx
from onnx2fx.options import Options
from onnx2fx.output.stamp import new_hash
from onnx2fx.reader import Source
from onnx2fx.reader.extent import Extent
from onnx2fx.reader.model import Model

_CHUNK = 2**20


def origin(
    source: Source, model: Model, title: str, options: Options, custom_ops: bool
) -> dict[str, str]:
    chosen = options.stamp_words()
    digest = new_hash(f"{title}\0".encode())
    if isinstance(source, onnx.ModelProto):
        _add_message(digest, source)
    else:
        path = Path(source)
        _add_extents(digest, [Extent(path, 0, path.stat().st_size), *model.external])
    return {
        "version": onnx2fx.__version__,
        "options": " ".join(sorted(chosen + ["plugin"] * custom_ops)) or "none",
        "source": digest.hexdigest(),
    }


def is_source_of(
    module: str | os.PathLike[str], source: Source, model: Model, title: str
) -> bool:
    """False only if the module's stamp shows otherwise. A proto has no file's hash."""
    code = Path(module).read_text("utf-8", errors="replace")
    stamped = re.findall(r"^# source: (\w+)$", code, re.MULTILINE)
    if not stamped or isinstance(source, onnx.ModelProto):
        return True
    return stamped[-1:] == [origin(source, model, title, Options(), False)["source"]]


def _add_extents(digest: xxhash.xxh3_128, extents: Iterable[Extent]) -> None:
    buffers = itertools.repeat(memoryview(bytearray(_CHUNK)))
    for extent in extents:
        for chunk in extent.chunks(buffers):
            digest.update(chunk)


def _add_message(digest: xxhash.xxh3_128, value: Any) -> None:
    """Field by field, because protobuf can't serialise a model over 2 GB."""
    if not isinstance(value, Message):
        digest.update(ascii(value).encode())
    elif isinstance(value, onnx.TensorProto) and value.HasField("raw_data"):
        digest.update(ascii((value.name, value.data_type, list(value.dims))).encode())
        digest.update(value.raw_data)
    elif isinstance(value, onnx.ModelProto | onnx.GraphProto):
        for field, content in value.ListFields():
            for item in content if isinstance(content, MutableSequence) else [content]:
                digest.update(f"\0{field.name}\0".encode())
                _add_message(digest, item)
    else:
        digest.update(value.SerializeToString(deterministic=True))
