"""How the generated file reads its weights."""

import ast
from collections.abc import Sequence

from onnx2fx.emit.syntax import constant

_TABLES = """\
path = Path(__file__).with_suffix(".safetensors")  # It has the fixed tables.
for name, table in self.named_buffers():
    if name.split(".")[-1] in tables and path.exists() and not table.is_meta:
        table.copy_(load_file(path)[name])
"""

_STRICT = '''\
def load(
    weights: str | Path | None = None,
    *,
    device: str | torch.device | None = None,
    dtype: torch.dtype | None = None,
) -> Model:
    """Build the model, with the weights beside this file by default, in eval mode."""
    with torch.device("meta"):
        model = Model()
    state = load_file(weights or Path(__file__).with_suffix(".safetensors"))
    if weights:  # The file is mapped, and a checkpoint may be overwritten while in use.
        state = {name: tensor.clone() for name, tensor in state.items()}
    model.load_state_dict(state, assign=True)
    return model.to(device=device, dtype=dtype).eval()
'''

_RESIZING = '''\
def load(
    weights: str | Path | None = None,
    *,
    device: str | torch.device | None = None,
    dtype: torch.dtype | None = None,
    **sizes: int,
) -> Model:
    """Build the model, with the weights beside this file by default, in eval mode."""
    with torch.device("cpu" if sizes else "meta"):
        model = Model(**sizes)
    state = load_file(weights or Path(__file__).with_suffix(".safetensors"))
    if weights:  # The file is mapped, and a checkpoint may be overwritten while in use.
        state = {name: tensor.clone() for name, tensor in state.items()}
    if sizes:
        shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
        state = {name: t for name, t in state.items() if t.shape == shapes.get(name)}
    if new := model.load_state_dict(state, strict=not sizes, assign=True).missing_keys:
        warnings.warn(f"Newly initialised: {', '.join(new)}", stacklevel=2)
    return model.to(device=device, dtype=dtype).eval()
'''


def load_source(has_sizes: bool) -> str:
    return _RESIZING if has_sizes else _STRICT


def table_reading(names: Sequence[str]) -> list[ast.stmt]:
    """The end of `Model.__init__`. Training can't find a fixed table's numbers."""
    listed = ast.Assign([ast.Name("tables")], constant(list(names)))
    return [listed, *(ast.Expr(ast.Name(line)) for line in _TABLES.splitlines())]
