"""The metadata files that are made without zarr, or only once, are those that zarr makes."""

import json

import numpy as np
import pytest
import xarray as xr
import zarr

from beam_io.engine.layout import ArraySpec
from beam_io.targets import metadata
from beam_io.targets.codec import Codec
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


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize("zarr_format", [2, 3])
def test_arrays_that_differ_only_in_attributes_get_the_files_that_zarr_writes(zarr_format):
    codec, root = Codec(zarr_format, "zstd"), {"title": "ü", "range": [np.nan, 1.5]}
    arrays = [
        ArraySpec(name, (2,), np.dtype("f4"), (2,), attrs=attrs)
        for name, attrs in {"a": {"units": "°C"}, "b": {"top": np.inf}, "c": {}}.items()
    ]
    members, roots = metadata.documents(codec, {"": root}, arrays)
    store = zarr.storage.MemoryStore(theirs := {})
    zarr.create_group(store, zarr_format=zarr_format, attributes=root)
    for array in arrays:
        codec.create(store, array)
    zarr.consolidate_metadata(store)
    assert {k: json.loads(v, parse_constant=str) for k, v in (members | roots).items()} == {
        k: json.loads(v.to_bytes(), parse_constant=str) for k, v in theirs.items()
    }
