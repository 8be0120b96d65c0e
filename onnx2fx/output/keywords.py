"""What a generated module calls the inputs that have a default."""

import inspect
from collections.abc import Collection

from torch import nn

from onnx2fx.ir.identifiers import identifier


def optional_keywords(module: nn.Module, required: Collection[str]) -> list[str]:
    """`required` are the model's other inputs. A file of release 0.1 has no keyword."""
    parameters = inspect.signature(module.forward).parameters.values()
    if all(each.kind is not each.VAR_POSITIONAL for each in parameters):
        return [each.name for each in parameters][len(required) :]
    # Required inputs are keywords too, if they come after the cache.
    others = {identifier(name, "input").rstrip("_") for name in required}
    keywords = (each.name for each in parameters if each.kind is each.KEYWORD_ONLY)
    return [name for name in keywords if name.rstrip("_") not in others]
