"""The command line. Tables go to stdout; the exit status is 1 if a target is missed."""

import argparse
import os
import platform
import re
import sys
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from benchmarks import converting, running, tables, twins
from benchmarks.engines import OURS
from benchmarks.processes import EngineError, Process, Settings
from benchmarks.workloads import WORKLOADS
from model_checks.errors import UnavailableError

_RUNNING = {
    "eager": tables.eager,
    "compiled": tables.compiled,
    "compiled-original": tables.compiled_original,
    "training": tables.training,
    "memory": tables.memory,
}
_TABLES = [*_RUNNING, "quantized", "operators", "conversion", "scaling", "startup"]
_DEFAULT = [name for name in _TABLES if name != "compiled-original"]
_MODELS = list(dict.fromkeys([*WORKLOADS, *twins.QUANTIZED, *converting.LIMITS]))


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks", description="Time onnx2fx against other engines."
    )
    add = parser.add_argument
    add("--table", action="append", choices=_TABLES, help="only this; may be repeated")
    add("--model", action="append", choices=_MODELS, help="only this; may be repeated")
    add("--device", default="cpu", help="where models run (default: cpu)")
    add("--threads", type=_positive, default=os.cpu_count(), help="default: all cores")
    add("--rounds", type=_positive, default=9, help="turns per engine (default: 9)")
    given = parser.parse_args(argv)
    settings = Settings(given.device, given.threads, given.rounds)
    wanted = given.table or _DEFAULT
    if given.model and not given.table:
        modelless = "operators", "scaling", "startup"
        wanted = [name for name in wanted if name not in modelless]

    targets = []
    try:
        print(_setting(settings), end="\n\n")
        for part in _report(wanted, given.model or _MODELS, settings):
            print(part, flush=True)
            targets += part.targets if isinstance(part, tables.Table) else []
    except (EngineError, UnavailableError) as error:
        sys.exit(f"error: {error}")
    print(tables.summary(targets))
    return int(not all(target.holds for target in targets))


def _report(
    wanted: list[str], models: list[str], settings: Settings
) -> Iterator[tables.Table | str]:
    chosen = [name for name in _RUNNING if name in wanted]
    if chosen and (names := [name for name in models if name in WORKLOADS]):
        results = running.measure(names, chosen, settings)
        yield from (_RUNNING[name](results) for name in chosen)
        if failures := tables.failures(results):
            yield failures
    names = [name for name in models if name in twins.QUANTIZED]
    if "quantized" in wanted and names:
        yield twins.quantized(names, settings)
    if "operators" in wanted:
        yield twins.operators(settings)
    names = [name for name in models if name in converting.LIMITS]
    if "conversion" in wanted and names:
        yield tables.conversion(converting.real_models(names, settings))
    if "scaling" in wanted:
        yield tables.scaling(converting.scaling(settings))
    if "startup" in wanted:
        flags = "--help", "--version"
        yield tables.startup({flag: converting.startup(flag) for flag in flags})


def _setting(settings: Settings) -> str:
    described = Path("/proc/cpuinfo")
    text = described.read_text() if described.exists() else ""
    found = re.search(r"model name\s*: (.*)", text)
    processor = found[1] if found else platform.machine()
    with closing(Process(OURS, settings)) as process:
        versions = process.ask("versions")
    return (
        f"{processor}, {settings.threads} threads, device {settings.device}, "
        f"{platform.system()}, Python {platform.python_version()}, {versions}."
    )


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


if __name__ == "__main__":
    sys.exit(main())
