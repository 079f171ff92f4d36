"""These records hold what an append must know of a store, beyond what Zarr's metadata says."""

from typing import Any, Literal

from msgspec import Struct


class SavedVariable(Struct, frozen=True):
    """One variable of a store that was made from xarray datasets."""

    path: str
    dims: tuple[str, ...]
    role: Literal["data", "coordinate", "support"]
    coding: dict[str, Any]
    """How its values are encoded, as `Coding.to_json` gives it."""


class DatasetState(Struct, frozen=True, tag="dataset"):
    """The state of a store that was made from xarray datasets."""

    concat: list[str]
    """The dimensions along which the sources were concatenated."""
    axes: list[str]
    """The dimensions that grow: those of `concat`, their namesakes in groups, and `followers`."""
    variables: dict[str, SavedVariable]
    followers: list[str] = []
    """The other dimensions of a ragged array, which grow with the last concat dimension."""
    keepbits: dict[str, int] = {}
    """The mantissa bits to which each rounded variable was cut."""
    chunked: list[str] = []
    """The variables whose chunks the user chose with `encoding`."""
    epochs: Literal["udunits", "xarray"] = "udunits"
    """The library whose reading of the files' epochs the stored times follow."""
    overlap: Literal["error", "first", "last"] = "error"
    """The `overlap` option that last decided between files with the same steps."""
    simulations: list[dict[str, str]] = []
    """The global attributes that name each model run in the store, if its own have lost some."""
    inherited: list[str] = []
    """Digests of the attributes that came from the files, and not from the user."""
    before_steps: dict[str, dict[str, str]] = {}
    """For each variable, the attributes that a step took from it, with their values as JSON."""
    exact_grib: bool = False
    """Whether GRIB fields are as fine as their messages. Earlier stores round all to float32."""
    grib_fields: list[tuple[str, str, str]] = []
    """The variable, the kind and the level of each GRIB field that has cfgrib's short name."""
    grib_periods: list[tuple[str, float, float]] | None = None
    """The variable, the start and the end in hours of each period of those fields, if recorded."""
    fills_gaps: bool = False
    """Whether the store was written with gaps="fill", so that later jobs fill gaps too."""
    filled: dict[str, list[tuple[int, int]]] = {}
    """For each dimension, the start and stop of each stretch of steps that no source has given."""


class SavedSample(Struct, frozen=True):
    """One input of an atlas. A count is None if it is not known."""

    file: str
    """The name that the input had when it was written, from which its label may derive."""
    label: str
    numbered: str
    """The label, with a number if an earlier input has it too."""
    cells_read: int | None = None
    cells_kept: int | None = None
    genes_read: int | None = None
    x: str | None = None
    """The matrix of its file that became X, such as "X" or "raw", if that is known."""


class SavedColumn(Struct, frozen=True):
    """The type of one column of obs, or of a data frame in obsm."""

    name: str
    dtype: str
    ordered: bool
    masked: bool


class SavedMatrix(Struct, frozen=True):
    """The type of one matrix with a row for each cell. `tail` is the shape of a row."""

    sparse: bool
    dtype: str
    tail: tuple[int, ...]


class SavedScale(Struct, frozen=True):
    """Whether a matrix holds counts, or normalised or logged values, as in
    `h5ad.cells.scale.Scale`."""

    kinds: tuple[str, ...]
    words: str
    totals: tuple[int, ...]


class AtlasState(Struct, frozen=True, tag="atlas"):
    """The state of a store that was made from AnnData. The fields from `join` on are the writer's
    options."""

    rows: int
    samples: list[SavedSample]
    """The samples, in the order of the manifest's sources and of their cells before any shuffle."""
    frames: dict[str, list[SavedColumn]]
    matrices: dict[str, SavedMatrix]
    extras: dict[str, str]
    """A digest of each element that has no cell axis, by path."""
    measured: list[str]
    """The frames of genes for which the store records which file measured which."""
    rows_after_job: list[int]
    """The number of rows after each job. The first entry counts the rows whose jobs are not known,
    and is usually 0."""
    scales: dict[str, SavedScale] | None = None
    """The scales of X, raw's X and the layers, by path, or None if they were not recorded."""
    unshared_genes: dict[str, list[str]] = {}
    """The genes that an inner join left out, by the path of their frame."""
    rare_genes: list[str] = []
    """The genes that `min_cells` left out."""
    unnormalised: SavedScale | None = None
    """The scale of the inputs' X, if `normalize` or `log1p` has put the store's on another."""
    log_base: float | None = None
    """The base of the logarithms that `n_top_genes` takes the inputs' X to hold, if it holds
    any."""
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
    normalize: float | None = None
    log1p: bool = False
    n_top_genes: int | None = None


State = DatasetState | AtlasState
