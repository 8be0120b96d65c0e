"""Scalars, and the operators that change a rank, with operands of every kind."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.ops.operands import arrays, axes_of, axis_of, check_anyhow, ints, shapes
from tests.support import check, randn, single

X, N, TRUE = np.array(-2.5, np.float32), np.array(2), np.array(True)
DATA = shapes().flatmap(lambda shape: arrays(shape) | arrays(shape, np.int64))


@pytest.mark.parametrize("fixed", [False, True])
@pytest.mark.parametrize(
    ("op", "inputs"),
    [
        *((op, [X]) for op in "Shape Size Transpose Squeeze Dropout ReduceMax".split()),
        *((op, [X]) for op in "ReduceProd ReduceL2 ReduceLogSumExp Sum".split()),
        *((op, [X, X]) for op in "Sub Div Max PRelu Equal Clip".split()),
        ("Pow", [X, N]),
        ("CastLike", [N, X]),
        ("Where", [TRUE, X, X + 1]),
        ("Gather", [randn(3), N]),
        ("GatherND", [randn(3), ints(2)]),
        ("ScatterND", [randn(3), ints(2), X]),
        ("Reshape", [randn(1, 1), ints()]),
        ("Expand", [X, ints()]),
        ("Unsqueeze", [X, ints(0)]),
        ("ConstantOfShape", [ints()]),
        ("MatMul", [randn(3), randn(3)]),
        ("Det", [randn(2, 2)]),
    ],
)
def test_scalars(op, inputs, fixed):
    check(*single(op, *inputs, fixed=range(3 * fixed)))


@given(DATA, st.integers(1, 2), st.data())
def test_unsqueeze_and_squeeze(x, count, data):
    axes = data.draw(axes_of(x.ndim + count, min_size=count))[:count]
    expanded = np.expand_dims(x, axes)
    check_anyhow(data.draw, "Unsqueeze", x, ints(*axes), expected=[expanded])
    check_anyhow(data.draw, "Squeeze", expanded, ints(*axes), expected=[x])


@given(DATA, st.data())
def test_reshape(x, data):
    kept = data.draw(st.integers(0, x.ndim))
    rest = data.draw(st.permutations([*x.shape[kept:], 1]))
    if data.draw(st.booleans()):
        rest[0] = -1
    if not kept:
        check_anyhow(data.draw, "Reshape", x, ints(*rest))
        return
    # A 0 copies a size only where it is a constant, or comes from a tensor's data.
    fixed = data.draw(st.sampled_from([(), (1,), (0, 1)]))
    declared = data.draw(st.sampled_from(["static", "symbolic", "unranked"]))
    check(*single("Reshape", x, ints(*[0] * kept, *rest), fixed=fixed, shapes=declared))


@given(shapes(1, min_size=0), st.data())
def test_flatten(shape, data):
    axis = data.draw(axis_of(len(shape)) | st.just(len(shape)))
    check_anyhow(data.draw, "Flatten", data.draw(arrays(shape)), axis=axis)
