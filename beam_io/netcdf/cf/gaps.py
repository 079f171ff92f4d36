"""Finds the gaps in a regular axis."""

import numpy as np


def find_gaps(steps: np.ndarray) -> np.ndarray | None:
    """Returns the positions among rising steps that a gap follows, or None for an irregular axis.

    A gap is an interval of over 1.5 times the median. The axis is regular if all other intervals
    are within 15% of the median, which lets months and years pass.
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
