"""How a job makes a plain target its own, and clears away what earlier jobs left unfinished."""

from dataclasses import replace

from beam_io.engine.target import Proposal
from beam_io.errors import TargetConflict
from beam_io.manifest.schema import Recipe
from beam_io.storage import marks
from beam_io.storage.folder import open_folder
from beam_io.storage.location import Location
from beam_io.targets.decision import overtaken, unfinished
from beam_io.targets.stored import Published
from beam_io.targets.zarr import claim, commit, fence, inventory, job_record, swap
from beam_io.targets.zarr.claim import Claim, ClaimedFolder
from beam_io.targets.zarr.inventory import Inventory


def take_over(
    location: Location,
    found: Claim | None,
    mine: Claim,
    proposal: Proposal,
    recipe: Recipe,
    marked: marks.Marked,
) -> None:
    """Replaces the claim that was `found` with `mine`, and prepares the target for the job's tasks.

    It first shuts the earlier job out, then deletes the unfinished work that this job does not
    resume, and marks the claim as begun only at the end. A try that is killed anywhere between can
    therefore be repeated. The later changes are fenced by the claim, so a try that stalls cannot
    delete chunks that tasks have written since.
    """
    folder, job = open_folder(location, durable=True), mine.job
    if marked.tasks:
        # It waits before it takes the claim, so that a refusal leaves the earlier job running.
        marks.wait_for_tasks(folder)
    if not claim.change(folder, found, mine):
        raise unfinished(location.name)
    if marked.tasks:
        marks.wait_for_tasks(folder)
    guarded = claim.while_it_is(folder, mine)
    fence.stop_earlier_changes(folder)
    # The earlier job may have begun to swap its store in since this job last looked.
    swap.recover(location)
    swap.remove_leftover(location)
    in_place = not mine.replaces and proposal.base is None
    if claim.has_published(location, job) or (
        in_place and (claim.holds_store(folder) if found else inventory.contents(folder))
    ):
        commit.release(folder, mine)
        raise TargetConflict(
            f"Another job wrote {location.name} meanwhile.\nRun one job per target."
        )

    wipes = in_place and not mine.ready and found is not None
    earlier = Inventory.found(folder) if wipes else Inventory()
    guarded.put(*(earlier | Inventory.planned(proposal.layout)).record(job))
    for prefix in swap.new_stores(folder):
        # That store is about to change. Without a root, `recover` will not swap it in.
        guarded.delete(swap.root_keys(folder, prefix))
    keep = {claim.KEY, inventory.LISTS, fence.WAITING, job_record.KEY, claim.SCRATCH}
    keep |= {claim.temporary_folder(job), claim.receipts(mine.work), mine.prefix.rstrip("/")}
    guarded.clear_work(keep.__contains__)
    if proposal.base is not None:
        stored = Published.open(folder)
        if stored is None or stored.version != proposal.base:
            raise overtaken(location.name)
        commit.settle(guarded, stored)
    elif wipes:
        guarded.delete(earlier.own_keys(folder))
        for name in inventory.contents(folder):
            folder.prune(name)
    folder.let_write(claim.temporary_folder(job))
    job_record.write(ClaimedFolder(location, job, durable=True), recipe)
    if not claim.change(folder, mine, replace(mine, ready=True, begun=True)):
        guarded.check()
        raise fence.not_kept(folder, claim.KEY)
    # This cancels what another try of this step still has under way.
    fence.stop_earlier_changes(folder)
