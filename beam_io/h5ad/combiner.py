"""This module connects the h5ad rules to the engine."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

from beam_io.engine.combiner import BLOCK_BYTES, Block, Schema
from beam_io.engine.inputs import Input
from beam_io.engine.layout import safe_name
from beam_io.engine.lazy_arrays import InMemory
from beam_io.engine.target import ExistingStore
from beam_io.errors import InvalidArgument
from beam_io.h5ad.cells import metrics, variable_genes
from beam_io.h5ad.cells.expression import Expression
from beam_io.h5ad.combine.comparison import Verdict
from beam_io.h5ad.combine.draft import AtlasDraft
from beam_io.h5ad.combine.element_rules import make_draft
from beam_io.h5ad.combine.existing import KEPT_OPTIONS, VALUE_OPTIONS
from beam_io.h5ad.combine.pieces import AtlasPlacement
from beam_io.h5ad.combine.questions import Answer
from beam_io.h5ad.combine.recognition import KnownSamples
from beam_io.h5ad.combine.schema import make_schema
from beam_io.h5ad.description import MatrixBlock, RowsBlock, SampleDescription
from beam_io.h5ad.options import Options
from beam_io.h5ad.read.describing import describe
from beam_io.storage.bad_files import BadFile
from beam_io.text import count
from beam_io.values import JSON, digest, item_bytes


@dataclass(frozen=True)
class AtlasCombiner:
    """The `Combiner` that stacks AnnData objects along their cells."""

    options: Options
    name = "h5ad"
    stay_lazy = "A staged handle, also one that is indexed, is read by the task that writes it."

    def __post_init__(self) -> None:
        """Refuses, before the job starts, the options that are wrong whatever the files hold."""
        options, label = self.options, self.options.label
        made = metrics.stored_cell_metrics(options)
        if label is not None and (safe_name(str(label)) != label or label in ("_index", *made)):
            raise InvalidArgument(f"{label=} cannot name a column of obs. Choose another name.")
        taken = {"_index", *(column.name for column in metrics.gene_columns(options))}
        taken |= {column.name for column in variable_genes.columns(options)}
        if clashes := sorted(taken.intersection(options.qc_vars or ())):
            raise InvalidArgument(
                f"qc_vars cannot name a group {clashes[0]!r}. Choose another name."
            )
        if options.keep_cells is not None:
            Expression.parse(options.keep_cells)

    def updating(self) -> Self:
        raise InvalidArgument(
            'if_exists="update" is for netCDF, whose steps a coordinate finds again.\nAdd samples '
            'with "append". If one has changed, use "replace", which on Icechunk is one commit.'
        )

    def resuming(self, known: KnownSamples) -> Self:
        return self

    def settings(self) -> Mapping[str, JSON]:
        found = {
            name: getattr(self.options, name) for name in ("join", "chunk_rows", *KEPT_OPTIONS)
        }
        # An unfinished job is known by its settings, which did not always include these.
        found = {name: own for name, own in found.items() if own or name not in VALUE_OPTIONS}
        if genes := self.options.genes:
            found["genes"] = f"{count(len(genes), 'gene')} ({digest(genes)[:12]})"
        if self.options.new_genes != "error":
            found["new_genes"] = self.options.new_genes
        if self.options.accept:
            found["accept"] = list(self.options.accept)
        return found

    def describe(
        self, key: object, value: object, is_known: Callable[[Input], bool]
    ) -> Iterator[Block | SampleDescription | BadFile]:
        for item in describe(key, value, is_known):
            yield _load_if_small(item) if isinstance(item, RowsBlock) else item

    def recognise(
        self, files: list[SampleDescription], existing: ExistingStore, continues: bool
    ) -> KnownSamples:
        return KnownSamples.of(files, existing, self.options)

    def draft(
        self, files: list[SampleDescription], known: KnownSamples | None, answers: Sequence[Verdict]
    ) -> AtlasDraft:
        return make_draft(files, self.options, known, answers)

    def schema(self, draft: AtlasDraft, answers: Sequence[Answer]) -> Schema[AtlasPlacement]:
        return make_schema(draft, answers)


def _load_if_small(block: RowsBlock) -> RowsBlock:
    """Loads a small block of a remote file while this worker still has the file staged.

    One chunk of a column spans many files, and the task that writes it would download them all.
    """
    values = block.values
    if not any(source.remote for source in values.sources):
        return block
    size = math.prod(values.shape) * sum(map(item_bytes, values.dtypes))
    if size > BLOCK_BYTES or (isinstance(block, MatrixBlock) and block.matrix.genes):
        return block
    return replace(block, values=InMemory.of(*values.read()))
