"""This module charts an atlas by sample: cells kept and dropped, count metrics, and shared
and variable genes."""

import collections
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from beam_io.engine.grid import ceil_div
from beam_io.h5ad.description import MEASURED
from beam_io.manifest.states import AtlasState
from beam_io.report.cells import Cells, Metrics
from beam_io.report.charts import AxisScale, Bar, Chart, Row, Tick, number, percent
from beam_io.report.drawing import Picture, draw_genes
from beam_io.report.sampling import NotSampled, Sampler, Unreadable, spread
from beam_io.targets.stored import CommittedStore
from beam_io.text import count, listed

MOST_SAMPLES = 100
_FEW = 1 / 3
"""A sample stands out if its median is below this share of the middle sample's."""
_BINS = 48
_MOST_MEASURED = 2**27
"""The most entries that are read of the mask that says which file measured which gene."""
_TITLES = {"n_genes_by_counts": "Genes per cell", "total_counts": "Counts per cell"}


@dataclass(frozen=True)
class _Count:
    """How many cells or genes were kept, and of how many, if that is known."""

    kept: int
    read: int | None

    @property
    def share(self) -> float:
        return self.kept / self.read if self.read else 1


class Atlas:
    """The figures and charts that `atlas.html` shows. Building it adds to `warnings`."""

    def __init__(self, stored: CommittedStore, sampler: Sampler, warnings: list[str]) -> None:
        assert isinstance(stored.state, AtlasState)
        self._state, self._arrays = stored.state, stored.arrays
        self._sampler, self._warnings = sampler, warnings
        self.cells = self._state.rows
        self.genes = stored.arrays[f"var/{stored.groups['var']['_index']}"].shape[0]
        self.samples = len({sample.label for sample in self._state.samples})
        self.keep_cells = self._state.keep_cells
        self.remarks: list[str] = []
        cells, metrics = self._read_cells()
        counts = self._counts(cells)
        values = _by_sample(cells, metrics) if cells and metrics else {}
        odd = self._outliers(counts, values)
        names = list(dict.fromkeys([*counts, *(cells.samples if cells else ())]))
        if len(names) > MOST_SAMPLES:
            self.remarks.append(
                f"Of {len(names):,} samples, the charts show {MOST_SAMPLES}: any that stand out, "
                "and then the smallest."
            )
            names.sort(key=lambda n: (n not in odd, counts[n].kept if n in counts else self.cells))
        names = names[:MOST_SAMPLES]
        self.dropped = sum(c.read - c.kept for c in counts.values() if c.read is not None)
        self.cell_chart = _cell_chart({n: counts[n] for n in names if n in counts}, odd)
        self.metric_charts = [
            chart for name, own in values.items() if (chart := _violins(name, own, names, odd))
        ]
        self.metrics_sampled = metrics.sampled if metrics else ""
        self.shared_genes = ""
        self.gene_charts = list(self._gene_charts(names))
        self.matrices = self._matrices()
        self.variable_genes = self._variable_genes()

    def _matrices(self) -> dict[str, str]:
        """Lists the samples under the matrix that each gave, unless none gave another than X."""
        givers: dict[str, list[str]] = {}
        for sample in self._state.samples:
            givers.setdefault(sample.x or "not recorded", []).append(sample.numbered)
        if givers.keys() <= {"X", "not recorded"}:
            return {}
        return {matrix: listed(names, MOST_SAMPLES) for matrix, names in givers.items()}

    def _variable_genes(self) -> tuple[int, Picture] | None:
        """Returns the number of genes that `n_top_genes` marked, and a picture of all genes."""
        if not self._state.n_top_genes:
            return None
        names = "means", "dispersions", "highly_variable"
        try:
            means, dispersions, marked = (self._sampler.read(f"var/{name}") for name in names)
        except NotSampled as error:
            self._note(error)
            return None
        return int(marked.sum()), draw_genes(means, dispersions, marked)

    def _read_cells(self) -> tuple[Cells | None, Metrics | None]:
        """Samples the cells and their metrics. Either is None if it cannot be read."""
        cells = None
        try:
            cells = Cells.read(self._state, self._sampler) if self.cells else None
            metrics = (
                Metrics.read(self._state, self._arrays, self._sampler, cells) if cells else None
            )
            return cells, metrics
        except NotSampled as error:
            self._note(error)
            return cells, None

    def _note(self, error: NotSampled) -> None:
        """Shows why values are absent: as a warning if the store is at fault, and else as a
        remark."""
        (self._warnings if isinstance(error, Unreadable) else self.remarks).append(str(error))

    def _counts(self, cells: Cells | None) -> dict[str, _Count]:
        """Returns the cells kept and read under each label. Where the manifest lacks them, the kept
        cells are counted in obs, if all of it was sampled."""
        kept = [sample.cells_kept for sample in self._state.samples]
        totals: dict[str, _Count] = {}
        for sample in self._state.samples:
            name, own, whole = sample.label, sample.cells_kept, sample.cells_read
            if own is not None and whole is not None:
                before = totals.get(name, _Count(0, 0))
                totals[name] = _Count(before.kept + own, (before.read or 0) + whole)
        if None not in kept:
            return totals
        self.remarks.append(
            f"An earlier version of beam_io added {count(kept.count(None), 'file')}, and did not "
            "record how many cells each had."
        )
        if cells is None or len(cells.rows) < self.cells:
            return totals
        found = np.bincount(cells.owners, minlength=len(cells.samples)).tolist()
        return {
            name: totals[name] if name in totals and totals[name].kept == n else _Count(n, None)
            for name, n in zip(cells.samples, found, strict=True)
        }

    def _outliers(
        self, counts: Mapping[str, _Count], values: Mapping[str, Mapping[str, np.ndarray]]
    ) -> set[str]:
        """Warns of the samples that lost most of their cells or have low metrics, and returns their
        labels."""
        odd = [name for name, own in counts.items() if own.share < 0.5]
        if odd:
            self._warnings.append(f"More than half of the cells were dropped from {listed(odd)}.")
        for metric, title in _TITLES.items():
            medians = {name: np.median(own) for name, own in values.get(metric, {}).items()}
            usual = np.median(list(medians.values())) if len(medians) > 2 else 0
            if low := [name for name in medians if usual > 0 and medians[name] < _FEW * usual]:
                self._warnings.append(
                    f"{title} are low in {listed(low)}: the median is under a third of the "
                    f"middle sample's {number(usual)}."
                )
            odd += low
        return set(odd)

    def _gene_charts(self, shown: Sequence[str]) -> Iterator[Chart]:
        """Yields the charts of how the files share genes, and sets the sentence `shared_genes`."""
        state, samples = self._state, self._state.samples
        try:
            files, in_files, held = self._measured()
        except NotSampled as error:
            self._note(error)
            return
        whose = count(len(files), "file") + " sampled" * (len(files) < len(samples))
        words = [
            f"{(in_files == len(files)).sum():,} of the store's {count(self.genes, 'gene')} "
            f"are in {'all ' * (len(files) > 1)}{'the ' * (len(files) == 1)}{whose}."
        ]
        if unshared := len(state.unshared_genes.get("var", ())):
            words.append(f"The inner join left out {unshared:,} more, which only some files have.")
        if rare := len(state.rare_genes):
            words.append(f"min_cells={state.min_cells} left out {rare:,}.")
        self.shared_genes = " ".join(words)
        if (in_files < len(files)).any():
            yield _sharing_chart(in_files, len(files))
        wanted = set(shown)
        counts = {
            samples[i].numbered: _Count(n, samples[i].genes_read)
            for i, n in zip(files, held, strict=True)
            if samples[i].label in wanted or len(samples) <= MOST_SAMPLES
        }
        if any(own.kept < self.genes or own.share < 1 for own in counts.values()):
            rows = _count_rows(dict([*counts.items()][:MOST_SAMPLES]), set())
            yield Chart("Genes of each file that are in the store", rows)

    def _measured(self) -> tuple[list[int], np.ndarray, list[int]]:
        """Returns the positions of the files that were sampled, how many of them have each gene,
        and how many genes each of them has."""
        path, total = f"varm/{MEASURED}", len(self._state.samples)
        if "var" not in self._state.measured:
            if path in self._arrays and total > 1:
                raise NotSampled("The store does not record which file measured which gene.")
            return list(range(total)), np.full(self.genes, total), [self.genes] * total
        width = self._arrays[path].chunks[1]
        most = max(_MOST_MEASURED // max(width * self.genes, 1), 1)
        files: list[int] = []
        in_files, held = np.zeros(self.genes, int), []
        for n in spread(ceil_div(total, width), min(most, 256)):
            own = range(total)[n * width :][:width]
            measured = self._sampler.read(path, [range(self.genes), own])
            files += own
            in_files += measured.sum(axis=1)
            held += measured.sum(axis=0).tolist()
        return files, in_files, held


def _by_sample(cells: Cells, metrics: Metrics) -> dict[str, dict[str, np.ndarray]]:
    """Returns the finite values of each metric, split by sample."""
    order = np.argsort(metrics.owners, kind="stable")
    owners, starts = np.unique(metrics.owners[order], return_index=True)
    return {
        metric: {
            cells.samples[owner]: finite
            for owner, own in zip(owners, np.split(values[order], starts[1:]), strict=True)
            if (finite := own[np.isfinite(own)]).size
        }
        for metric, values in metrics.values.items()
    }


def _count_rows(counts: Mapping[str, _Count], odd: set[str]) -> list[Row]:
    """Returns a bar for each count, split into kept and dropped. The names in `odd` are flagged."""
    most = max([1, *(own.read or own.kept for own in counts.values())])
    rows = []
    for name, own in counts.items():
        kept, lost = (100 * n / most for n in (own.kept, (own.read or own.kept) - own.kept))
        bars = [Bar(0, round(kept, 2), "held")] * bool(kept)
        bars += [Bar(round(kept, 2), round(lost, 2), "dropped")] * bool(lost)
        text = f"{own.kept:,}" + (f" of {own.read:,} ({percent(own.share)})" if lost else "")
        rows.append(Row(name, text, bars, flagged=name in odd))
    return rows


def _cell_chart(counts: Mapping[str, _Count], odd: set[str]) -> Chart | None:
    return Chart("", _count_rows(counts, odd)) if counts else None


def _sharing_chart(in_files: np.ndarray, files: int) -> Chart:
    """Charts the genes by the number of files that have them, in at most a dozen classes."""
    width, classes = ceil_div(max(files - 2, 1), 9), collections.Counter[str]()
    for n, genes in reversed(list(enumerate(np.bincount(in_files).tolist()))):
        low = (n - 2) // width * width + 2
        high = min(low + width, files) - 1
        name = f"In {low:,} to {high:,} files" if low < high else f"In {n:,} files"
        classes[{0: "In none", 1: "In 1 file", files: "In every file"}.get(n, name)] += genes
    counts = {name: _Count(genes, None) for name, genes in classes.items() if genes}
    return Chart("Genes by the number of files that have them", _count_rows(counts, set()))


def _violins(
    metric: str, values: Mapping[str, np.ndarray], names: Sequence[str], odd: set[str]
) -> Chart | None:
    """Charts one metric with a violin for each sample in `names`, or returns None if none has
    values."""
    if not (shown := {name: values[name] for name in names if name in values}):
        return None
    ends = np.array([np.quantile(own, [0.005, 0.995]) for own in shown.values()])
    low, high = ends.min(), ends.max()
    logarithmic = metric in _TITLES and low >= 0 and high > 20 * max(low, 1)
    warp = (lambda own: np.log10(np.maximum(own, 1))) if logarithmic else np.asarray
    scale, rows = AxisScale(float(warp(low)), float(warp(high))), []
    for name, own in shown.items():
        median, places = np.median(own), scale.place(warp(own))
        place = round(float(scale.place(warp(median))), 1)
        rows.append(Row(name, number(median), (), _outline(places), place, name in odd))
    ticks = _powers(scale) if logarithmic else scale.placed_ticks()
    caption = f"{metric}, with the median" + ", on a log scale" * bool(logarithmic)
    title = metric.replace("pct_counts_in_", "pct_counts_").replace("pct_counts", "% of counts in")
    return Chart(_TITLES.get(metric, title.replace("_", " ")), rows, ticks, caption)


def _powers(scale: AxisScale) -> list[Tick]:
    """Returns the ticks of a logarithmic axis: powers of ten, and their triples if it is short."""
    factors = (1, 3) if scale.high - scale.low < 2.2 else (1,)
    every = ceil_div(int(scale.high - scale.low) + 1, 5)
    values = (n * 10.0**power for power in range(0, int(scale.high) + 1, every) for n in factors)
    ticks = ((round(float(scale.place(np.log10(value))), 1), number(value)) for value in values)
    return [tick for tick in ticks if 0 <= tick[0] <= 100]


def _outline(places: np.ndarray) -> str:
    """Returns the SVG points of a violin, from values that are given in percent of the axis."""
    # Counts take few values, which bins narrower than their steps would turn into a comb.
    step = np.median(np.diff(distinct)) if len(distinct := np.unique(places)) > 1 else 0
    sigma = max(1, 0.7 * step * _BINS / 100, 0.9 * places.std() * len(places) ** -0.2 * _BINS / 100)
    at = np.arange(_BINS + 1)
    counts = np.histogram(places, _BINS + 1, (-50 / _BINS, 100 + 50 / _BINS))[0]
    density = np.exp(-0.5 * ((at[:, None] - at) / sigma) ** 2) @ counts
    x, y = at * 100 / _BINS, 9 * density / max(density.max(), 1e-9)
    points = [*zip(x, 10 - y, strict=True), *zip(x[::-1], 10 + y[::-1], strict=True)]
    return " ".join(f"{a:.1f},{b:.1f}" for a, b in points)
