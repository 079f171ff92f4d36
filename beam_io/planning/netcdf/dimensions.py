"""Choosing the dimensions along which files follow each other."""

from collections.abc import Sequence

from beam_io.errors import SchemaConflict
from beam_io.planning.chunking import base_name
from beam_io.planning.netcdf.description import Description
from beam_io.text import did_you_mean, listed, one_slip_apart, unknown_name


def concat_dims(files: Sequence[Description], asked: Sequence[str]) -> list[str]:
    """The dimensions, with the one that may overlap, have gaps or be appended to last."""
    kinds = list({(id(f.variables), f.sizes, f.unlimited): f for f in files}.values())
    keyed = [dim for positions in {f.input.positions for f in files} for dim, _ in positions]
    chosen = list(dict.fromkeys([*asked, *sorted(set(keyed))]))
    times = {
        _axis_name(v.name, v.dims) for f in kinds for v in f.variables if _is_time_axis(f, v.name)
    }
    for dim in asked:
        if dim not in keyed:
            _refuse_a_typo(dim, kinds, times)
    if not chosen:
        chosen = _infer(files, kinds, times)
    return sorted(chosen, key=lambda dim: dim in times)


def _axis_name(name: str, dims: tuple[str, ...]) -> str:
    return base_name(dims[0] if dims else name)


def _is_time_axis(file: Description, name: str) -> bool:
    variable = file.variable(name)
    named_so = base_name(name).lower() == "time"
    return variable is not None and file.index(name) is not None and (variable.is_time or named_so)


def _refuse_a_typo(dim: str, kinds: Sequence[Description], times: set[str]) -> None:
    """A name that the files lack makes a new dimension, unless it is nearly one of theirs."""
    known = {base_name(name) for f in kinds for name, _ in f.sizes}
    known |= {base_name(index.name) for f in kinds for index in f.indexes} | times
    if dim in known:
        return
    if any(one_slip_apart(dim.lower(), name.lower()) for name in known):
        raise SchemaConflict(
            unknown_name(dim, known, "dimension", "concat_dim")
            + "\nTo stack the files along a new dimension, give it a name unlike these."
        )
    if any(base_name(v.name) == dim for f in kinds for v in f.variables if v.dims):
        raise SchemaConflict(
            f"concat_dim names {dim!r}, which is a variable and not a dimension."
            f"{did_you_mean(dim, known)}\nThe dimensions are: {listed(sorted(known), 20)}."
        )


def _infer(
    files: Sequence[Description], kinds: Sequence[Description], times: set[str]
) -> list[str]:
    dims = {base_name(dim) for f in kinds for dim, _ in f.sizes}
    candidates = {base_name(dim) for f in kinds for dim in f.unlimited} & dims
    candidates |= (times & dims) | {dim for dim in dims if dim.lower() == "time"}
    if not candidates and len(files) > 1:
        candidates = {"time"} if "time" in times else times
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
