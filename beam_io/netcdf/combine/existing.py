"""The store that an append or an update continues, and what it demands of the new files."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from beam_io.engine import grid
from beam_io.engine.combiner import Findings
from beam_io.engine.inputs import THE_STORE
from beam_io.engine.layout import ArraySpec
from beam_io.engine.target import REBUILD, ExistingStore
from beam_io.errors import SchemaConflict
from beam_io.manifest.states import DatasetState
from beam_io.netcdf.axis_memory import check_append_fits
from beam_io.netcdf.cf.clocks import as_steps
from beam_io.netcdf.cf.coding import Coding, comparable
from beam_io.netcdf.cf.epochs import misread
from beam_io.netcdf.combine.meanings import check_meanings
from beam_io.netcdf.combine.questions import Fingerprint, Question, fingerprint
from beam_io.netcdf.combine.variants import Variants, check_variants
from beam_io.netcdf.description import DatasetDescription, Options, Variable
from beam_io.text import listed
from beam_io.values import JSON


@dataclass(frozen=True)
class ExistingDataset:
    name: str
    zarr_format: int
    state: DatasetState
    groups: Mapping[str, Mapping[str, JSON]]
    arrays: Mapping[str, ArraySpec]
    """By variable."""
    variables: dict[str, Variable]
    sizes: dict[str, int]
    steps: dict[str, np.ndarray]
    """The coordinates of the concat dimensions."""
    raw_steps: dict[str, np.ndarray]
    """The same as stored, by variable."""
    constants: dict[str, Fingerprint]
    """Of the variables that lack the concat dimension."""

    @classmethod
    def load(
        cls,
        stored: ExistingStore,
        options: Options,
        files: Sequence[DatasetDescription],
    ) -> "ExistingDataset":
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
            own = {key: value for key, value in array.attrs.items() if key not in coding.attrs}
            attrs = tuple((key, json.dumps(value)) for key, value in own.items())
            variables[name] = variable = Variable(name, dims, coding, attrs, saved.role)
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
        if state.epochs == "xarray":
            _refuse_misread_times(stored.name, variables, files)
        named, followers = set(options.concat_dims), set(state.followers)
        if named and named != set(state.concat) and not named & followers:
            raise SchemaConflict(
                f"{stored.name} was joined along {listed(state.concat) or 'no dimension'}, "
                f"not {listed(options.concat_dims)}.\n{REBUILD}"
            )
        return cls(
            stored.name, stored.zarr_format, state, stored.groups, arrays, variables, sizes,
            steps, raw_steps, constants,
        )  # fmt: skip

    def growing_in(self, variables: Iterable[Variable]) -> frozenset[str]:
        """The names of those that are data variables along a concat dimension in the store."""
        axes, stored = set(self.state.axes), (self.variables.get(v.name) for v in variables)
        return frozenset(v.name for v in stored if v and v.role == "data" and axes & set(v.dims))

    def as_file(self) -> DatasetDescription:
        root = tuple((key, json.dumps(value)) for key, value in self.groups[""].items())
        return DatasetDescription(THE_STORE, (), (), (), root)

    def concat_for(self, files: Sequence[DatasetDescription]) -> tuple[list[str], list[str]]:
        concat = list(self.state.concat)
        keyed = {dim for file in files for dim, _ in file.input.positions}
        if len(concat) != 1 or not keyed <= set(concat):
            raise SchemaConflict(
                f"An append or update extends one dimension, but {self.name} and the new files "
                f"are joined along {listed(sorted({*concat, *keyed})) or 'none'}.\n"
                'Rebuild the store from all its files, with if_exists="replace". It will take '
                "appends only if it has a single concat_dim."
            )
        return concat, list(self.state.followers)

    def check(
        self,
        variables: Mapping[str, Variants],
        sizes: Mapping[str, int],
        files: Sequence[DatasetDescription],
        growing: Sequence[str],
        findings: Findings,
    ) -> None:
        """The store takes part in the usual checks as one more file."""
        names = listed(file.input.name for file in files)
        for dim, size in sizes.items():
            if self.sizes.get(dim, size) != size:
                findings.conflict(
                    f"The dimension {dim!r} has the size {self.sizes[dim]} in the store "
                    f"but {size} in {names}.",
                    REBUILD,
                )
        store = self.as_file()
        for name, held in variables.items():
            where = listed(files[i].input.name for i in held.holders)
            if name not in self.variables:
                findings.conflict(
                    f"{name!r} is in {where} but not in the store.",
                    'Rebuild the store from all its files, with if_exists="replace" and '
                    f'missing="fill", or {held.drop_it}.',
                )
                continue
            variants = {self.variables[name]: (len(files),)} | held.variants
            both = Variants(name, variants, (*held.holders, len(files)), in_store=True)
            check_variants(both, [*files, store], growing, findings)
            check_meanings(both, [*files, store], growing, findings)
            if not set(held.dims) <= set(self.variables[name].dims):
                findings.conflict(
                    f"{name!r} has a dimension in {where} that it lacks in the store.", REBUILD
                )


def _refuse_misread_times(
    store: str, variables: Mapping[str, Variable], files: Sequence[DatasetDescription]
) -> None:
    """For a store whose times follow xarray's reading of the files' epochs.

    Where it has the files' units, they tell. Where it has its own, only files like them can.
    """
    suspects = {v.name: f.input.name for f in files for v in f.variables if v.misread}
    for name, variable in variables.items():
        units = str(variable.coding.attrs.get("units", variable.attr("units")))
        if variable.is_time and misread(units, variable.coding.calendar):
            why = f"has the units {units!r}, whose epoch xarray misreads"
        elif name in suspects and units.endswith(" since 1970-01-01"):
            why = f"was converted by a release that misread epochs like that of {suspects[name]}"
        else:
            continue
        raise SchemaConflict(f"The times in {store} cannot be trusted: {name!r} {why}.\n{REBUILD}")
