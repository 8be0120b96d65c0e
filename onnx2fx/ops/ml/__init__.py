"""The numeric operators of `ai.onnx.ml`, which scikit-learn's models export to."""

DOMAIN = "ai.onnx.ml"
