"""What the command prints of many stores, and the flags that it takes from them."""

import json

import pytest

from tests.support import climate, small_stores
from tests.support.catalogues import FROM_NAME, Catalogue
from tests.support.command import Command, beam_io
from tests.test_examples import blocks, commands_in


def run(catalogue, *flags, files=None, **options):
    target = "--from-name", FROM_NAME, "--target", catalogue.out / "{model}.zarr"
    sources = files or catalogue.files
    return beam_io(catalogue.kind, *sources, *target, "--workers", "2", *flags, **options)


def rows(outcome):
    return [line.split()[:3] for line in outcome.out.splitlines() if line[3:9] == ".zarr "]


@pytest.mark.slow
def test_a_table_has_a_row_for_each_store_and_the_status_says_that_one_failed(tmp_path):
    maps = Catalogue.make("netcdf", tmp_path)
    maps.spoil("a")
    with small_stores.allowed():
        outcome = run(maps, status=1)
    assert rows(outcome) == [
        ["b.zarr", "committed", "3"],
        ["c.zarr", "committed", "3"],
        ["a.zarr", "FAILED", "-"],
    ]
    assert f"SchemaConflict: 1 of 3 stores failed.\n{maps.out}/a.zarr\n" in outcome.err
    maps.assert_stored("c")


@pytest.mark.slow
def test_a_dry_run_prints_the_table_and_json_has_each_outcome(kind, tmp_path):
    catalogue = Catalogue.make(kind, tmp_path, "ab")
    catalogue.spoil("b")
    planned = run(catalogue, "--dry-run", status=1)
    assert rows(planned) == [["a.zarr", "planned", "3"], ["b.zarr", "FAILED", "-"]]
    assert not catalogue.out.exists()
    printed = json.loads(run(catalogue, "--json", status=1).out)
    good, bad = printed["stores"]
    assert (good["target"], good["files"]) == (f"{catalogue.out}/a.zarr", good["plan"]["files"])
    assert (bad["target"], bad["error"]) == (f"{catalogue.out}/b.zarr", printed["error"])
    assert catalogue.archives["b"].files[-1].name in bad["message"]


@pytest.mark.slow
def test_an_append_reads_like_most_stores_and_refuses_one_that_differs(tmp_path):
    maps = Catalogue.make("netcdf", tmp_path, "abcd")
    a, b, c, _ = (archive.files for archive in maps.archives.values())
    run(maps, "--sel", "lat=0:90", "--reduce", "3D:max", files=[a[0], b[0]])
    maps.write(c[:1])
    outcome = run(maps, "--if-exists", "append", status=1)
    assert "Reads the files like the stores', with their --sel, --reduce" in outcome.err
    assert f"{maps.out}/c.zarr was read with another --sel, --reduce" in outcome.err
    for model in "abd":
        whole = climate.joined(maps.archives[model].files).sel(lat=slice(0, 90))
        found = climate.stored(maps.out / f"{model}.zarr")
        climate.assert_same_values(found.tas, whole.tas.resample(time="3D").max())
    beam_io("netcdf", *c, "--target", maps.out / "c.zarr", "--if-exists", "append")
    maps.assert_stored("c")
    idle = run(maps, "--if-exists", "append", files=[*a, *b])
    assert idle.out == f"Nothing to do for the 2 stores in {maps.out}.\n"


@pytest.mark.slow
def test_the_outcomes_reach_a_command_that_waits_for_other_workers(tmp_path):
    maps = Catalogue.make("netcdf", tmp_path, "ab", 2)
    maps.spoil("b")
    target = "--from-name", FROM_NAME, "--target", maps.out / "{model}.zarr"
    elsewhere = "--runner=FnApiRunner", "--direct_running_mode=multi_processing"
    outcome = Command("netcdf", *maps.files, *target, "--", *elsewhere).wait()
    assert outcome.status == 1
    assert rows(outcome) == [["a.zarr", "committed", "2"], ["b.zarr", "FAILED", "-"]]
    assert [path.name for path in maps.out.iterdir()] == ["a.zarr"]


@pytest.mark.slow
def test_the_page_on_catalogues(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for at in (0, 3):
        for name, model in (("tas", "CESM2"), ("pr", "CESM2"), ("tas", "MIROC6")):
            path = tmp_path / f"cmip/{name}_day_{model}_{at}.nc"
            climate.save(climate.maps(at, names=[name]) + len(model), path)
    for command in commands_in("".join(blocks("docs/catalogues.md", "sh")[:2])):
        beam_io(*command)
    exec(*blocks("docs/catalogues.md", "python"), {})
    whole = climate.maps(0, 6).tas + len("MIROC6")
    for store in ("out/MIROC6/tas.zarr", "by_model/miroc6.zarr"):
        climate.assert_same_values(climate.stored(store).tas, whole)
    climate.assert_same_values(climate.stored("max/MIROC6/tas.zarr").tas, whole.max("time"))
