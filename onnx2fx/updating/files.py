"""Writes the new file and its data, which appear whole or not at all."""

import itertools
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from typing import BinaryIO

import torch
from onnx import TensorProto as T

from onnx2fx.errors import OutputError, UnsupportedError
from onnx2fx.output.staging import hidden, locked, put_in_place
from onnx2fx.reader.extent import Extent
from onnx2fx.reader.recipes import Source
from onnx2fx.reader.tensors import byte_count
from onnx2fx.reader.wire import Block, length_of, with_weights
from onnx2fx.updating.document import Document, Home, encoded

_CHUNK = 2**22
_WIDEST_ALIGNMENT = 2**16  # what mapping a file needs on Windows
_PROTOBUF_LIMIT = 2**31


class Files:
    """They are written into a hidden folder, under their final names."""

    def __init__(
        self, document: Document, out: Path, inputs: Iterable[Path], force: bool
    ) -> None:
        _refuse_folder(out)
        self.document, self.out, self.force = document, out, force
        self.folder = hidden(out, "partial")
        self.model = self.folder / out.name
        self._spool = self.folder / f"{out.name}.embedded"
        self._inputs = {p for p in (*inputs, document.path) if p and p.exists()}
        self._names: dict[str, str] = {}  # of the data files, by their old locations
        for tensor in filter(self._is_external, document.tensors()):
            self._inputs.add(document.files.locate(tensor, tensor.name, 0).path)
            location = document.external_entries(tensor)["location"]
            self._names[location] = self._data_name(location)
        self.data = [out.with_name(n) for n in dict.fromkeys(self._names.values())]
        self.check_outputs()

    def _is_external(self, tensor: T) -> bool:
        return tensor.data_location == T.EXTERNAL and self.document.is_on_disk(tensor)

    def _data_name(self, location: str) -> str:
        """`model.onnx_data` goes with `model.onnx`, and loaders may count on that."""
        old, name = self.document.path, PureWindowsPath(os.fsdecode(location)).name
        assert old
        for before, after in (
            (old.name, self.out.name),
            (f"{old.stem}.", f"{self.out.stem}."),
        ):
            new = after + name.removeprefix(before)
            if name.startswith(before) and new != self.out.name:
                return new
        return f"{self.out.name}.data"

    def check_outputs(self) -> None:
        for path in filter(os.path.lexists, (self.out, *self.data)):
            _refuse_folder(path)
            if path.exists() and any(map(path.samefile, self._inputs)):
                raise OutputError(f"{path} is one of the inputs; write elsewhere")
            if not self.force:
                raise OutputError(
                    f"{path} exists; move it away, or overwrite it with --force "
                    "(force=True in Python)"
                )

    @contextmanager
    def staged(self) -> Iterator[None]:
        """The files take their places if the block ends without an error."""
        try:
            with locked(self.out):
                shutil.rmtree(self.folder, ignore_errors=True)  # of a killed process
                self.folder.mkdir()
                try:
                    yield
                    self._commit()
                finally:
                    shutil.rmtree(self.folder, ignore_errors=True)
        except OSError as error:
            raise OutputError(
                f"can't write {self.out} ({error.strerror or error}); "
                "check the folder's path, permissions and free space"
            ) from error

    def _commit(self) -> None:
        self.check_outputs()
        new = {path: self.folder / path.name for path in (*self.data, self.out)}
        put_in_place(new, self.folder / f"{self.out.name}.old")

    def allot(self, tensor: T, length: int) -> Extent:
        """Room for the data of a tensor that is on disk."""
        path, alignment = self._spool, 1
        if self._is_external(tensor):
            entries = self.document.external_entries(tensor)
            path = self.folder / self._names[entries["location"]]
            offset = int(entries.get("offset") or 0) | _WIDEST_ALIGNMENT
            alignment = offset & -offset
        with path.open("ab") as file:
            start = file.tell() + -file.tell() % alignment
            file.truncate(start + length)
        return Extent(path, start, length)

    def copy(self, tensor: T, old: Extent) -> Extent:
        new = self.allot(tensor, old.length)
        with new.path.open("r+b") as file:
            file.seek(new.offset)
            _write(file, old)
        return new

    def put(self, home: Home, values: torch.Tensor) -> Source:
        """Replace a tensor's values. The result reads them."""
        shape = tuple(values.shape)
        if isinstance(home, T) and self.document.is_on_disk(home):
            data = encoded(values, home.data_type)
            extent = self.allot(home, data.nbytes)
            with extent.path.open("r+b") as file:
                file.seek(extent.offset)
                file.write(data)
            return self.document.point(home, extent, shape)
        self.document.fill(home, values)
        return Source(values.dtype, shape, home.name, lambda: values)

    def write(self) -> int:
        """Returns the bytes in all the files."""
        document, blocks = self.document, dict[str, Block]()
        document.functions.join()
        held = filter(document.is_on_disk, document.tensors())
        located = [(tensor, self._extent(tensor)) for tensor in held]
        copies: dict[Extent, Extent] = {}
        for tensor, extent in sorted(located, key=lambda pair: pair[1].offset):
            if self._is_external(tensor):
                if extent.path.parent != self.folder:
                    copies[extent] = copies.get(extent) or self.copy(tensor, extent)
                self._refer(tensor, copies.get(extent, extent))
            else:
                [entry], key = tensor.external_data, f"{document.prefix}={len(blocks)}"
                blocks[key], entry.value = (document.fields[entry.value], extent), key
        pieces = with_weights(document.proto, blocks, document.prefix)
        if length_of(pieces) >= _PROTOBUF_LIMIT:
            raise UnsupportedError(
                "the new file would pass protobuf's limit of 2 GB; "
                "save the source with external data first"
            )
        with self.model.open("xb") as file:
            for piece in pieces:
                _write(file, piece)
        return sum(
            (self.folder / p.name).stat().st_size for p in (self.out, *self.data)
        )

    def _extent(self, tensor: T) -> Extent:
        return self.document.files.locate(tensor, tensor.name, byte_count(tensor))

    def _refer(self, tensor: T, extent: Extent) -> None:
        entries = {
            **self.document.external_entries(tensor),
            "location": extent.path.name,
        }
        for key, number in ("offset", extent.offset), ("length", extent.length):
            if number or key in entries:
                entries[key] = str(number)
        tensor.ClearField("external_data")
        for key, value in entries.items():
            tensor.external_data.add(key=key, value=value)


def _refuse_folder(path: Path) -> None:
    if path.is_dir():
        raise OutputError(f"{path} is a folder; name the file to write")


def _write(file: BinaryIO, piece: bytes | Extent) -> None:
    if isinstance(piece, bytes):
        file.write(piece)
    else:
        buffer = memoryview(bytearray(min(_CHUNK, piece.length)))
        file.writelines(piece.chunks(itertools.repeat(buffer)))
