"""Temporary flat layout."""

import torch
from torch import nn
from onnx2fx.graph.nodes import (
    all_nodes,
    layer,
    stored,
    remove_dead_code,
    info,
    placeholders,
)
from onnx2fx.reader.stored import Stored
from onnx2fx.structure import constants
from onnx2fx.structure.identifiers import unique
from onnx2fx.structure.layers import as_layer, become_layer
from onnx2fx.structure.layout import ClassDef, Layout, New


def design(program, flat):
    graph = program.graph
    for node in list(all_nodes(graph)):
        if found := as_layer(node):
            become_layer(node, found)
    remove_dead_code(graph)
    for node in list(all_nodes(graph)):
        if (data := stored(node)) and constants.is_literal(data):
            constants.write_out(node)
    members, paths, inits, anchors = {}, {}, [], {}

    def add(member, name):
        path = paths[member] = (unique(name, {p[0] for p in members}),)
        members[path] = member
        if isinstance(member, Stored):
            zeros = New(torch.zeros, (member.shape,), (("dtype", member.dtype),))
            inits.append(
                (path, New(nn.Parameter if member.learned else nn.Buffer, (zeros,)))
            )
            anchors.setdefault(member.dtype, path)
        else:
            inits.append((path, New(member.cls, (), tuple(member.arguments.items()))))

    for node in all_nodes(graph):
        if member := layer(node) or stored(node):
            if member not in paths:
                add(member, "tensor" if stored(node) else member.cls.__name__.lower())
            node.meta["path"] = paths[member]
    if not anchors and not any(info(n).is_tensor for n in placeholders(graph)):
        add(Stored.of(torch.zeros(0, dtype=torch.uint8)), "anchor")
    return Layout(
        program,
        [ClassDef("Model", graph, inits, anchors=anchors)],
        members,
        torch.float32,
    )
