"""The campaign's schedules for a job that writes several stores.

Whatever strikes, each store is whole, as it was, or does not open. Those that the job reports are
whole, and a rerun finishes the rest.
"""

import shutil
import traceback
from dataclasses import dataclass, replace
from random import Random

from beam_io.errors import BeamIOError
from tests.faults.faults import Fault, Faults
from tests.faults.jobs import OLD, OURS, THEIRS, VARIANTS, Job
from tests.faults.judge import Judge, Wrong
from tests.faults.schedule import KINDS
from tests.faults.workers import Killed, Pipeline, Process, World, turns
from tests.support import small_stores
from tests.support.formats import Archive

STORES = {"one": OURS, "two": OURS, "three": THEIRS}
"""The sources of each store. One that is appended to or replaced first has `OLD`, or its first."""
_KINDS = [kind for kind in KINDS if kind not in ("swapped source", "two jobs")]


@dataclass(frozen=True)
class ManyStores(Job):
    def run(self, site, tries=1, stores=STORES):
        """Returns the names of the stores that were reported, and raises if some have failed."""
        archive, urls = Archive("netcdf" if self.suffix == "nc" else "h5ad", []), []
        for store, sources in stores.items():
            urls += [site.url(f"{store}_{name}.{self.suffix}", self.over_http) for name in sources]
        opener = archive.opener(staging_dir=site.root / "staging", from_name="{store}_{}")
        options = {"if_exists": self.if_exists, "zarr_format": self.zarr_format, **self.options}
        with small_stores.allowed(self.small):
            writer = archive.writer(site.place(self).url("{store}.zarr"), **options)
        results = Pipeline(tries).create(urls) | opener | writer
        site.reported += [result.target.rpartition("/")[2] for result in results]
        results.pipeline.steps["Conclude"].once()


def play(site, seed):
    """Returns the kinds of fault that struck, and a traceback if the schedule went wrong."""
    game = _Game(site, seed)
    try:
        game.play()
    except Exception:
        return game.struck, traceback.format_exc()
    return game.struck, ""


class _Judge(Judge):
    """Takes the field that names a store out of it, once it has seen that there is just one."""

    def _compare(self, found, job, names):
        if job.suffix == "nc":
            assert found["store"].item() in STORES
            found = found.drop_vars("store")
        else:
            assert found.obs["store"].nunique() == 1
            (found := found.copy()).obs.pop("store")
        super()._compare(found, job, names)


class _Game:
    def __init__(self, site, seed):
        self.judge = site.memo.setdefault(_Judge, _Judge(site.root / "originals"))
        self.site, self.random, self.struck = site, Random(f"stores {seed}"), set()
        self.kind, choice = _KINDS[seed % len(_KINDS)], self.random.choice
        mode, over_http = choice(["fail", "replace", "append"]), "download" in self.kind
        self.job = ManyStores(choice(list(VARIANTS)), choice([2, 3]), mode, (), False, over_http, 1)
        self.job = replace(self.job, small=seed // len(_KINDS) % 2 == 1)
        earlier = {store: own[:1] if mode == "append" else OLD for store, own in STORES.items()}
        self.old = {} if mode == "fail" else {store: earlier[store] for store in ("one", "three")}
        for store, sources in STORES.items():
            for name in (f"{name}.{self.job.suffix}" for name in (*OLD, *sources)):
                shutil.copy2(site.root / "originals" / name, site.root / "in" / f"{store}_{name}")

    def play(self):
        site, job = self.site, self.job
        site.reset(job, {})
        if self.old:
            self._run(replace(job, if_exists="fail"), stores=self.old)
        saved = site.place(job).save()
        _, calls = self._run(job)
        site.reset(job, saved)
        first = self.random.randrange(max(calls[self.kind], 1))
        length = 10**9 if self.kind == "full disk" else self.random.choice([1, 1, 9])
        error, _ = self._run(job, [Fault(self.kind, range(first, first + length))])
        held = self._holding()
        for store, sources in STORES.items():
            if held[store] != sources and (error is None or f"{store}.zarr" in site.reported):
                raise Wrong(f"{store} was reported, and holds {held[store]}")
        if error is not None:
            if self.kind == "duplicated tasks":
                raise error
            again = replace(job, if_exists="resume") if job.if_exists == "fail" else job
            if (error := self._run(again)[0]) is not None:
                raise AssertionError("a rerun did not finish the stores") from error
            if (held := self._holding()) != STORES:
                raise Wrong(f"after a rerun, the stores hold {held}")

    def _run(self, job, faults=(), **options):
        site, random = self.site, self.random
        site.serve()
        site.reported = []
        world = World(random, Faults(site, random, faults), turns(random))
        tries = 3 if faults and self.kind in ("killed worker", "duplicated tasks") else 1
        worker = world.spawn(Process(), lambda: job.run(site, tries, **options))
        world.run()
        self.struck |= world.faults.struck
        if not isinstance(worker.error, BeamIOError | Killed | None):
            raise worker.error
        return worker.error, world.faults.seen

    def _holding(self):
        saved, held = self.site.place(self.job).save(), {}
        for store, sources in STORES.items():
            inside = f"{store}.zarr/"
            objects = {
                key.removeprefix(inside): data
                for key, data in saved.items()
                if key.startswith(inside) and data is not None
            }
            candidates = [sources, *filter(None, [self.old.get(store)])]
            held[store] = self.judge.holding(objects, self.job, candidates)
        return held
