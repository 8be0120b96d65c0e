"""A call that breaks a declaration is right, or it raises."""

import copy
import pickle

import numpy as np
import pytest
import torch

import onnx2fx
from tests.support import (
    assert_same,
    check,
    code_of,
    parse,
    randn,
    run_onnxruntime,
    to_torch,
)

CONSTANTS = {
    "w": randn(4, 3, 3, 3),
    "fc": randn(4, 5),
    "table": randn(1, 4, 6),
    "row": randn(1, 3),
    "zero": np.array(0),
    "one": np.array(1),
    "ax0": np.array([0]),
    "ax1": np.array([1]),
    "last": np.array([-1]),
    "four": np.array([4]),
    "middle": np.array(128, np.float32),
    "third": np.array([1, 1, 1 / 3, 1 / 3], np.float32),
    "double": np.array([1, 1, 2, 2], np.float32),
    "image": np.array([1, 3, 4, 4]),
    "twice": np.array([1, 3, 8, 8]),
    "flat": np.array([1, -1]),
    "rows": np.array([-1, 4]),
    "mixing": np.array([1, -1, 4]),
    "cells": np.array([1, 4, -1]),
    "heads": np.array([3, 2, 2]),
    "pixels": np.array([1, 12]),
}
STRIDED = "c = Conv<strides=[2, 2], pads=[1, 1, 1, 1]>(x, w)"
CLASSIFIER = f"{STRIDED}  p = GlobalAveragePool(c)"

# The input's type, the nodes, shapes that are right, and shapes that must be refused.
CASES = {
    "classifier": (
        "float[1, 3, 8, 8]",
        f"{CLASSIFIER}  f = Flatten(p)  y = MatMul(f, fc)",
        [(2, 3, 11, 6)],
        [],
    ),
    "free_rows": ("float[1, 2, 4]", "y = Reshape(x, rows)", [(3, 5, 4)], [(1, 4, 2)]),
    "merged": (
        "float[N, 2, 2]",
        "y = Reshape(x, rows)",
        [(3, 4, 1), (3, 4)],
        [(2, 2, 3)],
    ),
    "flattened": ("float[1, 3, 4]", "y = Reshape(x, pixels)", [(12,), (3, 4)], []),
    "upsampled": ("float[1, 3, 4, 4]", 'y = Resize(x, "", double)', [(2, 3, 5, 7)], []),
    "two_items_into_one": (
        "float[1, 4, 2]",
        "r = Reshape(x, mixing)  y = Softmax<axis=1>(r)",
        [(1, 6, 2), (4, 2)],
        [(2, 4, 2)],
    ),
    "written_sizes": ("float[3, 4]", "y = Reshape(x, heads)", [(12,)], [(4, 3)]),
    "size_as_number": (
        "float[2, 3]",
        "s = Shape(x)  n = Gather(s, one)  f = Cast<to=1>(n)  y = Div(x, f)",
        [(5, 3)],
        [(2, 4)],
    ),
    "shape_as_output": ("float[2, 3]", "y = Shape(x)", [], [(2, 4), (1, 3)]),
    "filled_as_output": (
        "float[2, 3]",
        "s = Shape(x)  y = ConstantOfShape(s)",
        [],
        [(2, 4)],
    ),
    "same_padding": (
        "float[1, 3, 8, 8]",
        'y = Conv<strides=[2, 2], auto_pad="SAME_UPPER">(x, w)',
        [(2, 3, 12, 6)],
        [(1, 3, 9, 8), (1, 3, 8, 7)],
    ),
    "positions": (
        "float[1, 3, 4, 6]",
        f"{STRIDED}  r = Reshape(c, cells)  y = Add(r, table)",
        [(1, 3, 3, 5)],
        [(1, 3, 6, 4)],
    ),
    "slice_to_the_end": (
        "float[2, 4]",
        "y = Slice(x, ax1, four, ax1)",
        [(3, 4), (2, 3)],
        [(2, 5)],
    ),
    "resize_left_out": (
        "float[1, 3, 4, 4]",
        'r = Resize(x, "", "", image)  y = Relu(r)',
        [],
        [(1, 3, 6, 4)],
    ),
    "scale_as_size": (
        "float[1, 3, 6, 6]",
        'y = Resize<mode="linear">(x, "", third)',
        [(2, 3, 6, 6)],
        [(1, 3, 9, 9)],
    ),
    "grown_and_pooled": (
        "float[1, 3, 4, 4]",
        """r = Resize<mode="linear">(x, "", "", twice)  a = Relu(r)  b = Add(a, r)
           y = GlobalAveragePool(b)""",
        [],
        [(1, 3, 7, 7)],
    ),
    **{
        f"{pool}_rounds_up": (
            "float[1, 3, 8, 8]",
            f"y = {pool}<kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1>(x)",
            [(1, 3, 9, 9), (2, 3, 6, 7)],
            [],
        )
        for pool in ("MaxPool", "AveragePool", "LpPool")
    },
    "pool_padded_at_the_end": (
        "float[1, 3, 8, 8]",
        "y = MaxPool<kernel_shape=[3, 3], strides=[2, 2], pads=[0, 0, 1, 1]>(x)",
        [(1, 3, 9, 10)],
        [],
    ),
    "pool_padded_at_the_start": (
        "float[1, 3, 8, 8]",
        "y = MaxPool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 0, 0]>(x)",
        [(1, 3, 6, 10)],
        [(1, 3, 9, 8)],
    ),
    "average_with_no_overhang": (
        "float[1, 3, 8, 8]",
        """y = AveragePool<kernel_shape=[3, 3], strides=[2, 2], pads=[0, 0, 1, 1],
                           ceil_mode=1, count_include_pad=1>(x)""",
        [(1, 3, 6, 10)],
        [(1, 3, 9, 8)],
    ),
    "filled_and_joined": (
        "float[1, 4]",
        "s = Shape(x)  z = ConstantOfShape(s)  y = Concat<axis=1>(x, z)",
        [],
        [(1, 6)],
    ),
    "counted_indices": (
        "float[2, 4]",
        """s = Shape(x)  n = Gather(s, one)  m = Sub(n, one)  i = Range(zero, m, one)
           y = Gather<axis=1>(x, i)""",
        [(3, 4)],
        [(2, 6)],
    ),
    "filled_and_summed": (
        "float[2, 4]",
        """s = Shape(x)  e = Expand(middle, s)  t = ReduceSum(e)  y = Div(x, t)""",
        [],
        [(2, 6)],
    ),
    "one_item_as_two_rows": (
        "float[1, 2, 2]",
        "r = Reshape(x, rows)  y = MatMul(r, fc)",
        [(3, 2, 2), (1, 4, 1)],
        [(1, 4, 2)],
    ),
    "first_item": ("float[1, 4]", "y = Gather(x, zero)", [(1, 6)], [(2, 4)]),
    "own_minimum": (
        "float[1, 4]",
        "m = ReduceMin(x)  y = Sub(x, m)",
        [(1, 6)],
        [(2, 4)],
    ),
    "squeezed_batch": (
        "float[1, 3, 4]",
        "s = Squeeze(x, ax0)  y = ReduceSum(s, ax1)",
        [(1, 5, 6)],
        [(2, 3, 4)],
    ),
    "scalar": ("float", "y = Size(x)", [(1,)], [(2, 3)]),
    "scalar_that_broadcasts": ("float", "y = Mul(x, row)", [(2, 1)], []),
    "last_of_one_axis": ("float[N]", "y = ReduceSum(x, last)", [(5,)], [(2, 3)]),
    "last_of_two": ("float[N, M]", "y = Gather<axis=-1>(x, one)", [], [(2, 3, 4)]),
}


def build(inputs, nodes):
    used = {name: value for name, value in CONSTANTS.items() if name in nodes}
    return parse(f"g ({inputs}) => (y) {{ {nodes} }}", **used)


def undeclared(model):
    model = copy.deepcopy(model)
    for value in model.graph.input:
        value.type.tensor_type.ClearField("shape")
    return model


@pytest.mark.parametrize("name", CASES)
def test_other_shapes_are_right_or_name_the_input(name):
    declared, nodes, right, refused = CASES[name]
    model = build(f"{declared} x", nodes)
    shape = [d.dim_value or 3 for d in model.graph.input[0].type.tensor_type.shape.dim]
    module = check(model, {"x": randn(*shape)})
    graph = onnx2fx.to_fx(model)
    for shape in right:
        x = randn(*shape)
        wanted = run_onnxruntime(undeclared(model), {"x": x})
        assert_same(module(to_torch(x)), wanted)
        assert_same(graph(to_torch(x)), wanted)
    for shape in refused:
        with pytest.raises(ValueError, match=r"^x\b"):
            module(torch.randn(shape))
        with pytest.raises(AssertionError, match=r"^x\b"):
            graph(torch.randn(shape))
    assert ("raise" in code_of(model)) == bool(refused)


def test_an_image_without_a_batch_axis_passes():
    declared, nodes, _, _ = CASES["same_padding"]
    module, x = onnx2fx.load(build(f"{declared} x", nodes)), torch.randn(3, 4, 6)
    assert_same(module(x), [module(x[None])[0]])


def test_a_head_works_on_the_last_of_more_axes():
    head = build("float[N, 4] x", "h = MatMul(x, fc)  y = Softmax<axis=1>(h)")
    x = randn(2, 3, 4)
    (rows,) = run_onnxruntime(head, {"x": x.reshape(6, 4)})
    assert_same(onnx2fx.load(head)(to_torch(x)), [rows.reshape(2, 3, 5)])


def test_a_decoder_grows_with_its_input():
    decoder = build("float[1, 3, 4, 4] x", 'y = Resize(x, "", "", twice)')
    assert onnx2fx.load(decoder)(torch.randn(1, 3, 7, 7)).shape == (1, 3, 14, 14)


def test_what_torch_refuses_is_not_checked():
    nodes = f"{CLASSIFIER}  t = Tanh(p)  f = Reshape(t, flat)  y = MatMul(f, fc)"
    model = build("float[1, 3, 8, 8] x", nodes)
    assert "raise" not in code_of(model)
    with pytest.raises(RuntimeError):
        onnx2fx.load(model)(torch.randn(2, 3, 8, 8))


@pytest.mark.parametrize(
    "name", ["two_items_into_one", "merged", "same_padding", "positions"]
)
def test_checked_modules_compile_and_export_with_dynamic_sizes(name):
    declared, nodes, right, _ = CASES[name]
    module, x = onnx2fx.load(build(f"{declared} x", nodes)), torch.randn(right[0])
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend="eager")
    assert_same(compiled(x), [module(x)])
    free = dict.fromkeys(range(x.ndim), torch.export.Dim.AUTO)
    exported = torch.export.export(module, (x,), dynamic_shapes=(free,))
    assert_same(exported.module()(x), [module(x)])


def test_a_checked_graph_survives_pickling():
    declared, nodes, right, refused = CASES["two_items_into_one"]
    graph = pickle.loads(pickle.dumps(onnx2fx.to_fx(build(f"{declared} x", nodes))))
    assert graph(torch.randn(right[0])).shape == (1, 3, 4)
    with pytest.raises(AssertionError, match="x must have shape"):
        graph(torch.randn(refused[0]))


def test_a_freed_batch_is_not_checked():
    model = build("float[1, 4, 2] x", CASES["two_items_into_one"][1])
    single, freed = onnx2fx.load(model), onnx2fx.load(model, free_batch=True)
    x = torch.randn(3, 4, 2)
    assert_same(freed(x), [torch.cat([single(item[None]) for item in x])])


def test_sizes_of_one_name_must_agree_where_an_expand_is_left_out():
    inputs, expand = (
        "float[N, 3] style, float[N, 3] x",
        "s = Shape(x) e = Expand(style, s)",
    )
    style, x = torch.randn(1, 3), torch.randn(4, 3)
    with pytest.raises(ValueError, match=r"^style\b"):
        onnx2fx.load(build(inputs, f"{expand} y = Concat<axis=1>(x, e)"))(style, x)
    module = onnx2fx.load(build(inputs, f"{expand} y = Add(x, e)"))
    assert_same(module(style, x), [x + style])


def test_a_mask_must_be_boolean_only_where_that_matters():
    inputs, x = "float[N] x, bool[N] mask", torch.randn(2)
    mask = torch.tensor([1, 0])
    negated = build(inputs, "n = Not(mask)  f = Cast<to=1>(n)  y = Mul(x, f)")
    with pytest.raises(TypeError, match="mask must be bool"):
        onnx2fx.load(negated)(x, mask)
    half = onnx2fx.load(negated).half()(x.half(), mask.bool())
    assert_same(half, [x.half() * (1 - mask)])
    cast = build(inputs, "f = Cast<to=1>(mask)  y = Mul(x, f)")
    assert_same(onnx2fx.load(cast)(x, mask), [x * mask])
    assert "raise" not in code_of(
        build(inputs, "n = Not(mask) y = Where(n, x, middle)")
    )


def test_bytes_are_refused_only_where_they_would_wrap():
    inputs = "float[N, 3, H, W] x"
    pixels = torch.zeros(1, 3, 2, 2, dtype=torch.uint8)
    centred = onnx2fx.load(build(inputs, "c = Sub(x, middle)  y = Div(c, middle)"))
    with pytest.raises(TypeError, match=r"^x\b"):
        centred(pixels)
    assert_same(centred(pixels.int()), [pixels - 1.0])
    scaled = onnx2fx.load(build(inputs, "y = Div(x, middle)"))
    assert_same(scaled(pixels), [pixels.float()])


def test_an_index_may_be_int32():
    module = onnx2fx.load(build("int64[2] x", "y = Gather(fc, x)"))
    picks = torch.tensor([3, 0, 1], dtype=torch.int32)
    assert_same(module(picks), [CONSTANTS["fc"][[3, 0, 1]]])
