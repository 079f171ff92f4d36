"""Sorts the fields of a GRIB file into variables, and names those.

A field has a short name, which is cfgrib's, and a full name, which also says at which level it is
and how it was processed. The full name comes from the field's own keys, so that it is the same in
every file. Only fields that would still take the same place are told apart by what else differs.
"""

import collections
import math
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

from beam_io.netcdf.description import GRIB_PARAMETER
from beam_io.netcdf.read.grib.grids import Grid
from beam_io.netcdf.read.grib.messages import UNDEFINED, UNSET, Message
from beam_io.values import digest

K = TypeVar("K", bound=Hashable)

LEVEL = "level:float"
STACKED_LEVELS = (
    *("isobaricInhPa", "isobaricInPa", "hybrid", "hybridLayer", "theta", "sigma"),
    *("generalVertical", "generalVerticalLayer", "soil", "soilLayer", "snowLayer", "seaIceLayer"),
    *("depthBelowSea", "oceanModel", "oceanModelLayer"),
)
"""The kinds of level that are a dimension under full names. Any other level is in the name."""
_OF_DATASET = ("edition", "centre", "subCentre")
"""The keys of which cfgrib demands one value throughout a dataset."""
_OF_VARIABLE = ("paramId", "uvRelativeToGrid")
"""The keys of which a variable has one value, beside those that its full name gives."""
_TELLING = (*_OF_VARIABLE, "dataType", *_OF_DATASET, "productDefinitionTemplateNumber")
"""The keys that are tried first, to tell apart two fields of one name."""
_PACKING = re.compile(
    r"(total|section\d)Length|.*[vV]alues|referenceValue|.*ScaleFactor|bitsPerValue|dataFlag"
    r"|bit[mM]ap.*|section1Flags|padding.*|reserved.*"
)
_LONGEST = 120


class FullName(NamedTuple):
    """The parts of a full name."""

    short: str
    kind: str
    """The name without the level's value, which the fields of one cfgrib variable share."""
    text: str
    level: str
    """The name of its vertical coordinate."""
    contested: str = ""
    """The name that it would have, if no other field of its file had it too."""
    extra: bool = False
    """Whether it exists only where a file has a second field for one place."""
    older: str = ""
    """Its name in GRIB 1 if that is another, as for pressure at sea level."""

    def plus(self, suffix: str, **changes: Any) -> "FullName":
        kind, text = f"{self.kind}_{suffix}", f"{self.text}_{suffix}"
        return self._replace(kind=kind, text=text, older="", **changes)


@dataclass(frozen=True, eq=False)
class Field:
    """A message with what decides its variable, and its place there."""

    message: Message
    name: FullName
    place: dict[str, Any]
    """Its member, times and level, by the keys that it has of those."""
    start: float
    """The lead time in hours at which its accumulation or other period starts, or else NaN."""
    grid: Grid
    fits_float32: bool
    plain_packing: tuple[int, float, float] | None

    @property
    def form(self) -> Hashable:
        """What all fields of a variable must share."""
        return *self.place, *map(self.message.value, _OF_VARIABLE)

    def renamed(self, suffix: str, **changes: Any) -> "Field":
        return replace(self, name=self.name.plus(suffix, **changes))


def grouped(fields: Iterable[Field], by: Callable[[Field], K]) -> dict[K, list[Field]]:
    groups = collections.defaultdict(list)
    for field in fields:
        groups[by(field)].append(field)
    return groups


def full_name(message: Message, cf_names: bool) -> FullName:
    """Names a field by its own keys, as in `t_isobaricInhPa`, `u10` or `tp_accum`."""
    short = message.value("cfVarName") if cf_names else UNDEFINED
    short = message.value("shortName") if short in (UNDEFINED, "unknown") else short
    numbers = () if message.value("paramId") else map(message.value, reversed(GRIB_PARAMETER))
    parameter = _joined(short, *(number for number in numbers if number != UNDEFINED))

    if (kind := message.value("typeOfLevel")) in (UNDEFINED, "unknown"):
        kind = f"level{message.value('levelType:int')}"
    ends = dict.fromkeys(map(message.value, (LEVEL, "topLevel:float", "bottomLevel:float")))
    given = [end for end in ends if end != UNDEFINED and abs(end) < UNSET]
    level = kind if kind in STACKED_LEVELS or not any(given) else _joined(kind, *given)
    heights = [f"heightAboveGround_{digits}" for digits in re.findall(r"\d+", short)]
    where = [] if level in ("surface", *heights) else [level]

    rest = [how] if (how := message.value("stepType")) not in ("instant", UNDEFINED) else []
    if (
        len(qualities := _joined(*(p for pair in message.qualities.items() for p in pair)))
        > _LONGEST
    ):
        qualities = f"{qualities[:_LONGEST]}_{digest(qualities)[:8]}"
    rest += [qualities] if qualities else []
    text = _joined(parameter, *where, *rest)
    is_single = where and not rest and kind not in STACKED_LEVELS
    older = parameter if is_single and message.is_at_surface_in_first_edition() else ""
    return FullName(short, _joined(parameter, kind, *rest), text, level, older=older)


def grid_suffixes(fields: Iterable[Field]) -> dict[str, str]:
    """Returns a suffix for the names on each grid, by its identity. The finest grid has none."""
    firsts = [own[0] for own in grouped(fields, lambda field: field.grid.identity).values()]
    firsts.sort(key=lambda field: (-math.prod(field.grid.shape), field.grid.identity))
    labels = [
        _joined(field.message["gridType"], "x".join(map(str, field.grid.shape))) for field in firsts
    ]
    return {firsts[0].grid.identity: ""} | {
        field.grid.identity: label
        + f"_{digest(field.grid.identity)[:6]}" * (labels.count(label) > 1)
        for field, label in zip(firsts[1:], labels[1:], strict=True)
    }


def told_apart(fields: Sequence[Field]) -> list[Field]:
    """Returns the fields without exact copies, named so that each has a place of its own."""
    suffixes = grid_suffixes(fields)
    fields = [
        field.renamed(suffix) if (suffix := suffixes[field.grid.identity]) else field
        for field in fields
    ]
    periods = grouped(fields, lambda f: (f.name.text, *_times(f)))
    rank = {field: n for own in periods.values() for field, n in _by_length(own)}
    fields = [
        f.renamed(f"shorter{rank[f] if rank[f] > 1 else ''}", extra=True) if rank[f] else f
        for f in fields
    ]
    variables = grouped(fields, lambda field: field.name.text)
    return [field for own in variables.values() for field in _without_clashes(own)]


def make_one_dataset(fields: Sequence[Field], ignored: Sequence[str]) -> bool:
    """Returns whether cfgrib would put all these fields in one dataset, under their short names."""

    def agree(own: Iterable[Field], *keys: str) -> bool:
        wanted = [key for key in keys if key not in ignored]
        return len({tuple(map(field.message.value, wanted)) for field in own}) == 1

    if not agree(fields, *_OF_DATASET) or len({field.grid.identity for field in fields}) > 1:
        return False
    axes: dict[str, set[Any]] = {}
    for own in grouped(fields, lambda field: field.name.short).values():
        if len({f.name.kind for f in own}) > 1 or _clash(own) or not agree(own, "dataType"):
            return False
        for key in own[0].place:
            labels = {field.place[key] for field in own}
            name = own[0].message.value("typeOfLevel") if key == LEVEL else key
            if axes.setdefault(name, labels) != labels:
                return False
    return True


def _joined(*parts: object) -> str:
    """Joins words and numbers into a name that is safe as that of a Zarr array."""
    texts = (f"{part:.10g}" if isinstance(part, float) else str(part) for part in parts)
    return "_".join(re.sub(r"[^\w.~-]+", "-", text).strip("-") for text in texts)


def _times(field: Field) -> Iterator[Any]:
    return (label for key, label in field.place.items() if key not in ("number", LEVEL))


def _by_length(fields: Sequence[Field]) -> Iterator[tuple[Field, int]]:
    """Numbers periods that end together, from the longest."""
    starts = sorted({field.start for field in fields if not math.isnan(field.start)})
    return ((f, 0 if math.isnan(f.start) else starts.index(f.start)) for f in fields)


def _clash(fields: Sequence[Field]) -> tuple[Field, Field] | None:
    """Returns two fields that cannot be in one variable, if there are any."""
    form, places = fields[0].form, dict[Hashable, Field]()
    for field in fields:
        if field.form != form:
            return fields[0], field
        if (other := places.setdefault(tuple(field.place.values()), field)) is not field:
            return other, field
    return None


def _without_clashes(fields: list[Field]) -> Iterator[Field]:
    """Splits fields of one name by the first key in which two of them clash, until none do.

    Where no key differs, later fields are numbered, unless they are exact copies.
    """
    if _clash(fields) is None:
        yield from fields
        return
    places = grouped(fields, lambda field: (field.form, *field.place.values())).values()
    distinct = [
        [same[0] for same in grouped(own, lambda f: f.message.content).values()]
        if len(own) > 1
        else own
        for own in places
    ]
    pairs = [(own[0], other) for own in distinct for other in own[1:]]
    pairs += [(fields[0], field) for field in fields if field.form != fields[0].form][:1]
    if key := next(filter(None, (_differing_key(a.message, b.message) for a, b in pairs)), None):
        for value, own in grouped(fields, lambda field: field.message.value(key)).items():
            name = own[0].name.contested or own[0].name.text
            label = digest(value)[:8] if isinstance(value, tuple) else value
            yield from _without_clashes(
                [f.renamed(_joined(key, label), contested=name) for f in own]
            )
        return
    for first, *later in distinct:
        yield first
        yield from (f.renamed(f"repeat{n}", extra=True) for n, f in enumerate(later, 2))


def _differing_key(a: Message, b: Message) -> str | None:
    """Names the most telling key in which two messages differ, apart from how they are packed."""
    with a.handle(), b.handle():
        coded = list(a)
        ends = [coded.index("section5Length")] if "section5Length" in coded else []
        keys = (*_TELLING, *coded[: min(ends, default=None)])
        return next(
            (k for k in keys if not _PACKING.fullmatch(k) and a.value(k) != b.value(k)), None
        )
