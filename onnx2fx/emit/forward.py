"""A class's `forward` method."""

import ast
from collections import Counter
from collections.abc import Mapping
from itertools import takewhile
from typing import Any

import torch
from torch import fx

from onnx2fx.emit import syntax, writer
from onnx2fx.emit.nesting import LINE_LENGTH
from onnx2fx.emit.statements import print_graph
from onnx2fx.emit.suite import Suite
from onnx2fx.emit.variables import Suggestions, Variables
from onnx2fx.ir.identifiers import identifier
from onnx2fx.ir.info import Info
from onnx2fx.ir.module import ModuleClass
from onnx2fx.ir.nodes import info, placeholders, results
from onnx2fx.ir.notes import notes

_ATTEMPTS = 3
_NUMBERS: dict[Any, str] = {torch.bool: "bool", torch.float64: "float"}


def forward(
    cls: ModuleClass,
    graph: fx.Graph,
    names: Mapping[Any, str],
    model_dtype: torch.dtype | None,
    reserved: frozenset[str],
) -> tuple[ast.FunctionDef, dict[ast.stmt, tuple[str, ...]]]:
    """The method, and the ONNX values that each of its statements computes.

    Lines are planned before their variables have names, so some come out too long.
    Those are planned again, with less nested in them.
    """
    overlong, suggestions = Counter[fx.Node](), Suggestions(graph)
    for _ in range(_ATTEMPTS):
        before, variables = overlong.total(), Variables(reserved, suggestions)
        suite = Suite(names, cls.anchors, model_dtype, variables, overlong)
        method = _attempt(graph, suite)
        if overlong.total() == before:
            break
    return method, suite.computes


def default_unused(method: ast.FunctionDef) -> set[str]:
    """The last inputs may be left out if nothing reads them. Returns their names."""
    read = syntax.names_in(*method.body)
    unused = [*takewhile(lambda each: each.arg not in read, method.args.args[:1:-1])]
    for each in unused:
        if isinstance(each.annotation, ast.Name | ast.Subscript):
            each.annotation = syntax.or_none(each.annotation)
    method.args.defaults = [ast.Constant(None)] * len(unused)
    return {each.arg for each in unused}


def _attempt(graph: fx.Graph, suite: Suite) -> ast.FunctionDef:
    inputs, variables, names = placeholders(graph), suite.variables, {}
    wanted = {node: identifier(notes(node).name or "x", "input") for node in inputs}
    # Names that are fit as they stand come first, so that no other takes them.
    for node in sorted(inputs, key=lambda node: wanted[node] != notes(node).name):
        name = wanted[node] + "_" * (wanted[node] in variables.reserved)
        names[node] = suite.bind([node], variables.fresh(name, info(node)))
    for node in (node for node in inputs if node.users):
        variables.bind(names[node], node)  # so that these give the device and dtype
    keywords = [node for node in inputs if notes(node).keyword]
    variables.wanted.update((user, names[n]) for n in keywords for user in n.users)
    values = print_graph(suite, graph, inputs)
    suite.emit(_return(suite, syntax.together(values)), graph.output_node())
    parameters = [
        (
            names[n],
            _annotation(info(n)),
            ast.Constant(None) if notes(n).keyword else None,
        )
        for n in inputs
    ]
    outputs = tuple(map(info, results(graph)))
    returns = _annotation(outputs[0] if len(outputs) == 1 else Info(parts=outputs))
    return syntax.method("forward", parameters, returns, suite.body, len(keywords))


def _return(suite: Suite, value: ast.expr) -> ast.stmt:
    """`return x + h if self.residual else h`, for a last step that is optional."""
    match suite.body[-1:], value:
        case [ast.If(test, [ast.Assign([ast.Name(a)], new) as step], [])], ast.Name(b):
            merged = ast.Return(ast.IfExp(test, new, value))
            is_flag = isinstance(test, ast.Attribute)
            if (
                is_flag
                and a == b
                and suite.indent + len(writer.head(merged)) <= LINE_LENGTH
            ):
                suite.pending += suite.computes[suite.body.pop()] + suite.computes[step]
                return merged
    return ast.Return(value)


def _annotation(known: Info) -> ast.expr:
    if known.parts is not None:
        parts = list(map(_annotation, known.parts))
        if len(parts) > 4 and len(set(map(ast.dump, parts))) == 1:
            parts = [parts[0], ast.Constant(...)]
        return ast.Subscript(ast.Name("tuple"), syntax.together(parts))
    tree: ast.expr = ast.Name(
        _NUMBERS.get(known.dtype, "int") if known.host else "Tensor"
    )
    listed = ("sequence",) * (known.host and known.shape != ())
    for container in reversed(listed or known.containers):
        if container == "sequence":
            tree = ast.Subscript(ast.Name("list"), tree)
        elif container == "cache":
            tree = ast.Name("Cache")
        else:
            tree = syntax.or_none(tree)
    return tree
