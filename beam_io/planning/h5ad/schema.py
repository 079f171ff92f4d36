"""The second half of planning: the store's arrays, with every input's offsets in them."""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from beam_io.planning import grid
from beam_io.planning.grid import Shape
from beam_io.planning.h5ad import nodes, qc
from beam_io.planning.h5ad.base import KEPT_OPTIONS
from beam_io.planning.h5ad.description import BAND_ELEMENTS, Column, Counted, Frame, Matrix, Node
from beam_io.planning.h5ad.draft import Draft
from beam_io.planning.h5ad.genes import Joined, positions
from beam_io.planning.h5ad.matrices import Frozen
from beam_io.planning.h5ad.placing import Schema, Slot, absent_cells, absent_rows
from beam_io.planning.layout import ArraySpec, Family, Layout, Loaded, Piece
from beam_io.planning.plan import PROCESS_BYTES
from beam_io.planning.values import Values, item_bytes
from beam_io.text import MiB

CELLS_PER_CHUNK = 2**17
"""Of obs columns and of indptr."""
CATEGORIES_PER_CHUNK = 2**12
CHUNK_BYTES = 1 * MiB
"""Of a matrix within a shard: small enough for a loader that reads scattered minibatches."""
SHARD_BYTES = 32 * MiB
UNSHARDED_CHUNK_BYTES = 8 * MiB
MEASURED, MEASURED_FILES = "measured", "uns/measured_files"


def make_schema(draft: Draft, answers: Iterable[Counted]) -> tuple[Schema, Iterator[Piece]]:
    """The schema, and the pieces that no input's blocks supply."""
    if not draft.files:
        return Schema(Layout({}, (), ())), iter(())
    builder = _Builder(draft)
    return builder.build(answers), iter(builder.constants)


class _Builder:
    def __init__(self, draft: Draft) -> None:
        self.draft, self.options, self.base = draft, draft.options, draft.base
        self.groups: dict[str, dict[str, Any]] = {}
        self.families: list[Family] = []
        self.constants: list[Piece] = []
        self.stored = self.base.arrays if self.base else {}
        self.stored_rows = self.base.rows if self.base else 0
        self.labels = (self.base.state["labels"] if self.base else []) + draft.labels
        self.slots, self.rows = {}, self.stored_rows
        for i, file in enumerate(draft.files, len(self.labels) - len(draft.labels)):
            self.slots[file.input.id] = Slot(self.rows, self.labels[i], i)
            self.rows += file.rows
        self.starts: dict[tuple[str, str, int], int] = {}
        self.marks: list[tuple[int, int]] = []

    def build(self, answers: Iterable[Counted]) -> Schema:
        draft = self.draft
        entries = {(f.input.id, path, row): n for f in draft.files for path, row, n in f.entries}
        entries |= {(a.input_id, path, row): n for a in answers for path, row, n in a.entries}
        self._add_nodes([nodes.group("", "anndata")])
        self._add_nodes(nodes.group(p) for p in ("layers", "obsm", "obsp", "varm", "varp", "uns"))
        if "raw/var" in draft.genes:
            self._add_nodes([nodes.group("raw", "raw"), nodes.group("raw/varm")])
        for matrix in draft.matrices.values():
            self._add_matrix(matrix, entries)
        indexes = {path: self._add_frame(frame) for path, frame in draft.frames.items()}
        for path, joined in draft.genes.items():
            self._add_genes(path, joined)
        measured = [
            path for path, joined in draft.genes.items() if self._add_measured(path, joined)
        ]
        if measured:
            self._add_list(
                nodes.array(MEASURED_FILES, object, (len(self.labels),)),
                np.array(self.labels, object),
            )
        extras = self._add_extras()

        inputs = tuple(file.input for file in draft.files)
        layout = Layout(
            self.groups,
            tuple(self.families),
            inputs,
            tuple(draft.findings.notes),
            self._state(measured),
        )
        return Schema(
            layout,
            self.options,
            self.rows,
            self.slots,
            {path: joined.names for path, joined in draft.genes.items()},
            draft.matrices,
            self.starts,
            {f"{p}/{c.name}": c for p, frame in draft.frames.items() for c in frame.columns},
            tuple(indexes.values()),
            dict.fromkeys(extras, draft.files[0].input.id),
        )

    def _add_nodes(self, groups: Iterable[Node]) -> None:
        for node in groups:
            kept = self.base.groups.get(node.path, {}) if self.base else {}
            self.groups[node.path] = {**kept, **json.loads(node.attrs)}

    def _add(
        self, arrays: Sequence[Node], chunks: Shape, shards: Shape | None = None, **how: Any
    ) -> Family:
        """Arrays that grow with the store."""
        specs = tuple(
            ArraySpec(n.path, n.shape, np.dtype(n.dtype), chunks, shards, attrs=json.loads(n.attrs))
            for n in arrays
        )
        family = Family(specs, **how)
        self.families.append(family if family.swapped else family.continuing(self.stored))
        return self.families[-1]

    def _add_fixed(
        self, arrays: Sequence[Node], values: Sequence[np.ndarray] | None = None
    ) -> None:
        shape = arrays[0].shape
        chunks = grid.trailing_box(shape, UNSHARDED_CHUNK_BYTES // item_bytes(arrays[0].dtype))
        self._add(arrays, chunks)
        if values is not None:
            self.constants.append(Piece(arrays[0].path, grid.whole(shape), Loaded(tuple(values))))

    def _add_list(self, node: Node, values: np.ndarray) -> None:
        """A short array that an append may extend."""
        family = self._add([node], (CATEGORIES_PER_CHUNK,))
        if not family.unchanged:
            self.constants.append(
                Piece(node.path, family.new, Loaded((values[grid.slices(family.new)],)))
            )

    def _matrix_grid(self, row_bytes: float, per_row: float) -> tuple[int, int | None]:
        """Chunk and shard length along an axis that has `per_row` elements for each cell."""
        largest = SHARD_BYTES if self.options.sharded else UNSHARDED_CHUNK_BYTES
        if self.options.max_memory:
            largest = min(
                largest, max((self.options.max_memory - PROCESS_BYTES) // 20, CHUNK_BYTES)
            )
        if self.options.chunk_rows:
            chunk = max(round(self.options.chunk_rows * per_row), 1)
        else:
            chunk = max(int((CHUNK_BYTES if self.options.sharded else largest) // row_bytes), 1)
        # The cap keeps a shard's index small when chunks are tiny.
        count = min(int(largest // (chunk * row_bytes)), 1024)
        return chunk, chunk * count if self.options.sharded and count > 1 else None

    def _add_matrix(self, matrix: Matrix, entries: dict[tuple[str, str, int], int]) -> None:
        path, item = matrix.path, item_bytes(matrix.dtype)
        tail = (self.rows,) if matrix.pairwise else matrix.tail
        summarised = self.options.qc and path == "X"
        is_new = self.base is not None and path not in self.base.matrices
        if is_new:
            self.constants += absent_rows(matrix, tail, 0, self.stored_rows, 0, False)
        if not matrix.sparse:
            full = tuple(max(n, 1) for n in tail)
            chunk, shard = self._matrix_grid(math.prod(full) * item, 1)
            band = min(
                max(BAND_ELEMENTS, matrix.grain * math.prod(full)), self.rows * math.prod(full)
            )
            self._add(
                [nodes.array(path, matrix.dtype, (self.rows, *tail))],
                (chunk, *full),
                (shard, *full) if shard else None,
                lead=(0,),
                grain=(matrix.grain, *full),
                workspace=band * (16 + 2 * item),
                copies=summarised / item,
                summarised=summarised,
            )
            return

        blocks: dict[str, list[tuple[int, int]]] = {}
        for (input_id, own_path, row), count in entries.items():
            if own_path == path:
                blocks.setdefault(input_id, []).append((row, count))
        total = before = self.base.entries(path) if self.base else 0
        for input_id, slot in self.slots.items():
            for row, count in sorted(blocks.get(input_id, [(0, 0)])):
                self.starts[input_id, path, row] = total
                self.marks += [(slot.row + row, total)] if summarised else []
                total += count
        self.marks += [(self.rows, total)] if summarised else []
        group, data, indices, indptr = nodes.sparse(path, matrix.dtype, (self.rows, *tail), total)
        self._add_nodes([group])
        chunk, shard = self._matrix_grid(
            max(item, 4), (total - before) / max(self.rows - self.stored_rows, 1)
        )
        workspace = min(2 * BAND_ELEMENTS, self.rows * math.prod(tail)) * (20 + item)
        self._add(
            [data, indices],
            (chunk,),
            (shard,) if shard else None,
            lead=(0,),
            workspace=workspace,
            summarised=summarised,
        )
        if self._add([indptr], (CELLS_PER_CHUNK,), lead=(0,)).kept is None:
            self.constants.append(Piece(indptr.path, ((0, 1),), Loaded((np.array(0),))))

    def _add_frame(self, frame: Frame) -> str:
        """Returns the path of the index."""
        path, rows, options = frame.path, self.rows, self.options
        columns = list(frame.columns)
        if path == "obs" and options.label is not None:
            columns.append(Column(options.label, "|O", Values.of(np.array(self.labels, object))))
        metrics = qc.CELL_COLUMNS if path == "obs" and options.qc else ()
        names = [column.name for column in (*columns, *metrics)]
        group, index = nodes.frame(path, nodes.index_key(frame.index_name, names), names, rows)
        self._add_nodes([group])
        workspace = min(rows, CELLS_PER_CHUNK) * 3 * item_bytes(object)
        self._add([index], (CELLS_PER_CHUNK,), lead=(0,), workspace=workspace)
        for column in columns:
            found = nodes.column(f"{path}/{column.name}", column, rows)
            self._add_nodes(node for node in found if node.dtype is None)
            arrays = [node for node in found if node.dtype is not None]
            if column.categories is not None:
                self._add_list(arrays.pop(), column.categories.array())
            if self._add(arrays, (CELLS_PER_CHUNK,), lead=(0,), workspace=workspace).kept is None:
                self.constants.append(
                    absent_cells(f"{path}/{column.name}", column, 0, self.stored_rows)
                )
        if metrics:
            sparse = self.draft.matrices["X"].sparse
            derivation = qc.CellMetrics(*self._summarised(), self.marks if sparse else None)
            arrays = [
                nodes.array(f"obs/{column.name}", column.dtype, (rows,)) for column in metrics
            ]
            self._add(
                arrays,
                (CELLS_PER_CHUNK,),
                derivation=derivation,
                workspace=64 * MiB if rows > 2**20 else 0,
            )
        return index.path

    def _summarised(self) -> tuple[str, Shape]:
        return next((family.path, family.shape) for family in self.families if family.summarised)

    def _add_genes(self, path: str, joined: Joined) -> None:
        (size,) = joined.names.shape
        metrics = qc.GENE_COLUMNS if path == "var" and self.options.qc else ()
        if metrics:
            derivation = qc.GeneMetrics(
                *self._summarised(), self.rows, self.base.gene_totals if self.base else None
            )
            arrays = [
                nodes.array(f"var/{column.name}", column.dtype, (size,)) for column in metrics
            ]
            self._add(arrays, (max(size, 1),), derivation=derivation, swapped=self.base is not None)
        if self.base is not None:
            return
        made = [column.name for column in metrics]
        for name in (column.name for column, _ in joined.columns if column.name in made):
            self.draft.findings.note(
                f"var[{name!r}] of the files is replaced by the one that this job makes."
            )
        columns = [pair for pair in joined.columns if pair[0].name not in made]
        names = [column.name for column, _ in columns] + made
        group, index = nodes.frame(path, nodes.index_key(joined.index_name, names), names, size)
        self._add_nodes([group])
        self._add_fixed([index], [joined.names.array()])
        for column, values in columns:
            found = nodes.column(f"{path}/{column.name}", column, size)
            self._add_nodes(node for node in found if node.dtype is None)
            arrays = [node for node in found if node.dtype is not None]
            if column.categories is not None:
                self._add_fixed([arrays.pop()], [column.categories.array()])
            self._add_fixed(arrays, values)

    def _add_measured(self, path: str, joined: Joined) -> bool:
        """Where files lack genes, a zero may mean either, so record which file measured which."""
        own = [
            next((g.names for g in file.genes if g.path == path), joined.names)
            for file in self.draft.files
        ]
        (size,) = joined.names.shape
        earlier = self.base.state["measured"] if self.base else []
        tracked, name = path in earlier, f"{path}m/{MEASURED}"
        if not tracked and all(names.shape[0] >= size for names in own):
            return False
        if not tracked and (name in self.stored or (MEASURED_FILES in self.stored and not earlier)):
            self.draft.findings.note(
                f"Which file measured which gene is not recorded, as {name} is taken."
            )
            return False
        first = len(self.labels) - len(own)
        self._add([nodes.array(name, bool, (size, len(self.labels)))], (size, 64))
        if not tracked:
            self.constants.append(Piece(name, ((0, size), (0, first)), Loaded((np.array(True),))))
        masks: dict[Values, Frozen] = {}
        for i, names in enumerate(own, first):
            if names not in masks:
                mask, at = np.zeros((size, 1), bool), positions(names, joined.names)
                mask[slice(None) if at is None else at] = True
                masks[names] = Frozen(Values.of(mask, compress=True))
            self.constants.append(Piece(name, ((0, size), (i, i + 1)), masks[names]))
        self.draft.findings.note(
            f"{name} says which file measured which gene. {MEASURED_FILES} names its columns."
        )
        return True

    def _add_extras(self) -> list[str]:
        """Returns the paths of the arrays, which the first input supplies."""
        made = {family.path for family in self.families}
        arrays = []
        for extra in self.draft.extras:
            if extra.path in made:
                self.draft.findings.note(
                    f"{extra.path} of the files is replaced by the one that this job makes."
                )
                continue
            parts = extra.path.split("/")
            parents = ("/".join(parts[:n]) for n in range(1, len(parts)))
            self._add_nodes(
                [nodes.group(parent) for parent in parents if parent not in self.groups]
            )
            self._add_nodes(node for node in extra.nodes if node.dtype is None)
            for node in (node for node in extra.nodes if node.dtype is not None):
                self._add_fixed([node])
                self.families[-1] = replace(self.families[-1], copies=1)
                arrays.append(node.path)
        return arrays

    def _state(self, measured: list[str]) -> dict[str, Any]:
        draft, earlier = self.draft, self.base.state if self.base else {}
        return {
            **{name: getattr(self.options, name) for name in (*KEPT_OPTIONS, "sharded")},
            "rows": self.rows,
            "labels": self.labels,
            "files": [*earlier.get("files", ()), *(file.input.name for file in draft.files)],
            "name_hashes": draft.name_hashes,
            "measured": measured,
            "extras": earlier.get("extras") or {extra.path: extra.digest for extra in draft.extras},
            "frames": {
                path: [
                    {"name": c.name, "dtype": c.dtype, "ordered": c.ordered, "masked": c.masked}
                    for c in frame.columns
                ]
                for path, frame in draft.frames.items()
            },
            "matrices": {
                p: {"sparse": m.sparse, "dtype": m.dtype, "tail": m.tail}
                for p, m in draft.matrices.items()
            },
        }
