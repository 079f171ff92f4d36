"""Which file supplies each part of a variable, and whether files that could supply it agree."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from beam_io.engine.inputs import Description
from beam_io.netcdf.combine.axis import Axis, Run

Part = tuple[Run, ...]
"""A run along each of a variable's concat axes."""


@dataclass(frozen=True)
class Cover:
    """Which input supplies each part of one variable, and which parts none does."""

    axes: Sequence[Axis]
    parts: dict[str, tuple[Part, ...]]
    """The parts that each input supplies, by its id. No two overlap."""
    holes: list[Part]
    """The parts that neither a file nor the store has."""
    shared: bool
    """Whether some part is held by more than one file."""
    overwritten: Sequence[tuple[int, int]] = ()
    """The stretches of the store's own steps that the parts fill."""

    @classmethod
    def of(cls, files: Sequence[Description], holders: Sequence[int], axes: Sequence[Axis]) -> Self:
        """Of several files that hold a part, the first among the `holders` supplies it."""
        if not axes:
            return cls(axes, {files[holders[0]].input.id: ((),)}, [], len(holders) > 1)
        parts: dict[str, tuple[Part, ...]] = {}
        holes: list[Part] = []
        shared, overwritten = False, []
        inner = axes[-1]
        for outer_slot, members in _by_outer_slot(holders, axes[:-1]).items():
            taken = np.zeros(inner.size, bool)
            for i in members:
                free: list[Run] = []
                for run in _runs(inner, i):
                    window = taken[run.target : run.target + run.length]
                    if window.any():
                        shared, rest = True, _stretches(~window)
                        free += [Run(run.source + a, run.target + a, b - a) for a, b in rest]
                    else:
                        free.append(run)
                    window[:] = True
                if free:
                    key, own = files[i].input.id, [(*outer_slot, run) for run in free]
                    parts[key] = (*parts.get(key, ()), *own)
            overwritten = _stretches(taken[: inner.stored])
            taken[: inner.stored] = True
            holes += [
                (*outer_slot, Run(0, start, stop - start)) for start, stop in _stretches(~taken)
            ]
        return cls(axes, parts, holes, shared, overwritten)

    def without_stored_steps(self, differing: Mapping[str, np.ndarray]) -> "Cover":
        """Returns it without the steps that the store has, but for those in an input's mask."""
        if not self.overwritten:
            return self
        (axis,), taken = self.axes, np.zeros(self.axes[0].stored, bool)

        def needed(key: str, own: Iterable[Part]) -> Iterator[Part]:
            for (run,) in own:
                wanted = np.arange(run.target, run.target + run.length) >= axis.stored
                if key in differing:
                    wanted |= differing[key][run.source :][: run.length]
                for a, b in _stretches(wanted):
                    taken[run.target + a : run.target + b] = True
                    yield (Run(run.source + a, run.target + a, b - a),)

        parts = {key: tuple(needed(key, own)) for key, own in self.parts.items()}
        return replace(self, parts=parts, overwritten=_stretches(taken))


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


def _runs(axis: Axis, i: int) -> tuple[Run, ...]:
    """Returns a file's runs. One that lacks the dimension holds for all the added steps."""
    runs = axis.runs[i]
    return (Run(0, axis.stored, axis.added),) if runs is None else runs


def _by_outer_slot(holders: Sequence[int], outer: Sequence[Axis]) -> Mapping[Part, Sequence[int]]:
    """Groups the files by their places along all concat axes but the last, empty ones included."""
    if not outer:
        return {(): holders}
    slots = [sorted({run for runs in axis.runs for run in runs or ()}) for axis in outer]
    members: dict[Part, list[int]] = {slot: [] for slot in itertools.product(*slots)}
    for i in holders:
        own = [
            every if a.runs[i] is None else a.runs[i] or ()
            for a, every in zip(outer, slots, strict=True)
        ]
        for outer_slot in itertools.product(*own):
            members[outer_slot].append(i)
    return members


def _stretches(mask: np.ndarray) -> list[tuple[int, int]]:
    """Returns the start and the stop of each stretch of True."""
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False)).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))
