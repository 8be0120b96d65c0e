"""Finds the bytes of tensors that are not in the parsed protobuf."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import onnx

from onnx2fx.errors import InvalidModelError
from onnx2fx.reader.stored import Extent


@dataclass
class DataFiles:
    model: Path | None
    # Tensors left in the model's own file, by the location that stands in for them.
    embedded: Mapping[str, Extent] = field(default_factory=dict)

    def holds(self, proto: onnx.TensorProto) -> bool:
        return proto.data_location == onnx.TensorProto.EXTERNAL or any(
            entry.value in self.embedded for entry in proto.external_data
        )

    def locate(self, proto: onnx.TensorProto, name: str, length: int) -> Extent:
        """Where `proto` keeps its `length` bytes, checked against the file's size."""
        entries = {entry.key: entry.value for entry in proto.external_data}
        location = entries.get("location", "")
        if location in self.embedded:
            extent = self.embedded[location]
        else:
            offset = int(entries.get("offset", 0))
            path = self._resolve(location, name)
            extent = Extent(path, offset, int(entries.get("length", length)))
            if not 0 <= offset <= path.stat().st_size - extent.length:
                raise InvalidModelError(
                    f"data file {location!r} is too short for tensor {name!r}"
                )
        if extent.length != length:
            raise InvalidModelError(
                f"tensor {name!r} has {extent.length} bytes, "
                f"but its shape {list(proto.dims)} needs {length}"
            )
        return extent

    def _resolve(self, location: str, name: str) -> Path:
        if self.model is None:
            raise InvalidModelError(
                f"tensor {name!r} is stored in {location!r}; "
                "pass the model's path, so that this file can be found"
            )
        path = (self.model.parent / location.replace("\\", "/")).resolve()
        # The Hugging Face cache links both the model and its data into one folder.
        folders = self.model.parent.resolve(), self.model.resolve().parent
        if not any(path.is_relative_to(folder) for folder in folders):
            raise InvalidModelError(
                f"data file {location!r} is outside the model's folder"
            )
        if not path.is_file():
            raise InvalidModelError(f"data file {location!r} is missing")
        return path
