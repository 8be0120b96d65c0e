"""Names the classes."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping

from onnx2fx.graph.layer import Layer
from onnx2fx.graph.nodes import op_name, placeholders
from onnx2fx.structure.classes import Kind
from onnx2fx.structure.identifiers import camel_case, identifier, singular
from onnx2fx.structure.kinds import ACTIVATIONS, ATTENTION
from onnx2fx.structure.layout import New, Path
from onnx2fx.structure.outline import Block
from onnx2fx.structure.paths import common_prefix

# Attribute names that say nothing of what a module does.
_VAGUE = re.compile(r".{0,2}|model|module|net|block|conv|fn|item|self|Wrapper")


_GENERIC = ("Layer", "Block")
_BY_CALLS = {
    frozenset(["mul", "add"]): "Affine",
    frozenset(["matmul", "add"]): "Projection",
}


def name_classes(kinds: list[Kind], recorded: Mapping[Path, str]) -> None:
    *inner, root = kinds
    root.definition.name = "Model"
    for kind in inner:
        kind.definition.name = _class_name(kind, recorded)
    for tell_apart in (_by_place, _by_features, _by_inner_features, _by_branch):
        rivals: defaultdict[str, list[Kind]] = defaultdict(list)
        for kind in inner:
            rivals[kind.definition.name].append(kind)
        for name, group in rivals.items():
            for kind, better in zip(group, tell_apart(name, group), strict=True):
                kind.definition.name = better


def _class_name(kind: Kind, recorded: Mapping[Path, str]) -> str:
    paths = [tree.calls[0].path for tree in kind.instances]
    known = ("" if (n := recorded.get(path)) == "Sequential" else n for path in paths)
    names = Counter(
        _from_path(p) if n is None else n for p, n in zip(paths, known, strict=True)
    )
    [(name, count)] = names.most_common(1)
    if name in _GENERIC and len(kind.definition.members) == 1:
        name = _from_contents(kind) if "Conv" in _from_contents(kind) else name
    if name and 2 * count > len(paths):
        return identifier(name[0].upper() + name[1:], "Block")
    # `down_blocks`, `up_blocks` and `mid_block` have their last word in common.
    words = [tuple(re.findall("[A-Z][^A-Z]*", name))[::-1] for name in names]
    shared = "".join(common_prefix(words)[::-1])
    return _from_contents(kind) if _VAGUE.fullmatch(shared.lower()) else shared


def _from_path(path: Path) -> str:
    words = [name for name in path if not name.isdigit()]
    if words[-1:] == ["self"] and len(words) > 1:
        return f"Self{camel_case(words[-2])}"
    word = re.sub(r"_?\d+$", "", words[-1]) if words else ""
    if _VAGUE.fullmatch(singular(word)) or "".join(path[-2:]).isdigit():
        return ""
    if path[-1].isdigit():
        listed = singular(word) != word or word.endswith(("layer", "block", "stage"))
        word = singular(word) if listed else f"{word}_block"
    return word.upper() if word in ("mlp", "ffn", "fpn", "dfl") else camel_case(word)


def _from_contents(kind: Kind) -> str:
    tree = kind.instances[0]
    block = tree.calls[0]
    nodes = [node for each in block.walk() for node in each.graph.nodes]
    layers = [
        t.member.cls.__name__ for _, t in tree.walk() if isinstance(t.member, Layer)
    ]
    own = [op_name(node) for node in block.graph.nodes]
    attentions = sum(op_name(node) == ATTENTION for node in nodes)
    if block.path[-1:] == ("model",):
        return f"{_from_path(block.path[:-1])}Network"
    if attentions:
        is_layer = attentions <= 2 and sum("Norm" in name for name in layers) >= 2
        return "TransformerLayer" if is_layer else "AttentionBlock"
    if len(block.inputs) > 1 and any(u.op == "output" for u in block.outputs[0].users):
        return "Head"
    if _is_residual(block):
        return "ResidualBlock"
    if any("pool" in name for name in own):
        return "PoolBlock"
    if "cat" in own:
        return "ConcatBlock"
    if convolutions := sum("Conv" in name for name in layers):
        return "ConvBlock" if convolutions == 1 else "ConvStack"
    if not layers and any("norm" in name for name in own):
        return "Norm"
    if not layers and len(block.inputs) == 1:
        calls = frozenset(filter(None, own))
        if calls in _BY_CALLS:
            return _BY_CALLS[calls]
    if layers == ["Linear"] and {"chunk", "mul"} <= set(own):
        return "GatedLinear"
    return "MLP" if layers.count("Linear") > 1 else "Block"


def _is_residual(block: Block) -> bool:
    """Whether the input is added to something, as it is or through one layer."""
    inputs = placeholders(block.graph)[:1]
    near = [
        *inputs,
        *(user for x in inputs for user in x.users if user.op == "call_module"),
    ]
    sums = [u for node in near for u in node.users if op_name(u) == "add"]
    return any(len(u.all_input_nodes) == 2 for u in sums) and len(inputs[0].users) > 1


def _by_place(name: str, group: list[Kind]) -> list[str]:
    """Tell classes of one name apart by what holds them, or by what they hold."""
    parents = [_parent_name(kind) for kind in group]
    if len(set(parents)) == 1 or (name not in _GENERIC and not all(parents)):
        return [name] * len(group)
    return [
        _from_contents(kind)
        if not parent
        else name
        if parent in name
        else parent + name
        for kind, parent in zip(group, parents, strict=True)
    ]


def _by_features(name: str, group: list[Kind]) -> list[str]:
    return _with_extras(name, [_features(kind) for kind in group])


def _by_inner_features(name: str, group: list[Kind]) -> list[str]:
    if "With" in name:
        return [name] * len(group)
    inside = [[path for path, _ in kind.instances[0].walk() if path] for kind in group]
    return _with_extras(
        name, [[p[-1] for p in paths if not p[-1].isdigit()] for paths in inside]
    )


def _by_branch(name: str, group: list[Kind]) -> list[str]:
    """One in the encoder and one in the decoder, say."""
    places = [common_prefix(t.calls[0].path for t in kind.instances) for kind in group]
    depth = len(common_prefix(places))
    branches = [_from_path(p[: depth + 1]) if len(p) > depth else "" for p in places]
    if not all(branches) or len(set(branches)) < len(group):
        return [name] * len(group)
    return [name if branch in name else branch + name for branch in branches]


def _with_extras(name: str, features: list[list[str]]) -> list[str]:
    """Name each for something that the plainest of them lacks."""
    plainest = min(features, key=len)
    names = []
    for own in features:
        extra = [feature for feature in own if feature not in plainest]
        rarest = min(
            extra, key=lambda f: sum(f in other for other in features), default=""
        )
        names.append(f"{name}With{camel_case(rarest)}" if rarest else name)
    return names


def _parent_name(kind: Kind) -> str:
    names = set()
    for tree in kind.instances:
        path = tree.calls[0].path
        while path and path[-1].isdigit():
            path = path[:-1]
        names.add(_from_path(path[:-1]) if len(path) > 1 else "")
    return names.pop() if len(names) == 1 else ""


def _features(kind: Kind) -> list[str]:
    members = [
        path[0]
        for path, new in kind.definition.members
        if isinstance(new, New) and not path[0].isdigit()
    ]
    calls = (op_name(node) for node in kind.definition.graph.nodes)
    return [*members, *(name for name in calls if name in ACTIVATIONS)]
