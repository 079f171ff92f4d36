"""The sizes by which work is cut into parts. They change no value but the last bits of a sum.

All code reads them from `LIMITS` at the moment of use. A test lowers some with `LIMITS.using`, so
that a few bytes take the paths that gigabytes take in a real job.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from beam_io.text import GiB, KiB, MiB


@dataclass(slots=True)
class Limits:
    """The limits, with the values that real jobs use."""

    download_bytes: int = 16 * MiB
    """Large files are fetched in ranges of this size, so that a fault repeats little."""
    excerpt_file_bytes: int = 8 * MiB
    """A smaller remote file is staged whole, however little of it is needed."""
    gap_bytes: int = 64 * KiB
    """Ranges of a remote file that are no further apart than this are fetched in one request."""
    remote_batch_bytes: int = GiB
    """A plan with remote files has a batch for this much work, if they can be shared so finely."""
    shuffled_bytes: int = 64 * MiB
    """Each worker sends this much of loaded values through the shuffle, and the rest by scratch."""
    element_bytes: int = 2**31 - 2**27
    """Beam cannot move an element of 2 GiB, and a pickle is a little larger than its arrays."""

    task_bytes: int = 16 * MiB
    """Small chunks are gathered into tasks of up to this size, to spread the cost of a receipt."""
    min_tasks: int = 64
    """Gathering chunks into tasks stops before an array has fewer tasks than this."""
    direct_bytes: int = 128 * MiB
    """A task grows up to this size in order to cover whole chunks of its sources."""
    max_rereads: float = 3
    """Decompressing each source chunk more often than this is slower than going through scratch."""
    slab_bytes: int = 64 * MiB
    """The first of two passes reads this much at a time."""
    tile_bytes: int = 512 * KiB
    """The tasks of both passes grow until each pair exchanges this much, if memory allows."""

    dask_chunk_bytes: int = 4 * MiB
    """The size of dask's chunks. A task computes a whole one to get any part of it."""
    computed_task_bytes: int = 64 * MiB
    """Tasks that compute are larger than `task_bytes`, as each repeats its neighbours' edges."""
    far_reaching_bytes: int = 128 * MiB
    """A function is remarked on if each chunk of its result takes this much of a whole archive."""

    reduced_block_bytes: int = 8 * MiB
    """`Reduce` reads this much at a time."""
    reduced_steps: int = 64
    """A task of `Reduce` adds up about this many steps of a group before it sends their sums."""

    task_references: int = 2**8
    """A task takes at least this many references."""
    manifest_references: int = 250_000
    """One of Icechunk's manifests holds at most this many references."""
    inline_manifest_bytes: int = 256 * KiB
    """A manifest up to this size lies whole in the metadata of an Icechunk commit."""
    flushed_files: int = 4000
    """A commit flushes fewer local files than this one by one, and more with their filesystem."""
    flushed_folders: int = 8
    """A worker flushes this many small stores one by one, and the rest with their filesystem."""
    small_store_bytes: int = 16 * MiB
    """One worker writes all of a new store, if neither its files nor its values take more."""
    small_store_parts: int = 256
    """A small store also has no more files, and no more chunks or shards, than this."""

    band_elements: int = 2**20
    """The rows of a matrix are read in bands of about this many stored values."""
    gap_elements: int = 2**16
    """Reading this many unwanted values costs about as much as starting another read."""
    counted_elements: int = 2**17
    """`min_cells` counts this many values at a time. After the first, few genes are still rare."""
    screened_cells: int = 2**17
    """Several workers share the filtering of a file that has more cells than this."""
    compared_names: int = 2**20
    """One worker looks for repeats among about this many cell names."""
    column_chunk_cells: int = 2**17
    """The length of a chunk in a column of obs, and in indptr."""
    matrix_shard_bytes: int = 32 * MiB
    """A shard of an AnnData matrix holds up to this much before compression."""

    @contextlib.contextmanager
    def using(self, **limits: float) -> Iterator[None]:
        """Sets some limits for the whole process, until the context ends."""
        before = {name: getattr(self, name) for name in limits}
        try:
            for name, value in limits.items():
                setattr(self, name, value)
            yield
        finally:
            for name, value in before.items():
                setattr(self, name, value)


LIMITS = Limits()
