"""Opening a pinned source as a staged handle or an AnnData."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import anndata
import numpy as np
import pandas as pd

from beam_io.errors import InvalidArgument
from beam_io.h5ad.read import loading
from beam_io.h5ad.read.choices import Choices
from beam_io.h5ad.read.elements import Elements
from beam_io.h5ad.read.formats import from_file, plain_shape
from beam_io.h5ad.read.indexing import moved, positions
from beam_io.h5ad.sample_sheets import Constants
from beam_io.hdf5.files import File, open_file, peek_file
from beam_io.quiet import quiet
from beam_io.storage.access import Access
from beam_io.storage.source import Source

ORIGIN = "beam_io_origin"
"""The attribute of a loaded AnnData that names its source. Copies and subsets lose it."""
NOTES = "beam_io_notes"
"""The attribute that says what was left out as it was loaded."""
X_FROM = "beam_io_x"
"""The attribute that says which of the file's matrices its X is."""
OPTIONS = "beam_io_options"
"""The attribute that has its opener's options."""
_JOIN = "To add a table's columns, use join(table) or join(table, on=COLUMN), which keep the rows."


@dataclass(frozen=True, eq=False)
class View:
    """A file, and how it is to be read."""

    source: Source
    choices: Choices
    constants: Constants
    options: str
    """The opener's, as in `Input`."""
    taken: tuple[np.ndarray | None, np.ndarray | None] = (None, None)
    """The positions of its cells and of its genes."""
    raw_join: str | None = None
    """What makes the gene names of raw unique."""

    def shape(self, file: File) -> tuple[int, int]:
        """Before any cells or genes are taken."""
        if self.choices == Choices() and (plain := plain_shape(file)):
            return plain
        if file.kind == "hdf5":
            _ = file.hdf5  # A file that does not open is no fault of an element.
        with loading.reading(file.name):
            self.choices.apply(elements := from_file(self.source, file))
            return len(elements.frames["obs"]), len(elements.frames["var"])

    @contextlib.contextmanager
    def open(self, edits: dict[str, pd.DataFrame], take: bool = True) -> Iterator[Elements]:
        """Without `take`, which may have to count values, only the frames are selected."""
        with open_file(self.source) as file, loading.reading(file.name):
            self.choices.apply(elements := from_file(self.source, file))
            if not take:
                elements.matrices, elements.mappings = {}, {}
            elements.take(*self.taken)
            if self.raw_join is not None and "raw/var" in elements.frames:
                elements.frames["raw/var"] = _unique(elements.frame("raw/var"), self.raw_join)
            elements.notes += [
                f"obs[{name!r}] of the files is replaced by the one from samples or from_name."
                for name in self.constants
                if name in elements.frames["obs"].columns
            ]
            elements.constants = {} if "obs" in edits else self.constants
            elements.frames |= edits
            yield elements


Needs = Callable[["StagedAnnData"], bool]
"""Whether a step will read the file of another handle, which may then be fetched ahead."""


class StagedAnnData:
    """An h5ad file that any worker can read, by staging it on its own machine.

    The file is opened on first use. Changes to `obs` and `var` reach the store, and only a frame
    that has changed travels with the handle. `handle[cells, genes]` takes masks, positions, slices
    or names, and gives another handle without reading any matrix.

        def t_cells(key, handle):
            handle.obs["batch"] = key
            return key, handle[handle.obs["cell_type"] == "T"]

    Raises:
        InvalidArgument: A change is one that the handle cannot carry, or an index does not fit.
        UnreadableFile: The file's `obs` or `var` is damaged.
    """

    __iter__ = None

    def __init__(self, view: View, shape: tuple[int, int] | None = None) -> None:
        self._view, self._shape = view, shape
        self._needs: Needs | None = None
        """Left by whatever opened the file, for the opener."""
        self._frames: dict[str, pd.DataFrame] = {}
        self._as_read: dict[str, pd.DataFrame] = {}
        self._checked: dict[str, pd.DataFrame] = {}
        """A copy of each frame that user code has seen, from when it was last checked."""

    @property
    def shape(self) -> tuple[int, int]:
        staged(self)
        assert self._shape is not None
        return self._shape

    @property
    def obs(self) -> pd.DataFrame:
        return self._frame("obs")

    @obs.setter
    def obs(self, frame: pd.DataFrame) -> None:
        self._assign("obs", frame)

    @property
    def var(self) -> pd.DataFrame:
        return self._frame("var")

    @var.setter
    def var(self, frame: pd.DataFrame) -> None:
        self._assign("var", frame)

    @property
    def obs_names(self) -> pd.Index:
        return self.obs.index

    @obs_names.setter
    def obs_names(self, names: Sequence[str]) -> None:
        self.obs = self.obs.set_axis(names)

    @property
    def var_names(self) -> pd.Index:
        return self.var.index

    @var_names.setter
    def var_names(self, names: Sequence[str]) -> None:
        self.var = self.var.set_axis(names)

    def var_names_make_unique(self, join: str = "-") -> None:
        """Numbers repeated gene names as anndata does, and those of raw too."""
        self.var = _unique(self.var, join)
        self._view = replace(self._view, raw_join=join)

    def __getitem__(self, index: object) -> "StagedAnnData":
        axes = index if isinstance(index, tuple) else (index,)
        if len(axes) > 2:
            raise InvalidArgument(f"A handle has cells and genes, but got {len(axes)} indexes.")
        frames, taken, shape = edits(self), list(staged(self).taken), list(self.shape)
        for axis, (name, wanted) in enumerate(zip(("obs", "var"), axes, strict=False)):
            if wanted is ... or (isinstance(wanted, slice) and wanted == slice(None)):
                continue
            what = f"{('cells', 'genes')[axis]} of {self._view.source.name}"
            at = positions(wanted, shape[axis], partial(self._index, name), what)
            before, shape[axis] = taken[axis], len(at)
            taken[axis] = at if before is None else before[at]
            frames |= {name: frames[name].take(at)} if name in frames else {}
        part = StagedAnnData(replace(self._view, taken=(taken[0], taken[1])), (shape[0], shape[1]))
        part._frames = {name: frame.copy() for name, frame in frames.items()}
        return part

    def to_memory(self) -> anndata.AnnData:
        """All that the handle stands for, with any changes to `obs` and `var`."""
        with staged(self).open({n: frame.copy() for n, frame in edits(self).items()}) as elements:
            loaded = elements.to_anndata()
        setattr(loaded, NOTES, elements.notes)
        setattr(loaded, X_FROM, elements.x)
        setattr(loaded, OPTIONS, self._view.options)
        setattr(loaded, ORIGIN, self._view.source.origin)
        return loaded

    def _index(self, name: str) -> pd.Index:
        return self._frame(name).index

    def _frame(self, name: str) -> pd.DataFrame:
        if name not in self._frames:
            with staged(self).open({}, take=False) as elements:
                frame = self._as_read[name] = elements.frame(name)
            self._frames[name], self._checked[name] = frame.copy(), frame
        elif name not in self._checked:
            self._checked[name] = self._frames[name].copy()
        return self._frames[name]

    def _assign(self, name: str, frame: pd.DataFrame) -> None:
        what = f"{name} of {self._view.source.name}"
        if not isinstance(frame, pd.DataFrame):
            raise InvalidArgument(
                f"{what} must be a DataFrame, not a {type(frame).__name__}. "
                f'To keep some columns, index with a list: handle.{name}[["a"]].'
            )
        remedy = "To filter or sort, index the handle itself: handle[cells, genes]."
        if len(frame) != self.shape[name == "var"]:
            raise InvalidArgument(f"{what} was given another length. {remedy}")
        in_place = frame is self._frame(name)
        if moved(frame, self._checked[name], in_place):
            raise InvalidArgument(
                f"{what} was reordered, which would put names on the wrong values. {remedy} {_JOIN}"
            )
        self._frames[name], self._checked[name] = frame, frame.copy()

    def __setattr__(self, name: str, value: object) -> None:
        if name not in ("obs", "var", "obs_names", "var_names") and not name.startswith("_"):
            raise InvalidArgument(
                f"A staged handle carries changes to obs and var, but not to {name}. "
                "Call to_memory() and change the AnnData."
            )
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | {
            "_frames": edits(self),
            "_as_read": {},
            "_checked": {},
            "_needs": None,
        }

    def __repr__(self) -> str:
        shape = f" of shape {self._shape}" if self._shape else ""
        return f"<staged h5ad{shape}: {self._view.source.name}>"


def view_of(handle: StagedAnnData) -> View:
    return handle._view


def staged(handle: StagedAnnData, needs: Needs = lambda _: True) -> View:
    """The handle's view, bound to the bytes of a file that has proved to open."""
    if handle._shape is None:
        view = handle._view
        handle._shape, source = peek_file(view.source, view.shape, whole=True)
        handle._view, handle._needs = replace(view, source=source), needs
    return handle._view


def edits(handle: StagedAnnData) -> dict[str, pd.DataFrame]:
    """The frames that user code has changed."""
    changed = {}
    for name, frame in handle._frames.items():
        before = handle._as_read.get(name)
        if name in handle._checked:
            handle._assign(name, frame)  # It may have been sorted or cut in place.
            if _is_numbered(frame) and (before is None or not _is_numbered(before)):
                raise InvalidArgument(
                    f"{name} of {handle._view.source.name} has row numbers in place of its names, "
                    f"as after merge() or reset_index(). {_JOIN} Make names that are numbers text."
                )
        if before is None or not _identical(frame, before):
            changed[name] = frame
    return changed


def _is_numbered(frame: pd.DataFrame) -> bool:
    return frame.index.dtype.kind == "i" and frame.index.equals(pd.RangeIndex(max(len(frame), 1)))


def _identical(a: pd.DataFrame, b: pd.DataFrame) -> bool:
    try:
        pd.testing.assert_frame_equal(a, b, check_exact=True)
    except AssertionError:
        return False
    return True


def _unique(var: pd.DataFrame, join: str) -> pd.DataFrame:
    if var.index.is_unique:
        return var
    with quiet():
        genes = anndata.AnnData(var=var[[]].rename(index=str))
        genes.var_names_make_unique(join)
    return var.set_axis(genes.var_names)


@dataclass(frozen=True)
class Opener:
    load: bool
    choices: Choices
    constants: Callable[[str], Constants]
    """Gives the columns that a file of that name gets."""
    options: str

    def __call__(
        self, sources: Sequence[Source], access: Access
    ) -> Iterator[StagedAnnData | anndata.AnnData]:
        """A file that an append may skip is fetched only once a later step shows a need for it.

        That step then says which of the others it will need, and those are fetched ahead.
        """
        needs: Needs | None = None
        capped = access.max_concurrency is not None  # Only this step keeps to that limit.
        if self.load or access.cache or capped or not all(s.origin.version for s in sources):
            handles = map(self._handle, access.ready(sources, whole=True))
            yield from map(StagedAnnData.to_memory, handles) if self.load else handles
            return
        rest = iter(sources)
        while needs is None and (source := next(rest, None)):
            yield (handle := self._handle(source))
            needs = handle._needs
        later = [(s, bool(needs and s.remote and needs(self._handle(s)))) for s in rest]
        ready = access.ready([source for source, wanted in later if wanted], whole=True)
        for source, wanted in later:
            yield self._handle(next(ready) if wanted else source)

    def _handle(self, source: Source) -> StagedAnnData:
        return StagedAnnData(View(source, self.choices, self.constants(source.name), self.options))
