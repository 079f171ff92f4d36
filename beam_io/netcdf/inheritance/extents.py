"""Updates the attributes that state a dataset's extent, once a step has cut or changed its axes."""

from collections.abc import Iterator, Mapping

import numpy as np
import xarray as xr

from beam_io.netcdf.cf import times
from beam_io.netcdf.combine.projections import TRANSFORMS
from beam_io.netcdf.inheritance.cf_links import EXTENTS, SPACE, Extent
from beam_io.netcdf.inheritance.effects import positions_in, same_labels
from beam_io.netcdf.inheritance.lineage import Outline, inherited_keys
from beam_io.netcdf.inheritance.pointers import renamings


def follow_extents(dataset: xr.Dataset, outline: Outline) -> Iterator[tuple[str, str]]:
    """Removes the inherited extents that may be untrue now, and yields each one's owner and key.

    The owner is "" for the dataset. A GeoTransform is instead moved with its grid, if it can be.
    """
    variables = {str(name): variable for name, variable in dataset.variables.items()}
    stated = [
        (name, attrs, key)
        for name, attrs in (("", dataset.attrs), *((n, v.attrs) for n, v in variables.items()))
        if not EXTENTS.keys().isdisjoint(attrs)
        for key in inherited_keys(attrs)
        if key in EXTENTS
    ]
    if not stated:
        return
    renamed = renamings(variables)
    now = {dim: renamed.get(dim, dim) for dim in outline.sizes}
    altered = {dim: _altered(dataset, outline, dim, now[dim]) for dim in outline.sizes}

    def holds(extent: Extent) -> bool:
        """Returns whether no axis in the extent's directions has changed in its aspect."""
        dims = (dim for dim, aspects in altered.items() if extent.aspect in aspects)
        changed = {direction for dim in dims for direction in outline.directions.get(dim, SPACE)}
        return changed.isdisjoint(extent.directions)

    for name, attrs, key in stated:
        if key in TRANSFORMS and (grid := _grid_of(dataset, outline, now)):
            if not any(altered[dim] for dim in grid):
                continue
            axes = [
                (np.asarray(outline.axes[dim]), np.atleast_1d(dataset[now[dim]].values))
                for dim in grid
            ]
            if key.lower() == "geotransform" and (moved := _moved(key.value, axes)) is not None:
                attrs[key] = moved
                continue
        elif holds(EXTENTS[key]):
            continue
        del attrs[key]
        yield name, key


def _altered(dataset: xr.Dataset, outline: Outline, old: str, new: str) -> set[str]:
    """Returns the aspects (as in `Extent`) in which a dimension has changed since it was opened.

    `old` and `new` are its names then and now.
    """
    aspects = {"range", "spacing", "layout"}
    if old not in outline.axes:
        resized = dataset.sizes.get(new, outline.sizes[old]) != outline.sizes[old]
        return aspects if resized else set()
    if new not in dataset.variables:
        return aspects
    before, after = np.asarray(outline.axes[old]), np.ravel(dataset[new].values)
    if same_labels(before, after):
        return set()
    if after.size == before.size and positions_in(after, before) is not None:
        return {"layout"}
    # Months differ in length by a tenth.
    slack = 0.11 if times.calendar_of(before) else 0.02
    if np.isclose(_spacing(after), _spacing(before), rtol=slack, atol=0):
        return {"range", "layout"}
    return aspects


def _spacing(labels: np.ndarray) -> float:
    """Returns the median distance between neighbouring labels, or NaN if there is none."""
    numbers = times.ticks(labels).microseconds() if times.calendar_of(labels) else labels
    if numbers.size < 2 or numbers.dtype.kind not in "iuf":
        return np.nan
    return float(np.median(np.diff(np.sort(numbers.astype(float)))))


def _grid_of(
    dataset: xr.Dataset, outline: Outline, now: Mapping[str, str]
) -> tuple[str, str] | None:
    """Returns the old names of the x and y dimensions, if exactly one of each has a coordinate.

    `now` maps the old names of dimensions to their present ones.
    """
    there = [dim for dim in outline.axes if now.get(dim) in dataset.variables]

    def called(letter: str, *names: str) -> list[str]:
        def fits(dim: str) -> bool:
            attrs = dataset[now[dim]].attrs
            said = {dim.lower(), str(attrs.get("axis")).lower(), attrs.get("standard_name")}
            return not said.isdisjoint({letter, f"projection_{letter}_coordinate", *names})

        return list(filter(fits, there))

    xs, ys = called("x", "lon", "longitude", "easting"), called("y", "lat", "latitude", "northing")
    return (xs[0], ys[0]) if len(xs) == len(ys) == 1 else None


def _moved(transform: object, axes: list[tuple[np.ndarray, np.ndarray]]) -> object | None:
    """Returns GDAL's GeoTransform for the new grid, as text if the old one was text.

    `axes` has the old and new labels of x, and then of y. It returns None unless both grids are
    regular and the old one fits the transform.
    """
    try:
        terms = np.array(
            transform.replace(",", " ").split() if isinstance(transform, str) else transform, float
        )
        x0, dx, x_skew, y0, y_skew, dy = terms
    except (TypeError, ValueError):
        return None
    x, y = _corner_and_step(x0, dx, *axes[0]), _corner_and_step(y0, dy, *axes[1])
    if x is None or y is None or x_skew or y_skew:
        return None
    terms = np.array([x[0], x[1], 0, y[0], 0, y[1]])
    return " ".join(f"{term:.15g}" for term in terms) if isinstance(transform, str) else terms


def _corner_and_step(
    corner: float, step: float, old: np.ndarray, new: np.ndarray
) -> tuple[float, float] | None:
    """Returns a transform's outer edge and cell size along one axis, for the labels `new`.

    It returns None unless `old` are the centres of the cells given, and `new` are evenly spaced.
    """
    if not (step and new.size and {old.dtype.kind, new.dtype.kind} <= set("iuf")):
        return None
    # In halves of a cell from the corner, which is free of the coordinate's own rounding.
    before, after = (2 * (values.astype(float) - corner) / step for values in (old, new))
    if not np.allclose(np.sort(before), 1 + 2 * np.arange(old.size), rtol=0, atol=0.1):
        return None
    halves = np.round(after)
    stride = halves[1] - halves[0] if new.size > 1 else 2
    if not stride or not np.allclose(
        after, halves[0] + stride * np.arange(new.size), rtol=0, atol=0.1
    ):
        return None
    # GDAL writes rows from south to north, under a transform that runs from north to south.
    if before[0] > before[-1] and stride < 0:
        halves, stride = halves[::-1], -stride
    return corner + step * (halves[0] - stride / 2) / 2, step * stride / 2
