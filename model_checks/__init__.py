"""Converts real models, and compares the printed files with onnxruntime.

    families/   the recipes, one short function per model
    exporters/  the parts of recipes that run beside TensorFlow or JAX
    toolkit/    what recipes share: downloading, exporting and sample inputs

Run `python -m model_checks --help`.
"""

import os

# onnxruntime reads it when imported. Its events can name the model.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
