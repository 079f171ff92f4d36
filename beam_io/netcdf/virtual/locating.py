"""From a dataset's blocks to where their bytes lie, for references."""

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
from beam_io.netcdf.description import DatasetDescription, VariableBlock
from beam_io.netcdf.read.lazy_variables import FileVariable, LazyValues, Selection, find_selection
from beam_io.netcdf.virtual.byte_layout import COPY, Storage, VirtualDescription
from beam_io.netcdf.virtual.chunk_index import (
    Chunked,
    ChunkIndex,
    Strided,
    Unreferable,
    read_indexes,
)
from beam_io.storage.referenced_files import ReferencedFile, Unreachable, referenced_file
from beam_io.storage.source import Source

Selections = Mapping[str, tuple[Selection, LazyValues] | None]
_REARRANGED = "was thinned or reordered inside its chunks by a step before the writer"


@dataclass(frozen=True)
class LocatedBlock(VariableBlock):
    reference: FileVariable
    """Gives the same numbers as `values`, which may be loaded."""
    index: ChunkIndex
    referenced_file: ReferencedFile

    def byte_ranges(
        self, part: FileVariable, axes: tuple[int | None, ...], shape: Shape, chunks: Shape
    ) -> ByteRanges:
        """For a part of `reference` that is whole chunks of the store. `axes` are `Recoded`'s."""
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
    """To be taken before anything reads the dataset, since xarray then keeps the values instead."""
    if isinstance(dataset, xr.DataArray) and dataset.name is not None:
        dataset = dataset.to_dataset()
    variables = dataset.variables if isinstance(dataset, xr.Dataset) else {}
    return {str(name): find_selection(variable) for name, variable in variables.items()}


def locate(
    described: Iterator[Block | DatasetDescription], selected: Selections
) -> Iterator[Block | VirtualDescription]:
    """The blocks and the description, with what each source's chunk indexes add to them."""
    wanted: dict[Source, list[tuple[VariableBlock, FileVariable]]] = {}
    storages: dict[str, Storage] = {}
    for item in described:
        if isinstance(item, DatasetDescription):
            description = item
            continue
        assert isinstance(item, VariableBlock)
        try:
            reference = _reference(item, selected[item.name])
            wanted.setdefault(reference.source, []).append((item, reference))
        except Unreferable as obstacle:
            storages[item.name] = Storage(item.name, obstacle=str(obstacle))
            yield item

    referenced_files = []
    for source, blocks in wanted.items():
        referenced_files.append(file := _referent(source, blocks[0][0].name))
        ranged = source if source.ranged else replace(source, ranged=True)
        indexes = read_indexes(ranged, (reference.array for _, reference in blocks))
        for block, reference in blocks:
            if ranged is not source:
                reference = replace(reference, source=ranged)
                lazy = isinstance(block.values, FileVariable)
                block = replace(block, values=reference) if lazy else block
            if isinstance(index := indexes[reference.array.address], str):
                storages[block.name] = Storage(block.name, obstacle=index)
                yield block
            else:
                storages[block.name] = _storage(block, reference, index)
                yield LocatedBlock(
                    **vars(block), reference=reference, index=index, referenced_file=file
                )
    own = {field.name: getattr(description, field.name) for field in fields(description)}
    yield VirtualDescription(
        **own, storages=tuple(storages.values()), referenced_files=tuple(referenced_files)
    )


def _reference(block: VariableBlock, selected: tuple[Selection, LazyValues] | None) -> FileVariable:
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


def _referent(source: Source, variable: str) -> ReferencedFile:
    """Refuses at once, as the other files are likely the same and may be costly to open."""
    try:
        return referenced_file(source)
    except Unreachable as why:
        raise SchemaConflict(
            f"{variable!r} cannot be referenced in {source.name}: the file {why}.\n{COPY}."
        ) from None


def _storage(block: VariableBlock, reference: FileVariable, index: ChunkIndex) -> Storage:
    storage = Storage(block.name, block.dims, filters=index.filters)
    if isinstance(index, Chunked):
        return _in_chunks(storage, reference, index)
    box, run = [1] * len(reference.shape), reference.dtypes[0].itemsize
    for own in reversed(range(len(box))):
        axis, size = reference.axes[own], reference.shape[own]
        if size > 1 and not (_is_run(reference.selection[axis]) and index.strides[axis] == run):
            break
        box[own], run = size, run * size
    if math.prod(box) == 1 and math.prod(reference.shape[1:]) > 1:
        return storage.blocked(_REARRANGED)
    return replace(storage, chunks=tuple(box), contiguous=True, skipped=(0,) * len(box))


def _in_chunks(storage: Storage, reference: FileVariable, index: Chunked) -> Storage:
    long = [axis for axis, size in enumerate(index.chunks) if size > 1]
    in_order = [axis for axis in reference.axes if axis in long] == long
    if not in_order or not all(_is_run(reference.selection[axis]) for axis in long):
        return storage.blocked(_REARRANGED)
    starts = [chosen if isinstance(chosen, int) else chosen[0] for chosen in reference.selection]
    return replace(
        storage,
        chunks=tuple(index.chunks[axis] for axis in reference.axes),
        skipped=tuple(int(starts[axis]) % index.chunks[axis] for axis in reference.axes),
        blanks=index.blanks,
        blank=index.blank.tobytes(),
    )


def _is_run(chosen: int | range | np.ndarray) -> bool:
    return isinstance(chosen, range) and (chosen.step == 1 or len(chosen) == 1)
