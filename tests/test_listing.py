"""Sources as people name them."""

import pytest

from beam_io import BeamIOError
from beam_io.storage.listing import absolute, list_files
from beam_io.text import parse_size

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
