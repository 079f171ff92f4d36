"""This module works out which cells and genes stay, once every input has been screened."""

import collections
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from beam_io.errors import SchemaConflict
from beam_io.h5ad.cells.screening import Screened
from beam_io.h5ad.combine.draft import AtlasDraft
from beam_io.h5ad.combine.genes import GeneOrder
from beam_io.h5ad.description import Tally
from beam_io.text import count, listed
from beam_io.values import Values

_FILES_IN_A_NOTE = 20


@dataclass(frozen=True)
class Kept:
    """The cells and genes that `keep_cells` and `min_cells` leave."""

    rows: Mapping[str, int]
    """The number of cells that stay, by input ID."""
    masks: Mapping[str, Values]
    """A mask of the cells that stay, for each input that loses any."""
    genes: Mapping[str, GeneOrder]
    """The genes of var and raw/var, with a mask of those that stay."""
    tallies: Mapping[tuple[str, str], list[tuple[int, Tally]]]
    """The first row and the tally of each screened block, by input ID and sparse matrix."""

    @classmethod
    def of(cls, draft: AtlasDraft, screened: Sequence[Screened]) -> Self:
        """Merges the results of screening, and notes in the draft's findings how much is kept."""
        rows, masks = {file.input.id: file.rows for file in draft.files}, {}
        parts, tallies = collections.defaultdict(list), collections.defaultdict(list)
        for found in sorted(screened, key=lambda found: found.start):
            if found.keep is not None:
                parts[found.input_id].append(found.keep)
            for path, start, tally in found.tallies:
                tallies[found.input_id, path].append((start, tally))
        for input_id, own in parts.items():
            if not (mask := np.concatenate([part.array() for part in own])).all():
                rows[input_id], masks[input_id] = int(mask.sum()), Values.of(mask, compress=True)
        if draft.options.keep_cells is not None:
            _report_cells(draft, list(rows.values()))
            _report_spread(draft, screened)
        genes = draft.gene_orders
        if draft.options.min_cells is not None:
            genes["var"] = _without_rare(draft, genes["var"], draft.options.min_cells, screened)
        return cls(rows, masks, genes, dict(tallies))


def _report_cells(draft: AtlasDraft, kept: Sequence[int]) -> None:
    """Notes how many cells each file keeps, and refuses to make a new store without any."""
    read = [file.rows for file in draft.files]
    if not sum(kept) and draft.existing is None:
        raise SchemaConflict(
            f"keep_cells={draft.options.keep_cells!r} keeps none of {count(sum(read), 'cell')}.\n"
            "Check the expression, and that X holds counts."
        )
    files, most = list(zip(draft.labels, kept, read, strict=True)), _FILES_IN_A_NOTE
    title = "By file"
    if len(files) > most:
        files.sort(key=lambda file: file[1] / file[2] if file[2] else 1)
        title = f"The manifest has every file. The {most} that lose the largest share"
    each = "; ".join(f"{label} {own:,} of {whole:,}" for label, own, whole in files[:most])
    draft.findings.note(
        f"keep_cells keeps {sum(kept):,} of {count(sum(read), 'cell')}. {title}: {each}."
    )
    if emptied := [
        f.input.name for f, n in zip(draft.files, kept, strict=True) if f.rows and not n
    ]:
        draft.findings.warn(f"keep_cells keeps no cell of {listed(emptied)}.")


def _report_spread(draft: AtlasDraft, screened: Sequence[Screened]) -> None:
    """Warns of the files in which `mads` has no deviation to measure by."""
    flat = {(name, found.input_id) for found in screened for name in found.without_spread}
    for name in sorted({name for name, _ in flat}):
        files = listed(file.input.name for file in draft.files if (name, file.input.id) in flat)
        draft.findings.warn(
            f"Most cells of {files} have one value of {name!r}, so mads is infinite for the others."
        )


def _without_rare(
    draft: AtlasDraft, order: GeneOrder, enough: int, screened: Sequence[Screened]
) -> GeneOrder:
    """Drops the genes that fewer than `enough` kept cells have. An append never drops the genes
    that the store has already."""
    seen = np.zeros(order.names.shape, np.int64)
    for found in screened:
        seen += found.seen.array() if found.seen else 0
    stored = draft.existing.genes["var"].names.shape[0] if draft.existing else 0
    kept = (seen >= enough) | (np.arange(seen.size) < stored)
    if not kept.any():
        raise SchemaConflict(
            f"min_cells={enough} keeps none of {count(kept.size, 'gene')}.\nChoose a lower number."
        )
    if kept.size > stored:
        offered = count(kept.size - stored, "new gene" if draft.existing else "gene")
        draft.findings.note(f"min_cells={enough} keeps {kept.sum() - stored:,} of {offered}.")
    return order if kept.all() else replace(order, kept=Values.of(kept))
