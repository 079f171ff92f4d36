"""This module records what a handle takes from its file, and opens the file accordingly."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from beam_io.h5ad.read import loading
from beam_io.h5ad.read.choices import Choices
from beam_io.h5ad.read.elements import Elements
from beam_io.h5ad.read.formats import from_file, plain_shape, recognised_root
from beam_io.h5ad.sample_sheets import Constants
from beam_io.quiet import quiet
from beam_io.storage.bad_files import Allowance
from beam_io.storage.source import Source
from beam_io.stores.opening import Container, open_container


@dataclass(frozen=True, eq=False)
class Selection:
    """A source, with the options and the indexing to apply whenever it is opened."""

    source: Source
    choices: Choices
    constants: Constants
    options: str
    """The options of `OpenH5AD`, as in `Input.options`."""
    allowance: Allowance = field(default_factory=Allowance)
    """What its opener may leave out, should the file prove to be unreadable."""
    taken: tuple[np.ndarray | None, np.ndarray | None] = (None, None)
    """The positions of the selected cells and of the selected genes. None stands for all."""
    raw_join: str | None = None
    """The separator with which repeated gene names in raw are numbered, if they are to be."""

    def shape(self, file: Container) -> tuple[int, int]:
        """Returns the file's number of cells and genes, before any are selected."""
        root = recognised_root(file)  # A file that does not open is no fault of an element.
        as_stored = self.choices.x is None and self.choices.keep_genes is None
        if as_stored and (plain := plain_shape(root)):
            return plain
        with loading.reading(file.name):
            unnamed = replace(self.choices, var_index=None, gene_symbols=None)
            unnamed.apply(elements := from_file(self.source, file))
            return len(elements.frames["obs"]), len(elements.frames["var"])

    @contextlib.contextmanager
    def open(self, edits: dict[str, pd.DataFrame], take: bool = True) -> Iterator[Elements]:
        """Opens the file and yields its selected elements, with `edits` in place of those frames.

        With `take=False` only the frames are kept, since selecting from a matrix may read it.
        """
        with open_container(self.source) as file, loading.reading(file.name):
            self.choices.apply(elements := from_file(self.source, file))
            if not take:
                elements.matrices, elements.mappings = {}, {}
            elements.take(*self.taken)
            if self.raw_join is not None and "raw/var" in elements.frames:
                var = elements.frame("raw/var")
                elements.frames["raw/var"] = with_unique_names(var, self.raw_join)
            elements.notes += [
                f"obs[{name!r}] of the files is replaced by the one from samples or from_name."
                for name in self.constants
                if name in elements.frames["obs"].columns
            ]
            elements.constants = {} if "obs" in edits else self.constants
            elements.frames |= edits
            yield elements


def with_unique_names(var: pd.DataFrame, join: str) -> pd.DataFrame:
    """Returns var with its repeated names numbered, as `AnnData.var_names_make_unique` does."""
    if var.index.is_unique:
        return var
    import anndata

    with quiet():
        genes = anndata.AnnData(var=var[[]].rename(index=str))
        genes.var_names_make_unique(join)
    return var.set_axis(genes.var_names)
