"""The store that an append continues."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from beam_io.errors import SchemaConflict
from beam_io.planning.h5ad.columns import REBUILD
from beam_io.planning.h5ad.description import Column, Frame, Matrix, Options
from beam_io.planning.layout import ArraySpec, Stored
from beam_io.planning.values import Values

KEPT_OPTIONS = ("label", "index_unique", "qc")


@dataclass(frozen=True)
class Base:
    state: Mapping[str, Any]
    arrays: Mapping[str, ArraySpec]
    groups: Mapping[str, Mapping[str, Any]]
    genes: dict[str, Values]
    frames: dict[str, Frame]
    matrices: dict[str, Matrix]
    gene_totals: np.ndarray | None

    @classmethod
    def load(cls, stored: Stored) -> "Base":
        state = stored.state

        def column(frame: str, saved: Mapping[str, Any]) -> Column:
            path = f"{frame}/{saved['name']}/categories"
            categories = (
                Values.of(stored.read(path), compress=True) if path in stored.arrays else None
            )
            return Column(
                saved["name"], saved["dtype"], categories, saved["ordered"], saved["masked"]
            )

        genes = {
            path: Values.of(stored.read(f"{path}/{stored.groups[path]['_index']}"), compress=True)
            for path in ("var", "raw/var")
            if path in stored.groups
        }
        frames = {
            path: Frame(
                path, stored.groups[path]["_index"], tuple(column(path, c) for c in columns)
            )
            for path, columns in state["frames"].items()
        }
        matrices = {
            path: Matrix(path, saved["sparse"], saved["dtype"], tuple(saved["tail"]))
            for path, saved in state["matrices"].items()
        }
        totals = None
        if state["qc"]:
            totals = np.stack(
                [stored.read("var/n_cells_by_counts"), stored.read("var/total_counts")]
            )
        return cls(state, stored.arrays, stored.groups, genes, frames, matrices, totals)

    @property
    def rows(self) -> int:
        return self.state["rows"]

    def entries(self, path: str) -> int:
        return self.arrays[f"{path}/data"].shape[0] if f"{path}/data" in self.arrays else 0

    def options(self, given: Options) -> Options:
        """Options that shape every row carry over from the store, and may not contradict it."""
        for name in KEPT_OPTIONS:
            if (value := getattr(given, name)) not in (None, False, self.state[name]):
                raise SchemaConflict(
                    f"The store has {name}={self.state[name]!r}, not {value!r}.\n{REBUILD}"
                )
        sharded = self.state["sharded"]
        return replace(given, sharded=sharded, **{name: self.state[name] for name in KEPT_OPTIONS})
