"""Where references go and what they read on the way: targets, verify, servers and the command."""

import importlib.metadata
import importlib.util
import json
import os
import shutil
import textwrap

import apache_beam as beam
import netCDF4
import numpy as np
import pytest
import xarray as xr
from pangeo_forge_recipes.patterns import pattern_from_file_sequence

import beam_io
from beam_io import InvalidArgument, SchemaConflict, StorageCheckFailed, TargetConflict, recipes
from beam_io.cli.report import write_report
from beam_io.storage.folder import intercepting
from beam_io.storage.location import Location
from beam_io.targets.verify import verify
from tests.support import climate, command, references, runners, serial, services
from tests.support.references import FORMS

TOKEN = "hunter2-very-secret"


@pytest.fixture(params=FORMS)
def target(tmp_path, request):
    return tmp_path / "out" / f"tas.{request.param}"


@pytest.fixture
def files(tmp_path):
    return climate.series(tmp_path / "in")


def kerchunk_only(test):
    return pytest.mark.parametrize("target", FORMS[:2], indirect=True)(test)


def everything(target):
    paths = [target] if target.is_file() else sorted(target.rglob("*"))
    return {path: path.read_bytes() for path in paths if path.is_file()}


def assert_reads_as(target, files, **options):
    climate.assert_equal(references.read(target, **options), climate.joined(files))


def test_if_exists_protects_replaces_or_leaves_what_is_there(files, target):
    references.write(files[:2], target)
    with pytest.raises(TargetConflict, match="already holds") as error:
        references.write(files, target)
    assert "append" not in str(error.value)
    with pytest.raises(TargetConflict, match=f"these sources are new: {files[2]}") as error:
        references.write(files, target, if_exists="resume")
    assert "append" not in str(error.value)
    before = everything(target)
    assert "complete already" in references.write(files[:2], target, if_exists="resume").notes[-1]
    assert everything(target) == before

    run = references.start(files[1:], target, if_exists="replace").write()
    assert_reads_as(target, files[:2])
    run.commit()
    assert_reads_as(target, files[1:])
    assert os.listdir(target.parent) == [target.name]


def test_nothing_opens_before_the_commit_which_may_run_twice(files, target):
    run = references.start(files, target).write()
    with pytest.raises(FileNotFoundError):
        references.read(target)
    assert run.commit().snapshot == run.commit().snapshot
    assert_reads_as(target, files)


def test_a_job_that_stopped_is_resumed(files, target):
    references.start(files, target).write()
    references.write(files, target, if_exists="resume")
    assert_reads_as(target, files)


def test_of_two_racing_jobs_one_says_that_it_lost(files, target):
    first = references.start(files[:2], target).write()
    references.write(files, target, if_exists="replace")
    with pytest.raises(TargetConflict, match=r"[Aa]nother job"):
        first.commit()
    assert_reads_as(target, files)


def test_references_that_did_not_arrive_stop_the_commit(files, target):
    run = references.start(files, target).write()
    run.steps["FirstPass"].outputs["receipts"].clear()
    with pytest.raises(beam_io.DamagedStore, match="arrive"):
        run.commit()


@kerchunk_only
def test_a_replace_that_fails_keeps_the_old_references(files, target):
    references.write(files[:2], target)
    run = references.start(files, target, if_exists="replace").write()

    def fail(call):
        if call.writes and call.key.endswith(("tas.json", "tas/refs.0.parq")):
            raise StorageCheckFailed("The disk is full.")
        return call.proceed()

    with intercepting(fail), pytest.raises(StorageCheckFailed):
        run.commit()
    assert_reads_as(target, files[:2])


@kerchunk_only
def test_what_is_not_references_is_never_replaced(files, target):
    other = target if target.suffix == ".json" else target / "part.0.parquet"
    other.parent.mkdir(parents=True)
    other.write_text('{"mine": 1}')
    with pytest.raises(TargetConflict, match="Choose another target"):
        references.write(files, target, if_exists="replace")
    assert everything(target) == {other: b'{"mine": 1}'}


@pytest.mark.slow
def test_a_copy_is_not_appended_to_references(files, tmp_path):
    references.write(files[:2], target := tmp_path / "tas.icechunk")
    with pytest.raises(TargetConflict, match="referenced netcdf"):
        serial.netcdf(files, target, if_exists="append")


@pytest.mark.parametrize(
    ("target", "options", "said"),
    [
        ("tas.json", {"if_exists": "append"}, "replace"),
        ("tas", {"if_exists": "update", "icechunk": True}, "replace"),
        ("a.json/tas.parquet", {}, "as JSON"),
    ],
)
def test_what_cannot_work_is_refused_at_once(target, options, said):
    with pytest.raises(InvalidArgument, match=said):
        beam_io.WriteReferences(target, **options)


@pytest.mark.slow
def test_a_target_without_a_suffix_must_be_a_repository_already(files, tmp_path):
    with pytest.raises(InvalidArgument, match=r"\.json or \.parquet"):
        references.write(files, tmp_path / "tas")
    references.write(files[:2], tmp_path / "tas.icechunk")
    (tmp_path / "tas.icechunk").rename(tmp_path / "tas")
    assert references.write(files, tmp_path / "tas", if_exists="replace").snapshot


def test_without_the_extra_it_says_what_to_install(monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda n: None if n == "kerchunk" else find(n))
    with pytest.raises(InvalidArgument, match=r"beam-io\[references\]"):
        beam_io.WriteReferences("tas.json")


def test_verify_names_each_source_that_has_changed(files, target):
    references.write(files, target)
    assert verify(Location.of(target)).ok
    with netCDF4.Dataset(files[0], "a") as file:
        file["tas"][0] = 0
    files[2].unlink()
    verdict = verify(Location.of(target))
    assert not verdict.ok
    assert {name: why.split()[1] for name, why in verdict.changed.items()} == {
        str(files[0]): "changed",
        str(files[2]): "gone",
    }


@pytest.mark.slow
def test_icechunk_itself_refuses_a_source_that_has_changed(files, tmp_path):
    references.write(files, target := tmp_path / "tas.icechunk")
    os.utime(files[0], (later := files[0].stat().st_mtime + 5, later))
    with pytest.raises(Exception, match="checksum"):
        references.read(target)


def test_verify_finds_references_that_were_lost_or_altered(files, tmp_path):
    references.write(files, parquet := tmp_path / "tas.parquet")
    (parquet / "tas/refs.0.parq").unlink()
    assert verify(Location.of(parquet)).lost == ["tas/refs.0.parq"]
    references.write(files, path := tmp_path / "tas.json")
    document = json.loads(path.read_text())
    path.write_text(json.dumps(document, indent=2))
    assert verify(Location.of(path)).ok
    document["refs"]["tas/0.0.0"][1] += 4
    path.write_text(json.dumps(document))
    assert verify(Location.of(path)).altered == ["refs"]


def test_no_token_is_stored(files, target, server):
    server.modified = False  # Icechunk takes only HTTP's newest spelling of a date.
    urls = [url.replace("://", f"://me:{TOKEN}@") + f"?token={TOKEN}" for url in server.urls(files)]
    if target.suffix == ".icechunk" and importlib.metadata.version("icechunk").startswith("1."):
        with pytest.raises(SchemaConflict, match="would drop the port"):
            references.write(urls, target)
        return
    result = references.write(urls, target)
    assert TOKEN not in str(result)
    assert not [path for path, data in everything(target).items() if TOKEN.encode() in data]
    server.requests.clear()
    assert_reads_as(target, files)
    assert {(r.query, r.headers.get("Authorization")) for r in server.requests} == {("", None)}
    assert verify(Location.of(target)).ok


def test_readers_are_told_when_they_need_the_token(files, tmp_path, server):
    server.before = lambda request: setattr(request, "status", None if request.query else 403)
    urls = [f"{url}?token={TOKEN}" for url in server.urls(files)]
    assert "readers must bring their own" in references.write(urls, tmp_path / "a.json").notes[-1]


@pytest.mark.parametrize("status", [403, 404])
def test_a_query_that_chooses_the_file_is_refused(files, tmp_path, server, status):
    def choose(request):
        request.name = f"in/f{request.query[-1:]}.nc"
        request.status = None if request.query else status

    server.before = choose
    with pytest.raises(SchemaConflict, match="cannot be referenced"):
        references.write([f"{server.url('get')}?key={i}" for i in range(3)], tmp_path / "a.json")


def test_a_server_without_ranges_is_refused(files, tmp_path, server):
    server.ranges = False
    with pytest.raises(SchemaConflict, match="sends no byte ranges"):
        references.write(server.urls(files), tmp_path / "tas.json")


@pytest.mark.slow
def test_references_name_the_origin_and_not_the_cache(files, tmp_path, server):
    references.write(server.urls(files), path := tmp_path / "tas.json", cache=tmp_path / "cache")
    shutil.rmtree(tmp_path / "cache")
    assert_reads_as(path, files)


@pytest.mark.parametrize("format", ["NETCDF4", "NETCDF3_64BIT"])
def test_a_large_file_is_never_staged(tmp_path, server, temporary, format):
    """Its times, and in netCDF4 its chunk index, lie in more places than an opener would fetch."""
    chunks = {"chunksizes": (1, 2, 1024)} if format == "NETCDF4" else {}
    values = np.random.default_rng(0).random((40, 128, 1024), "f4")
    with netCDF4.Dataset(path := tmp_path / "large.nc", "w", format=format) as file:
        for dim, size in (("time", None), ("y", 128), ("x", 1024)):
            file.createDimension(dim, size)
        file.createVariable("tas", "f4", ("time", "y", "x"), **chunks)[:] = values
        file.createVariable("time", "f8", ("time",))[:] = np.arange(40)
    references.write([server.url(path)], target := tmp_path / "tas.json", staging_limit="1MB")
    assert len(server.gets()) > 24
    assert server.sent < path.stat().st_size / 4
    url, offset, size = references.ranges(target, "tas")["39.0.0"]
    assert url == server.url(path)
    assert (
        path.read_bytes()[offset:][:size]
        == values[39].astype("<f4" if chunks else ">f4").tobytes()[:size]
    )


@pytest.mark.slow
def test_a_copy_may_read_by_range_too(tmp_path, server):
    files = climate.series(tmp_path, (2,), ny=512, nx=1024)
    serial.netcdf(server.urls(files), tmp_path / "a", materialize="ranges", staging_limit="1MB")
    climate.assert_equal(climate.stored(tmp_path / "a"), climate.joined(files))


@pytest.mark.slow
@pytest.mark.parametrize("target", ["json", "icechunk"], indirect=True)
def test_the_command_writes_references_and_verifies_them(files, target):
    flags = ["--target", target, "--virtual", *["--icechunk"] * (target.suffix == ".icechunk")]
    command.beam_io("netcdf", *files, *flags, "--dry-run")
    assert not target.parent.exists()
    printed = command.beam_io("netcdf", *files, *flags).out
    exec(textwrap.dedent(printed.strip("\n").rpartition("\n\n")[2]), names := {})
    climate.assert_equal(names["ds"].load(), climate.joined(files))
    assert "matches its manifest" in command.beam_io("verify", target).out
    files[1].unlink()
    assert f"{files[1]} is gone" in command.beam_io("verify", target, status=1).out


@pytest.mark.slow
def test_the_command_refuses_flags_that_only_a_copy_has(files):
    flags = "--target", "tas.json", "--virtual", "--chunks", "time=2"
    assert "--chunks" in command.beam_io("netcdf", *files, *flags, status=2).err


@pytest.fixture(scope="module")
def minio(tmp_path_factory):
    import s3fs

    with services.minio(tmp_path_factory.mktemp("minio")) as options:
        s3fs.S3FileSystem(**options).mkdir("data")
        yield options


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_sources_and_references_in_minio(files, minio, form, tmp_path):
    import icechunk
    import s3fs

    fs, target = s3fs.S3FileSystem(**minio), f"s3://data/tas.{form}"
    urls = [f"s3://data/in {form}/{file.name}" for file in files]
    for file, url in zip(files, urls, strict=True):
        fs.put_file(str(file), url)
    options = {"storage_options": minio, "target_options": minio}
    references.write(urls[:2], target, **options)
    references.write(urls, target, if_exists="replace", **options)
    if form == "icechunk":
        keys = {"access_key_id": minio["key"], "secret_access_key": minio["secret"]}
        place = {"endpoint_url": minio["endpoint_url"], "allow_http": True, "region": "us-east-1"}
        storage = icechunk.s3_storage(
            bucket="data", prefix="tas.icechunk", force_path_style=True, **place, **keys
        )
        found = references.open_repository(storage, icechunk.s3_credentials(**keys))
    else:
        access = {"target_options": minio, "remote_options": dict(minio), "remote_protocol": "s3"}
        found = references.read(target, access)
    climate.assert_equal(found, climate.joined(files))
    assert not [key for key in fs.find(target) if minio["secret"].encode() in fs.cat_file(key)]
    assert verify(Location.of(target, minio)).ok
    references.write(urls, local := tmp_path / f"local.{form}", storage_options=minio)
    for store in (target, local):
        path, warnings = write_report(str(store), str(tmp_path / "page.html"), minio)
        page = path.read_bytes()
        assert not warnings and b"<img" in page and minio["secret"].encode() not in page
    fs.put_file(str(files[0]), urls[1])
    assert list(verify(Location.of(target, minio)).changed) == [urls[1]]


@pytest.mark.slow
def test_a_kerchunk_recipe_moves_by_its_import(files, tmp_path, server):
    pattern = pattern_from_file_sequence(server.urls(files), "time", file_type="netcdf4")
    writer = recipes.WriteCombinedReference(
        store_name="tas",
        concat_dims=pattern.concat_dims,
        identical_dims=["lat", "lon"],
        mzz_kwargs={"coo_map": {"time": "cf:time"}},
        remote_protocol="http",
        target_root=str(tmp_path),
    )
    with runners.pipeline() as p:
        opened = p | beam.Create(pattern.items()) | recipes.OpenWithKerchunk(pattern.file_type)
        _ = opened | writer | beam.Map(save_as_netcdf, tmp_path / "emitted.nc")
    assert_reads_as(tmp_path / "tas" / "reference.json", files)
    climate.assert_equal(climate.read(tmp_path / "emitted.nc"), climate.joined(files))


def save_as_netcdf(store, path):
    climate.save(xr.open_zarr(store, consolidated=False, chunks=None).drop_encoding(), path)


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (lambda: recipes.OpenWithKerchunk("grib"), "netCDF only"),
        (lambda: recipes.OpenWithKerchunk(kerchunk_open_kwargs={"filter": {}}), "filter"),
        (lambda: recipes.WriteCombinedReference("a", ["t"], [], {"preprocess": id}), "preprocess"),
        (
            lambda: recipes.WriteCombinedReference("a", ["t"], [], {"coo_map": {"t": "INDEX"}}),
            "coo",
        ),
    ],
)
def test_what_a_recipe_cannot_have_is_an_error(make, said):
    with pytest.raises(InvalidArgument, match=said):
        make()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "target", "refused"),
    [
        ("arm_met_daily", "parquet", None),
        ("cesm_pop_var_by_time", "json", r"'SHF' cannot be referenced: it has the chunks \(900"),
        ("cmip5_hadgem2_360day_overlap", "json", None),
        ("cmip6_bcc_noleap_epoch_per_file", "parquet", None),
        ("cordex_eur11_uneven", "icechunk", None),
        ("ensemble_mixed_calendars", "json", "'noleap' in"),
        ("era5_packed_pair", "json", "cannot be referenced: an array has one type, packing"),
    ],
    indirect=["target"],
)
def test_a_series_of_the_corpus_gives_right_references_or_a_refusal(corpus, target, name, refused):
    files = sorted((corpus / "netcdf/series" / name).iterdir())
    overlap = "last" if "overlap" in name else "error"
    if refused:
        with pytest.raises(SchemaConflict, match=refused) as error:
            references.write(files, target)
        assert any(file.name in str(error.value) for file in files)
        return
    references.write(files, target, overlap=overlap)
    store = references.opened(target)
    sources = [climate.read(file) for file in files]
    assert store.sizes["time"] == len({t for source in sources for t in source.time.values})
    assert set(store.variables) == {name for source in sources for name in source.variables}
    for source in sources:
        # Both ends and a sample between, since some have thousands of chunks of one step.
        steps = np.unique(
            np.linspace(0, source.sizes["time"] - 1 - (overlap == "last"), 60).round()
        )
        climate.assert_holds(store, source.isel(time=steps.astype(int)))
