"""Projections that are given as text, which can say one thing in many ways."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from beam_io.quiet import quiet
from beam_io.values import JSON

if TYPE_CHECKING:
    import pyproj

DEFINITIONS = (
    "crs_wkt",
    "spatial_ref",
    "esri_pe_string",
    "proj4",
    "proj4text",
    "proj4string",
    "proj4_string",
    "proj4_params",
    "projparams",
    "epsg_code",
    "epsg",
    "EPSG",
    "crs",
)
"""The attributes that CF, GDAL, ESRI and others use, the most exact first."""
TRANSFORMS = ("GeoTransform", "geotransform", "affine_transform")


def differing_projection(variants: Sequence[Mapping[str, JSON]]) -> str | None:
    """Names the attribute to blame, unless all variants that give a projection give the same."""
    keys = (*DEFINITIONS, "grid_mapping_name")
    given = [(key, own) for own in variants if (key := next((k for k in keys if k in own), None))]
    texts = {"".join(str(own[key]).split()): (key, own) for key, own in given}
    if len(texts) < 2 or all(key == "grid_mapping_name" for key, _ in given):
        return None
    first, *others = (_parse(key, own) for key, own in texts.values())
    if first is not None and all(o is not None and _places_alike(first, o) for o in others):
        return None
    return min((key for key, _ in given), key=keys.index)


def differing_transform(variants: Sequence[Mapping[str, JSON]]) -> str | None:
    """Names an attribute whose affine transforms differ by more than rounding, if there is one."""
    for key in TRANSFORMS:
        found = [terms for own in variants if (terms := _six_numbers(own.get(key))) is not None]
        if not all(np.allclose(terms, found[0], 1e-7, 1e-12) for terms in found):
            return key
    return None


def _six_numbers(value: JSON) -> np.ndarray | None:
    """Returns the terms of an affine transform that is given as text or as numbers."""
    try:
        terms = np.array(
            value.replace(",", " ").split() if isinstance(value, str) else value, float
        )
    except (TypeError, ValueError):
        return None
    return terms[:6] if terms.shape in ((6,), (9,)) else None


def _parse(key: str, attrs: Mapping[str, JSON]) -> "pyproj.CRS | None":
    import pyproj

    try:
        with quiet():
            if key == "grid_mapping_name":
                return pyproj.CRS.from_cf(dict(attrs))
            return pyproj.CRS.from_user_input(attrs[key])
    except (pyproj.exceptions.CRSError, KeyError):
        return None


def _places_alike(a: "pyproj.CRS", b: "pyproj.CRS") -> bool:
    """Whether the same x and y are the same place in both, whatever their names and axis order."""
    import pyproj

    if a.equals(b, ignore_axis_order=True):
        return True
    points = np.array([[10.0, -70.0], [50.0, -20.0]]) * (1 if a.is_geographic else 1e4)
    try:
        moved = pyproj.Transformer.from_crs(a, b, always_xy=True).transform(*points)
    except pyproj.exceptions.ProjError:
        return False
    return bool(np.allclose(moved, points, rtol=1e-8, atol=0))
