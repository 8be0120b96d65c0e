"""The text that a model carries about itself, such as class names or a licence."""

import onnx

from onnx2fx.reader.attributes import text


def read_metadata(proto: onnx.ModelProto) -> dict[str, str]:
    return {text(entry.key): text(entry.value) for entry in proto.metadata_props}
