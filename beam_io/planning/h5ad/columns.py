"""The rule that gives a column one type across inputs, and the conversion to that type."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from beam_io.errors import SchemaConflict
from beam_io.planning.grid import Region
from beam_io.planning.h5ad.description import Cells, Column
from beam_io.planning.inputs import Input, by_value
from beam_io.planning.layout import Findings
from beam_io.planning.values import Values, exact_cast

REBUILD = 'An append cannot change that. Rebuild the store with if_exists="replace".'
Variants = Mapping[Column, Sequence[Input]]


def merge_columns(what: str, variants: Variants, absent: bool, findings: Findings) -> Column:
    """The narrowest column that holds every variant. `absent` means that some rows have none."""
    typed = [column for column in variants if not column.empty] or list(variants)[:1]
    first = typed[0]
    missing = absent or any(column.missing for column in variants)
    if len({column.is_text for column in typed}) > 1:
        sorts = (("text" if c.is_text else "numbers", s) for c in typed for s in variants[c])
        findings.conflict(
            f"{what} holds {by_value(sorts)}.",
            "Convert, rename or drop the column in a step before the writer.",
        )
        return first
    dtype = np.result_type(*(column.dtype for column in typed))
    if all(column.categories is not None for column in typed):
        alike = len({(column.categories, column.ordered) for column in typed}) == 1
        if not alike and any(column.ordered for column in typed):
            findings.note(f"{what} is no longer ordered, as its categories differ between files.")
        categories = first.categories if alike else _union(typed, dtype)
        return Column(first.name, dtype.str, categories, alike and first.ordered, missing=missing)
    masked = missing if first.is_text else missing or any(column.masked for column in typed)
    masked = masked and dtype.kind in "biuO"
    if any(column.categories is not None for column in typed):
        findings.note(f"{what} is not categorical, as only some files hold it that way.")
    elif len({column.dtype for column in typed}) > 1:
        findings.note(f"{what} is widened to {dtype}, as its type differs between files.")
    if masked and not any(column.masked or column.missing for column in typed):
        findings.note(f"{what} is nullable, as some files have no value for it.")
    return Column(first.name, dtype.str, masked=masked, missing=missing)


@functools.lru_cache(maxsize=64)
def as_index(values: Values) -> pd.Index:
    """Cached, since every input looks its own names up in the same long list."""
    return pd.Index(values.array(), dtype=np.dtype(values.dtype))


def _union(columns: Sequence[Column], dtype: np.dtype) -> Values:
    found: set[Any] = set()
    for categories in {column.categories for column in columns}:
        found.update(categories.array().tolist() if categories else ())
    return Values.of(np.array(sorted(found), dtype), compress=True)


def extend_column(
    what: str, stored: Column, variants: Variants, absent: bool, findings: Findings
) -> Column:
    """A column of the store, with any new categories after its own."""
    typed = [column for column in variants if not column.empty]
    categorical = stored.categories is not None
    odd = [
        c for c in typed if c.is_text != stored.is_text or (categorical and c.categories is None)
    ]
    can_miss = categorical or stored.masked or np.dtype(stored.dtype).kind in "fc"
    if odd:
        kind = f"{'categories of ' * categorical}{'text' if stored.is_text else 'numbers'}"
        findings.conflict(
            f"{what} holds {kind} in the store, but not in {variants[odd[0]][0].name}.", REBUILD
        )
    elif not can_miss and (absent or any(column.missing for column in variants)):
        findings.conflict(
            f"The new files lack values for {what}, which is not nullable in the store.", REBUILD
        )
    elif stored.categories is not None and typed:
        known = stored.categories.array()
        offered = _union(typed, np.result_type(*(column.dtype for column in typed))).array()
        offered, lost = exact_cast(offered, known.dtype)
        new = offered[~pd.Index(offered).isin(known)]
        if lost.size or (new.size and stored.ordered):
            findings.conflict(
                f"{what} has categories that the store's cannot be extended by.", REBUILD
            )
        return replace(stored, categories=Values.of(np.concatenate([known, new]), compress=True))
    return stored


@dataclass(frozen=True)
class Conversion:
    """From one input's cells to a column's arrays: codes, values, or values and a mask."""

    dtype: str
    masked: bool
    categorical: bool
    empty: bool
    lookup: Values | None
    """What each of the input's codes becomes."""
    what: str

    @classmethod
    def between(cls, own: Column, merged: Column, what: str) -> "Conversion":
        lookup = own.categories
        if lookup is not None and merged.categories is not None:
            own_categories = lookup.array()[: 0 if own.empty else None]
            codes = as_index(merged.categories).get_indexer(
                cast(own_categories, np.dtype(merged.dtype), what)
            )
            lookup = Values.of(codes.astype(np.int32), compress=True)
        categorical = merged.categories is not None
        return cls(
            "<i4" if categorical else merged.dtype,
            merged.masked,
            categorical,
            own.empty,
            lookup,
            what,
        )

    def apply(self, values: np.ndarray, missing: np.ndarray) -> tuple[np.ndarray, ...]:
        out = np.full(values.shape, blank(self.dtype, self.categorical))
        if self.empty:
            missing = np.ones(values.shape, bool)
        else:
            known = (
                values[~missing] if self.lookup is None else self.lookup.array()[values[~missing]]
            )
            out[~missing] = cast(known, out.dtype, self.what)
        return (out, missing) if self.masked else (out,)


def blank(dtype: Any, categorical: bool = False) -> np.ndarray:
    """What is stored where a value is missing."""
    kind = np.dtype(dtype).kind
    return np.array(
        -1 if categorical else "" if kind == "O" else np.nan if kind in "fc" else 0, dtype
    )


def cast(values: np.ndarray, dtype: np.dtype, what: str) -> np.ndarray:
    if dtype.kind == "O":
        return values if values.dtype == object else values.astype(str).astype(object)
    held, lost = exact_cast(values, dtype)
    if lost.size:
        raise SchemaConflict(
            f"{what} has the value {lost[0]}, which the store's {dtype} cannot hold.\n"
            "Give it one type in all files, in a step before the writer, and write a new store."
        )
    return held


@dataclass(frozen=True)
class ColumnPayload:
    cells: Cells
    conversion: Conversion
    suffix: str = ""

    @property
    def source(self) -> Any:
        return self.cells.source

    def cut(self, region: Region) -> Self:
        return replace(self, cells=self.cells.cut(*region[0]))

    def read_into(self, outs: Sequence[np.ndarray]) -> None:
        for out, values in zip(outs, self.conversion.apply(*self.cells.read()), strict=True):
            out[...] = values + self.suffix if self.suffix else values
