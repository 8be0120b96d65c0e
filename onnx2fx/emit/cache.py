"""`Model.forward` takes the caches as `*cache, **named`, and returns them flat."""

import ast
from collections.abc import Iterator, Sequence
from typing import Any

from onnx2fx.emit import writer
from onnx2fx.emit.cache_checks import cache_checks
from onnx2fx.emit.checks import input_checks
from onnx2fx.emit.nesting import LINE_LENGTH
from onnx2fx.emit.syntax import (
    call,
    constant,
    names_in,
    or_none,
    parameter_names,
    qualified,
)
from onnx2fx.ir import cache
from onnx2fx.ir.cache import CACHE, Layout
from onnx2fx.ir.identifiers import identifier, unique
from onnx2fx.ir.nodes import copy_graph, placeholders, results
from onnx2fx.ir.notes import Notes, create, notes
from onnx2fx.ir.program import Program
from onnx2fx.runtime import cache as runtime

_NAMES = "CACHE_NAMES"
_TENSOR = ast.Name("Tensor")


class CacheInterface:
    """The root's graph with one value for all caches, and the rest of its method."""

    def __init__(self, program: Program) -> None:
        assert program.cache
        self.ports, self.required = program.cache, program.required
        self.outputs = [port.name for port in program.model.graph.outputs]
        self.graph = graph = copy_graph(program.graph)
        self.helpers: list[Any] = []
        self.constants: dict[str, str] = {}
        outputs, returned = self.ports.outputs, list(results(graph))
        picks = returned[outputs.start : outputs.stop]
        flat = picks[0].args[0]
        returned[outputs.start : outputs.stop] = flat.args[:1]
        graph.output_node().args = (tuple(returned),)
        for node in (*picks, flat):
            graph.erase_node(node)
        if outputs.by_part and not outputs.is_uniform:
            self.helpers.append(runtime.part_by_part)
        if self.ports.inputs:
            self._take_together(self.ports.inputs)

    def _take_together(self, layout: Layout) -> None:
        graph, inputs = self.graph, placeholders(self.graph)
        [past] = graph.find_nodes(op="call_function", target=cache.grouped)
        self.is_read = bool(past.users)
        taken = {identifier(notes(node).name or "x", "input") for node in inputs}
        with graph.inserting_before(inputs[layout.start]):
            starred = [
                create(graph, "placeholder", "value", noted=Notes(CACHE, name=name))
                for name in (unique("cache", taken), unique("named", taken))
            ]
        table = constant(list(layout.parts)) if layout.is_uniform else _table(layout)
        self.constants[_NAMES] = f"{_NAMES} = {writer.text(table)}"
        helper: Any = runtime.parts_by_layer if layout.by_part else runtime.by_layer
        if not layout.is_uniform:
            helper = runtime.mixed_by_layer
            past.kwargs = {"by_part": True} if layout.by_part else {}
        past.target, past.args = helper, (*starred, ast.Name(_NAMES), past.args[1])
        for node in inputs[layout.start : layout.stop]:
            graph.erase_node(node)
        self.later = sum(not notes(node).keyword for node in inputs[layout.stop :])
        self.helpers += [past.target, *[runtime.take_last][: self.later]]

    def complete(self, method: ast.FunctionDef) -> list[str]:
        """Edit the method that `graph` printed as. Returns the names of all inputs."""
        self._spread(method)
        names = parameter_names(method)
        if not (layout := self.ports.inputs):
            method.body[:0] = input_checks(self.required, names)
            return names
        slots = layout.slots.items()
        own = [part.format(layer) for (layer, _), part in slots]
        names[layout.start : layout.start + 2] = own
        grouping = next(
            (index, each.targets[0].id)  # type: ignore[attr-defined]
            for index, each in enumerate(method.body)
            if isinstance(each, ast.Assign)
            and isinstance(each.value, ast.Call)
            and ast.dump(each.value.func)
            in [ast.dump(qualified(h)) for h in self.helpers]
        )
        end = grouping[0] + 1
        checks = cache_checks(self.required, layout, names, grouping[1])
        if not (checks or self.is_read):  # `--fix` has dropped the branch that did
            unused: Any = method.body[end - 1]
            method.body[end - 1] = ast.Expr(unused.value)
        method.body[end:end] = checks
        method.body[:0] = self._star(method.args, layout)
        return names

    def _spread(self, method: ast.FunctionDef) -> None:
        layout, last = self.ports.outputs, method.body[-1]
        assert isinstance(last, ast.Return) and last.value
        alone = len(results(self.graph)) == 1
        values = [last.value] if alone else last.value.elts  # type: ignore[attr-defined]
        caches = values[layout.start]
        if layout.by_part and not layout.is_uniform:
            layers: ast.expr = ast.List([*map(_numbers, layout.parts.values())])
            taken = self.ports.inputs
            if taken and [*taken.parts.values()] == [*layout.parts.values()]:
                layers = call(f"{_NAMES}.values")
            flat = call(qualified(runtime.part_by_part), caches, layers)
        else:
            caches = call("zip", ast.Starred(caches)) if layout.by_part else caches
            flat = call("itertools.chain", ast.Starred(caches))
        values[layout.start] = ast.Starred(flat)
        last.value = call("tuple", flat) if alone else ast.Tuple(values)
        if 2 * writer.INDENT + len(writer.head(last)) > LINE_LENGTH and not alone:
            self._name_results(method, values)
        others = {ast.dump(hint) for hint in _hints(method)} - {ast.dump(_TENSOR)}
        hint = _TENSOR if len(others) == 1 else ast.Name("object")
        method.returns = ast.Subscript(
            ast.Name("tuple"), ast.Tuple([hint, ast.Constant(...)])
        )

    def _name_results(self, method: ast.FunctionDef, values: list[ast.expr]) -> None:
        """Calls get lines of their own, so that the `return` fits on one."""
        layout, taken = (
            self.ports.outputs,
            names_in(method) | {*parameter_names(method)},
        )
        names = [*self.outputs[: layout.start], "", *self.outputs[layout.stop :]]
        for index, (name, value) in enumerate(zip(names, values, strict=True)):
            if not isinstance(value, ast.Name | ast.Starred):
                name = unique(identifier(name, "output"), taken)
                taken.add(name)
                method.body.insert(-1, ast.Assign([ast.Name(name)], value))
                values[index] = ast.Name(name)

    def _star(self, listed: ast.arguments, layout: Layout) -> Iterator[ast.stmt]:
        """The inputs after the cache become keywords, which positions still fill."""
        start = layout.start + 1
        given, named, *later = listed.args[start:]
        del listed.args[start:]
        listed.vararg, listed.kwarg = (ast.arg(a.arg, _TENSOR) for a in (given, named))
        for each in later:
            assert each.annotation
            each.annotation = or_none(each.annotation)
        listed.kwonlyargs[:0] = later
        listed.kw_defaults[:0] = [constant(None)] * len(later)
        if later:
            names = {each.arg: ast.Name(each.arg) for each in later}
            split = call(qualified(runtime.take_last), ast.Name(given.arg), **names)
            targets = ast.Tuple([ast.Name(given.arg), ast.List([*names.values()])])
            yield ast.Assign([targets], split)
        if not self.ports.optional:
            some = ast.BoolOp(ast.Or(), [ast.Name(given.arg), ast.Name(named.arg)])
            error = call("TypeError", constant("the cache is required by this model"))
            yield ast.If(ast.UnaryOp(ast.Not(), some), [ast.Raise(error)], [])


def _hints(method: ast.FunctionDef) -> list[ast.expr]:
    assert isinstance(method.returns, ast.Subscript)
    inside = method.returns.slice
    return inside.elts if isinstance(inside, ast.Tuple) else [method.returns]


def _table(layout: Layout) -> ast.expr:
    keys: list[ast.expr | None] = [*map(constant, layout.parts)]
    return ast.Dict(keys, [*map(_numbers, layout.parts.values())])


def _numbers(layers: Sequence[int]) -> ast.expr:
    """As short for many layers as for few, where there is a rule."""
    if len(layers) <= 4:
        return constant(list(layers))
    start, stop, step = layers[0], layers[-1] + 1, layers[1] - layers[0]
    if list(layers) == list(range(start, stop, step)):
        bounds = [start, stop, step] if step > 1 else [start, stop][not start :]
        return call("range", *map(constant, bounds))
    others = sorted(set(range(stop)).difference(layers))
    if len(layers) <= max(len(others), 12):
        return constant(list(layers))
    i = ast.Name("i")
    test = ast.Compare(i, [ast.NotIn()], [_numbers(others)])
    return ast.ListComp(
        i, [ast.comprehension(i, call("range", constant(stop)), [test], 0)]
    )
