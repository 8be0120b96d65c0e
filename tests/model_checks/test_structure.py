"""The measure of structure, on models whose scores are known."""

import onnx
import pytest
from torch import nn

from model_checks.errors import UnavailableError
from model_checks.structure import measure
from tests.recover.exports import export
from tests.recover.test_blocks import IMAGE, residual, unit


def score(net, tmp_path):
    onnx.save(export(net, IMAGE), tmp_path / "model.onnx")
    return measure(tmp_path / "model.onnx")


def test_blocks_that_all_come_back_score_one(tmp_path):
    found = score(nn.Sequential(unit(4, 4), residual(4, 4), residual(4, 4)), tmp_path)
    assert (found.recall, found.precision, found.f1) == (1, 1, 1)


def test_an_item_that_the_data_flow_does_not_show_is_missed(tmp_path):
    uneven = nn.Sequential(residual(4, 4), unit(4, 4))
    found = score(nn.Sequential(uneven, residual(4, 4), residual(4, 4)), tmp_path)
    assert found.missed == ["0"]
    assert (found.recall, found.precision) == (0.75, 1)


def test_a_model_with_no_list_has_no_score(tmp_path):
    with pytest.raises(UnavailableError, match="no list"):
        score(nn.Sequential(unit(4, 4), unit(4, 4)), tmp_path)
