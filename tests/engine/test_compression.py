"""A compressor of an array's own."""

import time
from dataclasses import replace

import msgspec
import numcodecs
import numpy as np
import pytest
import zarr
from zarr import codecs

from beam_io.engine.compression import Compression
from beam_io.engine.layout import ArraySpec
from beam_io.errors import InvalidArgument
from beam_io.manifest.schema import SavedArray, to_bytes
from beam_io.storage.location import Location
from beam_io.targets.codec import Codec, checksum
from beam_io.targets.recording import array_spec, saved_array
from beam_io.targets.stored import holds
from beam_io.targets.verify import verify
from beam_io.values import flattened
from tests.support import serial
from tests.support.climate import assert_equal, maps, stored

BITS = numcodecs.Blosc("lz4hc", 3, numcodecs.Blosc.BITSHUFFLE)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("lz4", numcodecs.Blosc("lz4", 5, 1)),
        ([BITS], BITS),
        ((codecs.BloscCodec(cname="lz4hc", clevel=3, shuffle="bitshuffle"),), BITS),
        (codecs.ZstdCodec(level=7, checksum=True), numcodecs.Zstd(7, True)),
        (codecs.GzipCodec(level=2), numcodecs.GZip(2)),
        ({"id": "zlib", "level": -1}, numcodecs.Zlib(6)),
        ({"name": "numcodecs.zlib", "configuration": {"level": 4}}, numcodecs.Zlib(4)),
        *((nothing, None) for nothing in (None, "none", [], [None])),
    ],
    ids=repr,
)
def test_a_compressor_is_taken_in_any_spelling(given, expected):
    assert Compression.of(given).codec() == expected


@pytest.mark.parametrize(
    "given",
    [
        *("brotli", 5, True, [BITS, BITS], numcodecs.Delta("i4"), numcodecs.BZ2()),
        *(codecs.Crc32cCodec(), numcodecs.Blosc("nothing"), numcodecs.GZip(12)),
        *({"id": "zstd", "speed": 1}, {"id": "blosc", "shuffle": 7}, {"id": "gzip", "level": 1.0}),
    ],
    ids=repr,
)
def test_what_cannot_be_honoured_is_refused(given):
    with pytest.raises(InvalidArgument, match="cannot be used"):
        Compression.of(given)


@pytest.mark.parametrize(("zarr_format", "shards"), [(2, None), (3, None), (3, (4,))])
@pytest.mark.parametrize(
    ("given", "names"),
    [
        (numcodecs.Blosc(shuffle=-1), ["Blosc", "BloscCodec"]),
        (numcodecs.Zstd(3, True), ["Zstd", "ZstdCodec"]),
        (numcodecs.GZip(4), ["GZip", "GzipCodec"]),
        (numcodecs.Zlib(4), ["Zlib", "GzipCodec"]),
        (None, []),
    ],
    ids=repr,
)
def test_zarr_reads_what_was_encoded(tmp_path, monkeypatch, zarr_format, shards, given, names):
    codec = Codec(zarr_format, "zstd")
    for path, values in {"numbers": np.array([1.5, 2]), "text": np.array(["a", "é"], "O")}.items():
        array = ArraySpec(path, (2,), values.dtype, (2,), shards)
        array = replace(array, compressor=Compression.of(given))
        saved = msgspec.json.decode(to_bytes(saved_array(array, codec)), type=SavedArray)
        assert array_spec(path, saved, {}) == array
        codec.create(zarr.storage.LocalStore(tmp_path), array)
        (file := tmp_path / codec.key(array, (0,))).parent.mkdir(exist_ok=True)
        file.write_bytes(codec.encode(array, values))
        found = zarr.open_array(tmp_path / path, mode="r")
        assert found[:].tolist() == values.tolist()
        assert [type(c).__name__ for c in found.compressors] == names[zarr_format - 2 :][:1]
        with monkeypatch.context() as patch:
            patch.setattr(time, "time", lambda: 1e9)
            assert codec.encode(array, values) == file.read_bytes()


@pytest.mark.parametrize("layout", [{"zarr_format": 2}, {"shards": {"time": 8}}], ids=str)
def test_an_append_and_verify_follow_the_arrays_own_compressor(target, layout):
    encoding = {"tas": {"compressor": numcodecs.GZip(3)}}
    serial.datasets([(0, maps(0, 3))], target, chunks={"time": 4}, encoding=encoding, **layout)
    serial.datasets([(1, maps(3, 3))], target, if_exists="append")
    assert [c.level for c in zarr.open_array(target / "tas", mode="r").compressors] == [3]
    assert_equal(stored(target), maps(0, 6))
    assert verify(Location.of(target)).ok


@pytest.mark.parametrize("dtype", ["u1", ">i2", "f4", "c16", "?", "M8[s]", "O"])
def test_any_view_is_flattened_as_numpy_does(dtype):
    whole = np.arange(120).reshape(4, 5, 6).astype(dtype)
    boxes = whole, whole[1:, 2:4, 1:5], whole[::-1, :, :1], whole[..., ::2], whole[:, :0], whole[0]
    for view in (*boxes, whole.T[1:], np.broadcast_to(whole[0, 0], (3, 6)), whole[0, 0, 0, ...]):
        np.testing.assert_array_equal(flattened(view), view.ravel(), strict=True)


def test_the_default_is_blosc_zstd_in_large_blocks():
    values = np.random.default_rng(0).normal(280, 9, 300_000).astype("f4")
    data = Compression.of("zstd").encode(values)
    assert data == numcodecs.Blosc("zstd", 1, blocksize=2**19).encode(values)
    assert len(data) < len(numcodecs.Blosc("zstd", 1).encode(values))


@pytest.mark.parametrize("shards", [None, (8, 10_000)])
@pytest.mark.parametrize("blocksize", [0, 2**19], ids=["committed by 1fd189e", "committed today"])
def test_an_edge_chunk_holds_its_values_after_a_failed_append(monkeypatch, shards, blocksize):
    codec, values = Codec(3, "zstd"), np.random.default_rng(0).random((4, 10_000), "f4")
    grown = ArraySpec("tas", (4, 10_000), values.dtype, (4, 10_000), shards)
    array = replace(grown, shape=(3, 10_000))
    with monkeypatch.context() as patch:
        blosc = numcodecs.Blosc("zstd", 1, blocksize=blocksize)
        patch.setattr(Compression, "encode", lambda _, flat: blosc.encode(flat))
        committed = checksum(codec.encode(array, values[:3]))
    assert holds(codec, array, (0, 0), codec.encode(grown, values), committed)
    values[2, -1] += 1
    assert not holds(codec, array, (0, 0), codec.encode(grown, values), committed)
