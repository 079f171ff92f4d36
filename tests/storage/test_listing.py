"""Sources as people name them."""

import os
from urllib.parse import unquote

import fsspec
import pytest

from beam_io import BeamIOError
from beam_io.storage.listing import absolute, list_files, read_text
from beam_io.text import parse_size
from tests.support.formats import Archive

NAMES = ["f9.nc", "f10.nc", "run #2 [é].nc"]


@pytest.fixture
def files(tmp_path):
    (tmp_path / "data").mkdir()
    for name in (*NAMES, "README.md", "._f9.nc"):
        (tmp_path / "data" / name).touch()
    return [str(tmp_path / "data" / name) for name in NAMES]


@pytest.mark.parametrize("pattern", ["data", "data/", "data/*.nc", "**/*.nc"])
def test_folders_and_globs_give_data_files_in_natural_order(tmp_path, files, monkeypatch, pattern):
    monkeypatch.chdir(tmp_path)
    assert list_files([absolute(pattern)]) == files


def test_a_name_with_brackets_is_no_pattern(files):
    assert list_files([files[2], f"file://{files[0]}"]) == [files[2], files[0]]


@pytest.mark.parametrize("pattern", ["data/f*.nc", "data/"])
def test_an_http_index_page_is_listed(files, server, pattern):
    assert list_files([server.url(pattern)])[:2] == server.urls(files[:2])


def test_a_pattern_that_matches_nothing_is_an_error(tmp_path, files):
    (tmp_path / "empty").mkdir()
    with pytest.raises(BeamIOError, match=r"No file matches .*\*\.h5ad, .*empty"):
        list_files([files[0], f"{tmp_path}/*.h5ad", f"{tmp_path}/empty"])


def make(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def found(root, pattern=""):
    """Returns the files and what was skipped, by their paths from the root."""
    root = str(root).rstrip("/") + "/"
    listing = list_files([root + pattern])
    skipped = {item.name.removeprefix(root): item.reason for item in listing.skipped}
    return [url.removeprefix(root) for url in listing], skipped


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("*/*.nc", ["a/1.nc", "b [x]/3.nc"]),
        ("**/*.nc", ["0.nc", "a/1.nc", "a/in/2.nc", "b [x]/3.nc"]),
        ("a/**", ["a/1.nc", "a/in/2.nc"]),
        ("*/in/*[0-2].nc", ["a/in/2.nc"]),
        ("**/in/**/*.nc", ["a/in/2.nc"]),
        ("b [x]/*.nc", ["b [x]/3.nc"]),
    ],
)
@pytest.mark.parametrize("where", ["disk", "http", "memory"])
def test_a_glob_means_the_same_everywhere(tmp_path, server, where, pattern, expected):
    make(tmp_path, "0.nc", "a/1.nc", "a/in/2.nc", "b [x]/3.nc")
    root = {"disk": tmp_path, "http": server.url(), "memory": f"memory://{tmp_path.name}"}[where]
    if where == "memory":
        fsspec.filesystem("memory").put(f"{tmp_path}/", root, recursive=True)
    assert [unquote(name) for name in found(root, pattern)[0]] == expected


LOGIN = '<html><a href="help">?</a><form><input type="password"></form></html>'


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"stall": 30}, "unavailable"),
        ({"hang_up": True}, "unavailable"),
        ({"cut": 0.5}, "unavailable"),
        ({"status": 404}, "missing"),
        ({"status": 403}, "forbidden"),
        ({"page": LOGIN}, "unusable .*login"),
        ({"page": '<html><a href="/sso">Continue</a></html>'}, "unusable .*login"),
        ({"redirect": "/door?next=2021"}, "unusable .*login"),
        ({"redirect": "/"}, "unusable"),
    ],
    ids=str,
)
def test_an_index_page_that_fails_is_an_error(tmp_path, server, monkeypatch, fault, message):
    monkeypatch.setenv("BEAM_IO_ATTEMPTS", "1")
    monkeypatch.setenv("BEAM_IO_TIMEOUT", "0.5")
    make(tmp_path, "2020/a.nc", "2021/b.nc")
    server.length = "cut" not in fault
    faults = {"2021/": fault, "door": {"page": '<a href="help">?</a>'}}
    server.before = lambda request: vars(request).update(faults.get(request.name, {}))
    with pytest.raises(BeamIOError, match=f"/2021/ is {message}"):
        list_files([server.url("*/*.nc")])


def test_an_index_page_is_asked_for_again_and_may_be_empty_or_moved(tmp_path, server):
    make(tmp_path, "in/2020/a.nc", "in/2021/b.nc")
    (tmp_path / "in/2022").mkdir()
    once = {"in/2021/": 503}
    server.before = lambda request: setattr(request, "status", once.pop(request.name, None))
    assert found(server.url("moved/in"), "*/*.nc") == (["2020/a.nc", "2021/b.nc"], {})
    assert not once


def paged(server, pages, header=False):
    """Serves the pages by their URLs. Each is its links, and the link to the next page."""

    def before(request):
        if (page := pages.get(request.raw)) is None:
            return
        links, following = page
        request.page = "".join(f'<a href="{link}">x</a>' for link in links)
        if following and header is True:
            request.extra_headers = {"Link": f'</d/>; rel="first", <{following}>; rel="next"'}
        elif following:
            request.page += f'<{header or "a"} rel="nofollow Next" href="{following}">'

    server.before = before


@pytest.mark.parametrize("carrier", ["a", "link", True])
@pytest.mark.parametrize("second", ["/d/?after=a%2Fb", "/d/page/2/", "/list?d=2"])
def test_an_index_of_several_pages_is_followed_to_its_end(server, carrier, second):
    pages = {
        "/d/": (["a.nc", second], second),
        second: (["/d/b.nc"], "/d/?page=3"),
        "/d/?page=3": (["b.nc", "c.nc"], "/d/"),
    }
    paged(server, pages, carrier)
    assert found(server.url("d").replace("//", "//me:p*w@"), "**/*.nc") == (
        ["a.nc", "b.nc", "c.nc"],
        {},
    )
    assert [request.raw for request in server.requests] == list(pages)
    assert all("Authorization" in request.headers for request in server.requests)


@pytest.mark.parametrize(
    ("pages", "message"),
    [
        ({"/d/": (["a.nc"], "/lost")}, "next page of its index, .*/lost, is missing"),
        ({"/d/": (["a.nc"], "http://127.0.0.1:1/d/")}, "goes on at another server"),
        ({"/d/": (["a.nc"], "?2"), "/d/?2": (["/sso"], None)}, "login or error page"),
        ({f"/d/{'?' * bool(n)}{n or ''}": (["a.nc"], f"?{n + 1}") for n in range(99)}, "never end"),
    ],
)
def test_an_index_whose_pages_cannot_all_be_read_is_an_error(server, pages, message):
    paged(server, pages)
    with pytest.raises(BeamIOError, match=message):
        list_files([server.url("d/")])


def test_a_neighbouring_folder_is_no_further_page(server):
    paged(server, {"/2020/": (["a.nc"], "../2021/"), "/2021/": (["b.nc"], "../2022/")})
    assert found(server.url("2020")) == (["a.nc"], {})


def test_links_with_a_session_match_a_glob(server):
    session = ";jsessionid=0123456789"
    paged(server, {"/d/": ([f"a.nc{session}", f"e/{session}"], None), "/d/e/": (["b.nc"], None)})
    assert found(server.url("d"), "**/*.nc") == ([f"a.nc{session}", "e/b.nc"], {})


def test_links_of_every_spelling_are_followed(server):
    links = ["?C=N", "/", "./a.nc", "a.nc?view", "/d/b.nc", "c.nc?dl=1&amp;v=2", "sub/", "/e/x.nc"]
    page = "".join(f"<A HREF='{link}'>" for link in links) + server.url("d/d.nc")
    server.before = lambda request: setattr(request, "page", page)
    files, skipped = found(server.url("d"))
    assert files == ["a.nc", "b.nc", "c.nc?dl=1&v=2", "d.nc"]
    assert skipped == {"a.nc?***": "duplicate", "sub": "subfolder"}


@pytest.mark.parametrize("pattern", ["", "*/*.nc", "**/*.nc"])
def test_linked_folders_are_entered_and_each_file_is_listed_once(tmp_path, pattern):
    make(tmp_path, "data/y2020/a.nc", "disk2/b.nc", "beside/c.nc")
    links = {"y2021": "../disk2", "latest": "y2020", "y2020/0.nc": "a.nc", "y2020/up": "../.."}
    for name, to in links.items():
        (tmp_path / "data" / name).symlink_to(to)
    (tmp_path / "disk2/back").symlink_to("../data/y2020")
    files, skipped = found(tmp_path / "data", pattern)
    assert files == ["y2020/a.nc", "y2021/b.nc"]
    assert skipped["latest"] == skipped["y2020/0.nc"] == "duplicate"


@pytest.mark.parametrize("pattern", ["", "*/*.nc"])
def test_a_folder_that_cannot_be_read_is_an_error(tmp_path, monkeypatch, pattern):
    make(tmp_path, "2020/a.nc", "2021/b.nc")
    (tmp_path / "2022").symlink_to("not mounted")
    with pytest.raises(BeamIOError, match="2022 is missing"):
        found(tmp_path, pattern)
    scandir = os.scandir

    def guarded(path):
        if str(path).endswith("2021"):
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", guarded)
    with pytest.raises(BeamIOError, match="2021 is forbidden"):
        found(tmp_path, pattern)


def test_data_is_not_taken_for_a_document_and_all_that_is_skipped_is_told(tmp_path):
    data = ["README_cells.h5ad", "license/a.h5ad", "licensed_NK", "licensed_NK.h5ad"]
    make(tmp_path, *data, "LICENSE", "notes.txt", ".git/config", "._a.h5ad", ".zgroup")
    hidden = dict.fromkeys([".git", "._a.h5ad", ".zgroup"], "hidden")
    assert found(tmp_path) == (data, hidden | {"LICENSE": "document", "notes.txt": "document"})


@pytest.mark.parametrize("pattern", ["", "**", "**/*"])
@pytest.mark.parametrize("zarr_format", [2, 3])
def test_what_a_job_writes_among_its_sources_is_no_source(tmp_path, server, pattern, zarr_format):
    archive, folder = Archive.make("netcdf", tmp_path / "in", count=1), tmp_path / "in"
    places = {"cache": folder / "kept", "staging_dir": folder / "staged"}
    archive.convert(server.urls(archive.files), folder / "out", zarr_format=zarr_format, **places)
    make(folder, "begun/.beam_io/claim.json", "begun/tas/c/0")
    make(folder, "begun.scratch/beam-io-v1-0123456789ab/job/ready")
    files, skipped = found(folder, pattern)
    assert files == ["f0.nc"]
    assert skipped["out"] == skipped["begun"] == "Zarr store"
    assert list(skipped.values()).count("working folder") == 3


@pytest.mark.parametrize("marks", [["zarr.json"], [".zgroup"], ["repo", "snapshots/A"]])
def test_a_store_that_is_named_is_one_source(tmp_path, server, marks):
    make(tmp_path, *(f"store/{mark}" for mark in marks), "store/tas/0")
    assert list_files([str(tmp_path / "store")]) == [str(tmp_path / "store")]
    assert list_files([server.url("store/")]) == [server.url("store")]


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("*.zarr", ["run1.zarr", "tas_all.zarr"]),
        ("**/*.zarr", ["old/run0.zarr", "run1.zarr", "tas_all.zarr"]),
        ("run*", ["run1.zarr", "run2"]),
        ("tas_*", ["tas_1.nc"]),
        ("*", ["tas_1.nc"]),
        ("**", ["tas_1.nc"]),
        ("", ["tas_1.nc"]),
    ],
)
def test_a_glob_gives_the_stores_that_it_asks_for(tmp_path, server, pattern, expected):
    stores = "run1.zarr/zarr.json", "old/run0.zarr/.zgroup", "run2/repo", "run2/snapshots/A"
    make(tmp_path, *stores, "tas_1.nc", "tas_all.zarr/zarr.json", "runs/.keep")
    for root in (tmp_path, server.url()):
        files, skipped = found(root, pattern)
        assert files == expected
        assert skipped.keys().isdisjoint(files)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", ["x\u200b.nc", "id,名前\r\n", "<meta charset='koi8-r'>é", "\n"])
def test_text_is_never_read_in_another_encoding(tmp_path, server, text, encoding):
    (tmp_path / "sheet.csv").write_bytes(text.encode(encoding))
    assert read_text(tmp_path / "sheet.csv") == read_text(server.url("sheet.csv")) == text


def test_a_data_file_is_no_list(tmp_path):
    (file,) = Archive.make("netcdf", tmp_path, count=1).files
    with pytest.raises(BeamIOError, match=r"is not a text file\.\n.*Drop the @"):
        list_files([f"@{file}"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_list_is_read_as_people_save_it(tmp_path, files, encoding, newline):
    lines = ["# the archive", "", f"  {files[0]}\t# first", '"data/f10.nc",', f"{files[2]} ", ""]
    (tmp_path / "list.txt").write_bytes(newline.join(lines).encode(encoding))
    assert list_files([f"@{tmp_path}/list.txt"]) == files


@pytest.mark.parametrize(
    ("text", "size"),
    [("100MB", 10**8), ("100MiB", 100 * 2**20), ("100 mb", 10**8), ("1.5G", 15 * 10**8), (7, 7)],
)
def test_sizes_are_read_as_people_write_them(text, size):
    assert parse_size(text, "limit") == size


@pytest.mark.parametrize("text", ["", "MB", "-1MB", "1,5GB", 0, True])
def test_what_is_no_size_is_refused(text):
    with pytest.raises(BeamIOError, match="is not a size"):
        parse_size(text, "limit")
