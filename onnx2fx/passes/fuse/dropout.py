"""Dropout of whole channels or samples, which PyTorch's exporters spell out."""

import torch
from torch import nn

from onnx2fx.ir.builder import active
from onnx2fx.ir.layer import Layer
from onnx2fx.ir.nodes import op_name
from onnx2fx.ir.values import Tensor, call, call_layer
from onnx2fx.passes.edit import used_once, wrap
from onnx2fx.passes.engine import Rules
from onnx2fx.passes.pattern import Call

RULES = Rules()


@RULES.add(lambda draw, keep, dtype: Call("lt", (draw, keep)).to(dtype) / keep)
def dropout_mask(draw: Tensor, keep: float, root: Tensor) -> Tensor | None:
    if op_name(draw.node) != "rand_like" or not used_once(draw) or not 0 < keep < 1:
        return None
    like = wrap(draw.node.args[0])
    dtype = {} if like.dtype == root.dtype else {"dtype": root.dtype}
    ones = call(torch.ones_like, like, **dtype).like(root)
    active().notes = active().notes.copy(random=True)
    return call_layer(Layer(nn.Dropout, {"p": round(1 - keep, 7)}, training=True), ones)
