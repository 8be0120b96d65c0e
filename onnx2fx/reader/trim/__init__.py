"""`--fix` and `--cut`: edits of the protobuf, so that what they drop isn't parsed."""

from dataclasses import dataclass

import onnx

from onnx2fx.options import Options
from onnx2fx.reader.attributes import text
from onnx2fx.reader.external import DataFiles
from onnx2fx.reader.trim.branches import take_decided_branches
from onnx2fx.reader.trim.cuts import drop_unneeded, set_outputs
from onnx2fx.reader.trim.inputs import fix_inputs


@dataclass(frozen=True)
class Trimmed:
    fixed: list[str]  # the initializers that hold what the user gave
    dropped: frozenset[str]  # the file's inputs that are inputs no more


def trim(proto: onnx.ModelProto, files: DataFiles, options: Options) -> Trimmed:
    """Edits `proto`, unless neither option is set."""
    if not (options.fix or options.cut) or not proto.HasField("graph"):
        return Trimmed([], frozenset())
    graph = proto.graph
    before = {text(value.name) for value in graph.input}
    fixed = fix_inputs(graph, options.fix)
    take_decided_branches(proto, files, fixed)
    if options.cut:
        set_outputs(graph, options.cut)
    drop_unneeded(graph, inputs=bool(options.cut))
    return Trimmed(fixed, frozenset(before - {text(v.name) for v in graph.input}))
