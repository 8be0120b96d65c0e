"""The hand-written PyTorch models that the ONNX files were exported from."""

import os
import tempfile
from pathlib import Path
from unittest import mock

import torch
from torch import nn

from model_checks.families import CHECKS
from model_checks.toolkit.export import Wrapper
from model_checks.toolkit.fetch import package_dir, pretrained


class _Captured(BaseException):  # not an Exception, which exporters catch and log
    pass


def original(check: str, inputs: list[str]) -> nn.Module:
    if check == "minilm":
        import transformers as tf

        repo = "sentence-transformers/all-MiniLM-L6-v2"
        net = pretrained(tf.BertModel, repo, add_pooling_layer=False)
        return Wrapper(net, inputs, lambda m, **feed: m(**feed).last_hidden_state)
    if check == "silero_vad":  # published as TorchScript only; this is its 16 kHz half
        net = torch.jit.load(package_dir("silero_vad") / "data" / "silero_vad.jit")
        return Wrapper(net._model, inputs, lambda m, input, state, sr: m(input, state))
    net = _given_to_exporter(check)
    if check.startswith("yolo"):
        net.model[-1].dynamic = False  # as outside an export: it caches its anchors
    return net


def _given_to_exporter(check: str) -> nn.Module:
    """Runs the recipe as far as its export. The seed gives the file's weights."""

    def capture(net: nn.Module, *args: object, **options: object) -> None:
        raise _Captured(net)

    torch.manual_seed(0)
    with (
        tempfile.TemporaryDirectory() as scratch,
        mock.patch.dict(os.environ, YOLO_CONFIG_DIR=scratch, YOLO_OFFLINE="1"),
        mock.patch.dict(os.environ, YOLO_AUTOINSTALL="false"),
        mock.patch("torch.onnx.export", capture),
        torch.no_grad(),
    ):
        threads = torch.get_num_threads()
        try:
            CHECKS[check].recipe(Path(scratch, "model.onnx"))
        except _Captured as captured:
            return captured.args[0]
        finally:
            torch.set_num_threads(threads)  # ultralytics changes it
    raise LookupError(f"{check} is not exported from a PyTorch model")
