"""Small files that stand for huge work are refused, under a cap on memory and CPU."""

import onnx
import pytest
import torch
from onnx import helper

import onnx2fx
from benchmarks.large_models import memory
from onnx2fx.reader import limits, read
from tests.files import in_child, linux_only, load_written, refusal, save
from tests.support import check, parse, randn

HEADER = '<domain: "com.microsoft", opset_import: ["" : 18, "com.microsoft" : 1]>'


def capped(function, room=2**29):
    cap = memory("VmData") + room
    assert in_child(function, DATA=cap, CPU=30) == 0


def functions(*bodies, attribute=""):
    """A model that calls F0, whose body is the first. NEXT calls the next one."""
    texts = [
        f"{HEADER} F{i} {attribute} (a) => (b) {{ {body} }}".replace(
            "NEXT", f"com.microsoft.F{i + 1}"
        )
        for i, body in enumerate(bodies)
    ]
    return parse("g (float[3] x) => (y) { y = com.microsoft.F0(x) }" + "".join(texts))


def nested(depth, op="If"):
    model = parse("g (float[3] x, bool c, int64 n) => (y) {}")
    graph, output = model.graph, "y"
    for level in range(depth):
        inner = f"y{level}"
        inputs = ["c"] if op == "If" else ["n", "", "x"]
        node = graph.node.add(op_type=op, input=inputs, output=[output])
        name = "then_branch" if op == "If" else "body"
        graph = node.attribute.add(name=name, type=onnx.AttributeProto.GRAPH).g
        if op == "If":
            other = parse(f"e () => (e{level}) {{ e{level} = Abs(x) }}").graph
            node.attribute.append(helper.make_attribute("else_branch", other))
        else:
            for each in "ikv":
                graph.input.add(name=f"{each}{level}")
            graph.output.add(name=f"k{level}")
        graph.output.add(name=inner)
        graph.name, output = "inner", inner
    graph.node.add(op_type="Neg", input=["x"], output=[output])
    return model


def graph_passed_twice():
    branches = "then_branch: graph = @g, else_branch: graph = @g"
    body = f"b = NEXT<g = h () => (r) {{ r = If(a) <{branches}> }}>(a)"
    first = "b = NEXT<g = h () => (r) { r = Abs(a) }>(a)"
    return functions(first, *[body] * 25, f"b = If(a) <{branches}>", attribute="<g>")


def huge_sparse():
    model = parse("g () => (y) { y = Abs(w) }")
    values = onnx.numpy_helper.from_array(randn(1), "w")
    where = helper.make_tensor("", onnx.TensorProto.INT64, [1], [0])
    model.graph.sparse_initializer.append(
        helper.make_sparse_tensor(values, where, [2**40])
    )
    return model


def framed(tag, data):
    size = bytes(len(data) >> shift & 0x7F | 0x80 for shift in (0, 7, 14, 21))
    return bytes([tag]) + size + b"\0" + data


def deep_bytes(depth):
    graph = b""
    for _ in range(depth):
        graph = framed(0x0A, framed(0x2A, framed(0x32, graph)))
    return b"\x08\x08" + framed(0x3A, graph)


BOMBS = {
    "doubling functions": (
        lambda: functions(*["t = NEXT(a)  b = NEXT(t)"] * 50, "b = Abs(a)"),
        "expand to more than 250,000 nodes",
    ),
    "doubling graph attributes": (graph_passed_twice, "expand to more than"),
    "recursion": (
        lambda: functions("b = NEXT(a)", "b = com.microsoft.F0(a)"),
        "'F0' calls itself",
    ),
    "deep calls": (
        lambda: functions(*["b = NEXT(a)"] * 2000, "b = Abs(a)"),
        "nested more than 64 deep",
    ),
    "deep subgraphs": (lambda: nested(31), "nested more than 30 deep"),
    "deeper than protobuf": (lambda: deep_bytes(40), "nested more than 30 deep"),
    "deeper than the stack": (lambda: deep_bytes(5000), "nested more than 30 deep"),
    "deep text": (
        lambda: b"<ir_version: 8> " + b"g () => (y) { y = If(c) <b = " * 100_000,
        "nested more than 30 deep",
    ),
    "many nodes": (
        lambda: b"\x08\x08" + framed(0x3A, b"\x0a\x00" * 20_000_000),
        "more than 1,000,000 nodes",
    ),
    "sparse": (huge_sparse, "more than 2 GiB"),
}


@linux_only
@pytest.mark.parametrize("name", BOMBS)
def test_bombs(tmp_path, name):
    make, cause = BOMBS[name]
    made, source = make(), tmp_path / "model.onnx"
    source.write_bytes(made if isinstance(made, bytes) else made.SerializeToString())

    def refuse():
        assert cause in refusal(source, tmp_path / "out")

    capped(refuse)


def test_node_limit_holds_for_protos(monkeypatch):
    monkeypatch.setattr(limits, "MAX_NODES", 8)
    read(nested(3))
    with pytest.raises(onnx2fx.Error, match="more than 8 nodes"):
        read(nested(4))


def test_models_at_the_limits_convert(tmp_path):
    x = randn(3)
    calls = functions(*["b = NEXT(a)"] * (limits.MAX_CALL_DEPTH - 1), "b = Abs(a)")
    check(calls, {"x": x}, expected=[[abs(x)]])
    source = save(nested(limits.MAX_SUBGRAPH_DEPTH), tmp_path / "deep.onnx")
    module = load_written(onnx2fx.convert(source, tmp_path).module_path)
    x = torch.from_numpy(x)
    assert torch.equal(module(x, torch.tensor(True), torch.tensor(1)), -x)


def test_more_loops_than_python_nests(tmp_path):
    assert "can't compile" in refusal(nested(25, "Loop"), tmp_path / "out")


HUGE = {
    "ConstantOfShape": "y = ConstantOfShape<value = float[1] {1}>(size)",
    "Expand": "y = Expand(one, size)",
    "Tile": "r = Reshape(one, ones)  y = Tile(r, size)",
    "Range": "y = Range(one, far, one)",
    "Pad": "r = Reshape(one, ones)  p = Concat<axis = 0>(size, size)  y = Pad(r, p)",
    "OneHot": "y = OneHot(one, far, ones)",
    "HannWindow": "y = HannWindow(far)",
    "Loop": 'y = Loop(far, "", one) <body = b (i, c, v) => (c, w) { w = Add(v, i) }>',
    "SplitToSequence": "r = Range(one, far, one)  y = SplitToSequence(r)",
    "Shape": "r = Range(one, far, one)  z = Reshape(one, r)  y = Shape(z)",
    "Concat": "c0 = Identity(size)"
    + "".join(f"  c{i + 1} = Concat<axis = 0>(c{i}, c{i})" for i in range(40))
    + "  y = Identity(c40)",
}


@linux_only
@pytest.mark.parametrize("op", HUGE)
def test_huge_constants_are_not_folded(tmp_path, op):
    constants = (
        "int64[2] size = {1000000, 1000000}, int64[2] ones = {1, 1}, "
        "int64 one = {1}, int64 far = {1000000000000}"
    )
    model = parse(f"g () => (y) <{constants}> {{ {HUGE[op]} }}")

    def convert():
        result = onnx2fx.convert(model, tmp_path)
        assert result.module_path.stat().st_size < 10_000
        assert result.weights_path.stat().st_size < 2**24

    capped(convert)


@linux_only
@pytest.mark.parametrize("doublings", [17, 19])
def test_many_small_folds_do_not_add_up(tmp_path, doublings):
    body = [f"c{i + 1} = Concat<axis = 0>(c{i}, c{i})" for i in range(doublings)]
    body += [f"c{i + 1} = Sin(c{i})" for i in range(doublings, 600)]
    model = parse(f"g () => (c600) <double[2] c0 = {{1, 2}}> {{ {' '.join(body)} }}")
    expected = torch.tensor([1.0, 2.0], dtype=torch.float64)
    for _ in range(doublings, 600):
        expected = expected.sin()

    def convert():
        # The two passes that fold may each use up their share.
        result = onnx2fx.convert(model, tmp_path)
        torch.testing.assert_close(load_written(result.module_path)()[-2:], expected)

    capped(convert, 3 * limits.MAX_FOLDED_BYTES)


def test_subgraphs_share_one_budget_for_folding(monkeypatch):
    def folded(branches):
        branch = """b () => (r{0}) {{
            e{0} = Expand(c, n)  s{0} = Cos(e{0})  r{0} = Add(s{0}, x)
        }}"""
        body = " ".join(
            f"y{i} = If<then_branch = {branch.format(i)}, "
            f"else_branch = e () => (z{i}) {{ z{i} = Neg(x) }}>(flag)"
            for i in range(branches)
        )
        outputs = ", ".join(f"y{i}" for i in range(branches))
        constants = "<float c = {2}, int64[1] n = {5000}>"
        text = f"g (float[5000] x, bool flag) => ({outputs}) {constants} {{ {body} }}"
        return sum(t.nbytes for t in onnx2fx.load(parse(text)).buffers())

    monkeypatch.setattr("onnx2fx.ir.folding.MAX_FOLDED_BYTES", 50_000)
    assert 20_000 <= folded(1) <= folded(6) <= 50_000
