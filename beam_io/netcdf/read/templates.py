"""Decoding a header once for all files that have it.

Most files of an archive differ only in their times, their global attributes and the values that
are not yet read. The dataset of such a file is a copy of another's, with those put in.
"""

import io
import pickle
from collections.abc import Callable, Hashable
from dataclasses import dataclass

import numpy as np
import pandas as pd
import xarray as xr
from xarray.coding.times import decode_cf_datetime

from beam_io.netcdf.cf.coding import PACKING
from beam_io.netcdf.cf.times import canonical, scale
from beam_io.netcdf.read import provenance
from beam_io.netcdf.read.header import Contents
from beam_io.quiet import quiet
from beam_io.storage.source import Source

_MOST_TEMPLATES = 8
"""Making one is wasted on an archive whose headers all differ."""
_MOST_STEPS = 2**18
"""A template holds several copies of each axis."""
_FEW_TIMES = 64
_NANOSECONDS_AROUND_1970 = 9 * 10**18


class Templates:
    """For files that are opened with the same options. Only with `default_times` may their times
    differ, since those are decoded here."""

    def __init__(self, default_times: bool) -> None:
        self._default_times = default_times
        self._templates: dict[tuple[bytes, ...], _Template] = {}

    def open(
        self, source: Source, contents: Contents, decode: Callable[[], xr.Dataset]
    ) -> xr.Dataset:
        """What `decode` would give, which it is left to wherever that is in doubt."""
        if len(contents.groups) > 1 or not contents.complete or contents.steps > _MOST_STEPS:
            return decode()
        root = contents.groups[""]
        rest = list(root.variables), root.dims, root.unlimited, root.attrs.get("coordinates")
        header = (
            *(variable.exactly for variable in root.variables.values()),
            pickle.dumps((rest, contents.spelled, contents.unmatched)),
        )
        template = self._templates.get(header)
        if template and (copy := template.fill(source, contents, self._default_times)) is not None:
            return copy
        dataset = decode()
        if not template and len(self._templates) < _MOST_TEMPLATES:
            self._templates[header] = _Template.of(dataset, contents)
        return dataset


@dataclass(frozen=True)
class _Template:
    pickled: bytes
    """A dataset with a gap for its source. No two copies share anything that can be changed."""
    preloaded: dict[str, bytes]

    @classmethod
    def of(cls, dataset: xr.Dataset, contents: Contents) -> "_Template":
        _WithoutSource(stream := io.BytesIO()).dump(dataset)
        values = {name: _exactly(raw) for (_, name), raw in contents.preloaded.items()}
        return cls(stream.getvalue(), values)

    def fill(self, source: Source, contents: Contents, new_times: bool) -> xr.Dataset | None:
        dataset: xr.Dataset = _WithSource(self.pickled, source).load()
        variables, indexes = dict(dataset._variables), dict(dataset._indexes)
        for (_, name), raw in contents.preloaded.items():
            if _exactly(raw) == self.preloaded[name]:
                continue
            if not new_times or (times := _times(raw, variable := variables[name])) is None:
                return None
            provenance.replace_times(variable, raw, times)
            if name in indexes:
                steps = times if times.dtype == object else pd.DatetimeIndex(times)
                indexes[name] = index = xr.indexes.PandasIndex(steps, name, times.dtype)
                variables |= index.create_variables({name: variable})
        attrs: dict[Hashable, object] = dict(contents.groups[""].attrs.items())
        if "coordinates" not in dataset.attrs:
            attrs.pop("coordinates", None)
        # The public ways to replace an index align the dataset, which takes longer than all else.
        return dataset._replace(variables, attrs=attrs, indexes=indexes, inplace=True)


def _exactly(raw: np.ndarray) -> bytes:
    return pickle.dumps(raw) if raw.dtype == object else raw.tobytes()


def _times(raw: np.ndarray, like: xr.Variable) -> np.ndarray | None:
    """None unless they are plain times with none missing, and decode to the type of `like`."""
    encoding = like.encoding
    if like.dtype.kind not in "MO" or raw.dtype.kind not in "iuf" or "units" not in encoding:
        return None
    for key in encoding.keys() & PACKING:
        if key not in PACKING[:2] or raw.dtype.kind != "f" or np.isin(raw, encoding[key]).any():
            return None
    if not np.isfinite(raw).all():
        return None
    units, calendar = encoding["units"], encoding.get("calendar", "standard")
    try:
        if like.dtype == "M8[ns]" and (times := _whole_times(raw, units, calendar)) is not None:
            return times
        with quiet():
            times = np.asarray(decode_cf_datetime(raw, units, calendar))
    except (ValueError, OverflowError):
        return None
    return times if times.dtype == like.dtype else None


def _whole_times(raw: np.ndarray, units: str, calendar: str) -> np.ndarray | None:
    """A few whole numbers of units leave nothing to round. xarray takes 0.3 ms for any number."""
    if raw.size > _FEW_TIMES or not all(n == int(n) and abs(int(n)) < 2**31 for n in raw.flat):
        return None
    epoch, unit = scale(units, canonical(calendar))
    counts = [epoch + int(n) * unit for n in raw.flat]
    if max(map(abs, counts)) > _NANOSECONDS_AROUND_1970:
        return None
    return np.array(counts, "M8[ns]").reshape(raw.shape)


class _WithoutSource(pickle.Pickler):
    def persistent_id(self, value: object) -> str | None:
        return "source" if isinstance(value, Source) else None


class _WithSource(pickle.Unpickler):
    def __init__(self, pickled: bytes, source: Source) -> None:
        super().__init__(io.BytesIO(pickled))
        self._source = source

    def persistent_load(self, _: object) -> Source:
        return self._source
