"""No field leads outside the fixed part of the target, and no two groups share a place."""

import datetime

import pandas as pd
import pytest

import beam_io
from beam_io.from_name import NamePattern, Spelt
from beam_io.targets.store_names import KeyFunction, Template, clashes
from tests.support import climate
from tests.support.catalogues import Catalogue, failure, finish


def named(target, **texts):
    template = Template.of(target)
    return template, template.store({name: Spelt(text, text) for name, text in texts.items()})


@pytest.mark.parametrize(
    ("from_name", "name", "target", "expected"),
    [
        ("r{run:d}.nc", "r007.nc", "{run}.zarr", "007.zarr"),
        ("r{run:d}.nc", "r007.nc", "{run:02d}.zarr", "07.zarr"),
        ("r{year}.nc", "r850.nc", "{year:04d}.zarr", "0850.zarr"),
        ("t_{time:%Y%m%d}.nc", "t_20010203.nc", "{time}.zarr", "20010203.zarr"),
        ("t_{time:%Y%m%d}.nc", "t_20010203.nc", "{time:%Y/%m}.zarr", "2001/02.zarr"),
        ("t_{day}.nc", "t_2001-02-03.nc", "{day:%Y}.zarr", "2001.zarr"),
        ("{m}.nc", "{m} é.nc", "{m}/{1}{m:.1}.zarr", "{m} é/{1}{.zarr"),
    ],
)
def test_a_field_is_the_users_text_unless_it_has_a_format(from_name, name, target, expected):
    template = Template.of(f"/out/{target}")
    store = template.store(NamePattern(from_name).spelt(f"/in/{name}"))
    template.check(store)
    assert template.location(store).name == f"/out/{expected}"


@pytest.mark.parametrize("root", ["/out", "s3://bucket/out"])
@pytest.mark.parametrize(
    "text", ["..", ".", "", " ", "../x", "/etc", "a\\b", "a\0b", "a\nb", "zip::x", ".beam_io"]
)
def test_text_that_could_lead_elsewhere_is_refused(root, text):
    template, store = named(root + "/{a}/x.zarr", a=text)
    with pytest.raises(beam_io.TargetConflict, match="can be named by a="):
        template.check(store)


@pytest.mark.parametrize(
    ("target", "texts"),
    [
        ("/out/{a}{b}/x", {"a": ".", "b": "."}),
        ("s3://bucket/{a}.zarr", {"a": "x?versionId=1"}),
        ("s3://bucket/{a}.zarr", {"a": "%2e%2e"}),
        ("/out/{a:04d}.zarr", {"a": "x"}),
        ("/out/{a:%Y}.zarr", {"a": "x"}),
    ],
)
def test_text_that_is_wrong_only_in_its_place_is_refused(target, texts):
    template, store = named(target, **texts)
    with pytest.raises(beam_io.TargetConflict):
        template.check(store)


@pytest.mark.parametrize("target", ["s3://{a}/x.zarr", "s3://b-{a}", "/out/{a}/../x.zarr"])
def test_the_fixed_part_is_a_folder_that_holds_all_stores(target):
    with pytest.raises(beam_io.InvalidArgument, match="would not lie in one folder"):
        beam_io.WriteToZarr(target)


def test_braces_in_a_password_are_no_field():
    assert Template.of("ftp://user:pa{ss}word@host/x.zarr") is None


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (("a", "bc"), ("ab", "c")),
        (("CESM", "1"), ("cesm", "1")),
        (("\u00e9", "1"), ("e\u0301", "1")),
        (("x", "1"), ("x", "1.scratch")),
        (("x", "1"), (".x", "1.beam_io")),
    ],
)
def test_groups_that_would_share_a_place_are_both_refused(one, other):
    template = Template.of("/out/{a}{b}")
    stores = [named("/out/{a}{b}", a=a, b=b)[1] for a, b in (one, other, ("y", "1"))]
    assert {store for store, _ in clashes(template, stores)} == set(stores[:2])


def test_no_store_lies_in_another_or_in_a_source():
    function = KeyFunction.of(lambda key: f"s3://bucket/{key}", None)
    stores = list(map(function.store, ["a", "a/b/c", "in/x", "old", "a.b", "input"]))
    found = dict(clashes(function, stores, ["s3://bucket/in", "s3a://bucket/old/tas.zarr"]))
    assert set(found) == set(stores[:4])


def test_a_date_in_a_sheet_takes_a_format(tmp_path):
    atlases = Catalogue.make("h5ad", tmp_path, "a", 1)
    sheet = pd.DataFrame({"path": atlases.files, "day": [datetime.datetime(2001, 2, 3)]})
    writer = atlases.writer(atlases.out / "{day:%Y}.zarr")
    assert list(finish(atlases.opened(from_name=None, samples=sheet) | writer)) == ["2001"]


def test_a_link_does_not_lead_a_store_out_of_the_root(tmp_path):
    maps = Catalogue.make("netcdf", tmp_path, ["a", "b", ".."], 1)
    (outside := tmp_path / "outside").mkdir(), maps.out.mkdir()
    (maps.out / "b").symlink_to(outside)
    writer = maps.writer(maps.out / "{model}" / "x.zarr", if_exists="replace")
    error = failure(maps.opened() | writer, beam_io.TargetConflict)
    assert "2 of 3 stores failed" in error
    assert "A link leads" in error
    assert list(tmp_path.rglob("x.zarr")) == [maps.out / "a/x.zarr"]


def test_braces_that_were_part_of_a_path_never_send_a_job_elsewhere(tmp_path):
    maps = Catalogue.make("netcdf", tmp_path, "a")
    target = maps.out / "{model}.zarr"
    with pytest.raises(beam_io.InvalidArgument, match="create that folder first"):
        maps.opened(from_name=None) | maps.writer()
    with pytest.raises(beam_io.InvalidArgument, match="Did you mean 'model'"):
        maps.opened() | maps.writer(maps.out / "{modle}.zarr")
    target.mkdir(parents=True)
    list(maps.opened(maps.files[:1], from_name=None) | maps.writer())
    list(maps.opened(from_name=None) | maps.writer(if_exists="append"))
    maps.assert_stored("a", place=target)
    with pytest.raises(beam_io.InvalidArgument, match="exists under that very name"):
        maps.opened() | maps.writer(if_exists="append")
    list(maps.opened(from_name=None) | maps.writer(doubled := maps.out / "{{1}}"))
    assert climate.stored(doubled).sizes["time"] == 9
