"""What a writer reports."""

from dataclasses import dataclass


@dataclass(frozen=True)
class WriteResult:
    """A store that has been committed. The figures count only what this job did."""

    target: str
    files: int
    bytes_downloaded: int
    bytes_written: int
    """Of chunks and shards, after compression."""
    chunks: int
    notes: tuple[str, ...] = ()
    """Every decision that changed how data is stored, and every warning."""
