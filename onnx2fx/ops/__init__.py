"""Stage 2's vocabulary: how each ONNX operator becomes torch calls, by family."""

import importlib
import pkgutil

# Importing a family registers its operators.
for _family in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_family.name)
