"""Small netCDF files, and comparing a store with its sources as the netCDF library reads them."""

import itertools
import warnings

import cftime
import netCDF4
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr


def maps(start=0, steps=3, names=("tas",), ny=3, nx=4, freq="D"):
    """Daily maps whose values differ at every step and place."""
    time = pd.date_range("2000-01-01", periods=start + steps, freq=freq)[start:]
    counter = np.arange(start * ny * nx, (start + steps) * ny * nx, dtype="f4").reshape(
        steps, ny, nx
    )
    variables = {
        n: (("time", "lat", "lon"), 250 + i + counter / 8, {"units": "K"})
        for i, n in enumerate(names)
    }
    return xr.Dataset(
        variables, {"time": time, "lat": np.linspace(-60, 60, ny), "lon": np.linspace(0, 270, nx)}
    )


def save(dataset, path, format="NETCDF4", unlimited=None, **encoding):
    path.parent.mkdir(parents=True, exist_ok=True)
    if "time" in dataset.variables and dataset.time.dtype.kind == "M":
        encoding.setdefault("time", {"units": "hours since 2000-01-01", "dtype": "f8"})
    with warnings.catch_warnings(action="ignore"):
        dataset.to_netcdf(
            path, engine="netcdf4", format=format, encoding=encoding, unlimited_dims=unlimited
        )
    return path


def save_runs(folder, days=(0, 1, 3)):
    """Forecasts with a file for each run, member and lead time, which only its name gives."""
    for day, member, lead in itertools.product(days, (0, 1), (6, 12)):
        field = maps(day, 1).isel(time=0, drop=True) + 100 * member + lead
        save(field, folder / f"fc_200001{day + 1:02}00_m{member}_f{lead}.nc")


def save_all(datasets, folder, **options):
    return [save(dataset, folder / f"f{i}.nc", **options) for i, dataset in enumerate(datasets)]


def series(folder, lengths=(3, 4, 3), **options):
    starts = np.cumsum([0, *lengths])
    return save_all(
        [maps(start, n, **options) for start, n in zip(starts, lengths, strict=False)], folder
    )


def save_raw(path, variables, format="NETCDF4", unlimited=(), attrs=None):
    """Variables as {name: (dims, stored values, attributes)}, with nothing added or converted."""
    with netCDF4.Dataset(path, "w", format=format) as file:
        file.setncatts(attrs or {})
        for name, (dims, values, own) in variables.items():
            values, own = np.asarray(values), dict(own)
            for dim, size in zip(dims, values.shape, strict=True):
                if dim not in file.dimensions:
                    file.createDimension(dim, None if dim in unlimited else size)
            dtype = str if values.dtype.kind in "OU" else values.dtype
            variable = file.createVariable(
                name, dtype, dims, fill_value=own.pop("_FillValue", None)
            )
            variable.set_auto_maskandscale(False)
            with warnings.catch_warnings(action="ignore"):
                variable.setncatts(own)
            if values.size:
                variable[...] = values.astype(object) if dtype is str else values
    return path


def read(path, **options):
    with warnings.catch_warnings(action="ignore"):
        return xr.load_dataset(path, engine="netcdf4", **options)


def mended(dataset, path):
    """The corpus has one epoch that xarray takes for midnight, unless it is without its zone."""
    for name, variable in list(dataset.variables.items()):
        if (units := variable.encoding.get("units", "")).endswith("10:08:25 0:00"):
            raw = read(path, decode_times=False)[name].variable
            raw.attrs["units"] = units.removesuffix(" 0:00")
            dataset[name] = xr.coders.CFDatetimeCoder().decode(raw)
    return dataset


def stored(target, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", xr.SerializationWarning)
        return xr.open_zarr(target, chunks=None, **options).load()


def instants(numbers, attrs):
    """As cftime reads them, in microseconds since 1970 of their own calendar."""
    calendar = attrs.get("calendar", "standard")
    with warnings.catch_warnings(action="ignore"):
        dates = cftime.num2date(np.asarray(numbers), attrs["units"], calendar)
        return np.asarray(cftime.date2num(dates, "microseconds since 1970-01-01", calendar))


def masked(path, name):
    """As the netCDF library reads it, with NaN for what it masks."""
    with warnings.catch_warnings(action="ignore"), netCDF4.Dataset(path) as file:
        return np.ma.filled(np.ma.asarray(file[name][...]).astype("f8"), np.nan)


def exported(target, path):
    """A netCDF file with the store's very numbers and attributes."""
    dataset = stored(target, decode_cf=False).drop_encoding()
    for variable in dataset.variables.values():
        variable.encoding = {} if "_FillValue" in variable.attrs else {"_FillValue": None}
    with warnings.catch_warnings(action="ignore"):
        dataset.to_netcdf(path, engine="netcdf4")
    return path


def joined(paths, dim="time", **options):
    sources = [read(path, **options) for path in paths]
    return xr.concat(
        sources, dim, data_vars="minimal", coords="minimal", compat="override", join="override"
    )


def assert_same_values(found, expected, name=""):
    found, values = np.asarray(found), np.asarray(expected)
    assert found.shape == values.shape, name
    if values.dtype.kind in "OUTS" or found.dtype.kind == "O":
        assert _as_text(found) == _as_text(values), name
    elif (
        values.dtype == "f4"
        and found.dtype == "f8"
        and not np.array_equal(found, values, equal_nan=True)
    ):
        # JSON has no float32, so xarray unpacks the same integers in float64 from a Zarr store.
        assert {"scale_factor", "add_offset"} & expected.encoding.keys(), name
        scale = np.nanmax(np.abs(values)) + abs(expected.encoding.get("add_offset", 0))
        np.testing.assert_allclose(found, values, rtol=0, atol=3e-7 * scale, err_msg=name)
    else:
        np.testing.assert_array_equal(found, values, err_msg=name)


def _as_text(values):
    if values.dtype.kind == "M":
        values = pd.DatetimeIndex(values.ravel()).astype(object).values
    return [
        item.isoformat() if hasattr(item, "isoformat") else repr(item)
        for item in values.ravel().tolist()
    ]


def assert_equal(store, expected):
    assert set(store.variables) == set(expected.variables)
    assert set(store.coords) == set(expected.coords)
    for name, variable in expected.variables.items():
        assert store[name].dims == variable.dims, name
        assert_same_values(store[name], variable, name)


def assert_holds(store, source, dim="time", at=None):
    """The store has every value of one source, in the steps that its coordinate names."""
    if dim in store.dims and dim in source.dims and at is None:
        steps = {text: i for i, text in enumerate(_as_text(store[dim].values))}
        at = [steps[text] for text in _as_text(source[dim].values)]
    part = store if at is None else store.isel({dim: at})
    for name, variable in source.variables.items():
        found = part[name].variable
        if dim in found.dims and dim not in variable.dims:
            variable = variable.set_dims(found.sizes)
        assert_same_values(found.transpose(*variable.dims), variable, name)


def assert_same_attrs(found, expected, except_for=()):
    assert set(found) == set(expected) - set(except_for)
    for name in found:
        np.testing.assert_array_equal(found[name], expected[name], err_msg=name)


def assert_no_store(target):
    for consolidated in (None, False):
        with pytest.raises((FileNotFoundError, zarr.errors.GroupNotFoundError)):
            zarr.open_group(str(target), mode="r", use_consolidated=consolidated)


def contents(target):
    """Every object of a store but the manifest, which names its job."""
    files = (path for path in target.rglob("*") if path.is_file() and "manifest" not in path.name)
    return {str(path.relative_to(target)): path.read_bytes() for path in files}
