"""Write an archive's monthly climatology, and each step's standardised anomaly from it.

python pipelines/anomalies.py 'gs://bucket/tas_*.nc' gs://bucket/folder [BEAM OPTIONS]
"""

import sys

import apache_beam as beam
import xarray as xr

import beam_io


def standardise(dataset: xr.Dataset, climatology: xr.Dataset) -> xr.Dataset:
    anomaly = dataset["tas"].groupby("time.month") - climatology["tas_mean"]
    scaled = anomaly.groupby("time.month") / climatology["tas_std"]
    return scaled.assign_attrs(units="1", long_name="standardised anomaly").to_dataset(name="tas")


def run(sources: str, folder: str, *beam_options: str) -> None:
    runner = None if beam_options else beam_io.LocalRunner()
    with beam.Pipeline(runner, argv=list(beam_options)) as pipeline:
        datasets = pipeline | beam_io.ListFiles(sources) | beam_io.OpenNetCDF()
        climatology = datasets | beam_io.Reduce("time.month", ["mean", "std"])
        anomalies = datasets | beam_io.Apply(standardise, climatology)
        climatology | "WriteClimatology" >> beam_io.WriteToZarr(f"{folder}/climatology.zarr")
        anomalies | "WriteAnomalies" >> beam_io.WriteToZarr(f"{folder}/anomalies.zarr")


if __name__ == "__main__":
    run(*sys.argv[1:])
