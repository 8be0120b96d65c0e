"""Two CPU processes over gloo take the same step as one."""

import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.training import distributed_worker
from tests.training.standins import Transformer, exported, original, written


@pytest.mark.skipif(sys.platform == "win32", reason="no loopback interface by name")
def test_ddp_and_fsdp_take_the_step_of_one_process(tmp_path):
    written(exported(Transformer), tmp_path)
    ids, keep = Transformer.inputs()
    save_file({"ids": ids, "keep": keep}, tmp_path / "batch.safetensors")
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    command = [sys.executable, distributed_worker.__file__, tmp_path]
    workers = [subprocess.Popen([*command, rank], env=environment) for rank in "01"]
    try:
        assert [worker.wait(timeout=600) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()

    net = original(Transformer)
    distributed_worker.step(net, (ids, keep))
    for name in ("ddp_0", "ddp_1", "fsdp_0", "fsdp_1"):
        got = load_file(tmp_path / f"{name}.safetensors")
        for key, wanted in net.named_parameters():
            torch.testing.assert_close(got[key], wanted, rtol=1e-4, atol=1e-5)
