"""Evidence that a job's steps are those that made the store.

No hash sees all that a function depends on. So a little of what the store holds is computed again
from files that have not changed, the witnesses, and compared.
"""

import collections
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from beam_io.netcdf.combine.axis import Run
from beam_io.netcdf.combine.existing import ExistingDataset
from beam_io.netcdf.combine.questions import differ_by_rounding
from beam_io.netcdf.combine.update.comparison import ComparisonBuilder
from beam_io.netcdf.combine.update.positions import Holders, Located
from beam_io.netcdf.combine.update.verdicts import Listed
from beam_io.netcdf.description import DatasetDescription

_MOST_WITNESSES = 16


def choose_witnesses(unchanged: Sequence[Listed], holders: Holders, many: bool) -> Iterator[Listed]:
    """For each set of variables the last file that alone holds some step, or with `many` more."""
    kinds = collections.defaultdict(list)
    for one in unchanged:
        kinds[frozenset(v.name for v in one.file.variables if v.role == "data")].append(one)
    for own in kinds.values():
        clear = (one for one in reversed(own) if _has_own_steps(one.located, holders))
        found = list(itertools.islice(clear, None if many else 1))
        yield from found[:: max(-(-len(found) // _MOST_WITNESSES), 1)]


def ask_witness(
    builder: ComparisonBuilder, one: Listed, holders: Holders, existing: ExistingDataset
) -> Iterator[str]:
    """Asks for a sample of each variable. Yields those that plainly are not the store's."""
    file, place = one.file, one.located
    yield from (own.name for own in file.indexes if not _is_on_grid(file, own.name, existing))
    for name in (variable.name for variable in file.variables if variable.role == "data"):
        dims = existing.variables[name].dims if name in existing.variables else ()
        if dim := next((dim for dim in dims if dim in place.positions), None):
            run = _last_run(
                place.positions[dim], holders.count(dim, place.positions[dim], name) == 1
            )
        else:
            # Where `overlap` chose between files, the store may have another file's value.
            run = Run(0, 0, 0) if existing.state.overlap == "error" or not dims else None
        if run and not builder.sample(file, name, place.positions, run):
            yield name


def _has_own_steps(file: Located, holders: Holders) -> bool:
    spans = file.positions.items()
    counts = (holders.count(*span, name) for span in spans for name in file.variables)
    return not file.variables or any((own == 1).any() for own in counts)


def _last_run(positions: np.ndarray, wanted: np.ndarray) -> Run | None:
    if not (own := np.flatnonzero(wanted)).size:
        return None
    breaks = np.flatnonzero((np.diff(own) != 1) | (np.diff(positions[own]) != 1)) + 1
    own = own[breaks[-1] if breaks.size else 0 :]
    return Run(int(own[0]), int(positions[own[0]]), own.size)


def _is_on_grid(file: DatasetDescription, name: str, existing: ExistingDataset) -> bool:
    index, stored = file.index(name), existing.constants.get(name)
    if index is None or stored is None or stored.values is None or not index.steps.shape:
        return True
    own, values = index.steps.array(), stored.values.array()
    same = np.array_equal(own, values, equal_nan=own.dtype.kind == values.dtype.kind == "f")
    return same or differ_by_rounding(values, own)
