"""Imports generated source that was never written to disk."""

import hashlib
import linecache
import sys
from collections.abc import Mapping
from types import CodeType, ModuleType

import torch
from torch import nn

from onnx2fx.errors import UnsupportedError
from onnx2fx.reader.stored import Stored


def compiled(code: str, filename: str = "model.py") -> CodeType:
    try:
        return compile(code, filename, "exec", dont_inherit=True)
    except SyntaxError as error:  # Python has limits too, such as 20 nested loops
        raise UnsupportedError(
            f"Python can't compile the generated code ({error.msg}); simplify the model"
        ) from error


def import_source(code: str) -> ModuleType:
    name = f"onnx2fx_generated_{hashlib.sha256(code.encode()).hexdigest()[:16]}"
    if name not in sys.modules:
        module = ModuleType(name)
        module.__file__ = f"{name}.py"
        # Tracebacks, `inspect` and torch.compile all look the source up here.
        lines = code.splitlines(keepends=True)
        linecache.cache[module.__file__] = (len(code), None, lines, module.__file__)
        exec(compiled(code, module.__file__), module.__dict__)
        sys.modules[name] = module
    return sys.modules[name]


def instantiate(code: str, tensors: Mapping[str, Stored]) -> nn.Module:
    with torch.device("meta"):
        model: nn.Module = import_source(code).Model()
    state = {name: stored.copy() for name, stored in tensors.items()}
    model.load_state_dict(state, assign=True)
    return model.eval()
