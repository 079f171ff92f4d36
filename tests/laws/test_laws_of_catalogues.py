"""The three laws, for a job that writes several stores: each is as if it had a job of its own."""

import itertools
import random

import numpy as np
import pytest
import xarray as xr

import beam_io
from tests.support import cells, climate, slow
from tests.support.catalogues import Catalogue, finish
from tests.support.formats import Archive

SEEDS = [0, *map(slow, range(1, 8))]


def invent(kind, folder, choose):
    """Each model has its own length, grid or genes, and its own cuts into files."""
    archives, wholes = {}, {}
    for number, model in enumerate(
        choose.sample(["a", "b", "a-1", "é", "0"], choose.randint(2, 4))
    ):
        size = 2 * choose.randint(2, 6)
        edges = [0, *sorted(choose.sample(range(1, size), choose.randint(0, 3))), size]
        if kind == "netcdf":
            whole = climate.maps(2 * number, size, nx=choose.randint(1, 4)) + 100 * number
            parts = [whole.isel(time=slice(*own)) for own in itertools.pairwise(edges)]
        else:
            whole = cells.sample("c", size, "ABCDEF"[number:], obs={"n": np.arange(size) + number})
            parts = [whole[slice(*own)].copy() for own in itertools.pairwise(edges)]
        save, suffix = (climate.save, "nc") if kind == "netcdf" else (cells.save, "h5ad")
        (folder / "in").mkdir(exist_ok=True)
        files = [save(part, folder / f"in/{model}_{at}.{suffix}") for at, part in enumerate(parts)]
        archives[model], wholes[model] = Archive(kind, files), whole
    return Catalogue(kind, folder, archives), wholes


def run(catalogue, files, choose, **options):
    """Returns the error's text, if any store fails."""
    try:
        catalogue.write(choose.sample(files, len(files)), **options)
    except beam_io.BeamIOError as error:
        return str(error)
    return ""


@pytest.mark.parametrize("seed", SEEDS)
def test_every_value_is_in_its_own_store_or_that_store_is_named_as_failed(kind, tmp_path, seed):
    choose = random.Random(f"first {seed}")
    catalogue, _ = invent(kind, tmp_path, choose)
    spoilt = choose.sample(list(catalogue.archives), choose.randint(0, 2))
    for model in spoilt:
        file = choose.choice(catalogue.archives[model].files)
        cut = file.read_bytes()[: choose.randrange(file.stat().st_size // 2)]
        file.unlink() if choose.random() < 0.3 else file.write_bytes(cut)
    error = run(catalogue, catalogue.files, choose)
    for model in catalogue.archives:
        place = catalogue.out / f"{model}.zarr"
        assert (f"{place}\n" in error) == (model in spoilt)
        climate.assert_no_store(place) if model in spoilt else catalogue.assert_stored(model)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_step_gives_each_store_what_it_gives_on_that_archive_in_memory(kind, tmp_path, seed):
    catalogue, wholes = invent(kind, tmp_path, random.Random(f"second {seed}"))
    if kind == "netcdf":
        finish(catalogue.opened() | beam_io.Reduce("2D", "mean") | catalogue.writer())
    else:
        catalogue.write(qc=True)
    for model, whole in wholes.items():
        if kind == "netcdf":
            found = climate.stored(catalogue.out / f"{model}.zarr").tas.drop_vars("model")
            xr.testing.assert_allclose(found, whole.tas.resample(time="2D").mean())
        else:
            found = cells.stored(catalogue.out / f"{model}.zarr").var["total_counts"]
            np.testing.assert_allclose(found, cells.dense(whole.X).sum(0))


@pytest.mark.parametrize("seed", SEEDS)
def test_any_history_of_jobs_leaves_each_store_as_one_fresh_job_would(kind, tmp_path, seed):
    choose = random.Random(f"third {seed}")
    catalogue, _ = invent(kind, tmp_path, choose)
    icechunk = seed % 4 == 3
    mode = "update" if icechunk and kind == "netcdf" else "append"
    held = dict.fromkeys(catalogue.archives, 0)
    for _ in range(3):
        models = choose.sample(list(held), choose.randint(1, len(held)))
        archives = {model: catalogue.archives[model].files for model in models}
        listed = {
            m: own[: choose.randint(max(held[m], 1), len(own))] for m, own in archives.items()
        }
        files = [file for own in listed.values() for file in own]
        if_exists, late = choose.choice([mode, mode, "replace", "fail"]), choose.choice([*held, ""])
        files += [tmp_path / f"in/{late}_late{files[0].suffix}"] if late else []
        error = run(catalogue, files, choose, if_exists=if_exists, icechunk=icechunk)
        for model, own in listed.items():
            fails = model == late or (if_exists == "fail" and held[model] > 0)
            assert (f"{catalogue.out}/{model}.zarr\n" in error) == fails, error
            held[model] = held[model] if fails else len(own)
        for model in (model for model in held if held[model]):
            own = catalogue.archives[model].files[: held[model]]
            catalogue.assert_stored(model, own, icechunk=icechunk)
