"""This module finds the elements in an h5ad file of any age, an AnnData store, or a matrix from
Cell Ranger. `READERS` is the one place that lists them."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NoReturn

import numpy as np
import pandas as pd

from beam_io.errors import UnreadableFile
from beam_io.h5ad.read import loading, tree
from beam_io.h5ad.read.columns import values_of
from beam_io.h5ad.read.elements import FIXED, STACKED, Elements, from_anndata
from beam_io.h5ad.read.frames import StoredFrame, open_frame
from beam_io.h5ad.read.lazy_elements import encoding, open_sparse, shape_of
from beam_io.hdf5.files import File
from beam_io.storage.source import Source
from beam_io.stores import nodes
from beam_io.stores.opening import Container
from beam_io.text import listed

_KNOWN = {"X", "obs", "var", "raw", "raw.X", "raw.var", "raw.varm", "raw.cat", *STACKED, *FIXED}


@dataclass(frozen=True)
class Reader:
    """Finds the elements in one layout of groups and arrays, whether in HDF5 or in Zarr."""

    recognises: Callable[[tree.Group], bool]
    """Says by the root group whether a source is this reader's own."""
    elements: Callable[[Source, Container], tuple[Elements, Collection[str]]]
    """Returns the source's elements, and the names in the root that they account for."""


def recognised_root(file: Container) -> tree.Group:
    """Returns the root group of an open source, and refuses a source that no reader knows."""
    return _recognise(file)[1]


def _recognise(file: Container) -> tuple[Reader, tree.Group]:
    if isinstance(file, File) and not file.is_hdf5:
        if not file.head.startswith((b"CDF\x01", b"CDF\x02", b"CDF\x05", b"GRIB")):
            raise file.of_no_known_kind()
    else:
        root = tree.root_of(file)
        for reader in READERS:
            if reader.recognises(root):
                return reader, root
    kind = "an h5ad file or a Cell Ranger matrix" if isinstance(file, File) else "an AnnData store"
    other = "netCDF" if isinstance(file, File) else "a store of xarray's"
    raise UnreadableFile(
        f"{file.name} is not {kind}: it has no obs and var.\n"
        f"Take it off the list. For {other}, use OpenNetCDF or beam-io netcdf."
    )


def from_file(source: Source, file: Container) -> Elements:
    """Returns the elements of an open file or store."""
    reader, root = _recognise(file)
    elements, known = reader.elements(source, file)
    elements.staged = source, file
    elements.notes += [
        f"Left out {name!r}, which is no part of an AnnData." for name in root if name not in known
    ]
    return elements


def plain_shape(root: tree.Group) -> tuple[int, int] | None:
    """Returns the cells and genes of an ordinary AnnData, without the cost of finding all its
    elements. For any other source it returns None."""
    try:
        obs, var = (root[name] for name in ("obs", "var"))
        return len(values_of(obs[obs.attrs["_index"]])), len(values_of(var[var.attrs["_index"]]))
    except (KeyError, OSError, TypeError, ValueError):
        return None


def _is_mudata(root: tree.Group) -> bool:
    return "X" not in root and isinstance(root.get("mod"), tree.Group)


def _refuse_mudata(source: Source, file: Container) -> NoReturn:
    names = listed(tree.root_of(file)["mod"])
    if source.is_store:
        raise UnreadableFile(
            f"{file.name} is a MuData store, with an AnnData for each of: {names}.\n"
            f"Give the one that you want, as {file.name}/mod/NAME."
        )
    raise UnreadableFile(
        f"{file.name} is an h5mu file, with an AnnData for each of: {names}.\n"
        'Save the one that you want: anndata.io.read_elem(h5py.File(PATH)["mod/NAME"])'
        ".write_h5ad(NEW_PATH)."
    )


def _is_anndata(root: tree.Group) -> bool:
    if isinstance(root, nodes.Group):  # A dataset may have arrays of these names.
        return all(isinstance(root.get(name), nodes.Group) for name in ("obs", "var"))
    return "obs" in root and "var" in root


def _from_anndata(source: Source, file: Container) -> tuple[Elements, Collection[str]]:
    """Finds the elements of an h5ad file or an AnnData store. They stay unread, except in the
    oldest h5ad format."""
    root = tree.root_of(file)
    if isinstance(file, File) and isinstance(root["obs"], tree.Array):
        import anndata

        # Before 0.7, frames were records, with their categories in uns. anndata upgrades them.
        backed = anndata.read_h5ad(file.path, backed="r")
        backed.file.close()
        elements = from_anndata(backed, with_x=False)
        elements.mappings["layers"] = _members(file, "layers")
    else:
        raw = _members(file, "raw")
        slots = (*STACKED, *FIXED, *(["raw/varm"] if "varm" in raw else []))
        elements = Elements({}, {}, {slot: _members(file, slot) for slot in slots})
        for path in ("obs", "var"):
            elements.frames[path] = open_frame(root[path], file.name, elements.notes)
        if "var" in raw:
            elements.frames["raw/var"] = open_frame(root["raw/var"], file.name, elements.notes)
        elif shape := shape_of(raw.get("X")):
            elements.frames["raw/var"] = pd.DataFrame(index=map(str, range(shape[-1])))
        _move_graphs(elements)
    places = {"X": "X"} if "X" in root else {}
    if "raw/var" in elements.frames or "raw/X" in root:
        places["raw/X"] = "raw.X" if "raw.X" in root else "raw/X"
    found = {path: loading.member(root, place, file.name) for path, place in places.items()}
    elements.matrices = {path: node for path, node in found.items() if not _is_null(node)}
    return elements, _KNOWN


def _is_null(node: object) -> bool:
    """Whether the node is how anndata writes None."""
    return isinstance(node, tree.Array) and encoding(node) == "null"


def _members(file: Container, slot: str) -> dict[str, object]:
    """Returns the nodes in the group `slot` by name, or nothing if the file lacks that group."""
    with loading.as_unreadable(slot, file.name):
        if slot not in (root := tree.root_of(file)) or _is_null(group := root[slot]):
            return {}
        if not isinstance(group, tree.Group):
            raise ValueError("it is an array, where a group belongs")
        return {name: loading.member(group, name, file.name) for name in group}


def _move_graphs(elements: Elements) -> None:
    """Moves the neighbour graphs that older scanpy kept in uns to obsp, as anndata does on
    reading."""
    uns = elements.mappings["uns"]
    if isinstance(group := uns.get("neighbors"), tree.Group):
        square = (len(elements.frames["obs"]),) * 2
        graphs = [n for n in ("distances", "connectivities") if shape_of(group.get(n)) == square]
        if graphs:
            elements.mappings["obsp"] |= {name: group[name] for name in graphs}
            uns["neighbors"] = {name: group[name] for name in group if name not in graphs}


def _genomes(root: tree.Group) -> list[str]:
    """Lists the groups that hold a matrix of Cell Ranger's."""
    return [name for name in root if f"{name}/barcodes" in root and f"{name}/data" in root]


def _from_cell_ranger(source: Source, file: Container) -> tuple[Elements, Collection[str]]:
    groups = _genomes(root := tree.root_of(file))
    if "matrix" not in groups and len(groups) > 1:
        raise UnreadableFile(
            f"{file.name} holds a matrix for each of several genomes: {listed(groups)}.\n"
            "Save the one that you want as h5ad, from scanpy.read_10x_h5(..., genome=NAME)."
        )
    name = "matrix" if "matrix" in groups else groups[0]
    with loading.as_unreadable(name, file.name):
        return _from_matrix(source, file, root[name]), {name}


def _from_matrix(source: Source, file: Container, group: tree.Group) -> Elements:
    """Returns a Cell Ranger matrix with the names and types that scanpy gives it. The file holds
    genes by cells in CSC, which is the same as cells by genes in CSR."""
    if "features" in group:
        own = {n: d for n, d in group["features"].items() if isinstance(d, tree.Array)}
        own.pop("_all_tag_keys", None)
        ids = {"gene_ids": "gene_id", "probe_ids": "id"} if "gene_id" in own else {"gene_ids": "id"}
        renamed = ids | {"feature_types": "feature_type"}
        names, columns = own.pop("name"), {new: own.pop(old) for new, old in renamed.items()} | own
    else:
        names, columns = group["gene_names"], {"gene_ids": group["genes"]}
    var = pd.DataFrame({name: _text(node) for name, node in columns.items()}, _text(names))
    obs: StoredFrame | pd.DataFrame = StoredFrame(group["barcodes"], None, {})
    if "filtered_barcodes" in group:
        flags = tree.read(group["filtered_barcodes"]).astype(bool)
        obs = pd.DataFrame({"filtered_barcodes": flags}, _text(group["barcodes"]))
    genes, cells = tree.read(group["shape"]).tolist()
    dtype = np.dtype(np.float32) if group["data"].dtype == np.int32 else None
    matrix = open_sparse(source, file, group, (cells, genes), dtype)
    return Elements({"obs": obs, "var": var}, {"X": matrix}, {})


def _text(node: tree.Array) -> np.ndarray:
    values = tree.read(node)
    return values if values.dtype.kind in "bO" else values.astype(str)


READERS = (
    Reader(_is_mudata, _refuse_mudata),
    Reader(_is_anndata, _from_anndata),
    Reader(lambda root: bool(_genomes(root)), _from_cell_ranger),
)
"""The first that recognises a source reads it."""
