"""The cases of onnx's suite that don't pass. The lists are exact: a pass fails too."""


def _named(prefix, suffixes):
    return [f"{prefix}_{suffix}".rstrip("_") for suffix in suffixes.split()]


_STRINGS = [
    *_named("ai_onnx_ml_label_encoder", "string_int string_int_no_default"),
    *_named("ai_onnx_ml_label_encoder_tensor", "mapping value_only_mapping"),
    *_named("equal_string", "_ broadcast"),
    *_named("regex_full_match", "basic email_domain empty"),
    *_named("string_concat", "_ broadcasting empty_string utf8 zero_dimensional"),
    *_named("string_split", "basic consecutive_delimiters empty_string_delimiter"),
    *_named("string_split", "empty_tensor maxsplit no_delimiter"),
    "strnormalizer_nostopwords_nochangecase",
    "simple_strnorm_model_nostopwords_nochangecase",
    *(
        name
        for prefix in ("strnormalizer_export_monday", "simple_strnorm_model_monday")
        for name in _named(
            prefix,
            "casesensintive_lower casesensintive_nochangecase casesensintive_upper"
            " empty_output insensintive_upper_twodim",
        )
    ),
]
_IMAGES = _named(
    "image_decoder_decode",
    "bmp_rgb jpeg2k_rgb jpeg_bgr jpeg_grayscale jpeg_rgb png_rgb pnm_rgb tiff_rgb"
    " webp_rgb",
)
_TREES = _named("ai_onnx_ml_tree_ensemble", "set_membership single_tree")
_TRAINING = [
    *_named("adagrad", "_ multiple"),
    *_named("adam", "_ multiple"),
    *_named("momentum", "_ multiple"),
    "nesterov_momentum",
    *_named("simple_gradient_of_add", "_ and_mul"),
]

# Conversion must refuse these, and the error must give this reason.
REFUSED = {
    **dict.fromkeys(_STRINGS, "string tensors"),
    **dict.fromkeys(_IMAGES, "ImageDecoder.*decode the image before"),
    **dict.fromkeys(_TREES, "TreeEnsemble.*decision tree"),
    **dict.fromkeys(_TRAINING, "preview.training.*torch.optim"),
}

# The expected values contradict the standard's own text.
CONTRADICT_THE_SPEC = {
    "averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "The model has no pads, so count_include_pad has nothing to include, yet the"
        " expected means count the part of a window that ceil_mode lets overhang."
        " onnxruntime and torch don't: [1, 2, 3, 4, 5] in pairs ends in 5, not 2.5."
    ),
}

# A shortfall of ours: the test is right, and our rounding misses its tolerance.
ROUNDING = {
    "attention_4d_causal_fp16_expanded": (
        "Each node's result is rounded to float16, as the graph declares. That puts 2"
        " of 192 values off by up to 1.23e-3, where 1e-3 is allowed. onnxruntime is as"
        " exact as if it rounded once, and passes."
    ),
}

WRONG_VALUES = CONTRADICT_THE_SPEC | ROUNDING
