import os

# onnxruntime reads this on import. Its events can name the model.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
