"""Makes Python names out of a model's text."""

import itertools
import keyword
import re
import unicodedata
from collections.abc import Container

_MAX_LENGTH = 100


def identifier(text: str, fallback: str = "value") -> str:
    """An ASCII identifier that is no keyword, and that Python won't mangle."""
    plain = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode()
    name = re.sub(r"[^0-9A-Za-z_]+", "_", plain)[:_MAX_LENGTH]
    if name != plain or name.startswith("__"):
        name = name.strip("_")
    if not name.strip("_"):
        return fallback
    if name[0].isdigit():
        return f"{fallback}_{name}"
    return f"{name}_" if keyword.iskeyword(name) else name


def unique(name: str, *taken: Container[str]) -> str:
    """`name`, or else `name2`, `name3`, ..."""
    candidates = (numbered(name, number) for number in itertools.count(1))
    return next(c for c in candidates if not any(c in names for names in taken))


def numbered(name: str, number: int) -> str:
    return in_series(name, number) if number > 1 else name


def in_series(name: str, number: int) -> str:
    """`conv1`, or `c3_1`."""
    return f"{name}{'_' * name[-1].isdigit()}{number}"


def snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])", "_", name).lower()


def singular(name: str) -> str:
    if re.search(r"(ch|sh|x)es$", name):
        return name[:-2]
    return name[:-1] if re.search(r"[^siu]s$", name) and len(name) > 3 else name
