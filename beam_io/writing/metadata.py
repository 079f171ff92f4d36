"""A store's metadata documents. Readers open a store only once those of its root exist."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from beam_io.errors import DamagedStore
from beam_io.planning.grid import Shape
from beam_io.planning.layout import ArraySpec
from beam_io.storage.folder import Folder
from beam_io.writing.codec import Codec

ROOT_KEYS = ("zarr.json", ".zmetadata", ".zgroup", ".zarray")


def documents(
    codec: Codec, groups: Mapping[str, Mapping[str, Any]], arrays: Iterable[ArraySpec]
) -> tuple[dict[str, bytes], dict[str, bytes]]:
    """The members' documents, and the root's in the order in which to write them."""
    members: dict[str, Any] = {}
    for array in arrays:
        members |= codec.documents(array)
    for path, attrs in groups.items():
        members |= codec.group_documents(path, attrs) if path else {}
    members = dict(sorted(members.items()))
    root = codec.group_documents("", groups[""])
    if codec.zarr_format == 2:
        consolidated = {"metadata": root | members, "zarr_consolidated_format": 1}
        root = {".zattrs": root[".zattrs"], ".zmetadata": consolidated, ".zgroup": root[".zgroup"]}
    else:
        nodes = {
            key.removesuffix("/zarr.json"): doc
            | (_inline({}) if doc["node_type"] == "group" else {})
            for key, doc in members.items()
        }
        root["zarr.json"] |= _inline(nodes)
    return _serialised(members), _serialised(root)


def _inline(nodes: dict[str, Any]) -> dict[str, Any]:
    return {
        "consolidated_metadata": {"kind": "inline", "must_understand": False, "metadata": nodes}
    }


def _serialised(docs: dict[str, Any]) -> dict[str, bytes]:
    return {key: json.dumps(doc, indent=1).encode() for key, doc in docs.items()}


@dataclass(frozen=True)
class Consolidated:
    """A store as its root describes it."""

    attrs: dict[str, dict[str, Any]]
    """Of every group and array, by path."""
    shapes: dict[str, Shape]


def read_consolidated(folder: Folder) -> Consolidated | None:
    """None where there is no consolidated root."""
    try:
        if (data := folder.get("zarr.json")) is not None:
            root = json.loads(data)
            nodes = (root.get("consolidated_metadata") or {}).get("metadata", {})
            attrs = {path: doc.get("attributes", {}) for path, doc in ({"": root} | nodes).items()}
            return Consolidated(
                attrs, {p: tuple(d["shape"]) for p, d in nodes.items() if "shape" in d}
            )
        if (data := folder.get(".zmetadata")) is None:
            return None
        found = Consolidated({}, {})
        for key, doc in json.loads(data)["metadata"].items():
            path, _, name = key.rpartition("/")
            found.attrs.setdefault(path, {})
            if name == ".zattrs":
                found.attrs[path] = {k: v for k, v in doc.items() if k != "_ARRAY_DIMENSIONS"}
            elif name == ".zarray":
                found.shapes[path] = tuple(doc["shape"])
        return found
    except (ValueError, KeyError, AttributeError, TypeError):
        raise DamagedStore(
            f"The root metadata of {folder.location.name} is not valid.\n"
            'Write the store again with if_exists="replace".'
        ) from None
