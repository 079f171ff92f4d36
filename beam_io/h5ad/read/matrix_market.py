"""This module makes one file in Cell Ranger's .h5 layout from the three files of an mtx sample.

Each machine parses a sample once. From then on it is read like any .h5 matrix, and so has the same
names and types.
"""

import contextlib
import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

import h5py
import numpy as np
import pandas as pd
import scipy.sparse

from beam_io.errors import UnreadableFile
from beam_io.h5ad.rows import band_edges, to_indptr
from beam_io.limits import LIMITS
from beam_io.storage import compressed, copies
from beam_io.storage.listing import decoded
from beam_io.storage.source import Source
from beam_io.storage.staging import NewCopy
from beam_io.text import MiB

_ENTRY = np.dtype([("cell", "<i4"), ("gene", "<i4"), ("value", "<f4")])
_BANNER = re.compile(
    rb"(?:\xef\xbb\xbf)?%+MatrixMarket\s+matrix\s+coordinate\s+(integer|real|double|pattern)"
    rb"\s+general\s*",
    re.IGNORECASE,
)
_LONGEST_LINE = MiB
_LARGEST_TABLE = 1024 * MiB
_FETCH_AGAIN = "Fetch or write the sample's three files again."


@dataclass(frozen=True)
class MatrixMarket:
    """The `Maker` for an mtx sample."""

    matrix: Source
    barcodes: Source
    features: Source

    @property
    def key(self) -> object:
        parts = self.matrix, self.barcodes, self.features
        return [(copies.key_of(part), part.pin.stamp) for part in parts]

    def write(self, copy: NewCopy, name: str) -> None:
        """Writes the .h5 file, and refuses files that disagree on the cells, genes or entries."""
        barcodes, features = _table(self.barcodes), _table(self.features)
        columns = {"barcodes": barcodes[0], **self._gene_columns(features)}
        texts = {path: _storable(column) for path, column in columns.items()}
        runs = _Runs(np.zeros(len(barcodes), np.int64))

        def parse(spool: NewCopy) -> None:
            with _opened(self.matrix) as stream:
                kind, genes, cells, stated = _header(stream, self.matrix.name)
                self._check_shape(genes, cells, len(features), len(barcodes))
                for entries in _entries(stream, kind, (genes, cells), stated, self.matrix.name):
                    runs.add(entries, spool)

        with copies.temporary(self.matrix, parse) as path:
            size = int(runs.counts.sum())
            copy.expect(8 * size + sum(own.nbytes for own in texts.values()))
            with h5py.File(_Writable(copy), "w", libver=("earliest", "v108")) as file:
                group = file.create_group("matrix")
                for key, values in {"shape": [len(features), len(barcodes)], **texts}.items():
                    group.create_dataset(key, data=values, track_times=False)
                _write_rows(group, runs.bands(path, len(features)), size)

    def _gene_columns(self, table: pd.DataFrame) -> dict[str, pd.Series]:
        """Returns the table's columns by their paths in the .h5 file of version 3, or else of 2."""
        width, name = table.shape[1], self.features.name
        if width == 1 and table[0].str.contains("[,; ]").all():
            raise UnreadableFile(
                f"{name} has lines like {table[0].iloc[0]!r}, without tabs.\n"
                "Separate its columns by tabs."
            )
        if width < 3 or "features" not in name.rpartition("/")[2]:
            return {"genes": table[0], "gene_names": table[min(1, width - 1)]}
        return {f"features/{key}": table[i] for i, key in enumerate(("id", "name", "feature_type"))}

    def _check_shape(self, genes: int, cells: int, features: int, barcodes: int) -> None:
        if (genes, cells) == (features, barcodes):
            return
        remedy = "Check that the three are of one sample, and that no table has a header line."
        if (cells, genes) == (features, barcodes):
            remedy = "Write the matrix as Cell Ranger does, with a row for each gene."
        raise UnreadableFile(
            f"{self.matrix.name} has {genes:,} rows and {cells:,} columns, but "
            f"{self.features.name} has {features:,} lines and {self.barcodes.name} has "
            f"{barcodes:,}.\n{remedy}"
        )


@contextlib.contextmanager
def _opened(part: Source) -> Iterator[io.BufferedIOBase]:
    try:
        with copies.local_path(part) as path, compressed.opened(path, part.name) as stream:
            yield stream
    except UnreadableFile:
        copies.discard(part)
        raise


def _table(part: Source) -> pd.DataFrame:
    """Reads a table of text, which has no header line."""
    with _opened(part) as stream:
        data = stream.read(_LARGEST_TABLE + 1)
    if len(data) > _LARGEST_TABLE or "\0" in (text := decoded(data)):
        raise UnreadableFile(f"{part.name} is no table of barcodes or genes.\n{_FETCH_AGAIN}")
    lines = io.StringIO(text.strip("\ufeff\x1a"), newline=None)
    try:
        table = pd.read_csv(
            lines, sep="\t", header=None, dtype=object, na_filter=False, quoting=csv.QUOTE_NONE
        )
    except pd.errors.EmptyDataError:
        return pd.DataFrame({0: [], 1: [], 2: []}, dtype=object)
    except pd.errors.ParserError as error:
        raise UnreadableFile(
            f"{part.name} has lines with different numbers of columns ({str(error).strip()}).\n"
            f"{_FETCH_AGAIN}"
        ) from None
    # R puts quotes around every text, unless it is told not to.
    return table.replace(r'^"(.*)"$', r"\1", regex=True) if '"' in text else table


def _storable(column: pd.Series) -> np.ndarray:
    try:
        return column.to_numpy().astype("S")
    except UnicodeEncodeError:
        return column.to_numpy().astype(h5py.string_dtype())


def _header(stream: io.BufferedIOBase, name: str) -> tuple[bytes, int, int, int]:
    """Returns the kind of a matrix's values, and the rows, columns and entries that it states."""
    if not (banner := _BANNER.fullmatch(line := stream.readline(_LONGEST_LINE))):
        raise UnreadableFile(
            f"{name} starts with {line[:60].strip()!r}, and not like Cell Ranger's "
            f"'%%MatrixMarket matrix coordinate integer general'.\n{_FETCH_AGAIN}"
        )
    while (line := stream.readline(_LONGEST_LINE)).isspace() or line.startswith(b"%"):
        pass
    if not re.fullmatch(rb"\s*\d+\s+\d+\s+\d+\s*", line):
        raise UnreadableFile(f"{name} does not state its shape.\n{_FETCH_AGAIN}")
    rows, columns, entries = map(int, line.split())
    return b"pattern" if banner[1].lower() == b"pattern" else b"real", rows, columns, entries


def _entries(
    stream: io.BufferedIOBase, kind: bytes, shape: tuple[int, int], stated: int, name: str
) -> Iterator[scipy.sparse.coo_matrix]:
    """Parses the lines after the header a block at a time, each as a matrix of its own."""
    # A netCDF job imports no SciPy, and most h5ad jobs need not pay for this part of it.
    from scipy.io import mmread

    def parsed(lines: bytes) -> scipy.sparse.coo_matrix:
        sizes = b"%d %d %d" % (*shape, lines.count(b"\n") + 1)
        banner = b"%%MatrixMarket matrix coordinate " + kind + b" general"
        return mmread(io.BytesIO(b"\n".join((banner, sizes, lines, b""))))

    found = 0
    while found <= stated and (block := stream.read(8 * LIMITS.band_elements)):
        if not (block := (block + stream.readline(_LONGEST_LINE)).strip()):
            continue
        try:
            # SciPy reads a number up to the first letter that does not fit, so 1,5 would be 1.
            if stray := block.translate(None, b"0123456789 \t\r\n.+-eEnNaAiIfF"):
                raise ValueError(f"it has {stray[:1]!r} among its numbers")
            try:
                entries = parsed(block)
            except ValueError:
                entries = parsed(re.sub(rb"\n\s*\n", b"\n", block))
        except (ValueError, OverflowError) as error:
            why = re.sub(r"^Line \d+: ", "", str(error)).rstrip(".")
            raise UnreadableFile(
                f"{name} is truncated or damaged ({why}).\n{_FETCH_AGAIN}"
            ) from None
        found += entries.nnz
        yield entries
    if found != stated:
        raise UnreadableFile(
            f"{name} states {stated:,} entries, but has "
            f"{f'only {found:,}' if found < stated else 'more'}.\n{_FETCH_AGAIN}"
        )


@dataclass
class _Runs:
    """A matrix's entries in a file, in runs that are each sorted by cell.

    The entries of an mtx file may be in any order, and need not fit in memory.
    """

    counts: np.ndarray
    """The number of entries of each cell."""
    spans: list[slice] = field(default_factory=list)
    """Where each run lies among all entries."""

    def add(self, entries: scipy.sparse.coo_matrix, spool: NewCopy) -> None:
        run = np.empty(entries.nnz, _ENTRY)
        run["cell"], run["gene"], run["value"] = entries.col, entries.row, entries.data
        if (np.diff(entries.col) < 0).any():
            run = run[np.argsort(entries.col, kind="stable")]
        self.counts += np.bincount(entries.col, minlength=len(self.counts))
        start = spool.size // _ENTRY.itemsize
        self.spans.append(slice(start, start + len(run)))
        spool.write(run.tobytes())

    def bands(self, path: str, genes: int) -> Iterator[scipy.sparse.csr_matrix]:
        """Yields the rows of all cells, a band at a time. Repeated entries are added up."""
        edges = list(band_edges(to_indptr(self.counts)))
        firsts = [*(first for first, _ in edges), len(self.counts)]

        def read(start: int, stop: int) -> np.ndarray:
            return np.fromfile(path, _ENTRY, stop - start, offset=start * _ENTRY.itemsize)

        cuts = [
            s.start + np.searchsorted(read(s.start, s.stop)["cell"], firsts) for s in self.spans
        ]
        for at, (first, last) in enumerate(edges):
            parts = [read(*cut[at : at + 2]) for cut in cuts if cut[at] < cut[at + 1]]
            band = np.concatenate([np.empty(0, _ENTRY), *parts])
            places = band["cell"] - first, band["gene"]
            yield scipy.sparse.csr_matrix((band["value"], places), (last - first, genes))


def _write_rows(group: h5py.Group, bands: Iterator[scipy.sparse.csr_matrix], most: int) -> None:
    """Writes `data`, `indices` and `indptr`, for at most `most` entries."""
    data = group.create_dataset("data", (most,), np.float32, track_times=False)
    indices = group.create_dataset("indices", (most,), np.int32, track_times=False)
    counts, done = [np.empty(0, np.int64)], 0
    for band in bands:
        data[done : done + band.nnz], indices[done : done + band.nnz] = band.data, band.indices
        counts.append(np.diff(band.indptr))
        done += band.nnz
    group.create_dataset("indptr", data=to_indptr(np.concatenate(counts)), track_times=False)


class _Writable(io.RawIOBase):
    """A copy that is being written, as a file that HDF5 can write to."""

    def __init__(self, copy: NewCopy) -> None:
        self._copy, self._position = copy, 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._copy.size)[whence]
        return self._position

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        data = self._copy.read(self._position, len(buffer))
        memoryview(buffer).cast("B")[: len(data)] = data
        self._position += len(data)
        return len(data)

    def write(self, data: bytes) -> int:  # type: ignore[override]
        self._copy.write(data, self._position)
        self._position += len(data)
        return len(data)

    def truncate(self, size: int | None = None) -> int:
        self._copy.size = self._position if size is None else size
        return self._copy.size
