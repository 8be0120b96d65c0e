"""Says what a module does, in the field's own words."""

from collections import Counter
from functools import cached_property
from itertools import takewhile

from torch import fx, nn

from onnx2fx.ir.module import Invocation
from onnx2fx.ir.nodes import info, layer, op_name
from onnx2fx.ir.ops import Trait, has
from onnx2fx.passes.fuse.attention_operands import is_cross_attention
from onnx2fx.recover import roles
from onnx2fx.recover.anatomy import Anatomy, onward, streams
from onnx2fx.recover.blocks import steps
from onnx2fx.recover.blocks.steps import Kernel
from onnx2fx.recover.roles import is_norm

PLAIN_KINDS = ("Block", "ConvStack")  # these say little
_LONGEST_BLOCK = 12  # kernels in a row
_LETTERS = {Kernel.POINTWISE: "P", Kernel.DEPTHWISE: "D", Kernel.SPATIAL: "S"}
# By the kernels of the main path: without a residual sum, and with one.
_CONVOLUTIONS = {
    "DP": ("SeparableConv", "SeparableResidual"),
    "PD": ("DepthwiseBlock", "DepthwiseResidual"),
    "PDP": ("InvertedResidual", "InvertedResidual"),
    "DPP": ("ConvStack", "ConvNeXtBlock"),
    "PSP": ("Bottleneck", "Bottleneck"),
    "PS": ("ConvStack", "Bottleneck"),
    "SS": ("DoubleConv", "BasicBlock"),
    "PP": ("MLP", "FeedForward"),
}
_ACTIVATIONS = {name.lower(): name for name in nn.modules.activation.__all__}
del _ACTIVATIONS["softmax"]
_WINDOWS = {"attention.sliding_mask", "attention.within_window"}
_LINEAR_ATTENTION = {"attention.linear_attention", "delta_rule.gated_delta_rule"}


class Contents(Anatomy):
    """The steps of one call of a module."""

    def __init__(self, call: Invocation) -> None:
        super().__init__(sorted(n for n in call.steps if not info(n).host))
        self.inputs = list(filter(roles.is_activation, call.inputs))
        self.outputs = call.outputs
        self.calls = Counter(map(roles.kind, self.steps))
        self.attentions = list(filter(steps.attends, self.steps))
        self.form = "".join(_LETTERS.get(self.kernels[n], "?") for n in self.main)
        self.convolves = any("conv" in kind for kind in self.calls)
        self.norms = sum(map(is_norm, self.steps))
        self.upsamples = any(map(steps.upsamples, self.steps))
        self.pools = sum("pool" in roles.kind(node) for node in self.steps)
        self.joins = [node for node in self.steps if has(node, Trait.JOIN)]

    @cached_property
    def kind(self) -> str:
        later = (user for node in self.outputs for _, user in onward(node))
        ends = takewhile(lambda node: not steps.kernel_of(node), later)
        is_last = any(node.op == "output" for node in ends)
        is_first = all(node.op == "placeholder" for node in self.inputs)
        images = [node for node in self.inputs if info(node).rank == 4]
        if images[1:] and self.convolves and not self.attentions:
            if self.outputs[1:] and self.upsamples:
                return "FeaturePyramid"
            if is_last and not self.upsamples:
                return "Head"
        if self.attentions:
            return self._attention()
        if Kernel.LOOKUP in self.kernels.values():
            return "Embeddings"
        if sum(op_name(node) in _LINEAR_ATTENTION for node in self.steps) == 1:
            return "RecurrentLayer" if self.shortcuts else "LinearAttention"
        if any(map(roles.is_recurrent, self.steps)):
            return "Network" if is_first and is_last else "RecurrentBlock"
        if not self.main:
            return "SqueezeExcite" if self.gates else self._arithmetic()
        if not self.convolves:
            return self._dense()
        if is_first and is_last and len(self.main) > _LONGEST_BLOCK:
            return "Network"
        if self.outputs[1:] and self._continues_a_signal:
            return "ConvLayer" if self.shortcuts else "CausalConv"
        mixes = self.form.count("D") == 1 and not (images or self.upsamples)
        if mixes and len(self.shortcuts) == 2:
            return "MixerLayer"  # a convolution stands in attention's place
        return self._joining() or self._convolution()

    @property
    def _continues_a_signal(self) -> bool:
        """Whether its one convolution runs over a given state and then new samples."""
        joined = [n for n in self.joins if info(n).rank == 3]
        stateful = any(n.all_input_nodes[0].op == "placeholder" for n in joined)
        return stateful and sum(self.calls[k] for k in self.calls if "conv" in k) == 1

    def _attention(self) -> str:
        if len(self.attentions) > 2 or (self.attentions[1:] and len(self.main) > 11):
            return "Transformer"
        joins = (n for n in self.joins if not n.users.keys() & self.attentions)
        if len(self.shortcuts) > 1 and not any(joins):  # other than a cache's
            return "TransformerLayer"
        if self.shortcuts:
            return "AttentionBlock"
        return "CrossAttention" if self._is_cross else "SelfAttention"

    @property
    def _is_cross(self) -> bool:
        if self.attentions and all(map(is_cross_attention, self.attentions)):
            return True
        return sum(any(u in self.kernels for u in x.users) for x in self.inputs) > 1

    def _arithmetic(self) -> str:
        if self.calls["cos"] and self.calls["sin"]:
            return "RotaryEmbedding" if self.outputs[1:] else "SinusoidalEmbedding"
        if self.norms or self.calls["rsqrt"]:
            return "Norm"
        if self.pools or self.upsamples:
            return "Pooling" if self.pools else "Upsampling"
        return "Affine" if self.calls.keys() == {"mul", "add"} else "Block"

    def _dense(self) -> str:
        if len(self.shortcuts) > 1:
            return "MixerLayer" if len(self.main) <= 4 else "Stage"
        if any(map(steps.mixes_tokens, self.main)):
            return "TokenMixing"
        if self.shortcuts:
            return "FeedForward"
        gated = any(op_name(n) == "mul" and len(streams(n)) == 2 for n in self.steps)
        if len(self.main) == 1 and self.joins and info(self.joins[0]).rank == 4:
            shapes = (info(n).shape or () for n in (*self.inputs, self.joins[0]))
            if len({shape[1:3] for shape in shapes}) > 1:
                return "PatchMerging"
        if len(self.main) == 1:
            return "GatedLinear" if gated else "Projection"
        return "GatedMLP" if gated else "MLP"

    def _joining(self) -> str | None:
        """Of the blocks that concatenate."""
        if not self.joins:
            return None
        before = [n for n in self.joins if not self.depth[n]]
        if before and len(self.joins) == 1:
            return "UpBlock" if self.upsamples else self._dense_layer()
        if self.pools >= 3 and len(self.main) <= 2:
            return "SpatialPyramidPooling"
        fans_out = len(self.inputs) == 1 and len(self.inputs[0].users) > 2
        if self.upsamples and fans_out and len(self.main) <= 3:
            return "SpatialPyramidPooling"
        if self.upsamples or self.outputs[1:]:
            return "Backbone" if self.outputs[1:] else "UpBlock"
        if len(self.joins) > 2 and len(self.joins[-1].all_input_nodes) > 3:
            return "DenseBlock"
        branches = max(
            (len(self.depth.keys() & x.users) for x in self.inputs), default=0
        )
        if len(self.main) > _LONGEST_BLOCK and branches > 2:
            return None
        if branches > 2 or (
            branches == 2 and self.shortcuts.keys() - self._before_join
        ):
            on_images = info(self.joins[-1]).rank == 4
            return "InceptionBlock" if on_images else "ParallelConvs"
        if self.joins[-1] < self.main[-1] and len(self.main) >= 4:
            return "CSPBlock"
        return "ConcatBlock"

    @property
    def _before_join(self) -> set[fx.Node]:
        return {node for node in self.steps if node < self.joins[-1]}

    def _dense_layer(self) -> str:
        return "DenseLayer" if self._is_preactivated else "FusionBlock"

    @property
    def _is_preactivated(self) -> bool:
        return any(is_norm(n) and not self.depth[n] for n in self.steps)

    def _convolution(self) -> str:
        if self.outputs[1:]:
            return "Backbone"
        if len(self.shortcuts) > 1:
            return "Stage"
        dense = self.form == "PS" or (self.form == "P" and self.pools)
        if dense and self._is_preactivated and not self.shortcuts:
            return "Transition" if self.pools else "DenseLayer"
        if self.form in _CONVOLUTIONS:
            return _CONVOLUTIONS[self.form][bool(self.shortcuts)]
        if self.shortcuts:
            return "ResidualBlock"
        if self.upsamples:
            return "UpBlock"
        if len(self.main) > 1:
            return "ConvStack"
        called = layer(self.main[0])
        settings = called.arguments if called and self.form == "S" else {}
        tiles = settings.get("stride") == settings.get("kernel_size", 0)
        is_first = any(node.op == "placeholder" for node in self.inputs)
        return "PatchEmbedding" if tiles and is_first else "ConvBlock"

    @cached_property
    def qualities(self) -> list[str]:
        """What may set it apart from others of its kind, the most telling first."""
        projects = any(n in self.kernels for c in self.shortcuts.values() for n in c)
        masks = any(n.kwargs.get("attn_mask") is not None for n in self.attentions)
        kinds = (roles.kind(node).replace("_", "") for node in self.steps)
        act = next((kind for kind in kinds if kind in _ACTIVATIONS), "")
        found = {
            "Cross": self.attentions and self._is_cross,
            "Window": self.attentions
            and any((info(n).rank or 0) > 5 for n in self.steps),
            "Shifted": self.calls["roll"],
            "Causal": any(n.kwargs.get("is_causal") for n in self.attentions),
            "Sliding": not _WINDOWS.isdisjoint(map(op_name, self.steps)),
            "Masked": masks,
            "Gated": self.gates,
            "Up": self.upsamples,
            "Projection": projects,
            "Residual": self.shortcuts,
            "Depthwise": self.form == "D",
            "Pooled": self.pools,
            "Expanding": self.form == "PDP" and _widens(self.main[0]),
            "Normed": self.norms,
            _ACTIVATIONS.get(act, ""): act,
            "Strided": any(map(_is_strided, self.main)),
            "Padded": any(map(steps.pads, self.steps)),
            "Merging": self.inputs[1:],
        }
        return [word for word, holds in found.items() if holds]


def _is_strided(node: fx.Node) -> bool:
    called = layer(node)
    return bool(called and called.arguments.get("stride", 1) not in (1, (1, 1), [1, 1]))


def _widens(node: fx.Node) -> bool:
    called = layer(node)
    sizes = called.arguments if called else {}
    return bool(sizes.get("out_channels", 1) != sizes.get("in_channels", 0))
