"""Rows of dense, CSR and CSC matrices, read in bands."""

import contextlib
import itertools
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import h5py
import numpy as np
import scipy.sparse

from beam_io.errors import UnreadableFile
from beam_io.formats import hdf5, sniffing
from beam_io.formats.sniffing import File
from beam_io.planning.grid import Shape
from beam_io.planning.h5ad.description import BAND_ELEMENTS
from beam_io.planning.values import as_text
from beam_io.storage import copies
from beam_io.storage.source import Source
from beam_io.storage.staging import NewCopy


def sparse_form(node: Any) -> tuple[str, Shape] | None:
    """ "csr" or "csc", and the shape, of a sparse matrix of any anndata age."""
    if not isinstance(node, h5py.Group):
        return None
    layout = as_text(node.attrs.get("h5sparse_format", node.attrs.get("encoding-type", "")))[:3]
    if layout not in ("csr", "csc"):
        return None
    return layout, tuple(int(n) for n in node.attrs.get("h5sparse_shape", node.attrs.get("shape")))


def band_edges(indptr: np.ndarray, most: int = BAND_ELEMENTS) -> list[tuple[int, int]]:
    """Runs of rows with at most `most` stored values each, or one row if that has more."""
    edges, rows = [0], len(indptr) - 1
    while (at := edges[-1]) < rows:
        fitting = int(np.searchsorted(indptr, int(indptr[at]) + most, "right")) - 1
        edges.append(min(max(fitting, at + 1), rows))
    return list(itertools.pairwise(edges))


@dataclass(frozen=True)
class LoadedRows:
    matrix: Any
    """An array, or CSR."""
    source = None

    def cut(self, start: int, stop: int) -> Self:
        return replace(self, matrix=self.matrix[start:stop])

    def bands(self) -> Iterator[Any]:
        yield self.matrix


@dataclass(frozen=True)
class StagedRows:
    source: Source
    path: str
    layout: str
    """ "dense", "csr" or "csc"."""
    shape: Shape
    start: int
    stop: int

    def cut(self, start: int, stop: int) -> Self:
        return replace(self, start=self.start + start, stop=self.start + stop)

    def bands(self) -> Iterator[Any]:
        if self.layout == "csc":
            yield from self._transposed_bands()
            return
        with sniffing.opened(self.source) as file:
            if self.layout == "csr":
                yield from (band for _, band in self._compressed_bands(file, self.start, self.stop))
                return
            dataset = file.hdf5[self.path]
            grain = dataset.chunks[0] if dataset.chunks else 1
            step = max(BAND_ELEMENTS // max(math.prod(self.shape[1:]), 1) // grain, 1) * grain
            for edge in range(self.start - self.start % step, self.stop, step):
                yield hdf5.read(dataset, max(edge, self.start), min(edge + step, self.stop))

    def counts(self, file: File) -> np.ndarray:
        """Stored values in each row of the whole sparse matrix."""
        group = file.hdf5[self.path]
        major = self.shape[self.layout == "csc"]
        indptr = hdf5.read(group["indptr"], 0, len(group["indptr"])).astype(np.int64)
        stored = min(len(group["data"]), len(group["indices"]))
        if (
            len(indptr) != major + 1
            or indptr[0]
            or indptr[-1] > stored
            or (np.diff(indptr) < 0).any()
        ):
            raise self._unsound("an indptr that does not fit its values")
        if self.layout == "csr":
            return np.diff(indptr)
        counts = np.zeros(self.shape[0], np.int64)
        for start in range(0, indptr[-1], 4 * BAND_ELEMENTS):
            rows = self._indices(group, start, min(start + 4 * BAND_ELEMENTS, indptr[-1]))
            counts += np.bincount(rows, minlength=self.shape[0])
        return counts

    def _indices(self, group: h5py.Group, start: int, stop: int) -> np.ndarray:
        indices = hdf5.read(group["indices"], start, stop)
        if (
            indices.size
            and not 0 <= indices.min() <= indices.max() < self.shape[self.layout == "csr"]
        ):
            raise self._unsound("an index beyond its shape")
        return indices if indices.dtype.kind == "i" else indices.astype(np.int64)

    def _unsound(self, what: str) -> UnreadableFile:
        return UnreadableFile(
            f"{self.path} in {self.source.name} has {what}.\nWrite the file again."
        )

    def _compressed_bands(self, file: File, start: int, stop: int) -> Iterator[tuple[int, Any]]:
        """Bands along the compressed axis, each as CSR with its first index."""
        group = file.hdf5[self.path]
        indptr = hdf5.read(group["indptr"], start, stop + 1).astype(np.int64)
        for first, last in band_edges(indptr):
            begin, end = int(indptr[first]), int(indptr[last])
            data = hdf5.read(group["data"], begin, end)
            data = data.astype(np.float32) if data.dtype == np.float16 else data
            arrays = data, self._indices(group, begin, end), indptr[first : last + 1] - begin
            shape = last - first, self.shape[self.layout == "csr"]
            yield start + first, scipy.sparse.csr_matrix(arrays, shape=shape)

    def _transposed_bands(self) -> Iterator[Any]:
        """Any row of CSC needs a pass over all of it, so a machine makes that pass only once."""
        with contextlib.ExitStack() as stack:
            path = stack.enter_context(
                copies.derived(self.source, f"rows of {self.path}", self._transpose)
            )
            descriptor = stack.enter_context(open(path, "rb")).fileno()
            dtype = os.pread(descriptor, 8, 0).decode().strip()
            buckets = int.from_bytes(os.pread(descriptor, 8, 8), "little")
            table = (
                np.frombuffer(os.pread(descriptor, 16 * (buckets + 1), 16), "<i8")
                .reshape(-1, 2)
                .tolist()
            )
            record = _record(dtype, self.shape)
            for (first, begin), (last, end) in itertools.pairwise(table):
                if first < self.stop and self.start < last:
                    entries = np.frombuffer(os.pread(descriptor, end - begin, begin), record)
                    band = _to_csr(entries, last - first, self.shape[1])
                    yield band[max(self.start - first, 0) : min(self.stop, last) - first]

    def _transpose(self, copy: NewCopy) -> None:
        """Sorts the values into buckets of rows, after a table of (first row, offset)."""
        with sniffing.opened(self.source) as file:
            indptr = np.concatenate([[0], np.cumsum(self.counts(file))])
            dtype = hdf5.loaded_type(file.hdf5[self.path]["data"])
            dtype = np.dtype(np.float32) if dtype == np.float16 else dtype
            record = _record(dtype.str, self.shape)
            firsts = np.array([first for first, _ in band_edges(indptr)] + [self.shape[0]])
            offsets = 16 + 16 * len(firsts) + indptr[firsts] * record.itemsize
            copy.expect(int(offsets[-1]))
            table = np.stack([firsts, offsets], axis=1).astype("<i8").tobytes()
            copy.write(
                dtype.str.ljust(8).encode() + (len(firsts) - 1).to_bytes(8, "little") + table
            )
            for first_column, band in self._compressed_bands(file, 0, self.shape[1]):
                buckets = np.searchsorted(firsts, band.indices, "right") - 1
                entries = np.empty(band.nnz, record)
                entries["row"], entries["value"] = band.indices - firsts[buckets], band.data
                entries["column"] = first_column + np.repeat(
                    np.arange(band.shape[0]), np.diff(band.indptr)
                )
                sizes = np.bincount(buckets, minlength=len(firsts))
                parts = np.split(entries[np.argsort(buckets, kind="stable")], np.cumsum(sizes)[:-1])
                for bucket in np.flatnonzero(sizes):
                    copy.write(parts[bucket].tobytes(), int(offsets[bucket]))
                    offsets[bucket] += parts[bucket].nbytes


def _record(dtype: str, shape: Shape) -> np.dtype:
    index = "<i4" if max(shape) < 2**31 else "<i8"
    return np.dtype([("row", index), ("column", index), ("value", dtype)])


def _to_csr(entries: np.ndarray, rows: int, columns: int) -> Any:
    """Unlike SciPy's COO, this keeps repeated entries apart, as they were counted."""
    entries = entries[np.argsort(entries["row"], kind="stable")]
    indptr = np.concatenate([[0], np.cumsum(np.bincount(entries["row"], minlength=rows))])
    arrays = entries["value"].copy(), entries["column"].copy(), indptr
    return scipy.sparse.csr_matrix(arrays, shape=(rows, columns))
