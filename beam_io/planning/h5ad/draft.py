"""The first half of planning: which elements the store will have, and of what type."""

import collections
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from beam_io.errors import SchemaConflict
from beam_io.planning.h5ad import qc
from beam_io.planning.h5ad.base import Base
from beam_io.planning.h5ad.columns import REBUILD, extend_column, merge_columns
from beam_io.planning.h5ad.description import Column, Description, Extra, Frame, Matrix, Options
from beam_io.planning.h5ad.genes import Joined, join_genes
from beam_io.planning.h5ad.names import AtlasPool, choose_labels
from beam_io.planning.inputs import THE_STORE, Input, by_value, in_order
from beam_io.planning.layout import Findings, Stored
from beam_io.planning.values import Values
from beam_io.text import listed

T = TypeVar("T")
_STORED_NAME_HASHES = 1024


@dataclass(frozen=True)
class SparseTarget:
    width: int | None
    """None for obsp."""
    genes: Values | None


@dataclass
class Draft:
    files: list[Description]
    options: Options
    base: Base | None
    findings: Findings = field(default_factory=Findings)
    labels: list[str] = field(default_factory=list)
    genes: dict[str, Joined] = field(default_factory=dict)
    frames: dict[str, Frame] = field(default_factory=dict)
    matrices: dict[str, Matrix] = field(default_factory=dict)
    extras: list[Extra] = field(default_factory=list)
    name_hashes: list[int] = field(default_factory=list)

    @property
    def questions(self) -> dict[str, SparseTarget]:
        """The sparse matrices. A block must be counted if it is dense or loses columns."""
        return {
            path: SparseTarget(
                m.tail[0] if m.tail else None, self.genes[m.genes].names if m.genes else None
            )
            for path, m in self.matrices.items()
            if m.sparse
        }

    def holders(
        self, parts: Callable[[Description], Iterable[T]]
    ) -> dict[str, list[tuple[T, Description]]]:
        """By path, each file's part of that path."""
        found: dict[str, list[tuple[T, Description]]] = {}
        for file in self.files:
            for part in parts(file):
                found.setdefault(part.path, []).append((part, file))  # type: ignore[attr-defined]
        return found

    def lacking(self, holders: Iterable[Input]) -> list[str]:
        """The files with cells that are not among the holders."""
        have = {source.id for source in holders}
        return [file.input.name for file in self.files if file.rows and file.input.id not in have]

    def keeps(self, what: str, lacking: Sequence[str]) -> bool:
        """An inner join keeps only what every file has."""
        if lacking and self.options.join == "inner":
            self.findings.note(
                f"Left out {what}: the join is inner, and it is not in {listed(lacking)}."
            )
            return False
        return True


def make_draft(pool: AtlasPool, options: Options, stored: Stored | None) -> Draft:
    files = in_order(pool.items)
    ids = collections.Counter(file.input.id for file in files)
    if twice := [file.input.name for file in files if ids[file.input.id] > 1]:
        raise SchemaConflict(f"{listed(twice)} is listed twice.\nList each file once.")
    base = Base.load(stored) if stored is not None else None
    if stored is not None:
        files = [file for file in files if file.input.content not in stored.contents]
    draft = Draft(files, base.options(options) if base else options, base)
    if not files:
        return draft
    if base is not None:
        _refuse_new_versions(draft, base)
    draft.labels = choose_labels(
        [file.input for file in files], base.state["labels"] if base else []
    )
    for text in dict.fromkeys(note for file in files for note in file.notes):
        draft.findings.note(text)
    _choose_genes(draft)
    draft.findings.raise_conflicts()
    _choose_matrices(draft)
    _choose_frames(draft)
    _choose_extras(draft)
    _check_names(draft, pool)
    if draft.options.qc and "X" not in draft.matrices:
        draft.findings.conflict("qc needs X, which the store would not have.", "Drop qc (--qc).")
    draft.findings.raise_conflicts()
    return draft


def _refuse_new_versions(draft: Draft, base: Base) -> None:
    """Cells have no coordinate that would reveal a file's second arrival as an overlap."""
    names, labels = set(base.state["files"]), set(base.state["labels"])
    known = [f.input for f in draft.files if f.input.name in names or f.input.label in labels]
    if reused := [source.name for source in known if source.anonymous]:
        draft.findings.warn(
            f"The store has other cells under {listed(reused)}. If that is an earlier version of "
            "the same sample, it now has both."
        )
    if again := [source.name for source in known if not source.anonymous]:
        draft.findings.conflict(
            f"The store has cells from {listed(again)}, which has changed since, or is read "
            "another way.",
            'Take it off the list, or rebuild the store with if_exists="replace".',
        )


def _choose_genes(draft: Draft) -> None:
    base, findings = draft.base, draft.findings
    holders = draft.holders(lambda file: file.genes)
    lacking = draft.lacking(file.input for _, file in holders.get("raw/var", ()))
    if base is not None and "raw/var" in base.genes:
        if lacking:
            findings.conflict(f"The store has raw, and {listed(lacking)} has none.", REBUILD)
        draft.genes["raw/var"] = Joined(base.genes["raw/var"])
    elif "raw/var" in holders and (lacking or base is not None):
        findings.note(f"Left out raw, which is not in {listed(lacking) or 'the store'}.")
        del holders["raw/var"]
    for path, found in holders.items():
        pairs = [(genes, file.input) for genes, file in found]
        if base and (columns := [c.column.name for genes, _ in found for c in genes.columns]):
            findings.note(
                f"An append keeps the store's {path}, not the new files' {listed(columns, 20)}."
            )
        if joined := join_genes(
            pairs, draft.options.join, base.genes[path] if base else None, findings
        ):
            draft.genes[path] = joined


def _choose_matrices(draft: Draft) -> None:
    stored = draft.base.matrices if draft.base else {}
    holders = draft.holders(lambda file: file.matrices)
    for path in dict.fromkeys([*stored, *holders]):
        found = holders.get(path, [])
        first = stored.get(path) or found[0][0]
        lacking = draft.lacking(file.input for _, file in found)
        lacking += ["the store"] if draft.base and draft.base.rows and path not in stored else []
        if first.genes and first.genes not in draft.genes:
            continue
        if path in stored or draft.keeps(path, lacking):
            draft.matrices[path] = _merge_matrix(draft, found, lacking, stored.get(path))


def _merge_matrix(
    draft: Draft,
    found: Sequence[tuple[Matrix, Description]],
    lacking: list[str],
    stored: Matrix | None,
) -> Matrix:
    """Sparse if any file's is, in a type that holds every file's values."""
    variants = list(
        dict.fromkeys([*([stored] if stored else []), *(matrix for matrix, _ in found)])
    )
    first, findings = variants[0], draft.findings
    path = first.path
    if len({(len(m.tail), m.tail[1:], m.dtype == "|O") for m in variants}) > 1:
        forms = [(f"{np.dtype(m.dtype)} rows of shape {m.tail}", file.input) for m, file in found]
        if stored is not None:
            forms.append((f"{np.dtype(stored.dtype)} rows of shape {stored.tail}", THE_STORE))
        findings.conflict(
            f"{path} has {by_value(forms)}.", "Reshape or drop it in a step before the writer."
        )
        return first

    tail = first.tail
    if first.genes:
        tail = draft.genes[first.genes].names.shape
    elif len({m.tail for m in variants}) > 1:
        tail = (
            stored.tail
            if stored
            else (max if draft.options.join == "outer" else min)(m.tail for m in variants)
        )
        findings.note(
            f"{path} has {tail[0]} columns: its width differs between files, and the join is "
            f"{draft.options.join}."
        )
        if stored and any(m.tail > tail for m in variants):
            findings.conflict(f"{path} is wider in the new files than in the store.", REBUILD)
    holes = bool(lacking) or any(m.tail < tail for m, file in found if file.rows)
    alone = len(draft.files) == 1 and draft.base is None
    sparse = any(m.sparse for m in variants) or (first.pairwise and not alone)
    dtype = np.result_type(*(m.dtype for m in variants))
    if sparse and dtype == np.float16:
        dtype = np.dtype(np.float32)
    if holes and not sparse and dtype.kind in "biu":
        dtype = np.dtype(np.float64)

    if stored is not None:
        sparse, dtype = stored.sparse, np.dtype(stored.dtype)
        if not sparse and (first.pairwise or (holes and dtype.kind in "biu")):
            findings.conflict(
                f"{path} is dense {dtype} in the store, and cannot hold the gaps that the new "
                "files leave.",
                REBUILD,
            )
    else:
        if any(m.dtype != dtype.str for m in variants):
            findings.note(f"{path} is widened to {dtype}, to hold every file's values.")
        if sparse and not all(m.sparse for m in variants):
            findings.note(f"{path} is stored sparse, though some files hold it dense.")
    if lacking:
        findings.note(
            f"{path} is {'zero' if sparse else 'NaN'} for the cells of {listed(lacking)}, where it "
            "is absent."
        )
    return Matrix(path, sparse, dtype.str, tail, max(m.grain for m in variants))


def _choose_frames(draft: Draft) -> None:
    stored = draft.base.frames if draft.base else {}
    holders = draft.holders(lambda file: file.frames)
    before = ["the store"] if draft.base and draft.base.rows else []
    for path in dict.fromkeys([*stored, *holders]):
        found = holders.get(path, [])
        if path in draft.matrices:
            draft.findings.conflict(
                f"{path} is a data frame in "
                f"{listed(f.input.name for _, f in found) or 'the store'} but an array elsewhere.",
                "Convert it in a step before the writer.",
            )
        if path not in stored and before:
            draft.findings.note(f"Left out {path}, a data frame that the store lacks.")
            continue
        if path not in stored and not draft.keeps(path, draft.lacking(f.input for _, f in found)):
            continue
        variants: dict[str, dict[Column, list[Input]]] = {}
        for frame, file in found:
            for column in frame.columns:
                variants.setdefault(column.name, {}).setdefault(column, []).append(file.input)
        if path == "obs":
            _make_way(draft, variants)
        kept = {column.name: column for column in stored[path].columns} if path in stored else {}
        columns = []
        for name in dict.fromkeys([*kept, *variants]):
            what, own = f"{path}[{name!r}]", variants.get(name, {})
            lacking = draft.lacking(source for sources in own.values() for source in sources)
            if name in kept:
                columns.append(extend_column(what, kept[name], own, bool(lacking), draft.findings))
            elif draft.keeps(what, lacking + before):
                columns.append(merge_columns(what, own, bool(lacking + before), draft.findings))
        names = {frame.index_name for frame, _ in found}
        index_name = (
            stored[path].index_name if path in stored else names.pop() if len(names) == 1 else None
        )
        if path in stored and any(column.name == index_name for column in columns):
            draft.findings.conflict(
                f"The new files have a column named like the index of {path}.", REBUILD
            )
        draft.frames[path] = Frame(path, index_name, tuple(columns))


def _make_way(draft: Draft, variants: dict[str, Any]) -> None:
    """The label and the metrics replace columns of their names."""
    made = [draft.options.label, *(column.name for column in qc.CELL_COLUMNS if draft.options.qc)]
    for name in made:
        if name is not None and variants.pop(name, None):
            draft.findings.note(
                f"obs[{name!r}] of the files is replaced by the one that this job makes."
            )


def _choose_extras(draft: Draft) -> None:
    """An element without a cell axis is kept if it is the same in every file."""
    same_genes = {
        path: all(genes.names == draft.genes[path].names for genes, _ in found)
        for path, found in draft.holders(lambda file: file.genes).items()
        if path in draft.genes
    }
    stored = draft.base.state["extras"] if draft.base else None
    left_out = []
    for path, found in draft.holders(lambda file: file.extras).items():
        extra = found[0][0]
        agreed = len(found) == len(draft.files) and all(
            other.digest == extra.digest for other, _ in found
        )
        genes = None if path.startswith("uns") else "raw/var" if path.startswith("raw/") else "var"
        if (
            not agreed
            or (genes and not same_genes.get(genes))
            or (stored is not None and stored.get(path) != extra.digest)
        ):
            left_out.append(path)
        elif stored is None:
            draft.extras.append(extra)
    if left_out:
        others = "the store's" if stored is not None else "every file's"
        draft.findings.note(f"Left out what is not the same as {others}: {listed(left_out, 50)}.")


def _check_names(draft: Draft, pool: AtlasPool) -> None:
    ids = [file.input.id for file in draft.files]
    known = np.array(draft.base.state["name_hashes"] if draft.base else [], np.uint64)
    if draft.options.index_unique is None and (repeating := set(pool.names.repeating(ids, known))):
        names = listed(file.input.name for file in draft.files if file.input.id in repeating)
        draft.findings.warn(
            f"Cell names repeat across files, in {names}. "
            'Set index_unique="-" (--index-unique -) to give each its file\'s label as a suffix.'
        )
    draft.name_hashes = pool.names.lowest(ids, known, _STORED_NAME_HASHES)
