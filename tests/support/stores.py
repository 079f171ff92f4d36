"""Zarr stores and Icechunk repositories as other programs write them, to be read as sources."""

import warnings

import anndata
import xarray as xr

from beam_io.stores import pinning
from tests.support import climate


def save(dataset, path, zarr_format=3, consolidated=True, **encoding):
    with warnings.catch_warnings(action="ignore"):
        dataset.to_zarr(path, zarr_format=zarr_format, consolidated=consolidated, encoding=encoding)
    return path


def like_file(path, zarr_format):
    """A store with a netCDF file's very numbers and attributes, or with None the file itself."""
    if zarr_format is None:
        return path
    dataset = climate.read(path, decode_cf=False).drop_encoding()
    unfilled = [name for name, own in dataset.variables.items() if "_FillValue" not in own.attrs]
    encoding = {name: {"_FillValue": None} for name in unfilled}
    return save(dataset, path.with_suffix(".zarr"), zarr_format, **encoding)


def read(path, **options):
    with warnings.catch_warnings(action="ignore"):
        return xr.open_zarr(path, chunks=None, **{"consolidated": False} | options).load()


def save_cells(data, path, zarr_format=3, **options):
    settings = {"zarr_write_format": zarr_format, "allow_write_nullable_strings": True}
    settings |= {"auto_shard_zarr_v3": False} if zarr_format == 2 else {}
    with warnings.catch_warnings(action="ignore"), anndata.settings.override(**settings):
        data.write_zarr(path, **options)
    return path


def commit(dataset, path, **options):
    """Writes the dataset to the main branch of a repository, which is made if need be."""
    import icechunk

    storage = icechunk.local_filesystem_storage(str(path))
    config = icechunk.RepositoryConfig(inline_chunk_threshold_bytes=0)
    session = icechunk.Repository.open_or_create(storage, config).writable_session("main")
    with warnings.catch_warnings(action="ignore"):
        dataset.to_zarr(session.store, consolidated=False, **options)
    session.commit("maps")
    return path


def on_a_new_worker():
    """Makes this process forget the stores that it has open."""
    pinning._open.clear()
