"""Data frame columns, in a file or in memory, as a description and readable cells."""

from dataclasses import dataclass, replace
from typing import Any, Self

import h5py
import numpy as np
import pandas as pd

from beam_io.formats import hdf5, sniffing
from beam_io.planning.h5ad.description import BAND_ELEMENTS, Column
from beam_io.planning.values import Values, as_text, native
from beam_io.storage.source import Source


class Unsupported(Exception):
    """An element that the store cannot carry. It is left out with a note."""


@dataclass(frozen=True)
class LoadedCells:
    values: np.ndarray
    missing: np.ndarray
    source = None

    def cut(self, start: int, stop: int) -> Self:
        return replace(self, values=self.values[start:stop], missing=self.missing[start:stop])

    def read(self) -> tuple[np.ndarray, np.ndarray]:
        return self.values, self.missing


@dataclass(frozen=True)
class StagedCells:
    source: Source
    values: str
    mask: str | None
    codes: bool
    start: int
    stop: int

    def cut(self, start: int, stop: int) -> Self:
        return replace(self, start=self.start + start, stop=self.start + stop)

    def read(self) -> tuple[np.ndarray, np.ndarray]:
        with sniffing.opened(self.source) as file:
            return self.read_from(file.hdf5)

    def read_from(self, root: h5py.Group) -> tuple[np.ndarray, np.ndarray]:
        values = hdf5.read(root[self.values], self.start, self.stop)
        if self.mask is not None:
            return values, hdf5.read(root[self.mask], self.start, self.stop).astype(bool)
        return values, values < 0 if self.codes else _is_nan(values)


def _is_nan(values: np.ndarray) -> np.ndarray:
    return np.isnan(values) if values.dtype.kind == "f" else np.zeros(values.shape, bool)


def staged_column(name: str, node: Any, source: Source, rows: int) -> tuple[Column, StagedCells]:
    mask = categories = None
    ordered = False
    if isinstance(node, h5py.Dataset):
        values = node
        if "categories" in node.attrs:  # anndata 0.7
            categories = node.parent[node.attrs["categories"]]
            ordered = categories.attrs.get("ordered", False)
    elif "codes" in node:
        values, categories, ordered = (
            node["codes"],
            node["categories"],
            node.attrs.get("ordered", False),
        )
    elif "values" in node:
        values, mask = node["values"], node.get("mask")
    else:
        raise Unsupported("its encoding is unknown")
    if values.shape != (rows,) or values.dtype.kind not in "biufcOS":
        raise Unsupported(f"it has the type {values.dtype} and the shape {values.shape}")
    cells = StagedCells(
        source, values.name, None if mask is None else mask.name, categories is not None, 0, rows
    )

    some, every = False, True
    if mask is not None or categories is not None or values.dtype.kind == "f":
        for start in range(0, rows, BAND_ELEMENTS):
            missing = cells.cut(start, min(start + BAND_ELEMENTS, rows)).read_from(node.file)[1]
            some, every = some or bool(missing.any()), every and bool(missing.all())
    empty = rows == 0 or (some and every)
    if categories is None:
        dtype = hdf5.loaded_type(values)
        return Column(name, dtype.str, masked=mask is not None, missing=some, empty=empty), cells
    categories = categories if isinstance(categories, h5py.Dataset) else categories["values"]
    return _categorical(name, hdf5.read(categories, 0, len(categories)), ordered, some), cells


def _categorical(name: str, categories: np.ndarray, ordered: Any, missing: bool) -> Column:
    frozen = Values.of(categories, compress=True)
    return Column(
        name, frozen.dtype, frozen, bool(ordered), missing=missing, empty=not categories.size
    )


def loaded_column(name: str, data: Any) -> tuple[Column, LoadedCells]:
    """From a Series, an Index or an array."""
    if isinstance(data, pd.MultiIndex):
        raise Unsupported("it has an index of several levels")
    array = pd.Series(data, dtype=data.dtype, copy=False).array
    missing = np.asarray(pd.isna(array))
    some = bool(missing.any())
    if isinstance(array, pd.Categorical):
        categories = array.categories
        if isinstance(categories, pd.IntervalIndex):
            categories = categories.astype(str)
        values = loaded_column(name, categories)[1].values
        return _categorical(name, values, array.ordered, some), LoadedCells(
            np.asarray(array.codes), missing
        )

    masked = not isinstance(array, pd.arrays.NumpyExtensionArray)
    present = np.asarray(array[~missing])
    if present.dtype == object:
        kind = pd.api.types.infer_dtype(present)
        if kind in ("string", "bytes", "empty"):
            present = np.array([as_text(text) for text in present.tolist()], object)
        elif kind in ("boolean", "integer", "floating", "mixed-integer-float"):
            present, masked = np.array(present.tolist()), masked or some
        else:
            raise Unsupported(f"it holds Python objects ({kind})")
    elif present.dtype.kind in "UT":
        present = present.astype(object)
    elif present.dtype.kind not in "biufc":
        raise Unsupported(f"AnnData has no encoding for {array.dtype}")
    values = np.full(len(array), "" if present.dtype == object else 0, native(present.dtype))
    values[~missing] = present
    masked = masked and values.dtype.kind in "biu"
    column = Column(name, values.dtype.str, masked=masked, missing=some, empty=bool(missing.all()))
    return column, LoadedCells(values, missing)
