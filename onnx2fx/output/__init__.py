"""The last stage: the generated files are written, or imported in place."""

from pathlib import Path

from onnx2fx.errors import OutputError
from onnx2fx.output.weights import write_weights
from onnx2fx.pipeline import Translation


def write(translation: Translation, module_path: Path, force: bool) -> Path:
    weights_path = module_path.with_suffix(".safetensors")
    for path in (module_path, weights_path):
        if path.exists() and not force:
            raise OutputError(f"{path} exists; use --force to overwrite it")
    module_path.parent.mkdir(parents=True, exist_ok=True)
    with weights_path.open("wb") as file:
        write_weights(translation.tensors, file)
    module_path.write_bytes(translation.code.encode())
    return weights_path
