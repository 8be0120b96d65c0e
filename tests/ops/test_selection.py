import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.ops.operands import arrays, axis_of, check_anyhow, ints, shapes
from tests.support import check, single

FLAG = st.integers(0, 1)


@given(shapes(1, 3, max_size=20), FLAG, st.data())
def test_top_k_breaks_ties_by_index(shape, largest, data):
    x, axis = data.draw(arrays(shape, high=2, low=0)), data.draw(axis_of(len(shape)))
    k = ints(data.draw(st.integers(0, shape[axis])))
    check_anyhow(data.draw, "TopK", x, k, outputs=2, axis=axis, largest=largest)


@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize("dtype", [np.float32, np.int64])
@pytest.mark.parametrize("copies", [1, 4, 7])  # no ties, ties within k, and across k
def test_top_k_of_a_few_among_many(copies, dtype, largest):
    random = np.random.default_rng(0)
    x = np.stack([random.permutation(840) // copies for _ in range(3)], axis=1)
    options = {"outputs": 2, "axis": 0, "largest": largest}
    check(*single("TopK", x.astype(dtype), ints(20), **options))


def test_top_k_by_attribute():
    check(*single("TopK", np.float32([[1, 3, 3, 2]]), opset=9, outputs=2, k=2))


@given(shapes(1), FLAG, st.data())
def test_unique(shape, sort, data):
    x = data.draw(arrays(shape, low=0, high=2))
    axis = data.draw(st.none() | axis_of(len(shape)))
    check_anyhow(data.draw, "Unique", x, outputs=4, axis=axis, sorted=sort)


@given(shapes(min_size=0), st.data())
def test_non_zero(shape, data):
    x = data.draw(arrays(shape, low=0, high=1))
    # For a scalar, the standard asks for no rows, where onnxruntime gives one.
    expected = [np.argwhere(x).T]
    check_anyhow(data.draw, "NonZero", x, expected=expected)


@given(shapes(1), st.data())
def test_compress(shape, data):
    x, axis = data.draw(arrays(shape)), data.draw(st.none() | axis_of(len(shape)))
    length = data.draw(st.integers(1, x.size if axis is None else shape[axis]))
    condition = data.draw(arrays([length], np.bool_, 0, 1))
    check_anyhow(data.draw, "Compress", x, condition, axis=axis)


@given(
    shapes(1, 2, max_size=9),
    st.sampled_from(["TF", "IDF", "TFIDF"]),
    st.integers(0, 3),
    st.data(),
)
def test_tf_idf(shape, mode, skips, data):
    shortest = data.draw(st.integers(1, 3))
    check_anyhow(
        data.draw,
        "TfIdfVectorizer",
        data.draw(arrays(shape, np.int64, 0, 2)),
        mode=mode,
        min_gram_length=shortest,
        max_gram_length=data.draw(st.integers(shortest, 3)),
        max_skip_count=skips,
        pool_int64s=[0, 2, 0, 1, 1, 1, 2, 0, 1],
        ngram_counts=[0, 2, 6],
        ngram_indexes=[0, 1, 2, 3, 4],
        weights=[0.5, 2.0, 3.0, 0.25, 7.0],
    )
