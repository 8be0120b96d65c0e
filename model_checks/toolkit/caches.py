"""Inputs for decoders that have a cache."""

import numpy as np
import onnx

from model_checks.toolkit.runtime import oracle

_ENCODER_LENGTH = 9


def decoder_feeds(path, head_size=None, window=None):
    """A padded prompt with an empty cache, then one token after the model's own cache.

    `head_size` is for files that declare it as a symbol, and `window` for those
    with a sliding cache.
    """
    random = np.random.default_rng(0)
    graph = onnx.load(path, load_external_data=False).graph

    def feed(batch, new, past):
        def size(label):
            if "+" in label or "total" in label:
                return past + new
            known = {"batch": batch, "kv_cache_dim": head_size, "sliding": window}
            known |= {"encoder": _ENCODER_LENGTH, "past": past}
            return next((n for word, n in known.items() if word in label), new)

        def value(name, shape):
            if name == "use_cache_branch":
                return np.array([past > 0])
            if name == "position_ids":
                return np.broadcast_to(np.arange(past, past + new), shape)
            if name == "input_ids":
                return random.integers(3, 1000, shape)
            if "mask" in name:
                return np.ones(shape)
            return np.zeros(shape) if "past" in name else random.normal(size=shape)

        tensors = {port.name: port.type.tensor_type for port in graph.input}
        return {
            name: value(
                name, [d.dim_value or size(d.dim_param) for d in tensor.shape.dim]
            ).astype(onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type))
            for name, tensor in tensors.items()
        }

    prompt, earlier, step = feed(2, 7, 0), feed(3, 5, 0), feed(3, 1, 5)
    # onnxruntime takes no padded prompt into a sliding cache.
    for name in filter(lambda name: "mask" in name and not window, prompt):
        prompt[name][1, -2:] = 0
    # On a cache of noise, onnxruntime is itself over 1e-4 from float64.
    _, *present = oracle(path.parent).run(None, earlier)
    for port, tensor in zip(graph.output[1:], present, strict=True):
        step[_input_for(port.name, step)] = tensor
    return [prompt, step]


def _input_for(output, names):
    spellings = (
        output.replace("present", each) for each in ("past_key_values", "past")
    )
    return next(name for name in spellings if name in names)
