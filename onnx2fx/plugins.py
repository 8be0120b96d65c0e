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


def fingerprint() -> str:
    """A hash of how the custom operators would print; empty if there are none."""
    registry = sys.modules.get("onnx2fx.ops.registry")
    if not getattr(registry, "CUSTOM", None):
        return ""
    from onnx2fx.codegen.custom import registered_sources

    return hashlib.sha256(registered_sources().encode()).hexdigest()


def _import_file(path: Path) -> None:
    source = path.read_bytes()
    # Named by its contents too, so that a file is imported again once it is edited.
    identity = hashlib.sha256(os.fsencode(path) + source).hexdigest()[:16]
    module = ModuleType(f"onnx2fx_plugin_{identity}")
    if module.__name__ in sys.modules:
        return
    module.__file__ = str(path)
    linecache.cache.pop(module.__file__, None)
    sys.modules[module.__name__] = module
    sys.path.append(str(path.parent))
    try:
        exec(compile(source, module.__file__, "exec", dont_inherit=True), vars(module))
    except BaseException:
        del sys.modules[module.__name__]
        raise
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
