"""beam_io.LocalRunner in a Python program. The command's use of it is in test_command.py."""

import contextlib
import logging
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time

import apache_beam as beam
import psutil
import pytest

import beam_io
from tests.support import ROOT, climate, slow


def test_a_pipeline_gives_its_logs_metrics_and_prints_and_leaves_nothing(
    tmp_path, target, caplog, capfd, monkeypatch
):
    files = [climate.save(climate.maps(3 * i), tmp_path / f"in/{i}.nc") for i in range(2)]
    # Too long for the path of a socket.
    (temporary := tmp_path / ("a long name " * 10)).mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary))

    def announce(result):
        logging.getLogger("mine").warning("wrote %d files", result.files)
        logging.getLogger("mine").debug("unheard")
        print("printed")

    before = threading.excepthook, tempfile.gettempdir(), psutil.Process().children()
    pipeline = beam.Pipeline(beam_io.LocalRunner(workers=2))
    datasets = pipeline | beam.Create(files) | beam_io.OpenNetCDF()
    results = datasets | beam_io.WriteToZarr(target)
    results | beam.Map(announce).with_resource_hints(min_ram="1GB")
    counters = pipeline.run().metrics().query(beam.metrics.MetricsFilter().with_name("files"))

    climate.assert_equal(climate.stored(target), climate.joined(files))
    assert sum(counter.result for counter in counters["counters"]) == 2
    assert [r.message for r in caplog.records if r.name == "mine"] == ["wrote 2 files"]
    assert capfd.readouterr() == ("printed\n", "")
    assert (threading.excepthook, tempfile.gettempdir(), psutil.Process().children()) == before
    assert not list(temporary.iterdir())


@pytest.mark.slow
def test_a_stream_that_breaks_as_the_run_ends_is_no_failure(capfd):
    def break_at_the_end(*_):
        from apache_beam.runners.worker.data_plane import GrpcClientDataChannelFactory

        def close(self):
            raise BrokenPipeError

        GrpcClientDataChannelFactory.close = close

    pipeline = beam.Pipeline(beam_io.LocalRunner(workers=2))
    numbers = pipeline | beam.Create(range(4))
    numbers | beam.Map(break_at_the_end, beam.pvalue.AsList(numbers))
    assert pipeline.run().state == "DONE"
    assert capfd.readouterr() == ("", "")


def refuse():
    raise beam_io.SchemaConflict("They differ.")


@pytest.mark.parametrize(
    ("fault", "error", "said"),
    [
        (refuse, beam_io.SchemaConflict, "^They differ.$"),
        slow(lambda: 1 / 0, RuntimeError, "ZeroDivisionError"),
        slow(lambda: os._exit(3), beam_io.BeamIOError, "exited with status 3"),
        slow(
            lambda: os.kill(os.getppid(), signal.SIGKILL) or time.sleep(600),
            beam_io.BeamIOError,
            "runner's process .* SIGKILL",
        ),
    ],
    ids=["refusal", "bug", "dead worker", "dead host"],
)
def test_a_fault_ends_the_run_while_other_work_goes_on(fault, error, said):
    with pytest.raises(error, match=said), beam.Pipeline(beam_io.LocalRunner(2)) as pipeline:
        numbers = pipeline | beam.Create(range(8)) | beam.Reshuffle()
        numbers | beam.Map(lambda _: fault() if first() else time.sleep(600))


def first():
    """True in one worker. The temporary folder is the run's own."""
    with contextlib.suppress(FileExistsError):
        os.mkdir(os.path.join(tempfile.gettempdir(), "first"))
        return True
    return False


SCRIPT = """
import time
import apache_beam as beam
import beam_io

with beam.Pipeline(beam_io.LocalRunner(2)) as p:
    p | beam.Create([0]) | beam.Map(lambda _: print("working") or time.sleep(600))
"""


@pytest.mark.slow
def test_it_opens_no_port_and_all_end_quietly_with_a_killed_caller(tmp_path):
    (tmp_path / "unguarded.py").write_text(SCRIPT)
    (temporary := tmp_path / "t").mkdir()
    with subprocess.Popen(
        [sys.executable, tmp_path / "unguarded.py"],
        env=os.environ | {"TMPDIR": str(temporary), "PYTHONPATH": str(ROOT)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as script:
        try:
            assert script.stdout.readline() == "working\n"
            caller = psutil.Process(script.pid)
            family = [caller, *caller.children(recursive=True)]
            assert len(family) == 4
            assert [c for process in family for c in process.net_connections("inet")] == []
            assert any(c.laddr for process in family for c in process.net_connections("unix"))
        finally:
            script.kill()
        # The pipes end only when the last process that holds them does.
        assert script.communicate(timeout=30) == ("", "")
    assert not list(temporary.glob("beam-io*"))


@pytest.mark.parametrize("workers", [0, -1, 1.5, "2"])
def test_a_wrong_number_of_workers_is_refused(workers):
    with pytest.raises(beam_io.InvalidArgument, match="workers"):
        beam_io.LocalRunner(workers)


def test_a_runner_that_is_never_used_leaves_no_process_and_can_be_pickled():
    before = psutil.Process().children()
    assert pickle.loads(pickle.dumps(beam_io.LocalRunner(3))).workers == 3
    assert psutil.Process().children() == before


@pytest.mark.slow
def test_workers_have_the_folder_and_environment_of_each_run(tmp_path, monkeypatch, capfd):
    before, runner = psutil.Process().children(), beam_io.LocalRunner(1)
    monkeypatch.chdir(tmp_path)
    for colour in ("red", "blue"):
        monkeypatch.setenv("COLOUR", colour)
        with beam.Pipeline(runner) as p:
            p | beam.Create([0]) | beam.Map(lambda _: print(os.getcwd(), os.environ["COLOUR"]))
        assert capfd.readouterr().out == f"{tmp_path} {colour}\n"
    assert psutil.Process().children() == before
