"""An append or update reads its files as the store's were read, unless a flag says otherwise.

Only the command can do that, since a pipeline's opener knows nothing of the writer after it.
A function is never carried over: a store must not choose the code that a job runs.
"""

import argparse
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from beam_io.engine.target import CONTINUING
from beam_io.errors import BeamIOError, TargetConflict
from beam_io.manifest.sources import KnownSources
from beam_io.manifest.states import DatasetState
from beam_io.targets.base import StoreTarget
from beam_io.targets.catalogue import Catalogue
from beam_io.targets.store_names import Template
from beam_io.targets.stored import CommittedStore
from beam_io.targets.stores import find_store
from beam_io.text import listed
from beam_io.transforms.routing import Opened, stores_of

_FLAGS = {
    "netcdf": (
        *("from_name", "open_kwargs", "drop_variables", "variables", "sel", "rename"),
        *("reduce", "partial", "closed", "label"),
    ),
    "h5ad": ("from_name", "x", "drop", "var_index", "gene_symbols", "keep_genes"),
}
_SAMPLED = 32
"""The launcher looks at this many of a job's stores. Each worker then checks its own."""


def carried_over(
    args: argparse.Namespace, target: StoreTarget | Catalogue, opened: Opened
) -> dict[str, Any]:
    """Returns the flags that this job lacks, and that its store has, or most of its stores."""
    if target.if_exists not in CONTINUING:
        return {}
    absent = _absent(args)
    if not isinstance(target, Catalogue):
        return _flags_of(find_store(target.location), args.command, absent) or {}
    assert isinstance(target.names, Template)
    sampled = itertools.islice(_own_stores(target.names, opened), _SAMPLED)
    found = [_flags_of(stored, args.command, absent) for stored in sampled]
    return max((flags for flags in found if flags is not None), key=found.count, default={})


def _own_stores(template: Template, opened: Opened) -> Iterator[CommittedStore]:
    """Yields the stores that the template names, and not others whose paths only look alike.

    "out/{model}.zarr" also fits "out/a_monthly.zarr", whose files are those of the model "a".
    """
    for location in template.existing():
        with contextlib.suppress(BeamIOError):  # That is for the store's own job to report.
            if (stored := find_store(location)) is None:
                continue
            records = stored.sources
            files = (own.made_from[0][0] if own.made_from else own.name for own in records)
            places = (
                template.location(store).name
                for file in files
                for store in stores_of(template, [opened], file)
            )
            if (place := next(places, None)) is not None:
                is_own = place == location.name
            else:
                # A sheet may list only new samples, and a combined dataset has no file's name.
                patterns = {(own.options or {}).get("from_name") for own in records}
                is_own = bool(
                    opened.sheet or (opened.pattern and opened.pattern.pattern in patterns)
                )
            if is_own:
                yield stored


def same_flags(args: argparse.Namespace, flags: dict[str, Any]) -> Callable[[CommittedStore], None]:
    """Returns a check that a store of many would have carried over just these flags."""
    return functools.partial(_check_flags, args.command, _absent(args), flags)


def _check_flags(
    command: str, absent: Sequence[str], flags: dict[str, Any], stored: CommittedStore
) -> None:
    if (own := _flags_of(stored, command, absent)) is not None and own != flags:
        names = (name for name in absent if own.get(name) != flags.get(name))
        raise TargetConflict(
            f"{stored.name} was read with another {spelt(names)} than most of this job's stores, "
            "and one job reads all its files alike.\nContinue it in a job of its own, with its "
            "path as the target."
        )


def spelt(names: Iterable[str]) -> str:
    return listed((f"--{name.replace('_', '-')}" for name in names), 10)


def _absent(args: argparse.Namespace) -> list[str]:
    return [name for name in _FLAGS[args.command] if getattr(args, name) is None]


def _flags_of(
    stored: CommittedStore | None, command: str, absent: Sequence[str]
) -> dict[str, Any] | None:
    """Returns those of the absent flags that all the store's latest sources had."""
    if stored is None or stored.manifest.format != command:
        return None
    first, *others = [record.options or {} for record in KnownSources(stored.sources).latest()]
    flags = {
        name: value
        for name, value in first.items()
        if name in absent and all(other.get(name) == value for other in others)
    }
    if "sel" in flags and isinstance(stored.state, DatasetState):
        # A range of times was for that job's files.
        names = first.get("rename", {})
        sel = flags["sel"].items()
        flags["sel"] = [
            pair for pair in sel if names.get(pair[0], pair[0]) not in stored.state.concat
        ]
    if "rename" in flags:
        flags["rename"] = list(flags["rename"].items())
    return {name: value for name, value in flags.items() if value}
