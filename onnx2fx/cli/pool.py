"""Runs jobs in worker processes, so that one model's crash costs only that model.

The standard library's pools either hang or fail every job when a worker dies.
"""

import multiprocessing
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import wait
from typing import Any

from onnx2fx.cli.jobs import Job, Outcome
from onnx2fx.cli.worker import Activity, Settings, serve
from onnx2fx.errors import UsageError, printable
from onnx2fx.output.staging import clean_up

Event = tuple[Job, Activity | Outcome]

_EXIT_SECONDS = 5


class _Worker:
    def __init__(self, settings: Settings) -> None:
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(theirs, settings))
        # The child inherits this, so that Ctrl-C can't hit it while it starts.
        with handling(signal.SIGINT, signal.SIG_IGN):
            self.process.start()
        theirs.close()
        self.job: Job | None = None
        self.since = 0.0

    def begin(self, job: Job) -> None:
        self.job, self.since = job, time.monotonic()
        with suppress(OSError):  # if it has died, `receive` says so
            self.connection.send(job)

    def receive(self) -> Any:
        """The next message, or None if the process has died."""
        with suppress(EOFError, OSError):
            if self.connection.poll():
                return self.connection.recv()
        self.process.join(_EXIT_SECONDS)
        return None

    def stop(self) -> None:
        self.process.kill()
        self.process.join()
        self.connection.close()
        if self.job:
            clean_up(self.job.module)


def run_jobs(
    jobs: Sequence[Job], settings: Settings, size: int
) -> Generator[Event, None, None]:
    """Closing the iterator stops the workers, and deletes their unfinished files."""
    pending: deque[Job] = deque()
    for job in jobs:
        if job.problem:
            yield job, _failure(job, job.problem)
        else:
            pending.append(job)
    workers: list[_Worker] = []
    try:
        while pending or workers:
            while pending and len(workers) < size:
                workers.append(_Worker(settings))
            for worker in workers:
                if pending and not worker.job:
                    job = pending.popleft()
                    worker.begin(job)
                    yield job, Activity("converting")
            for worker in [each for each in workers if not each.job]:
                worker.stop()
                workers.remove(worker)
            yield from _events(workers)
    finally:
        with handling(signal.SIGINT, signal.SIG_IGN):
            for worker in workers:
                worker.stop()


def _events(workers: list[_Worker]) -> Iterator[Event]:
    """Waits for news, and takes dead workers off the list."""
    handles: dict[Any, _Worker] = {each.connection: each for each in workers}
    handles |= {each.process.sentinel: each for each in workers}
    ready = wait(list(handles)) if handles else []
    for worker in dict.fromkeys(handles[handle] for handle in ready):
        job, message = worker.job, worker.receive()
        assert job
        if isinstance(message, UsageError):
            raise message
        if message is None:
            worker.stop()
            workers.remove(worker)
            cause = _cause_of_death(worker.process.exitcode or 0)
            message = _failure(job, cause, time.monotonic() - worker.since)
        elif isinstance(message, Outcome):
            worker.job = None
        yield job, message


def _failure(job: Job, cause: str, seconds: float = 0.0) -> Outcome:
    return Outcome(job, "failed", seconds, printable(f"{job.source}: {cause}"))


def _cause_of_death(code: int) -> str:
    if code == -9:
        return (
            "its worker process was killed, perhaps for lack of memory; "
            "run the command again, with fewer --jobs"
        )
    how = f"signal {-code}" if code < 0 else f"exit status {code}"
    return (
        f"its worker process crashed ({how}); "
        "if that happens again, please report it as a bug"
    )


@contextmanager
def handling(number: int, handler: Callable[..., Any] | int) -> Iterator[None]:
    """Handle a signal for a while. Only the main thread may."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, previous)
