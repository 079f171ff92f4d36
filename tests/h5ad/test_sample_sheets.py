"""Sample sheets, and columns from the names of files."""

import pickle

import apache_beam as beam
import numpy as np
import pandas as pd
import pytest

from beam_io import (
    InvalidArgument,
    ListFiles,
    OpenH5AD,
    OpenNetCDF,
    SchemaConflict,
    WriteToAnnDataZarr,
    events,
)
from tests.support import climate, serial
from tests.support.cells import cells_of, sample, save, stored

SHEET = "Path,donor,age,dose,treated\nb.h5ad,007,61,0.5,TRUE\nsub/a.h5ad,012,,2,FALSE\n"


@pytest.fixture
def files(tmp_path):
    return [save(sample(name[-1], 2), tmp_path / f"{name}.h5ad") for name in ("b", "sub/a")]


def sheet_at(folder, text=SHEET, encoding="utf-8"):
    (path := folder / "samples.csv").write_bytes(text.encode(encoding))
    return path


def convert(target, urls=None, if_exists="fail", **options):
    begin = serial.Pipeline() if urls is None else serial.Pipeline().create(urls)
    return serial.atlas(list(begin | OpenH5AD(**options)), target, if_exists=if_exists)


def assert_annotated(obs):
    assert list(obs.index) == ["b0", "b1", "a0", "a1"]
    assert {name: cells_of(obs[name])[::2] for name in obs} == {
        "donor": ["007", "012"],
        "age": [61, None],
        "dose": [0.5, 2],
        "treated": [True, False],
    }
    assert list(map(str, obs.dtypes)) == ["category", "Int64", "float64", "bool"]


@pytest.mark.parametrize("materialize", ["staged", "memory"])
def test_a_sheet_lists_the_files_in_order_and_annotates_them(tmp_path, files, target, materialize):
    convert(target, samples=sheet_at(tmp_path), materialize=materialize)
    assert_annotated(stored(target).obs)


@pytest.mark.slow
def test_a_sheet_on_a_server_starts_a_real_pipeline(tmp_path, files, target, server):
    with beam.Pipeline("FnApiRunner") as p:
        p | OpenH5AD(samples=server.url(sheet_at(tmp_path))) | WriteToAnnDataZarr(target)
    assert_annotated(stored(target).obs)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (SHEET.replace(",", ";").replace("0.5", "0,5").replace("\n", "\r\n"), "utf-8-sig"),
        (SHEET.replace(",", "\t"), "utf-16"),
        ("Our samples, spring,,,\n,,,,\n" + SHEET.replace("\n", ",,\n\n,,,,\n"), "cp1252"),
        (SHEET.replace(",,", ",NA,").replace(",", ", ").replace("sub/", "sub\\"), "utf-8"),
        (
            "".join(f"{n},{line}\n" for n, line in zip(["", 0, 1], SHEET.split(), strict=True)),
            "ascii",
        ),
    ],
)
def test_a_sheet_as_a_spreadsheet_saves_it_reads_the_same(tmp_path, text, encoding):
    found = OpenH5AD(samples=sheet_at(tmp_path, text, encoding)).sheet
    expected = OpenH5AD(samples=sheet_at(tmp_path)).sheet
    assert found.urls == expected.urls
    pd.testing.assert_frame_equal(pd.DataFrame(found.columns), pd.DataFrame(expected.columns))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file,donor\na.h5ad,1", "column named path. It has: file,donor"),
        ("path,donor\n", "lists no file"),
        ("path,n\na.h5ad,1\n./a.h5ad,2", r"lists \S+a.h5ad twice"),
        ("path,n\n,1", "no path in row 1"),
        ("path,n,n\na.h5ad,1,2", "two columns named 'n'"),
        ("path,tissue\na.h5ad,lung, left", "Line 2 .* column 3, which has no name"),
        ("path,tissue,n\na.h5ad,1", "Line 2 .* fewer cells"),
        ('path,tissue\na.h5ad,"lung\nb.h5ad,gut', "quote"),
        ('path,n\na.h5ad,"1,234"', "'1,234' in line 2, which can be read in several ways"),
        ("path,n\na.h5ad,1.5\nb.h5ad,#DIV/0!", r"'n' in \S+ has '#DIV/0!' in line 3"),
        ("path;n\na.h5ad;#WERT!", "'#WERT!' in line 2"),
        ("path;n\na.h5ad;1.234", "'1.234' in line 2, which can be read in several ways"),
    ],
)
def test_a_faulty_sheet_is_refused_with_its_cause(tmp_path, text, message):
    with pytest.raises(InvalidArgument, match=message):
        OpenH5AD(samples=sheet_at(tmp_path, text))


def test_cells_are_read_as_they_look(tmp_path):
    text = "path;site;cells;well\na;Ho\u0302pital\u00a0A;1\u00a0200;2E3\nb;H\u00f4pital A;7;2E4"
    columns = pd.DataFrame(OpenH5AD(samples=sheet_at(tmp_path, text)).sheet.columns)
    assert columns.to_dict("list") == {
        "site": ["H\u00f4pital A"] * 2,
        "cells": [1200, 7],
        "well": ["2E3", "2E4"],
    }


def test_ids_that_are_equal_as_numbers_stay_apart(tmp_path):
    text = "path,id,plate,dose,lane\na,1.1,1,0.50,#1\nb,1.10,+1,0.50,#2\nc,,2,1.25,3"
    columns = OpenH5AD(samples=sheet_at(tmp_path, text)).sheet.columns
    assert {name: cells_of(values) for name, values in columns.items()} == {
        "id": ["1.1", "1.10", None],
        "plate": ["1", "+1", "2"],
        "dose": [0.5, 0.5, 1.25],
        "lane": ["#1", "#2", "3"],
    }


def test_a_data_frame_is_looked_up_and_may_grow_for_an_append(files, target):
    sheet = pd.DataFrame(
        {"path": files, "day": pd.to_datetime(["2020-01-02", None]), "id": ["1", "2"]}
    )
    convert(target, [("one", str(files[0]))], samples=sheet[:1])
    assert convert(target, samples=sheet, if_exists="append").files == 1
    obs = stored(target).obs
    assert (cells_of(obs["day"])[::2], cells_of(obs["id"])[::2]) == (
        ["2020-01-02", None],
        ["1", "2"],
    )
    with pytest.raises(SchemaConflict, match="read another way"):
        convert(target, samples=sheet.assign(id=["3", "2"]), if_exists="append")


def test_names_are_refused_before_any_request(tmp_path, files, server):
    urls = serial.Pipeline().create(list(map(server.url, files)))
    for opener, message in [
        (OpenH5AD(samples=pd.DataFrame({"path": [server.url(files[0])]})), "no row for"),
        (OpenH5AD(from_name="sub/{donor}.h5ad"), "does not match"),
        (OpenNetCDF(from_name="{time:%Y}.nc"), "does not match"),
    ]:
        with pytest.raises(SchemaConflict, match=message):
            list(urls | opener)
    assert not server.requests


def test_fields_of_a_name_become_columns_that_do_not_travel(tmp_path, target):
    data = sample(rows=5000, obs={"donor": range(5000)})
    urls = [str(save(data, tmp_path / "D1_day3.h5ad"))]
    ((_, handle),) = serial.Pipeline().create(urls) | OpenH5AD(from_name="{donor}_day{day:d}.h5ad")
    assert handle.obs.iloc[-1].to_dict() == {"donor": "D1", "day": 3}
    assert len(pickle.dumps(handle)) < 3000
    (note,) = serial.atlas([(0, handle)], target).notes
    assert note.startswith("obs['donor'] of the files is replaced")
    assert stored(target).obs.drop_duplicates().to_dict("list") == {"donor": ["D1"], "day": [3]}


def test_a_date_in_a_netcdf_files_name_becomes_its_time(tmp_path, target):
    urls = [str(tmp_path / f"tas_2001030{day}.nc") for day in (2, 1)]
    for url in urls:
        climate.maps(0, 1).isel(time=0, drop=True)[["tas"]].drop_encoding().to_netcdf(url)
    opened = serial.Pipeline().create(urls) | OpenNetCDF(from_name="tas_{time:%Y%m%d}.nc")
    serial.datasets(list(opened), target)
    np.testing.assert_array_equal(
        climate.stored(target).time, np.array(["2001-03-01", "2001-03-02"], "M8[ns]")
    )


def test_what_a_listing_skips_is_reported(files, request):
    (files[1].parent / "README.md").write_text("Samples")
    heard = {}
    events.listen(heard.__setitem__)
    request.addfinalizer(lambda: events.listen(None))
    assert len(list(serial.Pipeline() | ListFiles(files[1].parent))) == 1
    assert [item.reason for item in heard["skipped"]] == ["document"]


def test_a_sheet_may_name_an_anndata_store(tmp_path, target):
    serial.atlas([(0, sample())], store := tmp_path / "atlas.zarr")
    sheet = pd.DataFrame({"path": [str(store)], "donor": ["d1"]})
    serial.atlas(list(serial.Pipeline() | OpenH5AD(samples=sheet)), target)
    assert list(stored(target).obs["donor"]) == ["d1"] * 5
