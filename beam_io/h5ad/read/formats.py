"""This module finds the elements in an h5ad file of any age, or in a matrix from Cell Ranger."""

import anndata
import h5py
import numpy as np
import pandas as pd

from beam_io.errors import UnreadableFile
from beam_io.h5ad.read import loading
from beam_io.h5ad.read.columns import values_of
from beam_io.h5ad.read.elements import FIXED, STACKED, Elements, from_anndata
from beam_io.h5ad.read.frames import StoredFrame, open_frame
from beam_io.h5ad.read.lazy_elements import encoding, open_sparse, shape_of
from beam_io.hdf5 import chunks
from beam_io.hdf5.files import File
from beam_io.storage.source import Source
from beam_io.text import listed

_KNOWN = {"X", "obs", "var", "raw", "raw.X", "raw.var", "raw.varm", "raw.cat", *STACKED, *FIXED}


def from_file(source: Source, file: File) -> Elements:
    """Returns the elements of an open file, and refuses a file that is in neither format."""
    root = file.hdf5 if file.kind == "hdf5" else {}
    if "X" not in root and isinstance(modalities := root.get("mod"), h5py.Group):
        raise UnreadableFile(
            f"{file.name} is an h5mu file, with an AnnData for each of: {listed(modalities)}.\n"
            'Save the one that you want: anndata.io.read_elem(h5py.File(PATH)["mod/NAME"])'
            ".write_h5ad(NEW_PATH)."
        )
    if "obs" in root and "var" in root:
        elements, known = _from_h5ad(file), _KNOWN
    elif groups := [name for name in root if f"{name}/barcodes" in root and f"{name}/data" in root]:
        if "matrix" not in groups and len(groups) > 1:
            raise UnreadableFile(
                f"{file.name} holds a matrix for each of several genomes: {listed(groups)}.\n"
                "Save the one that you want as h5ad, from scanpy.read_10x_h5(..., genome=NAME)."
            )
        name = "matrix" if "matrix" in groups else groups[0]
        with loading.as_unreadable(name, file.name):
            elements, known = _from_cell_ranger(source, file, root[name]), {name}
    else:
        raise UnreadableFile(
            f"{file.name} is not an h5ad file or a Cell Ranger matrix: it has no obs and var.\n"
            "Take it off the list. For netCDF, use OpenNetCDF or beam-io netcdf."
        )
    elements.staged = source, file
    elements.notes += [
        f"Left out {name!r}, which is no part of an AnnData." for name in root if name not in known
    ]
    return elements


def plain_shape(file: File) -> tuple[int, int] | None:
    """Returns the cells and genes of an ordinary h5ad file, without the cost of finding all its
    elements. For any other file it returns None."""
    try:
        obs, var = (file.hdf5[name] for name in ("obs", "var"))
        return len(values_of(obs[obs.attrs["_index"]])), len(values_of(var[var.attrs["_index"]]))
    except (KeyError, OSError, TypeError, ValueError):
        return None


def _from_h5ad(file: File) -> Elements:
    """Finds the elements of an h5ad file. They stay in the file, except in the oldest format."""
    root = file.hdf5
    if isinstance(root["obs"], h5py.Dataset):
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
    return elements


def _is_null(node: object) -> bool:
    """Whether the node is how anndata writes None."""
    return isinstance(node, h5py.Dataset) and encoding(node) == "null"


def _members(file: File, slot: str) -> dict[str, object]:
    """Returns the nodes in the group `slot` by name, or nothing if the file lacks that group."""
    with loading.as_unreadable(slot, file.name):
        if slot not in file.hdf5 or _is_null(group := file.hdf5[slot]):
            return {}
        if not isinstance(group, h5py.Group):
            raise ValueError("it is an array, where a group belongs")
        return {name: loading.member(group, name, file.name) for name in group}


def _move_graphs(elements: Elements) -> None:
    """Moves the neighbour graphs that older scanpy kept in uns to obsp, as anndata does on
    reading."""
    uns = elements.mappings["uns"]
    if isinstance(group := uns.get("neighbors"), h5py.Group):
        square = (len(elements.frames["obs"]),) * 2
        graphs = [n for n in ("distances", "connectivities") if shape_of(group.get(n)) == square]
        if graphs:
            elements.mappings["obsp"] |= {name: group[name] for name in graphs}
            uns["neighbors"] = {name: group[name] for name in group if name not in graphs}


def _from_cell_ranger(source: Source, file: File, group: h5py.Group) -> Elements:
    """Returns a Cell Ranger matrix with the names and types that scanpy gives it. The file holds
    genes by cells in CSC, which is the same as cells by genes in CSR."""
    if "features" in group:
        own = {n: d for n, d in group["features"].items() if isinstance(d, h5py.Dataset)}
        own.pop("_all_tag_keys", None)
        ids = {"gene_ids": "gene_id", "probe_ids": "id"} if "gene_id" in own else {"gene_ids": "id"}
        renamed = ids | {"feature_types": "feature_type"}
        names, columns = own.pop("name"), {new: own.pop(old) for new, old in renamed.items()} | own
    else:
        names, columns = group["gene_names"], {"gene_ids": group["genes"]}
    var = pd.DataFrame({name: _text(node) for name, node in columns.items()}, _text(names))
    obs: StoredFrame | pd.DataFrame = StoredFrame(group["barcodes"], None, {})
    if "filtered_barcodes" in group:
        flags = chunks.read(group["filtered_barcodes"]).astype(bool)
        obs = pd.DataFrame({"filtered_barcodes": flags}, _text(group["barcodes"]))
    genes, cells = chunks.read(group["shape"]).tolist()
    dtype = np.dtype(np.float32) if group["data"].dtype == np.int32 else None
    matrix = open_sparse(source, file, group, (cells, genes), dtype)
    return Elements({"obs": obs, "var": var}, {"X": matrix}, {})


def _text(node: h5py.Dataset) -> np.ndarray:
    values = chunks.read(node)
    return values if values.dtype.kind in "bO" else values.astype(str)
