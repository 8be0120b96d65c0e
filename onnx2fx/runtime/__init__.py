"""Helpers that are printed into a generated file when it uses them.

Each is an ordinary function or layer class that may use `torch`, `F`, `nn`, `Tensor`,
the standard library and other helpers, and nothing else. Names must be unique across
this package.
"""
