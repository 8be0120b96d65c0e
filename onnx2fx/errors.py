"""The errors that onnx2fx raises."""


class Error(Exception):
    """Base class of every error that onnx2fx raises."""


class InvalidModelError(Error):
    """The source can't be read, or breaks ONNX's rules."""


class UnsupportedError(Error):
    """The model is valid, but uses something that onnx2fx can't convert."""


class OutputError(Error):
    """The generated files can't or mustn't be written."""


class UsageError(Error):
    """The arguments are wrong, whatever the models hold."""
