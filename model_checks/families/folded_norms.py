"""`--batch-norm`: a ResNet with folded norms, trained beside its original."""

import copy
import tempfile
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch import nn

from model_checks.comparisons import TOLERANCE
from model_checks.expectations import Generated
from model_checks.registry import Origin, check
from model_checks.toolkit.digits import accuracy_after_training, training_images
from model_checks.toolkit.export import BATCH, export, positional
from model_checks.toolkit.fetch import hub_file, package_dir
from model_checks.toolkit.runtime import distance

REPO = "timm/resnet18.a1_in1k"
RESNET18 = Origin(
    f"{REPO}, with a new head", "pretrained", packages="scikit-learn==1.9.1"
)
_MARGIN = 0.05  # of accuracy, for the spread between runs


def learns_like_the_original(generated: Generated) -> str | None:
    import onnx2fx  # the environment that runs the recipes lacks it

    source, saved = generated.source, np.load(generated.source.with_name("digits.npz"))
    table, original = saved["table"], saved["accuracy"].item()
    images = training_images(table)
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        np.savez(file := Path(folder, "images.npz"), images=images[:256])
        restored = onnx2fx.load(source, batch_norm=file)
        error = distance(
            *(m(images[-64:]).numpy() for m in (generated.module, restored))
        )
    if error > TOLERANCE:
        return f"--batch-norm moves the output by {error:.1e}"
    without, with_norms = (
        accuracy_after_training(lambda net=net: copy.deepcopy(net), table)
        for net in (generated.module, restored)
    )
    figures = (
        f"original {original:.0%}, folded {without:.0%}, restored {with_norms:.0%}"
    )
    print(f"  accuracy: {figures}; the norms move the output by {error:.1e}")
    return f"it learns less: {figures}" if with_norms < original - _MARGIN else None


@check("resnet18_digits", RESNET18, learns_like_the_original)
def resnet18(path):
    import torchvision

    net = torchvision.models.resnet18()
    net.load_state_dict(load_file(hub_file(REPO, "model.safetensors")))
    net.fc = nn.Linear(512, 10)
    file = package_dir("sklearn") / "datasets/data/digits.csv.gz"
    table = np.loadtxt(file, delimiter=",")
    accuracy = accuracy_after_training(lambda: copy.deepcopy(net), table)
    np.savez(path.with_name("digits.npz"), table=table, accuracy=accuracy)
    images = training_images(table)
    feeds = [{"images": images[:2]}, {"images": images[2:5]}]
    return export(path, net, feeds, ["logits"], positional, BATCH)
