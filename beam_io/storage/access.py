"""An opener's options for reaching its sources, and what it does with each before opening it."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from beam_io.errors import InvalidArgument
from beam_io.storage import cache, checks, copies, prefetch, range_reader, staging
from beam_io.storage.backend import NoRanges, Options
from beam_io.storage.faults import Fault
from beam_io.storage.location import Location
from beam_io.storage.source import Source, Staging
from beam_io.text import MiB, check_positive, parse_size


def pinned(where: object) -> Source | None:
    """Returns the source behind a file that an earlier transform has pinned, if it is one."""
    source = getattr(where, "pinned", None)
    return source if isinstance(source, Source) else None


@dataclass(frozen=True)
class Access:
    """The options by which an opener reaches, stages and caches its sources."""

    storage_options: Options = field(default_factory=dict, repr=False)
    staging: Staging = field(default_factory=Staging)
    cache: Location | None = None
    max_concurrency: int | None = None
    ranged: bool = False
    """Whether large files are always read by range, and so never staged."""

    @classmethod
    def of(
        cls,
        staging_dir: object = None,
        staging_limit: int | str | None = None,
        cache: object = None,
        max_concurrency: int | None = None,
        storage_options: Options | None = None,
    ) -> "Access":
        """Checks the options as users give them, and touches no storage."""
        check_positive(max_concurrency, "max_concurrency")
        folder = None if staging_dir is None else Location.of(staging_dir)
        if folder is not None and folder.remote:
            raise InvalidArgument(
                f"staging_dir must be a folder on each worker, not {folder.name}. "
                "For a place that workers share, use cache."
            )
        limit = None if staging_limit is None else parse_size(staging_limit, "staging_limit")
        return cls(
            dict(storage_options or {}),
            Staging(folder.url if folder else None, limit),
            None if cache is None else Location.of(cache),
            max_concurrency,
        )

    def pin(self, wheres: Sequence[object], stages: bool) -> list[Source | Fault]:
        """Pins each source, or gives the fault that prevents it.

        With `stages`, it also calls `check_room`.
        """
        new = [Location.of(where, self.storage_options) for where in wheres if not pinned(where)]
        checked = iter(checks.pin_sources(new, self.staging, self.max_concurrency))
        found = [
            replace(s, staging=self.staging) if (s := pinned(where)) else next(checked)
            for where in wheres
        ]
        if self.ranged:
            found = [replace(s, ranged=True) if isinstance(s, Source) else s for s in found]
        if stages:
            self.check_room([source for source in found if isinstance(source, Source)])
        return found

    def check_room(self, sources: Sequence[Source]) -> None:
        """Checks that this worker has room for the largest copy, and can write the cache."""
        copied = [s for s in sources if (s.remote or s.maker) and not s.is_store]
        if self.cache is None:
            copied = [source for source in copied if not range_reader.stays_remote(source)]
        if copied:
            largest = max(copied, key=lambda source: source.pin.size or 0)
            staging.area(self.staging).check_room(largest.name, largest.pin.size or 0)
            if self.cache is not None and largest.remote:
                checks.check_writable(self._cache_for(largest), "cache")

    def cached(self, source: Source) -> Source:
        """Returns the source's copy in the cache, if there is a cache and it is a remote file."""
        if self.cache is None or not source.remote or source.maker or source.is_store:
            return source
        copy = cache.cached(source, self._cache_for(source))
        return replace(copy, uncached=source.uncached or source.location)

    def _cache_for(self, source: Source) -> Location:
        """Returns the cache, with the sources' options if it is in the same kind of storage."""
        assert self.cache is not None
        return self.cache.with_options_of(replace(source.location, options=self.storage_options))

    def ready(self, sources: Sequence[Source], whole: bool) -> Iterator[Source]:
        """Yields each source once it is cached and staged as needed, while the next are fetched.

        Unless `whole`, large files are not staged, since only their headers will be read. Their
        first bytes are fetched instead.
        """

        def only_header(source: Source) -> bool:
            return not whole and range_reader.by_range(source)

        def fetch(source: Source) -> Source:
            if source.is_store:
                return source
            source = self.cached(source)
            if only_header(source):
                with contextlib.suppress(NoRanges):
                    range_reader.peek_by_range(source, lambda stream: stream.read(1))
                return source
            return copies.bound_to_its_bytes(source) if source.remote else source

        def size(source: Source) -> int:
            return MiB if self.cache is None and only_header(source) else source.pin.size or 0

        if not all(map(prefetch.may_run_ahead, sources)):
            return map(fetch, sources)
        return prefetch.ahead(fetch, sources, size)
