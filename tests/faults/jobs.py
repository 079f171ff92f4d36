"""The jobs of the campaign, and their tiny sources."""

from dataclasses import dataclass, replace

import numpy as np

import beam_io
from beam_io.engine.target import IfExists
from tests.faults.workers import Pipeline
from tests.support import cells, climate

VARIANTS = {
    "blocks": ("nc", {"chunks": {"time": 4}}),
    "two passes": ("nc", {"chunks": {"time": 8, "lat": 1, "lon": 1}}),
    "uncompressed": ("nc", {"chunks": {"time": 4}, "compressor": "none"}),
    "cells": ("h5ad", {"chunk_rows": 4, "compressor": "none"}),
    "qc": ("h5ad", {"qc": True}),
    "shuffle": ("h5ad", {"shuffle": 7}),
}
OLD, OURS, THEIRS = ("a",), ("b", "c"), ("d", "e")
SWAPPED = {"b": "b2", "c": "c2"}
"""Another version of a source: as long, with the same steps or cells, and with other values."""
PRELIMINARY = "b1"
"""What an update finds in the store in the place of "b", in a chunk that it shares with "a"."""


def updated(held, sources):
    """A source has the steps that its first letter stands for."""
    return tuple(sorted({name[0]: name for name in (*held, *sources)}.values()))


def write_sources(folder):
    climate.save(climate.maps(3, 3, ny=2, nx=3) - 100, folder / f"{PRELIMINARY}.nc")
    for place, name in enumerate(OLD + OURS + THEIRS):
        for more, version in enumerate(filter(None, (name, SWAPPED.get(name)))):
            dataset = climate.maps(3 * place, 3, ny=2, nx=3) + 100 * more
            format = "NETCDF4" if name == "c" else "NETCDF3_64BIT"
            climate.save(dataset, folder / f"{version}.nc", format, unlimited=["time"])
            # References need files that are stored alike.
            climate.save(dataset, folder / f"{version}.cdf", "NETCDF3_64BIT", unlimited=["time"])
            sample = cells.sample(name, 3, obs={"n": np.arange(3) + 10 * place + more})
            sample.X.data += more
            cells.save(sample, folder / f"{version}.h5ad")


@dataclass(frozen=True)
class Job:
    variant: str
    zarr_format: int
    if_exists: IfExists
    sources: tuple[str, ...]
    in_bucket: bool
    over_http: bool
    describes: bool
    """Whether it describes the files. Reusing an earlier run's descriptions saves a third."""
    icechunk: bool = False
    references: str = ""
    """The suffix of a kerchunk target."""

    @property
    def store(self):
        return f"store.{self.references or 'zarr'}"

    @property
    def suffix(self):
        return VARIANTS[self.variant][0]

    @property
    def options(self):
        return VARIANTS[self.variant][1]

    def graph(self, site, pipeline):
        opener, writer = {
            "nc": (beam_io.OpenNetCDF, beam_io.WriteToZarr),
            "h5ad": (beam_io.OpenH5AD, beam_io.WriteToAnnDataZarr),
        }[self.suffix]
        place = site.place(self)
        suffix = "cdf" if self.references else self.suffix
        urls = [site.url(f"{name}.{suffix}", self.over_http) for name in self.sources]
        opened = pipeline.create(urls) | opener(staging_dir=site.root / "staging")
        options = {"if_exists": self.if_exists, "storage_options": place.options}
        if self.references:
            return opened | beam_io.WriteReferences(place.url(self.store), **options)
        options |= {"zarr_format": self.zarr_format, "icechunk": self.icechunk, **self.options}
        return opened | writer(place.url(self.store), **options)

    def run(self, site, tries=1):
        results = self.graph(site, Pipeline(tries))
        step, key = results.pipeline.steps["Describe"], replace(self, if_exists="fail")
        step.outputs = None if self.describes else site.memo.get(key)
        (result,) = results
        if not self.describes:
            site.memo[key] = step.outputs
        return result
