"""Long series are joined from Blosc blocks, and have the bytes that one call of Blosc gives."""

import numcodecs
import numpy as np
import pytest
import xarray as xr
import zarr

from beam_io.engine.blosc_blocks import Blocks, block_steps
from beam_io.engine.compression import Compression
from beam_io.engine.layout import ArraySpec
from beam_io.engine.routes import choosing
from beam_io.engine.routes.spliced import Spliced
from beam_io.errors import DamagedStore, StorageCheckFailed
from beam_io.limits import LIMITS
from beam_io.storage.folder import intercepting
from beam_io.text import MiB
from tests.support import repositories, serial
from tests.support.climate import assert_equal, stored

SERIES = {"time": -1, "lat": 16, "lon": 16}


def series(dtype):
    """Gives an array whose blocks have about 100 KB."""
    dtype = np.dtype(dtype)
    return ArraySpec(
        "tas", (5000, 180, 1440 // dtype.itemsize), dtype, (5000, 10, 40 // dtype.itemsize)
    )


@pytest.mark.parametrize("dtype", ["u1", "i2", "f4", "f8"])
@pytest.mark.parametrize(("name", "shuffle"), [("lz4", 1), ("zstd", 1), ("lz4", 2), ("zstd", 0)])
@pytest.mark.parametrize(("noisy", "tail"), [(0, 0), (1, 8), (2, 5000), (4, 5000)])
def test_joined_parts_equal_the_whole_chunk_compressed(dtype, name, shuffle, noisy, tail):
    blocks = Blocks.of(series(dtype), Compression.of(numcodecs.Blosc(name, 1, shuffle)))
    data = (np.arange(3 * blocks.size + tail) // 999).astype("u1")
    noise = data[: noisy * blocks.size]
    noise[:] = np.random.default_rng(0).integers(256, size=noise.size)
    parts = np.split(data, [blocks.size, 3 * blocks.size])
    encoded = [memoryview(blocks.encode_part(part.view(dtype))) for part in parts if part.size]
    joined = blocks.join(encoded, np.dtype(dtype))
    assert numcodecs.Blosc().decode(joined) == data.tobytes()
    assert joined == blocks.codec.encode(data.view(dtype))


def test_a_part_in_another_format_is_refused():
    ours, other = (Blocks.of(series("f4"), Compression.of(name)) for name in ("lz4", "zstd"))
    part = memoryview(other.encode_part(np.zeros(other.size // 4, "f4")))
    with pytest.raises(DamagedStore, match="the same numcodecs"):
        ours.join([part], np.dtype("f4"))
    short = memoryview(ours.encode_part(np.zeros(100, "f4")))
    with pytest.raises(DamagedStore, match="other Blosc blocks"):
        ours.join([short, short], np.dtype("f4"))


@pytest.mark.parametrize(
    "codec", [None, numcodecs.Zstd(), numcodecs.Blosc(clevel=0), numcodecs.Blosc(blocksize=2**20)]
)
def test_other_compressors_and_a_chosen_block_size_are_left_alone(codec):
    assert Blocks.of(series("f4"), Compression.of(codec)) is None


def test_a_block_is_never_one_whose_bits_blosc_cannot_shuffle():
    array = ArraySpec("tas", (5000, 180, 360), np.dtype("f4"), (250, 15, 15))
    with LIMITS.using(slab_bytes=31 * MiB):
        assert block_steps(array) == 125
        assert Blocks.of(array, Compression.of(numcodecs.Blosc(shuffle=1))) is not None
        assert Blocks.of(array, Compression.of(numcodecs.Blosc(shuffle=2))) is None


@pytest.mark.parametrize("chunks", [(200, 180, 360), (5000, 180, 360), (100, 30, 30), (5000, 2, 2)])
def test_chunks_that_slabs_cannot_fill_block_by_block_keep_the_blocks_of_blosc(chunks):
    assert block_steps(ArraySpec("tas", (5000, 180, 360), np.dtype("f4"), chunks)) is None


@pytest.fixture
def joined(monkeypatch):
    """Makes small jobs take two passes, and gives the tasks that have joined blocks."""
    found, join = [], Spliced._join_blocks

    def noting(route, work, *more):
        join(route, work, *more)
        found.append(work.at)

    monkeypatch.setattr(Spliced, "_join_blocks", noting)
    with LIMITS.using(slab_bytes=MiB, direct_bytes=0, tile_bytes=0, small_store_bytes=0):
        yield found


@pytest.fixture
def source(tmp_path):
    """Gives a store of maps, which 16 by 16 points do not divide, and its dataset."""
    values = np.random.default_rng(0).normal(280, 5, (730, 40, 70)).astype("f4")
    whole = xr.Dataset({"tas": (("time", "lat", "lon"), values)}, {"time": np.arange(730.0)})
    path = str(tmp_path / "maps.zarr")
    whole.to_zarr(path, encoding={"tas": {"chunks": (4, 40, 70)}}, zarr_format=2)
    return path, whole


def chunk_files(store):
    return {path.relative_to(store): path.read_bytes() for path in store.glob("tas/c/*/*/*")}


@pytest.mark.slow
@pytest.mark.parametrize("compressor", ["lz4", "zstd"])
@pytest.mark.parametrize("length", [730, 320, 1001])
def test_a_store_has_the_same_bytes_on_either_route(
    tmp_path, source, joined, monkeypatch, compressor, length
):
    (path, whole), first, second = source, tmp_path / "first.zarr", tmp_path / "second.zarr"
    options = {"chunks": SERIES | {"time": length}, "compressor": compressor}
    serial.netcdf([path], str(first), **options)
    assert len(joined) > 1
    assert_equal(stored(str(first)), whole)

    monkeypatch.setattr(choosing, "splicing", lambda *_: None)
    serial.netcdf([path], str(second), **options)
    assert chunk_files(first) == chunk_files(second) != {}

    array = zarr.open_array(first, path="tas", mode="r+")
    array.resize((-(-730 // array.chunks[0]) * array.chunks[0], 48, 80))
    padded = np.full(array.shape, array.fill_value, "f4")
    padded[:730, :40, :70] = whole.tas
    np.testing.assert_array_equal(array[:], padded)


@pytest.mark.slow
def test_a_store_without_blosc_takes_the_ordinary_passes(target, source, joined):
    serial.netcdf([source[0]], target, chunks=SERIES, compressor="none")
    assert not joined
    assert_equal(stored(target), source[1])


@pytest.mark.slow
def test_a_repository_takes_joined_chunks(target, source, joined):
    serial.netcdf([source[0]], target, chunks=SERIES, icechunk=True)
    assert joined
    assert_equal(repositories.dataset(target), source[1])


@pytest.mark.slow
def test_an_append_continues_joined_chunks(tmp_path, target, source, joined):
    (path, whole), more = source, str(tmp_path / "more.nc")
    serial.netcdf([path], target, chunks=SERIES | {"time": 1001}, concat_dim="time")
    assert joined
    (later := whole.assign_coords(time=whole.time + 730)).to_netcdf(more)
    serial.netcdf([more], target, if_exists="append")
    assert_equal(stored(target), xr.concat([whole, later], "time"))


@pytest.mark.slow
def test_a_resume_joins_the_blocks_that_an_earlier_try_sent(target, source, joined):
    sent = []

    def failing(call):
        if call.writes and "slab" in call.key:
            sent.append(call.key)
        if call.writes and "tas/c/" in call.key and len(joined) == 1 and "failed" not in sent:
            sent.append("failed")
            raise StorageCheckFailed("The disk is full.")
        return call.proceed()

    with intercepting(failing):
        with pytest.raises(StorageCheckFailed):
            serial.netcdf([source[0]], target, chunks=SERIES)
        serial.netcdf([source[0]], target, chunks=SERIES, if_exists="resume")
    assert sent[-1] == "failed"
    assert_equal(stored(target), source[1])
