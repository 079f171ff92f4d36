"""pangeo-forge recipes on beam_io.recipes."""

import ast
from importlib.metadata import entry_points
from types import SimpleNamespace

import apache_beam as beam
import fsspec
import numpy as np
import pytest
import xarray as xr
import zarr
from pangeo_forge_recipes.patterns import (
    ConcatDim,
    FilePattern,
    FileType,
    MergeDim,
    pattern_from_file_sequence,
)
from pangeo_forge_runner.plugin import get_injections, get_injectionspecs_from_entrypoints
from pangeo_forge_runner.recipe_rewriter import RecipeRewriter

from beam_io import BeamIOError, SchemaConflict, recipes
from beam_io.recipes import ConsolidateMetadata, OpenURLWithFSSpec, OpenWithXarray, StoreToZarr
from beam_io.storage.location import Location
from beam_io.targets.verify import verify
from tests.support import climate, repositories, serial
from tests.support.runners import THREADS, pipeline


def run(pattern, target, urls=None, after=None, flags=(), **options):
    with pipeline(flags) as p:
        datasets = (
            p
            | beam.Create(pattern.items())
            | (urls or OpenURLWithFSSpec())
            | OpenWithXarray(pattern.file_type)
        )
        stores = datasets | StoreToZarr(
            pattern.combine_dim_keys, target.name, str(target.parent), **options
        )
        if after:
            _ = stores | beam.Map(after) | ConsolidateMetadata()


def test_members_by_periods_by_variables(tmp_path, target):
    whole = xr.concat([climate.maps(0, 4, ("tas", "pr")) + 10 * i for i in range(2)], "member")

    def path(member, time, variable):
        part = whole[[variable]].isel(member=member, time=slice(time, time + 2))
        return str(climate.save(part, tmp_path / f"{variable}_{-member}_{time}.nc"))

    run(
        FilePattern(
            path,
            ConcatDim("time", [0, 2]),
            ConcatDim("member", [0, 1]),
            MergeDim("variable", ["tas", "pr"]),
        ),
        target,
    )
    climate.assert_equal(climate.stored(target), whole)


def test_dynamic_chunks_attrs_encoding_and_later_steps(tmp_path, target):
    def halves(template, dim):
        return {dim: template.tas.sizes[dim] // 2}

    def sign(store):
        assert store.fs.exists(f"{store.path}/tas")
        zarr.open(store).attrs["signed"] = True
        return store

    files = climate.series(tmp_path)
    options = {
        "attrs": {"by": "us"},
        "encoding": {"tas": {"dtype": "f8"}},
        "dynamic_chunking_fn_kwargs": {"dim": "time"},
    }
    run(
        pattern_from_file_sequence(list(map(str, files)), "time"),
        target,
        after=sign,
        dynamic_chunking_fn=halves,
        **options,
    )
    store = climate.stored(target, consolidated=True)
    assert (store.attrs, store.tas.dtype, store.tas.encoding["chunks"]) == (
        {"by": "us", "signed": True},
        "f8",
        (5, 3, 4),
    )
    assert verify(Location.of(target)).ok


@pytest.mark.slow
def test_append_dim_adds_only_what_is_new(tmp_path, target):
    files = list(map(str, climate.series(tmp_path)))
    run(pattern_from_file_sequence(files[:1], "time"), target, target_chunks={"time": 2})
    for some in (files[1:], files):
        run(pattern_from_file_sequence(some, "time"), target, append_dim="time")
        climate.assert_equal(climate.stored(target), climate.joined(files))


@pytest.mark.slow
def test_a_recipe_keeps_a_repository_current(tmp_path, target):
    files = list(map(str, climate.series(tmp_path, (3, 3, 3))))
    options = {"icechunk": True, "if_exists": "update"}
    run(pattern_from_file_sequence(files[:2], "time"), target, **options)
    climate.save(climate.read(files[0]) + 1, tmp_path / "reissue.nc").replace(files[0])
    run(pattern_from_file_sequence(files, "time"), target, **options)
    xr.testing.assert_equal(repositories.dataset(target), climate.joined(files))


@pytest.mark.slow
@pytest.mark.parametrize("cached", [True, False])
def test_secrets_cache_and_max_concurrency(tmp_path, server, target, cached):
    files = climate.series(tmp_path / "in", [2] * 6)
    server.latency = 0.02
    server.before = lambda request: setattr(
        request, "status", None if request.query == "token=hush-hush" else 403
    )
    urls = OpenURLWithFSSpec(
        str(tmp_path / "cache") if cached else None, {"token": "hush-hush"}, max_concurrency=1
    )
    run(pattern_from_file_sequence(server.urls(files), "time"), target, urls, flags=THREADS)
    climate.assert_equal(climate.stored(target), climate.joined(files))
    assert (len(server.gets()), server.most_at_once) == (6, 1)
    assert len(list(tmp_path.glob("cache/*/*/data*"))) == 6 * cached
    assert not [
        path
        for path in tmp_path.rglob("*")
        if path.is_file() and b"hush" in path.read_bytes() + bytes(path)
    ]


def test_grib_is_read_through_a_staged_copy(tmp_path, server, target):
    import eccodes

    files = [tmp_path / f"{day}.grib2" for day in (1, 2)]
    for day, file in enumerate(files, 1):
        message = eccodes.codes_grib_new_from_samples("regular_ll_sfc_grib2")
        eccodes.codes_set(message, "dataDate", 20200100 + day)
        eccodes.codes_set_values(
            message, np.arange(eccodes.codes_get_size(message, "values")) + 250.0 * day
        )
        file.write_bytes(eccodes.codes_get_message(message))
    run(pattern_from_file_sequence(server.urls(files), "time", file_type="grib"), target)
    store = climate.stored(target)
    for day, file in enumerate(files):
        climate.assert_holds(store, xr.load_dataset(file, engine="cfgrib", indexpath=""), at=day)


def write_by(recipe, parts, target, **options):
    """Runs a recipe over files that hold the datasets, and opens what it wrote."""
    files = [str(climate.save(part, target.parent / f"in/{n}.nc")) for n, part in enumerate(parts)]
    elements = serial.Pipeline().create(files)
    if recipe == "zarr":
        opened = elements | OpenWithXarray()
        writer = StoreToZarr(DIMS, target.name, str(target.parent), **options)
    else:
        opened = elements | recipes.OpenWithKerchunk()
        writer = recipes.WriteCombinedReference(
            target.name, ["time"], target_root=str(target.parent), **options
        )
    list(opened | writer)
    if recipe == "zarr":
        return climate.stored(target)
    return xr.load_dataset(f"{target}/reference.json", engine="kerchunk")


@pytest.mark.parametrize("recipe", ["zarr", "references"])
class TestTheRemediesOfRefusals:
    def test_overlap(self, recipe, target):
        parts = [climate.maps(0, 4), climate.maps(2, 4) + 1]
        with pytest.raises(SchemaConflict, match="overlap"):
            write_by(recipe, parts, target)
        expected = xr.concat([parts[0].isel(time=slice(2)), parts[1]], "time")
        climate.assert_equal(write_by(recipe, parts, target, overlap="last"), expected)

    def test_gaps(self, recipe, target):
        parts = [climate.maps(0, 4), climate.maps(8, 4)]
        with pytest.raises(SchemaConflict, match="gap"):
            write_by(recipe, parts, target, gaps="error")
        climate.assert_equal(write_by(recipe, parts, target), xr.concat(parts, "time"))

    def test_missing(self, recipe, target):
        parts = [climate.maps(0, 4, ("tas", "pr")), climate.maps(4, 4)]
        with pytest.raises(SchemaConflict, match="missing"):
            write_by(recipe, parts, target)
        stored = write_by(recipe, parts, target, missing="fill")
        climate.assert_equal(stored, xr.concat(parts, "time"))

    def test_accept(self, recipe, target):
        parts = [climate.maps(0, 4), climate.maps(4, 4)]
        for part, method in zip(parts, ("mean", "maximum"), strict=True):
            part.tas.attrs["cell_methods"] = f"time: {method}"
        with pytest.raises(SchemaConflict, match="--accept meanings"):
            write_by(recipe, parts, target)
        stored = write_by(recipe, parts, target, accept=["meanings"])
        xr.testing.assert_equal(stored, xr.concat(parts, "time"))


DIMS = pattern_from_file_sequence(["a"], "time").combine_dim_keys


@pytest.mark.parametrize(
    "make",
    [
        lambda: OpenURLWithFSSpec(fsspec_sync_patch=True),
        lambda: OpenURLWithFSSpec(open_kwargs={"compression": "zip"}),
        lambda: OpenURLWithFSSpec(open_kwargs={"block_size": 0}),
        lambda: OpenWithXarray(FileType.opendap),
        lambda: OpenWithXarray(FileType.grib, xarray_open_kwargs={"engine": "scipy"}),
        lambda: OpenWithXarray(xarray_open_kwargs={"lock": False}),
        lambda: StoreToZarr(DIMS, "a", "b", target_chunks={"time": 1}, dynamic_chunking_fn=dict),
        lambda: StoreToZarr(DIMS, "a", "b", append_dim="lat"),
        lambda: StoreToZarr(DIMS, "a", "b", encoding={"tas": {"compressor": "snappy"}}),
        lambda: pipeline() | beam.Create([]) | StoreToZarr(DIMS, "a"),
    ],
)
def test_an_argument_that_cannot_be_honoured_is_an_error(make):
    with pytest.raises(BeamIOError):
        make()


RECIPE = """
import apache_beam as beam
from pangeo_forge_recipes.patterns import pattern_from_file_sequence
from beam_io.recipes import OpenURLWithFSSpec, OpenWithXarray, StoreToZarr

pattern = pattern_from_file_sequence(URLS, "time")
recipe = (
    beam.Create(pattern.items())
    | OpenURLWithFSSpec()
    | OpenWithXarray()
    | StoreToZarr(store_name="store.zarr", combine_dims=pattern.combine_dim_keys)
)
"""


def test_the_runner_injects_the_target_and_the_cache(tmp_path, server, target):
    (ours,) = entry_points(group="pangeo_forge_runner.injection_specs", name="beam_io")
    specs = ours.load()()
    assert specs == recipes.injection_specs()
    assert specs.items() <= get_injectionspecs_from_entrypoints().items()
    places = {"TARGET_STORAGE": target.parent, "INPUT_CACHE_STORAGE": tmp_path / "cache"}
    values = {
        name: SimpleNamespace(fs=fsspec.filesystem("file"), root_path=str(path))
        for name, path in places.items()
    }
    rewriter = RecipeRewriter(prune=True, callable_args_injections=get_injections(specs, values))
    files = climate.series(tmp_path / "in")
    names = rewriter.get_exec_globals() | {"URLS": server.urls(files)}
    exec(compile(rewriter.visit(ast.parse(RECIPE)), "recipe.py", "exec"), names)
    with pipeline() as p:
        _ = p | names["recipe"]
    climate.assert_equal(climate.stored(target), climate.joined(files[:2]))
    assert len(list(tmp_path.glob("cache/*/*/data*"))) == 2
