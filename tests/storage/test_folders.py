"""Folders, and what the buckets' libraries do that no emulator shows."""

import json
import math
import time

import gcsfs
import google.auth
import google.oauth2.credentials
import pytest
from google.api_core import exceptions

from beam_io import BeamIOError
from beam_io.storage import buckets, faults
from beam_io.storage.checks import pin_sources
from beam_io.storage.folder import Entry, intercepting, open_folder
from beam_io.storage.location import Location
from beam_io.storage.source import Source, Staging


@pytest.mark.parametrize("remote", [False, True])
def test_a_folder_is_copied_in_scanned_and_synced(tmp_path, remote):
    folder = open_folder(Location.of(f"memory://{tmp_path.name}" if remote else tmp_path))
    folder.put("new/tas/0", b"new")
    folder.put("tas/0", b"older")
    folder.copy("new/tas/0", "tas/0")
    folder.copy("new/tas/0", "pr/c/0")
    folder.sync()
    folder.delete_tree("new")
    assert folder.get("tas/0") == b"new"
    assert sorted(folder.scan()) == [("pr/c/0", Entry(3)), ("tas/0", Entry(3))]
    assert list(folder.scan("pr")) == [("pr/c/0", Entry(3))]
    assert list(folder.scan("absent")) == []
    with pytest.raises(BeamIOError, match="absent is missing"):
        folder.copy("absent", "tas/0")


@pytest.mark.parametrize("remote", [False, True])
def test_an_interceptor_sees_an_open_folders_operations_and_may_drop_them(tmp_path, remote):
    folder, seen = open_folder(Location.of(f"memory:/{tmp_path}" if remote else tmp_path)), []

    def dropping_deletions(call):
        seen.append(f"{call.operation} {call.key}")
        return None if call.operation.startswith("delete") else call.proceed()

    with intercepting(dropping_deletions):
        folder.put("a", b"1")
        assert not folder.create("a", b"2")
        folder.copy("a", key="b")
        folder.delete("a")
        folder.delete_tree("b")
        assert folder.entries() == {"a": Entry(1), "b": Entry(1)}
    assert folder.get("b") == b"1"
    assert seen == ["put a", "create a", "copy b", "delete a", "delete_tree b", "entries "]


def test_a_folder_that_cannot_be_synced_is_an_error(tmp_path):
    with pytest.raises(BeamIOError, match="gone cannot be written"):
        open_folder(Location.of(tmp_path / "gone")).sync()


@pytest.mark.parametrize(("then", "created"), [(200, True), (412, False)])
def test_a_conditional_write_that_races_is_sent_again(server, then, created):
    answers = [(409, "<Error><Code>ConditionalRequestConflict</Code></Error>"), (then, "")]

    def before(request):
        request.status, request.page = answers.pop(0)

    server.before = before
    options = {"anon": True, "endpoint_url": server.url()}
    assert open_folder(Location.of("s3://bucket/a", options)).create("claim", b"x") == created
    assert [request.headers["If-None-Match"] for request in server.requests] == ["*", "*"]


@pytest.mark.parametrize(
    ("error", "fault"),
    [
        (exceptions.ServiceUnavailable, "unavailable"),
        (exceptions.DeadlineExceeded, "unavailable"),
        (exceptions.ResourceExhausted, "unavailable"),
        (exceptions.Aborted, "unavailable"),
        (exceptions.PermissionDenied, "forbidden"),
        (exceptions.NotFound, "missing"),
    ],
)
def test_the_errors_of_googles_grpc_clients_are_told_apart(error, fault):
    def fail():
        raise error("from the service")

    with pytest.raises(BeamIOError, match=f"a.nc is {fault}"):
        faults.attempt(Location.of("gs://b/a.nc", {"token": "anon", "project": "test"}), fail)


@pytest.fixture
def lookups(server, monkeypatch):
    """A private bucket, and lookups of credentials that fail `failures` times."""

    def default(*_, **__):
        default.count += 1
        time.sleep(0.05)
        if default.count <= default.failures:
            raise google.auth.exceptions.DefaultCredentialsError("no answer")
        return google.oauth2.credentials.Credentials("token"), "test"

    def before(request):
        known = "authorization" in map(str.lower, request.headers)
        request.status = 200 if known else 403
        request.page = json.dumps({"name": "a.nc", "size": "1", "generation": "1"})

    default.count, server.before = 0, before
    monkeypatch.setattr(google.auth, "default", default)
    monkeypatch.setattr(gcsfs.credentials.GoogleCredentials, "tokens", {})
    monkeypatch.setattr(buckets.GCS, "renewed_at", -math.inf)
    return default


@pytest.mark.parametrize(("failures", "count", "found"), [(0, 1, 16), (1, 2, 16), (99, 2, 0)])
def test_sources_share_a_lookup_of_credentials_and_a_failed_one_is_made_again(
    server, lookups, failures, count, found
):
    lookups.failures = failures
    options = {"project": "test", "endpoint_url": server.url()[:-1]}
    pinned = pin_sources([Location.of(f"gs://b/{i}.nc", options) for i in range(16)], Staging())
    assert sum(isinstance(source, Source) for source in pinned) == found
    assert all(isinstance(source, Source) or source.kind == "forbidden" for source in pinned)
    assert lookups.count == count
