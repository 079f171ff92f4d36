"""In Python 3.11, `functools.cached_property` computes under one lock for all instances."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor

from beam_io.targets.zarr.claim import ClaimedFolder
from tests.support import ROOT, climate, serial


def test_a_writer_that_stalls_holds_up_no_other(target, monkeypatch):
    transaction = serial.start_datasets([(0, climate.maps())], target).job.transaction
    both = threading.Barrier(2, timeout=5)
    with transaction.writer() as first, transaction.writer() as second:
        monkeypatch.setattr(ClaimedFolder, "check", lambda _: both.wait())
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(lambda writer, name: writer.end_task(name), (first, second), "ab"))
    assert not both.broken


def test_no_module_computes_under_that_lock():
    """Whether a property does I/O cannot be seen, so all take `beam_io.cached`."""
    locking = re.compile(r"@functools\.cached_property|from functools import .*cached_property")
    sources = list((ROOT / "beam_io").rglob("*.py"))
    assert sources
    assert [path.name for path in sources if locking.search(path.read_text())] == []
