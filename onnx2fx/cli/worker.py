"""The process that converts models, one after another, until it is stopped."""

import multiprocessing
import os
import signal
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection

from onnx2fx.cli.jobs import Job, Outcome
from onnx2fx.errors import Error, UsageError, about
from onnx2fx.options import Options

_REPORT_SECONDS = 0.1


@dataclass(frozen=True)
class Settings:
    options: Options
    force: bool
    verify: bool
    threads: int  # this worker's share of the cores


@dataclass(frozen=True)
class Activity:
    """What a worker is doing now."""

    verb: str
    done: int = 0
    total: int | None = None  # in bytes


def serve(parent: Connection, settings: Settings) -> None:
    """Answers each `Job` with each `Activity` in turn, then an `Outcome`."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides
    os.dup2(2, 1)  # what a plugin prints is no part of the results
    threading.Thread(target=_follow_parent, daemon=True).start()
    with suppress(EOFError, ConnectionError):
        job = parent.recv()
        try:
            _prepare(settings)
        except Error as error:
            parent.send(UsageError(str(error)))
            return
        while True:
            start = time.monotonic()
            outcome = _convert(job, settings, parent)
            if outcome.written and settings.verify:
                parent.send(Activity("verifying"))
                outcome = _verify(outcome, settings.options)
            parent.send(replace(outcome, seconds=time.monotonic() - start))
            job = parent.recv()


def _prepare(settings: Settings) -> None:
    """Imports are made this late so that only the workers pay for torch."""
    import torch
    import torch.hub

    from onnx2fx.plugins import load_plugins

    torch.set_num_threads(min(settings.threads, torch.get_num_threads()))
    # FX's interpreter has tqdm make a semaphore, which a stopped worker would leak.
    if set_lock := getattr(vars(torch.hub).get("tqdm"), "set_lock", None):
        set_lock(threading.RLock())
    load_plugins(settings.options.plugin)
    if settings.verify:
        from onnx2fx.verification.oracle import import_onnxruntime

        import_onnxruntime()


def _follow_parent() -> None:
    """A parent that is killed can't stop its workers."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _convert(job: Job, settings: Settings, parent: Connection) -> Outcome:
    from onnx2fx.conversion import convert_to

    reported = 0.0

    def progress(done: int, total: int) -> None:
        nonlocal reported
        if done == total or time.monotonic() - reported > _REPORT_SECONDS:
            reported = time.monotonic()
            parent.send(Activity("writing", done, total))

    try:
        result = convert_to(
            job.source, job.module, settings.options, settings.force, progress
        )
    except Error as error:
        return Outcome(job, "failed", error=str(error))
    return Outcome(
        job,
        "converted" if result.written else "skipped",
        warnings=result.warnings,
        written=True,
    )


def _verify(outcome: Outcome, options: Options) -> Outcome:
    from onnx2fx.verification import verify

    source = outcome.job.source
    try:
        with about(source):
            report = verify(source, module=outcome.job.module, **vars(options))
            outcome = replace(outcome, verification=report.to_json())
            if report.status == "failed":
                raise Error(f"the module doesn't match onnxruntime\n{report}")
    except Error as error:
        unchecked = "" if outcome.verification else "\nit is converted, but unverified"
        return replace(outcome, status="failed", error=f"{error}{unchecked}")
    return outcome
