"""A seeded order for the first axis of an array, in which runs of items stay together."""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from beam_io.values import Values

Span = tuple[int, int]
"""A start and a stop along the first axis."""


@dataclass(frozen=True)
class Permutation:
    """An order in which the `count` runs that follow `start` trade places, and the rest stay.

    A run is a row of a dense matrix, or the stored values of one row of a sparse one.
    """

    seed: int
    count: int
    start: int = 0
    lengths: Values | None = None
    """The length of each run, in the sources' order. By default a run is one item."""

    @property
    def ranks(self) -> np.ndarray:
        """The new place of each run among the others."""
        return _ranks(self.seed, self.count)

    def places(self, items: np.ndarray) -> np.ndarray:
        """Gives the new index of each item. It holds only where every run is one item."""
        moving, places = items >= self.start, items.copy()
        places[moving] = self.ranks[items[moving] - self.start] + np.int64(self.start)
        return places

    @property
    def memory(self) -> int:
        """The bytes that a worker holds in order to work out `runs_by_box`."""
        return self.count * (4 if self.lengths is None else 32)

    def ends(self) -> np.ndarray:
        """Gives the index at which each run ends, in the new order."""
        lengths = np.empty(self.count, np.int64)
        lengths[self.ranks] = 1 if self.lengths is None else self.lengths.array()
        return np.add(lengths.cumsum(out=lengths), self.start, out=lengths)

    def runs_by_box(self, span: Span, boxes: Iterable[Span]) -> Iterator[np.ndarray]:
        """Yields for each box the runs that it takes from a span of the sources' order.

        The three rows say where each starts in the span, where in the box, and how long it is.
        """
        sources, starts, lengths = self._runs(span)
        order = np.flatnonzero(lengths)
        order = order[starts[order].argsort()]
        sources, starts, stops = sources[order], starts[order], (starts + lengths)[order]
        for first, last in boxes:
            own = slice(stops.searchsorted(first, "right"), starts.searchsorted(last))
            low, high = starts[own].clip(first), stops[own].clip(None, last)
            yield np.stack([sources[own] + low - starts[own] - span[0], low - first, high - low])

    def _runs(self, span: Span) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Gives the old starts, new starts and lengths of the parts of runs in the span."""
        if self.lengths is None:
            sources = np.arange(*span)
            return sources, self.places(sources), np.ones_like(sources)
        edges, new_ends = _edges(self)
        first, last = edges.searchsorted(span[0], "right") - 1, edges.searchsorted(span[1])
        own = edges[first : last + 1].clip(*span)
        starts = new_ends[first:last] - (edges[first + 1 : last + 1] - own[:-1])
        return own[:-1], starts, np.diff(own)


@functools.lru_cache(maxsize=1)
def _ranks(seed: int, count: int) -> np.ndarray:
    """NumPy promises that RandomState, unlike its newer generators, never changes its stream."""
    ranks = np.arange(count, dtype=np.min_scalar_type(-count))
    np.random.RandomState(seed).shuffle(ranks)
    return ranks


@functools.lru_cache(maxsize=1)
def _edges(permutation: Permutation) -> tuple[np.ndarray, np.ndarray]:
    """Gives the borders between runs and where each will end, both in the sources' order."""
    assert permutation.lengths is not None
    new_ends = permutation.ends()[permutation.ranks]
    return np.concatenate([[permutation.start], permutation.lengths.array()]).cumsum(), new_ends


def copy_runs(
    values: np.ndarray,
    sources: np.ndarray,
    out: np.ndarray,
    starts: np.ndarray,
    lengths: np.ndarray,
) -> None:
    """Copies runs along the first axis, from `sources` in `values` to `starts` in `out`."""
    if (lengths == 1).all():
        out[starts] = values[sources]
        return
    # Runs that follow each other on both sides, as most do that a filter keeps, are one copy.
    follows = (np.diff(sources) == lengths[:-1]) & (np.diff(starts) == lengths[:-1])
    firsts = np.flatnonzero(np.append(True, ~follows))
    joined = sources[firsts], starts[firsts], np.add.reduceat(lengths, firsts)
    for source, start, n in np.stack(joined, axis=1).tolist():
        out[start : start + n] = values[source : source + n]
