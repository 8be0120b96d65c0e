"""Times generated code, and conversion itself, against other engines.

Run `python -m benchmarks --help`. The method is in docs/performance.md.
"""

import os

# onnxruntime reads it when imported. Its events can name the model.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
