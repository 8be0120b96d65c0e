"""An axis that a rule calls kept can be reordered before the call or after it."""

import operator

import pytest
import torch
import torch.nn.functional as F
from torch import fx

from onnx2fx.ir.axes import axes_of
from onnx2fx.ir.axes.routes import Undecided, regrouped
from onnx2fx.ir.info import Info
from onnx2fx.ir.notes import Notes, create
from onnx2fx.runtime import attention, indexing, quantization, recurrent, selection

RANDOM = torch.Generator().manual_seed(0)
ALL = slice(None)


def t(*shape):
    return torch.rand(shape, generator=RANDOM) + 0.1


def ids(*shape):
    return torch.randint(3, shape, generator=RANDOM)


def case(kept, target, *args, **kwargs):
    """`kept` has the result's axis for each axis of the first operand, or `-`."""
    name = target if isinstance(target, str) else target.__name__
    return pytest.param(kept, target, args, kwargs, id=f"{name} {kept}")


def node_of(target, args, kwargs):
    graph, values = fx.Graph(), {}

    def operand(value):
        if not torch.is_tensor(value):
            return value
        noted = Notes(Info(value.dtype, tuple(value.shape)))
        node = create(graph, "placeholder", "x", noted=noted)
        values[node] = value
        return node

    op = "call_method" if isinstance(target, str) else "call_function"
    args, kwargs = fx.node.map_aggregate((args, kwargs), operand)
    return create(graph, op, target, args, kwargs), values


def first(result):
    return result[0] if isinstance(result, tuple) else result


def run(node, values):
    args, kwargs = fx.map_arg((node.args, node.kwargs), values.get)
    method = isinstance(node.target, str)
    function = getattr(torch.Tensor, node.target) if method else node.target
    return first(function(*args, **kwargs))


X = t(3, 4, 5)
CASES = [
    case("12", operator.add, t(4, 5), t(3, 1, 5)),
    case("0-2", "softmax", X, dim=-2),
    case("0-2", F.normalize, X),
    case("01-", selection.top_k, X, 2),
    case("0-2", "chunk", X, 2, dim=1),
    case("0-1", "sum", X, dim=1),
    case("-1-", "mean", X, dim=(0, 2), keepdim=True),
    case("---", "amax", X),
    case("120", "permute", X, 2, 0, 1),
    case("021", "transpose", X, -1, 1),
    case("201", "movedim", X, 0, -1),
    case("023", "unsqueeze", X, 1),
    case("0-1", "unbind", X, 1),
    case("0-2", "unfold", X, 1, 2, 1),
    case("123", "expand", X, 2, -1, -1, -1),
    case("1-3", "repeat", X, 2, 1, 2, 1),
    case("-12", "flip", X, 0),
    case("0-2", F.pad, X, (0, 0, 1, 0)),
    case("0-2", torch.cat, [X, t(3, 2, 5)], dim=1),
    case("023", torch.stack, [X, t(3, 4, 5)], dim=1),
    case("-1-", operator.getitem, X, (0, None, ..., slice(2))),
    case("0-3", operator.getitem, X, (ALL, ids(2, 6))),
    case("-1-", operator.getitem, X, (ids(2), ALL, ids(2))),
    case("-0-", operator.getitem, X, (0, ALL, ids(2))),
    case("0--", operator.getitem, X, (ALL, t(4, 5) > 0.5)),
    case("01", F.embedding, ids(4, 5), t(3, 2)),
    case("0-2", "gather", X, 1, ids(3, 2, 5)),
    case("0-2", indexing.gather_nd, X, ids(3, 2, 1), batch_dims=1),
    case("12-", operator.matmul, X, t(2, 3, 5, 6)),
    case("-", operator.matmul, t(4), X),
    case("01-", F.linear, X, t(2, 5), t(2)),
    case("1-0", torch.einsum, "aib,ic->bac", X, t(4, 2)),
    case("0-1", torch.einsum, "...ij,i", X, t(4)),
    case("0--", F.conv1d, X, t(2, 4, 3)),
    case("01-", F.max_pool1d, X, 2),
    case("01-", F.layer_norm, X, (5,), t(5)),
    case("0--", F.group_norm, X, 2),
    case("012", F.batch_norm, X, t(4), t(4)),
    case("012", F.prelu, X - 0.5, t(4)),
    case("012", quantization.dequantize, ids(3, 4, 5), t(3), axis=0),
    case("0--", F.scaled_dot_product_attention, X, t(3, 2, 5), t(3, 2, 6)),
    case("01--", attention.apply_rotary, t(2, 3, 5, 4), t(2, 5, 2), t(2, 5, 2)),
    case("-2-", recurrent.gru, X, t(1, 6, 5), t(1, 6, 2), h0=t(1, 4, 2)),
]


@pytest.mark.parametrize(("kept", "target", "args", "kwargs"), CASES)
def test_a_kept_axis_commutes_with_the_call(kept, target, args, kwargs):
    node, values = node_of(target, args, kwargs)
    axes, result = first(axes_of(node)), run(node, values)
    route = axes.routes[0]
    found = (route.kept(axis) for axis in range(route.operand.rank))
    assert "".join("-" if to is None else str(to) for to in found) == kept
    assert axes.rank == result.ndim
    for to in range(result.ndim):
        meeting = [(r, r.to.index(to)) for r in axes.routes if to in r.to]
        if not meeting or any(r.kept(axis) is None for r, axis in meeting):
            continue
        rolled = {r.operand.node: values[r.operand.node].roll(1, a) for r, a in meeting}
        torch.testing.assert_close(run(node, values | rolled), result.roll(1, to))


def test_an_op_without_a_rule_is_unknown():
    assert axes_of(node_of(torch.cdist, (X, X), {})[0]) is None


def test_an_unknown_rank_leaves_the_answer_open():
    with pytest.raises(Undecided):
        axes_of(node_of("softmax", (X,), {"dim": -1})[0], lambda _: None)


@pytest.mark.parametrize(
    ("after", "found"),
    [((5, 64), (1, 1)), ((80, 4), (0, 5)), ((5, 16, 4), (1, 1)), ((20, 16), None)],
)
def test_a_factor_is_followed_through_a_reshape(after, found):
    assert regrouped((5, 16, 2, 2), after, 1, 1, 16) == found
