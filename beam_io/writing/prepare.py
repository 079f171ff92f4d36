"""From descriptions to a prepared target. Nothing is changed until the plan has passed."""

import contextlib
import json
import logging
import os
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from beam_io import events
from beam_io.errors import DamagedStore, TargetConflict
from beam_io.formats.protocol import Draft, Format
from beam_io.planning import grid
from beam_io.planning.inputs import Pool
from beam_io.planning.layout import Piece
from beam_io.planning.plan import Task, make_plan
from beam_io.planning.values import digest
from beam_io.storage import checks, machine
from beam_io.storage.folder import Folder, open_folder
from beam_io.text import count, listed
from beam_io.writing import claim, receipts
from beam_io.writing.claim import Claim
from beam_io.writing.codec import Codec
from beam_io.writing.destination import Destination, TargetState
from beam_io.writing.job import Job
from beam_io.writing.manifest import Published, Seal, source_record
from beam_io.writing.metadata import ROOT_KEYS
from beam_io.writing.receipts import Receipt
from beam_io.writing.scratch import Scratch

_RECORD = f"{claim.WORK}/job.json"
_START_OVER = 'Start over with if_exists="replace" (--if-exists replace).'


@dataclass(frozen=True)
class Drafted:
    job: str
    """Drawn here, a step before any side effect, so that a retried `prepare` knows its own work."""
    draft: Draft
    codec: Codec
    base: str | None


@dataclass(frozen=True)
class Prepared:
    job: Job
    constants: Iterator[Piece]
    receipt: Receipt


def begin(format: Format, destination: Destination, pool: Pool[Any]) -> Drafted:
    """Place the inputs and find the conflicts that need no values. Only reads the target."""
    destination.check_access()
    stored = None
    if destination.check_state().published and destination.if_exists == "append":
        stored = _published(open_folder(destination.location), format.name)
        if stored.foreign:
            raise TargetConflict(
                f"Another tool has added {listed(stored.foreign)} to {stored.name}, which an "
                f"append would leave behind.\n{_START_OVER}"
            )
    draft = format.draft(pool, stored)
    if stored is None:
        return Drafted(uuid.uuid4().hex, draft, destination.codec, None)
    return Drafted(uuid.uuid4().hex, draft, stored.manifest.codec, stored.manifest.job)


def _published(folder: Folder, format: str) -> Published:
    stored = Published.open(folder)
    if stored is None or stored.manifest.format != format:
        what = (
            "has no beam_io manifest"
            if stored is None
            else f"was made from {stored.manifest.format} files"
        )
        raise TargetConflict(
            f"{folder.location.name} {what}, so it cannot be continued.\n{_START_OVER}"
        )
    return stored


def prepare(
    format: Format, destination: Destination, drafted: Drafted, answers: Iterable[Any]
) -> Prepared:
    """Fix the plan, and claim the target. Safe to run twice."""
    destination.check_access()
    schema, constants = format.schema(drafted.draft, answers)
    layout, settings = schema.layout, format.settings()
    budget = min(destination.max_memory or machine.memory_share(), machine.memory_limit())
    plan = make_plan(layout, budget, machine.cores(), destination.location.kind != "local")
    settings = {
        **settings,
        "zarr_format": drafted.codec.zarr_format,
        "compressor": drafted.codec.compressor,
    }
    fingerprint = digest(
        format.name,
        json.dumps(settings, sort_keys=True),
        drafted.base,
        [(source.content, source.positions, source.label) for source in layout.inputs],
        sorted((a.path, a.shape, a.dtype.str, a.chunks, a.shards) for a in layout.arrays),
    )
    job = Job(
        drafted.job, destination, drafted.codec, format.name, settings, schema, plan,
        drafted.draft.questions, fingerprint, drafted.base, notes=tuple(map(str, layout.notes)),
    )  # fmt: skip
    _check_places(job)
    folder = open_folder(destination.location)
    job = _judge_target(job, folder)
    finished: dict[str, Seal] = {}
    if not job.idle and not destination.dry_run:
        _take_target(job, folder)
        finished = receipts.finished_objects(folder, fingerprint)
        job = _skip_finished(replace(job, edges=_edges(job, folder)), finished)

    for note in layout.notes:
        logging.getLogger("beam_io").log(
            logging.WARNING if note.warning else logging.INFO, note.text
        )
    work = sum(plan.task_bytes(task) for late in (False, True) for task in job.pending(late))
    summary = {"target": destination.location.name, **plan.summary(), "notes": list(job.notes)}
    events.emit("plan", summary | {"zarr_format": job.codec.zarr_format, "work_bytes": work})
    kept = {key: finished[key] for task in job.done for key in job.keys(task)}
    return Prepared(
        replace(job, idle=job.idle or destination.dry_run), constants, Receipt(kept, earlier=True)
    )


def _check_places(job: Job) -> None:
    destination = job.destination
    if job.uses_scratch:
        checks.check_writable(destination.scratch, "scratch folder")
        checks.check_scratch_room(destination.scratch, job.plan.scratch_bytes - job.scratch.size())
    if destination.if_exists == "replace":
        local = destination.location.kind == "local"
        resolve = os.path.realpath if local else str
        inside = resolve(destination.location.name) + "/"
        names = (source.name for source in job.plan.layout.inputs if not source.anonymous)
        if doomed := [name for name in names if resolve(name).startswith(inside)]:
            raise TargetConflict(
                f"Replacing {destination.location.name} would delete the sources in it: "
                f"{listed(doomed)}.\nMove them, or choose another target."
            )


def _judge_target(job: Job, folder: Folder) -> Job:
    """Refuse to continue what is not this job's, and notice when nothing is left to do."""
    mode, name = job.destination.if_exists, folder.location.name
    if not job.plan.layout.inputs:
        return replace(job, idle=True, notes=("The store already has every source.",))
    if job.codec != job.destination.codec:
        kept = f"Zarr {job.codec.zarr_format} and {job.codec.compressor}"
        job = replace(job, notes=(*job.notes, f"An append keeps the store's format: {kept}."))
    found = claim.read(folder)
    if found is not None and found.job == job.id:
        return job
    with contextlib.suppress(DamagedStore, TargetConflict):
        stored = Published.open(folder)
        if stored is not None and stored.manifest.job == job.id:
            return replace(job, idle=True)  # A stalled try of this step, after the job's commit.
    state = job.destination.check_state()
    if mode == "replace" or job.base is not None:
        return job
    if state.published and (found is None or found.ready):
        done = _published(folder, job.format).manifest
        if done.fingerprint != job.fingerprint:
            raise TargetConflict(
                f"{name} is a finished store, but "
                f"{_differences(job, done.options, done.sources)}.\n"
                f'To add to it, or to finish an append, use if_exists="append". {_START_OVER}'
            )
        return replace(job, idle=True, notes=(*job.notes, "The store was complete already."))
    if found is not None and found.fingerprint != job.fingerprint:
        record = json.loads(folder.get(_RECORD) or b"{}") if found.ready else {}
        difference = _differences(job, record.get("options"), record.get("sources"))
        raise TargetConflict(f"{name} cannot be resumed: {difference}.\n{_START_OVER}")
    return job


def _differences(job: Job, options: Any, sources: Any) -> str:
    if options is None:
        return "the job that began it had other sources or options"
    changes = [
        f"{name} was {options.get(name)!r} and is now {value!r}"
        for name, value in job.settings.items()
        if json.dumps(options.get(name), sort_keys=True) != json.dumps(value, sort_keys=True)
    ]
    before = {source["name"]: source["content"] for source in sources}
    now = {source.name: source.content for source in job.plan.layout.inputs}
    for what, names in {
        "changed": [name for name in now if before.get(name, now[name]) != now[name]],
        "new": [name for name in now if name not in before],
        "gone": [name for name in before if name not in now],
    }.items():
        changes += [f"these sources are {what}: {listed(names)}"] if names else []
    return "; ".join(changes) or "the sources' keys or order have changed"


def _take_target(job: Job, folder: Folder) -> None:
    found = claim.read(folder)
    if found is not None and found.job == job.id and found.ready:
        return
    mode, name = job.destination.if_exists, folder.location.name
    # Only a job that got as far as being ready has left a target with nothing foreign in it.
    resumes = found is not None and found.ready and found.fingerprint == job.fingerprint
    resumes = resumes and mode != "replace"
    mine = Claim(job.id, job.fingerprint, ready=resumes or job.base is not None).to_bytes()
    if mode == "fail" or found is None:
        if not folder.create(claim.KEY, mine) and folder.get(claim.KEY) != mine:
            raise claim.unfinished(name)
    else:
        folder.put(claim.KEY, mine)
    if found is None and mode != "replace" and job.base is None and TargetState.of(folder).names:
        folder.delete_tree(claim.WORK)
        raise TargetConflict(f"Another job wrote {name} meanwhile.\nRun one job per target.")

    keep = {claim.KEY, claim.workshop(job.id), receipts.prefix(job.fingerprint) if resumes else ""}
    for key in (f"{claim.WORK}/{entry}" for entry in folder.names(claim.WORK)):
        if key not in keep and not (resumes and key.endswith("/scratch")):
            folder.delete_tree(key)
    if job.base is not None:
        _settle_base(job, folder)
    elif not resumes:
        # The root goes first, so that no reader opens a store that is partly gone.
        for key in sorted(claim.contents(folder), key=lambda key: key not in ROOT_KEYS):
            folder.delete_tree(key)
    if job.uses_scratch:
        job.scratch.prepare()
    if folder.location.kind == "local":
        os.makedirs((folder.location / claim.workshop(job.id)).url, exist_ok=True)
    target = claim.ClaimedTarget(folder.location, job.id)
    sources = [source_record(source) for source in job.plan.layout.inputs]
    record = {"version": claim.VERSION, "options": job.settings, "sources": sources}
    target.write(_RECORD, json.dumps(record).encode())
    target.write(claim.KEY, Claim(job.id, job.fingerprint, ready=True).to_bytes())


def _settle_base(job: Job, folder: Folder) -> None:
    """The store must be the one that the plan continues, with its manifest in its final place."""
    stored = _published(folder, job.format)
    if stored.manifest.job != job.base:
        raise TargetConflict(
            f"Another job changed {stored.name} meanwhile.\nRun this append again."
        )
    stored.settle()


def _edges(job: Job, folder: Folder) -> dict[str, Seal]:
    if job.base is None:
        return {}
    objects = _published(folder, job.format).manifest.objects
    keys = (
        job.codec.key(array, unit)
        for route in job.plan.routes.values()
        if route.family.kept is not None
        for array in route.family.arrays
        for unit in grid.cells(route.family.new, array.unit)
    )
    return {key: objects[key] for key in keys if key in objects}


def _skip_finished(job: Job, finished: dict[str, Seal]) -> Job:
    """A task is done if its objects are there, and whatever the second pass still needs of it."""
    plan = job.plan
    in_scratch = job.scratch.existing() if job.uses_scratch else set()
    done = {
        task for task in plan.tasks(late=True) if all(key in finished for key in job.keys(task))
    }
    waiting = [plan.routes[task.family] for task in plan.tasks(late=True) if task not in done]
    slabs = {route.family.path for route in waiting}
    summaries = any(route.family.derivation for route in waiting)
    for task in plan.tasks(late=False):
        route = plan.routes[task.family]
        kinds = ["slab"] * (task.family in slabs) + ["summary"] * (
            summaries and route.family.summarised
        )
        if all(Scratch.key(kind, route, task.cell) in in_scratch for kind in kinds) and all(
            key in finished for key in job.keys(task)
        ):
            done.add(task)
    total = sum(1 for late in (False, True) for _ in plan.tasks(late))
    resumed = (f"Resumed: {len(done):,} of {count(total, 'task')} were finished.",) if done else ()
    return replace(job, done=frozenset[Task](done), notes=job.notes + resumed)
