"""Finds the store that each element belongs to, in a job that writes many.

An element's fields follow from the name of its source, so no step between the opener and the
writer needs to pass them on. What `Reduce`, `Rechunk` and `CombineDatasets` emit has no one source,
and has its store in its key.
"""

import contextlib
import os
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import pandas as pd
import xarray as xr

from beam_io.engine.inputs import Offsets, identify
from beam_io.errors import InvalidArgument, SchemaConflict
from beam_io.from_name import NamePattern, Spelt
from beam_io.h5ad.sample_sheets import Sheet
from beam_io.netcdf.compute.combining import NAME as COMBINED
from beam_io.netcdf.provenance import DatasetProvenance
from beam_io.storage.location import Location
from beam_io.targets.store_names import KeyFunction, Template
from beam_io.text import listed

_COMBINED_FOR = f"{COMBINED} for "
_by_name: "weakref.WeakValueDictionary[str, LaterRouting]" = weakref.WeakValueDictionary()


@dataclass(frozen=True, eq=False)
class Opened:
    """The mark that an opener leaves on its output, which says what fields its files have."""

    pattern: NamePattern | None = None
    sheet: Sheet | None = None
    max_concurrency: int | None = None

    @property
    def names(self) -> list[str]:
        from_name = self.pattern.names if self.pattern else ()
        return [*from_name, *(self.sheet.columns if self.sheet else ())]

    def fields(self, source: str) -> dict[str, Spelt]:
        """Returns a source's fields. It raises if the sheet or the pattern does not have it."""
        row = self.sheet.constants(source) if self.sheet else {}
        found = {name: _spelt(values[0]) for name, values in row.items()}
        return found | (self.pattern.spelt(source) if self.pattern else {})


@dataclass(frozen=True)
class Router:
    """Tells which store an element is for. A store is named as in `targets/store_names.py`."""

    names: Template | KeyFunction
    openers: tuple[Opened, ...]

    def route(self, key: object, value: object, source: str | None = None) -> tuple[str, object]:
        """Returns the element's store, and its key as a job with one store would have it."""
        if isinstance(self.names, KeyFunction):
            return self.names.store(key), key
        if isinstance(key, Offsets) and key.store:
            return key.store, key
        if isinstance(key, str) and key.startswith(_COMBINED_FOR):
            return key.removeprefix(_COMBINED_FOR), COMBINED
        for stores in self._guesses(self.names, key, value, source or source_of(value)):
            if len(stores) == 1:
                return stores.pop(), key
        raise InvalidArgument(
            f"Nothing tells the {listed(self.names.fields)} of {identify(key, None, '').name}, "
            "which the target needs.\nKeep the key and the fields in your steps, or make the "
            "target a function of the key."
        )

    def _guesses(
        self, template: Template, key: object, value: object, source: str | None
    ) -> Iterator[set[str]]:
        """Yields the stores that the element's source, its own values and its key point to."""
        yield stores_of(template, self.openers, source)
        held = dict(_constants(value, template.fields))
        yield {template.store(held)} if len(held) == len(template.fields) else set()
        if isinstance(key, str | os.PathLike) and str(key).strip():
            yield stores_of(template, self.openers, Location.of(key).name)


def stores_of(template: Template, openers: Iterable[Opened], source: str | None) -> set[str]:
    """Returns the store that each of the openers would give a source, if it knows that source."""
    stores = set()
    for opener in openers if source else ():
        with contextlib.suppress(SchemaConflict):
            if (fields := opener.fields(source or "")).keys() >= set(template.fields):
                stores.add(template.store(fields))
    return stores


@dataclass(eq=False)
class LaterRouting:
    """How the writers after a step sort elements into stores. They join as a pipeline is built."""

    name: str = field(default_factory=lambda: uuid.uuid4().hex)
    routers: list[Router | None] = field(default_factory=list)
    """Each writer's router, which is None if it makes one store."""

    @classmethod
    def new(cls) -> "LaterRouting":
        made = cls()
        _by_name[made.name] = made
        return made

    def __reduce__(self) -> tuple[Callable[..., "LaterRouting"], tuple[object, ...]]:
        return _unpickled, (self.name, self.routers)

    @property
    def is_agreed(self) -> bool:
        """Whether all the writers group the elements alike."""
        return len({router and router.names.grouping for router in self.routers}) <= 1

    @property
    def router(self) -> Router | None:
        return self.routers[0] if self.routers and self.is_agreed else None


def _unpickled(name: str, routers: list[Router | None]) -> LaterRouting:
    """Returns the original if it is in this process, as Beam copies a step before writers join."""
    original = _by_name.get(name)
    if original is not None and len(original.routers) >= len(routers):
        return original
    return LaterRouting(name, routers)


def keyed_for(store: str, element: tuple[object, object]) -> tuple[object, object]:
    """Puts the store into the key of an element that was made from all of that store's inputs."""
    key, value = element
    return replace(key, store=store) if isinstance(key, Offsets) else _COMBINED_FOR + store, value


def source_of(value: object) -> str | None:
    """Returns the name of the file that a value was opened from, unless a step has lost it."""
    if isinstance(value, xr.Dataset):
        origin = DatasetProvenance.of(value).origin
    elif hasattr(type(value), "obs"):
        # A netCDF job does without anndata.
        from beam_io.h5ad.read.opening import StagedAnnData, selection_of
        from beam_io.h5ad.read.provenance import Provenance

        if isinstance(value, StagedAnnData):
            return selection_of(value).source.name
        origin = Provenance.of(value).origin
    else:
        return None
    return origin.name if origin else None


def _constants(value: Any, names: tuple[str, ...]) -> Iterator[tuple[str, Spelt]]:
    """Yields those of the named coordinates or columns of obs that have just one value."""
    table: Mapping[str, Any] = getattr(value, "coords", None) or getattr(value, "obs", {})
    for name in (name for name in names if name in table):
        if len(values := pd.Series(table[name].to_numpy().ravel()).unique()) == 1:
            yield name, _spelt(values[0])


def _spelt(value: Any) -> Spelt:
    if pd.isna(value):
        return Spelt("", "")
    if isinstance(value, pd.Timestamp):
        return Spelt(value.to_pydatetime(), value.isoformat().removesuffix("T00:00:00"))
    return Spelt(value, str(value))
