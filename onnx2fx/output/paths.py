"""Names for generated files."""

import keyword
import re
import sys


def module_name(stem: str) -> str:
    """An importable name that shadows nothing that the generated file imports."""
    name = re.sub(r"\W+", "_", stem, flags=re.ASCII).strip("_") or "model"
    if name[0].isdigit():
        return f"model_{name}"
    taken = {"torch", "safetensors", *sys.stdlib_module_names, *keyword.kwlist}
    return f"{name}_model" if name in taken else name
