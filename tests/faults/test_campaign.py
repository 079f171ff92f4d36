"""A slice of the fault campaign, proof that it can fail, and the faults that it has found."""

import copy
import itertools
from random import Random

import pytest

from beam_io.engine.layout import ArrayGroup
from beam_io.errors import StorageCheckFailed
from beam_io.storage import checks, conditional, folder, marks
from beam_io.storage.folder.aside import AsideFolder
from beam_io.storage.location import Location
from beam_io.targets.icechunk import transaction
from beam_io.targets.zarr import commit, small_store
from tests.faults.faults import SWITCH, Fault, Faults, Late
from tests.faults.jobs import OURS, Job
from tests.faults.schedule import KINDS, Game, Schedule, play
from tests.faults.site import Site
from tests.faults.workers import Process, World
from tests.support import serial

SLICES = {
    "disk": [*range(20, 30), *range(40, 50), *range(60, 70)],
    "bucket": [*range(880, 890), *range(940, 950), *range(1070, 1080), 4916, 85],
}
ICECHUNK_SLICE = (390, 391, 392, 397, 839, 1116)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("faults").resolve()) as made:
        yield made


def seeds(kind, if_exists, before, icechunk=False, shape="series", small=False):
    """Gives the seeds of cheap schedules that have that fault alone."""
    for schedule in map(Schedule.of, range(KINDS.index(kind), 10_000, len(KINDS))):
        job = schedule.job
        cheap = job.suffix == "nc" and not (job.in_bucket or job.over_http or job.references)
        cheap = cheap and not job.skips
        if (
            cheap
            and (job.icechunk, job.shape, job.small) == (icechunk, shape, small)
            and (schedule.kinds, job.if_exists, schedule.before)
            == (
                (kind,),
                if_exists,
                before,
            )
        ):
            yield schedule.seed


@pytest.mark.parametrize(
    "place", ["disk", pytest.param("bucket", marks=[pytest.mark.slow, pytest.mark.timeout(600)])]
)
def test_a_slice_of_the_campaign(site, place):
    outcomes = [play(site, seed) for seed in SLICES[place]]
    assert {outcome.schedule.job.in_bucket for outcome in outcomes} == {place == "bucket"}
    for outcome in outcomes:
        assert not outcome.failure, f"make faults SEEDS={outcome.schedule.seed}\n{outcome.failure}"
    assert {kind for outcome in outcomes for kind in outcome.struck} >= set(KINDS)
    assert any("stalled write" in outcome.struck for outcome in outcomes) == (place == "bucket")
    assert {outcome.result for outcome in outcomes} >= {"old", "new", "no store"}


@pytest.mark.slow
@pytest.mark.parametrize("form", ["json", "parquet"])
def test_a_slice_of_the_campaign_on_references(site, form):
    schedules = (s for s in map(Schedule.of, range(10_000)) if s.job.references == form)
    chosen = (s for s in schedules if s.job.if_exists == "replace" and not s.job.in_bucket)
    outcomes = [play(site, schedule.seed) for schedule in itertools.islice(chosen, 7)]
    for outcome in outcomes:
        assert not outcome.failure, f"make faults SEEDS={outcome.schedule.seed}\n{outcome.failure}"
    assert "new" in {outcome.result for outcome in outcomes}


@pytest.mark.slow
def test_the_campaign_catches_a_write_with_no_precondition(site, monkeypatch):
    stalling = (s for s in map(Schedule.of, range(10_000)) if s.later and s.job.suffix == "nc")
    pair = "append", "replace"
    seed = next(s.seed for s in stalling if (s.job.if_exists, s.later.if_exists) == pair)

    def stalling_from_the_end(back):
        def aim(_, kind, calls):
            return Fault(kind, range(calls[kind] - back, calls[kind] - back + 1))

        monkeypatch.setattr(Game, "aim", aim)
        return play(site, seed)

    monkeypatch.setattr(Late, "release_within", lambda *_: None)
    with monkeypatch.context() as patch:
        patch.setattr(site, "memo", {})
        patch.setattr(conditional, "BY_BACKEND", {})
        patch.setattr(checks, "needed_marks", lambda _: marks.Marked())
        assert any(stalling_from_the_end(n).result == "WRONG STORE" for n in range(1, 20))


@pytest.mark.slow
def test_a_small_store_survives_faults_and_the_campaign_catches_one_published_unfinished(
    site, monkeypatch
):
    def plays(kind):
        found = seeds(kind, "fail", "nothing", small=True)
        return (play(site, s) for s in found if Schedule.of(s).job.variant != "two passes")

    for kind in ("kill", "killed worker", "duplicated tasks", "failed write", "two jobs"):
        outcomes = list(itertools.islice(plays(kind), 5))  # Not every schedule's fault strikes.
        assert not any(outcome.failure for outcome in outcomes), outcomes
        assert any(kind in outcome.struck for outcome in outcomes)
    real = AsideFolder.put
    monkeypatch.setattr(small_store, "check_complete", lambda *_: None)
    monkeypatch.setattr(AsideFolder, "put", lambda *args: args[1] == "tas/1.0.0" or real(*args))
    assert any(o.result == "WRONG STORE" for o in itertools.islice(plays("duplicated tasks"), 9))


def test_a_slice_of_the_campaign_on_icechunk(site):
    outcomes = [play(site, seed) for seed in ICECHUNK_SLICE]
    for outcome in outcomes:
        assert outcome.schedule.job.icechunk
        assert not outcome.failure, f"make faults SEEDS={outcome.schedule.seed}\n{outcome.failure}"
    assert {kind for outcome in outcomes for kind in outcome.struck} >= {"kill", "two jobs"}
    # The last seed's fault meets other files in icechunk 1, and leaves no store.
    assert {outcome.result for outcome in outcomes[:-1]} == {"old", "new"}
    assert outcomes[-1].result in ("new", "no store")


@pytest.mark.slow
def test_an_update_survives_faults_and_the_campaign_catches_one_that_keeps_nothing(
    site, monkeypatch
):
    for kind in ("kill", "two jobs"):
        for seed in seeds(kind, "update", "a store", True):
            outcome = play(site, seed)
            assert not outcome.failure, f"make faults SEEDS={seed}\n{outcome.failure}"
            if kind in outcome.struck:
                break
    monkeypatch.setattr(ArrayGroup, "kept", lambda *_: [])
    assert (
        play(site, next(seeds("duplicated tasks", "update", "a store", True))).result
        == "WRONG STORE"
    )


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["gaps", "ensemble"])
@pytest.mark.parametrize(("if_exists", "icechunk"), [("append", False), ("update", True)])
def test_a_growing_archive_survives_faults(site, shape, if_exists, icechunk):
    for kind in ("kill", "two jobs", "duplicated tasks"):
        outcome = play(site, seed := next(seeds(kind, if_exists, "a store", icechunk, shape)))
        assert not outcome.failure, f"make faults SEEDS={seed}\n{outcome.failure}"
    assert outcome.result == "new"


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["nc", "h5ad"])
def test_no_fault_changes_which_files_are_skipped(site, suffix):
    jobs = (Schedule.of(seed) for seed in range(0, 10_000, len(KINDS)))
    first = next(s.seed for s in jobs if s.job.skips and s.job.suffix == suffix)
    outcomes = [play(site, seed) for seed in range(first, first + len(KINDS))]
    for outcome in outcomes:
        assert not outcome.failure, f"make faults SEEDS={outcome.schedule.seed}\n{outcome.failure}"
    assert "new" in {outcome.result for outcome in outcomes}


@pytest.mark.slow
def test_the_campaign_catches_an_icechunk_commit_that_checks_nothing(site, monkeypatch):
    monkeypatch.setattr(transaction, "check_complete", lambda *_: None)
    outcomes = (play(site, seed) for seed in seeds("lost write", "replace", "a store", True))
    assert next(outcome for outcome in outcomes if outcome.failure).result == "WRONG STORE"


def test_the_campaign_catches_a_commit_that_checks_nothing_and_the_seed_replays_it(
    site, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr(commit, "check_complete", lambda *_: None)
        outcomes = (play(site, seed) for seed in seeds("lost write", "fail", "nothing"))
        caught = next(outcome for outcome in outcomes if outcome.failure)
        assert caught.result == "WRONG STORE"
        assert play(site, caught.schedule.seed) == caught
    assert not play(site, caught.schedule.seed).failure


def test_the_campaign_catches_a_commit_that_never_returns(site, monkeypatch):
    def forever(location, *_):
        while True:
            folder.open_folder(location).get("zarr.json")

    seed = next(seeds("duplicated tasks", "fail", "nothing"))
    assert not play(site, seed).failure
    monkeypatch.setattr("tests.faults.faults.MOST_CALLS", 2000)
    monkeypatch.setattr(commit, "publish", forever)
    assert play(site, seed).result == "HANG"


def test_a_try_of_prepare_that_stalls_anywhere_spares_the_store(site):
    """The runner gives up on that try, which wakes when the job has gone as far as it can."""
    job = Job("blocks", 3, "replace", OURS, False, False, False)

    def run():
        results = job.graph(site, serial.Pipeline())
        steps = results.pipeline.steps
        steps["Answer"].once()
        world.spawn(Process(), copy.copy(steps["Prepare"]).again)
        world.pass_turn()
        list(results)

    for calls in itertools.count(0, 3):
        site.reset(job, {})
        world = World(Random(0), Faults(site, Random(0)), [calls])
        worker = world.spawn(Process(), run)
        world.run()
        assert worker.error is None, calls
        assert site.judge.holding(site.objects(job), job, [OURS]) == OURS, calls
        if world.faults.trace.count(SWITCH) == 1:  # The try ended within its turn.
            break
    assert calls > 10


def test_a_folder_for_writing_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StorageCheckFailed, match="file/work cannot be written"):
        folder.open_folder(Location.of(tmp_path / "file")).let_write("work")
