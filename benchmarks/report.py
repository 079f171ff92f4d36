"""Writes the results into docs/performance.md, and draws its chart."""

import re
from pathlib import Path
from typing import Any

from benchmarks import goals
from benchmarks.speed import LIMIT, OURS, fastest

DOCS = Path(__file__).parents[1] / "docs"
MEMORY_GOAL = f"{goals.MEMORY / 1e9:g} GB"


def _cell(result: dict[str, Any] | None) -> str:
    if result is None:
        return ""
    return result.get("stopped") or f"{result['seconds']:.1f} s, {result['memory'] / 1e9:.2f} GB"


def _table(*rows: list[str]) -> str:
    return "\n".join(
        f"| {' | '.join(row)} |" for row in (rows[0], ["---"] * len(rows[0]), *rows[1:])
    )


def speed(jobs: dict[str, Any]) -> str:
    def entry(result: dict[str, Any] | None) -> str:
        return _cell(result) + (f" ({result['runs']})" if result and not result["stopped"] else "")

    _chart(jobs)
    tools = dict.fromkeys(tool for results in jobs.values() for tool in results)
    tools[LIMIT] = tools.pop(LIMIT)
    return _table(
        ["Tool", *jobs],
        *([tool, *(entry(results.get(tool)) for results in jobs.values())] for tool in tools),
        [
            "**Lead over the fastest peer**",
            *(f"**{goals.lead(name, results):.2f}x**" for name, results in jobs.items()),
        ],
        ["Target", *(f"{goals.LEADS[name]:g}x, {MEMORY_GOAL}" for name in jobs)],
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


def against_one_peer(jobs: dict[str, Any]) -> str:
    rows = []
    for name, results in jobs.items():
        ours, theirs = results[OURS], results[peer := fastest(results)]
        goal = f"{goals.LEADS[name]:g}x"
        if name == "loader":
            figures = [f"{r['cells_per_second']:,.0f} cells/s" for r in (ours, theirs)]
        else:
            figures = [_cell(ours), _cell(theirs)]
            goal += f", {MEMORY_GOAL}"
        ratio = f"{'over ' * bool(theirs.get('stopped'))}{goals.lead(name, results):.2f}x"
        rows.append([name, figures[0], f"{peer}: {figures[1]}", ratio, goal])
    return _table(["Job", OURS, "Peer", "Lead", "Target"], *rows)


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


def _chart(jobs: dict[str, Any]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 5), layout="constrained")
    for axes, (name, results) in zip(figure.subplots(2, 2).flat, jobs.items(), strict=False):
        colours = [
            {OURS: "#0b6bcb", LIMIT: "#3b4045"}.get(tool, "#e3e5e8" if r["stopped"] else "#9aa2ab")
            for tool, r in results.items()
        ]
        bars = axes.barh(list(results), [r["seconds"] for r in results.values()], color=colours)
        axes.bar_label(bars, map(_cell, results.values()), padding=4, fontsize=8)
        axes.set(
            title=name, xticks=[], xlim=(0, 1.45 * max(r["seconds"] for r in results.values()))
        )
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(DOCS / "performance.png", dpi=110)


def _measured_at(results: dict[str, Any], commits: dict[str, str]) -> str:
    """Names the commit of the figures, for each job if they come from runs on several."""
    found = {
        name: f"commit `{commits[name]}`" if name in commits else "an unrecorded commit"
        for name in results
    }
    if len(distinct := set(found.values())) == 1:
        return f"Measured at {distinct.pop()}."
    return f"Measured at {'; '.join(f'{commit} for {name}' for name, commit in found.items())}."


def publish(part: str, results: dict[str, Any], commits: dict[str, str]) -> None:
    """Rewrites the part's table, and prints it with the targets that it misses."""
    tables = {
        table.__name__: table
        for table in (speed, overheads, scaling, network, planning, atlas, growing, reports)
    }
    tables |= dict.fromkeys(("variations", "everyday", "cells", "references"), against_one_peer)
    table = f"{tables[part](results)}\n\n{_measured_at(results, commits)}"
    print(table, *goals.missed(part, results), sep="\n")
    page = DOCS / "performance.md"
    page.write_text(
        re.sub(
            rf"(?s)(<!-- {part} -->\n).*?(<!-- end -->)",
            lambda m: f"{m[1]}{table}\n{m[2]}",
            page.read_text(),
        )
    )
