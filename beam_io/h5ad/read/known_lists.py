"""This module reads a long list of strings once for all the files that have it.

The files of one study have the same table of genes, and making its strings would take most of a
small file's time. So the last few lists are kept. One in a file is recognised by a digest of all
its bytes, and one in memory by comparing every string.
"""

import collections
import functools
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import h5py
import pandas as pd

from beam_io.h5ad.read import tree
from beam_io.hdf5.text_digests import text_digest
from beam_io.values import Values, digest

T = TypeVar("T")
_LONG = 1000
"""From this many strings on, recognising a list takes much less time than reading it."""
_TOO_LONG = 100_000
"""Longer lists, such as a sample's own peaks, would take too much memory to keep as strings."""


def read_packed(array: tree.Array) -> Values:
    """Reads an array as compressed `Values`."""
    key = _digest(array) if _strings_in(array) >= _LONG else None
    return _once(key, lambda: Values.of(tree.read(array), compress=True))


def read_column(node: tree.Node) -> Any:
    """Has anndata load a column of a data frame. Each caller gets a copy of its own."""
    parts = dict(node) if isinstance(node, h5py.Group) else {"": node}
    long = _LONG <= sum(map(_strings_in, parts.values())) < _TOO_LONG
    if not (long and all(digests := list(map(_digest, parts.values())))):
        return tree.read_element(node)
    encodings = repr([dict(own.attrs) for own in (node, *parts.values())])
    return _once((encodings, *parts, *digests), lambda: tree.read_element(node)).copy()


def once_for_each_list(work: Callable[[Any], T]) -> Callable[[Any], T]:
    """Makes a function of a loaded column remember its results for long lists of strings. They must
    be immutable, and follow from the column's values and type alone."""
    kept: collections.deque[tuple[pd.Index, T]] = collections.deque(maxlen=8)

    @functools.wraps(work)
    def remembering(data: Any) -> T:
        long = _LONG <= len(data) < _TOO_LONG and not isinstance(data, pd.MultiIndex)
        if not (long and (data.dtype == object or isinstance(data.dtype, pd.StringDtype))):
            return work(data)
        strings = pd.Index(data, dtype=data.dtype, copy=True, tupleize_cols=False)
        if strings.inferred_type != "string":
            return work(data)  # Other objects can be equal and yet differ, as 1 and True do.
        for known, result in list(kept):
            if known.dtype == strings.dtype and known.equals(strings):
                return result
        kept.append((strings, result := work(data)))
        return result

    return remembering


def _strings_in(node: object) -> int:
    """Counts the strings of variable length in an HDF5 dataset. Any other node has none."""
    if not (isinstance(node, h5py.Dataset) and node.dtype == object):
        return 0
    return (node.size or 0) if h5py.check_string_dtype(node.dtype) else 0


def _digest(node: object) -> str | None:
    """Digests all the values of an HDF5 dataset, or returns None if that cannot be done quickly."""
    if not isinstance(node, h5py.Dataset):
        return None
    if node.dtype != object:
        return digest(tree.read(node))
    text = text_digest(node) if _strings_in(node) else None
    return text and digest(text, h5py.check_string_dtype(node.dtype))


def _once(key: Hashable, read: Callable[[], T]) -> T:
    """Returns what was last read under that key, or else reads it. The key None keeps nothing."""
    if not (kept := [] if key is None else _kept_under(key)):
        kept.append(read())
    return kept[0]


@functools.lru_cache(maxsize=32)
def _kept_under(key: Hashable) -> list[Any]:
    return []
