"""Arrays that an append writes anew, such as gene metrics or a time coordinate of one chunk.

Readers must get the old values until the commit, so the new chunk cannot overwrite the old one. In
Zarr 3 it gets another key, as the array changes its separator between "/" and ".". Zarr 2 has only
one key for it, so there it waits under a suffix, and the commit swaps the two.
"""

from dataclasses import replace

from beam_io.engine.layout import ArrayGroup
from beam_io.engine.target import Proposal
from beam_io.targets.codec import Codec
from beam_io.targets.stored import CommittedStore

WAITING = ".next"
"""The suffix of a chunk that waits for the commit to swap it in."""


def with_other_keys(base: CommittedStore, proposal: Proposal) -> Codec:
    """Gives the store's codec, with the other separator for each array that is written anew."""
    # A store of another version can only be this job's own result, which has those keys already.
    if base.zarr_format == 2 or base.version != proposal.base:
        return base.codec
    paths = {array.path for group in _written_anew(base, proposal) for array in group.arrays}
    return replace(base.codec, dotted=base.codec.dotted ^ paths)


def swapped_keys(base: CommittedStore, proposal: Proposal) -> tuple[str, ...]:
    """Lists the chunks that must wait for the commit to swap them in."""
    groups = _written_anew(base, proposal) if base.zarr_format == 2 else []
    return tuple(base.codec.key(*each) for group in groups for each in group.objects())


def _written_anew(base: CommittedStore, proposal: Proposal) -> list[ArrayGroup]:
    """Lists the array groups that the store has, and that the job writes again from the start."""
    groups = proposal.layout.array_groups
    return [group for group in groups if group.continuation is None and group.path in base.arrays]
