"""The rules that need only the files' descriptions, in the order in which they report.

To add one, write a function like `_check_global_projection` and put it at the end of `RULES`:

    def _check_one_licence(datasets: Datasets, findings: Findings) -> None:
        given = [(text, f.input) for f in datasets.files if (text := dict(f.attrs).get("license"))]
        if len({text for text, _ in given}) > 1:
            findings.conflict(f"The license is {by_value(given)}.", "Write each to its own store.")

The values in `attrs` are JSON text, so the example takes 1 and 1.0 for different values.

`datasets.files` and `datasets.variables` include the store of an append as one more file, so the
rule runs in appends too. That file has the attributes that the store has now: it lacks those on
which earlier files differed, and has those that the user set with `attrs`. So the example lets any
licence join a store that has none, and compares new files with one that the user has set.

If users may want what the rule refuses, give `conflict` a word for `accept` as a third argument.
Add the word to `Acceptable` in netcdf/options.py, and to the table in docs/reference.md.

Three kinds of rule go elsewhere. An attribute of variables on which files must agree is one line in
`_MEANINGS` (meanings.py). A rule that needs to know where the files lie is called after
`place_files` in `make_draft`, as `check_one_simulation` is. One that needs values adds a field to
`Question`, and sets it in `_question` (draft.py).
"""

from collections.abc import Callable, Sequence

from beam_io.engine.combiner import Findings
from beam_io.engine.inputs import by_value
from beam_io.engine.target import REBUILD
from beam_io.netcdf.cf import times
from beam_io.netcdf.combine.meanings import check_meanings
from beam_io.netcdf.combine.merging_attrs import conflicting_mappings, conflicting_projections
from beam_io.netcdf.combine.ragged import check_ragged
from beam_io.netcdf.combine.repeats import check_repeats_within
from beam_io.netcdf.combine.variants import Datasets, Variants
from beam_io.netcdf.description import DatasetDescription, Variable, base_name
from beam_io.text import listed

_REPROJECT = "Write each projection to its own store, or reproject in a step before the writer."


def _check_sizes(datasets: Datasets, findings: Findings) -> None:
    """Refuses listed files that differ in the size of a dimension that does not grow."""
    for dim in (dim for dim, sizes in datasets.fixed_sizes.items() if len(sizes) > 1):
        having = (file for file in datasets.listed if file.size(dim) is not None)
        findings.conflict(
            f"The dimension {dim!r} has the size "
            f"{by_value((str(file.size(dim)), file.input) for file in having)}.",
            "Bring the files to one grid in a step before the writer, or if they follow "
            f"each other along it, name it in concat_dim (--concat-dim {dim}).",
        )


def _check_variables(datasets: Datasets, findings: Findings) -> None:
    """Refuses a variable on which the listed files disagree among themselves."""
    for held in datasets.listed_variables.values():
        _check_structure(held, datasets, findings)
        # In an append, meanings are compared once, together with the store's.
        if not held.in_store:
            check_meanings(held, datasets.files, datasets.growing, findings)


def _check_global_projection(datasets: Datasets, findings: Findings) -> None:
    """Refuses files whose global attributes give different map projections."""
    distinct = list(dict.fromkeys(file.attrs for file in datasets.files))
    for key in conflicting_projections(distinct, datasets.growing):
        given = ((dict(file.attrs).get(key) or "absent", file.input) for file in datasets.files)
        findings.conflict(f"The global attribute {key} is {by_value(given)}.", _REPROJECT)


def _check_sizes_against_store(datasets: Datasets, findings: Findings) -> None:
    """Refuses an append that would resize a dimension that does not grow."""
    stored = dict(datasets.store.sizes) if datasets.store else {}
    for dim, (size, *_) in datasets.fixed_sizes.items():
        if stored.get(dim, size) != size:
            findings.conflict(
                f"The dimension {dim!r} has the size {stored[dim]} in the store "
                f"but {size} in {listed(file.input.name for file in datasets.listed)}.",
                REBUILD,
            )


def _check_variables_against_store(datasets: Datasets, findings: Findings) -> None:
    """Refuses a variable that the store has in another form or meaning."""
    if datasets.store is None:
        return
    for name, held in datasets.listed_variables.items():
        if not held.in_store:
            continue
        where = listed(datasets.listed[i].input.name for i in held.holders)
        with_store = datasets.variables[name]
        _check_structure(with_store, datasets, findings)
        check_meanings(with_store, datasets.files, datasets.growing, findings)
        if not set(held.dims) <= set(with_store.first.dims):
            findings.conflict(
                f"{name!r} has a dimension in {where} that it lacks in the store.", REBUILD
            )


RULES: Sequence[Callable[[Datasets, Findings], None]] = (
    _check_sizes,
    _check_variables,
    check_repeats_within,
    check_ragged,
    _check_global_projection,
    _check_sizes_against_store,
    _check_variables_against_store,
)


def _check_structure(held: Variants, datasets: Datasets, findings: Findings) -> None:
    """Refuses a variable whose dimensions, kind of values, calendar or projection differ."""
    name, variants, files, growing = held.name, held.variants, datasets.files, datasets.growing
    fix = f"Convert it in a step before the writer, or {held.drop_it}."

    def own_dims(v: Variable) -> tuple[str, ...]:
        return tuple(sorted(dim for dim in v.dims if base_name(dim) not in growing))

    if len(set(map(own_dims, variants))) > 1 or any(set(v.dims) - set(held.dims) for v in variants):
        found = held.compare(files, lambda v: f"({', '.join(sorted(v.dims))})")
        findings.conflict(f"{name!r} has the dimensions {found}.", fix)
    if len({v.coding.kind for v in variants}) > 1:
        findings.conflict(f"{name!r} holds {held.compare(files, lambda v: v.coding.kind)}.", fix)
        return
    calendars = set(map(_calendar, variants)) - {None}
    if len(calendars) > 1 and not calendars <= set(times.GREGORIAN):
        refuse_calendars(held, files, findings)
    for key in conflicting_mappings([variant.attrs for variant in variants], growing):
        findings.conflict(f"{name!r} has {key} {held.compare_attr(files, key)}.", _REPROJECT)


def refuse_calendars(
    held: Variants, files: Sequence[DatasetDescription], findings: Findings
) -> None:
    """Reports that the files give a variable calendars that cannot be joined."""
    findings.conflict(
        f"{held.name!r} has the calendar {held.compare(files, lambda v: repr(_calendar(v)))}.",
        "Write each calendar to its own store, or call convert_calendar in a step before the "
        "writer.",
    )


def _calendar(variable: Variable) -> str | None:
    if not variable.undecoded_time:
        return variable.coding.calendar
    return times.canonical(str(variable.attr("calendar") or "standard"))
