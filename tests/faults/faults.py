"""What each fault does to the storage call that it strikes."""

import collections
import contextlib
import errno
import os
from dataclasses import dataclass
from typing import Literal

from tests.faults.workers import HANG_SECONDS, Hang, Killed, current

Kind = Literal[
    "kill",
    "killed worker",
    "duplicated tasks",
    "swapped source",
    "cut download",
    "stalled download",
    "failed write",
    "lost write",
    "full disk",
    "two jobs",
    "stalled write",
]
MOST_CALLS = 50_000
SWITCH = "-- another worker's turn"
_OPEN_TO = {
    "kill": lambda call: call.place != "source",
    "killed worker": lambda call: call.place != "source",
    "swapped source": lambda call: call.place in ("source", "download"),
    "cut download": lambda call: call.place == "download",
    "stalled download": lambda call: call.place == "download",
    # The only writes to a source are the campaign's own, as it swaps one.
    "failed write": lambda call: call.effect != "read" and call.place != "source",
    "lost write": lambda call: call.effect == "publish" and call.place != "staging",
    "stalled write": lambda call: call.effect != "read" and call.lasting,
    "full disk": lambda call: call.effect == "allocate" and call.place != "source",
}


@dataclass(frozen=True)
class Fault:
    kind: Kind
    at: range = range(0)
    """Which of the calls that are open to this kind it strikes."""


class Late:
    """Requests that a bucket gets long after they were sent."""

    def __init__(self, random):
        self._random, self._calls, self._due = random, [], None

    def hold(self, call):
        self._calls.append(call)

    def release_within(self, calls):
        """Lets the late requests arrive at one of the next so many requests, or after all."""
        self._due = self._random.randrange(2 * calls)

    def tick(self):
        if self._due is not None:
            self._due -= 1
        return self.arrive() if self._due == -1 else []

    def arrive(self):
        calls, self._calls = self._calls, []
        for call in calls:
            with contextlib.suppress(OSError):
                call.make()
        return [f"{call.name} {call.path}  <-- arrives late" for call in calls]


class Faults:
    """The faults of one run. With none, it counts the calls that each kind could strike."""

    def __init__(self, site, random, faults=(), swap=None, late=None):
        """`late` holds the requests that are still on their way, also those of earlier runs."""
        self._site, self._random, self._swap = site, random, swap
        self._late = Late(random) if late is None else late
        self._faults = {fault.kind: fault.at for fault in faults}
        self.seen, self.struck, self.trace = collections.Counter(), set(), []

    def duplicates(self):
        if found := "duplicated tasks" in self._faults and self._random.random() < 0.3:
            self.struck.add("duplicated tasks")
        return found

    def switched(self):
        self.trace.append(SWITCH)
        self.struck |= {"two jobs"} & self._faults.keys()

    def call(self, call):
        worker = current()
        if call.place in ("target", "bucket"):
            worker.world.step()
        if worker.process.dead:
            raise Killed
        if len(self.trace) > MOST_CALLS:
            (worker.process.job or worker.process).killed = True
            worker.world.hang = Hang(f"more than {MOST_CALLS:,} storage calls")
            raise Killed
        if call.place == "bucket":
            self.trace += self._late.tick()
        self.trace.append(f"{call.name} {call.path}")
        if call.place == "download":
            self._site.serve()
        due = None
        for kind, is_open in _OPEN_TO.items():
            if is_open(call):
                due = kind if self.seen[kind] in self._faults.get(kind, ()) else due
                self.seen[kind] += 1
        if due is None:
            return call.make()
        self.struck.add(due)
        self.trace[-1] += f"  <-- {due}"
        return getattr(self, "_" + due.replace(" ", "_"))(call, worker.process)

    def _perhaps(self, call):
        """A call may take effect although its caller never hears so. A new file is left empty."""
        if call.effect != "read" and self._random.random() < 0.5:
            with contextlib.suppress(OSError):
                made = call.make()
                if call.name == "open":
                    os.close(made) if isinstance(made, int) else made.close()

    def _kill(self, call, process):
        self._killed_worker(call, process.job or process)

    def _killed_worker(self, call, process):
        self._perhaps(call)
        process.killed = True
        raise Killed

    def _swapped_source(self, call, _):
        self._swap()
        return call.make()

    def _cut_download(self, call, _):
        self._site.serve(cut=self._random.random())
        return call.make()

    def _stalled_download(self, call, _):
        when = self._random.choice(["stall", "stall_midway"])
        self._site.serve(timeout=0.01, **{when: 1.5 * HANG_SECONDS})
        return call.make()

    def _failed_write(self, call, _):
        self._perhaps(call)
        if call.place == "bucket":
            raise ConnectionResetError(errno.ECONNRESET, os.strerror(errno.ECONNRESET))
        raise OSError(errno.EIO, os.strerror(errno.EIO), call.path)

    def _stalled_write(self, call, process):
        """The sender gives up on the request and tries again, or its job is stopped."""
        self._late.hold(call)
        if self._random.random() < 0.3:
            raise TimeoutError(errno.ETIMEDOUT, os.strerror(errno.ETIMEDOUT))
        (process.job or process).killed = True
        raise Killed

    def _lost_write(self, call, _):
        """The storage agrees to the write, and keeps nothing."""
        if call.name == "link" and (self._site.root / call.path).exists():
            raise FileExistsError
        return {"done": True, "resource": {"generation": "1"}} if call.name == "copy" else None

    def _full_disk(self, call, _):
        if call.name == "open":
            self._perhaps(call)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), call.path)
