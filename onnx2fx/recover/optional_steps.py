"""Makes modules alike that differ only by optional steps, such as a residual sum.

What the variants have in common is their skeleton. Each of them is given the others'
extra steps too, behind a flag, so that all print as one class.
"""

import itertools
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import fx, nn

from onnx2fx.ir.builder import Builder, active
from onnx2fx.ir.identifiers import unique
from onnx2fx.ir.info import Info
from onnx2fx.ir.layer import Layer
from onnx2fx.ir.module import Member, Module
from onnx2fx.ir.nodes import bodies, info, layer, op_name, placeholders, stored
from onnx2fx.ir.notes import notes
from onnx2fx.ir.ops import Trait, has
from onnx2fx.recover import signature
from onnx2fx.recover.constructors import form_of
from onnx2fx.recover.dataflow import depth_first
from onnx2fx.recover.loop_nodes import add_branch
from onnx2fx.recover.paths import MODULE_ATTRIBUTES
from onnx2fx.runtime.quantized_layers import Quantizer

_MAX_STEPS = 80  # of a module that is worth comparing
_MAX_EXTRA_STEPS = 4
_MAX_FLAGS = 3
_MAX_COMPARED = 48  # with each form, or hundreds of forms would take quadratic time
_MAX_TRIES = 64
_FLAG = Info(torch.bool, (), host=True)

Bypass = dict[fx.Node, fx.Node]  # from each left-out step, the operand in its place
Edges = frozenset[tuple[int, int]]  # skeleton nodes by number, and an operand of each


@dataclass(eq=False)
class _Variant:
    """Modules that already print alike."""

    modules: list[Module]

    def __post_init__(self) -> None:
        self.graph = _graph(self.modules[0])
        steps = (n for n in self.graph.nodes if n.op.startswith("call"))
        steps = (n for n in steps if not info(n).host and not _table_steps(n))
        self.kinds = {n: self._kind(n) for n in steps}
        self.counts = Counter(self.kinds.values())

    def _kind(self, node: fx.Node) -> Hashable:
        path = notes(node).path
        member = self.modules[0].find(path) if path else None
        return op_name(node), path, member and form_of(member)

    def reductions(self, common: Counter[Hashable]) -> Iterator["_Reduction"]:
        """The ways to leave out the steps that not all variants have."""
        choices = [
            itertools.combinations(
                [n for n, k in self.kinds.items() if k == kind], extra
            )
            for kind, extra in (self.counts - common).items()
        ]
        options = (
            dict(pairs)
            for chosen in itertools.product(*choices)
            for pairs in itertools.product(*map(_bypasses, itertools.chain(*chosen)))
        )
        for bypass in itertools.islice(options, _MAX_TRIES):
            if (reduction := _Reduction(self, bypass)).is_sound:
                yield reduction


def _table_steps(node: fx.Node) -> list[fx.Node]:
    """The nodes that give `node` from a module's own fixed tensor, for it alone."""
    source = node.all_input_nodes[0] if has(node, Trait.REPEAT) else node
    steps, data = [*dict.fromkeys([source, node])], stored(source)
    is_own = data and not data.learned and len(notes(source).path) == 1
    return steps if is_own and all(len(n.users) == 1 for n in steps) else []


def _bypasses(node: fx.Node) -> list[tuple[fx.Node, fx.Node]]:
    known = info(node)
    is_plain = has(node, Trait.ACTIVATION) or op_name(node) in ("add", "pad", "roll")
    if not (is_plain or len(notes(node).path) == 1) or not known.is_tensor:
        return []
    rest = [n for n in node.all_input_nodes if not _table_steps(n)]
    if op_name(node) == "add" and len(rest) == 1 < len(node.all_input_nodes):
        return [(node, rest[0])] if info(rest[0]).rank == known.rank else []
    # A sum without its shortcut is the branch, which is the later operand.
    operands = sorted(node.all_input_nodes, reverse=True)[: 1 if is_plain else 2]
    fit = (
        n
        for n in operands
        if (info(n).dtype, info(n).rank) == (known.dtype, known.rank)
    )
    return [(node, operand) for operand in fit if operand.op != "get_attr"]


class _Reduction:
    """A variant as a skeleton, and the chain of extra steps on some of its edges."""

    def __init__(self, variant: _Variant, bypass: Bypass) -> None:
        self.variant, self.bypass, graph = variant, bypass, variant.graph
        roots = [*placeholders(graph), graph.output_node()]
        self.nodes = depth_first(roots, lambda n: map(self.behind, n.all_input_nodes))
        self.number = {node: number for number, node in enumerate(self.nodes)}
        extra = sum(map(len, map(self._with_table, bypass)))
        self.is_sound = len(self.nodes) + extra == len(graph.nodes)
        edges: dict[fx.Node, set[tuple[int, int]]] = {}
        for number, node in enumerate(self.nodes):
            for slot, operand in enumerate(node.all_input_nodes):
                if operand in bypass:
                    edges.setdefault(operand, set()).add((number, slot))
        self.chains = {frozenset(e): self._chain(end) for end, e in edges.items()}
        for chain in self.chains.values():
            sides = {n for step in chain for n in step.all_input_nodes} - set(chain)
            self.is_sound &= sides.issubset(self.number) and all(
                len(step.users) == 1 for step in chain[:-1]
            )
        self.is_sound &= sum(map(len, self.chains.values())) == extra
        self.is_sound &= all(
            len({*map(self.behind, n.all_input_nodes)}) == len(n.all_input_nodes)
            for n in self.nodes
        )

    def behind(self, node: fx.Node) -> fx.Node:
        while node in self.bypass:
            node = self.bypass[node]
        return node

    def _chain(self, end: fx.Node) -> list[fx.Node]:
        if end not in self.bypass:
            return []
        return [*self._chain(self.bypass[end]), *self._with_table(end)]

    def _with_table(self, step: fx.Node) -> list[fx.Node]:
        others = (n for n in step.all_input_nodes if n is not self.bypass[step])
        return [*itertools.chain(*map(_table_steps, others)), step]

    def form(self, nodes: Sequence[fx.Node], is_chain: bool = False) -> Hashable:
        def operand(node: fx.Node) -> Hashable:
            if is_chain and node in nodes:
                return "extra", nodes.index(node)
            return self.number[self.behind(node)]

        kinds = self.variant.kinds
        return tuple(
            (signature.of_node(node, operand, not is_chain)[:-1], kinds.get(node))
            for node in nodes
        )


def add_optional_steps(alike: list[list[Module]], recorded: dict[Any, str]) -> bool:
    """Give near-equal ones among these sets of modules one form. True if any got it."""
    variants = [
        _Variant(modules)
        for modules in alike
        if not modules[0].sequential and modules[0].path
        if len(_graph(modules[0]).nodes) <= _MAX_STEPS
        if not any(map(bodies, _graph(modules[0]).nodes))
        if all(map(_uses_all_members, modules))
    ]
    variants.sort(key=lambda variant: -len(variant.modules))
    changed = False
    while variants:
        chosen, plan = [variants.pop(0)], None
        name = recorded.get(chosen[0].modules[0].path)
        others = (v for v in variants if recorded.get(v.modules[0].path) == name)
        for other in list(itertools.islice(others, _MAX_COMPARED)):
            if wider := _plan([*chosen, other]):
                chosen, plan = [*chosen, other], wider
                variants.remove(other)
        if plan:
            _apply(plan)
            changed = True
    return changed


def _uses_all_members(module: Module) -> bool:
    """One that only other modules use can't be left out with a step of this one."""
    used = {name for node in _graph(module).nodes for name in notes(node).path[:1]}
    return used.issuperset(module.members)


def _plan(variants: list[_Variant]) -> list[_Reduction] | None:
    common = variants[0].counts.copy()
    for variant in variants:
        common &= variant.counts
    extra = max((variant.counts - common).total() for variant in variants)
    called = sum(count for (_, path, _), count in common.items() if path)  # type: ignore[has-type, misc]
    if not called or not 0 < extra <= min(_MAX_EXTRA_STEPS, common.total()):
        return None
    options = [{r.form(r.nodes): r for r in v.reductions(common)} for v in variants]
    for skeleton in options[0]:
        plan = [each[skeleton] for each in options if skeleton in each]
        chains = {(e, r.form(c, True)) for r in plan for e, c in r.chains.items()}
        edges = [edge for each, _ in chains for edge in each]
        layers = sum(bool(kind and kind[1]) for _, form in chains for _, kind in form)  # type: ignore[attr-defined]
        # Steps that compete for one place, or many extra layers, mean another idea.
        distinct = len(set(edges)) == len(edges) and layers <= called
        if len(plan) == len(variants) and distinct and len(chains) <= _MAX_FLAGS:
            return plan
    return None


def _apply(plan: list[_Reduction]) -> None:
    donors = {edges: reduction for reduction in plan for edges in reduction.chains}
    taken = {
        *MODULE_ATTRIBUTES,
        *(n for r in plan for n in r.variant.modules[0].members),
    }
    flags: dict[Edges, str] = {}
    owners = {e: tuple(e in reduction.chains for reduction in plan) for e in donors}
    shifts: dict[tuple[bool, ...], str] = {}  # rolls and their mask share one flag
    names = {edges: _flag_name(donor.chains[edges]) for edges, donor in donors.items()}
    for edges in sorted(donors, key=lambda edges: names[edges] != "shifted"):
        flags[edges] = shifts.get(owners[edges]) or unique(names[edges], taken)
        taken.add(flags[edges])
        if names[edges] == "shifted":
            shifts[owners[edges]] = flags[edges]
    # The variants may order their steps differently; the longest is the one to follow.
    model = max(plan, key=lambda reduction: len(reduction.bypass))
    order = [model.number[n] for n in model.variant.graph.nodes if n in model.number]
    for reduction in plan:
        nodes = list(reduction.variant.graph.nodes)
        for module in reduction.variant.modules:
            own = dict(zip(nodes, _graph(module).nodes, strict=True))
            for edges, donor in donors.items():
                module.constants[flags[edges]] = edges in reduction.chains
                for node in donor.chains[edges]:
                    _make_optional(module, notes(node).path, flags[edges], donor)
            module.forward = _with_all_steps(reduction, own, order, donors, flags)


def _make_optional(module: Module, path: Any, flag: str, donor: _Reduction) -> None:
    for name in path:
        example: Member = donor.variant.modules[0].members[name]
        module.optional[name] = flag, module.members.get(name, example)
        module.members.setdefault(name, Layer(nn.Identity))


def _with_all_steps(
    reduction: _Reduction,
    own: dict[fx.Node, fx.Node],
    order: list[int],
    donors: dict[Edges, _Reduction],
    flags: dict[Edges, str],
) -> fx.Graph:
    """A module's graph. `own` has its node for each of the variant's first module."""
    copies: dict[int, fx.Node] = {}
    ends: dict[Edges, fx.Node] = {}
    on_edge = {edge: edges for edges in donors for edge in edges}

    def chain_end(edges: Edges) -> fx.Node:
        source = reduction if edges in reduction.chains else donors[edges]
        chain = source.chains[edges]

        def steps() -> fx.Node:
            made = {node: copies.get(number) for node, number in source.number.items()}
            for node in chain:
                made[node] = last = _copy(own.get(node, node), node, made.__getitem__)
                notes(last).values = notes(last).values if node in own else ()
            return last

        if len(chain) == 1 and chain[0].op == "call_module" and not chain[0].args[1:]:
            return steps()  # an Identity stands in for the layer
        test = active().add("get_attr", "flag", known=_FLAG)
        notes(test).path = (flags[edges],)
        skipped = partial(copies.__getitem__, source.number[source.behind(chain[-1])])
        result = add_branch(test, steps, skipped)
        notes(result).role = notes(chain[-1]).name
        return result

    def operand(user: fx.Node, node: fx.Node) -> fx.Node:
        edges = on_edge.get((reduction.number[user], user.all_input_nodes.index(node)))
        if edges and edges not in ends:
            ends[edges] = chain_end(edges)
        return ends[edges] if edges else copies[reduction.number[node]]

    def needs(node: fx.Node) -> Iterator[fx.Node]:
        for slot, each in enumerate(node.all_input_nodes):
            yield reduction.behind(each)
            if edges := on_edge.get((reduction.number[node], slot)):
                donor = donors[edges]
                chain = donor.chains[edges]
                sides = (n for step in chain for n in step.all_input_nodes)
                yield from (
                    reduction.nodes[donor.number[n]] for n in sides if n not in chain
                )

    with Builder(fx.Graph()).activate() as builder:
        for node in depth_first([reduction.nodes[number] for number in order], needs):
            copies[reduction.number[node]] = _copy(
                own[node], node, partial(operand, node)
            )
    return builder.graph


def _copy(own: fx.Node, like: fx.Node, operand: Any) -> fx.Node:
    """`own` has the sizes. `like` is the node in its place that `operand` knows."""
    operands = dict(
        zip(own.all_input_nodes, map(operand, like.all_input_nodes), strict=True)
    )
    args, kwargs = fx.map_arg((own.args, own.kwargs), operands.__getitem__)
    node = active().add(own.op, own.target, args, kwargs, info(own))
    node.meta["notes"] = notes(own).copy()
    return node


def _flag_name(chain: list[fx.Node]) -> str:
    sums = [node for node in chain if op_name(node) == "add"]
    for node in chain:
        rounds_sum = (called := layer(node)) and called.cls is Quantizer and sums
        for name in () if rounds_sum else notes(node).path:
            return f"has_{name}"
    if sums:
        return "residual"
    if op_name(chain[0]) == "roll":
        return "shifted"
    return "activation" if has(chain[0], Trait.ACTIVATION) else "padded"


def _graph(module: Module) -> fx.Graph:
    assert module.forward
    return module.forward
