"""The `Combiner` for references to the bytes of netCDF files."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from beam_io.engine.byte_ranges import ByteRanges
from beam_io.engine.combiner import Block, Schema
from beam_io.engine.inputs import Input
from beam_io.engine.layout import ArrayGroup, ArraySpec, Note, Piece
from beam_io.engine.routes.by_reference import MOST_REFERENCES, check_count
from beam_io.errors import SchemaConflict
from beam_io.netcdf.cf.recoding import Recoded
from beam_io.netcdf.combine.draft import DatasetDraft
from beam_io.netcdf.combine.pieces import DatasetPlacement
from beam_io.netcdf.combine.questions import Answers
from beam_io.netcdf.combiner import DatasetCombiner
from beam_io.netcdf.description import DatasetDescription, VariableBlock
from beam_io.netcdf.read.lazy_variables import FileVariable
from beam_io.netcdf.virtual.byte_layout import COPY, VirtualDescription
from beam_io.netcdf.virtual.eligibility import virtual_arrays
from beam_io.netcdf.virtual.locating import LocatedBlock, locate, selections
from beam_io.storage.referenced_files import ReferencedFile
from beam_io.text import listed


@dataclass(frozen=True)
class ReferencePlacement(DatasetPlacement):
    """Places byte ranges for the virtual arrays, and values for the other arrays."""

    virtual: Mapping[str, ArraySpec] | None = None
    """The arrays whose chunks stay in the files, by the name of their variable."""

    def pieces(self, block: VariableBlock) -> Iterator[Piece]:
        if not self.virtual or block.name not in self.virtual:
            yield from super().pieces(block)
        elif isinstance(block, LocatedBlock):
            chunks = self.virtual[block.name].chunks
            for piece in super().pieces(replace(block, values=block.reference)):
                part, shape = piece.values, piece.values.shape
                axes: tuple[int | None, ...] = tuple(range(len(shape)))
                # A virtual array is recoded only in its dimensions, never in its values.
                if isinstance(recoded := piece.values, Recoded):
                    part, axes = recoded.raw, recoded.axes
                assert isinstance(part, FileVariable)
                yield replace(piece, values=block.byte_ranges(part, axes, shape, chunks))


@dataclass(frozen=True)
class ReferenceCombiner(DatasetCombiner):
    """Plans the store that a copy would give, and then makes its eligible arrays virtual."""

    name = "referenced netcdf"
    stay_lazy = "Open the files lazily, and only select from them."

    def describe(
        self, key: object, value: object, is_known: Callable[[Input], bool]
    ) -> Iterator[Block | DatasetDescription]:
        selected = selections(value)
        return locate(super().describe(key, value, is_known), selected)

    def schema(self, draft: DatasetDraft, answers: Sequence[Answers]) -> Schema[DatasetPlacement]:
        copy = super().schema(draft, answers)
        layout, stored = copy.layout, copy.placement.variables
        virtual = virtual_arrays(draft, stored, {array.path: array for array in layout.arrays})
        remedy = f"{COPY}, or make several sets of references"
        check_count(virtual.values(), MOST_REFERENCES, "one job", remedy)
        by_path = {array.path: array for array in virtual.values()}
        referenced_files = _referenced_files(draft)
        groups = (
            ArrayGroup((by_path[g.path],), g.concat_axes) if g.path in by_path else g
            for g in layout.array_groups
        )
        layout = replace(
            layout,
            array_groups=tuple(groups),
            inputs=tuple(replace(source, referenced=False) for source in layout.inputs),
            notes=(
                *layout.notes,
                *_notes(sorted(stored.keys() - virtual.keys()), referenced_files),
            ),
            referenced_files=referenced_files,
        )
        constants = (
            _without_references(piece, by_path[piece.path]) if piece.path in by_path else piece
            for piece in copy.constants
        )
        return Schema(layout, ReferencePlacement(stored, virtual=virtual), constants)


def _without_references(piece: Piece, array: ArraySpec) -> Piece:
    """Turns a constant piece of missing values into a region whose chunks no file stores."""
    (missing,) = piece.values.cut(((0, 1),) * len(array.shape)).read()
    ranges = ByteRanges.nowhere(piece.values.shape, array.chunks, missing.reshape(()))
    return replace(piece, values=ranges)


def _referenced_files(draft: DatasetDraft) -> list[ReferencedFile]:
    """Lists each referenced file once.

    It refuses two files that have the same URL once credentials are removed from it.
    """
    by_url: dict[str, tuple[ReferencedFile, str]] = {}
    for file in draft.files:
        assert isinstance(file, VirtualDescription)
        for found in file.referenced_files:
            known, name = by_url.setdefault(found.url, (found, file.input.name))
            if known != found or (found.guarded and name != file.input.name):
                raise SchemaConflict(
                    f"{name} and {file.input.name} cannot be referenced: they are different "
                    f"files, and without what may be a credential both are {found.url}.\n{COPY}."
                )
    return [found for found, _ in by_url.values()]


def _notes(with_values: list[str], referenced_files: list[ReferencedFile]) -> Iterator[Note]:
    """Yields notes on the copied variables, and on URLs without credentials or a version."""
    if with_values:
        yield Note(f"Stored as values, being small: {listed(map(repr, with_values), 20)}.")
    if guarded := [file.url for file in referenced_files if file.guarded]:
        yield Note(
            "The references leave out the credentials in the sources' URLs, so readers must "
            f"bring their own for {listed(guarded, 3)}.",
            warning=True,
        )
    if unversioned := [file.url for file in referenced_files if not file.version]:
        yield Note(
            f"The server gives no version of {listed(unversioned, 3)}, so verify can notice only "
            "a change of size.",
            warning=True,
        )
