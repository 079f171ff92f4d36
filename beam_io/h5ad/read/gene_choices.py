"""This module applies `keep_genes`, `var_index` and `gene_symbols` to the elements of a file."""

import numpy as np
import pandas as pd

from beam_io.errors import SchemaConflict
from beam_io.h5ad.cells.expression import INDEX, Expression
from beam_io.h5ad.read.columns import names_of
from beam_io.h5ad.read.elements import Elements, Symbols
from beam_io.h5ad.read.entries import Entries, first_of, in_order
from beam_io.text import count, did_you_mean, listed

FORMER_NAME = "former_name"
"""The column of var that keeps the names which `var_index` replaces, if their index had no name."""


def keep_genes(elements: Elements, var: pd.DataFrame, expression: Expression) -> None:
    """Leaves out the genes of which the expression is not true. If the file lacks a column for it,
    all stay, and `elements.unfiltered` says so."""
    columns = {INDEX: var.index.array, var.index.name: var.index.array}
    columns |= {name: var[name].array for name in var}
    if lacking := [name for name in expression.names if name not in columns]:
        elements.unfiltered = (
            f"keep_genes uses {lacking[0]!r}, which is no column of var in {elements.name}."
            f"{did_you_mean(lacking[0], list(var))} Its columns are: "
            f"{listed(var.columns, 20) or 'none'}."
        )
        return
    used = pd.DataFrame({name: columns[name] for name in expression.names}, range(len(var)))
    if (keep := expression.holds(used)).all():
        return
    if not keep.any():
        raise SchemaConflict(
            f"keep_genes={expression.text!r} keeps no gene of {elements.name}.\n"
            "Check the expression against its var, or take the file off the list."
        )
    elements.kept_genes, elements.frames["var"] = keep, var[keep]
    elements.notes.append(f"keep_genes keeps {keep.sum():,} of {count(len(keep), 'gene')}.")


def name_genes(
    elements: Elements, whole: pd.DataFrame, var_index: Entries | None, gene_symbols: Entries | None
) -> None:
    """Names the genes by `var_index`, and notes where their symbols are. `whole` is var as it was
    before `keep_genes`."""
    var, column, symbols = elements.frame("var"), None, None
    if gene_symbols is not None:
        symbols = _column(elements, var, "gene_symbols", gene_symbols)
    if var_index is not None:
        # By itself, "index" is the column of that name if there is one.
        plain = var_index == INDEX and INDEX in var
        column = INDEX if plain else _column(elements, var, "var_index", var_index)
    if column is not None:
        _rename_genes(elements, column, whole)
    if symbols is not None:
        elements.symbols = Symbols(symbols, pd.Index(var[symbols]))
    elif column in var:
        former = var.index.name or FORMER_NAME
        names, kept = var.index, None if former in var else former
        elements.symbols = Symbols(kept, names, guessed=gene_symbols is None)


def _column(elements: Elements, var: pd.DataFrame, option: str, entries: Entries) -> str | None:
    """Returns the first of the entries that var has as a column, or None if that is its index. A
    column without any value is passed over."""
    columns = [name for name in var if var[name].notna().any() or var.empty]
    chosen = first_of(elements, option, entries, [INDEX, var.index.name, *columns])
    if chosen is None:
        wanted = in_order(entries)[-1]
        raise SchemaConflict(
            f"{option}={entries!r} gives no name to the genes in var of {elements.name}."
            f"{did_you_mean(wanted, set(var) - {wanted})} Its columns are: "
            f"{listed(var.columns, 20) or 'none'}.\nChoose a column that names every gene, or list "
            f'several, of which each file takes the first that it has. "{INDEX}" is its index.'
        )
    if option == "var_index" and chosen == var.index.name and chosen != INDEX:
        return chosen  # raw may have a column of that name.
    return None if chosen == INDEX or chosen not in var else chosen


def _rename_genes(elements: Elements, column: str, whole: pd.DataFrame) -> None:
    """Makes `column` the index of var and raw/var, and keeps the old names as a column. `whole` is
    var with all the file's genes."""
    for path in [path for path in ("var", "raw/var") if path in elements.frames]:
        frame = elements.frame(path)
        if column == frame.index.name and column not in frame:
            continue
        names = frame[column] if column in frame else _lent(whole, column, frame.index)
        if names.isna().any():
            raise SchemaConflict(
                f"var_index={column!r} gives no name to {listed(frame.index[names.isna()], 3)} in "
                f"{path} of {elements.name}.{did_you_mean(column, set(frame) - {column})} Its "
                f"columns are: {listed(frame.columns, 20) or 'none'}.\n"
                f"Choose a column that names every gene{'' if path == 'var' else ', or drop raw'}."
            )
        if (former := frame.index.name or FORMER_NAME) not in frame:
            old = frame.index
            frame = frame.assign(**{former: old if _is_text(old) else np.asarray(old, object)})
        new = pd.Index(names, copy=True).rename(None)
        elements.frames[path] = frame.set_axis(new if _is_text(new) else pd.Index(names_of(new)))


def _lent(var: pd.DataFrame, column: str, genes: pd.Index) -> pd.Series:
    """Returns a column of var for the genes of raw, which often has fewer columns."""
    if column in var and genes.equals(var.index):
        return var[column]  # Repeated names are no obstacle if the genes are the same.
    known = var[column] if column in var else pd.Series(dtype=object)
    return known[~known.index.duplicated(keep=False)].reindex(genes)


def _is_text(index: pd.Index) -> bool:
    """Whether an index has pandas' default type for text already, and so needs no conversion."""
    return index.dtype == pd.Index([""]).dtype and index.inferred_type == "string"
