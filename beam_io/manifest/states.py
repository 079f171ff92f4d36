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


class SavedSample(Struct, frozen=True):
    """One input of an atlas. A count is None if it is not known."""

    file: str
    """The name under which it came, from which its label may derive."""
    label: str
    numbered: str
    """The label, with a number if an earlier input has it too."""
    cells_read: int | None = None
    cells_kept: int | None = None
    genes_read: int | None = None


class SavedColumn(Struct, frozen=True):
    name: str
    dtype: str
    ordered: bool
    masked: bool


class SavedMatrix(Struct, frozen=True):
    sparse: bool
    dtype: str
    tail: tuple[int, ...]


class SavedScale(Struct, frozen=True):
    kinds: tuple[str, ...]
    words: str
    totals: tuple[int, ...]


class AtlasState(Struct, frozen=True, tag="atlas"):
    """Of a store that was made from AnnData. The fields from `join` on are the writer's options."""

    rows: int
    samples: list[SavedSample]
    """In the order of the manifest's sources, and of their cells before any shuffle."""
    frames: dict[str, list[SavedColumn]]
    matrices: dict[str, SavedMatrix]
    extras: dict[str, str]
    """By path, a digest of each element that has no cell axis."""
    measured: list[str]
    """The frames of genes for which the store records which file measured which."""
    rows_after_job: list[int]
    """The rows after each job, following those whose jobs are not known, which is usually 0."""
    scales: dict[str, SavedScale] | None = None
    """By path, what the values of X, raw and the layers are. None if that is not known."""
    unshared_genes: dict[str, list[str]] = {}
    """By frame, those that an inner join left out."""
    rare_genes: list[str] = []
    """Those that `min_cells` left out."""
    join: Literal["outer", "inner"] = "outer"
    sharded: bool = True
    label: str | None = None
    index_unique: str | None = None
    qc: bool = False
    qc_vars: dict[str, str] | None = None
    percent_top: list[int] | None = None
    keep_cells: str | None = None
    min_cells: int | None = None
    genes: list[str] | None = None
    shuffle: int | None = None


State = DatasetState | AtlasState
