"""The rule that places a file.

Files are ordered by their coordinate, and the axis is the union of their steps. Where the
coordinate cannot order them (there is none, or it is text, or it is not monotonic), each file
takes a whole slot, in the order of the keys and then of the names.
"""

import collections
import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from beam_io.planning.chunking import base_name
from beam_io.planning.layout import Findings
from beam_io.planning.netcdf import times
from beam_io.planning.netcdf.description import Description, Options, Variable
from beam_io.planning.netcdf.overlaps import Span, report_gaps, resolve_overlaps
from beam_io.text import listed, natural


class Run(NamedTuple):
    """Consecutive steps of a file that land on consecutive steps of the store."""

    source: int
    target: int
    length: int


@dataclass(frozen=True)
class Axis:
    dim: str
    size: int
    runs: Sequence[tuple[Run, ...] | None]
    """Per file. None where a file has no such dimension and so holds for every step."""
    stacked: bool
    """The files lack the dimension, and each is one step of it."""
    coordinate: str | None = None
    steps: np.ndarray | None = None
    """The coordinate's values, where it orders the files."""
    calendar: str | None = None


@dataclass(frozen=True)
class _Seen:
    """How the files present one dimension."""

    dim: str
    files: Sequence[Description]
    lengths: list[int | None]
    values: list[np.ndarray | None]
    coordinate: Variable | None
    stacked: bool

    @property
    def present(self) -> list[int]:
        return [i for i, length in enumerate(self.lengths) if length]

    @property
    def is_time(self) -> bool:
        return self.coordinate is not None and self.coordinate.is_time

    @property
    def calendar(self) -> str | None:
        return self.coordinate.coding.calendar if self.coordinate else None

    def position(self, i: int) -> int | None:
        return dict(self.files[i].input.positions).get(base_name(self.dim))


def place_files(
    files: Sequence[Description],
    names: Sequence[str],
    options: Options,
    findings: Findings,
    stored_steps: dict[str, np.ndarray] | None = None,
) -> list[Axis]:
    """An axis for each concat dimension, and for each namesake that a group defines."""
    dims = sorted({dim for sizes in {f.sizes for f in files} for dim, _ in sizes})
    axes: list[Axis] = []
    for name in names:
        lanes = [tuple(axis.runs[i] for axis in axes) for i in range(len(files))]
        order = list(range(len(files)))
        for dim in sorted((d for d in dims if base_name(d) == name), key=len) or [name]:
            seen = _look(files, dim)
            if name != names[-1]:
                axes.append(
                    _place_outer(seen, [other for other in names if other != name], findings)
                )
                continue
            before = (stored_steps or {}).get(dim)
            axes.append(axis := _place_inner(seen, lanes, order, options, findings, before))
            # A group without a coordinate of its own follows the order found so far.
            order.sort(key=lambda i, runs=axis.runs: runs[i][0].target if runs[i] else 0)  # type: ignore[misc]
    return axes


def _look(files: Sequence[Description], dim: str) -> _Seen:
    lengths = [f.size(dim) for f in files]
    stacked = all(length is None for length in lengths)
    kinds = {id(f.variables): f.variables for f in files}.values()
    candidates = [
        v
        for variables in kinds
        for v in variables
        if (v.is_index and v.dims == (dim,)) or (v.name == dim and not v.dims)
    ]
    coordinate = min(candidates, key=lambda v: (len(v.name), v.name), default=None)
    values: list[np.ndarray | None] = []
    for i, file in enumerate(files):
        index = file.index(coordinate.name) if coordinate else None
        values.append(index.steps.array().reshape(-1) if index else None)
        if lengths[i] is None and (index or stacked):
            lengths[i] = 1
    return _Seen(dim, files, lengths, values, coordinate, stacked)


def _place_outer(seen: _Seen, others: Sequence[str], findings: Findings) -> Axis:
    """Along all but the last concat dimension, files take whole slots."""
    # Where only names can place the files, each period's are counted through on their own.
    periods = [tuple(x.steps for x in f.indexes if x.name in others) for f in seen.files]
    starts, size = _slots(seen, periods, seen.present, findings)
    if any(seen.values[i] is None and seen.position(i) is None for i in seen.present):
        fields, filled = _fields(seen), collections.defaultdict(set)
        for i in seen.present:
            for name in fields[i]:
                filled[periods[i], name].add(starts[i])
        most = max(map(len, filled.values()), default=0)
        if short := [
            i for i in seen.present if any(len(filled[periods[i], n]) < most for n in fields[i])
        ]:
            findings.conflict(
                f"Nothing says where along {seen.dim!r} these files belong, as their period has "
                f"fewer files than others: {listed(seen.files[i].input.name for i in short)}.",
                f"Give each dataset a {seen.dim!r} coordinate in a step before the writer.",
            )
    runs = [
        None if n is None else (Run(0, starts[i], n),) if n else ()
        for i, n in enumerate(seen.lengths)
    ]
    return Axis(
        seen.dim, size, runs, seen.stacked, seen.coordinate.name if seen.coordinate else None
    )


def _place_inner(
    seen: _Seen,
    lanes: Sequence[Hashable],
    order: list[int],
    options: Options,
    findings: Findings,
    before: np.ndarray | None,
) -> Axis:
    present = [i for i in order if seen.lengths[i]]
    sign = _direction(seen, before)
    if sign:
        steps = {i: _oriented(seen.values[i], sign) for i in present}
    else:
        starts, _ = _slots(seen, lanes, present, findings, before=before)
        steps = {i: starts[i] + np.arange(seen.lengths[i] or 0) for i in present}

    def label(step: Any) -> str:
        if not sign:
            return f"position {step}"
        return times.describe_step(_oriented(np.asarray(step), sign), seen.calendar)

    fields = _fields(seen)
    spans = [Span(seen.files[i].input, steps[i], lanes[i], fields[i]) for i in present]
    if sign:
        _check_keys(seen, spans, present, findings, label)
    last = _oriented(before, sign).max() if sign and before is not None and before.size else None
    kept = resolve_overlaps(spans, seen.dim, options.overlap, findings, label, last)

    union = np.unique(
        np.concatenate([s.steps[k] for s, k in zip(spans, kept, strict=True)] or [[]])
    )
    runs: list[tuple[Run, ...] | None] = [None if n is None else () for n in seen.lengths]
    for i, span, keep in zip(present, spans, kept, strict=True):
        runs[i] = _runs(np.arange(len(span.steps))[keep], np.searchsorted(union, span.steps[keep]))
    if sign and options.gaps != "ignore" and (seen.is_time or "time" in seen.dim.lower()):
        known = union if before is None else np.concatenate([_oriented(before, sign), union])
        report_gaps(known, len(known) - len(union), spans, seen.dim, options.gaps, findings, label)
    name = seen.coordinate.name if seen.coordinate else None
    values = _oriented(union, sign) if sign else None
    return Axis(seen.dim, len(union), runs, seen.stacked, name, values, seen.calendar)


def _oriented(values: Any, sign: int) -> np.ndarray:
    """Values that rise in the direction of the axis. Applying it twice gives them back."""
    if sign > 0:
        return values
    return -values if values.dtype.kind == "f" else -values.astype(np.int64)


def _direction(seen: _Seen, before: np.ndarray | None) -> int:
    """1 or -1 if the coordinate can order the files, and else 0."""
    arrays = [seen.values[i] for i in seen.present] + ([] if before is None else [before])
    if not arrays or any(seen.files[i].input.exact for i in seen.present):
        return 0
    signs = set()
    for values in arrays:
        if values is None or values.dtype.kind not in "iuf":
            return 0
        if values.dtype.kind == "f" and not np.isfinite(values).all():
            return 0
        if values.dtype.kind == "i" and values.size and values[0] == times.NAT:
            return 0
        if values.size > 1:
            signs.add(
                1
                if (values[1:] > values[:-1]).all()
                else -1
                if (values[1:] < values[:-1]).all()
                else 0
            )
    if signs:
        return signs.pop() if len(signs) == 1 else 0
    # Single steps have no direction of their own. Time rises; keys may let levels fall.
    first, last = (seen.files[seen.present[end]].input for end in (0, -1))
    keyed = bool(first.rank[0]) and first.rank[0] != last.rank[0] and not seen.is_time
    ends: list[Any] = [seen.values[seen.present[end]] for end in (0, -1)]
    return -1 if keyed and ends[0][0] > ends[1][0] else 1


def _fields(seen: _Seen) -> list[frozenset[str]]:
    """Per file, the data variables that it contributes along this dimension."""
    by_kind = {
        key: frozenset(
            v.name for v in variables if v.role == "data" and (seen.dim in v.dims or lacks)
        )
        for key, (variables, lacks) in {
            (id(f.variables), f.size(seen.dim) is None): (f.variables, f.size(seen.dim) is None)
            for f in seen.files
        }.items()
    }
    return [by_kind[id(f.variables), f.size(seen.dim) is None] for f in seen.files]


def _slots(
    seen: _Seen,
    lanes: Sequence[Hashable],
    present: list[int],
    findings: Findings,
    before: np.ndarray | None = None,
) -> tuple[dict[int, int], int]:
    """Where each file's slot starts, and the length of the axis."""
    slots: dict[Any, list[int]] = {}
    for i, slot in zip(present, _slot_keys(seen, lanes, present), strict=True):
        slots.setdefault(slot, []).append(i)
    starts: dict[int, int] = {}
    size = 0
    owners: dict[Any, str] = dict.fromkeys([] if before is None else before.tolist(), "the store")
    repeats = []
    for slot in sorted(slots):
        first = slots[slot][0]
        values = seen.values[first]
        odd = [i for i in slots[slot] if not _same_steps(seen, first, i)]
        if odd:
            findings.conflict(
                f"{seen.files[first].input.name} and "
                f"{listed(seen.files[i].input.name for i in odd)} "
                f"take the same place along {seen.dim!r}, but their steps along it differ.",
                "Convert them to separate stores, or correct their keys.",
            )
        if values is not None and not seen.files[first].input.exact:
            name = seen.files[first].input.name
            own = {value for value in values.tolist() if value == value and value != times.NAT}
            repeats += [f"{owners[v]} and {name}" for v in sorted(own & owners.keys())[:1]]
            owners |= dict.fromkeys(own, name)
        starts |= dict.fromkeys(slots[slot], size)
        size += seen.lengths[first] or 0
    if repeats:
        findings.conflict(
            f"Values of {seen.dim!r} repeat in {listed(repeats)}, in no order that allows a cut.",
            f"Take one of each pair off the list, or drop the coordinate with "
            f"--drop-variables {seen.dim} to join the files in the order of their names.",
        )
    return starts, size


def _slot_keys(seen: _Seen, lanes: Sequence[Hashable], present: list[int]) -> list[Any]:
    positions = [seen.position(i) for i in present]
    if None not in positions:
        return positions
    arrays: list[Any] = [seen.values[i] for i in present]
    if all(values is not None for values in arrays):
        labels = [repr(values.tolist()) for values in arrays]
        if all(seen.files[i].input.ordinal is not None for i in present):
            firsts: dict[str, int] = {}
            return [firsts.setdefault(label, len(firsts)) for label in labels]
        if any(values.dtype.kind not in "iuf" for values in arrays):
            return [(natural(label), label) for label in labels]
        falling = any(v.size > 1 for v in arrays) and all((v[1:] < v[:-1]).all() for v in arrays)
        lows = [np.sort(v[v != times.NAT])[:1].tolist() or [0] for v in arrays]
        return [
            (-low if falling else low, label) for (low,), label in zip(lows, labels, strict=True)
        ]
    return _ranks(seen, lanes, present)


def _ranks(seen: _Seen, lanes: Sequence[Hashable], present: list[int]) -> list[int]:
    """Each file takes the first slot in which none of its variables has been seen."""
    fields = _fields(seen)
    taken: dict[Hashable, int] = {}
    twins: dict[Hashable, int] = {}
    ranks = []
    for i in present:
        file = seen.files[i]
        uses = [(lanes[i], name) for name in fields[i] or [""]]
        # A file that is listed twice takes one slot, and so shows up as an overlap.
        twin = (lanes[i], file.input.content)
        rank = twins.setdefault(twin, max(taken.get(use, 0) for use in uses))
        taken |= {use: max(taken.get(use, 0), rank + 1) for use in uses}
        ranks.append(rank)
    return ranks


def _same_steps(seen: _Seen, i: int, j: int) -> bool:
    a, b = seen.values[i], seen.values[j]
    if a is None or b is None:
        return seen.lengths[i] == seen.lengths[j]
    return bool(np.array_equal(a, b, equal_nan=a.dtype.kind == b.dtype.kind == "f"))


def _check_keys(
    seen: _Seen, spans: list[Span], present: list[int], findings: Findings, label: Any
) -> None:
    """Explicit keys and the coordinate must give the same order."""
    series: dict[Hashable, list[tuple[int, Span]]] = {}
    for i, span in zip(present, spans, strict=True):
        key = span.input.ordinal if seen.position(i) is None else seen.position(i)
        if key is not None:
            series.setdefault((span.lane, span.fields), []).append((key, span))
    wrong = []
    for keyed in series.values():
        keyed.sort(key=lambda item: (item[0], item[1].steps[0]))
        wrong += [
            f"{a.input.name} (key {i}, from {label(a.steps[0])}) comes before "
            f"{b.input.name} (key {j}, from {label(b.steps[0])})"
            for (i, a), (j, b) in itertools.pairwise(keyed)
            if a.steps[0] > b.steps[0]
        ]
    if wrong:
        findings.conflict(
            f"The keys contradict the {seen.dim!r} coordinate: {listed(wrong)}.",
            "Correct the keys, or pass bare URLs so that the coordinate orders the files.",
        )


def _runs(sources: np.ndarray, targets: np.ndarray) -> tuple[Run, ...]:
    count = len(sources)
    if not count:
        return ()
    if targets[-1] - targets[0] == sources[-1] - sources[0] == count - 1:
        return (Run(int(sources[0]), int(targets[0]), count),)
    breaks = np.flatnonzero((np.diff(sources) != 1) | (np.diff(targets) != 1)) + 1
    edges = [0, *breaks.tolist(), count]
    return tuple(Run(int(sources[a]), int(targets[a]), b - a) for a, b in itertools.pairwise(edges))
