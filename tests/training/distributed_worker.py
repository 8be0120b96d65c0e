"""One of two processes. Each takes half a batch, for one step of DDP and one of FSDP2.

python distributed_worker.py FOLDER RANK
"""

import runpy
import sys
from datetime import timedelta
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import distributed
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel


def step(model, inputs):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model(*inputs).square().mean().backward()
    optimizer.step()


def main(folder, rank):
    distributed.init_process_group(
        "gloo",
        init_method=(folder / "store").as_uri(),
        rank=rank,
        world_size=2,
        timeout=timedelta(minutes=5),
    )
    load = runpy.run_path(str(folder / "model.py"))["load"]
    batch = load_file(folder / "batch.safetensors")
    inputs = [batch[name].chunk(2)[rank] for name in ("ids", "keep")]

    model = load().train()
    step(DistributedDataParallel(model), inputs)
    save_file(model.state_dict(), folder / f"ddp_{rank}.safetensors")

    model, mesh = load().train(), distributed.init_device_mesh("cpu", (2,))
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh)
    step(model, inputs)
    state = {name: p.full_tensor().detach() for name, p in model.named_parameters()}
    save_file(state, folder / f"fsdp_{rank}.safetensors")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
