"""One schedule: what a seed stands for, and what must hold once it has been played."""

import functools
import itertools
import traceback
from dataclasses import dataclass, replace
from random import Random
from typing import Literal, get_args

from beam_io.errors import BeamIOError, SchemaConflict, TargetConflict
from beam_io.storage.location import Location
from beam_io.targets.verify import verify
from tests.faults import repository
from tests.faults.faults import Fault, Faults, Kind, Late
from tests.faults.jobs import OLD, OURS, SHAPES, SWAPPED, THEIRS, VARIANTS, Job, updated
from tests.faults.judge import Wrong
from tests.faults.workers import Hang, Killed, Process, World, turns

KINDS = get_args(Kind)[:-1]
"""The kinds of fault that lead a schedule in turn. In a bucket, a stalled write replaces some."""
Before = Literal["nothing", "a store", "an unfinished job"]
_STARTS: list[tuple[str, Before]] = [
    *[("fail", "nothing"), ("replace", "a store"), ("append", "a store")] * 4,
    *[("resume", "an unfinished job")] * 3,
    ("replace", "an unfinished job"),
    ("replace", "nothing"),
    ("append", "nothing"),
    ("resume", "nothing"),
    ("fail", "a store"),
]


@dataclass(frozen=True)
class Schedule:
    """Ten seeds in a row share a job, and each leads with another kind of fault."""

    seed: int
    job: Job
    before: Before
    kinds: tuple[Kind, ...]
    rival: Job | None
    exchanges: bool
    """The system can exchange two folders in one step."""
    later: Job | None = None
    """The job that runs while a stalled write is on its way."""

    @classmethod
    def of(cls, seed):
        shared, own = Random(f"job {seed // len(KINDS)}"), Random(f"faults {seed}")
        (variant,) = shared.choices(
            list(VARIANTS), [3 if s == "nc" else 1 for s, _ in VARIANTS.values()]
        )
        zarr_format, (if_exists, before) = shared.choice([2, 3]), shared.choice(_STARTS)
        in_bucket, over_http = shared.random() < 0.04, shared.random() < 0.1
        kinds = [KINDS[seed % len(KINDS)]]
        if own.random() < 0.25:
            kinds.append(own.choice([kind for kind in KINDS if kind not in kinds]))
        # A job from local files to a bucket fills no disk.
        over_http |= any("download" in k or (in_bucket and k == "full disk") for k in kinds)
        describes = over_http or "swapped source" in kinds
        # Icechunk cannot reach the campaign's bucket, which is an emulator.
        icechunk = seed // len(KINDS) % 4 == 3 and not in_bucket
        zarr_format = 3 if icechunk else zarr_format
        if icechunk and (VARIANTS[variant][0], if_exists) == ("nc", "append"):
            if_exists = shared.choice(["update", "append", "update"])
        job = Job(variant, zarr_format, if_exists, OURS, in_bucket, over_http, describes, icechunk)
        more, later = Random(f"more {seed}"), None
        if in_bucket and more.random() < 0.4 and (if_exists, before) != ("fail", "a store"):
            kinds, job = ["stalled write"], replace(job, over_http=False, describes=False)
        alike = job.suffix == "nc" and if_exists != "append" and not (job.describes or icechunk)
        if alike and variant == "uncompressed":
            job = replace(job, references=shared.choice(["json", "parquet"]), zarr_format=2)
        is_varied = seed // len(KINDS) % 5 == 0 or if_exists == "update"
        if is_varied and job.suffix == "nc" and not job.references:
            job = replace(job, shape=shared.choice(list(SHAPES)))
        job = replace(job, skips=seed // len(KINDS) % 7 == 5)
        # Only a job that finds nothing, or a small job's leftovers, can build its store aside.
        is_new = before != "a store" and not (in_bucket or icechunk or job.references)
        job = replace(job, small=is_new and Random(f"small {seed // len(KINDS)}").random() < 0.5)
        modes = ["fail", "replace", "resume" if job.references else "append", "resume"]
        if kinds == ["stalled write"]:
            mode = more.choice(["replace", *modes[1:]])
            sources = more.choice([OURS, THEIRS, OLD if mode == "replace" else THEIRS])
            later = replace(job, if_exists=mode, sources=sources)
        rival = replace(
            job,
            if_exists=own.choice([if_exists, if_exists, *modes]),
            sources=own.choice([OURS, THEIRS, THEIRS]),
            small=job.small != (is_new and more.random() < 0.3),
        )
        rival = rival if "two jobs" in kinds else None
        return cls(seed, job, before, tuple(kinds), rival, own.random() < 0.6, later)


@dataclass(frozen=True)
class Outcome:
    schedule: Schedule
    struck: frozenset[Kind]
    result: str
    failure: str = ""


def play(site, seed, show=lambda line: None):
    game = Game(site, Schedule.of(seed))
    try:
        result, failure = game.play(), ""
    except Exception as error:
        result = {Wrong: "WRONG STORE", Hang: "HANG"}.get(type(error), "FAILED")
        failure = "".join(traceback.format_exception(error))
    for line in game.trace:
        show(line)
    return Outcome(game.schedule, frozenset(game.struck), result, failure)


class Game:
    def __init__(self, site, schedule):
        self.site, self.schedule, self.job = site, schedule, schedule.job
        self.random, self.struck, self.trace = Random(f"play {schedule.seed}"), set(), []
        old = self.job.finds
        self.old = old if schedule.before == "a store" else None
        self.swapped, self.reported = self.random.choice(OURS), []
        self.rebuilt, self.late = [], Late(self.random)

    def play(self):
        saved, calls = self._start()
        self.site.reset(self.job, saved)
        jobs = self.random.sample(
            both := list(filter(None, (self.job, self.schedule.rival))), len(both)
        )
        errors = self._run(jobs, [self.aim(kind, calls) for kind in self.schedule.kinds])
        held = self._judge(jobs, errors)
        if self.schedule.later:
            self._overtake(self.schedule.later, calls["kill"])
            errors = []
        for job, error in zip(jobs, errors, strict=False):
            if error is not None and not (job.if_exists == "fail" and self.old):
                if "kill" in self.struck and self.random.random() < 0.3:
                    self._run([self._continuing(job)], [self.aim("kill", calls)])
                    self._holding()
                self._rerun(job)
                break
        if held is None:
            return "no store"
        return "old" if held == self.old else "new"

    def _overtake(self, job, calls):
        """The stalled write arrives during another job or after it, and must do no harm."""
        self.late.release_within(calls)
        (error,) = self._run([job])
        before = self._holding()
        self.trace += self.late.arrive()
        held = self._holding()
        if error is not None:
            self._rerun(job)
        elif held != before or not _has(held, job.sources):
            raise Wrong(f"a later job reported success, and the target holds {held}")
        else:
            self._verify()

    def _start(self):
        """Returns what the target holds at first, and the job's calls when nothing goes wrong."""
        site, job, before = self.site, self.job, self.schedule.before

        def once(key, make):
            if key not in site.memo:
                site.memo[key] = make()
            return site.memo[key]

        def unharmed(job, saved, faults=()):
            site.reset(job, saved)
            world = World(Random(0), Faults(site, Random(0), faults))
            world.spawn(Process(), lambda: job.run(site))
            world.run()
            return site.place(job).save(), world.faults.seen

        saved, fresh = {}, replace(job, if_exists="fail")
        if before == "a store":
            first = replace(fresh, sources=self.old, over_http=False, describes=False)
            saved, _ = once((first, "nothing"), lambda: unharmed(first, {}))
        elif before == "an unfinished job":
            _, calls = once((fresh, "nothing"), lambda: unharmed(fresh, {}))
            kill = Fault("kill", range(at := calls["kill"] * 2 // 5, at + 1))
            saved, _ = once((fresh, kill), lambda: unharmed(fresh, {}, [kill]))
        return saved, once((job, before), lambda: unharmed(job, saved))[1]

    def aim(self, kind, calls):
        first = self.random.randrange(max(calls[kind], 1))
        lasts = kind in ("cut download", "stalled download", "failed write")
        length = 10**9 if kind == "full disk" else self.random.choice([1, 1, 2, 9]) if lasts else 1
        return Fault(kind, range(first, first + length))

    def _run(self, jobs, faults=()):
        """Runs the jobs, and returns each one's error or None."""
        site, random, kinds = self.site, self.random, {fault.kind for fault in faults}

        site.serve()

        def swap():
            site.put_source(self.swapped, SWAPPED[self.swapped], self.job)

        retries = kinds & {"killed worker", "duplicated tasks"} or (kinds and random.random() < 0.3)
        struck = Faults(site, random, faults, swap, self.late)
        world = World(random, struck, turns(random), self.schedule.exchanges)

        def run(job):
            self.reported.append((job, job.run(site, 3 if retries else 1)))

        workers = [world.spawn(Process(), functools.partial(run, job)) for job in jobs]
        try:
            world.run()
        finally:
            self.struck |= world.faults.struck
            self.trace += [f"== {jobs} with {list(faults)}", *world.faults.trace]
            self.trace += [f"== ended with {worker.error!r}" for worker in workers]
        for worker in workers:
            if not isinstance(worker.error, BeamIOError | Killed | None):
                raise worker.error
        return [worker.error for worker in workers]

    def _stores(self):
        """Lists every store that the jobs could make, if they ran in turn in any order."""
        jobs = [job for job in (self.job, self.schedule.rival, self.schedule.later) if job]
        found = {self.old}
        for job in jobs * len(jobs):
            for held, new in itertools.product(list(found), self._versions(job)):
                if held is None or job.if_exists == "replace":
                    found.add(new)
                elif job.if_exists == "update":
                    found.add(updated(held, new))
                elif job.if_exists == "append":
                    both = held + tuple(name for name in new if name not in held)
                    found.add(tuple(sorted(both)) if job.shape == "gaps" else both)
        return sorted(found - {None})

    def _versions(self, job):
        """Lists the job's sources as they were, and lastly as they are."""
        swapped = tuple(SWAPPED[name] if name == self.swapped else name for name in job.sources)
        return [job.sources, swapped] if "swapped source" in self.struck else [job.sources]

    def _judge_history(self):
        """Every snapshot is a whole store, no job has two, and none that was reported is lost."""
        target, held = self.site.place(self.job).target, {}
        stores = self._stores() + self.rebuilt
        for commit in (commits := repository.history(target)):
            objects = repository.objects(target, commit.id)
            held[commit.id] = self.site.judge.holding(objects, self.job, stores)
        if len({commit.metadata["beam_io"]["job"] for commit in commits}) < len(commits):
            raise Wrong("a job has committed twice")
        if None in held.values() or (self.old and [*held.values()][-1:] != [self.old]):
            raise Wrong(f"the snapshots hold {list(held.values())}")
        for job, result in self.reported:
            if not any(_has(held.get(result.snapshot), own) for own in self._versions(job)):
                raise Wrong(f"a snapshot that was reported holds {held.get(result.snapshot)}")

    def _holding(self, stores=None):
        if self.job.icechunk:
            self._judge_history()
        objects = self.site.objects(self.job)
        return self.site.judge.holding(objects, self.job, stores or self._stores())

    def _judge(self, jobs, errors):
        held = self._holding()
        # A replace has a moment with no store where there is no exchange, or the exchange fails.
        seamless = self.schedule.exchanges and not self.job.in_bucket
        seamless = seamless and not self.struck & {"failed write", "full disk"}
        seamless = seamless or self.job.references == "json"
        # So has an append that swaps the gene metrics of a Zarr 2 store.
        closes = self.job.options.get("qc") and self.job.zarr_format == 2
        gaps = {"replace": not seamless, "append": closes}
        if held is None and self.old and not any(gaps.get(job.if_exists) for job in jobs):
            raise Wrong("the old store is gone")
        if not any(errors):
            if not any(_has(held, sources) for job in jobs for sources in self._versions(job)):
                raise Wrong(f"success was reported, and the target holds {held}")
            self._verify()
        elif self.struck == {"duplicated tasks"} and not (
            self.old and self.job.if_exists == "fail"
        ):
            raise errors[0]
        return held

    def _continuing(self, job):
        if job.if_exists == "fail" or (job.if_exists == "replace" and self.random.random() < 0.5):
            return replace(job, if_exists="resume")
        return job

    def _rerun(self, job):
        """Follows the messages: it continues, or starts over if the target has other work."""
        (error,) = self._run([again := self._continuing(job)])
        stores = self._stores()
        foreign = self.schedule.rival or self.schedule.later or "swapped source" in self.struck
        # A replace that died before it claimed the target has left nothing to resume.
        foreign = foreign or (again != job and self.old and self._holding() == self.old)
        if foreign and isinstance(error, TargetConflict | SchemaConflict):
            (error,) = self._run([replace(job, if_exists="replace")])
            stores = self.rebuilt = self._versions(job)[-1:]
        if error is not None:
            raise AssertionError("a rerun did not finish the store") from error
        if not _has(held := self._holding(stores), self._versions(job)[-1]):
            raise Wrong(f"after a rerun, the target holds {held}")
        self._verify()

    def _verify(self):
        place = self.site.place(self.job)
        world = World(self.random, Faults(self.site, self.random))
        verdicts = []
        location = Location.of(place.url(self.job.store), place.options)
        worker = world.spawn(Process(), lambda: verdicts.append(verify(location)))
        world.run()
        if worker.error or not verdicts[0].ok:
            raise AssertionError(
                f"the finished store does not verify: {verdicts}"
            ) from worker.error


def _has(held, sources):
    return held is not None and set(sources) <= set(held)
