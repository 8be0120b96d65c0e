"""The last stage: the generated files are written, or imported in place."""
