"""This module opens a file's data frames, so that each column is read only if it is wanted."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import h5py
import numpy as np
import pandas as pd

from beam_io.h5ad.read import known_lists, loading, tree
from beam_io.h5ad.read.columns import values_of
from beam_io.h5ad.read.lazy_elements import encoding
from beam_io.values import as_text

_INDEX_KEYS = ("_index", "obs_names", "row_names", "var_names", "col_names")
"""The keys under which anndata looks for the index of a group that has no attributes."""


@dataclass
class StoredFrame:
    """A data frame that is still in its file. Its index and columns are nodes."""

    index: tree.Node
    index_name: str | None
    columns: dict[str, object]

    def __len__(self) -> int:
        return len(values_of(self.index))

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), len(self.columns)

    def load(self, path: str, file: str) -> pd.DataFrame:
        """Reads the frame. `path` and `file` only name it in errors."""
        columns, read = {}, known_lists.read_column if path.endswith("var") else loading.read
        for name, node in self.columns.items():
            with loading.as_unreadable(f"{path}[{name!r}]", file, droppable=True):
                columns[name] = _column(node, read)
        with loading.as_unreadable(path, file):
            frame = pd.DataFrame(columns, _column(self.index, read), list(columns) or None)
        return frame.rename_axis(self.index_name)


Table: TypeAlias = pd.DataFrame | StoredFrame


def is_frame(node: object) -> bool:
    return isinstance(node, tree.Group) and (
        "_index" in node.attrs or encoding(node) == "dataframe"
    )


def open_frame(group: tree.Group, file: str, notes: list[str]) -> Table:
    """Finds the index and columns of a frame, and loads it only if it has no index. R tools write
    frames as plain groups, in which every member but the index is a column."""
    path, encoded = group.name.lstrip("/"), bool(encoding(group))
    with loading.as_unreadable(path, file):
        named = encoded or "_index" in group.attrs
        keys = [as_text(group.attrs["_index"])] if named else [k for k in _INDEX_KEYS if k in group]
        names = others = [name for name in group if name not in (*keys[:1], "__categories")]
        if encoded or "column-order" in group.attrs:
            order = group.attrs["column-order"]
            listed = [] if isinstance(order, h5py.Empty) else np.ravel(order).tolist()
            names = list(map(as_text, listed))
        tops = {name.partition("/")[0] for name in names}
        notes += [
            f"Left out {path}/{n}, which is no column of it." for n in others if n not in tops
        ]
        columns: dict[str, object] = {name: loading.member(group, name, file) for name in names}
        if not keys:
            return pd.DataFrame({n: _column(c) for n, c in columns.items()}).rename(index=str)
        name = keys[0] if named and keys[0] != "_index" else None
        return StoredFrame(group[keys[0]], name, columns)


def _column(node: object, read: Callable[[Any], object] = loading.read) -> object:
    """Loads one column, in any of the encodings that anndata has used."""
    if not isinstance(node, tree.Array) or (encoding(node) and "categories" not in node.attrs):
        return read(loading.usable(node))
    if "categories" not in node.attrs:
        return tree.read(node)
    categories = node.parent[node.attrs["categories"]]  # anndata 0.7
    ordered = bool(categories.attrs.get("ordered", False))
    return pd.Categorical.from_codes(tree.read(node), tree.read(categories), ordered)
