"""Stable Diffusion XL."""

import torch

from model_checks.expectations import (
    at_most,
    fused,
)
from model_checks.registry import Origin, check
from model_checks.toolkit.export import BATCH, IMAGE, TEXT, export
from model_checks.toolkit.samples import (
    photos,
)
from model_checks.toolkit.weights import randomise

DIFFUSERS = "diffusers==0.43.0 importlib-metadata==10.2.0 zipp==4.1.2"
VAE = Origin("SDXL VAE, diffusers", "random", packages=DIFFUSERS)
UNET = Origin("SDXL UNet, diffusers", "random", "reduced", DIFFUSERS)

# 2.6 GB, so the exporter writes each weight to a file of its own.
HALF_WIDTH = {
    "width": 160,
    "groups": 32,
    "heads": 5,
    "text": 1024,
    "pooled": 640,
    "time": 128,
}


@check("sdxl_vae_encoder", VAE, fused, half="encoder")
@check("sdxl_vae_encoder_nofold", VAE, fused, half="encoder", fold=False)
@check("sdxl_vae_decoder", VAE, at_most(230), fused, half="decoder")
@check("sdxl_vae_decoder_nofold", VAE, at_most(230), fused, half="decoder", fold=False)
def sdxl_vae(path, half, fold=True):
    from diffusers import AutoencoderKL

    vae = AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 4,
        up_block_types=["UpDecoderBlock2D"] * 4,
        block_out_channels=[128, 256, 512, 512],
        layers_per_block=2,
        latent_channels=4,
        sample_size=1024,
        scaling_factor=0.13025,
    )
    if half == "encoder":
        feeds = [
            {"sample": photos(1, 64, 64) * 2 - 1},
            {"sample": photos(2, 48, 80, 1) * 2 - 1},
        ]
        output, call = (
            "latent_parameters",
            lambda m, sample: m.encode(sample).latent_dist.parameters,
        )
    else:
        feeds = [
            {"latent_sample": torch.randn(1, 4, 8, 8)},
            {"latent_sample": torch.randn(2, 4, 6, 10)},
        ]
        output, call = "sample", lambda m, latent_sample: m.decode(latent_sample).sample
    return export(
        path, randomise(vae), feeds, [output], call, IMAGE, do_constant_folding=fold
    )


@check("sdxl_unet_small", UNET, at_most(500))
@check("sdxl_unet_half", UNET, at_most(500), **HALF_WIDTH)
def sdxl_unet(path, width=32, groups=8, heads=1, text=192, pooled=128, time=32):
    """SDXL's full topology, with 70 transformer blocks. Its real width is 320."""
    from diffusers import UNet2DConditionModel

    net = UNet2DConditionModel(
        down_block_types=[
            "DownBlock2D",
            "CrossAttnDownBlock2D",
            "CrossAttnDownBlock2D",
        ],
        up_block_types=["CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"],
        block_out_channels=[width, 2 * width, 4 * width],
        norm_num_groups=groups,
        transformer_layers_per_block=[1, 2, 10],
        attention_head_dim=[heads, 2 * heads, 4 * heads],
        cross_attention_dim=text,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=time,
        projection_class_embeddings_input_dim=pooled + 6 * time,
    )
    feeds = [
        {
            "sample": torch.randn(batch, 4, h, w),
            "timestep": torch.tensor([step]),
            "encoder_hidden_states": torch.randn(batch, tokens, text),
            "text_embeds": torch.randn(batch, pooled),
            "time_ids": torch.tensor([[8.0 * h, 8 * w, 0, 0, 8 * h, 8 * w]] * batch),
        }
        for batch, h, w, tokens, step in [
            (2, 16, 16, 77, 999.0),
            (1, 24, 16, 20, 250.0),
        ]
    ]
    axes = {
        "sample": IMAGE,
        "encoder_hidden_states": TEXT,
        "text_embeds": BATCH,
        "time_ids": BATCH,
    }

    def call(m, sample, timestep, encoder_hidden_states, **added):
        return m(
            sample, timestep, encoder_hidden_states, added_cond_kwargs=added
        ).sample

    return export(path, randomise(net), feeds, ["out_sample"], call, axes)
