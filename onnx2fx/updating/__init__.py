"""`update`: trained weights go back into a copy of the ONNX file that they came from.

The model is translated again, which gives each key of the state dict its recipe.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from onnx import TensorProto

from onnx2fx.conversion import title
from onnx2fx.errors import Error, UnsupportedError, UsageError, about
from onnx2fx.ops.registry import CUSTOM
from onnx2fx.options import Options
from onnx2fx.output.paths import weights_beside
from onnx2fx.output.stamp import stamped_options
from onnx2fx.pipeline import Translation, translate
from onnx2fx.reader import Source
from onnx2fx.reader.model import Model
from onnx2fx.updating import check, older, shapes
from onnx2fx.updating.calibration import calibration_warnings
from onnx2fx.updating.claims import Claim
from onnx2fx.updating.document import Document
from onnx2fx.updating.files import Files
from onnx2fx.updating.inversion import Inversion
from onnx2fx.updating.module import Generated
from onnx2fx.updating.norms import as_rounded, fold_norms
from onnx2fx.updating.readers import Readers
from onnx2fx.updating.report import Update
from onnx2fx.updating.resizing import resize
from onnx2fx.updating.state import State, Weights, check_keys, read_state
from onnx2fx.verification import verify
from onnx2fx.verification.oracle import import_onnxruntime
from onnx2fx.verification.report import Report

_LARGEST_CHECKED = 2**31  # running both models takes several times their size


def update(
    source: Source,
    module: str | os.PathLike[str],
    out: str | os.PathLike[str],
    weights: Weights | None = None,
    force: bool = False,
) -> Update:
    """Write `source` to `out`, with the weights of the module that it was converted to.

    `module` is the generated file's path. `weights` is a safetensors file or a state
    dict; by default, the weights beside the module.
    """
    if not isinstance(module, str | os.PathLike):
        raise UsageError(
            f"the module must be the generated file's path, not {type(module).__name__}"
            "; pass its state_dict() as the weights"
        )
    options, generated = stamped_options(module), Generated.read(module)
    if generated.has_plugins and not CUSTOM:
        raise UsageError(
            f"{generated.path} has custom operators; call onnx2fx.update in Python, "
            "after importing the plugin that registers them"
        )
    beside = weights_beside(generated.path)
    weights = beside if weights is None else weights
    state = read_state(weights)
    inputs = [generated.path, beside]
    inputs += [] if isinstance(weights, Mapping) else [Path(weights)]
    with about(source):
        files = Files(Document(source), Path(out), inputs, force)
        return _Job(source, options, generated, state, files).run()


@dataclass
class _Job:
    source: Source
    options: Options
    module: Generated
    state: State
    files: Files
    warnings: list[str] = field(default_factory=list)
    # Why the result can't be trusted unless onnxruntime bears it out.
    doubts: list[str] = field(default_factory=list)

    def run(self) -> Update:
        document = self.files.document
        model = document.read(self.options)
        translation = translate(model, title(self.source), self.options)
        claims = self._claims(model, translation, self.state)
        if self.options.fix and _drops_weights(document, claims):
            self.warnings.append(
                "the module was converted with --fix and lacks some of the file's "
                "weights, so those stay untrained, as in a branch that it doesn't take"
            )
        change = resize(claims, translation)
        for claim in claims:
            claim.examine()
        with self.files.staged():
            before = shapes.Before(document, self.options) if change else None
            inversion = Inversion(Readers(model.graph), self.files, claims)
            inversion.run()
            if keys := inversion.copies.keys:
                self.doubts.append(f"tensor {keys[0]!r} has trained apart from a copy")
            if before and change:
                self.doubts += shapes.follow(before, change, self.files)
                self.warnings += change.warnings(model)
            rounding = self._rounding(claims)
            if any(claim.changed for claim in claims):
                self.warnings += calibration_warnings(model.graph)
            size = self.files.write()
            report = self._check(
                as_rounded(claims, translation), size, change.sizes if change else {}
            )
        changed = list(dict.fromkeys(claim.key for claim in claims if claim.changed))
        files = self.files
        return Update(files.out, files.data, changed, rounding, report, self.warnings)

    def _claims(self, model: Model, made: Translation, state: State) -> list[Claim]:
        """`state` has the keys of the module that the user holds."""
        module = self.module
        if not module.equals(made.code):
            if module.edited:
                self.doubts.append(f"{module.path} has been edited")
            if module.is_older or not module.edited:
                return older.claims(model, made, module, state, self.doubts)
            shared = state.keys() & made.tensors.keys()
            resized = any(state[k].shape != made.tensors[k].shape for k in shared)
            module.check_methods(made.code, resized)
        check_keys(state, made.tensors)
        claims = [
            Claim(key, stored.recipe, state[key], made.uses[key])
            for key, stored in made.tensors.items()
            if not key.endswith("num_batches_tracked")
        ]
        return fold_norms(claims, made)

    def _rounding(self, claims: list[Claim]) -> dict[str, float]:
        errors = {claim: error for claim in claims if (error := claim.rounding())}
        if lost := [
            c for c, error in errors.items() if error > c.moved / 2 and not c.resized
        ]:
            self.warnings.append(
                f"rounding undoes much of the training in {len(lost)} tensors: "
                f"{lost[0].key!r} moved by {lost[0].moved:.2g} of its norm, and is "
                f"off by {errors[lost[0]]:.2g}; measure the new file on your own data"
            )
        return {claim.key: error for claim, error in errors.items()}

    def _check(
        self, rounded: State, size: int, sizes: Mapping[str, int]
    ) -> Report | None:
        """The module gets its weights as the file has rounded them."""
        if size > _LARGEST_CHECKED and not self.doubts:
            return self._unchecked("it is over 2 GB, and running it takes much memory")
        state = self.state | rounded
        try:
            import_onnxruntime()
            found = check.compare(
                self.files.model, self.options, self.module.path, state, sizes
            )
        except Error as error:
            error.file = None
            if not self.doubts and not self._source_passes():
                return self._unchecked(str(error))
            raise self._refusal(f"it can't be checked: {error}") from error
        if found.status == "failed":
            if not self.doubts and not self._source_passes():
                return self._unchecked("even the source differs from its conversion")
            raise self._refusal(
                f"onnxruntime's results differ from the module's\n{found}"
            )
        if found.status == "random" and self.doubts:
            self.warnings.append(
                f"{self.doubts[0]}, and random numbers hide the result"
            )
        return found

    def _source_passes(self) -> bool:
        """If it doesn't, then neither does a failure say anything about the weights."""
        try:
            return verify(self.source, **self.options.chosen()).status != "failed"
        except Error:
            return False

    def _unchecked(self, reason: str) -> Report | None:
        self.warnings.append(
            f"the new file wasn't checked against the module: {reason}"
        )
        return None

    def _refusal(self, finding: str) -> UnsupportedError:
        cause = f"{self.doubts[0]}, and " if self.doubts else ""
        return UnsupportedError(
            f"{self.files.out} wasn't written: {cause}{finding}\n"
            "only weights and sizes can go back; export others with torch.onnx.export"
        )


def _drops_weights(document: Document, claims: list[Claim]) -> bool:
    held = {id(document.home(source)) for claim in claims for source in claim.sources}
    return any(
        id(tensor) not in held and sum(size > 1 for size in tensor.dims) > 1
        for tensor in document.tensors()
        if tensor.data_type not in (TensorProto.INT64, TensorProto.BOOL)
    )
