"""Gives tensors of their own to copies that have trained apart.

Exporters store equal weights once, and the module may have a parameter for each use.
"""

from collections import defaultdict, deque
from collections.abc import Container

from onnx import TensorProto as T

from onnx2fx.reader.model import Node
from onnx2fx.reader.recipes import Source
from onnx2fx.updating.claims import Claim, tag
from onnx2fx.updating.document import Document, Home
from onnx2fx.updating.readers import Operand, Readers


class Copies:
    def __init__(self, readers: Readers, document: Document) -> None:
        self.readers, self.document = readers, document
        self.keys: list[str] = []  # of the tensors that have got one
        self._pending: list[tuple[T, str, list[Operand]]] = []

    def separate(
        self, source: Source, home: Home, kinds: list[list[Claim]]
    ) -> list[Home]:
        """A tensor for each kind of claims. `connect` them once they are filled."""
        owners = self._owners(source, kinds)
        operands: list[list[Operand]] = [[] for _ in kinds]
        pending = deque(self.readers.of_tag[tag(source)])
        while pending:
            node, _ = operand = pending.popleft()
            found = set(map(owners.get, self.readers.past_identities(operand)))
            if node.op == "Identity" and (
                len(found) > 1 or not self.document.node(node)
            ):
                pending += self.readers.of_value[node.outputs[0]]
            elif (owner := found.pop()) is not None:
                operands[owner].append(operand)
        for index, kind in enumerate(kinds):
            if not operands[index]:
                raise kind[0].refusal(
                    f"it has trained apart from {kinds[not index][0].key!r}, but the "
                    f"file computes both from {source} in one step",
                    "tie the two, or leave both out of training",
                )
        # Those that read it under its own name keep it.
        direct = [sum(node.op != "Identity" for node, _ in each) for each in operands]
        first = self.readers.of_tag[tag(source)]
        keeper = max(
            range(len(kinds)),
            key=lambda i: (direct[i] > 0, any(each in first for each in operands[i])),
        )
        homes: list[Home] = [home] * len(kinds)
        for index, kind in enumerate(kinds):
            if index != keeper:
                homes[index] = twin = self.document.twin(home, source)
                self._pending.append((twin, f"{source.name}_{index}", operands[index]))
                self.keys.append(kind[0].key)
        return homes

    def connect(self) -> None:
        while self._pending:
            self.document.add(*self._pending.pop(0))

    def _owners(self, source: Source, kinds: list[list[Claim]]) -> dict[Operand, int]:
        """For each operand that is this tensor, the kind that it stands for."""
        users: defaultdict[str, list[tuple[Claim, int]]] = defaultdict(list)
        for index, kind in enumerate(kinds):
            for claim in kind:
                for name in claim.uses:
                    users[name].append((claim, index))
        near: defaultdict[str | None, list[Operand]] = defaultdict(list)
        for first in self.readers.of_tag[tag(source)]:
            for operand in self.readers.past_identities(first):
                near[self._nearest(operand[0], users)].append(operand)
        owners = {}
        for result, operands in near.items():
            found = users[result] if result else []
            if len({index for _, index in found}) == 1:
                owners.update(dict.fromkeys(operands, found[0][1]))
            elif len(found) == len(operands):
                # A norm's zeros may be both its bias and its mean. One node takes the
                # statistics last, and a norm that is spelled out uses them first.
                is_whole = len({node for node, _ in operands}) == 1
                found.sort(key=lambda each: ("running_" in each[0].key) == is_whole)
                operands.sort(key=lambda each: (self.readers.order[each[0]], each[1]))
                owners.update(zip(operands, (i for _, i in found), strict=True))
        return owners

    def _nearest(self, start: Node, results: Container[str]) -> str | None:
        """The result of a fused call may also lie just before the node."""
        pending, seen = deque([start]), {start}
        while pending:
            node = pending.popleft()
            for name in node.outputs:
                if name in results:
                    return name
            later = [
                n
                for name in node.outputs
                if name
                for n, _ in self.readers.of_value[name]
            ]
            earlier = filter(None, map(self.readers.makers.get, node.inputs))
            for other in (*later, *earlier):
                if other not in seen and not self._is_copy(other):
                    seen.add(other)
                    pending.append(other)
        return None

    def _is_copy(self, node: Node) -> bool:
        """The way through one leads to other uses of a weight, and so to any layer."""
        return node.op == "Identity" and self.readers.source((node, 0)) is not None
