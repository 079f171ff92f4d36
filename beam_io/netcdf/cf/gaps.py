"""What counts as a gap in an axis."""

import numpy as np


def find_gaps(steps: np.ndarray) -> np.ndarray | None:
    """The positions that a gap follows, among rising steps. None if the axis is irregular.

    It is regular when at least half its intervals are alike and none is shorter. Alike means
    within 15%, which lets months and years pass.
    """
    intervals = np.diff(steps)
    if intervals.size < 2:
        return np.empty(0, int)
    middle = (intervals.size - 1) // 2
    usual = float(np.partition(intervals, middle)[middle])
    gaps = intervals > 1.5 * usual
    if (~gaps & ((intervals < 0.85 * usual) | (intervals > 1.15 * usual))).any():
        return None
    return np.flatnonzero(gaps)
