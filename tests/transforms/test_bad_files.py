"""Missing and unreadable files: a refusal names them all, and `max_skipped` leaves some out."""

import errno
import json
import re
import shutil

import apache_beam as beam
import h5py
import numpy as np
import pandas as pd
import pytest

import beam_io
from beam_io.errors import (
    InvalidArgument,
    SchemaConflict,
    SourceChanged,
    StorageCheckFailed,
    TargetConflict,
    UnreadableFile,
)
from beam_io.netcdf.read import opening
from beam_io.report.page import render
from beam_io.storage.location import Location
from tests.support import cells, climate, command, grib, packing, repositories, serial, slow, stores
from tests.support.spoiling import TRANSFORMS, convert, names, spoiled, start, user_step, waiting

pytestmark = pytest.mark.slow


class OneByOne(serial.Pipeline):
    """Each element is a bundle of its own, as with many workers, and is tried twice."""

    def bundles(self, attempt, elements):
        return [attempt([element]) and attempt([element]) for element in elements]


@pytest.fixture
def files(kind, tmp_path):
    if kind == "netcdf":
        return climate.series(tmp_path / "in", [2] * 5)
    return cells.save_all(map(cells.sample, "abcde"), tmp_path / "in")


@pytest.fixture
def days(tmp_path):
    return climate.series(tmp_path / "in", [1] * 8)


def assert_made_of(kind, target, files):
    if kind == "netcdf":
        climate.assert_equal(climate.stored(target), climate.joined(files))
    else:
        cells.assert_concatenation(cells.stored(target), cells.concatenated(files))


def test_a_refusal_names_every_bad_file_and_its_remedy_works(kind, files, target):
    with spoiled({files[0]: "junk", files[2]: "missing", files[3]: "truncated"}):
        for allowed in (0, 2):
            with pytest.raises(StorageCheckFailed, match="1 missing, 2 unreadable") as refusal:
                convert(kind, files, target, allowed, pipeline=OneByOne())
            assert [f for f in files if str(f) in str(refusal.value)] == [files[0], *files[2:4]]
            climate.assert_no_store(target)
        needed = int(re.search(r"pass max_skipped=(\d+)", str(refusal.value))[1])
        result = convert(kind, [*files, files[0]], target, needed, pipeline=OneByOne())
    assert (needed, result.files) == (3, 2)
    kinds = {files[0]: "unreadable", files[2]: "missing", files[3]: "unreadable"}
    assert [(f.name, f.kind) for f in result.skipped] == [(str(f), k) for f, k in kinds.items()]
    assert "truncated" in result.skipped[2].cause
    assert waiting(target) == names(result.skipped)
    assert_made_of(kind, target, [files[1], files[4]])


@pytest.mark.slow
def test_a_bad_file_is_found_among_those_that_are_opened_together(tmp_path, target):
    files = [tmp_path / f"{day}.nc" for day in range(40)]
    for day, path in enumerate(files):
        climate.save(climate.maps(day, 1), path, "NETCDF3_64BIT")
    with spoiled(dict.fromkeys(bad := [files[at] for at in (2, 4, 5, 39)], "truncated")):
        assert names(convert("netcdf", files, target, 4).skipped) == list(map(str, bad))
    assert_made_of("netcdf", target, [path for path in files if path not in bad])


def test_a_job_whose_every_file_is_skipped_is_refused(kind, files, target):
    refused = pytest.raises(StorageCheckFailed, match="no other file is left")
    with spoiled({files[0]: "empty", files[1]: "missing"}), refused:
        convert(kind, files[:2], target, 5)
    climate.assert_no_store(target)


def test_an_append_tries_again_and_the_manifest_forgets_what_has_arrived(kind, files, target):
    def append(listed):
        return convert(kind, listed, target, 2, if_exists="append")

    append(files[:2])
    with spoiled({files[4]: "junk"}):
        with spoiled({files[2]: "missing"}):
            assert append(files[:3]).chunks == 0
            assert waiting(target) == [str(files[2])]
            assert "The store already has every source." in append(files[:3]).notes
            assert names(append([files[1], files[4]]).skipped) == [str(files[4])]
            assert waiting(target) == [str(files[2]), str(files[4])]
            page, warnings = render(Location.of(target))
            assert f"{files[2]} is missing".encode() in page
            assert "Earlier jobs skipped 1 file that the store still lacks." in warnings
            assert_made_of(kind, target, files[:2])
        assert append(files[2:4]).skipped == ()
        assert waiting(target) == [str(files[4])]
    append(files)
    assert waiting(target) == []
    assert_made_of(kind, target, files)


@pytest.mark.parametrize("first_skips", [True, slow(False)])
def test_a_resume_with_other_skipped_files_does_not_mix(kind, files, target, first_skips):
    ways = [{files[1]: "junk"}, {files[3]: "junk"} if first_skips else {}]
    with spoiled(ways[not first_skips]):
        start(kind, files, target, 1).write()
    with spoiled(ways[first_skips]), pytest.raises(TargetConflict, match="cannot be resumed"):
        convert(kind, files, target, 1, if_exists="resume")
    climate.assert_no_store(target)


@pytest.mark.parametrize(
    ("method", "answer", "words"),
    [
        ("HEAD GET", {"status": 403}, "forbidden"),
        ("GET", {"status": 403}, "forbidden"),
        slow("HEAD GET", {"status": 503}, "unavailable"),
        ("HEAD GET", {"page": "<html>Please log in</html>"}, "login"),
        slow("GET", {"status": 404}, "changed|missing"),
    ],
)
def test_what_a_server_withholds_is_never_skipped(
    kind, files, server, target, monkeypatch, method, answer, words
):
    monkeypatch.setenv("BEAM_IO_ATTEMPTS", "1")
    server.before = lambda request: vars(request).update(
        answer if request.name.endswith(files[1].name) and request.method in method else {}
    )
    with pytest.raises((StorageCheckFailed, UnreadableFile, SourceChanged), match=words):
        convert(kind, server.urls(files[:3]), target, 3)
    climate.assert_no_store(target)


def test_a_member_of_a_forbidden_archive_is_not_taken_for_missing(days, server, target):
    packing.pack(server.root / "a.zip", days[1:2])
    server.before = lambda r: setattr(r, "status", 403 if r.name == "a.zip" else None)
    with pytest.raises(StorageCheckFailed, match="forbidden"):
        convert("netcdf", [days[0], server.url("a.zip/f1.nc")], target, 1)


def test_trouble_on_the_worker_is_not_taken_for_damage(kind, files, target, monkeypatch):
    def no_descriptor(name, *_):
        raise OSError(errno.EMFILE, "Too many open files")

    monkeypatch.setattr(h5py.h5f, "open", no_descriptor)
    with pytest.raises(UnreadableFile, match="never leaves out what is unavailable"):
        convert(kind, files[:1], target, 1)


def test_a_conflict_and_a_changed_source_are_never_skipped(days, target, monkeypatch):
    climate.save(climate.maps(2, 1, nx=9), days[2])
    with pytest.raises(SchemaConflict):
        convert("netcdf", days[:3], target, 3)
    recognise = opening.recognise

    def replaced_first(source, reading):
        days[1].write_bytes(b"junk")
        return recognise(source, reading)

    monkeypatch.setattr(opening, "recognise", replaced_first)
    with pytest.raises(SourceChanged):
        convert("netcdf", days[:2], target, 3)


def test_damage_among_the_values_stops_the_store_and_names_the_file(tmp_path, target):
    maps = [climate.maps(2 * at, 2, ny=200, nx=200) for at in range(2)]
    files = climate.save_all(maps, tmp_path, tas={"zlib": True, "chunksizes": (1, 200, 200)})
    with h5py.File(files[1]) as file:
        offset = file["tas"].id.get_chunk_info(1).byte_offset
    with files[1].open("r+b") as file:
        file.seek(offset + 20)
        file.write(b"\xff" * 40)
    with pytest.raises(UnreadableFile, match=r"f1\.nc"):
        convert("netcdf", files, target, 2)
    climate.assert_no_store(target)


def test_causes_hold_no_secret(kind, files, server, target):
    urls = [url.replace("//", "//me:hunter22@") + "?token=sesame99" for url in server.urls(files)]
    with spoiled({files[1]: "missing", files[2]: "truncated"}):
        with pytest.raises(StorageCheckFailed) as refusal:
            convert(kind, urls, target)
        result = convert(kind, urls, target, 2)
    (manifest,) = target.rglob("beam_io_manifest.json")
    assert len(result.skipped) == 2
    assert not re.search("hunter22|sesame99", f"{refusal.value}{result}{manifest.read_text()}")


def test_members_archives_and_stores_are_skipped_and_forgotten(days, tmp_path, target):
    def lay_out(cut):
        shutil.rmtree(store := tmp_path / "d.zarr", ignore_errors=True)
        stores.save(climate.read(days[4]).drop_encoding(), store)
        (store / "zarr.json").write_bytes((store / "zarr.json").read_bytes()[:cut])
        members = {"f0.nc": days[0], "f1.nc": days[1].read_bytes()[:cut]}
        whole = packing.pack(tmp_path / "b.zip", days[2:4])
        whole.write_bytes(whole.read_bytes()[:cut])
        return [packing.pack(tmp_path / "a.zip", members), whole, store]

    later = [tmp_path / "c.zip/*.nc", tmp_path / "e.zip/f6.nc"]
    packing.pack(tmp_path / "e.zip", days[7:])
    result = convert("netcdf", [*lay_out(100), *later], target, 5)
    bad = ["a.zip/f1.nc", "b.zip", "c.zip/*.nc", "d.zarr", "e.zip/f6.nc"]
    assert names(result.skipped) == [str(tmp_path / name) for name in bad]
    packing.pack(tmp_path / "c.zip", days[5:6])
    packing.pack(tmp_path / "e.zip", days[6:])
    convert("netcdf", [*lay_out(None), *later], target, if_exists="append")
    assert waiting(target) == []
    assert_made_of("netcdf", target, days[:7])


@pytest.mark.parametrize("way", ["empty", slow("junk"), slow("truncated")])
def test_a_damaged_repository_is_skipped(days, tmp_path, target, way):
    source = stores.commit(climate.maps(1, 1), tmp_path / "repository")
    with spoiled(dict.fromkeys((source / "snapshots").iterdir(), way)):
        (skipped,) = convert("netcdf", [days[0], source], target, 1).skipped
    assert (skipped.name, skipped.kind) == (str(source), "unreadable")


def test_a_truncated_grib_file_is_skipped(tmp_path, target):
    messages = ([grib.message(day, dataDate=20200101 + day)] for day in range(3))
    files = grib.write_all(tmp_path, *messages)
    with spoiled({files[1]: "truncated"}):
        assert names(convert("netcdf", files, target, 1).skipped) == [str(files[1])]
    grib.assert_has_every_message(target, files[0], files[2])


def test_an_mtx_sample_is_skipped_as_a_whole_and_forgotten(tmp_path, target):
    samples = [packing.mtx(tmp_path / name, seed=seed) for seed, name in enumerate("abcd")]
    matrices = [own[0] for own in samples]
    ways = {samples[1][1]: "missing", samples[2][0]: "truncated", samples[3][0]: "missing"}
    with spoiled(ways):
        result = convert("h5ad", matrices, target, 3)
    assert names(result.skipped) == [str(tmp_path / "b"), str(tmp_path / "c"), str(matrices[3])]
    assert "barcodes" in result.skipped[0].cause
    convert("h5ad", matrices, target, if_exists="append")
    assert (waiting(target), cells.stored(target).n_obs) == ([], 28)


@pytest.mark.parametrize("steps", [(), [user_step()]], ids=["direct", "a step"])
def test_an_append_with_max_skipped_downloads_only_new_samples_and_those_once(
    tmp_path, server, target, steps
):
    files = cells.save_all(map(cells.sample, "abcd"), tmp_path / "in")
    convert("h5ad", server.urls(files[:2]), target)
    server.requests.clear()
    opening = {"staging_dir": tmp_path / "another worker"}
    with spoiled({files[2]: "junk"}):
        result = convert("h5ad", server.urls(files), target, 1, steps, opening, if_exists="append")
    assert names(result.skipped) == [server.url(files[2])]
    fetched = [len(server.gets(f"in/{file.name}")) for file in files]
    assert (fetched[:2], fetched[3]) == ([0, 0], 1)


@pytest.mark.parametrize("materialize", ["staged", slow("memory")])
def test_a_step_that_reads_samples_never_meets_a_skipped_one(tmp_path, target, materialize):
    files = cells.save_all(map(cells.sample, "abc"), tmp_path / "in")
    steps = [user_step(lambda data: data[data.obs_names[:2]])]
    with spoiled({files[0]: "truncated"}):
        result = convert("h5ad", files, target, 1, steps, {"materialize": materialize})
    assert (names(result.skipped), cells.stored(target).n_obs) == ([str(files[0])], 4)


def test_without_a_writer_the_opener_counts_and_logs(kind, files, caplog):
    def opened(listed, allowed):
        opener, pipeline = TRANSFORMS[kind][0], OneByOne()
        keys = [key for key, _ in pipeline.create(map(str, listed)) | opener(max_skipped=allowed)]
        pipeline.steps["Judge"].once()
        return sorted(keys)

    with spoiled({files[0]: "junk", files[1]: "missing"}):
        with pytest.raises(StorageCheckFailed, match="is missing"):
            opened(files, 0)
        with pytest.raises(StorageCheckFailed, match="1 missing, 1 unreadable"):
            opened(files, 1)
        with pytest.raises(StorageCheckFailed, match="no other file is left"):
            opened(files[:2], 2)
        assert opened(files, 2) == list(map(str, files[2:]))
    assert f"Skipped: {files[1]} is missing" in caplog.text


@pytest.mark.slow
def test_each_opener_has_its_own_allowance_and_writers(days, tmp_path):
    def run(allowed):
        with beam.Pipeline("FnApiRunner") as p:
            first, second = (
                p
                | f"Files{n}" >> beam.Create(map(str, own))
                | f"Open{n}" >> beam_io.OpenNetCDF(max_skipped=allowed)
                for n, own in enumerate((days[:3], days[3:6]))
            )
            _ = first | "One" >> beam_io.WriteToZarr(tmp_path / "one")
            both = (first, second) | beam.Flatten() | beam.Map(lambda element: element)
            _ = both | "Both" >> beam_io.WriteToZarr(tmp_path / "both")

    with spoiled({days[1]: "junk", days[4]: "missing"}):
        run(1)
    assert waiting(tmp_path / "one") == [str(days[1])]
    assert waiting(tmp_path / "both") == [str(days[1]), str(days[4])]


@pytest.mark.slow
def test_a_sample_sheet_may_list_a_file_that_is_missing(tmp_path, target):
    files = cells.save_all(map(cells.sample, "abc"), tmp_path / "in")
    sheet = pd.DataFrame({"path": list(map(str, files)), "donor": list("xyz")})
    with spoiled({files[1]: "missing"}), beam.Pipeline("FnApiRunner") as p:
        _ = p | beam_io.OpenH5AD(samples=sheet, max_skipped=1) | beam_io.WriteToAnnDataZarr(target)
    assert waiting(target) == [str(files[1])]
    assert list(cells.stored(target).obs["donor"].unique()) == ["x", "z"]


STEPS = {
    "rechunk": lambda **options: [beam_io.Rechunk({"time": 3}, **options)],
    "combine": lambda **options: [beam_io.CombineDatasets(**options)],
    "reduce": lambda **options: [beam_io.Reduce("4D", partial="keep", **options)],
    "periods": lambda **options: [
        beam_io.Rechunk({"time": "4D"}, partial="keep", **options),
        beam_io.Apply(lambda ds: ds.resample(time="4D").mean()),
    ],
}


@pytest.mark.parametrize("step", [slow("rechunk"), slow("combine"), "reduce"])
def test_files_skipped_before_a_step_reach_the_result_and_are_gaps(days, target, step):
    with spoiled({days[6]: "junk"}):
        with pytest.raises(UnreadableFile, match=r"f6\.nc"):
            convert("netcdf", days, target, 0, STEPS[step]())
        with pytest.raises(SchemaConflict, match="1 gap"):
            convert("netcdf", days, target, 1, STEPS[step](gaps="error"))
        result = convert("netcdf", days, target, 1, STEPS[step]())
    assert names(result.skipped) == waiting(target) == [str(days[6])]


@pytest.mark.slow
def test_the_manifest_forgets_a_file_that_arrives_through_rechunk(days, target):
    with spoiled({days[7]: "missing"}):
        convert("netcdf", days, target, 1, STEPS["rechunk"]())
    convert("netcdf", days, target, 1, STEPS["rechunk"](), if_exists="append")
    assert waiting(target) == []


def update(files, target, steps=()):
    return convert("netcdf", files, target, 2, steps, if_exists="update", icechunk=True)


def test_a_skipped_day_drops_into_its_place_once_it_is_repaired(days, target):
    with spoiled({days[2]: "truncated"}):
        result = update(days[:5], target)
    assert [(gap.first[:10], gap.steps) for gap in result.filled] == [("2000-01-03", 1)]
    assert np.isnan(repositories.dataset(target).tas[2]).all()
    result = update(days, target)
    assert result.skipped == result.filled == ()
    climate.assert_equal(repositories.dataset(target), climate.joined(days))


@pytest.mark.parametrize("at", [slow(0), 2, slow(4)])
def test_an_update_keeps_the_steps_of_a_stored_file_that_is_skipped(days, target, at):
    update(days[:5], target)
    climate.save(climate.maps(3, 1) + 0.5, days[3])
    with spoiled({days[at]: "junk"}):
        assert names(update(days, target).skipped) == [str(days[at])]
    climate.assert_equal(repositories.dataset(target), climate.joined(days))


@pytest.mark.slow
def test_an_update_that_moves_all_steps_keeps_those_of_a_skipped_file(days, target):
    update(days[1:5], target)
    with spoiled({days[2]: "junk"}):
        update(days, target)
    climate.assert_equal(repositories.dataset(target), climate.joined(days))


@pytest.mark.parametrize("step", ["reduce", *map(slow, ["combine", "rechunk", "periods"])])
def test_an_update_never_computes_a_stored_value_again_without_a_skipped_file(days, target, step):
    update(days[:7], target, STEPS[step]())
    before = repositories.dataset(target)
    with spoiled({days[5]: "junk"}), pytest.raises((UnreadableFile, SchemaConflict)) as refusal:
        update(days, target, STEPS[step]())
    assert "replace" in str(refusal.value)
    climate.assert_equal(repositories.dataset(target), before)


@pytest.mark.slow
def test_an_update_goes_on_if_the_period_of_a_skipped_file_is_dropped(days, target):
    update(days[:4], target, [beam_io.Reduce("2D", partial="drop")])
    with spoiled({days[3]: "missing"}):
        update(days, target, [beam_io.Reduce("2D", partial="drop")])
    expected = climate.joined(days).resample(time="2D").mean()
    np.testing.assert_allclose(repositories.dataset(target).tas, expected.tas)


@pytest.mark.parametrize("value", [-1, 1.5, "2", True, None])
def test_max_skipped_is_a_number_of_files(value):
    with pytest.raises(InvalidArgument, match="max_skipped"):
        beam_io.OpenNetCDF(max_skipped=value)


@pytest.mark.slow
def test_the_command_names_bad_files_in_a_dry_run_and_lists_skipped_ones(kind, files, target):
    job = kind, *files, "--target", target, "--workers", "2"
    with spoiled({files[1]: "missing", files[3]: "junk"}):
        refusal = command.beam_io(*job, "--dry-run", status=1).err
        assert all(words in refusal for words in (str(files[1]), str(files[3]), "--max-skipped 2"))
        plan = command.beam_io(*job, "--dry-run", "--max-skipped", "2").out
        assert f"Skipped: {files[1]} is missing" in plan
        result = json.loads(command.beam_io(*job, "--max-skipped", "2", "--json").out)
    assert [file["kind"] for file in result["skipped"]] == ["missing", "unreadable"]
