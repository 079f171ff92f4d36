"""Beam still heeds each change that beam_io/local/beam_patches.py makes to it."""

import os
import tempfile
from unittest.mock import Mock

import apache_beam as beam
import grpc
import psutil
import pytest
from apache_beam.options.pipeline_options import PipelineOptions, StandardOptions
from apache_beam.portability.api import beam_fn_api_pb2
from apache_beam.runners.portability.fn_api_runner.worker_handlers import GrpcServer
from apache_beam.runners.worker import bundle_processor, sdk_worker, statesampler
from apache_beam.transforms.environments import EmbeddedPythonEnvironment

from beam_io.local import beam_patches

MEND = "Mend beam_io/local/beam_patches.py for this version of Beam."


class CountBundles(beam.DoFn):
    def start_bundle(self):
        beam.metrics.Metrics.counter("test", "bundles").inc()

    def process(self, element):
        yield element


def test_a_stage_is_divided_among_the_workers():
    pipeline = beam.Pipeline("FnApiRunner")
    pipeline | beam.Create(range(30)) | beam.ParDo(CountBundles())
    proto = pipeline.to_runner_api(default_environment=EmbeddedPythonEnvironment.default())
    result = beam_patches.runner_for(3).run_via_runner_api(proto, PipelineOptions([]))
    counters = result.metrics().query(beam.metrics.MetricsFilter().with_name("bundles"))["counters"]
    assert sum(c.result for c in counters) == 3, f"FnApiRunner ignores _num_workers. {MEND}"


def test_beams_servers_listen_on_sockets_and_on_no_port(monkeypatch):
    def ports():
        return {c.laddr for c in psutil.Process().net_connections() if c.status == "LISTEN"}

    monkeypatch.setattr(grpc, "server", grpc.server)
    before = ports()
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # A socket's path must be short.
        address = beam_patches.serve_on_unix_sockets(folder)
        servers = GrpcServer(None, None, None)
        try:
            assert ports() <= before, f"Beam listens on the network. {MEND}"
            for port in (servers.control_port, servers.data_port, servers.state_port):
                path = address(port).removeprefix("unix:")
                assert os.path.exists(path), f"Beam's port {port} names no socket. {MEND}"
        finally:
            servers.close()


def test_a_worker_reports_its_failed_bundle_at_once(monkeypatch):
    monkeypatch.setattr(sdk_worker, "SdkWorker", sdk_worker.SdkWorker)
    heard = []
    beam_patches.watch_bundles(lambda: heard.append("before"), pytest.fail, heard.append)
    worker = sdk_worker.SdkHarness.create_worker(Mock())
    worker.bundle_processor_cache.get.side_effect = ZeroDivisionError
    request = beam_fn_api_pb2.InstructionRequest(process_bundle={})
    with pytest.raises(ZeroDivisionError):
        worker.do_instruction(request)
    assert heard[:1] == ["before"], f"Bundles no longer pass SdkWorker.process_bundle. {MEND}"
    assert "ZeroDivisionError" in heard[1]


def test_a_bundle_waits_only_briefly_for_the_thread_that_times_it(monkeypatch):
    monkeypatch.setattr(statesampler, "StateSampler", statesampler.StateSampler)
    beam_patches.end_bundles_promptly()
    descriptor = beam_fn_api_pb2.ProcessBundleDescriptor()
    processor = bundle_processor.BundleProcessor(frozenset(), descriptor, Mock(), Mock())
    assert processor.state_sampler.sampling_period_ms == 5, f"Beam has its own sampler. {MEND}"


def test_a_kept_view_of_the_options_shows_later_changes(monkeypatch):
    monkeypatch.setattr(PipelineOptions, "view_as", PipelineOptions.view_as)
    beam_patches.parse_options_once()
    options = PipelineOptions([])
    view = options.view_as(StandardOptions)
    view.view_as(StandardOptions).runner = "FnApiRunner"
    assert options.view_as(StandardOptions) is view
    assert view.runner == "FnApiRunner", f"Views no longer share their values. {MEND}"
