import torch


def is_recording() -> bool:
    """Whether the call is being exported or traced, perhaps to run elsewhere."""
    return torch.compiler.is_exporting() or torch.jit.is_tracing()
