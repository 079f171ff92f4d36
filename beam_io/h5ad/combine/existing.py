"""This module reads what the planner must know of the store that an append continues."""

import reprlib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
from msgspec.structs import asdict

from beam_io.engine.layout import ArraySpec
from beam_io.engine.lazy_arrays import LazyArray
from beam_io.engine.target import REBUILD, ExistingStore
from beam_io.errors import SchemaConflict
from beam_io.h5ad.cells import variable_genes
from beam_io.h5ad.cells.scale import UNDECIDED, Scale, infer_scales
from beam_io.h5ad.combine.gene_names import holds_ids
from beam_io.h5ad.combine.stored_matrix import StoredMatrix
from beam_io.h5ad.description import MEASURED, Column, Frame, GeneColumn, Genes, Matrix
from beam_io.h5ad.options import Options
from beam_io.manifest.states import AtlasState
from beam_io.values import JSON, Values

VALUE_OPTIONS = ("normalize", "log1p", "n_top_genes")
"""The options that change the values of X, or describe them."""
KEPT_OPTIONS = (
    *("label", "index_unique", "qc", "qc_vars", "percent_top"),
    *("keep_cells", "min_cells", "genes", "shuffle"),
    *VALUE_OPTIONS,
)
"""The options that shape every row, which an append therefore takes from the store."""


@dataclass(frozen=True)
class ExistingAtlas:
    """The store that an append continues, in the same terms as the descriptions of new files."""

    state: AtlasState
    arrays: Mapping[str, ArraySpec]
    groups: Mapping[str, Mapping[str, JSON]]
    genes: dict[str, Genes]
    """The names in var and raw/var, without their columns."""
    frames: dict[str, Frame]
    matrices: dict[str, Matrix]
    gene_columns: dict[str, list[Column]]
    """The types of the columns of var and raw/var. They are read only if the append may add
    genes."""
    gene_arrays: dict[str, LazyArray]
    """The plain columns of var and raw/var, by path."""
    gene_totals: np.ndarray
    """The number of cells and the total count of each gene, if the store has metrics."""
    gene_moments: np.ndarray
    """The sums from which the store's highly variable genes were found, if it has any."""
    cell_names: LazyArray
    measured: dict[str, np.ndarray]
    """The masks of which file measured which gene. They are read only if the append may add
    genes."""
    gene_ids: dict[str, Genes]
    """The same frames as `genes`, with the columns that hold gene IDs."""
    x: StoredMatrix | None
    scales: dict[str, Scale]
    shortened: tuple[str, ...] = ()
    """The frames of genes that the append takes columns out of."""

    @classmethod
    def load(cls, stored: ExistingStore, adds_genes: bool) -> "ExistingAtlas":
        """Reads the store's genes and categories. Arrays with a row for each cell stay lazy."""
        state, genes, ids, gene_columns, frames = stored.state, {}, {}, {}, {}
        assert isinstance(state, AtlasState)

        def read(path: str) -> Values:
            return Values.of(stored.read(path), compress=True)

        def gene_column(frame: str, name: str) -> Column:
            """Tells the type of a column of var from the arrays that store it."""
            path = f"{frame}/{name}"
            if f"{path}/categories" in stored.arrays:
                categories = read(f"{path}/categories")
                return Column(name, categories.dtype, categories, stored.groups[path]["ordered"])
            array = stored.arrays.get(path) or stored.arrays[f"{path}/values"]
            return Column(name, array.dtype.str, masked=path in stored.groups)

        for path in ("var", "raw/var"):
            if (index := stored.groups.get(path, {}).get("_index")) is not None:
                genes[path] = Genes(path, index, read(f"{path}/{index}"), ())
                ids[path] = replace(genes[path], columns=tuple(_ids(stored, path)))
                names = stored.groups[path]["column-order"] if adds_genes else ()
                gene_columns[path] = [gene_column(path, name) for name in names if name != index]
        for path, saved_columns in state.frames.items():
            columns = []
            for saved in saved_columns:
                at = f"{path}/{saved.name}/categories"
                columns.append(
                    Column(**asdict(saved), categories=read(at) if at in stored.arrays else None)
                )
            index = stored.groups[path]["_index"]
            frames[path] = Frame(path, index, tuple(columns), index in [c.name for c in columns])
        matrices = {path: Matrix(path, **asdict(saved)) for path, saved in state.matrices.items()}
        sums = "var/n_cells_by_counts", "var/total_counts"
        totals = np.stack([stored.read(path) for path in sums]) if state.qc else np.empty(0)
        moments = np.empty(0)
        if state.n_top_genes:
            moments = variable_genes.moments(lambda name: stored.read(f"var/{name}"), state.rows)
        cells = stored.lazy(f"obs/{frames['obs'].index_name}")
        tracked = state.measured if adds_genes else ()
        measured = {path: stored.read(f"{path}m/{MEASURED}") for path in tracked}
        numbers = [m for m in matrices.values() if m.genes and np.dtype(m.dtype).kind in "biuf"]
        rows = {matrix.path: StoredMatrix.of(stored, matrix, state.rows) for matrix in numbers}
        scales = _scales(state, rows, "uns/log1p" in stored.groups)
        plain = {p: stored.lazy(p) for p in stored.arrays if p.rpartition("/")[0] in genes}
        parts = genes, frames, matrices, gene_columns, plain, totals, moments, cells, measured
        return cls(state, stored.arrays, stored.groups, *parts, ids, rows.get("X"), scales)

    def column_order(self, frame: str) -> list[str]:
        """Returns the names of a frame's columns."""
        names = self.groups[frame]["column-order"]
        assert isinstance(names, list)
        return names

    def without(self, frame: str, names: Collection[str]) -> "ExistingAtlas":
        """Returns the store without these columns of var or raw/var. They leave the list that
        anndata reads by, and their arrays stay, since an append deletes nothing."""
        order = [name for name in self.column_order(frame) if name not in names]
        columns = [column for column in self.gene_columns[frame] if column.name not in names]
        return replace(
            self,
            groups={**self.groups, frame: {**self.groups[frame], "column-order": order}},
            gene_columns=self.gene_columns | {frame: columns},
            shortened=(*self.shortened, frame),
        )

    @property
    def rows(self) -> int:
        return self.state.rows

    @property
    def labels(self) -> list[str]:
        return [sample.label for sample in self.state.samples]

    @property
    def numbered(self) -> list[str]:
        """The samples' labels, each with a number if an earlier sample has it too."""
        return [sample.numbered for sample in self.state.samples]

    @property
    def input_scales(self) -> dict[str, Scale]:
        """The scales that the matrices had in the inputs, which new inputs must share."""
        before = self.state.unnormalised
        return self.scales | ({"X": Scale(**asdict(before))} if before else {})

    def entries(self, path: str) -> int:
        """Returns the number of stored values in a sparse matrix, or 0 if the store has none
        there."""
        return self.arrays[f"{path}/data"].shape[0] if f"{path}/data" in self.arrays else 0

    def dropped_genes(self, path: str) -> set[str]:
        """Returns the genes that the store's join or `min_cells` left out."""
        rare = self.state.rare_genes if path == "var" else ()
        return {*self.state.unshared_genes.get(path, ()), *rare}

    def options(self, given: Options) -> Options:
        """Returns the options with those of the store filled in, and refuses any that contradict
        them."""
        kept = {name: getattr(self.state, name) for name in KEPT_OPTIONS}
        for name, own in kept.items():
            if (value := getattr(given, name)) is not None and value is not False and value != own:
                raise SchemaConflict(
                    f"The store has {name}={_short(own)}, not {_short(value)}.\n{REBUILD}"
                )
        join = "inner" if self.state.join == "inner" else given.join
        return replace(given, join=join, sharded=self.state.sharded, **kept)


def _ids(stored: ExistingStore, frame: str) -> Iterator[GeneColumn]:
    """Yields the columns of the store's var or raw/var that hold gene IDs, as plain text."""
    for name in stored.groups[frame]["column-order"]:
        path = f"{frame}/{name}"
        text = next(p for p in (f"{path}/categories", f"{path}/values", path) if p in stored.arrays)
        if stored.arrays[text].dtype.kind in "OT" and holds_ids(name, ids := stored.read(text)):
            if text.endswith("/categories") and text != path:
                ids = np.append(ids, "")[stored.read(f"{path}/codes")]
            yield GeneColumn(
                Column(name, "|O"), Values.of(ids.astype(object)), Values.of(ids == "")
            )


def _scales(
    state: AtlasState, matrices: Mapping[str, StoredMatrix], log1p: bool
) -> dict[str, Scale]:
    """Returns the scales that the manifest records. If it has none, they are inferred from the
    values."""
    if state.scales is not None:
        return {path: Scale(**asdict(own)) for path, own in state.scales.items()}
    excerpts = {path: rows.excerpt() for path, rows in matrices.items()}
    found = infer_scales(excerpts, log1p=False)
    # The mark in uns may speak of a matrix whose place X took, so it is only a last resort.
    marked = found.get("X") == UNDECIDED and log1p
    return infer_scales(excerpts, log1p=True) if marked else found


def _short(value: object) -> str:
    return reprlib.repr(value) if isinstance(value, list) else repr(value)
