"""Icechunk takes only strict JSON, which has no NaN, no infinity and no broken text.

Zarr and netCDF allow all three in attributes. They are stored as the nearest text, and the commit
keeps the originals, so that an append compares its sources with what the store was given.
"""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from beam_io.errors import SchemaConflict
from beam_io.text import listed

Attrs = Mapping[str, Any]


@dataclass(frozen=True)
class Documents:
    """A store's metadata, as Icechunk takes it."""

    by_key: dict[str, bytes]
    originals: dict[str, dict[str, Any]]
    """The original values of the attributes that had to change, by their node's path."""

    @classmethod
    def of(cls, documents: Mapping[str, bytes]) -> "Documents":
        by_key, originals = {}, {}
        for key in sorted(documents, key=lambda key: key.count("/")):
            path, document = key.rpartition("/")[0], json.loads(documents[key])
            document.pop("consolidated_metadata", None)  # A snapshot is that already.
            attrs = document["attributes"]
            document["attributes"] = strict = _strict_attrs(path, attrs)
            if changed := {n: v for n, v in attrs.items() if n not in strict or strict[n] != v}:
                originals[path] = changed
            by_key[key] = json.dumps(document).encode()
        return cls(by_key, originals)

    @property
    def notes(self) -> list[str]:
        found = self.originals.items()
        names = [
            f"{path}:{n}".lstrip(":")
            for path, attrs in found
            for n in attrs
            if n != "missing_value"
        ]
        said = "Icechunk stores no NaN, infinity or broken text in attributes. Spelled as text"
        return [f"{said}: {listed(names)}."] if names else []


def restored(path: str, attrs: Attrs, originals: Attrs) -> dict[str, Any]:
    """Returns a node's attributes with their original values, unless they were edited since."""
    found = dict(attrs)
    for name, value in originals.items():
        stored = _strict_attrs(path, {name: value})
        if all(found.get(key) == own for key, own in stored.items()) and (
            stored or name not in found
        ):
            found = {key: own for key, own in found.items() if key not in stored} | {name: value}
    return found


def _strict_attrs(path: str, attrs: Attrs) -> dict[str, Any]:
    """Converts attributes to strict JSON, and keeps `missing_value` usable for masking."""
    attrs = dict(attrs)
    given = attrs.get("missing_value")
    marks = given if isinstance(given, list) else [given]
    if any(isinstance(mark, float) and math.isinf(mark) for mark in marks):
        raise SchemaConflict(
            f"Icechunk cannot store the infinite missing_value of {path!r}.\n"
            "Give it another through encoding, or write plain Zarr."
        )
    # NaN is missing without being marked so, and as text it would break xarray's masking.
    if (numbers := [mark for mark in marks if mark == mark]) != marks:
        attrs["missing_value"] = numbers
        if not numbers:
            del attrs["missing_value"]
    return _strict(attrs)


def _strict(value: Any) -> Any:
    """Replaces NaN, infinities and invalid Unicode by text, at any depth."""
    if isinstance(value, dict):
        return {_strict(key): _strict(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_strict, value))
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value
