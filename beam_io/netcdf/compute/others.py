"""The further arguments of `Apply`: datasets, such as a climatology, that every call gets."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xarray as xr

from beam_io.engine import grid
from beam_io.netcdf.inheritance.between_steps import prepare_for_step
from beam_io.netcdf.inheritance.lineage import Outline, inherited, inherited_keys, outline_of
from beam_io.netcdf.method import method_of
from beam_io.netcdf.provenance import DatasetProvenance
from beam_io.netcdf.read.lazy_variables import Derived, LazyValues, find_selection
from beam_io.values import digest

_READ = 2**22
"""The most values that are read at once for a digest."""


@dataclass(frozen=True, eq=False)
class Others:
    """The further arguments, prepared once for all the datasets that a worker gets."""

    datasets: Sequence[xr.Dataset] = ()
    identity: str = ""
    """A digest of their values, or where those are not loaded of their sources and functions."""

    @classmethod
    def of(cls, datasets: Sequence[xr.Dataset]) -> "Others":
        return cls(list(map(_prepared, datasets)), digest(*map(_identity, datasets)))

    def added_to(self, outline: Outline) -> Outline:
        """Returns the outline of a dataset whose values now depend on these too."""
        if not self.datasets:
            return outline
        identity = digest(outline.depends_on.get("others"), self.identity)
        files = outline.made_from
        if files:  # The record of each single file would repeat them all.
            own = (found.made_from for found in map(outline_of, self.datasets) if found)
            files = tuple(dict.fromkeys(sum(own, files)))
        depends_on = {**outline.depends_on, "others": identity}
        return replace(outline, made_from=files, depends_on=depends_on)

    def like(self, dataset: xr.Dataset) -> list[xr.Dataset]:
        """Returns copies, in which an attribute that equals the dataset's is that very object.

        Arithmetic may take an attribute's key from one operand and its value from the other, and it
        would then look like one that the function has set.
        """
        known = {
            (key, repr(key.value)): key.value
            for variable in (dataset.variables.values() if self.datasets else ())
            for key in inherited_keys(variable.attrs)
        }
        copies = [other.copy() for other in self.datasets]
        for variable in (v for other in copies for v in other.variables.values()):
            for key in list(inherited_keys(variable.attrs)):
                value = known.get((key, repr(key.value)), variable.attrs.pop(key))
                variable.attrs[inherited(key, value, key.lineage, key.stale)] = value
        return copies

    def without_their_attrs(self, attrs: Mapping[Any, Any], dataset: xr.Dataset) -> dict[Any, Any]:
        """Returns a result's global attributes, but for those that it has only from these datasets.

        Arithmetic merges them in, though a climatology's title and period are not an anomaly's.
        """
        theirs = {(k, repr(v)) for other in self.datasets for k, v in other.attrs.items()}
        own = dataset.attrs
        return {k: v for k, v in attrs.items() if k in own or (k, repr(v)) not in theirs}


NO_OTHERS = Others()


def _prepared(dataset: xr.Dataset) -> xr.Dataset:
    """Returns a copy whose attributes count as inherited, and whose bounds stay data variables.

    Its lazy variables become `Derived`, so that a result is never named after their file.
    """
    given, _, support = prepare_for_step(dataset)
    given = given.reset_coords(sorted(support))
    for label, variable in given.variables.items():
        if (found := find_selection(variable)) and not isinstance(found[0], Derived):
            whole = Derived.of(found[0], found[0].chunks, digest(str(label), found[0].token()))
            lazy = LazyValues(whole, found[1].coding, variable.encoding)
            lazy.seen = found[1].seen
            variable.data = lazy.as_opened_data()
    return given


def _identity(dataset: xr.Dataset) -> str:
    """Returns a digest that changes whenever the dataset's values or attributes may have.

    Values that are not loaded count by their source and method, or are read if nothing vouches
    for those.
    """
    variables = dataset.variables.values()
    unread = [v for v in variables if find_selection(v) or v.chunks is not None]
    origin = DatasetProvenance.of(dataset).origin
    values: tuple[object, ...]
    if unread and origin and origin.version:
        selections = filter(None, map(find_selection, unread))
        origins = {origin, *(source.origin for own, _ in selections for source in own.sources)}
        files = sorted(repr((own.name, own.version, own.size, own.stamp)) for own in origins)
        outline = outline_of(dataset)
        values = files, method_of(dataset), outline and outline.depends_on
    else:
        parts = ((v, part) for v in unread for part in grid.bounded(grid.whole(v.shape), _READ))
        values = tuple(digest(np.asarray(v[grid.slices(part)[:-1]].values)) for v, part in parts)
    attrs = sorted(sorted(map(repr, variable.attrs.items())) for variable in variables)
    return digest(signature(dataset), attrs, values)


def signature(dataset: xr.Dataset) -> str:
    """Returns a digest of what the dataset selects from its file, and of its loaded values."""
    parts = []
    for name, variable in sorted(dataset.variables.items(), key=lambda item: str(item[0])):
        if found := find_selection(variable):
            own = digest(found[0].token(), found[1].coding.to_json())
        elif variable.chunks is not None:
            own = variable.data.name
        else:
            values = np.asarray(variable.values)
            own = digest(values.astype(str) if values.dtype.kind in "OT" else values)
        parts.append(digest(str(name), tuple(map(str, variable.dims)), own))
    return digest(*parts)
