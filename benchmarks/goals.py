"""The targets that the benchmarks aim at, and which of them a run has missed."""

from collections.abc import Iterator
from typing import Any

from benchmarks import cells, references, reporting
from benchmarks.everyday import jobs as everyday
from benchmarks.speed import JOBS, OURS, fastest

# The least lead over the fastest peer, by job.
LEADS = cells.GOALS | {"references": references.GOAL}
LEADS |= {name: job.goal for name, job in (JOBS | everyday.JOBS).items()}

# All others are upper limits, in seconds, bytes or as a ratio.
MEMORY = 1.5e9
ATLAS_MEMORY = 2e9
OVERHEADS = {"start-up": 0.5, "pipeline": 1.15, "icechunk": 1.2}
SCALING = {"seconds": 10, "memory": 1.25}
CATALOGUE_SCALING = {"seconds": 12}
NETWORK = {"downloads": 1.3, "latency": 2}
PLANNING = {"files": {"planner_seconds": 15}, "million": {"memory": 2e9}}


def lead(name: str, tools: dict[str, Any]) -> float:
    """Returns how many times as fast as the fastest peer beam-io was."""
    ours, theirs = tools[OURS], tools[fastest(tools)]
    if name == "loader":
        return ours["cells_per_second"] / theirs["cells_per_second"]
    return theirs["seconds"] / ours["seconds"]


def overhead(name: str, runs: list[dict[str, Any]]) -> float:
    """Returns the seconds that start-up adds, and for the other jobs the ratio of their times."""
    base, own = (run["seconds"] for run in runs)
    return own - base if name == "start-up" else own / base


def _limits(part: str, name: str, found: Any) -> Iterator[tuple[str, float, float]]:
    """Yields what was measured of one job, its figure and its upper limit."""
    if part == "overheads":
        yield "overhead", overhead(name, found), OVERHEADS[name]
    elif part == "scaling":
        for key, limit in (CATALOGUE_SCALING if name == "catalogue" else SCALING).items():
            yield f"growth in {key}", found["10"][key] / found["1"][key], limit
    elif part == "network":
        over, under = ("downloaded", "sources") if name == "downloads" else ("with", "without")
        yield "ratio", found[over] / found[under], NETWORK[name]
    elif name in LEADS and name != "loader":
        yield "memory", found[OURS]["memory"], MEMORY
    else:
        limits: dict[str, Any] = {
            "planning": PLANNING.get(name, {}),
            "atlas": {"memory": ATLAS_MEMORY},
            "reports": reporting.GOALS,
        }
        yield from ((key, found[key], limit) for key, limit in limits.get(part, {}).items())


def missed(part: str, results: dict[str, Any]) -> Iterator[str]:
    """Yields a line for each target of this part that the results miss."""
    for name, found in results.items():
        if name in LEADS and part != "scaling" and (figure := lead(name, found)) < LEADS[name]:
            yield f"Missed: {name} has a lead of {figure:.2f}x, and the target is {LEADS[name]:g}x."
        for what, figure, limit in _limits(part, name, found):
            if figure > limit:
                yield f"Missed: {name} has {what} {figure:.3g}, and the target is {limit:.3g}."
