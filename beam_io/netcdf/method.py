"""How a dataset was opened, selected and computed, which it carries to the store's manifest."""

import json
import sys
from typing import Any

import xarray as xr

_KEY = "beam_io_method"
"""In `Dataset.encoding`."""
_TOKEN = "token"


def method_of(dataset: xr.Dataset) -> tuple[str, str]:
    """`Input.options` and `Input.token`."""
    options = dict(dataset.encoding.get(_KEY, {}))
    token = options.pop(_TOKEN, "")
    return sys.intern(json.dumps(options)), token


def with_method(dataset: xr.Dataset, **options: Any) -> xr.Dataset:
    """Adds options, as JSON values under their public names, or the `token` of a function."""
    if given := {name: value for name, value in options.items() if value}:
        dataset.encoding = dataset.encoding | {_KEY: dataset.encoding.get(_KEY, {}) | given}
    return dataset
