"""The `Combiner` for xarray datasets."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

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
from beam_io.netcdf.combine.grib_names import checked_names, named_alike
from beam_io.netcdf.combine.pieces import DatasetPlacement
from beam_io.netcdf.combine.questions import Answers
from beam_io.netcdf.combine.schema import make_schema
from beam_io.netcdf.combine.update.comparison import Answer
from beam_io.netcdf.combine.update.recognition import recognise
from beam_io.netcdf.combine.update.verdicts import Recognised
from beam_io.netcdf.description import DatasetDescription
from beam_io.netcdf.options import Acceptable, Encoding, Options
from beam_io.netcdf.read.describing import describe, to_json
from beam_io.netcdf.read.readers import describe_by_kind
from beam_io.values import JSON

_ALWAYS_RECORDED = (
    *("concat_dims", "chunks", "shards", "encoding", "attrs"),
    *("overlap", "gaps", "missing"),
)
"""Other options are recorded only if they are set, so a new one changes no other job's manifest."""


@dataclass(frozen=True)
class DatasetCombiner:
    """Joins the netCDF code to the engine: each method hands one stage of planning to its
    module."""

    options: Options
    chunk_rule: ChunkRule | None = None
    """A recipe's function that chooses the chunks from the combined dataset."""
    updates: bool = False
    """Whether sources may overwrite steps that the store has."""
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
        accept: Iterable[str] = (),
        can_fill: bool = False,
        **others: Any,
    ) -> Self:
        """Parses the options as users give them. `others` are fields of `Options` as they are.

        Only a writer `can_fill` gaps, so that no later step takes a filled one for a real one.
        """
        if others.get("gaps") == "fill" and not can_fill:
            raise InvalidArgument(
                'Only WriteToZarr takes gaps="fill".\nGive it to that, and gaps="ignore" here.'
            )
        dims = concat_dim if isinstance(concat_dim, list | tuple) else [concat_dim]
        dims = [] if concat_dim is None else dims
        if not all(isinstance(dim, str) and dim and "/" not in dim for dim in dims):
            raise InvalidArgument(f"concat_dim={concat_dim!r} must be a name, or a list of names.")
        try:
            root = json.loads(to_json(dict(attrs or {})))
        except (TypeError, ValueError):
            raise InvalidArgument("attrs must map names to values that JSON can hold.") from None
        options = Options(
            concat_dims=tuple(map(str, dims)),
            chunks=parse_chunking(chunks, "chunks"),
            shards=parse_chunking(shards, "shards"),
            encoding=parse_requests(encoding or {}),
            attrs=root,
            accept=tuple(accepted_words(accept, Acceptable)),
            **others,
        )
        return cls(options)

    def updating(self) -> Self:
        return replace(self, updates=True)

    def resuming(self, known: Recognised) -> Self:
        if known.matches and known.matches.existing.state.fills_gaps:
            return replace(self, options=replace(self.options, gaps="fill"))
        return self

    def settings(self) -> Mapping[str, JSON]:
        """The options as the manifest records them."""
        defaults = asdict(Options())
        given = {
            name: value
            for name, value in asdict(self.options).items()
            if name in _ALWAYS_RECORDED or value != defaults[name]
        }
        given["gaps"] = self.options.gaps or "warn"
        given["encoding"] = {
            name: {key: np.dtype(v) if key == "dtype" else v for key, v in request.items()}
            for name, request in self.options.encoding.items()
        }
        return json.loads(to_json(given))

    def describe(
        self, key: object, value: object, is_known: Callable[[Input], bool]
    ) -> Iterator[Block | DatasetDescription]:
        named = self.options.concat_dims
        for item in describe_by_kind(value, lambda own: describe(key, own, named)):
            yield item if isinstance(item, Block) else with_planning_bytes(item, named)

    def recognise(
        self, files: list[DatasetDescription], existing: ExistingStore, continues: bool
    ) -> Recognised:
        files = named_alike(files, existing)
        return recognise(files, existing, self.options, continues, self.updates)

    def draft(
        self, files: list[DatasetDescription], known: Recognised | None, answers: Sequence[Answer]
    ) -> DatasetDraft:
        options = self.options
        if known is None and self.updates and options.gaps is None:
            options = replace(options, gaps="fill")
        update = known.settle(answers) if known else None
        files = checked_names(files, update.existing if update else None)
        return make_draft(files, options, update)

    def schema(self, draft: DatasetDraft, answers: Sequence[Answers]) -> Schema[DatasetPlacement]:
        return make_schema(draft, answers, self.chunk_rule)
