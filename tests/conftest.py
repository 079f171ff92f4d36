import os

# Before any import: these libraries reach outside hosts by default. Subprocesses inherit them.
os.environ.update(
    GCSFS_NO_TELEMETRY="1",
    NO_GCE_CHECK="true",
    GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false",
    GOOGLE_API_USE_CLIENT_CERTIFICATE="false",
    STORAGE_EMULATOR_HOST="http://127.0.0.1:1",
    GRPC_DNS_RESOLVER="native",
    AWS_EC2_METADATA_DISABLED="true",
    BEAM_IO_ATTEMPTS="3",
)

import gc
import multiprocessing.util
import signal
import tempfile
from pathlib import Path

import google.auth
import hypothesis
import pytest
from apache_beam.runners.portability import prism_runner

from beam_io.limits import LIMITS
from tests.support import ROOT, require
from tests.support.server import Server

# Or tiny inputs would no longer take the way of large ones. See tests/support/small_stores.py.
LIMITS.small_store_bytes = 0
# A shell starts background jobs with Ctrl-C ignored, which the commands under test would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Made now, or the fork server's socket would lie in the first test's temporary folder.
multiprocessing.util.get_temp_dir()

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("BEAM_IO_EXAMPLES", 40)),
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # Or each full collection walks all that was imported.


class LookedForCredentials(BaseException):
    """Not an Exception, which Beam would swallow."""


@pytest.fixture(autouse=True)
def no_credentials(monkeypatch):
    def tripwire(*args, **kwargs):
        raise LookedForCredentials

    monkeypatch.setattr(google.auth, "default", tripwire)


@pytest.fixture(autouse=True)
def no_prism_download(monkeypatch):
    def tripwire(url):
        pytest.fail(f"Beam's default runner would download {url}. Name FnApiRunner.")

    monkeypatch.setattr(prism_runner, "urlopen", tripwire)


@pytest.fixture(autouse=True)
def temporary(tmp_path_factory, monkeypatch):
    """A temporary folder per test, so that no test finds another's staged copies."""
    folder = tmp_path_factory.mktemp("tmp")
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.setenv("TMPDIR", str(folder))
    return folder


@pytest.fixture(scope="session")
def corpus():
    folder = Path(os.environ.get("BEAM_IO_CORPUS", ROOT.parent / "shared" / "corpus")).absolute()
    require(folder.is_dir(), "the corpus of real files (set BEAM_IO_CORPUS)")
    return folder


@pytest.fixture
def target(tmp_path):
    return tmp_path / "out" / "store.zarr"


@pytest.fixture
def server(tmp_path):
    """Serves the test's own folder."""
    with Server(tmp_path) as running:
        yield running


@pytest.fixture(params=["netcdf", "h5ad"])
def kind(request):
    return request.param
