"""ListFiles."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

import apache_beam as beam

from beam_io import events
from beam_io.errors import InvalidArgument
from beam_io.planning import grid
from beam_io.storage import listing
from beam_io.transforms.bales import Bale
from beam_io.transforms.common import refuse_unsafe_runner, step

_MOST_BALES = 256


class ListFiles(beam.PTransform):
    """Emits `(url, url)` for each file that the patterns name.

    A pattern is a path, a URL, a glob, a folder, or `@list.txt` with one of those per line.
    Listing happens when the job runs, so its graph stays small. A pattern that matches nothing
    is an error.

        p | ListFiles("gs://bucket/tas_*.nc")
    """

    def __init__(
        self, *patterns: str | os.PathLike[str], storage_options: Mapping[str, Any] | None = None
    ) -> None:
        super().__init__()
        if not patterns:
            raise InvalidArgument("ListFiles needs at least one path, URL or pattern.")
        self._patterns = [listing.absolute(pattern) for pattern in patterns]
        self._options = dict(storage_options or {})

    def expand(self, begin: Any) -> Any:
        refuse_unsafe_runner(begin.pipeline)
        return (
            begin
            | beam.Impulse()
            | "List" >> beam.FlatMap(_list, self._patterns, self._options)
            | beam.Reshuffle()
            | "Unbale" >> beam.FlatMap(lambda urls: ((url, url) for url in urls))
        )


@step
def _list(_: Any, patterns: list[str], options: dict[str, Any]) -> Iterator[Any]:
    urls = listing.list_files(patterns, options)
    events.emit("listed", len(urls))
    # Neighbours stay together: they will mostly fill the same chunks.
    size = grid.ceil_div(len(urls), _MOST_BALES)
    yield from (Bale.of(urls[start : start + size]) for start in range(0, len(urls), size))
