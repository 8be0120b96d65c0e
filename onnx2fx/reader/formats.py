"""Loads any of ONNX's file formats, and says what a file is if it is none of them."""

import re
import stat
from pathlib import Path

import onnx
from google.protobuf import json_format, text_format
from google.protobuf.message import DecodeError

from onnx2fx.errors import InvalidModelError
from onnx2fx.reader import limits
from onnx2fx.reader.extent import Extent
from onnx2fx.reader.wire import load_without_weights

LFS_POINTER = b"version https://git-lfs"
_HEAD = 4096
_EXPORT = "export the model with torch.onnx.export first"
_DOWNLOAD = "download the model again, from a direct link to the file"

# Text is known by how it starts, since people give it any extension.
_BLANK = rb"(?:\xef\xbb\xbf)?(?:\s|#[^\n]*\n)*+"
_KEYS = rb"(?:ir_?version|opset_?import|producer_?name|graph)"
_TEXT_FORMATS = {
    "ONNX text": rb"<\s*(?:\w+\s*:[^>]*)?" + _KEYS + rb"\s*:",
    "JSON": rb'\{.*"' + _KEYS + rb'"\s*:',
    "protobuf text": _KEYS + rb"\s*[:{]",
}
_TEXT_SUFFIXES = {
    **dict.fromkeys((".onnxtxt", ".onnxtext"), "ONNX text"),
    **dict.fromkeys((".onnxjson", ".json"), "JSON"),
    **dict.fromkeys((".txtpb", ".textproto", ".prototxt", ".pbtxt"), "protobuf text"),
}
_IMPOSTORS = {
    LFS_POINTER: "a Git LFS pointer; run `git lfs pull` to fetch the model",
    _BLANK + rb"(?i:<(?:!doctype|html|head|body|meta|script|!--|\?xml))": (
        f"an HTML or XML page; {_DOWNLOAD}"
    ),
    rb"PK\x03\x04.*?(?:\.pkl|/data/|/version|archive_format)": (
        f"a PyTorch file; {_EXPORT}"
    ),
    rb"\x80[\x02-\x05]": f"a PyTorch or other pickle file; {_EXPORT}",
    rb'....\0\0\0\0\{\s*["}]': f"a safetensors file, with weights only; {_EXPORT}",
    rb"..\0\0ORTM": "onnxruntime's .ort format; use the .onnx file it was made from",
    rb"..\0\0TFL3": "a TensorFlow Lite model; convert it to ONNX first",
    rb"\x89HDF": "an HDF5 (Keras) file; convert it to ONNX first",
    rb"GGUF": "a GGUF file; use an ONNX export of the model",
    rb"PK\x03\x04|\x1f\x8b": "a compressed archive; unpack it first",
}


def load_file(path: Path) -> tuple[onnx.ModelProto, dict[str, Extent]]:
    """The model, and the places of the large tensors that were left in the file."""
    try:
        return _load(path)
    except FileNotFoundError as error:
        cause = "the link's target is missing" if path.is_symlink() else "no such file"
        raise InvalidModelError(f"{cause}; check the path") from error
    except OSError as error:
        raise InvalidModelError(
            f"can't read the file ({error.strerror}); check its path and permissions"
        ) from error


def _load(path: Path) -> tuple[onnx.ModelProto, dict[str, Extent]]:
    # Checked first, because opening a pipe would wait for ever.
    if not stat.S_ISREG(path.stat().st_mode):
        kind = "a folder" if path.is_dir() else "not a regular file"
        raise InvalidModelError(f"this is {kind}; give the path of one ONNX file")
    with path.open("rb") as file:
        head = file.read(_HEAD)
    if not head:
        raise InvalidModelError("the file is empty; download or export the model again")
    for pattern, what in _IMPOSTORS.items():
        if re.match(pattern, head, re.DOTALL):
            raise InvalidModelError(f"this is not an ONNX model but {what}")
    if name := _text_format(path, head):
        return _parse_text(path.read_bytes(), name), {}
    try:
        return load_without_weights(path)
    except DecodeError as error:
        if "depth" in str(error).lower():
            raise limits.too_deep() from error
        # Writers start with the IR version.
        cause = "cut short or damaged" if head[0] == 0x08 else "not an ONNX model"
        raise InvalidModelError(
            f"the file is {cause}; download or export the model again"
        ) from error


def _text_format(path: Path, head: bytes) -> str | None:
    if head[0] == 0x08:
        return None
    for name, pattern in _TEXT_FORMATS.items():
        if re.match(_BLANK + pattern, head, re.DOTALL | re.IGNORECASE):
            return name
    return _TEXT_SUFFIXES.get(path.suffix.lower())


def _parse_text(data: bytes, name: str) -> onnx.ModelProto:
    try:
        text = data.decode("utf-8-sig")
        _check_nesting(text)
        if name == "ONNX text":
            return onnx.parser.parse_model(text)
        if name == "JSON":
            return json_format.Parse(text, onnx.ModelProto())
        return text_format.Parse(text, onnx.ModelProto())
    except (
        onnx.parser.ParseError,
        json_format.ParseError,
        text_format.ParseError,
        DecodeError,
        ValueError,  # these last three come from onnx's C++ number parsing, too
        IndexError,
        RuntimeError,
    ) as error:
        said = error.args[0] if error.args else ""  # onnx's parser gives bytes
        said = said.decode(errors="replace") if isinstance(said, bytes) else str(error)
        reason = " ".join(said.split())[:300]
        raise InvalidModelError(
            f"this is not a valid model in the {name} format ({reason}); "
            "correct it, or save the model as a binary .onnx file"
        ) from error


def _check_nesting(text: str) -> None:
    """The text parsers recurse, and onnx's would overflow the C stack."""
    depth = 0
    for match in re.finditer(r'"(?:[^"\\]|\\.)*+"?|#[^\n]*|[{(}\)]', text, re.DOTALL):
        depth = max(0, depth + (match[0] in ("{", "(")) - (match[0] in ("}", ")")))
        if depth > 4 * limits.MAX_SUBGRAPH_DEPTH:
            raise limits.too_deep()
