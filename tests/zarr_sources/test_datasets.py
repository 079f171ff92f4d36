"""Stores of datasets as sources. The reference is `xarray.open_zarr` of the source."""

import json
import pickle
import shutil
import warnings

import numcodecs
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from xarray.testing import assert_equal, assert_identical
from zarr import codecs

import beam_io
from beam_io import InvalidArgument, SchemaConflict, TargetConflict, UnreadableFile
from beam_io.limits import LIMITS
from beam_io.storage.listing import list_files
from beam_io.stores.store import Store
from tests.support import cells, climate, serial, slow, stores
from tests.support.climate import maps, stored
from tests.support.command import beam_io as command

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
FORMATS = pytest.mark.parametrize("zarr_format", [3, 2])


def varied():
    dataset = maps(0, 6, names=("tas", "packed", "marked"))
    dataset.tas[0, 0, 0] = dataset.packed[1, 1, 1] = dataset.marked[2, 2, 2] = np.nan
    dataset.packed.encoding = {"dtype": "i2", "scale_factor": 0.125, "_FillValue": -1}
    dataset.marked.encoding = {"_FillValue": -999.0}
    dataset.time.encoding = {"units": "hours since 1999-12-31", "dtype": "i4"}
    dataset.attrs = {"title": "maps", "levels": [1, 2], "nested": {"a": None}}
    return dataset.assign(
        zeros=("time", np.arange(6) % 2),
        flag=("time", np.arange(6) % 2 == 0),
        name=("lat", np.array(["süd", "", "north"], object)),
        fixed=("lat", np.array(["a", "bb", "ccc"])),
        code=("lat", np.array([b"x", b"yy", b""])),
        wait=("time", pd.to_timedelta(np.arange(6), "h")),
        wave=("lon", np.arange(4) * 1j),
        crs=((), np.int32(0), {"grid_mapping_name": "latitude_longitude"}),
    ).assign_coords(height=2.0)


@FORMATS
@pytest.mark.parametrize("consolidated", [True, slow(False)])
def test_a_store_keeps_its_values_numbers_and_encodings(
    tmp_path, target, zarr_format, consolidated
):
    source = stores.save(varied(), tmp_path / "in.zarr", zarr_format, consolidated)
    serial.netcdf([source], target, chunks={"lat": 2})
    found, expected = stored(target), stores.read(source)
    for text in ("name", "fixed"):
        assert found[text].values.tolist() == expected[text].values.tolist()
    assert_identical(found.drop_vars(["name", "fixed"]), expected.drop_vars(["name", "fixed"]))
    numbers, given = stored(target, decode_cf=False), stores.read(source, decode_cf=False)
    for name in ("packed", "marked", "time", "zeros"):
        np.testing.assert_array_equal(numbers[name].values, given[name].values, strict=True)
        assert numbers[name].attrs == given[name].attrs


CODECS = {
    "none": (3, {"compressors": None}),
    "zstd": (3, {"compressors": [codecs.ZstdCodec(checksum=True)]}),
    "blosc": (3, {"compressors": [codecs.BloscCodec(cname="lz4", shuffle="bitshuffle")]}),
    "gzip": (3, {"compressors": [codecs.GzipCodec()]}),
    "crc32c": (3, {"compressors": [codecs.ZstdCodec(), codecs.Crc32cCodec()]}),
    "big-endian": (3, {"serializer": codecs.BytesCodec(endian="big")}),
    "transposed": (3, {"filters": [codecs.TransposeCodec(order=(2, 0, 1))]}),
    "dotted": (3, {"chunk_key_encoding": {"name": "v2", "separator": "."}}),
    "sharded": (3, {"shards": (4, 4, 6)}),
    "index first": (3, {"shards": {"shape": (4, 4, 6), "index_location": "start"}}),
    "blosc 2": (2, {"compressors": numcodecs.Blosc()}),
    "zlib 2": (2, {"compressors": numcodecs.Zlib()}),
    "lz4 2": (2, {"compressors": numcodecs.LZ4()}),
    "delta 2": (2, {"compressors": numcodecs.BZ2(), "filters": [numcodecs.Delta("f4")]}),
    "fortran 2": (2, {"order": "F"}),
    "nested 2": (2, {"chunk_key_encoding": {"name": "v2", "separator": "/"}}),
}


def add_array(path, name, values, dims, zarr_format=3, **options):
    group = zarr.open_group(path, mode="a", zarr_format=zarr_format, use_consolidated=False)
    options |= {"dimension_names": dims} if zarr_format == 3 else {}
    options |= {"attributes": {"_ARRAY_DIMENSIONS": dims}} if zarr_format == 2 else {}
    return group.create_array(name, data=values, **options)


@pytest.mark.parametrize("name", CODECS)
def test_any_codec_reads_as_in_zarr_with_unwritten_chunks(tmp_path, name):
    zarr_format, options = CODECS[name]
    values = np.arange(9 * 5 * 7, dtype="f4").reshape(9, 5, 7)
    values[:2] = values[4:8] = -1
    options = {"chunks": (2, 2, 3), "fill_value": -1, **options}
    array = add_array(tmp_path / "in", "v", values, [*"tyx"], zarr_format, **options)
    opened = serial.open_one(str(tmp_path / "in"), open_kwargs={"mask_and_scale": False})
    for key in (np.s_[2:4, 2:4, 3:6], np.s_[1:8:3, 1:, 5], np.s_[...]):
        np.testing.assert_array_equal(opened.v[key].values, array[key], strict=True)


@pytest.mark.parametrize("name", ["none", "zstd", "blosc", "sharded", "crc32c", "zlib 2"])
@pytest.mark.parametrize("damage", [slow("cut"), "of a smaller chunk"])
def test_a_damaged_chunk_is_refused(tmp_path, name, damage):
    zarr_format, options = CODECS[name]
    for array, n in (("v", 4), ("small", 2)):
        values = np.arange(n * 24, dtype="f4").reshape(n, 4, 6)
        own = options | ({"shards": values.shape} if "shards" in options else {})
        dims = [f"{array}{axis}" for axis in range(3)]
        add_array(tmp_path / "in", array, values, dims, zarr_format, chunks=values.shape, **own)
    key = "c/0/0/0" if zarr_format == 3 else "0.0.0"
    chunk, small = (tmp_path / "in" / array / key for array in ("v", "small"))
    chunk.write_bytes(chunk.read_bytes()[:-9] if damage == "cut" else small.read_bytes())
    with pytest.raises(UnreadableFile, match=r"v in .*in has a chunk that cannot be decoded"):
        serial.open_one(str(tmp_path / "in")).v.load()


def test_the_source_s_chunks_and_codecs_stay_out_of_the_target(tmp_path, target):
    encoding = {"chunks": (1, 1, 2), "shards": (2, 3, 4), "compressors": [codecs.GzipCodec()]}
    serial.netcdf([stores.save(maps(0, 6), tmp_path / "in.zarr", tas=encoding)], target)
    serial.netcdf([climate.save(maps(0, 6), tmp_path / "in.nc")], other := tmp_path / "other")
    found, expected = (zarr.open_array(store / "tas").metadata for store in (target, other))
    assert (found.codecs, found.chunk_grid) == (expected.codecs, expected.chunk_grid)


@pytest.fixture
def keys_read(monkeypatch):
    """The chunks of tas that have been read from any store."""
    keys, get = [], Store.get

    def recorded(store, key):
        keys.extend([key] * key.startswith("tas/"))
        return get(store, key)

    monkeypatch.setattr(Store, "get", recorded)
    return keys


def test_maps_become_series_and_each_chunk_is_read_once(tmp_path, target, keys_read):
    source = stores.save(maps(0, 40, ny=40, nx=50), tmp_path / "in", tas={"chunks": (4, 40, 50)})
    with LIMITS.using(direct_bytes=20_000, slab_bytes=70_000, tile_bytes=1):
        serial.netcdf([source], target, chunks={"time": -1, "lat": 10, "lon": 10})
    assert_identical(stored(target), stores.read(source))
    assert sorted(keys_read) == [f"tas/c/{i}/0/0" for i in range(10)]


def test_an_element_does_not_grow_with_the_number_of_chunks(tmp_path):
    few, many = (
        stores.save(maps(0, 20), tmp_path / str(n), tas={"chunks": (20 // n, 3, 4 // min(n, 4))})
        for n in (1, 20)
    )
    sizes = [len(pickle.dumps(serial.open_one(str(source)))) for source in (few, many)]
    assert sizes[1] < sizes[0] + 20


@pytest.mark.parametrize("zarr_format", [3, slow(2)])
def test_groups_are_kept_or_chosen(tmp_path, target, zarr_format):
    below = xr.Dataset({"flux": ("time", [1.0, 2, 3]), "depth": ("z", [5, 6])}, attrs={"a": 1})
    tree = xr.DataTree.from_dict({"/": maps(), "soil": below, "soil/deep": below[["depth"]] * 2})
    tree.to_zarr(source := tmp_path / "in.zarr", zarr_format=zarr_format)
    serial.netcdf([source], target)
    assert_identical(*(xr.open_datatree(own, engine="zarr").load() for own in (target, source)))
    for chosen in (
        serial.open_one(str(source), open_kwargs={"group": "soil/deep"}),
        serial.open_one(str(source / "soil" / "deep")),
    ):
        assert_equal(chosen, stores.read(source, group="soil/deep"))


def test_numpy_s_own_times_are_kept(tmp_path, target):
    times = np.array(["2000-01-01T06", "NaT", "2001-01-01"], "M8[s]")
    add_array(source := tmp_path / "in", "seen", times, ["n"])
    add_array(source, "age", times - times[0], ["n"])
    serial.netcdf([source], target)
    np.testing.assert_array_equal(stored(target).seen, times)
    np.testing.assert_array_equal(stored(target).age, times - times[0])


@FORMATS
def test_stale_consolidated_metadata_is_not_believed(tmp_path, target, server, zarr_format):
    source = stores.save(maps(0, 3, names=("tas", "gone")), tmp_path / "in.zarr", zarr_format)
    root = source / ("zarr.json" if zarr_format == 3 else ".zmetadata")
    stale = root.read_bytes()
    shutil.rmtree(source / "gone")
    maps(3, 2).to_zarr(source, append_dim="time", consolidated=False)
    maps(0, 5, names=["new"]).to_zarr(source, mode="a", consolidated=False)
    root.write_bytes(stale)
    for where in (source, server.url(source)):
        serial.netcdf([where], target, if_exists="replace")
        assert_equal(stored(target), maps(0, 5).merge(maps(0, 5, names=["new"])))


def test_an_array_that_only_consolidated_metadata_describes_is_kept(tmp_path, target):
    source = stores.save(maps(), tmp_path / "in.zarr", 2)
    for name in (".zarray", ".zattrs"):
        (source / "tas" / name).unlink()
    serial.netcdf([source], target)
    assert_identical(stored(target), stores.read(source, consolidated=True))


def test_many_stores_of_any_kind_join_files_and_are_known_again(tmp_path, target):
    stores.save(maps(0, 3), tmp_path / "a.zarr")
    stores.save(maps(3, 2), tmp_path / "b.zarr", 2)
    sources = [*list_files([f"{tmp_path}/*.zarr"]), climate.save(maps(5, 2), tmp_path / "c.nc")]
    serial.netcdf(sources, target)
    sources.append(repository := stores.commit(maps(7, 2), tmp_path / "repository"))
    assert serial.netcdf(sources, target, if_exists="append").files == 1
    assert serial.netcdf(sources, target, if_exists="append").files == 0
    stores.commit(maps(9, 1), repository, append_dim="time")
    sources[0] = shutil.move(sources[0], tmp_path / "moved.zarr")
    assert serial.netcdf(sources, target, if_exists="append").files == 1
    assert_equal(stored(target), maps(0, 10))


@pytest.mark.slow
def test_a_rewritten_chunk_is_refused_by_append_and_taken_by_update(tmp_path, target):
    source = stores.save(maps(0, 6), tmp_path / "in.zarr", tas={"chunks": (2, 3, 4)})
    options = {"icechunk": True, "if_exists": "update"}
    serial.netcdf([source], target, **options)
    zarr.open_array(source / "tas")[3] = 1
    with pytest.raises(SchemaConflict, match=r"in\.zarr"):
        serial.netcdf([source], target, icechunk=True, if_exists="append")
    assert serial.netcdf([source], target, **options).files == 1
    assert_equal(serial.open_one(str(target)), stores.read(source))


@pytest.mark.slow
def test_stores_without_coordinates_are_told_apart(tmp_path, target):
    parts = [maps(start, 2).drop_vars("time") for start in (0, 2)]
    sources = [stores.save(part, tmp_path / f"{i}.zarr") for i, part in enumerate(parts)]
    options = {"concat_dim": "time", "if_exists": "append"}
    serial.netcdf(sources[:1], target, **options)
    assert serial.netcdf(sources, target, **options).files == 1
    assert_equal(stored(target), xr.concat(parts, "time"))


def test_apply_and_selections_stay_lazy(tmp_path, target, keys_read):
    source = stores.save(maps(0, 6), tmp_path / "in.zarr", tas={"chunks": (2, 2, 2)})

    def step(dataset):
        return dataset.isel(lat=[2, 0], time=slice(1, 5)) * 2

    opened = serial.Pipeline().create([str(source)]) | beam_io.OpenNetCDF() | beam_io.Apply(step)
    elements = list(opened)
    assert keys_read == []
    serial.datasets(elements, target)
    assert_equal(stored(target), step(stores.read(source)))


def test_an_option_that_would_be_ignored_is_refused(tmp_path):
    source, options = stores.save(maps(), tmp_path / "in"), {"engine": "zarr"}
    with pytest.raises(InvalidArgument, match="has use_zarr_fill_value_as_mask"):
        serial.open_one(str(source), open_kwargs=options | {"use_zarr_fill_value_as_mask": True})
    assert_identical(serial.open_one(str(source), open_kwargs=options), stores.read(source))


@pytest.mark.slow
def test_a_stopped_job_resumes_unless_the_store_has_changed(tmp_path, target):
    source = stores.save(maps(0, 6), tmp_path / "in", tas={"chunks": (2, 3, 4)})
    serial.start_datasets([("maps", serial.open_one(str(source)))], target).write()
    shutil.copytree(target, kept := tmp_path / "kept")
    assert serial.netcdf([("maps", str(source))], target, if_exists="resume").chunks == 0
    assert_equal(stored(target), maps(0, 6))
    shutil.rmtree(target)
    kept.rename(target)
    zarr.open_array(source / "tas")[3] = 1
    with pytest.raises(TargetConflict):
        serial.netcdf([("maps", str(source))], target, if_exists="resume")


@pytest.mark.slow
def test_references_are_refused(tmp_path):
    source = stores.save(maps(0, 30, ny=100, nx=100), tmp_path / "in.zarr")
    opened = serial.Pipeline().create([str(source)]) | beam_io.OpenNetCDF("ranges")
    with pytest.raises(SchemaConflict, match="lies in a Zarr store"):
        serial.Run(opened, beam_io.WriteReferences(tmp_path / "references.json"))


@pytest.mark.slow
def test_what_is_no_dataset_is_named(tmp_path, target):
    zarr.create_array(tmp_path / "bare", data=np.arange(3))
    zarr.open_group(tmp_path / "plain").create_array("v", data=np.arange(3))
    zarr.open_group(tmp_path / "empty")
    stores.save_cells(cells.sample(), tmp_path / "cells")
    file = climate.save(maps(), tmp_path / "in.nc")
    opened = serial.Pipeline().create([str(file)]) | beam_io.OpenNetCDF()
    serial.Run(opened, beam_io.WriteReferences(tmp_path / "refs.parquet")).finish()
    for name, words in {
        "bare": "is a single Zarr array",
        "plain": "names its dimensions",
        "empty": "holds no array",
        "cells": "is an AnnData store.\nUse OpenH5AD",
        "refs.parquet": "holds kerchunk references",
    }.items():
        with pytest.raises(UnreadableFile, match=words):
            serial.netcdf([tmp_path / name], target)


@pytest.mark.parametrize("fault", ["dimensions", "unknown", "pickle"])
def test_an_array_that_cannot_be_read_can_be_dropped(tmp_path, target, fault):
    source = stores.save(maps(names=("tas", "odd")), tmp_path / "in.zarr", 2)
    if fault == "dimensions":
        (source / "odd" / ".zattrs").write_text("{}")
    else:
        document = json.loads((path := source / "odd" / ".zarray").read_text())
        path.write_text(json.dumps(document | {"compressor": {"id": fault}}))
    with pytest.raises(SchemaConflict, match=f"(?s)'odd' has .*{fault}.*--drop-variables odd"):
        serial.netcdf([source], target)
    serial.netcdf([source], target, drop_variables="odd")
    assert_equal(stored(target), maps())


@pytest.mark.parametrize("materialize", ["staged", slow("memory")])
@pytest.mark.parametrize("place", ["top/in.zarr", "top/in.zarr/out", "top", "link"])
def test_a_target_that_overlaps_a_source_is_refused(tmp_path, place, materialize):
    with warnings.catch_warnings(action="ignore"):
        zarr.open_group(tmp_path / "top")
    source = stores.save(maps(), tmp_path / "top" / "in.zarr")
    (tmp_path / "link").symlink_to(source)
    before = {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}
    with pytest.raises(TargetConflict, match=r"(is|lies in|holds) the source|more than a store"):
        serial.netcdf([source], tmp_path / place, if_exists="replace", materialize=materialize)
    assert {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")} == before


@pytest.mark.slow
@pytest.mark.parametrize("save", [stores.save, stores.commit])
def test_the_command_rechunks_a_store(tmp_path, target, save):
    source = save(maps(0, 6), tmp_path / "maps")
    command("netcdf", source, "--target", target, "--chunks", "lat=1,lon=2")
    assert_equal(stored(target), maps(0, 6))
    assert zarr.open_array(target / "tas").chunks == (6, 1, 2)
