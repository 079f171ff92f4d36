"""The store that an append continues, and what it demands of the new files."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from beam_io.errors import SchemaConflict
from beam_io.planning import grid
from beam_io.planning.inputs import THE_STORE
from beam_io.planning.layout import ArraySpec, Findings, Stored
from beam_io.planning.netcdf.attributes import merge_attrs
from beam_io.planning.netcdf.coding import Coding
from beam_io.planning.netcdf.description import Description, Options, Variable
from beam_io.planning.netcdf.fingerprints import Fingerprint, Question, comparable, fingerprint
from beam_io.planning.netcdf.holdings import Holding, check_holding
from beam_io.text import listed

REBUILD = 'An append cannot change that. Rebuild the store with if_exists="replace".'


@dataclass(frozen=True)
class Base:
    name: str
    zarr_format: int
    state: Mapping[str, Any]
    groups: Mapping[str, Mapping[str, Any]]
    arrays: Mapping[str, ArraySpec]
    """By variable."""
    variables: list[Variable]
    sizes: dict[str, int]
    steps: dict[str, np.ndarray]
    """The coordinates of the concat dimensions."""
    raw_steps: dict[str, np.ndarray]
    """The same as stored, by variable."""
    constants: dict[str, Fingerprint]
    """Of the variables that lack the concat dimension."""

    @classmethod
    def load(cls, stored: Stored, options: Options) -> "Base":
        state = stored.state
        arrays = {name: stored.arrays[v["path"]] for name, v in state["variables"].items()}
        sizes: dict[str, int] = {}
        steps: dict[str, np.ndarray] = {}
        variables, raw_steps, constants = [], {}, {}
        for name, saved in state["variables"].items():
            array, dims = arrays[name], tuple(saved["dims"])
            coding = Coding.from_json(saved["coding"])
            own = {key: value for key, value in array.attrs.items() if key not in coding.attrs}
            attrs = tuple((key, json.dumps(value)) for key, value in own.items())
            variables.append(variable := Variable(name, dims, coding, attrs, saved["role"]))
            sizes |= dict(zip(dims, array.shape, strict=True))
            grows = any(dim in state["axes"] for dim in dims)
            if grows and variable.is_index:
                raw_steps[name] = stored.read(array.path)
                steps.setdefault(dims[0], comparable(coding.decode(raw_steps[name]), coding))
            elif not grows and state["axes"]:
                values, asked = coding.decode(stored.read(array.path)), Question(grid=True)
                constants[name] = fingerprint(
                    name, dims, grid.whole(array.shape), values, coding, asked
                )
        if options.concat_dims and set(options.concat_dims) != set(state["concat"]):
            raise SchemaConflict(
                f"{stored.name} was joined along {listed(state['concat']) or 'no dimension'}, "
                f"not {listed(options.concat_dims)}.\n{REBUILD}"
            )
        return cls(
            stored.name, stored.zarr_format, state, stored.groups, arrays, variables, sizes,
            steps, raw_steps, constants,
        )  # fmt: skip

    @property
    def dims(self) -> dict[str, tuple[str, ...]]:
        return {variable.name: variable.dims for variable in self.variables}

    @property
    def codings(self) -> dict[str, Coding]:
        return {variable.name: variable.coding for variable in self.variables}

    def concat_for(self, files: Sequence[Description]) -> list[str]:
        concat = list(self.state["concat"])
        keyed = {dim for file in files for dim, _ in file.input.positions}
        if len(concat) != 1 or not keyed <= set(concat):
            raise SchemaConflict(
                f"An append extends one dimension, but {self.name} and the new files are joined "
                f"along {listed(sorted({*concat, *keyed})) or 'none'}.\n"
                'Rebuild the store with if_exists="replace", and a single concat_dim.'
            )
        return concat

    def check(
        self,
        holdings: Mapping[str, Holding],
        sizes: Mapping[str, int],
        files: Sequence[Description],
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
        store = Description(THE_STORE, (), (), ())
        known = {variable.name: variable for variable in self.variables}
        for name, holding in holdings.items():
            where = listed(files[i].input.name for i in holding.holders)
            if name not in known:
                findings.conflict(
                    f"{name!r} is in {where} but not in the store.",
                    f"Rebuild the store, or {holding.drop_it}.",
                )
                continue
            variants = {known[name]: [len(files)]} | holding.variants
            both = Holding(name, variants, (*holding.holders, len(files)))
            check_holding(both, [*files, store], self.state["concat"], findings)
            if differing := merge_attrs(variant.attrs for variant in variants)[1]:
                findings.note(
                    f"{name!r} keeps the store's {listed(differing)}, which the new files give "
                    "otherwise."
                )
            if not set(holding.dims) <= set(known[name].dims):
                findings.conflict(
                    f"{name!r} has a dimension in {where} that it lacks in the store.", REBUILD
                )
