"""Decides which scales and zero points may change when a weight is quantised again."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import takewhile

import torch

from onnx2fx.dequantize.values import MOVES
from onnx2fx.reader.model import Node
from onnx2fx.reader.recipes import Opaque, Recipe, Source, rebuilt, steps
from onnx2fx.updating.claims import Claim, tag
from onnx2fx.updating.readers import Operand, Readers


def is_integer_bias(claim: Claim) -> bool:
    return claim.is_computed and any(s.dtype == torch.int32 for s in claim.sources[:1])


class Scales:
    def __init__(self, readers: Readers, claims: Sequence[Claim]) -> None:
        self.readers = readers
        self._codes: defaultdict[str, set[str]] = defaultdict(set)  # of each scale
        for claim in claims:
            for step in () if is_integer_bias(claim) else steps(claim.recipe):
                if isinstance(step, Opaque) and (tags := _tags(step)):
                    for each in tags[1:]:
                        self._codes[each].add(tags[0])
        # For the tag of a bias's own scale, the weight's scale. Runtimes that fuse the
        # layer take the first to be the product of the second and the input's.
        self.leaders: dict[str, Source] = {}
        for node in readers.graph.all_nodes():
            if node.op in ("Conv", "ConvTranspose", "Gemm") and len(node.inputs) == 3:
                weight, bias = map(self._scale_behind, node.inputs[1:])
                if weight and bias:
                    self.leaders[tag(bias)] = weight

    def _scale_behind(self, name: str) -> Source | None:
        node = self.readers.makers.get(name)
        is_dequantised = node and node.op == "DequantizeLinear"
        return self.readers.source((node, 1)) if node and is_dequantised else None

    def freed(self, recipe: Recipe) -> Recipe:
        """A scale or zero point may change only if it serves these codes alone."""

        def free(step: Recipe) -> Recipe:
            if not isinstance(step, Opaque) or not step.operands:
                return step
            codes, *others = map(_tags, step.operands)
            ends = {node for node, _ in self._ends(codes)}
            own = takewhile(lambda tags: self._is_own(tags, ends), others)
            return replace(step, free=1 + len(list(own)))

        return rebuilt(recipe, free)

    def _is_own(self, tags: list[str], coded: set[Node]) -> bool:
        nodes = [node for node, _ in self._ends(tags)]
        return (
            all(len(self._codes[each]) == 1 for each in tags)
            and len(set(nodes)) == len(nodes) > 0
            # Dynamic quantisation multiplies two scales, beside the product of codes.
            and all(node in coded or node.op == "Mul" for node in nodes)
        )

    def _ends(self, tags: list[str]) -> Iterator[Operand]:
        """The operands that these tensors reach, however they are moved about."""
        pending = [operand for each in tags for operand in self.readers.of_tag[each]]
        seen = set(pending)
        while pending:
            node, slot = operand = pending.pop()
            if slot not in MOVES.get(node.op, ()):
                yield operand
                continue
            for name in filter(None, node.outputs):
                pending += [e for e in self.readers.of_value[name] if e not in seen]
                seen.update(self.readers.of_value[name])


def _tags(recipe: Recipe) -> list[str]:
    return [tag(step) for step in steps(recipe) if isinstance(step, Source)]
