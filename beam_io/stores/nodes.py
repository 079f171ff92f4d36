"""The groups and arrays of an open store. Their attributes have the names that h5py's have."""

import math
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from beam_io.cached import cached_property
from beam_io.engine import grid
from beam_io.engine.grid import ChunkIndex, Region, Shape
from beam_io.errors import BeamIOError, UnreadableFile
from beam_io.quiet import quiet
from beam_io.stores.chunks import READ_BYTES, PlainChunks, names_pickle
from beam_io.stores.documents import Document, joined
from beam_io.values import as_text, item_bytes, native

if TYPE_CHECKING:
    from beam_io.stores.store import Store

_decode = np.frompyfunc(as_text, 1, 1)


class Node:
    """A group or an array."""

    def __init__(self, store: "Store", path: str, document: Document) -> None:
        self.store, self.path, self.document = store, path, document
        self.name, self.attrs = f"/{path}", document.attrs

    @property
    def parent(self) -> "Group":
        return cast(Group, self.store.nodes[self.path.rpartition("/")[0]])

    @cached_property
    def in_zarr(self) -> Any:
        """The node as zarr opens it. It raises ValueError or the like if zarr cannot."""
        import zarr

        from beam_io.stores.for_zarr import ForZarr

        below = (d for path, d in self.store.documents.items() if f"/{path}".startswith(self.name))
        if any(map(names_pickle, [self.document] if self.document.is_array else below)):
            raise ValueError("its codec is pickle, which would run any code that the store holds")
        opener = zarr.open_array if self.document.is_array else zarr.open_group
        with quiet():
            return opener(
                ForZarr(self.store), path=self.path, mode="r", zarr_format=self.document.zarr_format
            )


class Group(Node, Mapping[str, Any]):
    """A group, as a mapping of its members. A key may be a path to one further down."""

    def __getitem__(self, name: str) -> Any:
        return self.store.nodes[joined(self.path, name)]

    def __iter__(self) -> Iterator[str]:
        return iter(self.store.members.get(self.path, ()))

    def __len__(self) -> int:
        return len(self.store.members.get(self.path, ()))


class Array(Node):
    """An array that reads regions of itself into buffers."""

    @property
    def shape(self) -> Shape:
        return tuple(self.document.metadata["shape"])

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    @cached_property
    def refusal(self) -> str | None:
        """Why zarr cannot open the array, such as for a codec that is not installed, or None."""
        try:
            _ = self.in_zarr
        except Exception as error:  # zarr and each codec have their own way to refuse metadata.
            return str(error)
        return None

    @cached_property
    def dtype(self) -> np.dtype:
        """The type that values are read as: in native byte order, and `object` for Unicode text."""
        stored = self.in_zarr.dtype
        if stored.kind in "TU":
            return np.dtype(object)
        return stored.newbyteorder("=") if stored.kind in "mM" else native(stored)

    @cached_property
    def chunks(self) -> Shape | None:
        """The box that is read as a whole, or None if the grid is irregular.

        That is a chunk, or a whole shard where the shard's checksum is to be checked.
        """
        try:
            inner, outer = self.in_zarr.chunks, self.in_zarr.shards
        except NotImplementedError:
            return None
        box = outer if outer and self.store.checksums else inner
        return tuple(max(size, 1) for size in box) or None  # An empty array may have chunks of 0.

    @cached_property
    def object_bytes(self) -> int:
        """The decoded size of what lies under one key, which is a shard or else a chunk."""
        box = (self.chunks and self.in_zarr.shards) or self.chunks or self.shape
        return math.prod(box) * item_bytes(self.dtype)

    def key(self, index: ChunkIndex) -> str:
        return joined(self.path, self.in_zarr.metadata.encode_chunk_key(index))

    def chunk_keys(self) -> list[str]:
        """Lists the keys of all its chunks or shards, whether or not they were written."""
        try:
            box = self.in_zarr.shards or self.in_zarr.chunks
            indexes = grid.indexes(grid.whole(self.shape), box)
        except NotImplementedError:
            indexes = np.ndindex(*map(len, self.in_zarr.write_chunk_sizes))
        return list(map(self.key, indexes))

    @cached_property
    def _plain(self) -> PlainChunks | None:
        return PlainChunks.of(self)

    def __array__(self, dtype: object = None, copy: object = None) -> np.ndarray:
        self.read_into(grid.whole(self.shape), out := np.empty(self.shape, self.dtype))
        return out

    def read_into(self, region: Region, out: np.ndarray) -> None:
        """Fills `out`, which has the region's shape. Bytes become text if it holds objects."""
        if not grid.volume(region):
            return
        try:
            if self._plain is not None:
                self._plain.read_into(region, out)
            else:
                self._read_with_zarr(region, out)
        except (BeamIOError, MemoryError):
            raise
        except Exception as error:  # Each codec has its own way to fail on bytes that are damaged.
            raise UnreadableFile(
                f"{self.path} in {self.store.name} has a chunk that cannot be decoded "
                f"({type(error).__name__}: {error}).\nFetch or write the store again."
            ) from None

    def _read_with_zarr(self, region: Region, out: np.ndarray) -> None:
        box, most = self.chunks or (1,) * self.ndim, READ_BYTES // item_bytes(self.dtype)
        box = grid.grow(box, self.shape, reversed(range(self.ndim)), most)
        for _, part in grid.split(region, box):
            with quiet():
                values = np.asarray(self.in_zarr[grid.slices(part)])
            is_bytes = out.dtype == object and values.dtype.kind in "SO"
            view = out[grid.slices(grid.relative(part, region))]
            view[...] = _decode(values) if is_bytes else values
