"""The options of the AnnData writer."""

import collections
import numbers
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from beam_io.errors import InvalidArgument
from beam_io.storage import listing
from beam_io.text import check_choice, check_positive, listed

Join = Literal["outer", "inner"]
NewGenes = Literal["error", "add", "drop"]
Acceptable = Literal[
    "gene-names",
    "missing-column",
    "missing-genes",
    "mixed-scales",
    "not-counts",
    "other-function",
    "same-cells",
]
"""The words for `accept`."""


@dataclass(frozen=True)
class Options:
    """They compare equal to what a manifest gives back, so they hold lists and plain integers."""

    join: Join = "outer"
    label: str | None = None
    index_unique: str | None = None
    chunk_rows: int | None = None
    qc: bool = False
    qc_vars: dict[str, str] | None = None
    percent_top: list[int] | None = None
    keep_cells: str | None = None
    min_cells: int | None = None
    genes: list[str] | None = None
    new_genes: NewGenes = "error"
    shuffle: int | None = None
    accept: Sequence[str] = ()
    sharded: bool = True
    max_memory: int | None = None

    def __post_init__(self) -> None:
        check_choice(self.join, Join, "join")
        check_choice(self.new_genes, NewGenes, "new_genes")
        if not isinstance(separator := self.index_unique, str | None):
            raise InvalidArgument(f'index_unique={separator!r} must be a separator, like "-".')

    @property
    def more_metrics(self) -> bool:
        """More than the six that `qc` gives."""
        return bool(self.qc_vars or self.percent_top)


def positive(value: int | None, option: str) -> int | None:
    check_positive(value, option)
    return None if value is None else int(value)


def seed(shuffle: object) -> int | None:
    if shuffle is None:
        return None
    whole = isinstance(shuffle, numbers.Integral) and not isinstance(shuffle, bool)
    if not (whole and 0 <= (number := int(str(shuffle))) < 2**32):
        raise InvalidArgument(f"{shuffle=} must be a seed: a whole number from 0 to {2**32 - 1}.")
    return number


def top_sizes(percent_top: Iterable[int] | int | None) -> list[int] | None:
    sizes = list(percent_top) if isinstance(percent_top, Iterable) else [percent_top]
    return sorted(set(filter(None, (positive(size, "percent_top") for size in sizes)))) or None


def patterns(qc_vars: Mapping[str, str] | None) -> dict[str, str] | None:
    example = 'Write it like {"mt": "^MT-"}.'
    if not isinstance(qc_vars, Mapping | None):
        raise InvalidArgument(f"{qc_vars=} must map names to regular expressions. {example}")
    for name, pattern in (qc_vars or {}).items():
        if not (isinstance(name, str) and name.isidentifier() and isinstance(pattern, str)):
            raise InvalidArgument(
                f"qc_vars has {name!r}: {pattern!r}, which is not a name of letters, digits and "
                f"underscores with a regular expression. {example}"
            )
        try:
            re.compile(pattern)
        except re.error as error:
            raise InvalidArgument(
                f"qc_vars has {pattern!r}, which is not a regular expression: {error}. {example}"
            ) from None
    return dict(qc_vars) if qc_vars else None


def gene_list(genes: Iterable[str] | str | os.PathLike[str] | None) -> list[str] | None:
    """From the names, or from a text file with one on each line."""
    if genes is None:
        return None
    names = _read_genes(genes) if isinstance(genes, str | os.PathLike) else list(genes)
    if not names or not all(isinstance(name, str) for name in names):
        raise InvalidArgument("genes must list the names of genes, and at least one.")
    if twice := [name for name, n in collections.Counter(names).items() if n > 1]:
        raise InvalidArgument(f"genes lists {listed(twice)} twice.\nList each gene once.")
    return list(map(str, names))


def _read_genes(place: str | os.PathLike[str]) -> list[str]:
    remedy = "Save the genes as plain text, with one name on each line."
    lines = listing.read_text(place, remedy=remedy).splitlines()
    # A spreadsheet saves one column with quotes, and with a separator for each empty one beside it.
    names = [line.strip().strip(",;\t \"'\ufeff\u200b\x1a") for line in lines]
    names = [name for name in names if name and not name.startswith("#")]
    if wide := [name for name in names if re.search(r"[\t,;]", name)]:
        raise InvalidArgument(f"The list of genes has several columns: {wide[0]!r}.\n{remedy}")
    return names
