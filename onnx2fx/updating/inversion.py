"""Takes each trained tensor back through its recipe, into the file's tensors."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from onnx import TensorProto as T

from onnx2fx.errors import UnsupportedError
from onnx2fx.reader.recipes import Opaque, Patch, Recipe, Source, ingredients, merged
from onnx2fx.updating import streaming, tiles
from onnx2fx.updating.assembly import assembled
from onnx2fx.updating.claims import RESTORE, Claim, same_bits, tag, with_sources
from onnx2fx.updating.copies import Copies
from onnx2fx.updating.document import Home
from onnx2fx.updating.files import Files
from onnx2fx.updating.readers import Readers
from onnx2fx.updating.scales import Scales, is_integer_bias


@dataclass
class _Version:
    """Values for a tensor of the file, and the claims that agree on them."""

    source: Source
    patch: Patch
    claims: list[Claim]

    def absorbs(self, other: "_Version") -> bool:
        if other.source.shape != self.source.shape:
            return False
        try:
            pairs = (self.source, self.patch), (self.source, other.patch)
            self.patch = merged(pairs)[self.source]
        except UnsupportedError:
            return False
        self.claims += other.claims
        return True


class Inversion:
    def __init__(self, readers: Readers, files: Files, claims: Sequence[Claim]) -> None:
        self.claims = claims
        self.files, self.document = files, files.document
        self.copies, self.scales = (
            Copies(readers, self.document),
            Scales(readers, claims),
        )
        self._new: defaultdict[Claim, dict[str, Source]] = defaultdict(dict)  # by tag

    def run(self) -> None:
        wholes = assembled(self.claims)
        claims = list(dict.fromkeys(w for c in self.claims for w in wholes.get(c, [c])))
        biases = list(filter(is_integer_bias, claims))
        others = [claim for claim in claims if not is_integer_bias(claim)]
        for claim in others:
            claim.recipe = self.scales.freed(claim.recipe)
        self._invert(others)
        latest = {key: new for each in self._new.values() for key, new in each.items()}
        for claim in biases:
            self._follow_scales(claim, latest)
        self._invert(biases)
        for claim in claims:
            self._resize_the_rest(claim)
        for claim in self.claims:
            found = wholes.get(claim, [claim])
            if any(whole.changed for whole in found):
                new = {k: v for whole in found for k, v in self._new[whole].items()}
                claim.written = with_sources(claim.recipe, new)

    def _follow_scales(self, claim: Claim, latest: dict[str, Source]) -> None:
        """An integer bias counts in steps of its weight's scale, which may be new."""
        for source in claim.sources[1:]:
            leader = self.scales.leaders.get(tag(source))
            if leader and tag(leader) in latest and tag(source) not in latest:
                old, new = leader.read().flatten(), latest[tag(leader)].read().flatten()
                values = source.read().flatten()
                if claim.resized:
                    values, old = values[:1], old[:1]
                values = (values * (new / old).nan_to_num(1, 1, 1)).view(source.shape)
                latest[tag(source)] = self.files.put(self._home(source, claim), values)
            claim.changed |= tag(source) in latest
        claim.recipe = with_sources(claim.recipe, latest)

    def _resize_the_rest(self, claim: Claim) -> None:
        """Zero points that keep their value still need one for each new channel."""
        for source in claim.sources if claim.resized else ():
            home = self.document.home(source)
            is_new = tag(source) in self._new[claim]
            if isinstance(home, T) and not is_new and tuple(home.dims) != source.shape:
                self.files.put(home, source.read())

    def _invert(self, claims: Sequence[Claim]) -> None:
        tags = {c: dict.fromkeys(map(tag, _writable(c.recipe))) for c in claims}
        sharing: defaultdict[str, list[Claim]] = defaultdict(list)
        for claim in claims:
            if claim.changed and not tags[claim]:
                raise claim.refusal("the conversion worked it out", RESTORE)
            for key in tags[claim]:
                sharing[key].append(claim)
        groups = {
            key: group
            for key, group in sharing.items()
            if any(claim.changed for claim in group) and not self._streamed(group)
        }
        # A tensor is written, and forgotten, once its last claim has been heard.
        heard: defaultdict[str, list[_Version]] = defaultdict(list)
        for claim in claims:
            keys = [key for key in tags[claim] if key in groups]
            for source, patch in _patches(claim).items() if keys else ():
                new = _Version(source, patch, [claim])
                if (key := tag(source)) in keys and not any(
                    version.absorbs(new) for version in heard[key]
                ):
                    heard[key].append(new)
            for key in keys:
                if groups[key][-1] is claim and key in heard:
                    self._write(heard.pop(key))

    def _write(self, versions: list[_Version]) -> None:
        homes = self._homes(versions[0].source, [each.claims for each in versions])
        for home, version in zip(homes, versions, strict=True):
            source, claim = version.source, version.claims[0]
            old = source.read()
            patch = version.patch
            is_whole = patch.added is None and patch.mask.all()
            new = patch.values if is_whole else patch.over(old)
            claim.check_finite(old, new)
            is_own = home is self.document.home(source)
            if claim.resized or not (is_own and same_bits(old, new)):
                self._note(version.claims, source, self.files.put(home, new))
        self.copies.connect()

    def _streamed(self, group: list[Claim]) -> bool:
        """Whether these are views of one large tensor, which has now been written."""
        source = group[0].sources[0]
        home = self.document.home(source)
        if not isinstance(home, T) or not streaming.applies(group, home, self.document):
            return False
        versions = streaming.write(group, home, self.files)
        homes = self._homes(source, [claims for _, claims in versions])
        for own, (new, claims) in zip(homes, versions, strict=True):
            assert isinstance(own, T) and new.extent
            if new.extent != source.extent:
                self.document.point(own, new.extent, new.shape)
                self._note(claims, source, new)
        self.copies.connect()
        return True

    def _homes(self, source: Source, kinds: list[list[Claim]]) -> list[Home]:
        """A tensor of the file for each kind of claims. One has the original."""
        home = self._home(source, kinds[0][0])
        return self.copies.separate(source, home, kinds) if kinds[1:] else [home]

    def _home(self, source: Source, claim: Claim) -> Home:
        if home := self.document.home(source):
            return home
        raise claim.refusal("the file holds no such tensor", RESTORE)

    def _note(self, claims: list[Claim], old: Source, new: Source) -> None:
        for claim in claims:
            self._new[claim][tag(old)] = new


def _writable(recipe: Recipe) -> list[Source]:
    if isinstance(recipe, Source):
        return [recipe]
    free = recipe.free if isinstance(recipe, Opaque) else None
    return [each for part in ingredients(recipe)[:free] for each in _writable(part)]


def _patches(claim: Claim) -> dict[Source, Patch]:
    if not claim.changed and claim.is_computed:
        return {s: s.invert(s.read())[s] for s in _writable(claim.recipe)}
    if matrix := tiles.packed(claim.recipe):
        return streaming.requantised(claim, matrix)
    try:
        return claim.recipe.invert(claim.values())
    except UnsupportedError as error:
        raise claim.refusal(str(error), RESTORE) from error
