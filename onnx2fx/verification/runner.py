"""Loads and runs the module under test."""

import os
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from importlib.util import decode_source
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from onnx2fx.errors import Error, UsageError
from onnx2fx.output.keywords import optional_keywords
from onnx2fx.verification.oracle import Feeds, to_torch


class ModuleError(Error):
    """The module under test raised an exception, or broke the rules of a call."""


@dataclass(frozen=True)
class Runner:
    module: nn.Module
    code: str
    device: torch.device
    optional: Sequence[str] = ()  # the model's inputs that have a default

    def keywords(self, feeds: Feeds) -> dict[str, str]:
        """What `forward` calls the optional inputs. An older file has none of them."""
        required = [name for name in feeds if name not in self.optional]
        names = optional_keywords(self.module, required)
        return dict(zip(self.optional, names, strict=False))

    def run(
        self,
        feeds: Feeds,
        hook: AbstractContextManager[Any] | None = None,
        autograd: bool = False,
    ) -> list[Any]:
        """The outputs, on the CPU."""
        values = {name: _moved(to_torch(x), self.device) for name, x in feeds.items()}
        passed = dict(values)
        keywords = {
            self.keywords(feeds).get(name, name): values.pop(name)
            for name in self.optional
            if name in values
        }
        # TensorFloat-32, cuDNN's default, is too coarse for the tolerance.
        exact = torch.backends.cudnn.flags(enabled=True, allow_tf32=False)
        precision = exact if self.device.type == "cuda" else nullcontext()
        try:
            with torch.set_grad_enabled(autograd), precision, hook or nullcontext():
                result = self.module(*values.values(), **keywords)
        except Exception as error:
            forward = getattr(type(self.module).forward, "__code__", None)
            reason = _explain(error, forward.co_filename if forward else "")
            raise ModuleError(f"the module raised {reason}") from error
        for name, value in passed.items():
            if not _is_intact(value, to_torch(feeds[name])):
                raise ModuleError(f"the module overwrote its input {name!r}")
        results = result if isinstance(result, tuple) else [result]
        return [_moved(each, torch.device("cpu")) for each in results]

    def run_with_autograd(self, feeds: Feeds) -> None:
        """As in training. No backward pass follows, so nothing is kept for one."""
        forget = torch.autograd.graph.saved_tensors_hooks(lambda x: None, lambda x: x)
        self.run(feeds, forget, autograd=True)


def _moved(value: Any, device: torch.device) -> Any:
    if isinstance(value, list | tuple):
        return [_moved(item, device) for item in value]
    return value.detach().to(device) if torch.is_tensor(value) else value


def _is_intact(value: Any, original: Any) -> bool:
    if isinstance(original, list):
        return len(value) == len(original) and all(map(_is_intact, value, original))
    if original is None or not original.numel():
        return True
    # As bytes, so that NaN equals itself.
    a, b = (x.detach().cpu().flatten().view(torch.uint8) for x in (value, original))
    return bool(value.shape == original.shape) and torch.equal(a, b)


def usable_device(device: str | torch.device | None) -> torch.device:
    try:
        probe = torch.zeros(1, device=device or "cpu")
        probe.cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).partition("\n")[0]
        raise UsageError(f"can't use the device {str(device)!r}: {reason}") from error
    return probe.device


def from_file(
    file: str | os.PathLike[str],
    device: torch.device,
    build: Callable[[ModuleType], nn.Module] | None = None,
) -> Runner:
    """Import a generated file from its text, as cached bytecode can be stale.

    `build` takes the place of its `load`.
    """
    path = Path(file).absolute()
    if not path.is_file():
        raise UsageError(f"there is no file {os.fspath(file)}")
    imported = ModuleType(f"onnx2fx_verified_{path.stem}")
    imported.__file__ = str(path)
    sys.modules[imported.__name__] = imported
    sys.path.append(str(path.parent))  # an edit may import a file beside it
    try:
        code = decode_source(path.read_bytes())
        exec(compile(code, path, "exec"), vars(imported))
        module = build(imported) if build else imported.load(device=device)
        return Runner(module, code, device)
    except Exception as error:
        reason = _explain(error, str(path))
        raise ModuleError(f"can't load {os.fspath(file)}: {reason}") from error
    finally:
        sys.path.remove(str(path.parent))


def _explain(error: Exception, filename: str) -> str:
    """The exception, and the last line of the module's own file that led to it."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if frame.filename == filename]
    place = f"\n  at line {own[-1].lineno}: {own[-1].line}" if own else ""
    return f"{type(error).__name__}: {error}{place}"
