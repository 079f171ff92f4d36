"""This module loads whole elements of a file. A damaged one is refused, never taken as absent."""

import contextlib
import math
from collections.abc import Iterator, Mapping

import scipy.sparse

from beam_io.errors import BeamIOError, UnreadableFile
from beam_io.h5ad.read import tree
from beam_io.h5ad.read.columns import Unsupported
from beam_io.h5ad.read.lazy_elements import encoding
from beam_io.h5ad.rows import Rows
from beam_io.quiet import quiet
from beam_io.values import item_bytes

_REMEDY = "Write the file again, or take it off the list."
_OR_DROP = "Write the file again, take it off the list, or leave the element out with drop."


@contextlib.contextmanager
def as_unreadable(what: str, file: str, droppable: bool = False) -> Iterator[None]:
    """Turns whatever a library or a check raises into an `UnreadableFile` that names the
    element. If it is `droppable`, the remedy mentions `drop`."""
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
    """Applies `as_unreadable` to a whole file, and silences anndata's warnings about old
    formats."""
    with quiet(), as_unreadable("The AnnData", file):
        yield


def member(group: tree.Group, name: str, file: str) -> tree.Node | UnreadableFile:
    """Returns a group's member. For a broken link or header it returns the error instead of raising
    it, so that the user can still drop that element."""
    try:
        return group[name]
    except (KeyError, OSError, RuntimeError) as error:
        path = f"{group.name}/{name}".lstrip("/")
        return UnreadableFile(f"{path} in {file} is damaged or missing ({error}).\n{_OR_DROP}")


def usable(value: object) -> object:
    """Returns the value, or raises the error that `member` put in its place. It raises
    `Unsupported` for an awkward array."""
    if isinstance(value, UnreadableFile):
        raise value
    if isinstance(value, tree.Group) and encoding(value) == "awkward-array":
        raise Unsupported("it is an awkward array")
    return value


def read(value: object) -> object:
    """Loads a node, lazy `Rows` or a dictionary of them. A loaded value is returned as it
    is."""
    if isinstance(value := usable(value), dict):
        return {name: read(part) for name, part in value.items()}
    if isinstance(value, Rows):
        return value.load()
    if not isinstance(value, tree.Node):
        return value
    if scipy.sparse.issparse(loaded := tree.read_element(value)):
        # SciPy trusts the indices, and would read and write beyond its arrays.
        loaded.check_format(full_check=True)
    return loaded


def size(value: object) -> int:
    """Estimates the bytes that loading the value would take. A value that is loaded counts as 0."""
    if isinstance(value, tree.Array):
        return (value.size or 0) * item_bytes(value.dtype)
    if isinstance(value, Rows):
        return math.prod(value.values.shape) * sum(map(item_bytes, value.values.dtypes))
    return sum(map(size, value.values())) if isinstance(value, Mapping) else 0
