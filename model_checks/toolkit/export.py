"""Exports a PyTorch model to ONNX."""

import torch
from torch import nn

from model_checks.toolkit.runtime import arrays, distance, session

BATCH = {0: "batch"}
TEXT = {0: "batch", 1: "sequence"}
IMAGE = {0: "batch", 2: "height", 3: "width"}


class Wrapper(nn.Module):
    """Gives `call(model, **inputs)` a positional signature for the exporters."""

    def __init__(self, net, names, call):
        super().__init__()
        self.model, self.names, self.call = net, names, call

    def forward(self, *inputs):
        return self.call(self.model, **dict(zip(self.names, inputs, strict=True)))


def export(path, net, feeds, outputs, call=None, axes=None, dynamo=False, **options):
    """Export `net`, traced on feeds[0], and check every feed against PyTorch.

    `call(net, **feed)` returns the outputs; by default, the fields named by `outputs`
    of a transformers result. `axes` are the dynamic axes of every input, or a mapping
    of them by input name.
    """
    names = list(feeds[0])
    call = call or (lambda m, **feed: tuple(map(m(**feed).__getitem__, outputs)))
    wrapper = Wrapper(net, names, call).eval()
    if axes and isinstance(next(iter(axes)), int):
        axes = dict.fromkeys(names, axes)
    if dynamo:
        options["dynamic_shapes"] = (tuple(axes[name] for name in names),)
    else:
        options = {"opset_version": 17, "dynamic_axes": axes, **options}
    args = tuple(feeds[0].values())
    torch.onnx.export(
        wrapper,
        args,
        str(path),  # given a Path, it won't write a model over 2 GB
        input_names=names,
        output_names=outputs,
        dynamo=dynamo,
        verbose=False,
        **options,
    )
    runner = session(path)
    for feed in feeds:
        want = wrapper(*feed.values())
        want = [want] if torch.is_tensor(want) else want
        errors = [
            distance(w.numpy(), got)
            for w, got in zip(want, runner.run(None, arrays(feed)), strict=True)
        ]
        assert max(errors) < 1e-2, "the export does not match PyTorch"
    return feeds


def positional(net, **feed):
    return net(*feed.values())
