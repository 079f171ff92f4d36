"""This module reads a bounded number of an atlas's cells, with their samples and count metrics."""

import itertools
from collections.abc import Container, Mapping
from dataclasses import dataclass

import numpy as np

from beam_io.engine.grid import ceil_div
from beam_io.engine.permutation import Permutation
from beam_io.manifest.states import AtlasState
from beam_io.report.sampling import Sampler, spread

_BLOCK, _MOST_BLOCKS = 2**17, 16
"""The cells in one chunk of a column of obs, and the most chunks that are read."""
_RUN, _MOST_RUNS = 128, 160
"""The consecutive rows of X that are read at once, and the most such runs."""
_MOST_RUN_VALUES = 2**23
_MOST_METRICS = 8
_MOST_UNSHUFFLED = 2**24
"""The most cells for which a shuffle is undone, since that takes memory for each of them."""


@dataclass(frozen=True)
class Cells:
    """The cells that the report looks at, and the sample that each belongs to."""

    rows: np.ndarray
    owners: np.ndarray
    """The sample of each cell, as a position in `samples`."""
    samples: list[str]

    @classmethod
    def read(cls, state: AtlasState, sampler: Sampler) -> "Cells":
        """Chooses chunks of obs that are spread over the store, and finds their cells' samples."""
        total, column = state.rows, f"obs/{state.label}"
        starts = [n * _BLOCK for n in spread(ceil_div(total, _BLOCK), _MOST_BLOCKS)]
        rows = np.concatenate([np.arange(at, min(at + _BLOCK, total)) for at in starts])
        if state.label is None:
            return cls(rows, *_owners_by_position(state, rows))
        names = sampler.read(f"{column}/categories").tolist()
        return cls(rows, _column(sampler, f"{column}/codes", rows), names)


def _column(sampler: Sampler, path: str, rows: np.ndarray) -> np.ndarray:
    """Reads an array of obs at `rows`, which must be whole chunks."""
    blocks = (rows[at : at + _BLOCK] for at in range(0, len(rows), _BLOCK))
    return np.concatenate([sampler.read(path, [range(b[0], b[-1] + 1)]) for b in blocks])


def _owners_by_position(state: AtlasState, rows: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """Works out each row's sample in a store without a label column, and returns the labels too.
    Files follow each other, except that each job may have shuffled the cells that it added."""
    total, seed = state.rows, state.shuffle
    if len(state.samples) == 1:
        return np.zeros(len(rows), int), [state.samples[0].label]
    if seed is not None and (total > _MOST_UNSHUFFLED or state.rows_after_job[0]):
        return np.zeros(len(rows), int), ["All cells"]
    known = [(own.label, own.cells_kept) for own in state.samples if own.cells_kept is not None]
    if rest := total - sum(n for _, n in known):
        known.insert(0, ("Earlier files" if known else "All cells", rest))
    if seed is not None:
        ends, origins = state.rows_after_job, np.arange(total, dtype=np.int32)
        for start, stop in itertools.pairwise(ends):
            own = np.arange(start, stop)
            origins[Permutation(seed, stop - start, start).places(own)] = own
        rows = origins[rows]
    samples = {name: i for i, name in enumerate(dict.fromkeys(name for name, _ in known))}
    files = np.cumsum([n for _, n in known]).searchsorted(rows, "right")
    return np.array([samples[name] for name, _ in known])[files], list(samples)


@dataclass(frozen=True)
class Metrics:
    """The count metrics of some cells, by name, with each cell's sample in `owners`."""

    owners: np.ndarray
    values: Mapping[str, np.ndarray]
    sampled: str
    """A sentence for the page, which says which cells the metrics cover."""

    @classmethod
    def read(
        cls, state: AtlasState, paths: Container[str], sampler: Sampler, cells: Cells
    ) -> "Metrics | None":
        """Reads the metrics that `qc` stored in obs, or else computes two from a few rows of X. It
        returns None if there is no numeric X either."""
        total = state.rows
        if names := _stored_metrics(state, paths):
            values = {name: _column(sampler, f"obs/{name}", cells.rows) for name in names}
            some = (
                "every cell"
                if len(cells.rows) == total
                else f"{len(cells.rows):,} of {total:,} cells"
            )
            return cls(cells.owners, values, f"From obs, for {some}.")
        x = state.matrices.get("X")
        if x is None or np.dtype(x.dtype).kind not in "biuf" or not x.tail[0]:
            return None
        length = min(max(_MOST_RUN_VALUES // x.tail[0], 1), _RUN) if not x.sparse else _RUN
        runs = _runs(cells, 2 ** (length.bit_length() - 1))
        parts = [
            _measure(sampler, x.sparse, x.tail[0], range(own[0], own[-1] + 1))
            for own in (cells.rows[run] for run in runs)
        ]
        genes, counts = map(np.concatenate, zip(*parts, strict=True))
        rescaled = state.normalize or state.log1p  # Then X no longer has the counts.
        return cls(
            np.concatenate([cells.owners[run] for run in runs]),
            {"n_genes_by_counts": genes} | ({} if rescaled else {"total_counts": counts}),
            f"Computed from X for {len(genes):,} of {total:,} cells. "
            "A job with --qc stores them for every cell.",
        )


def _stored_metrics(state: AtlasState, paths: Container[str]) -> list[str]:
    """Returns the names of the metrics in obs to chart. Without `qc` there are none, since columns
    of these names then come from the files, and may describe other values."""
    if not state.qc:
        return []
    names = ["n_genes_by_counts", "total_counts"]
    names += [f"pct_counts_{name}" for name in state.qc_vars or ()]
    names += [f"pct_counts_in_top_{n}_genes" for n in state.percent_top or ()]
    return [name for name in names if f"obs/{name}" in paths][:_MOST_METRICS]


def _runs(cells: Cells, length: int) -> list[slice]:
    """Chooses slices of `length` neighbouring cells, spread over the samples and within each."""
    order = np.argsort(cells.owners, kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(cells.owners[order])) + 1)
    chosen = [groups[i] for i in spread(len(groups), _MOST_RUNS)]
    each = _MOST_RUNS // len(chosen)
    firsts = {own[(2 * i + 1) * len(own) // (2 * each)] for own in chosen for i in range(each)}
    return [slice(n * length, (n + 1) * length) for n in sorted({at // length for at in firsts})]


def _measure(
    sampler: Sampler, sparse: bool, genes: int, rows: range
) -> tuple[np.ndarray, np.ndarray]:
    """Reads some rows of X, and returns each cell's number of genes and total count."""
    if not sparse:
        values = np.nan_to_num(sampler.read("X", [rows, range(genes)]))
        return (values != 0).sum(axis=1), values.sum(axis=1, dtype=float)
    ends = sampler.read("X/indptr", [range(rows.start, rows.stop + 1)])
    values = sampler.read("X/data", [range(ends[0], ends[-1])])
    cells = np.arange(len(rows)).repeat(np.diff(ends))
    return np.bincount(cells, values != 0, len(rows)), np.bincount(cells, values, len(rows))
