"""An append or update reads its files as the store's were read, unless a flag says otherwise.

Only the command can do that, since a pipeline's opener knows nothing of the writer after it.
A function is never carried over: a store must not choose the code that a job runs.
"""

import argparse
from typing import Any

from beam_io.engine.target import CONTINUING, Target
from beam_io.manifest.sources import KnownSources
from beam_io.manifest.states import DatasetState
from beam_io.targets.stores import find_store

_FLAGS = {
    "netcdf": (
        *("from_name", "open_kwargs", "drop_variables", "variables", "sel", "rename"),
        *("reduce", "partial", "closed", "label"),
    ),
    "h5ad": ("from_name", "x", "drop", "var_index", "gene_symbols", "keep_genes"),
}


def carried_over(args: argparse.Namespace, target: Target) -> dict[str, Any]:
    """Returns the flags that all the store's latest sources had, and that this job lacks."""
    stored = find_store(target.location) if target.if_exists in CONTINUING else None
    if stored is None or stored.manifest.format != args.command:
        return {}
    first, *others = [record.options or {} for record in KnownSources(stored.sources).latest()]
    flags = {
        name: value
        for name, value in first.items()
        if name in _FLAGS[args.command] and getattr(args, name) is None
        if all(other.get(name) == value for other in others)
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
