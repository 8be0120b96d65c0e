"""Names the classes."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping

from torch import fx

from onnx2fx.ir.identifiers import camel_case, identifier, singular
from onnx2fx.ir.layer import Layer
from onnx2fx.ir.module import Maybe, ModuleClass, New
from onnx2fx.ir.nodes import op_name, placeholders
from onnx2fx.ir.notes import Path
from onnx2fx.ir.ops import Trait, has
from onnx2fx.ir.program import Program
from onnx2fx.recover.paths import common_prefix

# Attribute names that say nothing of what a module does.
_VAGUE = re.compile(r".{0,2}|model|module|net|block|conv|fn|item|self|Wrapper")


_GENERIC = ("Layer", "Block")
_BY_CALLS = {
    frozenset(["mul", "add"]): "Affine",
    frozenset(["matmul", "add"]): "Projection",
}


def name_classes(program: Program) -> None:
    *inner, root = program.classes
    root.name = "Model"
    for cls in inner:
        cls.name = _class_name(cls, program.class_names)
    for tell_apart in (_by_place, _by_features, _by_inner_features, _by_branch):
        by_name: defaultdict[str, list[ModuleClass]] = defaultdict(list)
        for cls in inner:
            by_name[cls.name].append(cls)
        for name, rivals in by_name.items():
            for cls, better in zip(rivals, tell_apart(name, rivals), strict=True):
                cls.name = better


def _class_name(cls: ModuleClass, recorded: Mapping[Path, str]) -> str:
    paths = [module.path for module in cls.instances]
    known = ("" if (n := recorded.get(path)) == "Sequential" else n for path in paths)
    names = Counter(
        _from_path(p) if n is None else n for p, n in zip(paths, known, strict=True)
    )
    [(name, count)] = names.most_common(1)
    if name in _GENERIC and len(cls.assignments) == 1:
        name = _from_contents(cls) if "Conv" in _from_contents(cls) else name
    if name and 2 * count > len(paths):
        return identifier(name[0].upper() + name[1:], "Block")
    # `down_blocks`, `up_blocks` and `mid_block` have their last word in common.
    words = [tuple(re.findall("[A-Z][^A-Z]*", name))[::-1] for name in names]
    shared = "".join(common_prefix(words)[::-1])
    return _from_contents(cls) if _VAGUE.fullmatch(shared.lower()) else shared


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


def _from_contents(cls: ModuleClass) -> str:
    module = cls.instances[0]
    call = module.calls[0]
    layers = [m.cls.__name__ for _, m in module.walk() if isinstance(m, Layer)]
    own = [op_name(node) for node in cls.forward.nodes]
    attentions = sum(has(node, Trait.ATTENTION) for node in call.steps)
    if module.path[-1:] == ("model",):
        return f"{_from_path(module.path[:-1])}Network"
    if attentions:
        is_layer = attentions <= 2 and sum("Norm" in name for name in layers) >= 2
        return "TransformerLayer" if is_layer else "AttentionBlock"
    if len(call.inputs) > 1 and any(u.op == "output" for u in call.outputs[0].users):
        return "Head"
    if _is_residual(cls.forward):
        return "ResidualBlock"
    if any("pool" in name for name in own):
        return "PoolBlock"
    if "cat" in own:
        return "ConcatBlock"
    if convolutions := sum("Conv" in name for name in layers):
        return "ConvBlock" if convolutions == 1 else "ConvStack"
    if not layers and any("norm" in name for name in own):
        return "Norm"
    if not layers and len(call.inputs) == 1:
        calls = frozenset(filter(None, own))
        if calls in _BY_CALLS:
            return _BY_CALLS[calls]
    if layers == ["Linear"] and {"chunk", "mul"} <= set(own):
        return "GatedLinear"
    return "MLP" if layers.count("Linear") > 1 else "Block"


def _is_residual(graph: fx.Graph) -> bool:
    """Whether the input is added to something, as it is or through one layer."""
    inputs = placeholders(graph)[:1]
    near = [
        *inputs,
        *(user for x in inputs for user in x.users if user.op == "call_module"),
    ]
    sums = [u for node in near for u in node.users if op_name(u) == "add"]
    return any(len(u.all_input_nodes) == 2 for u in sums) and len(inputs[0].users) > 1


def _by_place(name: str, rivals: list[ModuleClass]) -> list[str]:
    """Tell classes of one name apart by what holds them, or by what they hold."""
    parents = [_parent_name(cls) for cls in rivals]
    if len(set(parents)) == 1 or (name not in _GENERIC and not all(parents)):
        return [name] * len(rivals)
    return [
        _from_contents(cls) if not parent else name if parent in name else parent + name
        for cls, parent in zip(rivals, parents, strict=True)
    ]


def _by_features(name: str, rivals: list[ModuleClass]) -> list[str]:
    return _with_extras(name, [_features(cls) for cls in rivals])


def _by_inner_features(name: str, rivals: list[ModuleClass]) -> list[str]:
    if "With" in name:
        return [name] * len(rivals)
    inside = [[path for path, _ in cls.instances[0].walk() if path] for cls in rivals]
    return _with_extras(
        name, [[p[-1] for p in paths if not p[-1].isdigit()] for paths in inside]
    )


def _by_branch(name: str, rivals: list[ModuleClass]) -> list[str]:
    """One in the encoder and one in the decoder, say."""
    places = [common_prefix(m.path for m in cls.instances) for cls in rivals]
    depth = len(common_prefix(places))
    branches = [_from_path(p[: depth + 1]) if len(p) > depth else "" for p in places]
    if not all(branches) or len(set(branches)) < len(rivals):
        return [name] * len(rivals)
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


def _parent_name(cls: ModuleClass) -> str:
    names = set()
    for module in cls.instances:
        path = module.path
        while path and path[-1].isdigit():
            path = path[:-1]
        names.add(_from_path(path[:-1]) if len(path) > 1 else "")
    return names.pop() if len(names) == 1 else ""


def _features(cls: ModuleClass) -> list[str]:
    members = [
        path[0]
        for path, new in cls.assignments
        if isinstance(new, New | Maybe) and not path[0].isdigit()
    ]
    activations = (n for n in cls.forward.nodes if has(n, Trait.ACTIVATION))
    return [*members, *map(op_name, activations)]
