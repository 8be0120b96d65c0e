"""Gives a scikit-learn classifier a new head, trains it, and ships it in its own file.

The classifier knows the digits 0 to 6, and is to tell 7, 8 and 9 apart instead. See
docs/training.md.
"""

import importlib
import os
import sys
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from skl2onnx import to_onnx
from sklearn.datasets import load_digits
from sklearn.neural_network import MLPClassifier

import onnx2fx

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # it is read on import

KNOWN, NEW = 7, 3
STEPS, HELD_OUT = 100, 150


def export_classifier(path: Path, images: np.ndarray, digits: np.ndarray) -> None:
    classifier = MLPClassifier((64, 32), solver="lbfgs", random_state=0)
    exported = to_onnx(classifier.fit(images, digits), images[:1], target_opset=17)
    path.write_bytes(exported.SerializeToString())


def predict(path: Path, images: np.ndarray) -> np.ndarray:
    """As a deployment of the first file would, with its names for input and output."""
    import onnxruntime

    return onnxruntime.InferenceSession(path).run(["output_label"], {"X": images})[0]


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    source, tuned = folder / "digits.onnx", folder / "tuned.onnx"
    images, digits = load_digits(return_X_y=True)
    images, is_known = images.astype(np.float32) / 16, digits < KNOWN
    export_classifier(source, images[is_known], digits[is_known])
    x, y = torch.from_numpy(images[~is_known]), torch.tensor(digits[~is_known] - KNOWN)

    # The loss wants the logits, which `onnx2fx inspect --values` shows the name of.
    converted = onnx2fx.convert(source, folder, cut=["add_result2"], force=True)
    sys.path.insert(0, str(folder))
    torch.manual_seed(0)
    model = importlib.import_module("digits").load(num_classes=NEW).train()

    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for _ in range(STEPS):
        loss = F.cross_entropy(model(x[HELD_OUT:]), y[HELD_OUT:])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    weights = folder / "tuned.safetensors"
    save_file(model.state_dict(), weights)

    print(onnx2fx.update(source, converted.module_path, tuned, weights, force=True))

    x, y = x[:HELD_OUT], y[:HELD_OUT].numpy()
    ours = model.eval()(x).argmax(dim=1).numpy()
    theirs = predict(tuned, x.numpy())
    print(f"accuracy on {HELD_OUT} held-out images")
    print(f"  PyTorch:     {np.mean(ours == y):.1%}")
    print(f"  onnxruntime: {np.mean(theirs == y):.1%}")
    if not np.array_equal(ours, theirs) or np.mean(ours == y) < 0.9:
        sys.exit("the two disagree, or the model hasn't learned")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "build/round_trip"))
