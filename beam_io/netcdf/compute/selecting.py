"""Selects and renames variables and steps. No data is read."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import xarray as xr

from beam_io.engine.job import Remark
from beam_io.engine.layout import Note
from beam_io.errors import SchemaConflict
from beam_io.netcdf.compute.label_ranges import CoordinateEnds, Labels
from beam_io.netcdf.inheritance import pointers
from beam_io.netcdf.inheritance.cf_links import NEEDS, named_by
from beam_io.netcdf.method import with_method
from beam_io.netcdf.read.grib.assembly import other_names
from beam_io.text import count, listed, unknown_name


@dataclass(frozen=True)
class Selection:
    """A step that applies the command's --variables, --sel and --rename, in that order."""

    variables: tuple[str, ...] = ()
    labels: tuple[tuple[str, Labels], ...] = ()
    rename: tuple[tuple[str, str], ...] = ()
    many_stores: bool = False
    """Whether the job writes many stores, of which some may have only files without times."""

    def __call__(self, element: tuple[object, xr.Dataset]) -> Iterator[object]:
        """Yields a report on the dataset, and then what is selected of it, if anything is."""
        key, dataset = element
        source = str(dataset.encoding.get("source", key))
        # A GRIB field may have its short name in one file, and its full name in the next.
        called = {str(n): {str(n), *other_names(v)} for n, v in dataset.variables.items()}
        seen = _SelectionReport(self, tuple(sorted(set().union(*called.values()))))
        if self.variables:
            wanted = [name for name, own in called.items() if own.intersection(self.variables)]
            if not (kept := _needed(dataset, wanted)):
                yield key, replace(seen, left_out=source)
                return
            dataset = dataset.drop_vars([name for name in called if name not in kept])
        # A range of times says nothing about a static file, such as one of orography.
        applied = {d: own for d, own in self.labels if d != "time" or not _is_static(dataset)}
        seen = replace(seen, static=source if len(applied) < len(dict(self.labels)) else None)
        for dim, labels in (pair for pair in self.labels if pair[0] in applied):
            chosen, lacking = labels.select(dataset, dim, source)
            seen = replace(seen, lacking=(*seen.lacking, (dim, lacking)))
            if chosen is None:
                yield (
                    key,
                    replace(seen, left_out=source, outside=(dim, CoordinateEnds.of(dataset[dim]))),
                )
                return
            dataset = chosen
        names = tuple(map(str, {**dataset.variables, **dataset.sizes}))
        yield key, replace(seen, selected=names)
        dataset = _renamed(dataset, {old: new for old, new in self.rename if old in names}, source)
        sel = {dim: str(labels) for dim, labels in applied.items()}
        yield key, with_method(dataset, variables=self.variables, sel=sel, rename=dict(self.rename))


@dataclass(frozen=True)
class _SelectionReport(Remark):
    """What one file offered to the selection.

    Only the reports of all files together can show a name or a range to be wrong.
    """

    selection: Selection
    variables: tuple[str, ...]
    """The names of the file's variables."""
    selected: tuple[str, ...] = ()
    """The names of the variables and dimensions that were left to rename."""
    left_out: str | None = None
    """The file's name, if nothing of it was selected."""
    outside: tuple[str, CoordinateEnds] | None = None
    """The dimension along which no label was selected, and the labels that it has."""
    lacking: tuple[tuple[str, frozenset[str]], ...] = ()
    """For each coordinate that was looked at, those of several labels that it lacks."""
    static: str | None = None
    """The file's name, if times were to be selected and it has none."""

    @classmethod
    def review(cls, remarks: Sequence[Self]) -> list[Note]:
        """Refuses a name or a range that no file has, and notes the files that were left out."""
        selection = remarks[0].selection
        known = {name for names in {seen.variables for seen in remarks} for name in names}
        for name in (name for name in selection.variables if name not in known):
            raise SchemaConflict(unknown_name(name, known, "variable", "--variables"))
        left_out = [seen.left_out for seen in remarks if seen.left_out is not None]
        static = [seen for seen in remarks if seen.static and seen.left_out is None]
        if len(left_out) == len(remarks) or (
            len(left_out) + len(static) == len(remarks)
            and any(seen.outside and seen.outside[0] == "time" for seen in remarks)
        ):
            raise SchemaConflict(cls._holds_nothing(remarks))
        # Files with the same variables are steps, whose times are perhaps in their names.
        if len({seen.variables for seen in static}) < len(static) or (
            len(left_out) + len(static) == len(remarks) and not selection.many_stores
        ):
            unknown = unknown_name("time", static[0].variables, "coordinate", "--sel")
            raise SchemaConflict(f"{static[0].static}: {unknown}")
        for dim, labels in selection.labels:
            each = [own for seen in remarks for name, own in seen.lacking if name == dim]
            if each and (lacking := frozenset.intersection(*each)):
                raise SchemaConflict(
                    f"--sel {dim}={labels} names {listed(sorted(lacking))}, which {dim!r} has in "
                    "no file.\nChoose labels that it has."
                )
        known = {name for names in {seen.selected for seen in remarks} for name in names}
        for name in (old for old, _ in selection.rename if old not in known):
            raise SchemaConflict(unknown_name(name, known, "variable or dimension", "--rename"))
        if not left_out:
            return []
        files = count(len(left_out), "file")
        return [
            Note(f"Left out {files} with nothing of the selection: {listed(sorted(left_out), 3)}.")
        ]

    @staticmethod
    def _holds_nothing(remarks: Sequence["_SelectionReport"]) -> str:
        """Returns the message for a --sel that leaves nothing of any file.

        Each file reports the first dimension that it fails, so the last of those is to blame.
        """
        outside = [seen.outside for seen in remarks if seen.outside]
        dim, labels = next(
            pair for pair in reversed(remarks[0].selection.labels) if pair[0] in dict(outside)
        )
        ends = CoordinateEnds.over(ends for name, ends in outside if name == dim)
        return f"--sel {dim}={labels} holds nothing: {dim!r} {ends}.\nChoose labels that it has."


def _is_static(dataset: xr.Dataset) -> bool:
    """Whether no name in the dataset speaks of time, and no variable along an axis holds times."""
    names = (str(name).lower() for name in (*dataset.dims, *dataset.coords))
    units = (
        v.encoding.get("units", v.attrs.get("units")) for v in dataset.variables.values() if v.dims
    )
    return not any("time" in name for name in names) and not any(" since " in str(u) for u in units)


def _needed(dataset: xr.Dataset, wanted: Sequence[str]) -> set[str]:
    """Returns the wanted variables, with the coordinates, bounds and others that they depend on."""
    kept: set[str] = set()
    waiting = [name for name in wanted if name in dataset.variables]
    while waiting:
        if (name := waiting.pop()) in dataset.variables and name not in kept:
            kept.add(name)
            waiting += [
                *map(str, dataset[name].coords),
                *named_by(name, dataset[name].variable, NEEDS),
            ]
    return kept


def _renamed(dataset: xr.Dataset, names: Mapping[str, str], source: str) -> xr.Dataset:
    """Renames variables and dimensions, also in the attributes that name them."""
    if not names:
        return dataset
    try:
        renamed = dataset.rename(names)
    except ValueError as error:
        raise SchemaConflict(
            f"--rename cannot be applied to {source}: {error}.\nChoose another name."
        ) from None
    for variable in renamed.variables.values():
        pointers.rewrite(variable, lambda word: names.get(word, word))
    unlimited = {names.get(dim, dim) for dim in dataset.encoding.get("unlimited_dims", ())}
    renamed.encoding = dataset.encoding | {"unlimited_dims": unlimited}
    return renamed
