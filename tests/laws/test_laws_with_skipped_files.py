"""The three laws when some files are bad: a skipped file is one that was not listed."""

import random

import numpy as np
import pytest

import beam_io
from tests.support import cells, climate, repositories, serial, slow
from tests.support.spoiling import WAYS, convert, names, spoiled, start, waiting

FORMATS = ("NETCDF4", "NETCDF3_64BIT")


def archive(choose, folder, kind="netcdf"):
    lengths = [choose.randint(2, 4) for _ in range(choose.randint(4, 7))]
    if kind == "h5ad":
        return cells.save_all(map(cells.sample, "abcdefg", lengths), folder)
    starts = np.cumsum([0, *lengths])
    return [
        climate.save(climate.maps(starts[at], n), folder / f"f{at}.nc", choose.choice(FORMATS))
        for at, n in enumerate(lengths)
    ]


def some_of(choose, files, least=1):
    """Chooses some of the files to spoil, each with its way."""
    chosen = choose.sample(files, choose.randint(least, min(len(files) - 1, 3)))
    return {path: choose.choice(list(WAYS)) for path in sorted(chosen)}


@pytest.mark.parametrize("seed", [0, *map(slow, range(1, 8))])
def test_the_store_is_what_a_reader_makes_of_the_other_files(kind, seed, tmp_path, server, target):
    choose = random.Random(seed)
    files = archive(choose, tmp_path / "in", kind)
    bad, address = some_of(choose, files), choose.choice([str, server.url])
    listed = [address(path) for path in choose.sample(files, len(files))]
    opening = {"materialize": choose.choice(["staged", "memory"])}
    pipeline = serial.Forgetful() if seed == 7 else serial.Pipeline()
    with spoiled(bad):
        result = convert(kind, listed, target, len(bad), (), opening, pipeline)
    assert names(result.skipped) == waiting(target) == list(map(address, bad))
    good = [path for path in files if path not in bad]
    if kind == "netcdf":
        climate.assert_equal(climate.stored(target), climate.joined(good))
    else:
        cells.assert_concatenation(cells.stored(target), cells.concatenated(good))


@pytest.mark.parametrize("seed", [0, *map(slow, range(1, 6))])
def test_a_computation_is_that_of_xarray_on_the_other_files(seed, tmp_path, target):
    choose = random.Random(seed)
    files = archive(choose, tmp_path / "in")
    bad, frequency = some_of(choose, files), choose.choice(["5D", "MS"])
    whole = climate.joined([path for path in files if path not in bad])
    if seed % 2:
        steps = [beam_io.CombineDatasets(), beam_io.Apply(lambda ds: ds - ds.mean("time"))]
        expected = whole - whole.mean("time")
    else:
        steps = [beam_io.Reduce(frequency, "max", partial="keep")]
        expected = whole.resample(time=frequency).max()
    with spoiled(bad):
        result = convert("netcdf", files, target, len(bad), steps)
    assert names(result.skipped) == list(map(str, bad))
    found = climate.stored(target)
    np.testing.assert_array_equal(found.time, expected.time)
    np.testing.assert_allclose(found.tas, expected.tas, atol=1e-4)


@pytest.mark.parametrize("seed", list(map(slow, range(8))))
def test_updates_that_meet_bad_files_end_with_the_whole_archive(seed, tmp_path, target):
    choose = random.Random(seed)
    files = archive(choose, tmp_path / "in")
    held, options = set(), {"if_exists": "update", "icechunk": True, "chunks": {"time": 4}}
    for end in sorted(choose.choices(range(2, len(files) + 1), k=3)):
        with spoiled(bad := some_of(choose, files[:end], least=0)):
            job = start("netcdf", files[:end], target, 3, **options).write()
            if not held or choose.random() < 0.7:
                assert names(job.commit().skipped) == list(map(str, bad))
                held |= set(files[:end]) - bad.keys()
        expected = climate.joined(sorted(held)).resample(time="D").asfreq()
        climate.assert_equal(repositories.dataset(target), expected)
    result = convert("netcdf", files, target, **options)
    assert result.filled == ()
    climate.assert_equal(repositories.dataset(target), climate.joined(files))


@pytest.mark.parametrize("seed", list(map(slow, range(4))))
def test_appends_that_meet_bad_files_end_with_every_sample(seed, tmp_path, target):
    choose = random.Random(seed)
    files, held = archive(choose, tmp_path / "in", "h5ad"), []
    for bad in (some_of(choose, files), some_of(choose, files), {}):
        with spoiled(bad):
            if choose.random() < 0.3 and held:
                start("h5ad", files, target, 3, if_exists="append").write()
            convert("h5ad", files, target, 3, if_exists="append")
        held += [path for path in files if path not in bad and path not in held]
        assert waiting(target) == list(map(str, bad))
        cells.assert_concatenation(cells.stored(target), cells.concatenated(held))
    assert sorted(held) == files
