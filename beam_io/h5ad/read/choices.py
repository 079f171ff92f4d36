"""This module applies the options of `OpenH5AD` to the elements of a file: which matrix is X, which
genes stay and how they are named, and what is left out."""

import re
from dataclasses import dataclass, replace
from typing import Self

import pandas as pd

from beam_io.errors import InvalidArgument, SchemaConflict
from beam_io.h5ad.cells.expression import Expression
from beam_io.h5ad.read import gene_choices, tree
from beam_io.h5ad.read.elements import FIXED, STACKED, Elements
from beam_io.h5ad.read.entries import Entries, Given, checked, first_of, in_order
from beam_io.h5ad.read.frames import StoredFrame, is_frame
from beam_io.h5ad.read.lazy_elements import encoding
from beam_io.text import did_you_mean, listed

_SLOTS = ("X", "obs", "var", "raw", *STACKED, *FIXED)


@dataclass(frozen=True)
class Choices:
    """The user's choices of what to read from each file."""

    x: Entries | None = None
    drop: tuple[str, ...] = ()
    var_index: Entries | None = None
    gene_symbols: Entries | None = None
    keep_genes: str | None = None

    @classmethod
    def of(
        cls,
        x: Given,
        drop: Given,
        var_index: Given,
        gene_symbols: Given = None,
        keep_genes: str | None = None,
    ) -> Self:
        """Checks the options as users give them, and brings them to one spelling."""
        given = [drop] if isinstance(drop, str) else drop or ()
        paths = {str(path).strip().strip("/") for path in given}
        paths = {"raw" if path == "raw/X" else path for path in paths}
        for path in paths:
            if (slot := path.partition("/")[0]) not in _SLOTS:
                raise InvalidArgument(
                    f"drop names {path!r}, which is no part of an AnnData."
                    f"{did_you_mean(slot, _SLOTS)} Write it like raw, obsm or layers/scaled."
                )
        return cls(
            _matrices(x),
            tuple(sorted(paths)),
            checked(var_index, "var_index", "name a column of var"),
            checked(gene_symbols, "gene_symbols", "name a column of var"),
            None if keep_genes is None else Expression.parse(keep_genes, "keep_genes").text,
        )

    @property
    def identity(self) -> tuple[object, ...]:
        """The choices as they go into a handle's view. Stores record views, so the last two count
        only if they are set."""
        more = self.gene_symbols, self.keep_genes
        return self.x, self.drop, self.var_index, *(more if any(more) else ())

    def apply(self, elements: Elements) -> None:
        """Changes `elements` in place. It reads nothing from the file but the frames of genes."""
        had = {f"{slot}/{name}" for slot, found in elements.mappings.items() for name in found}
        elements.log1p = "uns/log1p" in had
        self._choose_x(elements)
        expression = Expression.parse(self.keep_genes, "keep_genes") if self.keep_genes else None
        # Columns that the other options need are dropped only once they have them.
        needed = [f"/{name}" for name in self._columns()]
        late = {frame + end for frame in ("var", "raw/var") for end in ("", *needed)}
        late &= set(self.drop) if needed else set()
        unknown = [path for path in self.drop if path not in late and not _drop(elements, path)]
        if needed or expression:
            elements.frames["var"] = whole = elements.frame("var")
            if expression is not None:
                gene_choices.keep_genes(elements, whole, expression)
            gene_choices.name_genes(elements, whole, self.var_index, self.gene_symbols)
        for path in late:
            _drop(elements, path)
        elements.notes += [
            f"drop names {path!r}, which some or all files do not have."
            for path in unknown
            if path not in had
        ]
        elements.offered = tuple(_matrices_of(elements))

    def _columns(self) -> list[str]:
        """Returns the columns of var that the options may look at."""
        used = Expression.parse(self.keep_genes, "keep_genes").names if self.keep_genes else ()
        return [*in_order(self.var_index), *in_order(self.gene_symbols), *used]

    def _choose_x(self, elements: Elements) -> None:
        """Makes the first matrix of `x` that the file has its X."""
        known = _matrices_of(elements)
        elements.x = chosen = "X" if self.x is None else first_of(elements, "x", self.x, known)
        if chosen is None:
            others = [path for path in known if path != "X"]
            raise SchemaConflict(
                f"x={self.x!r}, but {elements.name} has no such matrix. Beside X it has: "
                f"{listed(others, 20) or 'none'}.\nChoose another x, or list several, of which "
                "each file takes the first that it has, as in layers/counts,raw,X."
            )
        if chosen == "raw":
            self._raw_as_x(elements)
        elif chosen != "X":
            elements.matrices["X"] = elements.mappings["layers"].pop(chosen.removeprefix("layers/"))

    def _raw_as_x(self, elements: Elements) -> None:
        """Makes raw's X and var the main ones. If raw has other genes, whatever was aligned to the
        old var is left out."""
        frames, mappings = elements.frames, elements.mappings
        if not _names(elements, "var").equals(_names(elements, "raw/var")):
            paths = [f"{s}/{name}" for s in ("layers", "varm", "varp") for name in mappings.pop(s)]
            elements.notes += [
                f"Left out {path}, which is aligned to other genes than those of raw."
                for path in paths
                if path not in self.drop and path.partition("/")[0] not in self.drop
            ]
        elif lent := (set(self._columns()) & set(frames["var"].columns)).difference(
            frames["raw/var"].columns
        ):
            # raw often has fewer columns than var.
            var = elements.frame("var")
            columns = {name: var[name].array for name in var if name in lent}
            frames["raw/var"] = elements.frame("raw/var").assign(**columns)
        frames["var"], elements.matrices["X"] = frames["raw/var"], elements.matrices["raw/X"]
        mappings["varm"] = mappings.get("varm", {}) | mappings.get("raw/varm", {})
        _drop(elements, "raw")


def _matrices(given: Given) -> Entries | None:
    """Checks `x`. The file's own X is the default, and so becomes None."""
    must = 'be "raw", "layers/NAME" or "X"'
    x = checked(given, "x", must)
    entries = in_order(x)
    if isinstance(x, str) and "," in x:
        # Whatever follows "layers/" may be the name of one layer.
        entries = entries[:1] if x.startswith("layers/") else entries[1:]
    for entry in entries:
        if not re.fullmatch("X|raw|raw/X|layers/.+", entry, re.DOTALL):
            raise InvalidArgument(f"x={given!r} must {must}, or list several.")
    return {"X": None, "raw/X": "raw"}.get(x, x) if isinstance(x, str) else x


def _matrices_of(elements: Elements) -> list[str]:
    """Returns the matrices with a column for each gene, as `x` spells them."""
    layers = [f"layers/{name}" for name in elements.mappings.get("layers", {})]
    return [*layers, *(path.removesuffix("/X") for path in elements.matrices)]


def _drop(elements: Elements, path: str) -> bool:
    """Removes the element or column at `path`. Returns False if it names one that is not there."""
    slot = "/".join(path.split("/")[: 2 if path.startswith("raw/") else 1])
    name = path[len(slot) + 1 :]
    if (frame := elements.frames.get(slot)) is not None:
        kept = [column for column in frame.columns if name not in ("", column)]
        if isinstance(frame, StoredFrame):
            elements.frames[slot] = replace(frame, columns={c: frame.columns[c] for c in kept})
        else:
            elements.frames[slot] = frame[kept]
        return not name or name in frame.columns
    if name:
        return _remove(elements.mappings.get(slot, {}), name)
    for parts in (elements.frames, elements.matrices, elements.mappings):
        for key in [key for key in parts if slot in (key, key.partition("/")[0])]:
            del parts[key]
    return True


def _remove(mapping: dict[str, object], path: str) -> bool:
    """Removes the entry at `path` from nested mappings, and returns whether it was there."""
    if path in mapping:
        del mapping[path]
        return True
    name, _, rest = path.partition("/")
    inner = mapping.get(name)
    if isinstance(inner, tree.Group) and encoding(inner) in ("", "dict") and not is_frame(inner):
        inner = mapping[name] = {key: inner[key] for key in inner}
    return isinstance(inner, dict) and _remove(inner, rest)


def _names(elements: Elements, path: str) -> pd.Index:
    """Returns a frame's index, without reading its columns."""
    if isinstance(frame := elements.frames[path], StoredFrame):
        frame = replace(frame, columns={}).load(path, elements.name)
    return frame.index.astype(object)
