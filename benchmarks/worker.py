"""One engine's process: it holds a model, and measures what it is asked to."""

import gc
import json
import os
import pickle
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from pathlib import Path

import numpy as np
import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks import engines


class Worker:
    def __init__(self, engine: str, device: str) -> None:
        self.engine, self.device = engine, device
        self.model, self.arguments = None, []

    def load(self, job: engines.Job) -> list[np.ndarray]:
        """Build the model, warm it up, and return its outputs."""
        self.model = None
        gc.collect()
        self.model, self.arguments = engines.build(self.engine, job, self.device)
        for _ in range(3):  # TorchScript optimises on its second call
            outputs = self._infer()
        return [torch.as_tensor(y).cpu().numpy() for y in _listed(outputs)]

    def latencies(self, seconds: float) -> list[float]:
        return self._repeat(self._infer, seconds)

    def training_steps(self, seconds: float) -> list[float]:
        """Forward, backward and SGD. In eval mode, since the exports drop dropout."""
        parameters = [p.requires_grad_() for p in self.model.parameters()]
        # A rate this small leaves the weights, and so the work, the same at each step.
        optimizer = torch.optim.SGD(parameters, lr=1e-20)

        def step() -> None:
            optimizer.zero_grad()
            outputs = _listed(self.model(*self.arguments))
            sum(y.square().mean() for y in outputs).backward()
            optimizer.step()

        return self._repeat(step, seconds)

    def peak_memory(self) -> int:
        """The most bytes of tensors, weights apart, that one call holds at a time."""
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
            self._infer()
        with tempfile.TemporaryDirectory() as scratch:
            trace.export_chrome_trace(path := os.path.join(scratch, "trace.json"))
            events = json.loads(Path(path).read_text())["traceEvents"]
        on_cpu = self.device == "cpu"
        changes = [
            (event["ts"], event["args"]["Bytes"])
            for event in events
            if event.get("name") == "[memory]"
            if (event["args"]["Device Type"] == 0) == on_cpu
        ]
        return max(accumulate(size for _, size in sorted(changes)))

    def held_memory(self) -> int:
        """The bytes of all live tensors: weights, and what the calls have cached."""
        gc.collect()
        tensors = (x for x in gc.get_objects() if issubclass(type(x), torch.Tensor))
        storages = (x.untyped_storage() for x in tensors if not x.is_meta)
        return sum({each.data_ptr(): each.nbytes() for each in storages}.values())

    def conversion_time(self, source: Path, clock: Callable[[], float]) -> float:
        """From the file on; imports don't count."""
        with tempfile.TemporaryDirectory() as scratch:
            if self.engine == engines.OURS:
                from onnx2fx import convert

                convert = partial(convert, out_dir=scratch)
            else:
                convert = engines.rival(self.engine)
            start = clock()
            self.model = convert(source)  # kept, so that freeing it isn't timed
            return clock() - start

    def versions(self) -> str:
        import onnxruntime

        return f"torch {torch.__version__}, onnxruntime {onnxruntime.__version__}"

    def _infer(self):
        with torch.no_grad():
            return self.model(*self.arguments)

    def _repeat(self, action: Callable, seconds: float) -> list[float]:
        """The first call is dropped: another engine has just had the caches."""
        times = []
        while len(times) < 2 or sum(times[1:]) < seconds:
            start = time.perf_counter()
            action()
            if self.device != "cpu":
                torch.accelerator.synchronize()
            times.append(time.perf_counter() - start)
        return times[1:]


def _listed(outputs) -> list:
    return list(outputs) if isinstance(outputs, tuple | list) else [outputs]


def serve(worker: Worker) -> None:
    """Answers each pickled (method, arguments) with a pickled (result, error)."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what an engine prints must not get among the replies
    while sys.stdin.buffer.peek(1):
        method, arguments = pickle.load(sys.stdin.buffer)
        try:
            reply = getattr(worker, method)(*arguments), None
        except Exception as error:
            traceback.print_exc()
            reason = str(error).strip().partition("\n")[0]
            reply = None, f"{type(error).__name__}: {reason}"
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    torch.backends.cudnn.allow_tf32 = False  # or no engine's answer would count
    serve(Worker(*sys.argv[1:]))
