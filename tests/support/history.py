"""A model of the third law: what a store may hold after a job, given what it held before.

A store is a tuple of rows. A row is one step of one variable, or one cell, as xarray or anndata
reads it from its file. Rows are kept as they were before any function, so a store is right only
if the latest job's function accounts for all of it.
"""

import itertools
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import scipy.sparse

from tests.support import cells, climate

STEPS = 3
"""The length of a new file, and the distance from its start to that of the next one."""
LAYER = 5
"""The layer of an h5ad file is this multiple of its X."""
GENES = [f"g{number}" for number in range(60)]


@dataclass(frozen=True)
class Content:
    """All that decides a file's bytes. Two versions differ in every row."""

    variable: str
    start: int
    steps: int
    version: int


@dataclass(frozen=True)
class Row:
    """Two rows are equal if a reader cannot tell them apart, whichever files they came from."""

    place: tuple
    values: tuple = field(repr=False)
    path: str = field(default="", compare=False)
    content: Content | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Verdict:
    """A job must leave one of `stores`. Unless it is `ordinary`, it may also be refused."""

    stores: list
    ordinary: bool


def files_of(rows):
    return [tuple(file) for _, file in itertools.groupby(rows, lambda row: row.path)]


def paths_of(rows):
    return {row.path for row in rows}


class Maps:
    """netCDF files of daily maps."""

    suffix, variables = ".nc", ("tas",)
    concat_dim, gaps = "time", None

    def dataset(self, content):
        maps = climate.maps(content.start, content.steps, [content.variable])
        return maps + 100 * content.version

    def save(self, content, path):
        climate.save(self.dataset(content), path)

    def read_file(self, path):
        return self._rows(climate.read(path))

    def read_store(self, store):
        return self._rows(climate.stored(store, consolidated=isinstance(store, Path)))

    @staticmethod
    def _rows(dataset):
        grid = climate.maps()
        assert dataset.lat.equals(grid.lat) and dataset.lon.equals(grid.lon)
        times = [str(time)[:10] for time in dataset.indexes.get("time", [""] * dataset.time.size)]
        return tuple(
            Row((name, time), tuple(values.ravel().tolist()))
            for name in sorted(dataset.data_vars)
            for time, values in zip(times, dataset[name].values, strict=True)
            if not np.isnan(values).all()
        )


class Timed(Maps):
    """A time coordinate gives each step its place, and `overlap` decides between files."""

    adds_variables = True

    def judge(self, stored, listed, overwrites, overlap, seen):
        """`seen` holds the contents that the store's earlier jobs were given."""
        fresh = {}
        for row in listed:
            rival = fresh.setdefault(row.place, row)
            if overlap is None and rival != row:
                return Verdict([], False)
            if overlap == "last":
                fresh[row.place] = row
        ordinary = self._is_whole(fresh) and (overlap is not None or len(fresh) == len(listed))

        choices = {place: [row] for place, row in fresh.items()}
        for old in stored:
            new, has_left = fresh.get(old.place), old.path not in paths_of(listed)
            if new is None and has_left:
                choices[old.place] = [old]
            elif new is None or (new != old and not overwrites):
                ordinary = False
            # A departed file's step may also stay if it has won already, or if it is told to win.
            may_stay = new and (new.content in seen or (overlap == "first" and not overwrites))
            if has_left and may_stay and new != old:
                choices[old.place].append(old)

        places = {row.place for row in stored}
        old_names, old_times = ({place[i] for place in places} for i in (0, 1))
        names, times = ({place[i] for place in choices} for i in (0, 1))
        if stored:
            ordinary &= self.takes(old_times, {time for _, time in fresh})
            ordinary &= all(place in places or place[1] not in old_times for place in fresh)
            ordinary &= {name for name, _ in fresh} == old_names
            if names - old_names and not (overwrites and self.adds_variables):
                return Verdict([], False)
        # Only a variable that joins a store may lack steps, and only such as the store has.
        needed = {
            *itertools.product(names, times - old_times),
            *(p for p in places if p[1] in times),
        }
        if not needed <= choices.keys():
            return Verdict([], False)
        return Verdict(list(itertools.product(*map(choices.get, sorted(choices)))), ordinary)

    def takes(self, stored, listed):
        """Whether a store with these times must take files with those."""
        return all(time > max(stored) for time in listed - stored)

    @staticmethod
    def _is_whole(places):
        names, times = map(set, zip(*places, strict=True))
        return len(places) == len(names) * len(times)


class Split(Timed):
    """Each variable has files of its own."""

    variables = ("pr", "tas")


class Filled(Timed):
    """Absent days are stored as missing values. Only a `versioned` store takes them late."""

    gaps = "fill"

    def __init__(self, versioned):
        self.versioned = versioned

    def read_store(self, store):
        rows = super().read_store(store)
        found = climate.stored(store, consolidated=isinstance(store, Path)).time.values
        expected = self._axis({row.place[1] for row in rows})
        assert found.astype("M8[D]").tolist() == expected
        return rows

    def takes(self, stored, listed):
        before, after = self._axis(stored), self._axis(stored | listed)
        return self.versioned or (super().takes(stored, listed) and after[: len(before)] == before)

    @staticmethod
    def _axis(times):
        """The days of a new store, by the rule that the manual gives."""
        days = np.array(sorted(times), "M8[D]")
        if (intervals := np.diff(days)).size < 2:
            return days.tolist()
        whole = np.arange(days[0], days[-1] + (step := intervals.min()), step)
        is_evident = np.mean(intervals == step) >= 0.5 or whole.size <= 2 * days.size
        return (whole if is_evident and np.isin(days, whole).all() else days).tolist()


class Ensemble(Timed):
    """Each member has files of its own. The model takes a member for a variable."""

    variables, adds_variables = ("m1", "m2"), False
    concat_dim = ("member", "time")

    def dataset(self, content):
        maps = super().dataset(content).rename({content.variable: "tas"})
        return (maps + self.variables.index(content.variable) / 2).assign_coords(
            member=content.variable
        )

    @classmethod
    def _rows(cls, dataset):
        tas = dataset.tas if "member" in dataset.dims else dataset.tas.expand_dims("member")
        return super()._rows(tas.to_dataset("member"))


class Untimed(Maps):
    """Nothing but the order of the files' names gives a step its place."""

    def dataset(self, content):
        return super().dataset(content).drop_vars("time")

    def judge(self, stored, listed, overwrites, overlap, seen):
        # A file that has both moved and grown may count as the stored one, or as another.
        stores = [
            self._with_departed(stored, listed, lambda old, new: old == new),
            self._with_departed(stored, listed, lambda old, new: old == new[: len(old)]),
        ]
        contents = [file[0].content for file in files_of(listed)]
        has_copies = len(set(contents)) < len(contents)
        kept = files_of(stores[0])[: len(files_of(stored))]
        return Verdict(stores, kept == files_of(stored) and not has_copies)

    @staticmethod
    def _with_departed(stored, listed, is_same):
        """The listed files in their order, around the stored files that have left the list."""
        waiting, store = files_of(listed), []
        unknown = [file for file in waiting if file[0].path not in paths_of(stored)]
        for old in files_of(stored):
            if old[0].path not in paths_of(listed):
                moved = next((file for file in unknown if is_same(old, file)), None)
                if moved is None:
                    store += old
                    continue
                unknown.remove(moved)
            store += waiting.pop(0)
        return tuple(itertools.chain(store, *waiting))


class Cells:
    """h5ad files. The store keeps the order of its cells, and holds none of them twice."""

    suffix, variables = ".h5ad", ("cells",)

    def save(self, content, path):
        name, rows = f"s{content.start}v{content.version}-", 8 * content.steps
        counts = cells.sample(name, rows, GENES, "dense").X
        matrix = scipy.sparse.csr_matrix(counts)
        data = cells.sample(f"s{content.start}-", rows, GENES, X=matrix)
        data.layers["more"] = matrix * LAYER
        cells.save(data, path)

    def read_file(self, path):
        return self._rows(cells.read(path))

    def read_store(self, store):
        return self._rows(cells.stored(store))

    @staticmethod
    def _rows(data):
        assert list(data.var_names) == GENES
        counts = cells.dense(data.X).tolist()
        return tuple(
            Row((name,), tuple(values)) for name, values in zip(data.obs_names, counts, strict=True)
        )

    def judge(self, stored, listed, overwrites, overlap, seen):
        current = {row: row for row in reversed(listed)}
        kept = [
            current.get(row, row)
            for row in stored
            if row in current or row.path not in paths_of(listed)
        ]
        store = tuple(dict.fromkeys([*kept, *listed]))
        # A file that repeats the names of another's cells may be taken for a reissue of it.
        origins = {(row.content.start, row.content) for row in (*stored, *listed)}
        has_reissues = len(dict(origins)) < len(origins)
        return Verdict([store], not has_reissues and len(current) == len(listed))
