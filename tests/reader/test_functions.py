"""Local functions, which are inlined, and sparse tensors inside subgraphs."""

import numpy as np
import onnx
import pytest

from tests.support import check, parse, randn

X = randn(2, 3)


def with_functions(graph, *functions):
    imports = 'opset_import: ["" : 18, "local" : 1]'
    text = f"<ir_version: 10, {imports}> {graph}"
    for function in functions:
        overload, _, function = function.rpartition("|")
        named = f'overload: "{overload}", ' * bool(overload)
        text += f'\n<domain: "local", {named}{imports}> {function}'
    return onnx.parser.parse_model(text)


def test_attributes_pass_through_nested_calls_or_take_defaults():
    model = with_functions(
        """g (float[N,3] x) => (a, b, c) {
            a = local.Outer<slope=0.5>(x)  b = local.Outer(x)  c = local.Inner(x) }""",
        "Outer <slope: float = 0.25> (x) => (y) {"
        " t = local.Inner<alpha: float = @slope>(x)  y = Add(t, x) }",
        "Inner <alpha> (x) => (y) {"
        " t = Neg(x)  y = LeakyRelu<alpha: float = @alpha>(t) }",
    )
    leaky = [np.where(X < 0, -X, -X * np.float32(k)) for k in (0.5, 0.25, 0.01)]
    check(model, {"x": X}, expected=[[leaky[0] + X, leaky[1] + X, leaky[2]]])


def test_overloads():
    model = with_functions(
        "g (float[N,3] x) => (a, b) { a = local.F:sine(x)  b = local.F(x) }",
        "sine|F (x) => (y) { y = Sin(x) }",
        "F (x) => (y) { y = Cos(x) }",
    )
    check(model, {"x": X}, expected=[[np.sin(X), np.cos(X)]])


def test_omitted_inputs_and_outputs():
    model = with_functions(
        """g (float[N,3] x, float k) => (a, b, c) {
            a = local.F(x, "", k)  b = local.F(x, k)  "", c = local.F(x) }""",
        "F (x, low, high) => (y, z) { y = Clip(x, low, high)  z = Neg(y) }",
    )
    k = np.array(0.1, np.float32)
    check(model, {"x": X, "k": k}, expected=[[X.clip(None, k), X.clip(k, None), -X]])


def test_subgraphs_see_the_inputs_and_attributes_of_each_call():
    model = with_functions(
        """g (float[N,3] x, bool c) => (y) {
            t = local.F<k=2.0>(x, c)
            y = If(c) <then_branch = a () => (r) { r = local.F<k=3.0>(t, c) },
                       else_branch = b () => (r) { r = local.F<k=4.0>(t, c) }> }""",
        """F <k> (x, c) => (y) {
            t = Abs(x)
            y = If(c) <
                then_branch = a () => (r) {
                    k = Constant<value_float: float = @k>()  r = Mul(t, k) },
                else_branch = b () => (r) { r = Sub(x, t) }> }""",
    )
    feeds = [{"x": X, "c": np.array(c)} for c in (True, False)]
    check(model, *feeds, expected=[[6 * abs(X)], [2 * (X - abs(X))]])


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_a_sparse_initializer_inside_a_loop(indices):
    model = parse("""g (float[2,3] x, int64 n) => (y) {
        y = Loop(n, "", x) <body = b (int64 i, bool go, float[2,3] v) => (more, w) {
            more = Identity(go)  w = Add(v, s) }> }""")
    values = onnx.numpy_helper.from_array(np.float32([1.5, -2]), "s")
    places = onnx.numpy_helper.from_array(np.int64(indices))
    sparse = onnx.helper.make_sparse_tensor(values, places, [2, 3])
    model.graph.node[0].attribute[0].g.sparse_initializer.append(sparse)
    expected = X + np.float32([[0, 3, 0], [0, 0, -4]])
    check(model, {"x": X, "n": np.array(2)}, expected=[[expected]])
