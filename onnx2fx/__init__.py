"""Turn an ONNX model into readable PyTorch source code.

Only the names in `__all__` are public.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from onnx2fx.errors import Error

if TYPE_CHECKING:
    from onnx2fx import backend
    from onnx2fx.api import convert, load, to_fx
    from onnx2fx.ops.custom import register_op
    from onnx2fx.updating import update
    from onnx2fx.verification import verify

__version__ = "0.2.0"
__all__ = [
    "Error",
    "backend",
    "convert",
    "load",
    "register_op",
    "to_fx",
    "update",
    "verify",
]

# Imported on first use, so that `onnx2fx --help` doesn't wait for torch.
_HOMES = {
    "convert": "api",
    "load": "api",
    "register_op": "ops.custom",
    "to_fx": "api",
    "update": "updating",
    "verify": "verification",
}


def __getattr__(name: str) -> Any:
    if name == "backend":
        return import_module("onnx2fx.backend")
    if name not in _HOMES:
        raise AttributeError(f"module 'onnx2fx' has no attribute {name!r}")
    return getattr(import_module(f"onnx2fx.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
