"""The `com.microsoft` operators of onnxruntime, by family."""

from onnx2fx.errors import UnsupportedError

DOMAIN = "com.microsoft"


def refuse(**features: int) -> None:
    """Raise for the first feature that the node uses."""
    for name, is_used in features.items():
        if is_used:
            raise UnsupportedError(f"{name} is not supported")
