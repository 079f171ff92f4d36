"""The real transforms on a runner of a few lines: milliseconds, where Beam's own take a second.

It knows no step of any job. It expands each transform, and runs the primitives that they are wired
from. All that passes between steps is pickled, and groups arrive in a scrambled order.
"""

import collections
import functools
import pickle
import random
from pathlib import Path
from types import SimpleNamespace

import apache_beam as beam
from apache_beam.internal.cloudpickle import cloudpickle
from apache_beam.pvalue import TaggedOutput
from apache_beam.utils.windowed_value import WindowedValue

import beam_io
from beam_io.storage import checks
from beam_io.storage.access import Access
from beam_io.storage.faults import Fault
from beam_io.transforms.steps import Group, Step, only

ACCESS = ("staging_dir", "staging_limit", "cache", "max_concurrency", "storage_options")
OPENER = (*ACCESS, "materialize", "drop_variables", "open_kwargs")


def shuffled(value):
    return pickle.loads(pickle.dumps(value))


class Collection:
    """Stands for a PCollection. Its steps run when it is first read."""

    def __init__(self, pipeline, compute, inputs=(), sides=()):
        self.pipeline, self._compute = pipeline, compute
        side_inputs = [SimpleNamespace(pvalue=side) for side in sides]
        self.producer = SimpleNamespace(inputs=inputs, side_inputs=side_inputs)

    def __iter__(self):
        return map(pickle.loads, self._compute())

    def __or__(self, named):
        transform = getattr(named, "transform", named)
        if isinstance(transform, beam.Impulse):
            return self.pipeline.create([b""])
        if isinstance(transform, Group):
            inputs = [self, *transform.others]
            return Collection(self.pipeline, lambda: _grouped(inputs), inputs)
        if not isinstance(transform, Step):
            return transform.expand(self)
        self.pipeline.steps[named.label] = run = StepRun(transform, self)
        return run if transform.outputs else run.main


def _grouped(collections_):
    batches = [batch for collection in collections_ for batch in collection]
    random.Random(len(batches)).shuffle(batches)
    groups = collections.defaultdict(list)
    for key, batch in batches:
        groups[key].append(batch)
    return map(pickle.dumps, groups.items())


class StepRun:
    def __init__(self, step, elements):
        self._step, self._elements, self.outputs = step, elements, None
        pipeline = elements.pipeline
        made_from = [elements], [arg for arg in step.args if isinstance(arg, Collection)]
        for name in ("main", *step.outputs):
            output = Collection(pipeline, lambda n=name: pipeline.outputs(self)[n], *made_from)
            setattr(self, name, output)

    def once(self):
        return self.again() if self.outputs is None else self.outputs

    def again(self):
        """Like a retry."""
        step, pipeline, outputs = self._step, self._elements.pipeline, collections.defaultdict(list)
        args = [pipeline.side_input(a) if isinstance(a, Collection) else a for a in step.args]
        attempt = functools.partial(self._attempt, cloudpickle.dumps((step.dofn, args)))
        for found in pipeline.bundles(attempt, self._elements):
            for tag, values in found.items():
                outputs[tag] += values
        self.outputs = outputs
        return outputs

    @staticmethod
    def _attempt(pickled, elements):
        (dofn, args), outputs = pickle.loads(pickled), collections.defaultdict(list)

        def keep(found):
            for output in found:
                tag, value = ("main", output)
                if isinstance(output, TaggedOutput):
                    tag, value = output.tag, output.value
                value = value.value if isinstance(value, WindowedValue) else value
                outputs[tag].append(pickle.dumps(value))

        dofn.start_bundle()
        for element in elements:
            keep(dofn.process(element, *args))
        keep(dofn.finish_bundle())
        return outputs


class Pipeline(Collection):
    runner = None

    def __init__(self):
        super().__init__(self, list)
        self.steps = {}

    def create(self, elements):
        return Collection(self, lambda: map(cloudpickle.dumps, elements))

    def bundles(self, attempt, elements):
        """The outputs of each of a step's bundles. Here there is one, and it is tried once."""
        return [attempt(elements)]

    def outputs(self, run):
        return run.once()

    def side_input(self, collection):
        return list(collection)


class SparkRunner:
    """The transforms know a runner by its name."""


class Forgetful(Pipeline):
    """Spark at its worst: it keeps the side inputs, and computes all else anew for each reader."""

    runner = SparkRunner()

    def __init__(self):
        super().__init__()
        self.side_input = functools.cache(list)

    def outputs(self, run):
        return run.again()


class Run:
    """A job that is planned and prepared, with its other steps to be taken one at a time."""

    def __init__(self, elements, writer):
        self.steps = (elements | writer).pipeline.steps
        jobs = list(self.steps["SharePlan"].job)
        self.job = only(jobs) if jobs else None

    def write_first(self):
        self.steps["FirstPass"].again()
        return self

    def write_second(self):
        self.steps["SecondPass"].again()
        return self

    def write(self):
        return self.write_first().write_second()

    def commit(self):
        (result,) = self.steps["Finish"].again()["main"]
        return pickle.loads(result)

    def finish(self):
        return self.write().commit()


def take(options, names):
    return {name: options.pop(name) for name in names if name in options}


def pinned(urls, whole=False, **options):
    access = Access.of(**options)
    found = access.pin(urls, stages=True)
    checks.raise_for([fault for fault in found if isinstance(fault, Fault)])
    return list(access.ready(found, whole))


def open_one(url, materialize="staged", **options):
    ((_, dataset),) = Pipeline().create([url]) | beam_io.OpenNetCDF(materialize, **options)
    return dataset


def _start(elements, writer, target, options):
    storage_options = options.pop("target_options", None)
    return Run(elements, writer(target, storage_options=storage_options, **options))


def _convert(sources, opener, step, writer, target, options):
    keyed = [str(source) if isinstance(source, Path) else source for source in sources]
    opened = Pipeline().create(keyed) | opener(**take(options, OPENER))
    changed = opened.pipeline.create([(key, step(value)) for key, value in opened])
    return _start(changed, writer, target, options).finish()


def netcdf(sources, target, step=lambda ds: ds, **options):
    """Sources are URLs or (key, URL). `step` stands for user code."""
    return _convert(sources, beam_io.OpenNetCDF, step, beam_io.WriteToZarr, target, options)


def h5ad(sources, target, step=lambda data: data, **options):
    return _convert(sources, beam_io.OpenH5AD, step, beam_io.WriteToAnnDataZarr, target, options)


def start_datasets(elements, target, **options):
    return _start(Pipeline().create(elements), beam_io.WriteToZarr, target, options)


def datasets(elements, target, **options):
    return start_datasets(elements, target, **options).finish()


def atlas(elements, target, **options):
    return _start(Pipeline().create(elements), beam_io.WriteToAnnDataZarr, target, options).finish()
