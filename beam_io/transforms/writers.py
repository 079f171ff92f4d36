"""WriteToZarr and WriteToAnnDataZarr, which are one graph with two formats."""

import functools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import apache_beam as beam

from beam_io.engine.combiner import Combiner
from beam_io.engine.target import IfExists, WriteResult
from beam_io.engine.writing import Writing
from beam_io.errors import InvalidArgument
from beam_io.h5ad.options import Join, NewGenes, Options
from beam_io.netcdf.combine.chunking import ChunkOption
from beam_io.netcdf.combiner import DatasetCombiner
from beam_io.netcdf.options import Encoding, Gaps, Missing, Overlap
from beam_io.targets.base import StoreTarget
from beam_io.targets.catalogue import Catalogue, settled
from beam_io.targets.codec import Compressor, ZarrFormat
from beam_io.targets.store_names import Template
from beam_io.targets.stores import choose_target
from beam_io.targets.version_check import check_stack
from beam_io.text import optional_size
from beam_io.transforms import graph, upstream, wiring
from beam_io.transforms.check_storage import Place
from beam_io.transforms.routing import Opened, stores_of

Targets = Place | Callable[[Any], Place]
"""A place, perhaps with fields in braces, or a function from an element's key to a place."""


@beam.typehints.with_input_types(graph.Keyed)
@beam.typehints.with_output_types(WriteResult)
class Write(beam.PTransform):
    """The base of the writers. It runs the graph with a format's combiner and a target."""

    def __init__(
        self,
        combiner: Combiner[Any, Any, Any],
        target: StoreTarget | Catalogue,
        scratch: Place | None = None,
        max_memory: int | None = None,
    ) -> None:
        super().__init__()
        check_stack(type(self).__name__)
        self.target, self._scratch = target, scratch
        combiner = combiner.updating() if target.if_exists == "update" else combiner
        self._operation = Writing(combiner, target, target.exchange(scratch), max_memory)

    def display_data(self) -> dict[str, str]:
        where = {"target": self.target.location.name, "if_exists": self.target.if_exists}
        return where | graph.display_data(self._operation)

    def expand(self, elements: beam.PCollection) -> beam.PCollection:
        target = settled(self.target, wiring.fields_before(elements))
        exchange = target.exchange(self._scratch).at_launch()
        if isinstance(target, Catalogue):
            target = replace(target, scratch=exchange, by_sheet=_by_sheet(elements, target))
        operation = replace(self._operation, target=target.checked_at_launch(), exchange=exchange)
        return graph.run(elements, operation).results


def _by_sheet(elements: beam.PCollection, target: Catalogue) -> Callable[[str], set[str]] | None:
    """Returns a function that finds a source's stores, if a sample sheet has a say in that."""
    openers = [opener for opener in upstream.find(elements, Opened) if opener.sheet]
    if not openers or not isinstance(target.names, Template):
        return None
    return functools.partial(stores_of, target.names, openers)


def _targets(
    target: Targets,
    zarr_format: ZarrFormat,
    compressor: Compressor,
    if_exists: IfExists,
    storage_options: Mapping[str, object] | None,
    icechunk: bool,
) -> StoreTarget | Catalogue:
    """Checks a writer's options for its one store or its many, and touches no storage."""
    make = functools.partial(
        choose_target,
        zarr_format=zarr_format,
        compressor=compressor,
        if_exists=if_exists,
        icechunk=icechunk,
    )
    return Catalogue.or_single(target, storage_options, make)


class WriteToZarr(Write):
    """Combines `(key, xarray.Dataset)` into one Zarr store, and emits a `WriteResult`.

    Every conflict between datasets is found before anything is written, and the store opens
    only once it is complete.

        datasets | WriteToZarr("gs://bucket/tas.zarr", concat_dim="time", chunks={"time": 200})

    Args:
        target: A path or URL that every worker reaches. With fields of the opener's `from_name`,
            like "out/{model}/{variable}.zarr", or as a function of the key, it gives many stores
            and a result for each. If some fail, the job raises once the others are committed.
        concat_dim: The dimension, or dimensions, along which datasets follow each other. By
            default those of pangeo-forge keys, or else the one unlimited or time dimension.
        chunks: Sizes by dimension (-1 or absent for all of it), or bytes like "100MiB".
        shards: The same for Zarr 3 shards. An absent dimension has one chunk per shard.
        encoding: By variable: CF keys such as `dtype`, and `chunks`, `compressor`, `keepbits`.
        attrs: Attributes to set on the store.
        overlap: "error", or which of two overlapping datasets wins: "first" or "last".
        gaps: What a gap in a regular time axis gives: "warn", "error", "ignore", or with "fill"
            steps of missing values, which a late file can take. A store remembers "fill". That is
            the default for one that "update" creates, and "warn" for any other.
        missing: What a variable that some datasets lack gives: "error" or "fill".
        accept: Words that refusals name. Those become warnings, and the manifest keeps the words.
        scratch: A shared place for values that must pass between workers. By default beside
            the target.
        zarr_format: 3 or 2.
        compressor: "zstd", "lz4" or "none".
        max_memory: The budget of one worker process. By default its share of the machine.
        if_exists: "fail", "replace", "append" or "resume". On Icechunk also "update", in which
            new and changed sources overwrite the steps that the store has, and append later ones.
        icechunk: Write one commit on `main` of an Icechunk repository, which is created if need
            be. A target that is a repository already needs no flag.
        storage_options: For the target's fsspec filesystem.

    Raises:
        SchemaConflict: The datasets cannot become one store. It lists every conflict.
        TargetConflict: `if_exists` does not allow what is there, or another job took it over.
        StorageCheckFailed: A worker cannot write the target or scratch.
        TooLarge: A chunk exceeds the codec's limit or `max_memory`.
        DamagedStore: The storage lost or altered what was written. Nothing is published.
    """

    def __init__(
        self,
        target: Targets,
        *,
        concat_dim: str | Sequence[str] | None = None,
        chunks: ChunkOption = None,
        shards: ChunkOption = None,
        encoding: Encoding | None = None,
        attrs: Mapping[str, object] | None = None,
        overlap: Overlap = "error",
        gaps: Gaps | None = None,
        missing: Missing = "error",
        accept: Iterable[str] = (),
        scratch: Place | None = None,
        zarr_format: ZarrFormat = 3,
        compressor: Compressor = "zstd",
        max_memory: int | str | None = None,
        if_exists: IfExists = "fail",
        icechunk: bool = False,
        storage_options: Mapping[str, object] | None = None,
    ) -> None:
        if shards is not None and zarr_format == 2:
            raise InvalidArgument("Zarr 2 has no shards. Drop shards, or use zarr_format=3.")
        super().__init__(
            DatasetCombiner.of(
                concat_dim=concat_dim,
                chunks=chunks,
                shards=shards,
                encoding=encoding,
                attrs=attrs,
                overlap=overlap,
                can_fill=True,
                missing=missing,
                accept=accept,
                **({} if gaps is None else {"gaps": gaps}),
            ),
            _targets(target, zarr_format, compressor, if_exists, storage_options, icechunk),
            scratch,
            optional_size(max_memory, "max_memory"),
        )


class WriteToAnnDataZarr(Write):
    """Stacks the cells of `(key, AnnData or handle)` into one store, and emits a `WriteResult`.

    No worker holds a whole matrix, and no step gathers all the cells.

        samples | WriteToAnnDataZarr("gs://bucket/atlas.zarr", label="sample", qc=True)

    Args:
        target: A path or URL that every worker reaches. It may name fields of `from_name` or
            columns of the sample sheet, or be a function of the key, as in `WriteToZarr`.
        join: "outer" keeps every gene, column and layer. "inner" keeps what all inputs have.
        label: The name of an obs column that says which input each cell came from.
        index_unique: A separator. Each cell's name gets it and its input's label as a suffix.
        chunk_rows: Cells per chunk of a matrix, on average if it is sparse.
        qc: Add scanpy's count metrics to obs and var.
        qc_vars: Names for groups of genes, with regular expressions that find them, like
            {"mt": "^MT-"}. Implies `qc`, and adds `pct_counts_mt` and the `log1p_` columns.
        percent_top: Like [50, 100], for `pct_counts_in_top_50_genes` and so on. Implies the same.
        keep_cells: A pandas expression over obs and the cell metrics, like
            "n_genes_by_counts >= 200 and pct_counts_mt < 10". In it, `mads(column)` is a cell's
            signed distance from its input's median, in median absolute deviations.
        min_cells: Keep the genes that at least this many of the kept cells have.
        genes: The store's genes in their order, or a text file with one on each line.
        new_genes: What an append does with genes that the store lacks: "error", "add" or "drop".
        normalize: The total to scale each cell of X to, after the filters, as
            `scanpy.pp.normalize_total` does. The metrics still describe the counts.
        log1p: Store log(1 + X), after `normalize`, as `scanpy.pp.log1p` does.
        n_top_genes: Mark this many genes as `scanpy.pp.highly_variable_genes` does by default, and
            add each gene's `mean` and `std` to var. No gene is dropped.
        shuffle: A seed, for a uniformly random order of the cells and a layout for minibatches.
        compressor: "zstd", "lz4" or "none". By default "zstd", and with `shuffle` "lz4".
        accept, scratch, zarr_format, max_memory, if_exists, icechunk, storage_options: As in
            `WriteToZarr`.

    Raises:
        SchemaConflict, TargetConflict, StorageCheckFailed, TooLarge, DamagedStore: As in
            `WriteToZarr`.
        UnreadableFile: An element of a file is damaged.
    """

    def __init__(
        self,
        target: Targets,
        *,
        join: Join = "outer",
        label: str | None = None,
        index_unique: str | None = None,
        chunk_rows: int | None = None,
        qc: bool = False,
        qc_vars: Mapping[str, str] | None = None,
        percent_top: Iterable[int] | None = None,
        keep_cells: str | None = None,
        min_cells: int | None = None,
        genes: Iterable[str] | str | os.PathLike[str] | None = None,
        new_genes: NewGenes = "error",
        normalize: float | None = None,
        log1p: bool = False,
        n_top_genes: int | None = None,
        shuffle: int | None = None,
        accept: Iterable[str] = (),
        scratch: Place | None = None,
        zarr_format: ZarrFormat = 3,
        compressor: Compressor | None = None,
        max_memory: int | str | None = None,
        if_exists: IfExists = "fail",
        icechunk: bool = False,
        storage_options: Mapping[str, object] | None = None,
    ) -> None:
        from beam_io.h5ad.combiner import AtlasCombiner

        budget = optional_size(max_memory, "max_memory")
        options = Options.of(
            join=join,
            label=label,
            index_unique=index_unique,
            chunk_rows=chunk_rows,
            qc=qc,
            qc_vars=qc_vars,
            percent_top=percent_top,
            keep_cells=keep_cells,
            min_cells=min_cells,
            genes=genes,
            new_genes=new_genes,
            normalize=normalize,
            log1p=log1p,
            n_top_genes=n_top_genes,
            shuffle=shuffle,
            accept=accept,
            sharded=zarr_format == 3,
            max_memory=budget,
        )
        if compressor is None:
            compressor = "zstd" if shuffle is None else "lz4"
        super().__init__(
            AtlasCombiner(options),
            _targets(target, zarr_format, compressor, if_exists, storage_options, icechunk),
            scratch,
            budget,
        )
