"""The cases of onnx's suite that don't pass. The lists are exact: a pass fails too."""

# Conversion must refuse these, and the error must give this reason.
REFUSED = {}

# The expected values contradict the standard's own text.
CONTRADICT_THE_SPEC = {}
