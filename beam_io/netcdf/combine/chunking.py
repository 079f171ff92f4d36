"""From the `chunks` and `shards` options to a size along each dimension."""

import numbers
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from beam_io.engine import grid
from beam_io.errors import InvalidArgument, SchemaConflict
from beam_io.netcdf.combine.pieces import StoreVariable
from beam_io.netcdf.description import base_name
from beam_io.netcdf.options import Chunking
from beam_io.text import MiB, count, parse_size, unknown_name

DEFAULT_CHUNK_BYTES = 32 * MiB

ChunkOption = Mapping[str, int] | int | str | None


def parse_variable_chunks(value: object, option: str) -> dict[str, int] | list[int]:
    """Checks the chunks in one variable's encoding. A lone number is for its only dimension."""
    if isinstance(value, Mapping):
        return _parse_sizes(value, option)
    sizes = value if isinstance(value, list | tuple) else [value]
    return list(_parse_sizes({f"axis {n}": size for n, size in enumerate(sizes)}, option).values())


def parse_chunking(value: ChunkOption, option: str) -> Chunking:
    """Checks `chunks` or `shards`, and returns sizes by dimension or a number of bytes."""
    if value is None:
        return None
    if not isinstance(value, Mapping):
        return parse_size(value, option)
    return _parse_sizes(value, option)


def _parse_sizes(value: Mapping[str, Any], option: str) -> dict[str, int]:
    for dim, size in value.items():
        whole_number = isinstance(size, numbers.Integral) and not isinstance(size, bool)
        if not whole_number or (size < 1 and size != -1):
            raise InvalidArgument(
                f"{option} gives {dim!r} the size {size!r}. "
                "Use a positive whole number, or -1 for the whole dimension."
            )
    return {str(dim): int(size) for dim, size in value.items()}


def choose_chunks(
    option: Chunking,
    sizes: Mapping[str, int],
    by_size: Iterable[StoreVariable],
    growing: Collection[str],
) -> dict[str, int]:
    """Returns one chunk size for each dimension, so that all variables line up.

    `by_size` has the largest variable first. A size that was asked for may exceed a `growing`
    dimension, since an append can fill it.
    """
    full = {dim: max(size, 1) for dim, size in sizes.items()}
    if isinstance(option, dict):
        return full | {
            dim: full[dim] if size == -1 else size if dim in growing else min(size, full[dim])
            for dim, size in _by_dimension(option, sizes, "chunks").items()
        }
    chunks = dict(full)
    for variable in by_size:
        most = (option or DEFAULT_CHUNK_BYTES) // variable.item_bytes
        box = grid.trailing_box([chunks[dim] for dim in variable.dims], most)
        chunks.update(zip(variable.dims, box, strict=True))
    return chunks


def requested_chunks(
    name: str,
    asked: Mapping[str, int] | Sequence[int],
    variable: StoreVariable,
    growing: Collection[str],
) -> dict[str, int]:
    """Returns the chunk sizes that a variable's `encoding` asks for, by name or in order."""
    option, sizes = (
        f"encoding[{name!r}]['chunks']",
        dict(zip(variable.dims, variable.shape, strict=True)),
    )
    if not isinstance(asked, Mapping):
        if len(asked) != len(variable.dims):
            raise SchemaConflict(
                f"{option} has {count(len(asked), 'size')}, and in the store {name!r} has the "
                f"dimensions ({', '.join(variable.dims)}).\nGive one for each, or name them."
            )
        asked = dict(zip(variable.dims, asked, strict=True))
    named = _by_dimension(dict(asked), sizes, option)
    return {dim: n for dim, n in choose_chunks(named, sizes, (), growing).items() if dim in named}


def choose_shards(
    option: Chunking,
    sizes: Mapping[str, int],
    by_size: Iterable[StoreVariable],
    chunks: Mapping[str, int],
) -> dict[str, int] | None:
    """Returns one shard size for each dimension, each a multiple of its chunk size."""
    if option is None:
        return None
    if isinstance(option, dict):
        return dict(chunks) | {
            dim: _shard_size(dim, size, sizes[dim], chunks[dim])
            for dim, size in _by_dimension(option, sizes, "shards").items()
        }
    shards: dict[str, int] = {}
    for variable in by_size:
        box = tuple(shards.get(dim, chunks[dim]) for dim in variable.dims)
        free = [axis for axis, dim in enumerate(variable.dims) if dim not in shards]
        bounds = [sizes[dim] for dim in variable.dims]
        box = grid.grow(box, bounds, reversed(free), option // variable.item_bytes)
        shards.update(zip(variable.dims, box, strict=True))
    return dict(chunks) | shards


def _shard_size(dim: str, asked: int, size: int, chunk: int) -> int:
    """Returns the size asked for, or whole chunks that span the dimension if it asks for all."""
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
    """Returns the option's sizes by full dimension name. A bare name applies in every group."""
    known = {*sizes, *map(base_name, sizes)}
    for dim in option:
        if dim not in known:
            raise SchemaConflict(unknown_name(dim, known, "dimension", name))
    chosen = {dim: option.get(dim, option.get(base_name(dim))) for dim in sizes}
    return {dim: size for dim, size in chosen.items() if size is not None}
