"""Lays the parts of one region out in chains, and cuts those where the flow divides."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable
from itertools import pairwise

from torch import fx

from onnx2fx.recover.blocks.parts import Kind, Part

Segment = list[Part]  # each part is the only user of the one before
Chain = list[Segment]


class Chains:
    """Each part follows its deepest input, and the longest way through a fork wins."""

    def __init__(self, parts: list[Part], leaving: Container[fx.Node] = ()) -> None:
        """`leaving` has the values that something besides these parts takes."""
        self.parts = {part.last: part for part in parts}
        self.users: defaultdict[fx.Node, list[Part]] = defaultdict(list)
        depth: dict[fx.Node, int] = {}
        followers: defaultdict[fx.Node | None, list[Part]] = defaultdict(list)
        for part in parts:
            if not part.parts:
                part.inputs.sort(key=lambda node: -depth.get(node, -1))
            main = next((node for node in part.inputs[:1] if node in depth), None)
            depth[part.last] = (depth[main] if main else 0) + len(part.kernels)
            followers[main].append(part)
            for node in part.inputs:
                self.users[node].append(part)
        length: dict[Part, tuple[int, int]] = {}
        heirs: dict[Part, Part] = {}
        for part in reversed(parts):
            kernels, count = 0, 0
            if followers[part.last]:
                heirs[part] = max(followers[part.last], key=length.__getitem__)
                kernels, count = length[heirs[part]]
            length[part] = kernels + len(part.kernels), count + 1
        inherited = set(heirs.values())
        self.all: list[Chain] = []
        for part in (each for each in parts if each not in inherited):
            chain = [[part]]
            while heir := heirs.get(part):
                tapped = len(self.users[part.last]) > 1 or part.last in leaving
                chain += [[]] * (tapped or merges(heir))
                chain[-1].append(part := heir)
            self.all.append(chain)


def merges(part: Part) -> bool:
    """Whether another stream flows in here, as a skip does."""
    return part.kind is Kind.STEP and len(part.inputs) > 1


def flattened(chain: Iterable[list[Part]]) -> list[Part]:
    return [part for segment in chain for part in segment]


def cut(parts: list[Part], between: Callable[[Part, Part], bool]) -> list[list[Part]]:
    """The runs that are left by a cut between any two neighbours that call for one."""
    runs = [parts[:1]] if parts else []
    for before, part in pairwise(parts):
        runs += [[]] * between(before, part)
        runs[-1].append(part)
    return runs


def branches(region: Part) -> list[list[Part]]:
    """The chains between a region's fork and its join, with the most kernels first."""
    chains = map(flattened, Chains(region.parts[:-1]).all)
    return sorted(chains, key=lambda chain: -sum(len(p.kernels) for p in chain))
