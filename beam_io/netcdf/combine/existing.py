"""The store that an append or an update continues, in the terms in which files are described."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from beam_io.engine import grid
from beam_io.engine.inputs import THE_STORE
from beam_io.engine.layout import ArraySpec
from beam_io.engine.lazy_arrays import InMemory, LazyArray
from beam_io.engine.target import REBUILD, ExistingStore
from beam_io.errors import SchemaConflict
from beam_io.manifest.states import DatasetState
from beam_io.netcdf.axis_memory import check_append_fits
from beam_io.netcdf.cf.clocks import as_steps
from beam_io.netcdf.cf.coding import Coding, comparable
from beam_io.netcdf.combine.forecasts import are_grib
from beam_io.netcdf.combine.questions import Fingerprint, Question, fingerprint
from beam_io.netcdf.description import DatasetDescription, Variable, as_attrs, base_name
from beam_io.text import listed
from beam_io.values import JSON


@dataclass(frozen=True)
class ExistingDataset:
    """A store's metadata, with the values of its indexes and of its static variables."""

    name: str
    zarr_format: int
    state: DatasetState
    groups: Mapping[str, Mapping[str, JSON]]
    arrays: Mapping[str, ArraySpec]
    """The Zarr array of each variable."""
    variables: dict[str, Variable]
    sizes: dict[str, int]
    steps: dict[str, np.ndarray]
    """The decoded coordinate, or else the times, along each concat dimension."""
    raw_steps: dict[str, np.ndarray]
    """The stored numbers of each concat dimension's coordinate, by the variable's name."""
    constants: dict[str, Fingerprint]
    """The digests and values of the variables that lack the concat dimension."""
    values: Mapping[str, LazyArray]
    """The stored numbers of the variables that a job may have to read, or write again."""
    is_versioned: bool
    """Whether a job may rewrite stored chunks, since readers keep the old ones until it commits."""

    @classmethod
    def load(cls, stored: ExistingStore, files: Sequence[DatasetDescription]) -> "ExistingDataset":
        """Reads the store. The `files` say which other variables may hold its times."""
        state = stored.state
        assert isinstance(state, DatasetState)
        arrays = {name: stored.arrays[v.path] for name, v in state.variables.items()}
        sizes: dict[str, int] = {}
        steps: dict[str, np.ndarray] = {}
        clocks = {clock.name for file in files for clock in file.clocks}
        read = [array for name, array in arrays.items() if name in {*state.axes, *clocks}]
        check_append_fits(stored.name, sum(math.prod(array.shape) for array in read), files)
        variables, raw_steps, constants = {}, {}, {}
        for name, saved in state.variables.items():
            array, dims = arrays[name], saved.dims
            coding = Coding.from_json(saved.coding)
            if coding.kind == "time" and coding.dtype == "<f8":
                # Floats from another epoch seldom decode to the very same nanosecond.
                coding = replace(coding, lossy=True)
            if coding.dtype == "<f4" and "GRIB_paramId" in array.attrs and are_grib(files):
                # GRIB files choose their precision message by message.
                coding = replace(coding, lossy=True)
            own = {key: value for key, value in array.attrs.items() if key not in coding.attrs}
            before = tuple(state.before_steps.get(name, {}).items())
            variable = Variable(name, dims, coding, as_attrs(own), saved.role, left_out=before)
            variables[name] = variable
            sizes |= dict(zip(dims, array.shape, strict=True))
            grows = any(dim in state.axes for dim in dims)
            if grows and variable.is_index:
                raw_steps[name] = stored.read(array.path)
                steps.setdefault(dims[0], comparable(coding.decode(raw_steps[name]), coding))
            elif grows and name in clocks and len(dims) == 1:
                times = as_steps(variable, coding.decode(stored.read(array.path)))
                if times is not None:
                    steps.setdefault(dims[0], times)
            elif not grows and state.axes:
                values, asked = coding.decode(stored.read(array.path)), Question(grid=True)
                constants[name] = fingerprint(
                    name, dims, grid.whole(array.shape), values, coding, asked
                )
        lazy = {
            name: InMemory.of(raw_steps[name]) if name in raw_steps else stored.lazy(array.path)
            for name, array in arrays.items()
            if name not in constants and (stored.is_versioned or variables[name].role != "data")
        }
        return cls(
            stored.name, stored.zarr_format, state, stored.groups, arrays, variables, sizes,
            steps, raw_steps, constants, lazy, stored.is_versioned,
        )  # fmt: skip

    @property
    def outer_dims(self) -> list[str]:
        """The concat dimensions, with their namesakes in groups, along which it cannot grow."""
        return [dim for dim in self.state.axes if base_name(dim) in self.state.concat[:-1]]

    @property
    def inner_dims(self) -> list[str]:
        """The dimensions along which it grows."""
        return [dim for dim in self.state.axes if base_name(dim) not in self.state.concat[:-1]]

    def lacks_data_of(self, file: DatasetDescription) -> bool:
        """Whether the file has a data variable that the store has not."""
        return any(v.role == "data" and v.name not in self.variables for v in file.variables)

    def check_concat_dims(self, asked: Sequence[str]) -> None:
        """Refuses a `concat_dim` option that names other dimensions than the store grows along."""
        named, state = set(asked), self.state
        if named and named != set(state.concat) and named.isdisjoint(state.followers):
            raise SchemaConflict(
                f"{self.name} was joined along {listed(state.concat) or 'no dimension'}, "
                f"not {listed(asked)}.\n{REBUILD}"
            )

    def growing_in(self, variables: Iterable[Variable]) -> frozenset[str]:
        """Names those of the variables that are data along a concat dimension in the store."""
        axes, stored = set(self.state.axes), (self.variables.get(v.name) for v in variables)
        return frozenset(v.name for v in stored if v and v.role == "data" and axes & set(v.dims))

    def as_file(self) -> DatasetDescription:
        """Describes the store as one more file, without indexes."""
        groups = {path: as_attrs(attrs) for path, attrs in self.groups.items()}
        sizes, variables = tuple(self.sizes.items()), tuple(self.variables.values())
        root = groups.pop("")
        return DatasetDescription(THE_STORE, sizes, variables, (), root, tuple(groups.items()))

    def concat_for(self, files: Sequence[DatasetDescription]) -> tuple[list[str], list[str]]:
        """Returns the store's concat dimensions and followers, if the files can extend it."""
        concat = list(self.state.concat)
        keyed = {dim for file in files for dim, _ in file.input.positions}
        if not concat or not keyed <= set(concat):
            raise SchemaConflict(
                f"{self.name} was joined along {listed(concat) or 'no dimension'}, so it cannot "
                f"grow{f' along {listed(sorted(keyed - set(concat)))}' if keyed else ''}.\n"
                'Rebuild the store from all its files, with if_exists="replace" (--if-exists '
                "replace). A climatology, or a statistic of a whole axis, needs no more. Files "
                "that are to follow each other need a concat_dim too."
            )
        return concat, list(self.state.followers)
