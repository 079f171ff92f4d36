"""Every job that is timed beside a peer, with the lead that it aims at."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from benchmarks import cells, references, speed
from benchmarks.everyday import jobs as everyday
from benchmarks.turns import Effort


class Comparison(NamedTuple):
    run: Callable[[Effort], dict[str, Any]]
    goal: float
    """The least lead over the fastest peer."""


JOBS = {
    **{n: Comparison(partial(speed.compare, n), job.goal) for n, job in speed.JOBS.items()},
    "references": Comparison(references.compare, references.GOAL),
    **{n: Comparison(partial(cells.compare, n), goal) for n, goal in cells.GOALS.items()},
    **{
        n: Comparison(partial(everyday.compare, n, job), job.goal)
        for n, job in everyday.JOBS.items()
    },
}
