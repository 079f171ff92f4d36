"""Nothing is deleted or overwritten unless it is provably a store's, or a report."""

import json
import shutil
from pathlib import Path

import anndata
import pytest
import xarray as xr
import zarr

import beam_io
from beam_io import InvalidArgument, TargetConflict
from beam_io.cli.report import write_report
from beam_io.storage import atomic_swap
from beam_io.targets.zarr import swap
from tests.support import ROOT, cells, climate, references, serial
from tests.support.climate import assert_equal, maps, stored

OLD, NEW = maps(0, 3, ("tas", "pr")), maps(10, 2)
HALF_WRITTEN = f"tas/0.{'0' * 32}.partial"


def start(target, dataset=NEW, if_exists="replace", **options):
    return serial.start_datasets([(0, dataset)], target, if_exists=if_exists, **options)


def add(folder, *keys):
    for key in keys:
        (folder / key).parent.mkdir(parents=True, exist_ok=True)
        (folder / key).write_text("mine")


def everything(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def by_xarray(zarr_format, consolidated):
    def write(target):
        for group in (None, "forecast/members"):
            OLD.to_zarr(target, group=group, zarr_format=zarr_format, consolidated=consolidated)

    return write


STORES = {
    "ours": lambda target: start(target, OLD).finish(),
    "ours in Zarr 2": lambda target: start(target, OLD, zarr_format=2).finish(),
    "unfinished": lambda target: start(target, OLD).write(),
    "xarray's": by_xarray(3, False),
    "xarray's in Zarr 2": by_xarray(2, True),
    "xarray's, unconsolidated in Zarr 2": by_xarray(2, False),
    "an atlas": lambda target: serial.atlas([("a", cells.sample("a"))], target, qc=True),
}


@pytest.mark.parametrize("kind", STORES)
def test_other_files_are_named_and_droppings_are_no_obstacle(target, kind):
    STORES[kind](target)
    array = "X/data" if kind == "an atlas" else "tas"
    add(target, ".DS_Store", f"{array}/._zarr.json", "Thumbs.db", "lost+found/#12", HALF_WRITTEN)
    add(target, "NOTES.md", "figures/2020/1", f"{array}/plot.png", ".beam_io.txt")
    maps().to_zarr(target / "nested", zarr_format=2 if "2" in kind else 3, consolidated=True)
    before, others = everything(target), [".beam_io.txt", "NOTES.md", "figures/", "nested/"]
    with pytest.raises(TargetConflict) as error:
        beam_io.WriteToZarr(target, if_exists="replace").expand(serial.Pipeline().create([]))
    others = sorted([*others, f"{array}/plot.png"])
    assert f"holds more than a store: {', '.join(others)}.\n" in str(error.value)
    assert everything(target) == before

    for name in others:
        (target / name).rename(target.parent / Path(name).name)
    start(target).finish()
    assert (target / "lost+found/#12").read_text() == "mine"
    shutil.rmtree(target / "lost+found")
    assert_equal(stored(target), NEW)
    assert {path.name for path in target.iterdir()} == {"zarr.json", *NEW.variables}


@pytest.mark.parametrize(
    ("zarr_format", "name"), [(3, "time/2020"), (3, "tas/c/1"), (2, "tas/2020"), (2, "tas/1.5")]
)
def test_a_file_that_only_looks_like_a_chunk_stays(target, zarr_format, name):
    start(target, OLD, zarr_format=zarr_format).finish()
    add(target, name)
    with pytest.raises(TargetConflict, match=f"more than a store: {name}"):
        start(target)


def test_a_project_folder_with_a_stray_zgroup_is_no_store(target):
    add(target, "thesis.tex", "runs/1")
    (target / ".zgroup").write_text('{"zarr_format": 2}')
    maps().to_zarr(target / "result.zarr", zarr_format=2, consolidated=False)
    with pytest.raises(TargetConflict, match=r"result\.zarr/, runs/, thesis\.tex"):
        start(target)


def test_an_array_that_the_stores_metadata_does_not_list_stays(target):
    start(target, OLD).finish()
    shutil.copytree(target / "tas", target / "tas_backup")
    with pytest.raises(TargetConflict, match=r"tas_backup/(.|\n)*zarr\.consolidate_metadata"):
        start(target)
    zarr.consolidate_metadata(target)
    start(target).finish()
    assert_equal(stored(target), NEW)


@pytest.mark.parametrize("zarr_format", [3, 2])
def test_a_single_array_is_a_store(target, zarr_format):
    zarr.create_array(target, data=OLD.tas.values, chunks=(1, 1, 1), zarr_format=zarr_format)
    start(target).finish()
    assert {path.name for path in target.iterdir()} == {"zarr.json", *NEW.variables}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("zarr_format", [3, 2])
def test_the_groups_of_another_tools_store_are_no_nested_stores(tmp_path, zarr_format):
    tree = xr.DataTree.from_dict({"a": OLD, "a/b": OLD, "c": xr.Dataset({"scalar": 1.0})})
    tree.to_zarr(first := tmp_path / "tree.zarr", zarr_format=zarr_format)
    OLD.to_zarr(first, group="c/d", mode="a", zarr_format=zarr_format)
    with anndata.settings.override(zarr_write_format=zarr_format):
        cells.sample("a").write_zarr(second := tmp_path / "cells.zarr")
    for target in (first, second):
        start(target).finish()
        assert {path.name for path in target.iterdir()} == {"zarr.json", *NEW.variables}


def test_sources_behind_rechunk_stay(target):
    start(target, OLD).finish()
    source = climate.save(NEW, target / "in" / "a.nc")
    opened = serial.Pipeline().create([str(source)]) | beam_io.OpenNetCDF()
    with pytest.raises(TargetConflict, match="in/"):
        list(opened | beam_io.Rechunk() | beam_io.WriteToZarr(target, if_exists="replace"))
    assert source.exists()


def test_a_file_that_appears_during_the_job_stops_the_commit(target):
    start(target, OLD).finish()
    run = start(target).write()
    add(target, "NOTES.md")
    with pytest.raises(TargetConflict, match=r'NOTES\.md(.|\n)*if_exists="resume"'):
        run.commit()
    assert_equal(stored(target), OLD)
    (target / "NOTES.md").rename(target.parent / "NOTES.md")
    assert start(target, if_exists="resume").finish().chunks == 0
    assert_equal(stored(target), NEW)


@pytest.mark.parametrize("exchanges", [True, False])
@pytest.mark.parametrize("killed", [False, True])
def test_a_file_that_appears_during_the_swap_stays(target, monkeypatch, exchanges, killed):
    def exchange(*arguments, real=atomic_swap.swap_folders):
        add(target, "NOTES.md", "pr/plot.png")
        if not exchanges:
            raise OSError("This system cannot swap folders.")
        real(*arguments)

    def stop(*_):
        raise KeyboardInterrupt

    start(target, OLD).finish()
    run = start(target).write()
    monkeypatch.setattr(atomic_swap, "swap_folders", exchange)
    if killed:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(swap, "remove_leftover", stop)
            run.commit()
        run = start(target, if_exists="resume")
    run.finish()
    found = everything(target.parent)
    assert {key for key in found if found[key] == b"mine" or "/pr/" in key or "/." in key} == {
        "store.zarr/NOTES.md",
        "store.zarr/pr/plot.png",
    }


def test_an_earlier_releases_unfinished_job_is_told_from_other_files(tmp_path):
    shutil.unpack_archive(ROOT / "tests/stores/version-1-jobs.tar.xz", tmp_path, filter="data")
    add(target := next(tmp_path.rglob("netcdf-staged-begun*")), "NOTES.md")
    with pytest.raises(TargetConflict, match=r"store: NOTES\.md\."):
        start(target)
    (target / "NOTES.md").unlink()
    start(target).finish()
    assert_equal(stored(target), NEW)


@pytest.mark.slow
def test_other_files_among_parquet_references_are_named(tmp_path):
    files = climate.series(tmp_path / "in")
    references.write(files[:1], target := tmp_path / "a.parquet")
    add(target, "tas/table.parq")
    with pytest.raises(TargetConflict, match=r"store: tas/table\.parq\."):
        references.write(files, target, if_exists="replace")


@pytest.mark.parametrize(
    "document",
    [
        {"refs": ["Hersbach 2020"]},
        {"refs": {"main": "4f2a"}},
        {"refs": {".zgroup": "{}"}, "notes": "mine"},
    ],
    ids=str,
)
def test_json_that_only_looks_like_references_stays(tmp_path, document):
    (target := tmp_path / "a.json").write_text(json.dumps(document))
    with pytest.raises(TargetConflict, match="no file of references"):
        references.write(climate.series(tmp_path / "in"), target, if_exists="replace")


@pytest.mark.parametrize(
    "document",
    [{".zgroup": "{}", "v/0": ["a.nc", 0, 1]}, {"version": 1, "refs": {".zgroup": "{}"}}],
)
def test_another_tools_references_are_replaced_unless_they_change_meanwhile(tmp_path, document):
    (target := tmp_path / "a.json").write_text(json.dumps(document))
    files = climate.series(tmp_path / "in")
    overtaken = references.start(files[:1], target, if_exists="replace").write()
    references.write(files, target, if_exists="replace")
    with pytest.raises(TargetConflict, match="Another job wrote"):
        overtaken.commit()
    assert_equal(references.read(target), climate.joined(files))


@pytest.mark.slow
def test_a_replace_in_a_repository_deletes_no_file(target):
    keys = "NOTES.md", "chunks/plot.png"
    start(target, OLD, icechunk=True).finish()
    add(target, *keys)
    before = everything(target)
    start(target).finish()
    assert before.keys() <= everything(target).keys()
    assert all((target / key).read_text() == "mine" for key in keys)


def test_a_report_overwrites_only_a_report(tmp_path, target):
    start(target).finish()
    add(tmp_path, "thesis.html")
    with pytest.raises(InvalidArgument, match="no report of beam_io's"):
        write_report(str(target), str(tmp_path / "thesis.html"))
    assert (tmp_path / "thesis.html").read_text() == "mine"
    (page := tmp_path / "page.html").touch()
    for _ in range(2):
        assert write_report(str(target), str(page))[0].stat().st_size
