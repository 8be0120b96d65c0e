"""scikit-learn's classifiers, fitted to its wine data, through skl2onnx."""

import numpy as np
from skl2onnx import to_onnx
from sklearn.datasets import load_wine
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler


def mlp_scaler(path):
    """Its scores leave through ZipMap."""
    classifier = MLPClassifier((32, 16), random_state=0)
    return _export(path, make_pipeline(StandardScaler(), classifier))


def logreg(path):
    return _export(path, LogisticRegression(max_iter=300), {"zipmap": False})


def _export(path, model, options=None):
    x, y = load_wine(return_X_y=True)
    x = x.astype(np.float32)
    exported = to_onnx(model.fit(x, y), x[:1], options=options, target_opset=17)
    path.write_bytes(exported.SerializeToString())
    return x[::40], x[::9]
