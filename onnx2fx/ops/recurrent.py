"""LSTM, GRU and RNN: the `torch.nn` layer where it can say the same, else a helper."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

from onnx2fx.errors import InvalidModelError, UnsupportedError
from onnx2fx.ir import dims
from onnx2fx.ir.builder import Builder, active
from onnx2fx.ir.info import Info
from onnx2fx.ir.layer import Layer
from onnx2fx.ir.recipes import as_stored
from onnx2fx.ir.recurrence import States, are_whole, by_direction, is_zero, run_layer
from onnx2fx.ir.values import Tensor, call
from onnx2fx.ops.registry import op
from onnx2fx.reader.model import Node
from onnx2fx.reader.stored import Stored, concatenated
from onnx2fx.runtime import recurrent


@dataclass(frozen=True)
class Cell:
    cls: type[nn.Module]
    helper: Callable[..., Any]
    order: tuple[int, ...]  # where ONNX keeps each of torch's gates
    activations: tuple[str, ...]  # the defaults, for one direction
    flag: str | None = None  # an attribute that only this cell has
    torch_flag: bool = False  # the value of that attribute in `cls`


_CELLS = {
    "LSTM": Cell(
        nn.LSTM,
        recurrent.lstm,
        (0, 2, 3, 1),
        ("sigmoid", "tanh", "tanh"),
        "input_forget",
    ),
    "GRU": Cell(
        nn.GRU,
        recurrent.gru,
        (1, 0, 2),
        ("sigmoid", "tanh"),
        "linear_before_reset",
        torch_flag=True,
    ),
    "RNN": Cell(nn.RNN, recurrent.rnn, (0,), ("tanh",)),
}
# The default alpha and beta of each activation, as far as it takes them.
_ACTIVATIONS: dict[str, tuple[float, ...]] = {
    **dict.fromkeys(("sigmoid", "tanh", "relu", "softsign", "softplus"), ()),
    "affine": (1.0, 0.0),
    "leakyrelu": (0.01,),
    "thresholdedrelu": (1.0,),
    "scaledtanh": (1.0, 1.0),
    "hardsigmoid": (0.2, 0.5),
    "elu": (1.0,),
}
_DIRECTIONS = {"forward": 1, "reverse": 1, "bidirectional": 2}
# For each conversion: nodes with the same weights are calls of one layer.
_LAYERS: WeakKeyDictionary[Builder, dict[Hashable, Layer]] = WeakKeyDictionary()


@op(*_CELLS)
def recurrence(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    h0: Tensor | None = None,
    c0: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    hidden_size: int | None = None,
    direction: str = "forward",
    activations: tuple[str, ...] = (),
    activation_alpha: tuple[float, ...] = (),
    activation_beta: tuple[float, ...] = (),
    clip: float | None = None,
    layout: int = 0,
    input_forget: int = 0,
    linear_before_reset: int = 0,
    output_sequence: int = 0,
    node: Node,
) -> list[Tensor]:
    cell = _CELLS[node.op]
    if direction not in _DIRECTIONS:
        raise InvalidModelError(f"{direction!r} is not a direction")
    if x.rank not in (None, 3):
        raise InvalidModelError(f"the input has rank {x.rank}, not 3")
    if cell.cls is not nn.LSTM and (c0 is not None or peepholes is not None):
        raise InvalidModelError(f"{len(node.inputs)} inputs are too many")
    count, reverse = _DIRECTIONS[direction], direction == "reverse"
    size = _hidden_size(cell, count, hidden_size, x, w, r, bias)
    functions = activation_functions(
        cell.activations * count, activations, activation_alpha, activation_beta
    )
    flag = bool(input_forget if cell.cls is nn.LSTM else linear_before_reset)
    states = [h0, c0] if cell.cls is nn.LSTM else [h0]
    states = [None if s is None or is_zero(s.node) else s for s in states]
    if layout:
        states = [None if s is None else s.transpose(0, 1) for s in states]
    shape = x.shape or (dims.fresh(), dims.fresh())
    time, batch = (shape[1], shape[0]) if layout else shape[:2]
    if lengths is not None and are_whole(lengths, time):
        lengths = None
    last = Info(x.dtype, (count, batch, size))

    plain = lengths is None and peepholes is None and clip is None and time != 0
    layer = None
    if plain and flag == cell.torch_flag:
        layer = _layer(cell, [w, r, bias], functions, bool(layout))
    if layer:
        y, *finals = _call(layer, x, states, reverse)
    else:
        settings: dict[str, Any] = {"reverse": reverse, str(cell.flag): flag}
        if [name for name, *_ in functions] != list(cell.activations * count):
            settings["activations"] = functions
        settings = {name: value for name, value in settings.items() if value}
        settings.update({} if clip is None else {"clip": clip})
        optional = [bias, lengths, *states, peepholes]
        names = ["bias", "lengths", "h0", "c0", "peepholes"]
        given = {n: v for n, v in zip(names, optional, strict=False) if v is not None}
        x = x.transpose(0, 1) if layout else x
        result = call(cell.helper, x, w, r, **given, **settings)
        outputs = Info(x.dtype, (time, count, batch, size))
        result.typed(parts=(outputs, *[last] * len(states)))
        y, *finals = result.unpack(1 + len(states))
        y = y.permute(2, 0, 1, 3) if layout else y
    return [y, *(state.transpose(0, 1) if layout else state for state in finals)]


def activation_functions(
    defaults: Sequence[str],
    names: Sequence[str],
    alphas: Sequence[float],
    betas: Sequence[float],
) -> list[tuple[Any, ...]]:
    """`(name, alpha, beta)` for each. A setting goes to the next one that takes it."""
    if names and len(names) < len(defaults):
        raise InvalidModelError(f"{len(defaults)} activations are needed")
    supplies, functions = (iter(alphas), iter(betas)), []
    for name in names[: len(defaults)] or defaults:
        if (settings := _ACTIVATIONS.get(name.lower())) is None:
            raise UnsupportedError(f"activation {name!r} is not supported")
        functions.append((name.lower(), *map(next, supplies, settings)))
    return functions


def _hidden_size(
    cell: Cell,
    count: int,
    declared: int | None,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None,
) -> dims.Dim:
    """The size of the state, once the weights are seen to agree with it."""
    size = declared or r.dim_at(-1) or dims.fresh()
    gates = dims.mul(size, len(cell.order))
    expected = {
        "W": (w, (count, gates, x.dim_at(-1))),
        "R": (r, (count, gates, size)),
        "B": (bias, (count, dims.mul(gates, 2))),
    }
    for name, (tensor, wanted) in expected.items():
        if tensor is None or tensor.shape is None:
            continue
        if len(tensor.shape) != len(wanted) or any(
            isinstance(a, int) and isinstance(b, int) and a != b
            for a, b in zip(tensor.shape, wanted, strict=True)
        ):
            sizes = ", ".join(str(d) if isinstance(d, int) else "?" for d in wanted)
            raise InvalidModelError(f"{name} should have the shape [{sizes}]")
    return size


def _layer(
    cell: Cell,
    weights: Sequence[Tensor | None],
    functions: Sequence[tuple[Any, ...]],
    batch_first: bool,
) -> Layer | None:
    """The torch layer with these weights, if they are stored and it has the rest."""
    given = [as_stored(weight.node) for weight in weights if weight is not None]
    known = [data for data in given if data]
    assert weights[0] is not None and weights[1] is not None
    if len(known) < len(given):
        return None
    count, rows, features = dims.static(weights[0].shape) or ()
    size = rows // len(cell.order)
    arguments: dict[str, Any] = {"input_size": features, "hidden_size": size}
    names = tuple(name for name, *_ in functions)
    if cell.cls is nn.RNN and set(names) == {"relu"}:
        arguments["nonlinearity"] = "relu"
    elif names != cell.activations * count:
        return None
    arguments.update(
        bias=len(known) == 3, batch_first=batch_first, bidirectional=count == 2
    )
    parts = [("weight_ih", 0, 0, (rows, features)), ("weight_hh", 1, 0, (rows, size))]
    biases = [("bias_ih", 2, 0, (rows,)), ("bias_hh", 2, rows, (rows,))]
    tensors = {}
    for direction, suffix in enumerate(["_l0", "_l0_reverse"][:count]):
        for name, which, start, shape in parts + biases * arguments["bias"]:
            data = _reordered(known[which], direction, start, shape, cell.order)
            tensors[name + suffix] = data
    builder = active()
    while builder.parent:
        builder = builder.parent
    key = (cell.helper, *arguments.items(), *known)
    layers = _LAYERS.setdefault(builder, {})
    return layers.setdefault(key, Layer(cell.cls, arguments, tensors))


def _reordered(
    data: Stored, direction: int, start: int, shape: Sequence[int], order: Sequence[int]
) -> Stored:
    """One direction's rows from `start` on, with the gates in torch's order."""
    size = shape[0] // len(order)
    rows = data.sliced(0, slice(direction, direction + 1)).reshaped(data.shape[1:])
    starts = [start + index * size for index in order]
    gates = concatenated([rows.sliced(0, slice(at, at + size)) for at in starts])
    return Stored(data.name, gates.recipe, initializer=True, learned=True)


def _call(layer: Layer, x: Tensor, states: States, reverse: bool) -> list[Tensor]:
    """Call the layer. Its outputs get ONNX's layout; its states keep torch's."""
    time_axis = int(layer.arguments["batch_first"])
    y, finals = run_layer(layer, x.flip(time_axis) if reverse else x, states)
    y = y.flip(time_axis) if reverse else y
    if not layer.arguments["bidirectional"]:
        return [y.unsqueeze(1 + time_axis), *finals]
    y = by_direction(y)
    return [y if time_axis else y.permute(0, 2, 1, 3), *finals]
