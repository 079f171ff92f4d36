"""The command's entry point, which runs a subcommand and turns errors into exit statuses."""

import argparse
import contextlib
import gc
import json
import os
import re
import signal
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import NoReturn

from beam_io import events
from beam_io.cli.arguments import build_parser
from beam_io.errors import BeamIOError, InvalidArgument, StorageCheckFailed
from beam_io.local import lean_import
from beam_io.text import count, format_size


def run() -> NoReturn:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    status = main(sys.argv[1:])
    sys.stdout.flush()
    sys.stderr.flush()
    # Once its workers are gone, a runner's threads wait for them forever.
    os._exit(status)


def main(argv: Sequence[str]) -> int:
    argv = list(argv)
    end = argv.index("--") if "--" in argv else len(argv)
    parser = build_parser()
    args, unknown = parser.parse_known_args(argv[:end])
    args.beam = argv[end + 1 :]
    if unknown:
        parser.error(f"unrecognized arguments: {' '.join(map(_without_secrets, unknown))}")
    for flag in args.beam:
        # Beam would keep it among the job's options, which runners show.
        if own := re.match(r"--(storage|target)[-_]options", flag):
            parser.error(f"{own[0]} belongs before the --")
    if args.version:
        from importlib.metadata import version

        print("beam-io", version("beam-io"))
        return 0
    if args.command is None:
        parser.error("choose a command")
    try:
        return _dispatch(args)
    except BeamIOError as error:
        kind = (
            "StorageCheckFailed" if isinstance(error, StorageCheckFailed) else type(error).__name__
        )
        print(f"{kind}: {error}", file=sys.stderr)
        if getattr(args, "json", False):
            print(json.dumps({"error": kind, "message": str(error)}))
        return 2 if isinstance(error, InvalidArgument) else 1
    except KeyboardInterrupt as interrupt:
        again = (
            args.if_exists if getattr(args, "if_exists", None) in ("append", "update") else "resume"
        )
        hint = f" Run it again with --if-exists {again} to carry on." if "target" in args else ""
        hint = f" {interrupt}" if interrupt.args else hint
        print(f"\nInterrupted.{hint}", file=sys.stderr)
        return 130


def _without_secrets(argument: str) -> str:
    """Redacts an unknown argument. A misspelt flag leaves its value there, which may be a key."""
    from beam_io.storage.secrets import redact_if_in_doubt

    return redact_if_in_doubt(re.sub(r"\{.*", "{...}", argument, flags=re.DOTALL))


def _dispatch(args: argparse.Namespace) -> int:
    if args.command == "verify":
        return _verify(args)
    if args.command == "report":
        return _report(args)
    if args.command == "demo":
        from beam_io.cli.demo import demo

        return demo(args.keep)
    gc.disable()  # Collections find nothing while Beam is imported, and take a fifth of the time.
    if not any(getattr(args, name, None) for name in ("beam", "apply", "apply_combined")):
        lean_import.import_beam()
    from beam_io.cli.convert import convert

    gc.freeze()
    gc.enable()
    return convert(args)


@contextlib.contextmanager
def _progress() -> Iterator[None]:
    from beam_io.cli.progress import Progress

    events.listen(progress := Progress(sys.stderr))
    try:
        yield
    finally:
        events.listen(None)
        progress.close()


def _report(args: argparse.Namespace) -> int:
    from beam_io.cli.report import write_report

    with _progress():
        path, warnings = write_report(args.url, args.output, args.storage_options)
    found = f", with {count(len(warnings), 'warning')}" if warnings else ""
    print(f"Wrote {path}{found}")
    return 0


def _verify(args: argparse.Namespace) -> int:
    from beam_io.storage.location import Location
    from beam_io.targets.verify import verify

    with _progress():
        verdict = verify(Location.of(args.url, args.storage_options), args.storage_options)
    for name, change in () if args.json else verdict.changed.items():
        print(f"source   {name} {change}")
    if args.json:
        print(json.dumps({"ok": verdict.ok, **asdict(verdict)}))
    elif verdict.ok:
        held = f"{count(verdict.objects, 'object')}, {format_size(verdict.bytes)}"
        print(f"{verdict.target} matches its manifest: {held}.")
    elif not verdict.lost and not verdict.altered:
        print(
            f"SourceChanged: {verdict.target} refers to {count(len(verdict.changed), 'source')} "
            "that may no longer have the same bytes.\nWrite it again with --if-exists replace.",
            file=sys.stderr,
        )
    else:
        for state, keys in (("lost", verdict.lost), ("altered", verdict.altered)):
            for key in keys:
                print(f"{state:<8} {key}")
        print(
            f"DamagedStore: {verdict.target} has {len(verdict.lost):,} lost and "
            f"{len(verdict.altered):,} altered objects.\nWrite it again with --if-exists replace.",
            file=sys.stderr,
        )
    return 0 if verdict.ok else 1
