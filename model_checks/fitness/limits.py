"""What some models can't do, and why."""

# These are compiled without `fullgraph`.
GRAPH_BREAKS = {
    "silero_vad": "branches on data",
    **dict.fromkeys(("kokoro", "kokoro_quantized"), "predicted length, LSTM"),
    **dict.fromkeys(
        ("kokoro_encoder", "keras_bilstm_text", "keras_masked_lstm"), "LSTM"
    ),
    **dict.fromkeys(("keras_conv_gru", "gtcrn"), "GRU"),
    "tv_fasterrcnn_mobile": "NonMaxSuppression",
    "piper": "predicted length",
    "xfeat_sparse": "number of keypoints",
    "yolov8n_nms": "NonMaxSuppression",
}

# These compile as one graph, but wait for the device in each call.
HOST_READS = {"qwen3_5_moe_genai_int4": {"tolist"}}  # how many tokens each expert has

# These are checked with an input fixed, on the feeds that have that value.
FIXED = {name: {"use_cache_branch": False} for name in ("t5_merged", "whisper_merged")}

_DURATIONS = r"predictor\.(lstm|duration_proj)"
# Patterns for the parameters that get no gradient. Nor would they in the original.
NO_GRADIENT = {
    "silero_vad": "8k",  # each sampling rate has a network of its own
    "tv_fasterrcnn_mobile": r"rpn\.head\.cls_logits",  # they only rank the proposals
    "piper": r"^dp\.",  # durations are rounded
    **dict.fromkeys(("kokoro", "kokoro_encoder"), _DURATIONS),
    "kokoro_quantized": _DURATIONS + r"|\.bias$",  # its convolutions round their biases
}

# Their activations outgrow float16, so they are run in bfloat16 alone.
OVERFLOWS_FLOAT16: set[str] = set()

# Inductor crashes on these with `dynamic=True`, so it compiles them for one size. It
# does on hand-written code too, where a reshape of a split feeds a convolution.
STATIC_IN_INDUCTOR = {"yolo11n_dynamic"}
