"""xarray datasets in the writers' pipeline."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from beam_io.errors import InvalidArgument
from beam_io.formats import sniffing
from beam_io.formats.netcdf.describing import describe, to_json
from beam_io.formats.netcdf.lazy import Reference
from beam_io.formats.protocol import Parcel
from beam_io.planning import grid
from beam_io.planning.chunking import ChunkOption, parse_chunking
from beam_io.planning.inputs import Pool
from beam_io.planning.layout import Piece, Stored
from beam_io.planning.netcdf import pieces
from beam_io.planning.netcdf.arrays import ChunkRule
from beam_io.planning.netcdf.description import Block, Description, Options
from beam_io.planning.netcdf.draft import Draft, make_draft
from beam_io.planning.netcdf.encodings import check_requests
from beam_io.planning.netcdf.fingerprints import Answers, Fingerprint, Question, fingerprint
from beam_io.planning.netcdf.schema import Schema, make_schema
from beam_io.text import check_choice

_MEASURED_ELEMENTS = 2**20


@dataclass(frozen=True)
class NetCDFFormat:
    options: Options
    chunk_rule: ChunkRule | None = None
    name = "netcdf"

    @classmethod
    def of(
        cls,
        concat_dim: str | Sequence[str] | None = None,
        chunks: ChunkOption = None,
        shards: ChunkOption = None,
        encoding: Mapping[str, Mapping[str, Any]] | None = None,
        attrs: Mapping[str, Any] | None = None,
        overlap: str = "error",
        gaps: str = "warn",
        missing: str = "error",
    ) -> "NetCDFFormat":
        """Checks the options as users give them."""
        check_choice(overlap, ("error", "first", "last"), "overlap")
        check_choice(gaps, ("warn", "error", "ignore"), "gaps")
        check_choice(missing, ("error", "fill"), "missing")
        check_requests(encoding or {})
        dims = concat_dim if isinstance(concat_dim, list | tuple) else [concat_dim]
        dims = [] if concat_dim is None else dims
        if not all(isinstance(dim, str) and dim and "/" not in dim for dim in dims):
            raise InvalidArgument(f"concat_dim={concat_dim!r} must be a name, or a list of names.")
        try:
            attrs = json.loads(to_json(dict(attrs or {})))
        except (TypeError, ValueError):
            raise InvalidArgument("attrs must map names to values that JSON can hold.") from None
        chunking = parse_chunking(chunks, "chunks"), parse_chunking(shards, "shards")
        return cls(
            Options(
                tuple(map(str, dims)),
                *chunking,
                dict(encoding or {}),
                attrs or {},
                overlap,
                gaps,
                missing,
            )
        )

    def settings(self) -> Mapping[str, Any]:
        given = asdict(self.options)
        given["encoding"] = {
            name: {key: np.dtype(v) if key == "dtype" else v for key, v in request.items()}
            for name, request in self.options.encoding.items()
        }
        return json.loads(to_json(given))

    def describe(self, key: Any, value: Any) -> Iterator[Parcel | Description]:
        return describe(key, value, self.options.concat_dims)

    def pool(self) -> Pool[Description]:
        return Pool()

    def draft(self, pool: Pool[Description], stored: Stored | None) -> Draft:
        return make_draft(pool.items, self.options, stored)

    def asks(self, questions: Mapping[str, Question], block: Block) -> bool:
        return block.name in questions

    def measure(self, questions: Mapping[str, Question], parcel: Parcel) -> tuple[Answers, Parcel]:
        found = [
            f
            for block in parcel.blocks
            for f in _measure(block, questions[block.name], parcel.name)
        ]
        return Answers(parcel.input_id, tuple(found)), parcel

    def schema(self, draft: Draft, answers: Iterable[Answers]) -> tuple[Schema, Iterator[Piece]]:
        return make_schema(draft, answers, self.chunk_rule)


def _measure(block: Block, question: Question, file: str) -> Iterator[Fingerprint]:
    coding, what = block.coding, f"{block.name!r} in {file}"
    if question.as_numbers and coding.timed:
        coding = coding.without_time()
    for region in grid.bounded(block.region, _MEASURED_ELEMENTS):
        payload = block.payload.cut(grid.relative(region, block.region))
        if isinstance(payload, Reference):
            # By range where possible: these values are only compared, never stored.
            raw, _ = sniffing.peek(payload.source, payload.read)
        else:
            payload.read_into([raw := np.empty(grid.shape_of(region), coding.dtype)])
        values = pieces.decode(raw, coding, what)
        if question.fits is not None and not coding.stores_like(question.fits):
            pieces.encode(values, question.fits, what)
        yield fingerprint(block.name, block.dims, region, values, coding, question)
