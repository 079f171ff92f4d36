"""A new store that is so small that the worker who plans it also writes it.

Sharing its tasks out, and guarding them from other tries, would cost more than the work. So its
blocks go to the planner, which runs the same tasks at once, in a place of its own.
"""

import functools
import itertools
import math
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any

from beam_io.engine import grid
from beam_io.engine.combiner import Block, Schema
from beam_io.engine.exchange import Exchange
from beam_io.engine.inputs import Description
from beam_io.engine.job import Begun, Finish, Operation, Pause
from beam_io.engine.layout import Layout
from beam_io.engine.plan import Plan
from beam_io.engine.target import Receipt, Stores, WriteResult
from beam_io.engine.writing import WriteJob, Writing, concluded, counted, remove_scratch
from beam_io.limits import LIMITS
from beam_io.storage import download_meter


def may_be_small(operation: Operation, files: Sequence[Description]) -> bool:
    """Tells from the inputs and the target whether the blocks are worth sending to the planner."""
    if not isinstance(operation, Writing) or len(files) > LIMITS.small_store_parts:
        return False
    inputs = [file.input for file in files]
    origins = [origin for source in inputs if source.referenced for origin in source.files]
    if len(origins) > LIMITS.small_store_parts:
        return False
    # The planners of many stores keep to no source's `max_concurrency`.
    if any(origin.size is None or origin.max_concurrency for origin in origins):
        return False
    assert not isinstance(operation.target, Stores)
    return _size(files) < operation.small_bytes and operation.target.is_vacant()


def _size(files: Sequence[Description]) -> int:
    """Counts the bytes of the files that the inputs refer to, and of their loaded values."""
    inputs = [file.input for file in files]
    origins = (origin for source in inputs if source.referenced for origin in source.files)
    return sum(origin.size or 0 for origin in origins) + sum(source.carried for source in inputs)


def forecast(operation: Operation, files: Sequence[Description]) -> int:
    """Gives the bytes that stand for one of many small stores in the progress, until its plan.

    Each is written as soon as it is planned, so the plans alone would never show what is left.
    """
    return 0 if not isinstance(operation, Writing) or operation.is_alone else _size(files)


def write(
    writing: Writing,
    begun: Begun,
    schema: Schema[Any],
    blocks: Iterable[Block],
    earlier: Iterable[Receipt],
) -> Generator[Pause, None, tuple[Receipt, Finish] | None]:
    """Writes all of a store, and returns its receipt and the last step, which publishes it.

    `earlier` are the receipts for downloads so far. It returns None, and has changed nothing, if
    the store proves not to be small or its place is no longer vacant.
    """
    assert not isinstance(writing.target, Stores)
    yield Pause()
    plan, proposal = writing.plan(schema.layout), writing.proposal(begun, schema.layout)
    if not _is_small(schema.layout, plan, writing.small_bytes):
        return None
    if (aside := writing.target.begin_aside(proposal)) is None:
        return None
    with aside.building():
        job = WriteJob(schema.placement, plan, Exchange(), aside)
        result = writing.announce(job, schema.layout)
        pieces = itertools.chain(schema.constants, *map(schema.placement.pieces, blocks))
        parts = [part for piece in pieces for part in job.assign(piece)]
        yield Pause()
        (own,) = job.run(parts)
        done = Receipt.total([own, Receipt(downloaded=download_meter.take("receipt")), *earlier])
        yield Pause()
        aside.commit(proposal, done, result := counted(result, done))
    return done, functools.partial(_publish, aside.publication(), writing.exchange, result)


def _is_small(layout: Layout, plan: Plan, most_bytes: int) -> bool:
    """Says whether all the work is worth one task. What a user's function costs is not known."""
    has_second_pass = plan.needs_scratch or any(plan.tasks(2))
    if has_second_pass or any(group.computed for group in layout.array_groups):
        return False
    if sum(array.nbytes for array in layout.arrays) >= most_bytes:
        return False
    objects = (math.prod(map(grid.ceil_div, a.shape, a.write_chunks)) for a in layout.arrays)
    return sum(objects) <= LIMITS.small_store_parts


def _publish(
    publish: Callable[[], None], exchange: Exchange, result: WriteResult, _: Iterable[Receipt]
) -> Iterator[WriteResult]:
    """The last step of a small store, whose result has counted all receipts already."""
    publish()
    remove_scratch(exchange, needed=False)
    yield concluded(result)
