"""The one graph that the writers, Rechunk and Reduce run.

Beam builds its graph before any schema is known, so the graph is fixed and the plan is data. `run`
wires it, and the function of each step follows in the order in which the steps run.
Each is written for one store, and `wiring.py` runs it for each of many.
"""

import collections
import contextlib
import uuid
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import apache_beam as beam

from beam_io import events
from beam_io.engine import later_writers, skips, small_stores
from beam_io.engine.budget import Budget, check_room
from beam_io.engine.combiner import Block, Questions
from beam_io.engine.inputs import Description, in_order
from beam_io.engine.job import Assignment, Begun, Job, Operation, Pause, Remark
from beam_io.engine.later_writers import Borrowed, LaterWriters
from beam_io.engine.layout import Note
from beam_io.engine.target import CONTINUING, ExistingStore, Receipt, Stores, name_job
from beam_io.engine.writing import Writing
from beam_io.errors import SchemaConflict, TooLarge
from beam_io.gc_pause import without_collections
from beam_io.manifest.skipped import Skips
from beam_io.storage import absent_chunks, download_meter
from beam_io.text import count
from beam_io.transforms import side_channel, upstream, wiring
from beam_io.transforms.describing import LEFT_OUT, PLANNING, Describe, downloads
from beam_io.transforms.each_store import GATHERED
from beam_io.transforms.planner_memory import InParts
from beam_io.transforms.steps import (
    Batch,
    Grouped,
    Send,
    Share,
    add,
    all_items,
    capped,
    items,
    only,
    shared,
)

Keyed = tuple[Any, Any] | list[Any]
"""The Beam type of `(key, data)`."""
_PASSES = ("first", "second", "third")
_ANSWERED_GROUPS = 16
"""The blocks that come from answers are placed in this many groups, unless they share values."""


class Outputs(NamedTuple):
    """The two ends of the graph. Rechunk and Reduce emit the first, and a writer the second."""

    elements: beam.PCollection
    """The elements that the last pass emits."""
    results: beam.PCollection
    """The results that the last step emits."""


class _Asked(NamedTuple):
    """What the planner wants of the blocks."""

    questions: Questions[Any] | None
    inputs: set[str] | None = None
    """The ids of the inputs that the job will write, unless that is all of them."""
    gathers: bool = False
    """Whether the store may be small, so that the planner gets the blocks themselves too."""
    forecast: int = 0
    """The bytes by which such a store counts in the progress before it has a plan."""


def display_data(operation: Operation) -> dict[str, str]:
    """The options that are set, for a runner's page about the job."""
    return {name: str(value) for name, value in operation.combiner.settings().items() if value}


def run(elements: beam.PCollection, operation: Operation, passes: int = 2) -> Outputs:
    """Wires the steps from `(key, data)` elements to the operation's result."""
    wire = wiring.choose(elements, operation)
    begin, launch = wire.begin, uuid.uuid4().hex[-16:]
    download_meter.take("receipt")  # What this process downloaded before is no part of this job.
    absent_chunks.take()

    described, stores, bad = wire.describe(Describe(operation))
    steps, compared = [described], ((), ())
    if operation.target is not None and operation.target.if_exists in (*CONTINUING, "resume"):
        sends = "known", "questions"
        recognise = wire.decision(_recognise, operation, described.descriptions, *bad, sends=sends)
        known = begin | "ShareKnown" >> Share(stores | "Recognise" >> recognise, *sends)
        steps.append(_ask_and_answer(wire, described.blocks, known.questions, "Known"))
        compared = known.known, steps[-1].answers
    reported, sends = (described.descriptions, *compared, *bad), ("draft", "questions")
    draft = wire.decision(_draft, operation, launch, *reported, sends=sends, waits=False)
    # FnApiRunner would make the drafts wait for SharePlan, if that had the same start.
    again = elements.pipeline | "StartDraft" >> beam.Impulse()
    drafted = again | "ShareDraft" >> Share(stores | "Draft" >> draft, *sends)
    answered = _ask_and_answer(wire, described.blocks, drafted.questions)
    names = _PASSES[:passes]
    so_far = [step.receipts for step in (*steps, answered)]
    args, outputs = (operation, answered.answers, *so_far), ("job", "finish", *names)
    plan = wire.prepare(drafted.draft, answered.gathered, _prepare, *args, sends=outputs)
    prepared = begin | "SharePlan" >> Share(plan, *outputs)
    job = prepared.job
    place = wire.step(_place, job, drafted.questions, outputs=(*names, "blocks"))
    placed = described.blocks | "Place" >> place
    place_rest = wire.step(_place_rest, job, outputs=(*names, "receipts"))
    senders = [wire.group("GroupRest", placed.blocks, answered.blocks) | "PlaceRest" >> place_rest]
    for number, name in enumerate(names, 1):
        sent = (getattr(sender, name) for sender in (prepared, placed, *senders))
        outputs, after = (*names[number:], "receipts"), [sender.receipts for sender in senders]
        senders.append(
            wire.group(f"Group{name.title()}", *sent)
            | f"{name.title()}Pass" >> wire.step(_run_batch, job, outputs=outputs, after=after)
        )
    receipts = (step.receipts for step in (*steps, answered, *senders))
    before = [list(upstream.find(elements, LaterWriters, sides)) for sides in (False, True)]
    borrowed = later_writers.join(operation, *before)
    results = wire.finish(prepared.finish, _finish, borrowed, *receipts)
    return Outputs(wire.emitted(senders[-1].main), results)


def _ask_and_answer(
    wire: wiring.OneStore, blocks: beam.PCollection, questions: beam.PCollection, name: str = ""
) -> Any:
    """Wires the steps in which workers read blocks to answer the planner's questions."""
    asked = blocks | f"Ask{name}" >> wire.step(_ask, questions, outputs=("blocks",))
    answer = wire.step(_answer, questions, outputs=("answers", "blocks", "gathered", "receipts"))
    return wire.group(f"GroupAsked{name}", asked.blocks) | f"Answer{name}" >> answer


@contextlib.contextmanager
def _planning(operation: Operation) -> Iterator[None]:
    """The context of a planner's step. If it refuses the job, loaded values leave scratch."""
    budget = Budget(operation.max_memory)
    budget.announce()
    try:
        # Walking all the files' descriptions again and again would take half the time.
        with without_collections():
            yield
    except (SchemaConflict, TooLarge):
        operation.exchange.remove_loaded()
        raise


def _review(
    descriptions: list[Batch], bad: Sequence[Sequence[Batch]], store: ExistingStore | None = None
) -> tuple[list[Description], tuple[Note, ...], Skips]:
    """The descriptions in order, the notes on the remarks among them, and what is left out."""
    sizes = list(all_items(batch for batch in descriptions if batch[0] == PLANNING))
    check_room(f"Ordering the steps of {count(len(sizes), 'dataset')}", sum(sizes))
    reports = shared(batch for batch in descriptions if batch[0] is None)
    remarks: dict[type[Remark], list[Remark]] = collections.defaultdict(list)
    for remark in (report for report in reports if isinstance(report, Remark)):
        remarks[type(remark)].append(remark)
    files = [report for report in reports if not isinstance(report, Remark)]
    bad_files = side_channel.received(*bad)
    reported = {file.id for file in bad_files}
    for mark in all_items(batch for batch in descriptions if batch[0] == LEFT_OUT):
        if mark.name not in reported:
            raise mark.error()
    inputs = [file.input for file in files]
    left_out = skips.settle(bad_files, inputs, store, side_channel.opened(*bad))
    notes = tuple(note for kind, own in remarks.items() for note in kind.review(own))
    return in_order(files), notes, left_out


def _recognise(
    _: bytes, operation: Operation, descriptions: list[Batch], *bad: Sequence[Batch]
) -> Iterator[Send]:
    """Compares the inputs with the existing store, and asks about those that may have changed."""
    target, combiner, known, left_out = operation.target, operation.combiner, None, None
    assert target is not None and not isinstance(target, Stores)
    with _planning(operation):
        target.check()
        if (existing := target.existing(combiner.name)) is not None:
            continues = target.if_exists in CONTINUING
            store = existing if continues else None
            files, _notes, left_out = _review(descriptions, bad, store)
            known = combiner.recognise(files, existing, continues)
    yield Send("known", InParts((existing and existing.version, known, left_out)))
    yield Send("questions", _Asked(known.questions if known else None))


def _draft(
    _: bytes,
    operation: Operation,
    launch: str,
    descriptions: list[Batch],
    recognised: Sequence[Batch],
    compared: Sequence[Batch],
    *bad: Sequence[Batch],
) -> Iterator[Send]:
    """Orders the inputs, refuses conflicts, and asks what their descriptions do not tell."""
    # The job's name is drawn a step before any side effect, so a retried step knows its own work.
    name = name_job(launch)
    with _planning(operation):
        files, notes, left_out = _review(descriptions, bad)
        if operation.target is None:
            skips.log(left_out.files)
        version, known, with_store = next(all_items(recognised), (None, None, None))
        answers, combiner = shared(compared), operation.combiner
        if known and operation.target and operation.target.if_exists == "resume":
            combiner = combiner.resuming(known)
            begun, known = Begun(name, found_in=version if known.holds_all(answers) else None), None
        else:
            begun = Begun(name, base=version)
        begun = begun._replace(skips=with_store or left_out)
        draft = combiner.draft(files, known, answers)
    yield Send("draft", InParts((begun, draft, notes)))
    wanted = {file.input.id for file in draft.files} if len(draft.files) < len(files) else None
    gathers = small_stores.may_be_small(operation, draft.files)
    forecast = small_stores.forecast(operation, draft.files) if gathers else 0
    yield Send("questions", _Asked(draft.questions, wanted, gathers, forecast))


def _ask(batch: Batch, asked: list[Batch]) -> Iterator[Send]:
    """Sends on the parts of blocks that the planner asked about, grouped by topic.

    The batches of a store that may be small also go to the planner, by way of Answer.
    """
    (questions, wanted, gathers, _), parts = only(asked), 0
    if gathers:
        yield Send("blocks", batch, GATHERED)
    for block in items(batch) if questions else ():
        for topic, part in (
            questions.ask(block) if wanted is None or block.input_id in wanted else ()
        ):
            yield Send("blocks", (topic, part), _reading_key(topic, part))
            parts += 1
    if parts:
        events.expect("Reading", parts)


def _reading_key(topic: str, block: Block) -> Hashable:
    """The key of the group that reads a block, which keeps to its sources' `max_concurrency`."""
    caps = (source.origin.max_concurrency for source in block.values.sources)
    return capped(topic, min(filter(None, caps), default=None))


def _to_rest(block: Block) -> Send:
    """Addresses a block to PlaceRest, where one that shares values has a group of its own."""
    if block.values.shares:
        return Send("blocks", block, _reading_key(block.input_id, block))
    return Send("blocks", block, capped(block.input_id, _ANSWERED_GROUPS))


def _answer(group: Grouped, asked: list[Batch]) -> Iterator[Send]:
    """Reads the blocks of each topic, and sends the answers and any blocks that result."""
    if group[0] == GATHERED:
        if forecast := only(asked).forecast:
            events.expect("Writing", forecast)
        yield from (Send("gathered", batch, GATHERED, light=True) for batch in items(group))
        return
    topics: dict[str, list[Block]] = collections.defaultdict(list)
    for topic, block in items(group):
        topics[topic].append(block)
    questions, _, gathers, _ = only(asked)
    for blocks in topics.values():
        for item in questions.answer(blocks):
            yield _to_rest(item) if isinstance(item, Block) else Send("answers", item, share=True)
            if gathers and isinstance(item, Block):
                yield Send("gathered", item, GATHERED, light=item.values.light)
        events.advance("Reading", len(blocks))
    yield from downloads()


def _prepare(
    batch: Batch, operation: Operation, answers: list[Batch], *further: list[Batch]
) -> Iterator[Send | Pause]:
    """Makes the schema from the draft and the answers, plans the tasks, and claims the target.

    A small store it writes at once, from the receipts and gathered blocks in `further`. It then
    sends no job, and the steps before Finish have nothing to do.
    """
    batches = [batch for own in further for batch in own]
    with _planning(operation):
        ((begun, draft, notes),) = items(batch)
        schema = operation.combiner.schema(draft, shared(answers))
        layout = replace(schema.layout, notes=notes + schema.layout.notes, skips=begun.skips)
        schema = replace(schema, layout=layout, constants=list(schema.constants))
        gathered = [batch for batch in batches if batch[0] == GATHERED]
        questions = draft.questions
        forecast = small_stores.forecast(operation, draft.files) if gathered else 0
        del draft  # Its descriptions are most of this step's memory.
        if gathered:
            assert isinstance(operation, Writing)
            earlier = all_items(batch for batch in batches if batch[0] != GATHERED)
            blocks = _gathered_blocks(gathered, questions)
            written = yield from small_stores.write(operation, begun, schema, blocks, earlier)
            if forecast:
                events.expect("Writing", -forecast)
            if written:
                _count(written[0])
                yield Send("finish", written[1])
                return
        job, tasks, finish = operation.prepare(begun, schema)
    yield Send("job", InParts(replace(job, takes_turns=operation.max_memory is None)))
    yield Send("finish", InParts(finish))
    yield from map(_to_pass, tasks)
    for piece in schema.constants:
        yield from map(_to_pass, job.assign(piece))


def _gathered_blocks(gathered: list[Batch], questions: Questions[Any] | None) -> Iterator[Block]:
    """Yields the blocks that Place and PlaceRest would get: Ask's batches, and Answer's blocks."""
    for item in all_items(gathered):
        yield from [item] if isinstance(item, Block) else _unasked(items(item), questions)


def _unasked(blocks: Iterable[Block], questions: Questions[Any] | None) -> Iterator[Block]:
    """Leaves out the blocks that were asked about, since those come from the Answer step."""
    return (own for own in blocks if not questions or next(questions.ask(own), None) is None)


def _to_pass(assignment: Assignment) -> Send:
    """Addresses an assignment to the pass, and the batch of tasks, that it belongs to."""
    light = assignment.piece is None or assignment.piece.values.light
    return Send(_PASSES[assignment.task.stage - 1], assignment, assignment.batch, light=light)


def _place(batch: Batch, jobs: list[Batch], asked: list[Batch]) -> Iterator[Send]:
    """Cuts blocks into pieces, and sends each piece to its tasks.

    Blocks whose tasks share values go on to PlaceRest, to be spread over the workers.
    """
    if not jobs:
        return
    job: Job = only(jobs)
    for block in _unasked(items(batch), only(asked).questions):
        if block.values.workspace and block.values.shares:
            yield _to_rest(block)
            continue
        for piece in job.placement.pieces(block):
            yield from map(_to_pass, job.assign(piece))


def _place_rest(group: Grouped, jobs: list[Batch]) -> Iterator[Send]:
    """Places blocks like `_place`, once it has computed the values that their tasks share."""
    if not jobs:
        return
    job: Job = only(jobs)
    for block in items(group):
        for piece in job.placement.pieces(block):
            if piece.values.shares and any(job.assign(piece)):
                piece = replace(piece, values=piece.values.shared(job.exchange.usable().carry))
            yield from map(_to_pass, job.assign(piece))
    yield from downloads()


def _run_batch(group: Grouped, jobs: list[Batch]) -> Iterator[Any]:
    """Runs a batch of tasks, and sends on their receipts and their pieces for a later pass."""
    for output in only(jobs).run(items(group)):
        if isinstance(output, Receipt):
            _count(output)
            yield Send("receipts", output)
        else:
            yield _to_pass(output) if isinstance(output, Assignment) else output
    if absent := absent_chunks.take():
        yield Send("receipts", Receipt(absent=absent))
    yield from downloads()


def _count(receipt: Receipt) -> None:
    add("bytes_written", receipt.written)
    add("chunks", receipt.chunks)


def _finish(batch: Batch, borrowed: Borrowed, *receipts: Sequence[Batch]) -> Iterator[object]:
    """Ends the job with all the receipts. For a writer, this is the commit."""
    (finish,) = items(batch)
    results = list(finish(receipt for batches in receipts for receipt in all_items(batches)))
    borrowed.release()
    yield from results
