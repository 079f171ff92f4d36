"""Crop an archive of winds, derive their speed, and write its monthly means.

python pipelines/monthly_means.py 'gs://bucket/wind_*.nc' gs://bucket/speed.zarr [BEAM OPTIONS]
"""

import sys

import apache_beam as beam
import numpy as np
import xarray as xr

import beam_io


def northern_speed(dataset: xr.Dataset) -> xr.Dataset:
    north = dataset.sortby("lat").sel(lat=slice(0, 60))
    speed = np.hypot(north["u"], north["v"])
    return speed.assign_attrs(units="m s-1", long_name="wind speed").to_dataset(name="speed")


def run(sources: str, target: str, *beam_options: str) -> None:
    runner = None if beam_options else beam_io.LocalRunner()
    with beam.Pipeline(runner, argv=list(beam_options)) as pipeline:
        (
            pipeline
            | beam_io.ListFiles(sources)
            | beam_io.OpenNetCDF()
            | beam_io.Apply(northern_speed)
            | beam_io.Reduce("MS")  # Whole months, however the files are cut.
            | beam_io.WriteToZarr(target, chunks={"time": 12})
            | beam.Map(print)
        )


if __name__ == "__main__":
    run(*sys.argv[1:])
