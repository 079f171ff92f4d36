"""The jobs whose stores are kept in tests/stores/version-1*, as the first release wrote them.

A store names each source by its URL and version, so the sources lie in a filesystem where neither
depends on the machine. The archives are never regenerated: a new format version adds its own.
"""

import re
from typing import ClassVar

import fsspec
import numpy as np
import scipy.sparse
import xarray as xr
from fsspec.implementations.memory import MemoryFileSystem

from tests.support import cells, climate, serial


class ReleasedFileSystem(MemoryFileSystem):
    protocol = "released"
    versions: ClassVar[dict] = {}

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("released://"))

    def info(self, path, **options):
        version = self.versions.get(self._strip_protocol(path), "1")
        return super().info(path, **options) | {"ETag": version}


fsspec.register_implementation("released", ReleasedFileSystem, clobber=True)


def published(files, suffix=""):
    """Their URLs. A file in a folder `issue-N` is published as version N, and others as 1."""
    for file in files:
        path, version = f"/sources/{file.name}{suffix}", re.match(r"issue-(.)$", file.parent.name)
        ReleasedFileSystem().pipe_file(path, file.read_bytes())
        ReleasedFileSystem.versions[path] = version[1] if version else "1"
    return [f"released://sources/{file.name}{suffix}" for file in files]


def selected(dataset):
    return dataset.isel(lat=[2, 0, 1], lon=slice(1, None)).transpose("time", "lon", "lat", ...)


def computed(dataset):
    return dataset.assign(tas=dataset.tas - 273.15)


def edited(handle):
    handle.obs["even"] = handle.obs["n"] % 2 == 0
    return handle


def filtered(handle):
    return handle.to_memory()[1:].copy()


def unchanged(value):
    return value


FROM_FILES = {
    "netcdf-staged": ("staged", unchanged),
    "netcdf-memory": ("memory", unchanged),
    "netcdf-selected": ("staged", selected),
    "netcdf-computed": ("staged", computed),
    "h5ad-staged": ("staged", unchanged),
    "h5ad-memory": ("memory", unchanged),
    "h5ad-edited": ("staged", edited),
    "h5ad-filtered": ("staged", filtered),
}


def sources(folder, job):
    return sorted(folder.glob("sources/*.nc" if job.startswith("netcdf") else "sources/*.h5ad"))


def convert(job, files, target, **options):
    materialize, step = FROM_FILES[job]
    if job.startswith("netcdf"):
        options = {"chunks": {"time": 2}} | options
        return serial.netcdf(published(files), target, step, materialize=materialize, **options)
    options = {"label": "file", "qc": True, "chunk_rows": 2} | options
    return serial.h5ad(published(files), target, step, materialize=materialize, **options)


def large_dataset(number):
    """Loaded values are digested in blocks, and this has two."""
    values = np.resize(np.arange(64, dtype="f4") + number, (5, 1024, 1024))
    return xr.Dataset(
        {"v": (("time", "y", "x"), values)}, {"time": climate.maps(5 * number, 5).time}
    )


def large_sample(number):
    matrix = scipy.sparse.csr_matrix(np.full((1100, 1000), number + 1, "f4"))
    return cells.sample(f"c{number}_", 1100, list(map(str, range(1000))), X=matrix)


def dask_dataset(number):
    """With no coordinate that would show a second copy of it to be an overlap."""
    return xr.Dataset({"v": (("time", "x"), np.arange(8.0).reshape(4, 2))}).chunk(time=3) + number
