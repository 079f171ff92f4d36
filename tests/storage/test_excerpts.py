"""Tasks that fetch just their chunks of a large remote file."""

import base64
import gzip
import os
import re
import struct
import zipfile

import google_crc32c
import h5py
import numpy as np
import pytest
import scipy.sparse

import beam_io
from beam_io.engine.writing import WriteJob
from beam_io.errors import SourceChanged, UnreadableFile
from beam_io.limits import LIMITS
from beam_io.storage import staging
from beam_io.storage.source import Staging
from beam_io.text import KiB, MiB
from benchmarks import clusters
from tests.support import cells, climate, command, runners, serial

slow = pytest.mark.slow
SHAPE = 48, 128, 256
CHUNK = 1, *SHAPE[1:]
SOME = slice(20, 24)


@pytest.fixture(autouse=True)
def machines(monkeypatch):
    """Small files count as large, and each batch runs as on a machine of its own."""
    monkeypatch.setattr(LIMITS, "excerpt_file_bytes", 0)
    run = WriteJob.run

    def elsewhere(job, batch):
        staging.clear_temporary()
        return run(job, batch)

    monkeypatch.setattr(WriteJob, "run", elsewhere)


def noise(dtype="f4", seed=0):
    return np.random.default_rng(seed).integers(0, 2**24, SHAPE).astype(dtype)


def save(path, values=None, chunks=CHUNK, **filters):
    """Writes as h5py does, with no checksum on the header or on the chunk index."""
    values = noise() if values is None else values
    with h5py.File(path, "w") as file:
        scales = []
        for dim, size in zip(("time", "lat", "lon"), values.shape, strict=True):
            scales.append(file.create_dataset(dim, data=1000.0 + np.arange(size)))
            scales[-1].make_scale(dim)
        filters = filters or {"compression": 1, "shuffle": True}
        tas = file.create_dataset("tas", data=values, chunks=chunks, **filters)
        for dim, scale in zip(tas.dims, scales, strict=True):
            dim.attach_scale(scale)
    return path


def start(server, path, step=lambda ds: ds.isel(time=SOME), **options):
    dataset = step(serial.open_one(server.url(path), **options))
    return serial.start_datasets([(0, dataset)], path.with_suffix(".zarr"))


def stored(path):
    return climate.stored(path.with_suffix(".zarr"))


def chunk_of(path, step):
    with h5py.File(path) as file:
        return file["tas"].id.get_chunk_info_by_coord((step, 0, 0))


def flip_once(server, offset):
    """Damages the next answer that holds this byte. The list that it gives then has an item."""
    done = []

    def before(request):
        span = re.findall(r"\d+", request.headers.get("Range", ""))
        if span and not done and int(span[0]) <= offset <= int(span[1]):
            request.flip = offset - int(span[0])
            done.append(request)

    server.before = before
    return done


def overwrite(path, offset, data):
    """Damages the file, and leaves it its version."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("f4", {}),
        pytest.param("f4", {"fletcher32": True}, marks=slow),
        pytest.param(">i4", {"compression": 1, "shuffle": True, "fletcher32": True}, marks=slow),
        pytest.param(">f8", {"compression": 1, "chunks": (3, 50, 100)}, marks=slow),
    ],
)
def test_a_selection_fetches_just_its_chunks(tmp_path, server, dtype, options):
    path = save(tmp_path / "a.nc", values := noise(dtype), **options)
    start(server, path).finish()
    np.testing.assert_array_equal(stored(path).tas, values[SOME])
    assert server.sent < path.stat().st_size / 4
    assert len(server.gets()) < 20
    assert {file.name for file in staging.area(Staging()).folder.iterdir()} == {"usage"}


@slow
@pytest.mark.parametrize(
    "step",
    [
        lambda ds: ds.isel(time=[3, 4, 40], lat=slice(None, None, -3), lon=[7, 5, 200]),
        lambda ds: ds.isel(time=slice(None, None, 12)).transpose("lon", "time", "lat"),
        lambda ds: ds.isel(time=7),
    ],
)
def test_scattered_values_come_by_range(tmp_path, server, step):
    path = save(tmp_path / "a.nc")
    start(server, path, step).finish()
    np.testing.assert_array_equal(stored(path).tas, step(climate.read(path)).tas)
    assert server.sent < path.stat().st_size / 4


@slow
@pytest.mark.parametrize("what", ["apply", "combined", "reduce", "rechunk"])
def test_the_transforms_fetch_just_the_chunks_of_a_selection(tmp_path, server, what):
    maps = climate.maps(0, *SHAPE[:1], ny=SHAPE[1], nx=SHAPE[2])
    maps.tas.values[:] = noise() % 2**20
    path = climate.save(maps, tmp_path / "a.nc", tas={"zlib": True, "chunksizes": CHUNK})
    some = maps.isel(time=SOME)
    transform, expected = {
        "apply": (beam_io.Apply(lambda ds: ds.diff("time")), some.diff("time")),
        "combined": (beam_io.CombineDatasets(), some),
        "reduce": (beam_io.Reduce("time", "max"), some.max("time")),
        "rechunk": (beam_io.Rechunk({"time": 2}), some),
    }[what]
    opened = serial.Pipeline().create([(0, serial.open_one(server.url(path)).isel(time=SOME))])
    serial.Run(opened | transform, beam_io.WriteToZarr(tmp_path / "a.zarr")).finish()
    np.testing.assert_array_equal(stored(path).tas.squeeze(), expected.tas)
    assert server.sent < path.stat().st_size / 3


@slow
@pytest.mark.parametrize("fletcher32", [False, True])
def test_one_variable_of_a_netcdf4_file_is_fetched_without_the_others(tmp_path, server, fletcher32):
    maps = climate.maps(0, 12, names="abcd", ny=SHAPE[1], nx=SHAPE[2])
    for seed, name in enumerate(maps):
        maps[name].values[:] = noise(seed=seed)[:12]
    coding = {"zlib": True, "chunksizes": CHUNK, "fletcher32": fletcher32}
    path = climate.save(maps, tmp_path / "a.nc", **dict.fromkeys(maps, coding))
    start(server, path, lambda ds: ds[["c"]]).finish()
    np.testing.assert_array_equal(stored(path).c, maps.c)
    assert server.sent < 0.4 * path.stat().st_size


@slow
@pytest.mark.parametrize(
    "why", ["no checksum", "no ranges", "no ETag", "a digest", "unwritten", "all of it"]
)
def test_a_file_is_staged_whole_where_ranges_will_not_do(tmp_path, server, why):
    path = save(tmp_path / "a.nc", **{"shuffle": True} if why == "no checksum" else {})
    server.ranges, server.etag = why != "no ranges", why != "no ETag"
    server.checksum = why == "a digest"
    if why == "unwritten":
        with h5py.File(path, "r+") as file:
            holed = file.create_dataset("holed", SHAPE, "f4", chunks=CHUNK, compression=1)
            holed[21] = 5
            for dim, name in zip(holed.dims, ("time", "lat", "lon"), strict=True):
                dim.attach_scale(file[name])
    steps = slice(None) if why == "all of it" else SOME
    run = start(server, path, lambda ds: ds.isel(time=steps))
    server.requests.clear()
    run.finish()
    climate.assert_equal(stored(path), climate.read(path).isel(time=steps))
    assert max(request.sent for request in server.requests) == path.stat().st_size


@slow
@pytest.mark.parametrize("kind", ["gzip", "zip", "cache"])
def test_packed_and_cached_files_are_fetched_once(tmp_path, server, kind):
    path, options = save(tmp_path / "a.nc"), {}
    if kind == "gzip":
        (source := tmp_path / "a.nc.gz").write_bytes(gzip.compress(path.read_bytes(), 0))
    elif kind == "zip":
        with zipfile.ZipFile(source := tmp_path / "a.zip", "w") as archive:
            archive.write(path, "a.nc")
    else:
        source, options = path, {"cache": tmp_path / "cache"}
    opened = serial.open_one(server.url(source), staging_dir=tmp_path / "staging", **options)
    serial.datasets([(0, opened.isel(time=SOME))], tmp_path / "a.zarr")
    np.testing.assert_array_equal(stored(path).tas, noise()[SOME])
    assert server.sent < 1.1 * path.stat().st_size


@slow
def test_a_dry_run_tells_the_bytes_of_a_selection(tmp_path, server):
    url = server.url(save(tmp_path / "a.nc", noise("f8"), fletcher32=True))
    flags = "--sel", "time=1020:1023", "--dry-run"
    printed = command.beam_io("netcdf", url, "--target", tmp_path / "a.zarr", *flags).out
    assert " 1.0 MiB to download" in printed


@slow
def test_a_server_that_stops_sending_ranges_has_the_file_staged(tmp_path, server):
    run = start(server, path := save(tmp_path / "a.nc"))
    server.ranges = False
    run.finish()
    np.testing.assert_array_equal(stored(path).tas, noise()[SOME])


@pytest.mark.parametrize("filters", [{}, pytest.param({"fletcher32": True}, marks=slow)])
def test_a_chunk_that_is_damaged_on_the_way_is_not_used(tmp_path, server, filters):
    run = start(server, path := save(tmp_path / "a.nc", **filters))
    # These bytes are noise, which deflate stores as it is. So only the checksum can tell.
    flipped = flip_once(server, chunk_of(path, 21).byte_offset + 40_000)
    run.finish()
    assert flipped
    np.testing.assert_array_equal(stored(path).tas, noise()[SOME])


@slow
@pytest.mark.parametrize("filters", [{}, {"fletcher32": True}])
def test_a_damaged_chunk_stops_the_job(tmp_path, server, filters):
    path = save(tmp_path / "a.nc", **filters)
    overwrite(path, chunk_of(path, 21).byte_offset + 40_000, b"damage")
    with pytest.raises(UnreadableFile, match=r"a\.nc is damaged"):
        start(server, path).finish()


@slow
@pytest.mark.parametrize("damage", ["zeros", "address", "key"])
def test_damage_that_no_chunk_shows_is_left_to_the_checksum_of_the_file(
    tmp_path, server, monkeypatch, damage
):
    monkeypatch.setenv("BEAM_IO_ATTEMPTS", "1")
    path = save(tmp_path / "a.nc", fletcher32=True)
    crc = base64.b64encode(google_crc32c.Checksum(path.read_bytes()).digest()).decode()
    headers = {"x-goog-hash": f"crc32c={crc}"}
    server.before = lambda request: setattr(request, "extra_headers", headers)
    own, other = chunk_of(path, 21), chunk_of(path, 30)
    address = path.read_bytes().index(struct.pack("<5Q", 21, 0, 0, 0, own.byte_offset)) + 32
    offset, data = {
        "zeros": (own.byte_offset, bytes(own.size)),
        "address": (address, struct.pack("<Q", other.byte_offset)),
        "key": (address - 32, struct.pack("<Q", 22)),
    }[damage]
    overwrite(path, offset, data)
    with pytest.raises(beam_io.BeamIOError, match="do not match its crc32c checksum"):
        start(server, path).finish()


def test_a_coordinate_that_is_damaged_on_the_way_stops_the_job(tmp_path, server):
    path = save(tmp_path / "a.nc")
    with h5py.File(path) as file:
        flip_once(server, file["lat"].id.get_offset() + 2)
    with pytest.raises(SourceChanged, match="two reads of the same bytes differ"):
        start(server, path).finish()


@slow
def test_a_file_that_changes_stops_the_job(tmp_path, server):
    run = start(server, path := save(tmp_path / "a.nc", fletcher32=True))
    save(path, noise(seed=1), fletcher32=True)
    with pytest.raises(SourceChanged):
        run.finish()


@slow
@pytest.mark.parametrize("cap", [None, 1])
def test_ranges_are_fetched_at_once_unless_that_is_capped(tmp_path, server, cap):
    path, server.latency = save(tmp_path / "a.nc"), 0.02
    start(server, path, lambda ds: ds.isel(time=slice(0, None, 8)), max_concurrency=cap).finish()
    np.testing.assert_array_equal(stored(path).tas, noise()[::8])
    assert (server.most_at_once == 1) == (cap == 1)
    assert server.sent < path.stat().st_size / 4


@slow
def test_an_index_of_tiny_chunks_is_not_walked_by_range(tmp_path, server):
    path = save(tmp_path / "a.nc", chunks=(1, 4, 128))
    start(server, path).finish()
    np.testing.assert_array_equal(stored(path).tas, noise()[SOME])
    assert len(server.gets()) < 10


@slow
@pytest.mark.parametrize(
    ("zlib", "steps", "batches"), [(True, 24, 20), (False, 25, 6), (False, 24, 2)]
)
def test_a_job_downloads_what_was_projected(tmp_path, server, monkeypatch, zlib, steps, batches):
    monkeypatch.setattr(LIMITS, "remote_batch_bytes", 2 * MiB)
    monkeypatch.setattr(LIMITS, "gap_bytes", 4 * KiB)
    monkeypatch.setattr("beam_io.storage.machine.cores", lambda: 2)
    shape, chunks = (256, 256), {"time": 5}
    paths = clusters.write_maps(tmp_path, 6, steps, shape, zlib)
    sizes = [path.stat().st_size for path in paths]
    projected = clusters.project_maps(sizes, steps, chunks, zlib, shape)
    result = serial.netcdf(server.urls(paths), tmp_path / "a", chunks=chunks)
    climate.assert_equal(climate.stored(tmp_path / "a"), climate.joined(paths))
    assert projected["batches"] == batches
    assert result.bytes_downloaded <= server.sent <= 1.3 * sum(sizes)
    assert server.sent == pytest.approx(projected["downloaded"], rel=0.08)


@slow
def test_isolated_workers_download_what_was_projected(tmp_path):
    runners.require_namespaces()
    found = clusters.on_isolated_workers(tmp_path, 1, 48, batch_bytes=8 * MiB)
    expected = climate.read(tmp_path / "part_0.nc")
    climate.assert_equal(climate.stored(tmp_path / "store.zarr"), expected)
    assert found["batches"] == 6
    assert found["measured"] == pytest.approx(found["downloaded"], rel=0.02)


@slow
@pytest.mark.parametrize("options", [{}, {"qc": True, "shuffle": 1}])
def test_batches_share_a_large_h5ad_file_by_range(tmp_path, server, monkeypatch, options):
    monkeypatch.setattr(LIMITS, "remote_batch_bytes", MiB)
    monkeypatch.setattr(LIMITS, "matrix_shard_bytes", 256 * KiB)
    monkeypatch.setattr(LIMITS, "gap_bytes", 4 * KiB)
    data = cells.sample(rows=2000, genes=[f"g{n}" for n in range(800)])
    data.X = scipy.sparse.random(*data.shape, 0.5, "csr", "f4", 0)
    path = cells.save(data, tmp_path / "a.h5ad", compression="gzip")
    elements = serial.Pipeline().create([server.url(path)]) | beam_io.OpenH5AD()
    run = serial.Run(elements, beam_io.WriteToAnnDataZarr(tmp_path / "a", chunk_rows=50, **options))
    server.requests.clear()
    run.finish()
    found = cells.stored(tmp_path / "a")[data.obs_names]
    assert (found.X != data.X).nnz == 0
    assert run.job.plan.workers(1) >= 4
    assert server.sent < 1.3 * path.stat().st_size
