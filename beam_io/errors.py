"""The deliberate errors. Each message says what is wrong, where, and what to do."""


class BeamIOError(Exception):
    """The base of every error that beam_io raises on purpose."""


class InvalidArgument(BeamIOError, ValueError):
    """An argument or an element is not one that the transform takes."""


class StorageCheckFailed(BeamIOError):
    """A source, the target or a worker's own disk cannot be used."""


class SourceChanged(BeamIOError):
    """A source is no longer the version that the job pinned."""


class UnreadableFile(BeamIOError):
    """A source arrived whole, but is not a sound file of the expected format."""


class SchemaConflict(BeamIOError):
    """The inputs cannot become one store without losing or changing values."""


class TooLarge(BeamIOError):
    """A file, a chunk or a task exceeds a stated limit."""


class TargetConflict(BeamIOError):
    """The target holds something that this job may not change, or another job took it."""


class DamagedStore(BeamIOError):
    """A store's objects do not match what was written."""


class JobFailed(BeamIOError):
    """A worker or the runner stopped before the commit."""
