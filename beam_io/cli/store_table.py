"""The table that the command prints of a job with many stores."""

import collections
from collections.abc import Mapping
from typing import Any, NamedTuple

from beam_io.engine.layout import WARNING
from beam_io.engine.target import WriteResult
from beam_io.targets.catalogue import Outcomes
from beam_io.targets.decision import NOTHING_TO_DO
from beam_io.text import count, format_size, listed

_MOST_NOTES = 40
_UP_TO_DATE = "up to date"


class _Row(NamedTuple):
    store: str
    outcome: str
    files: str = "-"
    size: str = "-"
    remarks: str = ""


def describe_stores(
    outcomes: Outcomes, plans: Mapping[str, Mapping[str, Any]], root: str, dry_run: bool
) -> str:
    """Gives a line for each store, with failures last, and then each note once for all stores."""
    inside = f"{root.rstrip('/')}/"
    rows = [_Row("store", "outcome", "files", "size" if dry_run else "written")]
    notes = collections.defaultdict(list)
    for result in outcomes.results:
        name = result.target.removeprefix(inside)
        rows.append(_row(name, result, plans.get(result.target, {}), dry_run))
        idle = rows[-1].outcome == _UP_TO_DATE
        for note in (note for note in result.notes if note.startswith(WARNING) or not idle):
            notes[note].append(name)
    rows += [
        _Row(s.target.removeprefix(inside), "FAILED", remarks=s.error) for s in outcomes.failed
    ]
    a, b, c, d, _ = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = [f"{count(len(rows) - 1, 'store')} in {root}", ""]
    lines += [
        f"  {r.store:<{a}}  {r.outcome:<{b}}  {r.files:>{c}}  {r.size:>{d}}  {r.remarks}".rstrip()
        for r in rows
    ]
    ranked = sorted(notes, key=lambda note: (not note.startswith(WARNING), -len(notes[note])))
    lines += [""] * bool(ranked)
    lines += [f"  - {listed(notes[note], 2)}: {note}" for note in ranked[:_MOST_NOTES]]
    if hidden := ranked[_MOST_NOTES:]:
        lines.append(f"  (and {count(len(hidden), 'other note')}; --json lists all)")
    tally = collections.Counter(row.outcome.lower() for row in rows[1:])
    return "\n".join([*lines, "", ", ".join(f"{n:,} {word}" for word, n in tally.items()) + "."])


def _row(name: str, result: WriteResult, plan: Mapping[str, Any], dry_run: bool) -> _Row:
    warnings = sum(note.startswith(WARNING) for note in result.notes)
    remarks = [f"{len(result.skipped):,} skipped"] * bool(result.skipped)
    remarks += [count(warnings, "warning")] * bool(warnings)
    if any(note in NOTHING_TO_DO for note in result.notes):
        return _Row(name, _UP_TO_DATE, remarks=", ".join(remarks))
    size = sum(a["bytes"] for a in plan.get("arrays", ())) if dry_run else result.bytes_written
    outcome = "planned" if dry_run else "committed"
    return _Row(name, outcome, f"{result.files:,}", format_size(size), ", ".join(remarks))
