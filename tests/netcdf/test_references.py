"""References give the values that the netCDF library reads, or are refused."""

import gzip
import zipfile
from dataclasses import replace

import h5py
import hdf5plugin
import netCDF4
import numpy as np
import pytest
import xarray as xr

from beam_io import SchemaConflict, TooLarge, WriteReferences
from beam_io.limits import LIMITS
from beam_io.netcdf.read.opening import OpenOptions, open_netcdf
from tests.support import climate, references, serial
from tests.support.climate import maps, save
from tests.support.references import FORMS, NAMES, ranges

ZLIB = {"zlib": True, "shuffle": True, "chunksizes": (2, 2, 3)}
PACKED = {"dtype": "i2", "scale_factor": 0.125, "add_offset": 250.0, "_FillValue": -999}


@pytest.fixture
def target(tmp_path):
    return tmp_path / "out" / "tas.json"


@pytest.fixture(params=["one task", "several tasks"])
def tasks(request, monkeypatch):
    if request.param == "several tasks":
        monkeypatch.setattr(LIMITS, "task_references", 1)


def archive(folder, *encodings, lengths=(4, 2, 3), format="NETCDF4", unlimited=None, **options):
    """The last encoding serves all later files."""
    files, starts = [], np.cumsum([0, *lengths])
    for i, length in enumerate(lengths):
        encoding = dict(encodings[min(i, len(encodings) - 1)]) if encodings else {}
        dataset = maps(starts[i], length, **options)
        files.append(save(dataset, folder / f"f{i}.nc", format, unlimited, tas=encoding))
    return files


def with_h5py(path, start, create, **file_options):
    """Four steps, with 'tas' made by `create(file, values)`."""
    with h5py.File(path, "w", **file_options) as file:
        tas = create(file, maps(start, 4).tas.values)
        axes = {"time": np.arange(start, start + 4), "lat": np.arange(3), "lon": np.arange(4)}
        for axis, (name, values) in enumerate(axes.items()):
            file.create_dataset(name, data=values).make_scale(name)
            tas.dims[axis].attach_scale(file[name])
        file["time"].attrs["units"] = "days since 2000-01-01"
    return path


def assert_referenced(files, target, step=lambda ds: ds, expected=None, **options):
    result = references.write(files, target, step, **options)
    expected = step(climate.joined(files)) if expected is None else expected
    climate.assert_equal(references.read(target), expected)
    assert "'tas'" not in next(note for note in result.notes if "as values" in note)
    return result


def refusal(files, target, step=lambda ds: ds, **options):
    with pytest.raises(SchemaConflict) as error:
        references.write(files, target, step, **options)
    assert "'tas' cannot be referenced" in str(error.value)
    assert "WriteToZarr" in str(error.value)
    assert not target.parent.exists()
    return str(error.value)


@pytest.mark.parametrize("form", NAMES)
@pytest.mark.parametrize(
    ("encoding", "options"),
    [
        (ZLIB | PACKED, {}),
        ({}, {"format": "NETCDF3_CLASSIC", "unlimited": ["time"], "names": ("tas", "pr")}),
    ],
    ids=["netCDF4", "classic"],
)
def test_each_form_reads_as_the_sources(tmp_path, form, encoding, options, tasks):
    files = archive(tmp_path / "a b#%41é", encoding, **options)
    assert_referenced(
        files[::-1], target := tmp_path / f"tas.{form}", expected=climate.joined(files)
    )
    assert references.read(target).tas.attrs == {"units": "K"}


def test_the_ranges_are_the_files_own_chunks(tmp_path, target):
    files = archive(tmp_path, ZLIB)
    result = references.write(files, target)
    with h5py.File(files[1]) as file:
        chunk = file["tas"].id.get_chunk_info_by_coord((0, 2, 3))
    assert ranges(target, "tas")["2.1.1"] == [str(files[1]), chunk.byte_offset, chunk.size]
    assert (result.files, result.chunks) == (3, 5 * 2 * 2 + 3)


CODECS = {
    "zstd": {"compression": "zstd"},
    "bzip2": {"compression": "bzip2"},
    "checksum": {"compression": "zlib", "shuffle": True, "fletcher32": True},
    "big-endian": {"compression": "zlib", "endian": "big"},
}


def with_netcdf4(path, start=0, dtype="f4", write=slice(None), steps=4, **options):
    with netCDF4.Dataset(path, "w") as file:
        for dim, size in (("time", None), ("lat", 3), ("lon", 4)):
            file.createDimension(dim, size)
        file.createVariable("time", "i4", ("time",))[:] = np.arange(start, start + steps)
        file["time"].units = "days since 2000-01-01"
        dtype = np.dtype(dtype).newbyteorder(">" if options.get("endian") == "big" else "=")
        options = {"chunksizes": (2, 3, 4)} | options
        tas = file.createVariable("tas", dtype, ("time", "lat", "lon"), **options)
        tas[write] = maps(start, steps).tas.values[write]
    return path


@pytest.mark.parametrize("form", FORMS[::2])
@pytest.mark.parametrize("codec", CODECS)
def test_the_files_filters_become_codecs(tmp_path, form, codec):
    files = [with_netcdf4(tmp_path / f"f{i}.nc", 4 * i, **CODECS[codec]) for i in range(2)]
    assert_referenced(files, tmp_path / f"tas.{form}")


@pytest.mark.parametrize("form", FORMS[::2])
def test_blosc_becomes_a_codec(tmp_path, form):
    with h5py.File(path := tmp_path / "f.nc", "w") as file:
        values = np.arange(2048.0).reshape(2, -1)
        file.create_dataset("tas", data=values, chunks=(1, 1024), **hdf5plugin.Blosc("zstd"))
    references.write([path], target := tmp_path / f"tas.{form}")
    np.testing.assert_array_equal(references.read(target).tas, values)


def test_levels_of_compression_may_differ(tmp_path, target):
    assert_referenced(archive(tmp_path, ZLIB | {"complevel": 1}, ZLIB | {"complevel": 9}), target)


@pytest.mark.parametrize(
    ("format", "lengths", "chunks"),
    [
        ("NETCDF4", (4, 2, 6), ["0.0.0", "5.0.0"]),
        ("NETCDF3_64BIT", (3, 2), ["0.0.0", "4.0.0"]),
    ],
)
def test_files_without_chunks_are_cut_where_all_of_them_end(
    tmp_path, target, format, lengths, chunks
):
    assert_referenced(archive(tmp_path, lengths=lengths, format=format), target)
    assert [min(found := ranges(target, "tas")), max(found)] == chunks


def test_a_file_without_chunks_joins_one_with_plain_chunks(tmp_path, target):
    assert_referenced(archive(tmp_path, {"chunksizes": (1, 3, 4)}, {}), target)


@pytest.mark.parametrize("format", ["NETCDF3_CLASSIC", "NETCDF3_64BIT_DATA"])
@pytest.mark.parametrize("alone", [True, False])
def test_records_are_padded_unless_their_variable_is_alone(tmp_path, target, format, alone):
    variables = {"tas": (("t", "x"), np.arange(12, dtype="i2").reshape(4, 3), {})}
    variables |= {} if alone else {"t": (("t",), np.arange(4, dtype="i1"), {})}
    file = climate.save_raw(tmp_path / "f.nc", variables, format, unlimited=["t"])
    references.write([file], target)
    climate.assert_equal(references.read(target), climate.read(file))
    assert len(ranges(target, "tas")) == (1 if alone else 4)


@pytest.mark.parametrize("chunks", [(2, 3, 4), None])
def test_offsets_count_a_user_block(tmp_path, target, chunks):
    def create(file, values):
        return file.create_dataset("tas", data=values, chunks=chunks)

    assert_referenced([with_h5py(tmp_path / "f.nc", 0, create, userblock_size=512)], target)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("fill", [-1.0, None])
def test_chunks_that_were_never_written_read_as_in_the_file(tmp_path, form, fill, tasks):
    options = {"fill_value": fill, "compression": "zlib"}
    files = [
        with_netcdf4(tmp_path / "f0.nc", write=slice(2, 4), **options),
        with_netcdf4(tmp_path / "f1.nc", 4, write=slice(0, 2), **options),
    ]
    assert_referenced(files, tmp_path / f"tas.{form}")


def test_small_arrays_are_values_so_each_file_may_have_its_own_epoch(tmp_path, target):
    files = []
    for i in range(2):
        dataset = maps(4 * i, 4)
        dataset["bounds"] = ("time", "side"), np.stack([dataset.time, dataset.time], 1)
        dataset.time.attrs["bounds"] = "bounds"
        dataset["label"] = "time", np.array(["é", "bb", "", str(i)], object)
        dataset["flag"] = "time", np.arange(4) + i
        time = {"units": f"days since 2000-01-0{1 + 4 * i}"}
        files.append(save(dataset, tmp_path / f"f{i}.nc", unlimited=["time"], time=time))
    assert_referenced(files, target)
    assert not any(ranges(target, name) for name in ("time", "bounds", "label", "flag"))


@pytest.mark.parametrize("form", FORMS)
def test_groups_are_kept(tmp_path, form):
    xr.DataTree.from_dict({"/": maps(), "/a/b": maps(names=["pr"])}).to_netcdf(tmp_path / "f.nc")
    result = references.write([tmp_path / "f.nc"], target := tmp_path / f"tas.{form}")
    assert any("remote_protocol" in note for note in result.notes) == (form == "parquet")
    options = {"remote_protocol": "file"} if form == "parquet" else {}
    if form == "icechunk":
        group = references.read(target, group="a/b")
    else:
        options = {"fo": str(target), **options}
        group = xr.open_zarr("reference://", group="a/b", zarr_format=2, storage_options=options)
    np.testing.assert_array_equal(group.pr, maps().tas)


def test_a_variable_gains_the_dimension_that_names_give(tmp_path, target):
    days = [maps(i, 1).isel(time=0, drop=True) for i in range(3)]
    files = [save(day, tmp_path / f"tas_2000010{i + 1}.nc") for i, day in enumerate(days)]
    assert_referenced(files, target, expected=maps(), from_name="tas_{time:%Y%m%d}.nc")


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("encoding", [PACKED, {"_FillValue": None}])
def test_a_variable_that_some_files_lack_is_missing_there(tmp_path, form, encoding, tasks):
    both = [maps(0, 2, ("tas", "pr")), maps(2, 2, ("pr",))]
    files = [
        save(both[0], tmp_path / "f0.nc", tas=dict(encoding)),
        save(both[1], tmp_path / "f1.nc"),
    ]
    expected = xr.concat(both, "time", data_vars="all")
    assert_referenced(files, tmp_path / f"tas.{form}", expected=expected, missing="fill")


def test_an_overlap_may_end_between_chunks(tmp_path, target):
    files = [with_netcdf4(tmp_path / f"f{i}.nc", 2 * i) for i in range(2)]
    expected = climate.joined(files).drop_duplicates("time", keep="last")
    assert_referenced(files, target, expected=expected, overlap="last")
    assert [url for url, _, _ in ranges(target, "tas").values()] == [
        *map(str, files),
        str(files[1]),
    ]


@pytest.mark.parametrize(
    ("encoding", "step"),
    [
        (ZLIB, lambda ds: ds.isel(lat=slice(2, None), lon=slice(0, 2)).rename(lat="y")),
        ({"chunksizes": (1, 1, 4)}, lambda ds: ds.isel(lat=[2, 0, 1])),
        ({"chunksizes": (1, 1, 4)}, lambda ds: ds.isel(lat=1)),
        ({"chunksizes": (1, 3, 4)}, lambda ds: ds.transpose("lat", "time", "lon")),
        ({}, lambda ds: ds.isel(lat=slice(None, None, -1), lon=slice(1, 4))),
    ],
)
def test_a_selection_of_whole_chunks_is_referenced(tmp_path, target, encoding, step):
    assert_referenced(archive(tmp_path, encoding), target, step)


def test_files_whose_headers_are_read_once_for_all_keep_their_own_chunks(tmp_path, target):
    files = archive(tmp_path, ZLIB, lengths=(2,) * 10)

    def write(files):
        sources = [replace(source, ranged=True) for source in serial.pinned(list(map(str, files)))]
        datasets = serial.Pipeline().create(list(enumerate(open_netcdf(sources, OpenOptions()))))
        serial.Run(datasets, WriteReferences(target, if_exists="replace")).finish()

    write(files)
    climate.assert_equal(references.read(target), climate.joined(files))
    odd = save(maps(20, 2), tmp_path / "odd.nc", tas=ZLIB | {"shuffle": False})
    with pytest.raises(SchemaConflict, match=f"but zlib in {odd}"):
        write([*files, odd])


def test_a_staged_dataset_is_referenced_too(tmp_path, target):
    assert_referenced(archive(tmp_path, ZLIB), target, materialize="staged")


def test_undecoded_files_keep_their_packing(tmp_path, target):
    files = archive(tmp_path, ZLIB | PACKED)
    assert_referenced(files, target, open_kwargs={"mask_and_scale": False})


@pytest.mark.parametrize(
    ("first", "others", "said"),
    [
        (PACKED | {"add_offset": 251.0}, PACKED, "add_offset=251.0"),
        ({"_FillValue": -1.0}, {"_FillValue": -2.0}, "_FillValue=-1.0"),
        ({"dtype": "f8"}, {}, "float64"),
        (ZLIB | {"shuffle": False}, ZLIB, "shuffle + zlib in"),
        (ZLIB | {"chunksizes": (2, 3, 4)}, ZLIB, "the chunks (2, 3, 4)"),
        ({}, {"chunksizes": (1, 3, 2)}, "no chunks"),
    ],
)
def test_files_that_store_a_variable_differently_are_refused(tmp_path, target, first, others, said):
    message = refusal(files := archive(tmp_path, first, others), target)
    assert all(text in message for text in (said, str(files[0]), str(files[1])))


def test_different_byte_orders_are_refused(tmp_path, target):
    files = [with_netcdf4(tmp_path / "f0.nc"), with_netcdf4(tmp_path / "f1.nc", 4, endian="big")]
    assert f"(big-endian) in {files[1]}" in refusal(files, target)


def test_only_the_last_file_may_end_inside_a_chunk(tmp_path, target):
    files = archive(tmp_path, ZLIB, lengths=(2, 3, 2))
    assert f"in {files[1]}, the file ends inside a chunk of 2 steps" in refusal(files, target)


@pytest.mark.parametrize(("overlap", "named"), [("first", 1), ("last", 0)])
def test_an_overlap_that_cuts_a_chunk_is_refused(tmp_path, target, overlap, named):
    files = [with_netcdf4(tmp_path / f"f{i}.nc", 3 * i) for i in range(2)]
    assert f"in {files[named]}, an overlap" in refusal(files, target, overlap=overlap)


def test_different_valid_ranges_are_refused(tmp_path, target):
    for limit, path in zip((251, 300), files := archive(tmp_path, lengths=(2, 2)), strict=True):
        with netCDF4.Dataset(path, "a") as file:
            file["tas"].valid_max = np.float32(limit)
    assert f"in {files[0]} would have to change" in refusal(files, target)


def test_holes_in_integers_without_a_fill_value_are_refused(tmp_path, target):
    both = [maps(0, 2, ("tas", "pr")).astype("i4"), maps(2, 2, ("pr",)).astype("i4")]
    assert "no _FillValue" in refusal(climate.save_all(both, tmp_path), target, missing="fill")


def test_files_whose_dimensions_differ_in_order_are_refused(tmp_path, target):
    files = climate.save_all([maps(0, 2), maps(2, 2).transpose("time", "lon", "lat")], tmp_path)
    assert f"in {files[1]} run along (time, lon, lat)" in refusal(files, target)


def recoded(dataset):
    dataset.tas.encoding["_FillValue"] = -1.0
    return dataset


@pytest.mark.parametrize(
    ("step", "said"),
    [
        (lambda ds: ds - 273.15, "was computed"),
        (lambda ds: ds.chunk() * 2, "was computed"),
        (lambda ds: ds.load(), "or loaded"),
        (recoded, "another encoding"),
        (lambda ds: ds.isel(lon=slice(1, None)), "a selection starts inside a chunk"),
        (lambda ds: ds.isel(lon=slice(None, None, 2)), "thinned or reordered"),
        (lambda ds: ds.isel(lat=slice(None, None, -1)), "thinned or reordered"),
        (lambda ds: ds.isel(lat=0), "thinned or reordered"),
        (lambda ds: ds.transpose("time", "lon", "lat"), "thinned or reordered"),
    ],
)
def test_a_step_that_changes_the_chunks_is_refused(tmp_path, target, step, said):
    message = refusal(files := archive(tmp_path, ZLIB, lengths=(2,)), target, step)
    assert said in message
    assert str(files[0]) in message


def compact(file, values):
    properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    properties.set_layout(h5py.h5d.COMPACT)
    return file.create_dataset("tas", data=values, dcpl=properties)


def masked(file, values):
    tas = file.create_dataset("tas", data=values, chunks=(2, 3, 4), compression="gzip")
    tas.id.write_direct_chunk((2, 0, 0), values[2:].tobytes(), filter_mask=1)
    return tas


def twelve_bits(file, values):
    (kind := h5py.h5t.STD_I16LE.copy()).set_precision(12)
    kind.set_offset(4)
    h5py.h5d.create(file.id, b"tas", kind, h5py.h5s.create_simple(values.shape))
    file["tas"][...] = values
    return file["tas"]


@pytest.mark.parametrize(
    ("create", "said"),
    [
        (compact, "compact layout"),
        (masked, "without some of its filters"),
        (twelve_bits, "bits HDF5 rearranges"),
        (lambda file, v: file.create_dataset("tas", data=v, compression="lzf"), "filter lzf"),
        (lambda file, v: file.create_dataset("tas", data=v, scaleoffset=2), "filter scaleoffset"),
        (lambda file, v: file.create_dataset("tas", v.shape, "f4"), "never written"),
    ],
)
def test_what_only_hdf5_can_read_is_refused(tmp_path, target, create, said):
    message = refusal([file := with_h5py(tmp_path / "f.nc", 0, create)], target)
    assert said in message
    assert str(file) in message


def test_a_checksum_that_leaves_bytes_over_for_the_shuffle_is_refused(tmp_path, target):
    file = with_netcdf4(tmp_path / "f.nc", dtype="f8", **CODECS["checksum"])
    assert "shuffled after fletcher32" in refusal([file], target)


def test_a_variable_that_stops_inside_a_chunk_before_its_dimension_does_is_refused(
    tmp_path, target
):
    file = with_netcdf4(tmp_path / "f.nc", write=slice(0, 3))
    assert "shorter than its dimensions" in refusal([file], target)


def test_much_that_was_never_written_needs_a_fill_value(tmp_path, target):
    with netCDF4.Dataset(path := tmp_path / "f.nc", "w") as file:
        file.createDimension("x", 4096), file.createDimension("y", 4096)
        file.createVariable("tas", "f4", ("y", "x"), chunksizes=(512, 512))
    assert "64.0 MiB of it is not stored" in refusal([path], target)


def test_too_many_references_for_json_are_refused(tmp_path, target):
    with netCDF4.Dataset(path := tmp_path / "f.nc", "w") as file:
        file.createDimension("x", 2000), file.createDimension("y", 2000)
        file.createVariable("tas", "f4", ("y", "x"), chunksizes=(1, 1), fill_value=0)
    with pytest.raises(TooLarge, match=r"4,000,000 references(.|\n)*\.parquet"):
        references.write([path], target)


def test_a_gzipped_file_is_refused(tmp_path, target):
    (path := tmp_path / "f.nc.gz").write_bytes(gzip.compress(archive(tmp_path)[0].read_bytes()))
    assert f"{path}: the file is gzipped" in refusal([path], target)


def test_a_file_in_an_archive_is_refused(tmp_path, target):
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as file:
        file.write(archive(tmp_path)[0], "f.nc")
    assert "lies in an archive" in refusal([f"zip://f.nc::file://{tmp_path}/all.zip"], target)
