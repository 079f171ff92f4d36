"""netCDF4's conventions for HDF5, read with h5py.

The netCDF library cannot read a header by range and is not thread-safe, and h5netcdf takes ten
times as long per file. The tests hold this reader equal to the netCDF library.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import h5py
import numpy as np

from beam_io.errors import UnreadableFile
from beam_io.formats import hdf5
from beam_io.formats.netcdf.header import Group, RawVariable, attribute
from beam_io.formats.sniffing import File
from beam_io.planning import grid
from beam_io.planning.grid import Region, Shape
from beam_io.planning.values import as_text, native

_BOOKKEEPING = {
    b"DIMENSION_LIST",
    b"REFERENCE_LIST",
    b"DIMENSION_LABELS",
    b"_NCProperties",
    b"_nc3_strict",
}
_INDEX_BOOKKEEPING = _BOOKKEEPING | {b"CLASS", b"_Netcdf4Coordinates"}
_NOT_A_VARIABLE = "This is a netCDF dimension but not a netCDF variable"


@dataclass(frozen=True)
class Hdf5Array:
    shape: Shape
    dtype: np.dtype
    chunks: Shape | None
    address: str

    def read_into(self, file: File, region: Region, out: np.ndarray) -> None:
        dataset = file.dataset(self.address)
        written = grid.intersect(region, grid.whole(dataset.shape))
        if written != region:
            # Along an unlimited dimension, a variable may be shorter than the others.
            out[...] = (
                as_text(dataset.fillvalue or "") if self.dtype == object else dataset.fillvalue
            )
        hdf5.read_into(dataset, written, out[grid.slices(grid.relative(written, region))])


@dataclass
class _Found:
    group: str
    name: str
    dataset: h5py.Dataset
    shape: Shape
    attrs: dict[str, Any]
    is_scale: bool
    linked: bool

    @property
    def path(self) -> str:
        return f"{self.group}/{self.name}".lstrip("/")


def read_header(file: File) -> dict[str, Group]:
    groups: dict[str, Group] = {}
    found = list(_walk(file, h5py.h5g.open(file.hdf5.id, b"/"), "", groups, set()))
    if groups[""].attrs.get("encoding-type") == "anndata":
        raise UnreadableFile(f"{file.name} is an h5ad file.\nUse OpenH5AD, or beam-io h5ad.")
    by_id = {item.attrs.get("_Netcdf4Dimid"): item.path for item in found if item.is_scale}
    if len(by_id) != sum(item.is_scale for item in found):
        by_id = {}
    unlimited = {
        item.path for item in found if item.is_scale and item.dataset.maxshape[:1] == (None,)
    }
    variables = [item for item in found if not _is_bare_dimension(item)]
    phony: dict[tuple[str, int, int], str] = {}
    dims = [_dimensions(item, by_id, phony) for item in variables]

    lengths: dict[str, int] = {}
    for item, own in zip(variables, dims, strict=True):
        for dim, size in zip(own, item.shape, strict=True):
            lengths[dim] = max(lengths.get(dim, 0), size)
    for item, own in zip(variables, dims, strict=True):
        group = groups[item.group]
        names = tuple(_local_name(dim, group) for dim in own)
        group.unlimited |= {name for name, dim in zip(names, own, strict=True) if dim in unlimited}
        sizes = zip(own, item.shape, strict=True)
        shape = tuple(lengths[dim] if dim in unlimited else size for dim, size in sizes)
        group.variables[item.name.removeprefix("_nc4_non_coord_")] = _variable(item, names, shape)
    return groups


def _walk(
    file: File, node: h5py.h5g.GroupID, path: str, groups: dict[str, Group], seen: set[Any]
) -> Iterator[_Found]:
    """h5py's low-level interface, here and below, halves the time for a small file."""
    seen.add(node)
    groups[path] = Group(_attrs(node, _BOOKKEEPING))
    for name in map(as_text, node):
        child, own = h5py.h5o.open(node, name.encode()), f"{path}/{name}".lstrip("/")
        if isinstance(child, h5py.h5d.DatasetID) and (shape := child.shape) is not None:
            dataset = file.datasets[own] = h5py.Dataset(child, readonly=True)
            is_scale = bool(shape) and h5py.h5ds.is_scale(child)
            attrs = _attrs(
                child, _INDEX_BOOKKEEPING if is_scale and len(shape) == 1 else _BOOKKEEPING
            )
            yield _Found(path, name, dataset, shape, attrs, is_scale, child.fileno != node.fileno)
        elif isinstance(child, h5py.h5g.GroupID) and child not in seen:
            yield from _walk(file, child, own, groups, seen)


def _attrs(node: Any, skipped: set[bytes]) -> dict[str, Any]:
    names: list[bytes] = []
    try:
        h5py.h5a.iterate(node, names.append, index_type=h5py.h5.INDEX_CRT_ORDER)
    except (RuntimeError, ValueError, OSError):  # The file does not record their order.
        h5py.h5a.iterate(node, (names := []).append)
    return {
        as_text(name): attribute(as_text(name), _attr(node, name))
        for name in names
        if name not in skipped
    }


def _attr(node: Any, name: bytes) -> Any:
    stored = h5py.h5a.open(node, name)
    kind, shape = stored.get_type(), stored.shape
    fixed_text = isinstance(kind, h5py.h5t.TypeStringID) and not kind.is_variable_str()
    if shape is None:
        return "" if isinstance(kind, h5py.h5t.TypeStringID) else np.empty(0, kind.dtype)
    if fixed_text or isinstance(kind, h5py.h5t.TypeIntegerID | h5py.h5t.TypeFloatID):
        value = np.empty(shape, f"S{kind.get_size()}" if fixed_text else kind.dtype)
        stored.read(value, mtype=kind if fixed_text else None)
        return value
    owner = h5py.Dataset if isinstance(node, h5py.h5d.DatasetID) else h5py.Group
    return owner(node).attrs[name]


def _is_bare_dimension(item: _Found) -> bool:
    return item.is_scale and str(item.attrs.get("NAME", "")).startswith(_NOT_A_VARIABLE)


def _dimensions(
    item: _Found, by_id: dict[Any, str], phony: dict[tuple[str, int, int], str]
) -> list[str]:
    """The full name of each of the variable's dimensions."""
    if item.is_scale and len(item.shape) == 1:
        return [item.path]
    ids = np.ravel(item.attrs.get("_Netcdf4Coordinates", ())).tolist()
    if len(ids) == len(item.shape) and all(i in by_id for i in ids):
        return [by_id[i] for i in ids]
    dims = []
    for axis, size in enumerate(item.shape):
        scales = [] if item.is_scale else item.dataset.dims[axis].values()
        if scales:
            dims.append(scales[-1].name.lstrip("/"))
        else:
            # Plain HDF5 has no dimensions. Like netCDF, make one up for each size.
            name = f"{item.group}/phony_dim_{len(phony)}".lstrip("/")
            dims.append(phony.setdefault((item.group, size, item.shape[:axis].count(size)), name))
    return dims


def _local_name(dim: str, group: Group) -> str:
    """The dimension's name within the group, changed only if two would share it."""
    bare = dim.rpartition("/")[2]
    names = itertools.chain([bare], (f"{bare}_{n}" for n in itertools.count(2)))
    return next(name for name in names if group.dims.setdefault(name, dim) == dim)


def _variable(item: _Found, dims: tuple[str, ...], shape: Shape) -> RawVariable:
    dataset, dtype = item.dataset, item.dataset.dtype
    hidden = {"_Netcdf4Dimid", "_Netcdf4Coordinates", *(("CLASS", "NAME") if item.is_scale else ())}
    attrs = {name: value for name, value in item.attrs.items() if name not in hidden}
    properties = dataset.id.get_create_plist()
    layout = properties.get_layout()
    unsupported = None
    if dtype.kind == "V":
        unsupported = "a compound type" if dtype.names else "an opaque type"
    elif dtype.kind == "O" and h5py.check_string_dtype(dtype) is None:
        unsupported = "a variable-length or reference type"
    elif item.linked or layout == h5py.h5d.VIRTUAL or properties.get_external_count():
        unsupported = "its values in another file"
    if dtype.kind == "O" and isinstance(attrs.get("_FillValue"), bytes):
        attrs["_FillValue"] = as_text(attrs["_FillValue"])
    chunks = properties.get_chunk() if layout == h5py.h5d.CHUNKED else None
    array = Hdf5Array(shape, native(dtype), chunks, item.path)
    return RawVariable(dims, attrs, array, unsupported, h5py.check_enum_dtype(dtype))
