"""Checks that are run on a few models each."""

import copy
import tempfile
from pathlib import Path

import torch

import onnx2fx
from model_checks.fitness.compiling import gradients, outputs_of
from model_checks.toolkit.runtime import session


def back_to_onnx(candidate) -> None:
    """The module, exported again, must agree with the file that it came from."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "again.onnx")
        torch.onnx.export(candidate.model, tuple(candidate.inputs), path, verbose=False)
        got = _onnxruntime(path, candidate.inputs)
    wanted = _onnxruntime(candidate.source, candidate.inputs)
    candidate.require_close(got, wanted, "the new ONNX file")


def free_batch(candidate) -> None:
    """A batch must equal onnxruntime's results on its items."""
    [image] = candidate.inputs
    items = [image, image.flip(2), image.flip(3) * 0.5, image.roll(9, 3)]
    model = onnx2fx.load(candidate.source, image.device, free_batch=True)
    got = outputs_of(model, [torch.cat(items)])
    singly = [_onnxruntime(candidate.source, [item]) for item in items]
    wanted = [torch.cat(parts) for parts in zip(*singly, strict=True)]
    candidate.require_close(got, wanted, "a batch")
    if any(gradient is None for gradient in gradients(model, got).values()):
        raise AssertionError("with a free batch, a parameter gets no gradient")


def lora(candidate) -> None:
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=4, target_modules=["query", "value"])
    model = get_peft_model(copy.deepcopy(candidate.model), config)
    trained = [p for p in model.parameters() if p.requires_grad]
    if len(trained) != 6 * 2 * 2:
        raise AssertionError(f"LoRA made {len(trained)} trainable tensors")
    optimizer, losses = torch.optim.Adam(trained, lr=1e-2), []
    for _ in range(5):
        loss = model(*candidate.inputs)[..., 0].sub(1).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    if losses[-1] > losses[0] / 2:
        raise AssertionError(f"with LoRA, the loss hardly falls: {losses}")
    with torch.no_grad():
        wanted = outputs_of(model, candidate.inputs)
        got = outputs_of(model.merge_and_unload(), candidate.inputs)
    candidate.require_close(got, wanted, "the model with LoRA merged")


def _onnxruntime(path: Path, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    runner = session(path)
    ports = zip(runner.get_inputs(), inputs, strict=True)
    outputs = runner.run(None, {port.name: x.cpu().numpy() for port, x in ports})
    return list(map(torch.from_numpy, outputs))


BY_MODEL = {
    "minilm": (lora, back_to_onnx),
    "resnet50": (back_to_onnx,),
    **dict.fromkeys(("face_detector_640", "yolov8n", "mediapipe_face"), (free_batch,)),
}
