"""Joining the inputs' genes, and merging what their var frames say about them."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from beam_io.planning.h5ad.columns import REBUILD, Conversion, as_index, blank, merge_columns
from beam_io.planning.h5ad.description import Column, GeneColumn, Genes
from beam_io.planning.inputs import Input
from beam_io.planning.layout import Findings
from beam_io.planning.values import Values
from beam_io.text import count, listed


@dataclass(frozen=True)
class Joined:
    names: Values
    index_name: str | None = None
    columns: list[tuple[Column, tuple[np.ndarray, ...]]] = field(default_factory=list)
    """Each with its arrays."""


@functools.lru_cache(maxsize=4)
def positions(own: Values, joined: Values) -> np.ndarray | None:
    """Where each of an input's genes goes, or -1. None if they stay where they are."""
    if own == joined:
        return None
    return as_index(joined).get_indexer(own.array()).astype(np.int32)


def join_genes(
    holders: Sequence[tuple[Genes, Input]], join: str, stored: Values | None, findings: Findings
) -> Joined | None:
    """Identical lists keep their order. Otherwise a union is sorted, as in `anndata.concat`."""
    path = holders[0][0].path
    lists: dict[Values, list[str]] = {stored: ["the store"]} if stored else {}
    for genes, source in holders:
        lists.setdefault(genes.names, []).append(source.name)
    names = next(iter(lists))
    if len(lists) > 1:
        union, common, ambiguous, unknown = set[str](), None, [], []
        for own, files in lists.items():
            items = own.array().tolist()
            if len(distinct := set(items)) < len(items):
                twice = pd.Index(items)[pd.Index(items).duplicated()]
                ambiguous.append(f"{listed(files, 2)} ({listed(twice, 3)})")
            if stored and union and (new := distinct - union):
                unknown.append(f"{listed(files, 2)} ({listed(sorted(new), 3)})")
            else:
                union |= distinct
            common = distinct if common is None else common & distinct
        if ambiguous:
            findings.conflict(
                f"The files' genes in {path} differ, and duplicate names make the join ambiguous: "
                f"{listed(ambiguous)}.",
                "Call var_names_make_unique() in a step before the writer.",
            )
        elif unknown:
            findings.conflict(
                f"These files have genes that the store's {path} lacks: {listed(unknown)}.", REBUILD
            )
        elif not common and join == "inner" and not stored:
            findings.conflict(
                f"No gene in {path} is common to "
                f"{listed(f for files in lists.values() for f in files)}.",
                'Check that they name genes alike (symbols or IDs), or use join="outer".',
            )
        elif not stored:
            kept = (
                sorted(union)
                if join == "outer"
                else [n for n in names.array() if n in (common or ())]
            )
            names = Values.of(np.array(kept, object), compress=True)
            verb = f"keeps {len(kept):,} of" if join == "inner" else "keeps all"
            findings.note(
                f"The files' genes in {path} differ. The {join} join {verb} "
                f"{count(len(union), 'gene')}."
            )
        if ambiguous or unknown or not (common or stored or join == "outer"):
            return None
    if stored:
        return Joined(names)
    index_names = {genes.index_name for genes, _ in holders}
    index_name = index_names.pop() if len(index_names) == 1 else None
    return Joined(names, index_name, _merge_frames(holders, names, findings))


def _merge_frames(
    holders: Sequence[tuple[Genes, Input]], names: Values, findings: Findings
) -> list[tuple[Column, tuple[np.ndarray, ...]]]:
    """Each gene takes the first value that is present."""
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
    merged = {
        n: merge_columns(f"{path}[{n!r}]", found, False, findings) for n, found in variants.items()
    }
    if len(findings.conflicts) > known:
        return []

    values = {
        n: np.full(size, blank("<i4" if c.categories else c.dtype, bool(c.categories)))
        for n, c in merged.items()
    }
    unset = {name: np.ones(size, bool) for name in merged}
    clashes: dict[str, dict[str, str]] = {}
    for own_names, own, source in offers:
        name = own.column.name
        what = f"{path}[{name!r}] in {source.name}"
        conversion = Conversion.between(own.column, replace(merged[name], masked=True), what)
        offered, missing = conversion.apply(own.values.array(), own.missing.array())
        at = np.arange(size) if (moved := positions(own_names, names)) is None else moved
        usable = ~missing & (at >= 0)
        at, offered = at[usable], offered[usable]
        new = unset[name][at]
        for gene in at[~new & (values[name][at] != offered)][:6]:
            clashes.setdefault(name, {}).setdefault(as_index(names)[gene], source.name)
        values[name][at[new]], unset[name][at] = offered[new], False
    for name, found in clashes.items():
        genes_in_files = listed(f"{gene} in {file}" for gene, file in found.items())
        findings.note(
            f"{path}[{name!r}] has conflicting values, and the first is kept. Not kept: "
            f"{genes_in_files}."
        )

    columns: list[tuple[Column, tuple[np.ndarray, ...]]] = []
    for name, column in merged.items():
        can_mask = column.categories is None and np.dtype(column.dtype).kind in "biuO"
        masked = can_mask and bool(unset[name].any() or (column.masked and not column.is_text))
        columns.append((replace(column, masked=masked), (values[name], unset[name])[: 1 + masked]))
    return columns
