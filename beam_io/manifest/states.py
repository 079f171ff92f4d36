"""What an append must know of a store, beyond what Zarr's own metadata says."""

from typing import Any, Literal

from msgspec import Struct


class SavedVariable(Struct, frozen=True):
    path: str
    dims: tuple[str, ...]
    role: Literal["data", "coordinate", "support"]
    coding: dict[str, Any]
    """As `Coding.to_json` gives it."""


class DatasetState(Struct, frozen=True, tag="dataset"):
    """Of a store that was made from xarray datasets."""

    concat: list[str]
    axes: list[str]
    """The dimensions that grow: the concat dimensions, their namesakes in groups, and followers."""
    variables: dict[str, SavedVariable]
    followers: list[str] = []
    """The other dimensions of a ragged array, which grow with the last concat dimension."""
    keepbits: dict[str, int] = {}
    chunked: list[str] = []
    """The variables whose chunks the user chose with `encoding`."""
    epochs: Literal["udunits", "xarray"] = "udunits"
    """Whose reading of the files' epochs the stored times follow."""
    overlap: Literal["error", "first", "last"] = "error"
    """What last decided between files that overlap."""
    simulations: list[dict[str, str]] = []
    """The global attributes that name each run in it, where the store's own have lost some."""
    inherited: list[str] = []
    """Digests of the attributes that came from the files, and not from the user."""


class AtlasState(Struct, frozen=True, tag="atlas"):
    """Of a store that was made from AnnData."""

    rows: int


State = DatasetState | AtlasState
