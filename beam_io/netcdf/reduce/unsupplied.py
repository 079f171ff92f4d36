"""The steps of a variable that no file supplies, and that `missing="fill"` has made missing.

The axis does not show them, since other variables or members have those steps.
"""

import itertools
from dataclasses import dataclass
from typing import Self

import numpy as np

from beam_io.engine import grid
from beam_io.netcdf.combine.pieces import StoreVariable


@dataclass(frozen=True)
class Unsupplied:
    """What the files lack of one variable, in each group of steps."""

    blank: np.ndarray
    """For each group, a mask of the cells without any step, which broadcasts to all cells."""
    in_part: np.ndarray
    """For each group, whether some cells have only a part of its steps."""

    @classmethod
    def of(cls, placed: StoreVariable, axis: int, codes: np.ndarray, groups: int) -> Self | None:
        """Returns None if the files lack nothing. `codes` has each step's group, or else -1."""
        varies = [dim in placed.axes or at == axis for at, dim in enumerate(placed.dims)]
        given = np.zeros(np.where(varies, placed.shape, 1), bool)
        for part in itertools.chain.from_iterable(placed.parts.values()):
            given[grid.slices(placed.region(part))] = True
        if given.all():
            return None
        steps, codes = np.moveaxis(given, axis, 0)[codes >= 0], codes[codes >= 0]
        some, every = (np.full((groups, *steps.shape[1:]), start) for start in (False, True))
        np.logical_or.at(some, codes, steps)
        np.logical_and.at(every, codes, steps)
        return cls(~some, (some & ~every).reshape(groups, -1).any(1))
