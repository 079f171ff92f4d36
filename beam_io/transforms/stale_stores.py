"""Finds the stores that an earlier sample sheet named, and that the job would not visit."""

import contextlib
from collections.abc import Collection, Iterator
from types import SimpleNamespace

import pandas as pd

from beam_io import events
from beam_io.errors import BeamIOError, SchemaConflict
from beam_io.manifest.states import AtlasState
from beam_io.targets.catalogue import Catalogue
from beam_io.targets.store_names import Template
from beam_io.targets.stored import CommittedStore
from beam_io.targets.stores import find_store
from beam_io.text import count, listed
from beam_io.transforms.routing import Router


def stale_stores(
    catalogue: Catalogue | None, visited: Collection[str]
) -> Iterator[tuple[str, SchemaConflict]]:
    """Yields each other store that has samples which the sheet now gives to another store.

    It only warns of those whose samples have all left the sheet, which may list just the new ones.
    """
    if catalogue is None or (by_sheet := catalogue.by_sheet) is None:
        return
    template = catalogue.names
    assert isinstance(template, Template)
    places, unnamed = {template.location(store).name for store in visited}, []
    for location in (own for own in template.existing() if own.name not in places):
        with contextlib.suppress(BeamIOError):  # What cannot be read is none of this job's concern.
            if (stored := find_store(location)) is None:
                continue
            now = {s.name: min(own) for s in stored.sources if (own := by_sheet(s.name))}
            unnamed += [] if now else [location.name]
            moved = [
                f"{name} ({template.label(store)})"
                for name, store in now.items()
                if template.location(store).name != location.name
            ]
            if moved and (store := _named_by_its_cells(stored, template)):
                message = (
                    f"{stored.name} has samples that the sheet now gives to another store: "
                    f"{listed(moved)}.\nDelete it, or move it out of {template.root.name}. If the "
                    'sheet still gives it samples, rebuild it from those with if_exists="replace".'
                )
                yield store, SchemaConflict(message)
    if unnamed:
        events.warn(
            f"The sheet has no sample of {count(len(unnamed), 'store')}, which the job does not "
            f"change: {listed(unnamed)}."
        )


def _named_by_its_cells(stored: CommittedStore, template: Template) -> str | None:
    """Returns the name that a store's own obs gives it, unless its path only fits the template."""
    import anndata
    import zarr

    if not isinstance(stored.state, AtlasState):
        return None
    obs = zarr.open_group(stored.zarr_store(), path="obs", mode="r")
    first = {name: anndata.io.read_elem(obs[name])[:1] for name in template.fields if name in obs}
    store, _ = Router(template, ()).route(None, SimpleNamespace(obs=pd.DataFrame(first)))
    return store if template.location(store).name == stored.name else None
