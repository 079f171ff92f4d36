"""Following a Dataflow job to its end."""

import collections
import contextlib
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from apache_beam.metrics import MetricsFilter
from apache_beam.runners.runner import PipelineState

from beam_io import errors
from beam_io.storage.secrets import scrub
from beam_io.text import count, format_size
from beam_io.transforms.steps import NAMESPACE

if TYPE_CHECKING:
    from apache_beam.runners.dataflow.dataflow_runner import DataflowPipelineResult
    from apache_beam.runners.dataflow.internal.apiclient import DataflowApplicationClient

POLL_SECONDS = 10.0
_POLLS_FOR_THE_CAUSE = 5
"""How often to ask for a failed job's messages, which can arrive after its last state."""


@dataclass(frozen=True)
class DataflowJob:
    """A job that has been submitted."""

    result: "DataflowPipelineResult"
    client: "DataflowApplicationClient"
    project: str
    region: str

    @property
    def id(self) -> str:
        return self.result.job_id()

    @property
    def console(self) -> str:
        jobs = "https://console.cloud.google.com/dataflow/jobs"
        return f"{jobs}/{self.region}/{self.id}?project={self.project}"

    def wait(self) -> None:
        """Prints each change of state or of the counters. Raises unless the job succeeds."""
        cancel = f"gcloud dataflow jobs cancel {self.id} --project={self.project}"
        goes_on = f"The job goes on. To cancel it:\n\n    {cancel} --region={self.region}\n"
        try:
            state = self._follow()
        except KeyboardInterrupt:
            raise KeyboardInterrupt(goes_on) from None
        except Exception as error:  # Beam has tried again already.
            raise errors.JobFailed(
                f"Dataflow no longer answers about job {self.id}: {scrub(str(error))}\n"
                f"See {self.console}\n{goes_on}"
            ) from None
        if state != PipelineState.DONE:
            raise self._cause(state)

    def _follow(self) -> str:
        said = None
        while True:
            state = self.result.state
            if (line := f"{state.capitalize().replace('_', ' ')}{self._counters()}") != said:
                print(said := line, file=sys.stderr, flush=True)
            if PipelineState.is_terminal(state):
                return state
            time.sleep(POLL_SECONDS)

    def _counters(self) -> str:
        totals: collections.Counter[str] = collections.Counter()
        # They are only for show, and the service has none until the workers start.
        with contextlib.suppress(Exception):
            ours = self.result.metrics().query(MetricsFilter().with_namespace(NAMESPACE))
            for counter in ours["counters"]:
                totals[counter.key.metric.name] += counter.attempted
        if not totals:
            return ""
        return (
            f": {count(totals['files'], 'file')} opened, "
            f"{format_size(totals['bytes_downloaded'])} downloaded, "
            f"{count(totals['chunks'], 'chunk')} and {format_size(totals['bytes_written'])} written"
        )

    def _cause(self, state: str) -> errors.BeamIOError:
        """The error for a job that ended in `state`. It is a step's own, if the messages
        quote one."""
        reports: list[str] = []
        for _ in range(_POLLS_FOR_THE_CAUSE if state == PipelineState.FAILED else 0):
            reports = list(self._error_messages())
            # A step may fail for one reason, be tried again, and end the job for another.
            if ours := next(filter(None, map(errors.from_report, reversed(reports))), None):
                return ours
            time.sleep(POLL_SECONDS / _POLLS_FOR_THE_CAUSE)
        lines = [f"Dataflow job {self.id} ended as {state.lower()}.", *map(scrub, reports[-3:])]
        return errors.JobFailed("\n".join([*lines, f"See {self.console}"]))

    def _error_messages(self) -> Iterator[str]:
        page = None
        while True:
            messages, page = self.client.list_messages(
                self.id, page_token=page, minimum_importance="JOB_MESSAGE_ERROR"
            )
            yield from (message.message_text for message in messages)
            if not page:
                return
