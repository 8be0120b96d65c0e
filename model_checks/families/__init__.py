"""The recipes. Every file here registers its own."""

import importlib
import pkgutil

from model_checks.registry import CHECKS

__all__ = ["CHECKS"]

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
