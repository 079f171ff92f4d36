"""The combiner: all that the engine asks of a source format.

    describe    each element  ->  blocks, and a description
    recognise   all descriptions, and a store  ->  questions about sources that it may have
    draft       all descriptions  ->  conflicts, and questions that only values can answer
    answer      the blocks that were asked about  ->  answers
    schema      all answers  ->  the store's layout, and where each block goes

Each step runs on whichever worker the runner picks, so what it returns must pickle. Descriptions
and answers are frozen and hashable throughout, which lets equal parts be held once.
"""

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, Self, TypeVar

from beam_io.engine.inputs import Description, Input
from beam_io.engine.layout import Layout, Note, Piece
from beam_io.engine.lazy_arrays import LazyArray
from beam_io.engine.refusals import Refusal
from beam_io.engine.target import ExistingStore
from beam_io.errors import SchemaConflict
from beam_io.storage.bad_files import BadFile
from beam_io.text import MiB, bulleted
from beam_io.values import JSON

BLOCK_BYTES = 16 * MiB
"""Loaded values are cut to this size."""


@dataclass(frozen=True)
class Block:
    """Some values of one input. A format's subclasses say what they are."""

    input_id: str
    file: str
    values: LazyArray


D = TypeVar("D", bound=Description)
B_contra = TypeVar("B_contra", bound=Block, contravariant=True)
R = TypeVar("R", bound="Draft")


class Questions(Protocol[B_contra]):
    """What the planner asks workers about values, where descriptions do not tell enough."""

    def ask(self, block: B_contra) -> Iterator[tuple[str, Block]]:
        """Yields the parts of the block that must be read. Those of a topic meet on one worker."""

    def answer(self, blocks: Sequence[B_contra]) -> Iterator[Hashable]:
        """Yields the answers on one topic, and those of its blocks that are still to be placed."""


class Placement(Protocol[B_contra]):
    """Says where in the store's arrays the values of each block go."""

    def pieces(self, block: B_contra) -> Iterator[Piece]:
        """Turns a block into pieces, without any I/O."""


P_co = TypeVar("P_co", bound=Placement[Any], covariant=True)


@dataclass(frozen=True)
class Schema(Generic[P_co]):
    """The outcome of planning: what the store holds, and where its values come from."""

    layout: Layout
    placement: P_co
    constants: Iterable[Piece] = ()
    """The pieces that no input's blocks supply, such as indexes and filled holes."""


class Draft(Protocol):
    """The first half of planning, which is all that follows from the descriptions alone."""

    @property
    def files(self) -> Sequence[Description]:
        """The inputs that the job will write."""

    @property
    def questions(self) -> Questions[Any] | None: ...


class Recognition(Protocol):
    """Which inputs an existing store has, as far as their descriptions tell."""

    @property
    def questions(self) -> Questions[Any] | None:
        """What only values can settle. The blocks that `answer` yields are not used."""

    def holds_all(self, answers: Sequence[Any]) -> bool:
        """Tells whether the store has the values of all inputs, and no other source."""


K = TypeVar("K", bound=Recognition)


class Combiner(Protocol[D, K, R]):
    """A format's rules for making one store of many inputs."""

    @property
    def name(self) -> str:
        """The format's name in manifests. A store is continued only under the same one."""

    @property
    def stay_lazy(self) -> str:
        """A sentence for a note, on how a pipeline avoids loading values."""

    def updating(self) -> Self:
        """Gives a combiner that lets files overwrite what a store has, or raises a refusal."""

    def resuming(self, known: K) -> Self:
        """Gives the combiner for a resume of a finished store, with the choices that it keeps."""

    def settings(self) -> Mapping[str, JSON]:
        """Gives the options, for the manifest. A resume must have the same."""

    def describe(
        self, key: object, value: object, is_known: Callable[[Input], bool]
    ) -> Iterator[Block | D | BadFile]:
        """Yields one element's blocks, and then its description.

        An input that `is_known` to the store of an append, unchanged, needs no blocks. One
        whose file is opened only now, and is unreadable, yields a `BadFile` and nothing else.
        """

    def recognise(self, files: list[D], existing: ExistingStore, continues: bool) -> K:
        """Compares the inputs with a store. It refuses nothing unless the job `continues` that."""

    def draft(self, files: list[D], known: K | None, answers: Sequence[Any]) -> R:
        """Drafts the store from `files`, in order. The `answers` are to `known`'s questions."""

    def schema(self, draft: R, answers: Sequence[Any]) -> Schema[Any]:
        """Completes a draft with the answers to its questions."""


@dataclass
class Findings:
    """Collects notes and conflicts, so that one refusal lists everything that is wrong."""

    accept: Collection[str] = ()
    """The words of the refusals that the user lets through."""
    notes: list[Note] = field(default_factory=list)
    conflicts: list[str] = field(default_factory=list)

    def note(self, text: str) -> None:
        self.notes.append(Note(text))

    def warn(self, text: str) -> None:
        self.notes.append(Note(text, warning=True))

    def conflict(self, what: str, remedy: str, word: str | None = None) -> None:
        self.refuse(Refusal(what, remedy, word))

    def refuse(self, refusal: Refusal) -> None:
        """Records a conflict, or only a warning if the user has accepted the refusal."""
        if refusal.word in self.accept:
            self.warn(f'{refusal.what} Accepted as "{refusal.word}".')
        else:
            self.conflicts.append(str(refusal))

    def raise_conflicts(self) -> None:
        found = list(dict.fromkeys(self.conflicts))
        if len(found) > 1:
            raise SchemaConflict(f"{len(found)} conflicts:\n{bulleted(found, 10)}")
        if found:
            raise SchemaConflict(found[0])
