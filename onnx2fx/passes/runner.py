"""Runs an ordered list of named passes."""

from collections.abc import Callable, Container, Iterable
from typing import NamedTuple

from torch import fx

from onnx2fx.ir.check import check as check_program
from onnx2fx.ir.nodes import all_graphs
from onnx2fx.ir.program import Program

always_check = False  # the tests set this


class Pass(NamedTuple):
    name: str
    apply: Callable[[Program], None]


def each_graph(apply: Callable[[fx.Graph], object]) -> Callable[[Program], None]:
    """Apply a function to the model's graph, and then to each body in it."""

    def apply_to_all(program: Program) -> None:
        for graph in all_graphs(program.graph):
            apply(graph)

    return apply_to_all


def run(
    program: Program,
    passes: Iterable[Pass],
    skip: Container[str] = (),
    dump: Callable[[str, Program], None] | None = None,
    check: bool = False,
) -> None:
    """After each pass, `dump` gets its name and the program."""
    for name, apply in passes:
        try:
            if name not in skip:
                apply(program)
            if dump:
                dump(name, program)
            if check or always_check:
                check_program(program)
        except Exception as error:
            error.add_note(f"in the pass {name!r}")
            raise
