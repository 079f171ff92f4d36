"""The jobs of the campaign, and their tiny sources."""

from dataclasses import dataclass, replace

import numpy as np

import beam_io
from beam_io.engine.target import IfExists
from tests.faults.workers import Pipeline
from tests.support import cells, climate, small_stores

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
SHAPES = {"series": ("nc",), "gaps": ("gap.nc",), "ensemble": ("m0.nc", "m1.nc")}
"""The suffixes of the netCDF files that stand for one source, in each shape of archive."""


def updated(held, sources):
    """A source has the steps that its first letter stands for."""
    return tuple(sorted({name[0]: name for name in (*held, *sources)}.values()))


def _write_other_shapes(folder, name, place, change):
    """A day is absent after each source with gaps. Versions of an ensemble differ in one member."""
    climate.save(climate.maps(4 * place, 3, ny=2, nx=3) + change, folder / f"{name}.gap.nc")
    for member in (0, 1):
        dataset = climate.maps(3 * place, 3, ny=2, nx=3) + member * (change + 0.5)
        climate.save(dataset.assign_coords(member=member), folder / f"{name}.m{member}.nc")


def write_sources(folder):
    climate.save(climate.maps(3, 3, ny=2, nx=3) - 100, folder / f"{PRELIMINARY}.nc")
    _write_other_shapes(folder, PRELIMINARY, 1, -100)
    for place, name in enumerate(OLD + OURS + THEIRS):
        for more, version in enumerate(filter(None, (name, SWAPPED.get(name)))):
            dataset = climate.maps(3 * place, 3, ny=2, nx=3) + 100 * more
            format = "NETCDF4" if name == "c" else "NETCDF3_64BIT"
            climate.save(dataset, folder / f"{version}.nc", format, unlimited=["time"])
            _write_other_shapes(folder, version, place, 100 * more)
            # References need files that are stored alike.
            climate.save(dataset, folder / f"{version}.cdf", "NETCDF3_64BIT", unlimited=["time"])
            sample = cells.sample(name, 3, obs={"n": np.arange(3) + 10 * place + more})
            sample.X.data += more
            cells.save(sample, folder / f"{version}.h5ad")
    for suffix in ("nc", "h5ad"):
        (folder / f"cut.{suffix}").write_bytes((folder / f"c.{suffix}").read_bytes()[:500])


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
    shape: str = "series"
    skips: bool = False
    """Whether it also lists bad files. It may skip any number, yet no fault may make it do so."""
    small: bool = False
    """Whether a new store on a disk counts as small, and is built aside by one worker."""

    @property
    def store(self):
        return f"store.{self.references or 'zarr'}"

    @property
    def suffix(self):
        return VARIANTS[self.variant][0]

    @property
    def options(self):
        more = {"gaps": {"gaps": "fill"}, "ensemble": {"concat_dim": ["member", "time"]}}
        return VARIANTS[self.variant][1] | more.get(self.shape, {})

    @property
    def suffixes(self):
        """Those of the files that stand for each source."""
        return SHAPES[self.shape] if self.suffix == "nc" else (self.suffix,)

    @property
    def finds(self):
        """The sources of a store that it finds. Where it can take them so, its own come late."""
        old = (*OLD, PRELIMINARY) if self.if_exists == "update" else OLD
        return (*old, THEIRS[0]) if self.shape == "gaps" and self.icechunk else old

    def bad_urls(self, site):
        names = ("absent", "cut") if self.skips else ()
        return [site.url(f"{name}.{self.suffix}", self.over_http) for name in names]

    def graph(self, site, pipeline):
        opener, writer = {
            "nc": (beam_io.OpenNetCDF, beam_io.WriteToZarr),
            "h5ad": (beam_io.OpenH5AD, beam_io.WriteToAnnDataZarr),
        }[self.suffix]
        place = site.place(self)
        suffixes = ["cdf"] if self.references else self.suffixes
        urls = [site.url(f"{n}.{own}", self.over_http) for n in self.sources for own in suffixes]
        opening = {"staging_dir": site.root / "staging", "max_skipped": 100 * self.skips}
        opened = pipeline.create(urls + self.bad_urls(site)) | opener(**opening)
        options = {"if_exists": self.if_exists, "storage_options": place.options}
        if self.references:
            return opened | beam_io.WriteReferences(place.url(self.store), **options)
        options |= {"zarr_format": self.zarr_format, "icechunk": self.icechunk, **self.options}
        with small_stores.allowed(self.small):
            write = writer(place.url(self.store), **options)
        return opened | write

    def run(self, site, tries=1):
        results = self.graph(site, Pipeline(tries))
        steps = {name: results.pipeline.steps[name] for name in ("Open", "Describe")}
        key = replace(self, if_exists="fail")
        for name, step in steps.items():
            step.outputs = None if self.describes else site.memo.get((key, name))
        (result,) = results
        if not self.describes:
            site.memo |= {(key, name): step.outputs for name, step in steps.items()}
        if (skipped := [file.name for file in result.skipped]) != self.bad_urls(site):
            raise AssertionError(f"the job skipped {skipped}")
        return result
