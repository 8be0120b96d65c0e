"""`--batch-norm`: puts back the norms that an exporter folded, changing no output."""

import os
import re
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx, nn

from onnx2fx.ir.identifiers import unique
from onnx2fx.ir.layer import Layer
from onnx2fx.ir.nodes import all_nodes, layer, stored
from onnx2fx.ir.notes import Path, create, notes
from onnx2fx.ir.program import Program, RestoredNorm
from onnx2fx.options import Recorded
from onnx2fx.reader.stored import Stored
from onnx2fx.recover.batch_norms.calibration import measure
from onnx2fx.recover.batch_norms.folding import unfolded
from onnx2fx.recover.batch_norms.sites import sites
from onnx2fx.recover.layers import become_layer
from onnx2fx.recover.paths import innermost, is_below, original_path
from onnx2fx.runtime.affine import ChannelAffine

_NO_SITE = (
    "--batch-norm found no norm that was folded away, and changes nothing. A "
    "quantised model needs --dequantize too"
)


def restore_batch_norms(
    program: Program, inputs: str | os.PathLike[str] | Recorded | None
) -> None:
    if not inputs:
        return
    taken = _paths_in_use(program.graph)
    for node in sites(program):
        called = layer(node)
        assert called
        if called.cls is ChannelAffine:
            restored = _replace_affine(node, called)
        else:
            restored = _follow_convolution(program, node, called, taken)
        program.restored.append(restored)
        _set_statistics(restored)
    if not program.restored:
        program.warnings.append(_NO_SITE)
    elif not isinstance(inputs, Recorded):
        found = measure(program, [each.norm for each in program.restored], inputs)
        for restored, moments in zip(program.restored, found, strict=True):
            _set_statistics(restored, moments.mean, moments.variance)


def _new_norm(node: fx.Node, shift: Stored) -> Layer:
    arguments: dict[str, Any] = {"num_features": shift.numel}
    if shift.dtype != torch.float32:
        arguments["dtype"] = shift.dtype
    return Layer(getattr(nn, f"BatchNorm{_spatial_dims(node) or 1}d"), arguments)


def _spatial_dims(node: fx.Node) -> int:
    called = layer(node)
    assert called
    if called.cls is ChannelAffine:
        return int(called.arguments["spatial_dims"])
    return len(called.tensors["weight"].shape) - 2


def _replace_affine(node: fx.Node, affine: Layer) -> RestoredNorm:
    scale, shift = affine.tensors["weight"], affine.tensors["bias"]
    norm = replace(_new_norm(node, shift), original_path=affine.original_path)
    become_layer(node, norm)
    return RestoredNorm(norm, shift, scale=scale)


def _follow_convolution(
    program: Program, node: fx.Node, convolution: Layer, taken: set[Path]
) -> RestoredNorm:
    """The norm takes over the convolution's bias, and its place in the file."""
    shift = convolution.tensors.pop("bias")
    convolution.arguments["bias"] = False
    norm, noted = _new_norm(node, shift), notes(node)
    scope = noted.scope
    if program.class_names.get(innermost(scope), "").startswith("BatchNorm"):
        # The dynamo exporter gives the folded node the norm's record.
        norm.original_path, noted.scope = scope[-1], scope[:-1]
    elif path := convolution.original_path:
        scope = tuple(level for level in scope if is_below(path, level) or not level)
        norm.original_path = _beside(path, taken)
        taken.add(norm.original_path)
        scope += (norm.original_path,) * (path in noted.scope)
    with node.graph.inserting_after(node):
        call = create(
            node.graph,
            "call_module",
            "layer",
            noted=noted.copy(member=norm, scope=scope),
        )
    node.replace_all_uses_with(call)
    call.args, noted.values = (node,), ()
    return RestoredNorm(norm, shift, convolution=convolution)


def _beside(convolution: Path, taken: set[Path]) -> Path:
    """`bn1` for `conv1`, and in a Sequential the index that the norm left free."""
    *module, name = convolution
    if name.isdigit() and (path := (*module, str(int(name) + 1))) not in taken:
        return path
    siblings = {p[-1] for p in taken if p[:-1] == tuple(module)}
    wanted = re.sub(r"(?<![a-z])conv(olution|[123]d)?(?![a-z])", "bn", name, count=1)
    if wanted == name:
        wanted = f"bn{name}" if name.isdigit() else f"{name}_bn"
    return (*module, unique(wanted, siblings))


def _paths_in_use(graph: fx.Graph) -> set[Path]:
    paths = set[Path]()
    for node in all_nodes(graph):
        paths.update(notes(node).scope)
        if called := layer(node):
            paths.add(called.original_path)
        elif data := stored(node):
            paths.add(original_path(data) or ())
    return {path[: end + 1] for path in paths for end in range(len(path))}


def _set_statistics(restored: RestoredNorm, *statistics: Tensor) -> None:
    tensors = restored.norm.tensors
    for slot, values in unfolded(*restored.read(), *statistics).items():
        running = slot.startswith("running")
        tensors[slot] = replace(
            Stored.of(values), learned=not running, is_buffer=running
        )
    tensors["num_batches_tracked"] = Stored.of(torch.tensor(0, device="cpu"))
