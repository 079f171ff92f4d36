"""What the converters print: the plan, progress, and a summary."""

import argparse
import json
import shlex
import sys
import textwrap
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from typing import Any

from beam_io import events
from beam_io.cli.progress import Progress
from beam_io.cli.store_table import describe_stores
from beam_io.cli.stored_flags import spelt
from beam_io.engine.layout import WARNING
from beam_io.engine.target import CONTINUING, WriteResult
from beam_io.errors import BeamIOError
from beam_io.targets.catalogue import Catalogue, Outcomes
from beam_io.targets.decision import NOTHING_TO_DO
from beam_io.text import count, format_size, listed

_MOST_ARRAYS = 40


class Console:
    """Listens to a job's events. Progress goes to stderr, and the rest to stdout."""

    def __init__(self, args: argparse.Namespace) -> None:
        self._args, self._start = args, time.monotonic()
        # It is kept now, since `sys.stderr` is redirected while one of Beam's runners works.
        self._stderr = sys.stderr
        self._progress = Progress(self._stderr, args.if_exists in (*CONTINUING, "resume"))
        self._skipped: dict[str, str] = {}
        self._warnings: dict[str, None] = {}
        """The warnings that are still to be printed, and that no result has."""
        self._job: dict[str, str] = {}
        self._carried = ""
        self.plan: dict[str, Any] | None = None
        self.result: WriteResult | None = None
        self._root: str | None = None
        """The folder of the stores, if the job writes many."""
        self._plans: dict[str, dict[str, Any]] = {}
        self.outcomes: Outcomes | None = None

    def __call__(self, kind: events.Kind, detail: Any) -> None:
        self._progress(kind, detail)
        if kind == "skipped":
            self._skipped.update({skipped.name: skipped.reason for skipped in detail})
        elif kind == "warning":
            self._warnings[WARNING + detail] = None
        elif kind == "outcomes":
            self.outcomes = detail
        elif self._root is not None:
            if kind == "plan" and self._plans.setdefault(detail["target"], detail) is detail:
                work = 0 if self._args.dry_run else detail["work_bytes"]
                self._progress("expect", ("Writing", work))
        elif kind == "plan" and self.plan is None:
            if idle := _why_idle(detail["notes"]):
                self._carried = ""
            self.close()
            notes = [*_skipped_notes(self._skipped), *detail["notes"]]
            self.plan = detail = detail | {"skipped": len(self._skipped), "notes": notes}
            if not (self._args.json or idle):
                print(describe_plan(detail), flush=True)
            if not self._args.dry_run:
                self._progress("expect", ("Writing", detail["work_bytes"]))
        elif kind == "result":
            self.result = detail

    def close(self) -> None:
        self._progress.close()
        if self.outcomes is not None and _all_idle(self.outcomes):
            self._carried = ""
        if self._carried:
            print(self._carried, file=self._stderr, flush=True)
        for warning in self._warnings:
            print(warning, file=self._stderr, flush=True)
        self._carried, self._warnings = "", {}

    def expect_stores(self, catalogue: Catalogue) -> None:
        """Prepares for a table of stores, in place of one store's plan and summary."""
        self._root = (catalogue.names.root or catalogue.location).name
        self._progress.expect_stores()

    def carried(self, flags: Iterable[str], many: bool = False) -> None:
        """Says which flags were taken from the existing store, once the job has work or fails."""
        whose = "the stores', with their" if many else "the store's, with its"
        self._carried = f"Reads the files like {whose} {spelt(flags)}."

    def submitted(self, job_id: str, console: str, waits: bool) -> None:
        """Prints a submitted job's id, and the address of its page in the runner's console."""
        self._job = {"job_id": job_id, "console": console}
        if self._args.json and not waits:
            print(json.dumps(self._job))
        else:
            to = self._stderr if self._args.json else sys.stdout
            print(f"Submitted job {job_id}\n{console}", file=to, flush=True)

    def finish(self, result: WriteResult) -> None:
        """Prints the summary of a finished job, and how to open its store."""
        seconds = time.monotonic() - self._start
        if self._args.json:
            extra = {"dry_run": self._args.dry_run, "seconds": round(seconds, 2), "plan": self.plan}
            print(json.dumps(asdict(result) | extra | self._job))
            return
        if idle := _why_idle(result.notes):
            warnings = (note for note in result.notes if _is_warning(note))
            print(f"Nothing to do for {result.target}. {idle}", *map(_bullet, warnings), sep="\n")
            return
        if self._args.dry_run:
            print("Dry run: every check passed, and nothing was written.")
            return
        if unsaid := [n for n in result.notes if self.plan is None or n not in self.plan["notes"]]:
            print(*map(_bullet, _warnings_first(unsaid)), sep="\n")
        did = [count(result.files, "file"), count(result.chunks, "chunk")]
        did += [f"{format_size(result.bytes_written)} written"]
        did += _unless_zero(result.bytes_downloaded, "downloaded")
        warned = sum(map(_is_warning, result.notes))
        above = f" See the {count(warned, 'warning')} above." if warned else ""
        print(f"Done in {seconds:.1f} s: {', '.join(did)}.{above}\n")
        print(f"To look it over:\n\n    beam-io report {shlex.quote(result.target)}\n")
        print(f"To open it:\n\n    {self._opening_line(result)}\n")

    def finish_stores(self, outcomes: Outcomes, error: BeamIOError | None) -> None:
        """Prints what has become of each of many stores. `error` is the job's, if some failed."""
        seconds, dry_run = time.monotonic() - self._start, self._args.dry_run
        skipped = list(_skipped_notes(self._skipped))
        if self._args.json:
            plans = self._plans
            stores = [asdict(own) | {"plan": plans.get(own.target)} for own in outcomes.results]
            stores += map(asdict, outcomes.failed)
            whole: dict[str, object] = {"stores": stores, "notes": skipped}
            whole |= {"error": type(error).__name__, "message": str(error)} if error else {}
            extra = {"dry_run": dry_run, "seconds": round(seconds, 2)}
            print(json.dumps(whole | extra | self._job))
        elif _all_idle(outcomes):
            print(f"Nothing to do for the {count(len(outcomes.results), 'store')} in {self._root}.")
        else:
            table = describe_stores(outcomes, self._plans, self._root or "", dry_run)
            end = "Dry run: nothing was written." if dry_run else f"That took {seconds:.1f} s."
            print(*skipped, f"{table} {end}", sep="\n", flush=True)

    def _opening_line(self, result: WriteResult) -> str:
        """The Python code that opens the result."""
        virtual = getattr(self._args, "virtual", False)
        before, store = "", repr(result.target)
        if result.snapshot is not None:
            before, store = _repository_line(result.target, virtual), "session.store"
        if self._args.command == "h5ad":
            return f"{before}import anndata; adata = anndata.read_zarr({store})"
        undecoded = any("decode_times=False" in note for note in result.notes)
        more = ", decode_times=False" if undecoded else ""
        if virtual and result.snapshot is None:
            return f"import xarray; ds = xarray.open_dataset({store}, engine='kerchunk'{more})"
        more += ", consolidated=False" if before else ""
        return f"{before}import xarray; ds = xarray.open_zarr({store}{more})"


def _repository_line(target: str, virtual: bool) -> str:
    """The Python code that opens a session on an Icechunk repository."""
    scheme, _, rest = target.partition("://")
    bucket, _, prefix = rest.partition("/")
    kind = "s3" if scheme.startswith("s3") else "gcs"
    storage = f"{kind}_storage(bucket={bucket!r}, prefix={prefix!r}, from_env=True)"
    storage = storage if rest else f"local_filesystem_storage({target!r})"
    lines, access = [f"import icechunk; storage = icechunk.{storage}"], ""
    if virtual:
        lines += ["places = icechunk.Repository.fetch_config(storage).virtual_chunk_containers"]
        access = ", authorize_virtual_chunk_access=dict.fromkeys(places)"
    lines += [f"session = icechunk.Repository.open(storage{access}).readonly_session('main')"]
    return "".join(f"{line}\n    " for line in lines)


def _why_idle(notes: Iterable[str]) -> str | None:
    """Returns the note that says that the job has nothing to do, if there is one."""
    return next((note for note in notes if note in NOTHING_TO_DO), None)


def _all_idle(outcomes: Outcomes) -> bool:
    """Whether no store has failed, had anything to do, or has anything to warn of."""
    notes = [result.notes for result in outcomes.results]
    return not outcomes.failed and all(_why_idle(n) and not any(map(_is_warning, n)) for n in notes)


def _unless_zero(size: int, what: str) -> list[str]:
    return [f"{format_size(size)} {what}"] if size else []


def _skipped_notes(reasons: dict[str, str]) -> Iterator[str]:
    for reason in sorted(set(reasons.values())):
        names = sorted(name for name in reasons if reasons[name] == reason)
        yield f"Skipped {len(names):,} among the sources as {reason}: {listed(names, 3)}."


def describe_plan(plan: dict[str, Any]) -> str:
    size = f", {format_size(plan['source_bytes'])}" * bool(plan["source_bytes"])
    files = count(plan["files"], "file")
    lines = [f"Plan: {files}{size} -> {plan['target']} (Zarr {plan['zarr_format']})", ""]
    if plan["notes"]:
        lines += [*map(_bullet, _warnings_first(plan["notes"])), ""]
    if plan["arrays"]:
        lines += [*_table(plan["arrays"]), ""]
        costs = [
            f"{count(plan['tasks'], 'task')} for {_workers(*plan['workers'])}",
            f"up to {format_size(plan['memory_per_worker'])} of memory per worker",
            *_unless_zero(plan["download_bytes"], "to download"),
            *_unless_zero(plan["scratch_bytes"], "of scratch"),
        ]
        lines += [f"  {', '.join(costs)}", ""]
    return "\n".join(lines)


def _workers(first: int, second: int) -> str:
    """Says how many workers a job can keep busy, given that number for each of its passes."""
    later = f" ({second:,} in the second pass)" * (second > first > 0)
    return f"up to {count(first or second, 'worker')}{later}"


def _table(arrays: list[dict[str, Any]]) -> list[str]:
    def shape(sizes: Sequence[int] | None, dims: Sequence[str] | None = None) -> str:
        parts = [f"{dims[axis]}: {n}" if dims else str(n) for axis, n in enumerate(sizes or ())]
        return f"({', '.join(parts)})" if sizes else "-"

    shown = sorted(arrays, key=lambda array: -array["bytes"])[:_MOST_ARRAYS]
    rows = [("variable", "type", "shape", "chunks", "shards", "size")]
    for a in shown:
        shapes = shape(a["shape"], a["dims"]), shape(a["chunks"]), shape(a["shards"])
        rows.append((a["name"], a["dtype"][:12], *shapes, format_size(a["bytes"])))
    columns = [i for i in range(6) if i != 4 or any(array["shards"] for array in shown)]
    widths = {i: max(len(row[i]) for row in rows) for i in columns}
    lines = [
        "  " + "  ".join(row[i].rjust(w) if i == 5 else row[i].ljust(w) for i, w in widths.items())
        for row in rows
    ]
    hidden = len(arrays) - len(shown)
    return lines + [f"  (and {count(hidden, 'smaller array')}; --json lists all)"] * bool(hidden)


def _warnings_first(notes: Sequence[str]) -> list[str]:
    return sorted(notes, key=lambda note: not _is_warning(note))


def _is_warning(note: str) -> bool:
    return note.startswith(WARNING)


def _bullet(note: str) -> str:
    if not sys.stdout.isatty():
        return f"  - {note}"
    lines = textwrap.wrap(note, 96, break_long_words=False, break_on_hyphens=False)
    return "  - " + "\n    ".join(lines)
