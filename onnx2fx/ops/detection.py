"""Operators on boxes."""

import torch

from onnx2fx.errors import InvalidModelError
from onnx2fx.ir.coerce import Operand
from onnx2fx.ir.values import Tensor, call
from onnx2fx.ops.registry import op
from onnx2fx.ops.windows import per_axis, settings
from onnx2fx.reader.model import Node
from onnx2fx.runtime import detection, suppression


@op("RoiAlign", since=10)
def roi_align(
    x: Tensor,
    rois: Tensor,
    batch_indices: Tensor,
    *,
    coordinate_transformation_mode: str | None = None,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    node: Node,
) -> Tensor:
    usual = "half_pixel" if node.opset >= 16 else "output_half_pixel"
    coordinates = coordinate_transformation_mode or usual
    if coordinates not in ("half_pixel", "output_half_pixel"):
        raise InvalidModelError(
            f"coordinate_transformation_mode can't be {coordinates!r}"
        )
    if mode not in ("avg", "max"):
        raise InvalidModelError(f"mode can't be {mode!r}")
    size = per_axis("the output's size", (output_height, output_width), 2, least=1)
    options = settings(
        spatial_scale=(spatial_scale, 1),
        sampling_ratio=(max(sampling_ratio, 0), 0),
        aligned=(coordinates == "half_pixel", False),
        mode=(mode, "avg"),
    )
    y = call(detection.roi_align, x, rois, batch_indices, size, **options)
    return y.typed(x.dtype, (rois.dim_at(0), x.dim_at(1), *size))


@op("MaxRoiPool")
def max_roi_pool(
    x: Tensor,
    rois: Tensor,
    *,
    pooled_shape: tuple[int, ...],
    spatial_scale: float = 1.0,
) -> Tensor:
    size = per_axis("pooled_shape", pooled_shape, 2, least=1)
    options = settings(spatial_scale=(spatial_scale, 1))
    y = call(detection.max_roi_pool, x, rois, size, **options)
    return y.typed(x.dtype, (rois.dim_at(0), x.dim_at(1), *size))


@op("NonMaxSuppression", since=10)
def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    max_output_boxes_per_class: Operand = 0,
    iou_threshold: Operand = 0.0,
    score_threshold: Operand | None = None,
    *,
    center_point_box: int = 0,
) -> Tensor:
    options = settings(
        limit=(max_output_boxes_per_class, 0),
        iou_threshold=(iou_threshold, 0),
        score_threshold=(score_threshold, None),
        centered=(bool(center_point_box), False),
    )
    y = call(suppression.non_max_suppression, boxes, scores, **options)
    return y.typed(torch.int64, (None, 3))
