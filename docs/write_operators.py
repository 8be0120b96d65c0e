"""Writes operators.md from the registry: `python docs/write_operators.py`."""

# A row of a Markdown table is one line.
# ruff: noqa: E501

from collections import defaultdict
from pathlib import Path

import onnx

from onnx2fx.lower.support import REFUSALS
from onnx2fx.ops.registry import LOWERINGS, NEWEST_OPSET

PAGE = Path(__file__).with_name("operators.md")
TEMPLATE = """\
# Operators

<!-- Written by `python docs/write_operators.py`. Edit that, not this page. -->

onnx2fx converts {count} operators of ONNX's default domain, in opsets 1 to {newest}. A
newer opset converts with a warning. An operator that has no lowering of its own is
converted through the function body that the standard gives it. To add one of your own,
see [custom operators](custom-ops.md).

## Where the result may surprise you

| Case | What the generated module does |
|---|---|
| Random operators | Draw from torch's generator. A `seed` attribute is ignored, with a warning: call `torch.manual_seed` |
| Dropout in an inference graph | Becomes `nn.Dropout`, which is active after `train()`. Its mask output stays all true |
| Clip without a bound | Leaves infinities as they are |
| ReduceMax or ReduceMin along a fixed axis whose size turns out to be 0 | Raises an error. An axis that is declared empty gives the infinity that ONNX asks for |
| Reshape to a size that is computed from shapes and turns out to be 0 | Takes it as 0, not as "copy the input's size", so it raises an error unless the tensor is empty |
| TopK | Sorts the whole axis, because `torch.topk` doesn't break ties by index |
| LogSoftmax | Calls a helper, because torch's rounds a result near 0 to exactly 0 |
| uint16, uint32, uint64 and 8-bit floats | Compute in a dtype that torch has kernels for, and convert back |
| int32 or int64 input to ReduceL2, ReduceLogSum, ReduceLogSumExp, Erf or Shrink, or raised to a float | Computes in float64, which Apple's GPUs lack |
| Einsum of integers | Runs on the CPU |
| float16 | Rounds after each operator. onnxruntime's CPU kernels often keep float32 in between |

## onnx's own tests

`pytest tests/conformance` runs onnx's node tests and `simple` model tests through the
printed source, at their own tolerances. With `--long`, each also runs with its inputs
as initializers, and with symbolic sizes. The cases that are refused or that fail are
listed, with the evidence, in
[expected_failures.py](../tests/conformance/expected_failures.py).

`onnx2fx.backend` is the ONNX Backend API, so onnx's runner can drive it too:

```python
globals().update(onnx.backend.test.BackendTest(onnx2fx.backend, __name__).test_cases)
```

## Refused

| Operator or domain | Reason |
|---|---|
{refused}

So is any model with a tensor of strings.

{tables}
"""


def default_domain_rows() -> list[str]:
    versions = defaultdict(list)
    for schema in onnx.defs.get_all_schemas_with_history():
        if not schema.domain and schema.since_version <= NEWEST_OPSET:
            versions[schema.name].append(schema.since_version)
    return [
        f"| {name} | {', '.join(map(str, sorted(found)))} | {home('', name)} |"
        for name, found in sorted(versions.items())
        if ("", name) not in REFUSALS
    ]


def home(domain: str, name: str) -> str:
    """A link to each file that lowers the operator."""
    if (domain, name) == ("", "Constant"):
        return "the reader"
    modules = {each.function.__module__ for each in LOWERINGS.get((domain, name), [])}
    links = [
        f"[{module.removeprefix('onnx2fx.ops.')}](../{module.replace('.', '/')}.py)"
        for module in sorted(modules)
    ]
    return ", ".join(links) or "its function body"


def other_domains() -> dict[str, list[str]]:
    known = {key for key, lowerings in LOWERINGS.items() if lowerings}
    known |= {
        (schema.domain, schema.name)
        for schema in onnx.defs.get_all_schemas()
        if schema.has_function or schema.has_context_dependent_function
    }
    rows = defaultdict(list)
    for domain, name in sorted(known):
        if domain:
            rows[domain].append(f"| {name} | {home(domain, name)} |")
        elif not onnx.defs.has(name):
            rows["Default domain, outside the standard"].append(
                f"| {name} | {home(domain, name)} |"
            )
    return rows


def table(title: str, columns: list[str], rows: list[str]) -> str:
    header = [f"| {' | '.join(columns)} |", "|---" * len(columns) + "|"]
    return "\n".join([f"## {title}", "", *header, *rows])


def page() -> str:
    rows = default_domain_rows()
    tables = [table("Default domain", ["Operator", "Versions", "Lowered by"], rows)]
    for domain, others in other_domains().items():
        tables.append(table(domain, ["Operator", "Lowered by"], others))
    refused = [
        f"| {key if isinstance(key, str) else key[1]} | {reason} |"
        for key, reason in REFUSALS.items()
    ]
    return TEMPLATE.format(
        count=len(rows),
        newest=NEWEST_OPSET,
        refused="\n".join(refused),
        tables="\n\n".join(tables),
    )


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
