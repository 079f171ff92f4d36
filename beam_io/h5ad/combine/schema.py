"""The second half of planning: the store's arrays, with every input's offsets in them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace

import numpy as np
from msgspec import structs

from beam_io.engine.combiner import Schema
from beam_io.engine.grid import Shape
from beam_io.engine.layout import ArrayGroup, Layout, Piece
from beam_io.engine.permutation import Permutation
from beam_io.engine.target import REBUILD
from beam_io.errors import SchemaConflict
from beam_io.h5ad import nodes
from beam_io.h5ad.cells import metrics
from beam_io.h5ad.cells.kept import Kept
from beam_io.h5ad.cells.normalisation import Treatment
from beam_io.h5ad.cells.screening import Screened
from beam_io.h5ad.combine import sample_labels, stale_annotations, var
from beam_io.h5ad.combine.aligned import Loaded
from beam_io.h5ad.combine.arrays import (
    StoreArrays,
    matrix_grid,
    plain_columns,
    specs,
)
from beam_io.h5ad.combine.cell_names import Repeating
from beam_io.h5ad.combine.column_types import with_categories
from beam_io.h5ad.combine.counts import rescaled
from beam_io.h5ad.combine.draft import AtlasDraft
from beam_io.h5ad.combine.existing import KEPT_OPTIONS
from beam_io.h5ad.combine.pieces import AtlasPlacement, Slot, absent_cells, absent_rows
from beam_io.h5ad.combine.questions import Answer
from beam_io.h5ad.combine.recognition import check_twins
from beam_io.h5ad.description import Column, Frame, Matrix, Node, SampleDescription
from beam_io.limits import LIMITS
from beam_io.manifest.states import AtlasState, SavedColumn, SavedMatrix, SavedSample, SavedScale
from beam_io.text import MiB, count, listed
from beam_io.values import Values, item_bytes


def make_schema(draft: AtlasDraft, answers: Sequence[Answer]) -> Schema[AtlasPlacement]:
    """Plans the store from the draft and from the workers' answers about cells and genes."""
    if not draft.files:
        layout = Layout({}, (), (), tuple(draft.findings.notes), kept=draft.records)
        return Schema(layout, AtlasPlacement())
    screened = [answer for answer in answers if isinstance(answer, Screened)]
    repeats = [answer for answer in answers if isinstance(answer, Repeating)]
    check_twins([pair for found in repeats for pair in found.twins], draft.findings)
    kept = Kept.of(draft, screened)
    _complete_draft(draft, kept, screened)
    repeating = {name for found in repeats for name in found.inputs}
    if repeating and draft.options.index_unique is None:
        names = listed(file.input.name for file in draft.files if file.input.id in repeating)
        draft.findings.warn(
            f"Cell names repeat across files, in {names}. "
            'Set index_unique="-" (--index-unique -) to give each its file\'s label as a suffix.'
        )
    return _Builder(draft, kept, repeating).build([a for a in answers if isinstance(a, Loaded)])


def _complete_draft(draft: AtlasDraft, kept: Kept, screened: Sequence[Screened]) -> None:
    """Completes the draft with the genes that stay, and the categories that plain columns bring."""
    order = kept.genes["var"]
    draft.genes["var"] = order.keep(draft.genes["var"])
    for path, matrix in draft.matrices.items():
        draft.matrices[path] = (
            replace(matrix, tail=(order.size,)) if matrix.genes == "var" else matrix
        )
    offered = {pair for found in screened for pair in found.distinct}
    for path, frame in draft.frames.items():
        columns = []
        for column in frame.columns:
            own = [values for at, values in offered if at == f"{path}/{column.name}"]
            columns.append(with_categories(f"{path}[{column.name!r}]", column, own, draft.findings))
        draft.frames[path] = replace(frame, columns=tuple(columns))
    draft.findings.raise_conflicts()


class _Builder:
    """Lays out the AnnData store, one element at a time.

    Its `slots` say at which row each input's cells begin. Its `starts` say at which stored value
    each block of a sparse matrix begins, and `block_starts` has the row and the value for the
    blocks of X, from which the cell metrics are computed.
    """

    def __init__(self, draft: AtlasDraft, kept: Kept, repeating: set[str]) -> None:
        self.draft, self.options, self.existing = draft, draft.options, draft.existing
        self.kept, self.store = kept, StoreArrays(draft)
        self.stored_rows = self.existing.rows if self.existing else 0
        self.shared_labels = (self.existing.labels if self.existing else []) + draft.labels
        earlier = self.existing.numbered if self.existing else []
        numbered = sample_labels.numbered(draft.labels, earlier)
        self.labels = earlier + numbered
        self.codes = {label: i for i, label in enumerate(dict.fromkeys(self.shared_labels))}
        self.slots, self.rows = {}, self.stored_rows
        for (key, rows), label, own in zip(kept.rows.items(), draft.labels, numbered, strict=True):
            # Where files share a label, it would not make their repeated names unique.
            suffix = own if key in repeating else label
            self.slots[key] = Slot(self.rows, suffix, self.codes[label], kept.masks.get(key))
            self.rows += rows
        self.order = None
        if (seed := self.options.shuffle) is not None:
            self.order = Permutation(seed, self.rows - self.stored_rows, self.stored_rows)
        self.starts: dict[tuple[str, str, int], int] = {}
        self.block_starts: list[tuple[int, int]] = []

    def build(self, loaded: Sequence[Loaded]) -> Schema[AtlasPlacement]:
        draft, store, orders = self.draft, self.store, self.kept.genes
        store.add_groups([nodes.group("", "anndata")])
        store.add_groups(nodes.group(p) for p in ("layers", "obsm", "obsp", "varm", "varp", "uns"))
        if "raw/var" in draft.genes:
            store.add_groups([nodes.group("raw", "raw"), nodes.group("raw/varm")])
        for matrix in draft.matrices.values():
            self._add_matrix(matrix)
        indexes = tuple(filter(None, map(self._add_frame, draft.frames.values())))
        obs = draft.frames["obs"]
        for path, colours in stale_annotations.longer_palettes(obs, store.stored, draft.findings):
            store.add_list(nodes.array(path, object, colours.shape), colours)
        for genes in draft.genes.values():
            var.add_genes(store, draft, genes, self.rows)
        measured = [path for path in orders if var.add_measured(store, draft, path, orders[path])]
        if measured:
            files = np.array(self.labels, object)
            store.add_list(nodes.array(var.MEASURED_FILES, object, files.shape), files)
        var.add_marks(store, draft)
        supplied = var.add_extras(store, draft, orders["var"], loaded)
        if self.order is not None and self.stored_rows:
            draft.findings.warn(
                f"The new cells are shuffled among themselves, and follow the store's "
                f'{count(self.stored_rows, "cell")}. To mix them all, use if_exists="replace".'
            )

        inputs, notes = tuple(file.input for file in draft.files), tuple(draft.findings.notes)
        arrays, state = tuple(store.array_groups), self._state(measured)
        layout = Layout(store.groups, arrays, inputs, notes, state, kept=draft.records)
        placement = AtlasPlacement(
            self.options,
            self.rows,
            self.slots,
            orders,
            draft.matrices,
            self.starts,
            {f"{p}/{c.name}": c for p, frame in draft.frames.items() for c in frame.columns},
            indexes,
            {path: (inputs[0].id, genes) for path, genes in supplied.items()},
            self.order,
            Treatment.of(self.options, draft.log_base),
        )
        return Schema(layout, placement, store.constants)

    def _add_per_cell(self, arrays: Sequence[Node], workspace: int = 0) -> bool:
        """Adds arrays with one value for each cell, and says whether they are new to the store."""
        group = ArrayGroup(specs(arrays, (LIMITS.column_chunk_cells,)), (0,), workspace=workspace)
        return self.store.add(replace(group, permutation=self.order)).continuation is None

    def _add_matrix(self, matrix: Matrix) -> None:
        """Adds a matrix with a row for each cell.

        If an append brings it, the stored cells get empty rows.
        """
        tail = (self.rows,) if matrix.pairwise else matrix.tail
        if self.existing is not None and matrix.path not in self.existing.matrices:
            self.store.constants.append(absent_rows(matrix, tail, 0, self.stored_rows, 0))
        if matrix.sparse:
            self._add_sparse(matrix, tail, summarised=self.options.qc and matrix.path == "X")
        else:
            self._add_dense(matrix, tail)

    def _add_dense(self, matrix: Matrix, tail: Shape) -> None:
        full, item = tuple(max(n, 1) for n in tail), item_bytes(matrix.dtype)
        row, source_chunks = math.prod(full), (matrix.source_chunks, *full)
        chunk, shard = matrix_grid(self.options, row * item, 1)
        band = min(max(LIMITS.band_elements, math.prod(source_chunks)), self.rows * row)
        node = nodes.array(matrix.path, matrix.dtype, (self.rows, *tail))
        arrays = specs([node], (chunk, *full), (shard, *full) if shard else None)
        group = ArrayGroup(arrays, (0,), source_chunks, workspace=band * (16 + 2 * item))
        self.store.add(replace(group, permutation=self.order))

    def _value_counts(self, file: SampleDescription, path: str) -> Iterator[tuple[int, np.ndarray]]:
        """Yields the first row of each of a file's blocks, and how many values the block stores.

        For a shuffle the counts are row by row. A file that lacks the matrix gives zeros.
        """
        if tallies := self.kept.tallies.get((file.input.id, path)):
            genes = self.kept.genes["var"].kept
            yield from ((start, tally.counts_with(genes)) for start, tally in tallies)
        elif described := [(row, np.array([n])) for own, row, n in file.entries if own == path]:
            yield from described
        else:
            yield 0, np.zeros(self.kept.rows[file.input.id], np.uint8)

    def _add_sparse(self, matrix: Matrix, tail: Shape, summarised: bool) -> None:
        """Adds a CSR matrix's three arrays, and records where each block's values go.

        It refuses an append that would overflow the stored type of `indices` or `indptr`.
        """
        path, item, store = matrix.path, item_bytes(matrix.dtype), self.store
        total = before = self.existing.entries(path) if self.existing else 0
        lengths = []
        for file in self.draft.files:
            for row, counts in self._value_counts(file, path):
                self.starts[file.input.id, path, row] = total
                if summarised:
                    self.block_starts.append((self.slots[file.input.id].row + row, total))
                lengths += [counts] if self.order else []
                total += int(counts.sum())
        self.block_starts += [(self.rows, total)] if summarised else []

        *pair, indptr = store.add_groups(
            nodes.sparse(path, matrix.dtype, (self.rows, *tail), total)
        )
        needs = (pair[1], tail[0] - 1, f"{tail[0]:,} columns"), (indptr, total, f"{total:,} values")
        for node, largest, what in needs:
            if (held := store.stored.get(node.path)) and largest > np.iinfo(held.dtype).max:
                raise SchemaConflict(
                    f"{path} would have {what}, more than its {held.dtype} "
                    f"{node.path.rpartition('/')[2]} can count.\n{REBUILD}"
                )
        per_row = (total - before) / max(self.rows - self.stored_rows, 1)
        chunk, shard = matrix_grid(self.options, max(item, 4), per_row)
        workspace = min(2 * LIMITS.band_elements, self.rows * math.prod(tail)) * (20 + item)
        arrays = specs(pair, (chunk,), (shard,) if shard else None)
        order = None
        if self.order is not None:
            runs = Values.of(np.concatenate(lengths), compress=True)
            order = replace(self.order, start=before, lengths=runs)
            region = ((self.stored_rows + 1, self.rows + 1),)
            store.constants.append(Piece.filled(indptr.path, region, order.ends()))
        store.add(ArrayGroup(arrays, (0,), workspace=workspace, permutation=order))
        positions = store.add(ArrayGroup(specs([indptr], (LIMITS.column_chunk_cells,)), (0,)))
        if positions.continuation is None:
            store.constants.append(Piece.filled(indptr.path, ((0, 1),), np.array(0)))

    def _add_frame(self, frame: Frame) -> str | None:
        """Adds a data frame of cells, and returns its index's path unless a column is the index."""
        columns, rows, options, store = list(frame.columns), self.rows, self.options, self.store
        if frame.path == "obs" and options.label is not None:
            columns.append(Column(options.label, "|O", Values.of(np.array([*self.codes], object))))
        counted = metrics.cell_columns(options) if frame.path == "obs" and options.qc else []
        index = store.add_index(frame, [*columns, *counted], rows)
        workspace = min(rows, LIMITS.column_chunk_cells) * 3 * item_bytes(object)
        if index:
            self._add_per_cell([index], workspace)
        for column in columns:
            path = f"{frame.path}/{column.name}"
            arrays = store.add_groups(nodes.column(path, column, rows))
            if column.categories is not None:
                store.add_list(arrays.pop(), column.categories.array())
            if self._add_per_cell(arrays, workspace):
                store.constants.append(absent_cells(path, column, 0, self.stored_rows))
        if counted and self.draft.measures_first:
            self._add_per_cell(plain_columns("obs", counted, rows))
        elif counted:
            block_starts = self.block_starts if self.draft.matrices["X"].sparse else None
            derivation = metrics.CellMetrics(*store.counts, block_starts)
            group = ArrayGroup(
                specs(plain_columns("obs", counted, rows), (LIMITS.column_chunk_cells,))
            )
            workspace = 64 * MiB if rows > 2**20 else 0
            store.add(replace(group, derivation=derivation, workspace=workspace))
        return index.path if index else None

    def _state(self, measured: list[str]) -> AtlasState:
        """Returns what the manifest must keep for a later append."""
        draft, options = self.draft, self.options
        extras = {extra.path: extra.digest for extra in draft.extras}
        empty = AtlasState(0, [], {}, {}, extras, [], [0], None, draft.unshared, join=options.join)
        earlier = self.existing.state if self.existing else empty
        numbered = self.labels[len(earlier.samples) :]
        each = zip(draft.files, draft.labels, numbered, self.kept.rows.values(), strict=True)
        samples = [
            SavedSample(
                file.input.name, label, own, file.rows, kept, file.var.names.shape[0], file.x
            )
            for file, label, own, kept in each
        ]
        scales = {path: SavedScale(**asdict(scale)) for path, scale in draft.scales.items()}
        unnormalised = scales.get("X") if options.rescales else None
        if unnormalised is not None:
            scales["X"] = SavedScale(**asdict(rescaled(draft.scales["X"], options)))
        return structs.replace(
            earlier,
            **{name: getattr(options, name) for name in (*KEPT_OPTIONS, "sharded")},
            rows=self.rows,
            samples=earlier.samples + samples,
            rows_after_job=[*earlier.rows_after_job, self.rows],
            rare_genes=[*earlier.rare_genes, *self.kept.genes["var"].dropped()],
            measured=measured,
            scales=scales,
            unnormalised=unnormalised,
            log_base=draft.log_base,
            frames={
                path: [SavedColumn(c.name, c.dtype, c.ordered, c.masked) for c in frame.columns]
                for path, frame in draft.frames.items()
            },
            matrices={p: SavedMatrix(m.sparse, m.dtype, m.tail) for p, m in draft.matrices.items()},
        )
