"""Keeping credentials out of Dataflow's job graph, which all who can view the job may read."""

import io
import traceback
from collections.abc import Iterator, Mapping

import apache_beam as beam
import cloudpickle
from fsspec import AbstractFileSystem

from beam_io.errors import InvalidArgument
from beam_io.storage import secrets
from beam_io.storage.access import Access
from beam_io.storage.location import Location
from beam_io.text import listed

_WAYS = """Let the workers find their own credentials:
  GCS: give the job's service account (--service_account_email) access.
  S3 and Azure: set AWS_* or AZURE_STORAGE_* variables, or a profile, in the workers' image.
  HTTP: put a ~/.netrc in the image, with storage_options={"client_kwargs": {"trust_env": True}}.
  Signed URLs: put them in a list in a private bucket, and give it as @gs://bucket/list.txt.
  Any storage option: put it in ~/.config/fsspec/conf.json in the image."""


class Credentials(dict[str, str]):
    """Values that are secret whatever their names."""


def is_for_dataflow(pipeline: beam.Pipeline) -> bool:
    return any("dataflow" in kind.__name__.lower() for kind in type(pipeline.runner).__mro__)


def is_being_submitted() -> bool:
    """Whether Dataflow's runner is calling. It can be handed a pipeline made for another one."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    return any(module.startswith("apache_beam.runners.dataflow.") for module in modules)


def refuse_secrets(*held: object) -> None:
    """Raises if pickling these objects would put a credential in the graph."""
    inspector = _Inspector(io.BytesIO())
    inspector.dump(held)
    if inspector.found:
        raise InvalidArgument(
            "Dataflow keeps the job graph for all who can view the job, and it would hold a "
            f"credential in {listed(inspector.found, 3)}.\n{_WAYS}"
        )


def created_before(elements: object, checked: type[beam.PTransform]) -> Iterator[object]:
    """The values of each `beam.Create` that leads here, other than through a `checked` step."""
    waiting, seen = [elements], set()
    while waiting:
        step = getattr(waiting.pop(), "producer", None)
        if step is None or step in seen or isinstance(step.parent.transform, checked):
            continue
        seen.add(step)
        waiting += step.inputs
        while step := step.parent:
            if isinstance(step.transform, beam.Create) and step not in seen:
                seen.add(step)
                yield step.transform.values


class _Inspector(cloudpickle.Pickler):
    """Walks objects by pickling them, and notes in `found` where it meets a credential."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.found: list[str] = []

    def persistent_id(self, value: object) -> None:
        """Pickle calls this for every object that it meets."""
        if isinstance(value, str) and secrets.is_secret_url(value):
            self.found.append(f"the URL {secrets.redact(value)}")
        elif isinstance(value, Credentials):
            self.found += (f"the secret {name!r}" for name in value)
        elif isinstance(value, Location):
            self.found += [f"the secrets for {value.name}"] if value.secrets else []
            self._inspect(value.options)
        elif isinstance(value, Access | AbstractFileSystem):
            self._inspect(value.storage_options)

    def _inspect(self, options: Mapping[str, object]) -> None:
        self.found += (f"the storage option {name!r}" for name in secrets.secret_options(options))
