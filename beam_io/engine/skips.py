"""The files that a job leaves out of one store, and those that the store still waits for."""

from collections.abc import Sequence

from beam_io.engine.inputs import Input
from beam_io.engine.layout import Note
from beam_io.engine.target import ExistingStore
from beam_io.manifest.skipped import SkippedFile, Skips
from beam_io.storage import bad_files
from beam_io.storage.bad_files import BadFile


def settle(
    bad: Sequence[BadFile], inputs: Sequence[Input], store: ExistingStore | None = None
) -> Skips:
    """Leaves out a store's bad files, or raises an error that names them all.

    `bad` comes from `bad_files.counted`, and `store` is the one that the job continues.
    """
    bad_files.check_skippable(bad, others=bool(inputs))
    files = as_skipped(bad)
    return Skips(files, files)


def as_skipped(bad: Sequence[BadFile]) -> tuple[SkippedFile, ...]:
    return tuple(SkippedFile(own.name, own.kind, own.cause) for own in bad_files.distinct(bad))


def notes(files: Sequence[SkippedFile]) -> list[Note]:
    return [Note(f"Skipped: {file.cause}", warning=True) for file in files]


def log(files: Sequence[SkippedFile]) -> None:
    """Warns of the files, for a job that has no result in which to list them."""
    for note in notes(files):
        note.log()
