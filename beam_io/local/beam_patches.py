"""All that the local runner changes in Beam and gRPC, since they have no public way to do it.

The changes last as long as the process, so they are made only in a host or a worker.
tests/local/test_beam_patches.py has a test for each, which fails if Beam no longer heeds it.
"""

import functools
import itertools
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from urllib.parse import quote

import grpc
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from apache_beam.runners.worker import sdk_worker, statesampler


def runner_for(workers: int) -> FnApiRunner:
    """An FnApiRunner that divides each stage among this many workers.

    Beam reads `direct_num_workers` only when it is given a `Pipeline`, and the host has a proto.
    """
    runner = FnApiRunner()
    runner._num_workers = workers
    return runner


def parse_options_once() -> None:
    """Makes Beam keep its views of the options, which it would parse anew for each transform."""
    PipelineOptions.view_as = functools.cache(PipelineOptions.view_as)


def serve_on_unix_sockets(folder: str) -> Callable[[int], str]:
    """Makes Beam's servers listen on sockets in `folder`, and not on every network interface.

    What Beam takes for a port is then the name of a socket. The result gives its address.
    """
    ports, tcp_server = itertools.count(1), grpc.server

    def address(port: int) -> str:
        return f"unix:{quote(folder)}/{port}"

    def unix_server(threads: Executor, options: Sequence[tuple[str, int]]) -> grpc.Server:
        server = tcp_server(threads, options=options)
        listen = server.add_insecure_port

        def listen_on_socket(_: str) -> int:
            listen(address(port := next(ports)))
            return port

        server.add_insecure_port = listen_on_socket
        return server

    grpc.server = unix_server
    return address


def watch_bundles(
    before: Callable[[], None], after: Callable[[], None], failed: Callable[[str], None]
) -> None:
    """Has this worker call `before` and `after` around each bundle, or `failed` with a traceback.

    Beam itself reports a failed step only once the other workers have finished their bundles.
    """

    class WatchedWorker(sdk_worker.SdkWorker):
        def process_bundle(self, *request: object) -> object:
            before()
            try:
                response = super().process_bundle(*request)
                after()
                return response
            except BaseException:
                failed(traceback.format_exc())
                raise

    sdk_worker.SdkWorker = WatchedWorker


def end_bundles_promptly() -> None:
    """Makes this worker end a bundle within 5 ms of its last element.

    Beam waits there for the thread that times its steps, which sleeps for up to 200 ms.
    """

    class PromptSampler(statesampler.StateSampler):
        def __init__(self, prefix: str, counter_factory: object) -> None:
            super().__init__(prefix, counter_factory, sampling_period_ms=5)

    statesampler.StateSampler = PromptSampler
