"""The jobs whose stores are kept in tests/stores/version-2*, and what each store should hold.

The same definitions wrote the stores, through `tests.stores.write`, and continue them in the tests.
A store knows its job's function by its code, so the functions here must stay as they are.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import anndata
import numpy as np

import beam_io
from tests.support import cells, climate, references, released, repositories, serial

HERE = Path("/proc/self/cwd")
"""The working folder, by an absolute path that is the same on every Linux machine."""
PYTHON = "{}.{}".format(*sys.version_info)
SESSION = ";jsessionid=0123456789"


def celsius(dataset):
    return dataset.assign(tas=(dataset.tas - 273.15).assign_attrs(units="degC"))


def monthly_mean(dataset):
    return dataset.resample(time="MS").mean()


def on_disk(files):
    """Their paths. The working folder must be the unpacked archive."""
    return [str(HERE / "sources" / file.name) for file in files]


def with_session(files):
    return released.published(files, SESSION)


def opened(opener, *transforms, step=released.unchanged, urls=released.published):
    """A job's elements, from files that pass an opener, a `beam.Map` of `step`, and transforms."""

    def elements(files):
        pipeline = serial.Pipeline()
        found = pipeline.create(urls(files)) | opener
        found = pipeline.create([(key, step(value)) for key, value in found])
        for transform in transforms:
            found |= transform
        return found

    return elements


def numbered(read):
    """A job's elements, from values that have integer keys and no file behind them."""
    return lambda files: serial.Pipeline().create(list(enumerate(map(read, files))))


def in_memory(file):
    return climate.read(file).drop_encoding()


_STAGED_MAPS, _STAGED_CELLS = opened(beam_io.OpenNetCDF()), opened(beam_io.OpenH5AD())


@dataclass(frozen=True, kw_only=True)
class Job:
    """A job on four files, of which the release's store has the first two or three."""

    sources: str
    """A glob in the archive's folder `sources`, which matches four files."""
    elements: Callable
    writer: Callable
    options: dict = field(default_factory=dict)
    history: tuple = ((0, 1),)
    """What each run of the release listed: files by their number, or by their path."""
    grows: str | None = "append"
    """The `if_exists` of every run after the first."""
    by_python: bool = False
    """The release knew the sources by what varies with Python, so each Python has a store."""

    def files(self, folder):
        return sorted(folder.glob(f"sources/{self.sources}"))

    @property
    def held(self):
        """How many of the files the store has."""
        return self.history[-1][-1] + 1

    def store(self, name):
        return f"{name}-{PYTHON}" if self.by_python else name

    def start(self, files, target, **options):
        return serial.Run(self.elements(files), self.writer(target, **self.options | options))


@dataclass(frozen=True, kw_only=True)
class Maps(Job):
    sources: str = "tas_*.nc"
    elements: Callable = _STAGED_MAPS
    writer: Callable = beam_io.WriteToZarr
    options: dict = field(default_factory=lambda: {"chunks": {"time": 25}})
    expected: Callable = released.unchanged
    """Of the files as xarray joins them."""

    def read(self, target):
        if self.writer is beam_io.WriteReferences:
            protocol = "file" if target.name.startswith("disk") else "released"
            return references.read(target, {"remote_protocol": protocol})
        return (repositories.dataset if "icechunk" in self.options else climate.stored)(target)

    def assert_holds(self, target, files):
        climate.assert_equal(self.read(target), self.expected(climate.joined(files)))


@dataclass(frozen=True, kw_only=True)
class Atlas(Job):
    sources: str = "donor_*.h5ad"
    elements: Callable = _STAGED_CELLS
    writer: Callable = beam_io.WriteToAnnDataZarr
    expected: Callable = released.unchanged
    """Of each file as anndata reads it."""

    def read(self, target):
        return (repositories.atlas if "icechunk" in self.options else cells.stored)(target)

    def assert_holds(self, target, files):
        samples = {file.stem: self.expected(cells.read(file)) for file in files}
        naming = {name: self.options.get(name) for name in ("label", "index_unique")}
        expected, found = anndata.concat(samples, join="outer", **naming), self.read(target)
        if min_cells := self.options.get("min_cells"):
            expected = expected[:, (cells.dense(expected.X) > 0).sum(axis=0) >= min_cells]
        if "shuffle" in self.options:
            assert list(found.obs_names) != list(expected.obs_names)
            assert sorted(found.obs_names) == sorted(expected.obs_names)
            found = found[expected.obs_names]
        cells.assert_concatenation(found, expected)
        if self.options.get("qc"):
            totals = cells.dense(expected.X).sum(axis=0)
            np.testing.assert_allclose(found.var["total_counts"], totals, rtol=1e-6)


def from_raw(sample):
    return anndata.AnnData(sample.raw.X, sample.obs, sample.raw.var)


def from_logs(sample):
    return anndata.AnnData(sample.layers["logs"], sample.obs, sample.var)


_ZARR_2 = {"zarr_format": 2}
_ICECHUNK = {"icechunk": True, "chunks": {"time": 25}}
_UNORDERED = Maps(sources="run_*.nc", options={"concat_dim": "time", "chunks": {"time": 3}})
_APPLIED = Maps(
    elements=opened(beam_io.OpenNetCDF(), beam_io.Apply(celsius)), expected=celsius, by_python=True
)
_REFERENCES = Maps(
    sources="run_*.nc",
    elements=opened(beam_io.OpenNetCDF("ranges")),
    writer=beam_io.WriteReferences,
    options={"concat_dim": "time"},
    grows=None,
)
_DISK_REFERENCES = replace(_REFERENCES, elements=opened(beam_io.OpenNetCDF("ranges"), urls=on_disk))
_FILTERS = {"keep_cells": "n > 0", "min_cells": 3, "label": "donor", "index_unique": "-"}

JOBS = {
    "maps": Maps(),
    "maps-zarr-2": Maps(options=_ZARR_2 | {"chunks": {"time": 25}}),
    "maps-memory": Maps(elements=opened(beam_io.OpenNetCDF("memory"))),
    "maps-selected": Maps(
        elements=opened(beam_io.OpenNetCDF(), step=released.selected), expected=released.selected
    ),
    "maps-loaded": Maps(elements=opened(beam_io.OpenNetCDF(), step=celsius), expected=celsius),
    "maps-applied": _APPLIED,
    "maps-monthly": Maps(
        elements=opened(
            beam_io.OpenNetCDF(), beam_io.Rechunk({"time": "MS"}), beam_io.Apply(monthly_mean)
        ),
        expected=monthly_mean,
        by_python=True,
    ),
    "maps-appended": Maps(history=((0, 1), (0, 1, 2))),
    "maps-numbered": Maps(elements=numbered(in_memory)),
    "maps-session": Maps(elements=opened(beam_io.OpenNetCDF(), urls=with_session)),
    "maps-applied-session": replace(
        _APPLIED, elements=opened(beam_io.OpenNetCDF(), beam_io.Apply(celsius), urls=with_session)
    ),
    "maps-updated": Maps(
        options=_ICECHUNK, history=((0, "issue-0/tas_1.nc"), (0, 1, 2)), grows="update"
    ),
    "maps-superseded": Maps(
        options=_ICECHUNK, history=((0, "preliminary.nc"), (0, "preliminary.nc", 1)), grows="update"
    ),
    "maps-applied-icechunk": replace(_APPLIED, options=_ICECHUNK, grows="update"),
    "unordered": _UNORDERED,
    "unordered-icechunk": replace(
        _UNORDERED, options=_UNORDERED.options | {"icechunk": True}, grows="update"
    ),
    "unordered-numbered": replace(_UNORDERED, elements=numbered(in_memory)),
    "unordered-dask": replace(
        _UNORDERED, elements=numbered(lambda f: in_memory(f).chunk(time=3) + 0), by_python=True
    ),
    "disk-unordered": replace(_UNORDERED, elements=opened(beam_io.OpenNetCDF(), urls=on_disk)),
    "references.json": _REFERENCES,
    "references.parquet": _REFERENCES,
    "disk-references.json": _DISK_REFERENCES,
    "disk-references.icechunk": replace(
        _DISK_REFERENCES, options={"concat_dim": "time", "icechunk": True}
    ),
    "atlas": Atlas(options={"qc": True}),
    "atlas-zarr-2": Atlas(options=_ZARR_2),
    "atlas-shuffled": Atlas(options=_FILTERS | {"shuffle": 0}, expected=lambda data: data[1:]),
    "atlas-raw": Atlas(elements=opened(beam_io.OpenH5AD(x="raw")), expected=from_raw),
    "atlas-numbered": Atlas(elements=numbered(cells.read)),
    "atlas-loaded": Atlas(
        elements=opened(beam_io.OpenH5AD(), step=released.filtered), expected=lambda data: data[1:]
    ),
    "atlas-session": Atlas(elements=opened(beam_io.OpenH5AD(), urls=with_session)),
    "atlas-icechunk": Atlas(options={"icechunk": True}, history=((0, 1), (0, 1, 2))),
    "disk-atlas": Atlas(elements=opened(beam_io.OpenH5AD(), urls=on_disk)),
}
"""Those of version-2.tar.xz, which release dfb2ebd wrote."""

UNFINISHED = {
    f"{name}-{state}": (JOBS[name], if_exists)
    for name in ("maps", "atlas", "unordered-icechunk")
    for state, if_exists in (("begun", "resume"), ("growing", JOBS[name].grows))
}
"""Its jobs on all four files that stopped before the commit, and the `if_exists` that ends each."""

LATER_JOBS = {
    "later-maps": Maps(options={"chunks": {"time": 25}, "attrs": {"title": "Set by the job"}}),
    "later-maps-accepted": Maps(
        sources="member_*.nc", options={"chunks": {"time": 25}, "accept": ["spliced-members"]}
    ),
    "later-maps-applied": replace(_APPLIED, options=_ICECHUNK, grows="update"),
    "later-atlas": Atlas(options={"qc": True}),
    "later-atlas-accepted": Atlas(
        elements=opened(beam_io.OpenH5AD(x="layers/logs")),
        options={"qc": True, "accept": ["not-counts"]},
        expected=from_logs,
    ),
}
"""Those of version-2-later.tar.xz, which release 76f51fd wrote."""


def cached(job, cache):
    """The job, reading through a cache."""
    opener = beam_io.OpenNetCDF if isinstance(job, Maps) else beam_io.OpenH5AD
    return replace(job, elements=opened(opener(cache=str(cache))))
