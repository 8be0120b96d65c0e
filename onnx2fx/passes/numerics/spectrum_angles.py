"""Settles the phase of a frequency bin whose imaginary part is exactly zero.

ONNX has no atan2, so exporters write a phase as `atan(imag / real)`, plus pi where
`imag > 0` and minus pi elsewhere if `real < 0`. Such a model works in onnxruntime
because its transform leaves rounding noise where PyTorch's leaves exact zeros.
"""

from collections.abc import Callable
from typing import Any

from torch import fx

from onnx2fx.ir.nodes import op_name
from onnx2fx.ir.notes import notes
from onnx2fx.ir.ops import Trait, has
from onnx2fx.ir.values import Tensor, call
from onnx2fx.passes.edit import Editor, before
from onnx2fx.runtime.signal import detach_empty_bins

_TINY = 1e-30


def guard_phases(graph: fx.Graph) -> None:
    spectra: dict[fx.Node, None] = {}
    with Editor(graph).activate():
        for node in [node for node in graph.nodes if _is_phase(node)]:
            imag = node.all_input_nodes[0].all_input_nodes[0]
            # An empty bin's 0 / 0 would spread NaN through the model.
            _follow_with(node, lambda phase: phase.nan_to_num())
            spectrum = _before_views(imag)
            spectra[spectrum] = None
            if _is_noisy(_before_views(spectrum.args[0])):
                # Either sign is within that noise; this one gives torch.angle's +pi.
                _follow_with(imag, lambda x: x + _TINY)
        for spectrum in spectra:
            _follow_with(spectrum, lambda x: call(detach_empty_bins, x))


def _follow_with(node: fx.Node, step: Callable[[Tensor], Tensor]) -> None:
    users = list(node.users)
    with before(node.next, owner=node):
        new = step(Tensor(node)).like(Tensor(node)).node
    notes(new).values, notes(node).values = notes(node).values, ()
    for user in users:
        user.replace_input_with(node, new)


def _is_noisy(transform: fx.Node) -> bool:
    """Only for a power of two is the first bin exactly real in onnxruntime too."""
    length = transform.kwargs.get("n_fft")
    return isinstance(length, int) and length.bit_count() > 1


def _is_phase(node: fx.Node) -> bool:
    ratio: Any = node.args[0] if op_name(node) == "atan" else None
    if op_name(ratio) != "truediv":
        return False
    imag, real = map(_before_views, ratio.args)
    return imag is real and op_name(real) == "view_as_real"


def _before_views(value: Any) -> Any:
    while has(value, Trait.VIEW | Trait.SPLIT):
        value = value.args[0]
    return value
