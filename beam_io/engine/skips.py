"""The files that a job leaves out of one store, and those that the store still waits for."""

from collections.abc import Iterable, Iterator, Sequence

from beam_io.engine.inputs import Input
from beam_io.engine.layout import Note
from beam_io.engine.target import ExistingStore
from beam_io.manifest.skipped import SkippedFile, Skips
from beam_io.manifest.sources import SourceRecord
from beam_io.storage import bad_files, matrix_names
from beam_io.storage.backend import has_wildcard
from beam_io.storage.bad_files import BadFile
from beam_io.storage.member_names import possible_archives, without_query
from beam_io.storage.secrets import redact_if_in_doubt


def settle(
    bad: Sequence[BadFile],
    inputs: Sequence[Input],
    store: ExistingStore | None = None,
    opened: Iterable[str] = (),
) -> Skips:
    """Leaves out a store's bad files, or raises an error that names them all.

    `bad` comes from `bad_files.counted`, and `store` is the one that the job continues. `opened`
    names the good files, of which steps such as `Rechunk` leave no trace in the inputs.
    """
    bad_files.check_skippable(bad, others=bool(inputs))
    files = as_skipped(bad)
    if store is None:
        return Skips(files, files)
    _check_none_is_computed_again(bad, inputs, store.sources)
    absent: list[SkippedFile] = []
    if store.skipped:
        tried = (*opened, *(o.name for one in inputs for o in one.files), *(f.name for f in files))
        covered = {place for name in set(tried) for place in _places_of(name)}
        absent = [file for file in store.skipped if _as_place(file.name) not in covered]
    waiting = tuple(sorted({*absent, *files}))
    # A library may word one cause in several ways, which is not worth a commit.
    had, has = ({(file.name, file.kind) for file in own} for own in (store.skipped, waiting))
    return Skips(files, waiting, is_news=had != has)


def _as_place(name: str) -> str:
    """Returns the file, folder or archive in which the sources of a skipped name would turn up."""
    name = next((url for url, path in possible_archives(name) if has_wildcard(path)), name)
    address, query = without_query(matrix_names.sample_name(name))
    return address.rstrip("/") + query


def _places_of(name: str) -> Iterator[str]:
    """Yields a source's name, and those of the folders and archives that it lies in."""
    for spelling in {name, redact_if_in_doubt(name)}:
        address, query = without_query(_as_place(spelling))
        while address:
            yield address + query
            address = address.rpartition("/")[0]


def _check_none_is_computed_again(
    bad: Sequence[BadFile], inputs: Sequence[Input], records: Sequence[SourceRecord]
) -> None:
    """Refuses to compute a stored result, such as a mean, anew without one of its files."""
    if not bad or not any(one.made_from for one in inputs):
        return
    lost = {_as_place(own.name): own for own in bad}
    stored = {frozenset(name for name, _, _ in record.made_from) for record in records}
    now = {frozenset(origin.name for origin in one.made_from) for one in inputs}
    needed: list[BadFile] = []
    for files in stored - now:
        gone = {name: lost[at] for name in files for at in _places_of(name) if at in lost}
        if gone and (rest := files - gone.keys()) and any(rest <= own for own in now - stored):
            needed += gone.values()
    if needed:
        raise bad_files.refusal(
            needed,
            "max_skipped does not help, since the store has values that were computed with what "
            "is lost, and this job would compute them without.\nTo do that all the same, use "
            'if_exists="replace" (--if-exists replace).',
        )


def as_skipped(bad: Sequence[BadFile]) -> tuple[SkippedFile, ...]:
    return tuple(SkippedFile(own.name, own.kind, own.cause) for own in bad_files.distinct(bad))


def notes(files: Sequence[SkippedFile]) -> list[Note]:
    return [Note(f"Skipped: {file.cause}", warning=True) for file in files]


def log(files: Sequence[SkippedFile]) -> None:
    """Warns of the files, for a job that has no result in which to list them."""
    for note in notes(files):
        note.log()
