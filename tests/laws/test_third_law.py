"""The third law: how a store came about does not matter.

Any sequence of jobs leaves what one fresh job gives on the same sources, or stops and changes
nothing. Steps and cells of files that have left the list stay, and so does the order of the cells.
Since a refusal always satisfies that, the model also names the jobs that must succeed.
"""

import itertools
import os
import shutil
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import hypothesis
import pytest
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

import beam_io
from tests.support import history, repositories, serial, slow
from tests.support.history import LAYER, STEPS, Content, Verdict

KINDS = {
    "with times": lambda icechunk: history.Timed(),
    "a file for each variable": lambda icechunk: history.Split(),
    "with filled gaps": history.Filled,
    "an ensemble": lambda icechunk: history.Ensemble(),
    "without times": lambda icechunk: history.Untimed(),
    "cells": lambda icechunk: history.Cells(),
}
GROWING = ("with filled gaps", "an ensemble")


@dataclass(frozen=True)
class Function:
    """What a job does to the values: it multiplies them by `factor`, in the way of `code`."""

    code: str
    factor: int

    def step(self, setting):
        """The calibration lies in the file `setting`, where no hash of the code can see it."""
        setting.write_text(str(self.factor))
        return {
            "doubled": lambda values: values * 2,
            "doubled, refactored": lambda values: values + values,
            "tripled": lambda values: values * 3,
            "calibrated": lambda values: values * int(setting.read_text()),
        }.get(self.code)


PLAIN, FROM_LAYER = Function("plain", 1), Function("layer", LAYER)
FUNCTIONS = [
    PLAIN,
    Function("calibrated", 4),
    Function("doubled", 2),
    Function("calibrated", 6),
    Function("doubled, refactored", 2),
    Function("tripled", 3),
]


@dataclass(frozen=True)
class Job:
    if_exists: str
    interrupted: bool = False


JOB_MIX = [
    *[Job("append"), Job("update")] * 4,
    *[Job("resume")] * 3,
    Job("replace"),
    Job("fail"),
    *[Job(if_exists, interrupted=True) for if_exists in ("append", "update", "replace")],
]
JOBS = st.sampled_from(JOB_MIX)
# Most changes are followed by a job, so that few histories are spent on changes alone.
THEN = st.sampled_from([*JOB_MIX, *[None] * 5])
# The last file is the one that an archive most often changes.
FILES = st.sampled_from([-1, 0, 1, -2])


class Archive:
    """A folder of files, and what a reader finds in each of them."""

    def __init__(self, root, kind):
        self.root, self.kind = root, kind
        self._numbers, self._starts = itertools.count(), itertools.count(0, STEPS)
        self.folder = self.listed_as = self._new_folder()
        self.folder.mkdir()
        self.files, self._rows, self.late = {}, {}, []

    def __str__(self):
        names = (f"{n} (v{c.version}, {c.steps} steps)" for n, c in sorted(self.files.items()))
        return f"{self.listed_as.name}: {', '.join(names)}"

    def _new_folder(self):
        return self.root / f"folder{next(self._numbers)}"

    def _new_name(self, content):
        number = next(self._numbers)
        return f"{content.start:03}_{content.variable}_{number:03}{self.kind.suffix}"

    def pick(self, index):
        return sorted(self.files)[index % len(self.files)]

    def beside(self, name):
        """The files of all variables that start with this one."""
        return [other for other in sorted(self.files) if other[:3] == name[:3]]

    def paths(self):
        return [str(self.listed_as / name) for name in sorted(self.files)]

    def rows(self):
        return tuple(
            replace(row, path=path, content=self.files[name])
            for path, name in zip(self.paths(), sorted(self.files), strict=True)
            for row in self._rows[self.files[name]]
        )

    def put(self, name, content, keep_time=False):
        """A content always has the same bytes, as when a file is restored from a backup."""
        original, path = self.root / "_".join(map(str, vars(content).values())), self.folder / name
        if content not in self._rows:
            self.kind.save(content, original)
            self._rows[content] = self.kind.read_file(original)
        time = path.stat().st_mtime_ns if keep_time else None
        Path(shutil.copy(original, self.root / "download")).replace(path)
        self.files[name] = content
        self.touch(name, time)

    def touch(self, name, time=None):
        time = time or (10**9 + next(self._numbers)) * 10**9
        os.utime(self.folder / name, ns=(time, time))

    def add(self):
        for content in self.next_period():
            self.deliver(content)

    def next_period(self):
        start = next(self._starts)
        return [Content(variable, start, STEPS, version=0) for variable in self.kind.variables]

    def deliver(self, content):
        self.put(self._new_name(content), content)

    def reissue(self, name, keep_time=False, **changes):
        self.put(name, replace(self.files[name], **changes), keep_time)

    def new_version(self):
        return next(self._numbers)

    def copy(self, name):
        self.put(self._new_name(self.files[name]), self.files[name])

    def rename(self, name):
        new = self._new_name(self.files[name])
        (self.folder / name).rename(self.folder / new)
        self.files[new] = self.files.pop(name)

    def remove(self, name):
        (self.folder / name).unlink()
        del self.files[name]

    def move(self, how):
        new = self._new_folder()
        if how == "link":
            new.symlink_to(self.folder)
        elif how == "rename":
            self.folder = self.folder.rename(new)
        else:
            self.folder = shutil.copytree(self.folder, new, copy_function=shutil.copy)
        self.listed_as = new


@dataclass(frozen=True)
class Attempt:
    """What a job was given."""

    if_exists: str
    rows: tuple
    function: Function


class History(RuleBasedStateMachine):
    """Plays jobs among changes to an archive, and holds each job against the model."""

    def __init__(self, kind, icechunk):
        super().__init__()
        self.kind, self.icechunk = kind, icechunk
        self.is_cells = isinstance(kind, history.Cells)
        self.root = Path(tempfile.mkdtemp())
        self.archive, self.target = Archive(self.root, kind), self.root / "out" / "store.zarr"
        self.stored = self.found = ()  # The store's rows, before and after their function.
        self.finished = []  # The attempts that made the store, from the one that began it.
        self.unfinished = None
        self.refusals = itertools.count()

    def teardown(self):
        shutil.rmtree(self.root)

    @initialize(
        function=st.sampled_from(FUNCTIONS),
        overlap=st.sampled_from([None, "last", None, "first"]),
        interrupted=st.sampled_from([False, False, False, True]),
    )
    def create(self, function, overlap, interrupted):
        self.function = function
        self.overlap = overlap if isinstance(self.kind, history.Timed) else None
        self.archive.add()
        self.archive.add()
        self.play(Job("fail", interrupted))

    @rule(job=JOBS)
    def change_nothing(self, job):
        self.play(job)

    @rule(job=THEN)
    def add_a_file(self, job):
        self.archive.add()
        self.play(job)

    @precondition(lambda self: isinstance(self.kind, history.Timed))
    @rule(periods=st.sampled_from([1, 2]), job=JOBS, arrive=st.sampled_from([1, 2, 0]), then=THEN)
    def pass_over_late_files(self, periods, job, arrive, then):
        for _ in range(periods):
            self.archive.late += self.archive.next_period()
        self.add_a_file(job)
        self.deliver_late_files(arrive, then)

    @precondition(lambda self: self.archive.late)
    @rule(files=st.sampled_from([2, 1]), job=THEN)
    def deliver_late_files(self, files, job):
        for content in self.archive.late[:files]:
            self.archive.deliver(content)
        del self.archive.late[:files]
        self.play(job)

    @rule(file=FILES, how=st.sampled_from(["touch", "rename"]), job=THEN)
    def touch_or_rename_a_file(self, file, how, job):
        getattr(self.archive, how)(self.archive.pick(file))
        self.play(job)

    @rule(how=st.sampled_from(["rename", "link", "copy"]), job=THEN)
    def move_the_folder(self, how, job):
        self.archive.move(how)
        self.play(job)

    @rule(file=FILES, keep_time=st.booleans(), job=THEN)
    def reissue_a_file(self, file, keep_time, job):
        """It has other values, and the size that it had."""
        name = self.archive.pick(file)
        self.archive.reissue(name, keep_time, version=self.archive.new_version())
        self.play(job)

    @rule(file=FILES, by=st.sampled_from([1, -1]), other_values=st.booleans(), job=THEN)
    def grow_or_shrink_a_period(self, file, by, other_values, job):
        for name in self.archive.beside(self.archive.pick(file)):
            old = self.archive.files[name]
            version = self.archive.new_version() if other_values else old.version
            self.archive.reissue(name, steps=max(1, old.steps + by), version=version)
        self.play(job)

    @rule(file=FILES, whole_period=st.booleans(), job=THEN)
    def remove_a_file(self, file, whole_period, job):
        """An archive never runs empty: a later file arrives as its last one leaves."""
        name = self.archive.pick(file)
        for other in self.archive.beside(name) if whole_period else [name]:
            self.archive.remove(other)
        if not self.archive.files:
            self.archive.add()
        self.play(job)

    @rule(file=FILES, then_reissue=st.booleans(), job=THEN)
    def leave_a_backup(self, file, then_reissue, job):
        self.archive.copy(name := self.archive.pick(file))
        if then_reissue:
            self.archive.reissue(name, version=self.archive.new_version())
        self.play(job)

    @rule(function=st.sampled_from([*FUNCTIONS, FROM_LAYER]), add=st.booleans(), job=THEN)
    def change_the_function(self, function, add, job):
        self.function = function if self.is_cells or function != FROM_LAYER else PLAIN
        if add:
            self.archive.add()
        self.play(job)

    @rule(add=st.booleans(), job=THEN)
    def refactor_or_recalibrate(self, add, job):
        """Turns to the function that is hardest to tell from the present one."""
        twins = (
            other
            for other in FUNCTIONS
            if (other.code == self.function.code) != (other.factor == self.function.factor)
        )
        self.change_the_function(next(twins, self.function), add, job)

    def play(self, job):
        if job is None:
            return
        can_update = self.icechunk and not self.is_cells
        if_exists = "append" if job.if_exists == "update" and not can_update else job.if_exists
        attempt = Attempt(if_exists, self.archive.rows(), self.function)
        if self.cannot_be_known(attempt):
            return
        verdict = self.judge(attempt)
        hypothesis.note(f"#   {if_exists} under {self.function} of {self.archive}")
        try:
            run = self.start(if_exists).write()
            if not job.interrupted:
                run.commit()
        except beam_io.BeamIOError as error:
            hypothesis.note(f"#   refused: {error}")
            assert self.read() == self.found, "A refused job changed the store."
            assert not verdict.ordinary, f"An ordinary job was refused: {error}"
            # Many changes make every later job a refusal, so a user soon rebuilds the store.
            if next(self.refusals) % 2 and if_exists != "replace":
                self.play(Job("replace"))
            return
        if job.interrupted:
            assert self.read() == self.found, "An interrupted job changed the store."
            self.unfinished = attempt
        else:
            self.accept(attempt, verdict)

    def start(self, if_exists):
        files = serial.Pipeline().create(self.archive.paths())
        step = self.function.step(self.root / "calibration")
        options = {"if_exists": if_exists, "icechunk": self.icechunk}
        if self.is_cells:
            opened = files | beam_io.OpenH5AD(
                x="layers/more" if self.function == FROM_LAYER else None
            )
            if step:
                opened = files.pipeline.create([(key, loaded(step, data)) for key, data in opened])
            return serial.Run(opened, beam_io.WriteToAnnDataZarr(self.target, **options))
        opened = files | beam_io.OpenNetCDF()
        options |= {"concat_dim": self.kind.concat_dim, "gaps": self.kind.gaps}
        options |= {"chunks": {"time": 2}, "overlap": self.overlap or "error"}
        changed = opened | beam_io.Apply(step) if step else opened
        return serial.Run(changed, beam_io.WriteToZarr(self.target, **options))

    def read(self):
        try:
            return self.kind.read_store(
                repositories.store(self.target) if self.icechunk else self.target
            )
        except Exception as error:
            if self.stored or isinstance(error, AssertionError):
                raise
            return ()

    def has_witness(self, attempt):
        """Whether a file that gave the store some of its rows is listed, and has not changed."""
        return bool({row.content for row in self.stored} & {row.content for row in attempt.rows})

    def cannot_be_known(self, attempt):
        """Whether the values change in a way that neither a hash nor any listed file can show."""
        if not self.stored or attempt.if_exists in ("fail", "replace") or self.has_witness(attempt):
            return False
        old, new = self.finished[-1].function, attempt.function
        # The steps between OpenH5AD and its writer are the user's own, which no job sees.
        looks_alike = FROM_LAYER not in (old, new) if self.is_cells else old.code == new.code
        return looks_alike and old.factor != new.factor

    def judge(self, attempt):
        def on(stored):
            seen = {row.content for earlier in self.finished for row in earlier.rows}
            overwrites = attempt.if_exists == "update"
            return self.kind.judge(stored, attempt.rows, overwrites, self.overlap, seen)

        fresh, continued, unfinished = on(()), on(self.stored), self.unfinished
        if attempt.if_exists == "replace" or not (self.stored or unfinished):
            return fresh
        if attempt.if_exists == "fail":
            return Verdict([] if self.stored else fresh.stores, False)
        if attempt.if_exists == "resume":
            return Verdict(
                fresh.stores + continued.stores, fresh.ordinary and self.repeats(attempt)
            )
        is_free = unfinished is None or unfinished.if_exists == attempt.if_exists
        return Verdict(
            continued.stores, continued.ordinary and is_free and self.keeps_function(attempt)
        )

    def repeats(self, attempt):
        """Whether a resume has the contents and the effect of the job that it finishes."""
        if self.unfinished and self.stored and self.unfinished.if_exists != "replace":
            return False
        if not self.unfinished and len(self.finished) > 1:
            return False
        earlier = self.unfinished or self.finished[0]
        moved = [row.path for row in earlier.rows] != [row.path for row in attempt.rows]
        versions = {(row.place, row.values) for row in attempt.rows}
        if moved and self.overlap and len(versions) > len({place for place, _ in versions}):
            return False  # The store lacks the values that lost, so they cannot show a moved file.
        contents = [[row.content for row in one.rows] for one in (earlier, attempt)]
        return contents[0] == contents[1] and earlier.function.factor == attempt.function.factor

    def keeps_function(self, attempt):
        """Whether the function is the store's, or a listed file can show that it does the same."""
        earlier = {one.function for one in self.finished}
        same_effect = all(one.factor == attempt.function.factor for one in earlier)
        return earlier <= {attempt.function} or (same_effect and self.has_witness(attempt))

    def accept(self, attempt, verdict):
        self.found = found = self.read()
        assert verdict.stores, f"This job had to be refused, and left {summary(found)}"
        expected = [under(attempt.function, rows) for rows in verdict.stores]
        is_right = found in expected
        assert is_right, f"The store has\n{summary(found)}, not\n{summary(expected[0])}"
        self.stored = verdict.stores[expected.index(found)]
        begins_anew = attempt.if_exists == "replace" or (
            self.finished and self.finished[-1].function.factor != attempt.function.factor
        )
        self.finished = [attempt] if begins_anew else [*self.finished, attempt]
        self.unfinished = None


def loaded(step, handle):
    data = handle.to_memory()
    data.X = step(data.X)
    return data


def under(function, rows):
    return tuple(
        replace(row, values=tuple(function.factor * value for value in row.values)) for row in rows
    )


def summary(rows):
    return " ".join(f"{'/'.join(row.place)}={sum(row.values):g}" for row in rows)


def play_histories(kind, icechunk, share, steps):
    """A history is many jobs, so it gets only a share of the examples of other properties."""
    # Shrinking would replay hundreds of histories, and these are short enough to read.
    settings = hypothesis.settings(
        max_examples=max(1, round(share * hypothesis.settings.default.max_examples)),
        stateful_step_count=steps,
        phases=[hypothesis.Phase.generate],
        report_multiple_bugs=False,
    )

    @hypothesis.seed(f"{kind} {icechunk} {steps}")
    def machine():
        return History(KINDS[kind](icechunk), icechunk)

    run_state_machine_as_test(machine, settings=settings)


QUICK = {("with times", True), ("with times", False), ("without times", False), ("cells", False)}


@pytest.mark.parametrize(
    ("kind", "icechunk"),
    [own if own in QUICK else slow(*own) for own in itertools.product(KINDS, [False, True])],
    ids={False: "zarr", True: "icechunk"}.get,
)
class TestAnyHistoryLeavesWhatOneFreshJobGives:
    def test_short_histories(self, kind, icechunk):
        play_histories(kind, icechunk, share=0.075, steps=5)

    @pytest.mark.slow
    def test_long_histories(self, kind, icechunk):
        play_histories(kind, icechunk, share=0.075 if kind in GROWING else 0.15, steps=10)
