"""From the `chunks` and `shards` options to a size along each dimension."""

import math
import numbers
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from beam_io.errors import InvalidArgument, SchemaConflict
from beam_io.planning import grid
from beam_io.text import MiB, parse_size, unknown_name

DEFAULT_CHUNK_BYTES = 32 * MiB

ChunkOption = Mapping[str, int] | int | str | None
Chunking = dict[str, int] | int | None
"""A parsed option: sizes by dimension, or bytes."""


@dataclass(frozen=True)
class Extent:
    dims: tuple[str, ...]
    item_bytes: int


def parse_chunking(value: ChunkOption, option: str) -> Chunking:
    if value is None:
        return None
    if not isinstance(value, Mapping):
        return parse_size(value, option)
    for dim, size in value.items():
        whole_number = isinstance(size, numbers.Integral) and not isinstance(size, bool)
        if not whole_number or (size < 1 and size != -1):
            raise InvalidArgument(
                f"{option} gives {dim!r} the size {size!r}. "
                "Use a positive whole number, or -1 for the whole dimension."
            )
    return {str(dim): int(size) for dim, size in value.items()}


def base_name(name: str) -> str:
    """A dimension or variable's name without its group."""
    return name.rpartition("/")[2]


def choose_chunks(
    option: Chunking, sizes: Mapping[str, int], extents: Iterable[Extent], growing: Collection[str]
) -> dict[str, int]:
    """One chunk size per dimension, so that all variables line up.

    A size that was asked for may exceed a `growing` dimension, since an append can fill it.
    """
    full = {dim: max(size, 1) for dim, size in sizes.items()}
    if isinstance(option, dict):
        return full | {
            dim: full[dim] if size == -1 else size if dim in growing else min(size, full[dim])
            for dim, size in _by_dimension(option, sizes, "chunks").items()
        }
    chunks = dict(full)
    for extent in _largest_first(extents, full):
        most = (option or DEFAULT_CHUNK_BYTES) // extent.item_bytes
        box = grid.trailing_box([chunks[dim] for dim in extent.dims], most)
        chunks.update(zip(extent.dims, box, strict=True))
    return chunks


def choose_shards(
    option: Chunking, sizes: Mapping[str, int], extents: Iterable[Extent], chunks: Mapping[str, int]
) -> dict[str, int] | None:
    """One shard size per dimension, each a multiple of its chunk size."""
    if option is None:
        return None
    if isinstance(option, dict):
        return dict(chunks) | {
            dim: _shard_size(dim, size, sizes[dim], chunks[dim])
            for dim, size in _by_dimension(option, sizes, "shards").items()
        }
    shards: dict[str, int] = {}
    for extent in _largest_first(extents, sizes):
        box = tuple(shards.get(dim, chunks[dim]) for dim in extent.dims)
        free = [axis for axis, dim in enumerate(extent.dims) if dim not in shards]
        bounds = [sizes[dim] for dim in extent.dims]
        box = grid.grow(box, bounds, reversed(free), option // extent.item_bytes)
        shards.update(zip(extent.dims, box, strict=True))
    return dict(chunks) | shards


def _shard_size(dim: str, asked: int, size: int, chunk: int) -> int:
    spanning = grid.round_up(max(size, 1), chunk)
    if asked % chunk == 0 and asked > 0:
        return asked
    if asked == -1 or asked >= size:
        return spanning
    raise SchemaConflict(
        f"A shard of {asked} along {dim!r} does not hold a whole number of chunks of {chunk}.\n"
        f"Use a multiple, such as {grid.round_up(asked, chunk)}."
    )


def _by_dimension(option: dict[str, int], sizes: Mapping[str, int], name: str) -> dict[str, int]:
    """A bare name applies to the dimension of that name in every group."""
    known = {*sizes, *map(base_name, sizes)}
    for dim in option:
        if dim not in known:
            raise SchemaConflict(unknown_name(dim, known, "dimension", name))
    chosen = {dim: option.get(dim, option.get(base_name(dim))) for dim in sizes}
    return {dim: size for dim, size in chosen.items() if size is not None}


def _largest_first(extents: Iterable[Extent], sizes: Mapping[str, int]) -> list[Extent]:
    return sorted(
        set(extents),
        key=lambda e: (-e.item_bytes * math.prod(sizes[dim] for dim in e.dims), e.dims),
    )
