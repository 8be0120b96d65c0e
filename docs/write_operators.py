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
| Input sizes declared under one name | Takes them to be equal, as the standard says. onnxruntime doesn't check, and may give another result if they aren't |
| Attention with a mask of the lowest float | Halves that number. CUDA's kernels would overflow it, and give zeros for a fully masked row |
| The phase of a spectrum, as `Atan(imag / real)` | Gives 0 for an empty bin, not NaN. A real, negative bin has +pi if the length is no power of two; onnxruntime's sign is rounding noise there |
| Clip without a bound | Leaves infinities as they are |
| TopK | Puts ties in the order of their indices, which `torch.topk` does not. So it sorts the whole axis when compiled, on a GPU, or for a tie at the last place |
| uint16, uint32, uint64 and 8-bit floats | Compute in a dtype that torch has kernels for, and convert back |
| int32 or int64 input to ReduceL2, ReduceLogSum, ReduceLogSumExp, Erf or Shrink, or raised to a float | Computes in float64, which Apple's GPUs lack |
| Einsum of integers | Runs on the CPU |
| float32 arithmetic on sizes | Stays in Python numbers while the constants are simple, such as `height * 0.75`. That is exact for sizes, and products of sizes, up to 2²⁰ |
| float16 | Rounds after each operator. onnxruntime's CPU kernels often keep float32 in between |

## Old exports

The experimental operators that the standard has dropped, such as ImageScaler and Crop,
convert; the tables below list them. These files break ONNX's rules, and convert with a
warning because their meaning is evident.

| Case | What the generated module does |
|---|---|
| Gemm on a feature map | Flattens all axes but the batch, as Caffe did |
| PRelu with a slope for each channel and no trailing axes, as MXNet wrote it | If one such slope can't be meant for the last axis, applies all of them by channel |
| Integers beside floats in arithmetic, a comparison, Where or Concat; integers of two widths; a single number of another dtype | Casts them as PyTorch would |
| A number where a bool belongs | Takes all but 0 as true |

## scikit-learn's models

| `ai.onnx.ml` | In the generated module |
|---|---|
| LinearClassifier, LinearRegressor | An `nn.Linear`, which trains. A `post_transform` of a single score is refused, since runtimes disagree on it |
| The constants of Scaler, Imputer and the encoders; class labels | Buffers |
| ZipMap | A matrix with a column for each label, in place of a list of dictionaries. The file's docstring lists the labels |
| OneHotEncoder with `zeros=0` | Raises `ValueError` for an unknown category. The test breaks the graph under `torch.compile` |

A classifier whose labels are text is refused, because its label output is a tensor of
strings. Keep only its scores, with `--cut output_probability`; `update` keeps the labels.
The docstring then names the columns, and `argmax(dim=1)` picks one.

## Where a valid model raises an error

To keep the common case a plain torch call, these rare inputs raise an error when the
module runs.

| Case | Works if |
|---|---|
| ReduceMax or ReduceMin along an axis whose size turns out to be 0 | The axis is declared empty, or the axes come at run time |
| Reshape to a size that is computed from shapes and turns out to be 0. It is taken as 0, not as "copy the input's size" | The 0 is fixed, a loop counter or a tensor's data |
| Pad in `reflect` mode by as much as a dynamic axis has, or more | The axis has a fixed size |
| InstanceNormalization of a dynamic image that turns out to be one pixel | The image has a fixed size |
| GroupNormalization with one sample of one pixel, and a group for each channel | |
| InstanceNormalization or SpaceToDepth of an empty batch. SpaceToDepth may instead return the empty input in its old shape, as `F.pixel_unshuffle` does | |
| `nn.LSTM`, `nn.GRU` or `nn.RNN` on a sequence that turns out to be empty | The sequence is declared empty |
| Gather with a negative index from a learned table whose name ends in `weight`, which becomes an embedding | |
| Gather of all the windows of a dynamic axis, which becomes `unfold`, if the axis turns out shorter than one window | The axis has a fixed size |
| Arithmetic on sizes that divides by 0 or overflows its dtype | |

## Where the standard and onnxruntime disagree

`onnx2fx verify` compares with onnxruntime, so it reports a difference in these cases.

| Case | The generated module, as in the standard | onnxruntime |
|---|---|---|
| A pool with `dilations` and `SAME` padding | Pads for the dilated window | Pads for the undilated one, so its result is smaller |
| Resize by a scale that leaves a size unchanged, such as 1.2 on 3 pixels | Samples at the scaled positions | May copy the axis |
| Slice with a negative step, up to the largest integer | Is empty | Runs to the first element |
| LabelEncoder with a key of NaN, before version 4 | Finds it | Gives the default |
| A linear model with `post_transform="PROBIT"` | Is exact | Approximates it |
| QMoE without `normalize_routing_weights` | Doesn't normalise them, and warns | Does on the CPU |
| NonZero of a scalar | Has no rows | Has one |

In these, the module follows onnxruntime instead of the standard's text.

| Case | What the generated module does |
|---|---|
| A pool with `ceil_mode` and `VALID` padding | Lets the last window overhang, as with explicit pads of 0 |
| ConvTranspose with `SAME` padding and a kernel shorter than the stride | Gives the full transposed result, which is shorter than size times stride |
| Resize with `tf_crop_and_resize` and `scales` | The size is input size times scale. The `roi` doesn't shrink it |
| RoiAlign with `mode="max"` | Takes the largest weighted neighbour, not the largest interpolated sample |
| Loop with no initial condition | Heeds the condition that its body computes, with a warning |
| Squeeze or Split with an empty list | Acts as if the list were absent |

The standard leaves these open.

| Case | The generated module | onnxruntime |
|---|---|---|
| AffineGrid with `align_corners` on an axis of size 1 | Is refused. If the size comes at run time, torch warns and uses 0 | Uses 1 |
| A pool with `SAME` padding whose stride is so much longer than its window that the first pad may be negative | Is refused | Moves the windows, or raises an error |
| ReduceMean of nothing | NaN | 0 |
| LinearClassifier with two labels and one score `s` | `[1 - s, s]` | The same. onnx's reference evaluator gives `[-s, s]` |
| Sign of NaN | 0 | NaN |
| ArgMax with a NaN | Picks the NaN | May skip it |
| Pow of minus infinity to a fixed 0.5 | NaN | Infinity |
| Dropout's mask in an inference graph, before opset 12 | All true | All false |

## onnx's own tests

`pytest tests/conformance` runs onnx's node tests and `simple` model tests through the
printed source, at their own tolerances, except that the absolute one is at least 1e-6.
onnx's 1e-7 is below float32's rounding, so a pass would depend on the CPU's kernels.
With `--long`, each also runs with its inputs as initializers, and with symbolic
sizes. The cases that are refused or that fail are
listed, with the evidence, in
[expected_failures.py](../tests/conformance/expected_failures.py).

`onnx2fx.backend` is the ONNX Backend API, so onnx's runner can drive it too:

```python
import onnx.backend.test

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
