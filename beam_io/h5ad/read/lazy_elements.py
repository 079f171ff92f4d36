"""This module reads an h5ad file's arrays lazily, and presents all its sparse matrices as CSR."""

import functools
import itertools
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from beam_io.engine import grid
from beam_io.engine.grid import Region, Shape
from beam_io.engine.lazy_arrays import Buffers, LazyArray
from beam_io.errors import UnreadableFile
from beam_io.h5ad.read import tree
from beam_io.h5ad.rows import Rows, band_edges, narrowed, to_indptr
from beam_io.hdf5.checked_chunks import Chosen, FromDatasets, ReadDataset
from beam_io.limits import LIMITS
from beam_io.storage import copies
from beam_io.storage.source import Source
from beam_io.storage.staging import NewCopy
from beam_io.stores.opening import Container, open_container
from beam_io.values import as_text


def encoding(node: tree.Node) -> str:
    """Returns a node's AnnData encoding type, or "" if it has none. Before anndata 0.7, sparse
    matrices named their format in another attribute."""
    attrs = node.attrs
    if "h5sparse_format" in attrs:
        return f"{as_text(attrs['h5sparse_format'])}_matrix"
    return as_text(attrs.get("encoding-type", ""))


def sparse_shape(node: object) -> Shape | None:
    """Returns the shape of a sparse matrix in a file, or None if the node is anything else."""
    if not isinstance(node, tree.Group) or not encoding(node).startswith(("csr", "csc")):
        return None
    return tuple(
        map(int, node.attrs["h5sparse_shape" if "h5sparse_shape" in node.attrs else "shape"])
    )


def shape_of(node: object) -> Shape | None:
    return sparse_shape(node) or getattr(node, "shape", None)


def check_matrix(value: object) -> object:
    """Returns the value, unless it is a group that is not a sparse matrix."""
    if isinstance(value, tree.Group) and sparse_shape(value) is None:
        raise ValueError(f"its encoding-type is {encoding(value)!r}, which is no kind of matrix")
    return value


@dataclass(frozen=True, eq=False)
class InFile(FromDatasets):
    """A lazy array that reads the same region of one or more arrays of a source."""

    source: Source
    paths: tuple[str, ...]
    region: Region
    limit: int | None = None
    """If the last dataset holds indices, this is the length of the axis that they point into."""

    @classmethod
    def of(cls, source: Source, *datasets: tree.Array) -> "InFile":
        shape, dtypes = datasets[0].shape, tuple(map(tree.loaded_type, datasets))
        return InFile(shape, dtypes, source, tuple(d.name for d in datasets), grid.whole(shape))

    @property
    def sources(self) -> tuple[Source, ...]:
        return (self.source,)

    @property
    def datasets(self) -> tuple[str, ...]:
        return self.paths

    @property
    def chosen(self) -> Chosen:
        return list(itertools.starmap(range, self.region))

    def _cut(self, region: Region) -> Self:
        return replace(self, region=grid.absolute(region, self.region))

    def read_into(self, outs: Buffers) -> None:
        if not self.read_excerpt(functools.partial(self._fill, outs)):
            with open_container(self.source) as file:
                self._fill(outs, functools.partial(_read_dataset, file))

    def read_from(self, file: Container) -> list[np.ndarray]:
        """Reads the values through a file that is already open."""
        outs = [np.empty(self.shape, dtype) for dtype in self.dtypes]
        self._fill(outs, functools.partial(_read_dataset, file))
        return outs

    def _fill(self, outs: Buffers, read: ReadDataset) -> None:
        """Reads into `outs`, and refuses indices that are out of range, since SciPy trusts them."""
        for path, out in zip(self.paths, outs, strict=True):
            read(path, self.region, out)
        last = outs[-1]
        if self.limit is not None and last.size and not 0 <= last.min() <= last.max() < self.limit:
            matrix = self.paths[0].rpartition("/")[0]
            raise malformed(matrix, self.source, "an index beyond its shape")


def _read_dataset(file: Container, path: str, region: Region, out: np.ndarray) -> None:
    tree.read_into(file.dataset(path), region, out)


def malformed(path: str, file: "Container | Source", what: str) -> UnreadableFile:
    """Returns the error for a sparse matrix whose arrays contradict each other."""
    return UnreadableFile(f"{path.lstrip('/')} in {file.name} has {what}.\nWrite the file again.")


def open_matrix(source: Source, file: Container, node: tree.Node) -> Rows:
    """Returns the lazy rows of a file's dense, CSR or CSC matrix."""
    if isinstance(node, tree.Array):
        return Rows.dense(InFile.of(source, node), (node.chunks or (1,))[0])
    return open_sparse(source, file, node, sparse_shape(check_matrix(node)) or ())


def open_sparse(
    source: Source, file: Container, group: tree.Group, shape: Shape, cast: np.dtype | None = None
) -> Rows:
    """Returns the lazy CSR rows of a sparse matrix, reading only enough to count each row's values.
    `cast` is the type in which to read a CSR matrix, if not its own."""
    dtype, data = cast or tree.loaded_type(group["data"]), InFile.of(source, group["data"])
    values: LazyArray
    if encoding(group).startswith("csc"):
        entries, _ = _entries(source, file, group, *shape[::-1])
        dtypes = entries.dtypes[0], _record(entries.dtypes[0], shape)["column"]
        values = _Transposed(entries.shape, dtypes, source, group.name, shape, 0)
        counts = _row_counts(entries, file, shape[0])
    else:
        entries, indptr = _entries(source, file, group, *shape)
        values = replace(entries, dtypes=(cast or entries.dtypes[0], entries.dtypes[1]))
        counts = np.diff(indptr)
    data = data.cut(entries.region)
    return Rows(values, shape[1], narrowed(counts), file_dtype=dtype, file_data=data)


def _entries(
    source: Source, file: Container, group: tree.Group, major: int, minor: int
) -> tuple[InFile, np.ndarray]:
    """Returns a sparse matrix's lazy `data` and `indices`, in the file's order, and its checked
    `indptr`. `major` is the length of the compressed axis, and `minor` that of the other."""
    data, indices = group["data"], group["indices"]
    indptr = tree.read(group["indptr"]).astype(np.int64)
    stored = min(len(data), len(indices))
    if len(indptr) != major + 1 or indptr[0] or indptr[-1] > stored or (np.diff(indptr) < 0).any():
        raise malformed(group.name, file, "an indptr that does not fit its values")
    # SciPy has no float16, and no unsigned indices.
    dtypes = (
        np.dtype(np.float32) if data.dtype == np.float16 else tree.loaded_type(data),
        tree.loaded_type(indices) if indices.dtype.kind == "i" else np.dtype(np.int64),
    )
    shape, paths = (int(indptr[-1]),), (data.name, indices.name)
    return InFile(shape, dtypes, source, paths, grid.whole(shape), minor), indptr


def _row_counts(csc: InFile, file: Container, rows: int) -> np.ndarray:
    """Counts the stored values in each row of a CSC matrix, by one pass over its `indices`."""
    counts = np.zeros(rows, np.int64)
    indices = replace(csc, dtypes=csc.dtypes[1:], paths=csc.paths[1:])
    for region in grid.bounded(csc.region, 4 * LIMITS.band_elements):
        counts += np.bincount(indices.cut(region).read_from(file)[0], minlength=rows)
    return counts


@dataclass(frozen=True, eq=False)
class _Transposed(LazyArray):
    """The `data` and `indices` of a file's CSC matrix, read as if it were CSR.

    Any row needs a pass over the whole matrix, so each machine makes that pass once and keeps the
    result in a file beside its staged copies.
    """

    source: Source
    path: str
    matrix_shape: Shape
    start: int
    """The position of this part's first value among those of the whole CSR matrix."""

    @property
    def sources(self) -> tuple[Source, ...]:
        return (self.source,)

    def _cut(self, region: Region) -> Self:
        return replace(self, start=self.start + region[0][0])

    def read_into(self, outs: Buffers) -> None:
        """Transposes the matrix unless this machine has done so, and reads the buckets of this
        part."""
        wanted = ((self.start, self.start + self.shape[0]),)
        record = _record(self.dtypes[0], self.matrix_shape)
        with copies.derived(self.source, f"CSR of {self.path}", self._transpose) as path:
            (count,) = np.fromfile(path, "<i8", 1)
            for bucket in itertools.pairwise(np.fromfile(path, "<i8", count, offset=8).tolist()):
                if grid.volume(part := grid.intersect((bucket,), wanted)):
                    entries = _sorted_bucket(path, 8 + 8 * count, record, bucket)
                    entries = entries[grid.slices(grid.relative(part, (bucket,)))]
                    for out, field in zip(outs, ("value", "column"), strict=True):
                        out[grid.slices(grid.relative(part, wanted))] = entries[field]

    def _transpose(self, copy: NewCopy) -> None:
        """Writes the matrix as (row, column, value) records, gathered into buckets of nearby rows.

        The file begins with the length of a table, and that table: the number of records before
        each bucket, and their total. A bucket is sorted by row only when it is read.
        """
        record, (rows, columns) = _record(self.dtypes[0], self.matrix_shape), self.matrix_shape
        with open_container(self.source) as file:
            group = tree.root_of(file)[self.path.lstrip("/")]
            csc, starts = _entries(self.source, file, group, columns, rows)
            indptr = to_indptr(_row_counts(csc, file, rows))
            firsts = np.array([first for first, _ in band_edges(indptr)] + [rows])
            offsets = 8 + 8 * len(firsts) + indptr[firsts] * record.itemsize
            copy.expect(int(offsets[-1]))
            copy.write(np.array([len(firsts), *indptr[firsts]], "<i8").tobytes())
            for first, last in band_edges(starts):
                band = csc.cut(((int(starts[first]), int(starts[last])),))
                entries = np.empty(band.shape, record)
                entries["value"], entries["row"] = band.read_from(file)
                entries["column"] = np.arange(first, last).repeat(np.diff(starts[first : last + 1]))
                buckets = np.searchsorted(firsts, entries["row"], "right") - 1
                sizes = np.bincount(buckets, minlength=len(firsts))
                parts = np.split(entries[np.argsort(buckets, kind="stable")], np.cumsum(sizes)[:-1])
                for bucket in np.flatnonzero(sizes):
                    copy.write(parts[bucket].tobytes(), int(offsets[bucket]))
                    offsets[bucket] += parts[bucket].nbytes


def _record(dtype: np.dtype, shape: Shape) -> np.dtype:
    """Returns the type of one (row, column, value) record in a transposed file."""
    index = "<i4" if max(shape) < 2**31 else "<i8"
    return np.dtype([("row", index), ("column", index), ("value", dtype)])


@functools.lru_cache(maxsize=1)
def _sorted_bucket(path: str, offset: int, record: np.dtype, bucket: tuple[int, int]) -> np.ndarray:
    """Reads one bucket of a transposed file and sorts it by row. The last one is cached, since a
    band mostly ends in the bucket where the next starts."""
    first, last = bucket
    entries = np.fromfile(path, record, last - first, offset=offset + first * record.itemsize)
    return entries[np.argsort(entries["row"], kind="stable")]
