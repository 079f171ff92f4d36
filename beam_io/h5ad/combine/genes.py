"""This module joins the inputs' genes, and merges what their var frames say about them."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from beam_io.engine.combiner import Findings
from beam_io.engine.inputs import THE_STORE, Input
from beam_io.h5ad import column_conversion
from beam_io.h5ad.cells import metrics, variable_genes
from beam_io.h5ad.column_conversion import Conversion, as_index, blank_cell
from beam_io.h5ad.combine import gene_names, stale_annotations
from beam_io.h5ad.combine.column_types import extend_column, merge_columns, with_categories
from beam_io.h5ad.combine.existing import ExistingAtlas
from beam_io.h5ad.description import Column, GeneColumn, Genes
from beam_io.h5ad.options import Options
from beam_io.text import count, listed
from beam_io.values import Values

_NAME_ALIKE = "Make the files name genes alike (symbols or IDs), with var_index or in a step."


@functools.lru_cache(maxsize=4)
def positions(own: Values, joined: Values) -> np.ndarray | None:
    """Returns the position of each of an input's genes in the joined list, or -1. If the lists are
    equal it returns None."""
    if own == joined:
        return None
    return as_index(joined).get_indexer(own.array()).astype(np.int32)


@dataclass(frozen=True)
class GeneOrder:
    """The genes of the store, and how an input's genes map onto them."""

    names: Values
    """The joined genes, before `min_cells` drops any."""
    kept: Values | None = None
    """A mask of the joined genes that the store keeps, or None if it keeps all."""

    @property
    def size(self) -> int:
        return int(self.kept.array().sum()) if self.kept else self.names.shape[0]

    def positions(self, own: Values) -> np.ndarray | None:
        """Returns the store's column for each of an input's genes, or -1. None means that none
        moves."""
        joined = positions(own, self.names)
        if self.kept is None:
            return joined
        kept = self.kept.array()
        places = np.where(kept, kept.cumsum() - 1, -1).astype(np.int32)
        return places if joined is None else np.where(joined < 0, -1, places[joined])

    def loses(self, own: Values) -> bool:
        """Whether the store leaves out any of an input's genes."""
        return (at := self.positions(own)) is not None and bool((at < 0).any())

    def measured(self, own: Values) -> np.ndarray:
        """Returns a mask of the store's genes that an input has."""
        at = self.positions(own)
        return np.ones(self.size, bool) if at is None else np.isin(np.arange(self.size), at)

    def taken(self, own: Values) -> np.ndarray | None:
        """Returns the input's position for each of the store's genes, all of which it must have.
        None means that none moves."""
        return None if (at := self.positions(own)) is None else at.argsort()[(at < 0).sum() :]

    def dropped(self) -> list[str]:
        return self.names.array()[~self.kept.array()].tolist() if self.kept else []

    def keep(self, genes: Genes) -> Genes:
        """Returns the frame without the dropped genes. In an append its columns cover only the new
        genes, which come last."""
        if self.kept is None:
            return genes
        kept = self.kept.array()

        def of(values: Values) -> Values:
            return Values.of(values.array()[kept[kept.size - values.shape[0] :]], values.compressed)

        columns = (GeneColumn(c.column, of(c.values), of(c.missing)) for c in genes.columns)
        return replace(genes, names=of(genes.names), columns=tuple(columns))


Holders = Sequence[tuple[Genes, Input]]
"""Each input's var, or each input's raw/var, paired with that input."""


def join_genes(holders: Holders, options: Options, findings: Findings) -> tuple[Genes, list[str]]:
    """Returns a new store's genes, and the names that an inner join leaves out.

    Identical lists keep their order. Otherwise a union is sorted, as in `anndata.concat`.
    """
    path, names, unshared = holders[0][0].path, holders[0][0].names, []
    if path == "var" and options.genes is not None:
        union, _ = _compare(holders, names := _as_values(options.genes), "genes", False, findings)
        if (unknown := [name for name in options.genes if name not in union]) == options.genes:
            findings.conflict(
                f"No file has any of genes ({listed(unknown, 3)}). Theirs are named like "
                f"{listed(sorted(union), 3)}.",
                "Name the genes as the files do, or choose their names with var_index.",
            )
        elif unknown:
            findings.warn(f"No file has {len(unknown):,} of genes: {listed(unknown, 10)}.")
    elif len({genes.names for genes, _ in holders}) > 1:
        union, common = _compare(holders, names, holders[0][1].name, True, findings)
        inner = options.join == "inner"
        if inner and not common:
            findings.conflict(
                f"No gene in {path} is common to {listed(source.name for _, source in holders)}.",
                f'{_NAME_ALIKE} If they do, use join="outer".',
            )
        kept = [name for name in names.array() if name in common] if inner else sorted(union)
        names, unshared = _as_values(kept), sorted(union - common) if inner else []
        verb = f"keeps {len(kept):,} of" if inner else "keeps all"
        findings.note(
            f"The files' genes in {path} differ. The {options.join} join {verb} "
            f"{count(len(union), 'gene')}."
        )
    index_name = stale_annotations.index_name(
        path, {genes.index_name for genes, _ in holders}, findings
    )
    columns = () if findings.conflicts else tuple(_merge_frames(holders, names, None, findings))
    return Genes(path, index_name, names, columns), unshared


def extend_genes(
    holders: Holders, options: Options, existing: ExistingAtlas, findings: Findings
) -> Genes:
    """Returns the store's genes followed by those that `new_genes` lets an append add. The columns
    of the result cover only the added genes."""
    stored = existing.genes[path := holders[0][0].path]
    if all(genes.names == stored.names for genes, _ in holders):
        return stored
    adds = options.new_genes == "add" and not (path == "var" and options.genes)
    union, _ = _compare(holders, stored.names, THE_STORE.name, adds, findings)
    new = sorted(union - set(stored.names.array()) - existing.dropped_genes(path))
    if not new or (path == "var" and options.genes) or findings.conflicts:
        return stored
    if options.new_genes == "error":
        lists = {genes.names: source.name for genes, source in reversed(holders)}
        own = {name: sorted(set(names.array()).intersection(new)) for names, name in lists.items()}
        files = (f"{name} ({listed(genes, 3)})" for name, genes in reversed(own.items()) if genes)
        findings.conflict(
            f"These files have genes that the store's {path} lacks: {listed(files)}.",
            'Set new_genes (--new-genes) to "add" or "drop".',
        )
        return stored
    verb = "Added to" if adds else "Left out, as they are not in"
    findings.note(f"{verb} the store's {path}: {count(len(new), 'gene')}, {listed(new)}.")
    if not adds:
        return stored
    fixed = [
        p for p, matrix in existing.matrices.items() if matrix.genes == path and not matrix.sparse
    ]
    fixed += [p for p in existing.state.extras if p.startswith((f"{path}m/", f"{path}p/"))]
    if fixed:
        findings.conflict(
            f"Genes cannot be added to a store with a dense matrix, varm or varp: {listed(fixed)}.",
            'Set new_genes="drop", or rebuild the store with if_exists="replace".',
        )
    made = metrics.gene_columns(options) if options.qc and path == "var" else []
    made += variable_genes.columns(options) if path == "var" else []
    taken = {*(column.name for column in made), *((path == "var" and options.qc_vars) or ())}
    known = [column for column in existing.gene_columns[path] if column.name not in taken]
    columns = tuple(_merge_frames(holders, _as_values(new), known, findings))
    return replace(stored, names=_as_values([*stored.names.array(), *new]), columns=columns)


def _as_values(names: Sequence[str]) -> Values:
    return Values.of(np.array(names, object), compress=True)


def _compare(
    holders: Holders, first: Values, owner: str, keeps_all: bool, findings: Findings
) -> tuple[set[str], set[str]]:
    """Returns the union of the files' genes, and the genes that they all share with `first`.

    It reports names that are ambiguous, of another scheme or spelled in two ways. `owner` says
    whose list `first` is, and `keeps_all` that genes outside it reach the store too.
    """
    path, known = holders[0][0].path, set(firsts := first.array())
    lists: dict[Values, list[str]] = {}
    for genes, source in holders:
        lists.setdefault(genes.names, []).append(source.name)
    # Two panels with few genes in common are named alike if a list of all genes has them both.
    bridge = set(longest := max(lists, key=lambda own: own.shape[0]).array())
    if gene_names.named_apart(firsts, longest, len(known & bridge)):
        bridge.clear()
    union, common, ambiguous, foreign = set[str](), set(known), [], []
    for own, files in ({first: [owner]} | lists).items():
        items = own.array()
        if len(names := set(items)) < len(items):
            repeats = pd.Index(items)[pd.Index(items).duplicated()]
            if twice := [name for name in repeats if keeps_all or name in known]:
                ambiguous.append(f"{listed(files, 2)} ({listed(twice, 3)})")
        apart = own != first and gene_names.named_apart(items, firsts, len(names & known))
        if apart and gene_names.named_apart(items, longest, len(names & bridge)):
            foreign += [f"{file} (like {items[0]})" for file in files]
        union |= names if own in lists else set()
        common &= names
    if ambiguous:
        findings.conflict(
            f"The files' genes in {path} differ, and duplicate names make the join ambiguous: "
            f"{listed(ambiguous)}.",
            "Name the genes by their IDs with var_index, or call var_names_make_unique() on each "
            f"handle in a step before the writer{', in a new store' * (owner == THE_STORE.name)}.",
        )
    if foreign:
        findings.conflict(
            f"Few genes in {path} are shared between {owner} (like {firsts[0]}) and "
            f"{listed(foreign)}.",
            _NAME_ALIKE,
            "gene-names",
        )
    else:
        every = known | union
        owners = [(first, owner), *((own, files[0]) for own, files in lists.items())]
        gene_names.check_spellings(
            path, owners, every - common, every if keeps_all else known, findings
        )
    return union, common


def _merge_frames(
    holders: Holders, names: Values, stored: Sequence[Column] | None, findings: Findings
) -> Iterator[GeneColumn]:
    """Yields the merged columns of var for the genes `names`. Each gene takes the first value that
    any file has for it. An append gets only the `stored` columns."""
    path, size = holders[0][0].path, names.shape[0]
    variants: dict[str, dict[Column, list[Input]]] = {}
    distinct: dict[Values, dict[GeneColumn, Input]] = {}
    offers: list[tuple[Values, GeneColumn, Input]] = []
    for genes, source in holders:
        for own in genes.columns:
            variants.setdefault(own.column.name, {}).setdefault(own.column, []).append(source)
            if distinct.setdefault(genes.names, {}).setdefault(own, source) is source:
                offers.append((genes.names, own, source))
    known = len(findings.conflicts)
    merged = {}
    for name, found in variants.items() if stored is None else ():
        merged[name] = merge_columns(f"{path}[{name!r}]", found, False, findings)
    for column in stored or ():
        what, found = f"{path}[{column.name!r}]", variants.get(column.name, {})
        plain = [
            column_conversion.distinct(own.values.array(), own.missing.array())
            for _, own, _ in offers
            if own.column.name == column.name and not (own.column.categories or own.column.empty)
        ]
        column = extend_column(what, column, found, False, findings)
        merged[column.name] = (
            column if findings.conflicts else with_categories(what, column, plain, findings)
        )
    if len(findings.conflicts) > known:
        return

    values = {name: np.full(size, blank_cell(column)) for name, column in merged.items()}
    unset = {name: np.ones(size, bool) for name in merged}
    clashes: dict[str, dict[str, str]] = {}
    for own_names, own, source in offers:
        if (name := own.column.name) not in merged:
            continue
        what = f"{path}[{name!r}] in {source.name}"
        convert = Conversion.between(own.column, replace(merged[name], masked=True), what)
        offered, missing = convert.apply(own.values.array(), own.missing.array())
        at = np.arange(size) if (moved := positions(own_names, names)) is None else moved
        usable = ~missing & (at >= 0)
        at, offered = at[usable], offered[usable]
        new = unset[name][at]
        for gene in at[~new & (values[name][at] != offered)][:6]:
            clashes.setdefault(name, {}).setdefault(as_index(names)[gene], source.name)
        values[name][at[new]], unset[name][at] = offered[new], False
    for name, clashing in clashes.items():
        genes_in_files = listed(f"{gene} in {file}" for gene, file in clashing.items())
        findings.note(
            f"{path}[{name!r}] has conflicting values, and the first is kept. Not kept: "
            f"{genes_in_files}."
        )

    for name, column in merged.items():
        can_mask = column.categories is None and np.dtype(column.dtype).kind in "biuO"
        masked = can_mask and bool(unset[name].any() or (column.masked and not column.is_text))
        if stored is None:
            column = replace(column, masked=masked)
        elif masked and unset[name].any():
            extend_column(f"{path}[{name!r}]", column, {}, True, findings)
        yield GeneColumn(column, Values.of(values[name]), Values.of(unset[name]))
