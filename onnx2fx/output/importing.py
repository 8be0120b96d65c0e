"""Imports generated source that was never written to disk."""

import copyreg
import hashlib
import linecache
import sys
from collections.abc import Collection, Mapping
from functools import partial
from types import CodeType, ModuleType
from typing import Any

import torch
from torch import nn

from onnx2fx.errors import UnsupportedError
from onnx2fx.output.checkpoints import accept_older_keys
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
        for value in vars(module).values():
            own = isinstance(value, type) and value.__module__ == name
            if own and issubclass(value, nn.Module):
                copyreg.pickle(value, partial(_reduce, code))
    return sys.modules[name]


def _reduce(code: str, module: nn.Module) -> tuple[Any, ...]:
    """A pickle holds the source, as no other process could import it by name."""
    return blank_module, (code, type(module).__name__), module.__getstate__()


def blank_module(code: str, class_name: str) -> nn.Module:
    """Users' pickles call this: keep its place, its name and its parameters."""
    cls: type[nn.Module] = getattr(import_source(code), class_name)
    return cls.__new__(cls)


def instantiate(code: str, tensors: Mapping[str, Stored]) -> nn.Module:
    with torch.device("meta"):
        model: nn.Module = import_source(code).Model()
    state = {name: stored.copy() for name, stored in tensors.items()}
    model.load_state_dict(state, assign=True)
    accept_older_keys(model, tensors)
    return model.eval()


def train_layers(model: nn.Module, names: Collection[str]) -> None:
    """Put these layers in training mode. An edited model may lack some of them."""
    for name, layer in model.named_modules():
        if name in names:
            layer.train()
