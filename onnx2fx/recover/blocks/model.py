"""Finds the blocks of one graph, from the smallest up, and names them."""

from collections import Counter
from collections.abc import Iterator

from torch import fx

from onnx2fx.ir.nodes import results
from onnx2fx.recover.blocks import motifs, plain
from onnx2fx.recover.blocks.backbone import arrange_backbone
from onnx2fx.recover.blocks.chains import Chains, flattened
from onnx2fx.recover.blocks.head import take_head
from onnx2fx.recover.blocks.inside import arrange_inside
from onnx2fx.recover.blocks.labels import Labels
from onnx2fx.recover.blocks.parts import Kind, Part
from onnx2fx.recover.blocks.regions import find_regions
from onnx2fx.recover.dataflow import Dataflow
from onnx2fx.recover.roles import is_norm

_MIN_UNITS = 10  # written out, below which their class would save no lines


def arrange_model(flow: Dataflow) -> list[Part]:
    """The steps of the stream, under parts that have names."""
    if not (parts := find_regions(flow)):
        return []
    _drop_lone_wrappers(parts)
    returned: list[fx.Node] = []
    fx.map_arg(results(flow.graph), returned.append)
    chains = Chains(parts, set(returned)).all
    known = plain.templates([each for part in parts for each in part.walk()])
    motifs.find_blocks(chains)
    labels = Labels(flow.steps)
    for chain in chains:
        own = plain.templates(flattened(chain))
        for segment in chain:
            segment[:] = plain.labelled_blocks(segment, labels)
            segment[:] = plain.separable_pairs(plain.like_blocks(segment, own))
    for part in flattened(map(flattened, chains)):
        arrange_inside(part, known)
    head = take_head(chains, flow)
    chains = [chain for chain in chains if chain]
    for chain in chains:
        plain.blocks_by_resolution(chain)
        chain[:] = map(plain.repeated_runs, chain)
    arranged = [*arrange_backbone(chains, flow.position, bool(head)), *head]
    _name_units(arranged)
    return arranged


def _drop_lone_wrappers(parts: list[Part]) -> None:
    """A region around one kernel is a block only if there are more like it."""
    small = [part for part in parts if part.is_block and len(part.kernels) == 1]
    counts = Counter(part.kind for part in small)
    for part in small:
        part.kind = part.kind if counts[part.kind] > 1 else Kind.RUN


def _name_units(parts: list[Part]) -> None:
    """A kernel and its norm are a module, if they would be written out many times."""
    modules = [Part.of(Kind.RUN, parts)]
    modules += [part for part in modules[0].walk() if part.name]
    units = {module: list(_own_units(module)) for module in modules}
    classes = {module.form: own for module, own in units.items()}
    if sum(map(_has_norm, flattened(classes.values()))) >= _MIN_UNITS:
        for own in units.values():
            for unit in own if any(map(_has_norm, own)) else ():
                unit.called("conv" if unit.is_convolution else "linear")


def _own_units(module: Part) -> Iterator[Part]:
    for part in (part for part in module.parts if not part.name):
        if part.kind is not Kind.UNIT:
            yield from _own_units(part)
        elif not any(each.name for each in part.parts):
            yield part


def _has_norm(unit: Part) -> bool:
    return any(map(is_norm, unit.steps))
