"""Writes the results into docs/performance.md, and draws its chart."""

import re
from pathlib import Path
from typing import Any

from benchmarks import references
from benchmarks.cells import GOALS
from benchmarks.speed import JOBS, LIMIT, OURS, fastest

DOCS = Path(__file__).parents[1] / "docs"


def _cell(result: dict[str, Any] | None) -> str:
    if result is None:
        return ""
    return result.get("stopped") or f"{result['seconds']:.1f} s, {result['memory'] / 1e9:.2f} GB"


def _table(*rows: list[str]) -> str:
    return "\n".join(
        f"| {' | '.join(row)} |" for row in (rows[0], ["---"] * len(rows[0]), *rows[1:])
    )


def _lead(results: dict[str, Any]) -> float:
    return results[fastest(results)]["seconds"] / results[OURS]["seconds"]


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
            *(f"**{_lead(results):.2f}x**" for results in jobs.values()),
        ],
        ["Target", *(f"{JOBS[name].goal:g}x, 1.5 GB" for name in jobs)],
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
    return _table(
        ["Job", "Scale 1", "Scale 10", "Time (target 10x)", "Memory (target 1.25x)"], *rows
    )


def network(found: dict[str, Any]) -> str:
    bytes_, seconds = found["downloads"], found["latency"]
    return _table(
        ["Measure", "Result", "Target"],
        [
            "blocks on two isolated workers: bytes downloaded over the sources' bytes",
            f"{bytes_['downloaded'] / bytes_['sources']:.2f}x",
            "1.3x",
        ],
        [
            "daily with 50 ms added to every request, over daily without",
            f"{seconds['with'] / seconds['without']:.2f}x ({seconds['with']:.1f} s, "
            f"{seconds['without']:.1f} s)",
            "2x",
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
        ["From", "Time and memory (target 2 GB)"], *([name, _cell(r)] for name, r in found.items())
    )


def growing(found: dict[str, Any]) -> str:
    rows = [[name, f"{r['stored']:,}", f"{r['listed']:,}", _cell(r)] for name, r in found.items()]
    return _table(["Job", "Files in the store", "Files listed", "Time and memory"], *rows)


def reports(found: dict[str, Any]) -> str:
    titles = {"files": "100,000 files", "atlas": "The atlas above, from 65 files"}
    rows = [[titles[name], _cell(r), f"{r['page'] / 1e6:.2f} MB"] for name, r in found.items()]
    return _table(["Store", "Time and memory (target 30 s, 1 GB)", "Page (target 10 MB)"], *rows)


def against_one_peer(jobs: dict[str, Any]) -> str:
    rows, goals = (
        [],
        GOALS | {"references": references.GOAL} | {name: job.goal for name, job in JOBS.items()},
    )
    for name, results in jobs.items():
        ours, theirs = results[OURS], results[peer := fastest(results)]
        if name == "loader":
            figures = [f"{r['cells_per_second']:,.0f} cells/s" for r in (ours, theirs)]
            lead, goal = ours["cells_per_second"] / theirs["cells_per_second"], ""
        else:
            figures = [_cell(ours), _cell(theirs)]
            lead, goal = theirs["seconds"] / ours["seconds"], ", 1.5 GB"
        ratio = f"{'over ' * bool(theirs.get('stopped'))}{lead:.2f}x"
        rows.append([name, figures[0], f"{peer}: {figures[1]}", ratio, f"{goals[name]:g}x{goal}"])
    return _table(["Job", OURS, "Peer", "Lead", "Target"], *rows)


def overheads(found: dict[str, Any]) -> str:
    rows = []
    for name, (title, against, goal) in {
        "start-up": ("Three tiny files", "importing Beam, xarray, zarr and h5py", "0.5 s more"),
        "pipeline": ("blocks as a Python pipeline", "the command", "1.15x"),
        "icechunk": ("blocks into Icechunk", "plain Zarr", "1.2x"),
    }.items():
        base, own = (r["seconds"] for r in found[name])
        result = f"{own - base:.2f} s more" if name == "start-up" else f"{own / base:.2f}x"
        rows.append([title, _cell(found[name][1]), f"{against}: {base:.1f} s", result, goal])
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


def publish(part: str, results: dict[str, Any]) -> None:
    tables = {
        table.__name__: table
        for table in (speed, overheads, scaling, network, planning, atlas, growing, reports)
    }
    tables |= dict.fromkeys(("variations", "cells", "references"), against_one_peer)
    table = tables[part](results)
    print(table)
    page = DOCS / "performance.md"
    page.write_text(
        re.sub(
            rf"(?s)(<!-- {part} -->\n).*?(<!-- end -->)",
            lambda m: f"{m[1]}{table}\n{m[2]}",
            page.read_text(),
        )
    )
