"""Real servers on loopback, from the programs that .ci/run installs."""

import base64
import contextlib
import os
import shutil
import socket
import subprocess
import time

from tests.support import require


def program(name):
    path = shutil.which(name)
    require(path, f"{name} on the PATH")
    return path


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def running(command, port, log, **environment):
    with log.open("w") as output:
        process = subprocess.Popen(
            command,
            stdout=output,
            stderr=output,
            env=os.environ | environment,
            start_new_session=True,
        )
    try:
        deadline = time.monotonic() + 60
        while True:
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port), 1):
                break
            assert process.poll() is None, log.read_text()
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.05)
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, 9)
        process.wait()


@contextlib.contextmanager
def fake_gcs(folder):
    """Runs fake-gcs-server, and gives the storage options that reach it."""
    port = free_port()
    address = f"127.0.0.1:{port}"
    flags = ["-scheme", "http", "-host", "127.0.0.1", "-port", str(port), "-backend", "memory"]
    flags += ["-public-host", address, "-external-url", f"http://{address}"]
    with running([program("fake-gcs-server"), *flags], port, folder / "gcs.log"):
        yield {"token": "anon", "project": "test", "endpoint_url": f"http://{address}"}


@contextlib.contextmanager
def minio(folder, **environment):
    port, key, secret = free_port(), "tester", "minio-secret-for-tests"
    command = [
        program("minio"),
        "server",
        str(folder / "data"),
        "--address",
        f"127.0.0.1:{port}",
        "--config-dir",
        str(folder),
    ]
    settings = {
        "MINIO_ROOT_USER": key,
        "MINIO_ROOT_PASSWORD": secret,
        "MINIO_BROWSER": "off",
        "MINIO_UPDATE": "off",
    }
    with running(command, port, folder / "minio.log", **settings, **environment):
        yield {"key": key, "secret": secret, "endpoint_url": f"http://127.0.0.1:{port}"}


@contextlib.contextmanager
def azurite(folder):
    """Gives its port, and a function from a port to the storage options that reach it there."""
    port, key = free_port(), base64.b64encode(b"azurite-secret-for-tests").decode()
    flags = ["--blobHost", "127.0.0.1", "--blobPort", str(port), "--inMemoryPersistence"]
    flags += ["--disableTelemetry", "--skipApiVersionCheck", "--silent"]

    def options(port):
        parts = f"AccountName=tester;AccountKey={key};BlobEndpoint=http://127.0.0.1:{port}/tester"
        return {"connection_string": f"DefaultEndpointsProtocol=http;{parts}"}

    command = [program("azurite-blob"), *flags]
    with running(command, port, folder / "azurite.log", AZURITE_ACCOUNTS=f"tester:{key}"):
        yield port, options
