"""These checks make sure that files name their genes alike, so that a join by name is right."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import numpy as np

from beam_io.engine.combiner import Findings
from beam_io.engine.inputs import Input
from beam_io.h5ad.description import GeneColumn, Genes
from beam_io.text import listed
from beam_io.values import Values

_ENSEMBL = re.compile(r"ENS[A-Z]*G\d+")
_ID_COLUMN = re.compile(r"(gene|feature|ensembl)[_. ]?ids?", re.IGNORECASE)
_VERSION = re.compile(r"^(ENS[A-Z]*G\d+)\.\d+")
_PUNCTUATION = re.compile(r"\W|_")
_CASES = 10
"""The number of names differing only in case that shows a change of spelling. Fewer prove nothing,
since fly genes such as Dl and dl are distinct."""


def texts(found: GeneColumn) -> np.ndarray:
    """Returns a column's text for each gene, and "" where it has none."""
    values, missing, column = found.values.array(), found.missing.array(), found.column
    if not column.is_text or column.empty:
        return np.full(values.shape, "", object)
    return np.where(missing, "", column.categories.array()[values] if column.categories else values)


def named_apart(first: np.ndarray, second: np.ndarray, shared: int) -> bool:
    """Whether two lists of genes, with `shared` names in common, seem to follow different naming
    schemes.

    Genes without a symbol go by their IDs, so symbols and IDs can have a third in common.
    """
    shorter = min(len(set(first)), len(set(second)))
    if shared < 0.1 * shorter:
        return True
    return shared < 0.9 * shorter and abs(share_of_ids(first) - share_of_ids(second)) > 0.5


def share_of_ids(names: np.ndarray) -> float:
    """Estimates the fraction of the names that are Ensembl gene IDs."""
    some = names[:: len(names) // 500 + 1]
    return sum(map(bool, map(_ENSEMBL.match, some))) / max(len(some), 1)


def holds_ids(name: str, values: np.ndarray) -> bool:
    """Whether a column of var identifies genes, by its name or by its text."""
    return bool(_ID_COLUMN.fullmatch(name)) or share_of_ids(values[values != ""]) > 0.9


def check_ids(holders: Sequence[tuple[Genes, Input]], kept: Values, findings: Findings) -> None:
    """Refuses a `kept` name to which files give different IDs, since two genes would then share one
    column of the matrix."""
    variants: dict[str, dict[tuple[Values, GeneColumn], Input]] = {}
    for genes, source in holders:
        for found in (found for found in genes.columns if found.column.is_text):
            variants.setdefault(found.column.name, {}).setdefault((genes.names, found), source)
    for column, own in variants.items():
        if len(own) > 1 and (clashes := dict(_clashes(own, set(kept.array())))):
            findings.conflict(
                f"One name stands for two genes in {holders[0][0].path}[{column!r}]: "
                f"{listed(clashes.values(), 3)}.",
                f"Join the files by their IDs (--var-index {column}), in a new store.",
                "gene-names",
            )


def _clashes(
    variants: Mapping[tuple[Values, GeneColumn], Input], kept: set[str]
) -> Iterator[tuple[str, str]]:
    """Yields each name that has different IDs in different files' column, with words that say so.
    The version of an Ensembl ID does not count."""
    seen, known = set[tuple[str, str]](), dict[str, tuple[str, Input]]()
    for (names, found), source in variants.items():
        if not holds_ids(found.column.name, ids := texts(found)):
            continue
        # A name may repeat within a file if all files have that list. Its first ID counts.
        new = dict(zip(names.array()[::-1], ids[::-1], strict=True)).items() - seen
        seen |= new
        for name, own in sorted(pair for pair in new if pair[1] and pair[0] in kept):
            first, owner = known.setdefault(name, (own, source))
            if _VERSION.sub(r"\1", first) != _VERSION.sub(r"\1", own):
                yield name, f"{name} is {first} in {owner.name} but {own} in {source.name}"


def check_spellings(
    path: str,
    lists: Iterable[tuple[Values, str]],
    unshared: Collection[str],
    kept: Collection[str],
    findings: Findings,
) -> None:
    """Refuses a gene that is `kept` under one spelling while some file has it under another.

    R turns the hyphen of MT-CO1 into a dot, some tools write C1ORF43, and IDs get new versions.
    `lists` are the distinct lists of genes, each with a file, and `unshared` are not in them all.
    """
    groups: dict[str, list[str]] = {}
    for name in sorted(unshared):
        groups.setdefault(_plain(name).upper(), []).append(name)
    alike = [set(own) for own in groups.values() if own[1:] and any(name in kept for name in own)]
    owners: dict[str, str] = {}
    for genes, file in lists if alike else ():
        names = set(genes.array())
        # Names that one file has side by side are different genes.
        alike = [own for own in alike if len(own & names) < 2]
        owners = {name: file for own in alike for name in own & names} | owners
    if len(alike) < _CASES:
        alike = [own for own in alike if len(set(map(_plain, own))) < len(own)]
    if twice := [" and ".join(f"{n} in {owners[n]}" for n in sorted(own)) for own in alike]:
        respell = (
            "spell them alike in a step before the writer, as in "
            'handle.var_names = handle.var_names.str.replace("-", ".")'
        )
        findings.conflict(
            f"One gene in {path} has two spellings: {listed(twice, 3)}.",
            "Name the genes by their IDs with var_index, or "
            f"{respell if path == 'var' else 'leave raw out (--drop raw)'}.",
            "gene-names",
        )


def _plain(name: str) -> str:
    """Returns a name without an Ensembl version, and with all punctuation turned into dots."""
    return _PUNCTUATION.sub(".", _VERSION.sub(r"\1", name))
