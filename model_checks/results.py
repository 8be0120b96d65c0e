"""The latest result of each check, and the page that is made from them."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field

from model_checks import cache
from model_checks.fitness.results import compile_cell
from model_checks.registry import Check

_INTRODUCTION = """\
# Checked models

`python -m model_checks docs` writes this page from the latest results.

Each model is converted by the command line, straight from its exporter. The printed
file is imported in a fresh process that can't import onnx2fx or onnx, and is compared
with onnxruntime (optimisations off) on the CPU, at two input sizes where the model is
dynamic. The `--flat` file and the `to_fx` graph must agree with it to 1e-4, whatever
the model's own limit, and it must pass `black --check` and ruff's F rules. Any GPU that
is present is compared too; see [devices](installing.md#platforms-and-devices).

For a few models, onnxruntime runs a twin of the file. It refuses `keras_transformer`'s
Erfc, and its Sigmoid is too coarse for `yunet_320`'s tiny probabilities, so those are
spelled out. The 4-bit files have `accuracy_level` at 0, and the 8-bit MobileNets
unsigned weights, whose sums can't saturate.

- **Weights** are *published* as an ONNX file, *pretrained* and exported by the check,
  *fitted* by the check, or *random* in the real architecture.
- **Size** is *reduced* where the model is narrower or shallower than the original, and
  *stand-in* where it only resembles the original.
- **Nodes** counts the file's nodes, with Constant nodes and those in subgraphs.
- **Error** is the largest difference as a share of the output's largest magnitude. The
  limit is 1e-4. A model that amplifies rounding must instead pass
  [node by node](verify.md#models-that-amplify-rounding), and has a loose limit on top.
- **torch.compile** is from the `fitness` command, with the backend that it used. *One
  graph* is `fullgraph=True`, forward and backward; *dynamic* adds a second input size
  with no recompilation. See [training](training.md).
"""

_MANUAL = """\
## Running the checks

From a checkout:

```sh
python dev.py models list
python dev.py models run --quick  # small downloads only; CI runs this
python dev.py models run yolov8n piper
python dev.py models run --all    # about 25 GB of disk
python dev.py models fitness minilm --backend inductor
python dev.py models update minilm
python dev.py models docs
```

A model that can't be fetched is reported as skipped, with the reason. Exporting needs
other environments, which are installed in the cache on first use: one of several GB for
PyTorch, one for TensorFlow and scikit-learn, and one for JAX. `--quick` needs none.
`--rebuild` runs a recipe again; the generated files stay in `generated/NAME/`.

| variable | meaning | default |
|---|---|---|
| `ONNX2FX_CHECKS_CACHE` | models, packages, results | `~/.cache/onnx2fx/model_checks` |
| `ONNX2FX_EXPORT_PYTHON` | an interpreter for PyTorch exports | one in the cache |
| `ONNX2FX_MODEL_FILES` | the folder of the files below | `../shared/models` |

The checks can't download these published files:

| file | from |
|---|---|
| `face_detector_640.onnx` | `version-RFB-640.onnx` in Linzaer's Ultra-Light detector |
| `yunet_320.onnx` | `yunet_n_320_320.onnx` in ShiqiYu/libfacedetection.train |
| `gtcrn.onnx` | `gtcrn_simple.onnx` in Xiaobin-Rong/gtcrn |
| `candy.onnx` | microsoft/Windows-Machine-Learning |

## Adding a model

Add a function to a file in `model_checks/families/`. It writes the ONNX file and
returns the inputs to compare on. Import its packages inside it.

<!-- not run: it needs the export environment -->
```python
@check("resnet18", Origin("torchvision", "random"), at_most(200))
def resnet18(path):
    import torchvision

    net = calibrate(torchvision.models.resnet18(), photos(6, 224, 224))
    feeds = [{"images": photos(1, 224, 224)}, {"images": photos(2, 160, 192)}]
    return export(path, net, feeds, ["logits"], positional, IMAGE)
```

To start from another check's model, give that check's name as `base=`. A Keras, Flax or
scikit-learn model is defined in `model_checks/exporters/`, which can't import torch.
"""


@dataclass
class Result:
    name: str
    skipped: str | None = None  # the reason
    problems: list[str] = field(default_factory=list)
    nodes: int | None = None
    lines: int | None = None
    error: float | None = None
    devices: dict[str, float] = field(default_factory=dict)  # the error on each GPU

    @property
    def status(self) -> str:
        return "failed" if self.problems else "skipped" if self.skipped else "passed"

    def save(self) -> None:
        cache.folder("results").mkdir(parents=True, exist_ok=True)
        cache.folder("results", f"{self.name}.json").write_text(
            json.dumps(asdict(self))
        )


def latest(name: str) -> Result:
    file = cache.folder("results", f"{name}.json")
    if not file.exists():
        return Result(name, skipped="not run")
    return Result(**json.loads(file.read_text()))


def page(checks: Iterable[Check]) -> str:
    rows = [_row(check, latest(check.name)) for check in checks]
    table = [rows[0], ["---"] * len(rows[0]), *(row.values() for row in rows)]
    lines = "".join(f"| {' | '.join(cells)} |\n" for cells in table)
    return f"{_INTRODUCTION}\n{lines}\n{_MANUAL}"


def _row(check: Check, result: Result) -> dict[str, str]:
    error = "" if result.error is None else f"{result.error:.1e}"
    if error and check.compare.remark:
        error += f" ({check.compare.remark})"
    reasons = result.problems or filter(None, [result.skipped])
    brief = "; ".join(r.partition("\n")[0].replace("|", "\\|") for r in reasons)
    return {
        "model": f"`{check.name}`",
        "source": check.origin.source,
        "weights": check.origin.weights,
        "size": check.origin.size,
        "nodes": "" if result.nodes is None else f"{result.nodes:,}",
        "lines": "" if result.lines is None else f"{result.lines:,}",
        "error": error,
        "torch.compile": compile_cell(check.name),
        "result": f"{result.status}: {brief}" if brief else result.status,
    }
