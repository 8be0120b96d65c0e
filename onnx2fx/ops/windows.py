"""The geometry of a sliding window, which convolutions and pools share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from onnx2fx.errors import InvalidModelError
from onnx2fx.ir import dims
from onnx2fx.ir.dims import Dim
from onnx2fx.ir.values import Tensor, call
from onnx2fx.ops.padding import constant_pad
from onnx2fx.runtime.windows import pad_same

SAME = ("SAME_UPPER", "SAME_LOWER")


@dataclass(frozen=True)
class Window:
    """One entry per spatial axis. Only a kernel's sizes may be `Scalar`s."""

    sizes: tuple[Dim, ...]  # of the input
    kernel: tuple[Any, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    begins: tuple[int, ...]
    ends: tuple[int, ...]
    same: str | None = None  # set while the pads depend on run-time sizes

    @classmethod
    def over(
        cls,
        x: Tensor,
        kernel: Sequence[Any],
        strides: Sequence[int] = (),
        dilations: Sequence[int] = (),
        pads: Sequence[int] = (),
        auto_pad: str = "NOTSET",
    ) -> Window:
        """The window that ONNX's attributes describe."""
        count = len(kernel)
        if x.rank not in (None, count + 2) or not count:
            raise InvalidModelError(
                f"a kernel of {count} axes doesn't fit an input of rank {x.rank}"
            )
        if auto_pad not in ("NOTSET", "", "VALID", *SAME):
            raise InvalidModelError(f"auto_pad can't be {auto_pad!r}")
        if any(isinstance(size, int) and size < 1 for size in kernel):
            raise InvalidModelError("the kernel is empty")
        explicit = auto_pad in ("NOTSET", "")
        pads = per_axis("pads", pads if explicit else (), 2 * count, least=0)
        window = cls(
            x.shape[2:] if x.shape else tuple(dims.fresh() for _ in kernel),
            tuple(kernel),
            per_axis("strides", strides, count, least=1),
            per_axis("dilations", dilations, count, least=1),
            pads[:count],
            pads[count:],
        )
        return window._padded_same(auto_pad) if auto_pad in SAME else window

    def _padded_same(self, mode: str) -> Window:
        totals = []
        for size, span, step in zip(self.sizes, self.spans, self.strides, strict=True):
            if span == 1:
                totals.append(0)
            elif isinstance(span, int) and isinstance(size, int):
                totals.append(max(span - 1 - (size - 1) % step, 0))
            elif isinstance(span, int) and dims.exact_quotient(size, step) is not None:
                totals.append(max(span - step, 0))
            else:
                return replace(self, same=mode)
        small = tuple(total // 2 for total in totals)
        large = tuple(total - total // 2 for total in totals)
        begins, ends = (small, large) if mode == "SAME_UPPER" else (large, small)
        return replace(self, begins=begins, ends=ends)

    @property
    def count(self) -> int:
        return len(self.kernel)

    @property
    def spans(self) -> tuple[Any, ...]:
        """The kernel's sizes with the gaps that dilation makes."""
        pairs = zip(self.kernel, self.dilations, strict=True)
        return tuple(k if gap == 1 else (k - 1) * gap + 1 for k, gap in pairs)

    @property
    def is_dilated(self) -> bool:
        return max(self.dilations) > 1

    @property
    def is_padded(self) -> bool:
        return bool(self.same or any(self.begins) or any(self.ends))

    @property
    def positions(self) -> tuple[Dim, ...]:
        """How many windows fit along each axis."""
        return tuple(map(self._positions, range(self.count), self.spans))

    def _positions(self, axis: int, span: Any) -> Dim:
        size, step = self.sizes[axis], self.strides[axis]
        if self.same:
            slack = step - 1
        elif isinstance(span, int):
            slack = self.begins[axis] + self.ends[axis] - span + step
        else:
            return dims.fresh()
        if isinstance(size, int):
            return max((size + slack) // step, 0)
        if slack < 0:
            return dims.opaque("windows", size, slack, step)
        if (whole := dims.exact_quotient(size, step)) is not None:
            return dims.add(whole, slack // step)
        return dims.floordiv(dims.add(size, slack), step)

    def rounded_up(self) -> Window:
        """`ceil_mode` as longer end pads: a last window may overhang, if it starts
        inside the input."""
        if self.same:
            return self
        parts = zip(self.ends, self.strides, self.spans, strict=True)
        ends = tuple(min(end + step - 1, span - 1) for end, step, span in parts)
        return replace(self, ends=ends)

    def pad(self, x: Tensor, value: float = 0) -> Tensor:
        """`x` with all of the padding spelled out."""
        if not self.same:
            pairs = zip(self.begins, self.ends, strict=True)
            return constant_pad(x, dict(enumerate(pairs, -self.count)), value)
        options = settings(
            extra_first=(self.same == "SAME_LOWER", False), value=(value, 0)
        )
        padded = call(pad_same, x, self.spans, self.strides, **options)
        leading = x.shape[:2] if x.shape else (None, None)
        return padded.typed(x.info.dtype, (*leading, *[None] * self.count))


def per_axis(
    name: str, values: Sequence[int], count: int, least: int
) -> tuple[int, ...]:
    """An attribute checked, or filled with its least value if it is absent."""
    if values and (len(values) != count or min(values) < least):
        raise InvalidModelError(
            f"{name} must be {count} numbers of at least {least}, not {list(values)}"
        )
    return tuple(values) or (least,) * count


def compact(values: Sequence[Any]) -> Any:
    """`2` for `(2, 2)`."""
    return values[0] if all(v == values[0] for v in values) else tuple(values)


def settings(**pairs: tuple[Any, Any]) -> dict[str, Any]:
    """Keyword arguments from (value, default) pairs, less those at their default."""
    return {name: value for name, (value, usual) in pairs.items() if value != usual}
