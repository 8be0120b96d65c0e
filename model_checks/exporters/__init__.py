"""Networks that other frameworks export, each in an environment with no torch.

A function here writes the ONNX file at a path, and returns samples of its one input.
`toolkit/elsewhere.py` calls it.
"""
