"""Operators that torch lacks, at a detector's sizes, and their native twins."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import onnx
import torch
from onnx import helper


@dataclass(frozen=True)
class Case:
    op: str
    inputs: list[np.ndarray]
    constants: list[np.ndarray]  # the node's further operands
    attributes: dict[str, Any]
    native: Callable  # of the inputs; it gives the node's first output

    @property
    def feed(self) -> dict[str, np.ndarray]:
        return {f"x{i}": x for i, x in enumerate(self.inputs)}

    def model(self) -> onnx.ModelProto:
        inputs = [
            helper.make_tensor_value_info(
                name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape
            )
            for name, x in self.feed.items()
        ]
        constants = [
            onnx.numpy_helper.from_array(x, f"c{i}")
            for i, x in enumerate(self.constants)
        ]
        names = ["y", "indices"] if self.op == "TopK" else ["y"]
        operands = [each.name for each in (*inputs, *constants)]
        node = helper.make_node(self.op, operands, names, **self.attributes)
        outputs = [helper.make_empty_tensor_value_info("y")]
        graph = helper.make_graph([node], self.op, inputs, outputs, constants)
        opsets = [helper.make_opsetid("", 18)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=9)


class Native(torch.nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.forward = CASES[name]().native


def _top_k(count: int, k: int) -> Case:
    scores = np.random.default_rng(0).standard_normal((1, count), np.float32)
    return Case("TopK", [scores], [np.int64([k])], {}, lambda x: x.topk(k).values)


def _suppression(count: int, objects: int, iou: float) -> Case:
    def native(boxes: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        from torchvision.ops import nms

        kept = nms(boxes[0], scores[0, 0], iou)
        return torch.nn.functional.pad(kept[:, None], (2, 0))

    scores = np.random.default_rng(0).permutation(count).astype(np.float32) / count
    inputs = [_boxes(count, objects)[None], scores[None, None]]
    constants = [np.int64([count]), np.float32([iou])]
    return Case("NonMaxSuppression", inputs, constants, {}, native)


def _roi_align(count: int, stride: int, size: int, samples: int) -> Case:
    def native(x: torch.Tensor, boxes: torch.Tensor, _: torch.Tensor) -> torch.Tensor:
        from torchvision.ops import roi_align

        return roi_align(x, [boxes], size, 1 / stride, samples, aligned=True)

    shape = 1, 256, 800 // stride, 1088 // stride
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    attributes = {"output_height": size, "output_width": size}
    attributes |= {"sampling_ratio": samples, "spatial_scale": 1 / stride}
    inputs = [x, _boxes(count, count), np.zeros(count, np.int64)]
    return Case("RoiAlign", inputs, [], attributes, native)


def _boxes(count: int, objects: int) -> np.ndarray:
    """Corners of boxes that are scattered about some objects in an image."""
    random = np.random.default_rng(1)
    which = random.integers(objects, size=count)
    sides = np.exp(random.uniform(np.log(32), np.log(320), (objects, 2)))[which]
    centres = random.uniform(100, 700, (objects, 2))[which]
    centres += sides * random.normal(0, 0.08, (count, 2))
    sides *= np.exp(random.normal(0, 0.1, (count, 2)))
    return np.hstack([centres - sides / 2, centres + sides / 2]).astype(np.float32)


# Faster R-CNN's and Mask R-CNN's sizes for an image of 800 by 1088, and YOLO's for 640.
CASES: dict[str, Callable[[], Case]] = {
    "TopK, 1,000 of 163,200": partial(_top_k, 163_200, 1000),
    "TopK, 300 of 8,400": partial(_top_k, 8400, 300),
    "NonMaxSuppression, 4,000 proposals": partial(_suppression, 4000, 400, 0.7),
    "NonMaxSuppression, 1,000 proposals": partial(_suppression, 1000, 100, 0.7),
    "NonMaxSuppression, 300 boxes on 20 objects": partial(_suppression, 300, 20, 0.5),
    "RoiAlign, 1,000 boxes to 7 by 7": partial(_roi_align, 1000, 8, 7, 2),
    "RoiAlign, 100 boxes to 14 by 14": partial(_roi_align, 100, 4, 14, 2),
    "RoiAlign, 300 boxes, adaptive sampling": partial(_roi_align, 300, 16, 7, 0),
}
