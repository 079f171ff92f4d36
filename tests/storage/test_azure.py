"""Azure Blob Storage, on Azurite."""

import http.client
import http.server
import threading
import uuid

import fsspec
import pytest

from beam_io import SourceChanged, StorageCheckFailed
from beam_io.storage import copies
from beam_io.storage.checks import needed_marks
from beam_io.storage.conditional import conditional
from beam_io.storage.folder import open_folder
from beam_io.storage.listing import list_files
from beam_io.storage.location import Location
from tests.support import serial, services
from tests.support.formats import Archive

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def azurite(tmp_path_factory):
    with services.azurite(tmp_path_factory.mktemp("azurite")) as running:
        yield running


@pytest.fixture
def options(azurite):
    port, options_for = azurite
    return options_for(port)


@pytest.fixture
def other(options):
    """Another process's filesystem, which shares no cache with the job's."""
    return fsspec.filesystem("az", skip_instance_cache=True, use_listings_cache=False, **options)


@pytest.fixture
def container(other):
    other.mkdir(name := f"c{uuid.uuid4().hex}")
    return name


def test_a_store_is_written_appended_to_and_replaced(kind, tmp_path, options, other, container):
    archive, target = Archive.make(kind, tmp_path, 3), f"az://{container}/out.zarr"
    other.pipe_file(f"{container}/inn/beside.nc", b"")
    both = {"storage_options": options, "target_options": options}
    for if_exists, count in (("fail", 2), ("append", 3), ("replace", 1)):
        for file in archive.files[:count]:
            if not other.exists(path := f"{container}/in/{file.name}"):
                other.pipe_file(path, file.read_bytes())
        urls = list_files([f"az://{container}/in"], options)[:count]
        archive.convert(urls, target, if_exists=if_exists, **both)
        # adlfs cannot read from the end of a blob, which zarr does for a shard.
        other.get(f"{target}/", str(copy := tmp_path / if_exists), recursive=True)
        archive.assert_stored(copy, archive.files[:count])


def test_a_blob_that_changes_after_it_was_listed_is_noticed(options, other, container):
    other.pipe_file(f"{container}/in/a.nc", b"first")
    urls = list_files([f"az://{container}/in/*.nc"], options)
    other.pipe_file(f"{container}/in/a.nc", b"the second")
    pin = (location := Location.of(urls[0], options)).pin()
    assert pin.size == len(b"the second")
    other.pipe_file(f"{container}/in/a.nc", b"the third!")
    with pytest.raises(SourceChanged):
        list(copies.read(location, pin, None))


def test_a_url_that_names_the_account_is_listed(options, other, container):
    other.pipe_file(f"{container}/in/2020/a.nc", b"data")
    root = f"abfs://{container}@tester.dfs.core.windows.net/in"
    assert (urls := list_files([f"{root}/*/*.nc"], options)) == [f"{root}/2020/a.nc"]
    assert serial.pinned(urls, storage_options=options)[0].pin.size == 4


def test_a_wrong_key_is_forbidden_and_unseen(options, container):
    wrong = options["connection_string"].replace("AccountKey=YXp1", "AccountKey=AAAA")
    with pytest.raises(StorageCheckFailed, match=r"is forbidden \(HTTP 403, Authoriz") as error:
        Location.of(f"az://{container}/a.nc", {"connection_string": wrong}).pin()
    assert "AAAA" not in str(error.value)


class Flaky(http.server.BaseHTTPRequestHandler):
    """Passes HEAD on to Azurite, once its faults are used up."""

    def log_message(self, *_):
        pass

    def do_HEAD(self):
        status, headers = 0, []
        if self.server.faults:
            status = self.server.faults.pop()
        else:
            onward = http.client.HTTPConnection("127.0.0.1", self.server.behind)
            onward.request("HEAD", self.path, headers=dict(self.headers))
            with onward.getresponse() as answer:
                status, headers = answer.status, answer.getheaders()
            onward.close()
        if status:
            self.send_response_only(status)
            for header in (*headers, ("Connection", "close")):
                self.send_header(*header)
            self.end_headers()
        self.close_connection = True


@pytest.mark.parametrize("fault", [503, 429, None], ids=["busy", "throttled", "hung up"])
def test_a_passing_fault_is_retried(azurite, other, container, monkeypatch, fault):
    """It outlasts the four tries of Azure's own client, whose pauses would take a minute."""
    from azure.storage.blob.aio import ExponentialRetry

    monkeypatch.setattr(ExponentialRetry, "get_backoff_time", lambda *_: 0)
    monkeypatch.setenv("BEAM_IO_ATTEMPTS", "6")
    other.pipe_file(f"{container}/a.nc", b"data")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Flaky) as proxy:
        proxy.behind, options_for = azurite
        proxy.faults = [fault] * {503: 5, 429: 1, None: 9}[fault]
        threading.Thread(target=proxy.serve_forever, args=(0.02,), daemon=True).start()
        try:
            pin = Location.of(f"az://{container}/a.nc", options_for(proxy.server_port)).pin()
        finally:
            proxy.shutdown()
    assert (pin.size, proxy.faults) == (4, [])


def test_each_change_fails_on_another_version(options, other, container):
    objects = conditional(open_folder(Location.of(f"az://{container}/a.zarr", options)))
    assert objects.put("source", b"copied", None)
    assert objects.put("key", b"same", None)
    stale = objects.version("key")
    assert objects.put("key", b"same", stale)
    assert not objects.put("key", b"late", stale)
    assert not objects.copy("source", "key", stale)
    assert not objects.copy("source", "key", None)
    assert not objects.copy("gone", "key", objects.version("key"))
    assert not objects.delete("key", stale)
    assert other.cat_file(path := f"{container}/a.zarr/key") == b"same"
    copied = objects.copy("source", "key", objects.version("key"))
    assert other.cat_file(path) == b"copied"
    assert objects.delete("key", copied)
    assert not other.exists(path)
    assert needed_marks(Location.of(f"az://{container}/a.zarr", options)) == (False, False)
