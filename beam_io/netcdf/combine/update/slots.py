"""Where listed files lie along a store's outer concat dimensions, such as member and lead time.

A store grows only along the last. Along the others, each file must take a place that it has.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from beam_io.engine.combiner import Findings
from beam_io.manifest.sources import KnownSources
from beam_io.netcdf.combine.existing import ExistingDataset
from beam_io.netcdf.combine.forecasts import share_lead_times
from beam_io.netcdf.combine.key_order import take_outer_slots
from beam_io.netcdf.combine.survey import Survey, survey
from beam_io.netcdf.combine.update.constraints import REPLACE_STORE
from beam_io.netcdf.combine.update.positions import Slot
from beam_io.netcdf.description import DatasetDescription, base_name
from beam_io.text import listed


def find_slots(
    files: Sequence[DatasetDescription],
    existing: ExistingDataset,
    known: KnownSources,
    findings: Findings,
) -> list[Slot]:
    """Returns each file's slot, and reports the files that have none in the store."""
    slots: list[Slot] = [() for _ in files]
    for dim in existing.outer_dims:
        seen = replace(survey(files, dim, base_name(dim)), outer=True)
        if dim in existing.steps and seen.values.keys() >= set(seen.present):
            starts = _by_labels(seen, existing, findings)
        else:
            starts = _by_order(seen, existing, known, findings)
        if dim != "step" or not share_lead_times(files):
            _check_cut_alike(seen, starts, findings)
        for i, start in starts.items():
            slots[i] += ((dim, start),)
    return slots


def _by_labels(seen: Survey, existing: ExistingDataset, findings: Findings) -> dict[int, int]:
    """Finds each file's labels among the store's."""
    stored = existing.steps[seen.dim].tolist()
    places = {label: at for at, label in reversed(list(enumerate(stored)))}
    starts = {}
    for i in seen.present:
        own = seen.values[i].tolist()
        if (at := places.get(own[0])) is not None and stored[at : at + len(own)] == own:
            starts[i] = at
    if others := [seen.files[i].input.name for i in seen.present if i not in starts]:
        findings.conflict(
            f"{listed(others)} would add to {seen.dim!r}, or change its order, and the store grows "
            f"only along {existing.state.concat[-1]!r}.",
            f'{REPLACE_STORE} and missing="fill", or take those files off the list.',
        )
    return starts


def _by_order(
    seen: Survey, existing: ExistingDataset, known: KnownSources, findings: Findings
) -> dict[int, int]:
    """Places files that have no labels as a new store would, if the store's sources confirm that.

    Unless keys give the places, each must have a listed file that the store took for it.
    """
    others = [name for name in existing.state.concat if name != seen.name]
    starts, size = take_outer_slots(seen, others, findings)
    confirmed, contradicted = set(), False
    for i, start in starts.items():
        extents = (known.records[at].extent for at in known.named(seen.files[i].input.name))
        recorded = {own.starts.get(seen.dim, start) for own in extents if own}
        contradicted |= bool(recorded) and start not in recorded
        if recorded or seen.position(i) is not None or seen.lengths[i] == size:
            confirmed.add(start)
    if contradicted or size != existing.sizes[seen.dim] or confirmed != set(starts.values()):
        findings.conflict(
            f"No coordinate says where along {seen.dim!r} the files belong, and their order does "
            f"not give the {existing.sizes[seen.dim]} places that the store has.",
            f"List the store's own files too. Or {REPLACE_STORE.lower()}, and with a "
            f"{seen.dim!r} coordinate, which from_name can give.",
        )
    return starts


def _check_cut_alike(seen: Survey, starts: dict[int, int], findings: Findings) -> None:
    """Refuses files whose places along the dimension overlap without being the same."""
    spans = {(start, start + (seen.lengths[i] or 0)): i for i, start in starts.items()}
    for a, b in itertools.pairwise(sorted(spans)):
        if b[0] < a[1]:
            names = " and ".join(seen.files[spans[own]].input.name for own in (a, b))
            findings.conflict(
                f"{names} share only some of their steps along {seen.dim!r}.",
                "List only files that are cut alike along it.",
            )
            return
