"""An append or update reads its files as the store's were read, unless a flag says otherwise.

Only the command can do that, since a pipeline's opener knows nothing of the writer after it.
A function is never carried over: a store must not choose the code that a job runs.
"""

import argparse
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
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

_FLAGS = {
    "netcdf": (
        *("from_name", "open_kwargs", "drop_variables", "variables", "sel", "rename"),
        *("reduce", "partial", "closed", "label"),
    ),
    "h5ad": ("from_name", "x", "drop", "var_index", "gene_symbols", "keep_genes"),
}
_SAMPLED = 32
"""The launcher looks at this many of a job's stores. Each worker then checks its own."""


def carried_over(args: argparse.Namespace, target: StoreTarget | Catalogue) -> dict[str, Any]:
    """Returns the flags that this job lacks, and that its store has, or most of its stores."""
    if target.if_exists not in CONTINUING:
        return {}
    absent = _absent(args)
    if not isinstance(target, Catalogue):
        return _flags_of(find_store(target.location), args.command, absent) or {}
    assert isinstance(target.names, Template)
    found = []
    for location in itertools.islice(target.names.existing(), _SAMPLED):
        with contextlib.suppress(BeamIOError):  # That is for the store's own job to report.
            found.append(_flags_of(find_store(location), args.command, absent))
    return max((flags for flags in found if flags is not None), key=found.count, default={})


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
