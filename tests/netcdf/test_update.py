"""if_exists="update": a repository that one command keeps current, as its archive changes."""

import itertools
import json
import os

import numpy as np
import pytest
import xarray as xr

import beam_io
from beam_io import InvalidArgument, SchemaConflict, TargetConflict
from beam_io.cli.main import main
from beam_io.limits import LIMITS
from beam_io.netcdf.read.lazy_variables import FileVariable
from tests.support import climate, command, repositories, serial
from tests.support.climate import assert_equal, maps

pytestmark = pytest.mark.slow

BOTH = ("tas", "pr")


def issue(start, steps, version=0, names=("tas",), **options):
    with xr.set_options(keep_attrs=True):
        return maps(start, steps, names, **options) + 1000 * version


def overlaid(*datasets):
    """Each dataset's values in place of those before it."""
    result = datasets[0]
    for dataset in datasets[1:]:
        result = dataset.combine_first(result)
    return result


class Archive:
    def __init__(self, folder, target):
        self.folder, self.target, self._clock = folder, target, itertools.count(10**9)

    def put(self, name, dataset, **encoding):
        path = climate.save(dataset, self.folder / f"{name}.nc", **encoding)
        os.utime(path, (now := next(self._clock), now))
        return dataset

    def remove(self, name):
        (self.folder / f"{name}.nc").unlink()

    def update(self, **options):
        options = {"icechunk": True, "if_exists": "update", "chunks": {"time": 4}} | options
        return serial.netcdf(sorted(self.folder.glob("*.nc")), self.target, **options)

    def refusal(self, **options):
        before = self.commits
        with pytest.raises(SchemaConflict) as error:
            self.update(**options)
        assert self.commits == before
        return str(error.value)

    def holds(self, *datasets):
        assert_equal(repositories.dataset(self.target), overlaid(*datasets))

    def is_current(self, **options):
        before = self.commits
        return self.update(**options).files == 0 and self.commits == before

    @property
    def commits(self):
        return [commit.id for commit in repositories.commits(self.target)]


@pytest.fixture
def archive(tmp_path, target):
    return Archive(tmp_path / "archive", target)


def test_one_commit_overwrites_and_appends_and_reads_and_writes_no_more(archive, monkeypatch):
    first = [archive.put(f"f{i}", issue(5 * i, 5)) for i in range(5)]
    created = archive.update()
    changes = [archive.put(f"f{i}", issue(5 * i, 5, version=1)) for i in (0, 3, 5)]
    read, read_into = set(), FileVariable.read_into

    def watched(self, outs):
        read.add(os.path.basename(self.source.name))
        read_into(self, outs)

    monkeypatch.setattr(FileVariable, "read_into", watched)
    result = archive.update()
    archive.holds(*first, *changes)
    assert archive.commits == [result.snapshot, created.snapshot]
    assert_equal(repositories.dataset(archive.target, created.snapshot), overlaid(*first))
    assert read == {"f0.nc", "f3.nc", "f5.nc"}
    changed = repositories.repository(archive.target).diff(
        from_snapshot_id=created.snapshot, to_snapshot_id=result.snapshot
    )
    assert sorted(index[0] for index in changed.updated_chunks["/tas"]) == [0, 1, 3, 4, 6, 7]
    assert changed.updated_chunks.keys() == {"/tas", "/time"}
    assert "Overwrites 10 steps (2000-01-01 to 2000-01-20)" in " ".join(result.notes)
    assert archive.is_current()
    assert main(["verify", str(archive.target)]) == 0


def test_an_unchanged_remote_file_is_not_downloaded(archive, server):
    def update():
        urls = server.urls(sorted(archive.folder.glob("*.nc")))
        serial.netcdf(urls, archive.target, icechunk=True, if_exists="update")

    large = {"ny": 500, "nx": 1000}
    first, _ = archive.put("a", issue(0, 4, **large)), archive.put("b", issue(4, 1, **large))
    update()
    reissue = archive.put("b", issue(4, 1, version=1, **large))
    server.requests.clear()
    update()
    archive.holds(first, reissue)
    assert sum(request.sent for request in server.gets("archive/a.nc")) < first.nbytes / 10


def test_final_files_displace_a_listed_preliminary_one_with_overlap(archive):
    old, early = archive.put("a", issue(0, 3)), archive.put("prelim", issue(3, 6, version=1))
    archive.update()
    final = archive.put("final", issue(3, 3, version=2))
    assert "Files overlap along 'time'" in archive.refusal()
    archive.update(overlap="first")
    archive.holds(old, early, final)
    assert archive.is_current(overlap="first")

    grown = archive.put("prelim", issue(3, 8, version=3))
    assert "Left out 3 overlapping steps" in " ".join(archive.update(overlap="first").notes)
    archive.holds(old, grown, final)

    # It loses its start in the very run that brings the next final file.
    cut, next_final = archive.put("prelim", issue(7, 4, 4)), archive.put("final2", issue(6, 3, 5))
    archive.update(overlap="first")
    archive.holds(old, cut, final, next_final)
    archive.remove("prelim")
    assert archive.is_current()


def test_a_reissue_that_loses_every_step_is_weighed_only_once(archive):
    archive.put("prelim", issue(0, 3))
    archive.update()
    final = archive.put("final", issue(0, 3, version=1))
    archive.update(overlap="first")
    archive.put("prelim", issue(0, 3, version=2))
    assert archive.update(overlap="first").chunks == 0
    archive.holds(final)
    assert archive.is_current(overlap="first")


def test_a_final_file_that_was_off_the_list_for_a_while_takes_its_steps_back(archive):
    archive.put("prelim", issue(0, 3))
    archive.update()
    final, path = archive.put("final", issue(0, 3, version=1)), archive.folder / "final.nc"
    archive.update(overlap="first")
    path.rename(away := path.with_suffix(".away"))
    reissue = archive.put("prelim", issue(0, 3, version=2))
    archive.update(overlap="first")
    archive.holds(reissue)
    away.rename(path)
    archive.update(overlap="first")
    archive.holds(final)


def test_another_overlap_gives_the_shared_steps_to_the_other_file(archive):
    first, second = archive.put("a", issue(0, 4)), archive.put("b", issue(2, 4, version=1))
    archive.update(overlap="first")
    assert "with other values of 'tas'" in archive.refusal(overlap="last", if_exists="append")
    archive.update(overlap="last")
    archive.holds(first, second)
    assert archive.is_current(overlap="last")


def test_the_mean_of_the_current_month_follows_its_days(archive):
    def update():
        files = serial.Pipeline().create(sorted(map(str, archive.folder.glob("*.nc"))))
        months = files | beam_io.OpenNetCDF() | beam_io.Rechunk({"time": "MS"}, partial="keep")
        means = months | beam_io.Apply(lambda ds: ds.resample(time="MS").mean())
        (result,) = means | beam_io.WriteToZarr(archive.target, icechunk=True, if_exists="update")
        return result

    days = [archive.put("a", issue(0, 31)), archive.put("b", issue(31, 2))]
    update()
    days.append(archive.put("c", issue(33, 2)))
    assert update().files == 1
    archive.holds(overlaid(*days).resample(time="MS").mean())


def test_periods_that_count_from_another_first_file_are_refused(archive):
    def append():
        files = serial.Pipeline().create(sorted(map(str, archive.folder.glob("*.nc"))))
        periods = files | beam_io.OpenNetCDF() | beam_io.Rechunk({"time": "4D"}, partial="drop")
        means = periods | beam_io.Apply(lambda ds: ds.resample(time="4D").mean())
        return list(means | beam_io.WriteToZarr(archive.target, if_exists="append"))

    days = [archive.put(f"f{day}", issue(day, 2)) for day in (0, 2)]
    append()
    days += [archive.put(f"f{day}", issue(day, 2)) for day in (4, 6)]
    archive.remove("f0")
    with pytest.raises(SchemaConflict, match="2000-01-03 is out of phase"):
        append()
    archive.remove("f2")
    append()
    assert_equal(climate.stored(archive.target), overlaid(*days).resample(time="4D").mean())


def test_a_file_may_go_back_to_the_very_version_that_it_had(archive):
    original, path = archive.put("a", issue(0, 3)), archive.folder / "a.nc"
    archive.update()
    path.rename(kept := path.with_suffix(".kept"))
    archive.put("a", issue(0, 3, version=1))
    archive.update()
    kept.replace(path)
    archive.update()
    archive.holds(original)


def test_a_window_that_moves_on_leaves_its_past_in_the_store(archive):
    windows = []
    for version, start in enumerate((0, 2, 6)):
        windows.append(archive.put("latest", issue(start, 4, version)))
        archive.update()
    archive.holds(*windows)


@pytest.mark.parametrize(
    ("reissue", "lost"),
    [
        (issue(0, 2, 1, BOTH), "'pr', 'tas' for 2 steps (2000-01-03 to 2000-01-04)"),
        (issue(0, 5, 1, BOTH).drop_isel(time=1), "'pr', 'tas' for 1 step (2000-01-02)"),
        (issue(0, 4, 1), "'pr' for 4 steps"),
    ],
    ids=["shorter", "with a hole", "without a variable"],
)
def test_a_reissue_that_withdraws_values_is_refused(archive, reissue, lost):
    archive.put("a", issue(0, 4, names=BOTH))
    archive.update()
    archive.put("a", reissue)
    message = archive.refusal(missing="fill")
    assert f"a.nc no longer gives {lost}" in message
    assert 'if_exists="replace"' in message


def test_a_reissue_without_any_step_is_refused(archive):
    archive.put("a", issue(0, 3))
    archive.update()
    archive.put("a", issue(0, 0))
    assert "a.nc no longer gives 'tas' for 3 steps" in archive.refusal()


def test_steps_in_a_gap_or_before_the_first_are_refused_unless_gaps_are_filled(archive):
    archive.put("b", issue(2, 2)), archive.put("d", issue(6, 2))
    archive.update(gaps="warn")
    archive.put("a", issue(0, 2)), archive.put("c", issue(4, 2))
    message = archive.refusal()
    assert "would have to insert 2 steps (2000-01-01 to 2000-01-02) of" in message
    assert "c.nc" in message and 'if_exists="replace"' in message and 'gaps="fill"' in message
    archive.update(gaps="fill")
    archive.holds(issue(0, 8))


def test_a_file_that_grows_into_its_neighbour_needs_a_choice(archive):
    archive.put("a", issue(0, 3))
    second = archive.put("b", issue(3, 3))
    archive.update()
    longer = archive.put("a", issue(0, 4, version=1))
    assert "Files overlap along 'time'" in archive.refusal()
    archive.update(overlap="last")
    archive.holds(longer, second)


def test_overlap_first_gives_the_store_that_one_job_would(archive):
    first = archive.put("a", issue(0, 4))
    archive.update(overlap="first")
    second = archive.put("b", issue(3, 4, version=1))
    archive.update(overlap="first")
    archive.holds(second, first)


def test_a_reissue_of_which_an_append_took_only_the_end_is_not_current(archive):
    first = archive.put("a", issue(0, 3))
    archive.update()
    grown = archive.put("a", issue(0, 5, version=1))
    assert "revised-steps" in archive.refusal(if_exists="append", overlap="first")
    archive.update(if_exists="append", accept="revised-steps")
    archive.holds(grown, first)
    assert archive.update(if_exists="append", accept="revised-steps").chunks == 0
    archive.update()
    archive.holds(grown)
    assert archive.is_current()


def test_a_file_under_another_dask_graph_is_known_by_its_values(archive):
    def append(size):
        options = {"if_exists": "append", "icechunk": False, "concat_dim": "time"}
        return archive.update(step=lambda ds: ds.chunk(time=size), **options).files

    first = archive.put("a", issue(0, 2).drop_vars("time"))
    append(2)
    second = archive.put("b", issue(2, 2).drop_vars("time"))
    assert (append(2), append(1)) == (1, 0)
    assert_equal(climate.stored(archive.target), xr.concat([first, second], "time"))


def test_each_variable_may_have_its_own_files(archive):
    first = [archive.put(f"{name}0", issue(0, 3, names=[name])) for name in BOTH]
    options = {"encoding": {"pr": {"dtype": "f4"}}}
    archive.update(**options)
    longer = archive.put("tas0", issue(0, 5, version=1))
    assert "'pr' is absent from" in archive.refusal(**options)
    archive.update(missing="fill", **options)
    archive.holds(*first, longer)
    late = archive.put("pr1", issue(3, 2, 2, ["pr"]))
    archive.update(**options)
    archive.holds(*first, longer, late)


def test_a_patch_of_one_variable_takes_no_steps_from_the_others(archive):
    whole = archive.put("a", issue(0, 4, names=BOTH))
    archive.update()
    patch = archive.put("patch", issue(1, 2, version=1))
    assert "Files overlap along 'time'" in archive.refusal()
    assert "a.nc no longer gives 'pr' for 2 steps" in archive.refusal(overlap="last")
    archive.remove("a")
    archive.update()
    archive.holds(whole, patch)


def test_a_reissue_takes_the_stores_encoding_or_is_refused(archive):
    packing = {"dtype": "i2", "scale_factor": 0.125, "add_offset": 250.0, "_FillValue": -999}
    archive.put("a", issue(0, 3), tas=packing)
    archive.update()
    hours = {"units": "hours since 1900-01-01", "dtype": "i4"}
    other = archive.put("a", issue(0, 4, 1), tas=packing | {"add_offset": 1000.0}, time=hours)
    archive.update()
    archive.holds(other)
    archive.put("a", issue(0, 4, version=9))
    assert "cannot hold" in archive.refusal()
    archive.put("a", other.assign(tas=other.tas.assign_attrs(units="degC")))
    assert "'tas' has units" in archive.refusal()


def test_times_that_a_float_cannot_hold_exactly_are_found_again(archive):
    days = {"units": "days since 1800-01-01", "dtype": "f8"}
    archive.put("a", issue(0, 7, freq="7min"), time=days)
    archive.update()
    before = repositories.dataset(archive.target).time.values
    seconds = {"units": "seconds since 2000-01-01", "dtype": "i4"}
    reissue = archive.put("a", issue(0, 7, version=1, freq="7min"), time=seconds)
    assert (before != reissue.time.values).any()
    archive.update()
    archive.holds(reissue.assign_coords(time=before))


def test_a_static_variable_may_be_reissued_but_not_changed(archive):
    height = maps(0, 1).tas.isel(time=0, drop=True).to_dataset(name="height")
    steps = archive.put("a", issue(0, 3))
    archive.put("height", height)
    archive.update()
    archive.put("height", height)
    archive.update()
    archive.holds(steps.merge(height))
    archive.put("height", height + 1)
    assert "one value of 'height' for all steps" in archive.refusal()


def test_without_a_coordinate_new_files_are_added_and_changed_ones_refused(archive):
    first = archive.put("a", issue(0, 3).drop_vars("time"))
    archive.update(concat_dim="time")
    second = archive.put("b", issue(3, 3).drop_vars("time"))
    archive.update()
    archive.holds(xr.concat([first, second], "time"))
    archive.put("a", first + 1)
    assert "No rising or falling coordinate along 'time' tells which" in archive.refusal()


@pytest.mark.parametrize("kind", ["scalar", "auxiliary", "falling"])
def test_steps_are_found_by_any_coordinate_that_orders_files(archive, kind):
    def step(at, version):
        dataset = issue(2 * at, 2, version)
        if kind == "falling":
            return dataset.assign_coords(time=[-2.0 * at, -2.0 * at - 1])
        return dataset.isel(time=0) if kind == "scalar" else dataset.rename_vars(time="valid_time")

    def put(at, version):
        dataset = step(at, version)
        return archive.put(f"f{at}", dataset.drop_indexes("valid_time", errors="ignore"))

    first, _ = put(0, 0), put(1, 0)
    archive.update(concat_dim="time")
    expected = xr.concat([first, put(1, 1), put(2, 0)], "time")
    archive.update(concat_dim="time")
    np.testing.assert_array_equal(repositories.dataset(archive.target).tas, expected.tas)


def test_groups_bounds_and_labels_are_overwritten_in_any_calendar(archive):
    def put(name, start, steps, version):
        edges = xr.date_range("2000-02-27", periods=start + steps + 1, calendar="360_day")[start:]
        dataset = issue(start, steps, version).assign_coords(
            time=("time", edges[:-1], {"bounds": "bounds"}), expver=("time", [name] * steps)
        )
        dataset["bounds"] = ("time", "nv"), np.stack([edges[:-1], edges[1:]], 1)
        archive.put(name, dataset, time={"units": f"days since {1990 + version}-01-01"})
        inner = issue(start, steps, version, ["pr"])
        inner.to_netcdf(archive.folder / f"{name}.nc", mode="a", group="inner")
        return dataset, inner

    first, _ = put("a", 0, 3, 0), put("prelim", 3, 3, 1)
    archive.update()
    final = put("final", 3, 5, 2)
    archive.remove("prelim")
    archive.update()
    for group, *parts in zip((None, "inner"), first, final, strict=True):
        assert_equal(repositories.dataset(archive.target, group=group), xr.concat(parts, "time"))


def test_update_is_refused_where_it_cannot_be_one_commit(archive, target):
    archive.put("a", issue(0, 3))
    with pytest.raises(InvalidArgument, match="icechunk=True"):
        archive.update(icechunk=False)
    assert not target.exists()
    archive.update(icechunk=False, if_exists="fail")
    with pytest.raises(TargetConflict, match=r"(?s)is plain Zarr.*--icechunk"):
        archive.update(icechunk=False)
    with pytest.raises(InvalidArgument, match=r'(?s)is for netCDF.*"replace"'):
        beam_io.WriteToAnnDataZarr(target, if_exists="update", icechunk=True)


def test_the_command_finds_the_repository_and_updates_it(archive):
    archive.put("a", issue(0, 3))
    created = archive.update()
    grown = archive.put("a", issue(0, 5, version=1))
    flags = ["--target", archive.target, "--if-exists", "update", "--json", "--workers", 1]
    result = json.loads(command.beam_io("netcdf", archive.folder / "*.nc", *flags).out)
    assert archive.commits == [result["snapshot"], created.snapshot]
    archive.holds(grown)


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_any_sequence_of_updates_gives_what_xarray_does(archive, monkeypatch, seed):
    """Files are reissued, grow, arrive and are overridden, under any chunks and either route."""
    random = np.random.default_rng(seed)
    chunks = {"time": int(random.integers(1, 9)), "lat": int(random.integers(1, 4))}
    options = {"chunks": chunks, "overlap": "last"}
    if seed % 3:
        options["shards"] = chunks | {"time": chunks["time"] * int(random.integers(2, 4))}
    if seed % 2:
        monkeypatch.setattr(LIMITS, "max_rereads", 0)
        monkeypatch.setattr(LIMITS, "slab_bytes", int(random.integers(1, 12)) * 48)
        monkeypatch.setattr(LIMITS, "tile_bytes", 0)
    else:
        monkeypatch.setattr(LIMITS, "min_tasks", 1)
    files, versions, end = {}, itertools.count(), 0

    def put(name, start, steps):
        dataset = issue(start, steps, next(versions), BOTH)
        dataset["label"] = "time", [f"{name} {value}" for value in dataset.tas.values[:, 0, 0]]
        archive.put(name, dataset, tas={"chunksizes": (1, 3, 4)})
        files[name] = start, steps, dataset

    for turn in range(4):
        for name, (start, steps, _) in list(files.items()):
            if random.random() < 0.35:
                grows = int(random.integers(3)) if start + steps == end else 0
                put(name, start, steps + grows)
                end += grows
        if turn and random.random() < 0.7:
            start = int(random.integers(end))
            put(f"patch{turn}", start, int(random.integers(1, min(end - start, 6) + 1)))
        for number in range(random.integers(3) if turn else 5):
            put(f"f{turn}{number}", end, steps := int(random.integers(1, 6)))
            end += steps
        archive.update(**options)
        ordered = sorted(files, key=lambda name: (files[name][0], name))
        everything = xr.concat([files[name][2] for name in ordered], "time")
        archive.holds(everything.drop_duplicates("time", keep="last").sortby("time"))
    assert archive.is_current(**options)
    assert main(["verify", str(archive.target)]) == 0


def labelled(dataset, **attrs):
    return dataset.assign(tas=dataset.tas.assign_attrs(attrs)).assign_attrs(attrs)


def labels(archive):
    stored = repositories.dataset(archive.target)
    own = {key: value for key, value in stored.tas.attrs.items() if key not in maps().tas.attrs}
    assert own == stored.attrs
    return own


def test_attributes_follow_the_reissues_while_all_files_are_listed(archive):
    for start in (0, 3):
        archive.put(f"f{start}", labelled(maps(start), status="draft", warning="do not cite"))
    archive.update()
    archive.put("f0", labelled(maps(0) + 1, status="final", doi="10.1/x"))
    archive.update()
    assert labels(archive) == {"warning": "do not cite", "doi": "10.1/x"}
    archive.put("f3", labelled(maps(3), status="final"))
    archive.update()
    assert labels(archive) == {"status": "final", "doi": "10.1/x"}
    for start in (0, 3):
        archive.put(f"f{start}", labelled(maps(start), status="draft"))
    archive.update()
    assert labels(archive) == {"status": "draft"}
    assert archive.is_current()


def test_listed_files_do_not_relabel_the_steps_of_one_that_has_left(archive):
    archive.put("a", labelled(maps(0), status="draft", warning="do not cite"))
    archive.update()
    archive.remove("a")
    for start in (3, 6):
        archive.put(f"f{start}", labelled(maps(start), status="final"))
        archive.update()
        assert labels(archive) == {"warning": "do not cite"}


@pytest.mark.parametrize("icechunk", [True, False])
def test_attrs_are_set_though_no_file_has_changed(archive, icechunk):
    dataset, options = archive.put("a", maps()), {"icechunk": icechunk, "if_exists": "append"}
    for version in (1, 2):
        archive.update(attrs={"version": version}, **options)
    stored = (repositories.dataset if icechunk else climate.stored)(archive.target)
    assert_equal(stored, dataset)
    assert stored.attrs == {"version": 2}
    assert not icechunk or archive.is_current(attrs={"version": 2})
    later = archive.put("b", maps(3))
    archive.update(**options)
    stored = (repositories.dataset if icechunk else climate.stored)(archive.target)
    assert_equal(stored, overlaid(dataset, later))


def test_a_resume_does_not_take_a_withdrawn_variable_for_stored(archive):
    options = {"if_exists": "resume", "missing": "fill"}
    archive.put("a", maps(0, names=("tas", "pr")))
    both = archive.put("b", maps(3, names=("tas", "pr")))
    archive.update(**options)
    archive.put("b", both)
    archive.update(**options)
    assert len(archive.commits) == 1
    archive.put("b", both.drop_vars("pr"))
    with pytest.raises(TargetConflict, match="are changed"):
        archive.update(**options)


def test_a_touched_file_withdraws_no_steps_that_it_never_had(archive):
    daily, sparse = archive.put("a", maps(0, 5)), maps(0, 5, ("pr",)).isel(time=[0, 2, 4])
    for _ in range(2):
        archive.put("b", sparse)
        archive.update(missing="fill")
    archive.holds(daily, sparse)
    archive.put("b", sparse.isel(time=[0, 2]))
    assert "no longer gives 'pr'" in archive.refusal(missing="fill")
