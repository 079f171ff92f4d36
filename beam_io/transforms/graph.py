"""The one graph that the writers, Rechunk and Reduce run.

Beam builds its graph before any schema is known, so the graph is fixed and the plan is data. `run`
wires it, and the function of each step follows in the order in which the steps run.
"""

import collections
import contextlib
import uuid
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import apache_beam as beam

from beam_io import events
from beam_io.engine import later_writers, skips
from beam_io.engine.budget import Budget, check_room
from beam_io.engine.combiner import Block
from beam_io.engine.exchange import Exchange
from beam_io.engine.inputs import Description, Input, in_order
from beam_io.engine.job import Assignment, Begun, Job, Operation, Remark
from beam_io.engine.later_writers import LaterWriters
from beam_io.engine.layout import Note
from beam_io.engine.lazy_arrays import InMemory, LazyArray
from beam_io.engine.target import CONTINUING, ExistingStore, Receipt, name_job
from beam_io.errors import InvalidArgument, SchemaConflict, TooLarge
from beam_io.gc_pause import without_collections
from beam_io.limits import LIMITS
from beam_io.manifest.skipped import Skips
from beam_io.manifest.sources import KnownSources
from beam_io.storage import checks, download_meter
from beam_io.storage.bad_files import BadFile
from beam_io.storage.source import Origin
from beam_io.text import count
from beam_io.transforms import side_channel
from beam_io.transforms.planner_memory import InParts
from beam_io.transforms.steps import (
    Batch,
    Group,
    Grouped,
    Send,
    Share,
    Step,
    add,
    all_items,
    capped,
    items,
    only,
    shared,
    start,
)
from beam_io.values import digest

Keyed = tuple[Any, Any] | list[Any]
"""The Beam type of `(key, data)`."""
_PASSES = ("first", "second", "third")
_PLANNING = "planning"
"""The key of the batches that hold the memory needed to plan each input, which is checked first."""
_ANSWERED_GROUPS = 16
"""The blocks that come from answers are placed in this many groups, unless they share values."""


class Outputs(NamedTuple):
    """The two ends of the graph. Rechunk and Reduce emit the first, and a writer the second."""

    elements: beam.PCollection
    """The elements that the last pass emits."""
    results: beam.PCollection
    """The results that the last step emits."""


def display_data(operation: Operation) -> dict[str, str]:
    """The options that are set, for a runner's page about the job."""
    return {name: str(value) for name, value in operation.combiner.settings().items() if value}


def run(elements: beam.PCollection, operation: Operation, passes: int = 2) -> Outputs:
    """Wires the steps from `(key, data)` elements to the operation's result."""
    begin = start(elements.pipeline)
    download_meter.take("receipt")  # What this process downloaded before is no part of this job.

    describe = _Describe(operation)
    described = elements | "Describe" >> Step(
        describe, outputs=("descriptions", "blocks", "receipts", "bad"), setup=describe.setup
    )
    launch = uuid.uuid4().hex[-16:]
    steps, compared = [described], ((), ())
    bad = [described.bad, *side_channel.listen(elements, operation.target)]
    if operation.target is not None and operation.target.if_exists in (*CONTINUING, "resume"):
        found = begin | "Recognise" >> Step(_recognise, operation, described.descriptions, *bad)
        known = begin | "ShareKnown" >> Share(found, "known", "questions")
        steps.append(_ask_and_answer(described.blocks, known.questions, "Known"))
        compared = known.known, steps[-1].answers
    reported = described.descriptions, *compared, *bad
    draft = begin | "Draft" >> Step(_draft, operation, launch, *reported)
    drafted = begin | "ShareDraft" >> Share(draft, "draft", "questions")
    answered = _ask_and_answer(described.blocks, drafted.questions)
    plan = drafted.draft | "Prepare" >> Step(_prepare, operation, answered.answers)
    names = _PASSES[:passes]
    prepared = begin | "SharePlan" >> Share(plan, "job", "finish", *names)
    job, outputs = prepared.job, (*names, "blocks")
    placed = described.blocks | "Place" >> Step(_place, job, drafted.questions, outputs=outputs)
    rest = (
        placed.blocks
        | "GroupRest" >> Group(answered.blocks)
        | "PlaceRest" >> Step(_place_rest, job, outputs=(*names, "receipts"))
    )
    senders = [rest]
    for number, name in enumerate(names, 1):
        senders.append(
            getattr(prepared, name)
            | f"Group{name.title()}" >> Group(*(getattr(s, name) for s in (placed, *senders)))
            | f"{name.title()}Pass" >> Step(_run_batch, job, outputs=(*names[number:], "receipts"))
        )
    receipts = (step.receipts for step in (*steps, answered, *senders))
    borrowed = later_writers.join(elements.pipeline, operation)
    results = prepared.finish | "Finish" >> Step(_finish, borrowed, *receipts)
    return Outputs(senders[-1].main, results)


def _ask_and_answer(blocks: beam.PCollection, questions: beam.PCollection, name: str = "") -> Any:
    """Wires the steps in which workers read blocks to answer the planner's questions."""
    asked = blocks | f"Ask{name}" >> Step(_ask, questions, outputs=("blocks",))
    outputs = "answers", "blocks", "receipts"
    return (
        asked.blocks
        | f"GroupAsked{name}" >> Group()
        | f"Answer{name}" >> Step(_answer, questions, outputs=outputs)
    )


class _Describe:
    """Turns each input into a description for the planner, and blocks for the tasks.

    It counts the loaded values that this worker sends, and turns to scratch once they are many.
    """

    def __init__(self, operation: Operation) -> None:
        self._operation, self._loaded = operation, 0
        self._exchange: Exchange | None = None
        self._budget = Budget(operation.max_memory)
        self._known: KnownSources | None = None
        self._sent: dict[str, LazyArray] = {}

    def setup(self) -> None:
        self._budget.announce()
        self._operation.check()

    def __call__(self, element: object) -> Iterator[Send]:
        if not isinstance(element, tuple | list) or len(element) != 2:
            raise InvalidArgument(f"Expected (key, data), but got a {type(element).__name__}.")
        if isinstance(element[1], Remark):
            yield Send("descriptions", element[1], share=True)
            return
        before, referenced = self._loaded, False
        for item in self._operation.combiner.describe(element[0], element[1], self._is_known):
            if isinstance(item, BadFile):
                yield Send("bad", item, light=True)
            elif isinstance(item, Block):
                referenced |= bool(sources := item.values.sources)
                self._check_apart(source.origin for source in sources)
                yield Send("blocks", self._carried(item), light=item.values.light)
            else:
                self._check_apart(item.input.files)
                source = replace(item.input, carried=self._loaded - before, referenced=referenced)
                yield Send("descriptions", replace(item, input=source), share=True)
                if source.planning:
                    yield Send("descriptions", source.planning, _PLANNING, light=True)
        yield from _downloads()

    def _check_apart(self, origins: Iterable[Origin]) -> None:
        """Refuses to write into or over a store that the job reads."""
        target, scratch = self._operation.target, self._operation.exchange.scratch
        for origin in origins:
            checks.check_apart(origin, target.location if target else None, "target")
            checks.check_apart(origin, scratch, "scratch")

    def _is_known(self, source: Input) -> bool:
        """Whether the store that this job continues already has the input, unchanged."""
        if (target := self._operation.target) is None or target.if_exists not in CONTINUING:
            return False
        self._known = self._known or KnownSources(target.known_sources())
        # A record without a view does not say how its source was read, so values may be needed.
        at = self._known.unchanged(source.record())
        return at is not None and bool(self._known.records[at].view)

    def _carried(self, block: Block) -> Block:
        """The block as it will travel, which may be with its loaded values moved to scratch."""
        if block.values.workspace:
            return replace(block, values=block.values.carried(self._operand))
        if not isinstance(block.values, InMemory):
            return block
        self._loaded += block.values.nbytes
        if self._loaded <= LIMITS.shuffled_bytes:
            return block
        self._exchange = self._exchange or self._operation.exchange.usable()
        return replace(block, values=self._exchange.carry(block.values))

    def _operand(self, values: InMemory) -> LazyArray:
        """Sends loaded values that a computation holds to scratch, as many tasks may need them."""
        if (sent := self._sent.get(name := digest(*values.arrays))) is None:
            self._exchange = self._exchange or self._operation.exchange.usable()
            if (sent := self._exchange.carry(values)) is values:
                self._loaded += values.nbytes
            else:
                self._sent[name] = sent
        return sent


def _downloads() -> Iterator[Send]:
    """A receipt for the bytes that this process has downloaded since the last such receipt."""
    if size := download_meter.take("receipt"):
        yield Send("receipts", Receipt(downloaded=size))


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
    descriptions: list[Batch], bad: Sequence[BadFile], store: ExistingStore | None = None
) -> tuple[list[Description], tuple[Note, ...], Skips]:
    """The descriptions in order, the notes on the remarks among them, and what is left out."""
    sizes = list(all_items(batch for batch in descriptions if batch[0] == _PLANNING))
    check_room(f"Ordering the steps of {count(len(sizes), 'dataset')}", sum(sizes))
    reports = shared(batch for batch in descriptions if batch[0] != _PLANNING)
    remarks: dict[type[Remark], list[Remark]] = collections.defaultdict(list)
    for remark in (report for report in reports if isinstance(report, Remark)):
        remarks[type(remark)].append(remark)
    files = [report for report in reports if not isinstance(report, Remark)]
    left_out = skips.settle(bad, [file.input for file in files], store)
    notes = tuple(note for kind, own in remarks.items() for note in kind.review(own))
    return in_order(files), notes, left_out


def _recognise(
    _: bytes, operation: Operation, descriptions: list[Batch], *bad: Sequence[Batch]
) -> Iterator[Send]:
    """Compares the inputs with the existing store, and asks about those that may have changed."""
    target, combiner, known, left_out = operation.target, operation.combiner, None, None
    assert target is not None
    with _planning(operation):
        target.check()
        if (existing := target.existing(combiner.name)) is not None:
            continues = target.if_exists in CONTINUING
            store = existing if continues else None
            files, _notes, left_out = _review(descriptions, side_channel.received(*bad), store)
            known = combiner.recognise(files, existing, continues)
    yield Send("known", InParts((existing and existing.version, known, left_out)))
    yield Send("questions", (known and known.questions, None))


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
        files, notes, left_out = _review(descriptions, side_channel.received(*bad))
        if operation.target is None:
            skips.log(left_out.files)
        version, known, with_store = next(all_items(recognised), (None, None, None))
        answers = shared(compared)
        if known and operation.target and operation.target.if_exists == "resume":
            begun, known = Begun(name, found_in=version if known.holds_all(answers) else None), None
        else:
            begun = Begun(name, base=version)
        begun = begun._replace(skips=with_store or left_out)
        draft = operation.combiner.draft(files, known, answers)
    yield Send("draft", InParts((begun, draft, notes)))
    wanted = {file.input.id for file in draft.files} if len(draft.files) < len(files) else None
    yield Send("questions", (draft.questions, wanted))


def _ask(batch: Batch, asked: list[Batch]) -> Iterator[Send]:
    """Sends on the parts of blocks that the planner asked about, grouped by topic."""
    (questions, wanted), parts = only(asked), 0
    for block in items(batch) if questions else ():
        for topic, part in (
            questions.ask(block) if wanted is None or block.input_id in wanted else ()
        ):
            yield Send("blocks", (topic, part), _reading_key(topic, part))
            parts += 1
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
    topics: dict[str, list[Block]] = collections.defaultdict(list)
    for topic, block in items(group):
        topics[topic].append(block)
    for blocks in topics.values():
        for item in only(asked)[0].answer(blocks):
            yield _to_rest(item) if isinstance(item, Block) else Send("answers", item, share=True)
        events.advance("Reading", len(blocks))
    yield from _downloads()


def _prepare(batch: Batch, operation: Operation, answers: list[Batch]) -> Iterator[Send]:
    """Makes the schema from the draft and the answers, plans the tasks, and claims the target."""
    with _planning(operation):
        ((begun, draft, notes),) = items(batch)
        schema = operation.combiner.schema(draft, shared(answers))
        layout = replace(schema.layout, notes=notes + schema.layout.notes, skips=begun.skips)
        schema = replace(schema, layout=layout, constants=list(schema.constants))
        del draft  # Its descriptions are most of this step's memory.
        job, tasks, finish = operation.prepare(begun, schema)
    yield Send("job", InParts(replace(job, takes_turns=operation.max_memory is None)))
    yield Send("finish", InParts(finish))
    yield from map(_to_pass, tasks)
    for piece in schema.constants:
        yield from map(_to_pass, job.assign(piece))


def _to_pass(assignment: Assignment) -> Send:
    """Addresses an assignment to the pass, and the batch of tasks, that it belongs to."""
    light = assignment.piece is None or assignment.piece.values.light
    return Send(_PASSES[assignment.task.stage - 1], assignment, assignment.batch, light=light)


def _place(batch: Batch, jobs: list[Batch], asked: list[Batch]) -> Iterator[Send]:
    """Cuts blocks into pieces, and sends each piece to its tasks.

    It leaves out the blocks that were asked about, since those come from the Answer step. Blocks
    whose tasks share values go on to PlaceRest, to be spread over the workers.
    """
    job: Job = only(jobs)
    questions = only(asked)[0]
    for block in items(batch):
        if questions and next(questions.ask(block), None) is not None:
            continue
        if block.values.workspace and block.values.shares:
            yield _to_rest(block)
            continue
        for piece in job.placement.pieces(block):
            yield from map(_to_pass, job.assign(piece))


def _place_rest(group: Grouped, jobs: list[Batch]) -> Iterator[Send]:
    """Places blocks like `_place`, once it has computed the values that their tasks share."""
    job: Job = only(jobs)
    for block in items(group):
        for piece in job.placement.pieces(block):
            if piece.values.shares and any(job.assign(piece)):
                piece = replace(piece, values=piece.values.shared(job.exchange.usable().carry))
            yield from map(_to_pass, job.assign(piece))
    yield from _downloads()


def _run_batch(group: Grouped, jobs: list[Batch]) -> Iterator[Any]:
    """Runs a batch of tasks, and sends on their receipts and their pieces for a later pass."""
    for output in only(jobs).run(items(group)):
        if isinstance(output, Receipt):
            add("bytes_written", output.written)
            add("chunks", output.chunks)
            yield Send("receipts", output)
        else:
            yield _to_pass(output) if isinstance(output, Assignment) else output
    yield from _downloads()


def _finish(
    batch: Batch, borrowed: Sequence[tuple[LaterWriters, int]], *receipts: Sequence[Batch]
) -> Iterator[object]:
    """Ends the job with all the receipts. For a writer, this is the commit."""
    (finish,) = items(batch)
    results = list(finish(receipt for batches in receipts for receipt in all_items(batches)))
    for writers, number in borrowed:
        writers.release(number)
    yield from results
