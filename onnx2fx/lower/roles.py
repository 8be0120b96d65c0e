"""Decides which stored tensors are learned, and so become parameters.

A float tensor is learned unless its use or its values show it to be fixed, since
freezing a weight by mistake is silent. A name only settles what those leave open, such
as whether zeros are a constant or a bias that was never trained.
"""

import re
from collections import Counter

from onnx2fx.lower import numbers, tables
from onnx2fx.lower.uses import Uses, is_quantised
from onnx2fx.reader.model import Model
from onnx2fx.reader.stored import Stored

_PARAMETER_NAME = re.compile(
    r"(^|[._/])(weight|bias|gamma|beta|kernel|logit_scale|token|embedding)s?\d*$"
    r"|\.[wb]_\d+$|/ReadVariableOp(_\d+)?:0$",
    re.I,
)
_TABLE_NAME = re.compile(
    r"(^|[._/:])((inv_)?freqs?|anchors?|priors?|strides?|grids?|mask|mean|std|cos|sin"
    r"|window|zero_point|const_fold_opt|[Cc]onstant|val|pe)"
    r"(_cache[d]?|_output|_grid|_cis|[._]*\d+)*$"
)
# Filters that are used as if they were a layer's weight.
_KERNEL_NAME = re.compile(r"(^|[._/])(inv_freq|mel_(basis|filters?)|mel_scale\.fb)$")
_STATISTIC_NAME = re.compile(r"(^|[._/])(running|moving)_(mean|var|variance)\b")
_SCALE_NAME = re.compile(r"(quantized|weight|\d)_scales?$")
# What PyTorch's exporters call a number in the model's source code.
_LITERAL_NAME = re.compile(
    r"/Constant(_\d+)?_output_0$|^(val_\d+|scalar_tensor_default(_\d+)?)$"
)
_MODULE_PATH = re.compile(r"[A-Za-z_]\w*(\.\w+)*\.[A-Za-z_]\w*(\.\d+)?")
_PLAIN_NAME = re.compile(r"(?!const|tensor|scalar)[a-z]\w*[a-z]\d*", re.I)
_QUANTISERS = ("QuantizeLinear", "DequantizeLinear")
_LARGEST_EPS = 1e-3
_MIN_REPEATS = 3
_MAX_COLOURS = 4


def mark_learned(model: Model) -> None:
    graph = model.graph
    # The file's own nodes, which dequantising leaves as they were.
    calibrated = any(node.op_type in _QUANTISERS for node in model.proto.graph.node)
    roles = _Roles(Uses(graph), calibrated)
    floats = [
        (name, stored)
        for each in graph.walk()
        for name, stored in each.constants.items()
        if stored.dtype.is_floating_point and stored.dtype.itemsize > 1
        if stored.numel and not stored.narrow and name not in model.fixed
    ]
    for name, stored in floats:
        if stored.numel == 1:
            # Half precision leaves too few digits to judge by, so each use counts.
            count = len(roles.uses.direct[name]) if stored.dtype.itemsize == 2 else 1
            roles.repeats[stored.read().item()] += count
    for name, stored in floats:
        roles.mark(name, stored)
    # Whatever its values, a bias is learned if its weight is.
    for name, stored in floats:
        size = stored.numel
        is_vector = size in stored.shape and not stored.learned
        if is_vector and roles.uses.is_bias(name, size) and not tables.is_mask(stored):
            stored.learned, stored.is_buffer = True, False


class _Roles:
    def __init__(self, uses: Uses, calibrated: bool) -> None:
        self.uses, self.calibrated = uses, calibrated
        self.repeats = Counter[float]()
        self.quantised = any(map(is_quantised, uses.constants.values()))

    def mark(self, name: str, stored: Stored) -> None:
        uses, stored.learned, stored.is_buffer = self.uses, False, False
        stored.loose = not uses.is_weight(name)
        if not stored.loose:
            stored.learned = not _is_filter(stored)
        elif self._takes_no_gradient(name, stored) or tables.is_mask(stored):
            # Left unfolded, it can join a batch norm that the file spells out.
            frozen = stored.name.endswith("running_var")
            stored.is_buffer = self._is_variance(name, stored) and not frozen
        elif tables.is_fixed_kernel(stored) or self._is_formula(name, stored):
            stored.is_buffer = _is_checkpoint_key(stored)
        elif len(stored.shape) == 2 and uses.is_looked_up(name):
            is_table = _TABLE_NAME.search(stored.name.replace("Constant", ""))
            stored.learned = not (is_table and tables.is_round(stored))
        else:
            stored.learned = not self._is_plain(stored) or self._is_fresh(name, stored)

    def _takes_no_gradient(self, name: str, stored: Stored) -> bool:
        """Whether it is a setting, a norm's statistic or a quantisation scale."""
        uses = self.uses
        if name not in uses.trainable:
            return True
        if name in uses.bounds and self._is_fixed_bound(stored):
            return True
        if _STATISTIC_NAME.search(stored.name) or uses.scales_integers(name):
            return True
        if self._is_variance(name, stored):
            return True
        # A quantiser names each scale like its zero point.
        sibling = f"{name.removesuffix('_scale')}_zero_point"
        if name.endswith("_scale") and sibling in uses.direct:
            return True
        return self.quantised and bool(_SCALE_NAME.search(stored.name))

    def _is_fixed_bound(self, stored: Stored) -> bool:
        """Whether calibration or a person set it. PACT and its like learn theirs."""
        if self.calibrated or self._is_plain(stored):
            return True
        values = stored.read()
        near_one = (values.double().abs() - 1).abs() <= _LARGEST_EPS
        return bool(near_one.all()) or numbers.is_famous(values)

    def _is_variance(self, name: str, stored: Stored) -> bool:
        under_root = stored.numel > 1 and self.uses.is_under_root(name)
        return under_root and not self.uses.scales_or_shifts(name)

    def _is_formula(self, name: str, stored: Stored) -> bool:
        """Whether it has values that a formula gives, and an initialiser seldom."""
        if _PARAMETER_NAME.search(stored.name):
            return False
        if stored.numel > 1:
            return tables.is_regular(stored)
        if self.uses.is_under_root(name) or self.uses.meets_only_sizes(name):
            return True
        value = stored.read()
        if self.uses.scales_scores(name) and numbers.is_attention_scale(value):
            return True
        return numbers.is_famous(value)

    def _is_plain(self, stored: Stored) -> bool:
        """Whether it has values that a person would type, and training not leave."""
        if stored.numel > 1:
            return tables.is_round(stored)
        if not stored.shape and _LITERAL_NAME.search(stored.name):
            return True
        value = stored.read()
        # Training doesn't end at one number several times.
        return self.repeats[value.item()] >= _MIN_REPEATS or numbers.is_round(value)

    def _is_fresh(self, name: str, stored: Stored) -> bool:
        """Whether plain values are where a parameter starts."""
        if _TABLE_NAME.search(stored.name):
            return False
        if _PARAMETER_NAME.search(stored.name) and stored.shape:
            return True
        if _is_attribute(stored) or stored.name == "logit_scale":
            return True
        if stored.numel == 1:
            return False
        if len(stored.shape) == 1 and tables.is_uniform(stored):
            long = stored.numel > _MAX_COLOURS
            return stored.initializer or (long and self.uses.scales_or_shifts(name))
        return stored.initializer and not tables.is_coarse(stored)


def _is_filter(stored: Stored) -> bool:
    named = _KERNEL_NAME.search(stored.name) and bool((stored.read() >= 0).all())
    return bool(named) or tables.is_fixed_kernel(stored)


def _is_attribute(stored: Stored) -> bool:
    return stored.initializer and bool(_MODULE_PATH.fullmatch(stored.name))


def _is_checkpoint_key(stored: Stored) -> bool:
    """Whether checkpoints may hold this fixed tensor under the file's name for it."""
    if not stored.initializer or _TABLE_NAME.search(stored.name):
        return False
    if _is_attribute(stored):
        return True
    plain = stored.numel > 1 and bool(_PLAIN_NAME.fullmatch(stored.name))
    return plain and not tables.is_coarse(stored)
