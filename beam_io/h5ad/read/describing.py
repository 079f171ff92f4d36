"""This module turns a handle or an AnnData into its blocks and its description."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import pandas as pd
import scipy.sparse

from beam_io.engine import grid
from beam_io.engine.combiner import BLOCK_BYTES, Block
from beam_io.engine.inputs import Input, identify
from beam_io.engine.lazy_arrays import InMemory, LazyArray
from beam_io.errors import InvalidArgument, UnreadableFile
from beam_io.h5ad.cells.barcodes import hash_names
from beam_io.h5ad.column_conversion import as_names
from beam_io.h5ad.combine.gene_names import share_of_ids
from beam_io.h5ad.description import (
    NAMES,
    Column,
    ColumnBlock,
    Extra,
    ExtraBlock,
    Frame,
    Genes,
    Matrix,
    MatrixBlock,
    NamesBlock,
    SampleDescription,
)
from beam_io.h5ad.read import digests, extras, loading, opening, tree
from beam_io.h5ad.read.columns import (
    Unsupported,
    loaded_column,
    loaded_gene_column,
    names_of,
    packed_names,
    staged_column,
    staged_gene_column,
)
from beam_io.h5ad.read.elements import Elements, Symbols, from_anndata, loaded_matrix, renamed
from beam_io.h5ad.read.evidence import Evidence
from beam_io.h5ad.read.frames import StoredFrame, Table, is_frame
from beam_io.h5ad.read.gene_choices import FORMER_NAME
from beam_io.h5ad.read.lazy_elements import InFile
from beam_io.h5ad.read.opening import StagedAnnData
from beam_io.h5ad.read.provenance import Provenance
from beam_io.h5ad.row_selection import take_rows
from beam_io.h5ad.rows import Band, Rows, band_edges, narrowed
from beam_io.h5ad.sample_sheets import Constants
from beam_io.limits import LIMITS
from beam_io.storage.bad_files import UNREADABLE, BadFile
from beam_io.storage.source import Source
from beam_io.stores.opening import Container
from beam_io.values import Values, digest, item_bytes, native

_STAGED_BLOCK_ROWS = 2**20
_LOADED_BLOCK_ROWS = 2**17


def describe(
    key: object, value: object, is_known: Callable[[Input], bool]
) -> Iterator[Block | SampleDescription | BadFile]:
    """Yields an input's blocks and then its description. For an input that the store has already,
    it yields only a stub, and a handle's file is not opened. A handle whose file proves to be
    unreadable yields only a `BadFile`."""
    if not isinstance(value, StagedAnnData):
        yield from _of_loaded(key, value, is_known)
    elif is_known(source := _unopened_input(key, value)):
        yield SampleDescription(source)
    else:
        try:
            # Gathered first, so that the file is closed while later steps run.
            items = list(_of_handle(key, value, source, is_known))
        except UNREADABLE as error:
            selection = opening.selection_of(value)
            bad = BadFile.of_source(error, selection.source)
            yield replace(bad, allowance=selection.allowance, key=key)
        else:
            yield from items


def _of_loaded(
    key: object, value: object, is_known: Callable[[Input], bool]
) -> Iterator[Block | SampleDescription]:
    import anndata

    if not isinstance(value, anndata.AnnData):
        raise InvalidArgument(
            f"Expected (key, AnnData or staged handle), but the value is a {type(value).__name__}. "
            "Put OpenH5AD before this transform."
        )
    data = value.to_memory() if value.isbacked else value
    elements, provenance = from_anndata(data), Provenance.of(data)
    elements.notes += provenance.notes
    elements.x, elements.chosen = provenance.x, dict(provenance.chosen)
    # A copy has lost its provenance, but still shows what `var_index` replaced.
    elements.symbols = (
        provenance.symbols if provenance.origin else Symbols(FORMER_NAME, guessed=True)
    )
    whole = "-".join(digests.of_loaded(elements))
    source = identify(key, provenance.origin, whole)
    options = source.options if provenance.options is None else provenance.options
    if is_known(source := replace(source, view=whole, digest=whole, options=options)):
        yield SampleDescription(source)
    else:
        yield from _Describer(key, source, elements, len(data)).run()


def _of_handle(
    key: object, handle: StagedAnnData, source: Input, is_known: Callable[[Input], bool]
) -> Iterator[Block | SampleDescription]:
    selection = opening.staged(handle, lambda other: not is_known(_unopened_input(key, other)))
    cells = digest(digests.of_file(selection.source), selection.taken[0])
    source = replace(source, digest=f"{cells}-{source.view}")
    with selection.open(opening.edits(handle)) as elements:
        yield from _Describer(key, source, elements, handle.shape[0]).run()


def _unopened_input(key: object, handle: StagedAnnData) -> Input:
    """Identifies a handle without opening its file. The view digests its options, its indexing and
    its changed frames."""
    selection, edits = opening.selection_of(handle), opening.edits(handle)
    frames = sorted((name, digests.of_frame(frame)) for name, frame in edits.items())
    chosen = *selection.choices.identity, selection.raw_join
    how = digest(chosen, digests.of_constants(selection.constants), *selection.taken, frames)
    return replace(identify(key, selection.source.origin, how), view=how, options=selection.options)


@functools.lru_cache(maxsize=8)
def _are_ids(names: Values) -> bool:
    return share_of_ids(names.array()) > 0.9


class _Describer:
    """Walks through the elements of one input. It yields their blocks, and meanwhile collects what
    the description will say of them."""

    def __init__(self, key: object, source: Input, elements: Elements, rows: int) -> None:
        """Reads the names of cells and genes first, since they make the ID that every block
        carries."""
        self.elements, self.rows, self.notes = elements, rows, elements.notes
        self.frames: list[Frame] = []
        self.matrices: list[Matrix] = []
        self.entries: list[tuple[str, int, int]] = []
        self.extras: list[Extra] = []
        self.evidence = Evidence(elements)

        self.names = self._index(elements.frames["obs"])
        hashes = [np.empty(0, np.uint64)]
        for span in self._spans(_LOADED_BLOCK_ROWS):
            hashes.append(hash_names(self._text(self.names[0], self.names[1].cut((span,)))))
        self.hashes = np.concatenate(hashes)
        self.genes = {p: self._genes(p, own) for p, own in elements.frames.items() if p != "obs"}
        # Elements with one key and the same names are one element, whatever their values.
        outline = digest(self.hashes, self.genes["var"].names)
        self.input = replace(source, id=identify(key, source.origin, outline).id)
        self.owner = self.input.id, self.input.name

    @property
    def staged(self) -> tuple[Source, Container]:
        assert self.elements.staged is not None
        return self.elements.staged

    def run(self) -> Iterator[Block | SampleDescription]:
        yield from self._blocks()
        scales = self.evidence.scales()
        kept = self.evidence.without_false_log1p(self.extras, scales.get("X"))
        yield SampleDescription(
            self.input,
            self.rows,
            tuple(self.genes.values()),
            tuple(self.frames),
            tuple(self.matrices),
            tuple(self.entries),
            tuple(kept),
            tuple(dict.fromkeys(self.notes)),
            tuple(scales.items()),
            self.elements.x,
            tuple(self.elements.chosen.items()),
            self.elements.unfiltered,
        )

    def _column(self, name: str, data: object, size: int) -> tuple[Column, LazyArray]:
        """Describes a column and returns its lazy values for the selected cells. `size` is the
        length of its frame before any cells were selected."""
        if isinstance(loading.usable(data), tree.Node):
            column, cells = staged_column(name, data, *self.staged, size)
            taken = self.elements.cells
            return column, cells if taken is None else take_rows(cells, taken)
        # The one value of a constant column repeats.
        column, loaded = loaded_column(name, data)
        return column, replace(loaded, shape=(self.rows,))

    def _index(self, frame: Table) -> tuple[Column, LazyArray]:
        """Describes a frame's index as if it were a column, and returns its lazy values."""
        if isinstance(frame, StoredFrame):
            with loading.as_unreadable("The index of obs", self.elements.name):
                return self._column("", frame.index, len(frame))
        return loaded_column("", names_of(frame.index))

    def _text(self, column: Column, cells: LazyArray) -> np.ndarray:
        """Loads the lazy values of an index as text."""
        read = cells.read_from(self.staged[1]) if isinstance(cells, InFile) else cells.read()
        return as_names(column, *read)

    def _genes(self, path: str, frame: Table) -> Genes:
        """Packs var or raw/var, with all its values, for the planner."""
        names, columns = self._gene_names(path, frame), []
        for name, data in extras.frame_columns(path, frame, self.notes).items():
            with self.elements.or_left_out(f"{path}[{name!r}]"):
                if isinstance(loading.usable(data), tree.Node):
                    columns.append(staged_gene_column(name, data, *self.staged, *names.shape))
                else:
                    columns.append(loaded_gene_column(name, data))
        # The options that say where the symbols are have loaded var.
        loaded = path == "var" and isinstance(frame, pd.DataFrame)
        symbols = self._symbols(frame, names) if loaded else ()
        return Genes(path, extras.index_name(frame), names, tuple(columns), symbols)

    def _gene_names(self, path: str, frame: Table) -> Values:
        if isinstance(frame, StoredFrame):
            with loading.as_unreadable(path, self.elements.name):
                found = staged_gene_column("", frame.index, *self.staged, len(frame))
            if found.column == NAMES:
                return found.values
            frame = replace(frame, columns={}).load(path, self.elements.name)
        return packed_names(frame.index)

    def _symbols(self, var: pd.DataFrame, names: Values) -> tuple[Values, ...]:
        """Returns `Genes.symbols`. A gene without a symbol goes by its name."""
        if (symbols := self.elements.symbols) is None:
            return ()
        found = var.get(symbols.column, symbols.values)
        if found is None:
            return ()
        if (labels := pd.Index(found)).hasnans:
            labels = pd.Index(np.where(labels.isna(), names.array(), names_of(labels)))
        own = packed_names(labels)
        return () if symbols.guessed and _are_ids(own) else (own, *[names] * symbols.guessed)

    def _blocks(self) -> Iterator[Block]:
        """Yields the blocks of every element. The names follow the columns and matrices, because
        their block lists which of those the input has."""
        yield from self._frame("obs", self.elements.frames["obs"], self.elements.constants)
        for path, value in self.elements.stacked().items():
            with self.elements.or_left_out(path):
                if isinstance(opened := self.elements.opened(value), pd.DataFrame | StoredFrame):
                    yield from self._frame(path, opened, {})
                else:
                    yield from self._matrix(path, opened)
        present = {f"{frame.path}/{c.name}" for frame in self.frames for c in frame.columns}
        present |= {matrix.path for matrix in self.matrices}
        for start, stop, cells in self._cut(self.names[1]):
            yield NamesBlock(*self.owner, cells, start, stop, self.names[0], frozenset(present))
        yield self.evidence.hashes_block(self.owner, self.hashes, self.genes["var"].names)
        for path, value in self.elements.fixed():
            with self.elements.or_left_out(path):
                yield from self._extra(path, value)

    def _spans(self, step: int) -> list[tuple[int, int]]:
        """Splits the input's cells into (start, stop) spans of `step` rows."""
        return [span for _, (span,) in grid.split(((0, self.rows),), (step,))]

    def _cut(self, cells: LazyArray) -> Iterator[tuple[int, int, LazyArray]]:
        """Yields the start, stop and values of each block of a column. Loaded values travel with
        their blocks, so those are cut smaller. So are those of a remote file, to be loaded too."""
        step = _STAGED_BLOCK_ROWS if cells.sources else _LOADED_BLOCK_ROWS
        if any(source.remote and not source.is_store for source in cells.sources):
            step = _LOADED_BLOCK_ROWS // 2
        for span in self._spans(step):
            yield *span, cells.cut((span,))

    def _frame(self, path: str, frame: Table, constants: Constants) -> Iterator[Block]:
        """Yields the blocks of obs or of a data frame in obsm, and records its columns."""
        columns = []
        size = self.rows if self.elements.cells is None else len(frame)
        for name, data in extras.frame_columns(path, frame, self.notes, constants).items():
            with self.elements.or_left_out(f"{path}[{name!r}]"):
                column, cells = self._column(name, data, size)
                columns.append(column)
                for start, stop, part in self._cut(cells):
                    yield ColumnBlock(*self.owner, part, start, stop, path, column)
        index = extras.index_name(frame)
        # A frame in the file does not follow obs where that was given other names.
        in_step = type(frame) is type(self.elements.frames["obs"]) and index not in constants
        shared = in_step and extras.index_is_column(frame)
        self.frames.append(Frame(path, index, tuple(columns), shared))

    def _matrix(self, path: str, value: object) -> Iterator[Block]:
        """Yields the blocks of a matrix and records its type, once its shape fits obs and var."""
        if isinstance(value, Rows):
            sparse, shape, dtype = value.counts is not None, value.shape, value.dtype
            source_chunks, parts = value.source_chunks, value.split(self._spans(_STAGED_BLOCK_ROWS))
        else:
            value = loaded = loaded_matrix(value)
            sparse, shape, dtype = scipy.sparse.issparse(loaded), loaded.shape, native(loaded.dtype)
            source_chunks, parts = 1, self._loaded_rows(loaded)
        if dtype.kind not in "biufcO":
            damaged = isinstance(value, Rows) and not path.startswith("obsm/")
            raise (ValueError if damaged else Unsupported)(f"it holds {dtype} values")
        matrix = Matrix(path, sparse, dtype.str, shape[1:], source_chunks)
        genes = self.genes[matrix.genes].names if matrix.genes in self.genes else None
        expected = genes.shape if genes else (self.rows,) if matrix.pairwise else shape[1:]
        if tuple(shape) != (self.rows, *expected) or (matrix.genes and genes is None):
            raise UnreadableFile(
                f"{path} in {self.input.name} has the shape {shape}, which does not fit obs and "
                "var.\nWrite the file again."
            )
        self.matrices.append(matrix := replace(matrix, tail=()) if matrix.pairwise else matrix)
        if matrix.genes and dtype.kind in "biuf":
            self.evidence.add_matrix(path, value)

        start, width = 0, shape[1] if shape[1:] else 0
        for part in parts:
            stop, counts = start + part.shape[0], None
            if part.counts is not None:
                counts = narrowed(part.counts.array(), compress=True)
                self.entries.append((path, start, part.values.shape[0]))
            yield MatrixBlock(*self.owner, part.values, start, stop, matrix, width, genes, counts)
            start = stop

    def _loaded_rows(self, matrix: Band) -> Iterator[Rows]:
        """Cuts a loaded matrix into parts that are small enough to travel as blocks."""
        if isinstance(matrix, np.ndarray):
            indptr = np.arange(self.rows + 1) * math.prod(matrix.shape[1:])
        else:
            indptr = matrix.indptr
        most = min(LIMITS.band_elements, BLOCK_BYTES // item_bytes(matrix.dtype))
        for start, stop in band_edges(indptr, most):
            yield Rows.of(matrix[start:stop])

    def _extra(self, path: str, value: object) -> Iterator[Block]:
        """Yields the blocks of one entry of uns, varm or varp, and records its nodes and digest."""
        genes = self.genes.get(path.partition("m/")[0])
        if genes and (is_frame(value) or isinstance(value, pd.DataFrame)):
            value = renamed(loading.read(value), pd.Index(genes.names.array()))
        leaves = extras.flatten(path, value, self.notes)
        self.extras.append(
            Extra(path, digests.of_leaves(leaves), tuple(node for node, _ in leaves))
        )
        for node, values in leaves:
            whole = grid.whole(node.shape)
            if isinstance(values, tree.Array):
                yield ExtraBlock(*self.owner, InFile.of(self.staged[0], values), node.path, whole)
            elif values is not None:
                for region in grid.bounded(whole, BLOCK_BYTES // item_bytes(values.dtype)):
                    part = InMemory.of(values[grid.slices(region)])
                    yield ExtraBlock(*self.owner, part, node.path, region)
