"""Planning at scale, from generated descriptions.

python -m benchmarks.planning files|era5|atlas
"""

import json
import math
import pickle
import sys
from collections.abc import Iterable, Iterator

import numpy as np

from beam_io.planning.h5ad import description as cells
from beam_io.planning.h5ad import draft as h5ad_draft
from beam_io.planning.h5ad import schema as h5ad_schema
from beam_io.planning.h5ad.names import AtlasPool
from beam_io.planning.inputs import Input, Origin, Pool
from beam_io.planning.netcdf.coding import Coding
from beam_io.planning.netcdf.description import Description, Index, Options, Variable
from beam_io.planning.netcdf.draft import make_draft
from beam_io.planning.netcdf.schema import make_schema
from beam_io.planning.plan import Plan, make_plan
from beam_io.planning.values import Values, digest
from beam_io.text import natural

ERA5_CHUNKS = {"time": 350_640, "lat": 10, "lon": 10}
WORKER = 35 * 10**8


def _input(number: int) -> Input:
    name = f"gs://bucket/archive/part_{number}"
    origin = Origin(name, str(number), 10**8, "crc32c", remote=True)
    return Input(digest(name), digest(name, 1), origin, ((), natural(name), ""), referenced=True)


def era5_files(
    count: int,
    steps: int,
    shape: tuple[int, int] = (721, 1440),
    grain: int | None = None,
    rest: int = 0,
) -> Iterator[Description]:
    """Hourly maps, in `count` files of `steps` each and a last one of `rest`."""
    plain = Coding.of("f4", {})
    clock = Coding.of("i8", {"units": "hours since 1970-01-01", "calendar": "standard"}, "M8[ns]")
    axes = {
        dim: Values.of(np.arange(n, dtype="f4"))
        for dim, n in zip(("lat", "lon"), shape, strict=True)
    }
    for number, length in enumerate([steps] * count + [rest] * bool(rest)):
        hours = np.arange(length) + number * steps
        variables = (
            Variable(
                "t2m", ("time", *axes), plain, (("units", '"K"'),), grain=(grain or length, *shape)
            ),
            Variable("time", ("time",), clock, role="coordinate"),
            *(Variable(dim, (dim,), plain, role="coordinate") for dim in axes),
        )
        time = Index("time", Values.of(hours), Values.of(hours * 3600 * 10**6), 3600 * 10**9)
        indexes = (time, *(Index(dim, values, values) for dim, values in axes.items()))
        attrs = (
            (
                "",
                (
                    ("history", json.dumps(f"retrieved as part {number}")),
                    ("Conventions", '"CF-1.6"'),
                ),
            ),
        )
        sizes = (("time", length), *zip(axes, shape, strict=True))
        yield Description(_input(number), sizes, variables, indexes, attrs)


def cell_files(count: int, rows: int, entries: int) -> Iterator[cells.Description]:
    names = Values.of(
        np.array([f"ENSG{gene:011}" for gene in range(60_000)], object), compress=True
    )
    for number in range(count):
        donor = cells.Column("donor", "|O", Values.of(np.array([f"donor {number}"], object)))
        yield cells.Description(
            _input(number),
            rows,
            (cells.Genes("var", None, names, ()),),
            (cells.Frame("obs", None, (donor, cells.Column("age", "<f8"))),),
            (cells.Matrix("X", True, "<f4", names.shape),),
            (("X", 0, entries),),
        )


def plan_netcdf(
    descriptions: Iterable[Description], chunks: dict[str, int], max_memory: int
) -> Plan:
    pool: Pool[Description] = Pool()
    for description in descriptions:
        # As from a shuffle, so that no part is shared unless the planner shares it.
        pool.add(pickle.loads(pickle.dumps(description)))
    schema, constants = make_schema(make_draft(pool.items, Options(chunks=chunks), None), [])
    plan = make_plan(schema.layout, max_memory, cores=2)
    for piece in constants:
        list(plan.split(piece))
    return plan


def plan_atlas() -> Plan:
    pool = AtlasPool()
    for description in cell_files(10_000, rows=10_000, entries=2 * 10**7):
        pool.add(pickle.loads(pickle.dumps(description)))
    schema, _ = h5ad_schema.make_schema(
        h5ad_draft.make_draft(pool, cells.Options(label="file", qc=True), None), []
    )
    return make_plan(schema.layout, WORKER, cores=2)


if __name__ == "__main__":
    plan = {
        "files": lambda: plan_netcdf(era5_files(100_000, 24, grain=1), {"time": 8}, WORKER),
        "era5": lambda: plan_netcdf(
            era5_files(350_640 // 31, 31, rest=350_640 % 31), ERA5_CHUNKS, WORKER
        ),
        "atlas": plan_atlas,
    }[sys.argv[1]]()
    tiles = [math.prod(r.tile) * r.family.item_bytes for r in plan.routes.values() if r.slab]
    print(
        json.dumps(
            {
                "tasks": plan.summary()["tasks"],
                "projected": plan.memory,
                "tile": min(tiles, default=None),
            }
        )
    )
