"""This module turns `handle[cells, genes]` into positions, and detects reordered frames."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from beam_io.errors import InvalidArgument
from beam_io.text import listed


def positions(index: object, size: int, names: Callable[[], pd.Index], what: str) -> np.ndarray:
    """Returns the positions that a mask, a slice, integers or names select along an axis of `size`.
    `names` is called only if the index needs them, since they must be read."""
    try:
        return _positions(index, np.arange(size), names)
    except (IndexError, KeyError, TypeError, ValueError) as error:
        raise InvalidArgument(
            f"Cannot select {what}: {error}.\nGive a mask, positions, a slice or names."
        ) from None


def _positions(index: object, every: np.ndarray, names: Callable[[], pd.Index]) -> np.ndarray:
    """Selects from `every` position of the axis. The caller completes the errors' messages."""
    if isinstance(index, slice):
        if isinstance(index.start, str) or isinstance(index.stop, str):
            return every[names().slice_indexer(index.start, index.stop, index.step)]
        return every[index]
    chosen = np.atleast_1d(np.asarray(index))
    if chosen.ndim == 2 and 1 in chosen.shape:  # As from the sums of a sparse matrix.
        chosen = chosen.ravel()
    if chosen.ndim > 1 or pd.isna(chosen).any():
        raise ValueError("the index has missing values, or several dimensions")
    if chosen.dtype == object:
        chosen = np.array(chosen.tolist())
    if chosen.dtype.kind in "UT":
        if unknown := chosen[~pd.Index(chosen).isin(names())].tolist():
            raise ValueError(f"none is named {listed(unknown)}")
        return names().get_indexer_for(chosen)
    if chosen.dtype == bool and isinstance(index, pd.Series) and reordered(index.index, names()):
        raise ValueError("the mask has them in another order")
    return every[chosen if chosen.size else []]


def reordered(new: pd.Index, old: pd.Index) -> bool:
    """Whether two indexes hold the same names in a different order."""
    if new.equals(old):
        return False
    after, before = list(map(str, new)), list(map(str, old))
    return after != before and sorted(after) == sorted(before)


def moved(new: pd.DataFrame, old: pd.DataFrame, in_place: bool) -> bool:
    """Whether the rows of `new` look like those of `old` in another order, judging by their names
    and then by their values. `in_place` says that the user changed the frame itself."""
    if in_place and new.index.equals(old.index):
        return False
    if old.index.is_unique:
        places = old.index.get_indexer(new.index)
        elsewhere = places[(places >= 0) & (places != np.arange(len(places)))]
        if len(elsewhere) > len(old) / 2 and (np.diff(elsewhere) < 0).any():
            return True
    # A merge leaves the names in a column, if anywhere.
    added = (
        pd.Index(own) for name, own in new.items() if name not in old and own.dtype.kind == "O"
    )
    if any(reordered(names, old.index) for names in (new.index, *added)):
        return True
    if not (shared := [name for name in old if name in new]):
        return False
    after, before = (
        pd.util.hash_pandas_object(frame[shared], index=False, categorize=False).to_numpy()
        for frame in (new, old)
    )
    return not np.array_equal(after, before) and np.array_equal(np.sort(after), np.sort(before))
