"""What beam_io knows of a dataset or a variable beyond what xarray holds, and how that travels.

Users' steps between the opener and the writer take and return plain xarray datasets. So each
dataset and each variable carries one immutable record in its `encoding`, under `KEY`. No other
module reads or writes that key.

A record lasts as long as its encoding does: selections, copies and pickles keep it, and arithmetic
drops it. Whatever has no record reads as an empty one, like a dataset from another opener. Records
must work with `==`, by which pangeo-forge compares encodings, so no field is a NumPy array.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import xarray as xr

from beam_io.engine.layout import Note
from beam_io.storage.source import Origin
from beam_io.values import JSON

if TYPE_CHECKING:
    from beam_io.netcdf.inheritance.lineage import Lineage

KEY = "beam_io"


class _Record:
    """An immutable value in the encoding of a dataset or a variable."""

    def attach(self, owner: xr.Dataset | xr.Variable) -> None:
        """Gives `owner` a new encoding with this record. Its copies keep the record they had."""
        owner.encoding = owner.encoding | {KEY: self}

    def __deepcopy__(self, memo: object) -> Self:
        return self


@dataclass(frozen=True)
class DatasetProvenance(_Record):
    """Where a dataset comes from and what was done to it, for the writer and the manifest."""

    origin: Origin | None = None
    """The name and version of its source."""
    file_sizes: Mapping[Hashable, int] = field(default_factory=dict)
    """The size of each dimension in the file, which shows whether a step has emptied one."""
    unmatched: tuple[str, ...] = ()
    """The names in `drop_variables` that the file lacks."""
    options: Mapping[str, JSON] = field(default_factory=dict)
    """The options that opened, selected and computed it, under their public names."""
    token: str = ""
    """A digest of the functions that `Apply` has run on it."""
    notes: tuple[Note, ...] = ()
    """The notes of the opener and of earlier steps, which the writer adds to its own."""

    @staticmethod
    def of(dataset: xr.Dataset) -> "DatasetProvenance":
        return dataset.encoding.get(KEY, _UNKNOWN_DATASET)

    def over(self, other: "DatasetProvenance") -> "DatasetProvenance":
        """Returns this record, with its empty fields filled in from `other`."""
        return DatasetProvenance(**{k: own or getattr(other, k) for k, own in vars(self).items()})


class FloatTimes(NamedTuple):
    """Times that a file holds as floats. Encoding their values again may give other floats."""

    terms: list[str]
    """The `encoding_terms` of the variable when it was opened."""
    pickled: bytes
    """The file's numbers and the times that they decode to, as a pickled pair of arrays."""


@dataclass(frozen=True)
class VariableProvenance(_Record):
    """What a variable was in its file, including what decoding it would otherwise lose."""

    lineage: "Lineage | None" = None
    """What it was when it was opened, or when the last `Apply` returned it."""
    file_units: str = ""
    """The file's own spelling of its time units, if the opener has respelled them."""
    float_times: FloatTimes | None = None
    """The file's own numbers, if it holds times as floats."""
    range_coding: Mapping[str, Any] | None = None
    """The file's `Coding` as JSON, if the variable has a valid range in those stored numbers."""
    from_name: bool = False
    """Whether it is a coordinate whose value is a field of its file's name."""
    made_bounds: bool = False
    """Whether it is the bounds made for reduced times, which need not enclose their labels."""

    @staticmethod
    def of(variable: xr.Variable) -> "VariableProvenance":
        return variable.encoding.get(KEY, _UNKNOWN_VARIABLE)


_UNKNOWN_DATASET, _UNKNOWN_VARIABLE = DatasetProvenance(), VariableProvenance()
