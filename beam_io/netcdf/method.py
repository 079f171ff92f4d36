"""A dataset's method: the options and functions that opened, selected and computed it.

The manifest records it, so that a later job can tell whether it treats its files the same way.
"""

import json
import sys
from dataclasses import replace
from typing import Any

import xarray as xr

from beam_io.netcdf.provenance import DatasetProvenance


def method_of(dataset: xr.Dataset) -> tuple[str, str]:
    """Returns the options as JSON text and the functions' token, as an `Input` holds them."""
    known = DatasetProvenance.of(dataset)
    return sys.intern(json.dumps(known.options)), known.token


def with_method(dataset: xr.Dataset, token: str = "", **options: Any) -> xr.Dataset:
    """Records a function's token, and those options that are set, in the dataset itself.

    The options are JSON values under their public names.
    """
    given = {name: value for name, value in options.items() if value}
    if given or token:
        old = DatasetProvenance.of(dataset)
        replace(old, options={**old.options, **given}, token=token or old.token).attach(dataset)
    return dataset
