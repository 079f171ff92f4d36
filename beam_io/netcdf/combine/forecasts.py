"""The rules for GRIB files that are cut by run, member, lead time or level."""

import collections
import itertools
from collections.abc import Callable, Collection, Sequence

import numpy as np

from beam_io.errors import SchemaConflict
from beam_io.netcdf.combine.questions import Fingerprint
from beam_io.netcdf.description import (
    GRIB_START,
    DatasetDescription,
    Index,
    base_name,
    distinct_variables,
)
from beam_io.text import listed

Files = Sequence[DatasetDescription]
_DAY = 86400 * 10**6


def are_grib(files: Files) -> bool:
    return all(file.grib for file in files)


def editions(files: Files) -> set[str]:
    """Returns the editions of GRIB that the files are in, but for those that mix them."""
    distinct = {file.attrs for file in files}
    return {value for attrs in distinct for key, value in attrs if key == "GRIB_edition"}


def forecast_dims(files: Files, asked: Sequence[str]) -> list[str]:
    """Returns the concat dimensions, or none where the rules for all files find the right ones.

    Unless the user has `asked` for some, they are the fewest that give each file its own place. The
    last is the one along which files may have different numbers of steps.
    """
    if not are_grib(files):
        return []
    dims = list(asked) or _telling_apart(files)
    if dims == ["time"] and not asked:
        return []
    uneven = [dim for dim in dims if len({file.size(dim) for file in files}) > 1]
    if asked and not uneven:
        return []
    if "time" in dims and share_lead_times(files):
        uneven = [dim for dim in uneven if dim != "step"]
    return sorted(dims, key=lambda dim: (dim in uneven, dim == "time"))


def share_lead_times(files: Files) -> bool:
    """Whether GRIB files of one run each have only some of their rising lead times in common."""
    if not are_grib(files) or any((file.size("time") or 1) > 1 for file in files):
        return False
    if any(file.size("step") is not None and not file.index("step") for file in files):
        return False
    distinct = {index.steps for file in files if (index := file.index("step"))}
    each = [own.array().ravel().tolist() for own in distinct]
    rise = all(own and own == sorted(set(own)) for own in each)
    return rise and len(set().union(*each)) < sum(map(len, each))


def in_asked_order(dims: tuple[str, ...], files: Files, asked: Sequence[str]) -> tuple[str, ...]:
    """Returns a variable's dimensions, with the concat dimensions in the user's order."""
    if len(asked) < 2 or not are_grib(files):
        return dims
    chosen = [dim for dim in dims if base_name(dim) in asked]
    ordered = iter(sorted(chosen, key=lambda dim: asked.index(base_name(dim))))
    return tuple(next(ordered) if dim in chosen else dim for dim in dims)


def check_same_run(files: Files, run: Fingerprint | None, concat: Sequence[str]) -> None:
    """Refuses other runs for a store of a single `run`, which has no dimension for them."""
    if run is None or run.values is None or not are_grib(files):
        return
    times = ((file.input.name, file.index("time")) for file in files)
    stored = run.values.array()
    if others := [name for name, x in times if x and not np.isin(x.steps.array(), stored).all()]:
        dims = ["time", *concat]
        raise SchemaConflict(
            f"The store grows along {concat[-1]!r}, and has no place for the run of "
            f'{listed(others, 3)}.\nRebuild it from all its files, with if_exists="replace" and '
            f"concat_dim={dims} (--if-exists replace --concat-dim {','.join(dims)}). It then takes "
            "later runs."
        )


def fields_without(files: Files, having: Collection[int]) -> set[int]:
    """Finds the GRIB files that lack a coordinate, and share no field with those `having` it.

    Surface fields have no level, and fixed ones no member, so they need no place along either.
    """
    if not having or len(having) == len(files) or not are_grib(files):
        return set()
    fields = _data_names([files[i] for i in having])
    others = (i for i in range(len(files)) if i not in having)
    return {i for i in others if fields.isdisjoint(_data_names([files[i]]))}


def may_lack(name: str, holders: Files, others: Files, concat: Sequence[str]) -> bool:
    """Whether it is usual that a variable has no message at some places of the store.

    `holders` are the files that have it, and `others` those that lie at such places. A member may
    lack a step, and a forecast has some fields only at some lead times. Runs may have different
    lead times. But where files are absent in any other way, they have more likely been forgotten.
    """
    if not are_grib([*holders, *others]):
        return False
    if _is_of_one_edition(name, holders, others):
        return True
    fields = (field for file in holders[:1] if file.grib for field in file.grib.variables)
    if "number" in concat or any(f.extra and name in (f.name, f.name + GRIB_START) for f in fields):
        return True
    if "step" not in concat:
        return False
    if not others:
        return "time" in concat and _runs_are_whole(holders)
    beside = _data_names(holders)
    return all(beside & _data_names([file]) or _is_first_step(file) for file in others)


def _is_of_one_edition(name: str, holders: Files, others: Files) -> bool:
    """Whether it is a scalar coordinate that only one edition of GRIB gives to the same fields.

    ECMWF's GRIB 1 has the member 0 outside ensembles too, and has 2 m fields at the surface.
    """
    if any((variable := file.variable(name)) is None or variable.dims for file in holders):
        return False
    labels = {x.steps for file in holders if (x := file.index(name))}
    if len(labels) != 1 or (name == "number" and labels.pop().array().any()):
        return False
    return (
        bool(others)
        and len(editions(holders)) == 1
        and editions(holders).isdisjoint(editions(others))
    )


def _runs_are_whole(files: Files) -> bool:
    """Whether runs that have different lead times seem to lack no file.

    That is so if each run is one file, or if the hour of the day decides where a run ends.
    """
    runs: dict[int, list[int]] = collections.defaultdict(list)
    for file in files:
        time, step = file.index("time"), file.index("step")
        if time is None or step is None or time.steps.array().size > 1:
            return False
        runs[time.steps.array().item()] += step.steps.array().ravel().tolist()
    if len(runs) == len(files):
        return any(len(steps) > 1 for steps in runs.values())
    by_hour = {(run % _DAY, tuple(sorted(set(steps)))) for run, steps in runs.items()}
    kinds = {steps for _, steps in by_hour}
    longest = max(kinds, key=len)
    only_end_earlier = len(kinds) > 1 and all(own == longest[: len(own)] for own in kinds)
    return only_end_earlier and len(by_hour) == len(dict(by_hour))


def _data_names(files: Files) -> set[str]:
    return {variable.name for variable in distinct_variables(files) if variable.role == "data"}


def _is_first_step(file: DatasetDescription) -> bool:
    return (index := file.index("step")) is not None and not index.steps.array().any()


def _telling_apart(files: Files) -> list[str]:
    """Returns the fewest coordinates that tell apart the files that have a variable in common."""
    levels = {str(v.attr("GRIB_typeOfLevel")) for v in distinct_variables(files)}
    names = ["number", "step", *sorted(levels), "time"]
    fields = {key: _data_names([file]) for key, file in {f.variables_id: f for f in files}.items()}

    def places(dims: Sequence[str], labels: Callable[[Index], Sequence[object]]) -> int:
        """Counts the distinct places along `dims` of all variables."""
        found: dict[int, set[object]] = {key: set() for key in fields}
        for file in files:
            indexes = (labels(x) if (x := file.index(dim)) else [None] for dim in dims)
            found[file.variables_id].update(itertools.product(*indexes))
        return len({(name, at) for key, own in found.items() for name in fields[key] for at in own})

    def each_step(index: Index) -> Sequence[object]:
        return index.steps.array().ravel().tolist()

    differing = [n for n in names if places([n], lambda x: [x.steps]) > places([], each_step)]
    # Files with different sets of levels are more likely faulty than meant to be joined.
    long = {dim for sizes in {file.sizes for file in files} for dim, _ in sizes} - levels
    needed = [dim for dim in differing if dim == "time" or dim in long]
    spare = [dim for dim in differing if dim not in needed]
    choices = (c for n in range(len(spare) + 1) for c in itertools.combinations(spare, n))
    most = places(differing, each_step)
    more = next(choice for choice in choices if places([*needed, *choice], each_step) == most)
    return [dim for dim in differing if dim in (*needed, *more)]
