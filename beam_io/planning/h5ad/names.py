"""Cell names that repeat across inputs, and the labels that tell inputs apart."""

import collections
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import pandas as pd

from beam_io.planning.h5ad.description import Description
from beam_io.planning.inputs import Input, Pool

SAMPLE_SIZE = 2**19
"""Up to this many names are compared. Beyond it, the same share of every input's.

The sample crosses the shuffle as one element, of which a runner makes many copies.
"""


@dataclass
class NameSample:
    """Hashes of names, by input. Only those that start with `bits` zero bits are kept."""

    hashes: dict[str, np.ndarray] = field(default_factory=dict)
    bits: int = 0
    size: int = 0

    def add_names(self, input_id: str, names: np.ndarray) -> None:
        hashes = pd.util.hash_array(names, categorize=False)
        known = self.hashes.get(input_id, hashes[:0])
        self.merge(NameSample({input_id: _distinct(known, hashes)}))

    def merge(self, other: "NameSample") -> None:
        if other.bits > self.bits:
            self._thin(other.bits)
        for input_id, hashes in other.hashes.items():
            self.size -= len(self.hashes.get(input_id, ()))
            self.hashes[input_id] = self._kept(hashes)
            self.size += len(self.hashes[input_id])
        while self.size > SAMPLE_SIZE:
            self._thin(self.bits + 1)

    def _kept(self, hashes: np.ndarray) -> np.ndarray:
        kept = hashes <= np.uint64(2**64 - 1 >> self.bits)
        return hashes if kept.all() else hashes[kept]

    def _thin(self, bits: int) -> None:
        self.bits = bits
        self.hashes = {input_id: self._kept(hashes) for input_id, hashes in self.hashes.items()}
        self.size = sum(map(len, self.hashes.values()))

    def of(self, input_ids: Sequence[str]) -> np.ndarray:
        none = np.empty(0, np.uint64)
        return np.concatenate([none, *(self.hashes.get(input_id, none) for input_id in input_ids)])

    def lowest(self, input_ids: Sequence[str], known: np.ndarray, most: int) -> list[int]:
        """A smaller sample, of the inputs' hashes and the `known` ones."""
        return _distinct(known, self.of(input_ids))[:most].tolist()

    def repeating(self, input_ids: Sequence[str], known: np.ndarray) -> list[str]:
        """The inputs with a name that another has too, or that is among the `known` hashes."""
        ordered = np.concatenate([self.of(input_ids), known])
        ordered.sort()
        repeats = ordered[1:][ordered[1:] == ordered[:-1]]
        if not repeats.size:
            return []

        def has_one(hashes: np.ndarray) -> bool:
            return bool((repeats[np.searchsorted(repeats, hashes) % repeats.size] == hashes).any())

        return [input_id for input_id in input_ids if has_one(self.of([input_id]))]


def _distinct(*parts: np.ndarray) -> np.ndarray:
    """Sorted. `np.unique` builds a hash table of several times the array's size."""
    ordered = np.concatenate(parts)
    ordered.sort()
    return np.delete(ordered, np.flatnonzero(ordered[1:] == ordered[:-1]))


class AtlasPool(Pool[Description]):
    def __init__(self) -> None:
        super().__init__()
        self.names = NameSample()

    def add(self, item: Description) -> None:
        self.names.merge(item.names or NameSample())
        super().add(replace(item, names=None))

    def merge(self, other: Self) -> None:
        self.names.merge(other.names)
        super().merge(other)


def choose_labels(inputs: Sequence[Input], taken: Sequence[str]) -> list[str]:
    """The user's key, or else the file's name, with as many folders as make it unique."""

    def parts(source: Input) -> list[str]:
        if source.label is not None:
            return [source.label]
        if source.anonymous:
            return [str(source.ordinal)]
        return re.sub(
            r"(\.h5ad|\.h5)?(\.gz)?$", "", source.name.partition("?")[0], flags=re.I
        ).split("/")

    paths = list(map(parts, inputs))
    depths = [1] * len(paths)
    while True:
        labels = ["/".join(path[-depth:]) for path, depth in zip(paths, depths, strict=True)]
        owners = collections.defaultdict(set, {label: {()} for label in taken})
        for label, path in zip(labels, paths, strict=True):
            owners[label].add(tuple(path))  # type: ignore[arg-type]
        unclear = [
            i
            for i, label in enumerate(labels)
            if len(owners[label]) > 1 and depths[i] < len(paths[i])
        ]
        if not unclear:
            break
        for i in unclear:
            depths[i] += 1
    used, uses = set(taken), collections.Counter[str]()
    for i, label in enumerate(labels):
        while labels[i] in used:
            uses[label] += 1
            labels[i] = f"{label}-{uses[label] + 1}"
        used.add(labels[i])
    return labels
