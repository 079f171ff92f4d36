"""The pipeline's plain functions called in order: milliseconds, where Beam takes a second."""

import collections
import pickle
import random
from dataclasses import replace
from pathlib import Path

from beam_io.formats.netcdf.format import NetCDFFormat
from beam_io.formats.netcdf.opening import OpenOptions, open_netcdf
from beam_io.formats.protocol import Parcel
from beam_io.storage import checks
from beam_io.storage.access import Access
from beam_io.storage.faults import Fault
from beam_io.writing import prepare, tasks
from beam_io.writing.commit import commit
from beam_io.writing.destination import Destination

ACCESS = ("staging_dir", "staging_limit", "cache", "max_concurrency", "storage_options")
DESTINATION = ("zarr_format", "compressor", "max_memory", "if_exists", "scratch")


def shuffled(value):
    return pickle.loads(pickle.dumps(value))


def take(options, names):
    return {name: options.pop(name) for name in names if name in options}


def pinned(urls, whole=False, **options):
    access = Access.of(**options)
    found = access.pin(urls, stages=True)
    checks.raise_for([fault for fault in found if isinstance(fault, Fault)])
    return list(access.ready(found, whole))


def open_one(url, materialize="staged", drop_variables=None, open_kwargs=None, **options):
    how = OpenOptions.of(materialize == "memory", drop_variables, open_kwargs or {})
    (dataset,) = open_netcdf(pinned([url], **options), how)
    return dataset


def _keyed(sources):
    return [
        s if isinstance(s, tuple) else (str(s) if isinstance(s, Path) else s, s) for s in sources
    ]


def _destination(target, options):
    given = take(options, DESTINATION) | {"storage_options": options.pop("target_options", None)}
    return Destination.of(target, **given)


def netcdf(sources, target, step=lambda ds: ds, **options):
    """Sources are URLs or (key, URL). `step` stands for user code."""
    opening = take(options, (*ACCESS, "materialize", "drop_variables", "open_kwargs"))
    elements = [(key, step(open_one(url, **opening))) for key, url in _keyed(sources)]
    return datasets(shuffled(elements), target, **options)


def datasets(elements, target, **options):
    return start_datasets(elements, target, **options).finish()


def start_datasets(elements, target, **options):
    destination = _destination(target, options)
    return Run(elements, NetCDFFormat.of(**options), destination)


def h5ad(sources, target, step=lambda data: data, materialize="staged", **options):
    from beam_io.formats.h5ad.opening import open_h5ad

    keys, urls = zip(*_keyed(sources), strict=True)
    found = pinned(urls, whole=True, **take(options, ACCESS))
    values = [step(open_h5ad(source, materialize == "memory")) for source in found]
    return atlas(shuffled(list(zip(keys, values, strict=True))), target, **options)


def atlas(elements, target, **options):
    from beam_io.formats.h5ad.format import H5ADFormat

    destination = _destination(target, options)
    format = H5ADFormat.of(
        **options, sharded=destination.codec.zarr_format == 3, max_memory=destination.max_memory
    )
    return Run(elements, format, destination).finish()


class Run:
    """A job that is planned and prepared, with its other steps to be taken one at a time."""

    def __init__(self, elements, format, destination):
        destination = destination.checked_at_launch()
        items = [shuffled(item) for element in elements for item in format.describe(*element)]
        random.Random(len(items)).shuffle(items)
        pool = format.pool()
        for item in items:
            if not isinstance(item, Parcel):
                pool.add(item)
        drafted = shuffled(prepare.begin(format, destination, pool))
        questions, answers, parcels = drafted.draft.questions, [], []
        for parcel in (item for item in items if isinstance(item, Parcel)):
            asked = tuple(block for block in parcel.blocks if format.asks(questions, block))
            parcels.append(
                replace(parcel, blocks=[b for b in parcel.blocks if not format.asks(questions, b)])
            )
            if asked:
                answer, measured = shuffled(
                    format.measure(questions, replace(parcel, blocks=asked))
                )
                answers.append(answer)
                parcels.append(measured)
        prepared = prepare.prepare(format, destination, drafted, answers)
        self.job, self.receipts = shuffled(prepared.job), [prepared.receipt]
        pieces = [
            p
            for x in parcels
            for b in x.blocks
            for p in self.job.schema.place(x.input_id, x.name, b)
        ]
        self.batches = collections.defaultdict(list)
        for piece in (*pieces, *prepared.constants):
            for batch, assigned in self.job.assign(piece):
                self.batches[batch].append(shuffled(assigned))

    def write(self):
        self.receipts += [tasks.run_first_pass(self.job, batch) for batch in self.batches.values()]
        return self.write_late()

    def write_late(self):
        self.receipts += [
            tasks.run_second_pass(self.job, [task]) for task in self.job.pending(late=True)
        ]
        return self

    def commit(self):
        return commit(self.job, self.receipts)

    def finish(self):
        return self.write().commit()
