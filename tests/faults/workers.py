"""Workers that take turns as a seed dictates, and a runner that splits, retries and duplicates."""

import contextlib
import math
import pickle
import threading
from concurrent.futures import Future
from dataclasses import dataclass

from tests.support import serial

HANG_SECONDS = 60
_own = threading.local()


class Killed(BaseException):
    """Raised by every storage call of a dead process, so its `finally` blocks change nothing."""


class Hang(Exception):
    pass


@dataclass
class Process:
    """A job's launcher, or one attempt at a bundle, which dies with its job."""

    job: "Process | None" = None
    killed: bool = False

    @property
    def dead(self):
        return self.killed or (self.job is not None and self.job.killed)


def current():
    """Returns the worker that this thread is, or None in a server's or the judge's thread."""
    return getattr(_own, "worker", None)


def outside(work):
    """Lets the campaign itself act in a worker's thread, where no fault strikes it."""
    worker, _own.worker = current(), None
    try:
        return work()
    finally:
        _own.worker = worker


class Worker:
    def __init__(self, world, process, work):
        self.world, self.process, self.error = world, process, None
        self.turn = threading.Semaphore(0)
        threading.Thread(target=self._run, args=(work,), daemon=True).start()

    def _run(self, work):
        self.turn.acquire()
        _own.worker = self
        try:
            work()
        except BaseException as error:
            self.error = error
        _own.worker = None
        self.world.leave(self)


def turns(random):
    """Draws the lengths of turns. Short ones interleave workers, and long ones stall them."""
    while True:
        yield random.randint(1, random.choice([10, 100, 500, 100_000]))


class World:
    """One worker runs at a time, for as many steps as the next of `turns` says."""

    def __init__(self, random, faults, turns=(), exchanges=True):
        self.random, self.faults, self.exchanges = random, faults, exchanges
        self._turns, self._steps_left = iter(turns), None
        self._live, self._ended, self.hang = [], threading.Semaphore(0), None

    def spawn(self, process, work):
        self._live.append(worker := Worker(self, process, work))
        return worker

    def run(self):
        self._live[0].turn.release()
        if not self._ended.acquire(timeout=HANG_SECONDS):
            for worker in self._live:
                worker.process.killed = True
            self.hang = Hang(f"not done after {HANG_SECONDS} s")
        if self.hang:
            raise self.hang

    def step(self):
        if len(self._live) > 1:
            if self._steps_left is None:
                self._steps_left = next(self._turns, math.inf)
            self._steps_left -= 1
            if self._steps_left < 0:
                self.pass_turn()

    def pass_turn(self):
        me, self._steps_left = current(), None
        if len(self._live) > 1:
            self.faults.switched()
            self.random.choice([other for other in self._live if other is not me]).turn.release()
            me.turn.acquire()

    def leave(self, worker):
        self._live.remove(worker)
        self._steps_left = None
        (self.random.choice(self._live).turn if self._live else self._ended).release()


class Deferred(Future):
    """Stands for a pool's thread. It runs at once, or as late as it can, in its worker's turn."""

    def __init__(self, work):
        super().__init__()
        self._work = work
        if current().world.random.random() < 0.5:
            self.run()

    def run(self):
        work, self._work = self._work, None
        if work is not None and self.set_running_or_notify_cancel():
            try:
                self.set_result(work())
            except Exception as error:
                self.set_exception(error)

    def result(self, timeout=None):
        self.run()
        return super().result(0)


class Pipeline(serial.Pipeline):
    """Like a real runner, it keeps the outputs of one attempt, and may let another run on."""

    def __init__(self, tries):
        super().__init__()
        self._tries = tries

    def bundles(self, attempt, elements):
        world, pickles = current().world, list(map(pickle.dumps, elements))
        world.random.shuffle(pickles)
        count = min(world.random.choice([1, 1, 2]), len(pickles))
        return [self._bundle(world, attempt, pickles[i::count]) for i in range(count)]

    def _bundle(self, world, attempt, pickles):
        def work():
            return attempt(map(pickle.loads, pickles))

        def twin():
            work()

        worker = current()
        job = worker.process
        if world.faults.duplicates():
            world.spawn(Process(job), twin)
            world.pass_turn()
        for left in reversed(range(self._tries)):
            world.step()
            worker.process = Process(job)
            try:
                with contextlib.suppress(*(Exception, Killed) if left and not job.dead else ()):
                    return work()
            finally:
                worker.process = job
        raise AssertionError("the last try returns or raises")
