"""The errors that onnx2fx raises."""

import os
from collections.abc import Iterator
from contextlib import contextmanager


class Error(Exception):
    """Base class of every error that onnx2fx raises."""

    file: str | None = None  # the model that it is about

    def __str__(self) -> str:
        message = "\n".join(map(printable, super().__str__().split("\n")))
        return f"{printable(self.file)}: {message}" if self.file else message


class InvalidModelError(Error):
    """The source can't be read, or breaks ONNX's rules."""


class UnsupportedError(Error):
    """The model is valid, but uses something that onnx2fx can't convert."""


class OutputError(Error):
    """The generated files can't or mustn't be written."""


class UsageError(Error):
    """The arguments are wrong, whatever the models hold."""


class InternalError(Error):
    """Something failed that no check foresaw. The original exception is its cause."""


def printable(text: str) -> str:
    """`text` on one line, with nothing in it that a terminal would act on."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


@contextmanager
def about(source: object) -> Iterator[None]:
    """Make every failure inside an `Error`, which names `source` if that is a path."""
    try:
        try:
            yield
        except Error:
            raise
        except MemoryError as error:
            raise Error("there is not enough memory; free some and retry") from error
        except Exception as error:
            raise InternalError(
                f"onnx2fx failed unexpectedly ({type(error).__name__}: {error}); "
                "if onnx.checker accepts the model, please report this as a bug"
            ) from error
    except Error as error:
        if error.file is None and isinstance(source, str | os.PathLike):
            error.file = os.fsdecode(source)
        raise
