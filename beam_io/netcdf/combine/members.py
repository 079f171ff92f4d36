"""The rule that keeps one member's first year from being joined with another member's second.

Where no coordinate or key places files along a dimension, the files of each period and variable
are counted through in the order of their names. That is right only if the first of each is the same
member, and so on. So the files that share a place must say so, in their metadata or their names.
"""

import collections
import re
from collections.abc import Hashable, Iterator, Mapping, Sequence

from beam_io.engine.combiner import Findings
from beam_io.netcdf.combine.simulations import member_marks
from beam_io.netcdf.combine.survey import Survey, data_variables
from beam_io.netcdf.description import DatasetDescription
from beam_io.storage.secrets import DATA_SUFFIX
from beam_io.text import listed

_MEMBER_COORDINATES = ("realization", "member", "member_id", "number", "ensemble")
_WORD = re.compile(r"[^\W\d_]*\d+|[^\W\d_]+")
_STAMP = re.compile(
    r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|(?<![^\W_])(?=[a-f]*\d)[0-9a-f]{8,}(?![^\W_])"
    r"|[^\W\d_]*\d{6,}"
)
"""A UUID, a hash, a version or the time of a download, which may differ within one member."""
_PADDING = re.compile(r"(?<!\d)0+(?=\d)")

_Words = collections.Counter[str]


def check_names_match(
    seen: Survey, periods: Sequence[Hashable], places: Mapping[int, int], findings: Findings
) -> None:
    """Refuses files that share a place only by their order, and seem to be different members.

    `places` has the rank that each file got. A ranking is the files of one period and variable.
    """
    fields = data_variables(seen)
    lists: dict[Hashable, dict[int, int]] = collections.defaultdict(dict)
    for i, place in places.items():
        for name in fields[i]:
            lists[periods[i], name][place] = i
    rankings = list({tuple(own.values()) for own in lists.values()})
    if len(rankings) < 2:
        return
    sharing: dict[int, list[int]] = collections.defaultdict(list)
    for i in sorted({i for ranking in rankings for i in ranking}):
        sharing[places[i]].append(i)
    words = _telling_words(seen, rankings)
    pairs = list(_mismatches(rankings, sharing, words))
    if len(sharing) == 1 and seen.outer:
        pairs = list(_differing_beyond_dates(fields, words))
    if pairs:
        names = (" and ".join(seen.files[i].input.name for i in pair) for pair in pairs)
        findings.conflict(
            f"Only the order of their names places the files along {seen.dim!r}, and files that "
            f"do not seem to belong together would share a place: {listed(names, 3)}.",
            f"Give each file a {seen.dim!r} coordinate, from its name with from_name "
            f'(--from-name), as in "tas_{{{seen.name}}}_{{}}.nc", or in a step before the writer. '
            'Places that then have no file need missing="fill".',
            "spliced-members",
        )


def _telling_words(seen: Survey, rankings: Sequence[Sequence[int]]) -> dict[int, _Words]:
    """Returns for each file what its metadata says of its member, or else its name's words."""
    files = {i: seen.files[i] for ranking in rankings for i in ranking}
    members = {i: _member_words(file) for i, file in files.items()}
    if all(members.values()) and all(_distinct([members[i] for i in own]) for own in rankings):
        return members
    words = {i: _words(file.input.name) for i, file in files.items()}
    if all(own.total() == 1 for own in _without_common(list(words.values()))):
        # Serial numbers, as in f0.nc to f9.nc or in integer keys, give an order and nothing else.
        return dict.fromkeys(files, _Words())
    plain = {i: _words(_STAMP.sub(" ", file.input.name)) for i, file in files.items()}
    return plain if all(_distinct([plain[i] for i in own]) for own in rankings) else words


def _words(name: str) -> _Words:
    """Counts the words in a name. The suffix of its format says nothing about its member."""
    stem = DATA_SUFFIX.sub("", name).removesuffix(".zarr")
    return _Words(_WORD.findall(_PADDING.sub("", stem)))


def _member_words(file: DatasetDescription) -> _Words:
    """Returns the model and the member that a file's attributes and scalar coordinates name."""
    scalars = (x for x in file.indexes if x.name in _MEMBER_COORDINATES and not x.steps.shape)
    members = member_marks(file.attrs) | {x.name: str(x.steps.array()) for x in scalars}
    return _Words(f"{key}={value}" for key, value in members.items())


def _distinct(names: Sequence[_Words]) -> bool:
    return len({frozenset(words.items()) for words in names}) == len(names)


def _without_common(names: Sequence[_Words]) -> list[_Words]:
    """Takes from each name the words that all of them have."""
    common = names[0].copy()
    for words in names:
        common &= words
    return [words - common for words in names]


def _mismatches(
    rankings: Sequence[Sequence[int]], sharing: Mapping[int, list[int]], words: Mapping[int, _Words]
) -> Iterator[tuple[int, int]]:
    """Yields pairs of files at one place that do not seem to be the same member.

    The words that tell a file from the others of its period must be in all files at its place.
    """
    labels: dict[int, _Words] = collections.defaultdict(_Words)
    for ranking in rankings:
        for i, label in zip(ranking, _without_common([words[i] for i in ranking]), strict=True):
            labels[i] |= label
    for own in sharing.values():
        needed = {word: i for i in own for word in labels[i].items()}
        odd = ((i, j) for (word, n), i in needed.items() for j in own if words[j][word] < n)
        if pair := next(odd, None):
            yield min(pair), max(pair)


def _differing_beyond_dates(
    fields: Sequence[frozenset[str]], words: Mapping[int, _Words]
) -> Iterator[tuple[int, int]]:
    """Yields pairs of files of the same variables whose names differ in more than numbers."""
    firsts: dict[frozenset[str], int] = {}
    for i, own in words.items():
        first = firsts.setdefault(fields[i], i)
        if not all(word.isdigit() for word in (own - words[first]) + (words[first] - own)):
            yield first, i
