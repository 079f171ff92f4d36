"""What an element's key says about its name and its place."""

import numbers
import os
from collections.abc import Mapping
from typing import Any

from beam_io.planning.inputs import Input, Offsets, Origin
from beam_io.planning.values import digest
from beam_io.storage.location import Location
from beam_io.storage.secrets import DATA_SUFFIX, scrub
from beam_io.text import natural


def identify(key: Any, origin: Origin | None, outline: str) -> Input:
    """The input for a key. `outline` digests what is known of the element before its values."""
    ordinal = None
    positions: tuple[tuple[str, int], ...] = ()
    order: tuple[int, ...] = ()
    if isinstance(key, os.PathLike):
        key = os.fsdecode(key)
    if isinstance(key, numbers.Integral):
        text, ordinal, order = f"key {key}", int(key), (int(key),)
    elif isinstance(key, Offsets):
        text, positions, order = f"the piece at {dict(key)}", key.starts, tuple(key.values())
    elif isinstance(key, Mapping) and all(hasattr(dim, "operation") for dim in key):
        # A pangeo-forge index. Its merge dimensions need no place: variables have names.
        places = sorted((d.operation.name, d.name, int(p.value)) for d, p in key.items())
        positions = tuple((dim, at) for operation, dim, at in places if operation == "CONCAT")
        order = tuple(at for _, _, at in places)
        text = f"the file at {', '.join(f'{dim}={at}' for _, dim, at in places)}"
    elif isinstance(key, str):
        text = Location.of(key).name if "://" in key else key
    else:
        text = scrub(_stable_text(key))
    origin = origin or Origin(text)
    is_source = isinstance(key, str) and (not key.strip() or Location.of(key).name == origin.name)
    chosen = isinstance(key, str) and not is_source and not ("/" in key or DATA_SUFFIX.search(key))
    content = digest(origin.name, origin.version, origin.size, outline)
    ranked = origin.name if order or is_source else text
    return Input(
        id=digest(text, content),
        content=content,
        origin=origin,
        rank=(order, natural(ranked), natural(key) if isinstance(key, str) and "?" in key else ""),
        ordinal=ordinal,
        positions=positions,
        exact=isinstance(key, Offsets),
        label=key if chosen else None,
    )


def _stable_text(key: Any) -> str:
    """Some keys, such as open files, print their address in memory."""
    if hasattr(key, "fs") and hasattr(key, "path"):
        return Location.of(key).name
    return repr(key) if type(key).__repr__ is not object.__repr__ else type(key).__name__
