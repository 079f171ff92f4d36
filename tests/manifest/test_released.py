"""What earlier releases stored still opens, verifies and grows."""

import functools
import shutil

import anndata
import numpy as np
import pytest
import xarray as xr
from bs4 import BeautifulSoup

from beam_io import SchemaConflict
from beam_io.cli.main import main
from tests.support import ROOT, cells, climate, released, repositories, require, serial, slow
from tests.support import released_jobs as jobs
from tests.support.released_jobs import JOBS, LATER_JOBS, UNFINISHED


@pytest.fixture(scope="session")
def archive(tmp_path_factory):
    """The folder of an archive in tests/stores, which tests only read."""

    @functools.cache
    def folder_of(name):
        folder = tmp_path_factory.mktemp(name)
        shutil.unpack_archive(ROOT / f"tests/stores/{name}.tar.xz", folder, filter="data")
        return folder

    return folder_of


def assert_verifies(target):
    assert main(["verify", str(target)]) == 0


def assert_reports(target, folder, found):
    """`found` is the store as xarray or anndata reads it."""
    page = folder / "report.html"
    assert main(["report", str(target), "--output", str(page)]) == 0
    text = BeautifulSoup(page.read_text(), "html.parser").get_text(" ", strip=True)
    if isinstance(found, xr.Dataset):
        assert f" {found.sizes['time']} steps" in text
        assert set(found.data_vars) <= set(text.split())
    else:
        assert f" {found.n_obs:,} cells {found.n_vars:,} genes" in text


# Release f4bb478, whose manifests are of version 1.


@pytest.fixture
def unpacked(archive):
    return archive("version-1-jobs")


@pytest.fixture
def unpack(tmp_path, unpacked):
    return lambda name: shutil.copytree(unpacked / name, tmp_path / name)


def assert_holds(target, job, files):
    assert_verifies(target)
    step = released.FROM_FILES[job][1]
    if job.startswith("netcdf"):
        climate.assert_equal(climate.stored(target), step(climate.joined(files)))
        return
    samples = [cells.read(file) for file in files]
    samples = [data[1:] if step is released.filtered else step(data) for data in samples]
    atlas, expected = cells.stored(target), anndata.concat(samples, join="outer", pairwise=True)
    cells.assert_concatenation(atlas, expected)
    np.testing.assert_array_equal(atlas.var["total_counts"], cells.dense(expected.X).sum(axis=0))


@pytest.mark.parametrize("zarr_format", [3, slow(2)])
@pytest.mark.parametrize("job", released.FROM_FILES)
def test_an_append_skips_the_files_that_a_released_store_has(unpacked, unpack, job, zarr_format):
    files, target = released.sources(unpacked, job), unpack(f"{job}-{zarr_format}")
    assert_holds(target, job, files[:2])
    assert released.convert(job, files, target, if_exists="append").files == 1
    assert_holds(target, job, files)


def test_values_of_several_blocks_are_recognised(unpack):
    datasets = [(n, released.large_dataset(n)) for n in range(2)]
    target = unpack("netcdf-large")
    assert serial.datasets(datasets, target, if_exists="append").files == 1
    climate.assert_equal(climate.stored(target), xr.concat([d for _, d in datasets], "time"))

    samples = [(n, released.large_sample(n)) for n in range(2)]
    target = unpack("h5ad-large")
    assert serial.atlas(samples, target, if_exists="append").files == 1
    cells.assert_concatenation(cells.stored(target), anndata.concat([s for _, s in samples]))


def test_dask_backed_values_are_recognised(tmp_path):
    shutil.unpack_archive(ROOT / "tests/stores/version-1-dask.tar.xz", tmp_path, filter="data")
    datasets, target = [(n, released.dask_dataset(n)) for n in range(3)], tmp_path / "dask.zarr"
    for count in (2, 3):
        assert serial.datasets(datasets[:count], target, if_exists="append").files == 1
    climate.assert_equal(climate.stored(target), xr.concat([d for _, d in datasets], "time"))


@pytest.mark.parametrize("job", ["netcdf-staged", "h5ad-staged"])
def test_resuming_a_finished_store_changes_nothing(unpacked, unpack, job):
    before = climate.contents(target := unpack(f"{job}-3"))
    result = released.convert(job, released.sources(unpacked, job)[:2], target, if_exists="resume")
    assert "The store was complete already." in result.notes
    assert climate.contents(target) == before


@pytest.mark.parametrize("job", ["netcdf-staged", "h5ad-staged"])
@pytest.mark.parametrize(("state", "if_exists"), [("begun", "resume"), ("appending", "append")])
def test_an_unfinished_job_is_finished(unpacked, unpack, job, state, if_exists):
    files, target = released.sources(unpacked, job), unpack(f"{job}-{state}")
    result = released.convert(job, files, target, if_exists=if_exists)
    assert any(note.startswith("Redone in full") for note in result.notes)
    assert_holds(target, job, files)
    assert not (target / ".beam_io").exists()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["version-1", "version-1-jobs", "version-1-dask"])
def test_every_finished_store_of_the_first_release_verifies_and_is_reported(
    archive, tmp_path, name
):
    others = ("sources", "-begun", "-appending", ".scratch")
    stores = [path for path in archive(name).iterdir() if not path.name.endswith(others)]
    assert stores
    for store in stores:
        assert_verifies(store)
        read = cells.stored if store.name.startswith("h5ad") else climate.stored
        assert_reports(store, tmp_path, read(store))


# Releases dfb2ebd and 76f51fd, whose manifests are of version 2.

ALL_JOBS = JOBS | LATER_JOBS
QUICK = {"maps", "maps-applied", "maps-updated", "disk-unordered", "references.json"}
QUICK |= {"atlas-shuffled", "later-maps", "maps-session", "maps-begun", "atlas-growing"}


def cases(names):
    return [name if name in QUICK else slow(name) for name in names]


@pytest.fixture
def restore(archive, tmp_path, monkeypatch):
    """Gives a job, its four files, and a copy of its store, whose sources are where they were."""

    def restored(name):
        job = UNFINISHED[name][0] if name in UNFINISHED else ALL_JOBS[name]
        folder = archive("version-2-later" if name in LATER_JOBS else "version-2")
        if name.startswith("disk"):
            require(jobs.HERE.exists(), "Linux")
            monkeypatch.chdir(folder)
        store = folder / job.store(name)
        require(store.exists(), "a Python that the release ran on")
        released.published(files := job.files(folder))
        for kept in (store, *folder.glob(f"{store.name}.scratch")):
            (shutil.copytree if kept.is_dir() else shutil.copy)(kept, tmp_path / kept.name)
        return job, files, tmp_path / store.name

    return restored


def assert_whole(job, target, files):
    job.assert_holds(target, files)
    assert_verifies(target)


@pytest.mark.parametrize("name", cases(ALL_JOBS))
def test_a_store_equals_its_sources_and_verifies(restore, name):
    job, files, target = restore(name)
    assert_whole(job, target, files[: job.held])


@pytest.mark.parametrize("name", ["maps", *map(slow, sorted(ALL_JOBS.keys() - {"maps"}))])
def test_a_store_is_reported(restore, tmp_path, name):
    job, _, target = restore(name)
    assert_reports(target, tmp_path, job.read(target))


@pytest.mark.parametrize("name", cases(name for name, job in ALL_JOBS.items() if job.grows))
def test_a_store_takes_only_the_files_that_it_lacks(restore, name):
    job, files, target = restore(name)
    assert job.start(files[: job.held], target, if_exists=job.grows).finish().files == 0
    assert job.start(files, target, if_exists=job.grows).finish().files == len(files) - job.held
    assert_whole(job, target, files)
    assert job.start(files, target, if_exists=job.grows).finish().files == 0


@pytest.mark.slow
def test_an_update_overwrites_the_steps_of_a_reissued_file(restore):
    job, files, target = restore("maps-updated")
    before = repositories.commits(target)[0].id
    reissued = [files[0], files[1].parent / "issue-0" / files[1].name, files[2]]
    assert job.start(reissued, target, if_exists="update").finish().files == 1
    assert_whole(job, target, reissued)
    climate.assert_equal(repositories.dataset(target, before), climate.joined(files[:3]))


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, job in JOBS.items() if not job.grows])
def test_references_are_replaced_by_those_to_more_files(restore, name):
    job, files, target = restore(name)
    job.start(files, target, if_exists="replace").finish()
    assert_whole(job, target, files)


@pytest.mark.parametrize(
    "name",
    [
        "maps-session",
        slow("maps-applied-session"),
        slow("atlas-session"),
    ],
)
def test_an_append_takes_a_session_out_of_the_manifest(restore, name):
    def holders():
        stored = (path for path in target.rglob("*") if path.is_file())
        return [path.name for path in stored if jobs.SESSION.encode() in path.read_bytes()]

    job, files, target = restore(name)
    assert holders() == ["beam_io_manifest.json"]
    assert job.start(files[:3], target, if_exists="append").finish().files == 1
    assert holders() == []


@pytest.mark.parametrize("name", cases(UNFINISHED))
def test_a_job_that_stopped_before_its_commit_is_finished(restore, name):
    job, files, target = restore(name)
    job.start(files, target, if_exists=UNFINISHED[name][1]).finish()
    assert_whole(job, target, files)
    assert not [path for path in target.glob(".beam_io/**/*") if path.is_file()]


@pytest.mark.parametrize("name", ["maps", slow("atlas")])
def test_a_cache_serves_in_place_of_the_origin(archive, tmp_path, target, name):
    """The origin has zeros under each file's name, size and version."""
    job, folder = JOBS[name], archive("version-2")
    files = job.files(folder)[: job.held]
    for file in files:
        (tmp_path / file.name).write_bytes(bytes(file.stat().st_size))
    cache = shutil.copytree(folder / "cache", tmp_path / "cache")
    jobs.cached(job, cache).start([tmp_path / file.name for file in files], target).finish()
    assert_whole(job, target, files)


@pytest.mark.slow
def test_a_store_still_knows_the_scale_of_its_matrix(restore, tmp_path):
    job, files, target = restore("later-atlas")
    sample = cells.read(files[2])
    sample.X = sample.layers["logs"]
    logs = cells.save(sample, tmp_path / "logs.h5ad")
    with pytest.raises(SchemaConflict, match="mixed-scales"):
        job.start([logs], target, if_exists="append", accept=["not-counts"]).finish()
    assert_whole(job, target, files[:2])


@pytest.mark.slow
def test_a_store_still_knows_its_simulation(restore):
    job, files, target = restore("later-maps")
    with pytest.raises(SchemaConflict, match="spliced-members"):
        job.start([files[2].with_name("member_2.nc")], target, if_exists="append").finish()
    assert_whole(job, target, files[:2])


@pytest.mark.slow
def test_a_store_still_knows_which_attributes_came_from_its_files(restore, tmp_path):
    job, files, target = restore("later-maps")
    assert climate.stored(target).attrs["status"] == "final"
    new = climate.save(climate.read(files[2]).assign_attrs(status="draft"), tmp_path / "new.nc")
    job.start([new], target, if_exists="append", attrs=None).finish()
    attrs = climate.stored(target).attrs
    assert (attrs["title"], attrs.get("status")) == ("Set by the job", None)
