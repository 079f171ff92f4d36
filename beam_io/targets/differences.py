"""Says in words how a job differs from an earlier one.

What `other_job` finds refuses a resume. What `doubt` finds only makes it write everything again.
"""

import collections
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from msgspec import structs

from beam_io.manifest.schema import Recipe, SavedArray
from beam_io.manifest.sources import SourceRecord
from beam_io.text import listed

_ByName = dict[str, list[SourceRecord]]


def other_options(old: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[str]:
    """Yields a phrase for each option whose value has changed."""
    for name in {**old, **now}:
        was, value = old.get(name), now.get(name)
        # As text, NaN equals NaN and a tuple equals a list.
        if json.dumps(was, sort_keys=True) != json.dumps(value, sort_keys=True):
            yield f"{name} was {was!r} and is now {value!r}"


def other_metadata(old: Recipe, now: Recipe) -> bool:
    """Says whether the arrays or the attributes are known to differ."""
    if old.outline:
        return old.outline != now.outline
    before, after = (
        {path: _comparable(path, array) for path, array in recipe.arrays.items()}
        for recipe in (old, now)
    )
    return before != after


def _comparable(path: str, array: SavedArray) -> SavedArray:
    """Blanks what no user chooses: the key separator, and the type of a sparse matrix's indices."""
    dtype = "" if path.endswith(("/indices", "/indptr")) else array.dtype
    return structs.replace(array, separator="", dtype=dtype)


def other_job(old: Recipe, now: Recipe) -> str:
    """Names the options and sources that differ between two jobs. It is empty if none do."""
    before, after = _by_name(old), _by_name(now)
    changes = dict.fromkeys(other_options(old.options, now.options))
    for was, own in _pairs(before, after):
        if was.applied == own.applied and was.options not in (None, own.options):
            changes |= dict.fromkeys(other_options(was.options or {}, own.options or {}))
    changed = {own.name for was, own in _pairs(before, after) if _has_changed(was, own)}
    changed |= {name for name, own in after.items() if len(before.get(name, own)) != len(own)}
    names = {
        "changed": [name for name in after if name in changed],
        "new": [name for name in after if name not in before],
        "gone": [name for name in before if name not in after],
    }
    sources = (f"these sources are {what}: {listed(own)}" for what, own in names.items() if own)
    return "; ".join([*changes, *sources])


def doubt(old: Recipe | None, now: Recipe) -> str:
    """Says why a job's values may differ from an earlier one's, though `other_job` is empty."""
    pairs = list(_pairs(_by_name(old), _by_name(now))) if old else []

    def where(differs: Callable[[SourceRecord, SourceRecord], object]) -> str:
        return listed(own.name for was, own in pairs if differs(was, own))

    if old and not old.fingerprint:
        return "an older release of beam_io did the earlier work"
    if where(lambda was, own: was.applied != own.applied):
        return "Apply has another function, or other captured values or side files"
    if names := listed(own.name for own in now.sources if not (own.version or own.digest)):
        return f"there is no version of {names} to show that nothing has changed"
    if old is None:
        return "the unfinished work was for other sources, options or steps, or another release's"
    if names := where(lambda was, own: was.stamp != own.stamp and not own.digest):
        return f"{names} may have been rewritten, by the inode or the change time"
    if names := where(lambda was, own: was.view != own.view):
        return f"the steps before the writer take something else from {names}"
    if old.evidence != now.evidence:
        return "the steps before the writer compute other values than they did"
    if other_metadata(old, now):
        return "the arrays or their attributes have changed"
    return "the sources' keys, order or values are not shown to be the same"


def _has_changed(was: SourceRecord, own: SourceRecord) -> bool:
    """Says whether two records of a source prove that it has changed. A doubt is not enough."""
    if was.digest and was.digest == own.digest:
        return False
    if was.version and own.version and was.version != own.version:
        return True
    if None not in (was.size, own.size) and was.size != own.size:
        return True
    # Another function may give an unchanged source other values.
    other_view = was.view not in ("", own.view) and bool(own.version)
    return (bool(was.digest and own.digest) or other_view) and was.applied == own.applied


def _by_name(recipe: Recipe) -> _ByName:
    """Groups a recipe's sources by name.

    Those that share a name are sorted, so that they pair up.
    """
    found: _ByName = collections.defaultdict(list)
    for source in sorted(recipe.sources, key=lambda own: (own.version, own.digest, own.view)):
        found[source.name].append(source)
    return {source.name: found[source.name] for source in recipe.sources}


def _pairs(before: _ByName, after: _ByName) -> Iterator[tuple[SourceRecord, SourceRecord]]:
    """Yields the earlier and the present record of each source that both jobs have."""
    for name, own in after.items():
        yield from zip(before.get(name, ()), own, strict=False)
