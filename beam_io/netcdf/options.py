"""The options by which datasets are combined.

To add one, give `Options` a field and `WriteToZarr` a keyword of the same name. Then run
tests/test_options.py, which says what to add where for the command, the templates and the recipes.
The code in combine/ reads the option as `draft.options`, or in a rule as `datasets.options`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from beam_io.text import check_choice, check_choices
from beam_io.values import JSON

Overlap = Literal["error", "first", "last"]
Gaps = Literal["warn", "error", "ignore", "fill"]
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
    "end-stamps",
]
"""The words for `accept`."""
Encoding = Mapping[str, Mapping[str, Any]]
"""Each variable's encoding by its name, as in xarray."""
Chunking = dict[str, int] | int | None
"""Chunk sizes by dimension, or the bytes of one chunk."""


@dataclass(frozen=True)
class Options:
    """The checked options. `DatasetCombiner.of` parses those that users may give in several forms.

    A field whose type is a `Literal` is checked against it. Other checks go in `__post_init__`.
    """

    concat_dims: tuple[str, ...] = ()
    """The dimensions along which datasets follow each other. If empty, they are inferred."""
    chunks: Chunking = None
    """The shape or the size of the store's chunks."""
    shards: Chunking = None
    """The shape or the size of the store's shards."""
    encoding: Encoding = field(default_factory=dict)
    """The encodings that the user asks for."""
    attrs: Mapping[str, JSON] = field(default_factory=dict)
    """The attributes to set on the store."""
    overlap: Overlap = "error"
    """Which of two overlapping datasets wins."""
    gaps: Gaps | None = None
    """What a gap in a regular time axis gives. With None, the store and `if_exists` decide."""
    missing: Missing = "error"
    """What a variable that some datasets lack gives."""
    accept: Sequence[str] = ()
    """The words of the refusals to let through."""

    def __post_init__(self) -> None:
        check_choices(self)
        if self.gaps is not None:
            check_choice(self.gaps, Gaps, "gaps")
