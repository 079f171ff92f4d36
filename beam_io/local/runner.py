"""The Beam runner that hands a pipeline to a host process."""

import logging
import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence

from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.portability import python_urns
from apache_beam.portability.api import beam_runner_api_pb2, metrics_pb2
from apache_beam.runners.portability.fn_api_runner.fn_runner import RunnerResult
from apache_beam.runners.runner import PipelineRunner, PipelineState
from apache_beam.transforms.environments import Environment, SubprocessSDKEnvironment

from beam_io import events
from beam_io.errors import InvalidArgument
from beam_io.local import host
from beam_io.local.process import HostProcess
from beam_io.local.worker import Message, Run
from beam_io.storage import machine
from beam_io.text import GiB


def worker_count(workers: int | None) -> int:
    """The number asked for, or else one for each core as far as memory allows."""
    if workers is not None and (not isinstance(workers, int) or workers < 1):
        raise InvalidArgument(f"workers must be a whole number from 1 up, not {workers!r}.")
    affordable = max(machine.memory_limit() // GiB - 1, 1)
    return workers or min(machine.cores(), affordable)


class _Runner(PipelineRunner, ABC):
    """Serialises a pipeline for a host. The subclasses differ in where the host is."""

    workers: int

    def default_environment(self, options: PipelineOptions) -> Environment:
        # The host starts its workers itself, so the command is only a name.
        return SubprocessSDKEnvironment.from_command_string(__name__)

    def run_portable_pipeline(
        self, pipeline: beam_runner_api_pb2.Pipeline, options: PipelineOptions
    ) -> RunnerResult:
        for environment in pipeline.components.environments.values():
            if environment.urn != python_urns.SUBPROCESS_SDK:
                raise InvalidArgument(
                    f"LocalRunner runs only Python transforms, and one needs {environment.urn}.\n"
                    "Use another runner for a cross-language pipeline."
                )
            environment.resource_hints.clear()  # Each set of hints would get workers of its own.
        run = Run(
            pipeline.SerializeToString(),
            options.get_all_options(drop_default=True),
            self.workers,
            max(logging.root.level, logging.root.manager.disable + 1),
        )
        metrics = [metrics_pb2.MonitoringInfo.FromString(metric) for metric in self._host(run)]
        return RunnerResult(PipelineState.DONE, {"": metrics})

    @abstractmethod
    def _host(self, run: Run) -> Sequence[bytes]:
        """Has a host run the pipeline, and gives its metrics."""


class LocalRunner(_Runner):
    """Runs a batch pipeline in worker processes on this machine.

    It downloads nothing and opens no network port. It stops as soon as a step fails or a worker
    dies, and raises beam_io's own error if that was the cause. The workers' temporary files are
    removed when the run ends.

    Its first process starts with it, and imports the libraries while the pipeline is built.

    Args:
        workers: The number of processes. By default one for each core, if memory allows.
    """

    _early: HostProcess | None = None

    def __init__(self, workers: int | None = None) -> None:
        self.workers = worker_count(workers)
        self._early = HostProcess()

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_early"}

    def _host(self, run: Run) -> Sequence[bytes]:
        process, self._early = self._early, None
        if process is None or not process.is_as_new:
            process = HostProcess()
        # Icechunk starts threads.
        own = [n for n in list(sys.modules) if n.startswith("beam_io.") and ".icechunk" not in n]
        return process.run(run, own, _deliver)


class HostedRunner(_Runner):
    """The runner for a process that is the host itself, which saves importing Beam twice.

    That process must end with `os._exit`, since the threads of a failed run never do.
    """

    def __init__(self, started: host.Host) -> None:
        self.workers, self._started = len(started.workers), started

    def _host(self, run: Run) -> Sequence[bytes]:
        return self._started.run(run, _deliver)


def _deliver(message: Message) -> None:
    """Passes a worker's event or log record to this process's listener or loggers."""
    if not isinstance(message, logging.LogRecord):
        events.emit(*message)
    elif (logger := logging.getLogger(message.name)).isEnabledFor(message.levelno):
        logger.handle(message)
