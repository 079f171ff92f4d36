"""Decides which arrays become references: only those whose files' bytes are their very chunks.

This rule runs after all others, on the store that a copy would be. Small arrays keep their values,
as in that copy.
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
from beam_io.netcdf.virtual.byte_layout import COPY, ByteLayout, VirtualDescription
from beam_io.text import KiB, MiB, format_size, listed

VALUES_BYTES = 64 * MiB
"""The most that all arrays with values may take, apart from indexes."""
_ALWAYS_VALUES = 1 * MiB
"""The size up to which a small array keeps its values even if it could be referenced."""
_TINY_CHUNK = 4 * KiB
"""The chunk size below which a small array is not worth references."""
_RANGE_BYTES = 16 * MiB
"""The largest range into which a variable without chunks is cut."""
_BLANK_BYTES = 16 * MiB
"""The most that one array may store for chunks that no file has."""
_BLANK_RATIO = 500
"""Roughly the ratio by which a compressor shrinks one repeated value."""


class _Refused(Exception):
    """An array cannot be referenced. The message completes "'tas' cannot be referenced: ..."."""


@dataclass(frozen=True)
class _Supplier:
    """A file that supplies part of a variable, with how it stores that variable."""

    file: VirtualDescription
    byte_layout: ByteLayout
    coding: Coding


def virtual_arrays(
    draft: DatasetDraft, stored: Mapping[str, StoreVariable], arrays: Mapping[str, ArraySpec]
) -> dict[str, ArraySpec]:
    """Returns, by variable, the arrays that become references, and refuses large ones that cannot.

    `arrays` are those of a copy, by path.
    """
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
                found = _as_references(draft, name, placed, array)
                if not small or math.prod(found.chunks) * placed.item_bytes >= _TINY_CHUNK:
                    virtual[name] = found
            except _Refused as why:
                if not small:
                    what = f"{name!r} cannot be referenced: {why}."
                    draft.findings.conflict(what, f"{COPY}, or {held.drop_it}.")
        room -= array.nbytes if small and name not in virtual else 0
    draft.findings.raise_conflicts()
    return virtual


def _as_references(
    draft: DatasetDraft, name: str, placed: StoreVariable, array: ArraySpec
) -> ArraySpec:
    """Returns the array with its files' chunks and filters, or raises `_Refused`."""
    suppliers = list(_suppliers(draft, name, placed))
    if blocked := [supplier for supplier in suppliers if supplier.byte_layout.obstacle]:
        why = blocked[0].byte_layout.obstacle
        names = (s.file.input.name for s in blocked if s.byte_layout.obstacle == why)
        raise _Refused(f"in {listed(names)}, it {why}")
    _check_values_unchanged(placed, suppliers)
    filters = {supplier.byte_layout.filters for supplier in suppliers}
    if len(filters) > 1:
        raise _Refused(
            f"it has {by_value((str(s.byte_layout.filters), s.file.input) for s in suppliers)}"
        )
    chunks = _chunks(placed, suppliers)
    holes = _check_borders(placed, suppliers, chunks)
    missing = placed.coding.missing
    if holes and array.fill is None and missing is not None and np.isnan(missing):
        array = replace(array, fill=math.nan)
    array = replace(array, chunks=chunks, filters=filters.pop())
    _check_blanks(placed, suppliers, array, holes)
    return array


def _suppliers(draft: DatasetDraft, name: str, placed: StoreVariable) -> Iterator[_Supplier]:
    """Yields the files that supply some of the variable. One that is listed twice counts once."""
    seen = set()
    for variant, own in draft.variables[name].variants.items():
        for file in (draft.files[i] for i in own):
            assert isinstance(file, VirtualDescription)
            if placed.parts.get(file.input.id) and file.input.id not in seen:
                seen.add(file.input.id)
                yield _Supplier(file, file.byte_layout(name), variant.coding)


def _check_values_unchanged(placed: StoreVariable, suppliers: list[_Supplier]) -> None:
    """Refuses a variable if any file's stored numbers would have to change for the store."""
    first, names = suppliers[0].coding, listed(supplier.file.input.name for supplier in suppliers)
    if not all(supplier.coding.stores_like(first) for supplier in suppliers):
        codings = by_value((_describe(s.coding), s.file.input) for s in suppliers)
        raise _Refused(f"an array has one type, packing and fill value, and it is {codings}")
    if not first.stores_like(placed.coding):
        raise _Refused(f"in {names}, it has no _FillValue for the places that other files lack")
    adjusted = (s.file.input for s in suppliers)
    changed = [i.name for i in adjusted if placed.adjustments.get(i.id, UNCHANGED) != UNCHANGED]
    if changed:
        raise _Refused(
            f"its numbers in {listed(changed)} would have to change, as the files have different "
            "valid ranges or number their instances apart"
        )


def _describe(coding: Coding) -> str:
    terms = ", ".join(f"{key}={value}" for key, value in coding.attrs.items())
    return f"{np.dtype(coding.dtype)} ({terms})" if terms else str(np.dtype(coding.dtype))


def _in_store_order(
    byte_layout: ByteLayout, placed: StoreVariable, values: Shape, absent: int
) -> Shape:
    """Reorders one number per file axis to the store's axes, with `absent` for those it lacks."""
    matched = iter(match_dims(byte_layout.dims, placed.dims))
    return tuple(
        values[next(matched)] if dim in byte_layout.dims else absent for dim in placed.dims
    )


def _chunks(placed: StoreVariable, suppliers: list[_Supplier]) -> Shape:
    """Returns the one chunk shape that suits all the files, or refuses if there is none."""
    boxes: dict[ByteLayout, Shape] = {}
    for supplier in suppliers:
        if (byte_layout := supplier.byte_layout) not in boxes:
            long = [axis for axis, size in enumerate(byte_layout.chunks) if size > 1]
            if [axis for axis in match_dims(byte_layout.dims, placed.dims) if axis in long] != long:
                raise _Refused(
                    f"its chunks in {supplier.file.input.name} run along "
                    f"({', '.join(byte_layout.dims)}), and the store's dimensions are "
                    f"({', '.join(placed.dims)})"
                )
            boxes[byte_layout] = _in_store_order(byte_layout, placed, byte_layout.chunks, 1)
    fixed = {box for byte_layout, box in boxes.items() if not byte_layout.contiguous}
    runs = {box for byte_layout, box in boxes.items() if byte_layout.contiguous}
    chunks = min(fixed) if fixed else _contiguous_chunks(placed, suppliers, runs)
    if len(fixed) > 1 or not all(_is_one_run(chunks, run) for run in runs):
        shapes = (
            (
                "no chunks" if s.byte_layout.contiguous else f"the chunks {boxes[s.byte_layout]}",
                s.file.input,
            )
            for s in suppliers
        )
        raise _Refused(f"it has {by_value(shapes)}")
    return chunks


def _is_one_run(chunks: Shape, run: Shape) -> bool:
    """Returns whether a box of shape `chunks` has adjacent bytes, inside a box `run` that has."""
    first = next((axis for axis, size in enumerate(chunks) if size > 1), len(chunks))
    return all(c <= n and (c == n or a <= first) for a, (c, n) in enumerate(zip(chunks, run)))  # noqa: B905


def _contiguous_chunks(
    placed: StoreVariable, suppliers: list[_Supplier], runs: set[Shape]
) -> Shape:
    """Chooses a chunk shape for files that have none.

    It is the largest box whose bytes are adjacent in every file, and that never crosses a file's
    end.
    """
    steps = [0] * len(placed.shape)
    for supplier in suppliers:
        for part in placed.parts[supplier.file.input.id]:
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


def _check_borders(placed: StoreVariable, suppliers: list[_Supplier], chunks: Shape) -> int:
    """Refuses a file whose part starts or ends inside a chunk, except at the store's own end.

    It returns how many chunks no file has.
    """
    holes = chunk_count(placed.shape, chunks)
    faults: dict[str, list[str]] = {}
    for supplier in suppliers:
        file, byte_layout = supplier.file, supplier.byte_layout
        skipped = _in_store_order(byte_layout, placed, byte_layout.skipped, 0)
        for part in placed.parts[file.input.id]:
            region = placed.region(part)
            holes -= chunk_count(grid.shape_of(region), chunks)
            sources = {dim: run.source for dim, run in zip(placed.axes, part, strict=True)}
            for dim, (start, stop), size, end, skip in zip(
                placed.dims, region, chunks, placed.shape, skipped, strict=True
            ):
                source = sources.get(dim, 0)
                if stop % size and (stop < end or byte_layout.contiguous) and not start % size:
                    whole = source + stop - start == file.size(dim)
                    what = "the file ends" if whole else "an overlap ends it"
                elif not byte_layout.contiguous and (skip + source) % size:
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
    placed: StoreVariable, suppliers: list[_Supplier], array: ArraySpec, holes: int
) -> None:
    """Refuses an array that would have to store too many chunks that no file has.

    Such a chunk can be left out only if Zarr's fill value is what it should read as.
    """
    assert isinstance(array.filters, Filters)
    sparse = [
        supplier
        for supplier in suppliers
        if supplier.byte_layout.blanks
        and not is_fill(supplier.byte_layout.blank_value(array.dtype), array.fill)
    ]
    count = sum(supplier.byte_layout.blanks for supplier in sparse)
    if holes and placed.coding.missing is not None:
        count += 0 if is_fill(placed.coding.missing, array.fill) else holes
    size = count * math.prod(array.chunks) * placed.item_bytes
    if size > _BLANK_BYTES * (_BLANK_RATIO if array.filters.compresses else 1):
        names = listed(supplier.file.input.name for supplier in sparse or suppliers)
        raise _Refused(
            f"{format_size(size)} of it is not stored in {names}, and it has no _FillValue that "
            "would stand for those values"
        )
