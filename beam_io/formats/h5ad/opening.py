"""Opening a pinned source as a staged handle or an AnnData."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import anndata
import h5py
import pandas as pd

from beam_io.errors import BeamIOError, InvalidArgument, UnreadableFile
from beam_io.formats import hdf5, sniffing
from beam_io.formats.memory import check_loadable
from beam_io.formats.sniffing import File
from beam_io.planning.values import as_text, item_bytes
from beam_io.storage.source import Source

ORIGIN = "beam_io_origin"
"""The attribute of a loaded AnnData that names its source. Copies and subsets lose it."""


class StagedAnnData:
    """An h5ad file that any worker can read, by staging it on its own machine.

    `obs` and `var` are read on first use. Changes to them reach the store, and only a frame that
    has changed travels with the handle.
    """

    def __init__(self, source: Source, shape: tuple[int, int]) -> None:
        self._source, self._shape = source, shape
        self._frames: dict[str, pd.DataFrame] = {}
        self._as_read: dict[str, pd.DataFrame] = {}

    @property
    def shape(self) -> tuple[int, int]:
        return self._shape

    @property
    def obs(self) -> pd.DataFrame:
        return self._frame("obs")

    @obs.setter
    def obs(self, frame: pd.DataFrame) -> None:
        self._frames["obs"] = frame

    @property
    def var(self) -> pd.DataFrame:
        return self._frame("var")

    @var.setter
    def var(self, frame: pd.DataFrame) -> None:
        self._frames["var"] = frame

    def to_memory(self) -> anndata.AnnData:
        """The whole file, with any changes to `obs` and `var`."""
        with sniffing.opened(self._source) as file, reading(file):
            check_loadable(file.name, _loaded_size(file.hdf5))
            loaded = anndata.read_h5ad(file.path)
        for name, frame in edits(self).items():
            setattr(loaded, name, frame.copy())
        setattr(loaded, ORIGIN, self._source.origin)
        return loaded

    def _frame(self, name: str) -> pd.DataFrame:
        if name not in self._frames:
            with sniffing.opened(self._source) as file, reading(file):
                if is_legacy(file):
                    with legacy_annotations(file) as backed:
                        self._as_read[name] = getattr(backed, name)
                else:
                    self._as_read[name] = anndata.io.read_elem(file.hdf5[name])
            self._frames[name] = self._as_read[name].copy()
        return self._frames[name]

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in ("obs", "var") and not name.startswith("_"):
            raise InvalidArgument(
                f"A staged handle carries changes to obs and var, but not to {name}. "
                "Call to_memory() and change the AnnData."
            )
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_frames": edits(self), "_as_read": {}}

    def __repr__(self) -> str:
        return f"<staged h5ad of shape {self.shape}: {self._source.name}>"


def source_of(handle: StagedAnnData) -> Source:
    return handle._source


def edits(handle: StagedAnnData) -> dict[str, pd.DataFrame]:
    """The frames that user code has changed."""
    changed = {}
    for name, frame in handle._frames.items():
        if len(frame) != handle.shape[name == "var"]:
            raise InvalidArgument(
                f"{name} of {handle._source.name} was given another length. "
                "To filter cells or genes, call to_memory() and subset the AnnData."
            )
        before = handle._as_read.get(name)
        if before is None or not _identical(frame, before):
            changed[name] = frame
    return changed


def _identical(a: pd.DataFrame, b: pd.DataFrame) -> bool:
    try:
        pd.testing.assert_frame_equal(a, b, check_exact=True)
    except AssertionError:
        return False
    return True


def open_h5ad(source: Source, load: bool) -> StagedAnnData | anndata.AnnData:
    shape, source = sniffing.peek(source, _shape, whole=True)
    handle = StagedAnnData(source, shape)
    return handle.to_memory() if load else handle


def _shape(file: File) -> tuple[int, int]:
    if file.kind != "hdf5" or not {"obs", "var"} <= file.hdf5.keys():
        raise UnreadableFile(
            f"{file.name} is not an h5ad file: it has no obs and var.\n"
            "Take it off the list. For netCDF, use OpenNetCDF or beam-io netcdf."
        )
    return _length(file.hdf5["obs"]), _length(file.hdf5["var"])


def _length(node: Any) -> int:
    if "_index" in node.attrs:
        node = node[as_text(node.attrs["_index"])]
    return len(
        node if isinstance(node, h5py.Dataset) else node["codes" if "codes" in node else "values"]
    )


def _loaded_size(root: h5py.Group) -> int:
    sizes = []

    def visit(_: str, node: Any) -> None:
        if isinstance(node, h5py.Dataset):
            sizes.append((node.size or 0) * item_bytes(node.dtype))

    root.visititems(visit)
    return sum(sizes)


def is_legacy(file: File) -> bool:
    """Before 0.7, anndata kept a data frame as one array of records."""
    return isinstance(file.hdf5["obs"], h5py.Dataset)


@contextlib.contextmanager
def legacy_annotations(file: File) -> Iterator[anndata.AnnData]:
    """All but X and raw.X, as anndata upgrades it."""
    backed = anndata.read_h5ad(file.path, backed="r")
    try:
        yield backed
    finally:
        backed.file.close()


@contextlib.contextmanager
def reading(file: File) -> Iterator[None]:
    """For calls into anndata, which warns about every old format that it reads."""
    hdf5.load_filter_plugins()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except (BeamIOError, OSError):
        raise
    except Exception as error:
        raise UnreadableFile(
            f"anndata cannot read {file.name} ({type(error).__name__}: {error}).\n"
            "Write the file again, or take it off the list."
        ) from None
