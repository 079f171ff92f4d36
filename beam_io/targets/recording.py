"""What a job records of itself: its recipe when it begins, and the manifest when it commits."""

import itertools
import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, replace

import numpy as np
from msgspec import UNSET, structs

from beam_io.engine import grid
from beam_io.engine.byte_ranges import Filters
from beam_io.engine.compression import Compression
from beam_io.engine.layout import ArraySpec, Layout
from beam_io.engine.target import ExistingStore, Proposal, launch_of
from beam_io.manifest.schema import (
    VERSION,
    Checksum,
    Manifest,
    Recipe,
    SavedArray,
    WriteResult,
    as_json,
)
from beam_io.manifest.sources import Extent
from beam_io.targets.codec import Codec
from beam_io.values import JSON, digest


def saved_array(array: ArraySpec, codec: Codec) -> SavedArray:
    """Describes an array for the manifest."""
    return SavedArray(
        array.shape,
        list(array.dtype.descr) if array.dtype.names else array.dtype.str,
        array.chunks,
        array.shards,
        None if array.fill is None else array.padding().tobytes().hex(),
        array.dims,
        codec.separator(array.path),
        json.loads(array.compressor.config) if array.compressor else UNSET,
        asdict(array.filters) if array.filters else None,
    )


def array_spec(path: str, saved: SavedArray, attrs: Mapping[str, JSON]) -> ArraySpec:
    """Restores an array from what `saved_array` made of it."""
    dtype = np.dtype(saved.dtype)
    fill = saved.fill and np.frombuffer(bytes.fromhex(saved.fill), dtype)[0].item()
    own = None if saved.compressor is UNSET else Compression.of(saved.compressor)
    array = ArraySpec(path, saved.shape, dtype, saved.chunks, saved.shards, fill, attrs, saved.dims)
    if filters := saved.filters:
        array = replace(array, filters=Filters(tuple(filters["configs"]), filters["big_endian"]))
    return replace(array, compressor=own)


def saved_codec(manifest: Manifest) -> Codec:
    """Restores the codec that a store was written with."""
    dotted = frozenset(path for path, array in manifest.arrays.items() if array.separator == ".")
    return Codec(manifest.zarr_format, manifest.compressor, dotted)


def recipe_of(proposal: Proposal, codec: Codec, extents: Iterable[Extent | None] = ()) -> Recipe:
    """Describes what a job is to write.

    Two jobs get the same fingerprint only if one may use the other's chunks.
    """
    options, layout = {**proposal.settings, **codec.options}, proposal.layout
    arrays = {array.path: saved_array(array, codec) for array in layout.arrays}
    described = {a.path: [as_json(arrays[a.path]), a.attrs] for a in layout.arrays}
    given = json.dumps([VERSION, proposal.format, options, described], sort_keys=True)
    # Which steps an update overwrites also depends on the unchanged files that it lists.
    steps = list(layout.overwritten.items())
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


def all_arrays(layout: Layout, base: ExistingStore | None) -> dict[str, ArraySpec]:
    """Returns the arrays that the store has once the job has committed."""
    return (base.arrays if base else {}) | {array.path: array for array in layout.arrays}


def manifest_of(
    proposal: Proposal,
    codec: Codec,
    objects: dict[str, Checksum],
    result: WriteResult,
    base: Manifest | None = None,
) -> Manifest:
    """Makes the manifest of a job's store. `base` is that of the store that the job continues."""
    recipe, layout = recipe_of(proposal, codec, proposal.layout.extents), proposal.layout
    state = layout.state
    if base is not None:
        recipe = _continued(base, recipe, layout)
        state, objects = state or base.state, base.objects | objects
        earlier = saved_codec(base)
        for array in layout.arrays:
            if array.path in earlier.dotted ^ codec.dotted:  # Its one chunk has another key now.
                del objects[earlier.key(array, (0,))]
            elif (old := base.arrays.get(array.path)) and old.shape > array.shape:
                had = grid.indexes(grid.whole(old.shape), old.shards or old.chunks)
                has = set(grid.indexes(grid.whole(array.shape), array.write_chunks))
                for index in (index for index in had if index not in has):
                    del objects[earlier.key(array, index)]
    assert state is not None
    return Manifest(
        **structs.asdict(recipe),
        zarr_format=codec.zarr_format,
        compressor=codec.compressor,
        format=proposal.format,
        job=proposal.job,
        result=result,
        state=state,
        referenced_files=list(layout.referenced_files),
        skipped=layout.skips.waiting,
        objects=dict(sorted(objects.items())),
    )


def _continued(old: Recipe, now: Recipe, layout: Layout) -> Recipe:
    """Merges the recipe of an append or update into that of the store."""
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
