"""A store's metadata documents. Readers open a store only once those of its root exist."""

import base64
import functools
import json
import pickle
import struct
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

import numpy as np
import zarr

from beam_io.engine.grid import Shape
from beam_io.engine.layout import ArraySpec
from beam_io.errors import DamagedStore
from beam_io.quiet import quiet
from beam_io.storage.folder import Objects
from beam_io.targets.codec import Codec, ZarrFormat
from beam_io.targets.zarr.fence import is_placeholder
from beam_io.values import JSON

_ANY = "array"
_Files = tuple[tuple[str, bytes], ...]


def documents(
    codec: Codec, groups: Mapping[str, Mapping[str, JSON]], arrays: Iterable[ArraySpec]
) -> tuple[dict[str, bytes], dict[str, bytes]]:
    """Has zarr make a store's metadata files, and returns the members' and the root's by key.

    The root's files are in the order in which they must be written.
    """
    from zarr.buffer.cpu import Buffer  # Not in zarr 2, under which this module must import.

    objects: dict[str, zarr.abc.buffer.Buffer] = {}
    store, arrays = zarr.storage.MemoryStore(objects), list(arrays)
    # Zarr warns of what has no specification yet, such as fixed-width bytes. xarray writes it too.
    with quiet():
        for path, attrs in sorted(groups.items()):
            if path:
                zarr.create_group(
                    store, path=path, zarr_format=codec.zarr_format, attributes=dict(attrs)
                )
            else:
                files = _with_attrs(_root_files(codec.zarr_format), json.dumps(dict(attrs)))
                objects |= {key: Buffer.from_bytes(data) for key, data in files}
        for array in arrays:
            attrs = {**array.attrs, **_for_xarray(codec, array)}
            # The files do not hold the array's path, which only decides on its chunks' keys.
            own = replace(codec, dotted=frozenset([_ANY] if array.path in codec.dotted else []))
            bare = _array_files(pickle.dumps((own, replace(array, path=_ANY, attrs={}))))
            files = _with_attrs(bare, json.dumps(attrs))
            objects |= {f"{array.path}/{name}": Buffer.from_bytes(data) for name, data in files}
        for parent in {p for array in arrays for p in _parents(array.path)} - groups.keys():
            zarr.open_group(store, path=parent, mode="a", zarr_format=codec.zarr_format)
        if not (is_flat := groups.keys() == {""} and all("/" not in a.path for a in arrays)):
            zarr.consolidate_metadata(store, zarr_format=codec.zarr_format)
    members = {key: buffer.to_bytes() for key, buffer in sorted(objects.items())}
    if is_flat:
        members |= _consolidated(members, [array.path for array in arrays])
    if codec.zarr_format == 2:
        return members, {key: members.pop(key) for key in (".zattrs", ".zmetadata", ".zgroup")}
    for array in (array for array in arrays if array.dtype.names):
        _respell_records(members, array)
    return members, {"zarr.json": members.pop("zarr.json")}


@functools.cache
def _root_files(zarr_format: ZarrFormat) -> _Files:
    """Has zarr make the files of a root group without attributes, once for all stores."""
    objects: dict[str, zarr.abc.buffer.Buffer] = {}
    zarr.create_group(zarr.storage.MemoryStore(objects), zarr_format=zarr_format)
    return tuple((key, buffer.to_bytes()) for key, buffer in objects.items())


@functools.lru_cache(maxsize=1024)
def _array_files(pickled: bytes) -> _Files:
    """Has zarr make an array's files, once for all arrays that differ only in their attributes."""
    codec, array = pickle.loads(pickled)
    objects: dict[str, zarr.abc.buffer.Buffer] = {}
    codec.create(zarr.storage.MemoryStore(objects), array)
    own = (key for key in objects if key.startswith(f"{_ANY}/"))
    return tuple((key.removeprefix(f"{_ANY}/"), objects[key].to_bytes()) for key in own)


@functools.lru_cache(maxsize=64)
def _with_attrs(files: _Files, attrs: str) -> _Files:
    """Puts attributes, given as JSON, into the files of a group or an array."""
    filled, document = dict(files), json.loads(attrs)
    name = "zarr.json" if "zarr.json" in filled else ".zattrs"
    if name == "zarr.json":
        document = json.loads(filled[name]) | {"attributes": document}
    return tuple((filled | {name: json.dumps(document, indent=2).encode()}).items())


def _consolidated(files: Mapping[str, bytes], names: Iterable[str]) -> dict[str, bytes]:
    """Returns the file in which zarr would gather the metadata of a store that has only arrays.

    zarr opens each array for that, which is a tenth of the work on a small store.
    """
    names = sorted(names, key=lambda name: (unicodedata.normalize("NFKC", name).casefold(), name))
    if "zarr.json" in files:
        arrays = {name: json.loads(files[f"{name}/zarr.json"]) for name in names}
        inline = {"kind": "inline", "must_understand": False, "metadata": arrays}
        root = json.loads(files["zarr.json"]) | {"consolidated_metadata": inline}
        return {"zarr.json": json.dumps(root).encode()}
    keys = [".zgroup", ".zattrs", *(f"{n}/{key}" for n in names for key in (".zattrs", ".zarray"))]
    gathered = {key: json.loads(files[key]) for key in keys}
    return {
        ".zmetadata": json.dumps({"metadata": gathered, "zarr_consolidated_format": 1}).encode()
    }


def _parents(path: str) -> Iterator[str]:
    while path:
        yield (path := path.rpartition("/")[0])


def _for_xarray(codec: Codec, array: ArraySpec) -> dict[str, JSON]:
    """Returns the attributes by which xarray finds an array's dimensions or its fill value.

    Zarr 2 needs the dimensions there. Zarr 3 needs `_FillValue`, with floats in base64.
    """

    def packed(number: float) -> str:
        return base64.b64encode(struct.pack("<d", number)).decode()

    fill = array.fill
    if array.dims is not None and codec.zarr_format == 2:
        return {"_ARRAY_DIMENSIONS": list(array.dims)}
    if array.dims is None or fill is None:
        return {}
    if isinstance(fill, bytes):
        return {"_FillValue": base64.b64encode(fill).decode()}
    if isinstance(fill, complex):
        return {"_FillValue": [packed(fill.real), packed(fill.imag)]}
    if array.dtype.kind == "u" and array.attrs.get("_Unsigned") == "false":
        # xarray cannot open the store unless this number fits the signed type.
        fill = np.array(fill, array.dtype).astype(f"i{array.dtype.itemsize}").item()
    return {"_FillValue": packed(fill) if isinstance(fill, float) else fill}


def _respell_records(members: dict[str, bytes], array: ArraySpec) -> None:
    """Rewrites a structured dtype's metadata as zarr 3.1 spells it.

    Later versions read that spelling, but write one that 3.1 cannot read.
    """
    with quiet():
        fields = [
            [name, zarr.dtype.parse_dtype(array.dtype[name], zarr_format=3).to_json(zarr_format=3)]
            for name in array.dtype.names or ()
        ]
    spelling = {
        "data_type": {"name": "structured", "configuration": {"fields": fields}},
        "fill_value": base64.b64encode(np.zeros((), array.dtype).tobytes()).decode(),
    }
    key, root = f"{array.path}/zarr.json", json.loads(members["zarr.json"])
    root["consolidated_metadata"]["metadata"][array.path] |= spelling
    members["zarr.json"] = json.dumps(root).encode()
    members[key] = json.dumps(json.loads(members[key]) | spelling).encode()


def read_consolidated(
    folder: Objects,
) -> tuple[dict[str, dict[str, JSON]], dict[str, Shape]] | None:
    """Reads every node's attributes and every array's shape, by path, from the root metadata.

    It returns None if the folder has no root.
    """
    try:
        if (data := folder.get("zarr.json")) is not None and not is_placeholder(data):
            root = json.loads(data)
            nodes = (root.get("consolidated_metadata") or {}).get("metadata", {})
            attrs = {path: doc.get("attributes", {}) for path, doc in ({"": root} | nodes).items()}
            return attrs, {p: tuple(doc["shape"]) for p, doc in nodes.items() if "shape" in doc}
        if (data := folder.get(".zmetadata")) is None or is_placeholder(data):
            return None
        attrs, shapes = {}, {}
        for key, doc in json.loads(data)["metadata"].items():
            path, _, name = key.rpartition("/")
            attrs.setdefault(path, {})
            if name == ".zattrs":
                attrs[path] = {k: v for k, v in doc.items() if k != "_ARRAY_DIMENSIONS"}
            elif name == ".zarray":
                shapes[path] = tuple(doc["shape"])
        return attrs, shapes
    except (ValueError, KeyError, AttributeError, TypeError):
        raise DamagedStore(
            f"The root metadata of {folder.location.name} is not valid.\n"
            'Write the store again with if_exists="replace".'
        ) from None
