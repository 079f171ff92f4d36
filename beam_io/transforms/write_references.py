"""WriteReferences, which is the writers' graph with byte ranges in place of values."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

from beam_io.netcdf.options import Gaps, Missing, Overlap
from beam_io.netcdf.virtual.combiner import ReferenceCombiner
from beam_io.targets.catalogue import Catalogue
from beam_io.targets.stores import reference_target
from beam_io.text import optional_size
from beam_io.transforms.check_storage import Place
from beam_io.transforms.writers import Targets, Write


class WriteReferences(Write):
    """Combines `(key, xarray.Dataset)` into references to their files, and emits a `WriteResult`.

    The store holds where each chunk lies in the netCDF files, and the values of small arrays such
    as time. Only headers and chunk indexes are read. The rules are those of `WriteToZarr`.

        urls | OpenNetCDF("ranges") | WriteReferences("gs://bucket/tas.parquet")

    Args:
        target: A path or URL that ends in .json or .parquet, for kerchunk's formats. It may give
            many stores, as in `WriteToZarr`.
        icechunk: Write virtual chunks to an Icechunk repository at `target`, of any name.
        if_exists: "fail", "replace", or "resume", which leaves a result that is still right.
        concat_dim, attrs, overlap, gaps, missing, accept, scratch, max_memory, storage_options: As
            in `WriteToZarr`.

    Raises:
        SchemaConflict: The datasets cannot become one store, or references cannot give their
            values. It names each variable and its files.
        TooLarge: There are more references than the target's format holds.
        TargetConflict, StorageCheckFailed, DamagedStore: As in `WriteToZarr`.
    """

    def __init__(
        self,
        target: Targets,
        *,
        concat_dim: str | Sequence[str] | None = None,
        attrs: Mapping[str, object] | None = None,
        overlap: Overlap = "error",
        gaps: Gaps = "warn",
        missing: Missing = "error",
        accept: Iterable[str] = (),
        icechunk: bool = False,
        scratch: Place | None = None,
        max_memory: int | str | None = None,
        if_exists: Literal["fail", "replace", "resume"] = "fail",
        storage_options: Mapping[str, object] | None = None,
    ) -> None:
        make = functools.partial(reference_target, icechunk=icechunk, if_exists=if_exists)
        super().__init__(
            ReferenceCombiner.of(
                concat_dim, attrs=attrs, overlap=overlap, gaps=gaps, missing=missing, accept=accept
            ),
            Catalogue.or_single(target, storage_options, make),
            scratch,
            optional_size(max_memory, "max_memory"),
        )
