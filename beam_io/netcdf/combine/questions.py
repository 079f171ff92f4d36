"""What the planner asks about values that it cannot see, and the answers."""

import json
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import xxhash

from beam_io.engine import grid
from beam_io.engine.grid import Region
from beam_io.engine.lazy_arrays import InMemory
from beam_io.netcdf.cf import recoding
from beam_io.netcdf.cf.coding import Coding, comparable, resolution
from beam_io.netcdf.cf.recoding import Adjustment
from beam_io.netcdf.cf.times import TimeFacts
from beam_io.netcdf.description import VariableBlock
from beam_io.values import Values, digest

_MEASURED_ELEMENTS = 2**20


@dataclass(frozen=True)
class Question:
    """What workers must find out about one variable's values. They always give digests."""

    along: str | None = None
    """The dimension for each of whose steps a digest is wanted, and not one for the variable."""
    grid: bool = False
    """Whether the values are wanted too, since a grid may differ by rounding."""
    fits: Coding | None = None
    """An encoding that must be able to hold the values, or else they are refused."""
    as_numbers: bool = False
    """Whether times are left undecoded."""
    rounded: tuple[Coding, Adjustment] | None = None
    """The store's encoding and rounding, if the values are to be measured as it would hold them."""


@dataclass(frozen=True)
class Fingerprint:
    """The answer to a `Question` for one region of a variable."""

    name: str
    region: Region
    start: int
    """The step of the first digest."""
    digests: Values
    values: Values | None
    time_facts: TimeFacts


@dataclass(frozen=True)
class Answers:
    """The fingerprints of some of one input's blocks."""

    input_id: str
    fingerprints: tuple[Fingerprint, ...]
    samples: tuple[str, ...] = ()
    """Digests of a few of its computed values, for `Layout.evidence`."""


@dataclass(frozen=True)
class DatasetQuestions:
    """The engine's `Questions` for a draft of datasets."""

    by_variable: Mapping[str, Question]
    squeezed: frozenset[str] = frozenset()
    """Dimensions of one step that the store will not have."""
    sampled: frozenset[str] = frozenset()
    """The inputs of which some values are computed ahead."""

    def ask(self, block: VariableBlock) -> Iterator[tuple[str, VariableBlock]]:
        if block.name in self.by_variable or self._is_sampled(block):
            yield block.input_id, block

    def answer(self, blocks: Sequence[VariableBlock]) -> Iterator[Answers | VariableBlock]:
        sampled = [_loaded_if_small(block) for block in blocks if self._is_sampled(block)]
        blocks = [*sampled, *(block for block in blocks if not self._is_sampled(block))]
        yield replace(self.measure(blocks), samples=tuple(map(_sample, sampled)))
        yield from blocks

    def measure(self, blocks: Sequence[VariableBlock]) -> Answers:
        """Answers the questions on these blocks, which are all of one input."""
        found = (f for b in blocks if b.name in self.by_variable for f in self._measure(b))
        return Answers(blocks[0].input_id, tuple(found))

    def _is_sampled(self, block: VariableBlock) -> bool:
        return block.input_id in self.sampled and block.values.workspace > 0

    def _measure(self, block: VariableBlock) -> Iterator[Fingerprint]:
        coding, question = block.coding, self.by_variable[block.name]
        if question.as_numbers and coding.timed:
            coding = coding.without_time()
        for region in grid.bounded(block.region, _MEASURED_ELEMENTS):
            (raw,) = block.values.cut(grid.relative(region, block.region)).peek()
            if question.rounded is not None:
                stored, adjustment = question.rounded
                values = stored.decode(recoding.recode(raw, coding, stored, block.what, adjustment))
            else:
                values = recoding.decode(raw, coding, block.what)
            if question.fits is not None and not coding.stores_like(question.fits):
                recoding.encode(values, question.fits, block.what, self._wider(block))
            kept = [axis for axis, dim in enumerate(block.dims) if dim not in self.squeezed]
            dims, box = tuple(block.dims[a] for a in kept), tuple(region[a] for a in kept)
            values = values.reshape(grid.shape_of(box))
            yield fingerprint(block.name, dims, box, values, coding, question)

    def _wider(self, block: VariableBlock) -> str:
        """Says how to rebuild a store whose encoding cannot hold the block's numbers.

        The other packed variables that these files pack otherwise would fail next, so they are
        named too.
        """
        if block.coding.kind != "number":
            return ""
        wider = {
            name: {"dtype": np.result_type(own.fits.decoded, block.coding.decoded).name}
            for name, own in self.by_variable.items()
            if own.fits and own.fits.kind == "number" and (own.fits.packed or name == block.name)
        }
        text = json.dumps(wider)
        return (
            f'Rebuild the store from all its files, with if_exists="replace" and encoding={text} '
            f"(--if-exists replace --encoding {shlex.quote(text)})."
        )


def _loaded_if_small(block: VariableBlock) -> VariableBlock:
    """Loads a block that its sample would cover, so that it is not computed twice."""
    small = grid.volume(block.region) <= _MEASURED_ELEMENTS
    return replace(block, values=InMemory.of(*block.values.read_alone())) if small else block


def _sample(block: VariableBlock) -> str:
    """Returns a digest of a bounded region in the middle of the block."""
    parts = list(grid.bounded(grid.whole(block.values.shape), _MEASURED_ELEMENTS))
    return digest(block.name, *block.values.cut(parts[len(parts) // 2]).read_alone())


def fingerprint(
    name: str,
    dims: tuple[str, ...],
    region: Region,
    values: np.ndarray,
    coding: Coding,
    asked: Question,
) -> Fingerprint:
    """Answers a question for the decoded values of one region."""
    steps = comparable(values, coding)
    start = region[dims.index(asked.along)][0] if asked.along in dims else 0
    sums = Values.of(digests(steps, dims, region, asked.along))
    kept = Values.of(steps, compress=True) if asked.grid else None
    facts = TimeFacts.of(steps, resolution(values, coding)) if coding.timed else TimeFacts()
    return Fingerprint(name, region, start, sums, kept, facts)


def digests(
    values: np.ndarray, dims: tuple[str, ...], region: Region, along: str | None
) -> np.ndarray:
    """Returns sums of a hash of each value and its position, one for each step of `along`.

    Being sums, they add up over blocks however a variable was cut, and in any dimension order.
    """
    position = np.zeros((1,) * len(dims), np.uint64)
    for axis, (dim, (start, stop)) in enumerate(zip(dims, region, strict=True)):
        if dim != along:
            salt = np.uint64(xxhash.xxh3_64_intdigest(f"{dim}{dims[:axis].count(dim)}".encode()))
            place = _mix(np.arange(start, stop, dtype=np.uint64) + salt)
            position = position + place.reshape([-1 if a == axis else 1 for a in range(len(dims))])
    hashes = _mix(np.atleast_1d(_bits(values).reshape(grid.shape_of(region)) ^ position))
    if along not in dims:
        return hashes.sum(dtype=np.uint64).reshape(1)
    return hashes.sum(axis=tuple(a for a, dim in enumerate(dims) if dim != along), dtype=np.uint64)


def _bits(values: np.ndarray) -> np.ndarray:
    """Returns 64 bits for each value, which are equal for equal numbers whatever their type."""
    flat = values.reshape(-1)
    if flat.dtype == object:
        return np.array([xxhash.xxh3_64_intdigest(text.encode()) for text in flat], np.uint64)
    if flat.dtype.kind == "c":
        return _bits(flat.real) ^ _mix(_bits(flat.imag))
    numbers = flat.astype(np.float64) + 0.0
    numbers[np.isnan(numbers)] = np.nan
    if flat.dtype.kind in "iu":
        return np.where(np.abs(numbers) < 2**53, numbers.view(np.uint64), flat.astype(np.uint64))
    return numbers.view(np.uint64)


def _mix(x: np.ndarray) -> np.ndarray:
    """Scrambles the bits of each number, with the SplitMix64 finaliser."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def differ_by_rounding(a: np.ndarray, b: np.ndarray) -> bool:
    """Whether two grids are within a few float32 steps, and much closer than their own points."""
    if (
        a.shape != b.shape
        or {a.dtype.kind, b.dtype.kind} - set("fiu")
        or "f" not in a.dtype.kind + b.dtype.kind
    ):
        return False
    a, b = a.astype(np.float64), b.astype(np.float64)
    tolerance = 8 * np.finfo(np.float32).eps * np.abs(a[np.isfinite(a)]).max(initial=0)
    steps = (np.abs(np.diff(a, axis=axis)) for axis in range(a.ndim))
    spacings = [np.median(step[step > 0]) for step in steps if (step > 0).any()]
    tolerance = min(tolerance, max(spacings, default=np.inf) / 20)
    return bool(np.allclose(a, b, rtol=0, atol=tolerance, equal_nan=True))
