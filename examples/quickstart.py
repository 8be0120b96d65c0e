"""Builds a small ONNX model, converts it, and compares the result with onnxruntime."""

import importlib
import os
import sys
from pathlib import Path

import numpy as np
import onnx
import torch

import onnx2fx

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # it is read on import
import onnxruntime


def build_model() -> onnx.ModelProto:
    """A residual network on images of any size, with no names to go by."""
    random = np.random.default_rng(0)
    shapes = {"w": (8, 3, 3, 3), "fc": (10, 8)}
    nodes = ["x0 = Conv <pads = [1, 1, 1, 1]> (image, w)"]
    for i in range(8):
        shapes |= {f"u{i}": (8, 8, 3, 3), f"v{i}": (8, 8, 1, 1)}
        nodes.append(f"""
            a{i} = Conv <pads = [1, 1, 1, 1]> (x{i}, u{i})
            b{i} = Sigmoid (a{i})
            c{i} = Mul (a{i}, b{i})
            d{i} = Conv (c{i}, v{i})
            x{i + 1} = Add (x{i}, d{i})""")
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["" : 17]>
        tiny (float[batch, 3, height, width] image) => (float[batch, 10] logits) {{
            {" ".join(nodes)}
            pooled = GlobalAveragePool (x8)
            features = Flatten (pooled)
            logits = Gemm <transB = 1> (features, fc)
        }}""")
    for name, shape in shapes.items():
        weight = 0.1 * random.standard_normal(shape, np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    return model


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(build_model(), folder / "tiny.onnx")
    result = onnx2fx.convert(folder / "tiny.onnx", folder)
    print(result.module_path.read_text(encoding="utf-8"))

    sys.path.insert(0, str(folder))
    model = importlib.import_module("tiny").load()
    session = onnxruntime.InferenceSession(folder / "tiny.onnx")
    for shape in [(1, 3, 32, 32), (4, 3, 20, 48)]:
        image = torch.randn(shape)
        [expected] = session.run(None, {"image": image.numpy()})
        error = np.abs(model(image).detach().numpy() - expected).max()
        error /= np.abs(expected).max()
        if not error < 1e-4:
            sys.exit(f"Input {shape}: differs from onnxruntime by {error:.0e}")
        print(f"Input {shape}: matches onnxruntime, to {error:.0e} of its scale")
    print(f"The module is {result.module_path}")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "build/quickstart"))
