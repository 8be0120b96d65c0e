"""An onnxruntime session in a process of its own.

onnxruntime aborts on some models, and ignores Ctrl-C while it runs.
"""

import os
import pickle
import subprocess
import sys
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from onnx2fx.errors import Error
from onnx2fx.verification import server


class OracleError(Error):
    """onnxruntime is missing, or can't run the model."""


class Session:
    def __init__(self, model: bytes, folder: Path | None, threads: int) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", server.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        )
        self.close = weakref.finalize(self, _stop, self._process)
        list(self._ask("load", model, folder and str(folder), threads))

    def run(
        self, names: Sequence[str] | None, feeds: Mapping[str, Any]
    ) -> Iterator[Any]:
        """The values arrive one by one. All must be taken before the next run."""
        return self._ask("run", names, dict(feeds))

    def _ask(self, verb: str, *request: Any) -> Iterator[Any]:
        requests, replies = self._process.stdin, self._process.stdout
        assert requests and replies
        try:
            pickle.dump(request, requests, protocol=5)
            requests.flush()
            reply = pickle.load(replies)
            if isinstance(reply, str):
                raise OracleError(f"onnxruntime can't {verb} the model: {reply}")
            for _ in range(reply):
                yield pickle.load(replies)
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            self.close()
            code = self._process.returncode
            how = f"signal {-code}" if code < 0 else f"exit status {code}"
            # No OracleError, which would have other inputs tried.
            raise Error(
                f"onnxruntime crashed or ran out of memory ({how}) as it tried to "
                f"{verb} the model, so there is nothing to compare with; "
                "try other --inputs, or another version of onnxruntime"
            ) from error
        except KeyboardInterrupt:
            self.close()
            raise


def _stop(process: subprocess.Popen[bytes]) -> None:
    with suppress(OSError), process:
        process.kill()
    process.wait()
