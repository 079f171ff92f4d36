"""These rules give a column one type across all inputs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from beam_io.engine.combiner import Findings
from beam_io.engine.inputs import Input, by_value
from beam_io.engine.target import REBUILD
from beam_io.h5ad.description import Column
from beam_io.values import Values, exact_cast

Variants = Mapping[Column, Sequence[Input]]
"""Each type that a column has, with the inputs in which it has that type."""


def merge_columns(what: str, variants: Variants, absent: bool, findings: Findings) -> Column:
    """Returns the narrowest column that holds every variant, and reports a mix of text and numbers.
    `absent` means that some inputs lack the column."""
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
        categories = (
            first.categories
            if alike
            else _union([c.categories for c in typed if c.categories], dtype)
        )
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


def _union(lists: Sequence[Values], dtype: np.dtype) -> Values:
    """Returns the sorted union of several lists of categories."""
    found = {value for values in set(lists) for value in values.array().tolist()}
    return Values.of(np.array(sorted(found), dtype), compress=True)


def extend_column(
    what: str, stored: Column, variants: Variants, absent: bool, findings: Findings
) -> Column:
    """Returns the store's column with any new categories after its own. An append cannot change its
    type, so variants that do not fit are reported as conflicts."""
    typed = [column for column in variants if not column.empty]
    odd = [column for column in typed if column.is_text != stored.is_text]
    categorical = stored.categories is not None
    can_miss = categorical or stored.masked or np.dtype(stored.dtype).kind in "fc"
    if odd:
        kind = f"{'categories of ' * categorical}{'text' if stored.is_text else 'numbers'}"
        findings.conflict(
            f"{what} holds {kind} in the store, but not in {variants[odd[0]][0].name}.", REBUILD
        )
        return stored
    if not can_miss and (absent or any(column.missing for column in variants)):
        findings.conflict(
            f"The new files lack values for {what}, which is not nullable in the store.", REBUILD
        )
    return with_categories(what, stored, [c.categories for c in typed if c.categories], findings)


def with_categories(
    what: str, stored: Column, offered: Sequence[Values], findings: Findings
) -> Column:
    """Appends to a categorical column the `offered` values that are not yet among its categories.
    Any other column is returned as it is."""
    if stored.categories is None or not offered:
        return stored
    known = stored.categories.array()
    union = _union(offered, np.result_type(*(values.dtype for values in offered))).array()
    union, lost = exact_cast(union, known.dtype)
    new = union[~pd.Index(union).isin(known)]
    if lost.size or (new.size and stored.ordered):
        findings.conflict(f"{what} has categories that the store's cannot be extended by.", REBUILD)
    return replace(stored, categories=Values.of(np.concatenate([known, new]), compress=True))
