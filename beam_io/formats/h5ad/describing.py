"""From a staged handle or any AnnData to its description and its blocks."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import anndata
import h5py
import numpy as np
import pandas as pd
import scipy.sparse

from beam_io.errors import InvalidArgument, UnreadableFile
from beam_io.formats import hdf5, sniffing
from beam_io.formats.h5ad import extras, opening
from beam_io.formats.h5ad.columns import StagedCells, Unsupported, loaded_column, staged_column
from beam_io.formats.h5ad.elements import Elements, from_anndata, from_file
from beam_io.formats.h5ad.matrices import LoadedRows, StagedRows, band_edges, sparse_form
from beam_io.formats.h5ad.opening import StagedAnnData
from beam_io.formats.keys import identify
from beam_io.formats.protocol import BLOCK_BYTES, Parcel, parcels
from beam_io.formats.sniffing import File
from beam_io.planning import grid
from beam_io.planning.h5ad.columns import Conversion
from beam_io.planning.h5ad.description import (
    BAND_ELEMENTS,
    Cells,
    Column,
    ColumnBlock,
    Description,
    Extra,
    ExtraBlock,
    Frame,
    GeneColumn,
    Genes,
    Matrix,
    MatrixBlock,
    NamesBlock,
)
from beam_io.planning.h5ad.names import NameSample
from beam_io.planning.layout import Loaded
from beam_io.planning.values import Values, as_text, digest, item_bytes, native
from beam_io.storage.source import Source

_STAGED_BLOCK_ROWS = 2**20
_LOADED_BLOCK_ROWS = 2**17
Sized = tuple[Any, int]


def describe(key: Any, value: Any) -> Iterator[Parcel | Description]:
    if isinstance(value, anndata.AnnData):
        value = value.to_memory() if value.isbacked else value
        origin = getattr(value, opening.ORIGIN, None)
        yield from _Describer(key, origin, from_anndata(value, with_x=True)).run()
    elif isinstance(value, StagedAnnData):
        source = opening.source_of(value)
        # Gathered first, so that the file is closed while later steps run.
        with sniffing.opened(source) as file, opening.reading(file):
            elements = from_file(file, value.shape)
            for name, frame in opening.edits(value).items():
                elements.obs = frame if name == "obs" else elements.obs
                elements.genes |= {"var": frame} if name == "var" else {}
            items = list(_Describer(key, source.origin, elements, source, file).run())
        yield from items
    else:
        raise InvalidArgument(
            f"Expected (key, AnnData or staged handle), but the value is a {type(value).__name__}. "
            "Put OpenH5AD before this transform."
        )


class _Describer:
    def __init__(
        self,
        key: Any,
        origin: Any,
        elements: Elements,
        source: Source | None = None,
        file: File | None = None,
    ) -> None:
        self.elements, self.source, self.file = elements, source, file
        self.rows, self.notes = elements.shape[0], elements.notes
        self.frames: list[Frame] = []
        self.matrices: list[Matrix] = []
        self.entries: list[tuple[str, int, int]] = []
        self.extras: list[Extra] = []
        self.contents: list[str] = []
        self.carried = 0

        self.names = self._index(elements.obs)
        sample, digests = NameSample(), []
        for start in range(0, self.rows, _LOADED_BLOCK_ROWS):
            names = self._text(
                self.names[0], self.names[1].cut(start, min(start + _LOADED_BLOCK_ROWS, self.rows))
            )
            sample.add_names("", names)
            digests.append(digest(names))
        self.genes = {path: self._genes(path, frame) for path, frame in elements.genes.items()}
        self.input = identify(key, origin, digest(digests, self.genes["var"].names))
        self.sample = replace(sample, hashes={self.input.id: sample.of([""])})

    def run(self) -> Iterator[Parcel | Description]:
        source = self.input
        yield from parcels(self._blocks(), source.id, source.name, source.origin.max_concurrency)
        columns = [c for genes in self.genes.values() for c in genes.columns]
        var = [digest(c.column.name, c.column.categories, c.values, c.missing) for c in columns]
        content = digest(
            source.content, self.contents, var, [extra.digest for extra in self.extras]
        )
        yield Description(
            replace(
                source, content=content, carried=self.carried, referenced=self.source is not None
            ),
            self.rows,
            tuple(self.genes.values()),
            tuple(self.frames),
            tuple(self.matrices),
            tuple(self.entries),
            tuple(self.extras),
            tuple(dict.fromkeys(self.notes)),
            self.sample,
        )

    @contextlib.contextmanager
    def _or_left_out(self, what: str) -> Iterator[None]:
        try:
            yield
        except Unsupported as reason:
            self.notes.append(f"Left out {what}: {reason}.")

    def _column(self, name: str, data: Any) -> tuple[Column, Cells]:
        if isinstance(data, h5py.HLObject):
            assert self.source is not None
            return staged_column(name, data, self.source, self.rows)
        return loaded_column(name, data)

    def _index(self, frame: Any) -> tuple[Column, Cells]:
        if not isinstance(frame, pd.DataFrame):
            return self._column("", frame[as_text(frame.attrs["_index"])])
        return loaded_column("", np.asarray(frame.index.map(str), object))

    def _text(self, column: Column, cells: Cells) -> np.ndarray:
        staged = isinstance(cells, StagedCells) and self.file is not None
        read = cells.read_from(self.file.hdf5) if staged else cells.read()  # type: ignore[attr-defined, union-attr]
        return Conversion.between(column, Column("", "|O"), "a name").apply(*read)[0]

    def _genes(self, path: str, frame: pd.DataFrame) -> Genes:
        columns = []
        for name, data in extras.frame_columns(path, frame, self.notes).items():
            with self._or_left_out(f"{path}[{name!r}]"):
                column, cells = loaded_column(name, data)
                columns.append(
                    GeneColumn(
                        column, Values.of(cells.values, True), Values.of(cells.missing, True)
                    )
                )
        names = Values.of(self._text(*self._index(frame)), compress=True)
        return Genes(path, extras.index_name(frame.index.name), names, tuple(columns))

    def _blocks(self) -> Iterator[Sized]:
        yield from self._frame("obs", self.elements.obs)
        for path, value in self.elements.stacked.items():
            with self._or_left_out(path):
                is_frame = isinstance(value, h5py.Group) and "_index" in value.attrs
                yield from (
                    self._frame if is_frame or isinstance(value, pd.DataFrame) else self._matrix
                )(path, value)
        present = {
            f"{frame.path}/{column.name}" for frame in self.frames for column in frame.columns
        }
        present |= {matrix.path for matrix in self.matrices}
        for start, stop, cells, size in self._cut(self.names[1]):
            yield NamesBlock(self.names[0], start, stop, cells, frozenset(present)), size
        for path, value in self.elements.fixed.items():
            with self._or_left_out(path):
                yield from self._extra(path, value)

    def _carry(self, *arrays: np.ndarray) -> int:
        self.contents.append(digest(*arrays))
        size = sum(array.size * item_bytes(array.dtype) for array in arrays)
        self.carried += size
        return size

    def _cut(self, cells: Cells) -> Iterator[tuple[int, int, Cells, int]]:
        step = _STAGED_BLOCK_ROWS if cells.source else _LOADED_BLOCK_ROWS
        for start in range(0, self.rows, step):
            part = cells.cut(start, stop := min(start + step, self.rows))
            yield start, stop, part, 0 if part.source else self._carry(*part.read())

    def _frame(self, path: str, frame: Any) -> Iterator[Sized]:
        columns = []
        for name, data in extras.frame_columns(path, frame, self.notes).items():
            with self._or_left_out(f"{path}[{name!r}]"):
                column, cells = self._column(name, data)
                columns.append(column)
                self.contents.append(digest(path, name, column.dtype, column.categories))
                for start, stop, part, size in self._cut(cells):
                    yield ColumnBlock(path, column, start, stop, part), size
        own = (
            frame.index.name if isinstance(frame, pd.DataFrame) else as_text(frame.attrs["_index"])
        )
        self.frames.append(Frame(path, extras.index_name(own), tuple(columns)))

    def _matrix(self, path: str, value: Any) -> Iterator[Sized]:
        staged = isinstance(value, h5py.HLObject)
        if staged:
            form = sparse_form(value)
            if form is None and not isinstance(value, h5py.Dataset):
                raise Unsupported(f"it is stored as {value.attrs.get('encoding-type', 'a group')}")
            (layout, shape), dtype = (
                form or ("dense", value.shape),
                hdf5.loaded_type(value["data"] if form else value),
            )
        else:
            value = value.compute() if hasattr(value, "compute") else value
            if not (scipy.sparse.issparse(value) or isinstance(value, np.ndarray)):
                raise Unsupported(f"it is a {type(value).__name__}")
            value = (
                np.asarray(value)
                if isinstance(value, np.ndarray)
                else scipy.sparse.csr_matrix(value)
            )
            value = extras.plain(value) if value.dtype.kind in "OSUT" else value
            layout, shape, dtype = (
                "dense" if isinstance(value, np.ndarray) else "csr",
                value.shape,
                native(value.dtype),
            )
        if dtype.kind not in "biufcO":
            raise Unsupported(f"it holds {dtype} values")
        grain = value.chunks[0] if staged and layout == "dense" and value.chunks else 1
        matrix = Matrix(path, layout != "dense", dtype.str, shape[1:], grain)
        genes = self.genes[matrix.genes].names if matrix.genes in self.genes else None
        expected = (
            self.rows,
            *(genes.shape if genes else (self.rows,) if matrix.pairwise else shape[1:]),
        )
        if tuple(shape) != expected or (matrix.genes and genes is None):
            name = self.source.name if self.source else self.input.name
            raise UnreadableFile(
                f"{path} in {name} has the shape {shape}, which does not fit obs and var.\n"
                "Write the file again."
            )
        self.matrices.append(matrix := replace(matrix, tail=()) if matrix.pairwise else matrix)
        self.contents.append(digest(path, dtype.str, shape))

        for start, stop, rows, counts, size in (
            self._staged_rows(value, layout, shape) if staged else self._loaded_rows(value)
        ):
            frozen = (
                None
                if counts is None
                else Values.of(counts.astype(np.min_scalar_type(counts.max())), True)
            )
            self.entries += [] if counts is None else [(path, start, int(counts.sum()))]
            yield MatrixBlock(matrix, start, stop, rows, genes, frozen), size

    def _staged_rows(self, node: Any, layout: str, shape: grid.Shape) -> Iterator[tuple[Any, ...]]:
        assert self.source is not None and self.file is not None
        rows = StagedRows(self.source, node.name, layout, shape, 0, self.rows)
        counts = None if layout == "dense" else rows.counts(self.file)
        for start in range(0, self.rows, _STAGED_BLOCK_ROWS):
            stop = min(start + _STAGED_BLOCK_ROWS, self.rows)
            yield (
                start,
                stop,
                rows.cut(start, stop),
                None if counts is None else counts[start:stop],
                0,
            )

    def _loaded_rows(self, matrix: Any) -> Iterator[tuple[Any, ...]]:
        dense = isinstance(matrix, np.ndarray)
        indptr = np.arange(self.rows + 1) * math.prod(matrix.shape[1:]) if dense else matrix.indptr
        for start, stop in band_edges(
            indptr, min(BAND_ELEMENTS, BLOCK_BYTES // item_bytes(matrix.dtype))
        ):
            band = matrix[start:stop]
            arrays = (band,) if dense else (band.data, band.indices, band.indptr)
            yield (
                start,
                stop,
                LoadedRows(band),
                None if dense else np.diff(band.indptr),
                self._carry(*arrays),
            )

    def _extra(self, path: str, value: Any) -> Iterator[Sized]:
        leaves = extras.flatten(path, value, self.notes)
        self.extras.append(Extra(path, extras.digest_of(leaves), tuple(node for node, _ in leaves)))
        for node, values in leaves:
            if isinstance(values, h5py.Dataset):
                assert self.source is not None
                region = grid.whole(node.shape)
                yield (
                    ExtraBlock(
                        node.path, region, extras.StagedRegion(self.source, values.name, region)
                    ),
                    0,
                )
            elif values is not None:
                for region in grid.bounded(
                    grid.whole(node.shape), BLOCK_BYTES // item_bytes(node.dtype)
                ):
                    part = values[grid.slices(region)]
                    yield ExtraBlock(node.path, region, Loaded((part,))), self._carry(part)
