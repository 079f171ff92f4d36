"""The rule that one GRIB field has one name in all the files of a store."""

import collections
import operator
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace

from beam_io.engine.layout import Note
from beam_io.engine.refusals import Refusal
from beam_io.engine.target import REBUILD, ExistingStore
from beam_io.errors import SchemaConflict
from beam_io.manifest.states import DatasetState
from beam_io.netcdf.combine.existing import ExistingDataset
from beam_io.netcdf.combine.forecasts import editions
from beam_io.netcdf.description import (
    GRIB_NAMES,
    GRIB_START,
    DatasetDescription,
    GribFacts,
    as_attrs,
    distinct_variables,
)
from beam_io.text import listed

Files = list[DatasetDescription]
Field = tuple[str, str, str]
"""The variable, the kind and the level of a field, as `GribVariable` has them."""
Period = tuple[str, float, float]
"""A variable, and the lead times in hours at which one of its periods starts and ends."""
_FULL_NAMES = """open_kwargs={"full_names": True} (--open-kwargs '{"full_names": true}')"""


def named_alike(files: Files, store: ExistingStore | ExistingDataset | None) -> Files:
    """Returns the files under their full names, if the continued store or any of them needs those.

    Otherwise they gain the starts of their periods, if the store has those or the files need them.
    A field of GRIB 2 that continues one of GRIB 1 gets the full name that it has there.
    """
    if not any(file.grib for file in files):
        return files
    stored: Collection[str] = ()
    if store is not None:
        state = store.state
        assert isinstance(state, DatasetState)
        full, stored = GRIB_NAMES.items() <= store.groups[""].items(), state.variables
        starts = any(name + GRIB_START in stored for name, *_ in state.grib_fields)
    else:
        full = any(map(_has_full_names, files)) or _short_names_clash(files)
        starts = bool(_uneven(periods_of(files)))

    def chosen(file: DatasetDescription) -> DatasetDescription | None:
        facts = file.grib or GribFacts()
        return facts.with_full_names if full else facts.with_starts

    files = _replaced(files, chosen) if full or starts else files
    first = [file for file in files if editions([file]) == {"1"}]
    known = {*stored, *(v.name for v in distinct_variables(first))}

    def as_in_first_edition(file: DatasetDescription) -> DatasetDescription | None:
        if not (file.grib and (older := file.grib.with_older_names)):
            return None
        ours, theirs = ({v.name for v in own.variables} for own in (file, older))
        is_continued = all(name in stored for name in ours - theirs)
        return None if is_continued or known.isdisjoint(theirs - ours) else older

    return _replaced(files, as_in_first_edition)


def _replaced(
    files: Files, other: Callable[[DatasetDescription], DatasetDescription | None]
) -> Files:
    """Puts the `other` description in the place of each file that has one."""
    # An input learns more after it is described, such as how many bytes it carries.
    return [replace(own, input=file.input) if (own := other(file)) else file for file in files]


def checked_names(files: Files, existing: ExistingDataset | None) -> Files:
    """Returns the files `named_alike`, and refuses a field that would still have two names."""
    store = None if existing is None else existing.groups[""]
    given, files = files, named_alike(files, existing)
    if not (grib := [file for file in files if file.grib]):
        return files
    full = [file.input.name for file in grib if _has_full_names(file)]
    short = [file.input.name for file in grib if not _has_full_names(file)]
    if full and store is not None and not GRIB_NAMES.items() <= store.items():
        raise SchemaConflict(
            f"The store has cfgrib's names for its fields, which do not tell apart those of "
            f"{listed(full)}.\n{REBUILD}"
        )
    if short and (fields := _under_one_name(short_named(grib, existing))):
        raise SchemaConflict(
            f"Under cfgrib's names, {listed(fields)} would be taken for one.\n"
            + (REBUILD if store is not None else f"Open all files with {_FULL_NAMES}.")
        )
    if short and (full or GRIB_NAMES.items() <= (store or {}).items()):
        raise SchemaConflict(
            f"The fields have their full names in {listed(full) or 'the store'}, but were loaded "
            f"or computed under their short ones in {listed(short)}.\nOpen all with {_FULL_NAMES}."
        )
    _check_not_contested(grib)
    if full and any(map(operator.is_not, given, files)):
        _check_renamed_alike(grib)
    return _with_periods_checked(files, existing) if short and existing else files


def short_named(files: Files, existing: ExistingDataset | None = None) -> list[Field]:
    """Lists the fields that have cfgrib's names in the files, or in the store."""
    own = (file.grib for file in files if file.grib and not _has_full_names(file))
    variables = {variable for facts in own for variable in facts.variables}
    fields = {(v.name, v.kind, level) for v in variables for level in v.levels}
    return sorted(fields.union(existing.state.grib_fields if existing else ()))


def periods_of(files: Files, stored: Iterable[Period] = ()) -> list[Period]:
    """Lists the `stored` periods, and those of the fields that have cfgrib's names in the files."""
    own = (file.grib for file in files if file.grib and not _has_full_names(file))
    variables = {variable for facts in own for variable in facts.variables}
    return sorted({(v.name, *period) for v in variables for period in v.periods}.union(stored))


def _has_full_names(file: DatasetDescription) -> bool:
    return set(as_attrs(GRIB_NAMES)) <= set(file.attrs)


def _short_names_clash(files: Files) -> bool:
    """Whether a short name means different fields, or a vertical coordinate different levels."""
    levels: dict[str, set[str]] = collections.defaultdict(set)
    axes: dict[str, object] = {}
    for file in files:
        for field in file.grib.variables if file.grib else ():
            if variable := file.variable(field.name):
                axes.setdefault(field.name, variable.attr("GRIB_typeOfLevel"))
                levels[field.name].update(field.levels)
    by_axis = {(axes[name], frozenset(own)) for name, own in levels.items()}
    return len(by_axis) > len(dict(by_axis)) or bool(_under_one_name(short_named(files)))


def _under_one_name(fields: Sequence[Field]) -> list[str]:
    """Names the kinds of field that share a variable, and the layers that share a label.

    Those are layers that begin alike and end elsewhere, since cfgrib labels only one end.
    """
    kinds, layers = collections.defaultdict(set), collections.defaultdict(set)
    for name, kind, level in fields:
        kinds[name].add(kind)
        layers[name, *level.split("_")[:2]].add(level)
    clashes = (own for own in (*kinds.values(), *layers.values()) if len(own) > 1)
    return sorted({one for own in clashes for one in own})


def _check_not_contested(files: Files) -> None:
    """Refuses a field that needs a longer name in some files than in others."""
    fields = {v: file.input.name for file in files if file.grib for v in file.grib.variables}
    plain = {v.name.rpartition("/")[2]: source for v, source in fields.items() if not v.contested}
    for field, source in fields.items():
        if field.contested in plain:
            raise SchemaConflict(
                f"{source} has several fields that would be called {field.contested!r}, such as "
                f"{field.name!r}, and {plain[field.contested]} has only one.\nWrite a store for "
                "each value of the key in that name, with filter_by_keys in open_kwargs."
            )


def _check_renamed_alike(files: Files) -> None:
    """Refuses a field that a step has renamed where it met one of its names, but not the other."""
    first: dict[object, tuple[set[str], str]] = {}
    for file in files:
        names = collections.defaultdict(set)
        for field in file.grib.variables if file.grib else ():
            names[field.kind, field.levels].add(field.name)
        for key, own in names.items():
            others, source = first.setdefault(key, (own, file.input.name))
            if own != others:
                raise SchemaConflict(
                    f"One field is called {listed(sorted(others))} in {source}, but "
                    f"{listed(sorted(own))} in {file.input.name}.\nOpen all with {_FULL_NAMES}, "
                    "and rename it by its full name."
                )


def _uneven(periods: Iterable[Period]) -> dict[str, str]:
    """Describes the periods of each variable in which they have neither one start nor length."""
    spans = collections.defaultdict(list)
    for name, start, end in sorted(periods, key=lambda period: period[::-1]):
        spans[name].append((start, end))
    return {
        name: listed(f"{start:g}-{end:g}" for start, end in own)
        for name, own in spans.items()
        if len({start for start, _ in own}) > 1 and len({end - start for start, end in own}) > 1
    }


def _with_periods_checked(files: Files, existing: ExistingDataset) -> Files:
    """Refuses periods that need their starts, in a store that has no coordinate for those.

    It only warns if the store may have such periods already. An append plans only some of the
    files, so each carries the finding.
    """
    stored = existing.state.grib_periods
    for name, hours in _uneven(periods_of(files, stored or ())).items():
        if name + GRIB_START in existing.variables:
            continue
        what = (
            f"{name!r} covers periods of different lengths (hours {hours}), and the store does not "
            "say where each starts."
        )
        if stored is None or name in _uneven(stored):
            note = Note(f"{what} {REBUILD}", warning=True)
            files = [replace(file, notes=(*file.notes, note)) for file in files]
        else:
            refusal = Refusal(what, REBUILD, "meanings")
            files = [replace(file, refusals=(*file.refusals, refusal)) for file in files]
    return files
