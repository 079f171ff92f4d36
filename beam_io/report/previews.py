"""This module previews each variable of a store by its first, middle and last step."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from beam_io import events
from beam_io.engine.grid import ceil_div
from beam_io.netcdf.cf.gaps import find_gaps
from beam_io.netcdf.description import base_name
from beam_io.report.charts import number, percent
from beam_io.report.coordinates import Dataset, Dimension, Variable
from beam_io.report.drawing import Picture, Side, colour_range, draw_line, draw_map
from beam_io.report.sampling import NotSampled, Unreadable, cost
from beam_io.text import MiB, listed

MOST_VARIABLES = 300
MOST_PICTURES = 90
"""The most pictures on a page. Drawing them is most of the time that a report takes."""
_PICTURE_BYTES = 4 * MiB
MOST_VALUES = 2**20
"""The most values that are read for one panel."""
_LARGEST_SHARE = 768 * MiB
"""The most of the sampler's budget that one variable may use."""
_Y = re.compile(r"(r|grid_)?lat(itude)?(_?\d*)|n?y|nlat|south_north.*|j", re.IGNORECASE)
_X = re.compile(r"(r|grid_)?lon(gitude)?(_?\d*)|n?x|nlon|west_east.*|i", re.IGNORECASE)


@dataclass(frozen=True)
class Panel:
    """One step of a variable, or one stretch of a series, with its range of values in `facts`."""

    title: str
    facts: str
    picture: Picture | None = None


@dataclass(frozen=True)
class Preview:
    """The panels that the page shows for one variable."""

    variable: Variable
    panels: Sequence[Panel] = ()
    remarks: Sequence[str] = ()
    """Sentences that say what was sampled, where that is less than whole steps."""


@dataclass
class _Excerpt:
    """The plan of which values of a variable are read, and how they are cut into panels."""

    dimensions: list[Dimension]
    step_axis: int | None
    """The axis along which the panels differ, which is usually time."""
    shown: list[int]
    """The axes of one panel: y and x, only x, or none."""
    picks: list[range]
    """The positions that are read along each axis. `steps` overrides those of the step axis."""
    steps: list[tuple[str, range]] = field(default_factory=list)
    """Each panel's title, and its part of the step axis."""
    remarks: list[str] = field(default_factory=list)

    @property
    def is_series(self) -> bool:
        """Whether the panels are lines along the step axis itself."""
        return self.shown == [self.step_axis]

    @property
    def selection(self) -> list[range | list[int]]:
        """The positions to read for all panels together."""
        selection: list[range | list[int]] = list(self.picks)
        if self.step_axis is not None:
            parts = [part for _, part in self.steps]
            selection[self.step_axis] = parts[0] if len(parts) == 1 else [*_chain(parts)]
        return selection

    def panels(self, values: np.ndarray) -> Iterator[tuple[str, np.ndarray, list[Side]]]:
        """Cuts the values of `selection` into panels, and yields each one's title, values and
        sides."""
        start = 0
        for title, part in self.steps or [("", range(1))]:
            own, picks = values, list(self.picks)
            if self.step_axis is not None:
                own = values.take(range(start, start := start + len(part)), self.step_axis)
                picks[self.step_axis] = part
            own = np.moveaxis(own, self.shown, range(len(self.shown)))
            sides = [Side(self.dimensions[axis], picks[axis]) for axis in self.shown]
            yield title, own.reshape(own.shape[: len(self.shown)]), sides


def _chain(parts: Sequence[range]) -> Iterator[int]:
    return (at for part in parts for at in part)


class Previews:
    """The previews of a store's data variables, which share the sampler's budget and the page's
    room for pictures."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset, self._pictures, self._room = dataset, MOST_PICTURES, _PICTURE_BYTES
        data = [v for v in dataset.variables.values() if v.role == "data"]
        data.sort(key=lambda v: (-len(v.dims), v.name.lower().startswith("qc"), v.name.lower()))
        self.left_out = max(len(data) - MOST_VARIABLES, 0)
        self.previews: list[Preview] = []
        self._empty: list[str] = []
        chosen = data[:MOST_VARIABLES]
        for done, variable in enumerate(events.tracked("Sampling", chosen, len(chosen))):
            share = min(dataset.sampler.left // (len(chosen) - done), _LARGEST_SHARE)
            try:
                self.previews.append(self._preview(variable, share))
            except NotSampled as error:
                dataset.warnings += [str(error)] * isinstance(error, Unreadable)
                self.previews.append(Preview(variable, remarks=[str(error)]))
        self.previews.sort(key=lambda preview: not any(panel.picture for panel in preview.panels))
        if self._empty:
            dataset.warnings.append(f"Every sampled value is missing in {listed(self._empty, 10)}.")

    def _preview(self, variable: Variable, share: int) -> Preview:
        """Reads and draws one variable within `share` bytes, and records any panel that is all
        missing."""
        if 0 in variable.array.shape:
            return Preview(variable, remarks=["It has no values."])
        excerpt = _choose_excerpt(self._dataset, variable, share)
        raw = self._dataset.sampler.read(variable.array.path, excerpt.selection)
        if not excerpt.shown:
            panels = [Panel(title, variable.describe(own)) for title, own, _ in excerpt.panels(raw)]
            return Preview(variable, panels, excerpt.remarks)
        values = variable.numbers(raw)
        finite = values[np.isfinite(values)]
        varies = bool(finite.size) and finite.min() < finite.max()
        drawn = varies and self._pictures > 0 and self._room > 0
        if varies and not drawn:
            excerpt.remarks.append("The page has no room for more pictures.")
        if drawn:
            limits = (
                colour_range(values) if len(excerpt.shown) == 2 else (finite.min(), finite.max())
            )
        panels, empty = [], np.isnan(values).all()
        for title, own, sides in excerpt.panels(values):
            picture = self._draw(own, sides, limits, excerpt.is_series) if drawn else None
            panels.append(Panel(title, _facts(own), picture))
            if not empty and np.isnan(own).all():
                self._empty.append(f"{variable.name!r} ({title[0].lower()}{title[1:]})")
        self._empty += [repr(variable.name)] if empty else []
        return Preview(variable, panels, excerpt.remarks)

    def _draw(
        self, values: np.ndarray, sides: list[Side], limits: tuple[float, float], is_series: bool
    ) -> Picture:
        """Draws one panel as a map or a line, and charges it to the page's room for pictures."""
        if len(sides) == 2:
            picture = draw_map(values, sides[0], sides[1], limits)
        else:
            places = sides[0].places
            gaps = find_gaps(places) if is_series and places[0] < places[-1] else None
            picture = draw_line(values, sides[0], limits, [] if gaps is None else gaps.tolist())
        self._pictures -= 1
        self._room -= len(picture.webp)
        return picture


def _facts(values: np.ndarray) -> str:
    """Says what range the values have, and what share of them is missing."""
    known = values[~np.isnan(values)]
    if not known.size:
        return "all missing"
    low, high = number(known.min()), number(known.max())
    spans = f"always {low}" if known.min() == known.max() else f"{low} to {high}"
    return f"{spans}, {percent(1 - known.size / values.size)} missing"


def _choose_excerpt(dataset: Dataset, variable: Variable, share: int) -> _Excerpt:
    """Plans a variable's panels within `share` bytes. Axes that are not drawn stay at their first
    position."""
    dims, dimensions = variable.dims, [dataset.dimension(dim) for dim in variable.dims]
    share = min(share, dataset.sampler.left)  # The coordinates have just taken their part.
    step_axis = next((dims.index(dim) for dim in dataset.step_dims if dim in dims), None)
    shown = _shown(dimensions, step_axis) if variable.is_quantity else []
    picks = [range(d.size if axis in shown else 1) for axis, d in enumerate(dimensions)]
    excerpt = _Excerpt(dimensions, step_axis, shown, picks)
    fixed = [d for i, d in enumerate(dimensions) if i not in (*shown, step_axis) and d.size > 1]
    if fixed:
        at = ", ".join(f"{base_name(d.name)} = {d.label(0)} (1 of {d.size:,})" for d in fixed)
        excerpt.remarks.append(f"At {at}.")
    if excerpt.is_series:
        _fit_series(excerpt, variable, share)
        return excerpt
    if step_axis is not None:
        along = dimensions[step_axis]
        places = {along.size // 2: "Middle", along.size - 1: "Last", 0: "First"}
        excerpt.steps = [
            (f"{word if along.size > 1 else 'Only'} step: {along.label(at)}", range(at, at + 1))
            for at, word in sorted(places.items())
        ]
    _fit_window(excerpt, variable, share)
    return excerpt


def _shown(dimensions: Sequence[Dimension], step_axis: int | None) -> list[int]:
    """Chooses the axes to draw: y and x if they can be recognised, or else the last two that are
    longer than 1. The step axis is drawn only if there is no other."""
    long = [axis for axis, dimension in enumerate(dimensions) if dimension.size > 1]
    others = [axis for axis in long if axis != step_axis]
    if not others:
        return long

    def find(letter: str, names: re.Pattern[str]) -> list[int]:
        """Returns the last axis with such a name or CF `axis` attribute, as a list of at most
        one."""
        return [
            axis
            for axis in others
            if names.fullmatch(base_name(dimensions[axis].name))
            or ((c := dimensions[axis].coordinate) and c.attr("axis") == letter)
        ][-1:]

    named = find("Y", _Y) + find("X", _X)
    return named if len(set(named)) == 2 else others[-2:]


def _fit_series(excerpt: _Excerpt, variable: Variable, share: int) -> None:
    """Plans one panel for a whole series, or if that is too much, stretches at its start, middle
    and end."""
    (axis,) = excerpt.shown
    along, chunk = excerpt.dimensions[axis], variable.array.chunks[axis]
    excerpt.steps = [(f"{along.label(0)} to {along.label(along.size - 1)}", range(along.size))]
    length = along.size
    while length > 3 and (
        length > MOST_VALUES or (length > chunk and cost(variable.array, excerpt.selection) > share)
    ):
        length = max(min(length // 3, MOST_VALUES // 3), 2)
        starts = {"First": 0, "Middle": (along.size - length) // 2, "Last": along.size - length}
        excerpt.steps = [
            (f"{word} steps: from {along.label(at)}", range(at, at + length))
            for word, at in starts.items()
            if word != "Middle" or 3 * length <= along.size
        ]
    if length < along.size:
        excerpt.remarks.append(f"Stretches of {length:,} of its {along.size:,} steps.")


def _fit_window(excerpt: _Excerpt, variable: Variable, share: int) -> None:
    """Shrinks the drawn region towards its middle, by whole chunks, until it costs at most `share`.
    It is then thinned to `MOST_VALUES`."""
    array, picks = variable.array, excerpt.picks
    counts = {axis: ceil_div(array.shape[axis], array.chunks[axis]) for axis in excerpt.shown}
    kept = dict(counts)
    while cost(array, excerpt.selection) > share:
        able = [axis for axis in kept if kept[axis] > 1 and len(picks[axis]) > 2]
        if not able:
            break
        axis = max(able, key=lambda axis: len(picks[axis]))
        kept[axis] = kept[axis] * 3 // 4
        start = (counts[axis] - kept[axis]) // 2 * array.chunks[axis]
        picks[axis] = range(array.shape[axis])[start:][: max(kept[axis] * array.chunks[axis], 2)]
    if kept != counts:
        part, whole = (
            " \N{MULTIPLICATION SIGN} ".join(f"{size:,}" for size in sizes)
            for sizes in ([len(picks[i]) for i in kept], [array.shape[i] for i in kept])
        )
        excerpt.remarks.append(
            f"Only the middle {part} of {whole} points: whole steps lie in too many chunks."
        )
    values = np.prod([len(picks[axis]) for axis in excerpt.shown])
    if values > MOST_VALUES:
        every = int(np.ceil((values / MOST_VALUES) ** (1 / len(excerpt.shown))))
        for axis in excerpt.shown:
            picks[axis] = picks[axis][:: min(every, len(picks[axis]) - 1)]
        excerpt.remarks.append(f"One point in {every} along each side.")
