"""If."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from onnx2fx.errors import Error, InvalidModelError
from onnx2fx.ir import control, dims
from onnx2fx.ir.builder import active
from onnx2fx.ir.containers import is_vacant, join
from onnx2fx.ir.info import Info
from onnx2fx.ir.scalars import Scalar, lowest, value_of
from onnx2fx.ir.values import Host, Tensor, Value, call
from onnx2fx.ops.control.bodies import Body, add_control_node, condition, host_numbers
from onnx2fx.ops.registry import Subgraph, op
from onnx2fx.reader.model import Node

_MAX_HOST_ITEMS = 8


@op("If")
def if_(
    test: Value, *, then_branch: Subgraph, else_branch: Subgraph, node: Node
) -> list[Value]:
    branches = then_branch, else_branch
    if any(len(each.graph.outputs) != len(node.outputs) for each in branches):
        raise InvalidModelError(f"each branch must have {len(node.outputs)} outputs")
    flag = condition(test)
    if isinstance(flag, bool):
        return then_branch() if flag else else_branch()

    bodies: list[Body] = []
    outcomes: list[list[Value] | Error] = []
    for branch in branches:
        body, outcome = _attempt(branch)
        bodies.append(body)
        outcomes.append(outcome)
    valid = [
        (body, outcome)
        for body, outcome in zip(bodies, outcomes, strict=True)
        if isinstance(outcome, list)
    ]
    if not valid:
        assert isinstance(outcomes[0], Error)
        raise outcomes[0]

    results = _Results([body for body, _ in valid])
    plans = [results.add(each) for each in zip(*(v for _, v in valid), strict=True)]
    returned, captures = iter(results.returned), []
    for name, body, outcome in zip(("then", "else"), bodies, outcomes, strict=True):
        if isinstance(outcome, list):
            captures.append(body.finish(next(returned)))
            continue
        problem = f"the {name} branch of {node} can't run on these shapes"
        active().warnings.append(f"{problem}, so taking it raises an error: {outcome}")
        with body.builder.activate():
            failure = call(control.fail, f"{problem}: {outcome}")
        captures.append(body.finish([failure] * len(results.parts)))
    parts = add_control_node(control.branch, (flag, *captures), bodies, results.parts)
    return [_assemble(plan, iter(parts[start:])) for start, plan in plans]


def _attempt(branch: Subgraph) -> tuple[Body, list[Value] | Error]:
    """Exporters leave branches for ranks that never occur. Those fail only if taken."""
    body, warnings = Body.new(), active().warnings
    count = len(warnings)
    try:
        with body.builder.activate():
            return body, branch()
    except Error as error:
        cause: BaseException = error
        while isinstance(cause, Error) and cause.__cause__:
            cause = cause.__cause__
        if not isinstance(cause, InvalidModelError | IndexError):
            raise
        del warnings[count:]
        return Body.new(), error


class _Results:
    """Decides what the node returns for each ONNX output."""

    def __init__(self, bodies: Sequence[Body]) -> None:
        self.bodies = bodies
        self.returned: list[list[Any]] = [[] for _ in bodies]
        self.parts: list[Info] = []

    def add(self, values: Sequence[Value]) -> tuple[int, Host | None]:
        """The output's first part; and for a host value, its items that never vary."""
        start = len(self.parts)
        hosts = [host for value in values if (host := host_numbers(value))]
        kinds = {(host.dtype, host.items.shape) for host in hosts}
        alike = len(hosts) == len(values) and len(kinds) == 1
        if alike and all(map(_is_plain, hosts)):
            dtype, shape = kinds.pop()
            rows = zip(*(host.items.flat for host in hosts), strict=True)
            items = [self._number(row, dtype) for row in rows]
            return start, Host(np.array(items, dtype=object).reshape(shape), dtype)
        tensors = [b.tensor(v) for b, v in zip(self.bodies, values, strict=True)]
        shaped = [tensor.info for tensor in tensors if not is_vacant(tensor.node)]
        self._return(tensors, join([tensor.info for tensor in tensors], shaped))
        return start, None

    def _number(self, options: Sequence[Any], dtype: torch.dtype) -> Any:
        if len(set(options)) == 1 and not isinstance(options[0], Scalar):
            return options[0]
        value = None
        if dtype == torch.int64:
            same = len(set(map(value_of, options))) == 1
            low = min(map(lowest, options))
            value = (same and value_of(options[0])) or dims.fresh(low=low)
        self._return(options, Info(dtype, (), host=True, value=value))
        return None

    def _return(self, options: Sequence[Any], known: Info) -> None:
        for returned, option in zip(self.returned, options, strict=True):
            returned.append(option)
        self.parts.append(known)


def _is_plain(host: Host) -> bool:
    """Reshape gives a 0 its special meaning only if it is fixed, or in a tensor."""
    is_shape = host.dtype == torch.int64 and host.items.ndim > 0
    keeps_size = is_shape and 0 in host.items.flat
    return host.items.size <= _MAX_HOST_ITEMS and not keeps_size


def _assemble(plan: Host | None, parts: Iterator[Tensor]) -> Value:
    if plan is None:
        return next(parts)
    items = [Scalar(next(parts).node) if n is None else n for n in plan.items.flat]
    return Host(np.array(items, dtype=object).reshape(plan.items.shape), plan.dtype)
