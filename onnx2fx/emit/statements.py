"""A graph as statements: assignments, and Python's own `if`, `for` and `while`."""

import ast
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from onnx2fx.emit import syntax, writer
from onnx2fx.emit.expressions import render
from onnx2fx.emit.nesting import LINE_LENGTH, Statement, plan
from onnx2fx.emit.suite import Suite, variable
from onnx2fx.emit.syntax import call, names_in
from onnx2fx.ir import containers, control
from onnx2fx.ir.assignment import assigned
from onnx2fx.ir.cache import CACHE
from onnx2fx.ir.info import Info
from onnx2fx.ir.nodes import bodies, info, op_name, placeholders, results
from onnx2fx.ir.notes import notes
from onnx2fx.ir.ops import Trait, has

_LASTING = 6  # statements; a value that lives longer gets a name of its own
_FLAG = Info(torch.bool, (), host=True)
_OPPOSITES: dict[type, type[ast.cmpop]] = {
    ast.Eq: ast.NotEq,
    ast.NotEq: ast.Eq,
    ast.Is: ast.IsNot,
    ast.IsNot: ast.Is,
}


def print_graph(suite: Suite, graph: fx.Graph, owned: list[fx.Node]) -> list[ast.expr]:
    """Add `graph`'s statements to `suite`, and return its results.

    The variables of the `owned` placeholders may be reused once they are dead.
    """
    statements, nested = plan(
        graph, suite.indent, suite.overlong, suite.variables.suggest, suite.names
    )
    suite.variables.inlined |= nested
    last = {n: i for i, each in enumerate(statements) for n in _reads(each, nested)}
    expiry = {_name(suite, node): last.get(node, 0) for node in owned}
    due: defaultdict[int, list[str]] = defaultdict(list)
    for name, end in expiry.items():
        due[end].append(name)
    for index, statement in enumerate(statements[:-1]):
        ending = dict.fromkeys(due.pop(index, ()))
        statement.dying = [name for name in ending if expiry[name] <= index]
        ends = [
            max((last.get(node, index) for node in target), default=index)
            for target in statement.targets
        ]
        statement.lasting = [end - index > _LASTING for end in ends]
        if statement.node.target is assigned and not statement.reads_shape:
            _slice_assignment(suite, statement)
        elif statement.reads_shape or not bodies(statement.node):
            _assignment(suite, statement)
        elif statement.node.target is control.branch:
            _branch(suite, statement)
        else:
            _loop(suite, statement)
        for target, end in zip(statement.targets, ends, strict=True):
            if target:
                expiry[_name(suite, target[0])] = end
                due[max(end, index + 1)].append(_name(suite, target[0]))
    return [suite.argument(result, graph.output_node()) for result in results(graph)]


def _name(suite: Suite, node: fx.Node) -> str:
    return variable(suite.spelling[node]) or ""


def _reads(statement: Statement, nested: set[fx.Node]) -> Iterator[fx.Node]:
    node = statement.node
    pending = [node] if statement.reads_shape else node.all_input_nodes
    while pending:
        if (node := pending.pop()) in nested:
            pending += node.all_input_nodes
        else:
            yield node


def _assignment(suite: Suite, statement: Statement) -> None:
    node = statement.node
    if statement.reads_shape:
        value: ast.expr = ast.Attribute(suite.operand(node).tree, "shape")
    else:
        value = render(node, suite).tree
    names: list[ast.expr] = [ast.Name(name) for name in suite.name_targets(statement)]
    target = ast.Tuple(names) if statement.unpacks else names[0]
    if isinstance(value, ast.IfExp) and writer.text(value.orelse) == writer.text(
        target
    ):
        suite.emit(ast.If(value.test, [ast.Assign([target], value.body)], []))
    else:
        suite.emit(ast.Assign([target], value), node)


def _slice_assignment(suite: Suite, statement: Statement) -> None:
    node = statement.node
    source: Any = node.args[0]
    tree: Any = render(node, suite).tree
    start, key, value = tree.args
    name, read = variable(start), names_in(key, value)
    # Any other result may be a view, or be kept by autograd for the backward pass.
    fresh = source.target is assigned or has(source, Trait.FILL)
    uses = [user for user in source.users if op_name(user) != "size"]
    alone = fresh and uses == [node] and source is not node.args[2]
    if alone and name and name in statement.dying:
        suite.variables.release(set(statement.dying) - {name})
        suite.bind([node], name)
    else:
        values, spared = suite.pending, read - suite.variables.live
        suite.variables.live |= spared
        [name] = suite.name_targets(statement, keep=read)
        suite.variables.release(spared | read.intersection(statement.dying))
        is_new = alone and not variable(start)
        copy = start if is_new else call(ast.Attribute(start, "clone"))
        suite.pending = []
        suite.emit(ast.Assign([ast.Name(name)], copy))
        suite.pending = values
    suite.pending += notes(node).values
    suite.emit(ast.Assign([ast.Subscript(ast.Name(name), key)], value), node)


def _branch(suite: Suite, statement: Statement) -> None:
    node, held = statement.node, dict(suite.variables.held)
    test = _simplified(suite.argument(node.args[0], node))
    captured = [_share_captures(suite, node, body) for body in bodies(node)]
    for body, read in zip(bodies(node), captured, strict=True):
        # A branch that passes a value on leaves it in its variable.
        for result, target in zip(results(body), statement.targets, strict=False):
            # Unless the name says what it holds: a size, or one that is called for.
            is_free = target and not (notes(target[0]).name or info(target[0]).value)
            if is_free and read.get(result) in statement.dying:
                suite.variables.wanted.setdefault(target[0], read[result])
    names = suite.name_targets(statement)

    def arm(index: int, indent: int = writer.INDENT) -> list[ast.stmt]:
        """One branch. It may rebind a variable that it is to assign anyway."""
        inner, body = suite.indented(names), bodies(node)[index]
        inner.indent, inner.variables.held = suite.indent + indent, dict(held)
        inner.variables.live.update(read := list(captured[index].values()))
        owned = [
            placeholder
            for placeholder, name in captured[index].items()
            if name in names and read.count(name) == 1
        ]
        _want(inner, results(body), names)
        inner.assign(names, print_graph(inner, body, owned))
        return inner.body

    for index, body in enumerate(bodies(node)):
        for failure in body.find_nodes(op="call_function", target=control.fail):
            # A guard, and then the branch that can run at the same indentation.
            error = call("RuntimeError", syntax.constant(failure.args[0]))
            suite.emit(
                ast.If(_negated(test) if index else test, [ast.Raise(error)], [])
            )
            suite.body += arm(1 - index, indent=0)
            return
    then, otherwise = arm(0), arm(1)
    if short := _as_expression(suite, test, then, otherwise):
        suite.pending += suite.computes[then[0]] + suite.computes[otherwise[0]]
        suite.emit(short)
    elif then:
        suite.emit(ast.If(test, then, otherwise))
    elif otherwise:
        suite.emit(ast.If(_negated(test), otherwise, []))


def _as_expression(
    suite: Suite, test: ast.expr, then: list[ast.stmt], otherwise: list[ast.stmt]
) -> ast.stmt | None:
    """`h = F.relu(x) if self.activation else x`, for a step that is optional."""
    match test, then, otherwise:
        case ast.Attribute(), [ast.Assign([a], new)], [
            ast.Assign([b], ast.Name() as old)
        ]:
            merged = ast.Assign([a], ast.IfExp(test, new, old))
            fits = suite.indent + len(writer.head(merged)) <= LINE_LENGTH
            if fits and writer.text(a) == writer.text(b):
                return merged
    return None


def _loop(suite: Suite, statement: Statement) -> None:
    node, [body] = statement.node, bodies(statement.node)
    loop = control.For.of(node)
    counter, *parameters = placeholders(body)
    carried = parameters[loop.conditional : len(loop.initial)]
    items = parameters[len(loop.initial) :][: len(loop.zipped)]
    count = None if loop.trips is None else suite.argument(loop.trips, node)
    starts = [suite.argument(value, node) for value in loop.initial]
    sources = [suite.argument(value, node) for value in loop.zipped]
    keep = {*_share_captures(suite, node, body).values()}
    keep |= names_in(*sources, *filter(None, [count]))
    # Nothing but the loop reads its condition, so that may need no variable.
    first = _unless_true(starts.pop(0)) if loop.conditional else None
    keep |= names_in(first) - set(map(variable, starts)) if first else set()
    names = _name_loop_results(suite, statement, carried, starts, keep)
    states, lists = names[: len(starts)], names[len(starts) :]
    starts += [ast.List([])] * len(lists)

    inner = suite.indented(states)
    inner.variables.live.update(states)
    flag = inner.variables.fresh("running", _FLAG)
    inner.variables.live |= {flag} if loop.conditional else set()
    index = _name_counter(inner, counter)
    item_names = [
        inner.bind([n], inner.variables.fresh(notes(n).name or "item", info(n)))
        for n in items
    ]
    _want(inner, results(body)[loop.conditional :], states)
    values = print_graph(
        inner, body, [*carried, *(n for n in items if info(n) == CACHE)]
    )
    proceed = _unless_true(values.pop(0)) if loop.conditional else None
    values, collected = values[: len(states)], values[len(states) :]
    match values[-1:], results(body)[-1:]:
        case [ast.BinOp(tensors, _, ast.List([item]))], [
            fx.Node(target=containers.appended)
        ]:
            inner.emit(ast.Expr(call(ast.Attribute(tensors, "append"), item)))
            values[-1] = tensors

    # A test can stand where it is needed if its variables don't change on the way.
    early, late = _is_steady(first, names, starts), _is_steady(proceed, states, values)
    before = after = None
    if not first and late:
        after = proceed
    elif writer.text(first) == writer.text(proceed) and early and late:
        before = first
    elif first and not proceed and early and count:
        count = ast.IfExp(_simplified(first), count, ast.Constant(0))
    else:
        states, values = [*states, flag], [*values, proceed or ast.Constant(True)]
        if first:
            before, names, starts = ast.Name(flag), [*names, flag], [*starts, first]
        else:
            after = ast.Name(flag)
    only_collects = len(names) == len(lists) == 1 and not inner.body
    target, trips = _trips(index, count, item_names, sources, node.kwargs)
    if only_collects and (count or sources) and not (before or after):
        suite.pending += inner.pending
        listed = ast.ListComp(collected[0], [ast.comprehension(target, trips, [], 0)])
        _shadow(listed, items, item_names)
        suite.emit(ast.Assign([ast.Name(lists[0])], listed))
    else:
        for name, item in zip(lists, collected, strict=True):
            if name != "_":
                inner.emit(ast.Expr(call(f"{name}.append", item)))
        inner.assign(states, values)
        suite.assign(names, starts)
        inside = [*inner.body, *_leave_unless(after)]
        if count is None and index == "_" and not sources:
            test = _simplified(before) if before else ast.Constant(True)
            suite.emit(ast.While(test, inside or [ast.Pass()], []))
        else:
            inside = [*_leave_unless(before), *inside] or [ast.Pass()]
            suite.emit(ast.For(target, trips, inside, []))
    suite.variables.release(set(statement.dying).difference(names))


def _shadow(listed: ast.ListComp, items: list[fx.Node], names: list[str]) -> None:
    """A comprehension's variable may have the name of one that it doesn't read."""
    inside = listed.elt, listed.generators[0].target
    for item, name in zip(items, names, strict=True):
        if (wanted := notes(item).name or "item") not in names_in(*inside):
            for tree in (tree for part in inside for tree in ast.walk(part)):
                if isinstance(tree, ast.Name) and tree.id == name:
                    tree.id = wanted


def _trips(
    index: str,
    count: ast.expr | None,
    names: list[str],
    sources: list[ast.expr],
    options: Mapping[str, Any],
) -> tuple[ast.expr, ast.expr]:
    """What stands on either side of the `in`."""
    if count or not sources:
        numbers = call("range", count) if count else call("itertools.count")
        index, names, sources = "_", [index, *names], [numbers, *sources]
    target = syntax.together([ast.Name(name) for name in names])
    keywords = {name: syntax.constant(value) for name, value in options.items()}
    items = call("zip", *sources, **keywords) if sources[1:] else sources[0]
    if index == "_":
        return target, items
    return ast.Tuple([ast.Name(index), target]), call("enumerate", items)


def _name_counter(inner: Suite, counter: fx.Node) -> str:
    if not counter.users:
        return "_"
    free = (name for name in "ijk" if inner.variables.is_free(name, info(counter)))
    name = next(free, None) or inner.variables.fresh("i", info(counter))
    return inner.bind([counter], name)


def _name_loop_results(
    suite: Suite,
    statement: Statement,
    carried: list[fx.Node],
    starts: list[ast.expr],
    keep: set[str],
) -> list[str]:
    """A carried value takes over its initial value's variable, if that is dead."""
    skipped, targets = (
        int(control.For.of(statement.node).conditional),
        statement.targets,
    )
    stems = suite.variables.stems
    for index, (node, start) in enumerate(zip(carried, starts, strict=True), skipped):
        targets[index] = targets[index] or [node]
        name = variable(start)
        if name and name in statement.dying and not notes(statement.node).maker:
            suite.variables.wanted.setdefault(targets[index][0], name)
        elif info(node).value is not None:
            stems[targets[index][0]] = "count"
    stems.update((t[0], "outputs") for t in targets[skipped + len(carried) :] if t)
    names = suite.name_targets(statement, keep)[skipped:]
    for node, name in zip(carried, names, strict=False):
        suite.bind([node], name)
    return names


def _share_captures(suite: Suite, node: fx.Node, body: fx.Graph) -> dict[fx.Node, str]:
    """A body reads outer values by their own names. Returns those of variables."""
    captures = control.captures(node, body)
    suite.spelling.update((p, suite.argument(v, node)) for p, v in captures.items())
    return {p: name for p in captures if (name := _name(suite, p))}


def _want(suite: Suite, values: Sequence[Any], names: Sequence[str]) -> None:
    """Compute each result straight into its variable, if that is free by then."""
    for value, name in zip(values, names, strict=False):
        if isinstance(value, fx.Node) and name != "_":
            suite.variables.wanted.setdefault(value, name)


def _is_steady(test: ast.expr | None, names: list[str], values: list[ast.expr]) -> bool:
    changed = (
        n for n, value in zip(names, values, strict=True) if n != variable(value)
    )
    return not test or names_in(test).isdisjoint(changed)


def _unless_true(test: ast.expr) -> ast.expr | None:
    return None if isinstance(test, ast.Constant) and test.value is True else test


def _leave_unless(test: ast.expr | None) -> list[ast.stmt]:
    return [ast.If(_negated(test), [ast.Break()], [])] if test else []


def _simplified(test: ast.expr) -> ast.expr:
    """`x is None` for `(x is not None) == False`, and `not mask` for `~mask`."""
    return _negated(_negated(test))


def _negated(test: ast.expr) -> ast.expr:
    """The opposite test. `<` doesn't become `>=`, which differs for NaN."""
    match test:
        case ast.UnaryOp(ast.Invert() | ast.Not(), operand):
            return operand
        case ast.Compare(left, [ast.Eq()], [ast.Constant(False)]):
            return left
        case ast.Compare(left, [op], others) if type(op) in _OPPOSITES:
            return ast.Compare(left, [_OPPOSITES[type(op)]()], others)
    return ast.UnaryOp(ast.Not(), test)
