"""Reads the header of a netCDF4 file with h5py, following netCDF's conventions for HDF5.

The netCDF library cannot read a header by range and is not thread-safe, and h5netcdf takes ten
times as long per file. The tests hold this reader equal to the netCDF library.
"""

import collections
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import h5py
import numpy as np

from beam_io.engine import grid
from beam_io.engine.grid import Region, Shape
from beam_io.errors import UnreadableFile
from beam_io.hdf5 import chunks
from beam_io.hdf5.chunk_index import check_within, plain_offset
from beam_io.hdf5.files import File
from beam_io.hdf5.traces import Traces
from beam_io.netcdf.read.header import Group, RawVariable, attribute, read_whole
from beam_io.values import as_text, native

_BOOKKEEPING = {
    b"DIMENSION_LIST",
    b"REFERENCE_LIST",
    b"DIMENSION_LABELS",
    b"_NCProperties",
    b"_nc3_strict",
}
"""The attributes that HDF5 and netCDF keep for themselves, and hide from users."""
_INDEX_BOOKKEEPING = _BOOKKEEPING | {b"CLASS", b"_Netcdf4Coordinates"}
_MOST_STEPS, _MOST_STEPS_PER_BYTE = 2**24, 1000
_MOST_LINKS = 100
"""The most links that may lead to one group. Links to groups that hold links multiply."""
_NOT_A_VARIABLE = "This is a netCDF dimension but not a netCDF variable"


@dataclass(frozen=True)
class Hdf5Array:
    """The `SourceArray` of a netCDF4 variable, whose address is its HDF5 path."""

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
        chunks.read_into(dataset, written, out[grid.slices(grid.relative(written, region))])

    def read_like_others(self, file: File, traces: Traces) -> np.ndarray:
        """Reads all the values, without HDF5 if `traces` know where they lie or what they are."""
        found = traces.read(file, self, self._offset_or_values)
        if isinstance(found, np.ndarray):
            return found.copy()
        size = math.prod(self.shape) * self.dtype.itemsize
        check_within(file, self.address, found + size)
        return np.frombuffer(file.read(found, size), self.dtype).reshape(self.shape).copy()

    def _offset_or_values(self, file: File) -> int | np.ndarray:
        dataset = file.dataset(self.address)
        is_whole = dataset.shape == self.shape and all(self.shape)
        offset = plain_offset(file, dataset, self.dtype) if is_whole else None
        return read_whole(self, file) if offset is None else offset


@dataclass
class _Hdf5Dataset:
    """An HDF5 dataset, which is a netCDF variable, a dimension or both."""

    group: str
    name: str
    dataset: h5py.Dataset
    shape: Shape
    attrs: dict[str, object]
    is_scale: bool
    """Whether it is a dimension scale, which is how netCDF4 stores a dimension."""
    linked: bool
    """Whether an external link leads to it, so that it lies in another file."""

    @property
    def path(self) -> str:
        return f"{self.group}/{self.name}".lstrip("/")


def read_header(file: File, traces: Traces | None = None) -> dict[str, Group]:
    """Returns the file's groups by path, reusing through `traces` what was read of files like it.

    Global attributes are read apart from the rest, as they most often differ within an archive.
    """
    traces = traces or Traces()
    attrs = traces.read(file, "attrs", lambda file: _attrs(_root(file), _BOOKKEEPING))
    if attrs.get("encoding-type") == "anndata":
        raise UnreadableFile(f"{file.name} is an h5ad file.\nUse OpenH5AD, or beam-io h5ad.")
    shared = traces.read(file, "groups", read_groups)
    groups = {path: own.with_attrs(own.attrs if path else attrs) for path, own in shared.items()}
    # An index is loaded whole, and steps that were never written take no room in the file.
    most = max(_MOST_STEPS, _MOST_STEPS_PER_BYTE * file.size)
    for group in groups.values():
        for variable in group.variables.values():
            path, shape = variable.array.address, variable.array.shape
            if [group.dims[dim] for dim in variable.dims] == [path] and shape[0] > most:
                raise ValueError(f"{path!r} claims {shape[0]:,} steps in {file.size:,} bytes")
    return groups


def _root(file: File) -> h5py.h5g.GroupID:
    return h5py.h5g.open(file.hdf5.id, b"/")


def read_groups(file: File) -> dict[str, Group]:
    """Reads all groups and their variables, but not the attributes of the root.

    Along an unlimited dimension, every variable gets the length of the longest.
    """
    groups: dict[str, Group] = {}
    found = list(_walk(file, _root(file), "", groups, (), collections.Counter()))
    by_id = {str(item.attrs.get("_Netcdf4Dimid")): item.path for item in found if item.is_scale}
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
        if shape != item.shape:
            _check_scales(item, own)
        group.variables[item.name.removeprefix("_nc4_non_coord_")] = _variable(item, names, shape)
    return groups


def _walk(
    file: File,
    node: h5py.h5g.GroupID,
    path: str,
    groups: dict[str, Group],
    above: tuple[h5py.h5g.GroupID, ...],
    seen: collections.Counter[h5py.h5g.GroupID],
) -> Iterator[_Hdf5Dataset]:
    """Yields the datasets in and below a group, and adds each group to `groups`.

    `above` and `seen` stop links that loop or multiply. h5py's low-level interface, here and below,
    halves the time for a small file.
    """
    seen[node] += 1
    if seen[node] > _MOST_LINKS:
        raise ValueError(f"more than {_MOST_LINKS} links lead to the group {path!r}")
    groups[path] = Group(_attrs(node, _BOOKKEEPING) if path else {})
    for name in map(as_text, node):
        child, own = h5py.h5o.open(node, name.encode()), f"{path}/{name}".lstrip("/")
        if isinstance(child, h5py.h5d.DatasetID) and (shape := child.shape) is not None:
            dataset = file.datasets[own] = h5py.Dataset(child, readonly=True)
            is_scale = bool(shape) and h5py.h5ds.is_scale(child)
            attrs = _attrs(
                child, _INDEX_BOOKKEEPING if is_scale and len(shape) == 1 else _BOOKKEEPING
            )
            yield _Hdf5Dataset(
                path, name, dataset, shape, attrs, is_scale, child.fileno != node.fileno
            )
        elif isinstance(child, h5py.h5g.GroupID) and child not in (node, *above):
            yield from _walk(file, child, own, groups, (node, *above), seen)


def _attrs(node: h5py.h5g.GroupID | h5py.h5d.DatasetID, skipped: set[bytes]) -> dict[str, object]:
    """Reads the attributes other than `skipped`, in order of creation if that is known."""
    names: list[bytes] = []
    try:
        h5py.h5a.iterate(node, names.append, index_type=h5py.h5.INDEX_CRT_ORDER)
    except (RuntimeError, ValueError, OSError):  # The file does not record their order.
        h5py.h5a.iterate(node, (names := []).append)
    return {
        as_text(name): attribute(as_text(name), value)
        for name in names
        if name not in skipped and (value := _attr(node, name)) is not None
    }


def _attr(node: h5py.h5g.GroupID | h5py.h5d.DatasetID, name: bytes) -> object:
    """Reads one attribute, or returns None for an HDF5 reference, which netCDF passes over too."""
    stored = h5py.h5a.open(node, name)
    kind, shape = stored.get_type(), stored.shape
    fixed_text = isinstance(kind, h5py.h5t.TypeStringID) and not kind.is_variable_str()
    if shape is None:
        return "" if isinstance(kind, h5py.h5t.TypeStringID) else np.empty(0, kind.dtype)
    if fixed_text or isinstance(kind, h5py.h5t.TypeIntegerID | h5py.h5t.TypeFloatID):
        value = np.empty(shape, f"S{kind.get_size()}" if fixed_text else kind.dtype)
        stored.read(value, mtype=kind if fixed_text else None)
        return value
    if kind.detect_class(h5py.h5t.REFERENCE):
        return None
    owner = h5py.Dataset if isinstance(node, h5py.h5d.DatasetID) else h5py.Group
    return owner(node).attrs[name]


def _is_bare_dimension(item: _Hdf5Dataset) -> bool:
    """Returns whether the dataset stands for a dimension that has no coordinate variable."""
    return item.is_scale and str(item.attrs.get("NAME", "")).startswith(_NOT_A_VARIABLE)


def _dimensions(
    item: _Hdf5Dataset, by_id: dict[str, str], phony: dict[tuple[str, int, int], str]
) -> list[str]:
    """Returns the full name of each of the variable's dimensions.

    They come from netCDF's dimension ids (`by_id`), or else from HDF5's dimension scales. An axis
    with neither gets a made-up name, which `phony` keeps for other axes of that size.
    """
    if item.is_scale and len(item.shape) == 1:
        return [item.path]
    ids = list(map(str, np.ravel(np.asarray(item.attrs.get("_Netcdf4Coordinates", ())))))
    if len(ids) == len(item.shape) and all(i in by_id for i in ids):
        return [by_id[i] for i in ids]
    dims = []
    for axis, size in enumerate(item.shape):
        scales = [] if item.is_scale else item.dataset.dims[axis].values()
        if scales and scales[-1].name is None:
            raise ValueError(f"a dimension of {item.path!r} has been deleted")
        if scales:
            dims.append(scales[-1].name.lstrip("/"))
        else:
            # Plain HDF5 has no dimensions. Like netCDF, make one up for each size.
            name = f"{item.group}/phony_dim_{len(phony)}".lstrip("/")
            dims.append(phony.setdefault((item.group, size, item.shape[:axis].count(size)), name))
    return dims


def _check_scales(item: _Hdf5Dataset, dims: list[str]) -> None:
    """Raises ValueError if a variable's dimension ids and its dimension scales disagree.

    Padding it along the wrong dimension would add steps.
    """
    phony: dict[tuple[str, int, int], str] = {}
    for dim, scale in zip(dims, _dimensions(item, {}, phony), strict=True):
        if dim != scale and scale not in phony.values():
            raise ValueError(f"one axis of {item.path!r} is given as both {dim!r} and {scale!r}")


def _local_name(dim: str, group: Group) -> str:
    """Returns the dimension's name within the group, with a suffix only if two would share it."""
    bare = dim.rpartition("/")[2]
    names = itertools.chain([bare], (f"{bare}_{n}" for n in itertools.count(2)))
    return next(name for name in names if group.dims.setdefault(name, dim) == dim)


def _variable(item: _Hdf5Dataset, dims: tuple[str, ...], shape: Shape) -> RawVariable:
    """Returns the dataset as a netCDF variable, noting what Zarr and xarray cannot carry."""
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
    if dtype.kind == "O" and isinstance(fill := attrs.get("_FillValue"), bytes):
        attrs["_FillValue"] = as_text(fill)
    chunks = properties.get_chunk() if layout == h5py.h5d.CHUNKED else None
    array = Hdf5Array(shape, native(dtype), chunks, item.path)
    return RawVariable(dims, attrs, array, unsupported, h5py.check_enum_dtype(dtype))
