"""AnnData in the writers' pipeline."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from beam_io.errors import InvalidArgument
from beam_io.formats.h5ad.describing import describe
from beam_io.formats.protocol import Parcel
from beam_io.planning.h5ad import qc as metrics
from beam_io.planning.h5ad.description import Counted, Description, MatrixBlock, Options
from beam_io.planning.h5ad.draft import Draft, SparseTarget, make_draft
from beam_io.planning.h5ad.matrices import Columns, sparse_bands
from beam_io.planning.h5ad.names import AtlasPool
from beam_io.planning.h5ad.placing import Schema
from beam_io.planning.h5ad.schema import make_schema
from beam_io.planning.layout import Piece, Stored, safe_name
from beam_io.planning.values import Values
from beam_io.text import check_choice, check_positive


@dataclass(frozen=True)
class H5ADFormat:
    options: Options
    name = "h5ad"

    @classmethod
    def of(
        cls,
        join: str = "outer",
        label: str | None = None,
        index_unique: str | None = None,
        chunk_rows: int | None = None,
        qc: bool = False,
        sharded: bool = True,
        max_memory: int | None = None,
    ) -> "H5ADFormat":
        """Checks the options as users give them."""
        check_choice(join, ("outer", "inner"), "join")
        check_positive(chunk_rows, "chunk_rows")
        taken = ["_index", *(column.name for column in metrics.CELL_COLUMNS if qc)]
        if label is not None and (
            not isinstance(label, str) or safe_name(label) != label or label in taken
        ):
            raise InvalidArgument(
                f"label={label!r} cannot name a column of obs. Choose another name."
            )
        if not isinstance(index_unique, str | None):
            raise InvalidArgument(f'index_unique={index_unique!r} must be a separator, like "-".')
        rows = None if chunk_rows is None else int(chunk_rows)
        return cls(Options(join, label, index_unique, rows, bool(qc), sharded, max_memory))

    def settings(self) -> Mapping[str, Any]:
        return {
            name: getattr(self.options, name)
            for name in ("join", "label", "index_unique", "chunk_rows", "qc")
        }

    def describe(self, key: Any, value: Any) -> Iterator[Parcel | Description]:
        return describe(key, value)

    def pool(self) -> AtlasPool:
        return AtlasPool()

    def draft(self, pool: AtlasPool, stored: Stored | None) -> Draft:
        return make_draft(pool, self.options, stored)

    def asks(self, questions: Mapping[str, SparseTarget], block: Any) -> bool:
        if (
            not isinstance(block, MatrixBlock)
            or (target := questions.get(block.matrix.path)) is None
        ):
            return False
        return block.counts is None or (
            target.width is not None and block.matrix.tail[0] > target.width
        )

    def measure(
        self, questions: Mapping[str, SparseTarget], parcel: Parcel
    ) -> tuple[Counted, Parcel]:
        blocks, entries = [], []
        for block in parcel.blocks:
            target = questions[block.matrix.path]
            bands = sparse_bands(block.rows, Columns.of(block, target.width or 0, target.genes))
            counts = np.concatenate([np.diff(band.indptr) for band in bands])
            blocks.append(replace(block, counts=Values.of(counts, compress=True)))
            entries.append((block.matrix.path, block.start, int(counts.sum(dtype=np.int64))))
        return Counted(parcel.input_id, tuple(entries)), replace(parcel, blocks=tuple(blocks))

    def schema(self, draft: Draft, answers: Iterable[Counted]) -> tuple[Schema, Iterator[Piece]]:
        return make_schema(draft, answers)
