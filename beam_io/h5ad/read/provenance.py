"""What a loaded AnnData remembers of its file, so that the writer can record its source."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from beam_io.h5ad.read.elements import Symbols
from beam_io.storage.source import Origin

if TYPE_CHECKING:
    import anndata

_ATTRIBUTE = "beam_io_provenance"


@dataclass(frozen=True)
class Provenance:
    """How an AnnData was loaded. It travels as an attribute, which copies and subsets lose."""

    origin: Origin | None = None
    """The name and version of its file."""
    options: str | None = None
    """The options of `OpenH5AD`, as in `Input.options`."""
    x: str | None = None
    """The file's matrix that became X, such as "X" or "raw"."""
    notes: tuple[str, ...] = ()
    """The notes on what was left out or replaced during loading."""
    chosen: tuple[tuple[str, str], ...] = ()
    """The items of `Elements.chosen`."""
    symbols: Symbols | None = None
    """The column of var that holds the symbols. Its genes may change, so this has no values."""

    @classmethod
    def of(cls, data: "anndata.AnnData") -> "Provenance":
        """Returns what was attached to `data`, or an empty record if user code made it."""
        return getattr(data, _ATTRIBUTE, cls())

    def attach(self, data: "anndata.AnnData") -> None:
        setattr(data, _ATTRIBUTE, self)
