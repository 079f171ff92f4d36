"""Times several tools on one job, taking turns, and checks that their stores agree."""

import operator
import statistics
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.measure import Measurement, measure, warm

OURS, BARE, IMPORTS = "beam-io", "a bare script", "our imports"
_IMPORTING = """
import gc, os
gc.disable()
from beam_io.local.lean_import import import_beam
import_beam()
import beam_io.cli.convert
os._exit(0)
"""


@dataclass(frozen=True)
class Effort:
    """How much of a job is measured."""

    scale: float = 3
    runs: int = 3
    time_cap: float = 180
    """The seconds after which a tool is stopped."""
    all_peers: bool = True
    """Otherwise only a job's first peer runs, which is the one that has been the fastest."""
    pangeo_forge: str | None = None
    """An interpreter that has pangeo-forge."""


def peers_of(tools: dict[str, Any]) -> dict[str, Any]:
    return {tool: own for tool, own in tools.items() if tool not in (OURS, BARE, IMPORTS)}


def fastest(tools: dict[str, Any]) -> str:
    """Returns the peer to beat. One that was stopped counts only if none finished."""
    peers = peers_of(tools)
    return min(peers, key=lambda tool: (bool(peers[tool]["stopped"]), peers[tool]["seconds"]))


def take_turns(
    commands: dict[str, list[Any]],
    folder: Path,
    effort: Effort,
    digest: Callable[[], Any],
    before: Callable[[], None] = lambda: None,
    same: Callable[[Any, Any], bool] = operator.eq,
) -> dict[str, Any]:
    """Returns each tool's summary. The peers must write stores with the `same` digest as ours.

    After the first round, only the peer that leads so far is run again. If its median falls
    behind another's single run, that run counts. A peer that finished once keeps that time,
    also if it is stopped in a later round. Beside a bare script, our imports are timed too.
    """
    left_out = [] if effort.all_peers else list(peers_of(commands))[1:]
    commands = commands | (
        {IMPORTS: [sys.executable, "-c", _IMPORTING]} if BARE in commands else {}
    )
    found: dict[str, list[Measurement]] = {tool: [] for tool in commands if tool not in left_out}
    peers, digests = peers_of(found), {}
    for run in range(effort.runs):
        so_far = {tool: summary(results) for tool, results in peers.items() if results}
        for tool, results in found.items():
            if run and tool in peers and (tool != fastest(so_far) or so_far[tool]["stopped"]):
                continue
            before()
            warm(folder)
            result = measure(commands[tool], effort.time_cap)
            if not (run and result.stopped and tool in peers):
                results.append(result)
            outcome = result.stopped or f"{result.seconds:.1f} s"
            print(f"  {tool}: {outcome}, {result.memory / 1e9:.2f} GB", flush=True)
            if not run and not result.stopped and (tool == OURS or tool in peers):
                digests[tool] = digest()
                if not same(digests[OURS], digests[tool]):
                    raise RuntimeError(f"The stores of {tool} and {OURS} differ.")
    return {tool: summary(results) for tool, results in found.items()}


def summary(results: list[Measurement]) -> dict[str, Any]:
    """Returns the median times and the highest peak of some runs."""
    return {
        "seconds": statistics.median(result.seconds for result in results),
        "processor": statistics.median(result.processor for result in results),
        "memory": max(result.memory for result in results),
        "runs": len(results),
        "stopped": next((result.stopped for result in results if result.stopped), None),
    }
