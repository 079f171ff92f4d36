"""kerchunk's Parquet tables: a row for each chunk of an array, in C order.

fsspec's own writer pads each table with empty rows, which its reader takes for paths under
pandas 3. So no row here is empty, and a chunk that no file stores has its bytes in the table.
"""

import io
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pandas as pd

from beam_io.engine import grid
from beam_io.engine.layout import ArraySpec
from beam_io.errors import TooLarge
from beam_io.quiet import quiet
from beam_io.targets.codec import Codec
from beam_io.targets.kerchunk.formats import Entries, Inline, Ranges
from beam_io.text import MiB, count, format_size

RECORDS = 10_000
"""The number of rows in one table, which a reader loads whole. It is kerchunk's own default."""
_MOST_BLANK_BYTES = 256 * MiB
"""The most bytes that one table may spend on chunks that no file stores."""


def tables(
    codec: Codec, arrays: Sequence[ArraySpec], entries: Entries
) -> Iterator[tuple[str, bytes]]:
    """Yields the key and the bytes of each Parquet file."""
    inline: dict[str, dict[str, bytes]] = {array.path: {} for array in arrays}
    ranges: dict[str, list[Ranges]] = {array.path: [] for array in arrays}
    for entry in entries:
        if isinstance(entry, Inline):
            path, _, name = entry.key.rpartition("/")
            inline[path][name] = entry.data
        else:
            ranges[entry.path].append(entry)
    for array in arrays:
        for number, frame in enumerate(
            _frames(codec, array, inline[array.path], ranges[array.path])
        ):
            yield f"{array.path}/refs.{number}.parq", _encoded(frame)


def _frames(
    codec: Codec, array: ArraySpec, inline: Mapping[str, bytes], ranges: list[Ranges]
) -> Iterator[pd.DataFrame]:
    """Yields one array's tables.

    A chunk that no file stores gets encoded fill values in its row.
    """
    counts = tuple(map(grid.ceil_div, array.shape, array.chunks)) or (1,)
    total = math.prod(counts)
    paths, raws = np.full(total, None, object), np.full(total, None, object)
    offsets, sizes = np.zeros(total, np.int64), np.zeros(total, np.int64)
    for entry in ranges:
        rows = np.ravel_multi_index(tuple(entry.chunks.T), counts)
        paths[rows], offsets[rows], sizes[rows] = entry.url, entry.offsets, entry.sizes
    for name, data in inline.items():
        raws[np.ravel_multi_index(tuple(map(int, name.split("."))), counts)] = data
    blank = b""
    for start in range(0, total, RECORDS):
        part = slice(start, start + RECORDS)
        if (absent := (sizes[part] == 0) & pd.isna(raws[part])).any():
            blank = blank or codec.encode(array, np.full(array.chunks, array.padding()))
            _check_blanks(array, int(absent.sum()), len(blank))
            raws[part][absent] = np.array([blank], object)
        columns = {"path": paths, "offset": offsets, "size": sizes, "raw": raws}
        yield pd.DataFrame({name: pd.Series(c[part], dtype=c.dtype) for name, c in columns.items()})


def _check_blanks(array: ArraySpec, number: int, size: int) -> None:
    if number * size > _MOST_BLANK_BYTES:
        raise TooLarge(
            f"{array.path!r} has {count(number, 'chunk')} close together that no file stores, and "
            f"Parquet references would hold {format_size(number * size)} for them.\n"
            "Write a .json target or an Icechunk repository, which leave them out."
        )


def _encoded(frame: pd.DataFrame) -> bytes:
    import fastparquet

    with quiet():
        fastparquet.write(
            stream := io.BytesIO(),
            frame,
            compression="zstd",
            write_index=False,
            has_nulls=["path", "raw"],
            object_encoding={"path": "utf8", "raw": "bytes"},
            stats=False,
        )
    return stream.getvalue()
