import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.ops.quantized_support import SHAPES, check_microsoft, microsoft, parameters
from tests.support import check, code_of, randn, single


@pytest.mark.parametrize("axis", [-1, 1])
@pytest.mark.parametrize("outputs", [1, 2])
def test_simplified_layer_norm(axis, outputs):
    x = randn(2, 3, 8)
    settings = {"axis": axis, "epsilon": 0.1, "outputs": outputs, "fixed": [1]}
    op = "SimplifiedLayerNormalization"
    model, feeds = single(op, x, randn(*x.shape[axis:]), **settings)
    check(model, feeds)
    assert "nn.RMSNorm(" in code_of(model)


@given(st.booleans(), st.sampled_from([(2, 3), (1, 3), (3,)]), st.booleans(), SHAPES)
def test_skip_layer_norms(simplified, skip, biased, shapes):
    op = "SkipSimplifiedLayerNormalization" if simplified else "SkipLayerNormalization"
    count = 1 + biased * (1 if simplified else 2)
    weights = [randn(8, seed=seed) for seed in range(count)]
    settings = {"epsilon": 0.01, "outputs": 4, "fixed": [2, 3, 4], "shapes": shapes}
    model, feeds = microsoft(
        op, randn(2, 3, 8), randn(*skip, 8, seed=1), *weights, **settings
    )
    if shapes == "unranked":
        model.graph.node[0].output[1:3] = ["", ""]
        del model.graph.output[1:3]
    assert parameters(check(model, feeds)) == [(8,)] * count


@given(st.booleans(), st.booleans(), st.sampled_from([None, 1, 2]), st.booleans())
def test_embed_layer_norm(segmented, masked, position_rows, symbolic):
    ids = np.int32([[3, 1, 4], [1, 5, 9]])
    inputs = [ids, ids % 2 if segmented else None, randn(10, 8), randn(6, 8)]
    inputs += [randn(2, 8) if segmented else None, randn(8), randn(8, seed=1)]
    inputs.append(np.int32([[1, 1, 0], [1, 0, 0]]) if masked else None)
    inputs.append(position_rows and ids[:position_rows] % 6)
    shapes = "symbolic" if symbolic else "static"
    settings = {"outputs": 3, "fixed": range(2, 7), "shapes": shapes}
    module = check_microsoft("EmbedLayerNormalization", *inputs, **settings)
    assert len(parameters(module)) == 4 + segmented
