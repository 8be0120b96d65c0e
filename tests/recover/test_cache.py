"""Per-layer state is a list inside the module, and may be left out."""

import copy
import functools

import numpy as np
import onnx
import pytest
import torch

import onnx2fx
from onnx2fx import backend, pipeline
from onnx2fx.ir.run import runnable
from onnx2fx.options import Options
from onnx2fx.passes.runner import run
from onnx2fx.reader import read
from onnx2fx.recover import recovery_passes
from tests.recover.cached_models import Decoder
from tests.recover.exports import convert, export, without_names
from tests.support import assert_same, check, code_of, parse, randn, run_onnxruntime

LAYOUTS = {
    "plain": {"kinds": "aaaa"},
    "in_the_middle": {"kinds": "aaaa", "gain_last": True},
    "keys_first": {"kinds": "aaaa", "by_part": True},
    "from_one": {"kinds": "aaaa", "first": 1},
    "streaming": {"kinds": "cccc"},
    "hybrid": {"kinds": "caacca"},
    "hybrid_by_part": {"kinds": "cacca", "by_part": True, "gain_last": True},
    "with_gaps": {"kinds": "asasa"},
}
each_layout = pytest.mark.parametrize("layout", LAYOUTS)


@functools.cache
def exported(layout):
    return Decoder(**LAYOUTS[layout]).export()


@functools.cache
def converted(layout):
    return Decoder(**LAYOUTS[layout]), onnx2fx.load(exported(layout))


def arrays(feeds):
    return {name: x.numpy() for name, x in feeds.items()}


def keywords(feeds):
    return {name.replace(".", "_"): x for name, x in feeds.items()}


def without_cache(feeds):
    return {name: x for name, x in feeds.items() if not name.startswith("past")}


def assert_agrees(got, net, feeds):
    torch.testing.assert_close(got, net(*feeds.values()), rtol=1e-4, atol=1e-5)


@each_layout
def test_calls_by_position_and_by_name(layout):
    net, module = converted(layout)
    feeds = net.feeds(past=2, batch=3)
    check(exported(layout), arrays(feeds))
    for count in range(len(feeds) + 1):
        given, named = [*feeds.values()][:count], [*keywords(feeds).items()][count:]
        assert_agrees(module(*given, **dict(reversed(named))), net, feeds)


@each_layout
def test_a_cache_that_is_left_out_is_empty(layout):
    net, module = converted(layout)
    feeds = net.feeds(past=0, batch=3)
    assert_agrees(module(*without_cache(feeds).values()), net, feeds)
    assert_agrees(module(**without_cache(feeds)), net, feeds)


@each_layout
def test_layers_can_be_deleted(layout):
    net, module = Decoder(**LAYOUTS[layout]), onnx2fx.load(exported(layout))
    whole = net.feeds(past=2)
    del net.model.layers[2:], module.model.layers[2:]
    feeds = {name: whole[name] for name in net.feeds(past=2)}
    for given in (feeds, whole):
        assert_agrees(module(*given.values()), net, feeds)
        assert_agrees(module(**keywords(given)), net, feeds)
    empty = net.feeds(past=0)
    assert_agrees(module(**without_cache(empty)), net, empty)


@each_layout
def test_a_wrong_cache_is_refused(layout):
    net, module = converted(layout)
    named = keywords(net.feeds(past=2))
    last = [name for name in named if name.startswith("past")][-1]
    partial = {name: x for name, x in named.items() if name != last}
    with pytest.raises(TypeError, match=f"missing: {last}$"):
        module(**partial)
    with pytest.raises(TypeError, match=r"unknown or repeated inputs: pats$"):
        module(**partial, pats=named[last])
    with pytest.raises(TypeError, match="missing"):
        module(*partial.values())
    with pytest.raises(TypeError, match=r"repeated inputs|missing"):
        module(*named.values(), **{last: named[last]})
    with pytest.raises(TypeError, match="gain"):
        module(named["x"])


@pytest.mark.parametrize("layout", ["in_the_middle", "keys_first", "hybrid_by_part"])
def test_it_compiles_as_one_graph(layout):
    net, module = converted(layout)
    torch.compiler.reset()
    compiled = torch.compile(module, fullgraph=True, backend="eager")
    feeds, empty = net.feeds(past=2), net.feeds(past=0)
    assert_agrees(compiled(*feeds.values()), net, feeds)
    assert_agrees(compiled(**keywords(feeds)), net, feeds)
    assert_agrees(compiled(**without_cache(empty)), net, empty)


def test_it_trains_with_no_cache():
    net, module = Decoder(**LAYOUTS["hybrid"]), onnx2fx.load(exported("hybrid"))
    feeds = net.feeds(past=0)
    net(*feeds.values())[0].square().sum().backward()
    module(**without_cache(feeds))[0].square().sum().backward()
    got, wanted = ({n: p.grad for n, p in m.named_parameters()} for m in (module, net))
    torch.testing.assert_close(got, wanted, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("by_part", [False, True])
@pytest.mark.parametrize("kinds", ["a", "c", "x"])
def test_the_length_does_not_depend_on_the_number_of_layers(kinds, by_part):
    codes = [code_of(Decoder(kinds * n, by_part).export()) for n in (3, 9)]
    assert len(codes[0].splitlines()) == len(codes[1].splitlines())
    assert "for layer, cache in zip(self.layers, past, strict=True):" in codes[1]


@pytest.mark.parametrize("kinds", ["a", "aa", "sa", "as", "ac", "saas"])
def test_short_and_uneven_stacks(kinds):
    net = Decoder(kinds)
    module, empty = check(net.export(), arrays(net.feeds(past=2))), net.feeds(past=0)
    assert_agrees(module(**without_cache(empty)), net, empty)


def test_a_cache_with_a_part_that_is_only_read_is_required():
    net = Decoder("xxx")
    feeds = net.feeds(past=2)
    module = check(net.export(), arrays(feeds))
    with pytest.raises(TypeError, match="the cache is required"):
        module(**without_cache(feeds))


@pytest.mark.parametrize("layout", ["plain", "hybrid_by_part"])
@pytest.mark.parametrize("flat", [False, True])
def test_a_file_without_names(layout, flat):
    net = Decoder(**LAYOUTS[layout])
    model, empty = without_names(net.export()), net.feeds(past=0)
    module = check(model, arrays(net.feeds(past=2)), flat=flat)
    assert_agrees(module(**without_cache(empty)), net, empty)


@each_layout
def test_the_intermediate_form_still_runs(layout):
    net = Decoder(**LAYOUTS[layout])
    program, feeds = (
        pipeline.to_program(read(exported(layout)), Options()),
        net.feeds(2),
    )
    run(program, recovery_passes(Options()))
    assert_agrees(runnable(program)(*feeds.values()), net, feeds)


def with_float64_ports(model):
    """As converters to another precision do, it adds a nameless Cast at each port."""
    graph, before, after = model.graph, [], []
    for port in [*graph.input, *graph.output]:
        names = [port.name, f"{port.name}_inner"]
        for node in graph.node:
            for listed in (node.input, node.output):
                listed[:] = [names[1] if n == port.name else n for n in listed]
        if port in graph.input:
            before.append(onnx.helper.make_node("Cast", names[:1], names[1:], to=1))
        else:
            after.append(onnx.helper.make_node("Cast", names[1:], names[:1], to=11))
        port.type.tensor_type.elem_type = onnx.TensorProto.DOUBLE
    nodes = [*before, *map(copy.copy, graph.node), *after]
    del graph.node[:]
    graph.node.extend(nodes)
    return model


def test_casts_at_the_ports_are_part_of_the_layer():
    net = Decoder("aaa")
    model = with_float64_ports(net.export())
    feeds, empty = ({n: x.double() for n, x in net.feeds(p).items()} for p in (2, 0))
    module = check(model, arrays(feeds))
    assert_same(module(**without_cache(empty)), run_onnxruntime(model, arrays(empty)))
    assert "for layer, cache in" in code_of(model)
    assert "torch.zeros" not in code_of(model)


def test_a_model_with_more_layers_takes_more_caches():
    net, larger = Decoder("a" * 6), onnx2fx.load(exported("plain"))
    larger.model.layers.extend(copy.deepcopy(larger.model.layers[:2]))
    larger.load_state_dict(net.state_dict())
    feeds = net.feeds(past=2)
    assert_agrees(larger(*feeds.values()), net, feeds)


def test_a_hybrid_refuses_a_cache_that_leaves_out_new_layers():
    net, module = Decoder(**LAYOUTS["hybrid"]), onnx2fx.load(exported("hybrid"))
    module.model.layers.append(module.model.layers[0])
    with pytest.raises(TypeError, match="lacks the layers that were added"):
        module(*net.feeds(past=2).values())


def test_the_length_of_a_hybrid_does_not_depend_on_the_number_of_layers():
    codes = [code_of(Decoder("cca" * n, by_part=True).export()) for n in (2, 3)]
    assert len(codes[0].splitlines()) == len(codes[1].splitlines())


class Hybrid(torch.nn.Module):
    """Only the layers of one kind take a second input, and none has a cache."""

    def __init__(self, kinds):
        super().__init__()
        self.layers = torch.nn.ModuleList(Gated() for _ in kinds)
        self.kinds = kinds

    def forward(self, x, gain):
        for kind, layer in zip(self.kinds, self.layers, strict=False):
            x = layer(x, gain if kind == "g" else None)
        return x


class Gated(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)

    def forward(self, x, gain):
        h = self.a(x).tanh()
        return x + self.b(h if gain is None else h * gain)


@pytest.mark.parametrize(
    ("kinds", "test"), [("..g.", "i == 2"), (".g..gg..", "i in (1, 4, 5)")]
)
def test_layers_of_two_kinds_share_one_loop(kinds, test):
    net, inputs = Hybrid(kinds), (torch.randn(2, 4), torch.randn(4))
    model = export(net, *inputs)
    module = convert(model, *inputs)
    assert f"if {test}:" in code_of(model)
    del net.layers[3:], module.layers[3:]
    torch.testing.assert_close(module(*inputs), net(*inputs))


def stream(inputs, outputs, body="", **initializers):
    """Two steps that each add their state to `x`, and give the sum as the next."""
    (a, b), (c, d) = inputs.split(), outputs.split()
    return parse(
        f"""g (float[N, 2] x, float[N, 2] {a}, float[N, 2] {b}, float[1] after)
        => (float[N, 2] y, float[N, 2] {c}, float[N, 2] {d}) {{
            {c} = Add(x, {a})
            h = Tanh({c})
            {d} = Add(h, {b})
            {body or f"y = Mul({d}, after)"}
        }}""",
        **initializers,
    )


def feeds_for(model):
    names = [each.name for each in model.graph.input][:4]
    shapes = [(3, 2)] * 3 + [(1,)]
    return {
        n: randn(*s, seed=i) for i, (n, s) in enumerate(zip(names, shapes, strict=True))
    }


@pytest.mark.parametrize(
    ("inputs", "outputs", "is_state"),
    [
        ("state0 state1", "out0 out1", True),
        ("in_cache_1 in_cache_2", "out_cache_1 out_cache_2", True),
        ("avg_0 avg_1", "new_avg_0 new_avg_1", True),
        ("input_0 input_1", "output_0 output_1", False),
        ("state1 state0", "new1 new0", False),
        ("state0 state1", "state2 state3", False),
    ],
)
def test_which_numbered_inputs_are_state(inputs, outputs, is_state):
    model = stream(inputs, outputs)
    feeds = feeds_for(model)
    module = check(model, feeds)
    x, after = torch.tensor(feeds["x"]), torch.tensor(feeds["after"])
    if is_state:
        feeds |= dict.fromkeys(inputs.split(), np.zeros((3, 2), np.float32))
        assert_same(module(x, after), run_onnxruntime(model, feeds))
    else:
        with pytest.raises(TypeError, match="missing 2 required"):
            module(x, after=after)


ODD_GRAPHS = {
    "passed_through": "n0 = Add(x, state0) n1 = Identity(state1) y = Mul(n0, state1)",
    "unread": "n0 = Add(x, state0) n1 = Tanh(n0) y = Neg(n1)",
    "one_value_twice": """h = Add(x, state0) n0 = Add(h, state1)
        n1 = Identity(n0) y = Identity(n0)""",
    "only_measured": """s = Shape(state0) n0 = ConstantOfShape(s)
        n1 = Add(n0, state1) y = Add(x, n1)""",
    "combined_first": "n0 = Sub(state0, state1) n1 = Add(x, n0) y = Tanh(n1)",
    "in_a_branch": """t = ReduceSum<keepdims=0>(x) z = Constant<value_float=0.0>()
        c = Greater(t, z)
        n0, n1 = If(c) <
            then_branch = a () => (p, q) { p = Add(x, state0) q = Sub(x, state1) },
            else_branch = b () => (r, s) { r = Neg(x) s = Mul(x, state0) }>
        y = Add(n0, n1)""",
}


@pytest.mark.parametrize("name", ODD_GRAPHS)
def test_state_that_is_used_oddly(name):
    model = parse(
        f"""g (float[N, 2] x, float[N, 2] state0, float[N, 2] state1)
        => (float[N, 2] n0, float[N, 2] n1, float[N, 2] y) {{ {ODD_GRAPHS[name]} }}"""
    )
    x, zeros = randn(3, 2), np.zeros((3, 2), np.float32)
    states = {"state0": randn(3, 2, seed=1), "state1": randn(3, 2, seed=2)}
    module = check(model, {"x": x, **states}, {"x": -x, **states})
    wanted = run_onnxruntime(model, {"x": x, "state0": zeros, "state1": zeros})
    assert_same(module(torch.tensor(x)), wanted)


def test_state_whose_size_no_input_tells_is_required():
    model = parse(
        """g (float[N, 2] x, float[M, 2] state0, float[M, 2] state1)
        => (float[M, 2] n0, float[M, 2] n1, float[N, 2] y) {
            n0 = Tanh(state0) n1 = Mul(n0, state1) y = Neg(x)
        }"""
    )
    feeds = {"x": randn(3, 2), "state0": randn(4, 2), "state1": randn(4, 2, seed=1)}
    with pytest.raises(TypeError, match="the cache is required"):
        check(model, feeds)(torch.ones(3, 2))


def test_an_optional_input_after_the_state_keeps_its_place():
    model = parse(
        """g (float[2] state0, float[2] state1, optional(float[2]) x)
        => (float[2] new0, float[2] new1, bool y) {
            new0 = Tanh(state0) new1 = Mul(new0, state1) y = OptionalHasElement(x)
        }"""
    )
    ones = torch.ones(2)
    assert not onnx2fx.load(model)(ones, ones, x=None)[2]


def test_one_output_stays_a_tensor():
    model = parse(
        "g (float[2] x, float[2] past0) => (present0) { present0 = Add(x, past0) }"
    )
    assert onnx2fx.load(model)(torch.ones(2), torch.ones(2)).tolist() == [2, 2]


def test_it_exports_with_and_without_a_cache():
    net, module = converted("in_the_middle")
    for past, inputs in [(2, net.feeds(2)), (0, without_cache(net.feeds(0)))]:
        program = torch.export.export(module, tuple(inputs.values()))
        assert_agrees(program.module()(*inputs.values()), net, net.feeds(past))


def test_an_input_with_a_default_beside_a_cache():
    body = "z = Mul(new1, after) \n y = Mul(z, scale)"
    model = stream("state0 state1", "new0 new1", body, scale=np.float32([2, 3]))
    model.graph.input.append(onnx.helper.make_tensor_value_info("scale", 1, [2]))
    feeds = feeds_for(model) | {"scale": np.float32([5, 7])}
    got = backend.prepare(model).run(feeds)
    np.testing.assert_allclose(got[0], run_onnxruntime(model, feeds)[0], rtol=1e-5)
    assert onnx2fx.verify(model).ok


def test_the_checks_of_a_cache_are_one_loop():
    model = parse(
        """g (float[N, 4] x, float[N, 2, 2] state0, float[N, 2, 2] state1)
        => (float[N, 2, 2] new0, float[N, 2, 2] new1) {
            rows = Constant <value_ints = [-1, 4]> ()
            squares = Constant <value_ints = [-1, 2, 2]> ()
            r0 = Reshape(state0, rows)
            r1 = Reshape(state1, rows)
            h0 = Add(x, r0)
            h1 = Add(h0, r1)
            new0 = Reshape(h0, squares)
            new1 = Reshape(h1, squares)
        }"""
    )
    states = {"state0": randn(3, 2, 2), "state1": randn(3, 2, 2, seed=1)}
    module = check(model, {"x": randn(3, 4), **states})
    assert code_of(model).count('raise ValueError("state') == 1
    with pytest.raises(ValueError, match=r"state\*.shape"):
        module(torch.ones(2, 4), torch.ones(2, 2, 2), torch.ones(1, 2, 4))
    assert torch.equal(module(torch.ones(2, 4))[1], torch.ones(2, 2, 2))
