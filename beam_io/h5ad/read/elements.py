"""This module gives one form to the elements of an AnnData, whether in memory or in an open
file."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import scipy.sparse

from beam_io.engine.plan import check_loadable
from beam_io.h5ad import row_selection
from beam_io.h5ad.read import extras, loading, tree
from beam_io.h5ad.read.columns import Unsupported
from beam_io.h5ad.read.frames import StoredFrame, Table, is_frame, open_frame
from beam_io.h5ad.read.lazy_elements import check_matrix, encoding, open_matrix
from beam_io.h5ad.rows import Band, Rows
from beam_io.h5ad.sample_sheets import Constants
from beam_io.storage.source import Source
from beam_io.stores.opening import Container

if TYPE_CHECKING:
    import anndata

STACKED, FIXED = ("layers", "obsm", "obsp"), ("uns", "varm", "varp")
"""The mappings whose entries have a row for each cell, and those whose entries do not."""
_AXES = {"X": (0, 1), "layers": (0, 1), "obsp": (0, 0), "varp": (1, 1), "varm": (1, None)}
"""For each kind of element, whether its rows and its columns are cells (0), genes (1) or neither
(None). An element that is not listed has a row for each cell."""


@dataclass(frozen=True, eq=False)
class Symbols:
    """Where the symbols of an input's genes are, if those are not the genes' names."""

    column: str | None
    """The column of var that holds them."""
    values: pd.Index | None = None
    """The symbols themselves, which serve if that column is gone."""
    guessed: bool = False
    """The user did not choose them. They are just the names that `var_index` replaced."""


@dataclass
class Elements:
    """The elements of one AnnData. Each is a loaded value, an HDF5 node or lazy `Rows`, so options
    and indexing can be applied before anything is read."""

    frames: dict[str, Table]
    """The frames obs, var and raw/var, by path."""
    matrices: dict[str, object]
    """The matrices X and raw/X, by path."""
    mappings: dict[str, dict[str, object]]
    """The entries of layers, obsm, obsp, uns, varm, varp and raw/varm."""
    staged: tuple[Source, Container] | None = None
    """The source and its open file, or None for an AnnData in memory."""
    notes: list[str] = field(default_factory=list)
    constants: Constants = field(default_factory=dict)
    """The columns that the sample sheet and `from_name` add to obs."""
    cells: np.ndarray | None = None
    """The rows to take of the frames that are still in the file."""
    x: str | None = None
    """The file's matrix that became X, such as "X" or "raw", if that is known."""
    log1p: bool = False
    """Whether uns had scanpy's mark that X is logged."""
    chosen: dict[str, str] = field(default_factory=dict)
    """The entry that the file took, for each option that listed several."""
    offered: tuple[str, ...] = ()
    """The matrices over genes that the options have left, as `x` spells them."""
    symbols: Symbols | None = None
    kept_genes: np.ndarray | None = None
    """A mask of the file's genes that `keep_genes` has left in var, until `take` applies it to the
    other elements."""
    unfiltered: str = ""
    """A sentence on why `keep_genes` could not be applied, if it could not."""

    @property
    def name(self) -> str:
        return self.staged[0].name if self.staged else "an AnnData"

    @contextlib.contextmanager
    def or_left_out(self, what: str) -> Iterator[None]:
        """Turns `Unsupported` into a note that the element `what` is left out. If the elements come
        from a file, other errors become `UnreadableFile`."""
        as_unreadable = loading.as_unreadable(what, self.name, droppable=True)
        with as_unreadable if self.staged else contextlib.nullcontext():
            try:
                yield
            except Unsupported as reason:
                self.notes.append(f"Left out {what}: {reason}.")

    def stacked(self) -> dict[str, object]:
        """Returns, by path, every element but obs that has a row for each cell."""
        found = dict(self.matrices)
        for slot in STACKED:
            named = extras.children(slot, self.mappings.get(slot, {}), self.notes)
            found |= {f"{slot}/{name}": value for name, value in named.items()}
        return found

    def fixed(self) -> Iterator[tuple[str, object]]:
        """Yields the path and value of every element that has no cell axis."""
        for slot in (*FIXED, "raw/varm"):
            yield from extras.entries(slot, self.mappings.get(slot, {}), self.notes)

    def opened(self, value: object) -> object:
        """Opens an HDF5 node as a `Table` or as lazy `Rows`. Any other value is returned as it
        is."""
        if not isinstance(loading.usable(value), tree.Node):
            return value
        assert self.staged is not None
        if is_frame(value):
            return open_frame(value, self.name, self.notes)
        return open_matrix(*self.staged, value)

    def frame(self, path: str) -> pd.DataFrame:
        """Loads obs, var or raw/var. obs has only the selected cells, and gets the constant
        columns."""
        frame = self._loaded(path, self.frames[path], self.cells if path == "obs" else None)
        for name, one in self.constants.items() if path == "obs" else ():
            frame[name] = one.repeat(len(frame))
        return frame

    def _loaded(self, path: str, frame: Table, rows: np.ndarray | None) -> pd.DataFrame:
        if isinstance(frame, pd.DataFrame):
            return frame
        loaded = frame.load(path, self.name)
        return loaded if rows is None else loaded.take(rows)

    def take(self, cells: np.ndarray | None, genes: np.ndarray | None) -> None:
        """Keeps only these positions of every aligned element, where None keeps a whole axis. As in
        anndata, raw keeps all its genes."""
        if cells is None and genes is None and self.kept_genes is None:
            return
        self.cells, sizes = cells, (len(self.frames["obs"]), len(self.frames["var"]))
        if cells is not None and isinstance(obs := self.frames["obs"], pd.DataFrame):
            self.frames["obs"] = obs.take(cells)
        if genes is not None:
            self.frames["var"] = self.frame("var").take(genes)
            if self.symbols is not None and self.symbols.values is not None:
                self.symbols = replace(self.symbols, values=self.symbols.values[genes])
        if (kept := self.kept_genes) is not None:
            genes = np.flatnonzero(kept)[slice(None) if genes is None else genes]
            sizes, self.kept_genes = (sizes[0], len(kept)), None
        slots = {"": self.matrices} | {s: self.mappings.get(s, {}) for s in (*STACKED, *FIXED[1:])}
        for slot, mapping in slots.items():
            for name in list(mapping):
                axes = _AXES.get(slot or name, (0, None))
                rows, columns = (None if axis is None else (cells, genes)[axis] for axis in axes)
                if rows is not None or columns is not None:
                    value = mapping.pop(name)
                    with self.or_left_out(path := f"{slot}/{name}".lstrip("/")):
                        value = self.opened(value)
                        shape = getattr(value, "shape", ())
                        fitting = zip(axes, shape, strict=False)
                        if any(axis is not None and sizes[axis] != n for axis, n in fitting):
                            raise ValueError(f"its shape {shape} does not fit obs and var")
                        mapping[name] = self._taken(path, value, rows, columns)

    def _taken(
        self, path: str, value: object, rows: np.ndarray | None, columns: np.ndarray | None
    ) -> object:
        """Selects from one element. A frame of obsm that is still in the file is returned whole,
        since `cells` is applied when it is read."""
        if isinstance(value, Rows):
            return row_selection.take(value, rows, columns)
        if isinstance(value, StoredFrame):
            return self._loaded(path, value, rows) if path.startswith("varm") else value
        if isinstance(value, pd.DataFrame):
            return value.take(rows)
        matrix = (scipy.sparse.csr_matrix if scipy.sparse.issparse(value) else np.asarray)(value)
        matrix = matrix if rows is None else matrix[rows]
        return matrix if columns is None else matrix[:, columns]

    def to_anndata(self) -> "anndata.AnnData":
        """Loads all elements, unless the result would be too large for Beam to move."""
        import anndata

        columns = {p: f.columns for p, f in self.frames.items() if isinstance(f, StoredFrame)}
        check_loadable(self.name, sum(map(loading.size, (columns, self.matrices, self.mappings))))
        frames = {path: self.frame(path) for path in self.frames}
        parts: dict[str, object] = {}
        for path, matrix in self.matrices.items():
            with self.or_left_out(path):
                parts[path] = self._read_matrix(matrix)
        for slot, mapping in self.mappings.items():
            parts[slot] = loaded = dict[str, object]()
            for name, value in mapping.items():
                with self.or_left_out(path := f"{slot}/{name}"):
                    loaded[name] = own = self._read(slot, path, value)
                    if isinstance(own, pd.DataFrame) and slot.endswith("m"):
                        loaded[name] = renamed(own, frames[slot.removesuffix("m")].index)
        parts |= frames
        raw = {p.removeprefix("raw/"): parts.pop(p) for p in list(parts) if p.startswith("raw/")}
        return anndata.AnnData(**parts, raw=raw if "X" in raw else None)

    def _read(self, slot: str, path: str, value: object) -> object:
        """Loads one entry of the mapping `slot`."""
        if slot != "uns" and is_frame(value):
            value = self.opened(value)
        if isinstance(value, StoredFrame):
            return self._loaded(path, value, self.cells if slot == "obsm" else None)
        return self._read_matrix(value) if slot in STACKED else loading.read(value)

    def _read_matrix(self, value: object) -> object:
        """Loads a matrix. CSR goes through `Rows`, which inflates twice as fast as anndata."""
        value = check_matrix(loading.usable(value))
        csr = isinstance(value, tree.Group) and encoding(value) == "csr_matrix"
        return loading.read(self.opened(value) if csr else value)


def loaded_matrix(value: object) -> Band:
    """Returns a NumPy array or a CSR matrix, computing a dask array if need be."""
    value = value.compute() if hasattr(value, "compute") else value
    if scipy.sparse.issparse(value):
        return scipy.sparse.csr_matrix(value)
    if not isinstance(value, np.ndarray):
        raise Unsupported(f"it is a {type(value).__name__}")
    return extras.plain(value) if value.dtype.kind in "OSUT" else np.asarray(value)


def renamed(frame: pd.DataFrame, names: pd.Index) -> pd.DataFrame:
    """Gives a frame of obsm or varm the names of its axis. anndata demands that they match, and the
    axis may have been renamed."""
    return frame.set_axis(names.rename(frame.index.name))


def from_anndata(data: "anndata.AnnData", with_x: bool = True) -> Elements:
    """Collects the elements of an AnnData, without copying their values."""
    matrices = {"X": data.X, "raw/X": getattr(data.raw, "X", None)} if with_x else {}
    elements = Elements(
        {"obs": data.obs, "var": data.var},
        {path: matrix for path, matrix in matrices.items() if matrix is not None},
        {slot: _named(getattr(data, slot)) for slot in (*STACKED, *FIXED)},
    )
    elements.log1p = "log1p" in data.uns
    if data.raw is not None:
        elements.frames["raw/var"] = data.raw.var
        elements.mappings["raw/varm"] = dict(data.raw.varm)
    return elements


def _named(mapping: Mapping[str, object]) -> dict[str, object]:
    """Copies a mapping without the key None, under which anndata 0.13 lists X among the layers."""
    return {name: mapping[name] for name in mapping if name is not None}
