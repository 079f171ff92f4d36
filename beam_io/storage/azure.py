"""Azure Blob Storage, through adlfs."""

import re

from beam_io.storage.backend import Backend, Options, timeout


class Azure(Backend):
    package = "beam-io's azure extra"
    threads = 32

    def options(self) -> Options:
        # With its cache, adlfs answers for a blob from an old listing, and misses a new version.
        limits = {"connection_timeout": timeout(), "read_timeout": timeout()}
        return {"use_listings_cache": False, **limits, **super().options()}

    def url_of(self, path: str) -> str:
        """Keeps a URL's `container@account`, where a listed path has only the container."""
        if named := re.match(r"\w+://[^/]+@[^/]+", self.location.url):
            return f"{named[0]}/{path.partition('/')[2]}"
        return super().url_of(path)
