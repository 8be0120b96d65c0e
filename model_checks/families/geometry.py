"""Optical flow, keypoints and poses."""

import collections
import sys
from unittest import mock

import torch
from torch import nn

from model_checks.comparisons import (
    rows_in_any_order,
)
from model_checks.registry import Origin, check
from model_checks.toolkit.export import BATCH, IMAGE, export, positional
from model_checks.toolkit.fetch import package_dir
from model_checks.toolkit.imports import skip_init, stub
from model_checks.toolkit.samples import (
    imagenet,
    photo,
    photos,
)
from model_checks.toolkit.weights import calibrate, randomise

GMFLOW = Origin(
    "GMFlow, ptlflow",
    "random",
    packages="ptlflow==0.4.2 lightning==2.6.6 lightning-utilities==0.15.3 "
    "torchmetrics==1.9.0 einops==0.8.2 loguru==0.8.0",
)
XFEAT = Origin("XFeat, kornia", "random", packages="kornia==0.9.2 kornia-rs==0.2.0")
RTMW = Origin(
    "RTMPose and RTMW (2D, for RTMW3D), mmpose",
    "random",
    "stand-in",
    "mmpose==1.3.2 mmengine==0.10.7 mmcv-lite==2.2.0 addict==2.4.0 yapf==0.43.0 "
    "termcolor==3.4.0 platformdirs==4.16.0 six==1.17.0",
)


@check("gmflow", GMFLOW)
@check("gmflow_refine", GMFLOW, refine=True)
def gmflow(path, refine=False):
    skip_init("ptlflow", "ptlflow.models")
    from ptlflow.models.gmflow import matching
    from ptlflow.models.gmflow.gmflow import GMFlow, GMFlowWithRefinement

    net = randomise(GMFlowWithRefinement() if refine else GMFlow())
    for m in net.transformer.modules():
        if isinstance(m, nn.LayerNorm):
            # Softer matching; a near-argmax one amplifies rounding noise.
            m.weight.mul_(0.2)
    net.backbone.conv2.weight.mul_(0.3)

    def pair(batch, height, width):
        views = [
            photo(f"motorcycle_{side}.png", height, width) for side in ("left", "right")
        ]
        return {
            "image0": torch.stack(views[:batch]),
            "image1": torch.stack(views[::-1][:batch]),
        }

    def call(m, image0, image1):
        return m({"images": torch.stack([image0, image1], 1)})["flows"][:, 0]

    def roll(x, shifts, dims):  # the exporter's own roll needs constant shifts
        for shift, dim in zip(shifts, dims, strict=True):
            before = (slice(None),) * dim
            x = torch.cat(
                [x[(*before, slice(-shift, None))], x[(*before, slice(None, -shift))]],
                dim,
            )
        return x

    def normalize_coords(coords, h, w):  # ptlflow's would freeze h and w in a constant
        centre = (torch.stack([torch.as_tensor(w), torch.as_tensor(h)]) - 1) / 2.0
        return (coords - centre) / centre

    # Smaller images would shift the finer windows by 1, which torch specialises on.
    more = 64 * refine
    feeds = [pair(1, 64 + more, 96 + more), pair(2, 96 + more, 128 + more)]
    with (
        mock.patch("torch.roll", roll),
        mock.patch.object(matching, "normalize_coords", normalize_coords),
    ):
        return export(path, net, feeds, ["flow"], call, IMAGE)


@check("xfeat", XFEAT)
@check("xfeat_sparse", XFEAT, compare=rows_in_any_order, sparse=True)
def xfeat(path, sparse=False):
    """The dense backbone, or the whole detector with NMS and descriptor sampling."""
    from kornia.feature.xfeat import XFeat

    net = XFeat(top_k=64, detection_threshold=0.02).eval()

    def unfold(x, ws):  # Tensor.unfold only exports for known sizes
        b, c, h, w = x.shape
        x = x.reshape(b, c, h // ws, ws, w // ws, ws).permute(0, 1, 3, 5, 2, 4)
        return x.reshape(b, c * ws * ws, h // ws, w // ws)

    net.net._unfold2d = unfold
    calibrate(net.net, photos(6, 128, 160))
    feeds = [{"images": photos(1, 128, 160)}, {"images": photos(2, 96, 192, 1)}]
    if not sparse:
        return export(
            path,
            net.net,
            feeds,
            ["features", "keypoints", "heatmap"],
            positional,
            IMAGE,
        )

    def nms(x, threshold, kernel_size):  # kornia's would freeze the number of keypoints
        peaks = x == nn.functional.max_pool2d(x, kernel_size, 1, kernel_size // 2)
        return (peaks & (x > threshold))[0, 0].nonzero().flip(-1)[None]

    net._nms = nms
    outputs = ["keypoints", "scores", "descriptors"]
    return export(
        path,
        net,
        feeds[:1],
        outputs,
        lambda m, images: tuple(m.detectAndCompute(images)[0].values()),
    )


@check(
    "rtmpose_m",
    RTMW,
    config="body_2d_keypoint/rtmpose/coco/rtmpose-m_8xb256-420e_coco-256x192.py",
)
@check(
    "rtmw_m",
    RTMW,
    config="wholebody_2d_keypoint/rtmpose/cocktail14/"
    "rtmw-m_8xb1024-270e_cocktail14-256x192.py",
)
def rtmpose(path, config):
    stub("xtcocotools", "xtcocotools.coco", "xtcocotools.cocoeval", "xtcocotools.mask")
    stub("munkres", "mmdet", "mmdet.utils", "mmcv.ops")
    skip_init("mmpose.models.heads.transformer_heads")
    sys.modules["mmpose.models.heads.transformer_heads"].EDPoseHead = None
    from mmengine import Config, DefaultScope
    from mmpose.models import build_backbone, build_head, build_neck

    DefaultScope.get_instance("zoo", scope_name="mmpose")
    parts = Config.fromfile(package_dir("mmpose") / ".mim/configs" / config).model
    parts.backbone.pop("_scope_", None)  # mmpose has its own copy of mmdet's CSPNeXt
    parts.backbone.pop("init_cfg")  # a checkpoint URL
    builders = {"backbone": build_backbone, "neck": build_neck, "head": build_head}
    for part in (parts.backbone, parts.get("neck", {})):
        part["norm_cfg"] = {"type": "BN"}
    net = nn.Sequential(
        collections.OrderedDict(
            (k, make(parts[k])) for k, make in builders.items() if k in parts
        )
    )
    calibrate(net, imagenet(6, 256, 192))
    feeds = [{"input": imagenet(1, 256, 192)}, {"input": imagenet(2, 256, 192, 1)}]
    return export(path, net, feeds, ["simcc_x", "simcc_y"], positional, BATCH)
