"""Control flow nodes as Python's `if`, `for` and `while`."""

from __future__ import annotations

import ast
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import fx

from onnx2fx.codegen import literals
from onnx2fx.graph import control
from onnx2fx.graph.info import Info
from onnx2fx.graph.nodes import bodies, info, placeholders, results
from onnx2fx.graph.notes import notes
from onnx2fx.structure.identifiers import identifier, singular, snake_case
from onnx2fx.structure.layout import each

if TYPE_CHECKING:
    from onnx2fx.codegen.forward import Block, Line, Step

_COUNTER = Info(torch.int64, (), host=True)
_MODULE = Info(parts=())
_FLAG = Info(torch.bool, (), host=True)


def _branch(step: Step) -> None:
    block, node = step.block, step.statement.node
    test = _simplified(block.text(node.args[0], node))
    held = dict(block.variables.held)
    captured = [_share_captures(block, node, body) for body in bodies(node)]
    names = step.name_targets()
    failures = [_failure(block, body) for body in bodies(node)]
    if any(failures):
        # A guard, and then the branch that can run at the same indentation.
        block.emit(f"if {test if failures[0] else _negated(test)}:")
        block.indented([]).emit(failures[0] or failures[1])
        sound = 1 if failures[0] else 0
        inner = replace(_inside(block, names, held), indent=block.indent)
        block.lines += _arm(inner, bodies(node)[sound], captured[sound], names)
        return
    values, block.values = block.values, []
    then, otherwise = (
        _arm(_inside(block, names, held), body, reading, names)
        for body, reading in zip(bodies(node), captured, strict=True)
    )
    block.values = values
    if not then:
        test, then, otherwise = _negated(test), otherwise, []
    if then:
        block.emit(f"if {test}:")
        block.lines += then
    if _is_one_if(otherwise):
        shift = otherwise[0].indent - block.indent
        chain = [replace(line, indent=line.indent - shift) for line in otherwise]
        block.lines += [replace(chain[0], text=f"el{chain[0].text}"), *chain[1:]]
    elif otherwise:
        block.emit("else:")
        block.lines += otherwise


def _inside(block: Block, names: list[str], held: dict[str, Info]) -> Block:
    """A block whose lines are kept apart, as the variables were before the `if`."""
    inner = replace(block.indented(names), lines=[])
    inner.variables.held = dict(held)
    return inner


def _arm(
    inner: Block, body: fx.Graph, reading: dict[fx.Node, str], names: list[str]
) -> list[Line]:
    """One branch. It may rebind a variable that it is to assign anyway."""
    inner.variables.live |= set(reading.values())
    spelt = list(reading.values())
    owned = [
        n for n, name in reading.items() if name in names and spelt.count(name) == 1
    ]
    _want(inner, results(body), names)
    _assign(inner, names, inner.body(body, owned))
    return inner.lines


def _failure(block: Block, body: fx.Graph) -> str:
    node = next((node for node in body.nodes if node.target is control.fail), None)
    return f"raise RuntimeError({block.text(node.args[0], node)})" if node else ""


def _is_one_if(lines: Sequence[Line]) -> bool:
    heads = [line.text for line in lines if line.indent == lines[0].indent]
    rest = all(head.startswith(("elif ", "else:")) for head in heads[1:])
    return bool(heads) and heads[0].startswith("if ") and rest


def _loop(step: Step) -> None:
    block, node = step.block, step.statement.node
    arguments: Any = node.args
    trips, conditional, initial, _, _ = arguments
    [body] = bodies(node)
    counter, *carried = placeholders(body)[: len(initial) + 1]
    count = None if trips is None else block.text(trips, node)
    starts = [block.text(value, node) for value in initial]
    keep = {*_share_captures(block, node, body).values(), *_reads(count or "0")}
    # Nothing but the loop reads its condition, so that may need no variable.
    skipped = int(conditional)
    first, starts = starts[0] if conditional else "True", starts[skipped:]
    keep |= _reads(first) - set(starts)
    names = _name_loop_results(step, carried[skipped:], starts, skipped, keep)
    states, lists = names[: len(starts)], names[len(starts) :]
    starts += ["[]"] * len(lists)

    inner = replace(block.indented(states), lines=[], values=[])
    inner.variables.live |= set(states)
    flag = inner.variables.fresh("running", _FLAG)
    inner.variables.live |= {flag} if conditional else set()
    index = _name_counter(inner, counter)
    _want(inner, results(body)[skipped:], states)
    values = inner.body(body, carried[skipped:])
    proceed, values = values[0] if conditional else "True", values[skipped:]
    values, items = values[: len(states)], values[len(states) :]

    # A test can stand where it is needed if its variables don't change on the way.
    early = not _reads(first) & _changed(names, starts)
    late = not _reads(proceed) & _changed(states, values)
    before = after = "True"
    if first == "True" and late:
        after = proceed
    elif first == proceed and early and late:
        before = first
    elif proceed == "True" and early and count is not None:
        count = f"{count} if {_simplified(first)} else 0"
    else:
        states, values = [*states, flag], [*values, proceed]
        if first == "True":
            after = flag
        else:
            before, names, starts = flag, [*names, flag], [*starts, first]
    only_gathers = len(names) == len(lists) == 1 and not inner.lines
    if only_gathers and count and before == after == "True":
        block.values += inner.values
        block.emit(f"{lists[0]} = [{items[0]} for {index} in range({count})]")
    else:
        for name, item in zip(lists, items, strict=True):
            if name != "_":
                inner.emit(f"{name}.append({item})")
        _assign(inner, states, values)
        _assign(block, names, starts)
        _emit_loop(block, inner, index, count, before, after)
    block.variables.live -= set(step.dying) - set(names)


def _name_counter(inner: Block, counter: fx.Node) -> str:
    if not counter.users:
        return "_"
    free = (name for name in "ijk" if inner.variables.fresh(name, _COUNTER) == name)
    name = next(free, None) or inner.variables.fresh("i", _COUNTER)
    return inner.variables.bind([counter], name, _COUNTER)


def _changed(names: Sequence[str], values: Sequence[str]) -> set[str]:
    return {name for name, value in zip(names, values, strict=True) if name != value}


def _name_loop_results(
    step: Step, carried: list[fx.Node], starts: list[str], skipped: int, keep: set[str]
) -> list[str]:
    """A carried value takes over its initial value's variable, if that is dead."""
    variables, targets = step.block.variables, step.statement.targets
    for index, (node, start) in enumerate(zip(carried, starts, strict=True), skipped):
        targets[index] = targets[index] or [node]
        if start in step.dying:
            variables.wanted.setdefault(targets[index][0], start)
        elif info(node).value is not None:
            notes(targets[index][0]).name = notes(targets[index][0]).name or "count"
    for target in filter(None, targets[skipped + len(carried) :]):
        notes(target[0]).name = notes(target[0]).name or "outputs"
    names = step.name_targets(keep=tuple(keep))[skipped:]
    for node, name in zip(carried, names, strict=False):
        variables.bind([node], name, info(node))
    return names


def _emit_loop(
    block: Block, inner: Block, index: str, count: str | None, before: str, after: str
) -> None:
    lines, inner.lines = inner.lines, block.lines

    def leave_unless(test: str) -> None:
        if test != "True":
            inner.emit(f"if {_negated(test)}:")
            inner.indented([]).emit("break")

    if count is None and index == "_":
        block.emit(f"while {_simplified(before)}:")
    else:
        trips = "itertools.count()" if count is None else f"range({count})"
        block.emit(f"for {index} in {trips}:")
        leave_unless(before)
    block.lines += lines
    leave_unless(after)
    if block.lines[-1].indent == block.indent:
        inner.emit("pass")


def _each(step: Step) -> None:
    block, node = step.block, step.statement.node
    position: Any = node.args[0]
    variants: Any = [node.args[1:], *node.kwargs.values()]
    arguments = [[block.text(value, node) for value in each] for each in variants]
    start = arguments[0][position]
    others = [text for a in arguments for i, text in enumerate(a) if i != position]
    [name] = step.name_targets(keep=tuple(others))
    _assign(block, [name], [start])
    path = notes(node).path
    module = items = literals.attribute(path)
    index = block.variables.fresh("i", _COUNTER)
    if "times" in node.meta:
        block.emit(f"for _ in range({node.meta['times']}):")
    else:
        word = singular(snake_case(path[-1])).rpartition("_")[2] if path else ""
        named = word.isalpha() and not path[-1].endswith(word) and len(word) > 2
        module = block.variables.fresh(identifier(word) if named else "layer", _MODULE)
        first, stop = node.meta["range"]
        items += f"[{first or ''}:{stop or ''}]" if first or stop else ""
        if "every" in node.meta:
            block.emit(f"for {index}, {module} in enumerate({items}):")
        else:
            block.emit(f"for {module} in {items}:")
    calls = [
        f"{name} = {module}({', '.join([*a[:position], name, *a[position + 1 :]])})"
        for a in arguments
    ]
    inner = block.indented([])
    if "every" in node.meta:
        period, remainder = node.meta["every"]
        inner.emit(f"if {index} % {period} == {remainder}:")
        inner.indented([]).emit(calls[1])
        inner.emit("else:")
        inner = inner.indented([])
    inner.emit(calls[0])
    block.variables.live -= set(step.dying) - {name}


def _share_captures(block: Block, node: fx.Node, body: fx.Graph) -> dict[fx.Node, str]:
    """A body reads outer values by their own names."""
    shared = {
        placeholder: block.text(outer, node)
        for placeholder, outer in control.captures(node, body).items()
    }
    block.variables.names.update(shared)
    return shared


def _want(block: Block, values: Sequence[Any], names: Sequence[str]) -> None:
    """Compute each result straight into its variable, if that is free by then."""
    for value, name in zip(values, names, strict=False):
        if isinstance(value, fx.Node) and name != "_":
            block.variables.wanted.setdefault(value, name)


def _assign(block: Block, names: list[str], values: list[str]) -> None:
    """Assign as if all at once: one by one while no other value reads the variable."""
    pairs = [(n, v) for n, v in zip(names, values, strict=True) if n not in ("_", v)]
    while pairs:
        for pair in pairs:
            if not any(pair[0] in _reads(other[1]) for other in pairs if other != pair):
                block.emit(" = ".join(pair))
                pairs.remove(pair)
                break
        else:
            block.emit(" = ".join(map(", ".join, zip(*pairs, strict=True))))
            return


def _reads(expression: str) -> set[str]:
    nodes = ast.walk(ast.parse(expression))
    return {node.id for node in nodes if isinstance(node, ast.Name)}


def _simplified(test: str) -> str:
    """`x is None` for `(x is not None) == False`, and `not mask` for `~mask`."""
    return _negated(_negated(test))


def _negated(test: str) -> str:
    """The opposite test. `<` doesn't become `>=`, which differs for NaN."""
    match tree := ast.parse(test, mode="eval").body:
        case ast.UnaryOp(op=ast.Invert() | ast.Not(), operand=operand):
            return str(ast.get_source_segment(test, operand))
        case ast.Compare(ops=[ast.Eq()], comparators=[ast.Constant(value=False)]):
            return str(ast.get_source_segment(test, tree.left))
        case ast.Compare(ops=[operator]) if type(operator) in _OPPOSITES:
            tree.ops = [_OPPOSITES[type(operator)]()]
            return ast.unparse(tree)
    return f"not {test}"


_OPPOSITES: dict[type, type[ast.cmpop]] = {
    ast.Eq: ast.NotEq,
    ast.NotEq: ast.Eq,
    ast.Is: ast.IsNot,
    ast.IsNot: ast.Is,
}
PRINTERS: dict[Any, Callable[[Step], None]] = {
    control.branch: _branch,
    control.loop: _loop,
    each: _each,
}
