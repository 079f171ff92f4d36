"""These rules cover palettes and index names, which stacking or appending can make untrue."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from beam_io.engine.combiner import Findings
from beam_io.engine.layout import ArraySpec
from beam_io.h5ad.description import Column, Frame, Genes, SampleDescription

NO_COLOUR = "#808080"


def stale_palettes(
    files: Sequence[SampleDescription], obs: Frame, genes: Mapping[str, Genes], label: str | None
) -> set[str]:
    """Returns the paths in uns of the palettes that would colour the wrong categories. A palette
    goes by position, so it holds only if every file has the store's categories."""
    own = {column for file in files for column in _coloured(file.frames[0], file.genes)}
    stored = {(column.name, column.categories) for column in _coloured(obs, list(genes.values()))}
    stale = {
        column.name
        for column in own
        if (column.name, column.categories) not in stored
        or (column.categories is None and len(files) > 1)
    }
    return {f"uns/{name}_colors" for name in (*stale, label)}


def _coloured(obs: Frame, genes: Sequence[Genes]) -> Iterator[Column]:
    """Yields the columns that scanpy may keep a palette for, which are those of obs and var."""
    yield from obs.columns
    yield from (found.column for frame in genes if frame.path == "var" for found in frame.columns)


def longer_palettes(
    obs: Frame, stored: Mapping[str, ArraySpec], findings: Findings
) -> Iterator[tuple[str, np.ndarray]]:
    """Yields the path of each stored palette that an append outgrows, with a grey one of the new
    length, of which only the new entries are to be written.

    scanpy would discard a palette that is too short, and with it every label's colour.
    """
    for column in obs.columns:
        palette = stored.get(path := f"uns/{column.name}_colors")
        before = stored.get(f"obs/{column.name}/categories")
        if palette and before and column.categories and palette.dtype.kind in "OT":
            (size,) = column.categories.shape
            if len(palette.shape) == 1 and before.shape <= palette.shape < (size,):
                findings.note(f"{path} gives the new categories of obs[{column.name!r}] grey.")
                yield path, np.full(size, NO_COLOUR, object)


def index_name(path: str, names: set[str | None], findings: Findings) -> str | None:
    """Returns the name that all files give a frame's index, or None if they disagree."""
    if len(names) > 1:
        findings.note(f"The index of {path} has no name, as the files name it differently.")
    return next(iter(names)) if len(names) == 1 else None


def index_is_column(frame: Frame | Genes, column: Column | None) -> bool:
    """Whether the column can serve as the frame's index. AnnData stores an index and a column of
    the same name as one array, so they must be equal plain text."""
    if column is None or not column.is_text or column.masked or column.categories is not None:
        return False
    if isinstance(frame, Frame):
        return frame.index_is_column
    return any(
        found.column is column and found.values.plain() == frame.names.plain()
        for found in frame.columns
    )
