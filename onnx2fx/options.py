"""The options that change what is generated.

A field here is a keyword of the Python functions, a flag of `onnx2fx convert` and an
entry of the stamp. Its default must stay what onnx2fx did before the field existed.
"""

import argparse
import ast
import hashlib
import json
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields
from typing import Any, Self

from onnx2fx.errors import UsageError


def _flag(help: str) -> bool:
    return field(default=False, metadata={"help": help})


def _assignment(text: str) -> tuple[str, Any]:
    """`INPUT=VALUE`, with the value as Python or JSON would write it."""
    name, _, value = text.rpartition("=")
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError):
            if name:
                return name, parse(value)
    raise argparse.ArgumentTypeError(
        f"{text!r} is not INPUT=VALUE, such as sr=16000, flag=False or size=[2,3]"
    )


@dataclass(frozen=True)
class Recorded:
    """Stands for the inputs of `batch_norm`, of which a stamp holds only a hash.

    They decide the norms' statistics, but neither the code nor any result.
    """

    digest: str


@dataclass(frozen=True, kw_only=True)
class Options:
    flat: bool = _flag("print one class with one forward, not a tree of modules")
    explicit_broadcast: bool = _flag("spell out every broadcast with expand()")
    free_batch: bool = _flag(
        "accept a batch, in a model that was exported for one item"
    )
    dequantize: bool = _flag("turn a quantised model into a trainable float one")
    fix: Mapping[str, Any] = field(
        default_factory=dict,
        metadata={
            "help": "make this input a constant; may be repeated",
            "metavar": "INPUT=VALUE",
            "type": _assignment,
        },
    )
    cut: Sequence[str] = field(
        default=(),
        metadata={
            "help": "return this value instead of the outputs; may be repeated",
            "metavar": "VALUE",
        },
    )
    batch_norm: str | os.PathLike[str] | Recorded | None = field(
        default=None,
        metadata={
            "help": "put folded BatchNorm layers back, calibrated on these real inputs",
            "metavar": "FILE.npz",
            "action": "store",
        },
    )
    plugin: Sequence[str | os.PathLike[str]] = field(
        default=(),
        metadata={
            "help": "import this first, to register custom operators; may be repeated",
            "metavar": "MODULE_OR_FILE",
        },
    )

    def __post_init__(self) -> None:
        plugins = self.plugin or ()
        single = isinstance(plugins, str | os.PathLike)
        object.__setattr__(self, "plugin", (plugins,) if single else tuple(plugins))
        object.__setattr__(self, "fix", _fixed_values(self.fix or {}))
        object.__setattr__(self, "cut", _cut_names(self.cut or ()))
        if not isinstance(self.batch_norm, Recorded | None):
            if not isinstance(self.batch_norm, str | os.PathLike):
                raise UsageError(
                    "batch_norm must be the path of an .npz file of inputs"
                )
            if not os.path.isfile(self.batch_norm):
                raise UsageError(f"there is no file {os.fspath(self.batch_norm)}")

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> Self:
        """Options from a caller's keywords, which may be misspelt."""
        known = [each.name for each in fields(cls)]
        if unknown := sorted(keywords.keys() - set(known)):
            raise UsageError(
                f"unknown option {unknown[0]!r}; the options are {', '.join(known)}"
            )
        return cls(**keywords)

    @classmethod
    def add_flags(cls, add_argument: Any) -> None:
        for option in fields(cls):
            action = "store_true" if option.default is False else "append"
            flag = "--" + option.name.replace("_", "-")
            add_argument(flag, **{"action": action, **option.metadata})

    @classmethod
    def of_flags(cls, arguments: argparse.Namespace) -> Self:
        given = {each.name: getattr(arguments, each.name) for each in fields(cls)}
        pairs = given["fix"] or []
        _refuse_repeats([name for name, _ in pairs], "fix")
        return cls(**{**given, "fix": dict(pairs)})

    @classmethod
    def of_stamp(cls, code: str) -> Self:
        """The options that the text of a generated file records, edited or not.

        Plugins aren't recorded. A file that has lost its stamp gives the defaults.
        """
        lines = re.findall(r"^# options: (.*)$", code, re.MULTILINE)
        words = [w for w in "".join(lines[-1:]).split() if w not in ("none", "plugin")]
        try:
            parts = [word.partition("=") for word in words]
            found = {name: json.loads(text or "true") for name, _, text in parts}
            if "batch_norm" in found:
                found["batch_norm"] = Recorded(found["batch_norm"])
            return cls.of(found)
        except (ValueError, UsageError) as error:
            raise UsageError(
                f"can't read the options in the module's stamp ({error}); "
                "it was edited, or written by a newer onnx2fx"
            ) from error

    def chosen(self) -> dict[str, Any]:
        """The options that differ from their defaults."""
        defaults = vars(type(self)())
        return {name: v for name, v in vars(self).items() if v != defaults[name]}

    def stamp_words(self) -> list[str]:
        """Only the chosen ones, so that a new option leaves old stamps as they are."""
        chosen = self.chosen()
        if self.batch_norm:
            chosen["batch_norm"] = _digest(self.batch_norm)
        return [
            name if value is True else f"{name}={_word(value)}"
            for name, value in chosen.items()
            if name != "plugin"  # holds paths
        ]


def _digest(inputs: str | os.PathLike[str] | Recorded) -> str:
    if isinstance(inputs, Recorded):
        return inputs.digest
    with open(inputs, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def _word(value: Any) -> str:
    """JSON in ASCII, without a space."""
    return json.dumps(value, separators=(",", ":")).replace(" ", "\\u0020")


def _fixed_values(given: Any) -> dict[str, Any]:
    if not isinstance(given, Mapping) or not all(isinstance(k, str) for k in given):
        raise UsageError('fix must map inputs to values, such as {"sr": 16000}')
    return {name: _plain(name, given[name])[0] for name in sorted(given)}


def _plain(name: str, value: Any) -> tuple[Any, tuple[int, ...]]:
    """A number or nested lists of them, which a stamp can hold; and its shape."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, float) or (
        isinstance(value, int) and -(2**63) <= value < 2**64
    ):
        return value, ()
    if not isinstance(value, list | tuple):
        raise UsageError(
            f"can't fix {name!r} at {value!r}: give a bool, a number of up to 64 bits, "
            "or an array of them"
        )
    items = [_plain(name, item) for item in value]
    if len({shape for _, shape in items}) > 1:
        raise UsageError(f"can't fix {name!r}: its lists differ in length")
    return [item for item, _ in items], (len(items), *(items[0][1] if items else ()))


def _cut_names(given: Any) -> tuple[str, ...]:
    names = (given,) if isinstance(given, str) else given
    if not isinstance(names, Sequence) or not all(isinstance(n, str) for n in names):
        raise UsageError('cut must be a list of names, such as ["logits"]')
    _refuse_repeats(names, "cut")
    return tuple(names)


def _refuse_repeats(names: Sequence[str], option: str) -> None:
    for name in names:
        if names.count(name) > 1:
            raise UsageError(f"{option} names {name!r} twice")
