"""The default memory budget holds however many bundles a runner starts at once."""

import contextlib
import queue
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

import beam_io
from beam_io.storage import machine, memory_turns
from beam_io.text import GiB
from beam_io.transforms.steps import only
from tests.support import climate, serial

pytestmark = pytest.mark.timeout(30)


class Crowd:
    """Threads that each say whether they got in or must wait, and stay until they are let go."""

    def __init__(self, monkeypatch):
        self._said, self._leave = queue.SimpleQueue(), threading.Event()
        self._pool, self._futures = ThreadPoolExecutor(8), []
        clock = SimpleNamespace(sleep=lambda _: self._stay("waits"))
        monkeypatch.setattr(memory_turns, "time", clock)

    def _stay(self, word):
        if not self._leave.is_set():
            self._said.put(word)
            self._leave.wait()

    def send(self, context):
        def enter():
            with context:
                self._stay("works")

        self._futures.append(self._pool.submit(enter))
        return self._said.get()

    def close(self):
        self._leave.set()
        for future in self._futures:
            future.result()
        self._pool.shutdown()


@pytest.fixture
def crowd(monkeypatch):
    """A crowd on a machine with room for 1 GiB of work, which is two small jobs' processes."""
    monkeypatch.setattr(machine, "memory_limit", lambda: 2 * GiB - GiB // 8)
    with contextlib.closing(Crowd(monkeypatch)) as threads:
        yield threads


def prepared(transform, folder):
    opened = serial.Pipeline().create(list(map(str, climate.series(folder)))) | beam_io.OpenNetCDF()
    return (opened | transform).pipeline.steps


@pytest.mark.parametrize(("budget", "third"), [(None, "waits"), ("1GiB", "works")])
@pytest.mark.parametrize("writes", [True, False])
def test_only_the_default_budget_limits_threads(tmp_path, target, crowd, writes, budget, third):
    transform = (
        beam_io.WriteToZarr(target, max_memory=budget)
        if writes
        else beam_io.Rechunk({"time": 2}, max_memory=budget)
    )
    job = only(list(prepared(transform, tmp_path)["SharePlan"].job))
    assert [crowd.send(job.working_on([])) for _ in range(3)] == ["works", "works", third]


def test_jobs_of_different_sizes_share_the_machine(crowd):
    sizes = [GiB // 2, GiB // 4, GiB // 4, 1]
    assert [crowd.send(memory_turns.reserved(size)) for size in sizes] == [*["works"] * 3, "waits"]


def test_a_batch_never_waits_for_nobody_or_for_itself(crowd):
    @contextlib.contextmanager
    def nested():
        with memory_turns.reserved(3 * GiB), memory_turns.reserved(3 * GiB):
            yield

    assert crowd.send(nested()) == "works"


def test_a_step_that_beam_abandons_gives_its_slot_up(tmp_path, crowd):
    steps = prepared(beam_io.Rechunk({"time": 2}), tmp_path)
    run, jobs = steps["SecondPass"], list(steps["SharePlan"].job)
    dofn = run._step.dofn
    dofn.start_bundle()
    next(suspended := dofn.process(next(iter(run._elements)), jobs))
    dofn.teardown()
    assert crowd.send(memory_turns.reserved(GiB)) == "works"
    suspended.close()


@pytest.mark.slow
def test_another_process_holds_its_slot_until_it_dies(crowd):
    script = "from beam_io.storage.memory_turns import *\n"
    script += f"with reserved({GiB}): print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as other:
        other.stdout.readline()
        assert crowd.send(memory_turns.reserved(1)) == "waits"
        other.kill()
    crowd.close()
