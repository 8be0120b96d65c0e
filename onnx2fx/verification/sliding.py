"""Zeroes the unused rows of onnxruntime's sliding caches, which it leaves undefined."""

import onnx
from onnx import helper

# GroupQueryAttention's definition gives the number of rows that are kept.
_BLANKING = """
<domain: "onnx2fx", opset_import: ["": 11]>
blank (cache, last, window, nothing) => (blanked) {
    zero = Constant <value = int64 {0}> ()
    one = Constant <value = int64 {1}> ()
    two = Constant <value = int64 {2}> ()
    as_rows = Constant <value = int64[2] {-1, 1}> ()
    as_batch = Constant <value = int64[4] {-1, 1, 1, 1}> ()
    shape = Shape (cache)
    capacity = Gather (shape, two)
    slack = Sub (capacity, window)
    step = Add (slack, one)
    wide = Cast <to = 7> (last)
    tokens = Add (wide, one)
    beyond = Sub (tokens, window)
    is_full = Greater (beyond, zero)
    excess = Where (is_full, beyond, zero)
    steps = Div (excess, step)
    evicted = Mul (steps, step)
    kept = Sub (tokens, evicted)
    ends = Reshape (kept, as_batch)
    range = Range (zero, capacity, one)
    rows = Reshape (range, as_rows)
    is_used = Less (rows, ends)
    blanked = Where (is_used, cache, nothing)
}"""


def blank_unused_rows(graph: onnx.GraphProto) -> None:
    types = {port.name: port.type.tensor_type.elem_type for port in graph.output}
    for node in list(graph.node):
        settings = {each.name: each.i for each in node.attribute}
        if node.domain != "com.microsoft" or not settings.get("sliding_window_cache"):
            continue
        for slot, name in enumerate(node.output):
            if slot in (1, 2) and types.get(name):
                node.output[slot] = f"{name}/cache"
                window = settings.get("local_window_size", 0)
                _blank(graph, name, types[name], node.input[5], window)


def _blank(graph: onnx.GraphProto, name: str, dtype: int, last: str, size: int) -> None:
    """onnxruntime sorts the nodes itself, so these can go at the end."""
    outer = {"last": last, "blanked": name}
    window = helper.make_tensor(f"{name}/window", onnx.TensorProto.INT64, [], [size])
    graph.initializer.append(window)
    graph.initializer.append(helper.make_tensor(f"{name}/nothing", dtype, [], [0]))
    for node in onnx.parser.parse_function(_BLANKING).node:
        for names in (node.input, node.output):
            names[:] = [outer.get(each, f"{name}/{each}") for each in names]
        graph.node.append(node)
