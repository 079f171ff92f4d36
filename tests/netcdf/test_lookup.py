"""Packed values that go through a table are those that xarray decodes."""

import numpy as np
import pytest
import xarray as xr

from beam_io.netcdf.cf import lookup
from beam_io.netcdf.cf.coding import Coding


@pytest.mark.parametrize("dtype", ["i1", "u1", "<i2", ">i2", "<u2"])
@pytest.mark.parametrize(
    "attrs",
    [
        {"scale_factor": np.float32(0.01), "add_offset": np.float32(200), "_FillValue": 7},
        {"scale_factor": 0.1, "missing_value": 9},
        {"_FillValue": 7},
        {"_Unsigned": "true", "scale_factor": 0.5},
    ],
    ids=", ".join,
)
@pytest.mark.filterwarnings("ignore::xarray.SerializationWarning")
def test_many_narrow_integers_decode_as_in_xarray(dtype, attrs):
    numbers = np.random.default_rng(0).bytes(600 * 900 * np.dtype(dtype).itemsize)
    raw = np.frombuffer(numbers, dtype).reshape(600, 900)[::-1, 1:].T
    assert lookup.pays(raw)
    expected = xr.decode_cf(xr.Dataset({"v": (("y", "x"), raw, attrs)})).v.values
    np.testing.assert_array_equal(Coding.of(raw.dtype, attrs).decode(raw), expected, strict=True)
