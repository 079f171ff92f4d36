"""The options by which datasets are combined."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from beam_io.values import JSON

Overlap = Literal["error", "first", "last"]
Gaps = Literal["warn", "error", "ignore"]
Missing = Literal["error", "fill"]
Acceptable = Literal[
    "meanings",
    "spliced-members",
    "repeated-steps",
    "misread-epoch",
    "per-file-reduction",
    "other-function",
    "revised-steps",
    "out-of-order",
]
"""The words for `accept`."""
Encoding = Mapping[str, Mapping[str, Any]]
"""Each variable's encoding by its name, as in xarray."""
Chunking = dict[str, int] | int | None
"""Chunk sizes by dimension, or the bytes of one chunk."""


@dataclass(frozen=True)
class Options:
    concat_dims: tuple[str, ...] = ()
    chunks: Chunking = None
    shards: Chunking = None
    encoding: Encoding = field(default_factory=dict)
    attrs: Mapping[str, JSON] = field(default_factory=dict)
    overlap: Overlap = "error"
    gaps: Gaps = "warn"
    missing: Missing = "error"
    accept: Sequence[str] = ()
