"""scikit-learn through skl2onnx: `ai.onnx.ml` around a model that can be trained."""

from model_checks.registry import Origin, check
from model_checks.toolkit.elsewhere import export_elsewhere

SKLEARN = Origin("scikit-learn, skl2onnx", "fitted", light=True, exporter="tensorflow")


@check("skl_mlp_scaler", SKLEARN, model="mlp_scaler")
@check("skl_logreg", SKLEARN, model="logreg")
def sklearn(path, model):
    return export_elsewhere(path, SKLEARN, "sklearn_models", model)
