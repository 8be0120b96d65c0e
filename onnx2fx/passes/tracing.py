"""Records which rules fire and why others decline, and can hold rules back."""

import math
import sys
from collections import defaultdict
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType
from typing import Any

from torch import fx

from onnx2fx.ir.notes import notes


class Untraced:
    """What the engine asks and tells. This allows all, and keeps nothing."""

    def allows(self, rule: str) -> bool:
        return True

    def decline(self, rule: str, root: fx.Node, reason: str) -> None:
        pass

    def attempt(
        self, rule: str, root: fx.Node, replacement: Callable[..., Any], given: Any
    ) -> Any:
        return replacement(**given)


class Trace(Untraced):
    def __init__(self, skip: Container[str] = (), limit: float = math.inf) -> None:
        self.skip, self.limit = skip, limit
        self.fired: list[tuple[str, str]] = []  # each rule, and its ONNX node
        # For a rule and a reason, the ONNX nodes in the order of their first attempt.
        self.declined = defaultdict[tuple[str, str], dict[str, None]](dict)

    @contextmanager
    def activate(self) -> Iterator["Trace"]:
        token = TRACE.set(self)
        try:
            yield self
        finally:
            TRACE.reset(token)

    def allows(self, rule: str) -> bool:
        return rule not in self.skip and len(self.fired) < self.limit

    def decline(self, rule: str, root: fx.Node, reason: str) -> None:
        self.declined[rule, reason][_label(root)] = None

    def attempt(
        self, rule: str, root: fx.Node, replacement: Callable[..., Any], given: Any
    ) -> Any:
        """A replacement gives no reason, so the line where it returns stands for it."""
        lines, enclosing = [], sys.getprofile()

        def watch(frame: FrameType, event: str, _: Any) -> None:
            if event == "return" and frame.f_code is replacement.__code__:
                lines.append(frame.f_lineno)

        sys.setprofile(watch)
        try:
            result = replacement(**given)
        finally:
            sys.setprofile(enclosing)
        if result is None:
            self.decline(rule, root, f"returned None at line {lines[-1]}")
        else:
            self.fired.append((rule, _label(root)))
        return result


def _label(node: fx.Node) -> str:
    return origin.label if (origin := notes(node).origin) else node.name


_UNTRACED = Untraced()
TRACE = ContextVar("trace", default=_UNTRACED)
