"""kerchunk references as a target: one JSON file, or a folder of Parquet files.

Workers write nothing there. They return ranges and the chunks of small arrays, and the commit
writes them all.
"""

import contextlib
import functools
import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, fields, replace

from beam_io.engine.byte_ranges import ByteRanges
from beam_io.engine.grid import Region
from beam_io.engine.layout import ArraySpec, Note
from beam_io.engine.routes.by_reference import check_count
from beam_io.engine.target import Checksum, Outcome, Proposal, Receipt, WriteResult, same_launch
from beam_io.errors import DamagedStore, TargetConflict
from beam_io.manifest.schema import to_bytes
from beam_io.storage import checks
from beam_io.storage.folder import each, open_folder
from beam_io.storage.location import Location
from beam_io.targets.base import StoreTarget, look
from beam_io.targets.chunk_writer import ChunkTransaction, ObjectWriter, Sink, check_complete
from beam_io.targets.codec import checksum
from beam_io.targets.kerchunk import formats, parquet
from beam_io.targets.kerchunk.formats import Entries, Inline, JsonFile, Ranges
from beam_io.targets.recording import manifest_of, recipe_of
from beam_io.targets.stored import CommittedStore, manifest_key
from beam_io.targets.virtual_arrays import check_referred
from beam_io.targets.zarr import commit
from beam_io.targets.zarr.claim import ClaimedFolder
from beam_io.targets.zarr.target import ZarrTarget

_MOST_IN_JSON = 2_000_000
"""The most references in a JSON file. Each takes about 100 bytes, and readers parse them all."""
# fsspec looks for the protocol in the tables, in no fixed order, and takes a group for an array.
_GROUPS = Note(
    "fsspec opens Parquet references with groups reliably only if it is told the sources' "
    'protocol, as with storage_options={"remote_protocol": "s3"}, or "file" for paths.',
    warning=True,
)


@dataclass(frozen=True)
class _Transaction(ChunkTransaction):
    """A transaction that saves nothing before its commit, and so has no work to resume."""

    def _writer(
        self, pool: ThreadPoolExecutor | None
    ) -> contextlib.AbstractContextManager[ObjectWriter]:
        return contextlib.nullcontext(_Collector(self, None))

    def _entries(self, proposal: Proposal, done: Receipt) -> Entries:
        """Checks that every chunk and reference has arrived, and unpacks them from the receipts."""
        check_complete(self.location, proposal, self.key, done.objects)
        check_referred(self.location, proposal.layout, done)
        return [entry for changes in done.changes for entry in pickle.loads(changes)]


class _Collector(ObjectWriter):
    """Gathers a task's chunks and references into its receipt, instead of writing them."""

    def _begin_task(self) -> Sink:
        entries: list[Inline | Ranges] = []

        def refer(array: ArraySpec, region: Region, ranges: ByteRanges) -> None:
            assert ranges.file is not None
            entries.append(Ranges(array.path, ranges.file.url, *ranges.stored(region)))

        return Sink(
            lambda key, data: entries.append(Inline(key, data)),
            lambda: (pickle.dumps(entries),),
            refer,
        )


@dataclass(frozen=True)
class JsonTarget(StoreTarget):
    """References in one JSON file, which a single conditional write commits."""

    @property
    def folder(self) -> Location:
        return JsonFile(self.location).parent

    def _as_found(self) -> StoreTarget:
        self._check_at_launch()
        if self.probed is None:
            checks.check_conditional(self.folder)
        return self

    def _holds_store(self) -> bool:
        return JsonFile(self.location).references() is not None

    def _open(self) -> CommittedStore | None:
        return (file := JsonFile(self.location)).stored(file.references() or {})

    def _begin(self, proposal: Proposal) -> "_JsonTransaction":
        remedy = "Write a .parquet target, or an Icechunk repository"
        check_count(proposal.layout.arrays, _MOST_IN_JSON, "a JSON file", remedy)
        recipe, file = recipe_of(proposal, self.codec), JsonFile(self.location)
        transaction = _JsonTransaction(
            self.location, self.codec, proposal.job, recipe.fingerprint, self.dry_run
        )
        transaction = replace(transaction, version=file.version())
        document = file.references()
        store = None if document is None else look(lambda: file.stored(document))
        decided = self._decide(proposal, recipe, store)
        transaction = self._apply_decision(transaction, decided, proposal)
        return replace(transaction, idle=transaction.idle or self.dry_run)


@dataclass(frozen=True)
class _JsonTransaction(_Transaction):
    version: str | None = field(default=None, kw_only=True)
    """The file's version when the job began. The commit overwrites no other version."""

    def _commit(self, proposal: Proposal, done: Receipt, result: WriteResult) -> Outcome:
        if self.idle:
            return Outcome(tidy=not self.dry_run)
        file = JsonFile(self.location)
        refs = formats.as_refs(self.codec, proposal.layout, self._entries(proposal, done))
        objects = {formats.REFS: checksum(formats.canonical(refs))}
        manifest = manifest_of(proposal, self.codec, objects, result)
        if not file.write(refs, manifest, self.version if self.replaces else None):
            # Another try of this step writes the same references, with other figures.
            if (document := file.references()) is None or file.version() == self.version:
                raise DamagedStore(
                    f"{self.location.name} was accepted but not kept.\nCheck the storage."
                )
            if not ((stored := file.stored(document)) and same_launch(stored.version, self.job)):
                raise TargetConflict(
                    f"Another job wrote {self.location.name} meanwhile.\nRun one job per target."
                )
        return Outcome(tidy=True)


@dataclass(frozen=True)
class ParquetTarget(ZarrTarget):
    """A folder whose root is `.zmetadata`, so it is claimed and replaced like a Zarr 2 store."""

    def _begin(self, proposal: Proposal) -> "_ParquetTransaction":  # type: ignore[override]
        begun = super()._begin(proposal)
        if any(proposal.layout.groups):
            _GROUPS.log()
            begun = replace(begun, notes=(*begun.notes, str(_GROUPS)))
        shared = {own.name: getattr(begun, own.name) for own in fields(ChunkTransaction)}
        return _ParquetTransaction(**shared, prefix=begun.prefix, marked=self.marked.commits)


@dataclass(frozen=True)
class _ParquetTransaction(_Transaction):
    prefix: str = field(kw_only=True)
    marked: bool = field(kw_only=True)

    def _commit(self, proposal: Proposal, done: Receipt, result: WriteResult) -> Outcome:
        if self.dry_run:
            return Outcome(tidy=False)
        folder = open_folder(self.location)
        if not self.idle:
            with folder.exclusive(marked=self.marked):
                complete = functools.partial(self._write, proposal, done, result)
                commit.publish(self.location, self.job, self.prefix, complete)
        with folder.exclusive(marked=self.marked):
            return Outcome(commit.clean_up(self.location))

    def _write(self, proposal: Proposal, done: Receipt, result: WriteResult) -> None:
        """Writes the tables, the manifest, and last the root.

        If the root came earlier, readers would take the chunks of an absent table for missing
        values.
        """
        claimed = ClaimedFolder(self.location, self.job, durable=True)
        entries = self._entries(proposal, done)

        def write(key: str, data: bytes) -> Checksum:
            claimed.publish(self.prefix + key, data)
            return checksum(data)

        tables = dict(parquet.tables(self.codec, proposal.layout.arrays, entries))
        sums = each(claimed.folder, lambda key: write(key, tables[key]), tables)
        root = formats.parquet_root(self.codec, proposal.layout, parquet.RECORDS)
        objects = dict(zip(tables, sums, strict=True))
        manifest = manifest_of(proposal, self.codec, objects, result)
        write(manifest_key(min(manifest.arrays, default="")), to_bytes(manifest))
        claimed.check()
        write(formats.ROOT, root)
