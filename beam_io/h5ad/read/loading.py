"""Loading an element of a file whole. One that is damaged is refused, never taken as absent."""

import contextlib
import math
from collections.abc import Iterator, Mapping

import anndata
import h5py
import scipy.sparse

from beam_io.errors import BeamIOError, UnreadableFile
from beam_io.h5ad.read.columns import Unsupported
from beam_io.h5ad.read.lazy_elements import encoding
from beam_io.h5ad.rows import Rows
from beam_io.quiet import quiet
from beam_io.values import item_bytes

_REMEDY = "Write the file again, or take it off the list."
_OR_DROP = "Write the file again, take it off the list, or leave the element out with drop."


@contextlib.contextmanager
def as_unreadable(what: str, file: str, droppable: bool = False) -> Iterator[None]:
    """Whatever h5py, anndata or a check raises becomes an error that names the element."""
    try:
        yield
    except (BeamIOError, MemoryError):
        raise
    except Exception as error:
        where = "".join(f" {note}." for note in getattr(error, "__notes__", ()))
        raise UnreadableFile(
            f"{what} in {file} is damaged, or cannot be read "
            f"({type(error).__name__}: {error}).{where}\n{_OR_DROP if droppable else _REMEDY}"
        ) from None


@contextlib.contextmanager
def reading(file: str) -> Iterator[None]:
    """For calls into anndata, which warns about every old format that it reads."""
    with quiet(), as_unreadable("The AnnData", file):
        yield


def member(group: h5py.Group, name: str, file: str) -> h5py.HLObject | UnreadableFile:
    """For a broken link or header it returns the error, which counts only if it is not dropped."""
    try:
        return group[name]
    except (KeyError, OSError, RuntimeError) as error:
        path = f"{group.name}/{name}".lstrip("/")
        return UnreadableFile(f"{path} in {file} is damaged or missing ({error}).\n{_OR_DROP}")


def usable(value: object) -> object:
    if isinstance(value, UnreadableFile):
        raise value
    if isinstance(value, h5py.Group) and encoding(value) == "awkward-array":
        raise Unsupported("it is an awkward array")
    return value


def read(value: object) -> object:
    if isinstance(value := usable(value), dict):
        return {name: read(part) for name, part in value.items()}
    if isinstance(value, Rows):
        return value.load()
    if not isinstance(value, h5py.HLObject):
        return value
    if scipy.sparse.issparse(loaded := anndata.io.read_elem(value)):
        # SciPy trusts the indices, and would read and write beyond its arrays.
        loaded.check_format(full_check=True)
    return loaded


def size(value: object) -> int:
    """The memory that loading it would take."""
    if isinstance(value, h5py.Dataset):
        return (value.size or 0) * item_bytes(value.dtype)
    if isinstance(value, Rows):
        return math.prod(value.values.shape) * sum(map(item_bytes, value.values.dtypes))
    return sum(map(size, value.values())) if isinstance(value, Mapping) else 0
