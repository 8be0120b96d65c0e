"""Makes up other values for the inputs that have a default."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from onnx2fx.reader.model import Graph

_FLOATS = (torch.float16, torch.float32, torch.float64)


def overrides(graph: Graph, names: Sequence[str]) -> Iterator[dict[str, np.ndarray]]:
    """All floats change at once. An integer or a flag changes alone, and a little,
    since the model may reject the new value."""
    defaults = {name: graph.constants[name] for name in names}
    floats = {
        name: (stored.read() * 0.75 + 0.125).numpy()
        for name, stored in defaults.items()
        if stored.dtype in _FLOATS
    }
    if floats:
        yield floats
    for name, stored in defaults.items():
        is_whole = not (stored.dtype.is_floating_point or stored.dtype.is_complex)
        if is_whole and stored.numel and not stored.narrow:
            values = stored.read().numpy()
            for last in _neighbours(name, values):
                changed = values.copy()
                changed.flat[-1] = last
                yield {name: changed}


def _neighbours(name: str, values: np.ndarray) -> list[int]:
    """Of the last number. A mask stays one, and no number changes its sign."""
    last = int(values.flat[-1])
    if values.dtype == bool or (last in (0, 1) and "mask" in name.lower()):
        return [1 - last]
    limits = np.iinfo(values.dtype)
    low, high = (limits.min, -1) if last < 0 else (0, limits.max)
    return [each for each in (last + 1, last - 1) if low <= each <= high]
