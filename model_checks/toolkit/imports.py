"""Imports one model from a package whose dependencies are not installed."""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from unittest import mock

from model_checks.toolkit.fetch import package_dir


def skip_init(*packages):
    """Make these packages' submodules importable without their heavy __init__.py."""
    for name in packages:
        if name not in sys.modules:
            root, *rest = name.split(".")
            spec = ModuleSpec(name, None, is_package=True)
            spec.submodule_search_locations = [str(package_dir(root).joinpath(*rest))]
            sys.modules[name] = module_from_spec(spec)


def stub(*modules):
    """Stand in for imports that only training or plotting code uses."""
    sys.modules.update(
        {name: mock.MagicMock(__spec__=ModuleSpec(name, None)) for name in modules}
    )
