"""This module lets one piece of code read the groups and arrays of HDF5 files and of Zarr stores.

A store's nodes have the attributes of h5py's. The functions here cover what differs.
"""

import functools
from typing import Any, TypeAlias

import h5py
import numpy as np

from beam_io.engine import grid
from beam_io.engine.grid import Region
from beam_io.hdf5 import chunks
from beam_io.hdf5.files import File
from beam_io.hdf5.text_digests import text_digest
from beam_io.stores import nodes
from beam_io.stores.opening import Container
from beam_io.values import Values

Group: TypeAlias = h5py.Group | nodes.Group
Array: TypeAlias = h5py.Dataset | nodes.Array
Node: TypeAlias = h5py.HLObject | nodes.Group | nodes.Array
_LONG_LIST = 1000
"""From this many strings on, recognising a list takes much less time than reading it."""


def root_of(container: Container) -> Group:
    return container.hdf5 if isinstance(container, File) else container.root


def loaded_type(array: Array) -> np.dtype:
    """Returns the dtype that values are read as: in native byte order, and `object` for strings."""
    return chunks.loaded_type(array)


def read_into(array: Array, region: Region, out: np.ndarray) -> None:
    """Fills `out`, which has the region's shape, with that region of the array."""
    if isinstance(array, nodes.Array):
        array.read_into(region, out)
    else:
        chunks.read_into(array, region, out)


def read(array: Array) -> np.ndarray:
    read_into(array, grid.whole(array.shape), out := np.empty(array.shape, loaded_type(array)))
    return out


def read_packed(array: Array) -> Values:
    """Reads an array as compressed `Values`. A long list of strings that an earlier file had too,
    as the files of one study have their genes, is not read again."""
    long = isinstance(array, h5py.Dataset) and array.dtype == object and array.size >= _LONG_LIST
    known = _packed_with(digest) if long and (digest := text_digest(array)) else []
    if not known:
        known.append(Values.of(read(array), compress=True))
    return known[0]


@functools.lru_cache(maxsize=32)
def _packed_with(digest: str) -> list[Values]:
    """Returns the place that keeps the strings with this digest, which is empty at first."""
    return []


def read_element(node: Node) -> Any:
    """Has anndata load a node, in whichever encoding it has."""
    import anndata  # It takes most of a second, and many jobs do without it.

    return anndata.io.read_elem(node.in_zarr if isinstance(node, nodes.Node) else node)
