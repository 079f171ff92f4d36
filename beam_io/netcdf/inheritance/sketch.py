"""A small sample of an array's distinct values, which tells a selection from arithmetic."""

import threading
from collections.abc import Iterator
from typing import Self

import numpy as np

_KEPT = 2048
_BLOCK = 2**16
_FEW = 256
_SCATTER = np.uint32(0x9E3779B1)
"""Multiplying by it puts the bit patterns of float32 in an order that has no meaning."""
_EVERY = np.uint32(2**32 - 1)
_lock = threading.Lock()


class Sketch:
    """Of all the values that it was shown, those that come first in a fixed, arbitrary order.

    Whatever is selected from those values, and however it is rearranged, has no value that comes
    as early and is not in the sample. What arithmetic makes of them has. Zero and NaN do not
    count, as masks bring them in.
    """

    def __init__(self) -> None:
        self._sample: np.ndarray | None = None
        self._last = _EVERY
        self._shape: tuple[int, ...] | None = None
        self._spots = np.empty(0, np.float32)
        """Of the last array that it was shown, which has that shape."""

    def __deepcopy__(self, memo: object) -> Self:
        """Copies of a lazy variable read the same values."""
        return self

    @property
    def blank(self) -> bool:
        return self._sample is None

    def add(self, values: np.ndarray) -> None:
        with _lock:
            sample = np.empty(0, np.float32) if self._sample is None else self._sample
            for block in _blocks(values):
                sample = np.concatenate([sample, self._early(block)])
                if sample.size > 4 * _KEPT:
                    sample = self._thinned(sample)
            self._sample = self._thinned(sample)
            if values.dtype.kind in "iuf" and self._has_few_codes():
                self._shape, self._spots = values.shape, _spots(values)

    def _has_few_codes(self) -> bool:
        sample = self._sample
        if sample is None or not 0 < sample.size <= _FEW:
            return False
        return bool((sample == sample.round()).all())

    def _thinned(self, sample: np.ndarray) -> np.ndarray:
        if (sample := np.unique(sample)).size <= _KEPT:
            return sample
        self._last = np.partition(_places(sample), _KEPT)[_KEPT]
        return self._early(sample)

    def _early(self, block: np.ndarray) -> np.ndarray:
        return _counted(block[_places(block) <= self._last])

    def includes(self, values: np.ndarray) -> bool | None:
        """Whether these are among the values that it was shown. None if it cannot tell."""
        if self._sample is None:
            return None
        agreeing, some = 0, np.empty(0, np.float32)
        for block in _blocks(values):
            if not np.isin(early := self._early(block), self._sample).all():
                return False
            agreeing += early.size
            some = some if some.size else _counted(block)
        if agreeing or not some.size:
            return True
        return None if some.max() >= self._sample[0] and some.min() <= self._sample[-1] else False

    def may_be_recoded(self, values: np.ndarray) -> bool:
        """Whether values that it includes may yet come of arithmetic, as those of `1 - mask` do.

        That takes a few whole numbers. Then only values that are still in their places rule it out.
        """
        if not self._has_few_codes():
            return False
        if values.shape != self._shape:
            return True
        old, new = self._spots, _spots(values)
        return not ((new == old) | (new == 0) | np.isnan(new) | np.isnan(old)).all()


def _spots(values: np.ndarray) -> np.ndarray:
    """A few values, from places that are spread over the whole array."""
    places = np.linspace(0, values.size - 1, min(values.size, _FEW)).astype(int)
    with np.errstate(over="ignore"):
        return values.flat[places].astype(np.float32)


def _blocks(values: np.ndarray) -> Iterator[np.ndarray]:
    """As float32, so that a cast changes nothing."""
    flags = ("external_loop", "buffered", "zerosize_ok")
    if values.dtype.kind in "iuf":
        with np.errstate(over="ignore"):
            for block in np.nditer(values, flags, buffersize=_BLOCK):  # type: ignore[arg-type]
                yield np.ascontiguousarray(block, np.float32)


def _places(block: np.ndarray) -> np.ndarray:
    return block.view(np.uint32) * _SCATTER


def _counted(block: np.ndarray) -> np.ndarray:
    return block[np.abs(block) > 0]
