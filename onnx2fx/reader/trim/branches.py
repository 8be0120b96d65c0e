"""Puts the branch that is taken in the place of each If that fixed inputs decide."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from onnx2fx.reader import tensors
from onnx2fx.reader.external import DataFiles
from onnx2fx.reader.trim import names

_MAX_ITEMS = 1024  # of a tensor that a condition is worked out from
# What conditions are made of. Lowering still folds one that has anything else.
_SIMPLE = {
    *("Constant", "Identity", "Cast", "Reshape", "Squeeze", "Unsqueeze", "Gather"),
    *("Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual", "Shape", "Size"),
    *("Not", "And", "Or", "Xor", "Add", "Sub", "Mul", "Div", "Mod", "Neg", "Abs"),
    *("Slice", "Concat", "Where", "ReduceMax", "ReduceMin", "ReduceSum"),
}
Scope = Mapping[str, onnx.NodeProto | onnx.TensorProto | None]


def take_decided_branches(
    proto: onnx.ModelProto, files: DataFiles, fixed: Collection[str]
) -> None:
    def visit(graph: onnx.GraphProto, outer: Scope) -> None:
        scope, index = _scope(graph, outer), 0
        while index < len(graph.node):
            node = graph.node[index]
            if branch := _taken(node, scope, proto, files, fixed):
                _inline(proto.graph, graph, index, branch)
                scope = _scope(graph, outer)
                continue
            for inner in names.subgraphs(node):
                visit(inner, scope)
            index += 1

    if fixed:
        visit(proto.graph, {})


def _scope(graph: onnx.GraphProto, outer: Scope) -> Scope:
    """What defines each name. An input is unknown, even if it has a default."""
    return {
        **outer,
        **{tensor.name: tensor for tensor in graph.initializer},
        **{name: node for node in graph.node for name in node.output},
        **dict.fromkeys(value.name for value in graph.input),
    }


def _taken(
    node: onnx.NodeProto,
    scope: Scope,
    proto: onnx.ModelProto,
    files: DataFiles,
    fixed: Collection[str],
) -> onnx.GraphProto | None:
    if (node.domain, node.op_type, len(node.input)) != ("", "If", 1):
        return None
    test = onnx.GraphProto(output=[onnx.ValueInfoProto(name=node.input[0])])
    seen = {""}

    def gather(name: str) -> bool:
        if name in seen:
            return True
        seen.add(name)
        source = scope.get(name)
        if isinstance(source, onnx.TensorProto):
            if math.prod(source.dims) > _MAX_ITEMS:
                return False
            array = tensors.dense(source, name, files).read().numpy()
            test.initializer.append(onnx.numpy_helper.from_array(array, name))
            return True
        if not source or source.domain or source.op_type not in _SIMPLE:
            return False
        known = all(map(gather, source.input))
        test.node.append(source)
        return known

    try:
        if not gather(node.input[0]) or seen.isdisjoint(fixed):
            return None
        model = onnx.ModelProto(graph=test, opset_import=proto.opset_import)
        [result] = ReferenceEvaluator(model).run(None, {})
        wanted = "then_branch" if np.asarray(result).item() else "else_branch"
    except Exception:  # lowering says what is wrong with these nodes
        return None
    branch = next((each.g for each in node.attribute if each.name == wanted), None)
    return branch if branch and len(branch.output) == len(node.output) else None


def _inline(
    root: onnx.GraphProto, graph: onnx.GraphProto, index: int, taken: onnx.GraphProto
) -> None:
    branch = onnx.GraphProto()
    branch.CopyFrom(taken)
    results = list(graph.node[index].output)
    del graph.node[index]
    used = {name for each in names.nested(root) for name in names.defined(each)}
    pairs = list(zip(branch.output, results, strict=True))
    same = {result for value, result in pairs if value.name == result}
    # Branches may have names that are defined elsewhere too.
    clashes = [n for n in names.defined(branch) if n in used or n in results]
    inner = (name for each in names.nested(branch) for name in names.defined(each))
    known = {*used, *results, *inner}
    _rename(branch, {n: names.fresh(n, known) for n in clashes if n not in same})
    for value, result in pairs:
        if result and value.name != result:
            branch.node.add(op_type="Identity", input=[value.name], output=[result])
    for offset, node in enumerate(branch.node):
        graph.node.insert(index + offset, node)
    graph.initializer.extend(branch.initializer)
    graph.sparse_initializer.extend(branch.sparse_initializer)
    graph.value_info.extend(branch.value_info)


def _rename(graph: onnx.GraphProto, new: Mapping[str, str]) -> None:
    for each in names.nested(graph) if new else ():
        sparse = (tensor.values for tensor in each.sparse_initializer)
        values = (*each.input, *each.output, *each.value_info)
        named: Any
        for named in (*values, *each.initializer, *sparse):
            named.name = new.get(named.name, named.name)
        for node in each.node:
            node.input[:] = [new.get(name, name) for name in node.input]
            node.output[:] = [new.get(name, name) for name in node.output]
