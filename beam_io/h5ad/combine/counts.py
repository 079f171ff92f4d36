"""These rules keep each matrix on one scale, and allow only what makes sense of its values: metrics
of counts, and no logarithm of logarithms."""

import math
from collections.abc import Callable, Mapping, Sequence

from beam_io.engine.combiner import Findings
from beam_io.engine.inputs import THE_STORE, Input, by_value
from beam_io.h5ad.cells.scale import COUNTS, LOGS, MIXED, NORMALISED, SCALED, Scale, total_of
from beam_io.h5ad.description import SampleDescription
from beam_io.h5ad.options import Options
from beam_io.text import listed

_CHOOSE_X = "Choose the matrix with x (--x raw, --x layers/NAME)"
_BASES = dict(zip(LOGS, (math.e, 2.0, 10.0), strict=True))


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
            f"{_CHOOSE_X}. If the files need different ones, list them, and each takes the first "
            "that it has (--x layers/counts,raw,X). Or write some of them first, and append the "
            "others with their own x, dropping raw from both. That append needs "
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
    unfit = _holding(files, lambda kinds: COUNTS not in kinds and (sums or SCALED in kinds))
    if unfit:
        findings.conflict(
            f"{option} needs counts, but X holds {unfit}.",
            f"{_CHOOSE_X}, or do without the metrics.",
            "not-counts",
        )


def check_unlogged(
    files: Sequence[SampleDescription], options: Options, findings: Findings
) -> None:
    """Reports a conflict if `normalize` or `log1p` would get an X that may be logged or scaled."""
    option = "log1p" if options.log1p else "normalize"
    if unfit := _holding(files, lambda kinds: not {COUNTS, NORMALISED}.issuperset(kinds)):
        findings.conflict(
            f"{option} needs values that are neither logged nor scaled, but X holds {unfit}.",
            f"{_CHOOSE_X}, or do without normalize and log1p.",
            "not-counts",
        )


def rescaled(scale: Scale, options: Options) -> Scale:
    """Returns the scale that `normalize` and `log1p` give values of this one."""
    kind = LOGS[0] if options.log1p else NORMALISED
    if (total := options.normalize) is None:
        return Scale((kind,), f"{kind} of {scale.words}", scale.totals)
    words = kind if options.log1p else "normalised values"
    return Scale((kind,), f"{words} with a total of {total:,.0f}", (total_of(total),))


def log_base(
    files: Sequence[SampleDescription], scale: Scale | None, options: Options, findings: Findings
) -> float | None:
    """Returns the base of the logarithms that `n_top_genes` must undo in the inputs' X, or None if
    it holds none. Values that may be logarithms are taken as such, as scanpy does."""
    if options.rescales or scale is None:
        return None
    if unfit := _holding(files, lambda kinds: {SCALED, MIXED}.issuperset(kinds)):
        findings.conflict(
            f"n_top_genes needs counts, normalised values or their logs, but X holds {unfit}.",
            f"{_CHOOSE_X}, or do without n_top_genes.",
        )
    return next((base for kind, base in _BASES.items() if kind in scale.kinds), None)


def _holding(files: Sequence[SampleDescription], unfit: Callable[[Sequence[str]], bool]) -> str:
    """Says what X holds in the files whose kinds of value are `unfit`. It is empty if none are."""
    odd: dict[str, list[str]] = {}
    for scale, source in _scales("X", files):
        if unfit(scale.kinds):
            odd.setdefault(scale.words, []).append(source.name)
    return "; ".join(f"{words} in {listed(names)}" for words, names in odd.items())


def _scales(path: str, files: Sequence[SampleDescription]) -> list[tuple[Scale, Input]]:
    return [(scale, file.input) for file in files for own, scale in file.scales if own == path]
