"""Names for generated files."""

import keyword
import os
import re
import sys
import unicodedata
from pathlib import Path

_MAX_BYTES = 200  # file systems allow 255, and suffixes need some
_TAKEN = frozenset(
    [
        *sys.stdlib_module_names,
        *keyword.kwlist,
        # What importing a generated file, or starting Python, would pick up instead.
        *"torch safetensors numpy sympy mpmath networkx jinja2 markupsafe".split(),
        *"filelock fsspec typing_extensions functorch torchgen triton tqdm".split(),
        *"onnx onnxruntime onnx2fx sitecustomize usercustomize".split(),
    ]
)
_WINDOWS_DEVICE = re.compile(r"con|prn|aux|nul|com\d|lpt\d", re.IGNORECASE)


def module_name(stem: str) -> str:
    """An importable name that shadows nothing that the generated file imports."""
    # Python normalises the name in an import statement in this way.
    text = unicodedata.normalize("NFKC", readable(stem))
    words = "".join(c if f"_{c}".isidentifier() else " " for c in text).split()
    name = "_".join(words).encode()[:_MAX_BYTES].decode(errors="ignore")
    name = name.strip("_") or "model"
    if not name.isidentifier():
        name = f"model_{name}"
    elif name in _TAKEN or _WINDOWS_DEVICE.fullmatch(name):
        name = f"{name}_model"
    try:
        os.fsencode(name)
    except UnicodeEncodeError:
        return os.fsdecode(name.encode())
    return name


def readable(name: str) -> str:
    """A file's name as text, also where the locale couldn't decode its UTF-8."""
    try:
        return name.encode(errors="surrogateescape").decode(errors="replace")
    except UnicodeEncodeError:
        return name.encode(errors="replace").decode()


def weights_beside(module_path: Path) -> Path:
    return module_path.with_suffix(".safetensors")
