"""Which nodes read each of the file's tensors."""

from collections import defaultdict
from collections.abc import Iterator

from onnx2fx.reader.model import Graph, Node
from onnx2fx.reader.recipes import Source
from onnx2fx.updating.claims import tag

Operand = tuple[Node, int]


class Readers:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.of_value: defaultdict[str, list[Operand]] = defaultdict(list)
        self.of_tag: defaultdict[str, list[Operand]] = defaultdict(list)
        self.order: dict[Node, int] = {}
        self.makers: dict[str, Node] = {}
        self._sources: dict[Operand, Source] = {}
        self._visit(graph, {})

    def _visit(self, graph: Graph, outer: dict[str, Source]) -> None:
        """Two branches may each have a tensor of the same name."""
        own = ((name, stored.recipe) for name, stored in graph.constants.items())
        scope = outer | {name: each for name, each in own if isinstance(each, Source)}
        for node in graph.nodes:
            self.order[node] = len(self.order)
            self.makers.update(dict.fromkeys(filter(None, node.outputs), node))
            for slot, name in enumerate(node.inputs):
                self.of_value[name].append((node, slot))
                if name in scope:
                    self.of_tag[tag(scope[name])].append((node, slot))
                    self._sources[node, slot] = scope[name]
            for body in node.graphs:
                self._visit(body, scope)

    def source(self, operand: Operand) -> Source | None:
        return self._sources.get(operand)

    def past_identities(self, operand: Operand) -> Iterator[Operand]:
        pending = [operand]
        while pending:
            node, slot = pending.pop()
            if node.op == "Identity" and (later := self.of_value[node.outputs[0]]):
                pending += later
            else:
                yield node, slot
