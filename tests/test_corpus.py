"""Real public files, through the command, against the netCDF library and anndata."""

import json
import warnings

import anndata
import pytest
import xarray as xr

from tests.support import cells, climate, serial
from tests.support.command import beam_io
from tests.support.server import Server

SERIES = [
    "arm_met_daily",
    "cesm_pop_var_by_time",
    "cmip6_bcc_noleap_epoch_per_file",
    "cordex_eur11_uneven",
    "era5_packed_pair",
]
# The quick suite calls the pipeline's functions. The slow one takes each file through the command.
WAYS = [
    pytest.param(n, slow, marks=[pytest.mark.slow] * slow) for n in (3, 2) for slow in (False, True)
]


def convert(kind, files, target, zarr_format, by_command):
    if not by_command:
        return getattr(serial, kind)(files, target, zarr_format=zarr_format).notes
    flags = ["--zarr-format", 2] if zarr_format == 2 else []
    return json.loads(beam_io(kind, *files, "--target", target, "--json", *flags).out)["notes"]


def assert_series(target, files, notes):
    store = climate.stored(target)
    sources = [climate.read(file) for file in files]
    assert store.sizes["time"] == len({t for source in sources for t in source.time.values})
    assert set(store.variables) == {name for source in sources for name in source.variables}
    for source in sources:
        climate.assert_holds(store, source)
    for name in (None, *store.variables):
        attrs = [
            (s[name] if name else s).attrs for s in sources if name is None or name in s.variables
        ]
        merged = {key: value for own in attrs for key, value in own.items()}
        differing = {key for own in attrs for key in own if str(own[key]) != str(merged[key])}
        climate.assert_same_attrs((store[name] if name else store).attrs, merged, differing)
        assert all(key in " ".join(notes) for key in differing)


@pytest.mark.parametrize(("zarr_format", "by_command"), WAYS)
@pytest.mark.parametrize("name", SERIES)
def test_a_series_equals_its_sources(corpus, target, name, zarr_format, by_command):
    files = sorted((corpus / "netcdf/series" / name).iterdir())
    assert_series(target, files, convert("netcdf", files, target, zarr_format, by_command))


@pytest.mark.slow
@pytest.mark.parametrize("zarr_format", [3, 2])
@pytest.mark.parametrize("materialize", ["staged", "memory"])
@pytest.mark.parametrize("name", SERIES[2:])
def test_a_series_converts_over_http(corpus, target, name, materialize, zarr_format):
    files = sorted((corpus / "netcdf/series" / name).iterdir())
    flags = (
        "--materialize",
        materialize,
        "--zarr-format",
        zarr_format,
        "--chunks",
        "time=400",
        "--json",
    )
    with Server(files[0].parent) as server:
        result = json.loads(beam_io("netcdf", *server.urls(files), "--target", target, *flags).out)
    assert_series(target, files, result["notes"])
    assert result["bytes_downloaded"] == sum(file.stat().st_size for file in files)


@pytest.mark.parametrize("zarr_format", [3, 2])
def test_the_overlapping_series_needs_a_choice(corpus, target, zarr_format):
    files = sorted((corpus / "netcdf/series/cmip5_hadgem2_360day_overlap").iterdir())
    arguments = "netcdf", *files, "--target", target, "--zarr-format", zarr_format
    refusal = beam_io(*arguments, status=1).err
    assert all(
        text in refusal for text in (files[1].name, files[2].name, "2099-12-16", "--overlap")
    )
    assert not target.parent.exists()
    beam_io(*arguments, "--overlap", "last")
    climate.assert_equal(
        climate.stored(target), climate.joined(files).drop_duplicates("time", keep="last")
    )


def test_the_ensemble_of_mixed_calendars_is_refused(corpus, target):
    folder = corpus / "netcdf/series/ensemble_mixed_calendars"
    refusal = beam_io("netcdf", folder, "--target", target, status=1).err
    assert "'noleap' in" in refusal
    assert "BNU-ESM" in refusal
    assert not target.parent.exists()


@pytest.mark.parametrize("zarr_format", [3, 2])
def test_the_compound_type_converts_once_dropped(corpus, target, zarr_format):
    file = corpus / "netcdf/single/ref_tst_compounds.nc"
    arguments = "netcdf", file, "--target", target, "--zarr-format", zarr_format
    assert "--drop-variables obs" in beam_io(*arguments, status=1).err
    beam_io(*arguments, "--drop-variables", "obs")
    assert not climate.stored(target).variables


SINGLE = [
    "CRM032_test1.nc",
    "GFWED_sample_2017.nc",
    "NCEP_06_climo.nc",
    "SMALL_total_column_co2.nc",
    "era5_1995-07-14T12.nc",
    "hgt.nc",
    "issue1152.nc",
    "issue672.nc",
    "nc4uvt.nc",
    "sgpxsaprcfrvptI4.a1.20200205.100827.nc",
    "test4.nc",
    "tos_ocean_bipolar_grid.nc",
    "u.89335.1_subset_time361.nc",
    "ubyte.nc",
]


@pytest.mark.parametrize(("zarr_format", "by_command"), WAYS)
@pytest.mark.parametrize("name", SINGLE)
def test_a_single_file_equals_its_source(corpus, target, name, zarr_format, by_command):
    file = corpus / "netcdf/single" / name
    notes = convert("netcdf", [file], target, zarr_format, by_command)
    undecodable = name in ("CRM032_test1.nc", "hgt.nc")
    assert any("decode_times=False" in note for note in notes) == undecodable
    with warnings.catch_warnings(action="ignore"):
        groups = xr.open_groups(file, engine="netcdf4", decode_times=not undecodable)
    for path, source in groups.items():
        store = climate.stored(target, group=path, decode_times=not undecodable)
        climate.assert_equal(store, source)
        climate.assert_same_attrs(store.attrs, source.attrs)
        for variable in source.variables:
            climate.assert_same_attrs(store[variable].attrs, source[variable].attrs)
        source.close()


H5AD = [
    "anndataR_example",
    "anndata_v0.11.4",
    "anndata_v0.5.0",
    "anndata_v0.7.0",
    "bpcells_mini_mat.anndata-v0.6.22",
    "bpcells_mini_mat_uint_16.anndata-v0.10.9",
    "cellxgene_nan",
    "cxg_schema_2025",
    "scanpy_pbmc68k_2025",
    "soma_multiome_subset",
    "soma_pbmc-small-x-csc",
    "soma_pbmc-small-x-csr",
    "soma_pbmc-small-x-dense",
    "soma_pbmc-small_first",
    "soma_x-empty",
    "zellkonverter_example_anndata",
    "zellkonverter_krumsiek11",
]


def test_every_file_of_the_corpus_is_listed_here(corpus):
    assert {p.stem for p in (corpus / "h5ad").iterdir()} == set(H5AD)
    assert {p.name for p in (corpus / "netcdf/single").iterdir()} == {
        *SINGLE,
        "ref_tst_compounds.nc",
    }
    assert len(list((corpus / "netcdf/series").iterdir())) == len(SERIES) + 2


@pytest.mark.parametrize(
    ("zarr_format", "materialize"), [(3, "staged"), (2, "staged"), (3, "memory")]
)
@pytest.mark.parametrize("name", H5AD)
def test_an_h5ad_file_keeps_every_element(corpus, target, name, zarr_format, materialize):
    file = corpus / "h5ad" / f"{name}.h5ad"
    result = serial.h5ad([file], target, zarr_format=zarr_format, materialize=materialize)
    assert not [note for note in result.notes if "Left out" in note]
    expected = cells.read(file)
    cells.assert_identical(cells.stored(target), expected)
    if materialize == "staged":
        with warnings.catch_warnings(action="ignore"):
            lazy = anndata.experimental.read_lazy(target)
        assert lazy.shape == expected.shape
        if expected.X is not None:
            assert (cells.dense(lazy.X.compute()) == cells.dense(expected.X))[
                cells.dense(expected.X) > 0
            ].all()


@pytest.mark.parametrize("zarr_format", [3, 2])
def test_the_three_layouts_stack(corpus, target, zarr_format):
    files = sorted((corpus / "h5ad").glob("soma_pbmc-small-x-*"))
    flags = "--label", "file", "--index-unique", "-", "--zarr-format", zarr_format
    beam_io("h5ad", *files, "--target", target, *flags)
    cells.assert_concatenation(
        cells.stored(target), cells.concatenated(files, label="file", index_unique="-")
    )
    assert anndata.experimental.read_lazy(target).shape == (240, 20)
