"""The ONNX Backend API. A model runs as the source that `convert` would write.

Call `prepare(model).run(inputs)`, or pass this module to onnx's `BackendTest`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import torch
from onnx.backend import base

from onnx2fx.conversion import title
from onnx2fx.errors import Error
from onnx2fx.lower.support import unsupported_ops
from onnx2fx.options import Options
from onnx2fx.output.importing import instantiate, train_layers
from onnx2fx.output.keywords import optional_keywords
from onnx2fx.pipeline import translate
from onnx2fx.reader import read
from onnx2fx.reader.defaults import optional_inputs
from onnx2fx.reader.dtypes import NARROW, ONNX_TYPES
from onnx2fx.reader.tensors import from_numpy

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]


class PreparedModel(base.BackendRep):
    def __init__(self, model: onnx.ModelProto, device: str, **options: Any) -> None:
        if not supports_device(device):
            raise Error(f"device {device!r} is not available")
        self.device = torch.device(device.lower())
        settings = Options.of(options)
        parsed = read(model, settings)
        translation = translate(parsed, title(model), settings)
        self.module = instantiate(translation.code, translation.tensors).to(self.device)
        train_layers(self.module, translation.training)
        graph = parsed.proto.graph
        fixed = {tensor.name for tensor in graph.initializer}
        fixed |= {tensor.values.name for tensor in graph.sparse_initializer}
        self.input_names = [v.name for v in graph.input if v.name not in fixed]
        keywords = optional_keywords(self.module, self.input_names)
        optional = optional_inputs(parsed) if keywords else []
        pairs = zip(optional, keywords, strict=True)
        self.keywords = {port.name: keyword for port, keyword in pairs}
        self.output_names = [value.name for value in graph.output]
        self.output_types = [_elem_type(value.type) for value in graph.output]

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Run on arrays, given in order or by name. So too can the results be read.

        An input that has a default can be given only by name.
        """
        named = inputs if isinstance(inputs, Mapping) else {}
        keywords = {
            keyword: self._to_torch(named[name])
            for name, keyword in self.keywords.items()
            if name in named
        }
        arguments = [self._to_torch(value) for value in self._in_order(inputs)]
        with torch.no_grad():
            result = self.module(*arguments, **keywords)
        results = [result] if len(self.output_names) == 1 else result or ()
        outputs = base.namedtupledict("Outputs", self.output_names)
        return outputs(*map(_to_numpy, results, self.output_types))

    def _in_order(self, inputs: Any) -> Sequence[Any]:
        names = self.input_names
        if isinstance(inputs, Mapping):
            if set(inputs) - set(self.keywords) != set(names):
                raise Error(f"the model takes inputs {names}, not {list(inputs)}")
            return [inputs[name] for name in names]
        values = inputs if isinstance(inputs, list | tuple) else [inputs]
        if len(values) != len(names):
            raise Error(f"the model takes inputs {names}, but got {len(values)}")
        return values

    def _to_torch(self, value: Any) -> Any:
        if value is None:
            return None
        if isinstance(value, list):
            return [self._to_torch(item) for item in value]
        if isinstance(value, onnx.TensorProto):
            value = onnx.numpy_helper.to_array(value)
        return from_numpy(np.asarray(value)).to(self.device)


def supports_device(device: str) -> bool:
    """`device` is "CPU", "CUDA" or, for example, "CUDA:1"."""
    kind, _, number = device.partition(":")
    if kind == "CUDA":
        return int(number or 0) < torch.cuda.device_count()
    return kind == "CPU"


def is_compatible(model: onnx.ModelProto, device: str = "CPU", **options: Any) -> bool:
    """Whether the model can be read, and all of its operators are supported."""
    try:
        trims = Options(fix=options.get("fix", {}), cut=options.get("cut", ()))
        return supports_device(device) and not unsupported_ops(read(model, trims))
    except Error:
        return False


def prepare(
    model: onnx.ModelProto, device: str = "CPU", **options: Any
) -> PreparedModel:
    """Convert the model. The options are those of `onnx2fx.load`."""
    # onnx's test runner passes a test's tolerances along.
    options = {k: v for k, v in options.items() if k not in ("rtol", "atol")}
    return PreparedModel(model, device, **options)


def run_model(
    model: onnx.ModelProto, inputs: Any, device: str = "CPU", **options: Any
) -> tuple[Any, ...]:
    return prepare(model, device, **options).run(inputs)


def run_node(
    node: onnx.NodeProto,
    inputs: Sequence[Any],
    device: str = "CPU",
    outputs_info: Sequence[tuple[np.dtype[Any], tuple[int, ...]]] | None = None,
    opset_version: int | None = None,
    **options: Any,
) -> tuple[Any, ...]:
    """Run one node on an array for each input that it names."""
    helper = onnx.helper
    names = list(filter(None, node.input))
    if len(names) != len(inputs):
        raise Error(f"the node takes inputs {names}, but got {len(inputs)}")
    feeds = dict(zip(names, map(np.asarray, inputs), strict=True))
    declared = [
        helper.make_tensor_value_info(
            n, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape
        )
        for n, a in feeds.items()
    ]
    outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
    for output, (dtype, _) in zip(outputs, outputs_info or (), strict=False):
        output.type.tensor_type.elem_type = helper.np_dtype_to_tensor_dtype(
            np.dtype(dtype)
        )
    opsets = {node.domain: 1, "": opset_version or onnx.defs.onnx_opset_version()}
    model = helper.make_model(
        helper.make_graph([node], "node", declared, outputs),
        opset_imports=[helper.make_opsetid(*entry) for entry in opsets.items()],
    )
    return run_model(model, feeds, device, **options)


def _elem_type(declared: onnx.TypeProto) -> int:
    while (kind := declared.WhichOneof("value")) in ("sequence_type", "optional_type"):
        declared = getattr(declared, str(kind)).elem_type
    return declared.tensor_type.elem_type


def _to_numpy(value: Any, declared: int) -> Any:
    """A copy as an array, in the type that ONNX has for it."""
    if value is None:
        return None
    if isinstance(value, list):
        return [_to_numpy(item, declared) for item in value]
    tensor = value.detach().cpu().resolve_conj()
    if declared in NARROW:
        return tensor.numpy().astype(onnx.helper.tensor_dtype_to_np_dtype(declared))
    dtype = onnx.helper.tensor_dtype_to_np_dtype(ONNX_TYPES[tensor.dtype])
    if tensor.numel() == 0:
        return np.empty(tensor.shape, dtype)
    flat = tensor.flatten().clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8).numpy().view(dtype).reshape(tensor.shape)
