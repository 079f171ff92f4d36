"""What a job does with what it finds at its target. This is all that `if_exists` means.

Nothing here touches storage. A target gathers the facts, and carries the decision out.
"""

from dataclasses import dataclass
from typing import Literal

from beam_io.engine.target import CONTINUING, IfExists, same_launch
from beam_io.errors import BeamIOError, TargetConflict
from beam_io.manifest.schema import Manifest, Recipe
from beam_io.targets import differences
from beam_io.text import listed

START_OVER = 'Start over with if_exists="replace" (--if-exists replace).'
Action = Literal["create", "replace", "continue", "nothing"]


@dataclass(frozen=True)
class Request:
    """What a job asks of a target. `base` and `found_in` are as in `Proposal`."""

    target: str
    if_exists: IfExists
    job: str
    format: str
    recipe: Recipe
    base: str | None = None
    found_in: str | None = None
    idle: bool = False
    """Whether the job is an append or update that would change nothing."""
    appendable: bool = True


@dataclass(frozen=True)
class Store:
    """A finished store at the target, whoever wrote it."""

    version: str = ""
    job: str = ""
    manifest: Manifest | None = None
    error: BeamIOError | None = None
    """Why its manifest cannot be used, if it has one."""
    foreign: tuple[str, ...] = ()
    """The arrays that another tool has added."""
    has_history: bool = False
    """Whether writing the store once more would show as another commit, as in Icechunk."""


@dataclass(frozen=True)
class Work:
    """What a job that has not committed left at the target."""

    job: str
    fingerprint: str
    recipe: Recipe | None = None
    replaces: bool = False
    """Whether the work is meant to take the place of the finished store."""
    exclusive: bool = True
    """Whether another job must discard this work to write there, as in plain Zarr."""


@dataclass(frozen=True)
class Decision:
    """What a job does at its target, with a note for the user."""

    action: Action
    resumes: bool = False
    """Whether the unfinished work is kept."""
    note: str = ""


_COMPLETE = Decision("nothing", note="The store was complete already.")
_CURRENT = Decision("nothing", note="The store already has every source.")
NOTHING_TO_DO = (_COMPLETE.note, _CURRENT.note)
"""The notes of a job that leaves the store as it is."""


def decide(request: Request, store: Store | None, work: Work | None) -> Decision:
    """Decides what a job does, given the finished store and the unfinished work at its target.

    It raises `TargetConflict` if the job may not go on, or the error of a damaged store.
    """
    mode, fingerprint = request.if_exists, request.recipe.fingerprint
    action: Action = "continue" if request.base else "replace" if store else "create"
    if request.idle:
        return _CURRENT
    if work and work.job == request.job:  # This step is being tried again.
        own: Action = "replace" if work.replaces else "continue" if request.base else "create"
        return Decision(own, resumes=True)
    if store and store.job == request.job:  # A stalled try, after the job's commit.
        return Decision("nothing")

    last = work if work and work.exclusive else store
    restarted = last is not None and same_launch(last.job, request.job)
    if mode == "replace":
        done = store.manifest if restarted and store and store.has_history else None
        return _COMPLETE if done and done.fingerprint == fingerprint else Decision(action)
    if mode == "fail" and not restarted:
        check_free(request.target, bool(store), bool(work and work.exclusive), request.appendable)
        return Decision(action)
    if mode in CONTINUING and request.base != (store.version if store else None):
        if store and store.manifest and store.manifest.fingerprint == fingerprint:
            return _COMPLETE
        raise overtaken(request.target)

    if store and work and work.job and work.job == store.job:
        work = None  # That job has committed, and only failed to tidy up.
    if store and action == "replace" and not (work and work.replaces):
        return _after_finished(request, store)
    if work is None or work.fingerprint == fingerprint:
        return Decision(action, resumes=work is not None)
    if work.exclusive and action != "continue":
        unknown = "the job that began it had other sources or options"
        if why := differences.other_job(work.recipe, request.recipe) if work.recipe else unknown:
            raise TargetConflict(f"{request.target} cannot be resumed: {why}.\n{START_OVER}")
    elif work.recipe and differences.other_job(work.recipe, request.recipe):
        return _redo(action, None, request)
    return _redo(action, work.recipe, request)


def _after_finished(request: Request, store: Store) -> Decision:
    """Decides for a resume that finds a finished store.

    The job does nothing if the store is provably what it would write, is refused if it asks for
    another store, and writes the store again if in doubt.
    """
    done, now = continuable(request.target, store, request.format), request.recipe
    same_values = done.fingerprint == now.fingerprint or request.found_in == store.version
    same_options = not any(differences.other_options(done.options, now.options))
    if same_values and same_options and not differences.other_metadata(done, now):
        return _COMPLETE
    if why := differences.other_job(done, now):
        append = 'To add to it, or to finish an append, use if_exists="append". '
        raise TargetConflict(
            f"{request.target} is a finished store, but {why}.\n"
            f"{append if request.appendable else ''}{START_OVER}"
        )
    check_whole(request.target, store, "writing it again would delete")
    return _redo("replace", done, request)


def _redo(action: Action, earlier: Recipe | None, request: Request) -> Decision:
    """Decides to write everything again, with a note on why the earlier work is not trusted."""
    return Decision(action, note=f"Redone in full: {differences.doubt(earlier, request.recipe)}.")


def check_free(target: str, has_store: bool, has_work: bool, appendable: bool) -> None:
    """Refuses a target that has a store or unfinished work, as `if_exists="fail"` demands."""
    if has_store:
        modes = '"replace" or "append"' if appendable else '"replace"'
        raise TargetConflict(
            f"{target} already holds a store.\n"
            f"Choose another target, or set if_exists to {modes} (--if-exists)."
        )
    if has_work:
        raise unfinished(target)


def continuable(target: str, store: Store, format: str) -> Manifest:
    """Returns the store's manifest, or raises if a job for that format cannot build on it."""
    if store.error is not None:
        raise store.error
    if store.manifest is None or store.manifest.format != format:
        made = store.manifest and f"was made from {store.manifest.format} files"
        raise TargetConflict(
            f"{target} {made or 'has no beam_io manifest'}, so it cannot be continued.\n"
            f"{START_OVER}"
        )
    return store.manifest


def check_whole(target: str, store: Store, harm: str) -> None:
    """Refuses a store to which another tool has added arrays.

    `harm` says what would befall them.
    """
    if store.foreign:
        raise TargetConflict(
            f"Another tool has added {listed(store.foreign)} to {target}, which {harm}.\n"
            f"{START_OVER}"
        )


def unfinished(target: str) -> TargetConflict:
    """Returns the error for a target that another job has claimed."""
    return TargetConflict(
        f"Another job is writing {target}, or has left it unfinished.\n"
        'If that job has stopped, set if_exists to "resume" or "replace" (--if-exists).'
    )


def overtaken(target: str) -> TargetConflict:
    """Returns the error for a job whose target has had another commit since it began."""
    return TargetConflict(
        f"Another job has committed to {target} since this one began, so this one "
        "commits nothing.\nSee what the store holds now, and run the job again if need be."
    )
