"""zip and tar files give their members, by the rules for a folder."""

import bz2
import enum
import gzip
import lzma
import os
import tarfile
import zipfile
from collections import namedtuple

import pandas as pd
import pytest

import beam_io
from beam_io import errors, events
from beam_io.storage import archives, compressed, staging
from beam_io.storage.source import Staging
from tests.support import cells, climate, serial, slow
from tests.support.formats import Archive
from tests.support.packing import FORMS, pack


def keys(*patterns, opener=beam_io.OpenNetCDF, **options):
    listed = serial.Pipeline() | beam_io.ListFiles(*patterns)
    return sorted(key for key, _ in listed | opener(**options))


def inside(archive, *patterns):
    found = keys(*(f"{archive}{pattern}" for pattern in patterns or [""]))
    return [key.removeprefix(f"{archive}/") for key in found]


@pytest.fixture
def three(tmp_path):
    return Archive.make("netcdf", tmp_path / "in", count=3)


@pytest.fixture
def large(tmp_path):
    return Archive.make("netcdf", tmp_path / "in", count=3, large=True)


@pytest.mark.parametrize("form", ["zip", "tar.gz", *map(slow, ("tar", "tar.bz2", "tar.xz"))])
def test_an_archive_gives_its_members(tmp_path, server, kind, form):
    files = Archive.make(kind, tmp_path / "in", count=3)
    a, b, c = files.files
    members = {"./9/a": a, "10/b.gz": gzip.compress(b.read_bytes()), "/10/in/../c": c}
    packed = pack(tmp_path / f"all.{form}", members)
    files.convert([server.url(packed) if "z" in form else packed], tmp_path / "out")
    files.assert_stored(tmp_path / "out")


@pytest.mark.parametrize("form", ["zip", slow("tar"), slow("tar.gz")])
@pytest.mark.parametrize("remote", [False, True])
def test_archives_under_the_names_of_data_files_are_found(tmp_path, server, target, form, remote):
    files = Archive.make("netcdf", tmp_path / "in", count=4)
    a, b, c, d = files.files
    given = [a, pack(tmp_path / "x.nc", [b, c], form), pack(tmp_path / "y.nc", [d], form)]
    files.convert(server.urls(given) if remote else given, target)
    files.assert_stored(target)


def test_a_remote_archive_under_an_h5ad_name_is_read_or_says_how(tmp_path, server, target):
    files = Archive.make("h5ad", tmp_path / "in", count=3)
    one = server.url(pack(tmp_path / "a.h5ad", files.files[:1], "zip"))
    two = server.url(pack(tmp_path / "b.h5ad", files.files[1:], "zip"))
    with pytest.raises(errors.UnreadableFile, match=rf"several files.*\nList it as {two}/\*\*\."):
        files.convert([one, two], target)
    listed = serial.Pipeline() | beam_io.ListFiles(one, f"{two}/**")
    files.convert(list(listed), target)
    files.assert_stored(target)


def test_members_are_chosen_as_in_a_folder(tmp_path, three):
    a, b, c = three.files
    junk = ["README.txt", "d/.DS_Store", "__MACOSX/d/._b.nc", "d/notes.csv.gz", "s.zarr/zarr.json"]
    members = {"a.nc": a, "d/b.nc": b, "d/e/c.nc": c} | dict.fromkeys(junk, b"?")
    packed, heard = pack(tmp_path / "all.zip", members), []
    events.listen(lambda kind, detail: heard.extend(detail if kind == "skipped" else ()))
    try:
        assert inside(packed) == ["a.nc", "d/b.nc", "d/e/c.nc"]
    finally:
        events.listen(None)
    assert {own.name.removeprefix(f"{packed}/"): own.reason for own in heard} == {
        "README.txt": "document",
        "d/notes.csv.gz": "document",
        "d/.DS_Store": "hidden",
        "__MACOSX": "hidden",
        "s.zarr": "Zarr store",
    }
    assert inside(packed, "/d") == inside(packed, "/d/**/*.nc") == ["d/b.nc", "d/e/c.nc"]
    assert inside(packed, "/*.nc") == inside(packed, "/a.nc") == ["a.nc"]
    assert keys(f"{tmp_path}/*.zip/d/*.nc") == [f"{packed}/d/b.nc"]
    with pytest.raises(errors.StorageCheckFailed, match=r"all\.zip/z\.nc is missing"):
        inside(packed, "/z.nc")
    with pytest.raises(errors.UnreadableFile, match=r"\*\.grib holds no source"):
        inside(packed, "/*.grib")


def test_a_folder_that_is_named_like_an_archive_stays_a_folder(tmp_path):
    files = Archive.make("netcdf", tmp_path / "all.zip", count=2).files
    assert keys(tmp_path / "all.zip") == keys(tmp_path / "*.zip/*.nc") == list(map(str, files))


def test_archives_within_archives_are_opened_to_a_limit(tmp_path, three):
    inner = pack(tmp_path / "in.tar.gz", three.files[:2])
    outer = pack(tmp_path / "out.tar", [inner, three.files[2]])
    assert inside(outer) == ["f2.nc", "in.tar.gz/f0.nc", "in.tar.gz/f1.nc"]
    assert inside(outer, "/in.tar.gz/f1.nc") == ["in.tar.gz/f1.nc"]
    deep = pack(tmp_path / "4.zip", [pack(tmp_path / "3.zip", [outer])])
    with pytest.raises(errors.TooLarge, match="too deep"):
        inside(deep)


def test_a_members_name_is_never_a_path(tmp_path, three, target, temporary):
    names = ["../../escape.nc", f"{tmp_path}/escape2.nc", "a\\b\n.nc"]
    packed = pack(tmp_path / "all.tar", dict(zip(names, three.files, strict=True)))
    three.convert([packed], target)
    three.assert_stored(target)
    assert not [*tmp_path.parent.rglob("escape*"), *temporary.rglob("*.nc")]
    assert {"escape.nc", "a/b\\n.nc"} < set(inside(packed))


def odd_tar(path, file, kind):
    with tarfile.open(path, "w") as tar:
        tar.add(file, "a.nc")
        (info := tarfile.TarInfo("b.nc")).type, info.linkname = kind, "a.nc"
        tar.addfile(info)
    return path


@pytest.mark.parametrize(
    ("member_type", "message"),
    [(tarfile.SYMTYPE, "a link"), (tarfile.LNKTYPE, "a link"), (tarfile.CHRTYPE, "a device")],
)
def test_what_is_no_file_is_refused_unless_left_out(tmp_path, three, member_type, message):
    packed = odd_tar(tmp_path / "all.tar", three.files[0], member_type)
    with pytest.raises(errors.UnreadableFile, match=rf"all\.tar/b\.nc is {message}"):
        inside(packed)
    assert inside(packed, "/a*.nc") == ["a.nc"]


def patched(path, mark, offset, change):
    data = bytearray(path.read_bytes())
    at = data.rindex(mark) + offset
    data[at] = change(data[at])
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("offset", "change", "message"),
    [
        (8, lambda flags: flags | 1, r"f2\.nc is encrypted"),
        (10, lambda _: 9, r"f2\.nc is compressed by zip's method 9"),
        (16, lambda crc: crc ^ 1, r"f2\.nc is damaged \(its size or its CRC"),
        (25, lambda _: 0, r"f2\.nc is damaged \(it holds more than"),
        (22, lambda _: 1, r"damaged archive \(f2\.nc overlaps"),
        (47, lambda _: ord("3"), r"f3\.nc is damaged \(its header"),
        (41, lambda _: 0o120000 >> 8, r"f2\.nc is a link"),
    ],
)
def test_a_zip_with_a_bad_member_is_refused(tmp_path, three, offset, change, message):
    patched(packed := pack(tmp_path / "all.zip", three.files), b"PK\x01\x02", offset, change)
    with pytest.raises(errors.UnreadableFile, match=message):
        inside(packed)


def test_a_damaged_index_does_not_end_a_zip(tmp_path, three):
    patched(packed := pack(tmp_path / "all.zip", three.files), b"f1.nc", -14, lambda _: 200)
    with pytest.raises(errors.UnreadableFile, match="lists 2 of 3 members"):
        inside(packed)


@pytest.mark.parametrize("form", ["zip", "tar"])
def test_two_members_of_one_name_are_refused(tmp_path, three, form):
    packed = pack(tmp_path / f"all.{form}", {"a.nc": three.files[0], "./a.nc": three.files[1]})
    with pytest.raises(errors.UnreadableFile, match=r"a\.nc is in its archive twice"):
        inside(packed)


@pytest.mark.parametrize("form", FORMS)
def test_a_truncated_archive_is_refused_wherever_it_ends(tmp_path, three, form):
    data = (packed := pack(tmp_path / f"all.{form}", three.files)).read_bytes()
    sizes = [len(data) // 2, len(data) - 5]
    if form == "tar":
        with tarfile.open(packed) as file:
            last = file.getmembers()[-1].offset
        sizes = [last, last + 100, last + 600]
    for size in sizes:
        packed.write_bytes(data[:size])
        with pytest.raises(errors.UnreadableFile, match=r"all\S+ is a truncated or damaged"):
            inside(packed)


def test_a_damaged_header_does_not_end_a_tar(tmp_path, three):
    patched(packed := pack(tmp_path / "all.tar", three.files), b"f2.nc", 0, lambda _: 0)
    with pytest.raises(errors.UnreadableFile, match="is no member"):
        inside(packed)


@pytest.mark.parametrize("members", [{}, {"zarr.json": b"{}", "tas/zarr.json": b"{}"}])
def test_an_archive_without_sources_is_refused(tmp_path, members):
    with pytest.raises(errors.UnreadableFile, match="a Zarr store" if members else "no source"):
        inside(pack(tmp_path / "all.zip", members))


@pytest.mark.parametrize(
    ("form", "method"), [("tar", None), ("zip", zipfile.ZIP_STORED), ("zip", zipfile.ZIP_DEFLATED)]
)
def test_another_worker_fetches_only_its_member_and_checks_it(tmp_path, server, form, method):
    files = Archive.make("netcdf", tmp_path / "in", count=3)
    members = {file.name: file for file in files.files} | {"pad.txt": os.urandom(3 * 2**20)}
    url = server.url(pack(tmp_path / f"all.{form}", members, method=method))
    opened = dict(serial.Pipeline().create([url]) | beam_io.OpenNetCDF())
    assert form == "tar" or server.sent < 2**19
    staging.area(Staging()).clear()
    server.requests.clear()
    assert (opened[f"{url}/f1.nc"].tas.values == climate.read(files.files[1]).tas.values).all()
    assert len(server.requests) == 1
    assert server.sent < 2**16
    server.before = lambda request: setattr(request, "flip", 700)
    with pytest.raises(errors.UnreadableFile, match=r"f2\.nc is damaged"):
        opened[f"{url}/f2.nc"].load()


@pytest.mark.slow
@pytest.mark.parametrize("lacks", ["ranges", "etag modified length"])
def test_a_large_zip_is_read_from_a_plain_server(tmp_path, server, large, target, lacks):
    vars(server).update(dict.fromkeys(lacks.split(), False))
    packed = pack(tmp_path / "all.zip", large.files, method=zipfile.ZIP_STORED)
    large.convert([server.url(packed)], target)
    large.assert_stored(target)


def test_a_zip_may_be_compressed_by_bzip2(tmp_path, three, target):
    three.convert([pack(tmp_path / "all.zip", three.files, method=zipfile.ZIP_BZIP2)], target)
    three.assert_stored(target)


def test_a_compressed_tar_is_inflated_and_indexed_once(tmp_path, three, target, monkeypatch):
    calls = []
    for module, name in ((compressed, "inflate"), (archives, "read_index")):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *a, f=real: calls.append(f.__name__) or f(*a))
    packed = pack(tmp_path / "all.tar.gz", three.files)
    three.convert([f"{packed}/{file.name}" for file in three.files], target)
    assert sorted(calls) == ["inflate", "read_index"]


@pytest.mark.slow
def test_tight_staging_keeps_an_inflated_tar(tmp_path, large, target, monkeypatch):
    members = {f"{file.name}.gz": gzip.compress(file.read_bytes(), 0) for file in large.files}
    packed, names, inflate = pack(tmp_path / "all.tar.gz", members), [], compressed.inflate
    monkeypatch.setattr(compressed, "inflate", lambda *a: names.append(a[1]) or inflate(*a))
    large.convert([packed], target, staging_limit=large.files[0].stat().st_size * 11 // 2)
    large.assert_stored(target)
    assert names.count(str(packed)) == 1
    assert len(names) > 4, "members were evicted"


@pytest.mark.parametrize("form", ["zip", slow("tar.gz")])
def test_a_cache_spares_the_origin(tmp_path, server, three, form):
    url = server.url(pack(tmp_path / f"all.{form}", three.files))
    for name in "ab":
        staging.area(Staging()).clear()
        three.convert([url], tmp_path / name, cache=f"memory://{tmp_path.name}")
        three.assert_stored(tmp_path / name)
    assert len(server.gets()) == 1


def test_an_archive_that_changes_during_the_job_stops_it(tmp_path, three):
    dataset = serial.open_one(packed := pack(tmp_path / "all.zip", three.files[:1]))
    staging.area(Staging()).clear()
    pack(packed, three.files[1:])
    with pytest.raises(errors.SourceChanged, match=r"all\.zip changed"):
        dataset.load()


def test_an_append_knows_members_again_in_a_longer_archive(tmp_path, kind, target):
    files = Archive.make(kind, tmp_path / "in", count=3)
    files.convert([packed := pack(tmp_path / "all.zip", files.files[:2])], target)
    before = climate.contents(target)
    files.convert([packed], target, if_exists="append")
    assert climate.contents(target) == before
    files.convert([pack(packed, files.files)], target, if_exists="append")
    files.assert_stored(target)


@pytest.mark.slow
def test_an_update_takes_a_member_that_has_changed(tmp_path, three, target):
    three.convert([packed := pack(tmp_path / "all.tar", three.files)], target, icechunk=True)
    then = packed.stat()
    newer = Archive.make("netcdf", tmp_path / "new", count=3, seed=1)
    os.utime(pack(packed, newer.files), ns=(then.st_atime_ns, then.st_mtime_ns))
    with pytest.raises(errors.BeamIOError, match=r"all\.tar/f0\.nc"):
        three.convert([packed], target, if_exists="append")
    three.convert([packed], target, if_exists="update")
    newer.assert_stored(target, icechunk=True)


def test_members_keep_the_key_of_their_archive(tmp_path, target):
    operation = enum.Enum("CombineOp", "CONCAT")
    dim = namedtuple("Dimension", "name operation")("time", operation.CONCAT)
    position = namedtuple("Position", "value")
    elements, whole = [], climate.maps(0, 4, ("tas", "pr")).drop_vars("time")
    for at in (0, 1):
        part = whole.isel(time=slice(2 * at, 2 * at + 2))
        files = climate.save_all([part[["tas"]], part[["pr"]]], tmp_path / str(at))
        elements.append(({dim: position(at)}, str(pack(tmp_path / f"{9 - at}.zip", files))))
    opened = [
        (key, dataset)
        for key, url in elements
        for _, dataset in serial.Pipeline().create([(0, url)]) | beam_io.OpenNetCDF()
    ]
    assert [
        key for key, _ in serial.Pipeline().create([(7, elements[0][1])]) | beam_io.OpenNetCDF()
    ] == [7, 7]
    serial.datasets(opened, target)
    climate.assert_equal(climate.stored(target), whole)


def test_members_under_one_label_come_in_the_order_of_their_names(tmp_path, target):
    files = Archive.make("h5ad", tmp_path / "in", count=6)
    files.convert([("batch", str(pack(tmp_path / "all.zip", files.files[::-1])))], target)
    files.assert_stored(target)


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [("f{n:d}.nc", [0, 1]), ("y{n:d}.zip", [20, 20]), ("y{}/f{n:d}.nc", [0, 1])],
)
def test_from_name_matches_a_member_or_its_archive(tmp_path, server, three, pattern, expected):
    url = server.url(pack(tmp_path / "y20.zip", three.files[:2])) + "?token=secret"
    opened = sorted(serial.Pipeline().create([url]) | beam_io.OpenNetCDF(from_name=pattern))
    assert [int(dataset.n) for _, dataset in opened] == expected
    assert opened[0][0] == server.url("y20.zip/f0.nc") + "?token=***"


def test_a_sheet_has_a_row_for_a_member_or_for_its_archive(tmp_path, target):
    files = Archive.make("h5ad", tmp_path / "in", count=4).files
    a, b = pack(tmp_path / "a.tar", files[:2]), pack(tmp_path / "b.zip", files[2:])
    sheet = pd.DataFrame({"path": [f"{a}/{files[1].name}", str(b)], "donor": ["x", "y"]})
    opened = serial.Pipeline() | beam_io.OpenH5AD(samples=sheet)
    serial.atlas(list(opened), target, label="sample")
    found = cells.stored(target).obs[["sample", "donor"]].drop_duplicates().values.tolist()
    assert found == [[files[1].stem, "x"], [files[2].stem, "y"], [files[3].stem, "y"]]


@pytest.mark.parametrize("form", ["zip", "tar"])
def test_too_many_members_are_refused(tmp_path, three, form, monkeypatch):
    monkeypatch.setattr(archives, "MOST_MEMBERS", 2)
    with pytest.raises(errors.TooLarge, match="more than 2 mem"):
        inside(pack(tmp_path / f"all.{form}", three.files))


@pytest.mark.parametrize("form", [slow("zip"), slow("tar.gz"), "nc.gz"])
def test_what_expands_too_far_is_refused_before_it_is_written(tmp_path, three, form, monkeypatch):
    data, packed = three.files[0].read_bytes() + bytes(2**25), tmp_path / f"a.{form}"
    if form == "nc.gz":
        packed.write_bytes(gzip.compress(data, 1))
    else:
        pack(packed, {"a.nc": data})
    sizes, expect = [0], staging.NewCopy.expect
    with monkeypatch.context() as patch:
        patch.setattr(compressed, "MOST_RATIO", 100)
        patch.setattr(compressed, "ANY_RATIO_BYTES", 2**24)
        patch.setattr(staging.NewCopy, "expect", lambda c, n: sizes.append(n) or expect(c, n))
        with pytest.raises(errors.TooLarge, match="The limit is 100 times its size"):
            keys(packed)
    assert max(sizes) < 10 * 2**20
    assert len(keys(packed)) == 1


def test_a_gzip_of_zeros_is_refused_uninflated(tmp_path, kind, target, monkeypatch):
    (packed := tmp_path / "a.gz").write_bytes(gzip.compress(bytes(2**20)))
    monkeypatch.delattr(compressed, "inflate")
    with pytest.raises(errors.UnreadableFile, match="neither netCDF nor HDF5"):
        getattr(serial, kind)([packed], target)


@pytest.mark.parametrize("module", [bz2, lzma])
def test_a_file_under_bzip2_or_xz_is_inflated(three, target, module):
    (packed := three.files[0].with_suffix(".z")).write_bytes(
        module.compress(three.files[0].read_bytes())
    )
    three.convert([packed, *three.files[1:]], target)
    three.assert_stored(target)


def test_references_refuse_members(tmp_path, large):
    opened = (
        serial.Pipeline().create([pack(tmp_path / "a.tar", large.files)]) | beam_io.OpenNetCDF()
    )
    with pytest.raises(errors.BeamIOError, match=r"a\.tar/f\d\.nc: the file lies in an archive"):
        serial.Run(opened, beam_io.WriteReferences(tmp_path / "r.json")).finish()
