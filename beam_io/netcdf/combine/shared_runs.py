"""GRIB files that share a forecast run, but none of its messages.

A month of ERA5's accumulations ends within a run, and the next month has the rest of it. Such files
do not overlap. The first keeps the step, and the others write just their messages into it. An
append or update completes a stored run by writing it again, from all the files that have a part.
"""

import collections
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from beam_io.engine import grid
from beam_io.engine.combiner import Findings
from beam_io.engine.grid import Region
from beam_io.engine.layout import Piece
from beam_io.netcdf.combine.axis import Axis, Run
from beam_io.netcdf.combine.coverage import Cover, Part
from beam_io.netcdf.combine.pieces import StoreVariable
from beam_io.netcdf.combine.update.constraints import OR_REPLACE_STORE, REPLACE_STORE, Update
from beam_io.netcdf.description import (
    DatasetDescription,
    VariableBlock,
    base_name,
    distinct_variables,
)
from beam_io.text import listed

Files = Sequence[DatasetDescription]
_Sharers = list[tuple[int, int]]
"""The files that have one step of the store, each with its position of it. The first kept it."""


def without_false_overlaps(
    files: Files, axes: Sequence[Axis], update: Update | None, findings: Findings
) -> list[Axis]:
    """Returns the axes without the overlaps in which no message is in two files."""
    if update is not None:
        _check_runs_are_whole(files, axes, update, findings)
    return [replace(a, clashes=()) if a.clashes and _interlock(files, axes, a) else a for a in axes]


def with_continued_runs(
    files: Files, axes: Sequence[Axis], name: str, cover: Cover, update: Update
) -> Cover:
    """Returns the cover with the stored steps to which new files add messages.

    The file that keeps such a step equals the store there, so the others fill only empty places.
    """

    def differs(i: int, at: int) -> bool:
        mask = update.differing.get((files[i].input.id, name))
        return mask is not None and bool(mask[at])

    parts, adding = dict(cover.parts), []
    for part, ((keeper, first, _), *others) in _divided_steps(files, axes, name, cover.axes):
        new = [files[i].input for i, at, _ in others if differs(i, at)]
        new = [one for one in new if one.id not in update.already_recorded]
        if new and not differs(keeper, first):
            key = files[keeper].input.id
            parts[key] = (*parts.get(key, ()), part)
            adding += [one.name for one in new]
    if adding and not update.existing.is_versioned:
        update.findings.conflict(
            f"The store has the first lead times of a run, and {listed(adding)} the rest. In plain "
            "Zarr, readers would see that run change before the commit.",
            f"{REPLACE_STORE}. So that it can grow, give it one axis of hours with "
            """--open-kwargs '{"engine": "cfgrib", "time_dims": ["valid_time"]}', or write it to """
            "a new place with icechunk=True (--icechunk).",
        )
    return replace(cover, parts=parts)


@dataclass(frozen=True)
class _WithSharedSteps(StoreVariable):
    """A variable of which several files supply the same step, each at other places."""

    shared: Mapping[str, Sequence[tuple[Part, Sequence[Mapping[str, int]]]]] = field(
        default_factory=dict
    )
    """For each input, its shared steps with the places that it supplies there, by dimension."""

    def pieces(self, block: VariableBlock) -> Iterator[Piece]:
        shared = self.shared.get(block.input_id, ())
        taken = sorted(part[-1].source for part, _ in shared)
        whole = [
            (*part[:-1], run)
            for part in self.parts.get(block.input_id, ())
            for run in _around(part[-1], taken)
        ]
        yield from StoreVariable.pieces(replace(self, parts={block.input_id: whole}), block)
        for part, places in shared:
            for piece in StoreVariable.pieces(replace(self, parts={block.input_id: [part]}), block):
                for place in places:
                    if grid.volume(there := grid.intersect(self._at(place), piece.region)):
                        values = piece.values.cut(grid.relative(there, piece.region))
                        yield Piece(self.path, there, values)

    def _at(self, place: Mapping[str, int]) -> Region:
        sizes = zip(self.dims, self.shape, strict=True)
        return tuple((place[dim], place[dim] + 1) if dim in place else (0, n) for dim, n in sizes)


def with_shared_steps(
    files: Files, axes: Sequence[Axis], name: str, placed: StoreVariable
) -> StoreVariable:
    """Returns the variable such that each file also supplies its messages of a shared step."""
    along = [axis for dim in placed.axes for axis in axes if axis.dim == dim]
    shared = collections.defaultdict(list)
    for (*outer, run), shares in _divided_steps(files, axes, name, along, placed.dims):
        own = placed.parts.get(files[shares[0][0]].input.id, ())
        if not any(run.target - part[-1].target in range(part[-1].length) for part in own):
            continue  # The store has the step as it is.
        for i, at, mask in shares:
            dims = [dim for dim, size in zip(placed.dims, mask.shape, strict=True) if size > 1]
            places = [dict(zip(dims, p, strict=True)) for p in np.argwhere(mask.squeeze()).tolist()]
            shared[files[i].input.id].append(((*outer, run._replace(source=at)), places))
    return _WithSharedSteps(**vars(placed), shared=shared) if shared else placed


def _divided_steps(
    files: Files, axes: Sequence[Axis], name: str, along: Sequence[Axis], dims: Sequence[str] = ()
) -> Iterator[tuple[Part, list[tuple[int, int, np.ndarray]]]]:
    """Yields each step in which other files have messages that the file which keeps it lacks.

    A step is given as the keeper's part. With it come the files, the keeper first, each with its
    position of the step and a mask along `dims` of the places that it supplies.
    """
    if not along or not any(file.grib and name in dict(file.grib.holes) for file in files):
        return
    axis, dims = along[-1], dims or _dims_of(files, name)
    for (_, target), ((keeper, first), *others) in _shared_steps(files, axes, axis, name).items():
        taken, shares = _present(files[keeper], name, axis.dim, first, dims), []
        for i, at in others if _keeps(axis, keeper, target) else ():
            if (mask := _present(files[i], name, axis.dim, at, dims) & ~taken).any():
                shares.append((i, at, mask))
                taken = taken | mask
        if shares:
            rest = ~np.any([mask for *_, mask in shares], axis=0)
            for outer in itertools.product(*filter(None, (a.runs[keeper] for a in along[:-1]))):
                yield (*outer, Run(first, target, 1)), [(keeper, first, rest), *shares]


def _dims_of(files: Files, name: str) -> list[str]:
    """Names the dimensions that a variable has in any file. One with a single run lacks `time`."""
    having = filter(None, (file.variable(name) for file in files))
    return list(dict.fromkeys(dim for variable in having for dim in variable.dims))


def _interlock(files: Files, axes: Sequence[Axis], axis: Axis) -> bool:
    """Whether each step that a file has lost is one at which the others lack all its messages."""
    if axis.steps is None or not all(file.grib for file in files):
        return False
    for i, file in enumerate(files):
        if (index := file.index(axis.dim)) and not np.isin(index.steps.array(), axis.steps).all():
            return False
        if index is None and axis.runs[i] is not None:
            return False
    for name in {v.name for v in distinct_variables(files) if v.role == "data"}:
        dims = _dims_of(files, name)
        if axis.dim not in dims and axis.name in map(base_name, dims):
            continue  # It has the times of another group.
        for (_, target), sharers in _shared_steps(files, axes, axis, name, least=1).items():
            masks = [_present(files[i], name, axis.dim, at, dims) for i, at in sharers]
            if not _keeps(axis, sharers[0][0], target):
                return False
            if any((a & b).any() for a, b in itertools.combinations(masks, 2)):
                return False
    return True


def _shared_steps(
    files: Files, axes: Sequence[Axis], axis: Axis, name: str, least: int = 2
) -> dict[tuple[object, int], _Sharers]:
    """Finds the steps at which `least` files have the variable, and one has lost the step.

    Each is given as its place along the other concat dimensions, and then along this one.
    """
    found: dict[tuple[object, int], _Sharers] = collections.defaultdict(list)
    positions = {
        step: at for at, step in enumerate([] if axis.steps is None else axis.steps.tolist())
    }
    for i, file in enumerate(files):
        if file.variable(name) and (index := file.index(axis.dim)):
            outer = tuple(other.runs[i] for other in axes if other.name != axis.name)
            for at, step in enumerate(index.steps.array().ravel().tolist()):
                if step in positions:
                    found[outer, positions[step]].append((i, at))
    lost = {key: [not _keeps(axis, i, key[-1]) for i, _ in own] for key, own in found.items()}
    return {
        key: [sharer for _, sharer in sorted(zip(lost[key], own, strict=True))]
        for key, own in found.items()
        if len(own) >= least and any(lost[key])
    }


def _keeps(axis: Axis, i: int, target: int) -> bool:
    return any(target in range(run.target, run.target + run.length) for run in axis.runs[i] or ())


def _present(
    file: DatasetDescription, name: str, dim: str, at: int, dims: Sequence[str]
) -> np.ndarray:
    """Returns a mask of where a step of a file has messages, which broadcasts along `dims`."""
    variable, holes = file.variable(name), dict(file.grib.holes if file.grib else ())
    if variable is None or name not in holes:
        return np.ones([1] * len(dims), bool)
    mask, own = holes[name].array(), variable.dims
    mask = mask.take([at], own.index(dim)) if dim in own else mask
    mask = mask.transpose([own.index(d) for d in dims if d in own])
    return np.expand_dims(mask, tuple(axis for axis, d in enumerate(dims) if d not in own))


def _around(run: Run, taken: Sequence[int]) -> Iterator[Run]:
    """Yields the stretches of a run without the file's steps in `taken`."""
    start, stop = run.source, run.source + run.length
    for end in (*(at for at in taken if run.source <= at < stop), stop):
        if end > start:
            yield Run(start, run.target + start - run.source, end - start)
        start = end + 1


def _check_runs_are_whole(
    files: Files, axes: Sequence[Axis], update: Update, findings: Findings
) -> None:
    """Refuses a file with a part of a stored run whose other file is not listed.

    Writing the run would blank that other part.
    """
    alone = []
    for axis in (a for a in axes if base_name(a.dim) == "time" and a.steps is not None):
        for i, file in enumerate(() if update.lists_all else files):
            for name, at in _partial_runs(file, axis.dim):
                mask, index = update.differing.get((file.input.id, name)), file.index(axis.dim)
                if mask is None or index is None or not mask[at]:
                    continue
                # Nothing follows the store's last run, so no other file has its end.
                is_last = (
                    at and index.steps.array()[at] == np.asarray(axis.steps)[axis.in_store][-1]
                )
                sharers = _shared_steps(files, axes, axis, name).values()
                if not is_last and not any((i, at) in own for own in sharers):
                    alone.append(file.input.name)
    if alone:
        findings.conflict(
            f"{listed(dict.fromkeys(alone))} has only some lead times of a run that the store has.",
            f"A run is written whole, so list the file that has the others too. {OR_REPLACE_STORE}",
        )


def _partial_runs(file: DatasetDescription, dim: str) -> Iterator[tuple[str, int]]:
    """Yields the variables that begin or end within a run, each with the position of that run."""
    step, last = dim.removesuffix("time") + "step", (file.size(dim) or 1) - 1
    for name, holes in file.grib.holes if file.grib else ():
        if (variable := file.variable(name)) and {dim, step} <= set(variable.dims):
            axes = [variable.dims.index(own) for own in (dim, step)]
            mask = np.moveaxis(holes.array(), axes, (0, 1))
            present = mask.any(axis=tuple(range(2, mask.ndim)))
            present = present[:, present.any(axis=0)]
            ends = (0, present[0, :1]), (last, present[last, -1:])
            yield from ((name, at) for at, there in ends if not there.all())
