"""Folds the norms of `--batch-norm` back into the tensors that the file has."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from torch import Tensor

from onnx2fx.ir.program import RestoredNorm
from onnx2fx.pipeline import Translation
from onnx2fx.reader.recipes import Opaque, Recipe
from onnx2fx.recover.batch_norms.folding import SLOTS, folded, unfolded
from onnx2fx.updating.claims import Claim
from onnx2fx.updating.state import State, read_state


def fold_norms(claims: Sequence[Claim], made: Translation) -> list[Claim]:
    """A norm's four tensors give way to a shift, and a scale or a scaled kernel."""
    found = {claim.key: claim for claim in claims}
    for norm, convolution, restored in made.restored:
        parts = {slot: found.pop(f"{norm}.{slot}") for slot in SLOTS}
        channels = parts["bias"].trained.shape
        if odd := next(
            (c for c in parts.values() if c.trained.shape != channels), None
        ):
            raise odd.refusal("its norm's bias has another shape", "keep them alike")
        scale, shift = restored.scale, restored.shift
        gain, offset = folded(
            {slot: claim.values() for slot, claim in parts.items()}, *restored.read()
        )
        uses = parts["bias"].uses
        for key, data, values in (("weight", scale, gain), ("bias", shift, offset)):
            if data:
                [trained] = read_state({key: values.to(data.dtype)}).values()
                claim = Claim(f"{norm}.{key}", data.flattened.recipe, trained, uses)
                found[claim.key] = claim
        if convolution:
            kernel = found[f"{convolution}.weight"]
            trained = _scaled(kernel, gain, restored)
            found[kernel.key] = replace(
                kernel, trained=trained, uses=kernel.uses | uses
            )
    return list(found.values())


def _scaled(kernel: Claim, gain: Tensor, restored: RestoredNorm) -> Recipe:
    assert restored.convolution
    trained, groups = kernel.trained, 0
    if "Transpose" in restored.convolution.cls.__name__:
        groups = restored.convolution.arguments.get("groups", 1)
    if len(trained.shape) < 3 or len(gain) != (
        trained.shape[1] * groups if groups else trained.shape[0]
    ):
        raise kernel.refusal("its norm has other channels", "resize both")
    scale = partial(_scale_channels, gain=gain, groups=groups)
    return Opaque(trained.dtype, trained.shape, "scaled by its norm", scale, (trained,))


def _scale_channels(weight: Tensor, gain: Tensor, groups: int) -> Tensor:
    """With `groups`, it is a transposed convolution's: (inputs, outputs of a group)."""
    if groups:
        grouped = weight.double().reshape(
            groups, -1, weight.shape[1], weight[0, 0].numel()
        )
        scaled = grouped * gain.view(groups, 1, -1, 1)
    else:
        scaled = weight.double().flatten(1) * gain[:, None]
    return scaled.reshape(weight.shape).to(weight.dtype)


def as_rounded(claims: Sequence[Claim], made: Translation) -> State:
    """The module's tensors that the new file has rounded, with the file's values."""
    written = {claim.key: claim.written or claim.trained for claim in claims}
    state = {c.key: c.written for c in claims if c.written and c.is_lossy}
    for norm, convolution, _ in made.restored:
        scale, shift = f"{convolution or norm}.weight", f"{norm}.bias"
        if scale in state or shift in state:
            gain = None if convolution else written[scale].read()
            state[scale] = written[scale]
            plain = unfolded(gain, written[shift].read())
            state |= read_state({f"{norm}.{slot}": plain[slot] for slot in SLOTS})
    return state
