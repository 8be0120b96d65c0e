"""Runs the ONNX model under onnxruntime, with its optimisations off."""

import copy
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import onnx
import torch
from google.protobuf.message import EncodeError

from onnx2fx.reader import Source
from onnx2fx.reader.dtypes import ONNX_TYPES
from onnx2fx.reader.external import DataFiles
from onnx2fx.reader.formats import load_file
from onnx2fx.reader.model import Model, Node
from onnx2fx.reader.protos import all_nodes, all_tensors
from onnx2fx.reader.tensors import from_numpy
from onnx2fx.reader.trim import trim
from onnx2fx.verification.saturation import make_weights_unsigned
from onnx2fx.verification.server import disable_telemetry
from onnx2fx.verification.session import OracleError, Session
from onnx2fx.verification.sliding import blank_unused_rows
from onnx2fx.verification.windows import expose_shapes, window_fits

Feeds = Mapping[str, Any]

_LACKING = re.compile(
    r"(?:Op registered for|find an implementation for) (\w+)"
    r"|(\w+)\(-?\d+\) is not a registered function"
)


def import_onnxruntime() -> ModuleType:
    disable_telemetry()
    try:
        import onnxruntime
    except ImportError as error:
        raise OracleError(
            "verifying needs onnxruntime; install it with `pip install onnxruntime`"
        ) from error
    module: ModuleType = onnxruntime
    return module


class Oracle:
    """Holds a session only while it is needed, as each has a copy of the weights."""

    def __init__(self, source: Source, model: Model) -> None:
        self.source, self.model = source, model
        self._session: Session | None = None
        self._windows: dict[str, Node] = {}

    def open(self) -> Session:
        if not self._session or not self._session.close.alive:  # it may have crashed
            proto, folder = self._proto()
            self._windows = expose_shapes(proto, self.model.graph)
            self._session = _session(proto, folder)
        return self._session

    def close(self) -> None:
        if self._session:
            self._session.close()
        self._session = None

    def outputs(self, feeds: Feeds) -> list[Any]:
        return self.outputs_and_fit(feeds)[0]

    def outputs_and_fit(self, feeds: Feeds) -> tuple[list[Any], bool]:
        """Also whether the inputs are large enough for every pool and convolution."""
        values = list(self.open().run(None, feeds))
        count = len(values) - len(self._windows)
        fits = all(map(window_fits, self._windows.values(), values[count:]))
        return list(map(to_torch, values[:count])), fits

    def values(self, names: Sequence[str], feeds: Feeds) -> dict[str, Any]:
        """Intermediate values. Those inside subgraphs are out of reach."""
        proto, folder = self._proto()
        _inline_functions(proto, self.model)
        _seed_random_ops(proto)
        reachable = {name for node in proto.graph.node for name in node.output}
        names = [name for name in names if name in reachable]
        if not names:
            return {}
        declared = {output.name for output in proto.graph.output}
        for name in names:
            if name not in declared:
                proto.graph.output.add(name=name)
        values = map(to_torch, _session(proto, folder).run(names, feeds))
        return dict(zip(names, values, strict=True))

    def _proto(self) -> tuple[onnx.ModelProto, Path | None]:
        """A copy to edit, and the folder of its external data, which stays on disk."""
        if isinstance(self.source, onnx.ModelProto):
            proto = copy.deepcopy(self.source)
            trim(proto, DataFiles(None), self.model.options)
            return proto, None
        path = Path(self.source).absolute()
        proto, embedded = load_file(path)
        files, external = DataFiles(path, embedded), []
        trim(proto, files, self.model.options)
        for tensor in filter(files.holds, all_tensors(proto)):
            extent = files.locate(tensor, tensor.name, 0)
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                external.append((tensor, extent.path))
            else:
                tensor.ClearField("external_data")
                tensor.raw_data = extent.read().numpy().tobytes()
        if not external:
            return proto, None
        # onnxruntime refuses links that leave the folder, so give it the real files.
        folder = Path(os.path.commonpath([file.parent for _, file in external]))
        for tensor, file in external:
            for entry in tensor.external_data:
                if entry.key == "location":
                    entry.value = file.relative_to(folder).as_posix()
        return proto, folder


def to_torch(value: Any) -> Any:
    """A copy of one of onnxruntime's inputs or outputs."""
    if isinstance(value, list):
        return [to_torch(item) for item in value]
    return None if value is None else from_numpy(np.asarray(value))


def _unzip_scores(proto: onnx.ModelProto) -> None:
    """The module gives a ZipMap's scores as a matrix, so the oracle must too."""
    for node in proto.graph.node:
        if (node.domain, node.op_type) == ("ai.onnx.ml", "ZipMap"):
            node.op_type = "Scaler"  # unlike Identity, it needs no other opset
            del node.attribute[:]
            node.attribute.append(onnx.helper.make_attribute("offset", [0.0]))
            node.attribute.append(onnx.helper.make_attribute("scale", [1.0]))
    for value in (*proto.graph.output, *proto.graph.value_info):
        if value.type.sequence_type.elem_type.HasField("map_type"):
            value.ClearField("type")


def _multiply_in_floats(proto: onnx.ModelProto) -> None:
    """An `accuracy_level` lets onnxruntime round activations, as far as to int8."""
    for node in all_nodes(proto):
        for attribute in node.attribute:
            if (node.domain, attribute.name) == ("com.microsoft", "accuracy_level"):
                attribute.i = 0


def _session(proto: onnx.ModelProto, folder: Path | None) -> Session:
    _unzip_scores(proto)
    _multiply_in_floats(proto)
    blank_unused_rows(proto.graph)
    make_weights_unsigned(proto.graph)
    try:
        data = proto.SerializeToString()
    except (EncodeError, ValueError) as error:
        raise OracleError(
            "a ModelProto over 2 GB can't be given to onnxruntime; "
            "save it with external data, and pass its path"
        ) from error
    try:
        return Session(data, folder, torch.get_num_threads())
    except OracleError as error:
        if lacking := _LACKING.search(str(error)):
            raise OracleError(
                f"onnxruntime has no kernel for {lacking[lacking.lastindex or 0]}, so "
                "there is nothing to compare with. That says nothing about the "
                f"conversion\n{error}"
            ) from error
        # onnx is often a release ahead, and stamps every model with its newest format.
        newest = re.search(r"max supported IR version: (\d+)", str(error))
        if not newest or proto.ir_version <= int(newest[1]):
            raise
    proto.ir_version = int(newest[1])
    return _session(proto, folder)


def _seed_random_ops(proto: onnx.ModelProto) -> None:
    """So that values from several sessions belong together."""
    for index, node in enumerate(all_nodes(proto)):
        if not node.domain and onnx.defs.has(node.op_type):
            seed = onnx.defs.get_schema(node.op_type).attributes.get("seed")
            is_drawing = seed and (node.op_type != "Dropout" or len(node.input) == 3)
            if is_drawing and all(each.name != "seed" for each in node.attribute):
                value = index if node.op_type == "Dropout" else float(index)
                node.attribute.append(onnx.helper.make_attribute("seed", value))


def _inline_functions(proto: onnx.ModelProto, model: Model) -> None:
    """Spell out calls of local functions as the reader did, to reach their values."""
    inlined = [node for node in model.graph.nodes if node.calls]
    # The reader renames the values in a function's subgraphs, but not in their protos.
    if not inlined or any(node.graphs for node in inlined):
        return
    functions = {(function.domain, function.name) for function in proto.functions}
    nodes = [n for n in proto.graph.node if (n.domain, n.op_type) not in functions]
    defined = {name for node in nodes for name in node.output}
    defined.update(tensor.name for tensor in proto.graph.initializer)
    defined.update(tensor.values.name for tensor in proto.graph.sparse_initializer)
    for name, stored in model.graph.constants.items():
        if name not in defined:
            proto.graph.initializer.append(_tensor_proto(name, stored.read()))
    for node in model.graph.nodes:
        if defined.isdisjoint(filter(None, node.outputs)):
            nodes.append(node.to_proto())
            nodes[-1].input[:], nodes[-1].output[:] = node.inputs, node.outputs
    graph = onnx.GraphProto(node=nodes)
    proto.graph.ClearField("node")
    proto.graph.MergeFrom(graph)
    for domain, opset in {node.domain: node.opset for node in inlined}.items():
        if domain not in model.opsets:
            proto.opset_import.add(domain=domain, version=opset)


def _tensor_proto(name: str, tensor: torch.Tensor) -> onnx.TensorProto:
    data = tensor.contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()
    elem_type = ONNX_TYPES[tensor.dtype]
    return onnx.TensorProto(
        name=name, data_type=elem_type, dims=tensor.shape, raw_data=data
    )
