"""This module converts an input's column to the type that the store gives it, changing no value."""

import functools
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import DTypeLike

from beam_io.engine.grid import Region
from beam_io.engine.lazy_arrays import Buffers, LazyArray
from beam_io.errors import SchemaConflict
from beam_io.h5ad.description import NAMES, Column
from beam_io.storage.source import Source
from beam_io.values import Values, exact_cast


@functools.lru_cache(maxsize=64)
def as_index(values: Values) -> pd.Index:
    """Returns the values as an index. It is cached, since every input looks its own names up in the
    same long list."""
    return pd.Index(values.array(), dtype=np.dtype(values.dtype))


@dataclass(frozen=True)
class Conversion:
    """Turns the arrays of one input's column into those of the store's column."""

    merged: Column
    """The column as the store holds it."""
    empty: bool
    """The input's column has no value at all."""
    lookup: Values | None
    """The code or value that each of the input's codes becomes, if its column is categorical."""
    what: str
    """The words that name the column in an error."""

    @classmethod
    def between(cls, own: Column, merged: Column, what: str) -> "Conversion":
        """Returns the conversion from an input's `own` column to the `merged` one."""
        lookup = own.categories
        if lookup is not None and merged.categories is not None:
            codes = _codes(lookup.array()[: 0 if own.empty else None], merged.categories, what)
            lookup = Values.of(codes, compress=True)
        return cls(merged, own.empty, lookup, what)

    def apply(self, values: np.ndarray, mask: np.ndarray | None = None) -> tuple[np.ndarray, ...]:
        """Returns the store's codes or values, followed by a mask if its column is nullable."""
        missing = is_missing(values, mask, codes=self.lookup is not None)
        out = np.full(values.shape, blank_cell(self.merged))
        if self.empty:
            missing = np.ones(values.shape, bool)
        else:
            known = values[~missing]
            known = known if self.lookup is None else self.lookup.array()[known]
            if self.lookup is None and (categories := self.merged.categories) is not None:
                known = _codes(known, categories, self.what)
            out[~missing] = cast(known, out.dtype, self.what)
        return (out, missing) if self.merged.masked else (out,)


def as_names(column: Column, *arrays: np.ndarray) -> np.ndarray:
    """Returns the arrays of an index as text, whatever type the index has."""
    return Conversion.between(column, NAMES, "a name").apply(*arrays)[0]


def _codes(values: np.ndarray, categories: Values, what: str) -> np.ndarray:
    """Returns the position of each value among the categories, or -1."""
    values = cast(values, np.dtype(categories.dtype), what)
    return as_index(categories).get_indexer(values).astype(np.int32)


def is_missing(values: np.ndarray, mask: np.ndarray | None = None, *, codes: bool) -> np.ndarray:
    """Returns which values are missing, going by the mask, or else by negative codes or NaN."""
    if mask is not None:
        return mask.astype(bool)
    if codes:
        return values < 0
    return np.isnan(values) if values.dtype.kind == "f" else np.zeros(values.shape, bool)


def blank(dtype: DTypeLike) -> np.ndarray:
    """Returns what an array of this type stores where a value is missing."""
    kind = np.dtype(dtype).kind
    return np.array("" if kind == "O" else np.nan if kind in "fc" else 0, dtype)


def blank_cell(column: Column) -> np.ndarray:
    """Returns what a column stores where a value is missing, which for a categorical is code -1."""
    return blank(column.dtype) if column.categories is None else np.array(-1, np.int32)


def distinct(values: np.ndarray, mask: np.ndarray | None = None) -> Values:
    """Returns the distinct values of a column that is not categorical, without the missing ones."""
    return Values.of(pd.unique(values[~is_missing(values, mask, codes=False)]), compress=True)


def as_pandas(column: Column, rows: int, *arrays: np.ndarray) -> pd.Series:
    """Builds a series from values, or codes, and a mask. Without `arrays`, all of it is missing."""
    values, missing = arrays or (np.full(rows, blank_cell(column)), np.ones(rows, bool))
    if column.categories is not None:
        categories = as_index(column.categories)
        return pd.Series(pd.Categorical.from_codes(values, categories, column.ordered))
    if column.masked and not column.is_text:
        return pd.Series(pd.array(values)).mask(missing)
    return pd.Series(values, dtype=values.dtype).mask(missing)


def cast(values: np.ndarray, dtype: np.dtype, what: str) -> np.ndarray:
    """Casts the values to `dtype`, and raises `SchemaConflict` if that would change one."""
    if dtype.kind == "O":
        return values if values.dtype == object else values.astype(str).astype(object)
    held, lost = exact_cast(values, dtype)
    if lost.size:
        raise SchemaConflict(
            f"{what} has the value {lost[0]}, which the store's {dtype} cannot hold.\n"
            "Give it one type in all files, in a step before the writer, and write a new store."
        )
    return held


@dataclass(frozen=True, eq=False)
class Converted(LazyArray):
    """Part of an input's column, which is converted to the store's type as it is read."""

    own: LazyArray
    conversion: Conversion
    suffix: str
    """The text that `index_unique` appends to each cell name."""

    @classmethod
    def of(cls, own: LazyArray, conversion: Conversion, suffix: str = "") -> Self:
        dtypes = blank_cell(conversion.merged).dtype, np.dtype(bool)
        return cls(own.shape, dtypes[: 1 + conversion.merged.masked], own, conversion, suffix)

    @property
    def sources(self) -> tuple[Source, ...]:
        return self.own.sources

    def _cut(self, region: Region) -> Self:
        return replace(self, own=self.own.cut(region))

    def read_into(self, outs: Buffers) -> None:
        for out, values in zip(outs, self.conversion.apply(*self.own.read()), strict=True):
            out[...] = values + self.suffix if self.suffix else values
