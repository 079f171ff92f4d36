"""Opening a pinned source as a staged handle or an AnnData."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import anndata
import numpy as np
import pandas as pd

from beam_io.h5ad.read import loading
from beam_io.h5ad.read.choices import Choices
from beam_io.h5ad.read.elements import Elements
from beam_io.h5ad.read.formats import from_file, plain_shape
from beam_io.h5ad.sample_sheets import Constants
from beam_io.hdf5.files import File, open_file
from beam_io.quiet import quiet
from beam_io.storage.source import Source


@dataclass(frozen=True, eq=False)
class Selection:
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
                elements.frames["raw/var"] = with_unique_names(
                    elements.frame("raw/var"), self.raw_join
                )
            elements.notes += [
                f"obs[{name!r}] of the files is replaced by the one from samples or from_name."
                for name in self.constants
                if name in elements.frames["obs"].columns
            ]
            elements.constants = {} if "obs" in edits else self.constants
            elements.frames |= edits
            yield elements


def with_unique_names(var: pd.DataFrame, join: str) -> pd.DataFrame:
    if var.index.is_unique:
        return var
    with quiet():
        genes = anndata.AnnData(var=var[[]].rename(index=str))
        genes.var_names_make_unique(join)
    return var.set_axis(genes.var_names)
