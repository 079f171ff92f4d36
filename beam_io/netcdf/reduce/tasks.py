"""The job of `Reduce`, which has three passes.

The first reads the sources, and sends a partial result for each group. The second merges
those of a group, in the order of their spans. The third joins the results into datasets, unread.
A group that one task has seen whole needs no merging, so that task finishes it.
"""

import collections
import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import xarray as xr

from beam_io import events
from beam_io.cached import cached_property
from beam_io.engine import grid
from beam_io.engine.exchange import Exchange
from beam_io.engine.grid import ChunkIndex
from beam_io.engine.inputs import Offsets
from beam_io.engine.job import Assignment, Job
from beam_io.engine.layout import Piece
from beam_io.engine.lazy_arrays import InMemory, LazyArray
from beam_io.engine.plan import Task
from beam_io.engine.routes.route import Reader, check_covered
from beam_io.limits import LIMITS
from beam_io.netcdf.reduce.fields import Deferred, Field
from beam_io.netcdf.reduce.grouping import LEFT_OUT
from beam_io.netcdf.reduce.request import How
from beam_io.netcdf.reduce.results import Results
from beam_io.netcdf.reduce.stamps import StampCheck
from beam_io.netcdf.reduce.statistics import Tally
from beam_io.storage.streams import keeping_open

_MOST_BUNDLED = 64
_UNREDUCED = -1
"""Stands in place of a statistic's number, for the source's pieces of a deferred group."""


@dataclass(frozen=True)
class ReduceJob(Job):
    """Sends pieces to the tasks that add them up, and their results on to the datasets.

    A field's tasks are at (span, band, *box) in the first pass, at (group, *box) in the second, and
    at (group, statistic, *box) in the third. A batch of the third is a bundle: a few consecutive
    datasets, which get the static variables once.
    """

    results: Results
    deferred: np.ndarray
    """For each group, whether it is computed only if it is read, as no writer needs its values."""
    for_partials: Exchange
    for_results: Exchange
    stamps: Sequence[StampCheck]

    @cached_property
    def _bundled(self) -> int:
        """The number of datasets in a bundle, whose results may be in memory together."""
        each = sum(field.result_bytes for field in self.results.fields.values())
        return min(max(LIMITS.task_bytes // max(each, 1), 1), _MOST_BUNDLED)

    @property
    def _bundles(self) -> range:
        return range(grid.ceil_div(len(self.results.origins), self._bundled))

    def _bundle_of(self, group: int) -> int:
        return self.results.dataset_of(group) // self._bundled

    @cached_property
    def _keys(self) -> dict[int, np.ndarray]:
        """For each size of band, a number for each step that changes where a piece must be cut."""
        codes, groups = self.results.grouping.codes, self.deferred.size
        alone, bands = self.deferred[codes], {f.tiling.band for f in self.results.fields.values()}
        return {
            band: np.select([codes == LEFT_OUT, alone], [LEFT_OUT, groups + codes], codes // band)
            for band in bands
        }

    def position(self, task: Task) -> float:
        field, (span, band, *box) = self.results.fields[task.path], task.at
        start, stop = field.read_before[span : span + 2].tolist()
        return start + (stop - start) * field.tiling.progress(band, tuple(box), self.deferred.size)

    # Sending pieces to their tasks

    def bundles(self) -> Iterator[Assignment]:
        """Yields a task for each bundle, so that even one that gets no values is assembled."""
        return (Assignment(n, Task("", (n,), 3)) for n in self._bundles)

    def assign(self, piece: Piece) -> Iterator[Assignment]:
        results, variables = self.results, self.results.placement.variables
        bundles: Iterable[int] = ()
        if not grid.volume(piece.region):
            return
        if piece.path in results.fields:
            yield from self._to_readers(results.fields[piece.path], piece)
        elif any(variables[name].path == piece.path for name in results.static):
            bundles = self._bundles
        elif any(variables[name].path == piece.path for name in results.step_bounds.values()):
            for check in self.stamps:
                check.run(piece)
            groups = np.setdiff1d(results.grouping.codes[slice(*piece.region[0])], LEFT_OUT)
            bundles = set(map(self._bundle_of, groups.tolist()))
        yield from (Assignment(n, Task(piece.path, (), 3), piece) for n in bundles)

    def _to_readers(self, field: Field, piece: Piece) -> Iterator[Assignment]:
        """Cuts a piece into blocks for the first pass, or for the third if they are deferred."""
        tiling, codes = field.tiling, self.results.grouping.codes
        for span, box, region in tiling.split(piece.region, self._keys[tiling.band]):
            part = Piece(piece.path, region, piece.values.cut(grid.relative(region, piece.region)))
            group = int(codes[region[tiling.axis][0]])
            if self.deferred[group]:
                task = Task(piece.path, (group, _UNREDUCED, *box), 3)
                yield Assignment(self._bundle_of(group), task, part)
            else:
                task = Task(piece.path, (span, group // tiling.band, *box))
                yield Assignment(int(self.position(task) * self.plan.batches), task, part)

    # Running the tasks

    def run(self, batch: Iterable[Assignment]) -> Iterator[Assignment | tuple[Offsets, xr.Dataset]]:
        with self.working_on(batch) as (work, read):
            if (stage := next(iter(work)).stage) == 1:
                for task, pieces in work.items():
                    yield from self._add_up(task, pieces, read)
            elif stage == 2:
                yield from self._merge(work)
        if stage == 3:
            yield from self._assemble(work)

    def around_read(self) -> contextlib.AbstractContextManager[None]:
        """Gives no context, as a task keeps its file open from one block to the next."""
        return contextlib.nullcontext()

    def _add_up(self, task: Task, pieces: Sequence[Piece], read: Reader) -> Iterator[Assignment]:
        """Reads a task's blocks, and sends what each group's steps add up to."""
        field, codes = self.results.fields[task.path], self.results.grouping.codes
        tiling, (span, band), box = field.tiling, task.at[:2], task.at[2:]
        cells = tiling.cells_of(box)
        steps = np.count_nonzero(tiling.of_span(span, self._keys[tiling.band]) == band)
        check_covered(task.path, cells, pieces, int(steps) * grid.volume(cells))
        coded = ((piece, codes[slice(*piece.region[tiling.axis])]) for piece in pieces)
        with keeping_open():
            tallies = field.tallier.tally(coded, cells, read)
        events.advance("Reducing", int(steps) * grid.volume(cells) * field.item_bytes)
        for bunch, groups in itertools.groupby(sorted(tallies), lambda n: n // tiling.bunch):
            own = {group: tallies.pop(group) for group in groups}
            whole = {group: own.pop(group) for group in list(own) if field.sharers[group] == 1}
            yield from self._finish(task.path, box, whole)
            arrays = [[array[None] for array in tally.values()] for tally in own.values()]
            for group, sent in zip(own, _send(self.for_partials, arrays, 0), strict=True):
                piece = Piece(task.path, ((span, span + 1),), sent)
                yield Assignment((task.path, bunch, *box), Task(task.path, (group, *box), 2), piece)

    def _merge(self, work: Mapping[Task, list[Piece]]) -> Iterator[Assignment]:
        """Merges the partial results of one bunch of groups, whose regions are their spans."""
        path, (_, *box), _ = next(iter(work))
        field, totals = self.results.fields[path], {}
        statistics, cells = field.tallier.statistics, field.tiling.cells_of(tuple(box))
        for task, pieces in work.items():
            check_covered(path, cells, pieces, int(field.sharers[task.at[0]]))
            totals[task.at[0]] = total = statistics.of_nothing(grid.shape_of(cells))
            for piece in pieces:
                statistics.merge(total, [array[0] for array in piece.values.read()])
        return self._finish(path, tuple(box), totals)

    def _finish(
        self, path: str, box: ChunkIndex, totals: Mapping[int, Tally]
    ) -> Iterator[Assignment]:
        """Sends each statistic of some groups in one box to its dataset."""
        field = self.results.fields[path]
        cells = field.tiling.cells_of(box)
        regions = {n: self.results.in_result(field, n, cells) for n in totals}
        for number, how in enumerate(self.results.request.hows):
            arrays = [
                [
                    field.tallier.result(totals[n], how, field.blank(n, cells)).reshape(
                        grid.shape_of(at)
                    )
                ]
                for n, at in regions.items()
            ]
            sent = _send(self.for_results, arrays, field.tiling.axis)
            for (group, region), values in zip(regions.items(), sent, strict=True):
                task = Task(path, (group, number, *box), 3)
                yield Assignment(self._bundle_of(group), task, Piece(path, region, values))

    def _assemble(self, work: Mapping[Task, list[Piece]]) -> Iterator[tuple[Offsets, xr.Dataset]]:
        """Yields the datasets of one bundle."""
        results, hows = self.results, self.results.request.hows
        computed: dict[int, dict[tuple[str, How], list[Piece]]] = collections.defaultdict(dict)
        for task, pieces in work.items():
            if task.path in results.fields:
                own, number = computed[results.dataset_of(task.at[0])], task.at[1]
                for how in hows if number == _UNREDUCED else [hows[number]]:
                    found = [self._deferred(task, pieces, how)] if number == _UNREDUCED else pieces
                    own.setdefault((task.path, how), []).extend(found)
        others = {task.path: pieces for task, pieces in work.items() if not task.at}
        (bundle,) = next(task.at for task in work if not task.path)
        for number in range(len(results.origins))[bundle * self._bundled :][: self._bundled]:
            yield results.assemble(number, computed[number], others)

    def _deferred(self, task: Task, pieces: Sequence[Piece], how: How) -> Piece:
        """Returns a statistic of the source's pieces as a piece that is yet to be computed."""
        field, group = self.results.fields[task.path], task.at[0]
        tiling, steps = field.tiling, self.results.grouping.sizes[group]
        cells = tiling.cells_of(task.at[2:])
        check_covered(task.path, cells, pieces, int(steps) * grid.volume(cells))

        def span(piece: Piece) -> int:
            return tiling.span_of(piece.region[tiling.axis][0])

        spans = [list(own) for _, own in itertools.groupby(sorted(pieces, key=span), span)]
        shape = grid.shape_of(region := self.results.in_result(field, group, cells))
        dtypes = (np.dtype(field.tallier.result_coding(how).dtype),)
        whole, blank = grid.whole(shape), field.blank(group, cells)
        values = Deferred(shape, dtypes, field.tallier, how, cells, spans, whole, shape, blank)
        return Piece(task.path, region, values)


def _send(exchange: Exchange, parts: list[list[np.ndarray]], axis: int) -> list[LazyArray]:
    """Sends the arrays of some groups as one object, and returns each group's part of that.

    Alone, those of a small box would be too small for scratch, and all cross the shuffle.
    """
    if len(parts) < 2:
        return [exchange.carry(InMemory.of(*arrays)) for arrays in parts]
    sent = exchange.carry(
        InMemory.of(*(np.concatenate(own, axis) for own in zip(*parts, strict=True)))
    )
    whole = grid.whole(sent.shape)
    return [sent.cut(grid.along(whole, axis, (n, n + 1))) for n in range(len(parts))]
