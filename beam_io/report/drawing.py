"""This module draws maps, lines and genes with matplotlib, as pictures for the page."""

import base64
import contextlib
import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import matplotlib
import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from beam_io.engine.grid import ceil_div
from beam_io.report.coordinates import Dimension

_INCHES, _DPI = (4.4, 2.8), 130
_MOST_CELLS = 400
"""The most grid cells along one side of a map, which is about as many as it has pixels."""
_MOST_POINTS = 2000
_STYLE = {
    "font.size": 9,
    "text.parse_math": False,  # Units and names are the files' text.
    "axes.edgecolor": "#8a939e",
    "axes.formatter.useoffset": False,
    "axes.formatter.limits": (-3, 6),
}


@dataclass(frozen=True)
class Picture:
    """A WebP image, which prints as a data URL so that the page needs no other file."""

    webp: bytes

    def __str__(self) -> str:
        return f"data:image/webp;base64,{base64.b64encode(self.webp).decode()}"


@dataclass(frozen=True)
class Side:
    """The part of a dimension that runs along one side of a picture."""

    dimension: Dimension
    picks: range

    @property
    def places(self) -> np.ndarray:
        return self.dimension.places(self.picks)

    def thinned(self, every: int) -> "Side":
        return Side(self.dimension, self.picks[::every])

    def annotate(self, axis: Axis) -> None:
        """Gives a matplotlib axis this dimension's title and ticks."""
        axis.set_label_text(_short(self.dimension.title))
        if self.dimension.calendar:
            axis.set_ticks(*zip(*self.dimension.scale(self.picks).ticks(3), strict=True))
        else:
            whole = not self.dimension.has_steps
            axis.set_major_locator(MaxNLocator(5, integer=whole, steps=[1, 2, 3, 5, 6, 10]))


def _short(text: str) -> str:
    """Cuts text to 40 printable characters, to fit beside an axis."""
    text = "".join(letter if letter.isprintable() else " " for letter in text[:41])
    return text if len(text) <= 40 else text[:39] + "…"


@contextlib.contextmanager
def _figure() -> Iterator[Figure]:
    with matplotlib.style.context(["default", _STYLE]):
        yield Figure(_INCHES, _DPI)


def _picture(figure: Figure) -> Picture:
    figure.savefig(out := io.BytesIO(), format="webp", pil_kwargs={"quality": 85, "method": 2})
    return Picture(out.getvalue())


def colour_range(values: np.ndarray) -> tuple[float, float]:
    """Returns the ends of a colour scale. They leave out the outliers, which would put all other
    values in one colour."""
    finite = values[np.isfinite(values)]
    low, high = np.quantile(finite, [0.01, 0.99], method="nearest")
    return (low, high) if low < high else (finite.min(), finite.max())


def draw_map(values: np.ndarray, y: Side, x: Side, limits: tuple[float, float]) -> Picture:
    """Draws a 2-D array with the colour scale `limits`, thinned to about one cell for each
    pixel."""
    rows, columns = (ceil_div(size, _MOST_CELLS) for size in values.shape)
    y, x = y.thinned(rows), x.thinned(columns)
    with _figure() as figure:
        axes = figure.add_axes((0.14, 0.17, 0.65, 0.76), facecolor="#d5d8dc")
        mesh = axes.pcolormesh(
            x.places, y.places, values[::rows, ::columns], vmin=limits[0], vmax=limits[1]
        )
        x.annotate(axes.xaxis)
        y.annotate(axes.yaxis)
        _keep_proportions(axes, y, x)
        if y.dimension.units.lower().replace(" ", "_").startswith(("degrees_n", "degree_n")):
            axes.set_ylim(*np.clip(axes.get_ylim(), -90, 90))  # The edges of cells are guessed.
        figure.colorbar(mesh, axes.inset_axes((1.04, 0, 0.04, 1)), ticks=MaxNLocator(4))
        return _picture(figure)


def _keep_proportions(axes: Axes, y: Side, x: Side) -> None:
    """Gives both sides one scale if they are in one unit, unless the map would become a sliver."""
    units = {side.dimension.units.lower()[:6] for side in (y, x)}
    if len(units) == 1 and 0.3 < np.ptp(y.places) / np.ptp(x.places) < 2:
        axes.set_aspect("equal")


def draw_genes(means: np.ndarray, dispersions: np.ndarray, marked: np.ndarray) -> Picture:
    """Draws each gene's dispersion against its mean, with the `marked` genes in colour."""
    with _figure() as figure:
        axes = figure.add_axes((0.15, 0.17, 0.78, 0.76))
        size = 1.5 if len(means) > _MOST_POINTS else 4
        for own, colour in ((~marked, "#a9b0b8"), (marked, "#2a6f97")):
            axes.plot(means[own], dispersions[own], ".", color=colour, markersize=size)
        axes.set(xlabel="log(1 + mean)", ylabel="log(variance / mean)")
        axes.spines[["top", "right"]].set_visible(False)
        return _picture(figure)


def draw_line(
    values: np.ndarray, x: Side, limits: tuple[float, float], breaks: Sequence[int] = ()
) -> Picture:
    """Draws a line on a value axis that covers `limits`. It breaks after each position in
    `breaks`."""
    places, values = x.places, np.where(np.isfinite(values), values, np.nan)
    after = np.asarray(breaks, int) + 1
    if len(values) > _MOST_POINTS:
        # The extremes of each stretch, so that no spike is thinned away.
        every = ceil_div(len(values), _MOST_POINTS // 2)
        starts = np.union1d(np.arange(0, len(values), every), after)
        extremes = np.fmin.reduceat(values, starts), np.fmax.reduceat(values, starts)
        places, values = places[starts].repeat(2), np.stack(extremes, axis=1).ravel()
        after = 2 * starts.searchsorted(after)
    places, values = np.insert(places, after, places[after]), np.insert(values, after, np.nan)
    with _figure() as figure:
        axes = figure.add_axes((0.15, 0.17, 0.78, 0.76))
        known = np.pad(~np.isnan(values), 1)
        dotted = known[1:-1] & ((~known[:-2] & ~known[2:]) | (len(values) < 50))
        axes.plot(places, values, ".-", color="#2a6f97", linewidth=0.8, markevery=dotted.tolist())
        axes.update_datalim([(places[0], limits[0]), (places[-1], limits[1])])
        axes.autoscale_view()
        axes.spines[["top", "right"]].set_visible(False)
        x.annotate(axes.xaxis)
        return _picture(figure)
