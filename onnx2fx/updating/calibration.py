"""What a statically quantised file keeps of its calibration."""

from collections.abc import Iterator

import torch

from onnx2fx.reader.model import Graph


def calibration_warnings(graph: Graph) -> list[str]:
    if not any(node.op == "QuantizeLinear" for node in graph.all_nodes()):
        return []
    limits = "".join(f", so {limit}" for limit in list(_output_limits(graph))[:1])
    return [
        f"the activations keep the ranges that they were calibrated for{limits}; "
        "measure the new file on your own data"
    ]


def _output_limits(graph: Graph) -> Iterator[str]:
    """Training moves the scores most, and those of a new head have no such range."""
    outputs = {port.name for port in graph.outputs}
    for node in graph.nodes:
        if node.op != "DequantizeLinear" or outputs.isdisjoint(node.outputs):
            continue
        match [graph.constants.get(name) for name in node.inputs[1:]]:
            case [scale, zero] if scale and zero and scale.numel == zero.numel == 1:
                if zero.dtype in (torch.int8, torch.uint8) and not zero.narrow:
                    codes, step = torch.iinfo(zero.dtype), float(scale.read())
                    low, high = (
                        (code - int(zero.read())) * step
                        for code in (codes.min, codes.max)
                    )
                    yield f"{node.outputs[0]!r} is clipped to [{low:.3g}, {high:.3g}]"
