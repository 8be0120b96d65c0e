"""Times quantised models against float ones, and operators against native ones."""

from contextlib import closing
from dataclasses import dataclass, replace

from benchmarks.engines import NATIVE, OURS
from benchmarks.operators import CASES
from benchmarks.processes import EngineError, Process, Settings, announce
from benchmarks.running import in_turns
from benchmarks.tables import Table, Target
from benchmarks.workloads import Workload, prepare, prepare_operator
from model_checks.comparisons import Comparison, close
from model_checks.families import CHECKS

_OPERATOR_LIMIT = 2.0


@dataclass(frozen=True)
class Twins:
    quantized: Workload
    float_check: str
    time_limit: float
    memory_limit: float | None = None


QUANTIZED = {
    "minilm_quantized": Twins(Workload("minilm_quantized"), "minilm", 1.0),
    "minilm_quantized_8x128": Twins(
        Workload("minilm_quantized", (8, 128)), "minilm", 1.0
    ),
    "smollm2_int4_token": Twins(
        Workload("smollm2_genai_int4", (1, 1), past=32), "smollm2_genai", 1.0, 0.4
    ),
    "smollm2_int4_prompt": Twins(
        Workload("smollm2_genai_int4", (1, 256), past=0), "smollm2_genai", 1.3
    ),
    "mobilenetv2_qdq": Twins(Workload("mobilenetv2_qdq"), "keras_mobilenetv2", 2.0),
}


def quantized(names: list[str], settings: Settings) -> Table:
    rows, targets = [], []
    with closing(Process(OURS, settings)) as a, closing(Process(OURS, settings)) as b:
        for name in names:
            announce(f"running {name}")
            twins = QUANTIZED[name]
            plain = replace(twins.quantized, check=twins.float_check)
            for process, workload in ((a, twins.quantized), (b, plain)):
                _load(process, *prepare(workload), CHECKS[workload.check].compare)
            ours, other = _milliseconds(a, b, settings)
            held, wide = (process.ask("held_memory") / 1e6 for process in (a, b))
            rows.append([name, ours, other, ours / other, held, wide, held / wide])
            targets.append(Target(f"{name} ÷ float", twins.time_limit, ours / other))
            if limit := twins.memory_limit:
                targets.append(Target(f"{name} ÷ float, memory", limit, held / wide))
    header = ["model", "ms", "float, ms", "ratio", "MB", "float, MB", "ratio"]
    return Table("Quantised models and their float twins", header, rows, targets)


def operators(settings: Settings) -> Table:
    rows = []
    with closing(Process(OURS, settings)) as a, closing(Process(NATIVE, settings)) as b:
        for name in CASES:
            announce(f"running {name}")
            job, wanted = prepare_operator(name)
            for process in (a, b):
                _load(process, job, wanted, close)
            ours, other = _milliseconds(a, b, settings)
            rows.append([name, ours, other, ours / other])
    targets = [Target(f"{row[0]} ÷ native", _OPERATOR_LIMIT, row[-1]) for row in rows]
    return Table("Operators (ms)", ["case", OURS, NATIVE, "ratio"], rows, targets)


def _load(process: Process, job, wanted, compare: Comparison) -> None:
    error = compare.measure(process.ask("load", job), wanted)
    if error > compare.limit:
        raise EngineError(f"{process.engine} is off by {error:.0e} on {job.check}")


def _milliseconds(a: Process, b: Process, settings: Settings) -> list[float]:
    times = in_turns({"a": a, "b": b}, "latencies", settings.rounds)
    return [1e3 * times["a"], 1e3 * times["b"]]
