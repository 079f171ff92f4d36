"""Adds to the working folder what an archive of stores lacks, with the beam_io that is imported.

    python -m tests.stores.write [--later]

It was run under Python 3.11 and then 3.12, with the release first on the path. The older one goes
first because icechunk 1 cannot open a repository that icechunk 2 made. An archive is never written
again: this is its record, and a start for the archive of the next format.
"""

import os
import sys

import numpy as np
import xarray as xr

from tests.support import cells, climate
from tests.support.released_jobs import HERE, JOBS, LATER_JOBS, UNFINISHED, cached

DAYS = ((0, 20), (20, 40), (60, 31), (91, 30))
"""Each file's first day and length. January spans two files, and the others end with a month."""
SIMULATION = {"source_id": "MODEL-A", "experiment_id": "historical", "variant_label": "r1i1p1f1"}


def write_sources(folder, later):
    for n, days in enumerate(DAYS):
        maps = climate.maps(*days).assign_attrs(SIMULATION, title="Maps", status="final")
        climate.save(maps, folder / f"tas_{n}.nc")
        cells.save(donor(n), folder / f"donor_{n}.h5ad")
        if later:
            member = maps.assign_attrs(variant_label=f"r{n + 1}i1p1f1")
            climate.save(member, folder / f"member_{n}.nc")
            continue
        run = xr.Dataset({"v": (("time", "x"), np.arange(800.0).reshape(4, 200) % 7 + n)})
        climate.save(run, folder / f"run_{n}.nc")
        if n == 1:
            for name in ("issue-0/tas_1.nc", "preliminary.nc"):
                climate.save(maps.assign(tas=maps.tas.copy(data=maps.tas + 1)), folder / name)
    for file in folder.rglob("*"):
        os.utime(file, (1_700_000_000,) * 2)  # Whole seconds, which a tar file keeps.


def donor(number):
    """No cell has the gene E, and only `raw` has F."""
    obs = {"n": np.arange(8), "kind": list("ab" if number % 2 else "bc") * 4}
    sample = cells.sample(f"d{number}_", 8, "ABCDEF", obs=obs)
    sample.raw = sample
    sample = sample[:, :5].copy()
    sample.X = sample.X.multiply(np.array([1, 1, 1, 1, 0], "f4")).tocsr()
    sample.X.eliminate_zeros()
    sample.layers["logs"] = sample.X.log1p()
    return sample


def write_store(job, target):
    for run, listed in enumerate(job.history):
        files = [job.files(HERE)[n] if isinstance(n, int) else HERE / "sources" / n for n in listed]
        job.start(files, target, if_exists=job.grows if run else "fail").finish()
    job.assert_holds(target, job.files(HERE)[: job.held])


def write_unfinished():
    for name, (job, if_exists) in UNFINISHED.items():
        if if_exists != "resume":
            write_store(job, HERE / name)
        job.start(job.files(HERE), HERE / name, if_exists=if_exists).write()


def write_cache():
    for job in (JOBS["maps"], JOBS["atlas"]):
        cached(job, HERE / "cache").elements(job.files(HERE)[: job.held])


def main(later):
    if not (HERE / "sources").exists():
        write_sources(HERE / "sources", later)
        if not later:
            write_unfinished()
            write_cache()
    for name, job in (LATER_JOBS if later else JOBS).items():
        if not (target := HERE / job.store(name)).exists():
            print(target.name, flush=True)
            write_store(job, target)


if __name__ == "__main__":
    main("--later" in sys.argv)
