"""The three kinds of ONNX value: constant, host and tensor."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from onnx2fx.errors import InvalidModelError, UnsupportedError
from onnx2fx.ir import dims
from onnx2fx.ir.builder import active
from onnx2fx.ir.dims import Dim, Shape
from onnx2fx.ir.info import Info
from onnx2fx.ir.layer import Layer
from onnx2fx.ir.nodes import stored
from onnx2fx.ir.notes import notes
from onnx2fx.ir.scalars import (
    HostList,
    Proxy,
    Scalar,
    host_call,
    host_list,
    read_size,
    unwrap,
)
from onnx2fx.reader.stored import Stored

_Operator = Callable[[Any, Any], "Tensor"]


def _operators(function: Callable[[Any, Any], Any]) -> tuple[_Operator, _Operator]:
    return (
        lambda self, other: call(function, self, other),
        lambda self, other: call(function, other, self),
    )


class Tensor(Proxy):
    """A tensor, or a sequence or optional of tensors.

    Operators, indexing and any method that isn't defined here add that torch call to
    the graph. `==` compares the proxies; use `call(operator.eq, a, b)` for the values.
    """

    host: Host | None = None  # set if this was made from host numbers

    __add__, __radd__ = _operators(operator.add)
    __sub__, __rsub__ = _operators(operator.sub)
    __mul__, __rmul__ = _operators(operator.mul)
    __truediv__, __rtruediv__ = _operators(operator.truediv)
    __floordiv__, __rfloordiv__ = _operators(operator.floordiv)
    __mod__, __rmod__ = _operators(operator.mod)
    __pow__, __rpow__ = _operators(operator.pow)
    __matmul__, __rmatmul__ = _operators(operator.matmul)
    __and__, __rand__ = _operators(operator.and_)
    __or__, __ror__ = _operators(operator.or_)
    __xor__, __rxor__ = _operators(operator.xor)
    __lt__, __le__ = _operators(operator.lt)[0], _operators(operator.le)[0]
    __gt__, __ge__ = _operators(operator.gt)[0], _operators(operator.ge)[0]
    __iter__ = None  # or Python would iterate for ever through __getitem__

    def __neg__(self) -> Tensor:
        return call(operator.neg, self)

    def __invert__(self) -> Tensor:
        return call(operator.invert, self)

    def __getitem__(self, key: Any) -> Tensor:
        return call(operator.getitem, self, key)

    def __getattr__(self, method: str) -> Callable[..., Tensor]:
        if method.startswith("_") or not callable(getattr(torch.Tensor, method, None)):
            raise AttributeError(method)
        return lambda *args, **kwargs: call(method, self, *args, **kwargs)

    @property
    def dtype(self) -> torch.dtype:
        if self.info.dtype is None:
            raise UnsupportedError("the element type of an input can't be inferred")
        return self.info.dtype

    @property
    def shape(self) -> Shape | None:
        return self.info.shape

    @property
    def rank(self) -> int | None:
        return self.info.rank

    @property
    def stored(self) -> Stored | None:
        """Set for a constant. Don't bake in the data of one that is `learned`."""
        return stored(self.node)

    def dim_at(self, axis: int) -> Dim | None:
        """What is known of one size, without adding a node to read it."""
        return None if self.shape is None else self.shape[self.axis(axis)]

    def axis(self, axis: int) -> int:
        """`axis` checked, and counted from the front if the rank is known."""
        if self.rank is None:
            return axis
        if not -self.rank <= axis < self.rank:
            raise InvalidModelError(f"axis {axis} is out of range for rank {self.rank}")
        return axis % self.rank

    def size(self, axis: int) -> Any:
        """An int if the size is known now, else a `Scalar`."""
        dim = self.dim_at(axis)
        if dim is None:
            return host_call("size", self, axis, low=0)
        return read_size(dim, self.node, self.axis(axis))

    def sizes(self) -> tuple[Any, ...] | HostList:
        if self.rank is None:
            return host_list(getattr, self, "shape")
        return tuple(map(self.size, range(self.rank)))

    def to(self, dtype: torch.dtype) -> Tensor:
        return self if self.info.dtype == dtype else call("to", self, dtype)

    def typed(
        self,
        dtype: torch.dtype | None = None,
        shape: Sequence[Dim | Scalar | None] | None = None,
        **fields: Any,
    ) -> Tensor:
        """State facts that inference lacks. A None in `shape` is an unknown size."""
        if dtype is not None:
            fields["dtype"] = dtype
        if shape is not None:
            fields["shape"] = tuple(map(_as_dim, shape))
        notes(self.node).type = replace(self.info, **fields)
        return self

    def like(self, other: Tensor) -> Tensor:
        """State that this has the dtype and shape of `other`."""
        notes(self.node).type = other.info
        return self

    def named(self, name: str) -> Tensor:
        """Suggest a name for the variable, and keep it on a line of its own."""
        notes(self.node).name = name
        return self

    def unpack(self, count: int) -> list[Tensor]:
        """The items of a call that returns `count` tensors."""
        if self.info.parts is None:
            notes(self.node).type = Info(parts=(Info(),) * count)
        return [self[index] for index in range(count)]


@dataclass(frozen=True, eq=False)
class Host:
    """A small ONNX tensor that is kept as Python numbers, such as a shape."""

    items: np.ndarray  # of objects: numbers and `Scalar`s
    dtype: torch.dtype = torch.int64

    @classmethod
    def of(cls, items: Any, dtype: torch.dtype = torch.int64) -> Host:
        return cls(np.array(items, dtype=object), dtype)


Value = Stored | Host | Tensor


def info_of(value: Value) -> Info:
    if isinstance(value, Host):
        return Info(value.dtype, value.items.shape)
    return Info.of(value) if isinstance(value, Stored) else value.info


def call(target: Callable[..., Any] | str, *args: Any, **kwargs: Any) -> Tensor:
    """Add a call of a torch function, a runtime helper or (by name) a method."""
    op = "call_method" if isinstance(target, str) else "call_function"
    return Tensor(active().add(op, target, unwrap(args), unwrap(kwargs)))


def call_layer(layer: Layer, *args: Any) -> Tensor:
    node = active().add("call_module", "layer", unwrap(args))
    notes(node).member = layer
    return Tensor(node)


def constant(data: Stored | torch.Tensor) -> Tensor:
    data = data if isinstance(data, Stored) else Stored.of(data)
    node = active().add("get_attr", "stored", known=Info.of(data))
    notes(node).member = data
    return Tensor(node)


def _as_dim(size: Dim | Scalar | None) -> Dim:
    value = size.info.value if isinstance(size, Scalar) else size
    return dims.fresh() if value is None else value
