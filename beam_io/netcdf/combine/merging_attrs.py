"""Merging attributes: those that agree are kept, and the rest are listed."""

import itertools
import json
from collections.abc import Collection, Iterable, Sequence

import numpy as np

from beam_io.netcdf.combine.projections import (
    DEFINITIONS,
    TRANSFORMS,
    differing_projection,
    differing_transform,
)
from beam_io.netcdf.description import Attrs
from beam_io.values import JSON

GRID_NAMES = {"lat", "lon", "latitude", "longitude", "x", "y"}


def _values(variants: Iterable[Attrs]) -> dict[str, list[JSON]]:
    """Returns each attribute's values, one for each way in which it is written."""
    texts: dict[str, dict[str, None]] = {}
    for name, text in itertools.chain(*variants):
        texts.setdefault(name, {})[text] = None
    return {name: list(map(json.loads, own)) for name, own in texts.items()}


def same_meaning(variants: Sequence[Attrs], keys: Collection[str]) -> dict[str, JSON]:
    """Returns the first spelling of each of these attributes, which are known to say one thing."""
    firsts = {key: text for own in reversed(variants) for key, text in own if key in keys}
    return {key: json.loads(text) for key, text in firsts.items()}


def projection_keys(concat: Sequence[str]) -> tuple[str, ...]:
    """Names the attributes that give a projection, on which files must agree.

    Tiles that follow each other in space each have their own corner, so their transforms may
    differ.
    """
    return DEFINITIONS + (() if GRID_NAMES.intersection(map(str.lower, concat)) else TRANSFORMS)


def merge_attrs(variants: Iterable[Attrs]) -> tuple[dict[str, JSON], list[str]]:
    """Returns the attributes on which all files that have them agree, and the others' names."""
    firsts: dict[str, str] = {}
    differing = set()
    for name, text in itertools.chain.from_iterable(variants):
        first = firsts.setdefault(name, text)
        if text != first and name not in differing and json.loads(text) != json.loads(first):
            differing.add(name)
    kept = {name: json.loads(text) for name, text in firsts.items() if name not in differing}
    return kept, sorted(differing)


def conflicting_mappings(variants: Sequence[Attrs], concat: Sequence[str]) -> list[str]:
    """Names the attributes on which one variable's projections differ, in CF's terms or as text."""
    values = _values(variants)

    def differ(name: str, own: list[JSON]) -> bool:
        first, *others = arrays = list(map(np.asarray, own))
        if all(array.dtype.kind in "if" for array in arrays):
            return any(o.shape != first.shape or not np.allclose(o, first, 1e-6, 0) for o in others)
        return name == "grid_mapping_name" and len({str(value).strip() for value in own}) > 1

    terms = values if "grid_mapping_name" in values else ()
    found = [name for name in terms if name not in TRANSFORMS and differ(name, values[name])]
    return found or conflicting_projections(variants, concat)


def conflicting_projections(variants: Sequence[Attrs], concat: Sequence[str]) -> list[str]:
    """Names the attributes whose projections or affine transforms differ in meaning."""
    if len(variants) < 2:
        return []
    keys = projection_keys(concat)
    decoded = [
        {
            k: json.loads(v)
            for k, v in own.items()
            if k in keys or ("grid_mapping_name" in own and k not in TRANSFORMS)
        }
        for own in map(dict, variants)
    ]
    return [key for key in (differing_projection(decoded), differing_transform(decoded)) if key]
