"""onnx's own test cases, and the variants of them that real models resemble."""

import os
import pickle
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

RANDOM_OPS = {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike"}
RANDOM_OPS |= {"RandomUniform", "RandomUniformLike"}


@dataclass(frozen=True)
class Case:
    name: str
    serialized: bytes
    data_sets: list  # of (inputs, outputs)
    rtol: float
    atol: float
    random: bool

    def model(self):
        return onnx.ModelProto.FromString(self.serialized)


def as_given(model, inputs):
    return model, inputs


def initializers(model, inputs):
    """Every tensor input but the first becomes an initializer."""
    declared, kept = _fed(model), []
    del model.graph.input[:]
    for position, (value, array) in enumerate(zip(declared, inputs, strict=True)):
        if position and value.type.HasField("tensor_type"):
            model.graph.initializer.append(numpy_helper.from_array(array, value.name))
        else:
            model.graph.input.append(value)
            kept.append(array)
    return model, kept


def symbolic(model, inputs):
    """Every size of every input is known only at run time, and no other is declared."""
    for position, value in enumerate(model.graph.input):
        for axis, dim in enumerate(_tensor_type(value).shape.dim):
            dim.dim_param = f"size_{position}_{axis}"
    for value in model.graph.output:
        _tensor_type(value).ClearField("shape")
    del model.graph.value_info[:]
    return model, inputs


def applies(variant, case):
    """Whether the variant differs from the case as given."""
    inputs = case.data_sets[0][0]
    if variant is initializers:
        return any(isinstance(value, np.ndarray) for value in inputs[1:])
    if variant is symbolic:
        return any(isinstance(v, list) or np.ndim(v) for v in inputs)
    return True


def load_cases(cache_dir=None):
    """All the cases. onnx takes seconds to build them, so they can be cached."""
    if cache_dir is None:
        return _build_cases()
    stamp = f"{onnx.__version__}-{np.__version__}-{Path(__file__).stat().st_size}"
    path = cache_dir / f"{stamp}.pickle"
    if not path.exists():
        partial = path.with_suffix(f".{os.getpid()}")
        partial.write_bytes(pickle.dumps(_build_cases()))
        partial.replace(path)
    return pickle.loads(path.read_bytes())


def _build_cases():
    from onnx.backend.test.loader import load_model_tests

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the cases overflow on purpose
        found = load_model_tests(kind="node") + load_model_tests(kind="simple")
    return sorted(map(_case, found), key=lambda case: case.name)


def _case(test):
    model, data_sets = test.model, test.data_sets
    if model is None:
        folder = Path(test.model_dir)
        model = onnx.load(folder / "model.onnx")
        data_sets = [
            (
                _read(each, "input", _fed(model)),
                _read(each, "output", model.graph.output),
            )
            for each in sorted(folder.glob("test_data_set_*"))
        ]
    data_sets = [
        (_arrays(list(given)), _arrays(list(wanted))) for given, wanted in data_sets
    ]
    name = test.name.removeprefix("test_")
    name = name if test.kind == "node" else f"simple_{name}"
    random = _is_random(model, data_sets[0][0])
    return Case(
        name, model.SerializeToString(), data_sets, test.rtol, test.atol, random
    )


def _fed(model):
    """The graph's inputs, less the initializers that old models list among them."""
    fixed = {tensor.name for tensor in model.graph.initializer}
    return [value for value in model.graph.input if value.name not in fixed]


def _read(folder, prefix, declared):
    values = []
    for index, value in enumerate(declared):
        data = (folder / f"{prefix}_{index}.pb").read_bytes()
        if value.type.HasField("sequence_type"):
            values.append(numpy_helper.to_list(onnx.SequenceProto.FromString(data)))
        else:
            values.append(onnx.TensorProto.FromString(data))
    return values


def _arrays(value):
    if isinstance(value, list):
        return [_arrays(item) for item in value]
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return None if value is None else np.asarray(value)


def _is_random(model, inputs):
    feeds = dict(zip((value.name for value in model.graph.input), inputs, strict=False))

    def drops(node):
        settings = node.input[1:] if node.op_type == "Dropout" else []
        return len(settings) == 2 and all(feeds.get(name, True) for name in settings)

    return any(node.op_type in RANDOM_OPS or drops(node) for node in model.graph.node)


def _tensor_type(value):
    declared = value.type
    while (kind := declared.WhichOneof("value")) in ("sequence_type", "optional_type"):
        declared = getattr(declared, kind).elem_type
    return declared.tensor_type
