"""The phases that a job announces, and how the command shows them."""

import argparse
import collections
import contextlib
import io
import types

from beam_io import events
from beam_io.cli import progress
from beam_io.cli.console import Console
from tests.support import cells, serial


def test_phases_are_shown_in_turn_with_the_time_left(monkeypatch):
    clock = types.SimpleNamespace(monotonic=lambda: now)
    monkeypatch.setattr(progress, "time", clock)
    listener = progress.Progress(shown := io.StringIO())
    for now, *event in [  # noqa: B007
        (0, "expect", ("Checking", 8)),
        (0, "expect", ("Opening", 8)),
        (10, "advance", ("Checking", 2)),
        (40, "advance", ("Checking", 6)),
        (100, "advance", ("Opening", 4)),
    ]:
        listener(*event)
    assert shown.getvalue().splitlines() == [
        "Checking: 25% of 8 files, 00:30 left",
        "Opening 8 files",
        "Opening: 50% of 8 files, 01:00 left",
    ]


def test_progress_goes_to_the_stderr_that_the_command_began_with():
    with contextlib.redirect_stderr(at_start := io.StringIO()):
        console = Console(argparse.Namespace(if_exists=None))
    with contextlib.redirect_stderr(while_running := io.StringIO()):
        console("expect", ("Opening", 8))
    assert (at_start.getvalue(), while_running.getvalue()) == ("Opening 8 files\n", "")


def test_a_filtering_job_completes_the_work_that_it_announces(tmp_path, target):
    files = cells.save_all([cells.sample("a"), cells.sample("b")], tmp_path / "in")
    heard = collections.defaultdict(list)
    events.listen(lambda kind, detail: heard[kind].append(detail))
    try:
        serial.h5ad(files, target, keep_cells="total_counts > 0")
    finally:
        events.listen(None)
    for phase in ("Reading", "Committing"):
        expected, done = (
            sum(n for own, n in heard[kind] if own == phase) for kind in ("expect", "advance")
        )
        assert expected == done > 0
