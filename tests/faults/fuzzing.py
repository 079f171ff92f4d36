"""Damaged and odd netCDF files, and what beam_io and the netCDF library read in them."""

import contextlib

import h5py
import netCDF4
import numpy as np
from hypothesis import strategies as st

from beam_io import BeamIOError
from beam_io.engine import grid
from beam_io.hdf5.files import open_file
from beam_io.netcdf.read import classic, netcdf4
from tests.support import serial

CLASSIC = ("NETCDF3_CLASSIC", "NETCDF3_64BIT_OFFSET", "NETCDF3_64BIT_DATA")


def write_sound(path, format):
    with netCDF4.Dataset(path, "w", format=format) as file:
        file.setncatts({"title": "odd", "range": np.array([1, 2], "i2")})
        for name, size in {"t": None, "x": 3, "y": 2}.items():
            file.createDimension(name, size)
        for start, (name, dtype, dims) in enumerate(
            [
                ("x", "f4", "x"),
                ("s", "i4", ""),
                ("t", "f8", "t"),
                ("a", "i2", "tx"),
                ("b", "i1", "xy"),
            ]
        ):
            shape = [3 if dim == "x" else 2 for dim in dims]
            variable = file.createVariable(name, dtype, tuple(dims))
            variable[...] = 10 * start + np.arange(np.prod(shape, dtype=int)).reshape(shape)
        file["a"].setncatts({"units": "K", "scale_factor": 0.5})
        file["t"].units = "days since 2000-01-01"
        if format == "NETCDF4":
            file.createGroup("g").createVariable("c", "f4", ("t", "y"))[:] = np.ones((2, 2))
    return path.read_bytes()


_WORDS = [*range(14), 0x61000000, 0x2F000000, 2**16, 2**26, 2**31 - 1, 2**31, 2**32 - 2, 2**32 - 1]
_ANYWHERE = st.integers(0, 2**16)
byte_edits = st.lists(
    st.tuples(
        _ANYWHERE.map(lambda at: 4 * at),
        st.just(4),
        st.sampled_from(_WORDS).map(lambda w: w.to_bytes(4)),
    )
    | st.tuples(_ANYWHERE, st.just(1), st.binary(min_size=1, max_size=1))
    | st.tuples(_ANYWHERE, st.sampled_from([0, 4, 2**20]), st.sampled_from([b"", bytes(4)])),
    min_size=1,
    max_size=3,
)
"""Edits that each give an offset, how many bytes go, and what takes their place."""


def edit_bytes(data, edits):
    for at, count, new in edits:
        at %= max(len(data) - len(data) % 4, 1)
        data = data[:at] + new + data[at + count :]
    return data


_NODES = st.sampled_from(["x", "y", "t", "s", "a", "b", "g/c"])
_LINKED = st.sampled_from(["s", "a", "b", "g/c", "/", "g", "nothing"])
"""What a link may lead to. No dimension is, since the library would call it by the link's name."""
_ATTRIBUTES = st.sampled_from(
    [
        "_Netcdf4Dimid",
        "_Netcdf4Coordinates",
        "DIMENSION_LIST",
        "CLASS",
        "NAME",
        "_FillValue",
        "units",
    ]
)
_VALUES = st.sampled_from(
    [
        None,
        0,
        1,
        7,
        0.5,
        [0, 0],
        [2, 1],
        [1, 9],
        [[0, 1]],
        [],
        "",
        "x",
        ["a", "b"],
        h5py.Empty("i4"),
    ]
)
structure_edits = st.lists(
    st.tuples(st.just("attribute"), _NODES, _ATTRIBUTES, _VALUES)
    | st.tuples(st.just("delete"), _NODES)
    | st.tuples(
        st.just("resize"), st.sampled_from(["t", "a", "g/c"]), st.sampled_from([0, 1, 5, 2**40])
    )
    | st.tuples(st.just("link"), st.sampled_from(["l", "g/l"]), _LINKED)
    | st.tuples(
        st.just("plain"),
        st.sampled_from([(), (0,), (3,), (3, 3), (2, 3)]),
        st.sampled_from(["i2", ">f8", "?", "f2"]),
    ),
    min_size=1,
    max_size=3,
)
"""HDF5 checksums its headers, so only edits that are valid HDF5 reach netCDF4's conventions."""


def edit_structure(path, edits):
    with h5py.File(path, "r+") as file:
        for edit in edits:
            with contextlib.suppress(
                KeyError, ValueError, OSError
            ):  # An earlier edit is in the way.
                match edit:
                    case "attribute", node, name, None:
                        del file[node].attrs[name]
                    case "attribute", node, name, value:
                        file[node].attrs[name] = value
                    case "delete", node:
                        del file[node]
                    case "resize", node, size:
                        file[node].resize(size, axis=0)
                    case "link", name, node:
                        file[name] = h5py.SoftLink("/" + node.strip("/"))
                    case "plain", shape, dtype:
                        file["p"] = np.ones(shape, dtype)


def _first(shape):
    """Returns the shape to compare: all of a sound array, and a corner of one that is vast."""
    return tuple(min(size, 64) for size in shape)


def _attrs(attrs):
    """Returns the attributes but for the two that the library always hides."""
    return {
        name: repr(np.asarray(value).tolist())
        for name, value in attrs.items()
        if name not in ("CLASS", "NAME")
    }


def by_beam_io(path):
    """Returns what the parser finds once the opener has taken the file, or a string if refused."""
    try:
        dataset = serial.open_one(str(path))
        dataset.isel({dim: slice(64) for dim in dataset.dims}).load()
        found = {}
        with open_file(*serial.pinned([str(path)])) as file:
            groups = (netcdf4 if file.is_hdf5 else classic).read_header(file)
            for at, group in groups.items():
                found[at] = _attrs(group.attrs)
                for name, own in group.variables.items():
                    values = np.empty(_first(own.array.shape), own.array.dtype)
                    own.array.read_into(file, grid.whole(values.shape), values)
                    found[at, name] = (
                        own.dims,
                        own.array.shape,
                        _attrs(own.attrs),
                        np.asarray(values),
                    )
        return found
    except BeamIOError as error:
        return str(error)


def by_netcdf(path):
    def walk(group):
        at = group.path.strip("/")
        yield at, _attrs(group.__dict__)
        for name, own in group.variables.items():
            values = own[tuple(map(slice, _first(own.shape))) or ...]
            yield (at, name), (own.dimensions, own.shape, _attrs(own.__dict__), np.asarray(values))
        for child in group.groups.values():
            yield from walk(child)

    with netCDF4.Dataset(path) as file:
        file.set_auto_maskandscale(False)
        file.set_auto_chartostring(False)
        return dict(walk(file))


def assert_values_of_h5py(ours, path):
    """Compares with h5py, for valid HDF5 that netCDF makes nothing of. Steps may be padded."""
    with h5py.File(path) as file:
        for key in (key for key in ours if isinstance(key, tuple)):
            stored = file["/".join(key)]
            corner = tuple(map(slice, _first(stored.shape)))
            np.testing.assert_array_equal(ours[key][3][corner], stored[corner], err_msg=str(key))


def assert_agree(ours, theirs):
    assert ours.keys() == theirs.keys()
    for key, found in ours.items():
        if isinstance(key, tuple):
            # For an axis with no dimension, the library takes any other of the same length.
            dims = zip(found[0], theirs[key][0], strict=True)
            found = tuple(b if a.startswith("phony_dim") else a for a, b in dims), *found[1:]
            np.testing.assert_array_equal(found[3], theirs[key][3], err_msg=str(key))
            assert found[:3] == theirs[key][:3], key
        else:
            assert found == theirs[key], key
