"""Evidence that a job's steps are those that made the store.

No hash sees all that a function depends on. So a little of what the store holds is computed again
from files that have not changed, the witnesses, and compared.
"""

import collections
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from beam_io.manifest.sources import contradictions
from beam_io.netcdf.combine.axis import Run
from beam_io.netcdf.combine.existing import ExistingDataset
from beam_io.netcdf.combine.questions import differ_by_rounding
from beam_io.netcdf.combine.update.comparison import ComparisonBuilder
from beam_io.netcdf.combine.update.matches import ListedFile, Matches
from beam_io.netcdf.combine.update.positions import StepCounts
from beam_io.netcdf.description import Index

_MOST_WITNESSES = 16


def with_witnesses(
    files: Sequence[ListedFile], matches: Matches, builder: ComparisonBuilder, is_other_method: bool
) -> list[ListedFile]:
    """Chooses witnesses among the files, and asks for samples of their values.

    If the records say that the job reads or computes otherwise, there are more of them, and they
    are compared in full: an edit may change just one corner of the grid.
    """

    def is_candidate(one: ListedFile) -> bool:
        if one.source is None or one.compared or not one.holding.is_placed:
            return False
        record = matches.known.records[one.source]
        # A view covers all that is loaded or only selected, so such a file needs no sample.
        unseen = not record.view or any(v.workspace for v in one.description.variables)
        return is_other_method or (unseen and not any(contradictions(record, one.input.record())))

    chosen = _choose(filter(is_candidate, files), matches.stored_steps, many=is_other_method)
    asked = {one: _ask_for_samples(one, matches, builder, is_other_method) for one in chosen}
    return [
        replace(one, is_witness=True, unreproduced=asked[one]) if one in asked else one
        for one in files
    ]


def _choose(candidates: Iterable[ListedFile], held: StepCounts, many: bool) -> Iterator[ListedFile]:
    """Yields for each set of variables the last file that alone holds some step, or `many` such."""
    by_variables = collections.defaultdict(list)
    for one in candidates:
        names = frozenset(v.name for v in one.description.variables if v.role == "data")
        by_variables[names].append(one)
    for files in by_variables.values():
        usable = (one for one in reversed(files) if held.has_step_only_of(one.holding))
        found = list(itertools.islice(usable, None if many else 1))
        yield from found[:: max(-(-len(found) // _MOST_WITNESSES), 1)]


def _ask_for_samples(
    one: ListedFile, matches: Matches, builder: ComparisonBuilder, in_full: bool
) -> list[str]:
    """Asks for a sample of each data variable. Returns the variables that need none to differ."""
    file, place, existing = one.description, one.holding, matches.existing
    differing = [index.name for index in file.indexes if not _is_on_grid(index, existing)]
    for name in (variable.name for variable in file.variables if variable.role == "data"):
        dims = existing.variables[name].dims if name in existing.variables else ()
        if dim := place.dim_among(dims):
            positions = place.positions[dim]
            holders = matches.stored_steps.count(dim, positions, name, place.slot)
            run = _last_run(positions, holders == 1)
        else:
            # Where `overlap` chose between files, the store may have another file's value.
            run = Run(0, 0, 0) if existing.state.overlap == "error" or not dims else None
        if run and not builder.compare_sample(file, name, place.positions, run, in_full):
            differing.append(name)
    return differing


def _last_run(positions: np.ndarray, wanted: np.ndarray) -> Run | None:
    """Finds the last stretch of `wanted` steps that is unbroken in the file and in the store."""
    if not (own := np.flatnonzero(wanted)).size:
        return None
    breaks = np.flatnonzero((np.diff(own) != 1) | (np.diff(positions[own]) != 1)) + 1
    own = own[breaks[-1] if breaks.size else 0 :]
    return Run(int(own[0]), int(positions[own[0]]), own.size)


def _is_on_grid(index: Index, existing: ExistingDataset) -> bool:
    """Whether a file's index is the store's, up to rounding. One that grows always passes."""
    stored = existing.constants.get(index.name)
    if stored is None or stored.values is None or not index.steps.shape:
        return True
    own, values = index.steps.array(), stored.values.array()
    same = np.array_equal(own, values, equal_nan=own.dtype.kind == values.dtype.kind == "f")
    return same or differ_by_rounding(values, own)
