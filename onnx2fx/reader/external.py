"""Finds the bytes of tensors that are not in the parsed protobuf."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath

import onnx

from onnx2fx.errors import InvalidModelError
from onnx2fx.reader.extent import Extent
from onnx2fx.reader.formats import LFS_POINTER

_SHARED_STORE_MARKER = ".huggingface-shared-blobs"


@dataclass
class DataFiles:
    """Checks locations without keeping any file open."""

    model: Path | None
    # Tensors left in the model's own file, by the location that stands in for them.
    embedded: Mapping[str, Extent] = field(default_factory=dict)
    # What has been located in other files so far, in order.
    used: list[Extent] = field(default_factory=list)
    _found: dict[bytes, tuple[Path, int]] = field(default_factory=dict)

    def holds(self, proto: onnx.TensorProto) -> bool:
        if proto.data_location == onnx.TensorProto.EXTERNAL:
            # A proto that is marked for saving still has its bytes.
            return self.model is not None or not proto.HasField("raw_data")
        return any(entry.value in self.embedded for entry in proto.external_data)

    def locate(self, proto: onnx.TensorProto, name: str, length: int) -> Extent:
        """Where `proto` keeps its `length` bytes, checked against the file's size."""
        entries = {entry.key: entry.value for entry in proto.external_data}
        location = entries.get("location", "")
        if location in self.embedded:
            return self.embedded[location]
        offset = _number(entries, "offset", name)
        # As in onnxruntime, a length of 0 is one that isn't given.
        length = _number(entries, "length", name) or length
        path, size = self._find(location, name)
        if offset + length > size:
            raise InvalidModelError(
                f"data file {location!r} is too short: it has {size:,} bytes, but "
                f"tensor {name!r} ends at {offset + length:,}; "
                "download or copy it again"
            )
        self.used.append(Extent(path, offset, length))
        return self.used[-1]

    def _find(self, location: str | bytes, name: str) -> tuple[Path, int]:
        """The file and its size. protobuf gives bytes where text isn't UTF-8."""
        if self.model is None:
            raise InvalidModelError(
                f"tensor {name!r} is stored in {location!r}; "
                "pass the model's path, so that this file can be found"
            )
        raw = location.encode() if isinstance(location, str) else location
        if not raw or b"\0" in raw:
            raise InvalidModelError(
                f"tensor {name!r} has the invalid data location {location!r}; "
                "export the model again"
            )
        if raw not in self._found:
            try:
                path = _resolve(self.model, os.fsdecode(raw), repr(location))
                with path.open("rb") as file:
                    head = file.read(len(LFS_POINTER))
                self._found[raw] = path, path.stat().st_size
            except OSError as error:
                raise InvalidModelError(
                    f"can't read data file {location!r} ({error.strerror}); "
                    "check its path and permissions"
                ) from error
            if head == LFS_POINTER:
                raise InvalidModelError(
                    f"data file {location!r} is a Git LFS pointer; "
                    "run `git lfs pull` to fetch it"
                )
        return self._found[raw]


def _resolve(model: Path, location: str, shown: str) -> Path:
    outside = InvalidModelError(
        f"data file {shown} is outside the model's folder; "
        "the data must be in that folder or below it, under a relative location"
    )
    relative = Path(os.path.normpath(location.replace("\\", "/")))
    if PureWindowsPath(location).anchor or relative.parts[:1] == ("..",):
        raise outside
    # The Hugging Face cache links both the model and its data into one folder.
    folders = _real(model.parent), _real(model).parent
    allowed = [*folders, *_cache_folders(model)]
    for folder in folders:
        path = _real(folder / relative)
        if not any(map(path.is_relative_to, allowed)):
            raise outside
        if path.is_file():
            return path
    raise InvalidModelError(
        f"data file {shown} is missing; download or copy it into the model's folder"
    )


def _cache_folders(model: Path) -> list[Path]:
    """Newer caches link some of `REPO/blobs` on, into a store that all repos share."""
    if not model.is_symlink():
        return []
    blobs = _real((model.parent / model.readlink()).parent)
    store = _real(blobs.parent.parent / "blobs")
    is_cache = blobs.name == "blobs" and os.path.isfile(store / _SHARED_STORE_MARKER)
    return [blobs, store] if is_cache else []


def _real(path: Path) -> Path:
    """`Path.resolve` raises for a loop of links, where this finds no file."""
    return Path(os.path.realpath(path))


def _number(entries: Mapping[str, str], key: str, name: str) -> int:
    value = entries.get(key) or "0"
    if not (value.isascii() and value.isdigit() and len(value) <= 20):
        raise InvalidModelError(
            f"tensor {name!r} has the invalid data {key} {value!r}; "
            "export the model again"
        )
    return int(value)
