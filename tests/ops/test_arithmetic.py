import operator

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto, helper

from onnx2fx.reader.dtypes import NATIVE
from tests.ops.operands import arrays, check_anyhow, compute_from_sizes, ints
from tests.support import check, code_of, parse, randn, single


def truncated(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def shifted(a, b, bits, direction):
    count = b if 0 <= b < bits else bits
    return a << count if direction == "LEFT" else a >> count


# Python's integers are the oracle: (op, attributes, function).
INTEGER_OPS = [
    ("Add", {}, operator.add),
    ("Sub", {}, operator.sub),
    ("Mul", {}, operator.mul),
    ("Div", {}, truncated),
    ("Mod", {}, operator.mod),
    ("Mod", {"fmod": 1}, lambda a, b: a - truncated(a, b) * b),
    ("Min", {}, min),
    ("Max", {}, max),
    ("BitwiseAnd", {}, operator.and_),
    ("BitwiseXor", {}, operator.xor),
    ("Less", {}, operator.lt),
    ("GreaterOrEqual", {}, operator.ge),
    ("Equal", {}, operator.eq),
]
INTEGERS = [
    np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)
]


def wrapped(numbers, dtype):
    if isinstance(numbers[0], bool):
        return np.array(numbers)
    return np.array([n % 2**64 for n in numbers], np.uint64).astype(dtype)


def whole_range(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    ends = st.sampled_from([low + 1, high, high - 1, high // 2 + 1])
    return st.integers(low + 1, high) | st.integers(max(low, -9), 9) | ends


@pytest.mark.parametrize(
    "dtypes",
    [INTEGERS[:4], INTEGERS[4:7], INTEGERS[7:]],
    ids=["signed", "unsigned", "uint64"],
)
@given(st.sampled_from(INTEGER_OPS), st.integers(1, 3), st.data())
def test_integers_over_their_whole_range(dtypes, entry, count, data):
    op, attributes, function = entry
    dtype = data.draw(st.sampled_from(dtypes))
    a = [data.draw(whole_range(dtype)) for _ in range(count)]
    b = [data.draw(whole_range(dtype).filter(bool)) for _ in range(count)]
    expected = [wrapped(list(map(function, a, b)), dtype)]
    check_anyhow(
        data.draw,
        op,
        np.array(a, dtype),
        np.array(b, dtype),
        expected=expected,
        **attributes,
    )


@given(st.sampled_from(INTEGERS), st.sampled_from(["LEFT", "RIGHT"]), st.data())
def test_bit_shift(dtype, direction, data):
    count, bits = data.draw(st.integers(1, 2)), 8 * dtype.itemsize
    counts = st.integers(0, bits + 1) | whole_range(dtype)
    a, b = (
        [data.draw(each) for _ in range(count)] for each in (whole_range(dtype), counts)
    )
    expected = [
        wrapped(
            [shifted(x, y, bits, direction) for x, y in zip(a, b, strict=True)], dtype
        )
    ]
    check_anyhow(
        data.draw,
        "BitShift",
        np.array(a, dtype),
        np.array(b, dtype),
        opset=28,
        direction=direction,
        expected=expected,
    )


@given(st.sampled_from(INTEGER_OPS), st.sampled_from([(), (1,), (3,)]), st.data())
def test_integers_like_onnxruntime(entry, shape, data):
    a, b = (data.draw(arrays(shape, np.int64)) for _ in range(2))
    check_anyhow(data.draw, entry[0], a, np.where(b == 0, 4, b), **entry[1])


@st.composite
def size_expressions(draw):
    """A chain of nodes on two sizes, as ONNX text. It may pass through floats."""
    lines, values = [], ["a", "b"]

    def add(text):
        lines.append(f"v{len(lines)} = {text}")
        return f"v{len(lines) - 1}"

    def number(kind, strategy):
        return add(f"Constant <value = {kind}[1] {{{draw(strategy)}}}> ()")

    for _ in range(draw(st.integers(1, 4))):
        x, y = values[-1], draw(st.sampled_from(values))
        op = draw(
            st.sampled_from("Add Sub Mul Div Mod Min Max Neg Abs Where float".split())
        )
        if op in ("Div", "Mod") or draw(st.booleans()):
            y = number("int64", st.integers(-7, 7).filter(bool))
        if op == "float":
            factor = number(
                "float", st.sampled_from([0.5, 3.0, -2.0, 0.1, 1.5, 7.0, -0.75])
            )
            x = add(f"Cast <to = 1> ({x})")
            x = add(f"{draw(st.sampled_from(['Mul', 'Div', 'Add']))}({x}, {factor})")
            x = add(
                f"{draw(st.sampled_from(['Floor', 'Ceil', 'Identity', 'Round']))}({x})"
            )
            values.append(add(f"Cast <to = 7> ({x})"))
        elif op == "Where":
            test = draw(st.sampled_from(["Less", "Equal", "GreaterOrEqual"]))
            values.append(add(f"Where({add(f'{test}({x}, {y})')}, {y}, a)"))
        elif op == "Mod":
            values.append(add(f"Mod <fmod = {draw(st.integers(0, 1))}> ({x}, {y})"))
        else:
            values.append(
                add(f"{op}({x})" if op in ("Neg", "Abs") else f"{op}({x}, {y})")
            )
    return "\n".join([*lines, f"y = Identity({values[-1]})"])


@given(size_expressions())
def test_arithmetic_on_sizes(nodes):
    model = parse(
        f"g (float[A] p, float[B] q) => (y) {{ a = Shape(p) b = Shape(q) {nodes} }}"
    )
    sizes = [(0, 0), (1, 0), (0, 5), (7, 3), (2, 10), (21, 21), (30, 49)]
    check(model, *({"p": randn(a), "q": randn(b)} for a, b in sizes))


@pytest.mark.parametrize("op", ["Add", "Mul", "Div", "Mod", "Max"])
def test_arithmetic_on_sizes_makes_one_tensor_at_the_end(op):
    model, feeds = single(op, ints(7), ints(2), fixed=[1])
    compute_from_sizes(model, feeds, "x0")
    check(model, feeds)
    assert code_of(model).count("torch.tensor(") == 1
    assert "return torch.tensor(" in code_of(model)


@given(
    st.sampled_from([np.float32, np.float64, np.int32, np.int64]),
    st.sampled_from([np.float32, np.float64, np.int32, np.int64]),
    st.data(),
)
def test_pow_of_mixed_types(base_type, exponent_type, data):
    shape = st.sampled_from([(), (1,), (3,)])
    a = data.draw(arrays(data.draw(shape), base_type, -7, 7))
    b = data.draw(arrays(data.draw(shape), exponent_type, 0, 9))
    check_anyhow(data.draw, "Pow", a, b)


@pytest.mark.parametrize("fixed", [(), (1,)])
def test_integers_to_a_negative_power(fixed):
    model, feeds = single("Pow", ints(1, -1, 2), ints(-3), fixed=fixed)
    check(model, feeds, expected=[[ints(1, -1, 0)]])


def test_a_number_divided_by_a_tensor_is_rounded_once():
    model = parse(
        "g (float[N] x) => (y) { q = Div(c, x) y = Floor(q) }", c=np.float32(41)
    )
    check(model, {"x": np.float32([41, 20.5, 10.25])}, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int64, np.int8])
def test_where_of_two_numbers_stores_nothing(dtype):
    lowest = (np.finfo if dtype in (np.float32, np.float16) else np.iinfo)(dtype).min
    condition, a, b = (
        np.array([True, False]),
        np.array(0, dtype),
        np.array(lowest, dtype),
    )
    model, feeds = single("Where", condition, a, b, fixed=(1, 2))
    module = check(model, feeds, expected=[[np.where(condition, a, b)]], rtol=0, atol=0)
    assert not module.state_dict()


@pytest.mark.parametrize(
    "elem_type",
    [TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE],
)
@pytest.mark.parametrize("op", ["Where", "Max", "Clip"])
def test_the_lowest_float_is_a_valid_literal(op, elem_type):
    dtype = helper.tensor_dtype_to_np_dtype(elem_type)
    x, lowest = (
        np.array([-np.inf, 2], dtype),
        np.array(torch.finfo(NATIVE[elem_type]).min, dtype),
    )
    inputs = [np.array([False, True])] * (op == "Where") + [x, lowest]
    model, feeds = single(op, *inputs, fixed=[len(inputs) - 1])
    check(model, feeds, expected=[[np.array([lowest, 2], dtype)]], rtol=0, atol=0)


@pytest.mark.parametrize("op", ["Add", "Mul"])
def test_arithmetic_on_sizes_wraps_around(op):
    model, feeds = single(op, ints(7), ints(2**63 - 2), fixed=[1])
    compute_from_sizes(model, feeds, "x0")
    check(model, feeds)
