"""Virtual chunks, and the containers through which Icechunk reaches their files."""

import datetime
import itertools
import os
from collections.abc import Iterable, Sequence
from urllib.parse import quote, urlsplit

import icechunk

from beam_io.engine.byte_ranges import ByteRanges
from beam_io.engine.grid import Region
from beam_io.engine.layout import ArraySpec, Layout
from beam_io.errors import SchemaConflict
from beam_io.quiet import quiet
from beam_io.storage.backend import Options
from beam_io.storage.location import Location
from beam_io.storage.referenced_files import ReferencedFile
from beam_io.targets.icechunk.native_storage import (
    bucket_access,
    explained,
    open_storage,
    s3_settings,
    settings,
)
from beam_io.targets.icechunk.repository import Repository
from beam_io.targets.icechunk.session import Session

_BUCKETS = {"s3": "s3", "s3a": "s3", "gs": "gs", "gcs": "gs"}


def refer(session: Session, array: ArraySpec, region: Region, ranges: ByteRanges) -> None:
    """Records in the session where in a source file the chunks of a region lie."""
    assert ranges.file is not None
    address, version = _address(ranges.file), _version(ranges.file)
    columns = (column.tolist() for column in ranges.stored(region))
    chunks = [
        icechunk.VirtualChunkSpec(index, address, offset, size, *version)
        for index, offset, size in zip(*columns, strict=True)
    ]
    with explained(session.location):
        # The containers are saved only by a job that commits.
        session.store.set_virtual_refs(array.path, chunks, validate_containers=False)


def _address(file: ReferencedFile) -> str:
    """Returns a file's URL as Icechunk spells it."""
    scheme, found, path = file.url.partition("://")
    if not found:
        return f"file://{quote(file.url)}"
    return f"{_BUCKETS[scheme]}://{quote(path)}" if scheme in _BUCKETS else file.url


def _version(file: ReferencedFile) -> tuple[str | None, datetime.datetime | None]:
    """Returns the ETag or the time by which Icechunk refuses to read a file that has changed."""
    if file.local:
        # It keeps whole seconds, and would take the rest of the last one for a later change.
        seconds = int(file.version.removeprefix("mtime ")) // 10**9 + 1
        return None, datetime.datetime.fromtimestamp(seconds, datetime.UTC)
    # Over HTTP it takes even the right ETag for another, and it knows no generations.
    return file.version if file.url.startswith("s3") else None, None


def _containers(files: Iterable[ReferencedFile]) -> list[icechunk.VirtualChunkContainer]:
    """Makes a container for each bucket, host and local tree that the files lie in.

    It refuses a file that Icechunk would not find.
    """
    found: dict[str, icechunk.VirtualChunkContainer] = {}
    trees: dict[str, list[str]] = {}
    for file in files:
        address = urlsplit(_address(file))
        prefix = f"{address.scheme}://{address.netloc}/"
        if address.scheme == "file":
            # A prefix with an escaped character matches nothing.
            plain = itertools.takewhile(lambda part: "%" not in part, address.path.split("/")[1:-1])
            if not (parts := list(plain)):
                raise _unreachable(file, "needs it in a top folder with a plain name")
            trees.setdefault(parts[0], []).append("/" + "/".join(parts))
        elif address.scheme not in ("s3", "gs", "http", "https"):
            raise _unreachable(file, "reads only paths, s3://, gs:// and HTTP")
        elif address.query or _names_a_version(file.url):
            raise _unreachable(file, "would drop the end of its URL")
        elif address.port and icechunk.__version__.startswith("1."):
            raise _unreachable(file, "1 would drop the port from its URL")
        elif address.scheme == "gs" and file.endpoint:
            raise _unreachable(file, "would ask Google, and not the endpoint_url")
        elif prefix not in found:
            found[prefix] = _container(prefix, file)
    for folder in map(os.path.commonpath, trees.values()):
        prefix, store = f"file://{folder}/", icechunk.local_filesystem_store(folder)
        found[prefix] = icechunk.VirtualChunkContainer(prefix, store)
    return list(found.values())


def _names_a_version(url: str) -> bool:
    from beam_io.storage.buckets import GCS, S3  # They load aiohttp, which local jobs can spare.

    return any(bucket.version_mark.search(url) for bucket in (GCS, S3))


def _container(prefix: str, file: ReferencedFile) -> icechunk.VirtualChunkContainer:
    if prefix.startswith("gs:"):
        return icechunk.VirtualChunkContainer(prefix, icechunk.gcs_store())
    if prefix.startswith("http"):
        options = {"allow_http": "true"} if prefix.startswith("http:") else None
        return icechunk.VirtualChunkContainer(prefix, icechunk.http_store(options))
    return icechunk.VirtualChunkContainer(prefix, icechunk.s3_store(**s3_settings(file)))


def _unreachable(file: ReferencedFile, why: str) -> SchemaConflict:
    return SchemaConflict(
        f"{file.url} cannot be referenced: Icechunk {why}.\n"
        "Write kerchunk references, or copy the values with WriteToZarr (without --virtual)."
    )


def check_reachable(layout: Layout) -> None:
    """Refuses, before any work, a layout with a file that Icechunk could not read."""
    _containers(layout.referenced_files)


def save_containers(repository: Repository, layout: Layout) -> None:
    """Adds the layout's containers to the repository's settings. They hold no credentials."""
    if not (needed := _containers(layout.referenced_files)):
        return
    with repository.folder.exclusive(), explained(repository.location):
        storage = open_storage(repository.location)
        config = icechunk.Repository.fetch_config(storage) or icechunk.RepositoryConfig()
        for container in needed:
            config.set_virtual_chunk_container(container)
        icechunk.Repository.open(storage, config).save_config()


def reading(
    location: Location, snapshot: str, files: Sequence[ReferencedFile], options: Options | None
) -> Session:
    """Opens a session on a snapshot that is allowed to fetch virtual chunks from these files.

    In a bucket it takes the credentials of `options` or of the store, and else the environment's.
    """
    access = dict.fromkeys(container.url_prefix for container in _containers(files))
    addresses = ((urlsplit(_address(file)), file) for file in files)
    buckets = {f"{a.scheme}://{a.netloc}/": file for a, file in addresses if a.scheme in _BUCKETS}
    for prefix, file in buckets.items():
        # Given none, Icechunk finds credentials for S3 by itself, but asks GCS anonymously.
        if (source := file.location(location, options)).options or prefix.startswith("gs:"):
            access |= icechunk.containers_credentials({prefix: bucket_access(source)})
    with explained(location), quiet():
        repository = icechunk.Repository.open(open_storage(location), settings(location), access)
        return Session(location, repository.readonly_session(snapshot_id=snapshot))
