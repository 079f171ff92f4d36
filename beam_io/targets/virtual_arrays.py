"""What kerchunk and Icechunk targets share about arrays whose chunks stay in the source files."""

from beam_io.engine.byte_ranges import chunk_count
from beam_io.engine.layout import Layout, Note
from beam_io.engine.target import Receipt
from beam_io.errors import DamagedStore
from beam_io.storage.location import Location
from beam_io.text import count

_LOCAL_SOURCES = Note(
    "The references name local paths, so only machines with those paths can read them.",
    warning=True,
)


def reference_count(layout: Layout) -> int:
    return sum(chunk_count(array.shape, array.chunks) for array in layout.arrays if array.virtual)


def warnings(target: Location, layout: Layout) -> list[str]:
    """Logs and returns a warning if references in a remote target name local files."""
    if target.remote and any(file.local for file in layout.referenced_files):
        _LOCAL_SOURCES.log()
        return [str(_LOCAL_SOURCES)]
    return []


def check_referred(target: Location, layout: Layout, done: Receipt) -> None:
    """Refuses a commit that lacks references, since Zarr would read those chunks as fill."""
    if done.referred != (planned := reference_count(layout)):
        raise DamagedStore(
            f"{done.referred:,} of {count(planned, 'reference')} arrived for {target.name}.\n"
            'Nothing was published. Run the job again with if_exists="resume".'
        )
