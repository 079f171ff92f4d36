"""The command line. Flags are named like the transforms' keywords. Nothing heavy is imported."""

import argparse
import json
from typing import Any

from beam_io.errors import InvalidArgument
from beam_io.text import parse_size

OPENER = (
    "materialize",
    "staging_dir",
    "staging_limit",
    "cache",
    "max_concurrency",
    "open_kwargs",
    "drop_variables",
)
WRITER = (
    *("zarr_format", "compressor", "max_memory", "if_exists", "scratch"),
    *("concat_dim", "chunks", "shards", "encoding", "attrs", "overlap", "gaps", "missing"),
    *("join", "label", "index_unique", "chunk_rows", "qc"),
)


def _size(text: str) -> int:
    try:
        return parse_size(text, "")
    except InvalidArgument:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size like 100MB or 2GiB") from None


def _positive(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def _chunks(text: str) -> dict[str, int] | int:
    if "=" not in text:
        if text.strip().isdecimal():
            raise argparse.ArgumentTypeError(
                f"give {text} a dimension (time={text}) or a unit ({text}MB)"
            )
        return _size(text)
    try:
        return {dim.strip(): int(size) for dim, size in (item.split("=") for item in _names(text))}
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not like time=200,lat=-1") from None


def _mapping(text: str) -> dict[str, Any]:
    # The text is not quoted back, since it may hold a credential.
    try:
        if isinstance(value := json.loads(text), dict):
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError('expected a JSON object, like {"name": "value"}')


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="beam-io",
        description="Turn archives of netCDF and h5ad files into Zarr, here or on a Beam runner.",
        epilog="Exit status: 0 done, 1 refused or failed, 2 wrong usage.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="store_true", help="print the version")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")

    netcdf = _converter(commands, "netcdf", "combine netCDF files into one Zarr store")
    group = netcdf.add_argument_group("combining")
    group.add_argument(
        "--concat-dim",
        type=_names,
        action="extend",
        metavar="DIM",
        help="default: the one unlimited or time dimension",
    )
    group.add_argument(
        "--chunks",
        type=_chunks,
        help="like time=200,lat=-1, or a size like 100MiB (default: 32MiB)",
    )
    group.add_argument("--shards", type=_chunks, help="the same, for Zarr 3 shards")
    group.add_argument(
        "--overlap",
        choices=["error", "first", "last"],
        help="which of two overlapping files wins (default: error)",
    )
    group.add_argument(
        "--gaps", choices=["warn", "error", "ignore"], help="for a gap in time (default: warn)"
    )
    group.add_argument(
        "--missing",
        choices=["error", "fill"],
        help="for a variable that some files lack (default: error)",
    )
    group.add_argument(
        "--drop-variables",
        type=_names,
        action="extend",
        metavar="A,B",
        help="variables to leave out",
    )
    group.add_argument(
        "--encoding", type=_mapping, metavar="JSON", help='like {"tas": {"dtype": "float32"}}'
    )
    group.add_argument(
        "--attrs", type=_mapping, metavar="JSON", help="attributes to set on the store"
    )
    group.add_argument(
        "--open-kwargs",
        type=_mapping,
        metavar="JSON",
        help="decoding options of xarray.open_dataset",
    )
    _add_shared(netcdf)

    h5ad = _converter(commands, "h5ad", "stack h5ad files into one AnnData Zarr store")
    group = h5ad.add_argument_group("combining")
    group.add_argument(
        "--join",
        choices=["outer", "inner"],
        help="keep every gene, or those in all files (default: outer)",
    )
    group.add_argument(
        "--label", metavar="COLUMN", help="add an obs column that names each cell's file"
    )
    group.add_argument(
        "--index-unique", metavar="SEPARATOR", help="add the file's label to each cell's name"
    )
    group.add_argument(
        "--chunk-rows", type=_positive, metavar="N", help="cells per chunk of a matrix"
    )
    group.add_argument("--qc", action="store_true", default=None, help="add scanpy's count metrics")
    _add_shared(h5ad)

    verify = commands.add_parser(
        "verify", help="check a store against its manifest", allow_abbrev=False
    )
    verify.add_argument("url", metavar="URL")
    verify.add_argument(
        "--storage-options", type=_mapping, metavar="JSON", help="for the store's filesystem"
    )
    verify.add_argument("--json", action="store_true", help="print the result as JSON")

    demo = commands.add_parser(
        "demo",
        help="make two small archives, convert them and check the results",
        allow_abbrev=False,
    )
    demo.add_argument(
        "--keep", metavar="FOLDER", help="leave the archives and the stores in this new folder"
    )
    return parser


def _converter(commands: Any, name: str, summary: str) -> argparse.ArgumentParser:
    parser = commands.add_parser(
        name,
        help=summary,
        description=f"{summary[0].upper()}{summary[1:]}.",
        usage=f"beam-io {name} SOURCE... --target URL [flags] [-- BEAM OPTIONS]",
        epilog="Options after -- go to Beam, like --runner=DataflowRunner --project=P --region=R",
        allow_abbrev=False,
    )
    parser.add_argument(
        "sources", nargs="+", metavar="SOURCE", help="a path, a URL, a glob, a folder or @list.txt"
    )
    parser.add_argument("--target", required=True, metavar="URL", help="where to write the store")
    return parser


def _add_shared(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the store")
    group.add_argument(
        "--if-exists", choices=["fail", "replace", "append", "resume"], help="default: fail"
    )
    group.add_argument("--zarr-format", type=int, choices=[3, 2], help="default: 3")
    group.add_argument("--compressor", choices=["zstd", "lz4", "none"], help="default: zstd")
    group.add_argument(
        "--scratch",
        metavar="URL",
        help="a shared place for a second pass (default: beside the target)",
    )

    group = parser.add_argument_group("the sources")
    group.add_argument("--materialize", choices=["staged", "memory"], help="default: staged")
    group.add_argument(
        "--staging-dir",
        metavar="FOLDER",
        help="where workers keep their copies (default: temporary)",
    )
    group.add_argument(
        "--staging-limit",
        type=_size,
        metavar="SIZE",
        help="the most that a machine's copies may take",
    )
    group.add_argument(
        "--cache", metavar="URL", help="a shared place, so that the origin is fetched only once"
    )
    group.add_argument(
        "--max-concurrency",
        type=_positive,
        metavar="N",
        help="the most requests to the origin at one time",
    )
    group.add_argument(
        "--storage-options",
        type=_mapping,
        metavar="JSON",
        help="fsspec options for the sources, and for a target of the same kind",
    )
    group.add_argument(
        "--target-options", type=_mapping, metavar="JSON", help="fsspec options for the target"
    )

    group = parser.add_argument_group("running")
    group.add_argument(
        "--workers",
        type=_positive,
        metavar="N",
        help="worker processes (default: this machine's cores)",
    )
    group.add_argument(
        "--max-memory", type=_size, metavar="SIZE", help="the budget of one worker process"
    )
    group.add_argument(
        "--dry-run",
        action="store_true",
        help="check everything and print the plan, but write nothing",
    )
    group.add_argument("--json", action="store_true", help="print the plan and the result as JSON")


def keywords(args: argparse.Namespace, names: tuple[str, ...]) -> dict[str, Any]:
    """The flags that were given, so that the transforms' own defaults hold for the rest."""
    return {name: value for name in names if (value := getattr(args, name, None)) is not None}
