"""These rules keep each matrix on one scale, and allow metrics only of counts."""

from collections.abc import Mapping, Sequence

from beam_io.engine.combiner import Findings
from beam_io.engine.inputs import THE_STORE, Input, by_value
from beam_io.h5ad.cells.scale import COUNTS, SCALED, Scale
from beam_io.h5ad.description import SampleDescription
from beam_io.text import listed

_CHOOSE_X = "Choose the matrix with x (--x raw, --x layers/NAME)"


def common_scale(
    path: str, files: Sequence[SampleDescription], stored: Mapping[str, Scale], findings: Findings
) -> Scale | None:
    """Returns the scale that the files and the store share for one matrix, and reports a conflict
    if they share none. It returns None if no value of the matrix was seen."""
    found = [(stored[path], THE_STORE)] if path in stored else []
    if not (found := found + _scales(path, files)):
        return None
    scales = dict.fromkeys(scale for scale, _ in found)
    narrowest = min(scales, key=lambda scale: (len(scale.kinds), len(scale.totals)))
    kinds = tuple(k for k in narrowest.kinds if all(k in scale.kinds for scale in scales))
    totals = tuple(t for t in narrowest.totals if all(t in scale.totals for scale in scales))
    if kinds and totals:
        return Scale(kinds, narrowest.words, totals)
    remedy = f"Leave it out with drop (--drop {path.removesuffix('/X')})."
    if path == "X":
        remedy = (
            f"{_CHOOSE_X}. If the files need different ones, write some of them first, and append "
            "the others with their own x, dropping raw from both. That append needs "
            "--accept other-function."
        )
    if kinds:
        remedy += " Or normalise the files to one total in a step before the writer."
    findings.conflict(
        f"{path} holds {by_value((scale.words, source) for scale, source in found)}.",
        remedy,
        "mixed-scales",
    )
    every = {kind for scale in scales for kind in scale.kinds}
    return Scale(tuple(sorted(every)), "values on several scales")


def check_counts(
    option: str, metrics: Sequence[str], files: Sequence[SampleDescription], findings: Findings
) -> None:
    """Reports a conflict if `option` needs these metrics and a file's X does not hold counts. The
    number of genes in a cell is allowed too for normalised and logged values, which keep their
    zeros."""
    sums = any(not name.endswith("n_genes_by_counts") for name in metrics)
    odd: dict[str, list[str]] = {}
    for scale, source in _scales("X", files):
        if COUNTS not in scale.kinds and (sums or SCALED in scale.kinds):
            odd.setdefault(scale.words, []).append(source.name)
    if odd:
        held = "; ".join(f"{words} in {listed(names)}" for words, names in odd.items())
        findings.conflict(
            f"{option} needs counts, but X holds {held}.",
            f"{_CHOOSE_X}, or do without the metrics.",
            "not-counts",
        )


def _scales(path: str, files: Sequence[SampleDescription]) -> list[tuple[Scale, Input]]:
    return [(scale, file.input) for file in files for own, scale in file.scales if own == path]
