"""This module cuts the entries of varm and varp down to the genes that the store keeps."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import scipy.sparse

from beam_io.engine.layout import Piece
from beam_io.h5ad import nodes
from beam_io.h5ad.description import Extra, ExtraBlock, Node
from beam_io.h5ad.row_selection import take_rows
from beam_io.values import Values


@dataclass(frozen=True)
class Loaded:
    """Part of one array of a sparse entry, sent to the planner. The planner needs the values to
    know how large the entry will be in the store."""

    path: str
    start: int
    values: Values


def sparse_arrays(extra: Extra) -> list[str]:
    """Returns the paths of an entry's `data`, `indices` and `indptr`, or nothing unless it is
    sparse and aligned to var."""
    kind = json.loads(extra.nodes[0].attrs).get("encoding-type")
    return [n.path for n in extra.nodes[1:]] if follows_var(extra) and kind == "csr_matrix" else []


def follows_var(extra: Extra) -> bool:
    """Whether the entry has a row for each gene of var."""
    return extra.path.startswith(("varm/", "varp/"))


def take_sparse(
    extra: Extra, genes: np.ndarray, loaded: Mapping[str, list[Loaded]]
) -> tuple[list[Node], list[np.ndarray]]:
    """Selects `genes` from a sparse entry. Returns its new nodes, and the values of its three
    arrays."""
    arrays = []
    for node in extra.nodes[1:]:
        arrays.append(array := np.empty(node.shape, node.dtype))
        for part in loaded.get(node.path, ()):
            array[part.start : part.start + part.values.shape[0]] = part.values.array()
    shape = tuple(json.loads(extra.nodes[0].attrs)["shape"])
    matrix = scipy.sparse.csr_matrix(tuple(arrays), shape)[genes]
    matrix = (matrix[:, genes] if extra.path.startswith("varp/") else matrix).sorted_indices()
    found = nodes.sparse(extra.path, matrix.dtype, matrix.shape, matrix.nnz)
    return found, [matrix.data, matrix.indices, matrix.indptr]


def gene_axes(extra: Extra, node: Node) -> int:
    """Returns how many of a node's leading axes are genes, in a dense entry or a data frame."""
    parent, _, name = node.path.rpartition("/")
    is_categories = name == "categories" and parent.startswith(f"{extra.path}/")
    return 0 if node.dtype is None or is_categories else 1 + node.path.startswith("varp/")


def take_nodes(extra: Extra, size: int) -> Iterator[Node]:
    """Yields the nodes of a dense entry or a data frame, resized to `size` genes."""
    for node in extra.nodes:
        axes = gene_axes(extra, node)
        yield replace(node, shape=(size,) * axes + node.shape[axes:])


def take_pieces(block: ExtraBlock, genes: np.ndarray) -> Iterator[Piece]:
    """Yields a piece for each run of the store's genes that the block holds. `genes` gives, for
    each gene of the store, its position in the input."""
    pairwise, ((first, last), *tail) = block.path.startswith("varp/"), block.region
    columns, tail = (genes, [(0, len(genes))]) if pairwise else (None, tail)
    places = np.flatnonzero((genes >= first) & (genes < last))
    for run in filter(len, np.split(places, np.flatnonzero(np.diff(places) > 1) + 1)):
        values = take_rows(block.values, genes[run] - first, columns)
        yield Piece(block.path, ((int(run[0]), int(run[-1]) + 1), *tail), values)
