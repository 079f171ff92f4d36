"""These functions digest files, arrays and frames, so that an append can recognise an input. No
digest depends on the size of the parts in which the values are read."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import scipy.sparse
import xxhash
from numpy.typing import DTypeLike

from beam_io.engine import grid
from beam_io.h5ad.read import extras, tree
from beam_io.h5ad.read.columns import Loaded, Unsupported, loaded_column, names_of
from beam_io.h5ad.read.elements import Elements, loaded_matrix
from beam_io.h5ad.read.known_lists import once_for_each_list
from beam_io.h5ad.sample_sheets import Constants
from beam_io.limits import LIMITS
from beam_io.storage import copies, staging
from beam_io.storage.source import Source
from beam_io.stores.opening import open_store
from beam_io.values import digest


def of_file(source: Source) -> str:
    """Digests a source's bytes. For a remote file, staging has already computed the digest."""
    if source.is_store:
        return open_store(source).content_digest()
    if source.remote:
        with copies.staged(source) as copy:
            return copy.digest
    with copies.local_path(replace(source, gzipped=False)) as path, open(path, "rb") as file:
        return staging.file_digest(file)


def of_loaded(elements: Elements) -> tuple[str, str]:
    """Returns two digests of a loaded AnnData. The first covers its names and X, which identify its
    cells. The second covers all that a store could take from it."""
    parts = {}
    for path, value in (elements.frames | elements.stacked()).items():
        with contextlib.suppress(Unsupported):
            parts[path] = of_frame(value) if isinstance(value, pd.DataFrame) else _of_matrix(value)
    for path, value in elements.fixed():
        with contextlib.suppress(Unsupported):
            parts[path] = of_leaves(extras.flatten(path, value, []))
    rest = digest(sorted(parts.items()))
    names = [_of_names(elements.frame(path).index) for path in ("obs", "var")]
    return digest(names, parts.get("X", rest)), rest


def of_frame(frame: pd.DataFrame) -> str:
    """Digests a frame's index and the columns that a store can hold."""
    parts = [extras.index_name(frame), _of_names(frame.index)]
    for name, data in frame.items():
        with contextlib.suppress(Unsupported):
            parts += [_of_column(data), str(name)]
    return digest(parts)


def of_constants(constants: Constants) -> str:
    """Digests a file's row of the sample sheet by its values alone, since a change to another row
    may change a column's type."""
    shown = {
        name: None if pd.isna(one[0]) else str(one[0]).removesuffix(".0")
        for name, one in constants.items()
    }
    return digest(sorted(shown.items()))


def of_leaves(leaves: Sequence[extras.Leaf]) -> str:
    """Digests an entry of uns, varm or varp. The result is the same in a file and in memory."""
    parts = []
    for node, values in leaves:
        parts.append(digest(node.path, node.attrs))
        if values is not None and values.size:
            parts.append(_of_array(values, node.dtype if isinstance(values, tree.Array) else None))
    return digest(*parts)


@once_for_each_list
def _of_names(index: pd.Index) -> str:
    return digest(names_of(index))


@once_for_each_list
def _of_column(data: Loaded) -> str:
    column, cells = loaded_column("", data)
    return digest(column.categories, column.ordered, *cells.arrays)


def _of_matrix(value: object) -> str:
    if not scipy.sparse.issparse(matrix := loaded_matrix(value)):
        return _of_array(matrix)
    assert not isinstance(matrix, np.ndarray)
    places = (_of_array(own, np.int64) for own in (matrix.indices, matrix.indptr))
    return digest(list(map(int, matrix.shape)), _of_array(matrix.data), *places)


def _of_array(values: np.ndarray | tree.Array, dtype: DTypeLike | None = None) -> str:
    """Returns what `digest` gives for the array cast to `dtype`, without copying all of it at
    once."""
    if (dtype := np.dtype(values.dtype if dtype is None else dtype)).kind not in "biufc":
        return digest(np.asarray(values))
    state = xxhash.xxh3_128(f"{dtype.descr}{values.shape}".encode())
    for region in grid.bounded(grid.whole(values.shape), LIMITS.band_elements):
        if isinstance(values, tree.Array):
            tree.read_into(values, region, part := np.empty(grid.shape_of(region), dtype))
        else:
            part = np.ascontiguousarray(values[grid.slices(region)], dtype)
        state.update(part.data)
    return state.hexdigest()
