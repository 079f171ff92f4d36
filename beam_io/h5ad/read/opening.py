"""This module opens pinned sources as `StagedAnnData` handles, or loads them as AnnData."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Protocol

import pandas as pd

from beam_io.errors import InvalidArgument, SchemaConflict
from beam_io.h5ad.read.choices import Choices
from beam_io.h5ad.read.indexing import moved, positions
from beam_io.h5ad.read.provenance import Provenance
from beam_io.h5ad.read.selection import Selection, with_unique_names
from beam_io.h5ad.sample_sheets import Constants
from beam_io.storage.access import Access
from beam_io.storage.bad_files import Allowance
from beam_io.storage.source import Origin, Source
from beam_io.stores.opening import peek_container

if TYPE_CHECKING:
    import anndata

_JOIN = "To add a table's columns, use join(table) or join(table, on=COLUMN), which keep the rows."


Needs = Callable[["StagedAnnData"], bool]
"""A function that says whether a later step will read a handle's file."""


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

    def __init__(self, selection: Selection, shape: tuple[int, int] | None = None) -> None:
        self._selection, self._shape = selection, shape
        self._needs: Needs | None = None
        """The test that the first step to open this file leaves behind. `Opener` uses it to choose
        which other files to fetch ahead."""
        self._frames: dict[str, pd.DataFrame] = {}
        self._as_read: dict[str, pd.DataFrame] = {}
        """Each frame as it came from the file, by which `edits` tells whether it has changed."""
        self._checked: dict[str, pd.DataFrame] = {}
        """A copy of each frame that user code has seen, from when it was last checked."""

    @property
    def shape(self) -> tuple[int, int]:
        staged(self)
        assert self._shape is not None
        return self._shape

    @property
    def n_obs(self) -> int:
        return self.shape[0]

    @property
    def n_vars(self) -> int:
        return self.shape[1]

    @property
    def layers(self) -> tuple[str, ...]:
        """The names of the layers that `x` and `drop` have left."""
        paths = (path for path in self._offered() if path.startswith("layers/"))
        return tuple(path.removeprefix("layers/") for path in paths)

    @property
    def has_raw(self) -> bool:
        return "raw" in self._offered()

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
        self.var = with_unique_names(self.var, join)
        self._selection = replace(self._selection, raw_join=join)

    def __getitem__(self, index: object) -> "StagedAnnData":
        axes = index if isinstance(index, tuple) else (index,)
        if len(axes) > 2:
            raise InvalidArgument(f"A handle has cells and genes, but got {len(axes)} indexes.")
        frames, taken, shape = edits(self), list(staged(self).taken), list(self.shape)
        for axis, (name, wanted) in enumerate(zip(("obs", "var"), axes, strict=False)):
            if wanted is ... or (isinstance(wanted, slice) and wanted == slice(None)):
                continue
            what = f"{('cells', 'genes')[axis]} of {self._selection.source.name}"
            at = positions(wanted, shape[axis], partial(self._index, name), what)
            before, shape[axis] = taken[axis], len(at)
            taken[axis] = at if before is None else before[at]
            frames |= {name: frames[name].take(at)} if name in frames else {}
        part = StagedAnnData(
            replace(self._selection, taken=(taken[0], taken[1])), (shape[0], shape[1])
        )
        part._frames = {name: frame.copy() for name, frame in frames.items()}
        return part

    def to_memory(self) -> "anndata.AnnData":
        """Loads all that the handle stands for, with any changes to `obs` and `var`."""
        with staged(self).open({n: frame.copy() for n, frame in edits(self).items()}) as elements:
            if elements.unfiltered:
                raise SchemaConflict(
                    f"{elements.unfiltered}\nOpen this file without keep_genes, or pass its handle "
                    'to the writer with accept=["missing-column"], which keeps all its genes.'
                )
            loaded = elements.to_anndata()
        origin, options = self._selection.source.origin, self._selection.options
        notes, chosen = tuple(elements.notes), tuple(elements.chosen.items())
        symbols = elements.symbols and replace(elements.symbols, values=None)
        Provenance(origin, options, elements.x, notes, chosen, symbols).attach(loaded)
        return loaded

    def _offered(self) -> tuple[str, ...]:
        with staged(self).open({}, take=False) as elements:
            return elements.offered

    def _index(self, name: str) -> pd.Index:
        return self._frame(name).index

    def _frame(self, name: str) -> pd.DataFrame:
        """Returns obs or var, reading it on first use, and keeps a copy to check changes
        against."""
        if name not in self._frames:
            with staged(self).open({}, take=False) as elements:
                frame = self._as_read[name] = elements.frame(name)
            self._frames[name], self._checked[name] = frame.copy(), frame
        elif name not in self._checked:
            self._checked[name] = self._frames[name].copy()
        return self._frames[name]

    def _assign(self, name: str, frame: pd.DataFrame) -> None:
        """Replaces obs or var, unless the new frame's rows no longer line up with the matrices."""
        what = f"{name} of {self._selection.source.name}"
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
        """Keeps only the frames that have changed, since any worker can read the others again."""
        return self.__dict__ | {
            "_frames": edits(self),
            "_as_read": {},
            "_checked": {},
            "_needs": None,
        }

    def __repr__(self) -> str:
        shape = f" of shape {self._shape}" if self._shape else ""
        return f"<staged h5ad{shape}: {self._selection.source.name}>"


def selection_of(handle: StagedAnnData) -> Selection:
    """Returns the handle's selection without opening its file."""
    return handle._selection


def staged(handle: StagedAnnData, needs: Needs = lambda _: True) -> Selection:
    """Stages the handle's file on first use, checks that it opens, and returns the selection, whose
    source is now pinned to those bytes. `needs` is left on the handle for `Opener`."""
    if handle._shape is None:
        selection = handle._selection
        handle._shape, source = peek_container(selection.source, selection.shape, whole=True)
        handle._selection, handle._needs = replace(selection, source=source), needs
    return handle._selection


def edits(handle: StagedAnnData) -> dict[str, pd.DataFrame]:
    """Returns the frames that user code has changed, and refuses changes that lose the rows' order
    or names."""
    changed = {}
    for name, frame in handle._frames.items():
        before = handle._as_read.get(name)
        if name in handle._checked:
            handle._assign(name, frame)  # It may have been sorted or cut in place.
            if _is_numbered(frame) and (before is None or not _is_numbered(before)):
                file = handle._selection.source.name
                raise InvalidArgument(
                    f"{name} of {file} has row numbers in place of its names, "
                    f"as after merge() or reset_index(). {_JOIN} Make names that are numbers text."
                )
        if before is None or not _identical(frame, before):
            changed[name] = frame
    return changed


def _is_numbered(frame: pd.DataFrame) -> bool:
    """Whether the frame's index is just 0, 1, 2 and so on."""
    return frame.index.dtype.kind == "i" and frame.index.equals(pd.RangeIndex(max(len(frame), 1)))


def _identical(a: pd.DataFrame, b: pd.DataFrame) -> bool:
    try:
        pd.testing.assert_frame_equal(a, b, check_exact=True)
    except AssertionError:
        return False
    return True


class Skipping(Protocol):
    """What `Opener` must know of how its pipeline deals with bad files."""

    @property
    def allowance(self) -> Allowance: ...

    def must_try(self, origin: Origin) -> bool:
        """Whether the file's damage must show now, and not in the step that first reads it."""


@dataclass(frozen=True)
class Opener:
    """Turns sources into the values that `OpenH5AD` emits: handles, or with `load` AnnData."""

    load: bool
    choices: Choices
    constants: Callable[[str], Constants]
    """A function from a file's name to the columns that it adds to obs."""
    options: str

    def __call__(
        self, sources: Sequence[Source], access: Access, skipping: Skipping
    ) -> "Iterator[StagedAnnData | anndata.AnnData]":
        """Yields a value for each source, and fetches ahead the files that will be read.

        An append may skip files, so where it can, it yields handles unfetched until a later step
        opens one. That step leaves a `Needs`, which tells which of the remaining files to fetch.
        """

        def handle_for(source: Source) -> StagedAnnData:
            how = self.choices, self.constants(source.name), self.options, skipping.allowance
            return StagedAnnData(Selection(source, *how))

        def must_try(handle: StagedAnnData) -> bool:
            return skipping.must_try(selection_of(handle).source.origin)

        def tried(source: Source) -> StagedAnnData:
            if must_try(handle := handle_for(source)):
                for name in ("obs", "var"):
                    handle._frame(name)
            return handle

        capped = access.max_concurrency is not None  # Only this step keeps to that limit.
        if self.load or access.cache or capped or not all(s.origin.version for s in sources):
            ready = access.ready(sources, whole=True)
            yield from (handle_for(s).to_memory() if self.load else tried(s) for s in ready)
            return
        needs: Needs | None = (
            must_try if any(skipping.must_try(s.origin) for s in sources) else None
        )
        rest = iter(sources)
        while needs is None and (source := next(rest, None)):
            yield (handle := handle_for(source))
            needs = handle._needs
        later = [(s, bool(needs and s.remote and needs(handle_for(s)))) for s in rest]
        ready = access.ready([source for source, wanted in later if wanted], whole=True)
        for source, wanted in later:
            yield tried(next(ready) if wanted else source)
