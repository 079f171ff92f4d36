"""This module holds the draft of an atlas, and the questions that it asks about values."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from beam_io.engine.combiner import Findings
from beam_io.engine.inputs import Input
from beam_io.h5ad.cells import metrics
from beam_io.h5ad.cells.expression import Expression
from beam_io.h5ad.cells.scale import Scale
from beam_io.h5ad.cells.screening import Screening
from beam_io.h5ad.combine import aligned
from beam_io.h5ad.combine.cell_names import NameCheck, StoredCells
from beam_io.h5ad.combine.existing import ExistingAtlas
from beam_io.h5ad.combine.genes import GeneOrder
from beam_io.h5ad.combine.questions import AtlasQuestions
from beam_io.h5ad.description import Extra, Frame, Genes, Matrix, SampleDescription
from beam_io.h5ad.options import Options
from beam_io.manifest.sources import SourceRecord
from beam_io.text import listed

T = TypeVar("T", Genes, Frame, Matrix, Extra)


@dataclass
class AtlasDraft:
    """The elements that the store will have and their types, as far as the descriptions tell.
    `make_draft` fills it in."""

    files: list[SampleDescription]
    """The inputs that the job will write, without those that the store has already."""
    options: Options
    existing: ExistingAtlas | None
    findings: Findings = field(default_factory=Findings)
    records: list[SourceRecord] | None = None
    """The store's records of its sources, brought up to date, as in `Layout.kept`."""
    labels: list[str] = field(default_factory=list)
    """The label of each of `files`."""
    genes: dict[str, Genes] = field(default_factory=dict)
    frames: dict[str, Frame] = field(default_factory=dict)
    matrices: dict[str, Matrix] = field(default_factory=dict)
    extras: list[Extra] = field(default_factory=list)
    unshared: dict[str, list[str]] = field(default_factory=dict)
    """The genes that an inner join leaves out, by the path of their frame."""
    scales: dict[str, Scale] = field(default_factory=dict)
    """The scale that each matrix has in the inputs."""
    log_base: float | None = None
    """The base of the logarithms that `n_top_genes` takes the inputs' X to hold, if it holds
    any."""

    @property
    def expression(self) -> Expression | None:
        return None if (text := self.options.keep_cells) is None else Expression.parse(text)

    @property
    def measures_first(self) -> bool:
        """Whether the cell metrics need a reading of X before it is written. They do if they are
        more than sums, or if the store's X has other cells, genes or order than the files'."""
        options, order = self.options, self.gene_orders["var"]
        if not options.qc:
            return False
        reads = options.more_metrics or options.keep_cells or options.min_cells
        lists = {file.var.names for file in self.files}
        return bool(reads) or options.shuffle is not None or any(map(order.loses, lists))

    @property
    def questions(self) -> AtlasQuestions | None:
        """The questions whose answers the layout depends on, or None if there is nothing to
        write."""
        if not self.files:
            return None
        options, first = self.options, self.files[0].input.id
        filtered = self.files if self.expression else []
        whole = self.expression is not None and bool(self.expression.compared)
        undivided = (f.input.id for f in filtered if whole or any(m.pairwise for m in f.matrices))
        selected = self.extras if options.min_cells or options.genes else []
        loaded = ((first, path) for extra in selected for path in aligned.sparse_arrays(extra))
        return AtlasQuestions(
            self._names(), self._screening(), frozenset(undivided), frozenset(loaded)
        )

    def _names(self) -> NameCheck:
        """Returns the question of whether cell names repeat, among the files or in the store."""
        cells, genes = sum(file.rows for file in self.files), self.genes["var"].names
        if (existing := self.existing) is None:
            return NameCheck(cells, genes)
        suffixes, shared = set(), {""}
        if (separator := self.options.index_unique) is not None:
            suffixes = {separator + own for own in (*existing.labels, *existing.numbered)}
            shared = {separator + own for own in set(self.labels).intersection(existing.labels)}
        own = existing.cell_names, suffixes, shared, existing.x, existing.genes["var"].names
        return NameCheck(cells, genes, StoredCells(*own, self.options.rescales))

    def _screening(self) -> Screening:
        """Returns the question of which cells, genes and values the filters keep."""
        options, used = self.options, self.expression.names if self.expression else ()
        stored = self.existing.frames if self.existing else {}
        inputs = (file.input.id for file in self.files)
        patterns = options.qc_vars or {}
        groups = {
            var: {name: metrics.members(pattern, var) for name, pattern in patterns.items()}
            for var in {file.var for file in self.files if patterns}
        }
        return Screening(
            options,
            self.matrices,
            self.gene_orders,
            bool(options.join == "inner" or options.genes or self.existing),
            self.measures_first,
            self.expression,
            {column.name: column for column in self.frames["obs"].columns if column.name in used},
            dict(zip(inputs, self.labels, strict=True)) if options.label in used else {},
            frozenset(f"{p}/{c.name}" for p in stored for c in stored[p].columns if c.categories),
            {file.input.id: groups[file.var] for file in self.files if patterns},
        )

    @property
    def gene_orders(self) -> dict[str, GeneOrder]:
        return {path: GeneOrder(genes.names) for path, genes in self.genes.items()}

    def lacks_genes(self, path: str, files: Iterable[SampleDescription]) -> bool:
        """Whether any of the files lacks a gene that the store has in the frame `path`."""
        lists = {genes.names for file in files for genes in file.genes if genes.path == path}
        return not all(self.gene_orders[path].measured(names).all() for names in lists)

    def replaces(self, what: str) -> None:
        """Notes that the job overwrites a column or an entry that the files have too."""
        self.findings.note(f"{what} of the files is replaced by the one that this job makes.")

    def holders(
        self, parts: Callable[[SampleDescription], Iterable[T]]
    ) -> dict[str, list[tuple[T, SampleDescription]]]:
        """Groups the `parts` of all files by path, and pairs each with the file that has it."""
        found: dict[str, list[tuple[T, SampleDescription]]] = {}
        for file in self.files:
            for part in parts(file):
                found.setdefault(part.path, []).append((part, file))
        return found

    def lacking(self, holders: Iterable[Input]) -> list[str]:
        """Returns the names of the files that have cells and are not among `holders`."""
        have = {source.id for source in holders}
        return [file.input.name for file in self.files if file.rows and file.input.id not in have]

    def keeps(self, what: str, lacking: Sequence[str]) -> bool:
        """Whether the store gets an element that the files in `lacking` do not have. An inner join
        leaves it out, with a note."""
        if lacking and self.options.join == "inner":
            self.findings.note(
                f"Left out {what}: the join is inner, and it is not in {listed(lacking)}."
            )
            return False
        return True
