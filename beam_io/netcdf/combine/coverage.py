"""Which file supplies each part of a variable, and whether files that could supply it agree."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from beam_io.engine.inputs import Description
from beam_io.netcdf.combine.axis import Axis, Run, mask_of, stretches

Part = tuple[Run, ...]
"""A run along each of a variable's concat axes."""


@dataclass(frozen=True)
class Cover:
    """Which input supplies each part of one variable, and which parts none does."""

    axes: Sequence[Axis]
    parts: dict[str, tuple[Part, ...]]
    """The parts that each input supplies, by its id. No two overlap."""
    holes: list[Part]
    """The parts that neither a file nor the store has, apart from an axis's filled steps."""
    shared: bool
    """Whether some part is held by more than one file."""
    overwritten: Sequence[tuple[int, int]] = ()
    """The stretches of the last axis in which the parts replace values that the store has."""

    @classmethod
    def of(
        cls,
        files: Sequence[Description],
        holders: Sequence[int],
        axes: Sequence[Axis],
        is_new: bool = False,
    ) -> Self:
        """Of several files that hold a part, the first among the `holders` supplies it.

        A variable that `is_new` has no values in the store, not even at the store's steps.
        """
        if not axes:
            return cls(axes, {files[holders[0]].input.id: ((),)}, [], len(holders) > 1)
        parts: dict[str, tuple[Part, ...]] = {}
        holes: list[Part] = []
        shared, inner = False, axes[-1]
        supplied = np.zeros(inner.size, bool)
        in_store = supplied.copy() if is_new else inner.in_store
        wanted = ~(in_store | mask_of(inner.filled, inner.size))
        for outer_slot, members in _by_outer_slot(holders, axes[:-1]).items():
            taken = np.zeros(inner.size, bool)
            for i in members:
                free: list[Run] = []
                for run in _runs(inner, i, is_new):
                    window = taken[run.target : run.target + run.length]
                    if window.any():
                        shared, rest = True, stretches(~window)
                        free += [Run(run.source + a, run.target + a, b - a) for a, b in rest]
                    else:
                        free.append(run)
                    window[:] = True
                if free:
                    outer = [a.run_at(slot, i) for a, slot in zip(axes, outer_slot, strict=False)]
                    key, own = files[i].input.id, [(*outer, run) for run in free]
                    parts[key] = (*parts.get(key, ()), *own)
            supplied |= taken
            holes += [(*outer_slot, Run(0, a, b - a)) for a, b in stretches(wanted & ~taken)]
        return cls(axes, parts, holes, shared, stretches(supplied & in_store))

    def without_stored_steps(self, differing: Mapping[str, np.ndarray]) -> "Cover":
        """Returns it without the steps that the store has, but for those in an input's mask."""
        if not self.overwritten:
            return self
        in_store = self.axes[-1].in_store
        taken = np.zeros_like(in_store)

        def needed(key: str, own: Iterable[Part]) -> Iterator[Part]:
            for *outer_slot, run in own:
                wanted = ~in_store[run.target :][: run.length]
                if key in differing:
                    wanted |= differing[key][run.source :][: run.length]
                for a, b in stretches(wanted):
                    taken[run.target + a : run.target + b] = True
                    yield (*outer_slot, Run(run.source + a, run.target + a, b - a))

        parts = {key: tuple(needed(key, own)) for key, own in self.parts.items()}
        return replace(self, parts=parts, overwritten=stretches(taken & in_store))


def disagreements(
    holders: Sequence[int],
    axes: Sequence[Axis],
    digests: Callable[[int], np.ndarray],
    stepwise: bool,
) -> Iterator[tuple[int, int]]:
    """Yields pairs of files that hold the same part with different values.

    `digests` gives those of a file: with `stepwise` one for each of its steps along the last axis.
    """
    if not axes:
        first = digests(holders[0])
        for i in holders[1:]:
            if (own := digests(i)) is not first and not np.array_equal(own, first):
                yield holders[0], i
        return
    inner = axes[-1]
    for members in _by_outer_slot(holders, axes[:-1]).values():
        owners, table = np.full(inner.size, -1), np.zeros(inner.size, np.uint64)
        for i in members:
            for run in _runs(inner, i):
                there = slice(run.target, run.target + run.length)
                own = digests(i)
                own = own[run.source :][: run.length] if stepwise and own.size > 1 else own
                clash = (owners[there] >= 0) & (table[there] != own)
                if clash.any():
                    yield int(owners[there][clash][0]), i
                else:
                    owners[there], table[there] = i, own


def files_at(part: Part, axes: Sequence[Axis]) -> list[int]:
    """Lists the files that lie, at least in part, where `part` does."""

    def meets(axis: Axis, wanted: Run, i: int) -> bool:
        return any(
            run.target < wanted.target + wanted.length and wanted.target < run.target + run.length
            for run in axis.runs[i] or ()
        )

    files = range(len(axes[0].runs))
    return [i for i in files if all(meets(a, run, i) for a, run in zip(axes, part, strict=True))]


def _runs(axis: Axis, i: int, is_new: bool = False) -> tuple[Run, ...]:
    """Returns a file's runs. One that lacks the dimension holds for all steps that need values."""
    if (runs := axis.runs[i]) is not None:
        return runs
    lacking = [(0, axis.size)] if is_new else stretches(~axis.in_store)
    return tuple(Run(0, start, stop - start) for start, stop in lacking)


def _by_outer_slot(holders: Sequence[int], outer: Sequence[Axis]) -> Mapping[Part, Sequence[int]]:
    """Groups the files by their places along all concat axes but the last, empty ones included."""
    if not outer:
        return {(): holders}
    slots = [axis.slots for axis in outer]
    members: dict[Part, list[int]] = {slot: [] for slot in itertools.product(*slots)}
    for i in holders:
        own = [
            every if a.runs[i] is None else [run.slot for run in a.runs[i] or ()]
            for a, every in zip(outer, slots, strict=True)
        ]
        for outer_slot in itertools.product(*own):
            members[outer_slot].append(i)
    return members
