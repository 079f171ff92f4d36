"""The options of `open_kwargs` for GRIB. They are those of cfgrib, and `full_names`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Self

from beam_io.errors import InvalidArgument
from beam_io.netcdf.read.decoding import DECODERS
from beam_io.netcdf.read.grib.naming import LEVEL
from beam_io.text import did_you_mean

_WITHOUT_EFFECT = (
    *("engine", "group", "chunks", "cache", "lock"),
    *("indexpath", "errors", "cache_geo_coords"),
)
"""Options that are handled elsewhere, or concern an index file and what cfgrib skips."""


@dataclass(frozen=True)
class GribOptions:
    """How a GRIB file becomes a dataset."""

    full_names: bool = False
    """Whether variables have their full names even where the short ones would do."""
    filter_by_keys: Mapping[str, Any] = field(default_factory=dict)
    read_keys: Sequence[str] = ()
    ignore_keys: Sequence[str] = ()
    encode_cf: Sequence[str] = ("parameter", "time", "geography", "vertical")
    squeeze: bool = True
    time_dims: Sequence[str] = ("time", "step")
    extra_coords: Mapping[str, str] = field(default_factory=dict)
    coords_as_attributes: Sequence[str] = ()
    values_dtype: Any = None
    decoders: Mapping[str, Any] = field(default_factory=dict)
    """The arguments of `xarray.decode_cf`."""

    @classmethod
    def of(cls, kwargs: Mapping[str, Any]) -> Self:
        given = {**kwargs, **kwargs.get("backend_kwargs", {})}
        own = [one.name for one in fields(cls) if one.name != "decoders"]
        known = (*own, *DECODERS, "decode_cf")
        for name in sorted(given.keys() - {*known, *_WITHOUT_EFFECT, "backend_kwargs"}):
            raise InvalidArgument(
                f"open_kwargs has {name!r}, which does not apply to GRIB files."
                f"{did_you_mean(name, known)} It takes: {', '.join(known)}."
            )
        decoders = {name: given[name] for name in DECODERS if name in given}
        if given.get("decode_cf") is False:
            decoders = dict.fromkeys(DECODERS[:-1], False)
        return cls(**{n: given[n] for n in own if given.get(n) is not None}, decoders=decoders)

    @property
    def axes(self) -> tuple[str, ...]:
        """The keys that place a message in its variable, in the order of cfgrib's dimensions."""
        times = self.time_dims if "time" in self.encode_cf else ("dataDate", "dataTime", "endStep")
        return "number", *times, LEVEL, "directionNumber", "frequencyNumber"
