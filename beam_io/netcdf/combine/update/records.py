"""What the manifest will say of each file, and whether the job changes the store at all."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from msgspec import structs

from beam_io.engine.layout import Layout
from beam_io.manifest.sources import Extent
from beam_io.netcdf.combine.draft import DatasetDraft
from beam_io.netcdf.combine.pieces import StoreVariable
from beam_io.netcdf.combine.update.partial_periods import reduced_from
from beam_io.values import Packed


def recorded(layout: Layout, draft: DatasetDraft, stored: Mapping[str, StoreVariable]) -> Layout:
    """The layout with its `inputs`, their `extents`, and the sources that the store has `kept`."""
    inputs, extents = (file.input for file in draft.files), _extents(draft, stored)
    if (update := draft.update) is None:
        return replace(layout, inputs=tuple(inputs), extents=Packed(extents))
    arrival = max((source.arrival for source in update.kept.values()), default=0)
    written, kept = [], dict(update.kept)
    for source, extent in zip(inputs, extents, strict=True):
        if extent is not None and source.id in update.unrevised:
            extent = structs.replace(extent, outdated=True)
        if source.id in update.recorded:
            continue
        if source.id in update.equal:
            kept[update.equal[source.id]] = structs.replace(source.record(extent), arrival=arrival)
        else:
            written.append((source, extent))
    existing, old = (
        update.existing,
        {array.path: array for array in update.existing.arrays.values()},
    )
    same = (
        not (written or layout.to_write or update.refreshes or update.changes_overlap)
        and len(kept) == len(update.kept)
        and repr(layout.groups) == repr(dict(existing.groups))
        and all(repr(array.attrs) == repr(old[array.path].attrs) for array in layout.arrays)
    )
    if same:
        return Layout({}, (), (), layout.notes)
    return replace(
        layout,
        inputs=tuple(source for source, _ in written),
        extents=[extent for _, extent in written],
        kept=[kept[at] for at in sorted(kept)],
    )


def without_files(draft: DatasetDraft) -> Layout:
    """A job with no file to weigh may still renew the sources' records, or set `attrs`."""
    idle = Layout({}, (), (), tuple(draft.findings.notes))
    if (update := draft.update) is None:
        return idle
    groups, kept = dict(update.existing.groups), list(update.kept.values())
    if repr(root := {**groups[""], **draft.options.attrs}) != repr(groups[""]):
        return replace(idle, groups=groups | {"": root}, kept=kept)
    return replace(idle, kept=kept) if update.refreshes else idle


def _extents(draft: DatasetDraft, stored: Mapping[str, StoreVariable]) -> Iterator[Extent | None]:
    if draft.existing is not None:
        growing = draft.existing.growing_in(draft.existing.variables.values())
    else:
        data = (name for name, held in draft.variables.items() if held.first.role == "data")
        growing = frozenset(name for name in data if stored[name].axes)
    kinds = {id(file.variables): file.variables for file in draft.files}
    held = {key: growing.intersection(v.name for v in own) for key, own in kinds.items()}
    partial = {key: tuple(sorted(names)) for key, names in held.items() if names != growing}
    for file, *along in zip(
        draft.files, *(a.extents for a in draft.axes if a.extents), strict=True
    ):
        if not (own := list(filter(None, along))):
            yield None
            continue
        yield structs.replace(
            own[0],
            variables=partial.get(id(file.variables)),
            starts={dim: start for extent in own for dim, start in extent.starts.items()},
            reduced_from=reduced_from(file),
        )
