"""The command's flags. This imports nothing heavy, so that --help answers at once.

A flag that is named like a keyword of the opener or the writer is passed on to it. Such a flag is
None unless it is given, so that the transform's own default holds.
"""

import argparse
import contextlib
import json
from collections.abc import Callable
from typing import Any

from beam_io.errors import InvalidArgument
from beam_io.text import parse_size


def _size(text: str) -> int:
    try:
        return parse_size(text, "")
    except InvalidArgument:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size like 100MB or 2GiB") from None


def _whole(text: str) -> int:
    """Reads a whole number, also one that is written like 2e3, or raises `ValueError`."""
    with contextlib.suppress(ValueError):
        return int(text)
    if not (number := float(text)).is_integer():
        raise ValueError(text)
    return int(number)


def _positive(text: str) -> int:
    with contextlib.suppress(ValueError):
        if (number := _whole(text)) >= 1:
            return number
    raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def _seed(text: str) -> int:
    if not text.strip().isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a seed, which is a whole number like 0")
    return int(text)


def _numbers(text: str) -> list[int]:
    return list(map(_positive, _names(text)))


def _pairs(text: str) -> list[tuple[str, str]]:
    pairs = [item.partition("=") for item in _names(text)]
    if not pairs or not all(name.strip() and value.strip() for name, _, value in pairs):
        raise argparse.ArgumentTypeError(f"{text!r} is not like name=value,name=value")
    return [(name.strip(), value.strip()) for name, _, value in pairs]


def _chunks(text: str) -> dict[str, int] | int:
    if "=" not in text:
        if text.strip().isdecimal():
            raise argparse.ArgumentTypeError(
                f"give {text} a dimension (time={text}) or a unit ({text}MB)"
            )
        return _size(text)
    try:
        pairs = (item.split("=") for item in _names(text))
        return {dim.strip(): _whole(size) for dim, size in pairs}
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


_Add = Callable[..., argparse.Action]
_Section = Callable[[str], _Add]
"""Starts a section of the help under a title, and returns its `add_argument`."""
_COMPRESSORS = ("zstd", "lz4", "none")
_JSON: dict[str, Any] = {"type": _mapping, "metavar": "JSON"}
_SIZE: dict[str, Any] = {"type": _size, "metavar": "SIZE"}
_NUMBER: dict[str, Any] = {"type": _positive, "metavar": "N"}
_SWITCH: dict[str, Any] = {"action": "store_true", "default": None}
_NAMES: dict[str, Any] = {"type": _names, "action": "extend"}
_PAIRS: dict[str, Any] = {"type": _pairs, "action": "extend"}
_SOURCES: dict[str, Any] = {"metavar": "SOURCE", "help": "a path, URL, glob, folder or @list.txt"}

_EXAMPLES = {
    "netcdf": """\
  beam-io netcdf 'data/tas_*.nc' --target tas.zarr --chunks time=200
  beam-io netcdf data/ --target north.zarr --variables tas --sel lat=30:90""",
    "h5ad": """\
  beam-io h5ad samples/ --target atlas.zarr --label sample --qc
  beam-io h5ad samples/ --target clean.zarr --keep-cells 'total_counts > 1'""",
    "report": "  beam-io report tas.zarr --output tas.html",
    "verify": "  beam-io verify tas.zarr",
    "demo": "  beam-io demo --keep demo",
}
_AFTER_DASHES = """
Options after -- go to Beam, like:
  -- --runner=DataflowRunner --project=P --region=R"""


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="beam-io",
        description="Turn archives of netCDF and h5ad files into Zarr, here or on a Beam runner.",
        epilog="Exit status: 0 done, 1 refused or failed, 2 wrong usage.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="store_true", help="print the version")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")

    def command(name: str, summary: str, **more: Any) -> argparse.ArgumentParser:
        return commands.add_parser(
            name,
            help=summary,
            description=f"{summary[0].upper()}{summary[1:]}. For example:\n\n{_EXAMPLES[name]}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
            **more,
        )

    for name, summary in (
        ("netcdf", "combine netCDF files into one Zarr store"),
        ("h5ad", "stack h5ad files into one AnnData Zarr store"),
    ):
        usage = f"beam-io {name} SOURCE... --target URL [flags] [-- BEAM OPTIONS]"
        converter = command(name, summary, usage=usage, epilog=_AFTER_DASHES)
        _add_converter(name, _section_of(converter))

    add = command("report", "write one HTML page about a store").add_argument
    add("url", metavar="STORE", help="the target of a finished job")
    add("--output", metavar="FILE", help="default: NAME.report.html, in this folder")
    add("--storage-options", **_JSON, help="for the store's filesystem")

    add = command("verify", "check a store against its manifest").add_argument
    add("url", metavar="STORE", help="the target of a finished job")
    add("--storage-options", **_JSON, help="for the store's filesystem")
    add("--json", action="store_true", help="print the result as JSON")

    add = command(
        "demo", "make two small archives, convert them and check the results"
    ).add_argument
    add(
        "--keep", metavar="FOLDER", help="leave the archives, stores and reports in this new folder"
    )
    return parser


def flags(command: str) -> dict[str, argparse.Action]:
    """The arguments of "netcdf" or "h5ad", by the names of their keywords."""
    parser, found = argparse.ArgumentParser(), {}

    def add(*names: str, **details: Any) -> argparse.Action:
        action = parser.add_argument(*names, **details)
        found[action.dest] = action
        return action

    _add_converter(command, lambda title: add)
    return found


def _section_of(parser: argparse.ArgumentParser) -> _Section:
    return lambda title: parser.add_argument_group(title).add_argument


def _add_converter(command: str, section: _Section) -> None:
    (_add_netcdf if command == "netcdf" else _add_h5ad)(section)
    _add_running(section)


def _add_netcdf(section: _Section) -> None:
    add = section("reading the files")
    add("sources", nargs="+", **_SOURCES)
    add("--from-name", metavar="PATTERN", help="fields of the name, like sst_{time:%%Y%%m%%d}.nc")
    add("--drop-variables", **_NAMES, metavar="A,B", help="variables to leave out")
    add("--open-kwargs", **_JSON, help="decoding options of xarray.open_dataset")

    add = _add_target(section)
    add(
        "--virtual",
        **_SWITCH,
        help="as references to the files: .json, .parquet, or with --icechunk",
    )
    add("--attrs", **_JSON, help="attributes to set on the store")

    add = section("selecting and computing, in this order")
    add("--variables", **_NAMES, metavar="A,B", help="keep these, and what they need")
    add("--sel", **_PAIRS, metavar="DIM=LABELS", help="like lat=30:60,level=500/850,time=2001")
    add("--rename", **_PAIRS, metavar="OLD=NEW", help="variables or dimensions")
    add("--apply", metavar="MODULE:FUNCTION", help="a function from a dataset to a dataset")
    add("--apply-combined", metavar="MODULE:FUNCTION", help="the same, on all files as one dataset")
    add(
        "--reduce",
        metavar="BY:HOW",
        help="statistics of the archive, like MS:mean, time.month:mean,std or time:max",
    )
    add(
        "--partial",
        choices=["error", "drop", "keep"],
        help="for a period of --reduce that lacks steps (default: error)",
    )
    add("--closed", choices=["left", "right"], help="the end that a period of --reduce includes")
    add("--label", choices=["left", "right"], help="the end that labels a period of --reduce")

    add = section("joining the files")
    add(
        "--concat-dim", **_NAMES, metavar="DIM", help="default: the one unlimited or time dimension"
    )
    add(
        "--overlap",
        choices=["error", "first", "last"],
        help="which of two overlapping files wins (default: error)",
    )
    add(
        "--gaps",
        choices=["warn", "error", "ignore", "fill"],
        help="for a gap in time (default: warn, or fill in a store that update creates)",
    )
    add(
        "--missing",
        choices=["error", "fill"],
        help="for a variable that some files lack (default: error)",
    )

    add = section("chunking and compressing")
    add(
        "--chunks",
        type=_chunks,
        help="like time=200,lat=-1, or a size like 100MiB (default: 32MiB)",
    )
    add("--shards", type=_chunks, help="the same, for Zarr 3 shards")
    add("--compressor", choices=_COMPRESSORS, help="default: zstd")
    add("--encoding", **_JSON, help='like {"tas": {"dtype": "float32"}}')


def _add_h5ad(section: _Section) -> None:
    add = section("reading the files")
    add("sources", nargs="*", **_SOURCES)
    add("--samples", metavar="SHEET", help="a CSV or TSV file: a path column, and columns for obs")
    add("--from-name", metavar="PATTERN", help="fields of the name, like {donor}_{tissue}.h5ad")
    add("--x", metavar="MATRIX", help="the first that a file has of, say, layers/counts,raw,X")
    add("--drop", **_NAMES, metavar="A,B", help="like raw,obsm,layers/scaled,obs/doublet")
    add("--var-index", metavar="COLUMN", help="what names the genes, like gene_ids,index")
    add("--gene-symbols", metavar="COLUMN", help="where --qc-vars looks, like feature_name,index")
    add("--keep-genes", metavar="EXPRESSION", help="""like "feature_types == 'Gene Expression'\"""")

    _add_target(section)

    add = section("stacking the files")
    add("--label", metavar="COLUMN", help="add an obs column that names each cell's file")
    add("--index-unique", metavar="SEPARATOR", help="add the file's label to each cell's name")
    add(
        "--join",
        choices=["outer", "inner"],
        help="keep every gene, or those in all files (default: outer)",
    )
    add("--genes", metavar="FILE", help="store exactly these genes, listed one a line")
    add("--new-genes", choices=["error", "add", "drop"], help="in an append (default: error)")

    add = section("measuring and filtering")
    add("--qc", **_SWITCH, help="add scanpy's count metrics")
    add("--qc-vars", **_JSON, help="""patterns of gene symbols, like {"mt": "^MT-"}""")
    add("--percent-top", type=_numbers, metavar="N,N", help="the share of counts in the top genes")
    add("--keep-cells", metavar="EXPRESSION", help="like 'n_genes_by_counts >= 200'")
    add("--min-cells", **_NUMBER, help="keep the genes that this many kept cells have")

    add = section("normalising, after the filters")
    add("--normalize", type=float, metavar="TOTAL", help="scale each cell to this total, like 1e4")
    add("--log1p", **_SWITCH, help="store log(1 + X)")
    add("--n-top-genes", **_NUMBER, help="mark this many genes as highly variable")

    add = section("laying out for training")
    add("--shuffle", type=_seed, metavar="SEED", help="store the cells in a random order")
    add("--chunk-rows", **_NUMBER, help="cells per chunk of a matrix")
    add("--compressor", choices=_COMPRESSORS, help="default: zstd, or lz4 with --shuffle")


def _add_target(section: _Section) -> _Add:
    """Adds the section on the target, and returns the function that adds more flags to it."""
    add = section("writing the store")
    add(
        "--target",
        required=True,
        metavar="URL",
        help="where to write it, or many: out/{model}.zarr",
    )
    add(
        "--if-exists",
        choices=["fail", "replace", "append", "update", "resume"],
        help="update is for netCDF on Icechunk (default: fail)",
    )
    add("--accept", **_NAMES, metavar="WORD", help="go on in spite of the refusal that names it")
    add("--zarr-format", type=int, choices=[3, 2], help="default: 3")
    add("--icechunk", **_SWITCH, help="as a commit in an Icechunk repository")
    return add


def _add_running(section: _Section) -> None:
    add = section("reaching buckets and servers")
    add(
        "--storage-options",
        **_JSON,
        help="fsspec options for the sources, and for a target of the same kind",
    )
    add("--target-options", **_JSON, help="fsspec options for the target")
    add("--max-concurrency", **_NUMBER, help="the most requests to the origin at one time")
    add(
        "--max-skipped", type=int, metavar="N", help="leave out up to N missing or unreadable files"
    )
    add("--cache", metavar="URL", help="a shared place, so that the origin is fetched only once")

    add = section("bounding memory and disk")
    add("--max-memory", **_SIZE, help="the budget of one worker process")
    add(
        "--materialize",
        choices=["staged", "memory", "ranges"],
        help="default: staged, on the worker's disk; ranges is for --virtual",
    )
    add("--staging-dir", metavar="FOLDER", help="where workers keep copies (default: temporary)")
    add("--staging-limit", **_SIZE, help="the most that a machine's copies may take")
    add(
        "--scratch",
        metavar="URL",
        help="a shared place for a second pass (default: beside the target)",
    )

    add = section("running")
    add(
        "--dry-run",
        action="store_true",
        help="check everything and print the plan, but write nothing",
    )
    add("--workers", **_NUMBER, help="worker processes (default: this machine's cores)")
    add("--wait", action="store_true", help="follow a Dataflow job to its end")
    add("--json", action="store_true", help="print the plan and the result as JSON")
