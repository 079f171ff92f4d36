"""Runs a user's function on a dataset without reading the dataset.

The function gets dask arrays. A variable that it only selects from becomes a selection from the
file again, and the others become graphs that the writing tasks compute. If the function needs any
values, it runs a second time on the dataset itself.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import xarray as xr

from beam_io.engine.layout import Note
from beam_io.limits import LIMITS
from beam_io.netcdf.cf.times import calendar_of
from beam_io.netcdf.compute.dask_arrays import Computed, naming_in_errors
from beam_io.netcdf.compute.others import NO_OTHERS, Others, signature
from beam_io.netcdf.compute.tracing import (
    Function,
    Trace,
    copies_for_step,
    may_skip_values,
    steps_used,
)
from beam_io.netcdf.inheritance.between_steps import lost_support, prepare_for_step, update_lineage
from beam_io.netcdf.inheritance.effects import Level, since_opening
from beam_io.netcdf.inheritance.lineage import (
    Outline,
    let_steps_copy_attrs,
    lineage_of,
)
from beam_io.netcdf.method import method_of, with_method
from beam_io.netcdf.provenance import DatasetProvenance
from beam_io.netcdf.read.encoding import plain_number
from beam_io.netcdf.read.lazy_variables import (
    Derived,
    LazyValues,
    find_selection,
    room_for_temporaries,
)
from beam_io.netcdf.xarray_internals import share_data
from beam_io.quiet import quiet
from beam_io.text import format_size
from beam_io.values import digest


def apply(
    function: Function, token: str, dataset: xr.Dataset, name: str, others: Others = NO_OTHERS
) -> object:
    """Returns the function's result, with the dataset's provenance and an updated lineage.

    `token` identifies the function, and `name` is what messages call the dataset.
    """
    earlier, what = method_of(dataset)[1], getattr(function, "__name__", "the function")
    token = digest(earlier, token) if earlier else token
    known = DatasetProvenance.of(dataset)
    source = {key: value for key, value in dataset.encoding.items() if key == "source"}
    unlimited = dataset.encoding.get("unlimited_dims")

    given, outline, support = prepare_for_step(dataset)
    outline = others.added_to(outline)
    call = _Call(function, others.like(given), signature(dataset), name, outline)
    result, reason = call.run(given)
    if not isinstance(result, xr.Dataset):
        return result
    result.attrs = others.without_their_attrs(result.attrs, dataset)
    result = result.reset_coords(list(_still_support(result, support)))
    # As coordinates, bounds are also dropped by code that keeps all data variables, like `ds.map`.
    if not reason and (lost := support & lost_support(result)):
        result = result.assign(call.kept(given.reset_coords(sorted(support)), lost, result.sizes))
    result.encoding = (
        ({"unlimited_dims": unlimited} if unlimited else {}) | result.encoding | source
    )
    known = known.over(DatasetProvenance.of(result))
    if reason:
        where = "all at once" if outline.is_combined else "file by file"
        note = Note(f"Apply ran {what} on loaded values, {where}, as {reason}.")
        known = replace(known, notes=(*known.notes, note))
    if outline.is_combined and (warning := _far_reaching(result, what)):
        warning.log()
        # Checking an earlier job's work by a sample would read as much again, so none is trusted.
        origin = known.origin and replace(known.origin, version="")
        known = replace(known, origin=origin, notes=(*known.notes, warning))
    known.attach(result)
    return with_method(result, apply=what, token=token)


def _far_reaching(result: xr.Dataset, what: str) -> Note | None:
    """Returns a warning if a typical chunk of some variable takes much of the whole archive."""
    for label, variable in result.variables.items():
        found = find_selection(variable)
        if not (found and isinstance(found[0], Derived)):
            continue
        if not isinstance(values := found[0].values, Computed):
            continue
        one = values.bytes_read(by_one_chunk=True)
        if one >= LIMITS.far_reaching_bytes and 3 * one >= (every := values.bytes_read()):
            who = (
                "One worker reads that before any is written"
                if values.graph.shared
                else ("Each task that writes one reads that")
            )
            return Note(
                f"After Apply({what}), a chunk of {label!r} depends on {format_size(one)} of the "
                f"{format_size(every)} that it is made from. {who}. For means and the like, Reduce "
                "(--reduce) reads each value once, on all workers, and Apply takes its result as a "
                "further argument.",
                warning=True,
            )
    return None


def _still_support(result: xr.Dataset, support: set[str]) -> Iterator[Hashable]:
    """Yields the coordinates that `prepare_for_step` made of data variables, under any name."""
    for label in (label for label in result.coords if label not in result.xindexes):
        lineage = lineage_of(result.variables[label])
        if label in support or (lineage and lineage.name in support):
            yield label


@dataclass(frozen=True)
class _Call:
    """One application of the user's function to one dataset."""

    function: Function
    others: Sequence[xr.Dataset]
    signature: str
    """The `signature` of the dataset, from which computed variables get their names."""
    name: str
    outline: Outline

    def run(self, dataset: xr.Dataset) -> tuple[object, str]:
        """Runs the function on dask arrays, and on the dataset if that fails or all is loaded.

        It returns the result, and the reason if a lazy dataset had to be loaded.
        """
        trace = Trace(dataset, self.others)
        result: object
        result, reason = trace.run(self.function)
        effects = trace.effects(_variables(result))
        outline = self._with_steps_used(dataset, _variables(result))
        # Of loaded values, the try on dask serves only to see what the function does to them.
        if result is None or not trace.is_lazy:
            with naming_in_errors(self.name), room_for_temporaries():
                result = self.function(let_steps_copy_attrs(dataset), *copies_for_step(self.others))
            if isinstance(result, xr.Dataset | xr.DataArray):
                result = result.copy(deep=False)
        else:
            self._defer_all(_variables(result), trace)
        update_lineage(_variables(result), outline, effects)
        return result, reason if trace.is_lazy else ""

    def _with_steps_used(
        self, dataset: xr.Dataset, result: Mapping[Hashable, xr.Variable]
    ) -> Outline:
        """Returns the outline with each reduced time axis cut to the steps that the function used.

        A summer mean, for one, is made of fewer steps than the function was given.
        """
        given_axes = dict(self.outline.given_axes)
        for dim, steps in given_axes.items():
            if dim not in dataset.dims or not calendar_of(dates := np.asarray(steps)):
                continue
            reduced = dim not in result or since_opening(result[dim]) > Level.SELECTED
            graphs = (v.data for v in result.values() if v.chunks is not None)
            if reduced and dates.size == dataset.sizes[dim] and any(map(may_skip_values, graphs)):
                used = steps_used(self.function, dataset, dim, self.others)
                given_axes[dim] = dates[used] if used.size else dates
        return replace(self.outline, given_axes=given_axes)

    def kept(
        self, dataset: xr.Dataset, names: set[str], sizes: Mapping[Hashable, int]
    ) -> dict[Hashable, xr.Variable]:
        """Runs the function again with its support variables as data, and returns those in `names`.

        Any that the function drops, or that do not fit `sizes`, are left out.
        """
        trace = Trace(dataset, self.others)
        found: dict[Hashable, xr.Variable] = {
            label: variable
            for label, variable in _variables(trace.run(self.function)[0]).items()
            if label in names
            and all(sizes.get(dim, size) == size for dim, size in variable.sizes.items())
        }
        effects = trace.effects(found)
        self._defer_all(found, trace)
        update_lineage(found, self.outline, effects)
        return found

    def _defer_all(self, variables: Mapping[Hashable, xr.Variable], trace: Trace) -> None:
        """Calls `_defer` on each dask variable that the dataset did not already have."""
        untouched = {v.data.name for v in trace.dataset.variables.values() if v.chunks is not None}
        for label, variable in variables.items():
            if variable.chunks is not None and variable.data.name not in untouched:
                _defer(
                    variable, trace, digest(self.signature, str(label)), f"{label!r} of {self.name}"
                )


def _variables(result: object) -> Mapping[Hashable, xr.Variable]:
    """Returns the variables of a dataset or a data array, and none for any other result."""
    if isinstance(result, xr.DataArray):
        return {**result.coords.variables, result.name: result.variable}
    return result.variables if isinstance(result, xr.Dataset) else {}


def _defer(variable: xr.Variable, trace: Trace, token: str, what: str) -> None:
    """Replaces a variable's dask array with a lazy array like the opener's, in place.

    A mere selection reads from its file again. Any other graph is left for the writing tasks, or
    computed now if it cannot be sent to them.
    """
    array = variable.data
    if (selected := trace.selections.get(array.name)) is not None:
        share_data(variable, selected)
    elif (computed := Computed.of(array, what)) is not None:
        whole, coding = Derived.of(computed, array.chunksize, token), plain_number(array.dtype)
        variable.data = LazyValues(whole, coding, variable.encoding).as_opened_data()
    else:
        with naming_in_errors(what), quiet():
            variable.data = array.compute(scheduler="synchronous")
