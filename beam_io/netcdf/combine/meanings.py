"""The rule for attributes that say what a variable's numbers mean.

Files that contradict each other on one of them are refused. Two spellings of one thing are no
conflict. A file that is silent contradicts nobody, but the store cannot say of its values what only
other files say, so the attribute is left out. Units and flags are the exception: numbers cannot be
compared without them, so a file that lacks them is refused too.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Literal

import numpy as np

from beam_io.engine.combiner import Findings
from beam_io.netcdf.cf.units import one_unit
from beam_io.netcdf.combine.variants import Variants
from beam_io.netcdf.description import (
    GRIB_PARAMETER,
    GRIB_STATISTIC,
    DatasetDescription,
    Variable,
    base_name,
)
from beam_io.values import JSON

_REMARK = re.compile(r"\s*\([^)]*\)")
"""What cell_methods says in brackets, such as the interval at which a mean was sampled."""
_ENTRY = re.compile(r"(\w+)\s*:(.*?)(?=\w+\s*:|$)", re.DOTALL)
_ALIASES = {
    "air_pressure_at_sea_level": "air_pressure_at_mean_sea_level",
    "atmosphere_cloud_condensed_water_content": "atmosphere_mass_content_of_cloud_condensed_water",
    "atmosphere_cloud_ice_content": "atmosphere_mass_content_of_cloud_ice",
    "atmosphere_cloud_liquid_water_content": "atmosphere_mass_content_of_cloud_liquid_water",
    "atmosphere_water_vapor_content": "atmosphere_mass_content_of_water_vapor",
    "moisture_content_of_soil_layer": "mass_content_of_water_in_soil_layer",
    "sea_surface_height_above_sea_level": "sea_surface_height_above_mean_sea_level",
    "soil_moisture_content": "mass_content_of_water_in_soil",
    "water_evaporation_flux": "water_evapotranspiration_flux",
}
"""Common standard names that CF has since replaced. Its table has many more."""
_FOREIGN_UNITS = re.compile(r"units?", re.IGNORECASE)
_FOREIGN_PACKING = re.compile(
    r"slope|intercept|gain|scal(e|ing)([ _]?factor)?|(add[ _]?)?offset", re.IGNORECASE
)
_PLACEHOLDER = re.compile(r"\s*((\w+:\s*)?unknown)?\s*")


def _words(value: JSON) -> object:
    return str(value).replace(":", ": ").split()


def _in_any_case(value: JSON) -> object:
    return _words(str(value).lower())


def _numbers(value: JSON) -> object:
    """Returns numbers as float32, since one file may hold in that type what another has wider."""
    array = np.ravel(np.asarray(value))
    if array.dtype.kind not in "iuf":
        return _words(value)
    return [n if float(n).is_integer() else str(np.float32(n)) for n in array.tolist()]


def _cell_methods(value: JSON) -> object:
    """Returns each dimension with its method. The order counts only where methods differ."""
    text = _REMARK.sub("", str(value).lower())
    entries = re.findall(r"((?:\w+\s*:\s*)+)(.*?)(?=\w+\s*:|$)", text, re.DOTALL)
    pairs = [(dim, *how.split()) for dims, how in entries for dim in re.findall(r"\w+", dims)]
    pairs = list(dict.fromkeys(pairs))
    if len({pair[1:] for pair in pairs}) != 1:
        return pairs or text.split()
    # Many writers of a mean over time leave unsaid that it is one over the cell too.
    return sorted(set(pairs) - {("area", "mean")}) or pairs


def _terms(value: JSON) -> object:
    """Returns entries such as "a: hyam b: hybm" in sorted order."""
    return sorted((key, *own.split()) for key, own in _ENTRY.findall(str(value))) or _words(value)


def _standard_name(value: JSON) -> object:
    return [_ALIASES.get(word, word) for word in str(value).lower().split()]


_NEEDED: dict[str, Callable[[JSON], object]] = {
    "units": str,
    "flag_values": _numbers,
    "flag_masks": _numbers,
    "flag_meanings": _words,
    "enum": lambda labels: labels,
}
"""The attributes without which numbers cannot be compared, so that no file may lack them."""
_MEANINGS = _NEEDED | {
    "standard_name": _standard_name,
    "positive": _in_any_case,
    "cell_methods": _cell_methods,
    "units_metadata": _in_any_case,
    "formula_terms": _terms,
    "grid_mapping": _terms,
    "month_lengths": _numbers,
    "GRIB_stepType": _words,
    "GRIB_uvRelativeToGrid": _numbers,
    **{f"GRIB_{key}": _numbers for key in (*GRIB_PARAMETER, *GRIB_STATISTIC)},
}
"""For each attribute, a function that gives equal results for spellings of one thing."""


def _given(variable: Variable, key: str) -> JSON:
    """Returns an attribute, or None for a placeholder such as cfgrib's standard_name "unknown"."""
    value = variable.attr(key)
    return None if isinstance(value, str) and _PLACEHOLDER.fullmatch(value) else value


def _foreign(variants: Sequence[Variable]) -> Iterator[str]:
    """Yields attributes outside CF that stand in for units or packing, like "Units" or "Slope"."""
    if any(v.coding.timed for v in variants):
        return
    no_units = all(_given(v, "units") is None for v in variants)
    counts = all(np.dtype(v.coding.dtype).kind in "iu" and not v.coding.packed for v in variants)
    for key in sorted({key for v in variants for key, _ in v.attrs} - _MEANINGS.keys()):
        if (no_units and _FOREIGN_UNITS.fullmatch(key)) or (
            counts and _FOREIGN_PACKING.fullmatch(key)
        ):
            yield key


def _compared(
    variants: Sequence[Variable], concat: Sequence[str]
) -> Iterator[tuple[str, list[JSON], Literal["agreed", "partly absent", "differing"]]]:
    """Yields each attribute that files write differently, its values, and how far they agree."""
    first = variants[0]
    # A grid has the same values in all files, and bounds take their meaning from their owner.
    implied = first.role == "support" or (first.is_index and base_name(first.dims[0]) not in concat)
    if len(variants) == 1:
        return
    for key, meaning in (_MEANINGS | dict.fromkeys(_foreign(variants), _numbers)).items():
        if all(v.attr(key) == first.attr(key) for v in variants):
            continue
        given: list[JSON] = [value for v in variants if (value := _given(v, key)) is not None]
        absent = len(given) < len(variants) and not implied
        if not given:
            continue
        if _FOREIGN_UNITS.fullmatch(key):
            alike = one_unit(list(map(str, given)))
            # CF reads absent units as "1".
            absent = absent and not one_unit([str(given[0]), "1"])
        else:
            alike = all(meaning(value) == meaning(given[0]) for value in given)
        yield key, given, "differing" if not alike else "partly absent" if absent else "agreed"


def _is_needed(key: str) -> bool:
    """Whether every file must have the attribute, as with units and their stand-ins."""
    return key in _NEEDED or key not in _MEANINGS


def contradictions(variants: Sequence[Variable]) -> list[str]:
    """Names the attributes on which the variants that have them differ in meaning."""
    return [key for key, _, state in _compared(variants, ()) if state == "differing"]


def check_meanings(
    held: Variants, files: Sequence[DatasetDescription], concat: Sequence[str], findings: Findings
) -> None:
    """Refuses a variable whose files disagree on what its numbers mean."""
    if len({v.coding.kind for v in held.variants}) > 1:
        return  # That is a conflict of its own, and explains these.
    for key, _, state in _compared(list(held.variants), concat):
        if state == "agreed" or (state == "partly absent" and not _is_needed(key)):
            continue
        what = f"{held.name!r} has {key} {held.compare_attr(files, key)}."
        verb = "Convert it" if state == "differing" else f"Set its {key}"
        remedy = f"{verb} in a step before the writer, or {held.drop_it}."
        if key == "units" and any(v.undecoded_time for v in held.variants):
            findings.conflict(
                f"{what} These times are not decoded, so they cannot be given one epoch.",
                "Take decode_times and decode_cf out of open_kwargs if they are there. Otherwise "
                f"replace the numbers with dates in a step before the writer, or {held.drop_it}.",
            )
        else:
            findings.conflict(what, remedy, "meanings")


def stored_meanings(variants: Sequence[Variable], concat: Sequence[str]) -> dict[str, JSON]:
    """Returns what the store says where the files' attributes differ. None leaves one out."""
    found: dict[str, JSON] = {}
    for key, given, state in _compared(variants, concat):
        if state == "differing" or (state == "partly absent" and not _is_needed(key)):
            found[key] = None
        elif key == "cell_methods" and len(set(map(str, given))) > 1:
            plain = [_REMARK.sub("", str(value)) for value in given]
            found[key] = min(plain, key=lambda text: "area" in text.lower())
        else:
            found[key] = given[0]
    return found
