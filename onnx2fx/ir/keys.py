"""What stands between the brackets of `x[key]`, with an item for each axis."""

from typing import Any

Key = list[Any]
ALL = slice(None)


def spelled_out(key: Any, rank: int) -> Key:
    """Basic indexing with a colon for each axis that it leaves out."""
    items = list(key) if isinstance(key, tuple) else [key]
    at = items.index(...) if ... in items else len(items)
    items[at : at + 1] = [ALL] * (rank - sum(i not in (None, ...) for i in items))
    return items


def shortest_key(key: Key) -> Any:
    """The same, with as few colons as can be."""
    used = [position for position, item in enumerate(key) if item != ALL]
    if not used:
        return ...
    items = key[: used[-1] + 1]
    if used[0] >= 2 and len(items) == len(key) and not (used[0] == 2 and None in key):
        items = [..., *key[used[0] :]]
    return items[0] if len(items) == 1 else tuple(items)
