"""The user's generated file: whether it is what this release prints for the model."""

import ast
import os
import re
from dataclasses import dataclass
from importlib.util import decode_source
from pathlib import Path

import onnx2fx
from onnx2fx.errors import OutputError, UnsupportedError, UsageError
from onnx2fx.output import stamp


@dataclass(frozen=True)
class Generated:
    path: Path
    tree: ast.Module
    version: str | None  # None if it has lost its stamp
    edited: bool
    has_plugins: bool

    @classmethod
    def read(cls, file: str | os.PathLike[str]) -> "Generated":
        path = Path(file)
        try:
            code = decode_source(path.read_bytes())
            tree = _parsed(code)
        except (OSError, SyntaxError, ValueError) as error:
            raise UsageError(
                f"can't read {path} as Python ({error}); "
                "give the .py file that onnx2fx generated"
            ) from error
        try:
            edited = not stamp.module_entries(path)
        except OutputError:
            edited = True
        entries = dict(re.findall(r"^# (version|options): (.*)$", code, re.MULTILINE))
        has_plugins = "plugin" in entries.get("options", "").split()
        return cls(path, tree, entries.get("version"), edited, has_plugins)

    def equals(self, code: str) -> bool:
        """Comments, docstrings and layout don't count."""
        return ast.dump(self.tree) == ast.dump(_parsed(code))

    @property
    def is_older(self) -> bool:
        return self.version not in (None, onnx2fx.__version__)

    def check_methods(self, code: str, resized: bool) -> None:
        """Refuse an edit of what the module computes. Only sizes can go back."""
        own, printed = _functions(self.tree), _functions(_parsed(code))
        if own.keys().isdisjoint(printed):
            raise UsageError(
                f"{self.path} doesn't look like a file that onnx2fx generated "
                "from this model"
            )
        for name, function in printed.items():
            if name in own and _text(own[name], resized) != _text(function, resized):
                raise UnsupportedError(
                    f"{name} in {self.path} has been edited (line {own[name].lineno}), "
                    "but only weights can go back, not code; to write the weights "
                    "alone, convert the model again and pass that module with "
                    "--weights, or else export this one with torch.onnx.export"
                )


def _parsed(code: str) -> ast.Module:
    tree = ast.parse(code)
    for node in ast.walk(tree):
        kinds = ast.Module, ast.ClassDef, ast.FunctionDef
        if isinstance(node, kinds) and ast.get_docstring(node) is not None:
            del node.body[0]
    return tree


def _functions(tree: ast.Module) -> dict[str, ast.FunctionDef]:
    """Those that compute: constructors and `load` only build the model."""
    classes = (node for node in tree.body if isinstance(node, ast.ClassDef))
    scopes = [("", tree.body), *((f"{cls.name}.", cls.body) for cls in classes)]
    return {
        owner + node.name: node
        for owner, body in scopes
        for node in body
        if isinstance(node, ast.FunctionDef) and node.name not in ("__init__", "load")
    }


def _text(function: ast.FunctionDef, resized: bool) -> str:
    """With new sizes, any whole number may be one; running the module checks those."""
    text = ast.dump(function)
    return re.sub(r"Constant\(value=\d+\)", "size", text) if resized else text
