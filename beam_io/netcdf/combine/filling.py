"""The rule for gaps="fill": which absent steps an axis gains, and what dates them.

The axis follows from the steps that sources have given, and from nothing else. So it is worked out
anew in every job, and a store whose first files misled it ends up as a fresh job would make it.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from beam_io.engine.combiner import Findings
from beam_io.manifest.schema import FilledGap
from beam_io.netcdf.cf.cadence import Cadence, find_cadence
from beam_io.netcdf.combine.axis import Axis, mask_of
from beam_io.netcdf.combine.overlaps import step_range
from beam_io.netcdf.combine.survey import Survey, oriented
from beam_io.netcdf.combine.update.positions import as_stored
from beam_io.netcdf.options import Gaps
from beam_io.text import count, listed

_ALWAYS_FILLED = 1000
"""A gap of more steps than this, and than all files have, is more likely a wrong time."""
_MOST_PER_STEP = 10
"""How many times that many steps all gaps together may have."""


def absent_steps(
    real: np.ndarray, stored: np.ndarray, seen: Survey, sign: int, findings: Findings
) -> tuple[np.ndarray, Cadence | None]:
    """Returns the steps to add to the `real` ones, and their rule. All are turned so as to rise.

    Those that the store has already get the very labels that they have in `stored`.
    """
    intervals = np.diff(real)
    if intervals.size < 2 or intervals.max() < 1.5 * intervals.min():
        return real[:0], None
    labels = oriented(real, sign)[::sign]
    if (cadence := find_cadence(labels, seen.calendar)) is None:
        findings.note(f"No steps are filled in along {seen.dim!r}, as no one rule gives its steps.")
        return real[:0], None
    numbers, most = cadence.numbers(labels), max(_ALWAYS_FILLED, real.size)
    lengths = np.diff(numbers) - 1
    fills = lengths <= most
    fills &= lengths[fills].sum() <= _MOST_PER_STEP * most
    if too_many := int(lengths[~fills].sum()):
        findings.warn(
            f"{count(too_many, 'absent step')} along {seen.dim!r} are not filled in, as they far "
            "outnumber those of the files. Check that the files' times are right."
        )
    gaps = [
        np.arange(numbers[i] + 1, numbers[i + 1]) for i in np.flatnonzero(fills & (lengths > 0))
    ]
    if not gaps:
        return real[:0], None
    absent = oriented(cadence.labels(np.concatenate(gaps))[::sign], sign).astype(real.dtype)
    return as_stored([absent], stored, seen.calendar)[0] if stored.size else absent, cadence


def report_filled(
    axis: Axis, steps: np.ndarray, stored: np.ndarray, policy: Gaps | None, findings: Findings
) -> None:
    """Tells of the filled steps that the store does not have yet, or refuses them."""
    had = np.isin(steps, stored) if axis.filled else np.empty(0, bool)
    if not (new := [(a, b) for a, b in axis.filled if not had[a:b].all()]):
        return
    which = listed((step_range(a, b - 1, lambda at: axis.label(int(at))) for a, b in new), 10)
    total = count(int(mask_of(new, axis.size).sum()), "absent step")
    message = f"{axis.dim!r} has {count(len(new), 'gap')} of {total}: {which}."
    if policy == "error":
        findings.conflict(message, 'Add the missing files, or accept gaps with gaps="fill".')
    else:
        tell = findings.note if policy == "ignore" else findings.warn
        tell(f"{message} They are filled with missing values.")


def beside_store(axis: Axis, steps: np.ndarray, stored: np.ndarray, real: np.ndarray) -> Axis:
    """Returns the axis with where the store has each of its `steps`.

    `real` is a mask of the `stored` steps that some file has given.
    """
    shared = min(steps.size, stored.size)
    stay = int(np.append(steps[:shared] != stored[:shared], True).argmax())
    if stay == stored.size and real.all():
        return replace(axis, stored=stay)
    origins = np.full(steps.size, -1)
    origins[steps.searchsorted(stored[real])] = np.flatnonzero(real)
    return replace(axis, stored=stay, origins=origins)


def filled_gaps(
    dim: str, spans: Sequence[tuple[int, int]], label: Callable[[int], str]
) -> Iterator[FilledGap]:
    """Describes stretches of filled steps for the result, given the `label` of each position."""
    return (FilledGap(dim, label(start), label(stop - 1), stop - start) for start, stop in spans)
