"""The printed helpers for math and indexing compile whole, and follow the device."""

import numpy as np
import pytest
import torch
from onnx import TensorProto as T

import onnx2fx
from tests.ops.operands import ints
from tests.support import arguments, assert_same, randn, single

X, PAIRS = randn(3, 4), ints(0, -1, 2, 1, 1, 0).reshape(3, 2)
HUGE = np.array([2**63 + 5, 7], np.uint64)
# The op, its inputs, which of them are initializers, and its attributes.
NODES = [
    ("Hardmax", [X], [], {}),
    ("TopK", [X, ints(2)], [1], {"outputs": 2}),
    ("ReduceProd", [randn(2, 3, 4), ints(0, 2)], [1], {}),
    ("ReduceMean", [PAIRS, ints(0)], [1], {}),
    ("CumSum", [X, np.array(1)], [1], {"exclusive": 1}),
    ("OneHot", [PAIRS, np.array(3), np.float32([2, 5])], [1], {}),
    ("EyeLike", [X], [], {"k": 1}),
    ("GatherElements", [X, PAIRS], [], {"axis": 1}),
    ("GatherND", [randn(3, 3, 4), PAIRS], [], {"batch_dims": 1}),
    ("ScatterND", [X, PAIRS, randn(3)], [], {"reduction": "mean"}),
    ("TensorScatter", [X, randn(3, 2), ints(0, 1, 2)], [], {"axis": 1}),
    ("ReverseSequence", [X, ints(3, 2, 1, 1)], [], {}),
    ("Cast", [X], [], {"to": T.FLOAT4E2M1}),
    ("Cast", [X], [], {"to": T.INT4}),
    ("Div", [HUGE, HUGE[::-1]], [], {}),
    ("MatMul", [PAIRS, PAIRS.T], [], {}),
]


@pytest.fixture(params=NODES, ids=lambda node: node[0])
def case(request):
    op, inputs, fixed, attributes = request.param
    model, feeds = single(
        op, *inputs, opset=29, fixed=fixed, shapes="symbolic", **attributes
    )
    return onnx2fx.load(model), arguments(model, feeds)


def as_list(result):
    return list(result) if isinstance(result, tuple) else [result]


def test_compiles_as_one_graph(case):
    module, inputs = case
    torch.compiler.reset()
    compiled = torch.compile(module, backend="eager", fullgraph=True, dynamic=True)
    assert_same(compiled(*inputs), as_list(module(*inputs)))


def test_stays_on_the_device_of_its_inputs(case):
    module, inputs = case
    results = as_list(module(*[x.to("meta") for x in inputs]))
    assert all(result.is_meta for result in results)
