"""YOLO object detectors."""

import sys

import onnx
import torch
from torch import nn

from model_checks.comparisons import (
    rows_in_any_order,
)
from model_checks.expectations import (
    at_most,
    fixed,
    fused,
)
from model_checks.registry import Origin, check
from model_checks.toolkit.export import IMAGE, export, positional
from model_checks.toolkit.fetch import package_dir
from model_checks.toolkit.imports import skip_init, stub
from model_checks.toolkit.samples import (
    photos,
)
from model_checks.toolkit.weights import calibrate

ULTRALYTICS = Origin("ultralytics", "random", packages="ultralytics==8.4.190")
YOLOV5 = Origin(
    "yolov5, a packaging of ultralytics/yolov5",
    "random",
    packages="yolov5==7.0.14 ultralytics==8.4.190",
)

ANCHORS = fixed("the anchors", 40**2 + 20**2 + 10**2)


def has_nms(generated):
    ops = {node.op_type for node in onnx.load(generated.source).graph.node}
    return None if "NonMaxSuppression" in ops else "the export has no NonMaxSuppression"


@check("yolov5nu", ULTRALYTICS, config="yolov5n.yaml")
@check("yolov8n", ULTRALYTICS, at_most(230), ANCHORS, config="yolov8n.yaml")
@check(
    "yolov8n_nms",
    ULTRALYTICS,
    has_nms,
    compare=rows_in_any_order,
    config="yolov8n.yaml",
    nms=True,
    conf=0.1,
)
@check(
    "yolov10n",
    ULTRALYTICS,
    fused,
    compare=rows_in_any_order,
    config="yolov10n.yaml",
    nms=False,
)
@check("yolo11n_dynamic", ULTRALYTICS, fused, config="yolo11n.yaml", dynamic=True)
@check("yolo11x", ULTRALYTICS, fused, config="yolo11x.yaml")
@check("yolo12n", ULTRALYTICS, fused, config="yolo12n.yaml")
@check("yolo12m", ULTRALYTICS, fused, config="yolo12m.yaml")
@check("yolo12x", ULTRALYTICS, fused, config="yolo12x.yaml")
def yolo(path, config, dynamic=False, **options):
    """By ultralytics' exporter, without onnxslim. nms=False selects the TopK head."""
    from ultralytics import YOLO

    detector = YOLO(config)
    for name, m in detector.model.model[-1].named_modules():
        if isinstance(m, nn.Conv2d) and m.bias is not None:  # the end of a head branch
            nn.init.kaiming_normal_(m.weight, nonlinearity="linear")
            nn.init.normal_(m.bias, -3.0 if "cv3" in name else 1.0, 0.3)
    calibrate(detector.model, photos(6, 320, 320))
    detector.model.pt_path = str(path.with_suffix(".pt"))  # the export goes beside it
    detector.export(
        format="onnx", imgsz=320, opset=17, dynamic=dynamic, simplify=False, **options
    )
    other_size = [{"images": photos(2, 256, 384, 1)}] if dynamic else []
    return [{"images": photos(1, 320, 320)}, *other_size]


@check("yolov5s", YOLOV5)
def yolov5s(path):
    """The classic anchor-based model."""
    skip_init("yolov5")
    stub("pandas", "seaborn", "pkg_resources", "yolov5.utils.downloads")
    sys.modules["pkg_resources"].parse_version = torch.torch_version.TorchVersion
    from yolov5.models.yolo import DetectionModel

    net = calibrate(
        DetectionModel(package_dir("yolov5") / "models/yolov5s.yaml"),
        photos(6, 320, 320),
    ).fuse()
    head = net.model[-1]
    # As its export.py sets them.
    head.export, head.inplace, head.dynamic = True, False, True
    feeds = [{"images": photos(1, 320, 320)}, {"images": photos(2, 256, 384, 1)}]
    return export(path, net, feeds, ["output0"], positional, IMAGE)
