"""Choosing the dimensions along which files follow each other."""

from collections.abc import Sequence

from beam_io.errors import SchemaConflict
from beam_io.netcdf.combine.forecasts import forecast_dims
from beam_io.netcdf.combine.ragged import growing_together
from beam_io.netcdf.description import DatasetDescription, base_name, distinct_variables
from beam_io.text import did_you_mean, listed, one_slip_apart, unknown_name


def concat_dims(
    files: Sequence[DatasetDescription], asked: Sequence[str]
) -> tuple[list[str], list[str]]:
    """Returns the concat dimensions, and the others of a ragged array that grow with them.

    The one along which files may overlap, have gaps or be appended comes last.
    """
    distinct = list({(f.variables_id, f.sizes, f.unlimited): f for f in files}.values())
    keyed = [dim for positions in {f.input.positions for f in files} for dim, _ in positions]
    chosen = list(dict.fromkeys([*asked, *sorted(set(keyed))]))
    times = {
        base_name(v.dims[0] if v.dims else v.name)
        for f in distinct
        for v in f.variables
        if f.index(v.name) and (v.is_time or base_name(v.name).lower() == "time")
    }
    for dim in asked:
        if dim not in keyed:
            _refuse_a_typo(dim, distinct, times)
    ragged = [] if any(file.input.exact for file in files) else growing_together(files)
    if ragged and set(chosen) <= set(ragged):
        leader = [*sorted(set(keyed)), *chosen, *ragged][0]
        return [leader], [dim for dim in ragged if dim != leader]
    if forecast := forecast_dims(files, chosen):
        return forecast, []
    if not chosen:
        chosen = _infer(files, distinct, times)
    return sorted(chosen, key=lambda dim: dim in times), []


def moving_dims(files: Sequence[DatasetDescription]) -> set[str]:
    """Names the dimensions of a single time that differs between files, like a forecast's."""
    return {
        dim
        for dim in single_times(files)
        if len({index.steps for file in files if (index := file.index(dim))}) > 1
    }


def single_times(files: Sequence[DatasetDescription]) -> set[str]:
    """Names the dimensions of a time or lead time that have one step in every file."""
    longer = {dim for sizes in {file.sizes for file in files} for dim, size in sizes if size != 1}
    return {
        v.name
        for v in distinct_variables(files)
        if v.dims == (v.name,)
        and v.name not in longer
        and (v.is_time or v.coding.timed or v.attr("standard_name") == "forecast_period")
    }


def _refuse_a_typo(dim: str, distinct: Sequence[DatasetDescription], times: set[str]) -> None:
    """Refuses a `concat_dim` that is nearly one of the files' names, or is a variable's.

    Any other name that the files lack makes a new dimension.
    """
    known = {base_name(name) for f in distinct for name, _ in f.sizes}
    known |= {base_name(index.name) for f in distinct for index in f.indexes} | times
    if dim in known:
        return
    if any(one_slip_apart(dim.lower(), name.lower()) for name in known):
        raise SchemaConflict(
            unknown_name(dim, known, "dimension", "concat_dim")
            + "\nTo stack the files along a new dimension, give it a name unlike these."
        )
    if any(base_name(v.name) == dim for f in distinct for v in f.variables if v.dims):
        raise SchemaConflict(
            f"concat_dim names {dim!r}, which is a variable and not a dimension."
            f"{did_you_mean(dim, known)}\nThe dimensions are: {listed(sorted(known), 20)}."
        )


def _lead_time(
    files: Sequence[DatasetDescription], distinct: Sequence[DatasetDescription]
) -> list[str]:
    """Returns the concat dimensions of forecasts that have one file for each lead time, if any."""
    leads = (
        v for f in distinct for v in f.variables if v.attr("standard_name") == "forecast_period"
    )
    if (lead := next((v.name for v in leads if not v.dims and "/" not in v.name), None)) is None:
        return []
    places = {(a.steps, b.steps) for f in files if (a := f.index("time")) and (b := f.index(lead))}
    runs = {run for run, _ in places}
    return [] if len(runs) == len(places) else [lead] if len(runs) == 1 else [lead, "time"]


def _infer(
    files: Sequence[DatasetDescription], distinct: Sequence[DatasetDescription], times: set[str]
) -> list[str]:
    """Chooses the concat dimensions where the user names none, and refuses if that is unclear.

    `distinct` has one file for each distinct header, and `times` names their time coordinates.
    """
    if any(v.from_name and v.name == "time" for f in distinct for v in f.variables):
        return ["time"]
    dims = {base_name(dim) for f in distinct for dim, _ in f.sizes}
    candidates = {base_name(dim) for f in distinct for dim in f.unlimited} & dims
    candidates |= (times & dims) | {dim for dim in dims if dim.lower() == "time"}
    if len(candidates) > 1 and "time" in map(str.lower, candidates):
        candidates -= {
            base_name(dim) for dim in moving_dims(files) if base_name(dim).lower() != "time"
        }
    if not candidates and len(files) > 1:
        if lead := _lead_time(files, distinct):
            return lead
        clocks = {base_name(clock.dim) for file in files for clock in file.clocks if clock.rises}
        candidates = {"time"} if "time" in times else times or clocks
    if len(candidates) == 1:
        return list(candidates)
    fields = [{v.name for v in f.variables if v.role == "data" and v.dims} for f in files]
    # One file, or a variable per file, needs no concat dimension.
    if sum(map(len, fields)) == len(set().union(*fields)) and (len(files) == 1 or not candidates):
        return []
    if candidates:
        raise SchemaConflict(
            f"The files could follow each other along any of: {listed(sorted(candidates), 20)}.\n"
            "Choose one with concat_dim (--concat-dim)."
        )
    raise SchemaConflict(
        f"{listed(f.input.name for f in files)} have no unlimited or time dimension.\n"
        f"Set concat_dim (--concat-dim) to one of theirs ({listed(sorted(dims), 20) or 'none'}), "
        "or to a new name to stack them."
    )
