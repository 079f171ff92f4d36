"""The `Combiner` for xarray datasets."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Self

import numpy as np

from beam_io.engine.combiner import Block, Schema
from beam_io.engine.inputs import Input
from beam_io.engine.refusals import accepted_words
from beam_io.engine.target import ExistingStore
from beam_io.errors import InvalidArgument
from beam_io.netcdf.axis_memory import with_planning_bytes
from beam_io.netcdf.combine.arrays import ChunkRule
from beam_io.netcdf.combine.chunking import ChunkOption, parse_chunking
from beam_io.netcdf.combine.draft import DatasetDraft, make_draft
from beam_io.netcdf.combine.encodings import parse_requests
from beam_io.netcdf.combine.pieces import DatasetPlacement
from beam_io.netcdf.combine.questions import Answers
from beam_io.netcdf.combine.schema import make_schema
from beam_io.netcdf.combine.update.comparison import Answer
from beam_io.netcdf.combine.update.recognition import recognise
from beam_io.netcdf.combine.update.verdicts import Recognised
from beam_io.netcdf.description import (
    Acceptable,
    DatasetDescription,
    Encoding,
    Gaps,
    Missing,
    Options,
    Overlap,
)
from beam_io.netcdf.read.describing import describe, to_json
from beam_io.text import check_choice
from beam_io.values import JSON


@dataclass(frozen=True)
class DatasetCombiner:
    options: Options
    chunk_rule: ChunkRule | None = None
    updates: bool = False
    name = "netcdf"
    stay_lazy = (
        "Open the files staged and compute with beam_io.Apply, which leaves them to the writer."
    )

    @classmethod
    def of(
        cls,
        concat_dim: str | Sequence[str] | None = None,
        chunks: ChunkOption = None,
        shards: ChunkOption = None,
        encoding: Encoding | None = None,
        attrs: Mapping[str, object] | None = None,
        overlap: Overlap = "error",
        gaps: Gaps = "warn",
        missing: Missing = "error",
        accept: Iterable[str] = (),
    ) -> Self:
        """Checks the options as users give them."""
        check_choice(overlap, Overlap, "overlap")
        check_choice(gaps, Gaps, "gaps")
        check_choice(missing, Missing, "missing")
        dims = concat_dim if isinstance(concat_dim, list | tuple) else [concat_dim]
        dims = [] if concat_dim is None else dims
        if not all(isinstance(dim, str) and dim and "/" not in dim for dim in dims):
            raise InvalidArgument(f"concat_dim={concat_dim!r} must be a name, or a list of names.")
        try:
            root = json.loads(to_json(dict(attrs or {})))
        except (TypeError, ValueError):
            raise InvalidArgument("attrs must map names to values that JSON can hold.") from None
        chunking = parse_chunking(chunks, "chunks"), parse_chunking(shards, "shards")
        names, requests = tuple(map(str, dims)), parse_requests(encoding or {})
        words = accepted_words(accept, Acceptable)
        return cls(Options(names, *chunking, requests, root, overlap, gaps, missing, words))

    def updating(self) -> Self:
        return replace(self, updates=True)

    def settings(self) -> Mapping[str, JSON]:
        given = asdict(self.options)
        if not self.options.accept:
            del given["accept"]
        given["encoding"] = {
            name: {key: np.dtype(v) if key == "dtype" else v for key, v in request.items()}
            for name, request in self.options.encoding.items()
        }
        return json.loads(to_json(given))

    def describe(
        self, key: object, value: object, is_known: Callable[[Input], bool]
    ) -> Iterator[Block | DatasetDescription]:
        named = self.options.concat_dims
        for item in describe(key, value, named):
            yield item if isinstance(item, Block) else with_planning_bytes(item, named)

    def recognise(
        self, files: list[DatasetDescription], existing: ExistingStore, continues: bool
    ) -> Recognised:
        return recognise(files, existing, self.options, continues, self.updates)

    def draft(
        self, files: list[DatasetDescription], known: Recognised | None, answers: Sequence[Answer]
    ) -> DatasetDraft:
        return make_draft(files, self.options, known.settle(answers) if known else None)

    def schema(self, draft: DatasetDraft, answers: Sequence[Answers]) -> Schema[DatasetPlacement]:
        return make_schema(draft, answers, self.chunk_rule)
