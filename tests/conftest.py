"""Property-based tests are seeded and quick; `--long` runs many more examples."""

import torch
from hypothesis import HealthCheck, settings

from onnx2fx.passes import runner


def pytest_addoption(parser):
    parser.addoption(
        "--update-golden", action="store_true", help="rewrite the golden files"
    )
    parser.addoption("--long", action="store_true", help="run the exhaustive variants")


def pytest_configure(config):
    runner.always_check = True
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False  # it keeps only three digits
    settings.register_profile(
        "onnx2fx",
        max_examples=500 if config.getoption("--long") else 25,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("onnx2fx")
