"""An FX graph as the lines of a `forward` method."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import fx

from onnx2fx.codegen import control, literals
from onnx2fx.codegen.expressions import Expression, Renderer, render
from onnx2fx.codegen.statements import LINE_LENGTH, Statement, plan
from onnx2fx.codegen.variables import Variables, foresee
from onnx2fx.graph.info import Info
from onnx2fx.graph.nodes import bodies, info, op_name, placeholders, results
from onnx2fx.graph.notes import notes
from onnx2fx.structure.identifiers import identifier
from onnx2fx.structure.layout import ClassDef, each

INDENT = 4
_ATTEMPTS = 3
_LASTING = 6  # statements; a value that lives longer gets a name of its own


@dataclass(frozen=True)
class Line:
    indent: int
    text: str
    values: tuple[str, ...] = ()  # the ONNX values that it computes


@dataclass
class Block:
    """Prints the statements of one graph, at one indentation."""

    owner: ClassDef
    float_dtype: torch.dtype | None
    variables: Variables
    indent: int = 2 * INDENT
    lines: list[Line] = field(default_factory=list)
    nested: set[fx.Node] = field(default_factory=set)
    values: list[str] = field(default_factory=list)
    # How often each statement has come out too long, in earlier attempts.
    overlong: Counter[fx.Node] = field(default_factory=Counter)

    def indented(self, assignable: list[str]) -> Block:
        variables = self.variables.nested(assignable)
        return replace(self, variables=variables, indent=self.indent + INDENT)

    def emit(self, text: str, node: fx.Node | None = None) -> None:
        if node and self.indent + len(text) > LINE_LENGTH:
            self.overlong[node] += 1
        self.lines.append(Line(self.indent, text, tuple(self.values)))
        self.values.clear()

    def operand(self, node: fx.Node) -> Expression:
        if node not in self.nested:
            return Expression(self.variables.names[node])
        self.values += notes(node).values
        return render(node, self)

    def text(self, value: Any, user: fx.Node) -> str:
        """One of `user`'s arguments."""
        return Renderer(user, self).value(value).text

    def device(self) -> str:
        anchors = map(literals.attribute, self.owner.anchors.values())
        return f"{next(self.variables.tensors(), None) or next(anchors)}.device"

    def dtype(self, dtype: torch.dtype) -> str:
        """Casts to the model's own float type follow it when it is changed."""
        if dtype == self.float_dtype:
            if name := next(self.variables.tensors(dtype), None):
                return f"{name}.dtype"
            if path := self.owner.anchors.get(dtype):
                return f"{literals.attribute(path)}.dtype"
        return str(dtype)

    def body(self, graph: fx.Graph, owned: list[fx.Node]) -> list[str]:
        """Print `graph`, and return the text of each result.

        The variables of the `owned` placeholders may be reused once they are dead.
        """
        foresee(graph)
        statements, nested = plan(graph, self.indent, self.overlong)
        self.nested |= nested
        reads = [list(dict.fromkeys(self._reads(s))) for s in statements]
        last = {node: index for index, nodes in enumerate(reads) for node in nodes}
        names = self.variables.names
        expiry = {names[node]: last.get(node, 0) for node in owned}
        for index, statement in enumerate(statements[:-1]):
            dying = [name for name, end in expiry.items() if end <= index]
            for name in dying:
                del expiry[name]
            ends = [
                max((last.get(node, index) for node in target), default=index)
                for target in statement.targets
            ]
            step = Step(self, statement, dying, [e - index > _LASTING for e in ends])
            step.print()
            for target, end in zip(statement.targets, ends, strict=True):
                if target:
                    expiry[names[target[0]]] = end
        return [self.text(result, graph.output_node()) for result in results(graph)]

    def _reads(self, statement: Statement) -> Iterator[fx.Node]:
        node = statement.node
        pending = [node] if statement.reads_shape else node.all_input_nodes[::-1]
        while pending:
            if (node := pending.pop()) in self.nested:
                pending += node.all_input_nodes[::-1]
            else:
                yield node


@dataclass
class Step:
    """One statement while it is printed."""

    block: Block
    statement: Statement
    dying: list[str]  # the variables that no later statement reads
    lasting: list[bool]

    def print(self) -> None:
        block, node = self.block, self.statement.node
        if self.statement.reads_shape:
            text = f"{block.operand(node).text}.shape"
        elif bodies(node) or node.target is each:
            control.PRINTERS[node.target](self)
            return
        else:
            text = render(node, block).text
        names = self.name_targets()
        comma = "," if self.statement.unpacks and len(names) == 1 else ""
        block.emit(f"{', '.join(names)}{comma} = {text}", node)

    def name_targets(self, keep: tuple[str, ...] = ()) -> list[str]:
        """Give each result a variable. It may be a dying one, unless kept."""
        variables, names = self.block.variables, []
        variables.live -= set(self.dying) - set(keep)
        for target, lasting in zip(self.statement.targets, self.lasting, strict=True):
            if not target:
                names.append("_")
                continue
            siblings = [other[0] for other in self.statement.targets if other]
            spared = self._spared(target[0]) - variables.live
            variables.live |= spared
            name = variables.choose(target[0], lasting, siblings)
            variables.live -= spared
            names.append(variables.bind(target, name, info(target[0])))
            self.block.values += [v for n in target for v in notes(n).values]
        return names

    def _spared(self, node: fx.Node) -> set[str]:
        """A float32 value mustn't overwrite the only sign of the model's dtype."""
        dtype = self.block.float_dtype
        if not dtype or not info(node).pinned or dtype in self.block.owner.anchors:
            return set()
        holders = set(self.block.variables.tensors(dtype))
        return holders if len(holders) == 1 else set()


def forward(
    owner: ClassDef, float_dtype: torch.dtype | None, reserved: frozenset[str]
) -> tuple[list[str], list[Line]]:
    """The parameters' names, and the method's lines from `def` on.

    Lines are planned before their variables have names, so some come out too long.
    Those are planned again, with less nested in them.
    """
    _return_tuple_whole(owner.graph)
    overlong: Counter[fx.Node] = Counter()
    for _ in range(_ATTEMPTS):
        before = overlong.total()
        result = _attempt(owner, float_dtype, reserved, overlong)
        if overlong.total() == before:
            break
    return result


def _return_tuple_whole(graph: fx.Graph) -> None:
    """`return self.inner(x)`, and not its results unpacked and packed again."""
    outputs = results(graph)
    call = outputs[0].args[0] if outputs and op_name(outputs[0]) == "getitem" else None
    if isinstance(call, fx.Node) and call.op == "call_module":
        items = [(call, index) for index in range(len(info(call).parts or ()))]
        if [n.args for n in outputs] == items and all(
            len(n.users) == 1 for n in outputs
        ):
            graph.output_node().args = ((call,),)
            for node in outputs:
                graph.erase_node(node)


def _attempt(
    owner: ClassDef,
    float_dtype: torch.dtype | None,
    reserved: frozenset[str],
    overlong: Counter[fx.Node],
) -> tuple[list[str], list[Line]]:
    variables = Variables(reserved)
    inputs, names = placeholders(owner.graph), {}
    wanted = {node: identifier((notes(node).name or "x"), "input") for node in inputs}
    # Names that are fit as they stand come first, so that no other takes them.
    for node in sorted(inputs, key=lambda node: wanted[node] != notes(node).name):
        name = wanted[node] + "_" * (wanted[node] in reserved)
        names[node] = variables.bind(
            [node], variables.fresh(name, info(node)), info(node)
        )
    declared = {node: f", {names[node]}: {annotation(info(node))}" for node in inputs}
    keywords = [node for node in inputs if notes(node).keyword]
    parameters = "".join(declared[node] for node in inputs if node not in keywords)
    if keywords:
        parameters += ", *" + "".join(f"{declared[node]} = None" for node in keywords)
        variables.wanted.update((u, names[n]) for n in keywords for u in n.users)
    outputs = tuple(info(result) for result in results(owner.graph))
    returns = annotation(outputs[0] if len(outputs) == 1 else Info(parts=outputs))
    block = Block(owner, float_dtype, variables, overlong=overlong)
    block.lines.append(Line(INDENT, f"def forward(self{parameters}) -> {returns}:"))
    output = owner.graph.output_node()
    block.emit(f"return {', '.join(block.body(owner.graph, inputs)) or '()'}", output)
    return [names[node] for node in inputs], block.lines


def annotation(known: Info) -> str:
    if known.parts is not None:
        parts = list(map(annotation, known.parts))
        if len(parts) > 4 and len(set(parts)) == 1:
            parts = [parts[0], "..."]
        return f"tuple[{', '.join(parts) or '()'}]"
    if known.host:
        number = {torch.bool: "bool", torch.float64: "float"}.get(known.dtype, "int")  # type: ignore[arg-type]
        return number if known.shape == () else f"list[{number}]"
    text = "Tensor"
    for container in reversed(known.containers):
        text = f"list[{text}]" if container == "sequence" else f"{text} | None"
    return text
