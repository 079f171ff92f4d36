"""These rules make the draft: they choose which elements the store will have, and their types."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from beam_io.engine.combiner import Findings
from beam_io.engine.inputs import THE_STORE, Input, by_value
from beam_io.engine.target import REBUILD
from beam_io.h5ad.cells import metrics
from beam_io.h5ad.cells.filter_checks import check_categories, check_filters
from beam_io.h5ad.cells.normalisation import rescaled_type
from beam_io.h5ad.cells.summaries import NAN_COUNTS
from beam_io.h5ad.combine import recognition, stale_annotations, stale_statistics
from beam_io.h5ad.combine.column_types import extend_column, merge_columns
from beam_io.h5ad.combine.comparison import Verdict
from beam_io.h5ad.combine.counts import check_unlogged, common_scale, log_base
from beam_io.h5ad.combine.draft import AtlasDraft
from beam_io.h5ad.combine.gene_names import check_ids
from beam_io.h5ad.combine.genes import extend_genes, join_genes
from beam_io.h5ad.combine.sample_labels import check_label_column, choose_labels
from beam_io.h5ad.description import Column, Frame, Matrix, SampleDescription
from beam_io.h5ad.options import Options
from beam_io.text import listed


def make_draft(
    files: list[SampleDescription],
    options: Options,
    known: recognition.KnownSamples | None,
    answers: Sequence[Verdict],
) -> AtlasDraft:
    """Sets aside the files that the store has, and applies every rule to the others. It raises the
    conflicts of each stage together, so that one refusal lists them all."""
    existing, findings = known.atlas if known else None, Findings(options.accept)
    options = existing.options(options) if existing else options
    files, records = known.separate_new(answers, findings) if known else (files, None)
    recognition.check_distinct(files, findings)
    findings.raise_conflicts()
    draft = AtlasDraft(files, options, existing, findings, records)
    if not files:
        return draft
    earlier = (
        (existing.labels, [own.file for own in existing.state.samples]) if existing else ([], [])
    )
    draft.labels = choose_labels([file.input for file in files], *earlier)
    if shared := sorted(set(draft.labels).intersection(earlier[0])):
        findings.note(f"New files share a label with cells in the store: {listed(shared)}.")
    for text in dict.fromkeys(note for file in files for note in file.notes):
        draft.findings.note(text)
    _report_choices(draft)
    stale_statistics.leave_out(draft)
    _choose_genes(draft)
    draft.findings.raise_conflicts()
    _choose_matrices(draft)
    _check_values(draft)
    _choose_frames(draft)
    _choose_extras(draft)
    check_label_column(draft.files, draft.labels, options.label, findings)
    check_filters(draft.files, options, draft.frames["obs"], draft.matrices.get("X"), findings)
    if existing is None:
        check_categories(options, draft.frames["obs"], draft.labels, findings)
    draft.findings.raise_conflicts()
    return draft


def _report_choices(draft: AtlasDraft) -> None:
    """Notes which files took which entry of an option that lists several, and refuses the files
    that `keep_genes` does not fit."""
    takers: dict[str, dict[str, list[str]]] = {}
    for file, label in zip(draft.files, draft.labels, strict=True):
        for option, entry in file.chosen:
            takers.setdefault(option, {}).setdefault(entry, []).append(label)
    for option, entries in takers.items():
        each = (f"{entry} in {listed(labels, 10)}" for entry, labels in entries.items())
        draft.findings.note(f"{option} is {'; '.join(each)}.")
    if unfiltered := [file for file in draft.files if file.unfiltered]:
        others = listed(file.input.name for file in unfiltered[1:])
        draft.findings.conflict(
            unfiltered[0].unfiltered + f" It does not fit {others} either." * bool(others),
            "Write an expression over columns that every file has. If this is accepted, such a "
            "file keeps all its genes.",
            "missing-column",
        )


def _check_values(draft: AtlasDraft) -> None:
    """Checks that `normalize`, `log1p` and `n_top_genes` suit the values of X."""
    options, findings, existing = draft.options, draft.findings, draft.existing
    if NAN_COUNTS in options.accept:
        findings.warn(f'Any NaN in X counts as zero in all sums. Accepted as "{NAN_COUNTS}".')
    if options.rescales:
        check_unlogged(draft.files, options, findings)
    if not options.n_top_genes:
        return
    draft.log_base = log_base(draft.files, draft.scales.get("X"), options, findings)
    if existing and "X" in existing.scales and draft.log_base != existing.state.log_base:
        findings.conflict(
            "The store's highly variable genes took X to be on another scale than the new files "
            f"show, which is {draft.scales['X'].words}.",
            REBUILD,
        )
    if not options.log1p and draft.log_base is None:
        findings.note(
            "X is not logged, so n_top_genes marks the genes that scanpy would after log1p."
        )


def _choose_genes(draft: AtlasDraft) -> None:
    """Joins the files' var, and their raw/var if all have one. An append extends the store's."""
    existing, findings = draft.existing, draft.findings
    holders = draft.holders(lambda file: file.genes)
    lacking = draft.lacking(file.input for _, file in holders.get("raw/var", ()))
    if existing is not None and "raw/var" in existing.genes:
        if lacking:
            findings.conflict(f"The store has raw, and {listed(lacking)} has none.", REBUILD)
        draft.genes["raw/var"] = existing.genes["raw/var"]
    elif "raw/var" in holders and (lacking or existing is not None):
        findings.note(f"Left out raw, which is not in {listed(lacking) or 'the store'}.")
        del holders["raw/var"]
    for path, found in holders.items():
        pairs = [(genes, file.input) for genes, file in found]
        if existing is None:
            draft.genes[path], draft.unshared[path] = join_genes(pairs, draft.options, findings)
            check_ids(pairs, draft.genes[path].names, findings)
            continue
        if columns := [c.column.name for genes, _ in found for c in genes.columns]:
            findings.note(
                f"An append keeps the store's {path}, not the new files' {listed(columns, 20)}."
            )
        draft.genes[path] = extend_genes(pairs, draft.options, existing, findings)
        check_ids([(existing.gene_ids[path], THE_STORE), *pairs], draft.genes[path].names, findings)


def _choose_matrices(draft: AtlasDraft) -> None:
    """Decides which matrices the store has, and checks that each holds values on one scale."""
    stored = draft.existing.matrices if draft.existing else {}
    holders = draft.holders(lambda file: file.matrices)
    for path in dict.fromkeys([*stored, *holders]):
        found = holders.get(path, [])
        first = stored.get(path) or found[0][0]
        lacking = draft.lacking(file.input for _, file in found)
        if draft.existing and draft.existing.rows and path not in stored:
            lacking.append("the store")
        if first.genes and first.genes not in draft.genes:
            continue
        if path == "X" and lacking:
            draft.findings.conflict(
                f"There is no X in {listed(lacking)}, but there is one in "
                f"{listed(f.input.name for _, f in found) or 'the store'}.",
                "Keep the two kinds in separate stores, or in a new store choose a matrix that all "
                "have with x, or leave X out with drop.",
            )
        if path in stored or draft.keeps(path, lacking):
            draft.matrices[path] = _merge_matrix(draft, found, lacking, stored.get(path))
            known = draft.existing.input_scales if draft.existing else {}
            if scale := common_scale(path, [file for _, file in found], known, draft.findings):
                draft.scales[path] = scale


def _merge_matrix(
    draft: AtlasDraft,
    found: Sequence[tuple[Matrix, SampleDescription]],
    lacking: list[str],
    stored: Matrix | None,
) -> Matrix:
    """Returns the store's type for one matrix, which an append takes from `stored`.

    A new matrix is sparse if any file's is. Its dtype holds every file's values, and NaN too if it
    is dense and has gaps. `lacking` names the files that do not have the matrix.
    """
    variants = ([stored] if stored else []) + list(dict.fromkeys(matrix for matrix, _ in found))
    if variants[0].path == "X" and draft.options.rescales:
        variants = [replace(matrix, dtype=rescaled_type(matrix.dtype).str) for matrix in variants]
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
        choose = max if draft.options.join == "outer" else min
        tail = stored.tail if stored else choose(m.tail for m in variants)
        findings.note(
            f"{path} has {tail[0]} columns: its width differs between files, and the join is "
            f"{draft.options.join}."
        )
        if stored and any(m.tail > tail for m in variants):
            findings.conflict(f"{path} is wider in the new files than in the store.", REBUILD)
    alone = len(draft.files) == 1 and draft.existing is None
    sparse = any(m.sparse for m in variants) or (first.pairwise and not alone)
    holes = any(m.tail < tail for m, file in found if file.rows)
    if first.genes and not (stored.sparse if stored else sparse):
        zeros = first.genes == "var" and draft.options.genes is not None
        holes = not zeros and draft.lacks_genes(first.genes, (f for _, f in found if f.rows))
        if holes:
            findings.warn(
                f"{path} is dense, so it is NaN where a file lacks a gene, and so are scanpy's "
                'sums. A new store with join="inner" has no such gaps.'
            )
    holes = holes or bool(lacking)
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
    return Matrix(path, sparse, dtype.str, tail, max(m.source_chunks for m in variants))


def _choose_frames(draft: AtlasDraft) -> None:
    """Decides the columns and the index name of obs and of each data frame in obsm."""
    stored = draft.existing.frames if draft.existing else {}
    holders = draft.holders(lambda file: file.frames)
    before = ["the store"] if draft.existing and draft.existing.rows else []
    made = [draft.options.label, *metrics.stored_cell_metrics(draft.options)]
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
        for name in made if path == "obs" else ():
            if name in variants:
                del variants[name]
                draft.replaces(f"obs[{name!r}]")
        kept = {column.name: column for column in stored[path].columns} if path in stored else {}
        columns = []
        for name in dict.fromkeys([*kept, *variants]):
            what, own = f"{path}[{name!r}]", variants.get(name, {})
            lacking = draft.lacking(source for sources in own.values() for source in sources)
            if name in kept:
                columns.append(extend_column(what, kept[name], own, bool(lacking), draft.findings))
            elif draft.keeps(what, lacking + before):
                columns.append(merge_columns(what, own, bool(lacking + before), draft.findings))
        names = {stored[path].index_name} if path in stored else {f.index_name for f, _ in found}
        index_name = stale_annotations.index_name(path, names, draft.findings)
        shared = draft.options.index_unique is None and all(f.index_is_column for f, _ in found)
        shared &= path != "obs" or index_name not in made
        named = path in stored and any(column.name == index_name for column in columns)
        if named and not (shared and stored[path].index_is_column):
            draft.findings.conflict(
                f"{path}[{index_name!r}] is named like the store's index, but differs from it.",
                REBUILD
                if stored[path].index_is_column
                else "Rename the column in a step before the writer.",
            )
        draft.frames[path] = Frame(path, index_name, tuple(columns), shared)


def _choose_extras(draft: AtlasDraft) -> None:
    """Keeps each entry of uns, varm and varp that is the same in every file and still true of the
    store. An append adds none."""
    same_genes = {
        path: len({genes.names for genes, _ in found}) == 1
        for path, found in draft.holders(lambda file: file.genes).items()
        if path in draft.genes
    }
    stored = draft.existing.state.extras if draft.existing else None
    stale = stale_annotations.stale_palettes(
        draft.files, draft.frames["obs"], draft.genes, draft.options.label
    )
    left_out = []
    for path, found in draft.holders(lambda file: file.extras).items():
        extra = found[0][0]
        agreed = [other.digest for other, _ in found] == [extra.digest] * len(draft.files)
        genes = None if path.startswith("uns") else "raw/var" if path.startswith("raw/") else "var"
        agreed &= stored is None or stored.get(path) == extra.digest
        if not agreed or (genes and not same_genes.get(genes)):
            left_out.append(path)
        elif genes and stored is None and draft.lacks_genes(genes, draft.files[:1]):
            draft.findings.note(f"Left out {path}, which does not cover all of genes.")
        elif stored is None and path in stale:
            draft.findings.note(f"Left out {path}, as the categories that it colours have changed.")
        elif stored is None:
            draft.extras.append(extra)
    if left_out:
        others = "the store's" if stored is not None else "every file's"
        draft.findings.note(f"Left out what is not the same as {others}: {listed(left_out, 50)}.")
