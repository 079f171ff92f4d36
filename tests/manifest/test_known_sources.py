"""A store knows its sources by their content, and knows how it was made from them."""

import itertools
import json
import os
import runpy
import shutil

import numpy as np
import psutil
import pytest
import xarray as xr

import beam_io
from beam_io import SchemaConflict
from beam_io.netcdf.combine.update import comparison
from tests.support import cells, climate, command, repositories, require, serial
from tests.support.climate import assert_equal, maps

pytestmark = pytest.mark.slow

MANY_GENES = [f"g{number}" for number in range(1000)]
GENES = MANY_GENES[:60]
# A file of up to 2 MiB is fetched in one request, so only a larger one shows what is read of it.
LARGE = {"ny": 500, "nx": 500}
APPEND, UPDATE = {"if_exists": "append"}, {"if_exists": "update", "icechunk": True}
ADDING = pytest.mark.parametrize("adding", [APPEND, UPDATE], ids=["append", "update"])


def convert(sources, target, function=None, **options):
    return start(sources, target, function, **options).finish()


def start(sources, target, function=None, **options):
    files = serial.Pipeline().create(list(map(str, sources)))
    opened = files | beam_io.OpenNetCDF(**serial.take(options, serial.OPENER))
    changed = opened | beam_io.Apply(function) if function else opened
    return serial.Run(changed, beam_io.WriteToZarr(target, **options))


def stack(sources, target, x=None, **options):
    opened = serial.Pipeline().create(list(map(str, sources))) | beam_io.OpenH5AD(x=x)
    return serial.Run(opened, beam_io.WriteToAnnDataZarr(target, **options)).finish()


def stored(target, options=UPDATE):
    return repositories.dataset(target) if options.get("icechunk") else climate.stored(target)


def refusal(sources, target, function=None, **options):
    """The message of a job that must be refused, and must leave the store as it was."""
    before = stored(target, options)
    with pytest.raises(SchemaConflict) as error:
        convert(sources, target, function, **options)
    xr.testing.assert_identical(stored(target, options), before)
    return str(error.value)


def warmer(dataset, by=100):
    return dataset.copy(data={name: values.data + by for name, values in dataset.items()})


def donors(names, rows=20, **options):
    return [cells.sample(name, rows, GENES, **options) for name in names]


def assert_holds_cells(target, files):
    cells.assert_concatenation(cells.stored(target), cells.concatenated(files))


# Files that were touched or moved


def touched(files):
    for file in files:
        os.utime(file, (10**9, 10**9))
    return files


def in_a_renamed_folder(files):
    folder = files[0].parent.rename(files[0].parent.with_name("renamed"))
    return [folder / file.name for file in files]


def through_a_link(files):
    (link := files[0].parent.with_name("link")).symlink_to(files[0].parent)
    return [link / file.name for file in files]


def renamed(files):
    return [file.rename(file.with_stem(f"{file.stem}_final")) for file in files]


def copied_elsewhere(files):
    folder = shutil.copytree(
        files[0].parent, files[0].parent.with_name("mirror"), copy_function=shutil.copy
    )
    return [folder / file.name for file in files]


MOVES = pytest.mark.parametrize(
    "move",
    [touched, in_a_renamed_folder, through_a_link, renamed, copied_elsewhere],
)


@MOVES
@ADDING
@pytest.mark.parametrize("timed", [False, True], ids=["no times", "times"])
def test_a_touched_or_moved_file_is_not_stored_twice(tmp_path, target, move, adding, timed):
    parts = [maps(3 * n, 3) if timed else maps(3 * n, 3).drop_vars("time") for n in range(3)]
    files = climate.save_all(parts, tmp_path / "in")
    convert(files[:2], target, concat_dim="time", **adding)
    result = convert(move(files), target, concat_dim="time", **adding)
    assert_equal(stored(target, adding), xr.concat(parts, "time"))
    assert result.files == 1


@MOVES
@ADDING
def test_a_moved_file_is_not_stored_again_once_a_step_gives_other_values(
    tmp_path, target, move, adding
):
    (offset := tmp_path / "offset").write_text("1")

    def calibrate(dataset):
        return warmer(dataset, int(offset.read_text()))

    files = climate.save_all([maps(3 * n, 3).drop_vars("time") for n in range(3)], tmp_path / "in")
    convert(files[:2], target, calibrate, concat_dim="time", **adding)
    offset.write_text("2")
    assert "other values" in refusal(move(files), target, calibrate, concat_dim="time", **adding)


def test_a_copy_beside_a_touched_file_without_times_is_refused(tmp_path, target):
    files = climate.save_all([maps(3 * n, 3).drop_vars("time") for n in range(2)], tmp_path / "in")
    convert(files, target, concat_dim="time")
    copy = shutil.copy(files[1], tmp_path / "in" / "f2.nc")
    with pytest.raises(SchemaConflict, match=r"f2.nc has the very values of \S*f1.nc"):
        convert([*touched(files), copy], target, concat_dim="time", **APPEND)


@MOVES
def test_a_touched_or_moved_h5ad_file_does_not_block_an_append(tmp_path, target, move):
    files = cells.save_all(donors("abc"), tmp_path / "in")
    stack(files[:2], target)
    result = stack(files := move(files), target, **APPEND)
    assert_holds_cells(target, files)
    assert result.files == 1


def bytes_read_by(job):
    """As the kernel counts them for this process, in which the whole job runs."""
    require(psutil.LINUX, "the kernel's count of the bytes that a process reads")
    before = psutil.Process().io_counters().read_chars
    job()
    return psutil.Process().io_counters().read_chars - before


@pytest.mark.parametrize("move", [touched, in_a_renamed_folder])
def test_a_file_that_was_recognised_once_is_not_read_again(tmp_path, target, kind, move):
    if kind == "netcdf":
        job, files = convert, climate.series(tmp_path / "in", [8] * 4, **LARGE)
    else:
        samples = [cells.sample(name, 2000, MANY_GENES, "dense") for name in "abcd"]
        job, files = stack, cells.save_all(samples, tmp_path / "in")
    size = files[0].stat().st_size
    assert bytes_read_by(lambda: job(files, target)) > 3.5 * size
    files = move(files)
    assert job(files, target, **APPEND).files == 0
    # One source may be compared with the store, to check how it was made.
    assert bytes_read_by(lambda: job(files, target, **APPEND)) < 2.5 * size


# Other functions and options


def celsius(dataset):
    return dataset - 273


def celsius_refactored(dataset):
    freezing = 273
    return dataset + -freezing


def doubled(dataset):
    return dataset * 2


@pytest.fixture
def files(tmp_path):
    return climate.series(tmp_path / "in", [3, 3])


@ADDING
@pytest.mark.parametrize("listed", [slice(None), slice(1, None)], ids=["all", "only the new file"])
@pytest.mark.parametrize(
    ("first", "second"), [(celsius, None), (None, celsius), (celsius, doubled)]
)
def test_adding_under_another_function_is_refused(files, target, adding, listed, first, second):
    convert(files[:1], target, first, **adding)
    assert "other-function" in refusal(files[listed], target, second, **adding)
    convert(files[listed], target, first, **adding)
    assert_equal(stored(target, adding), first(maps(0, 6)) if first else maps(0, 6))


def test_an_update_with_nothing_new_under_another_function_is_refused(files, target):
    convert(files, target, celsius, **UPDATE)
    assert "other-function" in refusal(files, target, doubled, **UPDATE)


@ADDING
def test_another_function_can_be_accepted(files, target, adding):
    convert(files[:1], target, celsius, **adding)
    result = convert(files[1:], target, doubled, accept=["other-function"], **adding)
    expected = xr.concat([celsius(maps(0, 3)), doubled(maps(3, 3))], "time")
    assert_equal(stored(target, adding), expected)
    assert any(note.startswith("Warning") for note in result.notes)


@ADDING
def test_a_refactored_function_passes_if_a_stored_source_is_listed(files, target, adding):
    convert(files[:1], target, celsius, **adding)
    assert "other-function" in refusal(files[1:], target, celsius_refactored, **adding)
    assert convert(files, target, celsius_refactored, **adding).files == 1
    assert_equal(stored(target, adding), celsius(maps(0, 6)))


@pytest.mark.parametrize("corner", [0, -1])
def test_an_edit_that_changes_one_value_of_a_stored_file_is_refused(
    files, target, monkeypatch, corner
):
    def edited(dataset):
        ends = (dataset[dim] == dataset[dim][corner] for dim in ("time", "lat", "lon"))
        return celsius(dataset).where(sum(ends) < 3)

    monkeypatch.setattr(comparison, "_SAMPLED_ELEMENTS", 1)
    convert(files[:1], target, celsius, chunks={"time": 1, "lat": 1, "lon": 1})
    assert "makes other values of 'tas'" in refusal(files, target, edited, **APPEND)
    assert convert(files, target, celsius_refactored, **APPEND).files == 1


@pytest.fixture(params=["a file that it reads", "a helper that it calls"])
def adding_of(request, tmp_path):
    """Gives a function that adds an amount. Its code and captured values never change."""
    path, is_helper = tmp_path / "amount.py", "helper" in request.param

    def function(dataset):
        if is_helper:
            return runpy.run_path(str(path))["shift"](dataset)
        return dataset + int(path.read_text())

    def with_amount(amount):
        path.write_text(f"def shift(ds): return ds + {amount}" if is_helper else str(amount))
        return function

    return with_amount


@ADDING
def test_a_function_whose_hidden_input_changed_is_refused(files, target, adding, adding_of):
    convert(files[:1], target, adding_of(1), **adding)
    assert "other-function" in refusal(files, target, adding_of(2), **adding)
    assert "other contents in amount.py" in refusal(files[1:], target, adding_of(2), **adding)
    convert(files, target, adding_of(1), **adding)
    assert_equal(stored(target, adding), maps(0, 6) + 1)


@pytest.mark.parametrize("icechunk", [False, True], ids=["zarr", "icechunk"])
@pytest.mark.parametrize("finished", [False, True], ids=["unfinished", "finished"])
def test_a_resume_redoes_its_work_once_a_hidden_input_changed(
    files, target, adding_of, finished, icechunk
):
    options = {"chunks": {"time": 2}, "icechunk": icechunk}
    run = start(files, target, adding_of(1), **options).write()
    if finished:
        run.commit()
    convert(files, target, adding_of(2), if_exists="resume", **options)
    assert_equal(stored(target, options), maps(0, 6) + 2)


@pytest.mark.parametrize("listed", [slice(None), slice(1, None)], ids=["all", "only the new file"])
@pytest.mark.parametrize(("first", "second"), [("layers/spliced", None), (None, "layers/spliced")])
def test_an_append_of_another_matrix_is_refused(tmp_path, target, listed, first, second):
    """Both matrices hold counts, so their values do not give the mistake away."""
    samples = donors("ab")
    for data in samples:
        data.layers["spliced"] = data.X * 3
    files, factor = cells.save_all(samples, tmp_path), 3 if first else 1
    stack(files[:1], target, first)
    with pytest.raises(SchemaConflict, match="other-function"):
        stack(files[listed], target, second, **APPEND)
    stack(files[listed], target, first, **APPEND)
    expected = factor * cells.dense(cells.concatenated(files).X)
    np.testing.assert_array_equal(cells.dense(cells.stored(target).X), expected)


def test_another_matrix_can_be_accepted(tmp_path, target):
    first, second = donors("ab")
    second.layers["counts"] = second.X * 3
    files = cells.save_all([first, second], tmp_path)
    stack(files[:1], target)
    stack(files[1:], target, "layers/counts", accept=["other-function"], **APPEND)
    expected = np.vstack([cells.dense(first.X), 3 * cells.dense(second.X)])
    np.testing.assert_array_equal(cells.dense(cells.stored(target).X), expected)


# What the command carries over


def run(kind, sources, target, *flags, status=0, if_exists="fail", icechunk=False):
    flags += ("--icechunk",) * icechunk
    common = "--target", target, "--if-exists", if_exists, "--workers", 1, "--json"
    return json.loads(command.beam_io(kind, *sources, *common, *flags, status=status).out)


@ADDING
def test_the_command_carries_over_how_netcdf_files_are_read(tmp_path, target, adding):
    parts = [maps(3 * n, 3, ["tas", "pr"]).assign_coords(height=2.0) for n in range(2)]
    files = [climate.save(part, tmp_path / f"run7_{n}.nc") for n, part in enumerate(parts)]
    flags = ["--from-name", "run{member:d}_{}.nc", "--drop-variables", "height"]
    flags += ["--variables", "tas", "--sel", "lat=0:60", "--rename", "tas=t2m"]
    run("netcdf", files[:1], target, *flags, **adding)
    assert run("netcdf", files, target, **adding)["files"] == 1
    expected = maps(0, 6).sel(lat=slice(0, 60)).rename(tas="t2m").assign_coords(member=7)
    assert_equal(stored(target, adding), expected)


def test_the_command_does_not_carry_over_a_selection_of_times(files, target):
    run("netcdf", files[:1], target, "--sel", "time=2000-01-02:2000-01-03,lat=0:60")
    run("netcdf", files[1:], target, **APPEND)
    assert_equal(climate.stored(target), maps(1, 5).sel(lat=slice(0, 60)))


def test_the_command_carries_over_how_h5ad_files_are_read(tmp_path, target):
    ids = [f"ENSG{number:011}" for number in range(60)]
    samples = donors("ab", var={"ids": ids}, obsm={"pca": np.ones((20, 2))})
    for data in samples:
        data.layers["spliced"] = data.X * 3
    files = [cells.save(data, tmp_path / f"D{n}_lung.h5ad") for n, data in enumerate(samples)]
    flags = ["--x", "layers/spliced", "--drop", "obsm", "--var-index", "ids"]
    run("h5ad", files[:1], target, *flags, "--from-name", "{donor}_lung.h5ad")
    assert run("h5ad", files, target, **APPEND)["files"] == 1
    atlas, expected = cells.stored(target), cells.concatenated(files).layers["spliced"]
    np.testing.assert_array_equal(cells.dense(atlas.X), cells.dense(expected))
    assert list(atlas.var_names) == ids
    assert list(atlas.obs["donor"]) == ["D0"] * 20 + ["D1"] * 20
    assert not atlas.obsm and "spliced" not in atlas.layers


def test_the_command_refuses_another_renaming(tmp_path, target):
    files = climate.series(tmp_path / "in", [3, 3], names=["tas", "pr"])
    run("netcdf", files[:1], target, "--rename", "tas=a,pr=b")
    refused = run("netcdf", files[1:], target, "--rename", "tas=b,pr=a", status=1, **APPEND)
    assert refused["error"] == "SchemaConflict" and "other-function" in refused["message"]
    assert_equal(climate.stored(target), maps(0, 3, ["tas", "pr"]).rename(tas="a", pr="b"))


def test_the_command_never_runs_a_function_that_only_the_store_names(files, target, monkeypatch):
    monkeypatch.chdir(folder := files[0].parent)
    (folder / "steps.py").write_text("open('imported', 'w').close()\ndef cool(ds): return ds - 273")
    run("netcdf", files[:1], target, "--apply", "steps:cool")
    (folder / "imported").unlink()
    refused = run("netcdf", files, target, status=1, **APPEND)
    assert refused["error"] == "SchemaConflict" and "other-function" in refused["message"]
    assert not (folder / "imported").exists()
    run("netcdf", files, target, "--apply", "steps:cool", **APPEND)
    assert_equal(climate.stored(target), celsius(maps(0, 6)))


# Changes that no version or date shows


@pytest.fixture
def machines(tmp_path):
    """Each job takes the next, so that none finds the copies that an earlier one staged."""
    return ({"staging_dir": str(tmp_path / f"machine{number}")} for number in itertools.count())


def test_a_cache_does_not_give_last_weeks_values(tmp_path, server, machines):
    server.etag = server.modified = False
    for week, expected in enumerate([maps(), warmer(maps())]):
        url = server.url(climate.save(expected, tmp_path / "latest.nc"))
        target = tmp_path / f"week{week}.zarr"
        convert([url], target, cache=str(tmp_path / "cache"), **next(machines))
        assert_equal(climate.stored(target), expected)


def test_a_cache_does_not_give_last_weeks_cells(tmp_path, server, machines):
    server.etag = server.modified = False
    for week, data in enumerate(donors("ab", layout="dense")):
        file, target = cells.save(data, tmp_path / "latest.h5ad"), tmp_path / f"week{week}.zarr"
        serial.h5ad([server.url(file)], target, cache=str(tmp_path / "cache"), **next(machines))
        assert_holds_cells(target, [file])


@pytest.mark.parametrize("cached", [False, True], ids=["direct", "cached"])
def test_an_update_sees_a_change_on_a_server_without_versions(
    tmp_path, files, target, server, machines, cached
):
    server.etag = server.modified = False
    options = UPDATE | {"cache": str(tmp_path / "cache") if cached else None}
    convert(server.urls(files), target, **options, **next(machines))
    climate.save(reissue := warmer(maps(3, 3)), files[1])
    assert convert(server.urls(files), target, **options, **next(machines)).files == 1
    assert_equal(stored(target), xr.concat([maps(0, 3), reissue], "time"))


def overwrite_unseen(file, other):
    """The file gets the other's bytes, and keeps its inode, its size and its modification time."""
    before = file.stat()
    assert other.stat().st_size == before.st_size
    file.write_bytes(other.read_bytes())
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("changed", [0, 1])
def test_a_file_of_equal_size_and_time_is_refused_by_append_and_taken_by_update(
    tmp_path, files, target, changed
):
    convert(files, target, **UPDATE)
    reissue = warmer(maps(3 * changed, 3))
    overwrite_unseen(files[changed], climate.save(reissue, tmp_path / "reissue.nc"))
    assert files[changed].name in refusal(files, target, icechunk=True, **APPEND)
    assert convert(files, target, **UPDATE).files == 1
    assert_equal(stored(target), reissue.combine_first(maps(0, 6)))


def test_a_changed_zarr_source_is_refused_by_append_and_taken_by_update(tmp_path, target):
    source = tmp_path / "source.zarr"

    def copy(if_exists):
        elements = [("maps", xr.open_zarr(source))]
        return serial.datasets(elements, target, icechunk=True, if_exists=if_exists)

    maps(0, 6).chunk(time=2).to_zarr(source, zarr_format=2)
    copy("update")
    assert copy("update").files == 0
    reissue = warmer(maps(4, 2))
    reissue.drop_vars(["time", "lat", "lon"]).to_zarr(source, region={"time": slice(4, 6)})
    with pytest.raises(SchemaConflict):
        copy("append")
    assert_equal(stored(target), maps(0, 6))
    copy("update")
    assert_equal(stored(target), reissue.combine_first(maps(0, 6)))


@ADDING
def test_a_file_that_only_grew_is_appended(files, target, adding):
    convert(files, target, **adding)
    climate.save(maps(3, 5), files[1])
    assert convert(files, target, **adding).files == 1
    assert_equal(stored(target, adding), maps(0, 8))


def test_a_file_that_grew_and_changed_is_refused_by_append(files, target):
    convert(files, target)
    grown = maps(3, 5)
    grown.tas[1, 2, 3] += 1
    climate.save(grown, files[1])
    assert files[1].name in refusal(files, target, **APPEND)


@pytest.mark.parametrize("name", ["corrected.h5ad", "first.h5ad"], ids=["new", "unseen"])
def test_a_corrected_h5ad_file_is_refused_and_not_skipped(tmp_path, target, name):
    """Three values differ in a file of 8 MB, so a sample of its bytes would hardly meet them."""
    data = cells.sample("a", 2000, MANY_GENES, "dense")
    first = cells.save(data, tmp_path / "first.h5ad")
    stack([first], target)
    corrected = data.copy()
    corrected.X[777, 500:503] += 1
    file = cells.save(corrected, tmp_path / "corrected.h5ad")
    if name == first.name:
        overwrite_unseen(first, file)
    with pytest.raises(SchemaConflict, match=name):
        stack([tmp_path / name], target, **APPEND)
    np.testing.assert_array_equal(cells.stored(target).X, data.X)


# An update is judged like a fresh job


def test_a_finished_month_keeps_its_mean_after_its_first_days_have_left(tmp_path, target):
    def update(files):
        opened = serial.Pipeline().create(list(map(str, files))) | beam_io.OpenNetCDF()
        months = opened | beam_io.Rechunk({"time": "MS"}, partial="keep")
        means = months | beam_io.Apply(lambda ds: ds.resample(time="MS").mean())
        serial.Run(means, beam_io.WriteToZarr(target, **UPDATE)).finish()

    # The second file begins on 31 January, and the third reaches into March.
    files = climate.series(tmp_path / "in", [30, 4, 30])
    update(files[:2])
    update(files[1:])
    assert_equal(stored(target), maps(0, 64).resample(time="MS").mean())


def assert_refused_as_by_a_fresh_job(files, target, cause):
    with pytest.raises(SchemaConflict, match=cause):
        convert(files, target.with_name("fresh.zarr"))
    assert cause in refusal(files, target, **UPDATE)


def test_one_final_variable_does_not_relabel_a_preliminary_one(tmp_path, target):
    def issue(name, status):
        dataset = maps(0, 3, [name]).assign_coords(status=("time", [status] * 3))
        dataset = warmer(dataset) if status == "final" else dataset
        climate.save(dataset, tmp_path / f"{name}.nc")
        return dataset

    issue("tas", "preliminary"), issue("pr", "preliminary")
    files = [tmp_path / "pr.nc", tmp_path / "tas.nc"]
    convert(files, target, **UPDATE)
    final = issue("tas", "final")
    assert_refused_as_by_a_fresh_job(files, target, "'status'")
    final = final.merge(issue("pr", "final"), compat="equals")
    convert(files, target, **UPDATE)
    assert_equal(stored(target), final)


def test_a_backup_in_the_folder_does_not_overwrite_the_good_steps(files, target):
    convert(files, target, **UPDATE)
    backup = climate.save(warmer(maps(0, 3)), files[0].with_stem("f0_backup"))
    assert_refused_as_by_a_fresh_job([*files, backup], target, "overlap")


@pytest.fixture
def final(files, target):
    """A file that takes over from the second one, which the store has as preliminary."""
    convert(files, target, **UPDATE)
    return climate.save(warmer(maps(3, 4)), files[1].with_stem("f2"))


def test_a_final_file_needs_overlap_while_the_preliminary_one_is_listed(files, final, target):
    assert_refused_as_by_a_fresh_job([*files, final], target, "overlap")
    convert([*files, final], target, overlap="last", **UPDATE)
    assert_equal(stored(target), xr.concat([maps(0, 3), climate.read(final)], "time"))


def test_a_final_file_takes_over_once_the_preliminary_one_has_left(files, final, target):
    convert([files[0], final], target, **UPDATE)
    assert_equal(stored(target), xr.concat([maps(0, 3), climate.read(final)], "time"))


@pytest.mark.parametrize("function", [None, celsius], ids=["copy", "computed"])
def test_an_update_with_nothing_to_do_commits_nothing_and_reads_at_most_one_source(
    tmp_path, target, server, machines, function
):
    files = climate.series(tmp_path / "in", [8] * 3, **LARGE)

    def update():
        """Gives the files of which more than a header was sent."""
        server.requests.clear()
        convert(server.urls(files), target, function, **UPDATE, **next(machines))
        sent = {file: sum(get.sent for get in server.gets(f"in/{file.name}")) for file in files}
        return [file for file in files if sent[file] > file.stat().st_size / 10]

    assert update() == files
    assert len(update()) <= 1
    assert len(repositories.commits(target)) == 1
