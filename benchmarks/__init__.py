"""Times generated code, and conversion itself, against other engines.

Run `python -m benchmarks --help`. The method is in docs/performance.md.
"""
