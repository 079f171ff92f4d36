"""Planning at scale, from generated descriptions.

python -m benchmarks.planning files|million|era5|atlas

`planner_seconds` runs from the batches that the planner receives to the list of tasks. It leaves
out making those batches, which in a job is spread over all workers. `files` and `million` run the
job's own steps. The others only make the plan, since a job may ask for terabytes of scratch.
"""

import collections
import json
import math
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np

from beam_io import WriteToZarr
from beam_io.engine.combiner import Combiner, Schema
from beam_io.engine.inputs import Description, Input, in_order
from beam_io.engine.plan import Plan, make_plan
from beam_io.h5ad import description as cells
from beam_io.h5ad.options import Options
from beam_io.netcdf.cf.coding import Coding
from beam_io.netcdf.combiner import DatasetCombiner
from beam_io.netcdf.description import DatasetDescription, Index, Variable
from beam_io.storage.source import Origin
from beam_io.transforms import graph
from beam_io.transforms.steps import Batch, Send, Step, only, shared
from beam_io.values import Values, digest

ERA5_CHUNKS = {"time": 350_640, "lat": 10, "lon": 10}
WORKER = 35 * 10**8


def _input(number: int) -> Input:
    name = f"gs://bucket/archive/part_{number}"
    origin = Origin(name, str(number), 10**8, "crc32c", remote=True)
    return Input(digest(name), origin, referenced=True, digest=digest(name, 1))


def era5_files(
    count: int,
    steps: int,
    shape: tuple[int, int] = (721, 1440),
    source_chunks: int | None = None,
    rest: int = 0,
) -> Iterator[DatasetDescription]:
    """Hourly maps, in `count` files of `steps` each and a last one of `rest`."""
    plain = Coding.of("f4", {})
    clock = Coding.of("i8", {"units": "hours since 1970-01-01", "calendar": "standard"}, "M8[ns]")
    axes = {dim: np.arange(n, dtype="f4") for dim, n in zip(("lat", "lon"), shape, strict=True)}
    grid = [Index.of(dim, values, values) for dim, values in axes.items()]
    for number, length in enumerate([steps] * count + [rest] * bool(rest)):
        hours = np.arange(length) + number * steps
        variables = (
            Variable(
                "t2m",
                ("time", *axes),
                plain,
                (("units", '"K"'),),
                source_chunks=(source_chunks or length, *shape),
            ),
            Variable("time", ("time",), clock, role="coordinate"),
            *(Variable(dim, (dim,), plain, role="coordinate") for dim in axes),
        )
        indexes = (Index.of("time", hours, hours * 3600 * 10**6, 3600 * 10**9), *grid)
        attrs = ("history", json.dumps(f"retrieved as part {number}")), ("Conventions", '"CF-1.6"')
        sizes = (("time", length), *zip(axes, shape, strict=True))
        yield DatasetDescription(_input(number), sizes, variables, indexes, attrs)


def cell_files(count: int, rows: int, entries: int) -> Iterator[cells.SampleDescription]:
    names = Values.of(
        np.array([f"ENSG{gene:011}" for gene in range(60_000)], object), compress=True
    )
    for number in range(count):
        donor = cells.Column("donor", "|O", Values.of(np.array([f"donor {number}"], object)))
        yield cells.SampleDescription(
            _input(number),
            rows,
            (cells.Genes("var", None, names, ()),),
            (cells.Frame("obs", None, (donor, cells.Column("age", "<f8"))),),
            (cells.Matrix("X", True, "<f4", names.shape),),
            (("X", 0, entries),),
        )


def outputs(step: Step, elements: Iterable[object]) -> dict[str, list[Batch]]:
    """What a worker sends for one bundle."""
    found = collections.defaultdict(list)
    step.dofn.start_bundle()
    early = [sent for element in elements for sent in step.dofn.process(element, *step.args)]
    for to, batch in early + [output.value for output in step.dofn.finish_bundle()]:
        found[to].append(batch)
    return found


def sent(descriptions: Iterable[Description]) -> list[Batch]:
    """The batches in which the workers that describe the files send this to the planner."""
    return outputs(Step(lambda one: [Send("out", one, share=True)]), descriptions)["out"]


def plan_as_a_job(batches: list[Batch]) -> Plan:
    """The two steps that plan, with all that they send and the claim on the target."""
    with tempfile.TemporaryDirectory() as folder:
        job = WriteToZarr(f"{folder}/store.zarr", chunks={"time": 8}, max_memory=WORKER)._operation
        drafts = outputs(Step(graph._draft, job, "launch", batches, (), ()), [b""])["draft"]
        return only(outputs(Step(graph._prepare, job, []), drafts)["job"]).plan


def schema_of(combiner: Combiner, batches: list[Batch]) -> Schema:
    return combiner.schema(combiner.draft(in_order(shared(batches)), None, []), [])


def plan_netcdf(batches: list[Batch], chunks: dict[str, int], max_memory: int) -> Plan:
    schema = schema_of(DatasetCombiner.of(chunks=chunks), batches)
    plan = make_plan(schema.layout, max_memory, cores=2)
    plan.check_fits(max_memory)
    for piece in schema.constants:
        list(piece.split(plan.routes[piece.path].first_box))
    return plan


def plan_atlas(batches: list[Batch]) -> Plan:
    from beam_io.h5ad.combiner import AtlasCombiner  # No netCDF job has anndata in its memory.

    schema = schema_of(AtlasCombiner(Options(label="file", qc=True)), batches)
    return make_plan(schema.layout, WORKER, 2)


if __name__ == "__main__":
    descriptions, make = {
        "files": (era5_files(100_000, 24, source_chunks=1), plan_as_a_job),
        "million": (era5_files(1_000_000, 1), plan_as_a_job),
        "era5": (
            era5_files(350_640 // 31, 31, rest=350_640 % 31),
            partial(plan_netcdf, chunks=ERA5_CHUNKS, max_memory=WORKER),
        ),
        "atlas": (cell_files(10_000, rows=10_000, entries=2 * 10**7), plan_atlas),
    }[sys.argv[1]]
    batches = sent(descriptions)
    start = time.perf_counter()
    plan = make(batches)
    tiles = [math.prod(r.tile) * r.group.item_bytes for r in plan.routes.values() if r.slab]
    found = {
        "tasks": sum(1 for _ in plan.tasks()),
        "projected": plan.memory,
        "tile": min(tiles, default=None),
    }
    print(json.dumps(found | {"planner_seconds": time.perf_counter() - start}))
