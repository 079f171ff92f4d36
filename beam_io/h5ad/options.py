"""The options of the AnnData writer.

To add one, give `Options` a field and `WriteToAnnDataZarr` a keyword of the same name. Then run
tests/test_options.py, which says what to add where for the manifest, the command and the templates.
"""

import collections
import math
import numbers
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

from beam_io.engine.refusals import accepted_words
from beam_io.errors import InvalidArgument
from beam_io.storage import listing
from beam_io.text import check_choices, check_positive, listed

Join = Literal["outer", "inner"]
NewGenes = Literal["error", "add", "drop"]
Acceptable = Literal[
    "gene-names",
    "missing-column",
    "missing-genes",
    "mixed-scales",
    "nan-counts",
    "not-counts",
    "other-function",
    "same-cells",
]
"""The words for `accept`."""


@dataclass(frozen=True)
class Options:
    """The checked options. They hold lists and plain integers, to equal what a manifest gives back.

    A field whose type is a `Literal` is checked against it. Other checks go in `__post_init__`.
    """

    join: Join = "outer"
    """Whether the store keeps every gene, column and layer, or those that all inputs have."""
    label: str | None = None
    """The name of an obs column that says which input each cell came from."""
    index_unique: str | None = None
    """The separator with which each cell's name gets its input's label as a suffix."""
    chunk_rows: int | None = None
    """The number of cells in a chunk of a matrix."""
    qc: bool = False
    """Whether scanpy's count metrics are added to obs and var."""
    qc_vars: dict[str, str] | None = None
    """The names of groups of genes, each with the regular expression that finds them."""
    percent_top: list[int] | None = None
    """The numbers of top genes whose share of a cell's counts is measured."""
    keep_cells: str | None = None
    """A pandas expression over obs and the metrics, which is true of the cells to keep."""
    min_cells: int | None = None
    """The number of kept cells that must have a gene for it to be kept."""
    genes: list[str] | None = None
    """The store's genes, in their order."""
    new_genes: NewGenes = "error"
    """What an append does with genes that the store lacks."""
    normalize: float | None = None
    """The total that each cell of X is scaled to, after the filters."""
    log1p: bool = False
    """Whether X is stored as log(1 + X), after `normalize`."""
    n_top_genes: int | None = None
    """The number of genes to mark as highly variable."""
    shuffle: int | None = None
    """The seed for a random order of the cells."""
    accept: Sequence[str] = ()
    """The words of the refusals to let through."""
    sharded: bool = True
    """Whether matrices may be sharded, which follows from the writer's `zarr_format`."""
    max_memory: int | None = None
    """The budget of one worker process, in bytes."""

    def __post_init__(self) -> None:
        check_choices(self)
        if not isinstance(separator := self.index_unique, str | None):
            raise InvalidArgument(f'index_unique={separator!r} must be a separator, like "-".')

    @classmethod
    def of(
        cls,
        *,
        chunk_rows: int | None,
        qc: bool,
        qc_vars: Mapping[str, str] | None,
        percent_top: Iterable[int] | None,
        min_cells: int | None,
        genes: Iterable[str] | str | os.PathLike[str] | None,
        normalize: float | None,
        log1p: bool,
        n_top_genes: int | None,
        shuffle: int | None,
        accept: Iterable[str],
        **others: Any,
    ) -> Self:
        """Parses the options as users give them. `others` are fields as they are."""
        groups, sizes = _patterns(qc_vars), _top_sizes(percent_top)
        return cls(
            chunk_rows=_positive(chunk_rows, "chunk_rows"),
            qc=bool(qc or groups or sizes),
            qc_vars=groups,
            percent_top=sizes,
            min_cells=_positive(min_cells, "min_cells"),
            genes=_gene_list(genes),
            normalize=_total(normalize),
            log1p=bool(log1p),
            n_top_genes=_positive(n_top_genes, "n_top_genes"),
            shuffle=_seed(shuffle),
            accept=accepted_words(accept, Acceptable),
            **others,
        )

    @property
    def more_metrics(self) -> bool:
        """Whether more metrics are asked for than the six that `qc` gives."""
        return bool(self.qc_vars or self.percent_top)

    @property
    def rescales(self) -> bool:
        """Whether the store's X has other values than the inputs'."""
        return self.normalize is not None or self.log1p


def _positive(value: int | None, option: str) -> int | None:
    """Checks a count, which may be written like 2e3."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    check_positive(value, option)
    return None if value is None else int(value)


def _total(normalize: object) -> float | None:
    if normalize is None:
        return None
    number = isinstance(normalize, numbers.Real) and not isinstance(normalize, bool)
    if not (number and 0 < (total := float(str(normalize))) < math.inf):
        raise InvalidArgument(f"{normalize=} must be the total to give each cell, like 1e4.")
    return total


def _seed(shuffle: object) -> int | None:
    if shuffle is None:
        return None
    whole = isinstance(shuffle, numbers.Integral) and not isinstance(shuffle, bool)
    if not (whole and 0 <= (number := int(str(shuffle))) < 2**32):
        raise InvalidArgument(f"{shuffle=} must be a seed: a whole number from 0 to {2**32 - 1}.")
    return number


def _top_sizes(percent_top: Iterable[int] | int | None) -> list[int] | None:
    sizes = list(percent_top) if isinstance(percent_top, Iterable) else [percent_top]
    return sorted(set(filter(None, (_positive(size, "percent_top") for size in sizes)))) or None


def _patterns(qc_vars: Mapping[str, str] | None) -> dict[str, str] | None:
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


def _gene_list(genes: Iterable[str] | str | os.PathLike[str] | None) -> list[str] | None:
    """The genes, from a list of names or from a text file with one on each line."""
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
