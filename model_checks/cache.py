"""Where models, packages and results are kept: outside the checkout."""

import os
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent


def folder(*parts: str) -> Path:
    """`models/NAME`, `generated/NAME`, `results`, `packages/PIN` or an environment."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    root = os.environ.get("ONNX2FX_CHECKS_CACHE") or home / "onnx2fx" / "model_checks"
    return Path(root, *parts).absolute()
