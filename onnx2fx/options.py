"""The options that change what is generated.

A field here is a keyword of the Python functions, a flag of `onnx2fx convert` and an
entry of the stamp. Its default must stay what onnx2fx did before the field existed.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Self

from onnx2fx.errors import UsageError


def _flag(help: str) -> bool:
    return field(default=False, metadata={"help": help})


@dataclass(frozen=True, kw_only=True)
class Options:
    flat: bool = _flag("print one class with one forward, not a tree of modules")
    explicit_broadcast: bool = _flag("spell out every broadcast with expand()")
    free_batch: bool = _flag(
        "accept a batch, in a model that was exported for one item"
    )
    dequantize: bool = _flag("turn a quantised model into a trainable float one")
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

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> Self:
        """Options from a caller's keywords, which may be misspelt."""
        known = [each.name for each in fields(cls)]
        if unknown := sorted(keywords.keys() - set(known)):
            raise UsageError(
                f"unknown option {unknown[0]!r}; the options are {', '.join(known)}"
            )
        return cls(**keywords)
