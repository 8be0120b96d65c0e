"""Positions stay exact in a float16 file, as it is and in another dtype."""

import re

import numpy as np
import pytest
import torch

from tests.support import arguments, check, parse, randn, run_onnxruntime
from tests.training.standins import assert_near

LENGTH = 2001  # float16 counts to 2048
FREQUENCIES = 0.5 ** np.arange(6)[None]  # which every dtype holds exactly
CONSTANTS = {
    "last": np.int64([1]),
    "inv_freq": FREQUENCIES.astype("f2"),
    "wide_inv_freq": FREQUENCIES.astype("f4"),
    "grid": np.arange(LENGTH, dtype="f4"),
    "ratio": np.float16(0.5),
}
COLUMN = "column = Unsqueeze (positions, last)"
WAVE = "wave = Cos (angles)  y = Mul (x, wave)"
WIDE_WAVE = "cos = Cos (angles)  wave = Cast <to = 10> (cos)  y = Mul (x, wave)"
HALF = f"positions = Cast <to = 10> (ids)  {COLUMN}"
BODIES = {
    "converted": f"{HALF}  angles = MatMul (column, inv_freq)  {WAVE}",
    "elementwise": f"{HALF}  angles = Mul (column, inv_freq)  {WAVE}",
    "literal": f"{HALF}  angles = Mul (column, ratio)  {WAVE}",
    "exported": f"""positions = Cast <to = 1> (ids)  {COLUMN}
        angles = MatMul (column, wide_inv_freq)  {WIDE_WAVE}""",
    "table": f"""positions = Gather (grid, ids)  {COLUMN}
        angles = Mul (column, wide_inv_freq)  {WIDE_WAVE}""",
    "index": """positions = Cast <to = 10> (ids)  scaled = Mul (positions, ratio)
        rows = Cast <to = 7> (scaled)  y = Gather (x, rows)""",
}


def half_file(body):
    text = f"g (float16[N, 6] x, int64[N] ids) => (y) {{ {body} }}"
    used = {
        name: value
        for name, value in CONSTANTS.items()
        if re.search(rf"\b{name}\b", body)
    }
    return parse(text, **used)


@pytest.mark.parametrize("name", BODIES)
def test_far_positions(name):
    model = half_file(BODIES[name])
    feeds = {"x": randn(LENGTH, 6).astype("f2"), "ids": np.arange(LENGTH)}
    module = check(model, feeds, atol=5e-3)
    wanted = torch.from_numpy(run_onnxruntime(model, feeds)[0]).float()
    x, ids = arguments(model, feeds)
    for dtype in (torch.float32, torch.bfloat16):
        got = module.to(dtype)(x.to(dtype), ids)
        assert got.dtype == dtype
        assert_near(got, wanted, 0.02)


def test_another_dtype_counts_further_than_float16():
    module = check(half_file(BODIES["converted"])).bfloat16()
    ids = torch.arange(30_001, 30_009)
    got = module(torch.ones(8, 6, dtype=torch.bfloat16), ids)
    assert_near(got, (ids[:, None] * torch.from_numpy(FREQUENCIES)).cos(), 0.01)
