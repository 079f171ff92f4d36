"""The pipeline that the flags of beam-io netcdf and beam-io h5ad describe."""

import argparse
import inspect
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import apache_beam as beam

from beam_io import errors, functions
from beam_io.cli.console import Console
from beam_io.cli.stored_flags import carried_over, same_flags
from beam_io.netcdf.compute.label_ranges import Labels
from beam_io.netcdf.compute.selecting import Selection
from beam_io.netcdf.reduce.request import parse_flag
from beam_io.storage import listing
from beam_io.storage.location import Location
from beam_io.targets.catalogue import Catalogue, settled
from beam_io.transforms.apply import Apply
from beam_io.transforms.combine import CombineDatasets
from beam_io.transforms.reduce import Reduce
from beam_io.transforms.sources import ListFiles, Open, OpenH5AD, OpenNetCDF
from beam_io.transforms.wiring import isolated
from beam_io.transforms.write_references import WriteReferences
from beam_io.transforms.writers import Write, WriteToAnnDataZarr, WriteToZarr


@dataclass(frozen=True)
class Conversion:
    """The transforms that the flags describe. Making it checks them, and touches no storage."""

    args: argparse.Namespace
    sources: list[str]
    opener: Open
    steps: list[beam.PTransform]
    writer: Write

    @classmethod
    def of(cls, args: argparse.Namespace) -> "Conversion":
        netcdf = args.command == "netcdf"
        if not args.sources and not args.samples:
            raise errors.InvalidArgument("Give at least one SOURCE, or a sheet with --samples.")
        opens, writes = (OpenNetCDF, WriteToZarr) if netcdf else (OpenH5AD, WriteToAnnDataZarr)
        opening = _keywords(args, opens)
        if args.dry_run:
            opening.pop("cache", None)  # Filling it would be a write.
        if virtual := netcdf and args.virtual:
            opening.setdefault("materialize", "ranges")
        sources = [listing.absolute(source) for source in args.sources]
        opener = opens(storage_options=args.storage_options, **opening)
        writing = _keywords(args, writes)
        if netcdf and (args.apply_combined or args.reduce):
            writing.pop("concat_dim", None)  # It has joined the files, and may be gone by now.
        writer = (_references if virtual else writes)(
            args.target, storage_options=_target_options(args), **writing
        )
        if args.dry_run:
            writer.target = writer.target.for_dry_run()
        steps = _steps(args, isinstance(writer.target, Catalogue)) if netcdf else []
        return cls(args, sources, opener, steps, writer)

    def like_the_store(self, console: Console) -> "Conversion":
        """This conversion with the flags that an append or update takes from the existing store."""
        target = settled(self.writer.target, self.opener.opened.names)
        conversion = self
        if flags := carried_over(self.args, target, self.opener.opened):
            console.carried(flags, many=isinstance(target, Catalogue))
            conversion = self.of(argparse.Namespace(**vars(self.args) | flags))
        if isinstance(target, Catalogue):
            console.expect_stores(target)
            target = replace(target, vet=same_flags(self.args, flags))
        conversion.writer.target = target
        return conversion

    def with_lists_read(self) -> "Conversion":
        """This conversion with each local @list replaced by its lines, which workers could not
        read.
        """
        sources = []
        for source in self.sources:
            local_list = source.startswith("@") and not Location.of(source[1:]).remote
            sources += listing.read_list(source[1:]) if local_list else [source]
        return replace(self, sources=sources)

    @property
    def listed(self) -> Sequence[str]:
        """The sources, or without any the files of the sample sheet."""
        sheet = self.opener.sheet if isinstance(self.opener, OpenH5AD) else None
        return self.sources or (sheet.urls if sheet else ())

    def apply(self, pipeline: beam.Pipeline) -> None:
        """Adds the transforms to the pipeline."""
        elements = pipeline
        if self.sources:
            elements |= ListFiles(*self.sources, storage_options=self.args.storage_options)
        for transform in (self.opener, *self.steps, self.writer):
            elements |= transform


def _keywords(args: argparse.Namespace, transform: type) -> dict[str, Any]:
    """The given flags that are keywords of the transform, other than those that locate storage."""
    names = inspect.signature(transform).parameters.keys() - {"target", "storage_options"}
    return {name: value for name in names if (value := getattr(args, name, None)) is not None}


def _joining(args: argparse.Namespace, transform: type) -> dict[str, Any]:
    """The keywords of a step that joins the files. Filling gaps is left to the writer."""
    given = _keywords(args, transform).items()
    return {name: value for name, value in given if (name, value) != ("gaps", "fill")}


def _references(target: str, **options: Any) -> Write:
    """`WriteReferences`, after refusing the flags that only a copy can honour."""
    for name in options.keys() - inspect.signature(WriteReferences).parameters.keys():
        raise errors.InvalidArgument(
            f"--{name.replace('_', '-')} does not go with --virtual, since references keep the "
            "files' own bytes.\nLeave one of them out."
        )
    return WriteReferences(target, **options)


class _Select(beam.PTransform):
    """The step for --variables, --sel and --rename."""

    def __init__(self, selection: Selection) -> None:
        super().__init__()
        self._selection = selection

    def expand(self, datasets: beam.PCollection) -> beam.PCollection:
        return isolated(datasets, "Select", self._selection)


def _steps(args: argparse.Namespace, many_stores: bool) -> list[beam.PTransform]:
    """The transforms for --variables, --sel, --rename, --apply, --apply-combined and --reduce."""
    steps = []
    if args.variables or args.sel or args.rename:
        labels = tuple((dim, Labels.of(text)) for dim, text in args.sel or ())
        variables, rename = tuple(args.variables or ()), tuple(args.rename or ())
        selection = Selection(variables, labels, rename, many_stores)
        steps.append("Select" >> _Select(selection))
    if args.apply:
        steps.append(Apply(functions.load(args.apply)))
    if args.apply_combined:
        function = functions.load(args.apply_combined, "--apply-combined")
        steps.append(CombineDatasets(**_joining(args, CombineDatasets)))
        steps.append("ApplyCombined" >> Apply(function))
    if args.reduce:
        options = _joining(args, Reduce)
        if args.apply_combined:
            options.pop("concat_dim", None)
        steps.append(Reduce(**parse_flag(args.reduce), **options))
    elif args.partial or args.closed or args.label:
        raise errors.InvalidArgument("--partial, --closed and --label go with --reduce. Add that.")
    return steps


def _target_options(args: argparse.Namespace) -> dict[str, object] | None:
    """The target's fsspec options. --storage-options serve unless they are for other storage."""
    if args.target_options is not None:
        return args.target_options
    sources = [Location.of(source) for source in args.sources if not source.startswith("@")]
    serve = Location.of(args.target).accepts_options_for(sources, args.storage_options or {})
    return args.storage_options if serve else None
