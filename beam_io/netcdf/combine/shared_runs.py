"""GRIB files that share a forecast run, but none of its messages.

A month of ERA5's accumulations ends within a run, and the next month has the rest of it. Such files
do not overlap. The first keeps the step, and the others write just their messages into it.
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
from beam_io.netcdf.combine.coverage import Part
from beam_io.netcdf.combine.pieces import StoreVariable
from beam_io.netcdf.combine.update.constraints import REPLACE_STORE, Update
from beam_io.netcdf.description import DatasetDescription, VariableBlock, base_name
from beam_io.text import listed

Files = Sequence[DatasetDescription]
_Sharers = list[tuple[int, int]]
"""The files that have one step of the store, each with its position of it. The first kept it."""


def without_false_overlaps(
    files: Files, axes: Sequence[Axis], update: Update | None, findings: Findings
) -> list[Axis]:
    """Returns the axes without the overlaps in which no message is in two files."""
    if update is not None:
        _check_no_run_is_continued(files, axes, update, findings)
        return list(axes)
    return [replace(a, clashes=()) if a.clashes and _interlock(files, axes, a) else a for a in axes]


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
    if not along or not any(file.grib and name in dict(file.grib.holes) for file in files):
        return placed
    shared = collections.defaultdict(list)
    for (_, target), sharers in _shared_steps(files, axes, along[-1], name).items():
        masks = [_present(files[i], name, along[-1].dim, at, placed.dims) for i, at in sharers]
        masks[0] = ~np.any(masks[1:], axis=0)
        for (i, at), mask in zip(sharers, masks, strict=True):
            sizes = zip(placed.dims, mask.shape, strict=True)
            dims = [dim for dim, size in sizes if size > 1]
            places = [
                dict(zip(dims, own, strict=True)) for own in np.argwhere(mask.squeeze()).tolist()
            ]
            part = (*(run for axis in along[:-1] for run in axis.runs[i] or ()), Run(at, target, 1))
            shared[files[i].input.id].append((part, places))
    return _WithSharedSteps(**vars(placed), shared=shared) if shared else placed


def _interlock(files: Files, axes: Sequence[Axis], axis: Axis) -> bool:
    """Whether each step that a file has lost is one at which the others lack all its messages."""
    if axis.steps is None or not all(file.grib for file in files):
        return False
    for i, file in enumerate(files):
        if (index := file.index(axis.dim)) and not np.isin(index.steps.array(), axis.steps).all():
            return False
        if index is None and axis.runs[i] is not None:
            return False
    variables = {v.name: v.dims for file in files for v in file.variables if v.role == "data"}
    for name, dims in variables.items():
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


def _check_no_run_is_continued(
    files: Files, axes: Sequence[Axis], update: Update, findings: Findings
) -> None:
    """Refuses a new file with a part of a stored run, as it would blank the rest of that run."""
    known = {*update.already_recorded, *update.equal, *update.only_later_steps}
    revised = {old.name for old in update.must_supply}
    for axis in (axis for axis in axes if base_name(axis.dim) == "time" and axis.steps is not None):
        stored = np.asarray(axis.steps)[axis.in_store]
        continuing = [
            file.input.name
            for file in files
            if file.grib and file.input.id not in known and file.input.name not in revised
            if (index := file.index(axis.dim)) and index.steps.array().flat[0] in stored
            if _begins_within_a_run(file, axis.dim)
        ]
        if continuing:
            findings.conflict(
                f"The store has the first lead times of a run, and {listed(continuing)} the rest.",
                f"An append or update writes whole runs. {REPLACE_STORE}.",
            )


def _begins_within_a_run(file: DatasetDescription, dim: str) -> bool:
    """Whether some variable has messages for the file's first time, but not its first lead time."""
    step = dim.removesuffix("time") + "step"
    for name, _ in file.grib.holes if file.grib else ():
        if (variable := file.variable(name)) and {dim, step} <= set(variable.dims):
            first, later = (
                _present(file, name, dim, at, variable.dims).take(0, variable.dims.index(step))
                for at in (0, min(1, (file.size(dim) or 1) - 1))
            )
            if later.any() and not first.any():
                return True
    return False
