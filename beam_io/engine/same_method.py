"""The rule that a store goes on under the options and the function that made it."""

from collections.abc import Iterable

from beam_io.engine.inputs import Input
from beam_io.engine.refusals import Refusal
from beam_io.manifest.sources import KnownSources, contradictions
from beam_io.text import listed

OTHER_FUNCTION = "other-function"
SAME_STEPS = (
    "Use the options and steps that made the store, or rebuild it from all its files with "
    'if_exists="replace".'
)


def other_method(known: KnownSources, inputs: Iterable[Input]) -> Refusal | None:
    """Returns a refusal if some inputs were not read and computed like the store's last sources.

    A method is the options of the opener and the selection, with the function of `Apply`.
    """
    ways: dict[tuple[str, str], list[Input]] = {}
    for source in inputs:
        ways.setdefault((source.options, source.token), []).append(source)
    latest = known.latest()
    for alike in ways.values():
        found = [list(contradictions(stored, alike[0].record())) for stored in latest]
        if found and all(found):
            return Refusal(
                f"The store's sources were not read like {listed((s.name for s in alike), 3)}: "
                f"this job has {'; '.join(found[0])}.",
                f"{SAME_STEPS} If the values are the same, list one of the store's files too, "
                "unchanged, which shows that.",
                OTHER_FUNCTION,
            )
    return None
