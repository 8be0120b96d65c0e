"""What a check may ask of the generated file, besides the right outputs."""

import math
import os
import re
import runpy
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn

from model_checks.toolkit.fetch import hub_file

_IN_GELU = (0.5**0.5, 2**0.5, (2 / math.pi) ** 0.5, 0.044715)


@dataclass
class Generated:
    source: Path  # the ONNX file
    path: Path  # the printed file

    @cached_property
    def code(self) -> str:
        return self.path.read_text(encoding="utf-8")

    @property
    def lines(self) -> int:
        return len(self.code.splitlines())

    @cached_property
    def module(self) -> nn.Module:
        return runpy.run_path(str(self.path))["load"]()


# Returns what is wrong, or None.
Expectation = Callable[[Generated], str | None]


def formatted(generated: Generated) -> str | None:
    return _complaint(["black", "--check", "--config", os.devnull, "-"], generated)


def lint_free(generated: Generated) -> str | None:
    options = ["--isolated", "--no-cache", "--select=F", "--output-format=concise"]
    return _complaint(["ruff", "check", *options, "-"], generated)


def at_most(lines: int) -> Expectation:
    def expectation(generated: Generated) -> str | None:
        if generated.lines > lines:
            return f"{generated.lines} lines, over the limit of {lines}"
        return None

    return expectation


def fused(generated: Generated) -> str | None:
    if "erf(" in generated.code:
        return "erf( is left in the code"
    if "scaled_dot_product_attention(" not in generated.code:
        return "attention is not scaled_dot_product_attention"
    return None


def recurrent(*layers: type[nn.Module]) -> Expectation:
    """The model's recurrent layers or cells are these, and it has no loop over time."""

    def expectation(generated: Generated) -> str | None:
        kinds = nn.RNNBase, nn.RNNCellBase
        found = [type(m) for m in generated.module.modules() if isinstance(m, kinds)]
        if found != list(layers):
            return f"the recurrent layers are {[each.__name__ for each in found]}"
        return (
            "a loop is left"
            if re.search(r"for \w+ in range\(.*:", generated.code)
            else None
        )

    return expectation


def one_attention_call(generated: Generated) -> str | None:
    count = generated.code.count("scaled_dot_product_attention(")
    return None if count == 1 else f"{count} attention calls, not one"


def as_in_the_readme(generated: Generated) -> str | None:
    readme = (Path(__file__).parents[1] / "README.md").read_text(encoding="utf-8")
    [excerpt] = re.findall(r"```python\n(class .*?)```", readme, re.S)
    stale = [part for part in excerpt.split("\n\n\n") if part not in generated.code]
    return f"the README's {stale[0].split('(')[0]} is out of date" if stale else None


def parameters(count: int) -> Expectation:
    def expectation(generated: Generated) -> str | None:
        found = sum(p.numel() for p in generated.module.parameters())
        return None if found == count else f"{found:,} parameters, not {count:,}"

    return expectation


def nothing_frozen(generated: Generated) -> str | None:
    """For a model with no fixed table: no weight is a buffer, or a printed number."""
    frozen = [
        name
        for name, buffer in generated.module.named_buffers()
        if buffer.is_floating_point()
        and buffer.any()
        and not name.endswith(("running_mean", "running_var"))
    ]
    frozen += [
        number
        for number in re.findall(r"\b\d+\.\d{5,}(?:e-\d+)?", generated.code)
        if not any(math.isclose(float(number), c, rel_tol=1e-6) for c in _IN_GELU)
    ]
    return f"{len(frozen)} weights are frozen, such as {frozen[0]}" if frozen else None


def fixed(what: str, size: int) -> Expectation:
    """A table stays a buffer. It is known by an axis of a size that no weight has."""

    def expectation(generated: Generated) -> str | None:
        for name, parameter in generated.module.named_parameters():
            if size in parameter.shape:
                return f"{name} is a parameter, but holds {what}"
        if not any(size in buffer.shape for buffer in generated.module.buffers()):
            return f"no buffer holds {what}"
        return None

    return expectation


def same_parameters_as(repo: str) -> Expectation:
    """Each parameter has its name and value in the original checkpoint."""

    def expectation(generated: Generated) -> str | None:
        original = load_file(hub_file(repo, "model.safetensors"))
        found = dict(generated.module.named_parameters())
        strays = [
            name
            for name, value in found.items()
            if name not in original or not torch.equal(value, original[name])
        ]
        if strays:
            return f"{len(strays)} parameters are not as in {repo}, such as {strays[0]}"
        return None if found else "there are no parameters"

    return expectation


def _complaint(command: list[str], generated: Generated) -> str | None:
    done = subprocess.run(
        [sys.executable, "-m", *command],
        input=generated.code,
        capture_output=True,
        encoding="utf-8",
    )
    if done.returncode == 0:
        return None
    return f"{command[0]}: {(done.stdout + done.stderr).strip().splitlines()[0]}"
