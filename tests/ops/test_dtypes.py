"""Operators in every element type that their schema allows.

The operands are small whole numbers, which every type holds exactly. So the result in
float32 or int32, which onnx's own tests vouch for, is the oracle for the other types.
"""

import zlib

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from onnx2fx import backend
from tests.ops.operands import ints
from tests.support import single

A, B = [[2, 1], [1, 4]], [[1, 1], [1, 2]]  # a list is given in the type under test
ROWS, MASK = ints(1, 0), np.array([True, False])
PICKS = ints(1, 0, 0, 1).reshape(2, 2)
REDUCTIONS = "L1 Max Min Prod Sum SumSquare".split()
NODES = [
    *((op, [A]) for op in "Abs Sign NonZero Trilu ArgMax ArgMin Unique".split()),
    *((op, [A]) for op in "IsInf IsNaN Relu Floor Round Dropout EyeLike Det".split()),
    *((op, [A]) for op in "Identity Transpose Flatten Squeeze Hardmax".split()),
    *((f"Reduce{op}", [B, ints(0)]) for op in REDUCTIONS),
    *(
        (op, [A, B])
        for op in "Add Sub Mul Div Mod Min Max Sum PRelu Less Equal".split()
    ),
    *((op, [A, B]) for op in "LessOrEqual BitwiseAnd BitwiseOr BitwiseXor".split()),
    *((op, [B, B]) for op in "MatMul Pow".split()),
    *((op, [B, np.array(0)]) for op in "CumSum CumProd".split()),
    ("ReduceMean", [[[1, 3]], ints(1)]),
    ("ReduceL2", [[[3, 4]], ints(1)]),
    ("Gemm", [B, B, B]),
    ("Clip", [A, 2, 3]),
    ("Range", [1, 4, 1]),
    ("Shrink", [A], {"lambd": 1.5, "bias": 1.0}),
    ("Einsum", [B, B], {"equation": "ij,kj->ik"}),
    ("Einsum", [B], {"equation": "ij->i"}),
    ("Concat", [A, B], {"axis": 0}),
    ("Where", [MASK, A, B]),
    ("Compress", [A, MASK]),
    ("TopK", [A, ints(1)]),
    ("OneHot", [ROWS, np.array(2), [1, 2]]),
    ("Gather", [A, PICKS]),
    ("GatherElements", [A, PICKS]),
    ("GatherND", [A, PICKS]),
    ("ScatterElements", [A, PICKS, B]),
    ("ScatterElements", [A, PICKS, B], {"reduction": "add"}),
    ("ScatterND", [A, ROWS[:, None], B]),
    ("TensorScatter", [A, [[2], [2]], ROWS], {"axis": 1}),
    ("ReverseSequence", [A, ints(2, 1)]),
    ("Slice", [A, ints(-1), ints(-9), ints(1), ints(-1)]),
    ("Expand", [A, ints(2, 1, 1)]),
    ("Tile", [A, ints(2, 1)]),
    ("Pad", [A, ints(1, 0, 0, 1), 2]),
]
OPSET = 29
SAMPLE_ONE_IN = 4


def allowed_types(op, inputs):
    schema = onnx.defs.get_schema(op, OPSET)
    first = next(i for i, x in enumerate(inputs) if not isinstance(x, np.ndarray))
    name = schema.inputs[first].type_str
    [constraint] = [c for c in schema.type_constraints if c.type_param_str == name]
    names = [t[7:-1] for t in constraint.allowed_type_strs if t.startswith("tensor")]
    return [name for name in names if name != "string"]


def pytest_generate_tests(metafunc):
    if "type_name" not in metafunc.fixturenames:
        return
    runs = []
    for op, inputs, *attributes in NODES:
        for name in allowed_types(op, inputs):
            label = f"{op}-{name}"
            sampled = zlib.crc32(label.encode()) % SAMPLE_ONE_IN == 0
            if sampled or metafunc.config.getoption("--long"):
                runs.append(pytest.param(op, inputs, dict(*attributes), name, id=label))
    metafunc.parametrize(("op", "inputs", "attributes", "type_name"), runs)


def run(op, inputs, attributes, dtype, fixed):
    arrays = [
        x if isinstance(x, np.ndarray) else np.array(x).astype(dtype) for x in inputs
    ]
    outputs = 2 if op == "TopK" else 1
    model, feeds = single(
        op, *arrays, opset=OPSET, outputs=outputs, fixed=fixed, **attributes
    )
    model = onnx.shape_inference.infer_shapes(model)
    declared = model.graph.output[0].type.tensor_type.elem_type
    return backend.run_model(model, feeds)[0], helper.tensor_dtype_to_np_dtype(declared)


def test_same_result_in_every_type(op, inputs, attributes, type_name):
    dtype = helper.tensor_dtype_to_np_dtype(
        TensorProto.DataType.Value(type_name.upper())
    )
    plain = np.int32 if op.startswith("Bitwise") else np.float32
    rounded = [
        x
        if isinstance(x, np.ndarray)
        else np.array(x).astype(dtype).real.astype(plain).tolist()
        for x in inputs
    ]
    expected, _ = run(op, rounded, attributes, plain, ())
    for fixed in [(), range(1, len(inputs))][: len(inputs)]:
        got, declared = run(op, inputs, attributes, dtype, fixed)
        assert got.dtype == declared
        np.testing.assert_array_equal(
            got.astype(complex), expected.astype(declared).astype(complex)
        )


HUGE = np.array([2**63 + 5, 3, 2**64 - 1, 2**63 - 1], np.uint64)


@pytest.mark.parametrize(
    ("op", "more", "expected"),
    [
        ("ReduceMax", [], HUGE[2:3]),
        ("ReduceMin", [], HUGE[1:2]),
        ("ArgMax", [], ints(2)),
        ("Abs", [], HUGE),
        ("ReduceL1", [], HUGE.sum(keepdims=True)),
        ("Sign", [], np.ones_like(HUGE)),
        ("Unique", [], np.sort(HUGE)),
        ("Clip", [HUGE[3], HUGE[0]], HUGE[[0, 3, 0, 3]]),
    ],
)
def test_uint64_beyond_int64(op, more, expected):
    model, feeds = single(op, HUGE, *more, fixed=(1, 2))
    np.testing.assert_array_equal(
        backend.run_model(model, feeds)[0], expected, strict=True
    )
