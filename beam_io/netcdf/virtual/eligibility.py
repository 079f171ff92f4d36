"""The rule for references: an array points into its files only if their bytes are its chunks.

It follows all other rules, and judges the store that a copy would be. Small arrays are left as
that has them, with values.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from beam_io.engine import grid
from beam_io.engine.byte_ranges import Filters, chunk_count, is_fill
from beam_io.engine.grid import Shape
from beam_io.engine.inputs import by_value
from beam_io.engine.layout import ArraySpec
from beam_io.netcdf.cf.coding import Coding
from beam_io.netcdf.cf.recoding import UNCHANGED
from beam_io.netcdf.combine.draft import DatasetDraft
from beam_io.netcdf.combine.pieces import StoreVariable
from beam_io.netcdf.description import match_dims
from beam_io.netcdf.virtual.byte_layout import COPY, Storage, VirtualDescription
from beam_io.text import KiB, MiB, format_size, listed

VALUES_BYTES = 64 * MiB
"""The most that all arrays with values may take, apart from indexes."""
_ALWAYS_VALUES = 1 * MiB
_TINY_CHUNK = 4 * KiB
_RANGE_BYTES = 16 * MiB
"""A variable without chunks is cut into ranges of at most this size."""
_BLANK_BYTES = 16 * MiB
_BLANK_RATIO = 500
"""About what a compressor makes of one repeated value."""


class _Refused(Exception):
    """The message completes "'tas' cannot be referenced: ..."."""


@dataclass(frozen=True)
class _Holder:
    file: VirtualDescription
    storage: Storage
    coding: Coding


def virtual_arrays(
    draft: DatasetDraft, stored: Mapping[str, StoreVariable], arrays: Mapping[str, ArraySpec]
) -> dict[str, ArraySpec]:
    """By variable, the arrays that are references. `arrays` are a copy's, by path."""
    total, room = sum(array.nbytes for array in arrays.values()), VALUES_BYTES
    virtual = {}
    for name, placed in sorted(stored.items(), key=lambda item: arrays[item[1].path].nbytes):
        array, held = arrays[placed.path], draft.variables[name]
        if draft.is_index(placed) or not array.nbytes:
            continue
        is_field = (
            len(held.dims) > 1
            and all(variant.role == "data" and not variant.is_time for variant in held.variants)
            and placed.coding.kind != "text"
        )
        small = array.nbytes <= room and (not is_field or array.nbytes <= total // 20)
        if not small or array.nbytes > _ALWAYS_VALUES:
            try:
                found = _referring(draft, name, placed, array)
                if not small or math.prod(found.chunks) * placed.item_bytes >= _TINY_CHUNK:
                    virtual[name] = found
            except _Refused as why:
                if not small:
                    what = f"{name!r} cannot be referenced: {why}."
                    draft.findings.conflict(what, f"{COPY}, or {held.drop_it}.")
        room -= array.nbytes if small and name not in virtual else 0
    draft.findings.raise_conflicts()
    return virtual


def _referring(
    draft: DatasetDraft, name: str, placed: StoreVariable, array: ArraySpec
) -> ArraySpec:
    holders = list(_holders(draft, name, placed))
    if blocked := [holder for holder in holders if holder.storage.obstacle]:
        why = blocked[0].storage.obstacle
        names = (h.file.input.name for h in blocked if h.storage.obstacle == why)
        raise _Refused(f"in {listed(names)}, it {why}")
    _check_values_unchanged(placed, holders)
    filters = {holder.storage.filters for holder in holders}
    if len(filters) > 1:
        raise _Refused(
            f"it has {by_value((str(h.storage.filters), h.file.input) for h in holders)}"
        )
    chunks = _chunks(placed, holders)
    holes = _check_borders(placed, holders, chunks)
    missing = placed.coding.missing
    if holes and array.fill is None and missing is not None and np.isnan(missing):
        array = replace(array, fill=math.nan)
    array = replace(array, chunks=chunks, filters=filters.pop())
    _check_blanks(placed, holders, array, holes)
    return array


def _holders(draft: DatasetDraft, name: str, placed: StoreVariable) -> Iterator[_Holder]:
    """The files that supply some of the variable. One that is listed twice counts once."""
    seen = set()
    for variant, own in draft.variables[name].variants.items():
        for file in (draft.files[i] for i in own):
            assert isinstance(file, VirtualDescription)
            if placed.parts.get(file.input.id) and file.input.id not in seen:
                seen.add(file.input.id)
                yield _Holder(file, file.storage(name), variant.coding)


def _check_values_unchanged(placed: StoreVariable, holders: list[_Holder]) -> None:
    first, names = holders[0].coding, listed(holder.file.input.name for holder in holders)
    if not all(holder.coding.stores_like(first) for holder in holders):
        codings = by_value((_describe(h.coding), h.file.input) for h in holders)
        raise _Refused(f"an array has one type, packing and fill value, and it is {codings}")
    if not first.stores_like(placed.coding):
        raise _Refused(f"in {names}, it has no _FillValue for the places that other files lack")
    adjusted = (h.file.input for h in holders)
    changed = [i.name for i in adjusted if placed.adjustments.get(i.id, UNCHANGED) != UNCHANGED]
    if changed:
        raise _Refused(
            f"its numbers in {listed(changed)} would have to change, as the files have different "
            "valid ranges or number their instances apart"
        )


def _describe(coding: Coding) -> str:
    terms = ", ".join(f"{key}={value}" for key, value in coding.attrs.items())
    return f"{np.dtype(coding.dtype)} ({terms})" if terms else str(np.dtype(coding.dtype))


def _in_store_order(storage: Storage, placed: StoreVariable, values: Shape, absent: int) -> Shape:
    matched = iter(match_dims(storage.dims, placed.dims))
    return tuple(values[next(matched)] if dim in storage.dims else absent for dim in placed.dims)


def _chunks(placed: StoreVariable, holders: list[_Holder]) -> Shape:
    boxes: dict[Storage, Shape] = {}
    for holder in holders:
        if (storage := holder.storage) not in boxes:
            long = [axis for axis, size in enumerate(storage.chunks) if size > 1]
            if [axis for axis in match_dims(storage.dims, placed.dims) if axis in long] != long:
                raise _Refused(
                    f"its chunks in {holder.file.input.name} run along ({', '.join(storage.dims)})"
                    f", and the store's dimensions are ({', '.join(placed.dims)})"
                )
            boxes[storage] = _in_store_order(storage, placed, storage.chunks, 1)
    fixed = {box for storage, box in boxes.items() if not storage.contiguous}
    runs = {box for storage, box in boxes.items() if storage.contiguous}
    chunks = min(fixed) if fixed else _cut_runs(placed, holders, runs)
    if len(fixed) > 1 or not all(_is_one_run(chunks, run) for run in runs):
        shapes = (
            (
                "no chunks" if h.storage.contiguous else f"the chunks {boxes[h.storage]}",
                h.file.input,
            )
            for h in holders
        )
        raise _Refused(f"it has {by_value(shapes)}")
    return chunks


def _is_one_run(chunks: Shape, run: Shape) -> bool:
    """Whether a box of that shape, within one that is a run of bytes, is a run too."""
    first = next((axis for axis, size in enumerate(chunks) if size > 1), len(chunks))
    return all(c <= n and (c == n or a <= first) for a, (c, n) in enumerate(zip(chunks, run)))  # noqa: B905


def _cut_runs(placed: StoreVariable, holders: list[_Holder], runs: set[Shape]) -> Shape:
    """The largest box that is one run of bytes in every file, and never crosses a file's end."""
    steps = [0] * len(placed.shape)
    for holder in holders:
        for part in placed.parts[holder.file.input.id]:
            spans = zip(steps, placed.region(part), strict=True)
            steps = [math.gcd(step, *span) for step, span in spans]
    box, room = [1] * len(steps), max(_RANGE_BYTES // placed.item_bytes, 1)
    for axis in reversed(range(len(box))):
        step, most = steps[axis], min(room, *(run[axis] for run in runs))
        pairs = ((n, step // n) for n in range(1, math.isqrt(step) + 1) if not step % n)
        box[axis] = max(n for pair in pairs for n in pair if n <= most)
        room //= box[axis]
        if any(run[axis] != box[axis] for run in runs):
            break
    return tuple(box)


def _check_borders(placed: StoreVariable, holders: list[_Holder], chunks: Shape) -> int:
    """Only the store's own end may lie inside a chunk. Returns how many chunks no file has."""
    holes = chunk_count(placed.shape, chunks)
    faults: dict[str, list[str]] = {}
    for holder in holders:
        file, storage = holder.file, holder.storage
        skipped = _in_store_order(storage, placed, storage.skipped, 0)
        for part in placed.parts[file.input.id]:
            region = placed.region(part)
            holes -= chunk_count(grid.shape_of(region), chunks)
            sources = {dim: run.source for dim, run in zip(placed.axes, part, strict=True)}
            for dim, (start, stop), size, end, skip in zip(
                placed.dims, region, chunks, placed.shape, skipped, strict=True
            ):
                source = sources.get(dim, 0)
                if stop % size and (stop < end or storage.contiguous) and not start % size:
                    whole = source + stop - start == file.size(dim)
                    what = "the file ends" if whole else "an overlap ends it"
                elif not storage.contiguous and (skip + source) % size:
                    what = "a selection starts" if skip else "an overlap starts it"
                elif start % size:
                    what = "the file would start"
                else:
                    continue
                where = f"{what} inside a chunk of {size:,} steps along {dim!r}"
                faults.setdefault(where, []).append(file.input.name)
    if faults:
        # A file that ends early also displaces all that follow it.
        where = min(faults, key=lambda text: "would start" in text)
        raise _Refused(f"in {listed(faults[where])}, {where}")
    return holes


def _check_blanks(
    placed: StoreVariable, holders: list[_Holder], array: ArraySpec, holes: int
) -> None:
    """A chunk that no file stores is left out if Zarr then gives its value, or else is stored."""
    assert isinstance(array.filters, Filters)
    sparse = [
        holder
        for holder in holders
        if holder.storage.blanks
        and not is_fill(holder.storage.blank_value(array.dtype), array.fill)
    ]
    count = sum(holder.storage.blanks for holder in sparse)
    if holes and placed.coding.missing is not None:
        count += 0 if is_fill(placed.coding.missing, array.fill) else holes
    size = count * math.prod(array.chunks) * placed.item_bytes
    if size > _BLANK_BYTES * (_BLANK_RATIO if array.filters.compresses else 1):
        names = listed(holder.file.input.name for holder in sparse or holders)
        raise _Refused(
            f"{format_size(size)} of it is not stored in {names}, and it has no _FillValue that "
            "would stand for those values"
        )
