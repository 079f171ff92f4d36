"""Tasks that fetch just their chunks of a large remote file."""

import base64
import gzip
import itertools
import os
import re
import struct
import zipfile

import fsspec
import google_crc32c
import h5py
import hdf5plugin
import numpy as np
import pytest
import scipy.sparse

import beam_io
from beam_io.engine.job import Job
from beam_io.errors import SourceChanged, UnreadableFile
from beam_io.hdf5.locating import with_located_chunks
from beam_io.limits import LIMITS
from beam_io.netcdf.combiner import DatasetCombiner
from beam_io.storage import download_meter, excerpts, staging
from beam_io.storage.source import Staging
from beam_io.text import KiB, MiB
from benchmarks import clusters
from tests.support import cells, climate, command, references, runners, serial, services

slow = pytest.mark.slow
SHAPE = 48, 128, 256
CHUNK = 1, *SHAPE[1:]
SOME = slice(20, 24)


@pytest.fixture(autouse=True)
def machines(monkeypatch):
    """Small files count as large, and each batch runs as on a machine of its own."""
    monkeypatch.setattr(LIMITS, "excerpt_file_bytes", 0)
    working_on = Job.working_on

    def elsewhere(job, batch):
        staging.clear_temporary()
        return working_on(job, batch)

    monkeypatch.setattr(Job, "working_on", elsewhere)


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr(LIMITS, "remote_batch_bytes", MiB)
    monkeypatch.setattr(LIMITS, "matrix_shard_bytes", 256 * KiB)
    monkeypatch.setattr(LIMITS, "gap_bytes", 4 * KiB)
    monkeypatch.setattr("beam_io.storage.machine.cores", lambda: 2)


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


def once(server, offset, fault):
    """Calls `fault` with the next request for this byte, and the byte's place in its answer.

    The list that it gives then has an item.
    """
    done = []

    def before(request):
        span = re.findall(r"\d+", request.headers.get("Range", ""))
        if span and not done and int(span[0]) <= offset <= int(span[1]):
            done.append(request)
            fault(request, offset - int(span[0]))

    server.before = before
    return done


def flip_once(server, offset):
    return once(server, offset, lambda request, at: setattr(request, "flip", at))


def whole_downloads(server):
    return sum("Range" not in request.headers for request in server.gets())


def located(server, path):
    """Gives the lazy array of all of tas, as it leaves the worker that describes the file."""
    dataset = serial.open_one(server.url(path))
    described = DatasetCombiner.of().describe(0, dataset, lambda _: False)
    with LIMITS.using(remote_batch_bytes=MiB):
        (values,) = (
            b.values for b in with_located_chunks(described) if getattr(b, "name", 0) == "tas"
        )
    return values


def steps_of(values, start, stop):
    return values.cut(((start, stop), (0, SHAPE[1]), (0, SHAPE[2])))


def overwrite(path, offset, data):
    """Damages the file, or with None cuts it, and leaves it its version."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(offset)
        file.truncate() if data is None else file.write(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("f4", {}),
        pytest.param("f4", {"fletcher32": True}, marks=slow),
        pytest.param(">i4", {"compression": 1, "shuffle": True, "fletcher32": True}, marks=slow),
        pytest.param("f4", {**hdf5plugin.Zstd(), "fletcher32": True}, marks=slow),
        pytest.param("f4", {**hdf5plugin.Blosc(), "fletcher32": True}, marks=slow),
        pytest.param("f4", {**hdf5plugin.BZip2(1), "fletcher32": True}, marks=slow),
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
def test_a_dry_run_tells_the_workers_and_the_bytes_of_a_selection(tmp_path, server):
    url = server.url(save(tmp_path / "a.nc", noise("f8"), fletcher32=True))
    flags = "--sel", "time=1020:1023", "--dry-run"
    printed = command.beam_io("netcdf", url, "--target", tmp_path / "a.zarr", *flags).out
    assert re.search(r"tasks? for up to \d workers?, .* 1\.0 MiB to download", printed)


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
def test_an_index_that_is_damaged_on_the_way_is_not_used(tmp_path, server):
    path = save(tmp_path / "a.nc", chunks=(1, 32, 256), fletcher32=True)
    dataset = serial.open_one(server.url(path)).isel(time=slice(44, 48))
    entry = path.read_bytes().index(struct.pack("<5Q", 45, 0, 0, 0, chunk_of(path, 45).byte_offset))
    flipped = flip_once(server, entry)
    serial.datasets([(0, dataset)], tmp_path / "a.zarr")
    assert flipped
    assert whole_downloads(server) == 1
    np.testing.assert_array_equal(stored(path).tas, noise()[44:])


@slow
@pytest.mark.parametrize("if_match", [True, False])
@pytest.mark.parametrize("change", ["rewritten", "cut", "removed"])
def test_a_file_that_changes_between_two_ranges_stops_the_job(tmp_path, server, change, if_match):
    path, server.if_match = save(tmp_path / "a.nc", fletcher32=True), if_match
    run = start(server, path, lambda ds: ds.isel(time=[20, 40]), max_concurrency=1)
    # Each chunk of the other file is sound, and lies where the first file has its own.
    other = save(tmp_path / "b.nc", noise(seed=1), fletcher32=True)
    changes = {
        "rewritten": lambda *_: other.replace(path),
        "cut": lambda *_: overwrite(path, chunk_of(path, 40).byte_offset + 8, None),
        "removed": lambda *_: path.unlink(),
    }
    changed = once(server, chunk_of(path, 40).byte_offset, changes[change])
    with pytest.raises(SourceChanged, match=r"a\.nc"):
        run.finish()
    assert changed
    climate.assert_no_store(path.with_suffix(".zarr"))


@slow
@pytest.mark.parametrize("length", [True, False])
@pytest.mark.parametrize(("fault", "value"), [("cut", 0.5), ("hang_up", True), ("status", 503)])
def test_a_range_that_fails_is_fetched_again(tmp_path, server, fault, value, length):
    run = start(server, path := save(tmp_path / "a.nc", fletcher32=True))
    server.length = length
    failed = once(server, chunk_of(path, 21).byte_offset, lambda r, _: setattr(r, fault, value))
    run.finish()
    assert failed
    assert not whole_downloads(server)
    np.testing.assert_array_equal(stored(path).tas, noise()[SOME])


@slow
def test_a_batch_that_got_only_some_of_its_ranges_can_be_tried_again(tmp_path, server, monkeypatch):
    monkeypatch.setenv("BEAM_IO_ATTEMPTS", "1")
    run = start(server, path := save(tmp_path / "a.nc"), lambda ds: ds.isel(time=[20, 30, 40]))
    once(server, chunk_of(path, 30).byte_offset, lambda request, _: setattr(request, "cut", 0.5))
    with pytest.raises(beam_io.BeamIOError, match=r"a\.nc"):
        run.write()
    climate.assert_no_store(path.with_suffix(".zarr"))
    run.write().finish()
    np.testing.assert_array_equal(stored(path).tas, noise()[[20, 30, 40]])
    assert not whole_downloads(server)


@slow
@pytest.mark.parametrize("answer", ["capped", "another range", "encoded"])
def test_a_server_may_answer_a_range_in_its_own_way(tmp_path, server, answer):
    run = start(server, path := save(tmp_path / "a.nc", fletcher32=True))
    other = chunk_of(path, 30).byte_offset

    def elsewhere(request, _):
        request.status, request.page = 206, "\0" * 8
        request.extra_headers = {
            "Content-Range": f"bytes {other}-{other + 7}/{path.stat().st_size}"
        }

    if answer == "another range":
        once(server, chunk_of(path, 21).byte_offset, elsewhere)
    server.gzip, server.longest_range = answer == "encoded", 100_000
    run.finish()
    np.testing.assert_array_equal(stored(path).tas, noise()[SOME])
    assert whole_downloads(server) == (answer != "capped")


@pytest.mark.parametrize("filters", [{}, pytest.param({"fletcher32": True}, marks=slow)])
def test_a_chunk_that_was_not_fetched_is_never_read_from_the_excerpt(tmp_path, server, filters):
    values = located(server, save(tmp_path / "a.nc", **filters))
    needs = [need for at in (20, 30) for need in steps_of(values, at, at + 2).bytes_needed()]
    (leaf,), out = values.leaves(), np.empty(CHUNK, "f4")
    (chunks,) = leaf.located.values()
    listed = chunks.narrowed([range(20, 21), *map(range, SHAPE[1:])])
    with excerpts.planned(needs) as parts, excerpts.offering(parts):
        with excerpts.opened(leaf.source) as read:
            for step in (0, 19, 22, 29, 32, 47):
                with pytest.raises(excerpts.Lacking):
                    chunks.read_into(read, ((step, step + 1), (0, 128), (0, 256)), out)
            # These were fetched, but the piece's own part of the index does not list them.
            for step, own in itertools.product((21, 30), (False, True)):
                index = listed.narrowed([step, *map(range, SHAPE[1:])]) if own else listed
                with pytest.raises(excerpts.Lacking):
                    index.read_into(read, ((step, step + 1), (0, 128), (0, 256)), out)
        np.testing.assert_array_equal(*steps_of(values, 20, 22).read(), noise()[20:22])
        assert not whole_downloads(server)
        np.testing.assert_array_equal(*steps_of(values, 21, 31).read(), noise()[21:31])
        assert whole_downloads(server) == 1


@slow
@pytest.mark.parametrize("fate", ["evicted", "zeroed", "cut"])
def test_an_excerpt_that_is_lost_on_the_disk_is_fetched_again(tmp_path, server, fate):
    values = steps_of(located(server, save(tmp_path / "a.nc", fletcher32=True)), 20, 24)
    with excerpts.planned(values.bytes_needed()) as parts, excerpts.offering(parts):
        values.read()
        copy = max(staging.area(Staging()).folder.iterdir(), key=os.path.getsize)
        if fate == "evicted":
            staging.clear_temporary()
        else:
            overwrite(copy, 1000, bytes(300_000) if fate == "zeroed" else None)
        np.testing.assert_array_equal(*values.read(), noise()[SOME])
    assert not whole_downloads(server)


@slow
@pytest.mark.parametrize("seed", range(24))
def test_any_selection_of_any_layout_is_right_though_ranges_go_wrong(
    tmp_path, server, small_batches, monkeypatch, seed
):
    monkeypatch.setenv("BEAM_IO_ATTEMPTS", "6")
    random = np.random.default_rng(seed)

    def one_of(*choices):
        return choices[random.integers(len(choices))]

    def indices(size):
        low, high = np.sort(random.choice(size + 1, 2, replace=False))
        scattered = np.sort(random.choice(size, 3, replace=False))
        return one_of(slice(None), slice(low, high), slice(low, high, one_of(2, 9)), scattered)

    values = noise(one_of("f4", ">f4", "f8", "i4", ">u4"), seed)
    filters = one_of(
        {"compression": 1}, {"fletcher32": True}, {"compression": 1, "fletcher32": True}
    )
    chunks = one_of(1, 2, 5), one_of(50, 128), one_of(100, 256)
    path = save(tmp_path / "a.nc", values, chunks, shuffle=one_of(False, True), **filters)
    chosen = {dim: indices(size) for dim, size in zip(("time", "lat", "lon"), SHAPE, strict=True)}
    order, flipped = (
        ["time", *random.permutation(["lat", "lon"])],
        {"lat": slice(None, None, one_of(1, -1))},
    )

    def step(dataset):
        return dataset.isel(chosen).isel(flipped).transpose(*order)

    elements = [(0, step(serial.open_one(server.url(path))))]
    run = serial.start_datasets(elements, tmp_path / "a.zarr", chunks={"time": one_of(1, 3, 48)})
    fault, at, count = (
        one_of(("flip", 9999), ("cut", 0.9), ("flip", None)),
        one_of(0, 1),
        itertools.count(),
    )
    server.before = lambda r: "Range" in r.headers and next(count) == at and setattr(r, *fault)
    run.finish()
    np.testing.assert_array_equal(stored(path).tas, step(climate.read(path)).tas)


@slow
@pytest.mark.parametrize("scheme", ["gs", "s3"])
def test_buckets_give_pinned_ranges_of_sources_and_of_a_cache(tmp_path, scheme):
    path = save(tmp_path / "a.nc", fletcher32=True)
    (tmp_path / "service").mkdir()
    with (services.fake_gcs if scheme == "gs" else services.minio)(tmp_path / "service") as options:
        fs = fsspec.filesystem(scheme, use_listings_cache=False, **options)
        fs.mkdir("data")
        fs.pipe_file("data/a.nc", path.read_bytes())

        def planned(target, **cache):
            staging.clear_temporary()
            dataset = serial.open_one(f"{scheme}://data/a.nc", storage_options=options, **cache)
            return serial.start_datasets([(0, dataset.isel(time=SOME))], tmp_path / target)

        planned("filled", cache=f"{scheme}://data/cache")
        for target, cache in (("plain", {}), ("cached", {"cache": f"{scheme}://data/cache"})):
            run = planned(target, **cache)
            download_meter.take("test")
            run.finish()
            assert 0 < download_meter.take("test") < path.stat().st_size / 4
            np.testing.assert_array_equal(climate.stored(tmp_path / target).tas, noise()[SOME])
        run = planned("late")
        other = save(tmp_path / "b.nc", noise(seed=1), fletcher32=True)
        fs.pipe_file("data/a.nc", other.read_bytes())
        with pytest.raises(SourceChanged):
            run.finish()


@slow
def test_an_append_and_an_update_take_their_chunks_by_range(tmp_path, server, small_batches):
    maps = climate.maps(0, 72, ny=SHAPE[1], nx=SHAPE[2])
    maps.tas.values[:] = np.random.default_rng(0).random(maps.tas.shape)
    halves = maps.isel(time=slice(0, 35)), maps.isel(time=slice(35, None))
    coding = {"zlib": True, "complevel": 1, "chunksizes": CHUNK}
    paths = climate.save_all(halves, tmp_path, tas=coding)
    urls, target = server.urls(paths), tmp_path / "a.icechunk"
    serial.netcdf(urls[:1], target, chunks={"time": 4}, icechunk=True)
    serial.netcdf(urls, target, if_exists="append", icechunk=True)
    np.testing.assert_array_equal(references.read(target).tas, maps.tas)
    assert not whole_downloads(server)
    maps.tas.values[40] += 1
    climate.save(maps.isel(time=slice(35, None)), paths[1], tas=coding)
    serial.netcdf(urls, target, if_exists="update", icechunk=True)
    np.testing.assert_array_equal(references.read(target).tas, maps.tas)


@slow
@pytest.mark.parametrize("materialize", ["ranges", "staged"])
def test_references_to_a_large_file_fetch_none_of_its_chunks(
    tmp_path, server, small_batches, materialize
):
    path = save(tmp_path / "a.nc")
    references.write([server.url(path)], tmp_path / "a.json", materialize=materialize)
    assert materialize == "staged" or server.sent < path.stat().st_size / 10
    np.testing.assert_array_equal(references.read(tmp_path / "a.json").tas, noise())


@slow
@pytest.mark.parametrize("zlib", [True, False])
@pytest.mark.parametrize("what", ["series", "reduce", "rechunk", "combined"])
def test_many_batches_download_little_twice(tmp_path, server, small_batches, what, zlib):
    maps = climate.maps(0, 121, ny=SHAPE[1], nx=SHAPE[2])
    maps.tas.values[:] = np.random.default_rng(0).random(maps.tas.shape)
    coding = {"zlib": zlib, "complevel": zlib, "chunksizes": CHUNK}
    parts = [maps.isel(time=slice(at, at + 24)) for at in range(0, 97, 24)]
    parts[-1] = maps.isel(time=slice(96, None))
    opened = serial.Pipeline().create(server.urls(climate.save_all(parts, tmp_path, tas=coding)))
    transform, chunks, expected = {
        "series": (beam_io.CombineDatasets(), {"time": -1, "lat": 16, "lon": 16}, maps),
        "reduce": (beam_io.Reduce("MS", "max"), None, maps.resample(time="MS").max()),
        "rechunk": (beam_io.Rechunk({"time": 5}), None, maps),
        "combined": (beam_io.CombineDatasets(), {"time": 5}, maps),
    }[what]
    writer = beam_io.WriteToZarr(tmp_path / "a.zarr", chunks=chunks)
    serial.Run(opened | beam_io.OpenNetCDF() | transform, writer).finish()
    np.testing.assert_array_equal(climate.stored(tmp_path / "a.zarr").tas, expected.tas)
    assert server.sent < 1.3 * sum(path.stat().st_size for path in tmp_path.glob("*.nc"))


@slow
@pytest.mark.parametrize("what", ["apply", "others", "reduce", "step"])
def test_a_damaged_chunk_reaches_no_computation(tmp_path, server, what):
    maps = climate.maps(0, *SHAPE[:1], ny=SHAPE[1], nx=SHAPE[2])
    maps.tas.values[:] = noise() % 2**20
    path = climate.save(maps, tmp_path / "a.nc", tas={"fletcher32": True, "chunksizes": CHUNK})
    dataset, maps = serial.open_one(server.url(path)).isel(time=SOME), maps.isel(time=SOME)
    opened = serial.Pipeline().create([(0, dataset + 1 if what == "step" else dataset)])
    elements, expected = {
        "apply": lambda: (opened | beam_io.Apply(lambda ds: ds * 2), maps * 2),
        "others": lambda: (
            opened | beam_io.Apply(np.subtract, opened | beam_io.Reduce("time", "max")),
            maps - maps.max("time"),
        ),
        "reduce": lambda: (opened | beam_io.Reduce("time", "min"), maps.min("time")),
        "step": lambda: (opened, maps + 1),
    }[what]()
    flipped = flip_once(server, chunk_of(path, 21).byte_offset + 40_003)
    serial.Run(elements, beam_io.WriteToZarr(tmp_path / "a.zarr")).finish()
    assert flipped
    assert whole_downloads(server)
    np.testing.assert_array_equal(stored(path).tas.squeeze(), expected.tas)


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
def test_a_job_downloads_what_was_projected(
    tmp_path, server, small_batches, monkeypatch, zlib, steps, batches
):
    monkeypatch.setattr(LIMITS, "remote_batch_bytes", 2 * MiB)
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


def cells_in(path, layout="csr"):
    data = cells.sample(rows=2000, genes=[f"g{n}" for n in range(800)])
    data.X = cells.LAYOUTS[layout](scipy.sparse.random(*data.shape, 0.5, "csr", "f4", 0).toarray())
    return data, cells.save(data, path, compression="gzip", compression_opts=1)


def start_cells(server, path, index=slice(None), **options):
    ((key, handle),) = serial.Pipeline().create([server.url(path)]) | beam_io.OpenH5AD()
    writer = beam_io.WriteToAnnDataZarr(path.with_suffix(".zarr"), chunk_rows=50, **options)
    run = serial.Run(serial.Pipeline().create([(key, handle[index])]), writer)
    server.requests.clear()
    return run


def assert_has_cells(path, data):
    found = cells.stored(path.with_suffix(".zarr"))
    assert len(found) == len(data)
    np.testing.assert_array_equal(cells.dense(found[data.obs_names].X), cells.dense(data.X))


@slow
@pytest.mark.parametrize(
    ("layout", "options"), [("csr", {}), ("dense", {}), ("csr", {"qc": True, "shuffle": 1})]
)
def test_batches_share_a_large_h5ad_file_by_range(tmp_path, server, small_batches, layout, options):
    data, path = cells_in(tmp_path / "a.h5ad", layout)
    run = start_cells(server, path, **options)
    run.finish()
    assert_has_cells(path, data)
    assert run.job.plan.workers(1) >= 4
    assert server.sent < 1.3 * path.stat().st_size


@slow
@pytest.mark.parametrize("layout", ["csr", "dense"])
def test_cells_in_another_order_do_not_have_many_batches_download_their_file(
    tmp_path, server, small_batches, layout
):
    data, path = cells_in(tmp_path / "a.h5ad", layout)
    start_cells(server, path, np.argsort(np.arange(len(data)) % 10, kind="stable")).finish()
    assert_has_cells(path, data)
    assert whole_downloads(server) <= 2
    assert server.sent <= 2 * path.stat().st_size


@slow
@pytest.mark.parametrize("array", ["X/data", "X/indices"])
def test_a_damaged_chunk_of_a_matrix_is_not_used(tmp_path, server, small_batches, array):
    data, path = cells_in(tmp_path / "a.h5ad")
    run = start_cells(server, path, slice(500, 900))
    with h5py.File(path) as file:
        size = file[array].chunks[0]
        chunk = file[array].id.get_chunk_info_by_coord((data.X.indptr[700] // size * size,))
    flipped = flip_once(server, chunk.byte_offset + chunk.size // 2)
    run.finish()
    assert flipped
    assert_has_cells(path, data[500:900])
