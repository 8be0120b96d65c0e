"""What a check may ask of the generated file, besides the right outputs."""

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
