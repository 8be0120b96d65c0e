"""The stamps by which a rerun tells current, stale and edited files apart.

This is a stored format, described in docs/large-models.md: what was written once must
stay readable. Entries may be added; any other change needs a new format number.

Each of the two files carries a hash of itself, so either can be recognised alone. The
hash guards against accidents, and is chosen to be much faster than a disk.
"""

import os
import re
from collections.abc import Mapping
from pathlib import Path

import xxhash

from onnx2fx.errors import OutputError, UsageError
from onnx2fx.options import Options

new_hash = xxhash.xxh3_128

BLANK = b"0" * 32  # stands for a file's own hash while that is computed
WEIGHTS_PREFIX = b'{"__metadata__":{"onnx2fx":"1:'
WEIGHTS_HASH_OFFSET = 8 + len(WEIGHTS_PREFIX)

_FORMAT = "1"
_HEADING = b"# onnx2fx stamp "
_CHUNK = 2**20


def stamped(code: str, entries: Mapping[str, str]) -> bytes:
    """`code`, followed by `entries` and a hash of both."""
    lines = "".join(f"# {key}: {value}\n" for key, value in entries.items())
    text = f"{code}\n\n{_HEADING.decode()}{_FORMAT}\n{lines}# code: ".encode()
    return text + new_hash(text).hexdigest().encode() + b"\n"


def module_entries(path: Path) -> dict[str, str]:
    """The stamp of a module that is just as it was written. Raises for any other."""
    # Git and editors on Windows change line endings unasked.
    data = path.read_bytes().replace(b"\r\n", b"\n")
    _, heading, block = data.rpartition(b"\n" + _HEADING)
    if not heading:
        raise _refusal(path, "was not written by onnx2fx, or has lost its stamp")
    version, _, lines = block.decode(errors="replace").partition("\n")
    if version.isdecimal() and version != _FORMAT:
        raise _refusal(path, "was written by a newer onnx2fx")
    if data[-33:] != new_hash(data[:-33]).hexdigest().encode() + b"\n":
        raise _refusal(path, "has been edited since it was generated")
    return dict(re.findall(r"^# (\w+): (.*)$", lines, re.MULTILINE))


def stamped_options(module: str | os.PathLike[str]) -> Options:
    """The options that a module was generated with, even if it has been edited."""
    if not os.path.isfile(module):
        raise UsageError(f"there is no file {os.fspath(module)}")
    return Options.of_stamp(Path(module).read_text("utf-8", errors="replace"))


def weights_hash(path: Path) -> str:
    """The hash of weights that are just as they were written. Raises for any other."""
    with path.open("rb") as file:
        head, claimed = file.read(WEIGHTS_HASH_OFFSET), file.read(len(BLANK))
        if head[8:] != WEIGHTS_PREFIX:
            raise _refusal(path, "holds fine-tuned weights, or others from elsewhere")
        digest, buffer = new_hash(head + BLANK), memoryview(bytearray(_CHUNK))
        while size := file.readinto(buffer):
            digest.update(buffer[:size])
    if digest.hexdigest().encode() != claimed:
        raise _refusal(path, "has been changed since it was generated")
    return digest.hexdigest()


def _refusal(path: Path, reason: str) -> OutputError:
    return OutputError(
        f"{path} {reason}; move it away, or overwrite it with --force "
        "(force=True in Python)"
    )
