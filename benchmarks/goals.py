"""The targets that the benchmarks aim at, and which of them a run has missed."""

from collections.abc import Iterator
from typing import Any

from benchmarks import cells, reporting
from benchmarks.jobs import JOBS
from benchmarks.turns import BARE, IMPORTS, OURS, fastest

# These are upper limits, in seconds, bytes or as a ratio.
OVER_BARE = 1.3
MEMORY = 1.5e9
ATLAS_MEMORY = 2e9
OVERHEADS = {"start-up": 0.5, "pipeline": 1.15, "icechunk": 1.2}
SCALING = {"seconds": 10, "memory": 1.25}
CATALOGUE_SCALING = {"seconds": 12}
NETWORK = {"downloads": 1.3, "latency": 2}
BUCKET_PROCESSOR = 1.4
PLANNING = {"files": {"planner_seconds": 15}, "million": {"memory": 2e9}}


def lead(tools: dict[str, Any]) -> float:
    """Returns how many times as fast as the fastest peer beam-io was."""
    return tools[fastest(tools)]["seconds"] / tools[OURS]["seconds"]


def over_bare(tools: dict[str, Any]) -> float | None:
    """Returns beam-io's time over that of the bare script plus our imports, if there is one."""
    if BARE not in tools:
        return None
    return tools[OURS]["seconds"] / (tools[BARE]["seconds"] + tools[IMPORTS]["seconds"])


def verdict(name: str, tools: dict[str, Any]) -> str:
    """Says whether a job met its targets. One that is close to its bare script needs no lead."""
    if tools[OURS]["memory"] > MEMORY:
        return "missed in memory"
    if lead(tools) >= JOBS[name].goal:
        return "met"
    return "near bare" if (ratio := over_bare(tools)) and ratio <= OVER_BARE else "missed"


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
    elif part == "buckets" and "peer" in found:
        own = found["near"]
        yield "processor time", own["processor"] / found["disk"]["processor"], BUCKET_PROCESSOR
        goal = JOBS[name].goal
        yield "a share of the peer's time", own["seconds"] / found["peer"]["seconds"], 1 / goal
    elif part == "clusters":
        downloaded = found.get("measured", found["downloaded"])
        yield "downloads", downloaded / found["sources"], NETWORK["downloads"]
    elif part == "loader":
        yield "time for a cell", found["annbatch"] / found[OURS], 1 / cells.LOADER_GOAL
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
        if part in ("jobs", "shapes") and verdict(name, found).startswith("missed"):
            figures = f"{lead(found):.2f}x in {found[OURS]['memory'] / 1e9:.2f} GB"
            yield f"Missed: {name} has a lead of {figures}, and the target is {JOBS[name].goal:g}x."
        for what, figure, limit in _limits(part, name, found):
            if figure > limit:
                yield f"Missed: {name} has {what} {figure:.3g}, and the target is {limit:.3g}."
