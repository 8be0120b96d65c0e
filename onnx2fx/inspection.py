"""Describes an ONNX file. Only its tree of modules needs its weights."""

import math
from collections import Counter
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import onnx
from onnx import TensorProto

from onnx2fx.errors import Error, InvalidModelError
from onnx2fx.ir.info import Info
from onnx2fx.ir.types import declared_info, to_proto
from onnx2fx.lower.support import Unsupported, unsupported_ops
from onnx2fx.lower.value_types import value_types
from onnx2fx.reader.attributes import text
from onnx2fx.reader.defaults import optional_inputs
from onnx2fx.reader.extent import Extent
from onnx2fx.reader.external import DataFiles
from onnx2fx.reader.formats import load_file
from onnx2fx.reader.limits import MAX_RANK
from onnx2fx.reader.metadata import read_metadata
from onnx2fx.reader.model import Model
from onnx2fx.reader.parse import parse_model
from onnx2fx.reader.protos import all_nodes, all_tensors
from onnx2fx.tree import Branch, module_tree

_NOT_WEIGHTS = (TensorProto.INT64, TensorProto.BOOL, TensorProto.STRING)


@dataclass(frozen=True)
class Value:
    name: str
    type: str
    shape: list[int | str] | None  # None is an unknown rank


@dataclass(frozen=True)
class Result(Value):
    """A value that a node computes."""

    op: str


@dataclass(frozen=True)
class DataFile:
    location: str
    bytes: int | None  # None if it can't be used


@dataclass(frozen=True)
class Summary:
    producer: str
    ir_version: int
    opsets: dict[str, int]
    inputs: list[Value]
    optional_inputs: list[Value]  # those with a default
    outputs: list[Value]
    metadata: dict[str, str]
    parameters: int  # the numbers in stored tensors, less scalars, shapes and masks
    external_files: list[DataFile]
    nodes: int
    ops: dict[str, int]
    unsupported: list[Unsupported]
    problems: list[str]  # anything else that would stop a conversion
    tree: Branch | None = None  # if it was asked for, and the model converts
    values: list[Result] | None = None  # if they were asked for

    def to_json(self) -> dict[str, Any]:
        return {key: fact for key, fact in asdict(self).items() if fact is not None}


class _LenientFiles(DataFiles):
    """Notes a missing or short data file, where converting would stop at it."""

    def __init__(self, model: Path, embedded: dict[str, Extent]) -> None:
        super().__init__(model, embedded)
        self.sizes: dict[str, int | None] = {}
        self.problems: dict[str, str] = {}

    def locate(self, proto: TensorProto, name: str, length: int) -> Extent:
        location = {e.key: text(e.value) for e in proto.external_data}.get(
            "location", ""
        )
        try:
            extent = super().locate(proto, name, length)
        except InvalidModelError as error:
            self.problems.setdefault(location, str(error))
            self.sizes.setdefault(location, None)
            return Extent(Path(), 0, length)
        self.sizes[location] = self.sizes.get(location) or extent.path.stat().st_size
        return extent


def inspect(path: Path, tree: bool = False, values: bool = False) -> Summary:
    proto, embedded = load_file(path)
    if not proto.HasField("graph"):
        raise InvalidModelError("not an ONNX model: it has no graph")
    files = _LenientFiles(path.absolute(), embedded)
    problems, unsupported, optional = [], [], set()
    modules, types = None, {}
    ops = [(text(node.domain), text(node.op_type)) for node in all_nodes(proto)]
    try:
        model = parse_model(proto, files)
        ops = [(node.domain, node.op) for node in model.graph.all_nodes()]
        optional = {port.name for port in optional_inputs(model)}
        unsupported, problems = unsupported_ops(model), _input_problems(model)
        types = value_types(model.graph) if values else {}
        if tree and not (unsupported or problems or files.problems):
            modules = module_tree(model)
    except Error as error:
        problems.append(str(error))
    names = [".".join(filter(None, op)) for op in ops if op != ("", "Constant")]
    stored = {tensor.name for tensor in proto.graph.initializer}
    stored |= {tensor.values.name for tensor in proto.graph.sparse_initializer}
    return Summary(
        producer=f"{text(proto.producer_name)} {text(proto.producer_version)}".strip(),
        ir_version=proto.ir_version,
        opsets={
            text(each.domain) or "ai.onnx": each.version for each in proto.opset_import
        },
        inputs=[_value(v) for v in proto.graph.input if v.name not in stored],
        optional_inputs=[_value(v) for v in proto.graph.input if v.name in optional],
        outputs=[_value(v) for v in proto.graph.output],
        metadata=read_metadata(proto),
        parameters=sum(
            count
            for tensor in all_tensors(proto)
            if len(tensor.dims) <= MAX_RANK
            and (count := math.prod(tensor.dims)) > 1
            and tensor.data_type not in _NOT_WEIGHTS
        ),
        external_files=[
            DataFile(*item) for item in files.sizes.items() if item[0] not in embedded
        ],
        nodes=len(names),
        ops=dict(Counter(sorted(names)).most_common()),
        unsupported=unsupported,
        problems=[*problems, *files.problems.values()],
        tree=modules,
        values=_results(proto.graph, types) if values else None,
    )


def _results(graph: onnx.GraphProto, types: dict[str, Info]) -> list[Result]:
    """What `--cut` can return. The file's own types fill in where lowering has none."""
    declared = {value.name: value.type for value in (*graph.value_info, *graph.output)}
    results = []
    for node in graph.node:
        for name in filter(None, node.output) if node.op_type != "Constant" else ():
            kind = declared.get(name)
            if (known := types.get(name)) and known.dtype:
                kind = to_proto(known, lambda size: size.name or "")
            value = _value(onnx.ValueInfoProto(name=text(name), type=kind))
            results.append(Result(**vars(value), op=text(node.op_type)))
    return results


def _input_problems(model: Model) -> list[str]:
    problems = []
    for port in model.graph.inputs:
        try:
            declared_info(port)
        except Error as error:
            problems.append(str(error))
    return problems


def _value(value: onnx.ValueInfoProto) -> Value:
    proto, template = value.type, "{}"
    while (kind := proto.WhichOneof("value")) in ("sequence_type", "optional_type"):
        template = template.format(f"{str(kind).removesuffix('_type')}({{}})")
        proto = getattr(proto, str(kind)).elem_type
    tensor = proto.tensor_type
    name = str(kind or "unknown").removesuffix("_type")
    if tensor.elem_type and tensor.elem_type in TensorProto.DataType.values():
        name = TensorProto.DataType.Name(tensor.elem_type).lower()
        name = {"float": "float32", "double": "float64"}.get(name, name)
    shape = [
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        else text(dim.dim_param) or "?"
        for dim in tensor.shape.dim
    ]
    return Value(
        text(value.name),
        template.format(name),
        shape if tensor.HasField("shape") else None,
    )
