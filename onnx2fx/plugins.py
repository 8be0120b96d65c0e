"""Imports the files and modules that register custom operators."""

import hashlib
import importlib
import linecache
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType

from onnx2fx.errors import UsageError

Spec = str | os.PathLike[str]
_IMPORTED: dict[Path, bytes] = {}  # a file is imported again once it is edited


def load_plugins(specs: Iterable[Spec]) -> None:
    """Import each Python file or module, once. Every process must do this itself."""
    for spec in specs:
        text = os.fspath(spec)
        try:
            if text.endswith(".py") or Path(text).name != text or text is not spec:
                _import_file(Path(text).resolve())
            else:
                _import_from(Path.cwd(), text)
        except Exception as error:
            reason = f"{type(error).__name__}: {error}"
            raise UsageError(f"can't load plugin {text!r} ({reason})") from error


def _import_file(path: Path) -> None:
    source = path.read_bytes()
    identity = hashlib.sha256(os.fsencode(path)).hexdigest()[:16]
    module = ModuleType(f"onnx2fx_plugin_{identity}")
    if _IMPORTED.get(path) == source:
        return
    module.__file__ = str(path)
    linecache.cache.pop(module.__file__, None)
    sys.modules[module.__name__] = module
    sys.path.append(str(path.parent))
    try:
        exec(compile(source, module.__file__, "exec", dont_inherit=True), vars(module))
        _IMPORTED[path] = source
    finally:
        sys.path.remove(str(path.parent))


def _import_from(folder: Path, name: str) -> None:
    """Import an installed module, or else one in `folder`."""
    sys.path.append(str(folder))
    try:
        importlib.invalidate_caches()
        importlib.import_module(name)
    finally:
        sys.path.pop()
