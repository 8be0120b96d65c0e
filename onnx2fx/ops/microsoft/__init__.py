"""The `com.microsoft` operators of onnxruntime, by family."""

DOMAIN = "com.microsoft"
