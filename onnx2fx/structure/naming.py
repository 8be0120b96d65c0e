"""Names the classes and their arguments."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping

from torch import fx

from onnx2fx.graph.layer import Layer
from onnx2fx.graph.nodes import info, op_name, placeholders, stored
from onnx2fx.structure import hints
from onnx2fx.structure.classes import Kind
from onnx2fx.structure.identifiers import camel_case, identifier, singular
from onnx2fx.structure.kinds import ACTIVATIONS, ATTENTION
from onnx2fx.structure.layout import Member, Path
from onnx2fx.structure.outline import Block
from onnx2fx.structure.paths import common_prefix

# Attribute names that say nothing of what a module does.
_VAGUE = re.compile(r".{0,2}|model|module|net|block|conv|fn|item|self|Wrapper")


def name_classes(kinds: list[Kind], recorded: Mapping[Path, str]) -> None:
    *inner, root = kinds
    root.definition.name = "Model"
    rivals: defaultdict[str, list[Kind]] = defaultdict(list)
    for kind in inner:
        rivals[_class_name(kind, recorded)].append(kind)
    for name, group in rivals.items():
        for kind, qualified in zip(group, _tell_apart(name, group), strict=True):
            kind.definition.name = qualified


def _class_name(kind: Kind, recorded: Mapping[Path, str]) -> str:
    paths = [tree.calls[0].path for tree in kind.instances]
    names = Counter(recorded.get(path) or _from_path(path) for path in paths)
    [(name, count)] = names.most_common(1)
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
    word = singular(word) if path[-1].isdigit() else word
    if _VAGUE.fullmatch(word):
        return ""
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
    if len(block.path) == 1 and len(kind.instances) == 1 and len(layers) > 12:
        return "Network"
    if attentions:
        is_layer = attentions <= 2 and sum("Norm" in name for name in layers) >= 2
        return "TransformerLayer" if is_layer else "AttentionBlock"
    if _is_residual(block):
        return "ResidualBlock"
    if any("pool" in name for name in own):
        return "PoolBlock"
    if "cat" in own:
        return "ConcatBlock"
    if convolutions := sum("Conv" in name for name in layers):
        return "ConvBlock" if convolutions == 1 else "ConvStack"
    return "MLP" if layers.count("Linear") > 1 else "Block"


def _is_residual(block: Block) -> bool:
    sums = [
        n
        for n in block.graph.nodes
        if op_name(n) == "add" and len(n.all_input_nodes) == 2
    ]
    return any(len(node.users) > 1 for node in placeholders(block.graph)) and bool(sums)


def _tell_apart(name: str, group: list[Kind]) -> list[str]:
    """By the module that holds each, or else by a member that only some have."""
    if len(group) == 1:
        return [name]
    parents = [_parent_name(kind) for kind in group]
    if len(set(parents)) == len(group):
        return [name if p in name else p + name for p in parents]
    features = [_features(kind) for kind in group]
    names = []
    for own in features:
        extra = [f for f in own if any(f not in other for other in features)]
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
    members = [path[0] for path, _ in kind.definition.members if not path[0].isdigit()]
    calls = (op_name(node) for node in kind.definition.graph.nodes)
    return [*members, *(name for name in calls if name in ACTIVATIONS)]


def name_arguments(
    kinds: list[Kind], paths: Mapping[Member, Path], root: Block
) -> None:
    # Of the modules that return a value, the outermost names it best.
    blocks = sorted(root.walk(), key=lambda block: -len(block.path))[:-1]
    makers = {node: block.path for block in blocks for node in block.outputs}
    for kind in kinds[:-1]:
        _name_arguments(kind, paths, makers)


def _name_arguments(
    kind: Kind, paths: Mapping[Member, Path], makers: Mapping[fx.Node, Path]
) -> None:
    blocks = [block for tree in kind.instances for block in tree.calls]
    has_stream = False
    for index, node in enumerate(placeholders(kind.definition.graph)):
        outer = [block.inputs[index] for block in blocks]
        dtype = info(node).dtype
        is_stream = (
            not has_stream
            and info(node).is_tensor
            and bool(dtype and dtype.is_floating_point)
        )
        names = {_argument_name(each, paths, makers, is_stream) for each in outer}
        name = names.pop() if len(names) == 1 else None
        if name is None:
            name = (
                hints.describe(outer[0])
                if info(node).host
                else "x"
                if is_stream
                else _by_use(node)
            )
        has_stream = has_stream or name == "x"
        node.meta["name"] = name


def _argument_name(
    outer: fx.Node,
    paths: Mapping[Member, Path],
    makers: Mapping[fx.Node, Path],
    is_stream: bool,
) -> str | None:
    if data := stored(outer):
        return hints.after_module(paths[data])
    if info(outer).host:
        return hints.describe(outer)
    if name := outer.meta.get("name") or hints.noun(outer):
        return str(name)
    if is_stream or len(outer.users) < 3:
        return None
    # Something that many layers share, such as a time embedding.
    while outer not in makers and len(outer.all_input_nodes) == 1:
        outer = outer.all_input_nodes[0]
    return hints.after_module(makers.get(outer, ())) if outer in makers else None


def _by_use(node: fx.Node) -> str:
    uses = {op_name(user) for user in node.users}
    if uses == {"add"}:
        return "residual"
    return hints.noun(node) or ("skip" if uses == {"cat"} else "y")
