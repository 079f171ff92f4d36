"""The parts of an AnnData, found in memory or in a file of any age."""

from dataclasses import dataclass, field
from typing import Any

import anndata
import h5py
import pandas as pd

from beam_io.formats.h5ad import extras, opening
from beam_io.formats.h5ad.matrices import sparse_form
from beam_io.formats.sniffing import File

_STACKED, _FIXED = ("layers", "obsm", "obsp"), ("uns", "varm", "varp")
_KNOWN = {"X", "obs", "var", "raw", "raw.X", "raw.var", "raw.varm", "raw.cat", *_STACKED, *_FIXED}


@dataclass
class Elements:
    """An AnnData's parts, each in memory or a node of an open file."""

    shape: tuple[int, int]
    obs: Any
    genes: dict[str, pd.DataFrame]
    stacked: dict[str, Any] = field(default_factory=dict)
    fixed: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def add(self, slot: str, mapping: Any) -> None:
        if slot in _STACKED:
            found = extras.children(slot, mapping, self.notes)
            self.stacked |= {f"{slot}/{name}": value for name, value in found.items()}
        else:
            self.fixed |= dict(extras.entries(slot, mapping, self.notes))


def from_anndata(data: anndata.AnnData, with_x: bool) -> Elements:
    elements = Elements(data.shape, data.obs, {"var": data.var})
    if with_x and data.X is not None:
        elements.stacked["X"] = data.X
    for slot in (*_STACKED, *_FIXED):
        elements.add(slot, getattr(data, slot))
    if data.raw is not None:
        elements.genes["raw/var"] = data.raw.var
        elements.stacked |= {"raw/X": data.raw.X} if with_x and data.raw.X is not None else {}
        elements.add("raw/varm", data.raw.varm)
    return elements


def from_file(file: File, shape: tuple[int, int]) -> Elements:
    root = file.hdf5
    if opening.is_legacy(file):
        with opening.legacy_annotations(file) as backed:
            elements = from_anndata(backed, with_x=False)
        elements.add("layers", root.get("layers", {}))
    else:
        elements = Elements(shape, root["obs"], {"var": anndata.io.read_elem(root["var"])})
        for slot in (*_STACKED, *_FIXED, "raw/varm"):
            elements.add(slot, root[slot] if isinstance(root.get(slot), h5py.Group) else {})
        if isinstance(root.get("raw"), h5py.Group) and "var" in root["raw"]:
            elements.genes["raw/var"] = anndata.io.read_elem(root["raw/var"])
        # Older scanpy kept its graphs in uns, and anndata moves them as it reads.
        for name in ("distances", "connectivities"):
            node = elements.fixed.get(f"uns/neighbors/{name}")
            if (sparse_form(node) or ("", getattr(node, "shape", None)))[1] == (shape[0], shape[0]):
                elements.stacked[f"obsp/{name}"] = elements.fixed.pop(f"uns/neighbors/{name}")
    elements.notes += [
        f"Left out {name!r}, which is no part of an AnnData." for name in root if name not in _KNOWN
    ]
    matrices = {"X": root.get("X"), "raw/X": root.get("raw.X") if "raw.X" in root else None}
    if isinstance(root.get("raw"), h5py.Group):
        matrices["raw/X"] = root["raw"].get("X")
    found = {
        p: node for p, node in matrices.items() if sparse_form(node) or getattr(node, "shape", None)
    }
    elements.stacked = found | elements.stacked
    return elements
