"""This module applies the options `x`, `drop` and `var_index` to the elements of a file."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

import h5py
import numpy as np
import pandas as pd

from beam_io.errors import InvalidArgument, SchemaConflict
from beam_io.h5ad.read.elements import FIXED, STACKED, Elements
from beam_io.h5ad.read.frames import StoredFrame, is_frame
from beam_io.h5ad.read.lazy_elements import encoding
from beam_io.text import did_you_mean, listed

_SLOTS = ("X", "obs", "var", "raw", *STACKED, *FIXED)
FORMER_NAME = "former_name"
"""The column of var that keeps the names which `var_index` replaces, if their index had no name."""


@dataclass(frozen=True)
class Choices:
    """The user's choice of which matrix is X, what is left out, and which column names the
    genes."""

    x: str | None = None
    drop: tuple[str, ...] = ()
    var_index: str | None = None

    @classmethod
    def of(cls, x: str | None, drop: str | Iterable[str] | None, var_index: str | None) -> Self:
        """Checks the options as users give them, and brings them to one spelling."""
        x = {"X": None, "raw/X": "raw"}.get(x, x) if isinstance(x, str) else x
        if x not in (None, "raw") and not (str(x).startswith("layers/") and str(x) != "layers/"):
            raise InvalidArgument(f'x={x!r} must be "raw" or "layers/NAME".')
        given = [drop] if isinstance(drop, str) else drop or ()
        paths = {str(path).strip().strip("/") for path in given}
        paths = {"raw" if path == "raw/X" else path for path in paths}
        for path in paths:
            if (slot := path.partition("/")[0]) not in _SLOTS:
                raise InvalidArgument(
                    f"drop names {path!r}, which is no part of an AnnData."
                    f"{did_you_mean(slot, _SLOTS)} Write it like raw, obsm or layers/scaled."
                )
        if not isinstance(var_index, str | None):
            raise InvalidArgument(f"var_index={var_index!r} must name a column of var.")
        return cls(x, tuple(sorted(paths)), var_index)

    def apply(self, elements: Elements) -> None:
        """Changes `elements` in place. It reads nothing from the file but the frames of genes."""
        had = {f"{slot}/{name}" for slot, found in elements.mappings.items() for name in found}
        elements.x, elements.log1p = self.x or "X", "uns/log1p" in had
        if self.x == "raw":
            self._raw_as_x(elements)
        elif self.x is not None:
            layers = elements.mappings.get("layers", {})
            if (name := self.x.removeprefix("layers/")) not in layers:
                raise self._no_matrix(elements)
            elements.matrices["X"] = layers.pop(name)
        # Columns that var_index needs are dropped only once it has them.
        late = {frame + end for frame in ("var", "raw/var") for end in ("", f"/{self.var_index}")}
        late &= set(self.drop) if self.var_index else set()
        unknown = [path for path in self.drop if path not in late and not _drop(elements, path)]
        if self.var_index is not None:
            _rename_genes(elements, self.var_index)
        for path in late:
            _drop(elements, path)
        elements.notes += [
            f"drop names {path!r}, which some or all files do not have."
            for path in unknown
            if path not in had
        ]

    def _no_matrix(self, elements: Elements) -> SchemaConflict:
        """Returns the error for a file that lacks the matrix which `x` names."""
        known = [f"layers/{name}" for name in elements.mappings.get("layers", {})]
        known += ["raw"] * ("raw/X" in elements.matrices)
        return SchemaConflict(
            f"x={self.x!r}, but {elements.name} has no such matrix. Beside X it has: "
            f"{listed(known, 20) or 'none'}.\nChoose another x, or take the file off the list."
        )

    def _raw_as_x(self, elements: Elements) -> None:
        """Makes raw's X and var the main ones. If raw has other genes, whatever was aligned to the
        old var is left out."""
        if "raw/X" not in elements.matrices:
            raise self._no_matrix(elements)
        frames, mappings = elements.frames, elements.mappings
        if not _names(elements, "var").equals(_names(elements, "raw/var")):
            paths = [f"{s}/{name}" for s in ("layers", "varm", "varp") for name in mappings.pop(s)]
            elements.notes += [
                f"Left out {path}, which is aligned to other genes than those of raw."
                for path in paths
                if path not in self.drop and path.partition("/")[0] not in self.drop
            ]
        frames["var"], elements.matrices["X"] = frames["raw/var"], elements.matrices["raw/X"]
        mappings["varm"] = mappings.get("varm", {}) | mappings.get("raw/varm", {})
        _drop(elements, "raw")


def _drop(elements: Elements, path: str) -> bool:
    """Removes the element or column at `path`. Returns False if it names one that is not there."""
    slot = "/".join(path.split("/")[: 2 if path.startswith("raw/") else 1])
    name = path[len(slot) + 1 :]
    if (frame := elements.frames.get(slot)) is not None:
        kept = [column for column in frame.columns if name not in ("", column)]
        if isinstance(frame, StoredFrame):
            elements.frames[slot] = replace(frame, columns={c: frame.columns[c] for c in kept})
        else:
            elements.frames[slot] = frame[kept]
        return not name or name in frame.columns
    if name:
        return _remove(elements.mappings.get(slot, {}), name)
    for parts in (elements.frames, elements.matrices, elements.mappings):
        for key in [key for key in parts if slot in (key, key.partition("/")[0])]:
            del parts[key]
    return True


def _remove(mapping: dict[str, object], path: str) -> bool:
    """Removes the entry at `path` from nested mappings, and returns whether it was there."""
    if path in mapping:
        del mapping[path]
        return True
    name, _, rest = path.partition("/")
    inner = mapping.get(name)
    if isinstance(inner, h5py.Group) and encoding(inner) in ("", "dict") and not is_frame(inner):
        inner = mapping[name] = {key: inner[key] for key in inner}
    return isinstance(inner, dict) and _remove(inner, rest)


def _names(elements: Elements, path: str) -> pd.Index:
    """Returns a frame's index, without reading its columns."""
    if isinstance(frame := elements.frames[path], StoredFrame):
        frame = replace(frame, columns={}).load(path, elements.name)
    return frame.index.astype(object)


def _rename_genes(elements: Elements, column: str) -> None:
    """Makes `column` the index of var and raw/var, and keeps the old names as a column."""
    known = pd.Series(dtype=object)
    for path in [path for path in ("var", "raw/var") if path in elements.frames]:
        frame = elements.frame(path)
        if column == frame.index.name and column not in frame:
            continue
        # raw often has fewer columns than var.
        names = frame[column] if column in frame else known.reindex(frame.index)
        if names.isna().any():
            raise SchemaConflict(
                f"var_index={column!r} gives no name to {listed(frame.index[names.isna()], 3)} in "
                f"{path} of {elements.name}.{did_you_mean(column, set(frame) - {column})} Its "
                f"columns are: {listed(frame.columns, 20) or 'none'}.\n"
                f"Choose a column that names every gene{'' if path == 'var' else ', or drop raw'}."
            )
        known = names[~names.index.duplicated(keep=False)]
        if (former := frame.index.name or FORMER_NAME) not in frame:
            frame = frame.assign(**{former: np.asarray(frame.index, object)})
        elements.frames[path] = frame.set_axis(pd.Index([str(name) for name in names]))
