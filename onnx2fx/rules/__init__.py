"""Stage 3: rewrites that simplify the FX graph and fuse its idioms."""

from onnx2fx.graph.program import Program
from onnx2fx.options import Options


def rewrite(program: Program, options: Options) -> None:
    pass
