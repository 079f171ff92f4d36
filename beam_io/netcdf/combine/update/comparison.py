"""Comparing the values of listed files with those that the store has.

A file that may have changed is compared in full. Each side gives a digest for each step, so the
store is read once however its chunks cut across the files. A file that has not changed is only
sampled, to see whether the job's steps still make of it what the store has.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from beam_io.cached import cached_property
from beam_io.engine import grid
from beam_io.engine.budget import check_room
from beam_io.engine.grid import Region
from beam_io.engine.lazy_arrays import InMemory, LazyArray
from beam_io.engine.target import ExistingStore
from beam_io.errors import SchemaConflict
from beam_io.netcdf.cf.coding import Coding, comparable
from beam_io.netcdf.cf.recoding import UNCHANGED, Adjustment
from beam_io.netcdf.combine.adjustments import adjustments
from beam_io.netcdf.combine.axis import Run
from beam_io.netcdf.combine.coverage import Part
from beam_io.netcdf.combine.draft import DatasetDraft
from beam_io.netcdf.combine.existing import ExistingDataset
from beam_io.netcdf.combine.pieces import StoreVariable
from beam_io.netcdf.combine.questions import digests
from beam_io.netcdf.combine.update.constraints import Update
from beam_io.netcdf.combine.update.positions import Slot
from beam_io.netcdf.combine.variants import gather
from beam_io.netcdf.description import DatasetDescription, Variable, VariableBlock
from beam_io.netcdf.options import Options
from beam_io.values import Values

_STORE = ""
"""The `input_id` of the store's own blocks."""
_READ_ELEMENTS = 2**23
_HASHED_ELEMENTS = 2**16
_SAMPLED_ELEMENTS = 2**22


@dataclass(frozen=True)
class Digests:
    """The digests of a region of one variable, one for each of its steps from `start` on."""

    input_id: str
    name: str
    slot: Region
    """The part of the variable, at all its steps, in which the file lies."""
    region: Region
    start: int
    sums: Values | None
    """None if the store's encoding cannot even hold the values."""


@dataclass(frozen=True)
class Sampled:
    """Whether a sample of a witness's variable has the values that the store has."""

    input_id: str
    name: str
    equal: bool


Answer = Digests | Sampled


@dataclass(frozen=True)
class _StoredVariable:
    """A variable of the store, ready to be read."""

    values: LazyArray
    whole: StoreVariable
    """Its shape and encoding, with no file's parts placed in it, and no outer axis."""
    write_chunks: grid.Shape
    slots: set[Region] = field(default_factory=set)
    """The parts of it in which the files lie that are compared in full."""

    def slot_of(self, placed: StoreVariable) -> Region:
        """Returns the part, at all steps, in which the one file lies that is `placed`."""
        ((part,),) = placed.parts.values()
        region, axis = placed.region(part), _concat_axis(self.whole)
        return region if axis is None else grid.along(region, axis, (0, self.whole.shape[axis]))

    def slots_in(self, region: Region) -> list[Region]:
        """Lists the `slots` that have some of the region."""
        slots, ends = self._table
        own = np.reshape(region, (-1, 2))
        meets = (ends[..., 0] < own[:, 1]) & (own[:, 0] < ends[..., 1])
        return [slots[at] for at in np.flatnonzero(meets.all(axis=1))]

    @cached_property
    def sample_box(self) -> grid.Shape:
        """The shape of a few whole chunks, which are as many as a sample holds at once."""
        axis = _concat_axis(self.whole)
        order = [*_other_axes(self.whole), *([] if axis is None else [axis])]
        return grid.grow(self.write_chunks, self.whole.shape, order, _SAMPLED_ELEMENTS)

    @cached_property
    def _table(self) -> tuple[list[Region], np.ndarray]:
        slots = sorted(self.slots)
        return slots, np.reshape(slots, (len(slots), len(self.whole.shape), 2))


@dataclass
class StoreComparison:
    """The engine's `Questions` for an existing store. Pairs are an input's id and a variable."""

    variables: dict[str, _StoredVariable] = field(default_factory=dict)
    hashed: dict[tuple[str, str], StoreVariable] = field(default_factory=dict)
    """The variables to compare in full, placed as if the file's steps were the store's first."""
    wanted: dict[str, tuple[str, np.ndarray]] = field(default_factory=dict)
    """For each variable, the input whose block sets off reading the store, and the steps to read.
    """
    sampled: dict[tuple[str, str], tuple[StoreVariable, Region]] = field(default_factory=dict)
    """The variables of witnesses, placed in the store, each with the region to compare."""

    def ask(self, block: VariableBlock) -> Iterator[tuple[str, VariableBlock]]:
        key = block.input_id, block.name
        if key in self.hashed or key in self.sampled:
            yield block.input_id, block
        is_first = not any(start for start, _ in block.region)
        if is_first and self.wanted.get(block.name, (None,))[0] == block.input_id:
            for n, part in enumerate(self._stored_blocks(block)):
                yield f"{block.name} {n}", part

    def answer(self, blocks: Sequence[VariableBlock]) -> Iterator[Answer]:
        for block in blocks:
            key, stored = (block.input_id, block.name), self.variables[block.name]
            if block.input_id == _STORE:
                (raw,) = stored.values.cut(block.region).read()
                for slot in stored.slots_in(block.region):
                    part = grid.intersect(slot, block.region)
                    own = raw[grid.slices(grid.relative(part, block.region))]
                    yield _hash(block, stored.whole, slot, part, own)
            elif key in self.sampled:
                yield from self._sample(block, *self.sampled[key])
            else:
                yield from _hash_file(block, self.hashed[key], stored)

    def _stored_blocks(self, like: VariableBlock) -> Iterator[VariableBlock]:
        """Yields empty blocks that each stand for some whole chunks of the store's wanted steps."""
        stored, (_, steps) = self.variables[like.name], self.wanted[like.name]
        shape, axis = stored.whole.shape, _concat_axis(stored.whole)
        box = grid.grow(stored.write_chunks, shape, _other_axes(stored.whole), _READ_ELEMENTS)
        for _, region in grid.split(grid.whole(shape), box):
            if axis is not None:
                if not (found := np.flatnonzero(steps[slice(*region[axis])])).size:
                    continue
                ends = region[axis][0] + found[[0, -1]] + [0, 1]
                region = grid.along(region, axis, tuple(ends.tolist()))
            if stored.slots_in(region):
                yield replace(like, input_id=_STORE, values=InMemory.of(np.empty(0)), region=region)

    def _sample(
        self, block: VariableBlock, placed: StoreVariable, region: Region
    ) -> Iterator[Sampled]:
        """Compares the part of a witness's block that lies in the region with the store."""
        variable = self.variables[block.name]
        for piece in placed.pieces(block):
            if not grid.volume(shared := grid.intersect(piece.region, region)):
                continue
            for _, part in grid.split(shared, variable.sample_box):
                (stored,) = variable.values.cut(part).read()
                try:
                    (own,) = piece.values.cut(grid.relative(part, piece.region)).read()
                    equal = _are_close(*(_comparable(raw, placed.coding) for raw in (own, stored)))
                except SchemaConflict:
                    equal = False
                yield Sampled(block.input_id, block.name, equal)


class ComparisonBuilder:
    """Collects the `questions` on these files, in the store's encoding and order of axes."""

    def __init__(
        self,
        files: list[DatasetDescription],
        slots: Sequence[Slot],
        stored: ExistingStore,
        existing: ExistingDataset,
    ) -> None:
        self._slots = {file.input.id: own for file, own in zip(files, slots, strict=True) if own}
        self.questions, self._stored, self._existing = StoreComparison(), stored, existing
        self._draft = DatasetDraft(files, Options(), Update(existing), variables=gather(files))
        self._adjustments: dict[str, dict[str, Adjustment]] = {}

    def compare_all(
        self, file: DatasetDescription, name: str, places: Sequence[Mapping[str, np.ndarray]]
    ) -> bool:
        """Asks for all of a variable's values in the file, and for the store's at each place.

        Returns False, and asks nothing, if they cannot be equal.
        """
        if (whole := self._as_in_store(file, name, places[0])) is None:
            return False
        steps = [own[dim] for own in places for dim in whole.axes]
        placed = self._in_its_slot(file, whole, tuple(Run(0, 0, len(own)) for own in steps[:1]))
        self.questions.hashed[file.input.id, name], stored = placed, self.questions.variables[name]
        stored.slots.add(stored.slot_of(placed))
        if name not in self.questions.wanted:
            size = self._existing.sizes[whole.axes[0]] if whole.axes else 0
            self.questions.wanted[name] = file.input.id, np.zeros(size + 1, bool)
        for own in steps:
            self.questions.wanted[name][1][own] = True
        return True

    def compare_sample(
        self,
        file: DatasetDescription,
        name: str,
        place: Mapping[str, np.ndarray],
        run: Run,
        in_full: bool,
    ) -> bool:
        """Asks for a few chunks at the end of a run of the file's steps, in the middle of the grid.

        With `in_full`, it asks for all of the run. Returns False, and asks nothing, if they cannot
        be equal to the store's.
        """
        if (whole := self._as_in_store(file, name, place)) is None:
            return False
        axis, box = _concat_axis(whole), self.questions.variables[name].sample_box
        placed = self._in_its_slot(file, whole, (run,) * len(whole.axes))
        slot = self.questions.variables[name].slot_of(placed)
        at = [
            run.target + run.length - 1 if a == axis else (start + stop) // 2
            for a, (start, stop) in enumerate(slot)
        ]
        region = grid.chunk_region(tuple(i // n for i, n in zip(at, box, strict=True)), box)
        if axis is not None:
            most = max(_SAMPLED_ELEMENTS * box[axis] // grid.volume(region), 1)
            region = grid.along(
                region, axis, (max(at[axis] + 1 - most, region[axis][0]), at[axis] + 1)
            )
        self.questions.sampled[file.input.id, name] = placed, slot if in_full else region
        return True

    def _in_its_slot(
        self, file: DatasetDescription, whole: StoreVariable, steps: Part
    ) -> StoreVariable:
        """Places the file at these steps, and where it lies along the outer concat dimensions."""
        slot = self._slots.get(file.input.id, ())
        outer = {dim: Run(0, at, file.size(dim) or 1) for dim, at in slot if dim in whole.dims}
        parts = {file.input.id: [(*outer.values(), *steps)]}
        return replace(whole, axes=(*outer, *whole.axes), parts=parts)

    def finish(
        self, files: Iterable[DatasetDescription]
    ) -> tuple[StoreComparison | None, list[Answer]]:
        """Returns the questions, and the answers for indexes, which the descriptions hold."""
        asked = self.questions
        blocks = [part for f in files for own in f.index_blocks() for _, part in asked.ask(own)]
        return asked if asked.hashed or asked.sampled else None, list(asked.answer(blocks))

    def _as_in_store(
        self, file: DatasetDescription, name: str, place: Mapping[str, np.ndarray]
    ) -> StoreVariable | None:
        """Says how the file's variable would be stored, or None if its shape or kind is wrong."""
        existing, own, source = self._existing, file.variable(name), file.input.id
        if own is None or name not in existing.variables:
            return None
        old, array = existing.variables[name], existing.arrays[name]
        concat = existing.state.axes
        axes = tuple(dim for dim in old.dims if dim in existing.inner_dims)
        sizes = {d: size for d in own.dims if (size := file.size(d)) != 1 and d not in concat}
        fixed = {dim: existing.sizes[dim] for dim in old.dims if dim not in concat}
        if sizes != {dim: size for dim, size in fixed.items() if size != 1}:
            return None
        if len(axes) > 1 or not place.keys() >= set(axes) or own.coding.kind != old.coding.kind:
            return None
        check_room(f"Computing {name!r} of {file.input.name}", own.workspace)
        whole = StoreVariable(array.path, old.dims, array.shape, old.coding, axes, {})
        if name not in self.questions.variables:
            held = self._draft.variables[name]
            self._adjustments[name] = adjustments(self._draft, held, old.coding)[1]
            values = self._stored.lazy(array.path)
            self.questions.variables[name] = _StoredVariable(values, whole, array.write_chunks)
        adjustment = self._adjustments[name].get(source, UNCHANGED)
        if existing.state.followers and (dim := str(own.attr("instance_dimension"))) in place:
            adjustment = Adjustment(shift=int(place[dim][0]))
        return replace(whole, adjustments={source: adjustment})


class Outcome:
    """The workers' answers, put together for each file and variable."""

    def __init__(self, answers: Sequence[Answer]) -> None:
        self.sampled = [answer for answer in answers if isinstance(answer, Sampled)]
        self._parts: dict[tuple[str, str, Region], dict[Region, Digests]] = {}
        self._slots: dict[tuple[str, str], Region] = {}
        for one in (answer for answer in answers if isinstance(answer, Digests)):
            # By region, since a file that is listed twice answers twice.
            self._parts.setdefault((one.input_id, one.name, one.slot), {})[one.region] = one
            self._slots[one.input_id, one.name] = one.slot
        self._stored: dict[tuple[str, Region], np.ndarray | None] = {}

    def differing(self, input_id: str, name: str, positions: np.ndarray) -> np.ndarray:
        """Returns a mask of the file's steps whose values are not the store's at the positions."""
        own, stored = self._both(input_id, name)
        if own is None or stored is None:
            return np.ones(len(positions), bool)
        return own != stored.take(positions, mode="clip")

    def equal_together(
        self, steps: Mapping[str, int], variable: Variable, dim: str, position: int
    ) -> bool:
        """Whether a stored step has the values of these inputs' steps, each NaN at the others'.

        Digests are sums, so the inputs' add up to the store's and to those of some empty steps.
        """
        (first, *others), name = steps, variable.name
        found = [self._both(input_id, name)[0] for input_id in steps]
        stored = self._both(first, name)[1]
        sums = [
            int(own[at]) for own, at in zip(found, steps.values(), strict=True) if own is not None
        ]
        if stored is None or len(sums) < len(steps):
            return False
        step = grid.along(self._slots[first, name], variable.dims.index(dim), (0, 1))
        empty = sum(
            digests(np.full(grid.shape_of(part), np.nan), variable.dims, part, dim).item()
            for part in grid.bounded(step, _HASHED_ELEMENTS)
        )
        return (sum(sums) - len(others) * empty) % 2**64 == int(stored[position])

    def _both(self, input_id: str, name: str) -> tuple[np.ndarray | None, np.ndarray | None]:
        """Returns the digests of a file's steps, and of the store's in that file's slot."""
        slot = self._slots.get((input_id, name), ())
        if (name, slot) not in self._stored:
            self._stored[name, slot] = self._total(_STORE, name, slot)
        return self._total(input_id, name, slot), self._stored[name, slot]

    def _total(self, input_id: str, name: str, slot: Region) -> np.ndarray | None:
        """Adds up the digests of a variable's regions in a slot, step by step.

        Returns None if one has none.
        """
        parts = list(self._parts.get((input_id, name, slot), {}).values())
        if not all(part.sums for part in parts):
            return None
        sums = [(part.start, part.sums.array()) for part in parts if part.sums]
        total = np.zeros(max((start + own.size for start, own in sums), default=1), np.uint64)
        for start, own in sums:
            total[start:][: own.size] += own
        return total


def _concat_axis(variable: StoreVariable) -> int | None:
    return variable.dims.index(variable.axes[0]) if variable.axes else None


def _other_axes(variable: StoreVariable) -> list[int]:
    """Returns the variable's axes but for the concat axis, the fastest first."""
    return [axis for axis in reversed(range(len(variable.dims))) if axis != _concat_axis(variable)]


def _hash_file(
    block: VariableBlock, placed: StoreVariable, stored: _StoredVariable
) -> Iterator[Digests]:
    """Yields the digests of a file's block, as it would be stored, a bounded region at a time."""
    slot = stored.slot_of(placed)
    for whole in placed.pieces(block):
        for region in grid.bounded(whole.region, _READ_ELEMENTS):
            values = whole.values.cut(grid.relative(region, whole.region))
            try:
                yield _hash(block, stored.whole, slot, region, *values.read())
            except SchemaConflict:
                yield Digests(block.input_id, block.name, slot, region, 0, None)


def _hash(
    block: VariableBlock, whole: StoreVariable, slot: Region, region: Region, raw: np.ndarray
) -> Digests:
    """Returns one digest for each step of a region, whose stored numbers are `raw`."""
    axis, along = _concat_axis(whole), next(iter(whole.axes), None)
    start, stop = (0, 1) if axis is None else region[axis]
    sums = np.zeros(stop - start, np.uint64)
    for part in grid.bounded(region, _HASHED_ELEMENTS):
        values = _comparable(raw[grid.slices(grid.relative(part, region))], whole.coding)
        own = digests(values, whole.dims, part, along)
        sums[0 if axis is None else part[axis][0] - start :][: own.size] += own
    return Digests(block.input_id, block.name, slot, region, start, Values.of(sums))


def _comparable(raw: np.ndarray, coding: Coding) -> np.ndarray:
    """Returns numbers as they are stored, and text decoded, since its padding may differ."""
    return raw if raw.dtype.kind in "biufc" else comparable(coding.decode(raw), coding)


def _are_close(own: np.ndarray, stored: np.ndarray) -> bool:
    """Whether the values are equal up to rounding, which varies with processors and chunks."""
    if np.array_equal(own, stored, equal_nan=own.dtype.kind in "fc"):
        return True
    if own.dtype.kind not in "fc":
        return False
    finite = np.abs(stored[np.isfinite(stored)])
    # The median, since the largest value may be a fill.
    typical = np.median(finite[finite > 0]) if finite.any() else 0
    error = max(16 * float(np.finfo(own.dtype).eps), 1e-12)
    return bool(np.allclose(own, stored, error, error * typical, equal_nan=True))
