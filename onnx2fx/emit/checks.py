"""The checks of the inputs at the top of `Model.forward`."""

import ast
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from onnx2fx.emit.syntax import call, constant, dotted
from onnx2fx.ir.requirements import (
    Between,
    Dtype,
    Product,
    Rank,
    Remainder,
    Requirement,
    SameSize,
    Sizes,
    demand,
)


def input_checks(
    required: Iterable[Requirement], names: Sequence[str], said: Sequence[str] = ()
) -> Iterator[ast.stmt]:
    """`names` are the parameters of `forward`; an error may call them as `said`."""
    for each in required:
        kind = "TypeError" if isinstance(each, Dtype) else "ValueError"
        error = call(kind, constant(demand(each, said or names)))
        yield ast.If(_breach(each, names), [ast.Raise(error)], [])


def _breach(required: Requirement, names: Sequence[str]) -> ast.expr:
    x = names[required.input]
    match required:
        case Sizes(_, shape, any_rank):
            sizes = {a: size for a, size in enumerate(shape) if size is not None}
            first, end = min(sizes), max(sizes) + 1
            if len(sizes) == len(shape) > 1:
                test = _differs(dotted(f"{x}.shape"), shape)
            elif len(sizes) == end - first > 1:
                test = _differs(_span(x, first, end, len(shape)), shape[first:end])
            else:
                test = _any([_differs(_size(x, a), size) for a, size in sizes.items()])
            has_rank = _differs(dotted(f"{x}.ndim"), len(shape), ast.Eq)
            return ast.BoolOp(ast.And(), [has_rank, test]) if any_rank else test
        case Product(_, rank, start, stop, total):
            product = call(ast.Attribute(_span(x, start, stop, rank), "numel"))
            has_rank = _differs(dotted(f"{x}.ndim"), rank, ast.Eq)
            return ast.BoolOp(ast.And(), [has_rank, _differs(product, total)])
        case Between(_, axis, 0, high):
            return _differs(_size(x, axis), high, ast.Gt)
        case Between(_, axis, low, high):
            rest = [_size(x, axis), constant(high)]
            return ast.UnaryOp(
                ast.Not(), ast.Compare(constant(low), [ast.LtE()] * 2, rest)
            )
        case Remainder(_, axes, divisor, remainder):
            rests = (ast.BinOp(_size(x, a), ast.Mod(), constant(divisor)) for a in axes)
            return _any([_differs(r, remainder) if remainder else r for r in rests])
        case Rank(_, 0):
            return _differs(call(f"{x}.numel"), 1)
        case Rank(_, rank):
            return _differs(dotted(f"{x}.ndim"), rank)
        case SameSize(_, axis, other, other_axis):
            return _differs(_size(x, axis), _size(names[other], other_axis))
        case Dtype(_, dtype, wanted):
            return _differs(
                dotted(f"{x}.dtype"), dtype, ast.NotEq if wanted else ast.Eq
            )


def _size(name: str, axis: int | ast.Slice) -> ast.expr:
    return ast.Subscript(dotted(f"{name}.shape"), constant(axis))


def _span(name: str, start: int, stop: int, rank: int) -> ast.expr:
    ends = (constant(end) if 0 < end < rank else None for end in (start, stop))
    return _size(name, ast.Slice(*ends))


def _differs(tree: ast.expr, value: Any, op: type[ast.cmpop] = ast.NotEq) -> ast.expr:
    return ast.Compare(tree, [op()], [constant(value)])


def _any(tests: list[ast.expr]) -> ast.expr:
    return ast.BoolOp(ast.Or(), tests) if tests[1:] else tests[0]
