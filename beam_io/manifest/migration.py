"""This module translates what earlier releases recorded. No other module knows their formats.

Versions 1 and 2 of the manifest knew a source by a digest that cannot be made again, and kept the
referenced files in the state. Version 1 also had no functions and no extents.
"""

import json
from collections.abc import Callable
from typing import Any

from beam_io.storage.secrets import without_parameters, without_session

Saved = dict[str, Any]


def manifest(saved: Saved) -> Saved:
    """Translates a manifest of version 1 or 2 to the current fields."""
    state = dict(saved["state"])
    referenced_files = state.pop("referents", [])
    state = _atlas_state(state) if saved["format"] == "h5ad" else _dataset_state(state)
    return recipe(saved) | {"state": state, "referenced_files": referenced_files}


def recipe(saved: Saved) -> Saved:
    """Translates the recipe in an old manifest, or in an unfinished job's record. Its fingerprint
    is emptied, since no job of today could match it."""
    return saved | {"fingerprint": "", "sources": list(map(_source, saved["sources"]))}


def first_job_record(get: Callable[[str], bytes | None]) -> Saved:
    """Reads an unfinished job's record of version 1 or 2, which was one file with another name."""
    return json.loads(get("job.json") or b"")


def _source(saved: Saved) -> Saved:
    """Translates one source, whose options, view and stamp stay unknown. Parameters are removed
    from its name, since they may hold a session's secret."""
    return saved | {"name": without_parameters(saved["name"]), "function": saved.get("token", "")}


def _dataset_state(saved: Saved) -> Saved:
    """Translates a dataset's state. Those releases read epochs as xarray does."""
    return {"type": "dataset", "epochs": "xarray"} | saved


def _atlas_state(saved: Saved) -> Saved:
    """Translates an atlas's state, turning its parallel lists into one record for each sample.
    Version 1 has no `shared_labels`, since it let no two files share a label."""
    files, labels, shared = (
        [without_parameters(without_session(name)) for name in names]
        for names in (
            saved["files"],
            saved["labels"],
            saved.get("shared_labels") or saved["labels"],
        )
    )
    columns: Saved = {"file": files, "label": shared, "numbered": labels}
    for fact in ("cells_read", "cells_kept", "genes_read"):
        columns[fact] = saved.get(fact, [None] * len(files))
    samples = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    # msgspec passes over the keys that the state no longer has.
    return {"rows_after_job": [saved["rows"]], **saved, "type": "atlas", "samples": samples}
