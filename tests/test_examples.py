"""The code in the README, the docs and pipelines/."""

import os
import re
import runpy
import shlex
import sys
from pathlib import Path
from typing import get_args

import apache_beam as beam
import numpy as np
import pandas as pd
import pytest
import xarray as xr

from beam_io.cli.arguments import build_parser
from beam_io.h5ad.options import Acceptable as h5ad_words
from beam_io.netcdf.options import Acceptable as netcdf_words
from tests.support import ROOT, cells, climate, repositories, runners, services, slow, studies
from tests.support.command import beam_io


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.S)


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """The files that the README speaks of."""
    monkeypatch.chdir(tmp_path)
    maps = [climate.save(climate.maps(3 * i), tmp_path / f"data/tas_{i}.nc") for i in range(2)]
    samples = [cells.sample("a", obs={"predicted_doublet": np.arange(5) == 1}), cells.sample("b")]
    return maps, cells.save_all(samples, tmp_path / "samples")


def commands_in(text):
    lines = os.path.expandvars(text.replace("\\\n", " ")).splitlines()
    words = (
        shlex.split(line, comments=True) for line in lines if line.strip().startswith("beam-io ")
    )
    return [command[1:] for command in words]


def test_the_readmes_commands(workspace):
    commands = commands_in("".join(blocks("README.md", "sh")))
    assert [command[0] for command in commands] == ["netcdf", "h5ad", "report"]
    for command in commands:
        beam_io(*command)
    assert "6 steps" in Path("tas.report.html").read_text()
    climate.assert_equal(climate.stored("tas.zarr"), climate.joined(workspace[0]))
    cells.assert_concatenation(cells.stored("atlas.zarr"), cells.concatenated(workspace[1]))


def test_each_commands_help_has_an_example_that_it_accepts(capsys):
    for name in ("netcdf", "h5ad", "report", "verify", "demo"):
        with pytest.raises(SystemExit):
            build_parser().parse_args([name, "--help"])
        examples = commands_in(capsys.readouterr().out)
        assert {build_parser().parse_args(example).command for example in examples} == {name}


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_the_how_to_page(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BEAM_OPTIONS", "--runner=FnApiRunner")
    whole = climate.maps(0, 60, ny=13, nx=28)
    for at in (0, 20, 40):
        climate.save(whole.isel(time=slice(at, at + 20)), tmp_path / f"data/tas_{at}.nc")
    genes = [*(f"MT-{n}" for n in range(30)), *(f"g{n}" for n in range(335))]
    files = cells.save_all([cells.sample(name, 20, genes) for name in "ab"], tmp_path / "samples")

    climate.save_runs(tmp_path / "runs")
    climate.save(whole, tmp_path / "cmip/A/day/tas_day_A_2000.nc")

    commands = commands_in("".join(blocks("docs/how-to.md", "sh")))
    for command in commands:
        beam_io(*command)
    (code,) = blocks("docs/how-to.md", "python")
    exec(code, {})

    europe = whole.sel(lat=slice(35, 70), lon=slice(0, 40))
    climate.assert_equal(climate.stored("europe.zarr"), europe)
    xr.testing.assert_allclose(
        climate.stored("monthly.zarr").tas, whole.tas.resample(time="MS").mean()
    )
    by_month = whole.tas.groupby("time.month")
    xr.testing.assert_allclose(
        climate.stored("anomalies.zarr").tas, by_month - by_month.mean(), atol=0.01
    )
    assert climate.stored("series.zarr").tas.encoding["chunks"] == (60, 10, 10)
    climate.assert_same_values(climate.stored("out/A/tas.zarr").tas, whole.tas)
    for name in ("series.zarr", "cluster.zarr"):
        climate.assert_equal(climate.stored(name), whole)
    climate.assert_equal(xr.load_dataset("tas.json", engine="kerchunk"), whole)

    climate.save(climate.maps(60, 5, ny=13, nx=28), tmp_path / "data/tas_60.nc")
    beam_io(*next(command for command in commands if "update" in command))
    current = repositories.dataset(tmp_path / "tas.icechunk")
    climate.assert_equal(current, climate.maps(0, 65, ny=13, nx=28))

    forecast = repositories.dataset(tmp_path / "forecast.icechunk").tas.sel(member=1, lead=12)
    assert list(forecast.isnull().all(["lat", "lon"])) == [False, False, True, False]
    climate.save_runs(tmp_path / "runs", days=[2])
    beam_io(*next(command for command in commands if "forecast.icechunk" in command))
    forecast = repositories.dataset(tmp_path / "forecast.icechunk").tas.sel(member=1, lead=12)
    np.testing.assert_array_equal(forecast, climate.maps(0, 4).tas + 112)

    both = cells.concatenated(files, index_unique="-")
    counts = both.X.toarray()
    good = ((counts > 0).sum(1) >= 200) & (counts[:, :30].sum(1) < counts.sum(1) / 10)
    assert 0 < good.sum() < len(good)
    assert sorted(cells.stored("train.zarr").obs_names) == sorted(both.obs_names[good])
    assert f"{good.sum()} cells kept" in Path("train.report.html").read_text()


@pytest.mark.slow
def test_the_readmes_pipeline(workspace):
    (code,) = blocks("README.md", "python")
    exec(code, {})
    expected = (climate.joined(workspace[0]) - 273.15).rename(tas="t2m")
    climate.assert_equal(climate.stored("t2m.zarr"), expected)


@pytest.mark.parametrize("runner", ["FnApiRunner", slow("DirectRunner")])
def test_the_unit_test_in_the_docs(tmp_path, monkeypatch, runner):
    flags = [f"--prism_location={services.program('prism')}"] if runner == "DirectRunner" else []
    real = beam.Pipeline
    (code,) = blocks("docs/runners.md", "python")
    assert len([line for line in code.splitlines() if line.strip()]) <= 10
    exec(code, names := {})
    names["beam"] = type("Beam", (), vars(beam) | {"Pipeline": lambda _: real(runner, argv=flags)})
    names["test_my_pipeline"](tmp_path)
    assert (tmp_path / "out.zarr").exists()


def run_script(name, monkeypatch, *arguments):
    monkeypatch.setattr(
        sys, "argv", [name, *map(str, arguments), "--runner=FnApiRunner", *runners.THREADS]
    )
    runpy.run_path(str(ROOT / "pipelines" / name), run_name="example")["run"](*sys.argv[1:])


def test_every_pipeline_has_a_test_below():
    assert {path.name for path in (ROOT / "pipelines").glob("*.py")} == {
        "netcdf_to_zarr.py",
        "monthly_means.py",
        "anomalies.py",
        "atlas.py",
        "split.py",
        "pseudobulk.py",
        "recipe.py",
    }


def test_netcdf_to_zarr(workspace, target, monkeypatch):
    run_script("netcdf_to_zarr.py", monkeypatch, "data/tas_*.nc", target)
    np.testing.assert_array_equal(
        climate.stored(target).t2m, climate.joined(workspace[0]).tas - 273.15
    )


@pytest.mark.slow
def test_monthly_means(tmp_path, target, monkeypatch):
    whole = climate.maps(0, 31 + 29, ("u", "v", "other"), ny=5).isel(lat=slice(None, None, -1))
    climate.save_all([whole.isel(time=slice(at, at + 20)) for at in (0, 20, 40)], tmp_path / "in")
    run_script("monthly_means.py", monkeypatch, tmp_path / "in", target)
    speed = np.hypot(whole.u, whole.v).sel(lat=[0, 30, 60]).resample(time="MS").mean()
    xr.testing.assert_allclose(climate.stored(target).speed, speed)


@pytest.mark.slow
def test_anomalies(tmp_path, monkeypatch):
    whole = climate.maps(0, 400)
    climate.save_all([whole.isel(time=slice(at, at + 200)) for at in (0, 200)], tmp_path / "in")
    run_script("anomalies.py", monkeypatch, tmp_path / "in", tmp_path)
    by_month, climatology = (
        whole.tas.groupby("time.month"),
        climate.stored(tmp_path / "climatology.zarr"),
    )
    np.testing.assert_allclose(climatology.tas_mean, by_month.mean(), rtol=1e-5)
    expected = (by_month - by_month.mean()).groupby("time.month") / by_month.std()
    xr.testing.assert_allclose(climate.stored(tmp_path / "anomalies.zarr").tas, expected, atol=1e-4)


def test_atlas(workspace, target, monkeypatch):
    run_script("atlas.py", monkeypatch, "samples", target)
    expected = cells.concatenated(workspace[1], label="sample", index_unique="-")
    cells.assert_concatenation(cells.stored(target), expected[expected.obs_names != "a1-s0"])


@pytest.mark.slow
def test_split(tmp_path, monkeypatch):
    truths = [studies.counts_of("a", 80), studies.counts_of("b", 60, np.arange(140))]
    cells.save_all(truths, tmp_path / "in")
    run_script("split.py", monkeypatch, tmp_path / "in", tmp_path / "train", tmp_path / "held")
    train, held = (cells.stored(tmp_path / name) for name in ("train", "held"))
    expected = studies.in_memory(truths, normalize=1e4, log1p=True)
    for part in (train, held):
        part.obs_names = part.obs_names.str[:-3]
        np.testing.assert_allclose(part.X.toarray(), expected[part.obs_names].X.toarray(), 1e-6)
    assert sorted([*train.obs_names, *held.obs_names]) == sorted(expected.obs_names)
    assert 5 < held.n_obs < 25
    np.testing.assert_allclose(train.var["mean"], train.X.toarray().mean(axis=0), 1e-5)


@pytest.mark.slow
def test_pseudobulk(tmp_path, target, monkeypatch):
    truths = [studies.counts_of("a", 10_050), studies.counts_of("b", layout="dense")]
    for truth, types in zip(truths, (["T", "B", None], ["T", "NK"]), strict=True):
        truth.obs["type"] = pd.Categorical(np.resize(types, truth.n_obs))
    files = cells.save_all(truths, tmp_path / "in")
    run_script("pseudobulk.py", monkeypatch, tmp_path / "in", "type", target)
    whole, store = cells.concatenated(files, label="sample"), cells.stored(target)
    groups = whole.to_df().groupby([whole.obs["sample"], whole.obs["type"]], observed=True)
    assert list(store.obs_names) == ["B-s0", "T-s0", "NK-s1", "T-s1"]
    pairs = list(zip(store.obs["sample"], store.obs["type"], strict=True))
    np.testing.assert_array_equal(store.X.toarray(), groups.sum().loc[pairs])
    assert list(store.obs["n_cells"]) == list(groups.size().loc[pairs])


def test_recipe(tmp_path, server, monkeypatch):
    whole = climate.maps(0, 366 + 365 + 365, ("tas", "pr"))
    for year, part in whole.groupby("time.year"):
        for name in whole:
            climate.save(part[[name]], tmp_path / f"archive/{name}_{year}.nc")
    run_script("recipe.py", monkeypatch, server.url("archive"), tmp_path)
    store = climate.stored(tmp_path / "climate.zarr", consolidated=True)
    xr.testing.assert_identical(store, whole.rename(lat="latitude", lon="longitude"))
    assert (store.tas.encoding["chunks"][0], store.time.encoding["chunks"]) == (100, (1096,))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_docs_link_only_to_what_exists():
    for page in (ROOT / "README.md", ROOT / "CHANGELOG.md", *(ROOT / "docs").glob("*.md")):
        for link, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", page.read_text()):
            linked = page.parent / link if link else page
            assert linked.exists(), (page, link)
            assert not anchor or anchor in anchors(linked), (page, link, anchor)


def test_the_reference_explains_every_word_for_accept():
    words = {*get_args(netcdf_words), *get_args(h5ad_words)}
    section = (ROOT / "docs/reference.md").read_text().partition("## Accepting a refusal")[2]
    explained = re.findall(r"^\| `([a-z-]+)` \|", section, re.M)
    assert sorted(explained) == sorted(words), (
        'Give each word of `Acceptable` one row under "Accepting a refusal" in docs/reference.md.'
    )
