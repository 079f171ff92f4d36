"""Before overlapping files are refused, a look at whether the steps that they share agree."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from beam_io.engine import grid
from beam_io.engine.grid import Region
from beam_io.netcdf.combine.overlaps import Clash
from beam_io.netcdf.combine.questions import Answers, DatasetQuestions, Question
from beam_io.netcdf.description import VariableBlock
from beam_io.text import listed

_PAIRS = 3


@dataclass(frozen=True)
class OverlapProbe:
    """The `Questions` of a job that is bound to be refused. It reads a few steps of a few files."""

    dim: str
    clashes: Sequence[Clash]
    as_numbers: frozenset[str]

    def ask(self, block: VariableBlock) -> Iterator[tuple[str, VariableBlock]]:
        steps = {
            step
            for clash in self.clashes[:_PAIRS]
            if block.name in clash.fields
            for step in clash.steps.get(block.input_id, ())
        }
        for step in sorted(steps):
            region = grid.intersect(block.region, self._step(block, step))
            if grid.volume(region):
                values = block.values.cut(grid.relative(region, block.region))
                yield block.input_id, replace(block, region=region, values=values)

    def _step(self, block: VariableBlock, step: int) -> Region:
        spans = zip(block.dims, block.region, strict=True)
        return tuple((step, step + 1) if dim == self.dim else span for dim, span in spans)

    def answer(self, blocks: Sequence[VariableBlock]) -> Iterator[Answers]:
        asked = {b.name: Question(self.dim, as_numbers=b.name in self.as_numbers) for b in blocks}
        yield DatasetQuestions(asked).measure(blocks)

    def conflict(self, answers: Sequence[Answers]) -> tuple[str, str]:
        parts: dict[tuple[str, str, int], dict[Region, int]] = {}
        for answer in answers:
            for one in answer.fingerprints:
                own = parts.setdefault((answer.input_id, one.name, one.start), {})
                own[one.region] = one.digests.array().item()
        digests = {key: sum(own.values()) % 2**64 for key, own in parts.items()}
        differing = {n for c in self.clashes[:_PAIRS] for n in c.fields if _differ(c, n, digests)}
        message = f"Files overlap along {self.dim!r}: {listed((c.text for c in self.clashes), 10)}."
        if not differing:
            return message, (
                'Choose which file wins with overlap="first" or "last" (--overlap), '
                "or take one off the list."
            )
        return (
            f"{message} The steps that they share hold different values of "
            f"{listed(map(repr, sorted(differing)))}.",
            "If they are members of an ensemble, give them a dimension: "
            f'concat_dim=["member", "{self.dim}"] (--concat-dim member,{self.dim}). '
            "If each file was reduced on its own, as with a monthly mean of daily files, gather "
            f'whole periods first: Rechunk({{"{self.dim}": "MS"}}), then Apply. Only if one file '
            "supersedes the other, choose it with overlap (--overlap).",
        )


def _differ(clash: Clash, name: str, digests: Mapping[tuple[str, str, int], int]) -> bool:
    found = (tuple(digests.get((id_, name, s)) for s in own) for id_, own in clash.steps.items())
    return len(set(found)) > 1
