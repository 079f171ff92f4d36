"""The code in the README, the docs and pipelines/."""

import re
import runpy
import shlex
import sys

import apache_beam as beam
import numpy as np
import pytest
import xarray as xr

from beam_io.cli.arguments import OPENER, WRITER
from tests.support import ROOT, cells, climate, runners, services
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


def test_the_readmes_commands(workspace):
    lines = [line for block in blocks("README.md", "sh") for line in block.splitlines()]
    commands = [
        shlex.split(line, comments=True)[1:] for line in lines if re.match("beam-io (?!demo)", line)
    ]
    assert [command[0] for command in commands] == ["netcdf", "h5ad"]
    for command in commands:
        beam_io(*command)
    climate.assert_equal(climate.stored("tas.zarr"), climate.joined(workspace[0]))
    cells.assert_concatenation(cells.stored("atlas.zarr"), cells.concatenated(workspace[1]))


def test_the_readmes_pipeline(workspace, monkeypatch):
    monkeypatch.setattr(
        "apache_beam.options.pipeline_options.StandardOptions.DEFAULT_RUNNER", "FnApiRunner"
    )
    (code,) = blocks("README.md", "python")
    exec(code, {})
    climate.assert_equal(climate.stored("t2m.zarr"), climate.joined(workspace[0]).rename(tas="t2m"))


@pytest.mark.parametrize(
    "runner", ["FnApiRunner", pytest.param("DirectRunner", marks=pytest.mark.slow)]
)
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
        "atlas.py",
        "recipe.py",
    }


def test_netcdf_to_zarr(workspace, target, monkeypatch):
    run_script("netcdf_to_zarr.py", monkeypatch, "data/tas_*.nc", target)
    np.testing.assert_array_equal(
        climate.stored(target).t2m, climate.joined(workspace[0]).tas - 273.15
    )


def test_atlas(workspace, target, monkeypatch):
    run_script("atlas.py", monkeypatch, "samples", target)
    expected = cells.concatenated(workspace[1], label="sample", index_unique="-")
    cells.assert_concatenation(cells.stored(target), expected[expected.obs_names != "a1-s0"])


def test_recipe(tmp_path, server, monkeypatch):
    whole = climate.maps(0, 366 + 365 + 365, ("tas", "pr"))
    for year, part in whole.groupby("time.year"):
        for name in whole:
            climate.save(part[[name]], tmp_path / f"archive/{name}_{year}.nc")
    run_script("recipe.py", monkeypatch, server.url("archive"), tmp_path)
    store = climate.stored(tmp_path / "climate.zarr", consolidated=True)
    xr.testing.assert_identical(store, whole.rename(lat="latitude", lon="longitude"))
    assert (store.tas.encoding["chunks"][0], store.time.encoding["chunks"]) == (100, (1096,))


def test_the_docs_name_every_flag_and_link_only_to_what_exists():
    reference = (ROOT / "docs/reference.md").read_text()
    assert [name for name in (*OPENER, *WRITER) if f"`{name}`" not in reference] == []
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        for link in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / link).exists(), (page, link)
