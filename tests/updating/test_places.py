"""Weights go back wherever a file can hold them."""

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper

import onnx2fx
from tests.support import parse, randn, run_onnxruntime
from tests.updating.trip import Trip, tensors

X = {"x": randn(3, 4)}
HEAD = "g (float[N, 4] x) => (float[N, 4] y)"


def literal(*shape, seed=0):
    numbers = ", ".join(map(str, randn(*shape, seed=seed).flat))
    return f"float[{', '.join(map(str, shape))}] {{{numbers}}}"


def test_names_opsets_and_metadata_stay(tmp_path):
    model = parse(
        f"{HEAD} {{ h = MatMul(x, w) y = Add(h, b) }}", w=randn(4, 4), b=randn(4)
    )
    helper.set_model_props(model, {"names": "{0: 'heron'}"})
    model.producer_name = model.doc_string = model.graph.node[0].doc_string = "words"
    model.graph.initializer[0].doc_string = "more words"
    assert Trip(model, tmp_path).check(X).check.status == "passed"


def test_constant_nodes(tmp_path):
    floats = ", ".join(map(str, randn(4)))
    body = f"""w = Constant<value = {literal(4, 4)}>() h = MatMul(x, w)
        b = Constant<value_floats = [{floats}]>() y = Add(h, b)"""
    assert len(Trip(parse(f"{HEAD} {{ {body} }}"), tmp_path).check(X).changed) == 2


@pytest.mark.parametrize("field", ["raw_data", "float_data"])
def test_a_large_constant_in_a_branch(field, tmp_path):
    def branch(seed):
        w = randn(4, 400, seed=seed)
        data = w.tobytes() if field == "raw_data" else w.flatten()
        value = helper.make_tensor("", 1, w.shape, data, raw=field == "raw_data")
        graph = parse("b () => (float[N, 400] z) { z = MatMul(x, w) }").graph
        graph.node.insert(0, helper.make_node("Constant", [], ["w"], value=value))
        return graph

    model = parse("g (float[N, 4] x, bool c) => (float[N, 400] y) { }")
    node = helper.make_node(
        "If", ["c"], ["y"], then_branch=branch(1), else_branch=branch(2)
    )
    model.graph.node.append(node)
    Trip(model, tmp_path).check(*({**X, "c": np.array(c)} for c in (True, False)))


def branches():
    return parse(
        f"""g (float[N, 4] x, bool c) => (float[N, 4] y) {{ y = If(c) <
        then_branch = a () => (z) <float[4, 4] w = {literal(4, 4, seed=1)[11:]}>
            {{ z = MatMul(x, w) }},
        else_branch = b () => (z) <float[4, 4] w = {literal(4, 4, seed=2)[11:]}>
            {{ z = MatMul(x, w) }}>
        }}"""
    )


def test_namesakes_in_two_branches(tmp_path):
    Trip(branches(), tmp_path).check(*({**X, "c": np.array(c)} for c in (True, False)))


def test_a_fixed_input_leaves_the_other_branch_and_says_so(tmp_path):
    trip = Trip(branches(), tmp_path, fix={"c": False}).train()
    result = trip.update()
    [taken], [other] = (
        run_onnxruntime(trip.new(), {**X, "c": np.array(c)}) for c in (False, True)
    )
    wanted = trip.module(torch.from_numpy(X["x"])).detach()
    np.testing.assert_allclose(taken, wanted, atol=1e-5)
    np.testing.assert_allclose(other, X["x"] @ randn(4, 4, seed=1), atol=1e-5)
    assert "--fix" in result.warnings[0]


def test_what_a_cut_drops_stays_in_the_file(tmp_path):
    body = "h = MatMul(x, w) r = Relu(h) y = MatMul(r, v)"
    model = parse(f"{HEAD} {{ {body} }}", w=randn(4, 4), v=randn(4, 4, seed=1))
    trip = Trip(model, tmp_path, cut=["r"]).train()
    trip.update()
    new, [weight] = tensors(trip.new()), trip.module.parameters()
    assert np.array_equal(new["v"], randn(4, 4, seed=1))
    assert np.array_equal(new["w"], weight.detach().T)
    assert trip.new().graph.node == model.graph.node


def with_functions():
    return onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["" : 18, "local" : 1]>
        {HEAD} {{ h = local.Outer(x) y = local.Outer(h) }}
        <domain: "local", opset_import: ["" : 18, "local" : 1]>
        Outer (a) => (b) {{ c = local.Inner(a) b = Tanh(c) }}
        <domain: "local", opset_import: ["" : 18]>
        Inner (a) => (b) {{ w = Constant<value = {literal(4, 4)}>()
            b = MatMul(a, w) }}"""
    )


def test_calls_of_a_function_that_train_apart_get_one_each(tmp_path):
    trip = Trip(with_functions(), tmp_path)
    trip.check(X, same_graph=False)
    assert len(trip.new().functions) == 4
    onnx.checker.check_model(trip.new())


def test_calls_that_still_agree_share_their_function(tmp_path):
    trip = Trip(with_functions(), tmp_path)
    for parameter in trip.module.parameters():
        parameter.data = parameter.data + 1
    trip.update()
    trip.compare(X)
    assert [function.name for function in trip.new().functions] == ["Outer", "Inner"]


def test_a_sparse_weight_becomes_dense(tmp_path):
    model = parse(f"{HEAD} {{ y = MatMul(x, w) }}")
    values, where = numpy_helper.from_array(randn(3), "w"), np.array([0, 5, 9])
    sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(where), [4, 4])
    model.graph.sparse_initializer.append(sparse)
    Trip(model, tmp_path).check(X, same_graph=False)


def test_weights_in_attributes(tmp_path):
    model = parse("g (float[N, 4] x) => (float[N, 2] y) { }")
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    numbers = {"coefficients": randn(8).tolist(), "intercepts": [0.5, 0.25]}
    model.graph.node.append(
        helper.make_node(
            "LinearRegressor", ["x"], ["y"], domain="ai.onnx.ml", targets=2, **numbers
        )
    )
    Trip(model, tmp_path).check(X)


def test_a_tied_weight_stays_one_tensor(tmp_path):
    model = parse(
        """g (int64[N] i) => (float[N, 6] y)
        { h = Gather(table, i) t = Transpose(table) y = MatMul(h, t) }""",
        table=randn(6, 4),
    )
    assert len(Trip(model, tmp_path).check({"i": np.array([1, 5])}).changed) == 1


def copies(width=4):
    """Equal weights behind Identity nodes, as PyTorch's older exporter has them."""
    model = parse(
        f"""g (float[N, {width}] x) => (float[N, {width}] y) {{
        "b.weight" = Identity("a.weight") "b.bias" = Identity("a.bias")
        "c.bias" = Identity("a.bias")
        ["/a/Gemm"] h = Gemm<transB = 1>(x, "a.weight", "a.bias") r = Tanh(h)
        ["/b/Gemm"] k = Gemm<transB = 1>(r, "b.weight", "b.bias") s = Tanh(k)
        ["/c/Gemm"] y = Gemm<transB = 1>(s, "c.weight", "c.bias") }}""",
        **{
            "a.weight": randn(width, width) / width,
            "a.bias": np.zeros(width, np.float32),
            "c.weight": randn(width, width, seed=1) / width,
        },
    )
    return model


def test_copies_that_train_apart_get_tensors_of_their_own(tmp_path):
    trip = Trip(copies(), tmp_path)
    trip.check(X, same_graph=False)
    new = tensors(trip.new())
    assert len(new) == 6
    assert np.array_equal(new["a.weight"], trip.module.a.weight.detach())
    assert [n.output for n in trip.new().graph.node] == [
        n.output for n in copies().graph.node
    ]


@pytest.mark.parametrize("layer", "abc")
def test_a_frozen_copy_keeps_its_values(layer, tmp_path):
    trip = Trip(copies(), tmp_path)
    getattr(trip.module, layer).bias.data = torch.ones(4)
    assert trip.update().changed == [f"{layer}.bias"]
    trip.compare(X)
    assert len(tensors(trip.new())) == 4


NORMS = [
    "y = BatchNormalization(x, ones, zeros, zeros, ones)",
    """eps = Constant<value = float {1e-5}>() v = Add(ones, eps) s = Sqrt(v)
    r = Reciprocal(s) gain = Mul(r, ones) c = Sub(x, zeros) h = Mul(c, gain)
    y = Add(h, zeros)""",
]


@pytest.mark.parametrize("body", NORMS, ids=["whole", "spelled out"])
def test_statistics_that_share_a_tensor_with_weights(body, tmp_path):
    model = parse(
        f"{HEAD} {{ {body} }}",
        ones=np.ones(4, np.float32),
        zeros=np.zeros(4, np.float32),
    )
    trip = Trip(model, tmp_path).train()
    trip.module.train()(torch.randn(8, 4))
    trip.module.eval()
    trip.update()
    trip.compare(X)


def test_float16_rounds_and_says_how_far(tmp_path):
    model = parse(
        "g (float16[N, 4] x) => (float16[N, 4] y) { y = MatMul(x, w) }",
        w=randn(4, 4).astype(np.float16),
    )
    trip = Trip(model, tmp_path)
    [(key, weight)] = trip.module.state_dict().items()
    trained = weight.float() + torch.randn(4, 4)
    result = trip.update({key: trained})
    assert np.array_equal(tensors(trip.new())["w"], trained.half().T)
    error = (trained.half() - trained).norm() / trained.norm()
    assert result.rounding == {key: pytest.approx(float(error), rel=1e-3)}
    assert "infinite in float16" in trip.refusal({key: trained * 1e6})


def test_a_model_in_memory_is_left_as_it_is(tmp_path):
    model = with_functions()
    trip = Trip(model, tmp_path).train()
    onnx2fx.update(model, trip.path, trip.out, trip.module.state_dict())
    trip.compare(X)
    assert model == with_functions()


def test_a_constant_that_free_batch_stores_once(tmp_path):
    model = parse(
        "g (float[2, 3, 4] x) => (float[2, 3, 4] y) { y = Add(x, token) }",
        token=np.tile(randn(1, 3, 4), (2, 1, 1)),
    )
    Trip(model, tmp_path, free_batch=True).check({"x": randn(2, 3, 4)})
