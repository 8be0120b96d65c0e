"""Depth from one image."""

import sys
from unittest import mock

from torch import nn

from model_checks.expectations import (
    at_most,
)
from model_checks.registry import Origin, check
from model_checks.toolkit.export import IMAGE, export
from model_checks.toolkit.fetch import pretrained
from model_checks.toolkit.samples import (
    imagenet,
    photos,
)
from model_checks.toolkit.weights import kaiming, randomise

DEPTH_ANYTHING = Origin("Depth-Anything-v2, transformers", "pretrained backbone")
DPT = Origin("DPT-DINOv2, transformers", "pretrained backbone")
DEPTH_PRO = Origin("Depth Pro, transformers", "random", "reduced")


def with_dinov2_small(cls, config_cls, **config):
    """The pretrained DINOv2-small backbone under a random neck and head."""
    import transformers as tf

    repo = "facebook/dinov2-small"
    backbone = pretrained(
        tf.Dinov2Config, repo, out_indices=[3, 6, 9, 12], reshape_hidden_states=False
    )
    net = cls(
        config_cls(
            backbone_config=backbone, neck_hidden_sizes=[48, 96, 192, 384], **config
        )
    )
    kaiming(net)
    randomise(net)
    last = [m for m in net.head.modules() if isinstance(m, nn.Conv2d)][-1]
    last.weight.abs_()  # or the final ReLU can zero the whole depth map
    net.backbone = pretrained(tf.Dinov2Backbone, repo, config=backbone)
    return net


@check("depth_anything_v2_small", DEPTH_ANYTHING, at_most(430))
def depth_anything_v2_small(path):
    import transformers as tf

    net = with_dinov2_small(tf.DepthAnythingForDepthEstimation, tf.DepthAnythingConfig)
    feeds = [
        {"pixel_values": imagenet(1, 196, 252)},
        {"pixel_values": imagenet(2, 224, 168, 1)},
    ]
    # The head's int(patch_height * patch_size) would freeze the output's size.
    with mock.patch.object(
        sys.modules[type(net).__module__], "int", lambda size: size, create=True
    ):
        return export(path, net, feeds, ["predicted_depth"], axes=IMAGE)


@check("dpt_dinov2_small", DPT)
def dpt_dinov2_small(path):
    import transformers as tf

    net = with_dinov2_small(tf.DPTForDepthEstimation, tf.DPTConfig, add_projection=True)
    feeds = [
        {"pixel_values": imagenet(1, 196, 252)},
        {"pixel_values": imagenet(2, 224, 168, 1)},
    ]
    return export(path, net, feeds, ["predicted_depth"], axes=IMAGE)


@check("depth_pro_small", DEPTH_PRO)
def depth_pro_small(path):
    """Three 4-layer, 64-wide ViTs on 128-pixel patches, in place of ViT-L on 384."""
    import transformers as tf

    vit = {
        "model_type": "dinov2",
        "hidden_size": 64,
        "num_hidden_layers": 4,
        "num_attention_heads": 2,
    }
    vit |= {"image_size": 128, "patch_size": 16, "use_mask_token": False}
    config = tf.DepthProConfig(
        patch_size=128,
        fusion_hidden_size=32,
        intermediate_hook_ids=[2, 1],
        intermediate_feature_dims=[32, 32],
        scaled_images_feature_dims=[64, 64, 32],
        merge_padding_value=1,
        use_fov_model=True,
        **{f"{part}_model_config": dict(vit) for part in ("image", "patch", "fov")},
    )
    net = tf.DepthProForDepthEstimation(config)
    kaiming(net)
    # Or the final ReLU can zero the whole depth map.
    randomise(net).head.layers[-2].weight.abs_()
    # Tracing freezes the batch in a Split.
    feeds = [{"pixel_values": photos(1, 512, 512) * 2 - 1}]
    return export(path, net, feeds, ["predicted_depth", "field_of_view"])
