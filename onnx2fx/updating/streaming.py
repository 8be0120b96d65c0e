"""Writes a large tensor tile by tile, where its recipes allow that."""

import math
from dataclasses import replace

from onnx import TensorProto as T

from onnx2fx.reader.dtypes import NARROW
from onnx2fx.reader.recipes import Opaque, Patch, Source, merged
from onnx2fx.reader.stored import Stored
from onnx2fx.updating import tiles
from onnx2fx.updating.claims import Claim, same_bits, tag, with_sources
from onnx2fx.updating.document import Document
from onnx2fx.updating.files import Files
from onnx2fx.updating.state import at

Version = tuple[Source, list[Claim]]


def applies(claims: list[Claim], home: T, document: Document) -> bool:
    if not document.is_on_disk(home) or home.data_type in NARROW:
        return False
    views = (tiles.view_of(claim.recipe) for claim in claims)
    return all(v and math.prod(v.source.shape) > tiles.TILE_ITEMS for v in views)


def write(claims: list[Claim], home: T, files: Files) -> list[Version]:
    """One version of the tensor for each kind of claims that agree."""
    versions: list[Version] = []
    if parts := [claim for claim in claims if not _view(claim).is_whole]:
        versions.append((_written(parts, home, files), parts))
        for claim in parts:
            if not _holds(versions[0][0], claim):
                raise claim.refusal(
                    "it shares some items with another tensor, and they now differ",
                    "tie the two, or leave both out of training",
                )
    for claim in claims:
        if claim in parts:
            continue
        if agreeing := next((v for v in versions if _holds(v[0], claim)), None):
            agreeing[1].append(claim)
        else:
            versions.append((_written([claim], home, files), [claim]))
    return versions


def requantised(claim: Claim, matrix: Opaque) -> dict[Source, Patch]:
    """As `matrix.invert`, but only the packed tensors are ever whole in memory."""
    assert matrix.inverse
    operands, values = tiles.operand_rows(matrix), tiles.reader(claim.trained)
    wholes = [Stored("", each).copy() for each in matrix.operands[: matrix.free]]
    for band in tiles.bands(matrix.shape):
        new = matrix.inverse(
            values(band).to(matrix.dtype), matrix.free, *operands(band)
        )
        for whole, rows in zip(wholes, new, strict=False):
            if rows is not None:
                whole.view(matrix.shape[0], -1)[band] = rows
    pairs = zip(matrix.operands, wholes, strict=False)
    return merged(item for each, whole in pairs for item in each.invert(whole).items())


def _view(claim: Claim) -> tiles.View:
    view = tiles.view_of(claim.recipe)
    assert view
    return view


def _written(claims: list[Claim], home: T, files: Files) -> Source:
    first = _view(claims[0])
    source, changed = first.source, [claim for claim in claims if claim.changed]
    if not changed:
        return source
    if source.extent and not first.is_whole:
        extent = files.copy(home, source.extent)
    else:
        extent = files.allot(home, math.prod(source.shape) * source.dtype.itemsize)
    for claim in changed:
        view, dtype = _view(claim), claim.recipe.dtype
        as_stored = replace(claim.recipe, dtype=source.dtype)
        pairs = tiles.pieces(as_stored, claim.trained)
        for tile, (old, new) in zip(
            tiles.tiles(claim.recipe.shape), pairs, strict=True
        ):
            new = new.to(dtype)
            if dtype != source.dtype:  # unchanged items keep the bits that a cast drops
                new = old.where(old.to(dtype) == new, new.to(source.dtype))
                claim.check_finite(old, new)
            view.write(extent, tile, new)
    return at(extent, source.dtype, source.shape, source.name)


def _holds(version: Source, claim: Claim) -> bool:
    source = _view(claim).source
    if version.shape != source.shape:
        return False
    recipe = with_sources(claim.recipe, {tag(source): version})
    return all(
        same_bits(got, wanted.to(got.dtype))
        or same_bits(got, wanted.to(source.dtype).to(got.dtype))
        for got, wanted in tiles.pieces(recipe, claim.trained)
    )
