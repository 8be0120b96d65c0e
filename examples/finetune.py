"""Converts MiniLM, adds a head, fine-tunes both, saves them and loads them again.

The made-up task: does the animal come before the vehicle? See docs/training.md.
"""

import importlib
import itertools
import random
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from torch import Tensor, nn

import onnx2fx

REPO = "Xenova/all-MiniLM-L6-v2"
ANIMALS = "cat dog horse sheep fox goat rabbit bear".split()
VEHICLES = "car bus train truck boat bicycle taxi tram".split()
VERBS = "passed followed blocked".split()
STEPS, BATCH = 30, 8


class Classifier(nn.Module):
    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder
        self.head = nn.Linear(384, 2)

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        states = self.encoder(ids, mask, torch.zeros_like(ids))
        weights = mask.unsqueeze(-1)
        return self.head((states * weights).sum(dim=1) / weights.sum(dim=1))


def make_data() -> tuple[Tensor, Tensor, Tensor]:
    """Token ids, attention masks and labels, shuffled."""
    rows = []
    for animal, verb, vehicle in itertools.product(ANIMALS, VERBS, VEHICLES):
        rows.append((f"the {animal} {verb} the {vehicle}", 1))
        rows.append((f"the {vehicle} {verb} the {animal}", 0))
    random.Random(0).shuffle(rows)
    tokenizer = Tokenizer.from_file(hf_hub_download(REPO, "tokenizer.json"))
    tokenizer.enable_padding()
    encoded = tokenizer.encode_batch([text for text, _ in rows])
    return (
        torch.tensor([each.ids for each in encoded]),
        torch.tensor([each.attention_mask for each in encoded]),
        torch.tensor([label for _, label in rows]),
    )


def train(model: Classifier, ids: Tensor, mask: Tensor, labels: Tensor) -> None:
    model.encoder.embeddings.requires_grad_(False)
    groups = [
        {"params": model.encoder.parameters(), "lr": 1e-4},
        {"params": model.head.parameters(), "lr": 1e-3},
    ]
    optimizer = torch.optim.AdamW(groups, fused=True)
    model.train()
    for batch in torch.arange(STEPS * BATCH).split(BATCH):
        loss = F.cross_entropy(model(ids[batch], mask[batch]), labels[batch])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


@torch.no_grad()
def evaluate(model: Classifier, ids: Tensor, mask: Tensor, labels: Tensor) -> float:
    return F.cross_entropy(model.eval()(ids, mask), labels).item()


def main(folder: Path) -> None:
    source = hf_hub_download(REPO, "onnx/model.onnx")
    onnx2fx.convert(source, folder, name="minilm")
    sys.path.insert(0, str(folder))
    minilm = importlib.import_module("minilm")

    torch.manual_seed(0)
    model = Classifier(minilm.load())
    data = make_data()
    held_out = [column[-64:] for column in data]
    before = evaluate(model, *held_out)
    train(model, *data)
    after = evaluate(model, *held_out)
    print(f"Loss on held-out sentences: {before:.3f} before, {after:.3f} after")
    if not after < before / 4:
        sys.exit("The loss didn't fall enough.")

    save_file(model.encoder.state_dict(), folder / "tuned.safetensors")
    save_file(model.head.state_dict(), folder / "head.safetensors")
    again = Classifier(minilm.load(folder / "tuned.safetensors"))
    again.head.load_state_dict(load_file(folder / "head.safetensors"))
    if abs(evaluate(again, *held_out) - after) > 1e-5:
        sys.exit("The reloaded model differs.")
    print(f"Reloaded from {folder}, with the same loss")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "build/finetune"))
