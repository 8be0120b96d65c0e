"""Names the classes: as the file does, or else for what they do."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping

from onnx2fx.ir.identifiers import identifier, singular, snake_case
from onnx2fx.ir.module import ModuleClass
from onnx2fx.ir.notes import Path
from onnx2fx.ir.program import Program, Record
from onnx2fx.recover.class_kinds import PLAIN_KINDS, Contents
from onnx2fx.recover.paths import common_prefix

# Attribute names that say nothing of what a module does.
_VAGUE = re.compile(r".{0,2}|model|module|net|block|conv|fn|item.*|self|Wrapper")
_GENERIC = ("Layer", "Block")
# Of the paths that onnx2fx makes up, those that say more than a module's contents.
_PLACES = ("Stem", "Stage", "Head", "Tower", "Shortcut", "Branch")
_ACRONYMS = "mlp ffn fpn dfl gru lstm rnn rpn stft cnn se".split()
_WORDS = {"attn": "Attention", "emb": "Embedding", "roi": "RoI"}
_WORDS |= {word: word.upper() for word in _ACRONYMS}

Rivals = dict[ModuleClass, Contents]
# Gives each of the classes of one name a word to put in front, or none.
Distinction = Callable[[Rivals], list[str]]


def name_classes(program: Program) -> None:
    *inner, root = program.classes
    root.name = "Model"
    contents = {}
    for cls in inner:
        calls = (call for module in cls.instances for call in module.calls)
        contents[cls] = Contents(max(calls, key=lambda call: len(call.steps)))
        cls.name = _class_name(cls, contents[cls], program)
    for name, rivals in _rivals(contents).items():
        for cls in rivals:
            kinds = {each.kind for each in rivals.values()}
            if name in _GENERIC and len(kinds) > 1 and contents[cls].kind != "Block":
                cls.name = contents[cls].kind
    for distinction in (
        _by_branch,
        *[_by_quality] * 2,
        _by_nesting,
        _by_parent,
        _by_order,
        _by_size,
    ):
        for name, rivals in _rivals(contents).items():
            for cls, word in zip(rivals, distinction(rivals), strict=True):
                cls.name = name if word in name else identifier(word + name, "Block")


def _rivals(contents: Rivals) -> dict[str, Rivals]:
    by_name = defaultdict[str, Rivals](dict)
    for cls, each in contents.items():
        by_name[cls.name][cls] = each
    return {name: rivals for name, rivals in by_name.items() if len(rivals) > 1}


def _class_name(cls: ModuleClass, contents: Contents, program: Program) -> str:
    paths = [module.path for module in cls.instances]
    if name := _majority([_recorded(path, program.class_names) for path in paths]):
        return identifier(name[0].upper() + name[1:], "Block")
    names = [*map(_from_path, paths)]
    # `down_blocks`, `up_blocks` and `mid_block` have their last word in common.
    words = [tuple(re.findall("[A-Z][a-z]+|[A-Z]+", name))[::-1] for name in names]
    name = _majority(names) or "".join(common_prefix(words)[::-1])
    is_one_block = name == "Stage" and not any(
        m.sequential or m.indices for _, m in cls.instances[0].modules()
    )
    if program.record is Record.NONE and (is_one_block or name not in _PLACES):
        name = name if contents.kind == "Block" else ""
    if all(path[-1:] == ("model",) for path in paths):
        return _network(cls, contents)
    # Of `body[3]` or `features[3]`, the file says only that it is an item.
    is_item = name.endswith("Block") and "block" not in "".join(paths[0]).lower()
    is_known = (is_item or name == "Feature") and contents.kind not in PLAIN_KINDS
    is_cnn = contents.convolves and not contents.attentions
    is_plain = (is_cnn and name in _GENERIC) or (is_known and (is_cnn or not is_item))
    if is_plain or _VAGUE.fullmatch(name.lower()):
        return contents.kind
    return identifier(name, "Block")


def _network(cls: ModuleClass, contents: Contents) -> str:
    """A module called `model` is all of the network, or all but its head."""
    members = cls.instances[0].members
    if {"encoder", "decoder"} <= members.keys():
        return "EncoderDecoder"
    if contents.kind == "Transformer" and len(members) > 2:
        return contents.kind
    return identifier(f"{_from_path(cls.instances[0].path[:-1])}Network", "Block")


def _majority(names: list[str]) -> str:
    [(name, count)] = Counter(names).most_common(1)
    return name if 2 * count > len(names) else ""


def _recorded(path: Path, recorded: Mapping[Path, str]) -> str:
    return "" if (name := recorded.get(path, "")) == "Sequential" else name


def _from_path(path: Path) -> str:
    words = [name for name in path if not name.isdigit()]
    if words[-1:] == ["self"] and len(words) > 1:
        return f"Self{_title(words[-2])}"
    word = re.sub(r"[_\d]+$", "", words[-1]) if words else ""
    if _VAGUE.fullmatch(singular(word)) or "".join(path[-2:]).isdigit():
        return ""
    if path[-1].isdigit():
        listed = singular(word) != word or word.endswith(("layer", "block", "stage"))
        word = singular(word) if listed else f"{word}_block"
    return _title(word)


def _title(name: str) -> str:
    words = re.sub(r"(?<=[a-z]{3})(layer|block|norm)$", r"_\1", name).split("_")
    return "".join(_WORDS.get(snake_case(w)) or w[:1].upper() + w[1:] for w in words)


def _by_branch(rivals: Rivals) -> list[str]:
    """One in the encoder and one in the decoder, say."""
    places = [common_prefix(m.path for m in cls.instances) for cls in rivals]
    depth = len(common_prefix(places))
    # A class's own attribute has given it its name already.
    words = [_from_path(p[: depth + 1]) if len(p) > depth + 1 else "" for p in places]
    fit = len({*words} - {""}) > 1 and not set(words) & {*_PLACES, *_GENERIC}
    return words if fit else [""] * len(words)


def _by_quality(rivals: Rivals) -> list[str]:
    """The most telling one that all instances of a class have, and some rival lacks."""
    own = [*map(_shared_qualities, rivals)]
    plainest = min(own, key=len)
    said = "".join(cls.name for cls in rivals)
    new = ([w for w in each if w not in plainest and w not in said] for each in own)
    return [words[0] if words else "" for words in new]


def _shared_qualities(cls: ModuleClass) -> list[str]:
    first, *others = (Contents(m.calls[0]).qualities for m in cls.instances)
    return [word for word in first if all(word in each for each in others)]


def _by_nesting(rivals: Rivals) -> list[str]:
    paths = {module.path for cls in rivals for module in cls.instances}
    inner = (all(m.path[:-1] in paths for m in cls.instances) for cls in rivals)
    return ["Inner" * each for each in inner]


def _by_parent(rivals: Rivals) -> list[str]:
    parents = [_parent_name(cls) for cls in rivals]
    return parents if len(set(parents)) > 1 else [""] * len(parents)


def _parent_name(cls: ModuleClass) -> str:
    names = set()
    for module in cls.instances:
        path = module.path
        while path and path[-1].isdigit():
            path = path[:-1]
        names.add(_from_path(path[:-1]) if len(path) > 1 else "")
    return names.pop() if len(names) == 1 else ""


def _by_order(rivals: Rivals) -> list[str]:
    """One that is there only once, before all the others or after them."""
    calls = [call for cls in rivals for m in cls.instances for call in m.calls]
    graphs = {node.graph for call in calls for node in call.steps[:1]}
    starts = {cls: [m.calls[0].steps[0] for m in cls.instances] for cls in rivals}
    words = dict.fromkeys(rivals, "")
    for word, pick in (("First", min), ("Last", max)) if len(graphs) == 1 else ():
        cls = pick(rivals, key=lambda each: pick(starts[each]))
        if len(cls.instances) == 1 and [*words.values()].count("") > 1:
            words[cls] = word
    return [*words.values()]


def _by_size(rivals: Rivals) -> list[str]:
    sizes = [(len(each.kernels), len(each.steps)) for each in rivals.values()]
    words = {min(sizes): "Small" * (len(sizes) > 2), max(sizes): "Large"}
    return [words.get(size, "") if sizes.count(size) == 1 else "" for size in sizes]
