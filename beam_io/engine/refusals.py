"""Refusals, and `accept`: the one way to let a job go on in spite of one."""

from collections.abc import Iterable
from dataclasses import dataclass

from beam_io.errors import InvalidArgument
from beam_io.text import check_choice


@dataclass(frozen=True, order=True)
class Refusal:
    """A reason not to write a store. Any step may find one, and the planner decides on it."""

    what: str
    remedy: str
    word: str | None = None
    """The word in `accept` that lets it through. Only what a user may really want has one."""

    def __str__(self) -> str:
        override = f' If that is what you want, pass accept=["{self.word}"] (--accept {self.word}).'
        return f"{self.what}\n{self.remedy}{override if self.word else ''}"


def accepted_words(accept: Iterable[str] | str | None, known: object) -> list[str]:
    """Checks `accept` as users give it. `known` is the `Literal` of a format's words."""
    if not isinstance(accept, Iterable | None):
        raise InvalidArgument(f"{accept=} must be a list of the words that refusals name.")
    words = [accept] if isinstance(accept, str) else list(accept or ())
    for word in words:
        check_choice(word, known, "accept")
    return sorted(set(words))
