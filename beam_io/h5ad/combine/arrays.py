"""The store's groups and arrays as the schema collects them, and the grids that they get."""

import json
from collections.abc import Iterable, Sequence

import numpy as np

from beam_io.engine import grid
from beam_io.engine.grid import Shape
from beam_io.engine.layout import ArrayGroup, ArraySpec, Piece
from beam_io.engine.plan import PROCESS_BYTES
from beam_io.h5ad import nodes
from beam_io.h5ad.combine import stale_annotations
from beam_io.h5ad.combine.draft import AtlasDraft
from beam_io.h5ad.description import Column, Frame, Genes, Node
from beam_io.h5ad.options import Options
from beam_io.limits import LIMITS
from beam_io.text import MiB
from beam_io.values import JSON, item_bytes

CATEGORIES_PER_CHUNK = 2**12
CHUNK_BYTES = 1 * MiB
"""The size of a matrix's chunks within a shard."""
SHUFFLED_CHUNK_ROWS = 64
"""The rows in a chunk of a shuffled, sharded matrix: about what a loader reads from one place."""
UNSHARDED_CHUNK_BYTES = 8 * MiB


def specs(
    found: Iterable[Node], chunks: Shape, shards: Shape | None = None
) -> tuple[ArraySpec, ...]:
    """Gives each of anndata's array nodes the same chunks and shards."""
    return tuple(
        ArraySpec(n.path, n.shape, np.dtype(n.dtype), chunks, shards, attrs=json.loads(n.attrs))
        for n in found
    )


def plain_columns(frame: str, columns: Iterable[Column], size: int) -> list[Node]:
    return [nodes.array(f"{frame}/{column.name}", column.dtype, (size,)) for column in columns]


def matrix_grid(options: Options, item_size: float, per_row: float) -> tuple[int, int | None]:
    """Chooses a matrix's chunk and shard length, on an axis with `per_row` items for each cell.

    The shard length is None if the matrix is not sharded.
    """
    largest = LIMITS.matrix_shard_bytes if options.sharded else UNSHARDED_CHUNK_BYTES
    if options.max_memory:
        largest = min(largest, max((options.max_memory - PROCESS_BYTES) // 20, CHUNK_BYTES))
    chunk = int((CHUNK_BYTES if options.sharded else largest) // item_size)
    if options.chunk_rows:
        chunk = round(options.chunk_rows * per_row)
    elif options.shuffle is not None and options.sharded:
        chunk = min(max(round(SHUFFLED_CHUNK_ROWS * per_row), chunk // 32), chunk)
    chunk = max(chunk, 1)
    # The cap keeps a shard's index small when chunks are tiny.
    count = min(int(largest // (chunk * item_size)), 1024)
    return chunk, chunk * count if options.sharded and count > 1 else None


class StoreArrays:
    """Collects the layout's groups and arrays, and the pieces whose values the planner knows."""

    def __init__(self, draft: AtlasDraft) -> None:
        self._findings = draft.findings
        self._stored_groups = draft.existing.groups if draft.existing else {}
        self.stored = draft.existing.arrays if draft.existing else {}
        self.groups: dict[str, dict[str, JSON]] = {}
        self.array_groups: list[ArrayGroup] = []
        self.constants: list[Piece] = []

    @property
    def counts(self) -> tuple[str, Shape]:
        """The path and shape of the array group that holds the values of X."""
        return next((g.path, g.shape) for g in self.array_groups if g.path in ("X", "X/data"))

    def add_groups(self, found: Iterable[Node]) -> list[Node]:
        """Adds the groups among the nodes, and returns the arrays, which still need chunks."""
        arrays = []
        for node in found:
            if node.dtype is None:
                kept = self._stored_groups.get(node.path, {})
                self.groups[node.path] = {**kept, **json.loads(node.attrs)}
            else:
                arrays.append(node)
        return arrays

    def add(self, group: ArrayGroup) -> ArrayGroup:
        """Adds an array group, which continues the stored one in an append, and returns it."""
        self.array_groups.append(group.continuing(self.stored))
        return self.array_groups[-1]

    def rewrite(self, group: ArrayGroup) -> None:
        """Adds arrays of one chunk that an append writes anew, since all their values change."""
        self.array_groups.append(group)

    def add_known(self, arrays: Sequence[Node], *values: np.ndarray, chunks: Shape = ()) -> None:
        """Adds arrays that have no cell axis, with their `values` if the planner has them.

        In an append the values need only cover the new end. Without values, an input supplies them.
        """
        first = arrays[0]
        most = UNSHARDED_CHUNK_BYTES // item_bytes(first.dtype)
        chunks = chunks or grid.trailing_box(first.shape, most)
        group = self.add(ArrayGroup(specs(arrays, chunks), copies=0 if values else 1))
        if values and not group.unchanged:
            region = group.footprint.bounds
            new = (own[len(own) - grid.volume(region) :] if own.ndim else own for own in values)
            self.constants.append(Piece.filled(first.path, region, *new))

    def add_list(self, node: Node, values: np.ndarray) -> None:
        """Adds a short array that an append may extend, such as a column's categories."""
        self.add_known([node], values, chunks=(CATEGORIES_PER_CHUNK,))

    def add_index(self, frame: Frame | Genes, columns: Sequence[Column], size: int) -> Node | None:
        """Adds the frame's group, and returns its index, unless a column serves as that."""
        named, index = {column.name: column for column in columns}, frame.index_name or "_index"
        if index in named and not stale_annotations.index_is_column(frame, named[index]):
            self._findings.note(
                f"The index of {frame.path} has no name, as it differs from the column {index!r}."
            )
            index = "_index"
        (node,) = self.add_groups(nodes.frame(frame.path, index, list(named), size))
        return None if index in named else node
