"""The command leaves out Beam's connectors, unless a user's function might need them."""

import subprocess
import sys

import pytest
import xarray as xr

pytestmark = pytest.mark.slow

STEPS = """
import apache_beam as beam

def note_filesystem(ds):
    found = beam.io.filesystems.FileSystems.get_filesystem("gs://bucket/name")
    return ds.assign_attrs(connectors=f"{found.scheme()} {beam.io.ReadFromParquet.__name__}")
"""


def copy(folder, *flags):
    """Runs the command in a new interpreter, and returns the modules that it loaded."""
    xr.Dataset({"tas": ("time", [1.0, 2.0])}, {"time": [0, 1]}).to_netcdf(folder / "in.nc")
    command = [sys.executable, "-v", "-m", "beam_io", "netcdf", "in.nc", "--target", "out.zarr"]
    run = subprocess.run([*command, *flags], capture_output=True, text=True, cwd=folder, check=True)
    return {line.split("'")[1] for line in run.stderr.splitlines() if line.startswith("import '")}


def test_a_plain_copy_imports_no_client_of_a_cloud_service(tmp_path):
    loaded = copy(tmp_path)
    assert "apache_beam.io.iobase" in loaded
    clients = {"google.cloud.storage", "google.cloud.bigquery", "google.cloud.pubsub", "pymongo"}
    assert not loaded & {*clients, "google.cloud.dataflow", "azure.storage.blob", "apitools"}
    assert xr.open_zarr(tmp_path / "out.zarr").tas.values.tolist() == [1, 2]


def test_a_users_function_has_all_of_beam(tmp_path):
    (tmp_path / "steps.py").write_text(STEPS)
    copy(tmp_path, "--apply", "steps:note_filesystem")
    assert xr.open_zarr(tmp_path / "out.zarr").attrs["connectors"] == "gs ReadFromParquet"
