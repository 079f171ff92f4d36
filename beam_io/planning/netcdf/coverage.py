"""Which file supplies each part of a variable, and whether files that could supply it agree."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from beam_io.planning.netcdf.placement import Axis, Run

Part = tuple[Run, ...]
"""A run along each of a variable's concat axes."""


@dataclass(frozen=True)
class Cover:
    parts: dict[int, list[Part]]
    """By file. No two overlap."""
    holes: list[Part]
    shared: bool
    """Some part is held by more than one file."""


def cover(holders: Sequence[int], axes: Sequence[Axis]) -> Cover:
    """Of several files that hold a part, the first in `holders` supplies it."""
    if not axes:
        return Cover({holders[0]: [()]}, [], len(holders) > 1)
    parts: dict[int, list[Part]] = {}
    holes: list[Part] = []
    shared = False
    inner = axes[-1]
    for lane, members in _lanes(holders, axes[:-1]).items():
        taken = np.zeros(inner.size, bool)
        for i in members:
            for run in _runs(inner, i):
                window = taken[run.target : run.target + run.length]
                free = [(0, run.length)]
                if window.any():
                    shared, free = True, _stretches(~window)
                for start, stop in free:
                    own = Run(run.source + start, run.target + start, stop - start)
                    parts.setdefault(i, []).append((*lane, own))
                window[:] = True
        holes += [(*lane, Run(0, start, stop - start)) for start, stop in _stretches(~taken)]
    return Cover(parts, holes, shared)


def disagreements(
    holders: Sequence[int],
    axes: Sequence[Axis],
    digests: Callable[[int], np.ndarray],
    stepwise: bool,
) -> Iterator[tuple[int, int]]:
    """Pairs of files that hold the same part with different values.

    With `stepwise`, a file has a digest for each of its steps along the last axis.
    """
    if not axes:
        first = digests(holders[0])
        yield from ((holders[0], i) for i in holders[1:] if not np.array_equal(digests(i), first))
        return
    inner = axes[-1]
    for members in _lanes(holders, axes[:-1]).values():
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
    """The files that lie, at least in part, where `part` does."""

    def meets(axis: Axis, wanted: Run, i: int) -> bool:
        return any(
            run.target < wanted.target + wanted.length and wanted.target < run.target + run.length
            for run in axis.runs[i] or ()
        )

    files = range(len(axes[0].runs))
    return [i for i in files if all(meets(a, run, i) for a, run in zip(axes, part, strict=True))]


def _runs(axis: Axis, i: int) -> tuple[Run, ...]:
    runs = axis.runs[i]
    return (Run(0, 0, axis.size),) if runs is None else runs


def _lanes(holders: Sequence[int], outer: Sequence[Axis]) -> dict[Part, list[int]]:
    """The holders in each combination of slots along the outer axes, empty ones included."""
    slots = [sorted({run for runs in axis.runs for run in runs or ()}) for axis in outer]
    lanes: dict[Part, list[int]] = {lane: [] for lane in itertools.product(*slots)}
    for i in holders:
        own = [
            every if a.runs[i] is None else a.runs[i] or ()
            for a, every in zip(outer, slots, strict=True)
        ]
        for lane in itertools.product(*own):
            lanes[lane].append(i)
    return lanes


def _stretches(mask: np.ndarray) -> list[tuple[int, int]]:
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False)).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))
