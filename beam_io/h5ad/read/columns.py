"""This module turns a data frame's column into a `Column` and a lazy array of its values."""

import functools
from dataclasses import replace
from typing import TypeAlias

import numpy as np
import pandas as pd

from beam_io.engine import grid
from beam_io.engine.lazy_arrays import InMemory
from beam_io.h5ad.column_conversion import is_missing
from beam_io.h5ad.description import Column, GeneColumn
from beam_io.h5ad.read import tree
from beam_io.h5ad.read.known_lists import once_for_each_list, read_packed
from beam_io.h5ad.read.lazy_elements import InFile
from beam_io.limits import LIMITS
from beam_io.storage.source import Source
from beam_io.stores.opening import Container
from beam_io.values import Values, as_text, native

Loaded: TypeAlias = pd.Series | pd.Index | np.ndarray | pd.api.extensions.ExtensionArray


class Unsupported(Exception):
    """Raised for an element that the store cannot hold. The element is left out with a note."""


def values_of(node: tree.Node) -> tree.Array:
    """Returns the dataset that holds a column's values, or its codes if it is categorical."""
    if isinstance(node, tree.Array):
        return node
    if "codes" not in node and "values" not in node:
        raise ValueError("it has neither codes nor values")
    return node["codes" if "codes" in node else "values"]


def staged_column(
    name: str, node: tree.Node, source: Source, file: Container, rows: int
) -> tuple[Column, InFile]:
    """Describes a column of an open file, and returns its lazy values or codes, with any mask.

    A column that can have missing values is read once, a part at a time, to learn whether it does.
    """
    values, mask, categories = values_of(node), None, None
    if isinstance(node, tree.Group):
        mask, categories = (None, node["categories"]) if "codes" in node else (node["mask"], None)
    elif "categories" in node.attrs:  # anndata 0.7, where they also say whether they are ordered
        node = categories = node.parent[node.attrs["categories"]]
    if values.shape[:1] != (rows,) or (mask is not None and mask.shape != values.shape):
        raise ValueError(f"it does not have one value for each of {rows:,} rows")
    if values.ndim > 1 or values.dtype.kind not in "biufcOS":
        raise Unsupported(f"it has the type {values.dtype} and the shape {values.shape}")
    cells = InFile.of(source, values, *([] if mask is None else [mask]))

    labels = None if categories is None else read_packed(values_of(categories))
    some, every = False, True
    if mask is not None or labels is not None or values.dtype.kind == "f":
        telling = cells if mask is None else InFile.of(source, mask)
        for region in grid.bounded(cells.region, LIMITS.band_elements):
            (part,) = telling.cut(region).read_from(file)
            if labels is not None:
                # pandas validates the codes and the categories, as it does for anndata.
                pd.Categorical.from_codes(part, dtype=_pandas_type(labels))
            missing = is_missing(part, None if mask is None else part, codes=labels is not None)
            some, every = some or bool(missing.any()), every and bool(missing.all())
    if labels is not None:
        return _categorical(name, labels, node.attrs.get("ordered", False), some), cells
    dtype, empty = cells.dtypes[0].str, rows == 0 or (some and every)
    return Column(name, dtype, masked=mask is not None, missing=some, empty=empty), cells


@functools.lru_cache(maxsize=8)
def _pandas_type(categories: Values) -> pd.CategoricalDtype:
    return pd.CategoricalDtype(pd.Index(categories.array(), dtype=np.dtype(categories.dtype)))


def _categorical(name: str, categories: Values, ordered: object, missing: bool) -> Column:
    empty = 0 in categories.shape
    return Column(name, categories.dtype, categories, bool(ordered), missing=missing, empty=empty)


def staged_gene_column(
    name: str, node: tree.Node, source: Source, file: Container, rows: int
) -> GeneColumn:
    """Reads a column of var from an open file, with the result that `loaded_gene_column` gives for
    what anndata would load."""
    column, cells = staged_column(name, node, source, file, rows)
    coded = column.categories is not None
    column = replace(column, masked=column.masked and np.dtype(column.dtype).kind in "biu")
    if column.is_text and not (coded or column.missing):
        none = Values.of(np.zeros(rows, bool), compress=True)
        return GeneColumn(column, read_packed(values_of(node)), none)
    values, *mask = cells.read_from(file)
    missing = is_missing(values, *mask, codes=coded)
    if not coded:
        values[missing] = "" if column.is_text else 0
    return _gene_column(column, values, missing)


def loaded_gene_column(name: str, data: Loaded) -> GeneColumn:
    found = _packed_column(data)
    return replace(found, column=replace(found.column, name=name))


@once_for_each_list
def _packed_column(data: Loaded) -> GeneColumn:
    column, cells = loaded_column("", data)
    return _gene_column(column, *cells.arrays)


def _gene_column(column: Column, values: np.ndarray, missing: np.ndarray) -> GeneColumn:
    return GeneColumn(column, Values.of(values, compress=True), Values.of(missing, compress=True))


def names_of(index: pd.Index) -> np.ndarray:
    """Returns the labels of an index as text."""
    is_text = index.inferred_type == "string" and not index.hasnans
    return np.asarray(index if is_text else index.map(str), object)


@once_for_each_list
def packed_names(index: pd.Index) -> Values:
    """Returns the labels of an index as compressed text."""
    return Values.of(loaded_column("", names_of(index))[1].arrays[0], compress=True)


def loaded_column(name: str, data: Loaded) -> tuple[Column, InMemory]:
    """Describes a column in memory, and returns its values or codes with a mask of the missing
    ones. Raises `Unsupported` for types that AnnData cannot store."""
    if isinstance(data, pd.MultiIndex):
        raise Unsupported("it has an index of several levels")
    array = pd.Series(data, dtype=data.dtype, copy=False).array
    missing = np.asarray(pd.isna(array))
    some = bool(missing.any())
    if isinstance(array, pd.Categorical):
        categories = array.categories
        if isinstance(categories, pd.IntervalIndex):
            categories = categories.astype(str)
        labels = _packed_column(categories).values
        return _categorical(name, labels, array.ordered, some), InMemory.of(array.codes, missing)

    masked = not isinstance(array, pd.arrays.NumpyExtensionArray)
    present = np.asarray(array[~missing] if some else array)
    if present.dtype == object:
        kind = pd.api.types.infer_dtype(present)
        if kind in ("string", "bytes", "empty"):
            texts = present.tolist()
            if kind == "bytes" or not "".join(texts).isascii():
                present = np.array(list(map(as_text, texts)), object)
        elif kind in ("boolean", "integer", "floating", "mixed-integer-float"):
            present, masked = np.array(present.tolist()), masked or some
        else:
            raise Unsupported(f"it holds Python objects ({kind})")
    elif present.dtype.kind in "UT":
        present = present.astype(object)
    elif present.dtype.kind not in "biufc":
        raise Unsupported(f"AnnData has no encoding for {array.dtype}")
    values = present.astype(native(present.dtype))
    if some:
        values = np.full(len(array), "" if values.dtype == object else 0, values.dtype)
        values[~missing] = present
    masked = masked and values.dtype.kind in "biu"
    column = Column(name, values.dtype.str, masked=masked, missing=some, empty=bool(missing.all()))
    return column, InMemory.of(values, missing)
