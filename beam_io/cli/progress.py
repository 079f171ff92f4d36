"""Shows how far each long phase of a job has come, and how long it will still take."""

import time
from dataclasses import dataclass
from typing import TextIO

from tqdm import tqdm

from beam_io.events import Kind, Phase
from beam_io.text import count, format_size

_UNITS: dict[Phase, str] = {
    "Checking": "file",
    "Opening": "file",
    "Reading": "part",
    "Reducing": "byte",
    "Writing": "byte",
    "Committing": "object",
    "Verifying": "object",
    "Sampling": "variable",
}
_SECONDS_BETWEEN_LINES = 2


@dataclass
class _Work:
    """The amount of work that a phase has announced, and how much of it is done."""

    total: int = 0
    done: int = 0


class Progress:
    """Listens to a job's events, and shows its progress on a stream.

    A terminal gets a bar. Other streams get a line at each tenth, at least two seconds apart.
    Phases are shown one at a time, in the order in which their work was announced.
    """

    def __init__(self, stream: TextIO, may_be_idle: bool = False) -> None:
        """A job that `may_be_idle` does not announce that it opens files, to keep its log short."""
        self._stream = stream
        self._announced: tuple[Phase, ...] = ("Writing",) if may_be_idle else ("Opening", "Writing")
        self._ignored: tuple[Phase, ...] = ()
        self._phases: dict[Phase, _Work] = {}
        self._bar: tqdm | None = None
        self._shown: Phase | None = None
        self._start = self._said_at = 0.0
        self._said = 0

    def expect_stores(self) -> None:
        """Prepares for many stores, each of which adds to the phases' work as it is planned."""
        self._announced = tuple(phase for phase in self._announced if phase != "Writing")
        self._ignored = ("Committing",)

    def __call__(self, kind: Kind, detail: object) -> None:
        if kind not in ("expect", "advance") or not isinstance(detail, tuple):
            return
        phase, amount = detail
        if phase in self._ignored:
            return
        if kind == "expect" and amount:
            self._phases.setdefault(phase, _Work()).total += amount
        elif phase in self._phases:
            self._phases[phase].done += amount
            # A step that was retried or skipped leaves an earlier phase short of its total.
            while next(iter(self._phases)) != phase:
                del self._phases[next(iter(self._phases))]
        self._phases = {name: work for name, work in self._phases.items() if work.done < work.total}
        self._show(next(iter(self._phases), None))

    def close(self) -> None:
        self._phases = {}
        self._show(None)

    def _show(self, phase: Phase | None) -> None:
        """Updates the bar, or prints a line if one is due. None means that no phase is running."""
        if phase != self._shown:
            self._switch(phase)
        if phase is None:
            return
        work, now = self._phases[phase], time.monotonic()
        percent = 100 * work.done // work.total
        if self._bar is not None:
            self._bar.total = work.total
            self._bar.update(work.done - self._bar.n)
        elif percent // 10 > self._said // 10 and now - self._said_at > _SECONDS_BETWEEN_LINES:
            self._said, self._said_at = percent, now
            left = tqdm.format_interval((now - self._start) * (work.total / work.done - 1))
            line = f"{phase}: {percent}% of {_amount(phase, work.total)}, {left} left"
            print(line, file=self._stream, flush=True)

    def _switch(self, phase: Phase | None) -> None:
        """Closes the bar of the phase that was shown, and begins to show the next."""
        if self._bar is not None:
            self._bar.close()
        self._bar, self._shown, self._said = None, phase, 0
        self._start = self._said_at = time.monotonic()
        if phase is not None and self._stream.isatty():
            in_bytes = _UNITS[phase] == "byte"
            self._bar = tqdm(
                file=self._stream,
                desc=phase,
                total=self._phases[phase].total,
                unit="B" if in_bytes else f" {_UNITS[phase]}s",
                unit_scale=in_bytes,
                unit_divisor=1024,
                bar_format="{l_bar}{bar}| {n_fmt}/{total_fmt}{unit}, {remaining} left",
                smoothing=0.05,
                leave=False,
            )
        elif phase is not None and phase in self._announced:
            print(phase, _amount(phase, self._phases[phase].total), file=self._stream, flush=True)


def _amount(phase: Phase, number: int) -> str:
    return format_size(number) if _UNITS[phase] == "byte" else count(number, _UNITS[phase])
