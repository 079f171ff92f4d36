"""This module hashes cell names so that a cell is found even where a tool has renamed it.

Tools put a sample's name before or after a barcode, and take Cell Ranger's `-1` away. So where a
name holds a barcode, the first bits of its hash stand for the barcode alone, and the last is 1.
"""

import re

import numpy as np
import pandas as pd

_BARCODE = re.compile("[ACGT]{12,}")
_BARCODE_BITS, _HAS_BARCODE = np.uint64(2**64 - 2**36), np.uint64(1)


def hash_names(names: np.ndarray) -> np.ndarray:
    """Returns a 64-bit hash of each whole name."""
    hashes = pd.util.hash_array(names, categorize=False) & ~_HAS_BARCODE
    barcodes = np.array(list(map("".join, map(_BARCODE.findall, names))), object)
    at = np.flatnonzero(barcodes != "")
    first = pd.util.hash_array(barcodes[at], categorize=False) & _BARCODE_BITS
    hashes[at] = first | (hashes[at] & ~_BARCODE_BITS) | _HAS_BARCODE
    return hashes


def barcode_keys(hashes: np.ndarray) -> np.ndarray:
    """Reduces hashes to the bits that names with one barcode share. A name without a barcode keeps
    its whole hash."""
    return np.where(hashes & _HAS_BARCODE, hashes & _BARCODE_BITS, hashes)


def is_among(values: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    """Returns `np.isin(values, ordered)` for an `ordered` that is sorted already and not empty."""
    return ordered[ordered.searchsorted(values) % ordered.size] == values
