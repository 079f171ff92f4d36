"""Whole-process time and peak memory of a command, and its inputs."""

import contextlib
import itertools
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

WORK = Path(os.environ.get("BEAM_IO_BENCH", ".bench")).absolute()
TARGET = WORK / "out" / "store.zarr"
BEAM_IO = [sys.executable, "-m", "beam_io"]
FILES_AT_SCALE_1 = {"climate": 36, "daily": 2000, "cells": 16}
MEMORY_CAP = 21 * 10**9


@dataclass(frozen=True)
class Measurement:
    seconds: float
    memory: int
    """Resident bytes summed over processes, so pages that they share count once for each."""
    stopped: str | None = None
    output: str = ""
    processor: float = 0
    """User and system seconds of the command, and of the processes that it waited for."""


def measure(command: Sequence[Any], time_cap: float = 3600, target: Path = TARGET) -> Measurement:
    """Runs the command, after emptying the folder that holds the target and flushing the disk."""
    shutil.rmtree(target.parent, ignore_errors=True)
    target.parent.mkdir(parents=True)
    os.sync()
    peak, stopped, family = 0, None, []
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        start, used = time.perf_counter(), _children_seconds()
        process = psutil.Popen(
            list(map(str, command)), stdout=out, stderr=err, start_new_session=True
        )
        try:
            for sample in itertools.count():
                if process.poll() is not None or stopped:
                    break
                # Finding them for each sample would take a twentieth of a core from the command.
                family = family if sample % 5 else _family(process)
                peak = max(peak, _resident(family))
                if time.perf_counter() - start > time_cap:
                    stopped = f"stopped at {time_cap:.0f} s"
                elif peak > MEMORY_CAP:
                    stopped = f"stopped at {MEMORY_CAP / 1e9:.0f} GB"
                time.sleep(0.05)
            seconds = time.perf_counter() - start
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        out.seek(0)
        err.seek(0)
        if process.returncode and not stopped:
            raise RuntimeError(f"{command[:6]} failed:\n{err.read()[-3000:]}")
        return Measurement(seconds, peak, stopped, out.read(), _children_seconds() - used)


def _children_seconds() -> float:
    times = os.times()
    return times.children_user + times.children_system


def _family(process: psutil.Process) -> list[psutil.Process]:
    with contextlib.suppress(psutil.NoSuchProcess):
        return [process, *process.children(recursive=True)]
    return []


def _resident(processes: list[psutil.Process]) -> int:
    total = 0
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            total += process.memory_info().rss
    return total


def inputs(workload: str, scale: float) -> Path:
    """The workload's folder. A smaller scale is the first files of a larger one."""
    folder, count = WORK / f"{workload}-{scale:g}", round(FILES_AT_SCALE_1[workload] * scale)
    if folder.exists():
        return folder
    partial = WORK / "partial"
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    larger = (
        files
        for other in WORK.glob(f"{workload}-*")
        if len(files := sorted(other.iterdir())) >= count
    )
    if files := next(larger, None):
        for file in files[:count]:
            os.link(file, partial / file.name)
    else:
        script = Path(__file__).with_name("inputs.py")
        subprocess.run(
            [sys.executable, script, workload, partial, "--scale", str(scale)], check=True
        )
    return partial.rename(folder)


def warm(folder: Path) -> None:
    """Reads its files once, so that no tool is the one that finds them on the disk."""
    for file in filter(Path.is_file, folder.rglob("*")):
        with file.open("rb") as stream:
            while stream.read(2**22):
                pass
