"""Says which parts inside a block are modules, and what they are called."""

from collections.abc import Iterator
from itertools import dropwhile, takewhile

from onnx2fx.recover.blocks import motifs, plain, steps
from onnx2fx.recover.blocks.chains import Chain, Chains, branches, flattened
from onnx2fx.recover.blocks.parts import Kind, Part, kernels_in, sequence
from onnx2fx.recover.blocks.plain import Template
from onnx2fx.recover.roles import is_norm


def arrange_inside(part: Part, known: list[Template]) -> None:
    """`known` has the forms of the model's residual blocks."""
    if part.kind is Kind.GATE:
        part.called("gate")
    elif part.kind is Kind.LAYER:
        _arrange_layer([residual.core for residual in part.parts])
    elif part.kind is Kind.RESIDUAL and part.is_region:
        _arrange_residual(part, known)
    elif part.kind is Kind.CONCAT and part.is_region:
        _arrange_concat(part, known)
    else:
        for inner in part.parts:
            arrange_inside(inner, known)


def list_blocks(parts: list[Part]) -> list[Part]:
    """The blocks along a chain are a list."""
    for part in parts:
        if part.is_block:
            part.called("layers" if part.kind is Kind.LAYER else "blocks", listed=True)
    return parts


def _arrange_layer(residuals: list[Part]) -> None:
    """`x + attention(norm(x))`: the norms, the sums and any gains are the layer's."""
    has_two = sum(residual.attends for residual in residuals) == 2
    for residual in residuals:
        *inside, join = residual.parts
        before = list(takewhile(lambda part: is_norm(part.last), inside))
        body = list(dropwhile(_is_gain, reversed(inside[len(before) :])))[::-1]
        if len(kernels_in(body)) < 2:
            continue
        if residual.attends:
            kind = "cross_" if _attends_to_another(residual) else "self_"
            module = Part.of(Kind.RUN, body).called(kind * has_two + "attention")
        else:
            is_mlp = set(kernels_in(body)) == {steps.Kernel.POINTWISE}
            is_mlp &= not any(map(steps.mixes_tokens, residual.steps))
            module = sequence(body, "mlp" if is_mlp else "mixer")
        residual.parts = [*before, module, *inside[len(before) + len(body) :], join]


def _is_gain(part: Part) -> bool:
    is_simple = not part.kernels and part.keeps_shape and len(part.inputs) == 1
    return is_simple and not steps.rearranges(part.last)


def _attends_to_another(residual: Part) -> bool:
    leaves = (part for part in residual.walk() if part.kernels and not part.parts)
    return any(node in residual.inputs[1:] for part in leaves for node in part.inputs)


def _arrange_residual(residual: Part, known: list[Template]) -> None:
    fork, join = residual.inputs[0], residual.parts[-1]
    terms = [*_terms(residual)]
    if residual.attends and not any(p.is_block and p.attends for p in terms):
        return
    chains = Chains(terms).all
    motifs.find_blocks(chains)
    main, *others = sorted(map(flattened, chains), key=lambda c: -len(kernels_in(c)))
    arranged = _with_blocks(main, known)
    for part in main:
        if part.kind is Kind.CONCAT and part.kernels == kernels_in(main):
            part.name = ""  # its branches are the residual's own
    for chain in others:
        starts = chain[0].inputs[:1] == [fork] and chain[-1].last in join.inputs
        if starts and len(others) == 1 and fork not in join.inputs:
            arranged.append(sequence(_with_blocks(chain, known), "shortcut"))
        else:
            arranged += _with_blocks(chain, known)
    residual.parts = [*arranged, join]


def _terms(residual: Part) -> Iterator[Part]:
    """Its parts before the sum. `x + f(x) + g(x)` is one block, though it has two."""
    *inside, join = residual.parts
    for part in inside:
        is_sum = part.kind is Kind.RESIDUAL and part.last in join.inputs
        if is_sum and part.inputs[0] is residual.inputs[0] and branches(residual)[1:]:
            yield from (*_terms(part), part.parts[-1])
        else:
            yield part


def _with_blocks(parts: list[Part], known: list[Template]) -> list[Part]:
    for part in parts:
        arrange_inside(part, known)
    return list_blocks(parts)


def _arrange_concat(block: Part, known: list[Template]) -> None:
    *inside, join = block.parts
    chains = Chains(inside, leaving=join.inputs).all
    motifs.find_blocks(chains)
    arranged: list[Part] = []
    for chain in chains:
        for segment in chain:
            segment[:] = plain.like_blocks(segment, known * _is_stack(segment, known))
        _tapped_runs(chain)
        parts = _with_blocks(flattened(chain), known)
        is_branch = len(chain) == 1 and not any(part.is_block for part in parts)
        if is_branch and len(kernels_in(parts)) > 1 and len(chains) > 1:
            parts = [sequence(parts, "branch")]
        arranged += parts
    block.parts = [*arranged, join]


def _is_stack(segment: list[Part], known: list[Template]) -> bool:
    """Whether like blocks would take all its kernels, or all but an opening one."""
    left = [part for part in plain.like_blocks(segment, known) if not part.is_block]
    return kernels_in(left) in ((), (steps.Kernel.POINTWISE,))


def _tapped_runs(chain: Chain) -> None:
    """Runs of units are blocks too, if they follow a split and each one is kept."""
    for segment in chain[1:] if not kernels_in(chain[0]) else ():
        if segment[1:] and all(part.kind is Kind.UNIT for part in segment):
            segment[:] = [Part.of(Kind.PLAIN, list(segment))]
