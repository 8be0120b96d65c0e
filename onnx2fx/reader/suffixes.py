"""Takes out of a weight's name what an exporter has added to the checkpoint's key."""

import re

from onnx2fx.reader.model import Graph

# The idioms of onnxruntime-genai's builder, each with the key that it stands for.
_IDIOMS = (
    (re.compile(r"(.+)\.(?:MatMul|MatMulNBits|Add)(\.\w+)"), r"\1\2"),
    (re.compile(r"(.+_norm)\.layernorm(\.\w+)"), r"\1\2"),
    (re.compile(r"(.+)\.layers\.\d+\.final_norm_layernorm(\.\w+)"), r"\1.norm\2"),
)
_MAX_LENGTH = 200


def drop_suffixes(graph: Graph) -> None:
    """`q_proj.MatMul.weight` is `q_proj.weight`, unless `MatMul` is a module."""
    tensors = [data for each in graph.walk() for data in each.constants.values()]
    modules = {node.module[1:].replace("/", ".") for node in graph.all_nodes()}
    taken = {data.name for data in tensors}
    for data in tensors:
        for pattern, plain in _IDIOMS if len(data.name) < _MAX_LENGTH else ():
            if not (match := pattern.fullmatch(data.name)):
                continue
            name, holder = match.expand(plain), data.name.rpartition(".")[0]
            is_moved = name.rpartition(".")[0] != match[1]
            is_suffix = match[1] in modules and holder not in modules
            if (is_moved or is_suffix) and name not in taken:
                data.former, data.name = data.name, name
                taken.add(name)
