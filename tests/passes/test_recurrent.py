"""Cells and loops as exporters spell them out, in ONNX's text form."""

import re

import numpy as np
import pytest
import torch
from torch import nn

import onnx2fx
from onnx2fx import pipeline
from onnx2fx.options import Options
from onnx2fx.reader import read
from onnx2fx.reader.recipes import merged
from tests.passes.support import build
from tests.support import (
    arguments,
    assert_same,
    check,
    code_of,
    randn,
    run_onnxruntime,
)

# Each makes `h1`, and `c1` if it has one, from `xt`, `h` and `c`. `@` is in every name
# of its own. The input has as many features as the state, so they could be mixed up.
LSTM_GATES = """
    i@s = Sigmoid(i@)  f@s = Sigmoid(f@)  g@t = Tanh(g@)  o@s = Sigmoid(o@)
    kept@ = Mul(f@s, c@)  added@ = Mul(i@s, g@t)  c1@ = Add(kept@, added@)
    squashed@ = Tanh(c1@)  h1@ = Mul(o@s, squashed@)
"""
PRODUCTS = "a@ = MatMul(xt@, w@)  b@ = MatMul(h@, u@)  ab@ = Add(a@, b@)"
GRU_PARTS = """
    a@ = MatMul(xt@, w@)  xs@ = Add(a@, bias@)
    b@ = MatMul(h@, u@)  hs@ = Add(b@, bias2@)
    xz@, xr@, xn@ = Split <axis=-1, num_outputs=3> (xs@)
    hz@, hr@, hn@ = Split <axis=-1, num_outputs=3> (hs@)
    zs@ = Add(xz@, hz@)  z@ = Sigmoid(zs@)  rs@ = Add(xr@, hr@)  r@ = Sigmoid(rs@)
    reset@ = Mul(r@, hn@)  ns@ = Add(xn@, reset@)  n@ = Tanh(ns@)
"""
KEEP_OR_NEW = "p@ = Mul(z@, h@)  q@ = Sub(one, z@)  s@ = Mul(q@, n@)  h1@ = Add(p@, s@)"
CELLS = {
    "lstm": f"""{PRODUCTS}  all@ = Add(ab@, bias@)
        i@, f@, g@, o@ = Split <axis=1, num_outputs=4> (all@) {LSTM_GATES}""",
    "lstm, no bias": f"""{PRODUCTS}
        o@, g@, f@, i@ = Split <axis=1, num_outputs=4> (ab@) {LSTM_GATES}""",
    "lstm, two biases": f"""
        b@ = Gemm(h@, u@, bias2@)  a@ = Gemm(xt@, w@, bias@)  all@ = Add(b@, a@)
        i@, o@, f@, g@ = Split <axis=1, num_outputs=4> (all@) {LSTM_GATES}""",
    "lstm, joined operands": f"""
        both@ = Concat <axis=1> (xt@, h@)  all@ = Gemm(both@, wu@, bias@)
        i@, g@, forget@, o@ = Split <axis=1, num_outputs=4> (all@)
        f@ = Add(forget@, one) {LSTM_GATES}""",
    "lstm, a product for each gate": """
        wi@, wf@, wg@, wo@ = Split <axis=1, num_outputs=4> (w@)
        ui@, uf@, ug@, uo@ = Split <axis=1, num_outputs=4> (u@)
        bi@, bf@, bg@, bo@ = Split <num_outputs=4> (bias@)"""
    + "".join(
        f" x{k}@ = Gemm(xt@, w{k}@, b{k}@)  h{k}@ = MatMul(h@, u{k}@)"
        f" {k}@ = Add(x{k}@, h{k}@)"
        for k in "ifgo"
    )
    + LSTM_GATES,
    "gru": GRU_PARTS + KEEP_OR_NEW,
    "gru, as torch has it": GRU_PARTS
    + "p@ = Sub(h@, n@)  q@ = Mul(p@, z@)  h1@ = Add(q@, n@)",
    "rnn": f"{PRODUCTS}  all@ = Add(ab@, bias@)  h1@ = Tanh(all@)",
    "rnn, relu": f"{PRODUCTS}  h1@ = Relu(ab@)",
}
NEAR_MISSES = {
    "lstm, another activation": CELLS["lstm"].replace("Tanh(g@)", "Softsign(g@)"),
    "lstm, one gate twice": CELLS["lstm"].replace("Sigmoid(f@)", "Sigmoid(i@)"),
    "gru, reset first": GRU_PARTS.replace(
        "Mul(r@, hn@)", "MatMul(early@, square)"
    ).replace("reset@ =", "early@ = Mul(r@, h@)  reset@ =")
    + KEEP_OR_NEW,
    "gru, one bias": CELLS["gru"].replace("Add(b@, bias2@)", "Identity(b@)"),
    "gru, the update gate negated": GRU_PARTS
    + "p@ = Mul(z@, n@)  q@ = Sub(one, z@)  s@ = Mul(q@, h@)  h1@ = Add(p@, s@)",
}
GATES = {"lstm": 4, "gru": 3, "rnn": 1}
SIZE = 5


def kind_of(name):
    return name.partition(",")[0]


def text_of(name):
    return (CELLS | NEAR_MISSES)[name]


def model_of(name, inputs, body, outputs="y", **more):
    """With the weights that `body` reads, for copies `_a` and `_b` of the cell."""
    width = GATES[kind_of(name)] * SIZE
    shapes = {"w": (SIZE, width), "u": (SIZE, width), "wu": (2 * SIZE, width)}
    shapes |= {"bias": (width,), "bias2": (width,)}
    names = [(n + copy, shape) for n, shape in shapes.items() for copy in ("_a", "_b")]
    constants = {n: randn(*s, seed=seed) / 2 for seed, (n, s) in enumerate(names)}
    constants |= {"square": randn(SIZE, SIZE), "one": 1.0, "zero": 0.0}
    constants |= {"i0": np.int32(0), "i1": np.int32(1), "size": [SIZE]}
    constants |= {"first": [0], "second": [1], "last": [-1], "end": [2**31 - 1]}
    words = set(body.translate(str.maketrans("(),", "   ")).split())
    used = {n: value for n, value in constants.items() if n in words}
    return build(inputs, body, outputs, **used, **more)


def select(result, new, old):
    return f"""{result}n = Mul(on@, {new})  {result}o = Mul({old}, off@)
        {result} = Add({result}n, {result}o)"""


# Keras's input is [batch, time, features], and tf2onnx runs the loop over `steps`.
START = """
    steps = Transpose <perm=[1, 0, 2]> (x)
    batch = Shape <end=1> (x)  times = Shape <start=1, end=2> (x)
    trips = Squeeze(times)
    limit = Cast <to=6> (trips)  bound = Cast <to=1> (limit)  begin = Less(zero, bound)
    go = And(begin, begin)  shape = Concat <axis=0> (batch, size)
    zeros = Expand(zero, shape)  lengths = Expand(times, batch)
    backwards = ReverseSequence(steps, lengths)
"""
FLAGS = """
    wide = Unsqueeze(mask, last)  flags = Transpose <perm=[1, 0, 2]> (wide)
    backflags = ReverseSequence(flags, lengths)
"""


def keras_loop(name, copy="_a", back=False, mask=None, start="zeros", stop="limit"):
    """Gives `hs`, `hn`, `cn` and `end`, the last step. A skipped one gives `mask`."""
    cell, x = text_of(name), "backwards" if back else "steps"
    if kind_of(name) != "lstm":
        cell += " c1@ = Identity(c@)"
    if mask:
        cell += f"""
            flag@ = Gather({"backflags" if back else "flags"}, t@)  unflag@ = Not(flag@)
            on@ = Cast <to=1> (flag@)  off@ = Cast <to=1> (unflag@)
            {select("h2@", "h1@", "h@")} {select("y@", "h1@", mask)}
            {select("c2@", "c1@", "c@") if "lstm" in name else "c2@ = Identity(c@)"}"""
    else:
        cell += " h2@ = Identity(h1@)  c2@ = Identity(c1@)  y@ = Identity(h1@)"
    weight = "wu" if "wu@" in cell else "w"
    cell = cell.replace(f"{weight}@", "carried@")
    state = f"float[?, {SIZE}]"
    return f"""
        tn@, outn@, hn@_, cn@_, stopn@, wn@, hs@_ = Loop(
            trips, go, i0, zeros, {start}, {start}, {stop}, {weight}@
        ) <body = step (
            int64 trip@, bool running@, int32 t@, {state} out@, {state} h@, {state} c@,
            int32 stop@, float[?, ?] carried@
        ) => (
            bool more@, int32 t1@, {state} out1@, {state} h2@, {state} c2@,
            int32 stop1@, float[?, ?] carried1@, {state} y@
        ) {{
            xt@ = Gather({x}, t@)  {cell}  out1@ = Identity(y@)
            t1@ = Add(t@, i1)  stop1@ = Identity(stop@)  carried1@ = Identity(carried@)
            t1f@ = Cast <to=1> (t1@)  stopf@ = Cast <to=1> (stop@)
            tripf@ = Cast <to=1> (trip@)
            below@ = Less(t1f@, stopf@)  allowed@ = Less(tripf@, bound)
            more@ = And(allowed@, below@)
        }}>
        tail@ = Slice(hs@_, last, end, first)  end@_ = Squeeze(tail@, first)
    """.replace("@_", copy.upper()).replace("@", copy)


X = f"float[N, T, {SIZE}] x"
MASKED = f"{X}, bool[N, T] mask"
# Padding after, before and inside a sequence, none at all, and nothing else.
MASK = np.array([[1, 1, 0, 0], [0, 0, 1, 1], [0, 1, 0, 1], [1] * 4, [0] * 4], bool)
FEEDS = [{"x": randn(2, 3, SIZE)}, {"x": randn(1, 1, SIZE)}]
MASKED_FEEDS = [
    {"x": randn(5, 4, SIZE), "mask": MASK},
    {"x": randn(3, 4, SIZE), "mask": MASK[:3]},
    {"x": randn(1, 4, SIZE), "mask": MASK[4:]},
]
BATCH_FIRST = "y = Transpose <perm=[1, 0, 2]> (hs_A)"


def layers_of(module):
    kinds = nn.RNNBase, nn.RNNCellBase
    return [each for each in module.modules() if isinstance(each, kinds)]


def the_layer(model, *feeds):
    """Check the results, and that one layer has all the weights and no loop is left."""
    module = check(model, *feeds)
    [layer] = layers_of(module)
    assert len(list(module.parameters())) == len(list(layer.parameters()))
    assert " in range(" not in code_of(model)
    return layer


def one_step(name, after="", outputs="h1_a", state="N"):
    inputs = f"float[N, {SIZE}] xt_a, float[{state}, {SIZE}] h_a"
    inputs += f", float[{state}, {SIZE}] c_a"
    body = text_of(name).replace("@", "_a") + after
    feeds = {"xt_a": randn(3, SIZE)}
    feeds |= {
        n: randn(3 if state == "N" else state, SIZE, seed=ord(n[0]))
        for n in ("h_a", "c_a")
    }
    return model_of(name, inputs, body, outputs), feeds


@pytest.mark.parametrize("name", [name for name in CELLS if kind_of(name) != "rnn"])
def test_gates_become_a_cell(name):
    cell = the_layer(*one_step(name))
    assert type(cell).__name__ == f"{kind_of(name).upper()}Cell"


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in NEAR_MISSES),
        ("rnn", {}),
        ("lstm", {"outputs": "h1_a, f_as"}),
        ("lstm", {"after": " y = MatMul(c_a, w_a)", "outputs": "h1_a, y"}),
        ("lstm", {"state": 1}),
    ],
)
def test_gates_that_no_cell_has_stay(name, options):
    assert not layers_of(check(*one_step(name, **options)))


def renamed(model, names):
    for tensor in model.graph.initializer:
        tensor.name = names.get(tensor.name, tensor.name)
    for node in model.graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
    return model


def test_a_cell_has_the_originals_names_and_values():
    original = nn.LSTMCell(SIZE, SIZE).state_dict()
    body = f"""
        b@ = Gemm <transB=1> (h@, weight_hh, bias_hh)
        a@ = Gemm <transB=1> (xt@, weight_ih, bias_ih)  all@ = Add(b@, a@)
        i@, f@, g@, o@ = Split <axis=1, num_outputs=4> (all@) {LSTM_GATES}"""
    inputs = ", ".join(f"float[N, {SIZE}] {name}" for name in ("xt", "h", "c"))
    arrays = {name: tensor.numpy() for name, tensor in original.items()}
    model = build(inputs, body.replace("@", ""), "h1, c1", **arrays)
    renamed(model, {name: f"decoder.rnn.{name}" for name in original})
    found = onnx2fx.load(model).decoder.rnn
    assert isinstance(found, nn.LSTMCell)
    torch.testing.assert_close(found.state_dict(), original, rtol=0, atol=0)


def test_a_cell_made_of_named_layers_keeps_their_names():
    model, feeds = one_step("lstm, two biases")
    names = {"w_a": "x2h.weight", "bias_a": "x2h.bias"}
    names |= {"u_a": "h2h.weight", "bias2_a": "h2h.bias"}
    module = check(renamed(model, names), feeds)
    assert set(module.state_dict()) == set(names.values())


@pytest.mark.parametrize("name", CELLS)
def test_a_loop_over_a_cell_becomes_a_layer(name):
    outputs = "y, end_A, hn_A, outn_a" + ", cn_A" * ("lstm" in name)
    model = model_of(name, X, START + keras_loop(name) + BATCH_FIRST, outputs)
    layer = the_layer(model, *FEEDS)
    assert type(layer).__name__ == kind_of(name).upper() and layer.batch_first
    assert not {"zeros", "transpose"} & set(code_of(model).replace("(", ".").split("."))


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_another_cell_gives_a_plain_loop(name):
    model = model_of(name, X, START + keras_loop(name) + BATCH_FIRST)
    assert not layers_of(check(model, *FEEDS))
    code = code_of(model)
    assert "for i in range(" in code and "[i]" in code
    assert "break" not in code and "torch.tensor(" not in code


def test_a_loop_that_stops_early_keeps_its_condition():
    body = START + "fewer = Sub(limit, i1)" + keras_loop("gru", stop="fewer")
    model = model_of("gru", X, body + BATCH_FIRST)
    [cell] = layers_of(check(model, *FEEDS))
    assert isinstance(cell, nn.GRUCell) and "break" in code_of(model)


def endless(start="begin", stop="limit"):
    """TensorFlow 2 gives no trip count where the length is dynamic."""
    loop = keras_loop("gru", stop=stop).replace("trips, go", f'"", {start}')
    loop = loop.replace("And(allowed_a, below_a)", "Identity(below_a)")
    others = "fewer = Sub(limit, i1)  long = Less(one, bound)"
    return model_of("gru", X, START + others + loop + BATCH_FIRST)


def test_a_loop_that_only_its_condition_counts_becomes_a_layer():
    assert isinstance(the_layer(endless(), *FEEDS), nn.GRU)


@pytest.mark.parametrize("options", [{"start": "long"}, {"stop": "fewer"}])
def test_a_loop_that_starts_and_stops_by_different_counts_keeps_both(options):
    model = endless(**options)
    module = check(model, FEEDS[0])
    assert "itertools.count()" in code_of(model)
    steps = module(torch.from_numpy(FEEDS[1]["x"])).shape[1]
    assert steps == ("stop" in options)


def test_a_loop_over_part_of_a_sequence_stays():
    start = START.replace("trips = Squeeze(times)", "trips = Identity(two)")
    model = model_of("gru", X, start + keras_loop("gru") + BATCH_FIRST, two=2)
    [cell] = layers_of(check(model, FEEDS[0]))
    assert isinstance(cell, nn.GRUCell)


def test_a_loop_over_one_sequence_without_a_batch_stays():
    cell = CELLS["gru"].replace("@", "_a")
    body = f"""y = Scan <num_scan_inputs=1,
        body = step (float[1, {SIZE}] h_a, float[{SIZE}] row) => (float[1, {SIZE}] h1_a)
        {{ xt_a = Unsqueeze(row, first)  {cell} }}> (h0, x)"""
    model = model_of("gru", f"float[T, {SIZE}] x, float[1, {SIZE}] h0", body)
    [found] = layers_of(check(model, {"x": randn(3, SIZE), "h0": randn(1, SIZE)}))
    assert isinstance(found, nn.GRUCell)


def test_a_scan_becomes_a_layer():
    cell, row = CELLS["gru"].replace("@", "_a"), f"float[N, {SIZE}]"
    body = f"""last_h, y = Scan <num_scan_inputs=1, scan_input_axes=[1],
        scan_input_directions=[1], scan_output_axes=[2],
        body = step ({row} h_a, {row} xt_a) => ({row} h1_a, {row} out) {{
            {cell}  out = Identity(h1_a)
        }}> (h0, x)"""
    model = model_of("gru", f"{X}, {row} h0", body, "y, last_h")
    assert isinstance(the_layer(model, FEEDS[0] | {"h0": randn(2, SIZE)}), nn.GRU)


@pytest.mark.parametrize("skipped", ["out@", "zeros"])
@pytest.mark.parametrize(
    ("name", "outputs"),
    [("gru", "y, hn_A"), ("lstm", "y, hn_A, cn_A"), ("rnn", "end_A")],
)
def test_a_mask_skips_steps(name, outputs, skipped):
    body = START + FLAGS + keras_loop(name, mask=skipped) + BATCH_FIRST
    model = model_of(name, MASKED, body, outputs)
    the_layer(model, *MASKED_FEEDS)
    assert ("pack_padded_sequence(" in code_of(model)) == (name == "lstm")


def test_a_masked_layer_starts_from_a_given_state():
    body = START + FLAGS + keras_loop("gru", mask="out@", start="h0") + BATCH_FIRST
    model = model_of("gru", f"{MASKED}, float[N, {SIZE}] h0", body, "y, hn_A")
    the_layer(model, MASKED_FEEDS[0] | {"h0": randn(5, SIZE)})


def test_outputs_that_repeat_a_given_state_stay_a_loop():
    body = START + FLAGS + keras_loop("gru", mask="h@", start="h0") + BATCH_FIRST
    model = model_of("gru", f"{MASKED}, float[N, {SIZE}] h0", body)
    [cell] = layers_of(check(model, MASKED_FEEDS[0] | {"h0": randn(5, SIZE)}))
    assert isinstance(cell, nn.GRUCell)


def unrolled(name, order, stacked=(0, 1, 2), outputs="y"):
    body, h, c = "", "h0", "h0"
    for t in order:
        cell = re.sub(r"\b(w|u|bias|bias2)@", r"\1_a", CELLS[name])
        step = f"""xt@ = Gather <axis=1> (x, at{t})  h@ = Identity({h})
            c@ = Identity({c})  {cell}  row@ = Unsqueeze(h1@, second)"""
        body += step.replace("@", f"_{t}") + "\n"
        h, c = f"h1_{t}", f"c1_{t}" if "lstm" in name else "h0"
    body += f"y = Concat <axis=1> ({', '.join(f'row_{t}' for t in stacked)})"
    inputs = f"float[N, 3, {SIZE}] x, float[N, {SIZE}] h0"
    model = model_of(name, inputs, body, outputs, **{f"at{t}": t for t in order})
    return model, FEEDS[0] | {"h0": randn(2, SIZE)}


@pytest.mark.parametrize(
    ("name", "order", "outputs"),
    [("lstm", (0, 1, 2), "y, h1_1, c1_2"), ("gru", (2, 1, 0), "y, h1_0")],
)
def test_an_unrolled_cell_becomes_a_layer(name, order, outputs):
    model, feeds = unrolled(name, order, outputs=outputs)
    assert type(the_layer(model, feeds)).__name__ == name.upper()
    assert "stack" not in code_of(model)


@pytest.mark.parametrize(
    ("order", "outputs"), [((0, 2, 1), "y"), ((0, 1), "y"), ((0, 1, 2), "y, c1_1")]
)
def test_other_calls_of_a_cell_share_it(order, outputs):
    assert isinstance(the_layer(*unrolled("lstm", order, order, outputs)), nn.LSTMCell)


JOINS = {
    "sequence": """turned = ReverseSequence(hs_B, lengths)
        both = Concat <axis=2> (hs_A, turned)  y = Transpose <perm=[1, 0, 2]> (both)""",
    "last": "y = Concat <axis=1> (end_A, end_B)",
    "states": "y = Sub(hn_A, hn_B)",
    "swapped and unturned": "y = Concat <axis=2> (hs_B, hs_A)",
}


def two_ways(name, join, mask=None, inputs=X, start="zeros"):
    loops = keras_loop(name, "_b", True, mask, start) + keras_loop(name, mask=mask)
    return model_of(name, inputs, START + FLAGS * bool(mask) + loops + JOINS[join])


@pytest.mark.parametrize("join", JOINS)
def test_two_directions_become_one_layer(join):
    model = two_ways("gru", join)
    assert the_layer(model, *FEEDS).bidirectional
    assert ("flip" in code_of(model)) == ("unturned" in join)


def test_one_of_two_directions_starts_from_a_given_state():
    model = two_ways("lstm", "sequence", None, f"{X}, float[N, {SIZE}] h0", "h0")
    assert the_layer(model, FEEDS[0] | {"h0": randn(2, SIZE)}).bidirectional


def test_two_directions_with_the_same_weights_call_one_layer():
    back = re.sub(r"\b(w|u|bias|bias2)_b", r"\1_a", keras_loop("gru", "_b", True))
    model = model_of("gru", X, START + keras_loop("gru") + back + JOINS["last"])
    assert not the_layer(model, *FEEDS).bidirectional


def test_a_direction_that_starts_from_the_other_stays_apart():
    loops = keras_loop("gru") + keras_loop("gru", "_b", True, start="hn_A")
    module = check(model_of("gru", X, START + loops + JOINS["last"]), *FEEDS)
    assert [layer.bidirectional for layer in layers_of(module)] == [False, False]


@pytest.mark.parametrize(("join", "skipped"), [("sequence", "zeros"), ("last", "out@")])
def test_two_masked_directions_become_one_layer(join, skipped):
    model = two_ways("lstm", join, skipped, MASKED)
    assert the_layer(model, *MASKED_FEEDS).bidirectional


def test_masked_directions_that_repeat_their_outputs_stay_apart():
    module = check(two_ways("gru", "sequence", "out@", MASKED), *MASKED_FEEDS)
    assert [layer.bidirectional for layer in layers_of(module)] == [False, False]


@pytest.mark.parametrize(
    "halves",
    [
        "a = Slice(ys, first, second, second)  b = Slice(ys, second, end, second)",
        "a, b = Split <axis=1, num_outputs=2> (ys)",
    ],
)
def test_a_bidirectional_node_loses_its_zeros_and_views(halves):
    body = f"""{START}
        half = Unsqueeze(zeros, first)  state = Concat <axis=0> (half, half)
        ys = LSTM <direction="bidirectional", hidden_size={SIZE}> (
            steps, W, R, "", "", state, state)
        {halves}
        forth = Squeeze(a, second)  back = Squeeze(b, second)
        both = Concat <axis=2> (forth, back)  y = Transpose <perm=[1, 0, 2]> (both)"""
    weights = {name: randn(2, 4 * SIZE, SIZE, seed=ord(name)) for name in "WR"}
    model = model_of("lstm", X, body, **weights)
    the_layer(model, *FEEDS)
    assert "return self.lstm(x)[0]\n" in code_of(model)


@pytest.mark.parametrize("name", ["lstm", "lstm, joined operands", "gru"])
def test_trained_weights_go_back_into_the_file(name):
    """Even those of a second bias, which the file doesn't have."""
    body = START + FLAGS + keras_loop(name, mask="out@") + BATCH_FIRST
    model = model_of(name, MASKED, body)
    module, [feeds, *_] = onnx2fx.load(model).train(), MASKED_FEEDS
    module(*arguments(model, feeds)).square().sum().backward()
    assert all(weight.grad.any() for weight in module.parameters())
    torch.optim.SGD(module.parameters(), 0.1).step()

    stored = pipeline.translate(read(model), "model.onnx", Options()).tensors
    patches = merged(
        item
        for key, value in module.state_dict().items()
        for item in stored[key].recipe.invert(value).items()
    )
    by_name = {tensor.name: tensor for tensor in model.graph.initializer}
    for source, patch in patches.items():
        by_name[source.name].raw_data = patch.over(source.read()).numpy().tobytes()
    got = module(*arguments(model, feeds)).detach()
    assert_same(got, run_onnxruntime(model, feeds))
