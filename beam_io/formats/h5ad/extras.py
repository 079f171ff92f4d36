"""Elements without a cell axis (uns, varm, varp) as nodes of the store and their values."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import anndata
import h5py
import numpy as np
import pandas as pd
import scipy.sparse

from beam_io.formats import hdf5, sniffing
from beam_io.formats.h5ad.columns import Unsupported, loaded_column
from beam_io.formats.h5ad.matrices import sparse_form
from beam_io.planning import grid
from beam_io.planning.grid import Region
from beam_io.planning.h5ad import nodes
from beam_io.planning.h5ad.columns import Conversion
from beam_io.planning.h5ad.description import BAND_ELEMENTS, Column, Node
from beam_io.planning.layout import safe_name, safe_names
from beam_io.planning.values import as_text, digest, native
from beam_io.storage.source import Source

Leaf = tuple[Node, Any]
"""A node with its values: an array, an HDF5 dataset, or None for a group."""


@dataclass(frozen=True)
class StagedRegion:
    source: Source
    path: str
    region: Region

    def cut(self, region: Region) -> Self:
        return replace(self, region=grid.absolute(region, self.region))

    def read_into(self, outs: Sequence[np.ndarray]) -> None:
        with sniffing.opened(self.source) as file:
            hdf5.read_into(file.hdf5[self.path], self.region, outs[0])


def children(
    path: str, mapping: Any, notes: list[str], reserved: Sequence[str] = ()
) -> dict[str, Any]:
    """The entries under names that a store can hold. Renamings are noted."""
    keys = {str(key): key for key in mapping if key is not None}
    names = safe_names(keys, reserved)
    notes += [f"{path}[{old!r}] is renamed {new!r}." for old, new in names.items() if old != new]
    return {names[text]: mapping[key] for text, key in keys.items()}


def is_mapping(value: Any) -> bool:
    if isinstance(value, h5py.Group):
        return as_text(value.attrs.get("encoding-type", "dict")) == "dict" and not sparse_form(
            value
        )
    return isinstance(value, Mapping)


def entries(path: str, mapping: Any, notes: list[str]) -> Iterator[tuple[str, Any]]:
    """The elements of nested mappings, by path. An empty mapping is an element."""
    for name, value in children(path, mapping, notes).items():
        if is_mapping(value) and len(value):
            yield from entries(f"{path}/{name}", value, notes)
        else:
            yield f"{path}/{name}", value


def flatten(path: str, value: Any, notes: list[str]) -> list[Leaf]:
    if (
        isinstance(value, h5py.Dataset)
        and value.shape
        and value.dtype.kind in "biufc"
        and value.size > 2**12
    ):
        return [(nodes.array(path, native(value.dtype), value.shape), value)]
    if isinstance(value, h5py.HLObject):
        try:
            value = anndata.io.read_elem(value)
        except OSError:
            raise
        except Exception as error:
            raise Unsupported(f"anndata cannot read it ({type(error).__name__})") from None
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
        parts = matrix.data, matrix.indices, matrix.indptr
        return [
            (group, None),
            *((n, p.astype(n.dtype)) for n, p in zip(arrays, parts, strict=True)),
        ]
    if isinstance(value, pd.api.extensions.ExtensionArray | pd.Index):
        return _column(path, value)
    if not isinstance(
        value, np.ndarray | np.generic | list | tuple | str | bytes | int | float | complex
    ):
        raise Unsupported(f"it is a {type(value).__name__}")
    array = plain(value)
    return [(nodes.array(path, array.dtype, array.shape), array)]


def plain(value: Any) -> np.ndarray:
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


def _column(path: str, data: Any) -> list[Leaf]:
    own, cells = loaded_column("", data)
    stored = replace(
        own, masked=own.masked or (own.is_text and own.missing and own.categories is None)
    )
    values: list[Any] = list(Conversion.between(own, stored, path).apply(*cells.read()))
    values += [] if own.categories is None else [own.categories.array()]
    found = nodes.column(path, stored, len(data))
    return list(zip(found, [None] * (len(found) - len(values)) + values, strict=True))


def _frame(path: str, frame: pd.DataFrame, notes: list[str]) -> list[Leaf]:
    columns = frame_columns(path, frame, notes)
    index = nodes.index_key(index_name(frame.index.name), list(columns))
    own, cells = loaded_column(index, frame.index)
    # Unlike those of obs and var, this index may hold numbers.
    stored = Column(index, own.dtype)
    (labels,) = Conversion.between(own, stored, path).apply(*cells.read())
    group, node = nodes.frame(path, index, list(columns), len(frame))
    leaves: list[Leaf] = [
        (group, None),
        (nodes.array(node.path, labels.dtype, labels.shape), labels),
    ]
    return leaves + [
        leaf for name, data in columns.items() for leaf in _column(f"{path}/{name}", data)
    ]


def frame_columns(path: str, frame: Any, notes: list[str]) -> dict[str, Any]:
    """The columns of a DataFrame or of its HDF5 group, under names that a store can hold."""
    if isinstance(frame, pd.DataFrame):
        pairs = [(str(name), frame.iloc[:, i]) for i, name in enumerate(frame.columns)]
    else:
        names = (
            [as_text(name) for name in np.ravel(frame.attrs["column-order"]).tolist()]
            if _has_columns(frame)
            else []
        )
        pairs = [(name, frame[name]) for name in names]
    unique: dict[str, Any] = {}
    for name, data in pairs:
        new = name
        while new in unique:
            new += "_"
        notes += [f"A second {path}[{name!r}] is renamed {new!r}."] if new != name else []
        unique[new] = data
    return children(path, unique, notes, reserved=["_index"])


def _has_columns(group: h5py.Group) -> bool:
    return not isinstance(group.attrs.get("column-order", h5py.Empty("f")), h5py.Empty)


def index_name(name: Any) -> str | None:
    return None if name is None or name == "_index" else safe_name(str(name))


def digest_of(leaves: Sequence[Leaf]) -> str:
    """The same for a file's element and for the same element in memory."""
    parts = []
    for node, values in leaves:
        parts.append(digest(node.path, node.attrs))
        for region in (
            grid.bounded(grid.whole(node.shape), BAND_ELEMENTS) if values is not None else ()
        ):
            if isinstance(values, h5py.Dataset):
                hdf5.read_into(values, region, part := np.empty(grid.shape_of(region), node.dtype))
            else:
                part = values[grid.slices(region)]
            parts.append(digest(part))
    return digest(*parts)
