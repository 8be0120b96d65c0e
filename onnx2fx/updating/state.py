"""A trained state dict, whose tensors are read only when needed."""

import json
import os
import re
import struct
from collections.abc import Collection, Mapping
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from onnx2fx.errors import UnsupportedError, UsageError
from onnx2fx.output.weights import TYPE_CODES
from onnx2fx.reader.extent import Extent
from onnx2fx.reader.recipes import Recipe, Source

Weights = str | os.PathLike[str] | Mapping[str, torch.Tensor]
State = dict[str, Recipe]

_DTYPES = {code: dtype for dtype, code in TYPE_CODES.items()}
_ADAPTER = re.compile(r"(^|\.)(lora_\w+|base_layer|ia3_l|modules_to_save)(\.|$)")


def read_state(weights: Weights) -> State:
    if isinstance(weights, Mapping):
        return {key: _given(key, value) for key, value in weights.items()}
    if not isinstance(weights, str | os.PathLike):
        raise UsageError(
            "the weights must be a path or a state dict, "
            f"not {type(weights).__name__}; for a module, pass its state_dict()"
        )
    path = Path(weights).absolute()
    if not path.is_file():
        raise UsageError(f"there is no file {os.fspath(weights)}")
    try:
        # It checks the header. For torch, it would also reserve the whole file's size.
        with safe_open(path, "np"):
            pass
    except (SafetensorError, OSError) as error:
        raise UsageError(
            f"can't read {os.fspath(weights)} as safetensors ({error}); "
            "save the state dict with safetensors.torch.save_file"
        ) from error
    # The library maps the file, and so would hold all that has been read of it.
    with path.open("rb") as file:
        (size,) = struct.unpack("<Q", file.read(8))
        header = json.loads(file.read(size))
    header.pop("__metadata__", None)
    state: State = {}
    for key, entry in header.items():
        start, end = entry["data_offsets"]
        extent = Extent(path, 8 + size + start, end - start)
        if entry["dtype"] not in _DTYPES:
            raise UnsupportedError(f"tensor {key!r} has the type {entry['dtype']}")
        state[key] = at(extent, _DTYPES[entry["dtype"]], tuple(entry["shape"]), key)
    return state


def at(extent: Extent, dtype: torch.dtype, shape: tuple[int, ...], name: str) -> Source:
    def read() -> torch.Tensor:
        if not extent.length:
            return torch.empty(shape, dtype=dtype, device="cpu")
        return extent.read().view(dtype).reshape(shape)

    return Source(dtype, shape, name, read, extent)


def _given(key: str, value: object) -> Source:
    if not isinstance(value, torch.Tensor) or value.is_meta:
        raise UsageError(
            f"entry {key!r} of the weights is not a tensor with data; "
            "pass the module's state_dict() alone"
        )
    read = partial(value.detach().to, "cpu")
    return Source(value.dtype, tuple(value.shape), key, read)


def check_keys(given: Collection[str], wanted: Collection[str]) -> None:
    missing = [key for key in wanted if key not in given]
    extra = [key for key in given if key not in wanted]
    if adapters := list(filter(_ADAPTER.search, extra)):
        raise UnsupportedError(
            f"{_some(adapters)} belongs to an adapter, which the file has no place "
            "for; merge it first, as with PEFT's merge_and_unload()"
        )
    wrapped = (key for key in extra if missing and key.endswith(f".{missing[0]}"))
    if found := next(wrapped, None):
        raise UnsupportedError(
            f"the weights have {found!r} in place of {missing[0]!r}; "
            "save the state dict of the generated module, not of one that wraps it"
        )
    if missing:
        others = f", and have {_some(extra)} instead" if extra else ""
        raise UnsupportedError(
            f"the weights lack {_some(missing)}{others}; save the module's whole "
            "state dict. The file keeps its layers, so none can be taken away"
        )
    if extra:
        raise UnsupportedError(
            f"the file has no place for {_some(extra)}, as it keeps its layers; leave "
            "out what was added to the module, or export it with torch.onnx.export"
        )


def _some(keys: list[str]) -> str:
    return f"tensor {keys[0]!r}" + f" (and {len(keys) - 1} more)" * (len(keys) > 1)
