"""Writes the results into docs/performance.md, and draws its chart."""

import collections
import re
import statistics
from pathlib import Path
from typing import Any

from benchmarks import buckets, cells, clusters, goals
from benchmarks.jobs import JOBS
from benchmarks.turns import BARE, OURS, fastest, peers_of

DOCS = Path(__file__).parents[1] / "docs"


def _cell(result: dict[str, Any] | None) -> str:
    if result is None:
        return ""
    return result.get("stopped") or f"{result['seconds']:.1f} s, {result['memory'] / 1e9:.2f} GB"


def _table(*rows: list[str]) -> str:
    return "\n".join(
        f"| {' | '.join(row)} |" for row in (rows[0], ["---"] * len(rows[0]), *rows[1:])
    )


def _leads(found: dict[str, Any]) -> dict[str, float]:
    """Returns the lead of each job that was measured, in the order of `JOBS`."""
    return {name: goals.lead(found[name]) for name in JOBS if name in found}


def jobs(found: dict[str, Any]) -> str:
    leads = _leads(found)
    found = {name: found[name] for name in leads}
    rows = [
        [
            name,
            _cell(tools[OURS]),
            f"{fastest(tools)}: {_cell(tools[fastest(tools)])}",
            f"**{leads[name]:.2f}x**",
            f"{JOBS[name].goal:g}x, {goals.verdict(name, tools)}",
            f"{goals.over_bare(tools):.2f}x ({tools[BARE]['seconds']:.1f} s)"
            if BARE in tools
            else "",
        ]
        for name, tools in found.items()
    ]
    lowest = min(leads, key=leads.__getitem__)
    runs = " or ".join(map(str, sorted({tools[OURS]["runs"] for tools in found.values()})))
    return (
        _table(["Job", OURS, "Fastest peer", "Lead", "Target", "Over bare"], *rows)
        + f"\n\nThe median lead is {statistics.median(leads.values()):.2f}, and the lowest is "
        f"{leads[lowest]:.2f}, on {lowest}. Runs of each job: {runs}."
    )


def tools(found: dict[str, Any]) -> str:
    """Each peer's time over the fastest one's, for the jobs that have more than two peers."""
    found = {name: peers_of(own) for name, own in found.items() if len(peers_of(own)) > 2}

    def entry(peers: dict[str, Any], tool: str) -> str:
        if not (own := peers.get(tool)):
            return ""
        ratio = own["seconds"] / peers[fastest(peers)]["seconds"]
        return own["stopped"] or f"{ratio:.2f}x, {own['memory'] / 1e9:.1f} GB"

    names = dict.fromkeys(tool for peers in found.values() for tool in peers)
    rows = [[tool, *(entry(peers, tool) for peers in found.values())] for tool in names]
    return _table(["Tool", *found], *rows) if found else ""


def loader(found: dict[str, Any]) -> str:
    ours, theirs = (found["loader"][tool] for tool in (OURS, "annbatch"))
    return _table(
        ["On beam-io's store", "On annbatch's", "Ratio", "Target"],
        [
            *(f"{rate:,.0f} cells/s" for rate in (ours, theirs)),
            f"{ours / theirs:.2f}x",
            f"{cells.LOADER_GOAL:g}x",
        ],
    )


def scaling(jobs: dict[str, Any]) -> str:
    rows = [
        [
            name,
            _cell(r["1"]),
            _cell(r["10"]),
            *(f"{r['10'][key] / r['1'][key]:.2f}x" for key in ("seconds", "memory")),
        ]
        for name, r in jobs.items()
    ]
    time, memory = (f"(target {goals.SCALING[key]:g}x)" for key in ("seconds", "memory"))
    return _table(["Job", "Scale 1", "Scale 10", f"Time {time}", f"Memory {memory}"], *rows)


def network(found: dict[str, Any]) -> str:
    bytes_, seconds = found["downloads"], found["latency"]
    return _table(
        ["Measure", "Result", "Target"],
        [
            "blocks on two isolated workers: bytes downloaded over the sources' bytes",
            f"{bytes_['downloaded'] / bytes_['sources']:.2f}x",
            f"{goals.NETWORK['downloads']:g}x",
        ],
        [
            "daily with 50 ms added to every request, over daily without",
            f"{seconds['with'] / seconds['without']:.2f}x ({seconds['with']:.1f} s, "
            f"{seconds['without']:.1f} s)",
            f"{goals.NETWORK['latency']:g}x",
        ],
    )


def planning(found: dict[str, Any]) -> str:
    titles = {
        "files": "100,000 netCDF files",
        "million": "A million netCDF files",
        "era5": "ERA5, (31, 721, 1440) to (350640, 10, 10), for a 3.5 GB worker",
        "atlas": "100 million cells in 10,000 files",
    }
    rows = [
        [
            titles[name],
            f"{r['planner_seconds']:.1f} s",
            _cell(r),
            f"{r['tasks']:,}",
            f"{r['projected'] / 1e9:.2f} GB",
            f"{r['tile'] / 1e3:.0f} kB" if r["tile"] else "",
        ]
        for name, r in found.items()
    ]
    return _table(
        ["Plan", "Planning", "Whole process", "Tasks", "Projected per worker", "Scratch tile"],
        *rows,
    )


def atlas(found: dict[str, Any]) -> str:
    return _table(
        ["From", f"Time and memory (target {goals.ATLAS_MEMORY / 1e9:g} GB)"],
        *([name, _cell(r)] for name, r in found.items()),
    )


def growing(found: dict[str, Any]) -> str:
    rows = [[name, f"{r['stored']:,}", f"{r['listed']:,}", _cell(r)] for name, r in found.items()]
    return _table(["Job", "Files in the store", "Files listed", "Time and memory"], *rows)


def reports(found: dict[str, Any]) -> str:
    titles = {"files": "100,000 files", "atlas": "The atlas above, from 65 files"}
    rows = [[titles[name], _cell(r), f"{r['page'] / 1e6:.2f} MB"] for name, r in found.items()]
    return _table(["Store", "Time and memory (target 30 s, 1 GB)", "Page (target 10 MB)"], *rows)


def overheads(found: dict[str, Any]) -> str:
    rows = []
    for name, (title, against, unit) in {
        "start-up": ("Three tiny files", "importing Beam, xarray, zarr and h5py", " s more"),
        "pipeline": ("blocks as a Python pipeline", "the command", "x"),
        "icechunk": ("blocks into Icechunk", "plain Zarr", "x"),
    }.items():
        base, own = found[name]
        result = f"{goals.overhead(name, found[name]):.2f}{unit}"
        goal = f"{goals.OVERHEADS[name]:g}{unit}"
        rows.append([title, _cell(own), f"{against}: {base['seconds']:.1f} s", result, goal])
    return _table(["Job", "Time and memory", "Against", "Result", "Target"], *rows)


def _chart(leads: dict[str, float]) -> None:
    from matplotlib.figure import Figure

    names = sorted(leads, key=leads.__getitem__)
    figure = Figure(figsize=(8, 6.5), layout="constrained")
    axes = figure.subplots()
    axes.barh(names, [leads[name] for name in names], color="#0b6bcb")
    axes.scatter([JOBS[name].goal for name in names], names, c="#e8590c", marker="|", s=120)
    for name in names:
        axes.text(0.05, name, f"{leads[name]:.2f}", color="white", fontsize=8, va="center")
    axes.axvline(1, color="#9aa2ab", zorder=0)
    axes.set(xlabel="Times as fast as the fastest peer. A mark is the job's target", ymargin=0.01)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "performance.png", dpi=110)


def _measured_at(results: dict[str, Any], commits: dict[str, str]) -> str:
    """Names the commit of the figures, for each job if they come from runs on several."""
    found = collections.defaultdict(list)
    for name in results:
        found[f"commit `{commits[name]}`"].append(name)
    *others, usual = sorted(found, key=lambda commit: len(found[commit]))
    exceptions = (f", and at {commit} for {'; '.join(found[commit])}" for commit in others)
    return f"Measured at {usual}{''.join(exceptions)}."


def show(part: str, results: dict[str, Any]) -> None:
    print(_TABLES[part](results))


def publish(part: str, results: dict[str, Any], commits: dict[str, str]) -> None:
    """Rewrites the part's tables, and prints them with the targets that it misses."""
    page = DOCS / "performance.md"
    for name in (part, "tools") if part == "jobs" else (part,):
        if text := _TABLES[name](results):
            print(text := f"{text}\n\n{_measured_at(results, commits)}")
            old = re.search(rf"(?s)<!-- {name} -->\n.*?<!-- end -->", page.read_text())
            new = f"<!-- {name} -->\n{text}\n<!-- end -->"
            page.write_text(old.string.replace(old[0], new))
    if part == "jobs":
        _chart(_leads(results))
    print(*goals.missed(part, results), sep="\n")


_TABLES = {
    "jobs": jobs,
    "shapes": jobs,
    "tools": tools,
    "buckets": lambda found: _table(*buckets.rows(found)),
    "clusters": lambda found: _table(*clusters.rows(found)),
    "overheads": overheads,
    "scaling": scaling,
    "network": network,
    "planning": planning,
    "atlas": atlas,
    "loader": loader,
    "growing": growing,
    "reports": reports,
}
