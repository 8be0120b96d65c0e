"""Finds sets of inputs that onnxruntime accepts, and its outputs for them."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from onnx2fx.errors import Error
from onnx2fx.reader.defaults import optional_inputs
from onnx2fx.reader.model import Graph
from onnx2fx.samples.given import Inputs, known_sizes, read_inputs
from onnx2fx.samples.inputs import Style, make_inputs
from onnx2fx.samples.overrides import overrides
from onnx2fx.samples.sizes import Guess, guesses, next_token, resolve, unlike
from onnx2fx.verification.caches import capacities, head_sizes, renewals
from onnx2fx.verification.oracle import Oracle
from onnx2fx.verification.precision import coarse_values
from onnx2fx.verification.session import OracleError

# Small values show a wrong bias or epsilon, and large ones reach the limit of a clamp.
# Some models take pixels of 0 to 255.
_QUIET = 1 / 32
_RANGES = [Style(gain=_QUIET), Style(gain=16, centred=True), Style(gain=255)]
# onnxruntime computes halves as float32, and so overflows later.
_LARGEST_HALF_GAIN = 16
_LARGE_IMAGE = 2**20  # numbers
_DAMPING = 1 / 8
_PROBE = Guess(batch=1, length=12, side=16, past=3)
# The first that the model accepts is used. 9**9 still fits in 32 bits.
_LARGEST_INTEGERS = (9, 3, 2)
# The inputs that decide how much an operator computes.
_AMOUNTS = {
    "Loop": slice(2),
    "Range": slice(3),
    "ConstantOfShape": slice(1),
    "Expand": slice(1, 2),
    "Tile": slice(1, 2),
    "Pad": slice(1, 2),
    "Resize": slice(1, 4),
}
# Their results are no larger for larger values.
_COUNTERS = {"Shape", "Size", "NonZero", "NonMaxSuppression", "ArgMax", "ArgMin"}
_COUNTERS |= {"Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual"}


@dataclass(frozen=True, eq=False)
class Sample:
    feeds: dict[str, Any]
    expected: list[Any]
    gain: float = 1.0  # how many times the usual range the made-up values have
    changes_defaults: bool = False


def find_samples(
    oracle: Oracle, inputs: Inputs | None, dims: Mapping[str, int], brief: bool = False
) -> list[Sample]:
    """The first is the most ordinary. The others vary what the user left open.

    If `brief`, a model that makes large images gets no others: each takes minutes.
    """
    graph = oracle.model.graph
    optional = optional_inputs(oracle.model)
    given = read_inputs(replace(graph, inputs=[*graph.inputs, *optional]), inputs)
    required = {p.name: given[p.name] for p in graph.inputs if p.name in given}
    known = head_sizes(graph) | known_sizes(graph, required, dims)
    search = _Search(oracle, given, known, capacities(graph))
    oracle.open()
    search = replace(search, shrink=min(max(search.enlargement() // 2, 1), 4))
    first, guess, style = search.first()
    if values_decide_the_work := _values_decide_the_work(graph):
        search, first = search.damped(guess, style, first)
    samples = [first]
    is_costly = any(y.numel() >= _LARGE_IMAGE for y in _images(first))
    if len(required) == len(graph.inputs) or (brief and is_costly):
        return samples
    for others in overrides(graph, [p.name for p in optional if p.name not in given]):
        changed = replace(search, given={**given, **others})
        found = changed.another([guess], style, first)
        samples += [replace(each, changes_defaults=True) for each in found]
    varied = replace(style, seed=1, centred=True)
    samples += search.another(unlike(guess), varied, first)
    samples += search.decoding(guess, style, first)
    switched = replace(style, switched=True)
    has_branches = any(node.op == "If" for node in graph.all_nodes())
    if has_branches and search.differ(guess, style, switched):
        samples += search.another([guess, *guesses()], switched, first)
        # The usual range may saturate that branch, which no later sample takes.
        if search.differ(guess, switched, quiet := replace(switched, gain=_QUIET)):
            samples += search.another([guess, *guesses()], quiet, first)
    for largest in () if _trusts_integers(graph) else _LARGEST_INTEGERS:
        counted = replace(style, largest=largest)
        if not search.differ(guess, style, counted):
            break
        if found := search.another([guess], counted, first):
            samples += found
            break
    ranges = _RANGES
    if coarse_values(graph):
        ranges = [each for each in ranges if each.gain <= _LARGEST_HALF_GAIN]
    if values_decide_the_work:
        ranges = [each for each in ranges if each.gain <= 1]
    for seed, each in enumerate(ranges, 2):
        each = replace(each, seed=seed, positive=style.positive)
        if search.differ(guess, each, replace(each, gain=1)):
            samples += search.another([replace(guess, batch=1), guess], each, first)
    return samples


@dataclass(frozen=True)
class _Search:
    oracle: Oracle
    given: dict[str, Any]
    known: dict[str, int]
    least: dict[str, int]
    shrink: int = 1  # divides the sides of images
    gain: float = 1.0  # the usual range of floats

    def enlargement(self) -> int:
        """How many times larger the model makes an image, as a VAE's decoder does."""
        if self._sizes(_PROBE) != self._sizes(replace(_PROBE, side=1)):
            with suppress(Error):
                images = _images(self._run(_PROBE, Style())[0])
                # The middle size is a side, wherever the channels are.
                sides = (sorted(y.shape[1:])[1] for y in images)
                return max(sides, default=0) // _PROBE.side
        return 1

    def first(self) -> tuple[Sample, Guess, Style]:
        errors, too_small = [], []
        for guess in self._distinct(guesses()):
            try:
                for style in Style(), Style(positive=True):
                    sample, fits = self._run(guess, style)
                    if not any(_count(torch.isnan, y) for y in sample.expected):
                        break
            except OracleError as error:
                errors.append(error)
                continue
            if fits:
                return sample, guess, style
            too_small.append((sample, guess, style))
        if too_small:
            return too_small[0]
        if all(port.name in self.given for port in self.oracle.model.graph.inputs):
            raise errors[0]
        raise OracleError(
            f"found no inputs that the model accepts; give them with --inputs or "
            f"--dim. At the first try, {errors[0]}"
        )

    def damped(
        self, guess: Guess, style: Style, first: Sample
    ) -> tuple["_Search", Sample]:
        """With smaller floats, if noise makes a voice draw its words out."""
        if not self.differ(guess, style, replace(style, gain=_DAMPING)):
            return self, first
        calmer = replace(self, gain=_DAMPING)
        for sample in calmer.another([guess], style, first):
            if 0 < 4 * _numbers(sample) < _numbers(first):
                return calmer, sample
        return self, first

    def another(
        self, sizes: Iterable[Guess], style: Style, first: Sample
    ) -> list[Sample]:
        """One sample, or none if the model has no sound answer for any of these."""
        sizes = list(self._distinct(sizes))
        for padded in (True, False):
            for guess in sizes:
                with suppress(Error):  # a crash too: the first sample still counts
                    sample, fits = self._run(guess, replace(style, padded=padded))
                    if fits and not any(
                        map(_is_worse, sample.expected, first.expected)
                    ):
                        return [sample]
        return []

    def decoding(self, guess: Guess, style: Style, first: Sample) -> list[Sample]:
        """A prompt with an empty cache, and then a token with the cache of that."""
        graph, samples = self.oracle.model.graph, list[Sample]()
        pairs = renewals(graph)
        if not pairs or not self.given.keys().isdisjoint(pairs):
            return []
        for batch in dict.fromkeys((2, guess.batch)):
            empty = replace(guess, batch=batch, past=0)
            fed = self._feeds(empty, style)
            zeros = {name: np.zeros_like(fed[name]) for name in pairs}
            started = replace(self, given=self.given | zeros)
            if samples := started.another([empty], style, first):
                break
        sizes = next_token(graph.inputs, self._sizes(empty))
        if samples and sizes | self.known == sizes:
            cache = {
                name: samples[0]
                .expected[index]
                .double()
                .numpy()
                .astype(fed[name].dtype)
                for name, index in pairs.items()
            }
            following = _Search(self.oracle, self.given | cache, sizes, {})
            samples += following.another([empty], replace(style, seed=1), first)
        if self.least:
            full = replace(guess, past=max(self.least.values()))
            samples += self.another([full], style, first)
        return samples

    def differ(self, guess: Guess, one: Style, other: Style) -> bool:
        """Two styles may give the same inputs: a gain leaves token ids alone."""
        a, b = self._feeds(guess, one), self._feeds(guess, other)
        return not all(np.array_equal(a[n], b[n]) for n in a if n not in self.given)

    def _distinct(self, sizes: Iterable[Guess]) -> Iterator[Guess]:
        tried = []
        for guess in sizes:
            if (resolved := self._sizes(guess)) not in tried:
                tried.append(resolved)
                yield guess

    def _sizes(self, guess: Guess) -> dict[str, int]:
        sizes = resolve(self.oracle.model.graph.inputs, self.known, guess, self.shrink)
        roomy = {name: max(size, sizes[name]) for name, size in self.least.items()}
        return sizes | roomy | self.known

    def _feeds(self, guess: Guess, style: Style) -> dict[str, Any]:
        graph = self.oracle.model.graph
        style = replace(style, gain=style.gain * self.gain)
        return make_inputs(graph, self._sizes(guess), self.given, style)

    def _run(self, guess: Guess, style: Style) -> tuple[Sample, bool]:
        feeds = self._feeds(guess, style)
        expected, fits = self.oracle.outputs_and_fit(feeds)
        return Sample(feeds, expected, style.gain * style.largest), fits


def _images(sample: Sample) -> list[torch.Tensor]:
    return [y for y in sample.expected if torch.is_tensor(y) and y.ndim == 4]


def _numbers(sample: Sample) -> int:
    return sum(y.numel() for y in sample.expected if torch.is_tensor(y))


def _trusts_integers(graph: Graph) -> bool:
    """onnxruntime's fused attention takes any mask or length, without rejecting it."""
    return any(
        node.domain == "com.microsoft" and "Attention" in node.op
        for node in graph.all_nodes()
    )


def _is_worse(value: Any, first: Any) -> bool:
    """Whether it has NaN or infinity where the first sample's output had none."""
    tests = (torch.isnan, torch.isinf)
    return any(_count(test, value) and not _count(test, first) for test in tests)


def _count(test: Any, value: Any) -> int:
    is_float = torch.is_tensor(value) and value.is_floating_point()
    return int(test(value.double()).sum()) if is_float else 0


def _values_decide_the_work(graph: Graph) -> bool:
    """Such as a predicted duration: large inputs could then take all time or memory."""
    grown = {port.name for port in graph.inputs}
    for node in graph.all_nodes():
        if grown.intersection(node.inputs[_AMOUNTS.get(node.op, slice(0))]):
            return True
        if node.op not in _COUNTERS and grown.intersection(node.reads):
            grown.update(filter(None, node.outputs[: 1 if node.op == "TopK" else None]))
    return False
