"""A module from `onnx2fx.load` has no file, and yet goes wherever others do."""

import copy
import subprocess
import sys
from multiprocessing.reduction import ForkingPickler

import torch

import onnx2fx
from tests.emit.test_generated_file import golden_model

READER = """
import pickle, torch
from torch.testing import assert_close
whole, part, inputs, expected = torch.load("saved.pt", weights_only=False)
assert_close(whole(*inputs), expected)
assert part is next(whole.children())
torch.save(whole, "again.pt")
assert_close(torch.load("again.pt", weights_only=False)(*inputs), expected)
"""


def tuned():
    module = onnx2fx.load(golden_model("attention"))
    for parameter in module.parameters():
        parameter.data += 0.1
    return module, (torch.randn(2, 5, 8), torch.ones(2, 5, dtype=torch.bool))


def test_a_saved_module_opens_in_a_new_process(tmp_path):
    module, inputs = tuned()
    saved = module, next(module.children()), inputs, module(*inputs)
    torch.save(saved, tmp_path / "saved.pt")
    subprocess.run([sys.executable, "-c", READER], cwd=tmp_path, check=True)


def test_a_worker_is_sent_the_source():
    module = onnx2fx.load(golden_model("indexing"))
    sent = bytes(ForkingPickler.dumps(module.to("meta")))
    del sys.modules[type(module).__module__]
    received, x = ForkingPickler.loads(sent), torch.randn(3, 4, 6, device="meta")
    assert type(received) is not type(module)
    assert str(received(x)) == str(module(x))


def test_a_deep_copy_has_the_class_and_weights_of_its_own():
    module, inputs = tuned()
    twin = copy.deepcopy(module)
    assert type(twin) is type(module)
    torch.testing.assert_close(twin(*inputs), module(*inputs))
    for a, b in zip(twin.parameters(), module.parameters(), strict=True):
        assert a.data_ptr() != b.data_ptr()
