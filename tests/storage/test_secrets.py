"""Credentials in odd places and spellings reach no message, store or cache."""

import logging
import traceback
from urllib.parse import quote

import pytest

from beam_io import BeamIOError, InvalidArgument, ListFiles
from beam_io.storage.faults import Fault
from beam_io.storage.location import Location
from beam_io.storage.secrets import redact, scrub
from tests.support import references, serial
from tests.support.command import beam_io
from tests.support.formats import Archive

FRONT, BACK = "s3cr3t", "t0kenz"


def assert_hidden(text):
    assert FRONT not in text
    assert BACK not in text


@pytest.mark.parametrize("mark", ["/", "?", "#", "/@", "@a:b/"])
def test_a_password_that_ends_the_host_is_refused_unseen(tmp_path, server, mark):
    (file,) = Archive.make("netcdf", tmp_path, 1).files
    url = server.url(file).replace("//", f"//me:{FRONT}{mark}{BACK}@")
    assert redact(url) == server.url(file)
    with pytest.raises(InvalidArgument, match=r"f0\.nc holds a /.*\n.*%2F") as refused:
        serial.pinned([url])
    assert_hidden("".join(traceback.format_exception(refused.value)))
    assert_hidden(scrub(f"Cannot open {url}"))
    assert not server.requests
    encoded = url.replace(f"{FRONT}{mark}", FRONT + quote(mark, safe=""))
    assert serial.pinned([encoded])[0].name == server.url(file)


@pytest.mark.parametrize("mark", [" ", "'", '"', "<", "@", ":", "*", "[", "\\", "%", "é", ";"])
def test_no_character_brings_a_password_into_a_message(server, monkeypatch, mark):
    monkeypatch.setenv("BEAM_IO_ATTEMPTS", "1")
    url = server.url("absent.nc").replace("//", f"//me:{FRONT}{mark}{BACK}@")
    with pytest.raises(BeamIOError, match=r"absent\.nc") as refused:
        serial.pinned([url])
    assert_hidden("".join(traceback.format_exception(refused.value)))
    assert scrub(f"Cannot open {url}") == f"Cannot open {server.url('absent.nc')}"


@pytest.mark.parametrize("password", [f"123/{FRONT}", f"{FRONT}@a/{BACK}", f"/{FRONT}"])
def test_a_password_that_passes_for_a_host_and_a_path_is_not_shown(password):
    url = f"https://me:{password}@data.example.org/a.nc"
    assert Fault.at(Location.of(url), "unavailable", "").name == "https://data.example.org/a.nc"
    assert_hidden(ListFiles(url).display_data()["patterns"])
    assert_hidden(scrub(f"Cannot open {url}", url))


@pytest.mark.parametrize(
    "url",
    [
        "https://host.org:8080/me@example.org/a.nc",
        "http://minio:9000/me@example.org/a.nc",
        "http://[::1]:8080/a@b.nc",
        "https://host.org/a;pass=12;level=500/b.nc",
        "zip://a.nc::s3://bucket/x@y.zip",
        "s3://bucket/12:00/a@b.nc?versionId=7",
    ],
)
def test_what_is_no_secret_stays_in_a_name(url):
    assert Location.of(url).name == url


@pytest.mark.parametrize(
    ("url", "name"),
    [
        (f"https://h/d;JSESSIONID={FRONT}/a.nc;v=2;auth_token={BACK}", "https://h/d/a.nc;v=2"),
        (f"https://h/(S({FRONT}))/a.nc", "https://h/a.nc"),
        (f"https://h/get?x=1;token={FRONT};file=a.nc", "https://h/get?x=1;file=a.nc"),
        (f"s3://b/a.nc?X-Amz-Signature={FRONT}", "s3://b/a.nc?X-Amz-Signature=***"),
    ],
)
def test_a_credential_among_the_parameters_is_no_part_of_a_name(url, name):
    assert Location.of(url).name == redact(name) == name


@pytest.fixture
def session(server):
    """The end of a URL, which the server ignores."""
    server.before = lambda request: setattr(request, "name", request.name.partition(";")[0])
    return f";jsessionid={FRONT}{BACK}"


def test_a_session_reaches_no_store_cache_or_log(kind, tmp_path, server, session, target, caplog):
    caplog.set_level(logging.INFO)
    archive, cache = Archive.make(kind, tmp_path / "in", 2), tmp_path / "cache"
    urls = [url + session for url in server.urls(archive.files)]
    result = archive.convert(urls, target, cache=cache)
    archive.assert_stored(target)
    assert all(session in request.raw for request in server.requests)
    written = "".join(p.read_text() for top in (target, cache) for p in top.rglob("*.json"))
    assert server.url(archive.files[0]) in written
    assert_hidden(written + repr(result) + caplog.text)


@pytest.mark.parametrize("cached", [False, True])
def test_a_session_reaches_no_reference(tmp_path, server, session, cached):
    (file,) = Archive.make("netcdf", tmp_path / "in", 1).files
    url, target = server.url(file) + session, tmp_path / "tas.json"
    references.write([url], target, cache=tmp_path / "cache" if cached else None)
    assert {found[0] for found in references.ranges(target, "tas").values()} == {server.url(file)}
    assert_hidden(target.read_text() + repr(serial.open_one(url).encoding))


@pytest.mark.slow
def test_wrong_usage_prints_no_secret():
    stray = "--storage_options", f'{{"secret": "{FRONT}"}}', f"https://h/b.nc?sig={BACK}"
    refused = beam_io("netcdf", "a.nc", "--target", "t", *stray, status=2)
    assert "unrecognized arguments: --storage_options {...} https://h/b.nc" in refused.err
    assert_hidden(refused.err)
