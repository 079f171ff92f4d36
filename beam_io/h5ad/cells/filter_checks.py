"""These checks make sure that the metrics and filters mean, in every file, what the user
expects."""

import re
from collections.abc import Collection, Sequence

import numpy as np

from beam_io.engine.combiner import Findings
from beam_io.h5ad.cells import metrics
from beam_io.h5ad.cells.expression import INDEX, Expression
from beam_io.h5ad.combine import counts
from beam_io.h5ad.combine.gene_names import texts
from beam_io.h5ad.description import Frame, Genes, Matrix, SampleDescription
from beam_io.h5ad.options import Options
from beam_io.text import did_you_mean, listed

_GENES = "Gene Expression"
"""What Cell Ranger calls the features that are genes."""
_Holders = dict[Genes, list[str]]
"""The names of the files that have each distinct var."""


def check_filters(
    files: Sequence[SampleDescription],
    options: Options,
    obs: Frame,
    x: Matrix | None,
    findings: Findings,
) -> None:
    """Reports whatever would make `qc`, `keep_cells` or `min_cells` fail or mislead. `obs` and `x`
    are those that the store would have."""
    used = _used_metrics(files, options, obs, findings)
    needs_x: dict[str, object] = {
        "qc": options.qc,
        "min_cells": options.min_cells,
        "keep_cells": used,
    }
    needs_x |= {name: getattr(options, name) for name in ("normalize", "log1p", "n_top_genes")}
    if x is None or np.dtype(x.dtype).kind not in "biuf":
        for name in filter(needs_x.get, needs_x):
            findings.conflict(
                f"{name} needs X of numbers, which the store would not have.",
                f"Drop {name} (--{name.replace('_', '-')}), or choose a matrix with x.",
            )
    elif options.qc or used:
        wanted = metrics.stored_cell_metrics(options) or used
        counts.check_counts("qc" if options.qc else "keep_cells", wanted, files, findings)
        holders: _Holders = {}
        for file in (file for file in files if file.rows):
            holders.setdefault(file.var, []).append(file.input.name)
        _check_features(holders, findings)
        for name, pattern in (options.qc_vars or {}).items():
            _check_pattern(name, pattern, holders, used, findings)


def check_categories(
    options: Options, obs: Frame, labels: Sequence[str], findings: Findings
) -> None:
    """Warns if `keep_cells` names a category that no file has. Misspelt after `!=`, it would keep
    the very cells that were to go."""
    if options.keep_cells is None:
        return
    categories = {column.name: column.categories for column in obs.columns}
    for name, value in Expression.parse(options.keep_cells).matched:
        found = categories.get(name)
        known = labels if name == options.label else found.array().tolist() if found else ()
        if known and isinstance(value, str) and value not in known:
            findings.warn(
                f"keep_cells compares {name!r} with {value!r}, which no cell has."
                f"{did_you_mean(value, list(map(str, known)))} There are: {listed(known, 10)}."
            )


def _used_metrics(
    files: Sequence[SampleDescription], options: Options, obs: Frame, findings: Findings
) -> list[str]:
    """Returns the metrics that `keep_cells` uses. Any other name in it must be a column that every
    file has, or else a conflict is reported."""
    if options.keep_cells is None:
        return []
    names = Expression.parse(options.keep_cells).names
    own = [column.name for column in obs.columns] + ([options.label] if options.label else [])
    measured = [name for name in metrics.cell_metrics(options) if name not in own]
    for name in (name for name in names if name not in (*measured, options.label)):
        has = [any(column.name == name for column in f.frames[0].columns) for f in files]
        lacking = [f.input.name for f, it in zip(files, has, strict=True) if f.rows and not it]
        if lacking and (name in own or any(has)):
            findings.conflict(
                f"keep_cells uses {name!r}, which is no column of obs in {listed(lacking)}.",
                f"To compute it for every file, leave out the others' own (--drop obs/{name})."
                if name in metrics.cell_metrics(options)
                else "Give every file that column, in a step before the writer or by a sample "
                "sheet.",
                "missing-column" if name in own else None,
            )
        elif name not in (*own, INDEX):
            findings.conflict(
                f"keep_cells uses {name!r}, which is neither a column of obs nor a metric."
                f"{did_you_mean(name, own + measured)} There are: {listed(measured + own, 100)}.",
                "Put text in quotes, and a name with spaces in backticks. qc_vars and percent_top "
                "give more metrics.",
            )
    return [name for name in names if name in measured]


def _check_features(holders: _Holders, findings: Findings) -> None:
    """Warns if the metrics would count features that are not genes, such as antibodies."""
    kinds, files, column = set[str](), list[str](), ""
    for var, names in holders.items():
        for found in (c for c in var.columns if c.column.name.startswith("feature_type")):
            own = set(texts(found)) - {""}
            # CELLxGENE has a column of that name too, which says what kind of gene each is.
            if own - {_GENES} and (_GENES in own or "Antibody Capture" in own):
                kinds, files, column = kinds | own - {_GENES}, files + names, found.column.name
    if files:
        findings.warn(
            f"The metrics count {listed(sorted(kinds))} as genes, in {listed(files)}. For genes "
            f'alone, set keep_genes="{column} == {_GENES!r}" (--keep-genes).'
        )


def _check_pattern(
    name: str, pattern: str, holders: _Holders, used: Collection[str], findings: Findings
) -> None:
    """Reports the files in which a pattern of `qc_vars` matches no gene. That is a conflict if they
    seem to have such genes under other names, or if `keep_cells` relies on the pattern."""
    if not (unmatched := [v for v in holders if not metrics.members(pattern, v).array().any()]):
        return
    files = listed(file for var in unmatched for file in holders[var])
    what = f"The pattern {pattern!r} matches no gene of {files}, so pct_counts_{name} is 0 there."
    hidden = next(filter(None, (_other_name(pattern, var) for var in unmatched)), None)
    own = {f"{kind}_counts_{name}" for kind in ("total", "log1p_total", "pct")}
    example = f"Genes are named like {listed(_symbols(unmatched[0])[:3])}."
    if hidden:
        findings.conflict(f"{what} {hidden[0]}", hidden[1], "missing-genes")
    elif own.intersection(used):
        findings.conflict(
            f"{what} keep_cells would go by that. {example}",
            "Write a pattern that finds those genes in every file, or take the file off the list.",
            "missing-genes",
        )
    else:
        findings.warn(f"{what} {example}")


def _symbols(var: Genes) -> np.ndarray:
    return (var.symbols or [var.names])[0].array()


def _other_name(pattern: str, var: Genes) -> tuple[str, str] | None:
    """Looks for a gene that matches the pattern under another spelling, or in a column of var.
    Returns the finding and its remedy as sentences, or None."""
    loose = re.compile(pattern, re.IGNORECASE)
    for gene in _symbols(var):
        if loose.search(gene) or loose.search(re.sub("[._]", "-", gene)):
            return f"But there is {gene}.", (
                'Write a pattern for every spelling, like "(?i)^MT[-._]", or rename the genes in a '
                "step before the writer."
            )
    for found in var.columns:
        symbols = texts(found)
        at = [i for i, text in enumerate(symbols) if text and loose.search(text)]
        if at and len(set(symbols)) > len(symbols) / 2:
            listing = "|".join(map(re.escape, _symbols(var)[at][:20])) + "|..." * (len(at) > 20)
            return f"But var[{found.column.name!r}] has {symbols[at[0]]}.", (
                f"Say where the symbols are (--gene-symbols {found.column.name},index), or list "
                f'the present names of those genes in the pattern: "^({listing})$".'
            )
    return None
