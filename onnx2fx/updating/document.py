"""The new version of the file, while it is edited. Large tensors stay on disk."""

import copy
import secrets
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import onnx
import torch
from onnx import AttributeProto as A
from onnx import TensorProto as T

from onnx2fx.errors import UsageError
from onnx2fx.options import Options
from onnx2fx.output.chunks import as_bytes
from onnx2fx.reader import Source as ModelSource
from onnx2fx.reader import parse, tensors
from onnx2fx.reader.dtypes import NARROW
from onnx2fx.reader.extent import Extent
from onnx2fx.reader.external import DataFiles
from onnx2fx.reader.formats import load_file
from onnx2fx.reader.model import Model, Node
from onnx2fx.reader.protos import all_nodes
from onnx2fx.reader.recipes import Source
from onnx2fx.reader.trim import names
from onnx2fx.reader.wire import field_of
from onnx2fx.updating.functions import PrivateFunctions

Home = T | A
_DATA = "raw_data float_data int32_data int64_data double_data uint64_data".split()


class Document:
    """The reader gets a copy, whose doc strings are tags that lead back here."""

    def __init__(self, source: ModelSource) -> None:
        self.embedded: dict[str, Extent] = {}
        self.path: Path | None = None
        if isinstance(source, onnx.ModelProto):
            self.proto = copy.deepcopy(source)
        elif isinstance(source, str) or hasattr(source, "__fspath__"):
            self.path = Path(source).absolute()
            self.proto, self.embedded = load_file(Path(source))
        else:
            raise UsageError(
                "the source must be a path or an onnx.ModelProto, "
                f"not {type(source).__name__}"
            )
        self.files = DataFiles(self.path, self.embedded)
        self.prefix = secrets.token_hex(8)
        self.functions = PrivateFunctions(self.proto, self.prefix)
        self.fields = {key: field_of(extent) for key, extent in self.embedded.items()}
        # For each stand-in location of an external tensor, its entries in the source.
        self.entries: dict[str, dict[str, str]] = {}
        self._tagged: dict[str, Home | onnx.NodeProto] = {}

    def read(self, options: Options) -> Model:
        tagged = copy.deepcopy(self.proto)
        for own, twin in zip(_messages(self.proto), _messages(tagged), strict=True):
            twin.doc_string = f"{self.prefix}{len(self._tagged)}"
            self._tagged[twin.doc_string] = own
        return parse(tagged, self.files, options)

    def home(self, source: Source) -> Home | None:
        """None for a tensor that the file doesn't hold, such as a fixed input."""
        found = source.home and self._tagged.get(source.home.doc_string)
        return found if isinstance(found, Home) else None

    def node(self, node: Node) -> onnx.NodeProto | None:
        found = node.proto and self._tagged.get(node.proto.doc_string)
        return found if isinstance(found, onnx.NodeProto) else None

    def tensors(self) -> Iterator[T]:
        return (each for each in _messages(self.proto) if isinstance(each, T))

    def is_on_disk(self, home: Home) -> bool:
        return isinstance(home, T) and self.files.holds(home)

    def external_entries(self, tensor: T) -> dict[str, str]:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        return self.entries.get(entries.get("location", ""), entries)

    def point(self, tensor: T, extent: Extent, shape: tuple[int, ...]) -> Source:
        """Give a tensor that is on disk other bytes there."""
        key, entries = (
            f"{self.prefix}:{len(self.embedded)}",
            self.external_entries(tensor),
        )
        self.embedded[key] = extent
        self.fields[key] = self.fields.get(entries["location"], 0)
        self.entries[key] = {k: v for k, v in entries.items() if k != "checksum"}
        tensor.ClearField("external_data")
        tensor.external_data.add(key="location", value=key)
        tensor.dims[:] = shape
        source = tensors.dense(tensor, tensor.name, self.files).recipe
        assert isinstance(source, Source)
        return source

    def fill(self, home: Home, values: torch.Tensor) -> None:
        """Give other values to a tensor that is in the protobuf itself."""
        if isinstance(home, A):
            items = values.flatten().tolist()
            if home.HasField("f") or home.HasField("i"):
                setattr(home, "f" if home.HasField("f") else "i", *items)
            else:
                (home.floats or home.ints)[:] = items
            return
        home = self._dense(home)
        listed = bool(home.float_data) and home.data_type == T.FLOAT
        for field in _DATA:
            home.ClearField(field)
        home.dims[:] = values.shape
        if listed:
            home.float_data.extend(values.flatten().tolist())
        else:
            home.raw_data = bytes(encoded(values, home.data_type))

    def twin(self, home: Home, source: Source) -> T:
        """A tensor of the same type and storage, which isn't in the graph yet."""
        if isinstance(home, A):
            return onnx.numpy_helper.from_array(source.read().numpy())
        twin = T(data_type=home.data_type, dims=source.shape)
        if self.is_on_disk(home):
            twin.CopyFrom(home)
        return twin

    def add(self, tensor: T, hint: str, readers: list[tuple[Node, int]]) -> None:
        """Put `tensor` where these operands can see it, and have them read it."""
        graphs = list(names.nested(self.proto.graph))
        taken = {name for graph in graphs for name in names.defined(graph)}
        taken.update(name for node in all_nodes(self.proto) for name in node.output)
        tensor.name = names.fresh(hint, taken)
        scopes: list[onnx.FunctionProto | None] = []
        for reader, slot in readers:
            node = self.node(reader)
            assert node
            node.input[slot] = tensor.name
            scope = self.functions.around(node)
            if not any(scope is each for each in scopes):
                scopes.append(scope)
        for scope in scopes:
            if scope:
                node = onnx.helper.make_node(
                    "Constant", [], [tensor.name], value=tensor
                )
                scope.node.insert(0, node)
                continue
            self.proto.graph.initializer.append(tensor)
            if self.proto.ir_version < 4:  # then, every initializer was an input too
                info = onnx.helper.make_tensor_value_info
                self.proto.graph.input.append(
                    info(tensor.name, tensor.data_type, tensor.dims)
                )

    def _dense(self, tensor: T) -> T:
        """A trained tensor is no longer sparse."""
        graphs = [self.proto.graph]
        for node in all_nodes(self.proto) if self._has_sparse else ():
            graphs += names.subgraphs(node)
            for each in node.attribute:
                if (
                    each.HasField("sparse_tensor")
                    and each.sparse_tensor.values is tensor
                ):
                    each.name, each.type, each.t.data_type = (
                        "value",
                        A.TENSOR,
                        tensor.data_type,
                    )
                    each.ClearField("sparse_tensor")
                    return each.t
        for graph in graphs:
            for index, sparse in enumerate(graph.sparse_initializer):
                if sparse.values is tensor:
                    del graph.sparse_initializer[index]
                    return graph.initializer.add(
                        name=tensor.name, data_type=tensor.data_type
                    )
        return tensor

    @cached_property
    def _has_sparse(self) -> bool:
        return bool(self.proto.graph.sparse_initializer) or any(
            each.HasField("sparse_tensor") or each.g.sparse_initializer
            for each in _messages(self.proto)
            if isinstance(each, A)
        )


def encoded(values: torch.Tensor, elem_type: int) -> memoryview:
    """The bytes that ONNX stores."""
    if elem_type not in NARROW:
        return as_bytes(values).numpy().data
    array = values.numpy().astype(onnx.helper.tensor_dtype_to_np_dtype(elem_type))
    return memoryview(onnx.numpy_helper.from_array(array).raw_data)


def _messages(proto: onnx.ModelProto) -> Iterator[Home | onnx.NodeProto]:
    attributes = [a for function in proto.functions for a in function.attribute_proto]
    graphs = [proto.graph]
    for node in all_nodes(proto):
        yield node
        attributes += node.attribute
    for attribute in attributes:
        yield attribute
        yield from [attribute.t] * attribute.HasField("t")
        yield from attribute.tensors
        if attribute.HasField("sparse_tensor"):
            yield from (attribute.sparse_tensor.values, attribute.sparse_tensor.indices)
        graphs += [attribute.g] * attribute.HasField("g")
    for graph in graphs:
        yield from graph.initializer
        for sparse in graph.sparse_initializer:
            yield from (sparse.values, sparse.indices)
