"""These functions build the groups and arrays of AnnData's on-disk layout. The layout is spelled
out here so that a store does not vary with the version of anndata."""

import json
from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from beam_io.engine.grid import Shape
from beam_io.h5ad.description import Column, Node
from beam_io.values import JSON

_SECOND_VERSION = "array string-array rec-array string numeric-scalar dataframe categorical"
"""The encoding types whose version is 0.2.0. All others have 0.1.0."""


def _attrs(kind: str, **extra: JSON) -> str:
    version = "0.2.0" if kind in _SECOND_VERSION.split() else "0.1.0"
    return json.dumps({"encoding-type": kind, "encoding-version": version} | extra)


def group(path: str, kind: str = "dict", **attrs: JSON) -> Node:
    return Node(path, _attrs(kind, **attrs))


def array(path: str, dtype: DTypeLike, shape: Shape, kind: str | None = None) -> Node:
    """Returns an array's node. Unless `kind` is given, its type and shape decide the encoding."""
    dtype = np.dtype(dtype)
    if dtype.kind == "O":
        usual = "string-array" if shape else "string"
    else:
        usual = "rec-array" if dtype.names else "array" if shape else "numeric-scalar"
    return Node(path, _attrs(kind or usual), dtype, shape)


def index_key(index_name: str | None, columns: Sequence[str]) -> str:
    """Returns the key under which a data frame stores its index. AnnData reads the key as the
    index's name, so it is that name unless a column has taken it."""
    return index_name if index_name is not None and index_name not in columns else "_index"


def frame(path: str, index: str, columns: Sequence[str], rows: int) -> list[Node]:
    """Returns the nodes of a data frame's group and of its index."""
    attrs: dict[str, JSON] = {"_index": index, "column-order": list(columns)}
    return [group(path, "dataframe", **attrs), array(f"{path}/{index}", object, (rows,))]


def column(path: str, spec: Column, rows: int) -> list[Node]:
    """Returns a column's nodes: its group if it needs one, the arrays with a value for each row,
    and then any categories."""
    if spec.categories is not None:
        return [
            group(path, "categorical", ordered=spec.ordered),
            array(f"{path}/codes", np.int32, (rows,)),
            array(f"{path}/categories", spec.dtype, spec.categories.shape),
        ]
    if not spec.masked:
        return [array(path, spec.dtype, (rows,))]
    kinds = {"O": "nullable-string-array", "b": "nullable-boolean"}
    return [
        group(path, kinds.get(np.dtype(spec.dtype).kind, "nullable-integer")),
        array(f"{path}/values", spec.dtype, (rows,)),
        array(f"{path}/mask", bool, (rows,)),
    ]


def sparse(path: str, dtype: DTypeLike, shape: Shape, entries: int) -> list[Node]:
    """Returns the nodes of a CSR matrix: its group, `data`, `indices` and `indptr`. The last two
    get one type, as SciPy demands."""
    index = np.int32 if max(entries, *shape) < 2**31 else np.int64
    return [
        group(path, "csr_matrix", shape=list(shape)),
        array(f"{path}/data", dtype, (entries,)),
        array(f"{path}/indices", index, (entries,)),
        array(f"{path}/indptr", index, (shape[0] + 1,)),
    ]
