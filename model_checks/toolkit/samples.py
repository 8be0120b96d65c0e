"""Sample inputs: pictures, text and sound."""

import numpy as np
import torch
from torch import nn

from model_checks.toolkit.fetch import hub_file, package_dir

PHOTOS = [
    "astronaut.png",
    "chelsea.png",
    "coffee.png",
    "rocket.jpg",
    "motorcycle_left.png",
    "ihc.png",
]
SENTENCES = [
    "The quick brown fox jumps over the lazy dog near the river bank.",
    "Paris is the capital of France.",
    "Readable code is easier to fine-tune, debug and deploy "
    "than an opaque graph of operators.",
    "It rained.",
    "Please send the invoice to Maria before Friday.",
]


def photo(name, height, width):
    """One of scikit-image's bundled photographs, CHW in [0, 1]."""
    from PIL import Image

    image = (
        Image.open(package_dir("skimage") / "data" / name)
        .convert("RGB")
        .resize((width, height))
    )
    return torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous() / 255


def photos(batch, height, width, first=0):
    return torch.stack(
        [photo(PHOTOS[(first + i) % len(PHOTOS)], height, width) for i in range(batch)]
    )


def imagenet(batch, height, width, first=0):
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[
        ..., None, None
    ]
    return (photos(batch, height, width, first) - mean) / std


def scenery(batch, height, width):
    """Blotches at several scales in [0, 1], for checks that install no photographs."""
    grids = [torch.rand(batch, 3, cells, cells) for cells in (3, 9, 27)]
    layers = [
        nn.functional.interpolate(g, (height, width), mode="bilinear") for g in grids
    ]
    return torch.stack(layers).mean(dim=0)


def text_feeds(repo, token_types=True):
    """Two padded batches, of 2 and 3 sentences."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(hub_file(repo, "tokenizer.json")))
    pad = "[PAD]" if tokenizer.token_to_id("[PAD]") is not None else "<pad>"
    tokenizer.enable_padding(pad_id=tokenizer.token_to_id(pad), pad_token=pad)
    fields = {"input_ids": "ids", "attention_mask": "attention_mask"}
    if token_types:
        fields["token_type_ids"] = "type_ids"
    batches = [
        tokenizer.encode_batch(texts) for texts in (SENTENCES[:2], SENTENCES[2:])
    ]
    return [
        {k: torch.tensor([getattr(e, f) for e in batch]) for k, f in fields.items()}
        for batch in batches
    ]


def token_feeds(vocab, shapes, last=None):
    """Random tokens. Each row has more padding than the one before, of `last`."""
    feeds = []
    for batch, length in shapes:
        lengths = length - 3 * torch.arange(batch)[:, None]
        ids = torch.randint(3, vocab - 2, (batch, length))
        if last is not None:
            ids[torch.arange(length) >= lengths - 1] = last
        feeds.append(
            {
                "input_ids": ids,
                "attention_mask": (torch.arange(length) < lengths).long(),
            }
        )
    return feeds


def vowel(samples, rate, pitch):
    """Harmonics under three formants; quiet, or a speech detector would saturate."""
    t = torch.arange(samples) / rate
    f = torch.arange(pitch, rate / 2, pitch)[:, None]
    gain = sum(
        g / (1 + ((f - c) / 90) ** 2) for c, g in [(700, 1), (1200, 0.5), (2600, 0.2)]
    )
    wave = (gain * torch.sin(2 * torch.pi * f * t)).sum(0)
    return 0.03 * wave / wave.abs().max() + 0.0003 * torch.randn(samples)
