"""Reads the header of a Zarr store, following xarray's conventions for Zarr.

The result is that of a netCDF file's header, so a store is decoded and combined by the same rules.
Nothing of its codecs is kept, and its chunks only tell the planner what is read as a whole.
"""

import base64
import struct
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from beam_io.engine.grid import Region, Shape
from beam_io.engine.layout import Note
from beam_io.errors import UnreadableFile
from beam_io.manifest.states import DatasetState
from beam_io.netcdf.read.header import Group, RawVariable
from beam_io.stores.nodes import Array
from beam_io.text import count, listed

if TYPE_CHECKING:
    from beam_io.stores.store import Store

_DIMENSIONS = "_ARRAY_DIMENSIONS"
_TIME_UNITS = {
    "D": "days",
    "h": "hours",
    "m": "minutes",
    "s": "seconds",
    "ms": "milliseconds",
    "us": "microseconds",
    "ns": "nanoseconds",
}


@dataclass(frozen=True)
class ZarrArray:
    """The `SourceArray` of a variable in a store, whose address is its path there."""

    shape: Shape
    dtype: np.dtype
    chunks: Shape | None
    address: str

    def read_into(self, store: "Store", region: Region, out: np.ndarray) -> None:
        array = store.dataset(self.address)
        if array.dtype.kind in "mM":
            array.read_into(region, values := np.empty(out.shape, array.dtype))
            out[...] = values.view(np.int64)
        else:
            array.read_into(region, values := out)
        if out.shape == self.shape and _dimensions(array) == (self.address.rpartition("/")[2],):
            _check_no_label_is_lost(array, values)


def _check_no_label_is_lost(array: Array, labels: np.ndarray) -> None:
    """Refuses a coordinate that would be in order, but for the fill values of absent chunks.

    One that has neither a chunk nor units is a placeholder, as for the two ends of bounds.
    """

    def in_order(own: np.ndarray) -> bool:
        return bool((own[1:] > own[:-1]).all() or (own[1:] < own[:-1]).all())

    if labels.dtype.kind not in "iufmM" or in_order(labels):
        return
    fill = array.in_zarr.fill_value
    given = labels[~np.isnan(labels) & (labels != (0 if fill is None else fill))]
    if given.size == labels.size or not (in_order(given) if given.size else "units" in array.attrs):
        return
    if lost := [key for key in array.chunk_keys() if array.store.get(key) is None]:
        raise UnreadableFile(
            f"{array.store.name} lacks {listed(lost, 3)}, so the coordinate {array.path!r} would "
            "have fill values for labels.\nFetch or write the store again, or leave the coordinate "
            f"out with drop_variables (--drop-variables {array.path})."
        )


def without_filled_steps(
    dataset: xr.Dataset, store: "Store", group: str | None
) -> tuple[xr.Dataset, tuple[Note, ...]]:
    """Returns a store's dataset, or that of one group, without the steps that gaps="fill" made."""
    state, notes = store.checksums and store.checksums.manifest.state, []
    for path, spans in state.filled.items() if isinstance(state, DatasetState) else ():
        # A group may use a dimension of one above it.
        above, _, name = path.rpartition("/")
        if group is not None and not f"{group.strip('/')}/".startswith(above and f"{above}/"):
            continue
        if (dim := path if group is None else name) in dataset.dims:
            filled = np.concatenate([np.arange(*span) for span in spans])
            dataset = dataset.isel({dim: np.delete(np.arange(dataset.sizes[dim]), filled)})
            notes.append(
                Note(
                    f"Left out {count(filled.size, 'step')} along {dim!r} that only filled gaps in "
                    f'{store.name}. To fill those again, use gaps="fill" (--gaps fill).'
                )
            )
    return dataset, tuple(notes)


def read_header(store: "Store") -> dict[str, Group]:
    """Returns the store's groups by path, and refuses a store that holds no dataset."""
    root = store.root
    if root.attrs.get("encoding-type") == "anndata" or any(
        "column-order" in root[name].attrs for name in ("obs", "var") if name in root
    ):
        raise UnreadableFile(f"{store.name} is an AnnData store.\nUse OpenH5AD, or beam-io h5ad.")
    groups: dict[str, Group] = {}
    for path, node in store.nodes.items():  # A group comes before its members.
        if isinstance(node, Array):
            parent, _, name = path.rpartition("/")
            groups[parent].variables[name] = _variable(node)
        else:
            groups[path] = Group(_visible(node.attrs))
    arrays = [node for node in store.nodes.values() if isinstance(node, Array)]
    if not arrays:
        raise UnreadableFile(f"{store.name} holds no array.\nTake it off the list.")
    if all(_dimensions(array) is None for array in arrays):
        raise UnreadableFile(
            f"No array of {store.name} names its dimensions, so xarray cannot open it.\n"
            f"Give each its dimension_names, or in Zarr 2 the attribute {_DIMENSIONS}."
        )
    for path, group in groups.items():
        group.dims = {dim: _full_name(dim, path, groups) for dim in _sizes(group)}
    return groups


def _visible(attrs: dict[str, Any]) -> dict[str, object]:
    """Returns the attributes without those that xarray and NCZarr keep for themselves."""
    return {k: v for k, v in attrs.items() if k != _DIMENSIONS and not k.lower().startswith("_nc")}


def _dimensions(array: Array) -> tuple[str, ...] | None:
    """Returns the names of an array's dimensions, or None unless each has one."""
    metadata = array.document.metadata
    names = metadata.get("dimension_names") or array.attrs.get(_DIMENSIONS)
    if names is None:
        nczarr = array.attrs.get("_nczarr_array") or metadata.get("_NCZARR_ARRAY") or {}
        paths = nczarr.get("dimension_references") or nczarr.get("dimrefs") or []
        names = [path.rpartition("/")[2] for path in paths]
    named = isinstance(names, list) and all(isinstance(name, str) for name in names)
    return tuple(names) if named and len(names) == array.ndim else None


def _sizes(group: Group) -> dict[str, int]:
    variables = group.variables.values()
    return {dim: n for v in variables for dim, n in zip(v.dims, v.array.shape, strict=False)}


def _full_name(dim: str, path: str, groups: dict[str, Group]) -> str:
    """Says which group defines a dimension, by the rule of `xarray.DataTree`.

    It is that of the nearest group above which has it at that size, unless this group labels it.
    """
    own, above = groups[path], path
    while above and dim not in own.variables:
        above = above.rpartition("/")[0]
        if _sizes(groups[above]).get(dim) == _sizes(own)[dim]:
            return groups[above].dims[dim]
    return f"{path}/{dim}".lstrip("/")


def _variable(array: Array) -> RawVariable:
    """Returns the array as a netCDF variable, noting what Zarr and xarray cannot carry."""
    dims, attrs = _dimensions(array), _visible(array.attrs)

    def unsupported(what: str) -> RawVariable:
        return RawVariable((), {}, ZarrArray((), np.dtype(bool), None, array.path), what)

    if dims is None:
        return unsupported("no names for its dimensions")
    if array.refusal is not None:
        return unsupported(f"metadata that zarr refuses ({array.refusal})")
    if (dtype := array.dtype).kind == "V":
        return unsupported("a compound type")
    if dtype.kind in "mM":
        unit, step = np.datetime_data(dtype)
        if unit not in _TIME_UNITS or step != 1:
            return unsupported(f"the type {dtype}")
        attrs, dtype = attrs | _as_counts(dtype), np.dtype(np.int64)
    else:
        try:
            fill = _fill_value(array, attrs.pop("_FillValue", None), attrs.get("_Unsigned"))
        except (ValueError, TypeError, OverflowError, struct.error):
            return unsupported("a _FillValue that is not of its type")
        attrs |= {} if fill is None else {"_FillValue": fill}
    return RawVariable(dims, attrs, ZarrArray(array.shape, dtype, array.chunks, array.path))


def _as_counts(dtype: np.dtype) -> dict[str, object]:
    """Returns the CF attributes under which the integers of NumPy's times mean the same."""
    unit = np.datetime_data(dtype)[0]
    attrs: dict[str, object] = {"_FillValue": np.int64(np.iinfo(np.int64).min)}
    if dtype.kind == "m":
        decoded = f"timedelta64[{unit if unit.endswith('s') else 's'}]"
        return attrs | {"units": _TIME_UNITS[unit], "dtype": decoded}
    units = f"{_TIME_UNITS[unit]} since 1970-01-01"
    return attrs | {"units": units, "calendar": "proleptic_gregorian"}


def _fill_value(array: Array, attribute: Any, unsigned: object) -> object:
    """Returns the stored value that stands for a missing one, or None.

    In Zarr 2 that is the array's fill value. In Zarr 3 the fill value only says what unwritten
    chunks hold, and xarray has an attribute instead, with floats and bytes in base64.
    """
    dtype = array.dtype
    if array.document.zarr_format == 2 and array.in_zarr.fill_value is not None:
        fill = array.in_zarr.fill_value
    elif (fill := attribute) is None:
        return None
    elif dtype.kind == "c" and isinstance(fill, list):
        fill = complex(*map(_float, fill))
    elif dtype.kind == "f":
        fill = _float(fill)
    elif dtype.kind == "S":
        fill = base64.b64decode(fill)
    elif dtype.kind == "u" and unsigned == "false" and fill < 0:
        fill = np.array(fill, f"i{dtype.itemsize}").astype(dtype)
    if dtype.kind in "OS":
        return bytes(fill) if dtype.kind == "S" else str(fill)
    return dtype.type(fill)


def _float(value: str | float) -> float:
    if not isinstance(value, str) or value in ("NaN", "Infinity", "-Infinity"):
        return float(value)
    return struct.unpack("<d", base64.b64decode(value))[0]
