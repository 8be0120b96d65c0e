"""Finds the line of a generated file that computes each ONNX value, for `verify`."""

import ast

from onnx2fx.emit import Printed, statements_of


def locations(printed: Printed) -> dict[str, str]:
    """The class, the line's number and its text."""
    found, lines = {}, printed.code.splitlines()
    for top in ast.parse(printed.code).body:
        if isinstance(top, ast.ClassDef) and top.name in printed.values:
            statements = statements_of(top.body[-1])
            for each, values in zip(statements, printed.values[top.name], strict=True):
                text = lines[each.lineno - 1].strip()
                place = f"{top.name}.forward, line {each.lineno}: {text}"
                found.update(dict.fromkeys(values, place))
    return found
