"""This module turns the entries of uns, varm and varp into nodes of the store and their values. It
also gives entries and columns names that a store can hold."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np
import pandas as pd
import scipy.sparse

from beam_io.engine.layout import safe_name, safe_names
from beam_io.h5ad import nodes
from beam_io.h5ad.column_conversion import Conversion
from beam_io.h5ad.description import Column, Node
from beam_io.h5ad.read import loading, tree
from beam_io.h5ad.read.columns import Loaded, Unsupported, loaded_column
from beam_io.h5ad.read.frames import StoredFrame, Table
from beam_io.h5ad.read.lazy_elements import encoding
from beam_io.values import as_text, native

K = TypeVar("K")
V = TypeVar("V")
Leaf = tuple[Node, np.ndarray | tree.Array | None]
"""A node with its values: an array, an HDF5 dataset, or None for a group."""


def children(
    path: str, mapping: Mapping[K, V], notes: list[str], reserved: Sequence[str] = ()
) -> dict[str, V]:
    """Returns the entries under names that a store can hold, and notes each renaming."""
    keys = {str(key): key for key in mapping if key is not None}
    names = safe_names(keys, reserved)
    notes += [f"{path}[{old!r}] is renamed {new!r}." for old, new in names.items() if old != new]
    return {names[text]: mapping[key] for text, key in keys.items()}


def entries(path: str, mapping: Mapping[K, V], notes: list[str]) -> Iterator[tuple[str, object]]:
    """Yields the path and value of each element in nested mappings. An empty mapping counts as
    one."""
    for name, value in children(path, mapping, notes).items():
        encoded = isinstance(value, tree.Group) and encoding(value) not in ("", "dict")
        if isinstance(value, Mapping) and len(value) and not encoded:
            yield from entries(f"{path}/{name}", value, notes)
        else:
            yield f"{path}/{name}", value


def flatten(path: str, value: object, notes: list[str]) -> list[Leaf]:
    """Returns the nodes that store one element, each with its values. A large numeric dataset stays
    in its file, and anything else is loaded."""
    if isinstance(value, tree.Array) and value.dtype.kind in "biufc" and (value.size or 0) > 4096:
        return [(nodes.array(path, native(value.dtype), value.shape), value)]
    value = loading.read(value)
    if value is None:
        return [(nodes.array(path, bool, (), "null"), np.array(False))]
    if isinstance(value, Mapping):
        return [(nodes.group(path), None)]
    if isinstance(value, pd.Series):
        notes.append(f"{path} is stored as a data frame with one column.")
        value = value.to_frame()
    if isinstance(value, pd.DataFrame):
        return _frame(path, value, notes)
    if scipy.sparse.issparse(value):
        matrix = scipy.sparse.csr_matrix(value).sorted_indices()
        group, *arrays = nodes.sparse(path, matrix.dtype, matrix.shape, matrix.nnz)
        # Fixed types give equal matrices one digest.
        indices = matrix.indices.astype(np.int32 if matrix.shape[1] < 2**31 else np.int64)
        parts = matrix.data, indices, matrix.indptr.astype(np.int64)
        return [(group, None), *zip(arrays, parts, strict=True)]
    if isinstance(value, pd.api.extensions.ExtensionArray | pd.Index):
        return _column(path, value)
    if not (np.isscalar(value) or isinstance(value, np.ndarray | list | tuple)):
        raise Unsupported(f"it is a {type(value).__name__}")
    array = plain(value)
    return [(nodes.array(path, array.dtype, array.shape), array)]


def plain(value: object) -> np.ndarray:
    """Converts a value to an array of numbers, text or flat records, or raises `Unsupported`."""
    try:
        array = np.asarray(value)
    except ValueError:
        raise Unsupported("it is ragged") from None
    if array.dtype.names:
        fields = {name: plain(array[name]) for name in array.dtype.names}
        if any(field.shape != array.shape or field.dtype.names for field in fields.values()):
            raise Unsupported("its records are nested")
        fields = {name: f.astype(str) if f.dtype == object else f for name, f in fields.items()}
        records = np.empty(array.shape, [(name, field.dtype) for name, field in fields.items()])
        for name, field in fields.items():
            records[name] = field
        return records
    if array.dtype.kind in "biufc":
        return array.astype(native(array.dtype))
    items = array.ravel().tolist()
    if not all(isinstance(item, str | bytes) for item in items):
        raise Unsupported(f"it holds {array.dtype} values")
    return np.array([as_text(item) for item in items], object).reshape(array.shape)


def _column(path: str, data: Loaded) -> list[Leaf]:
    """Returns the nodes and values that store one column."""
    own, cells = loaded_column("", data)
    text_with_gaps = own.is_text and own.missing and own.categories is None
    stored = replace(own, masked=own.masked or text_with_gaps)
    values = [*Conversion.between(own, stored, path).apply(*cells.arrays)]
    values += [] if own.categories is None else [own.categories.array()]
    found = nodes.column(path, stored, len(data))
    return [(node, None if node.dtype is None else values.pop(0)) for node in found]


def _frame(path: str, frame: pd.DataFrame, notes: list[str]) -> list[Leaf]:
    """Returns the nodes and values that store a data frame."""
    columns = frame_columns(path, frame, notes)
    index = nodes.index_key(index_name(frame), list(columns))
    if frame.index.name in columns:
        notes.append(f"The index of {path} has no name, as a column is named {frame.index.name!r}.")
    own, cells = loaded_column(index, frame.index)
    # Unlike those of obs and var, this index may hold numbers.
    (labels,) = Conversion.between(own, Column(index, own.dtype), path).apply(*cells.arrays)
    group, node = nodes.frame(path, index, list(columns), len(frame))
    leaves = [leaf for name, data in columns.items() for leaf in _column(f"{path}/{name}", data)]
    return [(group, None), (nodes.array(node.path, labels.dtype, labels.shape), labels), *leaves]


def frame_columns(
    path: str, frame: Table, notes: list[str], more: Mapping[str, object] | None = None
) -> dict[str, object]:
    """Returns a frame's columns under distinct names that a store can hold. The columns in `more`
    are added, or replace those of the same name."""
    own = frame.columns if isinstance(frame, StoredFrame) else frame
    more = dict(more or {})
    pairs = [(str(name), more.pop(name, data)) for name, data in own.items()] + [*more.items()]
    unique: dict[str, object] = {}
    for name, data in pairs:
        new = name
        while new in unique:
            new += "_"
        notes += [f"A second {path}[{name!r}] is renamed {new!r}."] if new != name else []
        unique[new] = data
    return children(path, unique, notes, reserved=["_index"])


def index_name(frame: Table) -> str | None:
    """Returns the name of a frame's index as a store can hold it, or None if it has none."""
    name = frame.index_name if isinstance(frame, StoredFrame) else frame.index.name
    return None if name is None or name == "_index" else safe_name(str(name))


def index_is_column(frame: Table) -> bool:
    """Whether the frame has a column with the name and the values of its index."""
    if isinstance(frame, StoredFrame):
        return frame.index_name in frame.columns
    name = frame.index.name
    return list(frame.columns).count(name) == 1 and list(frame[name]) == list(frame.index)
