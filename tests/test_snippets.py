"""The snippets of the docs, as pasted. Those of the README and the how-to run on real files."""

import shutil
from pathlib import Path

import anndata
import numpy as np
import pytest
import scanpy
import xarray as xr

from tests.support import cells, climate, repositories
from tests.support.climate import stored
from tests.support.command import beam_io
from tests.test_examples import blocks, commands_in

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]


def copy_series(corpus, name):
    """The first two files of a series, under the names that the snippets use."""
    Path("data").mkdir()
    files = sorted((corpus / "netcdf/series" / name).iterdir())[:2]
    return [shutil.copy(file, f"data/tas_{i}.nc") for i, file in enumerate(files)]


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BEAM_OPTIONS", "--runner=FnApiRunner")


@pytest.fixture
def cmip5(corpus):
    return climate.joined(copy_series(corpus, "cmip5_hadgem2_360day_overlap"))


@pytest.fixture
def samples(corpus):
    """10x Genomics' PBMCs. Their counts are recovered from the logs that the file holds."""
    pbmc = anndata.read_h5ad(corpus / "h5ad/scanpy_pbmc68k_2025.h5ad")
    counts = pbmc.raw.X.expm1().multiply(pbmc.obs[["n_counts"]].values / 1e4).rint().tocsr()
    whole = anndata.AnnData(counts.astype("f4"), pbmc.obs[["bulk_labels"]], pbmc.raw.var[[]])
    return cells.save_all([whole[:300].copy(), whole[300:].copy()], Path("samples"))


def run_commands(page):
    commands = commands_in("".join(blocks(page, "sh")))
    for command in commands:
        beam_io(*command)
    return commands


def assert_copy(store, source):
    """Values, bounds and attributes."""
    climate.assert_equal(store, source)
    for name, variable in source.variables.items():
        climate.assert_same_attrs(store[name].attrs, variable.attrs)


def assert_same_grid(store, source):
    for name in {"lat", "lon", "lat_bnds", "lon_bnds", "height"} & source.variables.keys():
        xr.testing.assert_identical(store[name].variable, source[name].variable)


def test_the_readme(cmip5, samples):
    assert len(run_commands("README.md")) == 3
    assert_copy(stored("tas.zarr"), cmip5)
    assert "529 steps" in Path("tas.report.html").read_text()
    expected, atlas = cells.concatenated(samples), cells.stored("atlas.zarr")
    assert (atlas.X != expected.X).nnz == 0
    metrics, _ = scanpy.pp.calculate_qc_metrics(expected, percent_top=None)
    np.testing.assert_array_equal(atlas.obs["total_counts"], metrics["total_counts"])

    (code,) = blocks("README.md", "python")
    exec(code, {})
    store = stored("t2m.zarr")
    np.testing.assert_array_equal(store.t2m, cmip5.tas - 273.15)
    assert store.t2m.attrs == {"units": "degC", "cell_measures": "area: areacella"}
    assert_same_grid(store, cmip5)
    xr.testing.assert_identical(store.time_bnds, cmip5.time_bnds)


def test_arithmetic_on_a_whole_dataset(cmip5):
    (code,) = blocks("README.md", "python")
    assert "Apply(celsius)" in code
    exec(code.replace("Apply(celsius)", 'Apply(lambda ds: (ds - 273.15).rename(tas="t2m"))'), {})
    store = stored("t2m.zarr")
    np.testing.assert_array_equal(store.t2m, cmip5.tas - 273.15)
    assert store.t2m.attrs == {"cell_measures": "area: areacella"}
    assert_same_grid(store, cmip5)
    xr.testing.assert_identical(store.time_bnds, cmip5.time_bnds)


def test_the_how_tos_commands(cmip5, samples):
    climate.save_runs(Path("runs"))
    for model, at in (("A", 0), ("A", 3), ("B", 0)):
        climate.save(climate.maps(at), Path(f"cmip/{model}/day/tas_day_{model}_{at}.nc"))
    assert len(run_commands("docs/how-to.md")) == 11
    climate.assert_same_values(stored("out/A/tas.zarr").tas, climate.maps(0, 6).tas)
    assert_copy(stored("europe.zarr"), cmip5.sel(lat=slice(35, 70), lon=slice(0, 40)))
    for store in (
        stored("series.zarr"),
        stored("cluster.zarr"),
        repositories.dataset(Path("tas.icechunk").absolute()),
    ):
        assert_copy(store, cmip5)
    assert_copy(xr.load_dataset("tas.json", engine="kerchunk"), cmip5)

    expected = cells.concatenated(samples, index_unique="-")
    expected.var["mt"] = expected.var_names.str.startswith("MT-")
    scanpy.pp.calculate_qc_metrics(expected, qc_vars=["mt"], percent_top=None, inplace=True)
    good = expected[expected.obs.eval("n_genes_by_counts >= 200 and pct_counts_mt < 10")].copy()
    scanpy.pp.filter_genes(good, min_cells=3)
    train = cells.stored("train.zarr")
    assert 0 < good.n_obs == train.n_obs < expected.n_obs
    assert list(train.obs_names) != list(good.obs_names)
    train = train[good.obs_names]
    assert (train.X != good.X).nnz == 0
    np.testing.assert_allclose(train.obs["pct_counts_mt"], good.obs["pct_counts_mt"], rtol=1e-5)
    assert list(train.obs["bulk_labels"]) == list(good.obs["bulk_labels"])


@pytest.mark.parametrize(
    ("series", "name"), [("cordex_eur11_uneven", "psl"), ("cmip5_hadgem2_360day_overlap", "tas")]
)
def test_the_how_tos_monthly_means(corpus, series, name):
    source = climate.joined(copy_series(corpus, series))
    commands = commands_in("".join(blocks("docs/how-to.md", "sh")))
    beam_io(*next(command for command in commands if "--reduce" in command))
    (code,) = blocks("docs/how-to.md", "python")
    exec(code, {})
    by_month = source[name].groupby("time.month")
    xr.testing.assert_allclose(stored("anomalies.zarr")[name], by_month - by_month.mean(), atol=0.2)
    store = stored("monthly.zarr")
    xr.testing.assert_allclose(store[name], source[name].resample(time="MS").mean())
    for key in ("units", "standard_name", "cell_methods"):
        assert store[name].attrs[key] == source[name].attrs[key]
    assert_same_grid(store, source)
    assert store.time.bounds == "time_bnds"
    starts, ends = store.time_bnds.values.T
    assert list(starts) == list(store.time.values)
    assert list(ends) == [*starts[1:], source.time_bnds.values[-1, 1]]


def run_page(name, python=True):
    """Runs the page's commands, and then its Python."""
    for command in commands_in("".join(blocks(f"docs/{name}.md", "sh"))):
        beam_io(*command)
    names = {}
    for code in blocks(f"docs/{name}.md", "python") if python else ():
        exec(code, names)
    return names


@pytest.fixture
def maps():
    whole = climate.maps(0, 90, ny=13)
    for at in (0, 45):
        climate.save(whole.isel(time=slice(at, at + 45)), Path(f"data/tas_{at}.nc"))
    return whole


@pytest.fixture
def typed_cells():
    genes = ["MT-1", *(f"g{n}" for n in range(364))]
    made = [cells.sample(name, 20, genes, obs={"cell_type": list("TB" * 10)}) for name in "ab"]
    return cells.concatenated(cells.save_all(made, Path("samples")))


def test_the_netcdf_page(maps):
    for member in (1, 2):
        for at in (0, 3):
            climate.save(climate.maps(at) + member, Path(f"runs/run{member}_{at}.nc"))
    run_page("netcdf")
    climate.assert_equal(stored("tas.zarr"), maps)
    np.testing.assert_array_equal(
        stored("ensemble.zarr").tas.sel(member=2), climate.maps(0, 6).tas + 2
    )
    small = stored("small.zarr").tas
    assert (small.encoding["chunks"][0], small.attrs["keepbits"]) == (1, 7)


def test_the_computing_page(maps):
    run_page("computing")
    spring = maps.sel(lat=slice(30, 60), time=slice("2000-03", "2000-05"))
    climate.assert_equal(stored("spring.zarr"), spring.rename(tas="t2m"))
    climate.assert_equal(stored("series.zarr"), maps - 273.15)


@pytest.mark.parametrize("page", ["targets", "references"])
def test_the_pages_that_open_their_store(maps, page):
    climate.assert_equal(run_page(page)["ds"].load(), maps)


def test_the_guarantees_page(maps):
    run_page("guarantees")
    climate.assert_equal(stored("tas.zarr"), maps)


def test_the_h5ad_page(typed_cells):
    run_page("h5ad", python=False)  # Its loader needs annbatch, which only the benchmarks install.
    assert (cells.stored("atlas.zarr").X != typed_cells.X).nnz == 0
    assert "pct_counts_mt" in cells.stored("qc.zarr").obs
    good = typed_cells.obs_names[typed_cells.X.getnnz(1) >= 200]
    assert list(cells.stored("good.zarr").obs_names) == list(good)
    assert sorted(cells.stored("train.zarr").obs_names) == sorted(typed_cells.obs_names)


def test_the_samples_page(typed_cells):
    (sheet,) = blocks("docs/samples.md", "csv")
    Path("samples.csv").write_text(sheet)
    run_page("samples")
    assert list(cells.stored("atlas.zarr").obs["donor"]) == ["007"] * 20 + ["012"] * 20
    assert (typed_cells.X[::2, 1:] != cells.stored("t_cells.zarr").X).nnz == 0
