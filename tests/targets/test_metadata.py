"""The metadata files that are made without zarr, or only once, are those that zarr makes."""

import json

import numpy as np
import pytest
import xarray as xr
import zarr

from tests.support import climate, serial


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_store_is_consolidated_as_zarr_would(target, zarr_format):
    dataset = climate.maps(names=("tas", "Pr", "été", "a b")).assign_attrs(odd=np.nan, title="ü")
    dataset = dataset.assign(text=xr.Variable((), "a"), flag=xr.Variable("lat", [True] * 3))
    serial.datasets([(0, dataset)], target, zarr_format=zarr_format)
    root = target / ("zarr.json" if zarr_format == 3 else ".zmetadata")
    ours, order = json.loads(root.read_text(), parse_constant=str), list(xr.open_zarr(target))
    zarr.consolidate_metadata(str(target))
    assert ours == json.loads(root.read_text(), parse_constant=str)
    assert order == list(xr.open_zarr(target))
    climate.assert_equal(climate.stored(target, consolidated=False), dataset)
