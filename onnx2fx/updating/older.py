"""Finds the recipes of a module that another release printed.

It has no record of them, but its original weights lie beside it. Each of those is a
tensor of today's conversion or of the file, maybe with its axes in another order.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from onnx2fx.errors import OutputError, UnsupportedError
from onnx2fx.output import stamp
from onnx2fx.output.chunks import as_bytes
from onnx2fx.output.paths import weights_beside
from onnx2fx.pipeline import Translation
from onnx2fx.reader.model import Model
from onnx2fx.reader.recipes import Recipe
from onnx2fx.reader.stored import Stored
from onnx2fx.updating.claims import Claim, same_bits, tag
from onnx2fx.updating.module import Generated
from onnx2fx.updating.state import State, check_keys, read_state
from onnx2fx.updating.tiles import pieces

_MAX_AXES = 5  # whose every order is tried
_ADVICE = (
    "give it back its original values, or convert the model again and copy the "
    "trained tensors to the new keys"
)


@dataclass(frozen=True)
class _Match:
    key: str  # in today's conversion; empty for a tensor that only the file has
    stored: Stored
    layouts: tuple[Recipe, ...]  # each gives the original


def claims(
    model: Model, made: Translation, module: Generated, state: State, doubts: list[str]
) -> list[Claim]:
    originals = _originals(module)
    check_keys(state, originals)
    originals = {k: v for k, v in originals.items() if "num_batches_tracked" not in k}
    today = [
        Claim(k, s.recipe, s.recipe, made.uses[k]) for k, s in made.tensors.items()
    ]
    current = _Index(list(made.tensors.items()))
    graphs = model.graph.walk()
    in_file = _Index([("", s) for g in graphs for s in g.constants.values()])
    found = {k: current.matches(v) or in_file.matches(v) for k, v in originals.items()}
    chosen = _choose(found)
    if not module.is_older or not all(found.values()):
        doubts.append(f"{module.path} may have been generated from another model")
    result = []
    for key, original in originals.items():
        plain = Claim(key, original, state[key])
        if original.shape == state[key].shape:
            plain.examine()
            if not plain.changed:
                continue
        if not found[key]:
            reason = "no tensor there has its original values"
            other = f"pass the ONNX file that {module.path} was generated from"
            raise plain.refusal(reason, _ADVICE if module.is_older else other)
        if key not in chosen:
            names = ", ".join(repr(m.stored.name) for m in found[key][:3])
            raise plain.refusal(
                f"several tensors had its values, such as {names}", _ADVICE
            )
        if len(found[key]) > 1:
            doubts.append(f"several tensors had the values of {key!r}")
        for match in chosen[key]:
            if len(match.layouts) > 1:
                doubts.append(f"tensor {key!r} was equal to its own transpose")
            result.append(
                Claim(
                    key, match.layouts[0], state[key], made.uses.get(match.key, set())
                )
            )
    # What the old module left alone stays, even if it shares a tensor with the rest.
    taken = {m.key for claim in result for m in chosen[claim.key]}
    direct = {tag(s) for c in result if not chosen[c.key][0].key for s in c.sources}
    others = [
        c
        for c in today
        if c.key not in taken and direct.isdisjoint(map(tag, c.sources))
    ]
    return result + others


def _originals(module: Generated) -> State:
    path = weights_beside(module.path)
    try:
        stamp.weights_hash(path)
    except (OutputError, OSError) as error:
        cause = f"was printed by onnx2fx {module.version}"
        if not module.is_older:
            cause = "is not what this model converts to"
        raise UnsupportedError(
            f"{module.path} {cause}, so only its original weights can show where each "
            f"tensor belongs, but {path} doesn't hold them; put them back, or have "
            "that release convert the model again, and pass yours with --weights"
        ) from error
    return read_state(path)


class _Index:
    """Tensors by a sum of their bits, which no change of layout alters."""

    def __init__(self, tensors: list[tuple[str, Stored]]) -> None:
        self._by_size: defaultdict[int, list[tuple[str, Stored]]] = defaultdict(list)
        for key, stored in tensors:
            self._by_size[stored.numel].append((key, stored))
        self._sums: dict[tuple[Stored, torch.dtype], int] = {}

    def matches(self, original: Recipe) -> list[_Match]:
        total, dtype, found = _sum(original), original.dtype, []
        for key, stored in self._by_size[math.prod(original.shape)]:
            if stored.dtype != dtype and not (
                stored.dtype.is_floating_point and dtype.is_floating_point
            ):
                continue
            if (stored, dtype) not in self._sums:
                self._sums[stored, dtype] = _sum(stored.cast(dtype).recipe)
            if self._sums[stored, dtype] == total:
                layouts = _layouts(stored.cast(dtype), original.shape)
                if same := tuple(each for each in layouts if _equal(each, original)):
                    found.append(_Match(key, stored, same))
        return found


def _sum(recipe: Recipe) -> int:
    if not math.prod(recipe.shape):
        return 0
    kind = {1: torch.int8, 2: torch.int16}.get(recipe.dtype.itemsize, torch.int32)
    return sum(int(as_bytes(tile).view(kind).sum()) for (tile,) in pieces(recipe))


def _equal(a: Recipe, b: Recipe) -> bool:
    return all(itertools.starmap(same_bits, pieces(a, b)))


def _layouts(stored: Stored, shape: tuple[int, ...]) -> Iterator[Recipe]:
    """The layout that it has comes first."""
    long = stored.reshaped([size for size in stored.shape if size != 1])
    yield stored.reshaped(shape).recipe
    if len(long.shape) <= _MAX_AXES:
        for order in list(itertools.permutations(range(len(long.shape))))[1:]:
            turned = long.permuted(order)
            if list(turned.shape) == [size for size in shape if size != 1]:
                yield turned.reshaped(shape).recipe


def _choose(found: dict[str, list[_Match]]) -> dict[str, list[_Match]]:
    """Among equal tensors, such as zeros, names and sibling tensors decide."""
    chosen = {key: matches for key, matches in found.items() if len(matches) == 1}
    layers = {_layer(key): _layer(m.key) for key, [m] in chosen.items() if "." in key}
    rivals: defaultdict[Stored, int] = defaultdict(int)
    for match in itertools.chain(*found.values()):
        rivals[match.stored] += 1
    for key, matches in found.items():
        if len(matches) < 2:
            continue
        slot = key.rpartition(".")[2]
        sibling = f"{layers.get(_layer(key))}.{slot}"
        for fitting in (
            [m for m in matches if m.key == sibling],
            [m for m in matches if m.stored.name == key and m.stored.is_named],
            [m for m in matches if m.key == key],
        ):
            if len(fitting) == 1:
                chosen[key] = fitting
                break
        else:
            # One parameter then, where today's conversion has one for each use.
            recipes = {m.stored.recipe for m in matches}
            if len(recipes) == 1 and all(rivals[m.stored] == 1 for m in matches):
                chosen[key] = matches
    return chosen


def _layer(key: str) -> str:
    return key.rpartition(".")[0]
