"""This module lets one piece of code read the groups and arrays of HDF5 files and of Zarr stores.

A store's nodes have the attributes of h5py's. The functions here cover what differs.
"""

from typing import Any, TypeAlias

import h5py
import numpy as np

from beam_io.engine import grid
from beam_io.engine.grid import Region
from beam_io.hdf5 import chunks
from beam_io.hdf5.files import File
from beam_io.stores import nodes
from beam_io.stores.opening import Container

Group: TypeAlias = h5py.Group | nodes.Group
Array: TypeAlias = h5py.Dataset | nodes.Array
Node: TypeAlias = h5py.HLObject | nodes.Group | nodes.Array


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


def read_element(node: Node) -> Any:
    """Has anndata load a node, in whichever encoding it has."""
    import anndata  # It takes most of a second, and many jobs do without it.

    return anndata.io.read_elem(node.in_zarr if isinstance(node, nodes.Node) else node)
