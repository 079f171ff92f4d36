"""What a job records of itself: its recipe when it begins, and the manifest when it commits."""

import itertools
import json
from collections.abc import Iterable
from dataclasses import asdict

from msgspec import structs

from beam_io.engine.layout import ArraySpec, Layout
from beam_io.engine.target import Proposal, launch_of
from beam_io.manifest.schema import VERSION, Checksum, Manifest, Recipe, WriteResult, as_json
from beam_io.manifest.sources import Extent
from beam_io.targets.codec import Codec
from beam_io.targets.saved_arrays import saved_array
from beam_io.targets.stored import CommittedStore
from beam_io.values import digest


def recipe_of(proposal: Proposal, codec: Codec, extents: Iterable[Extent | None] = ()) -> Recipe:
    options, layout = {**proposal.settings, **asdict(codec)}, proposal.layout
    arrays = {array.path: saved_array(array) for array in layout.arrays}
    described = {a.path: [as_json(arrays[a.path]), a.attrs] for a in layout.arrays}
    given = json.dumps([VERSION, proposal.format, options, described], sort_keys=True)
    # Which steps an update overwrites also depends on the unchanged files that it lists.
    steps = [(g.path, g.overwritten) for g in layout.array_groups if g.overwritten]
    fingerprint = digest(given, proposal.base, layout.evidence, steps)
    for own in layout.inputs:
        # Where nothing vouches for an input, no other launch may trust this one's work.
        content = own.content or launch_of(proposal.job)
        keys = own.order, own.positions, own.label
        fingerprint = digest((fingerprint, own.name, keys, own.token, own.options, content))
    extents = itertools.chain(extents, itertools.repeat(None))
    return Recipe(
        fingerprint=fingerprint,
        outline=digest(json.dumps([described, dict(layout.groups)], sort_keys=True)),
        evidence=layout.evidence,
        options=options,
        sources=[own.record(extent) for own, extent in zip(layout.inputs, extents, strict=False)],
        arrays=arrays,
    )


def all_arrays(layout: Layout, base: CommittedStore | None) -> dict[str, ArraySpec]:
    """The store's arrays once the job has committed."""
    return (base.arrays if base else {}) | {array.path: array for array in layout.arrays}


def manifest_of(
    proposal: Proposal,
    codec: Codec,
    objects: dict[str, Checksum],
    result: WriteResult,
    base: CommittedStore | None = None,
) -> Manifest:
    recipe, layout = recipe_of(proposal, codec, proposal.layout.extents), proposal.layout
    state = layout.state
    if base is not None:
        recipe = _continued(base.manifest, recipe, layout)
        state, objects = state or base.state, base.manifest.objects | objects
        for path, array in base.arrays.items():
            if array.separator != recipe.arrays[path].separator:
                del objects[codec.key(array, (0,))]
    assert state is not None
    return Manifest(
        **structs.asdict(recipe),
        **asdict(codec),
        format=proposal.format,
        job=proposal.job,
        result=result,
        state=state,
        referenced_files=list(layout.referenced_files),
        objects=dict(sorted(objects.items())),
    )


def _continued(old: Recipe, now: Recipe, layout: Layout) -> Recipe:
    """The recipe of a store after an append or update."""
    arrival = 1 + max((source.arrival for source in old.sources), default=0)
    added = (structs.replace(source, arrival=arrival) for source in now.sources)
    # What any job accepted is still true of the store.
    words = {word for recipe in (old, now) for word in recipe.options.get("accept", ())}
    return structs.replace(
        now,
        outline="",
        options=old.options | ({"accept": sorted(words)} if words else {}),
        sources=[*(old.sources if layout.kept is None else layout.kept), *added],
        arrays=old.arrays | now.arrays,
    )
