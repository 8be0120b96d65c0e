"""The options that change what is generated."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Options:
    flat: bool = False
    explicit_broadcast: bool = False
