"""`--free-batch`: a batch equals onnxruntime's results on its items, or is refused."""

import numpy as np
import pytest

import onnx2fx
from onnx2fx import batching
from onnx2fx.ir.ops import op_named
from onnx2fx.ops import registry
from tests.support import check, code_of, parse, randn, run_onnxruntime


def model_of(inputs, body, **constants):
    arrays = {name: np.asarray(value) for name, value in constants.items()}
    return parse(f"g ({inputs}) => (y) {{ {body} }}", **arrays)


def check_freed(model, axis=0, shared=None, exported=1, **inputs):
    """At sizes that the trial doesn't use. An input is an item's shape, or 5 items."""
    rows = {
        name: randn(5, *given) if isinstance(given, tuple) else given
        for name, given in inputs.items()
    }
    singly = []
    for index in range(5):
        copies = {name: x[[index] * exported] for name, x in rows.items()}
        output = run_onnxruntime(model, copies | (shared or {}))[0]
        singly.append(np.split(np.asarray(output), exported, axis)[0])
    counts = (1, 2, 5)
    feeds = [{name: x[:n] for name, x in rows.items()} | (shared or {}) for n in counts]
    expected = [[np.concatenate(singly[:n], axis)] for n in counts]
    return check(model, *feeds, expected=expected, free_batch=True)


def assert_names_the_culprit(model, reason=""):
    with pytest.raises(onnx2fx.Error, match=rf"--free-batch.*node 'culprit'.*{reason}"):
        onnx2fx.load(model, free_batch=True)


@pytest.mark.parametrize(
    "shape",
    [
        (1, 24),
        (1, -1),
        (-1, 24),
        (0, -1),
        (1, 2, -1),
        (6, 4),
        (-1, 4),
        (24,),
        (1, 0, 6),
    ],
)
def test_reshape(shape):
    model = model_of("float[1, 4, 6] x", "y = Reshape (x, shape)", shape=shape)
    check_freed(model, x=(4, 6))


@pytest.mark.parametrize("declared", ["1, 4, 6", "N, 4, 6", "1, L, 6", "?, ?, 6"])
def test_other_sizes_may_be_dynamic_already(declared):
    model = model_of(f"float[{declared}] x", "y = Reshape (x, to)", to=[1, -1, 2, 3])
    check_freed(model, x=(4, 6))


def test_heads_merged_into_the_batch():
    body = """
        split = Reshape (x, heads)
        turned = Transpose <perm = [0, 2, 1, 3]> (split)
        q = Reshape (turned, merged)
        k = Transpose <perm = [0, 2, 1]> (q)
        scores = MatMul (q, k)
        y = Reshape (scores, apart)"""
    shapes = {"heads": [1, 5, 2, 3], "merged": [2, 5, 3], "apart": [1, 2, 5, 5]}
    check_freed(model_of("float[1, 5, 6] x", body, **shapes), x=(5, 6))


def test_a_batch_behind_the_sequence():
    """As in an export of nn.MultiheadAttention."""
    body = """
        first = Transpose <perm = [1, 0, 2]> (x)
        split = Reshape (first, heads)
        q = Softmax <axis = 0> (split)
        flat = Reshape (q, rows)
        h = Gemm (flat, w)
        back = Reshape (h, apart)
        y = Transpose <perm = [1, 0, 2]> (back)"""
    shapes = {"heads": [5, 2, 3], "rows": [5, 6], "apart": [5, 1, 4]}
    check_freed(model_of("float[1, 5, 6] x", body, w=randn(6, 4), **shapes), x=(5, 6))


def test_a_class_token_stays_one_parameter():
    body = "y = Concat <axis = 1> (token, x)"
    model = model_of("float[1, 4, 6] x", body, token=randn(1, 1, 6))
    assert [p.shape for p in check_freed(model, x=(4, 6)).parameters()] == [(1, 1, 6)]


def test_resize_to_fixed_sizes():
    model = model_of("float[1, 2, 3, 3] x", "y = Resize (x, , , to)", to=[1, 2, 6, 6])
    check_freed(model, x=(2, 3, 3))


def test_a_slice_that_lists_every_axis():
    bounds = {"starts": [0, 1, 0], "ends": [1, 3, 6]}
    model = model_of("float[1, 4, 6] x", "y = Slice (x, starts, ends)", **bounds)
    check_freed(model, x=(4, 6))


def test_a_table_that_is_cut_to_the_batch():
    body = "n = Shape <end = 1> (x)  cut = Slice (table, start, n)  y = Add (x, cut)"
    model = model_of("float[1, 4] x", body, table=randn(1, 4), start=[0])
    check_freed(model, x=(4,))


def test_a_batch_that_is_squeezed_only_to_be_reshaped():
    body = "s = Squeeze (x, first)  y = Reshape (s, to)"
    check_freed(model_of("float[1, 4, 6] x", body, first=[0], to=[1, -1]), x=(4, 6))


def test_a_stored_initial_state():
    body = """
        steps = Transpose <perm = [1, 0, 2]> (x)
        all, y = GRU <hidden_size = 2> (steps, w, r, , , start)"""
    weights = {"w": randn(1, 6, 3), "r": randn(1, 6, 2), "start": randn(1, 1, 2)}
    check_freed(model_of("float[1, 4, 3] x", body, **weights), axis=1, x=(4, 3))


def test_two_inputs_share_the_batch():
    body = "h = Concat <axis = 1> (a, b)  y = Reshape (h, to)"
    model = model_of("float[1, 4] a, float[1, 2] b", body, to=[1, 2, 3])
    check_freed(model, a=(4,), b=(2,))
    assert "b: float32[batch, 2]" in code_of(model, free_batch=True)


def test_a_lone_number_may_serve_all_items():
    model = model_of("float[1, 4] x, float[1] speed", "y = Div (x, speed)")
    check_freed(model, x=(4,), shared={"speed": np.float32([2])})


@pytest.mark.parametrize(
    "culprit",
    [
        "ReduceMean (h)",
        "ReduceMax (h, first)",
        "Softmax <axis = 0> (h)",
        "Gather (h, first)",
        "Concat <axis = 0> (h, x)",
        "Squeeze (h, first)",
    ],
)
def test_a_node_that_mixes_the_items_is_named(culprit):
    body = f"""
        [before] h = Tanh (x)
        [culprit] mixed = {culprit}
        [after] z = Sigmoid (mixed)
        [last] y = Add (z, z)"""
    assert_names_the_culprit(model_of("float[1, 4] x", body, first=[0]))


def test_a_node_that_fails_on_a_batch_is_named():
    body = "flat = Flatten <axis = 0> (x)  [head] y = Gemm (flat, w)"
    model = model_of("float[1, 4] x", body, w=randn(4, 2))
    with pytest.raises(onnx2fx.Error, match=r"node '(head|flat)'"):
        onnx2fx.load(model, free_batch=True)


def test_a_model_with_no_batch_is_refused():
    with pytest.raises(onnx2fx.Error, match="no input has an axis"):
        onnx2fx.load(model_of("float x", "y = Abs (x)"), free_batch=True)


def test_a_model_that_gives_only_nan_proves_nothing():
    model = model_of("float[1, 6] x", "e = Exp (x)  h = Neg (e)  y = Log (h)")
    with pytest.raises(onnx2fx.Error, match="can't be checked"):
        onnx2fx.load(model, free_batch=True)


NUMBERS = {
    **{"zero": 0, "one": 1, "zeros": [0], "ones": [1], "last": [-1], "yes": True},
    **{"half": np.float32(0.5), "huge": np.float32(1e6), "steps": [0, 1, 2, 3]},
    **{"w": randn(3, 4), "square": randn(4, 4)},
}
ELSE = "else_branch = b () => (r) { r = Identity (x) }"
MIXING = {
    "the longest length": """[culprit] l = ReduceMax <keepdims = 0> (n)
        k = Less (steps, l)  y = Where (k, x, half)""",
    "the first speaker": """[culprit] i = Gather (n, zero)
        e = Gather (w, i)  y = Add (x, e)""",
    "the minimum": "[culprit] m = ReduceMin (x)  y = Sub (x, m)",
    "a limit that is never reached": """[culprit] m = ReduceMax (x)
        limit = Max (m, huge)  y = Div (x, limit)""",
    "detections of the first image": """[culprit] b = Gather (x, zero)
        k = Greater (b, huge)  y = Compress <axis = 0> (b, k)""",
    "rows that depend on the data": "k = Greater (x, huge)  [culprit] y = NonZero (k)",
    "a running total": "[culprit] y = CumSum (x, zero)",
    "a product of the items": "t = Transpose (x)  [culprit] y = MatMul (x, t)",
    "a sum by einsum": '[culprit] y = Einsum <equation = "bi,ij->j"> (x, square)',
    "the best item": "[culprit] y, i = TopK <axis = 0> (x, ones)",
    "dynamic quantisation": "[culprit] y, s, z = DynamicQuantizeLinear (x)",
    "the size of the batch": """s = Shape <end = 1> (x)  f = Cast <to = 1> (s)
        least = Max (f, huge)  [culprit] y = Div (x, least)""",
    "an item's position": """s = Shape (x)  b = Gather (s, zero)
        i = Range (zero, b, one)  [culprit] y = Gather (w, i)""",
    "noise": "[culprit] r = RandomNormal <shape = [1, 4]> ()  y = Add (x, r)",
    "one branch for all": f"""m = ReduceMax (x, ones)  c = Greater (m, huge)
        [culprit] y = If (c) <then_branch = a () => (r) {{ r = Neg (x) }}, {ELSE}>""",
    "a branch that the trial doesn't take": f"""c = Greater (flag, huge)
        y = If (c) <{ELSE},
            then_branch = a () => (r) {{ [culprit] r = Softmax <axis = 0> (x) }}>""",
    "another item in a loop over them": """s = Shape (x)  size = Gather (s, zero)
        all = Loop (size, yes) <body = b (int64 i, bool c) => (bool d, out) {
            d = Identity (c)  [culprit] out = Gather (x, zero) }>
        y = Neg (all)""",
    "a loop's second trip": """start = Gather (w, zeros)
        y = Loop (one, yes, start) <
            body = b (int64 i, bool c, h) => (bool d, next) {
            d = Identity (c)
            [culprit] s = Softmax <axis = 0> (h)  next = Add (s, x) }>""",
}


@pytest.mark.parametrize("name", MIXING)
def test_mixing_is_found_without_a_run(name, monkeypatch):
    monkeypatch.delattr(batching, "Trial")
    inputs = "float[1, 4] x, int64[1] n, float flag"
    if " (n" not in MIXING[name]:
        inputs = inputs.replace("int64[1] n, ", "")
    assert_names_the_culprit(model_of(inputs, MIXING[name], **NUMBERS))


def test_mixing_along_an_axis_that_the_batch_was_merged_into():
    body = "heads = Reshape (x, to)  [culprit] y = Softmax <axis = 0> (heads)"
    assert_names_the_culprit(model_of("float[1, 2, 3] x", body, to=[2, 3]), "mixes")


def test_an_op_without_a_rule_is_not_taken_to_be_harmless(monkeypatch):
    monkeypatch.setattr(op_named("tanh"), "axes", None)
    model = model_of("float[1, 4] x", "[culprit] y = Tanh (x)")
    assert_names_the_culprit(model, "isn't known")


@pytest.mark.parametrize("op", ["ReduceMin", "ReduceMax", "ReduceMean"])
def test_the_trial_catches_what_a_wrong_rule_lets_through(op, monkeypatch):
    for name in ("amin", "amax", "mean"):
        monkeypatch.setattr(op_named(name), "axes", op_named("tanh").axes)
    body = f"[culprit] m = {op} (x)  y = Sub (x, m)"
    assert_names_the_culprit(model_of("float[1, 3, 64, 64] x", body), "other values")


def test_each_item_has_its_own_integers():
    body = "e = Gather (w, n)  y = Add (x, e)"
    model = model_of("float[1, 4] x, int64[1] n", body, w=randn(3, 4))
    check_freed(model, x=(4,), n=np.array([2, 0, 1, 1, 0]))


@pytest.mark.parametrize(
    "lookup",
    [
        """flat = Reshape (x, rows)  starts = Mul (items, three)
        at = Add (starts, n)  y = Gather (flat, at)""",
        """a = Unsqueeze (items, last)  b = Unsqueeze (n, last)
        at = Concat <axis = -1> (a, b)  y = GatherND (x, at)""",
        """a = Unsqueeze (items, last)  b = Unsqueeze (n, last)
        at = Concat <axis = -1> (a, b)  new = ReduceMax <keepdims = 0> (x, ones)
        y = ScatterND (x, at, new)""",
    ],
)
def test_each_item_indexes_its_own_part(lookup):
    body = "s = Shape (x)  size = Gather (s, zero)  items = Range (zero, size, one) "
    inputs = "float[N, 3, 4] x, int64[N] n"
    model = model_of(inputs, body + lookup, rows=[-1, 4], three=3, **NUMBERS)
    check_freed(model, x=(3, 4), n=np.array([2, 0, 1, 1, 0]))


def test_an_index_with_the_wrong_stride_is_refused():
    body = """s = Shape (x)  size = Gather (s, zero)  items = Range (zero, size, one)
        flat = Reshape (x, rows)  [culprit] y = Gather (flat, items)"""
    model = model_of("float[N, 3, 4] x", body, rows=[-1, 4], **NUMBERS)
    assert_names_the_culprit(model, "mixes")


@pytest.mark.parametrize(
    "body",
    [
        f"""c = Greater (flag, half)
        y = If (c) <then_branch = a () => (r) {{
            f = Reshape (x, row)  r = Neg (f) }},
            {ELSE}>""",
        """y = Loop (two, yes, start) <
            body = b (int64 i, bool c, h) => (bool d, next) {
            d = Identity (c)
            p = MatMul (h, square)  next = Add (p, x) }>""",
        """s = Shape (x)  size = Gather (s, zero)
        y = Loop (size, yes) <
            body = b (int64 i, bool c) => (bool d, out) {
            d = Identity (c)
            item = Gather (x, i)  top = ReduceMax (item)  out = Sub (item, top) }>""",
        """a, b = Split <axis = 1, num_outputs = 2> (x)
        parts = SequenceConstruct (b, a)
        y = ConcatFromSequence <axis = 1> (parts)""",
    ],
)
def test_control_flow_and_sequences(body):
    constants = {"row": [1, 4], "two": 2, "start": randn(1, 4), **NUMBERS}
    model = model_of("float[1, 4] x, float flag", body, **constants)
    check_freed(model, x=(4,), shared={"flag": np.array(1, np.float32)})


def test_a_mask_for_each_head_is_repeated_for_each_item():
    body = "heads = Reshape (x, to)  y = Add (heads, mask)"
    model = model_of("float[1, 2, 3] x", body, to=[2, 3], mask=randn(2, 3))
    check_freed(model, x=(2, 3))


def test_the_model_is_lowered_once(monkeypatch):
    calls, lower = [], batching.lower
    monkeypatch.setattr(batching, "lower", lambda *a: calls.append(a) or lower(*a))
    code_of(
        model_of("float[1, 4] x", "y = Reshape (x, to)", to=[1, 2, 2]), free_batch=True
    )
    assert len(calls) == 1


def exported_at(n):
    """Bodies for an input of [n, n, 4], where n is a number of channels too."""
    token = randn(1, 1, 4)
    return {
        "flatten": ("y = Reshape (x, to)", {"to": [n, -1]}),
        "rows": ("y = Reshape (x, to)", {"to": [-1, n]}),
        "channels": ("y = Mul (x, scale)", {"scale": randn(n, 1)}),
        "equal channels": ("y = Mul (x, scale)", {"scale": np.full((n, 1), 2, "f")}),
        "heads": (
            "q = Reshape (x, merged)  s = Softmax (q)  y = Reshape (s, apart)",
            {"merged": [n * n, 2, 2], "apart": [n, n, 4]},
        ),
        "sequence first": (
            """t = Transpose <perm = [1, 0, 2]> (x)  f = Reshape (t, rows)
            h = Gemm (f, w)  b = Reshape (h, apart)
            y = Transpose <perm = [1, 0, 2]> (b)""",
            {"rows": [n * n, 4], "w": randn(4, 4), "apart": [n, n, 4]},
        ),
        "stored token": ("y = Concat <axis = 1> (t, x)", {"t": token.repeat(n, 0)}),
        "expanded token": (
            "e = Expand (t, to)  y = Concat <axis = 1> (e, x)",
            {"t": token, "to": [n, 1, 4]},
        ),
        "tiled queries": (
            """e = Tile (t, times)  h = Reshape (e, heads)  s = Softmax (h)
            q = Reshape (s, back)  y = Add (x, q)""",
            {"t": token, "times": [n, 1, 1], "heads": [2 * n, 2], "back": [n, 1, 4]},
        ),
        "positions": (
            "e = Gather (table, ids)  y = Add (x, e)",
            {"table": randn(n, 4), "ids": np.arange(n)[None].repeat(n, 0)},
        ),
        "ones": (
            """o = ConstantOfShape <value = float[1] {2}> (to)
            y = Concat <axis = 2> (x, o)""",
            {"to": [n, n, 2]},
        ),
        "head mask": (
            "q = Reshape (x, merged)  y = Add (q, mask)",
            {"merged": [2 * n, 2 * n], "mask": np.tile(randn(2, 2 * n), (n, 1))},
        ),
        "expand": (
            "m = ReduceMean (x, axes)  y = Expand (m, to)",
            {"axes": [1], "to": [n, n, 4]},
        ),
        "slice": ("y = Slice (x, starts, ends)", {"starts": [0, 0], "ends": [n, 3]}),
        "resize": ("y = Resize (x, , , to)", {"to": [n, n, 8]}),
        "own row": (
            """m = ReduceMax <keepdims = 0> (x, axes)
            i = ArgMax <axis = 1, keepdims = 0> (m)  at = Add (i, starts)
            f = Reshape (x, rows)  y = Gather (f, at)""",
            {"axes": [2], "rows": [-1, 4], "starts": np.arange(n) * n},
        ),
        "squeeze": ("m = ReduceMean (x, axes)  y = Squeeze (m)", {"axes": [2]}),
        "state": (
            """t = Transpose <perm = [1, 0, 2]> (x)
            all, h = GRU <hidden_size = 2> (t, w, r, , , start)
            y = Squeeze (h, axes)""",
            {"w": randn(1, 6, 4), "r": randn(1, 6, 2), "axes": [0]}
            | {"start": randn(1, 1, 2).repeat(n, 1)},
        ),
        "loop": (
            """m = ReduceMean <keepdims = 0> (x, axes)
            y = Loop (two, yes, start) <
            body = b (int64 i, bool c, h) => (bool d, next) {
            d = Identity (c)
                t = Tanh (h)  next = Add (t, m) }>""",
            {"axes": [1], "two": 2, "yes": True, "start": np.zeros((n, 4), "f")},
        ),
    }


@pytest.mark.parametrize(
    ("size", "name"),
    [*((16, name) for name in exported_at(16)), (64, "heads"), (64, "stored token")],
)
def test_a_larger_exported_batch(size, name):
    body, constants = exported_at(size)[name]
    model = model_of(f"float[{size}, {size}, 4] x", body, **constants)
    check_freed(model, exported=size, x=(size, 4))


def test_a_token_that_was_stored_for_each_item_is_one_parameter():
    body, constants = exported_at(16)["stored token"]
    module = onnx2fx.load(
        model_of("float[16, 16, 4] x", body, **constants), free_batch=True
    )
    assert [p.shape for p in module.parameters()] == [(1, 1, 4)]


def test_a_vector_as_long_as_the_batch_may_serve_all_items():
    model = model_of("float[16, 16] x, float[16] bias", "y = Add (x, bias)")
    check_freed(model, exported=16, x=(16,), shared={"bias": randn(16)})


@pytest.mark.parametrize(
    "culprit",
    ["Add (x, w)", "MatMul (w, x)", "Reshape (x, to)", "Softmax <axis = 0> (x)"],
)
def test_items_of_a_larger_batch_that_are_not_alike_are_refused(culprit):
    body = f"[culprit] z = {culprit}  y = Neg (z)"
    model = model_of("float[16, 16] x", body, w=randn(16, 16), to=[4, 64])
    assert_names_the_culprit(model)


def test_a_pool_that_counts_what_lies_in_each_window():
    body = 'y = AveragePool <kernel_shape = [2, 2], auto_pad = "SAME_UPPER"> (x)'
    check_freed(model_of("float[1, 2, 5, 5] x", body), x=(2, 5, 5))


def test_sizes_that_only_a_run_shows():
    body = "s = Squeeze (x)  t = Softmax (s)  y = Reshape (t, back)"
    check_freed(model_of("float[1, L, 6] x", body, back=[-1, 6]), x=(3, 6))


def test_a_custom_operator_rests_on_the_trial_and_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "CUSTOM", {})
    text = "g (float[1, 4] x) => (y) { [culprit] y = Tanh (x) }"

    @onnx2fx.register_op("Tanh")
    def apart(x):
        return x - x.amin(dim=1, keepdim=True)

    [warning] = onnx2fx.convert(parse(text), tmp_path, free_batch=True).warnings
    assert "can't see into node 'culprit'" in warning

    @onnx2fx.register_op("Tanh")
    def together(x):
        return x - x.amin()

    assert_names_the_culprit(parse(text), "other values")
