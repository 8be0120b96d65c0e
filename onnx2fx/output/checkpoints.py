"""Lets a loaded module take the checkpoints that an older release's module wrote."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from onnx2fx.ir.coerce import MAX_LITERAL_ITEMS
from onnx2fx.reader.origins import MERGED
from onnx2fx.reader.recipes import Permute, Reshape, Source
from onnx2fx.reader.stored import Stored
from onnx2fx.recover.paths import QUANTISED, original_path

_SCALES = (".scale", ".zero_point")


@dataclass(frozen=True)
class OlderKeys:
    """A hook of `load_state_dict`. Users' pickles name it: keep it and its fields."""

    # For a key, the file's names for its tensor, which a layer has taken as its own.
    aliases: dict[str, list[str]]
    # What older releases wrote into the code, so that no training has changed it.
    literals: dict[str, torch.Tensor]
    transposed: tuple[str, ...] = ()  # the keys whose alias has the other layout
    flattened: tuple[str, ...] = ()  # the buffers that had spare axes

    def __call__(
        self, module: nn.Module, state: dict[str, Any], prefix: str, *_: Any
    ) -> None:
        present, moved = module.state_dict(), dict[str, torch.Tensor]()
        for key, names in self.aliases.items():
            found = [prefix + name for name in names if prefix + name in state]
            if found and key in present and prefix + key not in state:
                value, shape = state[found[0]], present[key].shape
                moved[found[0]] = value  # it may fill a tied layer too
                value = value.T if key in self.transposed else value
                if value.numel() == 1:  # one scale, where the layer has one per channel
                    value = value.flatten().repeat(shape.numel())
                state[prefix + key] = value.reshape(shape)
        for key in [key for key in state if key.removeprefix(prefix) not in present]:
            if key in moved or _repeats_codes(state[key], moved.values()):
                del state[key]
        for key in state.keys() & {prefix + key for key in self.flattened}:
            state[key] = state[key].flatten()
        missing = {key for key in present if prefix + key not in state}
        if missing <= self.literals.keys():  # or else it is only part of a checkpoint
            for key in missing:
                state[prefix + key] = self.literals[key].to(present[key], copy=True)


def drop_merged_suffixes(
    module: nn.Module, state: dict[str, Any], prefix: str, *_: Any
) -> None:
    """A hook of `load_state_dict`. Users' pickles name it: keep it."""
    present = module.state_dict()
    for key in [key for key in state if key.startswith(prefix)]:
        own = key.removeprefix(prefix)
        if own in present:
            continue
        if (new := prefix + MERGED.sub("", own)) not in state:
            state[new] = state.pop(key)
        elif not state[key].numel():  # an output that one branch leaves empty
            del state[key]


def find_moved_buffers(
    module: nn.Module, state: dict[str, Any], prefix: str, *_: Any
) -> None:
    """A hook of `load_state_dict`. Users' pickles name it: keep it.

    A fixed table whose made-up name has changed is known by its values.
    """
    present = module.state_dict()
    strays = [
        key
        for key, value in state.items()
        if key.startswith(prefix) and key.removeprefix(prefix) not in present
        if isinstance(value, torch.Tensor) and not value.is_meta
    ]
    for name, own in module.named_buffers():
        if prefix + name in state or own.is_meta:
            continue
        alike = (key for key in strays if state[key].dtype == own.dtype)
        if old := next((k for k in alike if own.equal(state[k].to(own))), None):
            state[prefix + name] = state.pop(old)
            strays.remove(old)


def accept_older_keys(module: nn.Module, tensors: Mapping[str, Stored]) -> None:
    recipes = (data.recipe for data in tensors.values())
    if any(isinstance(r, Source) and MERGED.search(r.name) for r in recipes):
        module.register_load_state_dict_pre_hook(drop_merged_suffixes)
    aliases, literals = {}, {}
    for key, data in tensors.items():
        path = original_path(data) or ()
        is_codes = QUANTISED.search(data.name) or data.dtype == torch.uint8
        is_quantised = is_codes or key.endswith(_SCALES)
        if not data.loose and not is_quantised:
            continue
        names = [".".join(path), "_".join(path)] if path else []  # the second is flat
        fits = is_quantised or data.numel in data.shape
        if names and fits and tensors.keys().isdisjoint(names):
            aliases[key] = names
        named = data.initializer and len(path) > 1
        if data.loose and data.numel <= MAX_LITERAL_ITEMS and not named:
            literals[key] = data.copy()
    flipped = [key for key in aliases if _is_transposed(tensors[key])]
    for key, data in tensors.items():
        if data.former:
            aliases.setdefault(key, []).extend(_with_suffix(key, tensors))
            # A matrix that an embedding shares with a head was left as the file has it.
            is_shared = key.replace(".", "_") != data.name.replace(".", "_")
            flipped += [key] * (is_shared and data.learned and _is_transposed(data))
    flat = tuple(key for key, data in tensors.items() if _is_flattened(data))
    for key in flat:  # 0.1.0 had no better name for rotary frequencies
        older = key.removesuffix("inv_freq") + "table"
        if key.endswith("inv_freq") and older not in tensors:
            aliases.setdefault(key, []).append(older)
    for key in tensors:  # and took sinusoids with a row for padding to be learned
        older = key.removesuffix("table") + "embedding.weight"
        if key.rpartition(".")[2] == "table" and older not in tensors:
            aliases.setdefault(key, []).append(older)
    if aliases or literals or flat:
        hook = OlderKeys(aliases, literals, (*flipped,), flat)
        module.register_load_state_dict_pre_hook(hook)
    if any(not (data.learned or original_path(data)) for data in tensors.values()):
        module.register_load_state_dict_pre_hook(find_moved_buffers)


def _with_suffix(key: str, tensors: Mapping[str, Stored]) -> list[str]:
    """The file's name, or else the slot of a layer that was named after its weight."""
    layer, _, slot = key.rpartition(".")
    former, weight = tensors[key].former, tensors.get(f"{layer}.weight", tensors[key])
    holder = weight.former.rpartition(".")[0]
    names = [former, f"{holder}.{slot}"]
    return [*names, former.replace(".", "_"), f"{holder.replace('.', '_')}.{slot}"]


def _repeats_codes(value: Any, others: Iterable[torch.Tensor]) -> bool:
    """Whether it is a copy of packed codes, as a small tied embedding had."""
    if not isinstance(value, torch.Tensor) or value.dtype != torch.uint8:
        return False
    return any(torch.equal(value.flatten(), other.flatten()) for other in others)


def _is_flattened(data: Stored) -> bool:
    return data.is_buffer and isinstance(data.recipe, Reshape) and len(data.shape) == 1


def _is_transposed(data: Stored) -> bool:
    return isinstance(data.recipe, Permute) and data.recipe.order == (1, 0)
