"""Gives each op its axis rule, by name or by trait, and lists those of layers."""

from torch import nn

from onnx2fx.ir.axes import general, indexing, layers
from onnx2fx.ir.axes.general import Along, keeps_first, measuring, mixes_last
from onnx2fx.ir.axes.layers import per_sample
from onnx2fx.ir.axes.routes import Axes, AxisRule, Route, aligned, position
from onnx2fx.ir.ops import Trait, names_with, op_named

_NAMES: dict[str, AxisRule] = {
    """complex logical_and logical_or logical_xor expand_as indexing.wrap_negative
    slicing.from_start quantization.requantize unsigned.uint64_shift_right
    unsigned.uint64_divide unsigned.uint64_remainder
    """: general.pointwise,
    """logical_not log2 erfc hardshrink softshrink log_sigmoid isnan isinf isfinite
    angle detach resolve_conj float double half long zeros_like ones_like full_like
    casts.reinterpret casts.truncate_to_bits casts.wrap_to_bits casts.to_minifloat
    casts.to_float8_unsaturated casts.to_power_of_two casts.minifloat_from_bits
    casts.minifloat_to_bits quantization.saturate_to randomness.dropout_with_mask
    signal.detach_empty_bins attention.limit_mask features.look_up
    unsigned.uint64_to_ordered unsigned.ordered_to_uint64
    """: general.first_only,
    "to type_as": general.cast,
    # Along some axes.
    """softmax log_softmax cumsum cumprod logcumsumexp activations.hardmax
   """: Along(1),
    "sort argsort": Along(1, default=-1),
    "normalize": Along(2, default=1),
    "split chunk sequences.split_by sequences.split_evenly": Along(2, default=0),
    "repeat_interleave reductions.shift_in": Along(2),
    "roll": Along(2, "dims"),
    "topk selection.top_k fft_fft fft_ifft fft_rfft fft_irfft": Along(2, default=-1),
    "resize.resize": layers.resize,
    "slicing.strided_slice": Along(3, "axes"),
    "padding.center_crop_pad": Along(2, "axes"),
    "padding.pad_axes": layers.pad_axes,
    "pad constant_pad_nd": general.pad,
    "flip": general.flip,
    "reductions.pad_if_empty": mixes_last(1),
    "features.divide_by_max features.require_category": mixes_last(1),
    "tril triu linalg_inv inverse": mixes_last(2),
    "pixel_shuffle pixel_unshuffle": mixes_last(3),
    # Reductions.
    """sum mean prod amax amin argmax argmin logsumexp any all max min
    """: general.reduction_by_position,
    "norm linalg_vector_norm var std var_mean std_mean": general.reduction,
    "reductions.integer_mean signal.from_parts": lambda x: general.unbind(x, -1),
    "det linalg_det": lambda x: general.reduction(x, dim=(-2, -1)),
    # What these give depends on all of their operands.
    """item tolist nonzero selection.unique_slices suppression.non_max_suppression
    quantization.dynamic_quantize normalization.batch_norm_training windows.flat_indices
    pooling.max_unpool attention.step_positions""": general.mixes_all,
    # Views and joins.
    """reshape view reshape_as flatten unflatten atleast_2d shapes.reshape_keeping
    shapes.unsqueeze_all shapes.squeeze_all shapes.as_matrix broadcasting.align_at
    quantization.per_row""": general.reshape,
    "permute": general.permute,
    "transpose": general.transpose,
    "movedim": general.movedim,
    "arithmetic.swap_last_axes": lambda x: general.transpose(x, -1, -2),
    "shapes.reverse_axes": lambda x: general.reordered(x, range(x.rank)[::-1]),
    "unsqueeze": general.unsqueeze,
    "squeeze": general.squeeze,
    "unbind": general.unbind,
    "unfold": general.unfold,
    "view_as_real": general.appends_axis,
    "expand": general.expand,
    "repeat": general.repeat,
    "cat": general.cat,
    "stack": general.stack,
    "sequences.stack_trips": lambda items, _, dim=0, **__: general.stack(items, dim),
    "sequences.pad_rows": keeps_first(0),
    "zeros ones empty": general.filled,
    "full": lambda sizes, *_, **__: general.filled(sizes),
    "new_zeros new_ones": lambda x, *sizes, **_: measuring(general.filled(*sizes), x),
    "arange creation.stepped_range": lambda *_, **__: Axes(1),
    # Indexing.
    "getitem": indexing.getitem,
    "embedding": indexing.embedding,
    "gather": indexing.gather,
    "scatter scatter_add scatter_reduce indexing.scatter_mean": indexing.scatter,
    "indexing.gather_nd": indexing.gather_nd,
    "index_put indexing.scatter_nd": indexing.put,
    "assignment.assigned": indexing.assigned,
    "creation.one_hot_mask": indexing.one_hot,
    "indexing.reverse_prefixes": layers.reverse_prefixes,
    "packing.gather_quantized": lambda table, indices, *_, axis=0, **__: Axes(
        table.rank + indices.rank - 1, (aligned(indices, position(axis, table.rank)),)
    ),
    # Products and layers.
    """matmul arithmetic.matmul_of_integers quantization.integer_matmul
    """: layers.matmul,
    "linear": layers.linear,
    "arithmetic.grouped_matmul": lambda x, _, groups: per_sample(rank=3)(x, groups),
    "experts.expert_linear experts.packed_expert_linear": lambda x, chosen, *_, **__: (
        per_sample(rank=3)(x, chosen)
    ),
    "nll_loss losses.weighted_nll_loss": layers.loss,
    "einsum arithmetic.einsum_of_integers": layers.einsum,
    "layer_norm rms_norm": layers.trailing_norm,
    "batch_norm": layers.batch_norm,
    "prelu normalization.normalize_channels": layers.per_channel,
    """quantization.quantize quantization.dequantize quantization.in_steps
    """: layers.scaled,
    """convolution convolution.conv_nd convolution.conv_transpose_nd group_norm
    quantization.integer_conv
    instance_norm local_response_norm
    normalization.local_response_norm""": keeps_first(1),
    """avg_pool1d avg_pool2d avg_pool3d max_pool1d max_pool2d max_pool3d
    max_pool1d_with_indices max_pool2d_with_indices max_pool3d_with_indices lp_pool1d
    lp_pool2d lp_pool3d adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d
    interpolate resize.interpolate_nearest resize.interpolate_smooth windows.pad_same
    resize.antialiased""": keeps_first(2),
    "grid_sample sampling.grid_sample": per_sample(),
    "sampling.deform_conv": keeps_first(1, 2, "mask"),
    "windows.sliding_windows": per_sample(extra=1),
    "fold blocks.fold_nd affine_grid stft": lambda x, *_, **__: Axes(
        None, (layers.only(x, 0, 0),)
    ),
    """recurrent.lstm recurrent.gru recurrent.rnn""": layers.recurrent_helper,
    # Attention, over (batch, heads, tokens, size).
    "scaled_dot_product_attention": layers.attention,
    "attention.attention_scores attention.masked_softmax": mixes_last(2),
    "attention.nan_without_keys": mixes_last(1),
    " ".join(names_with(Trait.ROTATION)): mixes_last(1),
    "attention.pad_mask": lambda mask, key: measuring(general.in_place(mask, -1), key),
    "attention.sink_softmax": keeps_first(1),
    "attention.repeat_heads": lambda x, query: measuring(general.in_place(x, 1), query),
    "attention.token_positions attention.last_positions": per_sample(rank=2),
    "attention.visible_keys": layers.visible_keys,
    "attention.causal_mask attention.sliding_mask": lambda query, key, lengths, **_: (
        measuring(per_sample(rank=4)(lengths), query, key)
    ),
    "attention.within_window": per_sample(),
    "attention.slide_cache": lambda *args, **_: (per_sample(rank=4)(*args),) * 2,
    "attention.multimodal_rows": lambda _, positions, *__, **___: Axes(
        3, (Route(positions, (None, 0, 1)),)
    ),
    "attention.apply_rotary attention.rotate_halves": layers.rotary,
    "attention.update_cache indexing.write_to_cache": per_sample(),
    "attention.as_heads": per_sample(rank=4),
    "attention.heads_like": lambda x, other: measuring(
        Axes(other.rank, (layers.only(x, 0, 0),)), other
    ),
    "attention.padding_bias": lambda mask, key, **_: measuring(
        per_sample(rank=4)(mask), key
    ),
    "delta_rule.gated_delta_rule": lambda *args, **_: (per_sample(rank=4)(*args),) * 2,
    "attention.linear_attention": layers.linear_attention,
}
_TRAITS: dict[Trait, AxisRule] = {
    Trait.BROADCASTS: general.pointwise,
    Trait.UNARY: general.first_only,
    Trait.CONVOLUTION: keeps_first(1),
}
# A layer's rule also gets the arguments of its constructor, as keywords.
LAYERS: dict[type[nn.Module], AxisRule] = {
    nn.Dropout: general.first_only,
    **dict.fromkeys((nn.LSTM, nn.GRU, nn.RNN), layers.recurrent_layer),
}

for _trait, _rule in _TRAITS.items():
    _NAMES[" ".join(names_with(_trait))] = _rule
for _names, _rule in _NAMES.items():
    for _op in map(op_named, _names.split()):
        _op.axes = _op.axes or _rule
