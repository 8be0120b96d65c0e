"""The numeric part of `ai.onnx.ml`."""

import ast

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import onnx2fx
from tests.support import check, code_of, randn, run_onnxruntime, single

X = randn(5, 3)
HOLES = np.where(X > 0.5, np.nan, X).astype(np.float32)
WHOLE = np.array([[3, -1, 7], [0, 7, 2]])
ZERO_ROW = X * np.float32([[1], [0], [1e-15], [1], [1]])
THREE = [0.5, -1.5, 2.0]
CLASSIFIER = {"coefficients": randn(9).tolist(), "intercepts": THREE}


def ml(op, *inputs, version=4, **settings):
    model, feeds = single(op, *inputs, domain="ai.onnx.ml", **settings)
    model.opset_import[1].version = version
    return model, feeds


@pytest.mark.parametrize("shapes", ["static", "symbolic"])
@pytest.mark.parametrize(
    ("op", "inputs", "attributes"),
    [
        ("Scaler", [X], {"offset": THREE, "scale": THREE[::-1]}),
        ("Scaler", [WHOLE], {"offset": [1.5], "scale": [0.5]}),
        ("Scaler", [X[0].astype(np.float64)], {"offset": THREE, "scale": THREE}),
        *(("Normalizer", [ZERO_ROW], {"norm": n}) for n in ("MAX", "L1", "L2")),
        ("Normalizer", [WHOLE[0]], {"norm": "L2"}),
        (
            "Imputer",
            [HOLES],
            {"imputed_value_floats": THREE, "replaced_value_float": np.nan},
        ),
        ("Imputer", [WHOLE], {"imputed_value_int64s": [4], "replaced_value_int64": 7}),
        ("Binarizer", [X], {"threshold": 0.25}),
        ("ArrayFeatureExtractor", [X, np.array([2, 0])], {}),
        ("ArrayFeatureExtractor", [X, np.array([[1], [2]])], {"fixed": [1]}),
        ("ArrayFeatureExtractor", [WHOLE[0], np.array([[2], [0]])], {}),
        ("ArrayFeatureExtractor", [X, np.array(1)], {"fixed": [1]}),
        ("FeatureVectorizer", [X, X, X], {"inputdimensions": [3, 2, 5]}),
        ("OneHotEncoder", [WHOLE], {"cats_int64s": [7, 0, 3]}),
        ("OneHotEncoder", [np.float32([1, 2.5])], {"cats_int64s": [2, 1], "zeros": 0}),
        ("LabelEncoder", [WHOLE], {"keys_int64s": [7, 0, 3], "values_floats": THREE}),
        (
            "LabelEncoder",
            [np.float32([0.1, np.nan, 2, 9])],
            {"keys_floats": [2.0, np.nan, 0.1], "values_int64s": [5, 6, 7]},
        ),
        ("LinearRegressor", [X], {**CLASSIFIER, "targets": 3}),
        ("LinearRegressor", [X[0]], {"coefficients": THREE}),
    ],
)
def test_matches_onnxruntime(op, inputs, attributes, shapes):
    check(*ml(op, *inputs, shapes=shapes, **attributes))


@pytest.mark.parametrize("transform", ["NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO"])
def test_classifier(transform):
    settings = {**CLASSIFIER, "intercepts": [0.5, 0.0, -1.0], "outputs": 2}
    settings |= {"classlabels_ints": [9, 4, 6], "post_transform": transform}
    check(*ml("LinearClassifier", ZERO_ROW, **settings))


def test_probit_inverts_the_normal_distribution():
    x = np.float32([[0.5, 0.8413447], [0.0227501, 0.9986501]])
    settings = {"coefficients": [1.0, 0.0, 0.0, 1.0], "post_transform": "PROBIT"}
    wanted = np.float32([[0, 1], [-2, 3]])
    check(*ml("LinearRegressor", x, targets=2, **settings), expected=[[wanted]])


def test_two_classes_with_one_score():
    settings = {"coefficients": THREE, "intercepts": [0.25], "classlabels_ints": [5, 2]}
    check(*ml("LinearClassifier", X, outputs=2, **settings))
    model, _ = ml("LinearClassifier", X, post_transform="LOGISTIC", **settings)
    with pytest.raises(onnx2fx.Error, match="runtimes disagree"):
        onnx2fx.load(model)


def test_an_unknown_category_raises_if_the_model_says_so():
    module = onnx2fx.load(ml("OneHotEncoder", WHOLE, cats_int64s=[7], zeros=0)[0])
    with pytest.raises(ValueError, match="none of the model's categories"):
        module(torch.tensor(WHOLE))


def pipeline(labels):
    """As skl2onnx writes a scaler and a logistic regression."""
    text = isinstance(labels[0], str)
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17, "ai.onnx.ml" : 1]>
        g (float[N, 3] x) => (int64[N] label, seq(map(int64, float)) probability) {
            s = ai.onnx.ml.Scaler<offset = [1.0, 2.0, 0.5], scale = [2.0, 1.0, 3.0]>(x)
            label, p = ai.onnx.ml.LinearClassifier<post_transform = "SOFTMAX">(s)
            n = ai.onnx.ml.Normalizer<norm = "L1">(p)
            probability = ai.onnx.ml.ZipMap(n)
        }""")
    _, classifier, _, zipper = model.graph.node
    make = onnx.helper.make_attribute
    classifier.attribute.extend(make(*item) for item in CLASSIFIER.items())
    kinds = ("strings", "strings") if text else ("ints", "int64s")
    for node, kind in zip((classifier, zipper), kinds, strict=True):
        node.attribute.append(make(f"classlabels_{kind}", labels))
    if text:
        label, maps = (port.type for port in model.graph.output)
        label.tensor_type.elem_type = onnx.TensorProto.STRING
        maps.sequence_type.elem_type.map_type.key_type = onnx.TensorProto.STRING
    return model


def columns(maps, labels):
    return np.float32([[row[label] for label in labels] for row in maps])


def test_a_linear_model_trains_and_its_scaler_stays_fixed():
    model = pipeline([9, 4, 6])
    label, maps = run_onnxruntime(model, {"x": X})
    module = check(model, {"x": X}, expected=[[label, columns(maps, [9, 4, 6])]])
    assert isinstance(module.classifier, nn.Linear)
    assert dict(module.named_buffers()).keys() == {"offset", "scale", "classes"}
    module(torch.tensor(X))[1][:, 0].sum().backward()
    assert [p.grad.any().item() for p in module.parameters()] == [True, True]
    assert "labels 9, 4, 6" in ast.get_docstring(ast.parse(code_of(model)))


def test_labels_of_text_are_refused_but_their_scores_convert():
    labels = ["owl", 'a"""; raise SystemExit #\\', "wren\n"]
    model = pipeline(labels)
    with pytest.raises(
        onnx2fx.Error, match=r"labels are text.*only the scores, with --cut"
    ):
        onnx2fx.load(model)
    scores = columns(run_onnxruntime(model, {"x": X})[1], labels)
    check(model, {"x": X}, expected=[[scores]], cut=["probability"])
    docstring = ast.get_docstring(ast.parse(code_of(model, cut=["probability"])))
    assert "'owl', 'a???; raise SystemExit #?', 'wren?'" in " ".join(docstring.split())


def test_verify_compares_zipped_scores(tmp_path):
    onnx.save(pipeline([9, 4, 6]), tmp_path / "model.onnx")
    assert onnx2fx.verify(tmp_path / "model.onnx").ok


@pytest.mark.parametrize(
    ("op", "attributes", "reason"),
    [
        ("TreeEnsembleRegressor", {}, "decision tree"),
        ("SVMClassifier", {}, "support vector machine"),
        ("OneHotEncoder", {"cats_strings": ["a"]}, "no string tensors"),
        ("LabelEncoder", {"keys_floats": [1.0], "values_strings": ["a"]}, "no string"),
        ("Scaler", {"offset": [1.0, 2.0]}, "2 values of offset don't fit"),
        ("LinearRegressor", {"coefficients": [1.0, 2.0]}, "can't multiply"),
        ("ZipMap", {"classlabels_int64s": [1, 2]}, "2 labels for 3 scores"),
    ],
)
def test_refused(op, attributes, reason):
    with pytest.raises(onnx2fx.Error, match=reason):
        onnx2fx.load(ml(op, X, **attributes)[0])
