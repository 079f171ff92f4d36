"""Adds to a dataset's blocks and description where their bytes lie in their files."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, replace

import numpy as np
import xarray as xr

from beam_io.engine import grid
from beam_io.engine.byte_ranges import ByteRanges
from beam_io.engine.combiner import Block
from beam_io.engine.grid import Shape
from beam_io.errors import SchemaConflict
from beam_io.hdf5.chunk_index import Chunked, Unreferable
from beam_io.netcdf.description import DatasetDescription, VariableBlock
from beam_io.netcdf.read.grib.arrays import MessageArray, PointArray
from beam_io.netcdf.read.lazy_variables import (
    ArraySelection,
    FileVariable,
    LazyValues,
    find_selection,
)
from beam_io.netcdf.virtual.byte_layout import COPY, ByteLayout, VirtualDescription
from beam_io.netcdf.virtual.chunk_index import ChunkIndex, Strided, read_indexes
from beam_io.storage.referenced_files import ReferencedFile, Unreachable, referenced_file
from beam_io.storage.source import Source

Selections = Mapping[str, tuple[ArraySelection, LazyValues] | None]
_REARRANGED = "was thinned or reordered inside its chunks by a step before the writer"


@dataclass(frozen=True)
class LocatedBlock(VariableBlock):
    """A block whose stored numbers can be given as byte ranges of a file."""

    reference: FileVariable
    """The selection from the file that has the same numbers as `values`, which may be loaded."""
    index: ChunkIndex
    referenced_file: ReferencedFile

    def byte_ranges(
        self, part: FileVariable, axes: tuple[int | None, ...], shape: Shape, chunks: Shape
    ) -> ByteRanges:
        """Returns the offset and size in the file of each store chunk that `part` fills.

        `part` is cut from `reference` at the borders of the store's `chunks`. `axes` gives its axis
        behind each axis of the store, as in `Recoded`.
        """
        index, counts = self.index, tuple(map(grid.ceil_div, shape, chunks))
        in_store = {part.axes[own]: at for at, own in enumerate(axes) if own is not None}
        corners = []
        for axis, chosen in enumerate(part.selection):
            if isinstance(chosen, int) or (at := in_store.get(axis)) is None:
                corners.append(np.ravel(chosen)[0])
            else:
                along = [-1 if other == at else 1 for other in range(len(shape))]
                corners.append(np.array(chosen[:: chunks[at]], np.int64).reshape(along))
        dtype, place = part.dtypes[0], np.zeros(counts, np.int64)
        if isinstance(index, Strided):
            for corner, stride in zip(corners, index.strides, strict=True):
                place += corner * stride
            offsets = np.asarray(place + index.offset)
            sizes, blank = np.full(counts, math.prod(chunks) * dtype.itemsize), np.zeros((), dtype)
        else:
            for corner, size, count in zip(corners, index.chunks, index.counts, strict=True):
                place = place * count + corner // size
            (offsets, sizes), blank = index.find(place), index.blank
        return ByteRanges(shape, (dtype,), chunks, self.referenced_file, offsets, sizes, blank)


def selections(dataset: object) -> Selections:
    """Returns what each variable selects from its file.

    Call it before anything reads the dataset, since xarray then keeps the values instead.
    """
    if isinstance(dataset, xr.DataArray) and dataset.name is not None:
        dataset = dataset.to_dataset()
    variables = dataset.variables if isinstance(dataset, xr.Dataset) else {}
    return {str(name): find_selection(variable) for name, variable in variables.items()}


def locate(
    described: Iterator[Block | DatasetDescription], selected: Selections
) -> Iterator[Block | VirtualDescription]:
    """Yields the blocks, as `LocatedBlock`s where they can be referenced, and then the description.

    It reads the chunk indexes of each source, and no values.
    """
    wanted: dict[Source, list[tuple[VariableBlock, FileVariable]]] = {}
    byte_layouts: dict[str, ByteLayout] = {}
    for item in described:
        if isinstance(item, DatasetDescription):
            description = item
            continue
        assert isinstance(item, VariableBlock)
        try:
            reference = _file_variable(item, selected.get(item.name))
            wanted.setdefault(reference.source, []).append((item, reference))
        except Unreferable as obstacle:
            byte_layouts[item.name] = ByteLayout(item.name, obstacle=str(obstacle))
            yield item

    referenced_files = []
    for source, blocks in wanted.items():
        referenced_files.append(file := _reachable_file(source, blocks[0][0].name))
        ranged = source if source.ranged else replace(source, ranged=True)
        indexes = read_indexes(ranged, (reference.array for _, reference in blocks))
        for block, reference in blocks:
            if ranged is not source:
                reference = replace(reference, source=ranged)
                lazy = isinstance(block.values, FileVariable)
                block = replace(block, values=reference) if lazy else block
            if isinstance(index := indexes[reference.array.address], str):
                byte_layouts[block.name] = ByteLayout(block.name, obstacle=index)
                yield block
            else:
                byte_layouts[block.name] = _byte_layout(block, reference, index)
                yield LocatedBlock(
                    **vars(block), reference=reference, index=index, referenced_file=file
                )
    own = {field.name: getattr(description, field.name) for field in fields(description)}
    own["grib"] = None  # Its description under other names has no byte layouts.
    yield VirtualDescription(
        **own, byte_layouts=tuple(byte_layouts.values()), referenced_files=tuple(referenced_files)
    )


def _file_variable(
    block: VariableBlock, selected: tuple[ArraySelection, LazyValues] | None
) -> FileVariable:
    """Returns the selection from a file that has the block's numbers, or raises `Unreferable`."""
    read = selected[0] if selected else block.values
    if any(source.is_store for source in read.sources):
        raise Unreferable("lies in a Zarr store, and references point only into netCDF files")
    if isinstance(read, FileVariable) and isinstance(read.array, MessageArray | PointArray):
        raise Unreferable("lies in GRIB messages, which no Zarr codec decodes")
    if isinstance(block.values, FileVariable):
        return block.values
    if block.coding.kind == "text":
        raise Unreferable("is text, which a file does not store as Zarr does")
    if selected is None or not isinstance(reference := selected[0], FileVariable):
        raise Unreferable("was computed or loaded, or is not netCDF")
    if not selected[1].coding.stores_like(block.coding):
        raise Unreferable("was given another encoding by a step before the writer")
    if reference.shape != block.values.shape or not math.prod(reference.shape):
        raise Unreferable("was computed or loaded")
    return reference


def _reachable_file(source: Source, variable: str) -> ReferencedFile:
    """Returns the file as references name it, or refuses if readers could not reach it.

    It refuses at once, as the other files are likely the same and may be costly to open.
    """
    try:
        return referenced_file(source)
    except Unreachable as why:
        raise SchemaConflict(
            f"{variable!r} cannot be referenced in {source.name}: the file {why}.\n{COPY}."
        ) from None


def _byte_layout(block: VariableBlock, reference: FileVariable, index: ChunkIndex) -> ByteLayout:
    """Returns the byte layout of a selection.

    Without chunks in the file, the chunk shape is the largest box of trailing axes whose bytes are
    adjacent.
    """
    byte_layout = ByteLayout(block.name, block.dims, filters=index.filters)
    if isinstance(index, Chunked):
        return _in_chunks(byte_layout, reference, index)
    box, run = [1] * len(reference.shape), reference.dtypes[0].itemsize
    for own in reversed(range(len(box))):
        axis, size = reference.axes[own], reference.shape[own]
        if size > 1 and not (_is_run(reference.selection[axis]) and index.strides[axis] == run):
            break
        box[own], run = size, run * size
    if math.prod(box) == 1 and math.prod(reference.shape[1:]) > 1:
        return byte_layout.blocked(_REARRANGED)
    return replace(byte_layout, chunks=tuple(box), contiguous=True, skipped=(0,) * len(box))


def _in_chunks(byte_layout: ByteLayout, reference: FileVariable, index: Chunked) -> ByteLayout:
    """Completes the byte layout of a chunked variable.

    It gets an obstacle if the selection thins or reorders the values inside a chunk.
    """
    long = [axis for axis, size in enumerate(index.chunks) if size > 1]
    in_order = [axis for axis in reference.axes if axis in long] == long
    if not in_order or not all(_is_run(reference.selection[axis]) for axis in long):
        return byte_layout.blocked(_REARRANGED)
    starts = [chosen if isinstance(chosen, int) else chosen[0] for chosen in reference.selection]
    return replace(
        byte_layout,
        chunks=tuple(index.chunks[axis] for axis in reference.axes),
        skipped=tuple(int(starts[axis]) % index.chunks[axis] for axis in reference.axes),
        blanks=index.blanks,
        blank=index.blank.tobytes(),
    )


def _is_run(chosen: int | range | np.ndarray) -> bool:
    """Returns whether the indices are consecutive and rising."""
    return isinstance(chosen, range) and (chosen.step == 1 or len(chosen) == 1)
