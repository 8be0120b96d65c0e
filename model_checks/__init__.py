"""Converts real models, and compares the printed files with onnxruntime.

    families/   the recipes, one short function per model
    toolkit/    what recipes share: downloading, exporting and sample inputs

Run `python -m model_checks --help`.
"""
