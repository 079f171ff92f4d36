"""A small sample of an array's distinct values, which tells a selection from arithmetic."""

import threading
from collections.abc import Iterator
from typing import Self

import numpy as np

_KEPT = 2048
"""Roughly the most values that a sample keeps."""
_BLOCK = 2**16
_FEW = 256
"""The most distinct whole numbers that are taken for codes, and the number of spot checks."""
_RANK_FACTOR = np.uint32(0x9E3779B1)
"""An odd factor that gives each float32 bit pattern its own rank, unrelated to its value."""
_ANY_RANK = np.uint32(2**32 - 1)
_lock = threading.Lock()


class ValueSample:
    """The distinct values of lowest rank among all that were added, where a rank is a fixed hash.

    Any selection from those values, however rearranged, has no value of so low a rank that is not
    in the sample. The results of arithmetic do have some. Zero and NaN do not count, since masking
    brings them in.
    """

    def __init__(self) -> None:
        self._sample: np.ndarray | None = None
        self._highest_rank = _ANY_RANK
        """The rank up to which every value that was added is in the sample."""
        self._shape: tuple[int, ...] | None = None
        self._spot_checks = np.empty(0, np.float32)
        """A few values of the last array that was added, whose shape is `_shape`."""

    def __deepcopy__(self, memo: object) -> Self:
        """Returns the sample itself, since copies of a lazy variable read the same values."""
        return self

    @property
    def blank(self) -> bool:
        """Whether no array has been added yet."""
        return self._sample is None

    def mark_as_read(self) -> None:
        """Records that a formula has made other values from these, though none were loaded."""
        self.add(np.empty(0, np.float32))

    def add(self, values: np.ndarray) -> None:
        with _lock:
            sample = np.empty(0, np.float32) if self._sample is None else self._sample
            for block in _blocks(values):
                sample = np.concatenate([sample, self._low_ranking(block)])
                if sample.size > 4 * _KEPT:
                    sample = self._thinned(sample)
            self._sample = self._thinned(sample)
            if values.dtype.kind in "iuf" and self._has_few_codes():
                self._shape, self._spot_checks = values.shape, _spot_checks(values)

    def _has_few_codes(self) -> bool:
        """Returns whether the values are a few whole numbers, like a mask's or class codes."""
        sample = self._sample
        if sample is None or not 0 < sample.size <= _FEW:
            return False
        return bool((sample == sample.round()).all())

    def _thinned(self, sample: np.ndarray) -> np.ndarray:
        """Returns the distinct values, after lowering the highest rank if there are too many."""
        if (sample := np.unique(sample)).size <= _KEPT:
            return sample
        self._highest_rank = np.partition(_ranks(sample), _KEPT)[_KEPT]
        return self._low_ranking(sample)

    def _low_ranking(self, block: np.ndarray) -> np.ndarray:
        """Returns the values whose rank is low enough for the sample, without zero and NaN."""
        return _nonzero(block[_ranks(block) <= self._highest_rank])

    def includes(self, values: np.ndarray) -> bool | None:
        """Returns whether these values are among those added, or None if it cannot tell."""
        if self._sample is None:
            return None
        agreeing, some = 0, np.empty(0, np.float32)
        for block in _blocks(values):
            low = self._low_ranking(block)
            # The sample is sorted. `np.isin` would sort it again for each block.
            if (self._sample.searchsorted(low) == self._sample.searchsorted(low, "right")).any():
                return False
            agreeing += low.size
            some = some if some.size else _nonzero(block)
        if agreeing or not some.size:
            return True
        return None if some.max() >= self._sample[0] and some.min() <= self._sample[-1] else False

    def may_be_recoded(self, values: np.ndarray) -> bool:
        """Returns whether included values may still come of arithmetic, as those of `1 - mask` do.

        That is possible only with a few whole numbers. It is then ruled out only if the values are
        still in their places.
        """
        if not self._has_few_codes():
            return False
        if values.shape != self._shape:
            return True
        old, new = self._spot_checks, _spot_checks(values)
        return not ((new == old) | (new == 0) | np.isnan(new) | np.isnan(old)).all()


def _spot_checks(values: np.ndarray) -> np.ndarray:
    """Returns a few values, from positions that are spread evenly over the whole array."""
    places = np.linspace(0, values.size - 1, min(values.size, _FEW)).astype(int)
    with np.errstate(over="ignore"):
        return values.flat[places].astype(np.float32)


def _blocks(values: np.ndarray) -> Iterator[np.ndarray]:
    """Yields numeric values in flat parts, as float32 so that a cast does not change the sample."""
    flags = ("external_loop", "buffered", "zerosize_ok")
    if values.dtype.kind in "iuf":
        with np.errstate(over="ignore"):
            for block in np.nditer(values, flags, buffersize=_BLOCK):  # type: ignore[arg-type]
                yield np.ascontiguousarray(block, np.float32)


def _ranks(block: np.ndarray) -> np.ndarray:
    return block.view(np.uint32) * _RANK_FACTOR


def _nonzero(block: np.ndarray) -> np.ndarray:
    """Returns the values that are neither zero nor NaN."""
    return block[np.abs(block) > 0]
