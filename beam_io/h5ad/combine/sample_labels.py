"""This module chooses the labels that tell an atlas's samples apart."""

import collections
import re
from collections.abc import Iterator, Sequence

from beam_io.engine.combiner import Findings
from beam_io.engine.inputs import Input
from beam_io.h5ad.description import SampleDescription
from beam_io.text import as_utf8, listed


def choose_labels(inputs: Sequence[Input], taken: Sequence[str], files: Sequence[str]) -> list[str]:
    """Returns a label for each input: the user's key, or else the file's name with as many folders
    as make it unique.

    `taken` are the labels of the store's `files`. Only inputs with the same key share a label.
    """
    stems = {source.id: _stem(source) for source in inputs if source.label is None}
    earlier = zip(map(_without_suffix, files), taken, strict=True)
    rivals = {*stems.values(), *(stem for stem, label in earlier if label in _endings(stem))}
    owners = collections.Counter(ending for stem in rivals for ending in _endings(stem))
    used = [*taken, *(source.label for source in inputs if source.label is not None)]
    owners.update(used)
    shortest = [next((e for e in _endings(s) if owners[e] == 1), s) for s in stems.values()]
    derived = dict(zip(stems, numbered(shortest, used), strict=True))
    return [source.label or derived[source.id] for source in inputs]


def check_label_column(
    files: Sequence[SampleDescription],
    labels: Sequence[str],
    name: str | None,
    findings: Findings,
) -> None:
    """Refuses a `label` that would replace a column by which a file tells its own samples apart,
    as an atlas does.

    A part of a file keeps all categories, and is known by having one of them as its label.
    """
    merged = {}
    for file, label in zip(files, labels, strict=True):
        for column in file.frames[0].columns:
            if column.name == name and column.categories is not None and file.rows:
                own = list(map(str, column.categories.array()))
                if len(own) > 1 and label not in own:
                    merged[file.input.name] = listed(own, 3)
    if not merged:
        return
    where = listed(f"{file} ({own})" for file, own in merged.items())
    findings.conflict(
        f"label={name!r} gives one value to cells that obs[{name!r}] tells apart in {where}.",
        "To keep that column, write a new store with another label or none. To replace it, leave "
        f"it out with drop (--drop obs/{name}).",
    )


def keeps_label(source: Input, label: str, former_name: str) -> bool:
    """Whether a stored sample's label still fits the key or the name under which it is listed."""
    if source.label is not None:
        return label == source.label or bool(re.fullmatch(rf"{re.escape(source.label)}-\d+", label))
    was_derived = label in _endings(_without_suffix(former_name))
    return source.anonymous or not was_derived or label in _endings(_stem(source))


def numbered(labels: Sequence[str], taken: Sequence[str] = ()) -> list[str]:
    """Appends -2, -3 and so on to the labels that repeat, or that are `taken`."""
    used, uses, found = set(taken), collections.Counter[str](), []
    for label in labels:
        new = label
        while new in used:
            uses[label] += 1
            new = f"{label}-{uses[label] + 1}"
        used.add(new)
        found.append(new)
    return found


def _stem(source: Input) -> str:
    """Returns the text from which a label is derived: the input's path without its suffix, or its
    number if it has no name."""
    return str(source.ordinal) if source.anonymous else _without_suffix(source.name)


def _without_suffix(name: str) -> str:
    suffix = r"(\.h5ad|\.h5|\.tar)?(\.gz|\.bz2|\.xz|\.tgz|\.zip|\.zarr|\.icechunk)?$"
    return re.sub(suffix, "", as_utf8(name).partition("?")[0], flags=re.I)


def _endings(stem: str) -> Iterator[str]:
    """Yields the possible labels of a path, shortest first: "c", "b/c" and "a/b/c" for "a/b/c"."""
    parts = stem.split("/")
    return ("/".join(parts[start:]) for start in reversed(range(len(parts))))
