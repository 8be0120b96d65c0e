"""What is known of each torch call, whatever its arguments.

A call that isn't listed, such as a runtime helper or a user's function, has no traits,
and every pass leaves it as it is.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Flag, auto
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F

from onnx2fx.ir.info import Info
from onnx2fx.ir.nodes import op_name


class Trait(Flag):
    # These only move the elements of their first operand.
    RESHAPE = auto()  # keeps them all, in their order
    PERMUTE = auto()
    INDEX = auto()  # `x[key]`, of a tuple too
    GATHER = auto()
    EXPAND = auto()
    REPEAT = auto()
    REORDER = auto()  # within the same shape
    SPLIT = auto()
    JOIN = auto()
    COPY = auto()
    CAST = auto()
    VIEW = auto()  # a reader takes the result for the same value

    UNARY = auto()  # elementwise in its first operand, the only one of that shape
    KEEPS_TYPE = auto()  # the dtype and shape of its first operand
    BROADCASTS = auto()  # all tensor operands against each other, elementwise
    ARITHMETIC = auto()
    COMPARISON = auto()
    COMMUTATIVE = auto()
    TRIANGLE = auto()
    FILL = auto()  # makes a tensor of one number
    PATTERN = auto()  # makes a tensor whose numbers follow from its shape
    POSITIONS = auto()  # gives indices, none of them negative

    ACTIVATION = auto()
    NORM = auto()
    CONVOLUTION = auto()
    LINEAR = auto()
    LOOKUP = auto()
    LAYER = auto()  # its operands after the first are the weights of an `nn` layer
    ATTENTION = auto()
    ROTATION = auto()  # of its first operand, by a table of cosines and one of sines
    FOURIER = auto()  # a transform, or the complex numbers that go into one
    MODERATE = auto()  # gives numbers that are small beside those of a mask

    VARIADIC = auto()  # `x.reshape(2, 3)` is `x.reshape((2, 3))`
    SIZED = auto()  # its positive integers are all sizes
    SIZED_ONCE = auto()  # those of its second argument are

    SELECTS = RESHAPE | PERMUTE | INDEX | EXPAND | REPEAT | REORDER  # no other tensor's
    KERNEL = CONVOLUTION | LINEAR | LOOKUP  # its second operand is a weight


@dataclass(eq=False)
class OpDef:
    name: str  # see `target_name`
    traits: Trait = field(default=Trait(0))
    # The parameters after the first, with defaults, if they may be given by name.
    parameters: dict[str, Any] = field(default_factory=dict)
    infer: Callable[..., Info | None] | None = None  # set in `infer`
    axes: Callable[..., Any] | None = None  # set in `axes`


_OPS: dict[str, OpDef] = {}
_UNLISTED = OpDef("")


def op_of(value: object) -> OpDef:
    """The op that a node calls. For anything else, one of which nothing is known."""
    return _OPS.get(op_name(value), _UNLISTED)


def has(value: object, traits: Trait) -> bool:
    """Whether `value` is a call with any of these traits."""
    return bool(op_of(value).traits.value & traits.value)


def names_with(traits: Trait) -> tuple[str, ...]:
    return tuple(name for name, op in _OPS.items() if op.traits & traits)


def op_named(name: str) -> OpDef:
    """Raises unless there is such a function, so that a misspelling can't hide."""
    if name not in _OPS:
        module, _, function = name.rpartition(".")
        if not any(hasattr(home, function) for home in _homes(module)):
            raise LookupError(f"there is no op called {name!r}")
        _OPS[name] = OpDef(name)
    return _OPS[name]


@cache
def _homes(module: str) -> list[object]:
    if not module:
        return [torch.Tensor, torch, F, operator, torch.ops.aten]
    paths = f"onnx2fx.runtime.{module}", f"onnx2fx.ir.{module}", module
    return [import_module(path) for path in paths if find_spec(path)]


def _define(names: str, traits: Trait | None = None, **parameters: Any) -> None:
    for op in map(op_named, names.split()):
        op.traits |= traits or op.traits
        op.parameters |= parameters


_define("reshape flatten squeeze unsqueeze", Trait.RESHAPE | Trait.VIEW)
_define("permute transpose", Trait.PERMUTE | Trait.VIEW)
_define("getitem", Trait.INDEX | Trait.VIEW)
_define("to", Trait.CAST | Trait.VIEW)
_define("expand view unflatten", Trait.VIEW)
_define("expand expand_as", Trait.EXPAND)
_define("repeat", Trait.REPEAT)
_define("gather", Trait.GATHER)
_define("flip roll", Trait.REORDER | Trait.KEEPS_TYPE)
_define("split chunk unbind", Trait.SPLIT)
_define("cat stack", Trait.JOIN, dim=0)
_define("clone contiguous", Trait.COPY | Trait.UNARY | Trait.KEEPS_TYPE)

_define(
    """neg invert abs sign ceil floor round trunc reciprocal sqrt rsqrt exp expm1 log
    log1p erf sin cos tan asin acos atan sinh cosh asinh acosh atanh square softsign
    erfc nan_to_num dropout""",
    Trait.UNARY | Trait.KEEPS_TYPE,
)
_define(
    """relu relu6 leaky_relu elu selu celu gelu silu mish sigmoid tanh softplus
    hardswish hardsigmoid hardtanh""",
    Trait.ACTIVATION | Trait.UNARY | Trait.KEEPS_TYPE,
)
_define("assignment.assigned", Trait.KEEPS_TYPE)
_define(
    """rotary.apply_rope rotary.apply_interleaved_rope rotary.apply_partial_rope
    rotary.apply_partial_interleaved_rope""",
    Trait.KEEPS_TYPE | Trait.ROTATION,
)
_define("masked_fill softmax log_softmax normalize", Trait.KEEPS_TYPE)
_define(
    """add sub mul truediv floordiv mod pow and_ or_ xor lshift rshift div fmod
    remainder maximum minimum clamp""",
    Trait.ARITHMETIC | Trait.BROADCASTS,
)
_define("eq ne lt le gt ge", Trait.COMPARISON | Trait.BROADCASTS)
_define("where masked_fill copysign atan2 lerp", Trait.BROADCASTS)
_define("add mul and_ or_ eq maximum minimum", Trait.COMMUTATIVE)
_define("triu tril", Trait.TRIANGLE | Trait.KEEPS_TYPE)
_define("zeros ones full", Trait.FILL)
_define("arange eye", Trait.PATTERN)
_define("argmax argmin nonzero", Trait.POSITIONS)

_define("linear", Trait.LINEAR | Trait.LAYER)
_define("embedding", Trait.LOOKUP | Trait.LAYER)
_define(
    "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d",
    Trait.CONVOLUTION | Trait.LAYER,
)
_define(
    "batch_norm instance_norm layer_norm rms_norm group_norm",
    Trait.NORM | Trait.LAYER | Trait.KEEPS_TYPE,
)
_define("prelu", Trait.LAYER | Trait.KEEPS_TYPE)
_define("stft fft_fft fft_ifft fft_rfft fft_irfft", Trait.FOURIER)
_define("complex signal.from_parts", Trait.FOURIER)
_define("scaled_dot_product_attention", Trait.ATTENTION)
_define(
    """linear matmul einsum embedding conv1d conv2d layer_norm rms_norm sigmoid tanh
    softmax sin cos""",
    Trait.MODERATE,
)

_define("reshape permute expand squeeze repeat", Trait.VARIADIC)
_define("reshape view expand repeat zeros ones layer_norm rms_norm", Trait.SIZED)
_define("split pad", Trait.SIZED_ONCE)
_define("mean sum amax amin", dim=None, keepdim=False)
_define("norm", p=2, dim=None, keepdim=False)
_define("linalg_vector_norm", ord=2, dim=None, keepdim=False)
_define("softmax", dim=None)
_define("split", split_size=None, dim=0)
_define("unbind", dim=0)
_define("chunk", chunks=None, dim=0)
_define("flatten", start_dim=0, end_dim=-1)
_define("clamp", min=None, max=None)
_define("pad", pad=None, mode="constant", value=None)
_define("linear", weight=None, bias=None)
_define("layer_norm", normalized_shape=None, weight=None, bias=None, eps=1e-5)
_define("rms_norm", normalized_shape=None, weight=None, eps=None)
_define("group_norm", num_groups=None, weight=None, bias=None, eps=1e-5)
