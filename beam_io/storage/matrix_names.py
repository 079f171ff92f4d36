"""The names by which the three files of one of Cell Ranger's mtx samples belong together.

They are matrix.mtx, barcodes.tsv, and features.tsv or genes.tsv, each perhaps gzipped. GEO puts
a sample's own text around those words, and may have one table of features for all samples.
"""

import collections
import re
from collections.abc import Iterable, Iterator, Sequence

from beam_io.storage.member_names import without_query
from beam_io.storage.secrets import DATA_SUFFIX

BARCODES, FEATURES = ("barcodes",), ("features", "genes")
"""The words that name each of a matrix's two tables."""
_MATRIX = re.compile(r"\.mtx(\.gz)?$", re.IGNORECASE)
_TABLE = re.compile(r"(barcodes|features|genes)([^/]*)\.tsv(\.gz)?$")
_MARKS = "_.-"


def is_matrix(name: str) -> bool:
    return bool(_MATRIX.search(without_query(name)[0]))


def _split(matrix: str) -> tuple[str, str, str | None, str]:
    """Returns a matrix's folder, its name before and after the word "matrix", and its query.

    The text after the word is None if the name lacks the word.
    """
    address, query = without_query(matrix)
    folder, slash, stem = _MATRIX.sub("", address).rpartition("/")
    if found := re.fullmatch(r"(.*)matrix(.*)", stem, re.IGNORECASE):
        return folder + slash, found[1], found[2], query
    return folder + slash, stem, None, query


def sample_name(name: str) -> str:
    """Returns the name of a matrix's sample: its prefix, or its folder. Other names stay."""
    if not is_matrix(name):
        return name
    folder, before, after, query = _split(name)
    # Only the separator goes, since the minus of "CD45-_matrix.mtx" is part of the name.
    own = before if after is None else (re.sub(r"[_.]+$|-$", "", before) + after).lstrip(_MARKS)
    return (folder + own if own else folder.rstrip("/")) + query


def tables(matrix: str, words: Sequence[str]) -> list[str]:
    """Returns the names that one of a matrix's tables may have, the likeliest first."""
    folder, before, after, query = _split(matrix)
    ends = ("", ".gz") if matrix.removesuffix(query).lower().endswith(".mtx") else (".gz", "")
    forms = [(before + mark, "") for mark in _MARKS] if after is None else [(before, after)]
    return [
        f"{folder}{start}{word}{rest}.tsv{end}{query}"
        for start, rest in forms
        for end in ends
        for word in words
    ]


def matrices(sample: str) -> list[str]:
    """Returns the names that the matrix may have of a sample that is named by folder or prefix."""
    address, query = without_query(sample)
    marks = "/" if address.endswith("/") else ["/", *_MARKS, *[""] * address.endswith("_")]
    return [f"{address.rstrip('/')}{m}matrix.mtx{end}{query}" for m in marks for end in (".gz", "")]


def matrix_of(table: str) -> str | None:
    """Returns the likeliest name of the matrix that a table belongs to, or None for other files."""
    address, query = without_query(table)
    return _TABLE.sub(r"matrix\2.mtx\3", address) + query if _TABLE.search(address) else None


def tables_of(names: Iterable[str]) -> set[str]:
    """Returns every name that a table may have of one of the matrices among `names`."""
    return {t for name in filter(is_matrix, names) for t in tables(name, BARCODES + FEATURES)}


def shared_features(names: Iterable[str]) -> dict[str, str]:
    """Returns the table of features that a folder's samples share, for each folder that has one.

    That is its only one which goes with no matrix and no barcodes, if some matrix has none.
    """
    names = set(names)
    matrices = list(filter(is_matrix, names))
    lacking = {_split(own)[0] for own in matrices if names.isdisjoint(tables(own, FEATURES))}
    found = collections.defaultdict(list)
    for name in sorted(names - tables_of(matrices)) if lacking else ():
        matrix = matrix_of(name) or ""
        if name in tables(matrix, FEATURES) and names.isdisjoint(tables(matrix, BARCODES)):
            found[_split(matrix)[0]].append(name)
    return {
        folder: own[-1]
        for folder, own in found.items()
        if folder in lacking and len({name.removesuffix(".gz") for name in own}) == 1
    }


def absent_matrices(files: Sequence[str], documents: Iterable[str]) -> Iterator[str]:
    """Yields the matrices of which a folder has just the two tables, and no data file beside them.

    Those tables would otherwise pass for documents, and the sample would be left out.
    """
    others = {name for name in documents if _TABLE.search(name)}
    others -= tables_of(files) if others else set()
    if others:
        with_data = {name.rpartition("/")[0] for name in files if DATA_SUFFIX.search(name)}
        for matrix in sorted({matrix_of(name) or "" for name in others}):
            has_both = all(others.intersection(tables(matrix, own)) for own in (BARCODES, FEATURES))
            if has_both and matrix.rpartition("/")[0] not in with_data:
                yield matrix
