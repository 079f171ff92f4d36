"""What the converters print: the plan, progress, and a summary."""

import argparse
import json
import sys
import textwrap
import time
from dataclasses import asdict
from typing import Any

from tqdm import tqdm

from beam_io.text import count, format_size
from beam_io.writing.result import WriteResult

_MOST_ARRAYS = 40
_STDERR = sys.stderr
"""The real one, which is redirected while another runner works."""


class Report:
    """Listens to a job's events. Progress goes to stderr, and the rest to stdout."""

    def __init__(self, args: argparse.Namespace) -> None:
        self._args, self._start = args, time.monotonic()
        self._progress: _Progress | None = None
        self.plan: dict[str, Any] | None = None
        self.result: WriteResult | None = None

    def __call__(self, kind: str, detail: Any) -> None:
        if kind == "listed":
            self._begin(_Progress("Opening", detail, in_bytes=False))
        elif kind in ("opened", "work") and self._progress is not None:
            self._progress.advance(detail, in_bytes=kind == "work")
        elif kind == "plan" and self.plan is None:
            self.close()
            self.plan = detail
            if not self._args.json:
                print(describe_plan(detail), flush=True)
            if detail["work_bytes"] and not self._args.dry_run:
                self._begin(_Progress("Writing", detail["work_bytes"], in_bytes=True))
        elif kind == "result":
            self.result = detail

    def _begin(self, progress: "_Progress") -> None:
        self.close()
        self._progress = progress

    def close(self) -> None:
        if self._progress is not None:
            self._progress.close()
            self._progress = None

    def submitted(self, job: dict[str, str]) -> None:
        print(
            json.dumps(job)
            if self._args.json
            else f"Submitted job {job['job_id']}\n{job['console']}"
        )

    def finish(self) -> None:
        result, seconds = self.result, time.monotonic() - self._start
        assert result is not None
        if self._args.json:
            extra = {"dry_run": self._args.dry_run, "seconds": round(seconds, 2), "plan": self.plan}
            print(json.dumps(asdict(result) | extra))
            return
        if self._args.dry_run:
            print("Dry run: every check passed, and nothing was written.")
            return
        if self.plan is None:
            print(*map(_bullet, result.notes), sep="\n")
        downloaded = f", {format_size(result.bytes_downloaded)} downloaded" * bool(
            result.bytes_downloaded
        )
        print(
            f"Done in {seconds:.1f} s: {count(result.files, 'file')}, "
            f"{count(result.chunks, 'chunk')}, "
            f"{format_size(result.bytes_written)} written{downloaded}.\n\n"
            f"    {self._opening_line(result)}\n"
        )

    def _opening_line(self, result: WriteResult) -> str:
        if self._args.command == "h5ad":
            return f"import anndata; adata = anndata.read_zarr({result.target!r})"
        undecoded = ", decode_times=False" * any(
            "decode_times=False" in note for note in result.notes
        )
        return f"import xarray; ds = xarray.open_zarr({result.target!r}{undecoded})"


def describe_plan(plan: dict[str, Any]) -> str:
    size = f", {format_size(plan['source_bytes'])}" * bool(plan["source_bytes"])
    lines = [
        f"Plan: {count(plan['files'], 'file')}{size} -> {plan['target']} (Zarr "
        f"{plan['zarr_format']})",
        "",
    ]
    if plan["arrays"]:
        lines += [*_table(plan["arrays"]), ""]
        costs = [
            count(plan["tasks"], "task"),
            f"up to {format_size(plan['memory_per_worker'])} of memory per worker",
            *(
                f"{format_size(plan[key])} {what}"
                for key, what in (
                    ("download_bytes", "to download"),
                    ("scratch_bytes", "of scratch"),
                )
                if plan[key]
            ),
        ]
        lines += [f"  {', '.join(costs)}", ""]
    if plan["notes"]:
        lines += [*map(_bullet, plan["notes"]), ""]
    return "\n".join(lines)


def _table(arrays: list[dict[str, Any]]) -> list[str]:
    def shape(sizes: Any, dims: Any = None) -> str:
        parts = (
            (f"{dim}: {n}" for dim, n in zip(dims, sizes, strict=True))
            if dims
            else map(str, sizes or ())
        )
        return f"({', '.join(parts)})" if sizes else "-"

    shown = sorted(arrays, key=lambda array: -array["bytes"])[:_MOST_ARRAYS]
    rows = [("variable", "type", "shape", "chunks", "shards", "size")]
    rows += [
        (
            a["name"],
            a["dtype"][:12],
            shape(a["shape"], a["dims"]),
            shape(a["chunks"]),
            shape(a["shards"]),
            format_size(a["bytes"]),
        )
        for a in shown
    ]
    columns = [i for i in range(6) if i != 4 or any(array["shards"] for array in shown)]
    widths = {i: max(len(row[i]) for row in rows) for i in columns}
    lines = [
        "  " + "  ".join(row[i].rjust(w) if i == 5 else row[i].ljust(w) for i, w in widths.items())
        for row in rows
    ]
    hidden = len(arrays) - len(shown)
    return lines + [f"  (and {count(hidden, 'smaller array')}; --json lists all)"] * bool(hidden)


def _bullet(note: str) -> str:
    if not sys.stdout.isatty():
        return f"  - {note}"
    return textwrap.fill(
        note,
        100,
        initial_indent="  - ",
        subsequent_indent="    ",
        break_long_words=False,
        break_on_hyphens=False,
    )


class _Progress:
    """A bar on a terminal. Elsewhere, a plain line at each tenth, at most every few seconds."""

    def __init__(self, verb: str, total: int, in_bytes: bool) -> None:
        self._verb, self._total, self._in_bytes = verb, total, in_bytes
        self._done, self._said, self._said_at = 0, 0, time.monotonic()
        self._bar = None
        if _STDERR.isatty():
            unit = "B" if in_bytes else " files"
            self._bar = tqdm(
                file=_STDERR,
                desc=verb,
                total=total,
                unit=unit,
                unit_scale=in_bytes,
                unit_divisor=1024,
                leave=False,
            )
        else:
            print(f"{verb} {self._amount(total)}", file=_STDERR, flush=True)

    def _amount(self, number: int) -> str:
        return format_size(number) if self._in_bytes else count(number, "file")

    def advance(self, amount: int, in_bytes: bool) -> None:
        if in_bytes != self._in_bytes:
            return
        self._done += amount
        percent = min(100 * self._done // self._total, 100)
        if self._bar is not None:
            self._bar.update(amount)
        elif percent // 10 > self._said // 10 and time.monotonic() - self._said_at > 2:
            self._said, self._said_at = percent, time.monotonic()
            print(
                f"{self._verb}: {percent}% ({self._amount(self._done)})",
                file=_STDERR,
                flush=True,
            )

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
