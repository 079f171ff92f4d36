"""What earlier releases recorded, in today's terms. No other module knows their formats.

Versions 1 and 2 of the manifest knew a source by a digest that cannot be made again, and kept the
referents of references in the state. Version 1 also had no functions and no extents.
"""

import json
from collections.abc import Callable
from typing import Any

from beam_io.storage.secrets import without_parameters, without_session

Saved = dict[str, Any]


def manifest(saved: Saved) -> Saved:
    state = dict(saved["state"])
    referenced_files = state.pop("referents", [])
    state = _atlas_state(state) if saved["format"] == "h5ad" else _dataset_state(state)
    return recipe(saved) | {"state": state, "referenced_files": referenced_files}


def recipe(saved: Saved) -> Saved:
    """Of a manifest, or of the record of an unfinished job. Its fingerprint is like none today."""
    return saved | {"fingerprint": "", "sources": list(map(_source, saved["sources"]))}


def first_job_record(get: Callable[[str], bytes | None]) -> Saved:
    """Versions 1 and 2 of that record were one document, under another name."""
    return json.loads(get("job.json") or b"")


def _source(saved: Saved) -> Saved:
    """Its options, view and stamp are unknown. Its name may hold a session."""
    return saved | {"name": without_parameters(saved["name"]), "function": saved.get("token", "")}


def _dataset_state(saved: Saved) -> Saved:
    return {"type": "dataset", "epochs": "xarray"} | saved


def _atlas_state(saved: Saved) -> Saved:
    """The facts about files were parallel lists, and version 1 let no two files share a label."""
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
